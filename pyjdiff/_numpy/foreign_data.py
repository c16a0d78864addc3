"""Arguments of `jit` whose numbers a program can take, but whose arithmetic it lacks.

Those are arrays of float16, and the tensors of other libraries. The function gets a stand-in.
Whatever only reads its numbers gets traced values, and anything else gets the real thing.
"""

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from pyjdiff._base.trees import items_within
from pyjdiff._ir.program import DTYPES
from pyjdiff._numpy.containers import map_items
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Args, Array, Function, Options
from pyjdiff._trace.tracer import ARRAY, PYTHON_NUMBER, Tracer, freeze, kind_of, peek

_CONVERTERS = (np.array, np.asarray, np.asanyarray, np.ascontiguousarray, np.astype)
_CLASSES = (np.float32, np.float64)
#: They make arrays of their operands, convert those to one dtype, and only then compute.
_COMBINING = (
    np.dot, np.vdot, np.inner, np.outer, np.kron, np.tensordot, np.einsum, np.where,
    np.concatenate, np.stack, np.hstack, np.vstack, np.column_stack,
)  # fmt: skip
#: Their results are the same for numbers that have been widened.
_TESTS = (
    np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal,
    np.isnan, np.isinf, np.isfinite,
)  # fmt: skip
_REARRANGING = frozenset("copy flatten ravel reshape squeeze swapaxes transpose".split())


def is_float16_data(leaf: Any) -> bool:
    return type(leaf) is np.ndarray and leaf.dtype == np.float16


def _is_wide(dtype: Any) -> bool:
    return dtype is not None and np.dtype(dtype) in DTYPES and np.dtype(dtype).kind in "fc"


def replaced(f: Function, value: Any) -> Any:
    """`value`, with `f(data)` for each stand-in among its lists, tuples and dicts."""
    if type(value) in (list, tuple, dict):
        return map_items(replaced, f, value)
    return f(value) if is_data(value) else value


def is_data(value: Any) -> bool:
    return issubclass(type(value), Data)


def plain_data(value: Any) -> Any:
    return replaced(lambda data: data.plain(), value)


class Data:
    """The stand-in for such an argument. `wide` is a tracer of its numbers."""

    __slots__ = ("wide",)

    #: Whether one has ever been made. Until then, NumPy's calls need not look for them.
    exist = False

    def __init__(self, wide: Array) -> None:
        self.wide, Data.exist = wide, True

    def plain(self) -> Any:
        """The real thing, which no program that takes other numbers can use."""
        raise NotImplementedError

    def _made_of(self, numbers: Any) -> Any:
        """The real thing that has these plain numbers."""
        raise NotImplementedError

    def _shown(self) -> Any:
        str(self.wide)  # so that the tape knows of text that depends on the numbers
        return self._made_of(peek(self.wide))

    def __repr__(self) -> str:
        return repr(self._shown())

    def __str__(self) -> str:
        return str(self._shown())

    def __format__(self, spec: str) -> str:
        return format(self._shown(), spec)

    def as_numpy(self) -> Any:
        """What `np.asarray` gives: a tracer, or a `Float16Data`."""
        raise NotImplementedError

    def as_index(self) -> Any:
        """A tracer, if NumPy would index with the array of its numbers. Else itself."""
        return self

    def __len__(self) -> int:
        return len(self.wide)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(np.asarray(self.plain()), dtype)


