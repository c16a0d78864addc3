"""The compiled members of ndarray, for instances of its subclasses and for bare arrays.

Control reaches them where a subclass has no member of its own, through `super()`, and by calls such
as `np.ndarray.view(self)`.
"""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_tracers, peek_all
from pyjdiff._numpy.conversions import any_within, bare
from pyjdiff._numpy.dispatch import without_turns
from pyjdiff._numpy.flat import FlatIterator
from pyjdiff._numpy.handlers import Args, Array, Function, Options
from pyjdiff._numpy.hooking import special_method
from pyjdiff._numpy.indexing import bare_key, getitem, indexed_by_tracer, setitem
from pyjdiff._numpy.methods import METHODS, view
from pyjdiff._numpy.overrides import is_overridden, overrides, own_arithmetic_in
from pyjdiff._numpy.plain import call_without_rule
from pyjdiff._numpy.probes import call_on_instances
from pyjdiff._numpy.python_forms import PYTHON_FORMS
from pyjdiff._numpy.python_numbers import to_complex, to_float
from pyjdiff._numpy.subclass_operators import ARITHMETIC, BINARY, COMPARISONS, UNARY, array_operator
from pyjdiff._numpy.ufuncs import call_ufunc
from pyjdiff._numpy.wrapping import base_of, default_wrap, viewed
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.refusals import refuse
from pyjdiff._trace.subclasses import array_of, class_of, holder_of, is_instance
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import Tracer, peek, value_for_text

_WRITING = frozenset("fill partition put setfield sort".split())
_VIEWS = frozenset(("T", "mT", "real", "imag"))


def _before_write(self: Any, key: Any = ...) -> None:
    if CURRENT.tape is not None:
        before_write(CURRENT.tape, array_of(self) if is_instance(self) else self, key)


def _like(self: Any, result: Any) -> Array:
    is_kept = is_instance(self) and isinstance(result, np.ndarray)
    return viewed(result, class_of(self), self) if is_kept else result


def _getitem(self: Any, key: Any) -> Array:
    array, key = bare(self), bare_key(key)
    if type(array) is np.ndarray and CURRENT.tape is not None:
        array = indexed_by_tracer(CURRENT.tape, array, key)
    return _like(self, getitem(array, key))


def _setitem(self: Any, key: Any, value: Any) -> None:
    _before_write(self, peek_all(key := bare_key(key)))
    if is_instance(self) and is_overridden(class_of(self), "__getitem__") and _is_part(self, key):
        self, key = special_method(self, "__getitem__")(key), ...  # type: ignore[misc]
    setitem(bare(self), key, value)


def _is_part(self: Any, key: Any) -> bool:
    """Whether NumPy assigns through the view that the class's own indexing gives."""
    parts = peek_all(key if type(key) is tuple else (key,))
    is_basic = all(k is None or k is ... or type(k) is slice or _is_integer(k) for k in parts)
    is_whole = len(parts) == 1 and parts[0] is ...
    return is_basic and not is_whole and isinstance(peek(bare(self))[parts], np.ndarray)


def _is_integer(key: Any) -> bool:
    return isinstance(key, (int, np.integer)) and type(key) is not bool


def _iterate(self: Any) -> Iterator[Any]:
    if not bare(self).ndim:
        raise TypeError("iteration over a 0-d array")
    return (self[i] for i in range(len(bare(self))))


def _array(self: Any, dtype: Any = None, /, *, copy: Any = None) -> Array:
    return without_turns(np.array, (bare(self), dtype), {"copy": copy}, True, None)


