"""Arithmetic between traced values and xarray's DataArrays.

Its result is an ordinary tracer. Without the trace it would have been a DataArray, whose `std`,
`sum` and `[0]` are not NumPy's. So its labels are kept beside it, and the hooks send here what the
user's code does with it. xarray runs first, on plain values, and gives the labels of each result.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._capture import objects, operands
from pyjdiff._ext.labelled.arrays import by_position, labelled_like, untraced
from pyjdiff._ext.labelled.operators import ARITHMETIC, COMPARISONS, SIGNS
from pyjdiff._ext.xarray.alignment import aligned, is_data_array, reduced_axes
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._trace.labels import LABELS, is_labelled, with_values
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import freeze, lift, view_of
from pyjdiff._trace.views import steps_from_strides

Function = Callable[..., Any]

REDUCTIONS = "sum prod mean std var min max median".split()
RUNNING = ("cumsum", "cumprod")
#: Methods that only move elements about.
_SELECTORS = frozenset("isel sel transpose squeeze head tail".split())
_DESCRIPTIONS = frozenset("shape ndim size dtype name dims coords sizes".split())


def frozen(value: Any, consumer: str) -> Any:
    """`untraced` for a value that will be used, and so must carry no gradient."""
    if callable(value):
        refuse_function(f"{consumer} that is a function")
    if type(value) is tuple:
        return tuple(frozen(part, consumer) for part in value)
    plain = freeze(lift(value), consumer)
    return with_values(LABELS[id(value)][1], np.array(plain)) if id(value) in LABELS else plain


def _laid_out(x: Any, result: Any) -> Any:
    labels = LABELS[id(x)][1] if id(x) in LABELS else x
    return aligned(by_position(x), labels, result) if is_labelled(labels) else lift(x)


def elementwise(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    expected = f(*map(untraced, args), **{name: untraced(x) for name, x in kwargs.items()})
    options = {name: _laid_out(x, expected) for name, x in kwargs.items()}
    return labelled_like(expected, f(*[_laid_out(x, expected) for x in args], **options))


def product(left: Any, right: Any) -> Any:
    """Over the dimensions that they share."""
    expected = untraced(left) @ untraced(right)
    if not is_data_array(expected):
        return labelled_like(expected, by_position(left) @ by_position(right))
    terms = elementwise(operator.mul, left, right)
    return labelled_like(expected, np.sum(terms, reduced_axes(untraced(terms), expected)))


def reduce(name: str, x: Any, /, *args: Any, **options: Any) -> Any:
    plain = untraced(x)
    expected = getattr(plain, name)(*args, **options)
    has_rule = len(args) <= 1 and options.keys() <= {"axis", "dim", "ddof", "skipna"}
    if not has_rule or (name in RUNNING and plain.ndim != 1):
        refuse_function(f"{type(plain).__name__}.{name} in this form")
    f = getattr(np, "nan" * (options.get("skipna") in (None, True)) + name)
    if name in RUNNING:
        return labelled_like(expected, f(x))
    ddof = {"ddof": options.get("ddof", 0)} if name in ("std", "var") else {}
    return labelled_like(expected, f(x, reduced_axes(plain, expected), **ddof))


def _numbered(x: Any) -> Any:
    return np.arange(x.size).reshape(x.shape)


def _choose(x: Any, choose: Function, numbers: Any) -> Any:
    """The library's choice among the `numbers`, which are the flat positions of the elements."""
    like = LABELS[id(x)][1]
    chosen, shifted = (choose(with_values(like, values)) for values in (numbers, numbers + 1))
    positions = np.asarray(chosen)
    # Gaps and coordinates do not shift with them.
    if positions.dtype.kind != "i" or not np.array_equal(positions + 1, shifted):
        refuse_function(f"This selection from a {type(untraced(x)).__name__}")
    return chosen


