"""Routing a call to one of NumPy's functions that has tracers among its arguments.

NumPy itself always runs first, on the plain values, so errors, dtypes and values are its own.
A handler then says the same thing in primitives, and may take its arguments to be valid.
"""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NoReturn, TypeVar

import numpy as np

from pyjdiff._devices.arrays import is_device_array
from pyjdiff._errors import name_of
from pyjdiff._numpy.options import NoRule as NoRule
from pyjdiff._numpy.options import name_surplus, options_for
from pyjdiff._numpy.overwriting import overwritten, permissions_in
from pyjdiff._tracing.session import check_plain
from pyjdiff._tracing.tape import CURRENT, Node, bind, cast, guard, refuse
from pyjdiff._tracing.tracer import (
    Tracer,
    freeze,
    freeze_ignoring_gradient,
    kind_of,
    lift,
    node_of,
    peek,
    wrap,
)

#: An ndarray, a number or a tracer.
Array = Any
Function = Callable[..., Any]
F = TypeVar("F", bound=Function)

HANDLERS: dict[Any, Function] = {}
#: Handlers that write, or that are too common to run twice; they raise NumPy's errors themselves.
_DIRECT: set[Any] = set()
#: The ids of those that run with no tracer among the arguments, since an iterator may yield one.
_ALWAYS: set[int] = set()
#: Functions whose handlers are right for complex numbers, and those that have another for them.
COMPLEX_SAFE: set[Any] = set()
COMPLEX_HANDLERS: dict[Any, Function] = {}

_NESTING = (list, tuple, dict)
_PLAIN_ATOMS = frozenset((int, float, bool, str, type(None)))


def implements(
    *functions: Any, direct: bool = False, always: bool = False, complex: bool = False
) -> Callable[[F], F]:
    def register(handler: F) -> F:
        HANDLERS.update(dict.fromkeys(functions, handler))
        _DIRECT.update(functions if direct else ())
        _ALWAYS.update(map(id, functions if always else ()))
        COMPLEX_SAFE.update(functions if complex else ())
        return handler

    return register


def takes_stand_ins(f: Any) -> bool:
    """Whether the handler of `f` runs whatever its arguments are, and so sees them itself."""
    return id(f) in _ALWAYS


def implements_complex(f: Any) -> Callable[[F], F]:
    """The handler to use in place of the usual one when an operand is complex."""

    def register(handler: F) -> F:
        COMPLEX_HANDLERS[f] = handler
        return handler

    return register


class ArrayLike:
    """An object that NumPy would convert to an array, which may be a traced one."""

    def as_array(self) -> Array:
        raise NotImplementedError


def map_arrays(f: Function, value: Any) -> Any:
    """Containers in which nothing changes are returned as they are."""
    kind = type(value)
    if kind is Tracer or kind is np.ndarray:
        return f(value)
    if kind is slice:
        return slice(*map_arrays(f, (value.start, value.stop, value.step)))
    if not isinstance(value, _NESTING):
        if isinstance(value, ArrayLike):
            return f(value.as_array())
        return f(value) if is_device_array(value) else value
    return map_items(map_arrays, f, value)


def map_items(walk: Function, f: Function, value: Any) -> Any:
    """A list, tuple or dict with `walk(f, item)` for each item; itself, if none changes."""
    old = value.values() if isinstance(value, dict) else value
    new = [walk(f, item) for item in old]
    if all(a is b for a, b in zip(old, new)):
        return value
    if isinstance(value, dict):
        return dict(zip(value, new))
    return tuple(new) if isinstance(value, tuple) else new


def map_tracers(f: Function, value: Any) -> Any:
    return map_arrays(lambda leaf: f(leaf) if type(leaf) is Tracer else leaf, value)


def lift_all(value: Any) -> Any:
    return map_arrays(lift, value)


def peek_all(value: Any) -> Any:
    return map_arrays(peek, value)


def tracers_in(value: Any) -> Iterator[Tracer]:
    if type(value) is Tracer:
        yield value
    elif type(value) is slice:
        yield from tracers_in((value.start, value.stop, value.step))
    elif isinstance(value, _NESTING):
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in _PLAIN_ATOMS:
                yield from tracers_in(item)


def holds_tracer(value: Any) -> bool:
    return next(tracers_in(value), None) is not None


