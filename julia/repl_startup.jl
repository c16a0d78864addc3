# `pyjdiff julia` loads this before the prompt, or before the script that it was given.
using PyJDiff
