"""Running the user's code with hooks, to catch what NumPy's protocols let escape."""

# Importing these installs the hooks, and registers the rules for NumPy's and Python's callables.
from pyjdiff._capture import assertions, builtins, hooks, implicit_calls, library_calls

__all__ = ["assertions", "builtins", "hooks", "implicit_calls", "library_calls"]