def holds_complex(value: Any) -> bool:
    if isinstance(value, _NESTING):
        return any(map(holds_complex, value.values() if isinstance(value, dict) else value))
    if type(value) is Tracer or isinstance(value, (np.ndarray, np.generic)):
        return value.dtype.kind == "c"
    return isinstance(value, complex)


def _is_differentiated(value: Any) -> bool:
    return any(node_of(tracer).is_differentiated for tracer in tracers_in(value))


def run_plain(f: Function, *args: Any, **kwargs: Any) -> Any:
    """Run NumPy's own code on plain values during a trace."""
    if CURRENT.tape is not None and CURRENT.tape.shapes_only:
        return CURRENT.tape.shapes_only.of_call(f, args, kwargs, exact=True)
    return _run_noting_errors(f, args, kwargs)


def _run_noting_errors(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    try:
        return f(*args, **kwargs)
    except Exception:
        # The user may catch it, and then the trace holds only for values that raise.
        if CURRENT.tape is not None:
            CURRENT.tape.unrepeatable = RAISED
        raise


RAISED = "catches an error that NumPy raised"


def guard_finite(result: Any) -> None:
    """For an operation that raises instead of giving NaN or infinity, which a replay would not."""
    for tracer in tracers_in(result):
        node = node_of(tracer)
        if node.tape.replayed and node.dtype.kind in "fc":
            size = bind("absolute", (node,))
            finite = bind("less", (size, size.dtype.type(np.inf)))
            if not guard(finite).all():
                node.tape.unrepeatable = "computes NaN or infinity where that may raise an error"


#: Gives another object whenever `np.errstate` changes, far more quickly than `np.geterr`.
_error_state = getattr(getattr(np._core.umath, "_extobj_contextvar", None), "get", object)  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=8)
def _raises(_state: object) -> bool:
    return "raise" in np.geterr().values()


def honour_errstate(result: Any) -> Any:
    if _raises(_error_state()) and CURRENT.tape is not None and CURRENT.tape.replayed:
        guard_finite(result)
    return result


@functools.cache
def _scipy_modules() -> list[str]:
    package = importlib.import_module("pyjdiff._scipy")
    return [module.name for module in pkgutil.iter_modules(package.__path__)]


def _scipy_handler(f: Function) -> Function | None:
    for name in _scipy_modules():
        if f"scipy.{name}" in sys.modules:
            importlib.import_module(f"pyjdiff._scipy.{name}")
    return HANDLERS.get(f)


