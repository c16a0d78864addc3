"""Running the user's code with hooks, to catch what NumPy's protocols let escape.

Each function runs as a private copy with rewritten bytecode, and with the original's lines,
closures and globals. An installed package counts as the user's code, unless `_base/libraries.py`
lists it.

For a callee, the stand-ins of `pjd.replace` come first (`given.py`), and then the registry
(`callables.py`). Where that has no rule, the Python code of SciPy, scikit-learn and statsmodels
gets hooks on demand (`on_demand.py`), and any other listed library runs as it is. For special
methods, descriptors and constructors, a hook leaves a proxy on the stack for one instruction
(`objects.py`, `lookup.py`).

The first traced write into a plain array promotes its whole buffer, which code without hooks must
not read after that. An array that only local variables hold needs no protection (`sharing.py`). Any
other is protected by a search of what each reader can reach (`reach.py`):

- A library's operands and arguments are searched before it runs (`unhooked.py`).
- The user's code that Python or a library calls is searched by the thread's trace function
  (`watching.py`).
- Another thread's stack is searched at the first write, and whenever the function deals with
  threads (`threads.py`).

The last two cannot be stopped safely, so they get the true values and the trace is refused at its
end. As a second defence, the overwritten elements hold a marked NaN meanwhile, which is refused if
it reaches the tape.

Random draws that the hooks see become inputs of a jitted program (`draws.py`). A profile function
notices those in code without hooks.
"""

# Importing these installs the hooks, and registers the rules for NumPy's and Python's callables.
from pyjdiff._capture import assertions, builtins, hooks, implicit_calls, library_calls

__all__ = ["assertions", "builtins", "hooks", "implicit_calls", "library_calls"]
