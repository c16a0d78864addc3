"""Calls from Python to the user's Julia code, and back. `julia/crossing` is the other side."""

from pyjdiff._ext.julia.incoming import serve
from pyjdiff._ext.julia.looping import call_in_loop
from pyjdiff._ext.julia.values import JuliaObject
from pyjdiff._loops.calls import FOREIGN
from pyjdiff._runtime import calls

calls.serve_with(serve)
FOREIGN[JuliaObject] = call_in_loop