def dispatch(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`f(*args, **kwargs)`, recorded."""
    if f is not np.fromiter:  # which consumes a `flat`, where the others convert it
        args, kwargs = lift_all(args), lift_all(kwargs)
    if type(kwargs.get("like")) is Tracer:  # it asks for an ndarray, which is the default
        kwargs = {name: value for name, value in kwargs.items() if name != "like"}
    if not holds_tracer((args, kwargs)) and (id(f) not in _ALWAYS or CURRENT.tape is None):
        return f(*args, **kwargs)
    handler = (HANDLERS.get(f) or _scipy_handler(f)) if isinstance(f, Hashable) else None
    if handler is None:
        return call_without_rule(f, name_of(f), args, kwargs)
    args, kwargs = name_surplus(f, handler, args, kwargs)
    # `overwrite_input` only allows a write, and NumPy's own run must not make it.
    options = {k: value for k, value in kwargs.items() if k not in ("out", "overwrite_input")}
    out = kwargs.get("out")
    try:
        if permissions_in(options):
            return _dispatch_overwriting(f, args, options)
        takes_complex = f in COMPLEX_SAFE
        if not takes_complex and holds_complex((args, options)):
            if f not in COMPLEX_HANDLERS:
                raise NoRule("complex numbers")
            handler, takes_complex = COMPLEX_HANDLERS[f], True
        taken = options_for(f, handler, len(args), options)
        if f in _DIRECT:
            result = handler(*args, **taken)
        elif CURRENT.tape is not None and (shapes := CURRENT.tape.shapes_only):
            trial = shapes.of_call(f, peek_all(args), peek_all(options), exact=False)
            result = handler(*args, **taken)
            result = _adopt(result, shapes.like(result, trial))
        else:
            plain = peek_all(args)
            expected = run_plain(f, *plain, **peek_all(options))
            if not takes_complex and holds_complex(expected):
                raise NoRule("a complex result")
            with np.errstate(all="ignore"):  # NumPy has warned already
                result = _adopt(handler(*args, **taken), expected)
            if args and expected is plain[0] and type(expected) is np.ndarray:
                result = args[0]  # the very object, whose shape and flags can be assigned
    except NoRule as reason:
        return call_without_rule(f, f"{name_of(f)} with {reason}", args, kwargs)
    honour_errstate(result)
    return result if out is None else store_output(out, result)


def _dispatch_overwriting(f: Function, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    permissions = {name: bool(options[name]) for name in permissions_in(options)}
    options = {name: value for name, value in options.items() if name not in permissions}
    operands = [*args, *options.values()]

    def run(values: list[Any]) -> Any:
        named = dict(zip(options, values[len(args) :]), **permissions)
        return run_plain(f, *values[: len(args)], **named)

    reused = overwritten(run, peek_all(operands)) if any(permissions.values()) else None
    result = dispatch(f, args, options)
    return result if reused is None else store_output(operands[reused], result)


def store_output(out: Array, result: Array) -> Array:
    """What `out=` does."""
    if np.broadcast_shapes(out.shape, np.shape(result)) != out.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {out.shape} doesn't match the "
            f"broadcast shape {np.broadcast_shapes(out.shape, np.shape(result))}"
        )
    dispatch(np.copyto, (out, result), {})
    return lift(out)


def rehearsed(f: Function, handler: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For a direct handler that does want NumPy's `f` to run first."""
    if CURRENT.tape is not None and (shapes := CURRENT.tape.shapes_only):
        trial = shapes.of_call(f, peek_all(args), peek_all(kwargs), exact=False)
        result = handler(*args, **kwargs)
        return _adopt(result, shapes.like(result, trial))
    expected = run_plain(f, *peek_all(args), **peek_all(kwargs))
    with np.errstate(all="ignore"):
        return _adopt(handler(*args, **kwargs), expected)


def _adopt(result: Any, expected: Any) -> Any:
    """A handler's result, with the value, dtype and aliasing of NumPy's own."""
    if isinstance(expected, (tuple, list)):
        parts = [_adopt(*pair) for pair in zip(result, expected, strict=True)]
        return getattr(type(expected), "_make", type(expected))(parts)
    if type(result) is not Tracer:
        return _unshared(expected)
    check_plain(expected)
    value, node = np.asarray(expected), node_of(result)
    if value.shape != node.shape:
        raise AssertionError(f"traced a shape of {node.shape} where NumPy gives {value.shape}")
    base = result if result._base is None else result._base
    if expected is value and np.may_share_memory(value, base._node.value):
        return result
    node = cast(node, value.dtype)
    return wrap(Node(node.tape, node.id, value, node.regions), kind_of(expected))


def _unshared(value: Any) -> Any:
    tape = CURRENT.tape
    assert tape is not None
    return tape.detached(Node(tape, 0, value, 0)).value


def call_without_rule(f: Function, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call `f` on plain values, provided that this loses no gradient."""
    if not _is_differentiated((args, kwargs)):
        args, kwargs = map_tracers(lambda tracer: freeze(tracer, name), (args, kwargs))
    elif isinstance(f, Hashable) and f in _DISCRETE:
        args, kwargs = map_tracers(freeze_ignoring_gradient, (args, kwargs))
    else:
        refuse_function(name)
    try:
        return _run_noting_errors(f, args, kwargs)
    except ValueError as error:
        if "read-only" not in str(error):  # frozen copies are, so that no write is lost
            raise
    refuse(f"{name} writes into a traced array, which is not supported.", "Assign by indexing.")


#: Their results are integers or booleans, so they may run plain where their handlers decline.
_DISCRETE = frozenset(
    getattr(np, name)
    for name in """
        searchsorted digitize lexsort argpartition nanargmax nanargmin array_equiv isin signbit
        isposinf isneginf
    """.split()
)


def refuse_function(name: str) -> NoReturn:
    refuse(
        f"{name} has no differentiation rule.",
        "Write this step with NumPy functions that pyjdiff supports or, if no gradient should "
        "flow through it, pass its arguments through pjd.stop_gradient.",
    )
