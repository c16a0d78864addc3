"""`eval_shape`: tracing on stand-ins that hold one element and repeat it.

Shapes come from the type rules in Julia. NumPy is still asked for dtypes and errors, on arrays
whose long axes are cut short.
"""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pyjdiff._base.errors import check_callable, explain
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import Shape, Type, leaf_types, nest, type_of
from pyjdiff._ir.serialisation import decode_type, encode_param, encode_type
from pyjdiff._numpy.containers import map_arrays
from pyjdiff._runtime import calls
from pyjdiff._runtime.failures import JuliaError
from pyjdiff._trace.devices import is_device_array
from pyjdiff._trace.scopes import Region, Scope
from pyjdiff._trace.session import current_or_new_tape, is_numeric, plain_array
from pyjdiff._trace.tape import Tape
from pyjdiff._trace.tracer import ARRAY, Tracer, as_kind, kind_of, lift, peek, wrap

#: Axes up to this long are left as they are.
_SHORT = 16


class ShapeDtype:
    """An array of which only the shape and the dtype are known."""

    def __init__(self, shape: Shape, dtype: Any) -> None:
        self.shape, self.dtype = tuple(shape), np.dtype(dtype)
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    def __repr__(self) -> str:
        return f"ShapeDtype({self.shape}, {self.dtype})"

    def __eq__(self, other: object) -> bool:
        return type(other) is ShapeDtype and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.dtype))


def _stand_in(shape: Shape, dtype: np.dtype[Any]) -> Any:
    """Floats are 1, indices are 0, and conditions hold, so that checks on values pass."""
    return np.broadcast_to(np.array(dtype.kind not in "iu", dtype), shape)


class _Shapes:
    """What the tape asks in place of computing."""

    def __init__(self, bit: int) -> None:
        self.bit = bit

    def of_type(self, type_: Type) -> Any:
        return nest(type_, (_stand_in(leaf.shape, leaf.dtype) for leaf in leaf_types(type_)))

    def of_primitive(self, op: str, values: list[Any], params: tuple[Any, ...]) -> Any:
        if op in ("tuple", "getindex"):
            return PRIMITIVES[op](*values, *params)
        types = [encode_type(type_of(value)) for value in values]
        try:
            found = calls.ask("infer", op=op, types=types, params=list(map(encode_param, params)))
        except JuliaError as error:
            raise ValueError(explain(f"{error}.", "Check the shapes.")) from None
        return self.of_type(decode_type(found))

    def of_call(self, f: Callable[..., Any], args: Any, kwargs: Any, exact: bool) -> Any:
        """A stand-in for the result of one of NumPy's functions.

        If `exact`, its axes are those of the operands. If not, they mean nothing, and where NumPy
        fails for want of the real arrays, the result is None.
        """
        if f is operator.getitem:  # elements of no bytes take no memory
            shape = np.shape(np.empty(np.shape(args[0]), np.dtype([]))[args[1]])
            return _stand_in(shape, args[0].dtype) if shape else args[0][args[1]]
        long: set[int] = set()
        map_arrays(lambda x: long.update(n for n in x.shape if n > _SHORT), (args, kwargs))
        # Other lengths, such as those of lists, must not be taken for ones that were cut.
        free = (n for n in itertools.count(_SHORT + 1) if n not in _list_lengths(args))
        short = dict(zip(sorted(long), free))
        cut = functools.partial(map_arrays, lambda x: _resized(x, short))
        try:
            with np.errstate(all="ignore"):
                result = f(*cut(args), **cut(kwargs))
        except Exception as error:
            if exact:
                return f(*args, **kwargs)  # for NumPy's message, with the true shapes
            if short or isinstance(error, np.linalg.LinAlgError):
                return None
            raise
        if not isinstance(result, np.ndarray) or not exact:
            return result
        return _resized(result, {cut_: n for n, cut_ in short.items()})

    def like(self, result: Any, trial: Any) -> Any:
        """A handler's `result` as plain stand-ins, with the dtypes that NumPy gave in a `trial`."""
        if isinstance(result, (tuple, list)):
            fits = isinstance(trial, (tuple, list)) and len(trial) == len(result)
            parts = map(self.like, result, trial if fits else [None] * len(result))
            kind = type(trial if fits else result)
            return getattr(kind, "_make", kind)(parts)
        if type(result) is not Tracer:
            return trial if result is None else result
        if trial is None:
            return _stand_in(result.shape, result.dtype)[()]
        return as_kind(_stand_in(result.shape, np.asarray(trial).dtype), kind_of(trial))


def _list_lengths(value: Any) -> set[int]:
    if not isinstance(value, (list, tuple)):
        return set()
    return {len(value)}.union(*map(_list_lengths, value))


def _resized(x: Any, lengths: dict[int, int]) -> Any:
    if not any(n in lengths for n in x.shape):
        return x
    return _stand_in(tuple(lengths.get(n, n) for n in x.shape), x.dtype)


@contextlib.contextmanager
def _shapes_only(tape: Tape) -> Iterator[None]:
    """Nothing that happens in here leaves a mark on the tape."""
    with (
        Scope().open(tape, replayed=True, tentative=True) as scope,
        Region(tape, mapped=True) as region,
        Scope().open(tape, shapes_only=_Shapes(region.bit)),
    ):
        try:
            yield
        finally:
            scope.roll_back()
            scope.withdraw()


def abstract(tape: Tape, leaf: Any) -> Any:
    leaf = ShapeDtype(leaf.shape, leaf.dtype) if is_device_array(leaf) else lift(leaf)
    if type(leaf) in (int, bool) or not (is_numeric(leaf) or _is_description(leaf)):
        return leaf
    kind = kind_of(leaf) if is_numeric(leaf) else ARRAY
    like = plain_array(peek(leaf)) if is_numeric(leaf) else leaf
    node = tape.input(_stand_in(tuple(like.shape), np.dtype(like.dtype)))
    return wrap(tape.record("identity", [node], (), node.value), kind)


def _is_description(leaf: Any) -> bool:
    has_type = hasattr(leaf, "shape") and isinstance(getattr(leaf, "dtype", None), (np.dtype, type))
    return has_type and not hasattr(leaf, "__array__")


def _described(leaf: Any) -> Any:
    value = peek(lift(leaf))
    return ShapeDtype(np.shape(value), np.asarray(value).dtype) if is_numeric(value) else leaf


def eval_shape(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Return the shapes and dtypes of the result of `f(*args)`, without computing it.

    Each array and number in the result is replaced by an object with a `shape`, `dtype`, `ndim` and
    `size`. Any object with a `shape` and a `dtype` may stand for an argument.

    >>> tall = np.broadcast_to(np.float32(0), (10**9, 3))
    >>> pjd.eval_shape(lambda a: (a @ a.T, np.argmax(a, axis=1)), tall)
    (ShapeDtype((1000000000, 1000000000), float32), ShapeDtype((1000000000,), int64))

    The arguments have no values, so `f` cannot branch on them, except on Python integers and
    booleans. Use `cond` for that.
    """
    check_callable(f, "eval_shape")
    with current_or_new_tape((args, kwargs)) as (tape, _), _shapes_only(tape):
        leaves, structure = flatten((args, kwargs))
        args, kwargs = unflatten(structure, (abstract(tape, leaf) for leaf in leaves))
        leaves, structure = flatten(intercept(f)(*args, **kwargs))
        return unflatten(structure, map(_described, leaves))
