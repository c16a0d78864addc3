"""Refusing what a trace cannot follow, and the refusals of the tape and its tracers."""

import weakref
from typing import Any, NoReturn

import numpy as np

from pyjdiff._base.advice import advice_for
from pyjdiff._base.errors import DifferentiationError, explain
from pyjdiff._base.source import NOWHERE, InPackage, Source, describe, user_source
from pyjdiff._trace.capturing import failure_of_open_loop
from pyjdiff._trace.current import CURRENT

_TOO_LONG = "_is_too_long"
#: For each tape, where it first met each reason for which `jit` can keep no program.
_OBSTACLES: weakref.WeakKeyDictionary[Any, dict[str, Source]] = weakref.WeakKeyDictionary()


def note_obstacle(tape: Any, reason: str) -> None:
    _OBSTACLES.setdefault(tape, {}).setdefault(reason, user_source())


def obstacle_in_package(tape: Any, reason: str | None) -> str:
    """Lines to add to a warning, if `reason` came up inside a package."""
    source = _OBSTACLES.get(tape, {}).get(reason or "")
    return f"\n{describe(source)}{advice_for(source)}" if type(source) is InPackage else ""


def refusal(cause: str, way_out: str) -> DifferentiationError:
    return DifferentiationError(explain(cause, way_out))


def refuse(cause: str, way_out: str) -> NoReturn:
    _raise(refusal(cause, way_out))


def _raise(error: DifferentiationError) -> NoReturn:
    if CURRENT.tape is not None and CURRENT.tape.refusal is None:
        CURRENT.tape.refusal = error
    raise error


def refuse_dtype(dtype: np.dtype[Any]) -> NoReturn:
    refuse(
        f"A traced value cannot have the dtype {dtype}.",
        "Compute in float32, float64, complex64 or complex128.",
    )


def refuse_length(cause: str) -> NoReturn:
    way_out = "Work on whole arrays, or write the long loop with pjd.scan or pjd.while_loop."
    if (failure := failure_of_open_loop()) is not None:
        line = f"\n{describe(failure.source)}" * (failure.source not in (NOWHERE, failure.loop))
        way_out = (
            f"Each step of this loop adds to it:\n{describe(failure.loop)}\n"
            f"The loop is not compiled, since it {failure.reason}.{line}\n"
            "Change that or move it out of the loop, or write the loop with pjd.scan or "
            "pjd.while_loop."
        )
    error = refusal(cause, way_out)
    error.__dict__[_TOO_LONG] = True
    _raise(error)


def is_too_long(error: BaseException) -> bool:
    return _TOO_LONG in vars(error)


def refuse_foreign() -> NoReturn:
    refuse(
        "A traced value is used outside the trace that made it, such as in another thread.",
        "Pass it as an argument, and compute with it in the thread that called the function.",
    )


def refuse_mapped() -> NoReturn:
    refuse(
        "This value stands for many: the members of a vmap, the steps of a loop or a solver, "
        "or any value of its shape. So Python cannot decide from it here, take a size or a key "
        "from it, or pass it to a function without a rule.",
        "Choose with np.where or pjd.cond, index an array with it, and loop with pjd.while_loop.",
    )


def refuse_stored_member() -> NoReturn:
    refuse(
        "A value from inside vmap, scan, cond, while_loop, custom_vjp or a call from Julia is used "
        "after it, but holds only what the function computed while it was traced.",
        "Return it from that function.",
    )


def refuse_outside_write() -> NoReturn:
    refuse(
        "The function given to scan, cond, while_loop, custom_vjp, a solver or Julia writes into "
        "an array that outlives it.",
        "Write into a copy and return that; in a loop, make the array part of the carry.",
    )


def unseen_read(reader: str) -> tuple[str, str]:
    """The cause and the way out, for a plain array that traced values were written into."""
    return (
        f"An array that holds traced values was read by code that pyjdiff cannot see into, or may "
        f"have been: {reader}.",
        "Make that array from a traced one, such as `0 * x`, or build it with np.stack.",
    )


def refuse_stale_read(reader: str = "a library, or a function that one calls back") -> NoReturn:
    refuse(*unseen_read(reader))


def refuse_alias() -> NoReturn:
    refuse(
        "The function writes into an argument, and then reads the same memory by another name. A "
        "differentiated or mapped argument is a copy, so the two would differ.",
        "Pass a .copy() of that argument.",
    )
