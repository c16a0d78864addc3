import sys

from pyjdiff._command import main

sys.exit(main())
