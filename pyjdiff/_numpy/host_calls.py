"""Whether the program that is being traced may call Python when it runs."""

from pyjdiff._trace.devices import may_be_on_device
from pyjdiff._trace.tape import CURRENT, Tape


def may_be_saved(tape: Tape) -> bool:
    return tape.replayed and tape.compiled_function is None


def may_call_python() -> bool:
    """Not in a program that may be saved or run on a GPU."""
    return not ((CURRENT.tape is not None and may_be_saved(CURRENT.tape)) or may_be_on_device())
