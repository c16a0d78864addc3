"""`np.errstate`. A program raises nothing, so it stops where NumPy might, and Python takes over."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._numpy.containers import tracers_in
from pyjdiff._numpy.handlers import Args
from pyjdiff._numpy.integers import guard_within
from pyjdiff._trace.tape import CURRENT, Node, Tape, Value, bind, broadcast_to, cast, guard
from pyjdiff._trace.tracer import NUMPY_SCALAR, Tracer, node_of

#: Gives another object whenever `np.errstate` changes, far more quickly than `np.geterr`.
_state = getattr(getattr(np._core.umath, "_extobj_contextvar", None), "get", object)  # type: ignore[attr-defined]

#: By the id of a function whose library has an error state of its own, whether that now raises.
OWN_STATES: dict[int, Callable[[], bool]] = {}

#: Of finite operands other than zero, these give zero only by underflow.
_UNDERFLOWING = frozenset("multiply divide power float_power exp exp2 square reciprocal".split())


@functools.lru_cache(maxsize=8)
def _raised_in(_state: object, warnings_raise: bool) -> tuple[str, ...]:
    actions = ("raise", "call", "warn") if warnings_raise else ("raise", "call")
    return tuple(kind for kind, action in np.geterr().items() if action in actions)


def _has_made_warnings_errors(tape: Tape) -> bool:
    """Whether the traced function has, for those of NumPy's arithmetic."""
    if warnings.filters and tape.warning_filters and warnings.filters[0] is tape.warning_filters[0]:
        return False  # as below, but this is asked for each operation
    for entry in warnings.filters:
        if any(entry is earlier for earlier in tape.warning_filters):
            break
        if entry[0] == "error" and issubclass(RuntimeWarning, entry[2]):
            return True
    return False


def raised_errors() -> tuple[str, ...]:
    """The kinds of floating-point error that now raise, or call a function which may."""
    tape = CURRENT.tape
    warnings_raise = tape is not None and tape.replayed and _has_made_warnings_errors(tape)
    return _raised_in(_state(), warnings_raise)


def honour_own_state(tape: Tape, f: Any) -> None:
    """Such a library also raises for finite results, so `jit` must leave the call to Python."""
    raises = OWN_STATES.get(id(f))
    if (
        raises is not None
        and tape.compiled_function is not None
        and tape.journal.call_again(raises)
    ):
        tape.journal.scopes[-1].give_up(f"calls {name_of(f)} where that is set to raise errors")


def _is_finite(x: Value) -> Value:
    size = bind("absolute", (x,))
    return bind("less", (size, size.dtype.type(np.inf)))


def guard_finite(result: Any) -> None:
    """For an operation that raises instead of giving NaN or infinity, which a replay would not."""
    for tracer in tracers_in(result):
        _guard_finite_node(node_of(tracer))


def _guard_finite_node(node: Node) -> None:
    if node.tape.replayed and node.dtype.kind in "fc" and not guard(_is_finite(node)).all():
        node.tape.unrepeatable = "computes NaN or infinity where that may raise an error"


def _is_nonzero(x: Value) -> Value:
    return bind("not_equal", (x, x.dtype.type(0)))


def _guard_any(mask: Value) -> None:
    if type(mask) is Node and mask.value.size:
        guard(bind("reduce_max", (mask,), tuple(range(mask.ndim))))


def honour_errstate(result: Any, op: str = "", operands: Sequence[Value] = ()) -> Any:
    """Guard the `result` of the function called `op`. Elementwise `operands` show more errors."""
    tape, errors = CURRENT.tape, raised_errors()
    if errors and tape is not None and tape.replayed and not tape.mode.shapes_only:
        with np.errstate(all="ignore"):
            for tracer in tracers_in(result):
                _guard_errors(tracer, op, operands, errors)
    return result


def _guard_errors(result: Tracer, op: str, operands: Sequence[Value], errors: Args) -> None:
    node = node_of(result)
    if node.dtype.kind in "fc":
        _guard_finite_node(node)
        if op in _UNDERFLOWING and "under" in errors:
            size = bind("absolute", (node,))
            lost = bind("less", (size, np.finfo(size.dtype).tiny))
            for x in (cast(x, node.dtype) for x in operands):
                for test in (_is_nonzero, _is_finite):
                    lost = bind("bitwise_and", (lost, broadcast_to(test(x), node.shape)))
            _guard_any(lost)
    elif node.dtype.kind in "iu" and operands:
        if op in ("floor_divide", "remainder", "fmod", "divmod") and len(operands) == 2:
            _guard_any(bind("invert", (_is_nonzero(operands[1]),)))
        elif op == "astype" and type(operands[0]) is Node:
            _guard_finite_node(operands[0])
        elif op in ("add", "subtract", "multiply") and result._kind is NUMPY_SCALAR:
            exact = bind(op, [cast(x, np.dtype(float)) for x in operands])  # arrays wrap quietly
            guard_within(Tracer(exact), np.iinfo(node.dtype).min, np.iinfo(node.dtype).max)