class Float16Data(Data, NDArrayOperatorsMixin):
    """Arithmetic in float16 gets the real array, under a guard."""

    __slots__ = ()

    #: NumPy's functions and the tracers let it go first, as they would a library's class.
    has_own_arithmetic = True
    dtype, itemsize = np.dtype(np.float16), 2

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray if kind_of(self.wide) is ARRAY else np.float16

    def plain(self) -> Any:
        return self._made_of(freeze(self.wide, "Arithmetic in float16"))

    def _made_of(self, numbers: Any) -> Any:
        narrow = np.asarray(numbers, np.float16)
        narrow.flags.writeable = False
        return narrow if kind_of(self.wide) is ARRAY else narrow[()]

    def as_numpy(self) -> Any:
        return self if kind_of(self.wide) is ARRAY else Float16Data(as_array(self.wide))

    def astype(self, dtype: Any, *args: Any, **kwargs: Any) -> Array:
        if _is_wide(dtype):
            return self.wide.astype(dtype, *args[:1])
        return self.plain().astype(dtype, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "wide":
            raise AttributeError(name)
        if name in ("shape", "ndim", "size", "item", "tolist"):
            return getattr(self.wide, name)
        if name in ("T", "mT"):
            return Float16Data(getattr(self.wide, name))
        if name in _REARRANGING:
            return lambda *args, **kwargs: Float16Data(getattr(self.wide, name)(*args, **kwargs))
        return getattr(self.plain(), name)

    def __getitem__(self, key: Any) -> Any:
        return Float16Data(self.wide[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        self.wide[key] = np.asarray(plain_data(value), np.float16)

    def __iter__(self) -> Any:
        return map(Float16Data, self.wide)

    def __bool__(self) -> bool:
        return bool(self.wide)

    def __int__(self) -> int:
        return int(self.wide)

    def __float__(self) -> float:
        return float(self.wide)

    def __array_function__(self, f: Function, types: Any, args: Args, kwargs: Options) -> Any:
        return f(*plain_data(args), **plain_data(kwargs))

    def __array_ufunc__(self, ufunc: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
        if method == "__call__" and not kwargs and len(args) == ufunc.nin:
            if _is_widened(args):
                return ufunc(*replaced(_widened, args))
            if ufunc in _TESTS and all(type(x) in (Float16Data, int, float) for x in args):
                return ufunc(*(x.wide if is_data(x) else float(np.float16(x)) for x in args))
        if [type(x) for x in kwargs.get("out", ())] == [Float16Data]:  # as for `x += y`
            (target,), written = kwargs["out"], np.array(kwargs["out"][0].plain())
            getattr(ufunc, method)(*plain_data(args), **plain_data(kwargs) | {"out": (written,)})
            if kind_of(target.wide) is not ARRAY:
                return written[()]
            target[...] = written
            return target
        return getattr(ufunc, method)(*plain_data(args), **plain_data(kwargs))


def _is_widened(operands: Any) -> bool:
    """Whether one of them is of float32 or wider, and so makes the others so."""
    arrays = (x for x in operands if type(x) is not Tracer or kind_of(x) is not PYTHON_NUMBER)
    dtypes = (getattr(x, "dtype", None) for x in arrays)
    return any(isinstance(dtype, np.dtype) and _is_wide(dtype) for dtype in dtypes)


def _widened(data: Data) -> Any:
    return data.wide if type(data) is Float16Data else data.plain()


def as_numbers(value: Any) -> Any:
    """With a tracer for each stand-in, for code that computes on float16 in float32."""
    return replaced(lambda data: x.wide if is_data(x := data.as_numpy()) else x, value)


def as_indices(key: Any) -> Any:
    if type(key) is tuple:
        return tuple([entry.as_index() if is_data(entry) else entry for entry in key])
    return key.as_index() if is_data(key) else key


def call_on_data(call: Function, f: Function, args: Args, kwargs: Options) -> Any:
    """`call(f, *args, **kwargs)` with traced values, if `f` only reads the numbers of stand-ins.

    None for any other call.
    """
    if not Data.exist:
        return None
    found: list[Data] = []
    if f in _COMBINING:
        replaced(found.append, args)
    if found:
        args = replaced(lambda data: data.as_numpy(), args)
        if f is np.where and type(args[0]) is Float16Data:  # the condition is not converted
            args = (args[0].wide, *args[1:])
        operands = list(items_within(args[f is np.where :]))
        # With `optimize`, einsum may multiply two arrays of float16 first.
        may_widen = kwargs.keys() <= {"axis", "axes"} and _is_widened(operands)
        if may_widen or Float16Data not in map(type, operands):
            return call(f, *replaced(_widened, args), **kwargs)
    elif (f in _CLASSES or f in _CONVERTERS) and args and is_data(args[0]):
        data = args[0].as_numpy()
        dtype = f if f in _CLASSES else (*args[1:2], kwargs.get("dtype"))[0]
        if type(data) is not Float16Data:
            return call(f, data, *args[1:], **kwargs)
        if _is_wide(dtype):
            return call(f, data.wide.copy(), *args[1:], **kwargs)
        if len(args) == 1 and not kwargs:
            return Float16Data(call(f, data.wide))
    return None
