"""A function as a framework sees it, from arrays to arrays, and its derivatives in that form."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyjdiff._errors import explain, name_of
from pyjdiff._gradients import vjp
from pyjdiff._intercept.callees import intercept
from pyjdiff._intercept.draws import has_drawn
from pyjdiff._jit import jit
from pyjdiff._structure import Structure, flatten, unflatten
from pyjdiff._tracing.session import is_float, is_numeric
from pyjdiff._tracing.tape import CURRENT, refuse
from pyjdiff._tracing.tracer import lift

Function = Callable[..., Any]
Positions = tuple[int, ...]


class _Slot:
    """In the tree of the arguments, where the next array goes."""


def split_arguments(
    arguments: Any, is_array: Function, runs_later: Function
) -> tuple[list[Any], Any]:
    """The framework's arrays in the tree `arguments`, and that tree without them.

    If `runs_later(arrays)`, it has copies of NumPy's arrays, which the caller may reuse by then.
    """
    leaves, structure = flatten(arguments)
    arrays = list(filter(is_array, leaves))
    if runs_later(arrays):
        leaves = [x.copy(order="K") if isinstance(x, np.ndarray) else x for x in leaves]
    return arrays, unflatten(structure, (_Slot if is_array(leaf) else leaf for leaf in leaves))


def _call(f: Function, wanted: tuple[Positions, ...], rest: Any, arrays: Sequence[Any]) -> Any:
    """`f`, or its pullback for the arrays at the last of `wanted`, whose cotangents follow them."""
    if not wanted:
        (leaves, structure), given = flatten(rest), iter(arrays)
        args, kwargs = unflatten(structure, (next(given) if x is _Slot else x for x in leaves))
        return intercept(f)(*args, **kwargs)
    count, *positions = wanted[-1]
    pullback = _linearised(f, wanted[:-1], rest, arrays[:count], positions)[1]
    return pullback(arrays[count:])


def _linearised(
    f: Function, wanted: Any, rest: Any, arrays: Sequence[Any], positions: Sequence[int]
) -> tuple[Any, Function]:
    """The result, and a function from the cotangents of its float leaves to a list of gradients."""

    @functools.wraps(f, updated=())
    def of_chosen(chosen: list[Any]) -> Any:
        replaced = dict(zip(positions, chosen))
        return _call(f, wanted, rest, [replaced.get(i, x) for i, x in enumerate(arrays)])

    result, pullback = vjp(of_chosen, [arrays[i] for i in positions])

    def backward(cotangents: Sequence[Any]) -> list[Any]:
        (leaves, structure), given = flatten(result), iter(cotangents)
        filled = (next(given) if is_float(y) else np.zeros(np.shape(y), bool) for y in leaves)
        return pullback(unflatten(structure, filled))[0]

    return result, backward


def _call_again(f: Function, wanted: Any, rest: Any, arrays: Sequence[Any]) -> Any:
    result = _call(f, wanted, rest, [lift(array) for array in arrays])
    if CURRENT.tape is not None and CURRENT.tape.replayed and has_drawn(CURRENT.tape):
        refuse(
            f"{name_of(f)} draws random numbers, and has to run again for this gradient.",
            "Draw them outside it, and pass them in as an array.",
        )
    return result


def repeater(f: Function) -> Function:
    """`_call` for a derivative that runs `f` again. Unless `f` is jitted, it is traced anew."""

    def compiled(*fixed: Any, static: Positions = ()) -> Function:
        again = functools.partial(_call_again, f, *fixed)
        return jit(functools.update_wrapper(again, f, updated=()), static)

    if is_jitted(f):
        return compiled(static=(0,))
    return lambda wanted, rest, arrays: compiled(wanted, rest)(arrays)


def is_jitted(f: Function) -> bool:
    return hasattr(f, "_compiled")


@dataclass
class Operation:
    """One call of `f` or of a derivative of it."""

    f: Function
    repeat: Function
    rest: Any
    #: For each derivative taken: how many arrays it was of, then the positions of those wanted.
    wanted: tuple[Positions, ...] = ()
    #: Of the result, once it has been computed.
    structure: Structure = None
    #: The pullback that the run has left, and the one that this operation stands for.
    kept: Function | None = None
    known: Function | None = None

    @property
    def may_return_shared_arrays(self) -> bool:
        """A plain call may return an array that the function keeps."""
        return not (self.wanted or is_jitted(self.f))

    def result(self, arrays: Sequence[Any]) -> Any:
        return _call(self.f, self.wanted, self.rest, arrays)

    def run(self, arrays: Sequence[Any], keep_for: Sequence[int] = ()) -> list[Any]:
        """The result's arrays. The pullback for the positions `keep_for` is kept, if it can be."""
        if self.known is not None:
            result = self.known(arrays[self.wanted[-1][0] :])
        elif self.wanted:
            result = self.repeat(self.wanted, self.rest, list(arrays))
        elif keep_for and not is_jitted(self.f):
            result, self.kept = _linearised(self.f, (), self.rest, arrays, keep_for)
        else:
            result = self.result(arrays)
        leaves, self.structure = flatten(result)
        for leaf in leaves:
            if not is_numeric(leaf):
                cause = f"{name_of(self.f)} returned a {type(leaf).__name__}."
                raise TypeError(explain(cause, "Return arrays and numbers, or trees of them."))
        return [np.asarray(leaf) for leaf in leaves]

    def pullback(self, count: int, positions: Sequence[int]) -> "Operation":
        """From this one's `count` arrays and its cotangents, to the gradients at `positions`."""
        wanted = (*self.wanted, (count, *positions))
        return Operation(self.f, self.repeat, self.rest, wanted, known=self.kept)
