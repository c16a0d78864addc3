"""NumPy's functions and methods, on instances of subclasses of ndarray.

NumPy first runs on *probes*: copies whose classes only note what is done with them. If it uses no
member that the real classes override, the handler computes on the bare arrays, and each result gets
its class as the probe's did. If not, NumPy's own Python code is traced, and calls those members.
"""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._base.libraries import package_of
from pyjdiff._numpy.containers import map_arrays, map_items
from pyjdiff._numpy.conversions import any_within, as_element, bare, map_within
from pyjdiff._numpy.handlers import Args, Function, Options
from pyjdiff._numpy.hooking import traced
from pyjdiff._numpy.overrides import is_overridden
from pyjdiff._numpy.plain import run_noting_errors
from pyjdiff._numpy.wrapping import viewed, wrapped
from pyjdiff._trace.refusals import refuse
from pyjdiff._trace.subclasses import array_of, class_of, is_instance
from pyjdiff._trace.tracer import lift, peek

#: Members that say nothing of how an instance computes, or that probes have for themselves.
_UNWATCHED = frozenset(
    """
    __array_finalize__ __array_priority__ __array_wrap__ __class__ __class_getitem__ __delattr__
    __dir__ __doc__ __format__ __getattribute__ __hash__ __init__ __init_subclass__ __module__
    __new__ __reduce__ __reduce_ex__ __repr__ __setattr__ __setstate__ __getstate__ __str__
    __subclasshook__
    """.split()
)
_WATCHED = [name for name in dir(np.ndarray) if name not in _UNWATCHED]
_TO_ELEMENTS = {"__float__": "f", "__complex__": "c", "__int__": "i", "__bool__": "b"}


class _Used(BaseException):
    """Ends a run in which NumPy has come to a member that the real class overrides."""


class _Origin(NamedTuple):
    """The instance that a probe comes from, and the arguments of `__array_wrap__` if by that."""

    instance: Any
    wrapping: Args | None = None


@dataclass
class _Run:
    #: By the id of each probe that stands for an argument: itself, and that argument.
    arguments: dict[int, tuple[Any, Any]] = field(default_factory=dict)
    #: The first member that the real class overrides, and the instance that it was asked of.
    used: str | None = None
    owner: Any = None
    made: int = 0


class _Probe(np.ndarray):
    _of: Any
    _run: _Run | None = None
    _origin = _Origin(None)

    def __array_finalize__(self, parent: Any) -> None:
        if getattr(parent, "_run", None) is not None:  # a masked array passes attributes on
            self._run, self._origin = parent._run, _Origin(parent._origin.instance)
            parent._run.made += 1

    def _use(self, name: str) -> None:
        if self._run is not None and self._run.used is None:
            self._run.used, self._run.owner = name, self._origin.instance
        raise _Used

    def __array_wrap__(self, array: Any, *details: Any) -> Any:
        if details and details[0] is not None and is_overridden(self._of, "__array_wrap__"):
            self._use("__array_wrap__")
        result: Any = super().__array_wrap__(np.asarray(array))
        result._origin = _Origin(self._origin.instance, details and (None, *details[1:]))
        return result


def _watcher(name: str) -> Any:
    def use(self: _Probe, *_: Any, **__: Any) -> None:
        self._use(name)

    return use if callable(getattr(np.ndarray, name)) else property(use, use)


@functools.lru_cache(maxsize=1024)
def _probe_class(cls: Any, priority: float) -> Any:
    members = {name: _watcher(name) for name in _WATCHED if is_overridden(cls, name)}
    return type(cls.__name__, (_Probe,), {**members, "_of": cls, "__array_priority__": priority})


def _copied(array: Any) -> Any:
    plain = peek(array)
    return plain.copy("K") if isinstance(plain, np.ndarray) else plain


def _with_probes(run: _Run, value: Any) -> Any:
    if not is_instance(value):
        is_nested = isinstance(value, (list, tuple)) or type(value) is dict
        return (
            map_items(lambda _, x: _with_probes(run, x), id, value)
            if is_nested
            else map_arrays(_copied, value)
        )
    for probe, instance in run.arguments.values():
        if instance is value:
            return probe
    cls = _probe_class(class_of(value), float(value.__array_priority__))
    probe = _copied(array_of(value)).view(cls)
    probe._run, probe._origin = run, _Origin(value)
    run.arguments[id(probe)] = probe, value
    return probe


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