def _array_ufunc(_: Any, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
    operands = (*inputs, *options.get("out", ()), options.get("where"))
    if any(type(x) is not Tracer and overrides(x, "__array_ufunc__") for x in operands):
        return NotImplemented
    return call_ufunc(ufunc, method, *inputs, **options)


def _array_function(_: Any, func: Function, types: Any, args: Args, kwargs: Options) -> Any:
    if not all(issubclass(cls, np.ndarray) or cls is Tracer for cls in types):
        return NotImplemented
    args, kwargs = lift_all((tuple(args), kwargs))
    if not holds_tracer((args, kwargs)):
        return getattr(func, "_implementation", func)(*args, **kwargs)
    return without_turns(func, args, kwargs, True, own_arithmetic_in(args, kwargs, True))


def _in_place(name: str, self: Any, other: Any) -> Array:
    _before_write(self)
    return array_operator(name, self, other, in_place=True)


def _reflected(name: str, self: Any, other: Any) -> Array:
    return array_operator(name, other, self)


def _of_bare(convert: Function) -> Function:
    return lambda self: convert(bare(self))


def _as_text(name: str, self: Any, *args: Any) -> str:
    return getattr(np.ndarray, name)(map_tracers(value_for_text, self), *args)


_SPECIAL: dict[str, Function] = {
    "view": view,
    "__getitem__": _getitem,
    "__setitem__": _setitem,
    "__iter__": _iterate,
    "__contains__": lambda self, item: bool(np.any(bare(self == item))),
    "__array__": _array,
    "__array_finalize__": lambda self, parent: None,
    "__array_wrap__": default_wrap,
    "__array_ufunc__": _array_ufunc,
    "__array_function__": _array_function,
    "__copy__": lambda self: call_member("copy", self, "K"),
    "__deepcopy__": lambda self, memo: call_member("copy", self, "K"),
    "__float__": _of_bare(to_float),
    "__complex__": _of_bare(to_complex),
    **{f"__{f.__name__}__": _of_bare(f) for f in (len, bool, int, operator.index)},
    **{name: functools.partial(_as_text, name) for name in ("__repr__", "__str__", "__format__")},
    **{f"__{name}__": functools.partial(array_operator, name) for name in BINARY},
    **{f"__r{n}__": functools.partial(_reflected, n) for n in BINARY.keys() - COMPARISONS.keys()},
    **{f"__i{name}__": functools.partial(_in_place, name) for name in ARITHMETIC},
    **{f"__{n}__": functools.partial(call_ufunc, ufunc, "__call__") for n, ufunc in UNARY.items()},
}


def _on_bare(name: str, array: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_traced = holds_tracer((array, args, kwargs))
    if is_traced and name in METHODS:
        return METHODS[name](array, *args, **kwargs)
    method = getattr(np.ndarray, name)
    if is_traced:
        return call_without_rule(method, name_of(method), (array, *args), kwargs)
    return method(array, *args, **kwargs)


def call_member(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """`np.ndarray.name(*args, **kwargs)`"""
    args, kwargs = lift_all((args, kwargs))
    if name in _SPECIAL:
        return _SPECIAL[name](*args, **kwargs)
    if name in _WRITING:
        _before_write(args[0])
    compute = functools.partial(_on_bare, name)
    if name not in METHODS or name == "setflags" or not any_within(is_instance, args):
        return compute(*(args if name not in METHODS else map(bare, args)), **kwargs)
    return call_on_instances(
        getattr(np.ndarray, name), compute, PYTHON_FORMS.get(name), args, kwargs
    )


class _Address:
    """Tells whether two arrays start at the same place, and gives no access to that."""

    def __init__(self, address: int) -> None:
        self._address = address

    def __eq__(self, other: Any) -> bool:
        return self._address == getattr(other, "_address", other)


class _Flat(FlatIterator):
    def __init__(self, instance: Any) -> None:
        super().__init__(bare(instance))
        self._instance = instance

    def __getitem__(self, key: Any) -> Array:
        return _like(self._instance, super().__getitem__(key))

    def copy(self) -> Array:
        return _like(self._instance, super().copy())


def get_member(name: str, self: Any) -> Any:
    """The attribute that ndarray's own descriptor gives."""
    if name in _VIEWS:
        get = operator.attrgetter(name)
        return call_on_instances(getattr(np.ndarray, name).__get__, get, None, (self,), {})
    if name == "flat":
        return _Flat(self)
    if name == "base":
        return base_of(self)
    if name == "__array_priority__":
        return 0.0
    if name == "__array_interface__":
        interface = peek(bare(self)).__array_interface__
        return {**interface, "data": (_Address(interface["data"][0]), False)}
    if name == "__array_struct__":  # the first thing that NumPy's compiled code asks for
        refuse_conversion(self)
    return getattr(bare(self), name)


def set_member(name: str, self: Any, value: Any) -> None:
    if name == "shape" and is_instance(self):  # NumPy takes that of a view, which is finalised
        value = bare(_like(self, bare(self).reshape(value))).shape
    if name not in ("real", "imag", "flat"):
        setattr(bare(self), name, value)
        if np.ndarray.size.__get__(holder := holder_of(self)):
            getattr(np.ndarray, name).__set__(holder, peek_all(value))
        return
    _before_write(self)
    if name == "flat":
        _Flat(self)[:] = bare(value)
    else:
        setitem(getattr(bare(self), name), ..., value)


def refuse_conversion(instance: Any) -> None:
    refuse(
        f"A traced {class_of(instance).__name__} is given to code that pyjdiff cannot see into.",
        "Give that code plain numbers: convert with np.asarray and, if no gradient should flow "
        "through it, with pjd.stop_gradient.",
    )