def select(x: Any, choose: Function) -> Any:
    chosen = _choose(x, choose, numbers := _numbered(x))
    positions = np.asarray(chosen)
    if not np.may_share_memory(positions, numbers):
        return labelled_like(chosen, np.ravel(x)[positions[()]])
    strides = tuple(stride // positions.itemsize for stride in positions.strides)
    steps = steps_from_strides(x.shape, int(positions.flat[0]), positions.shape, strides)
    return labelled_like(chosen, view_of(x, steps))  # as the library's is a view


def _values(x: Any, dtype: Any = None, copy: bool = False) -> Any:
    if copy or (dtype is not None and np.dtype(dtype) != x.dtype):
        return np.copy(x).astype(dtype or x.dtype)
    return view_of(x, (), np.asarray(untraced(x)).flags.writeable)


def _clip(x: Any, low: Any = None, high: Any = None, **named: Any) -> Any:
    low, high = named.pop("min", low), named.pop("max", high)
    if named:
        refuse_function("DataArray.clip in this form")
    x = x if low is None else elementwise(np.maximum, x, low)
    return x if high is None else elementwise(np.minimum, x, high)


def _as_table(x: Any, name: str) -> Any:
    table = getattr(untraced(x), name)()
    return labelled_like(table, np.reshape(np.copy(x), table.shape))


def _attribute(x: Any, name: str) -> Any:
    like = LABELS[id(x)][1]
    if not hasattr(like, name) or name == "item":
        return getattr(x, name)
    if name in _DESCRIPTIONS:
        return getattr(like, name)
    if name in (*REDUCTIONS, *RUNNING):
        return functools.partial(reduce, name, x)
    if name in _SELECTORS:
        return lambda *args, **kwargs: select(x, operator.methodcaller(name, *args, **kwargs))
    if name == "T":
        return select(x, operator.attrgetter(name))
    match name:
        case "values" | "data":
            return _values(x)
        case "to_numpy":
            return functools.partial(_values, x)
        case "to_series" | "to_pandas" if x.ndim:
            return functools.partial(_as_table, x, name)
        case "loc":
            return Operand(x, operator.attrgetter(name))
        case "copy":
            return lambda: labelled_like(like, np.copy(x))
        case "clip" | "dot":
            return functools.partial(_clip if name == "clip" else product, x)
    return getattr(frozen(x, f"{type(like).__name__}.{name}"), name)


class Operand:
    """Takes the place of a value for one operator or subscript."""

    def __init__(self, target: Any, indexer: Function = lambda x: x) -> None:
        self._target, self._indexer = target, indexer

    def __getitem__(self, key: Any) -> Any:
        key = frozen(key, "A label")
        return select(self._target, lambda positions: self._indexer(positions)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        key, target = frozen(key, "A label"), self._target
        try:
            chosen = _choose(
                target, lambda positions: self._indexer(positions)[key], _numbered(target)
            )
        except KeyError:
            refuse_function("Adding a label to a labelled array")
        target[np.unravel_index(np.asarray(chosen), target.shape)] = _laid_out(value, chosen)

    def __bool__(self) -> bool:
        bool(untraced(self._target))
        return bool(self._target)

    def __iter__(self) -> Any:
        return (self[i] for i in range(len(self._target)))

    def __contains__(self, item: Any) -> bool:
        return item in self._target

    def __round__(self, *digits: Any) -> Any:
        return elementwise(np.round, self._target, *digits)

    def __divmod__(self, right: Any) -> Any:
        return operator.floordiv(self, right), operator.mod(self, right)

    def __deepcopy__(self, *_memo: Any) -> Any:
        return _attribute(self._target, "copy")()

    __copy__ = __deepcopy__

    def __matmul__(self, right: Any) -> Any:
        return product(self._target, right)


def _define_operator(name: str, has_update: bool) -> None:
    def apply(self: Operand, *right: Any) -> Any:
        return elementwise(getattr(operator, f"__{name}__"), self._target, *right)

    def update(self: Operand, right: Any) -> Any:
        result, target = apply(self, right), self._target
        if isinstance(target, np.ndarray):  # as is a tracer that stands for one
            operands.store((result, target, ...))[1][...] = result
        elif is_labelled(target) and CURRENT.tape is not None:
            CURRENT.tape.replaced[id(target)] = target
        return target if id(target) in LABELS else result

    setattr(Operand, f"__{name}__", apply)
    if has_update:
        setattr(Operand, f"__i{name}__", update)


for _name in ARITHMETIC:
    _define_operator(_name, has_update=True)
for _name in (*COMPARISONS, *SIGNS):
    _define_operator(_name, has_update=False)


class Owner(objects.Owner):
    """Takes the place of a tracer with labels for one attribute."""

    def __init__(self, target: Any) -> None:
        objects.Owner.__init__(self, target, functools.partial(_attribute, target))

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_function(f"Assigning the {name} of a labelled array")