def _with_classes(run: _Run, result: Any, probed: Any, real: Any) -> Any:
    """`real` is what NumPy has given for the real instances, or else `probed` again."""
    if isinstance(probed, (list, tuple)):
        if not any_within(is_instance, (probed, real)):
            return result
        parts = [_with_classes(run, *each) for each in zip(result, probed, real, strict=True)]
        return getattr(type(probed), "_make", type(probed))(parts)
    if not is_instance(real):
        return result
    if not isinstance(probed, _Probe):  # `__array_finalize__` has given axes to a scalar
        parent = next(x for _, x in run.arguments.values() if class_of(x) is type(real))
        return viewed(np.reshape(result, real.shape), type(real), parent)
    instance, wrapping = probed._origin
    # A probe is dense, so NumPy may have returned it where it would copy the real thing.
    if id(probed) in run.arguments and _is_same_array(result, lift(array_of(instance))):
        return lift(instance)
    if real is not probed and real.shape != np.shape(result):
        result = np.reshape(result, real.shape)
    if wrapping is not None and instance is not None:
        return wrapped(instance, result, *wrapping)
    return viewed(result, probed._of, instance)


def _is_same_array(a: Any, b: Any) -> bool:
    a, b = np.asarray(peek(a)), peek(b)
    return a.strides == b.strides and (not a.size or np.may_share_memory(a, b))


def _has_own_members(instance: Any) -> bool:
    return any(name in vars(_probe_class(class_of(instance), 0.0)) for name in _WATCHED)


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, (type, np.ndarray))


def _is_known_to_numpy(instance: Any) -> bool:
    """Its code asks for these classes by name, and takes a probe for none of them."""
    return any(package_of(base) == "numpy" for base in class_of(instance).__mro__[:-2])


def _run_on_probes(f: Function, args: Args, kwargs: Options) -> tuple[_Run, Any]:
    run = _Run()
    try:
        with np.errstate(all="ignore"):
            return run, run_noting_errors(f, *_with_probes(run, (args, kwargs)))
    except _Used:
        run.used = run.used or "a member"
    except Exception:
        if run.used is None:
            raise
    return run, None


def _agree(probed: Any, real: Any, in_form: bool) -> bool:
    """In their numbers, and if `in_form` in their shapes and classes too."""
    for a, b in itertools.zip_longest(_leaves(probed), _leaves(real)):
        is_same_class = (a._of if isinstance(a, _Probe) else type(a)) is type(b)
        a, b = np.asarray(a), np.asarray(b)
        if in_form and not (is_same_class and a.shape == b.shape):
            return False
        are_floats = a.dtype.kind in "fc" and b.dtype.kind in "fc"
        if a.dtype != object and not np.array_equal(a.ravel(), b.ravel(), are_floats):
            return False
    return True


def call_on_instances(
    f: Function, compute: Function, in_python: Function | None, args: Args, kwargs: Options
) -> Any:
    """`f` is NumPy's own code, and `compute` the same for bare arrays and tracers.

    `in_python` is what to trace if that will not do: `f` itself, unless it is compiled.
    """
    if in_python is not None and any_within(_is_function, (*args, *kwargs.values())):
        return traced(in_python)(*args, **kwargs)  # a probe must not reach the user's function
    run, probed = _run_on_probes(f, args, kwargs)
    instances, real = [instance for _, instance in run.arguments.values()], probed
    # NumPy has made instances on its way, which their `__array_finalize__` might have changed.
    has_others = run.made > sum(isinstance(x, _Probe) for x in _leaves(probed))
    has_others &= any(is_overridden(class_of(x), "__array_finalize__") for x in instances)
    if in_python and (run.used or (has_others and any(map(_has_own_members, instances)))):
        return traced(in_python)(*args, **kwargs)
    if run.used:
        return compute(*_for_compiled_code(f, run.used, args, run.owner), **kwargs)
    if (has_others or any(map(_is_known_to_numpy, instances))) and not _is_empty(f):
        with np.errstate(all="ignore"):
            real = run_noting_errors(f, *map_arrays(_copied, (args, kwargs)))
        if not _agree(probed, real, in_form=in_python is not None):
            if in_python is not None:
                return traced(in_python)(*args, **kwargs)
            _refuse(f, "__array_finalize__", instances[0])
    args, kwargs = map_within(bare, (args, kwargs))
    return _with_classes(run, compute(*args, **kwargs), probed, real)


def _is_empty(f: Function) -> bool:
    """Whether the numbers of its result are arbitrary."""
    return getattr(f, "__name__", "") == "empty_like"


def _for_compiled_code(f: Function, used: str, args: Args, instance: Any) -> Args:
    """The arguments, once the member that compiled code would call has been called with hooks."""
    if type(f) not in (BuiltinFunctionType, MethodDescriptorType) and f not in np.ScalarType:
        _refuse(f, used, instance)
    if used in _TO_ELEMENTS:
        return map_within(functools.partial(as_element, kind=_TO_ELEMENTS[used]), args)
    if used not in ("__iter__", "__len__", "__getitem__") or not any(x is instance for x in args):
        _refuse(f, used, instance)
    return tuple(list(map(as_element, x)) if x is instance else x for x in args)


def _refuse(f: Function, used: str, instance: Any) -> NoReturn:
    refuse(
        f"{name_of(f)} depends on {used} of a {class_of(instance).__name__}, in a way that "
        "pyjdiff cannot follow.",
        "Apply it to plain arrays: convert them with np.asarray.",
    )
