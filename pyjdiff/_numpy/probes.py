"""NumPy's functions and methods, on instances of subclasses of ndarray.

NumPy first runs on *probes*: copies whose classes only note what is done with them. If it uses no
member that the real classes override, the handler computes on the bare arrays, and each result gets
its class as the probe's did. If not, NumPy's own Python code is traced, and calls those members.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import name_of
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
    used: str | None = None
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
        if self._run is not None:
            self._run.used = self._run.used or name
        raise _Used

    def __array_wrap__(self, array: Any, *details: Any) -> Any:  # type: ignore[override]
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
        return map_items(_with_probes, run, value) if is_nested else map_arrays(_copied, value)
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


def _with_classes(run: _Run, result: Any, probed: Any) -> Any:
    if isinstance(probed, (list, tuple)) and any_within(lambda x: isinstance(x, _Probe), probed):
        parts = [_with_classes(run, *pair) for pair in zip(result, probed, strict=True)]
        return getattr(type(probed), "_make", type(probed))(parts)
    if not isinstance(probed, _Probe):
        return result
    instance, wrapping = probed._origin
    # A probe is dense, so NumPy may have returned it where it would copy the real thing.
    if id(probed) in run.arguments and _is_same_array(result, lift(array_of(instance))):
        return lift(instance)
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


def call_on_instances(
    f: Function, compute: Function, in_python: Function | None, args: Args, kwargs: Options
) -> Any:
    """`f` is NumPy's own code, and `compute` the same for bare arrays and tracers.

    `in_python` is what to trace if that will not do: `f` itself, unless it is compiled.
    """
    if in_python is not None and any_within(_is_function, (*args, *kwargs.values())):
        return traced(in_python)(*args, **kwargs)  # a probe must not reach the user's function
    run, probed = _Run(), None
    try:
        with np.errstate(all="ignore"):
            probed = run_noting_errors(f, *_with_probes(run, (args, kwargs)))
    except _Used:
        run.used = run.used or "a method"
    except Exception:
        if run.used is None:
            raise
    instances = [instance for _, instance in run.arguments.values()]
    # NumPy has made instances on the way, which `__array_finalize__` might have changed.
    has_others = run.made > sum(isinstance(x, _Probe) for x in _leaves(probed))
    has_others &= any(is_overridden(class_of(x), "__array_finalize__") for x in instances)
    if in_python is not None and (
        run.used or (has_others and any(map(_has_own_members, instances)))
    ):
        return traced(in_python)(*args, **kwargs)
    if run.used in _TO_ELEMENTS:
        convert = functools.partial(as_element, kind=_TO_ELEMENTS[run.used])
        args, kwargs = map_within(convert, (args, kwargs))
        return compute(*args, **kwargs)
    if run.used:
        refuse(
            f"{name_of(f)} calls {run.used} of a {class_of(instances[0]).__name__} from compiled "
            "code, which pyjdiff cannot follow.",
            "Apply it to plain arrays: convert them with np.asarray.",
        )
    bare_args, bare_kwargs = map_within(bare, (args, kwargs))
    result = _with_classes(run, compute(*bare_args, **bare_kwargs), probed)
    if has_others and not any(id(x) in run.arguments for x in _leaves(probed)):
        _check_against_real(f, result, args, kwargs)
    return result


def _numbers_of(value: Any) -> Any:
    return np.asarray(peek(lift(array_of(value) if is_instance(value) else value)))


def _check_against_real(f: Function, result: Any, args: Args, kwargs: Options) -> None:
    if (expected := _real_result(f, args, kwargs)) is None:
        return
    for ours, real in zip(_leaves(result), _leaves(expected)):
        a, b = _numbers_of(ours), _numbers_of(real)
        if a.shape != b.shape or not np.allclose(a, b, 1e-5, 0, equal_nan=True):
            refuse(
                f"{name_of(f)} makes arrays on its way whose `__array_finalize__` changes its "
                "result, which pyjdiff does not follow.",
                "Apply it to plain arrays: convert them with np.asarray.",
            )


def _real_result(f: Function, args: Args, kwargs: Options) -> Any:
    args, kwargs = map_arrays(_copied, (args, kwargs))
    with np.errstate(all="ignore"):
        return f(*args, **kwargs)
