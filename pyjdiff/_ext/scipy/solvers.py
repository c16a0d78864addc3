"""Calls to SciPy's solvers from the user's code, and what their adapters share.

Whether a call involves traced values shows only once its function runs. So SciPy starts as usual,
and at the first sign of one the call is made again as a statement.
"""

import contextlib
import functools
import importlib
import inspect
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.state.calls import hooks_its_functions
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.scipy.stand_ins import call_library, holds_stand_in
from pyjdiff._numpy.containers import holds_differentiated, holds_tracer, lift_all, tracers_in
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Function, NoRule
from pyjdiff._numpy.plain import RAISED, refuse_function
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.tape import CURRENT, Tape, guard, refuse
from pyjdiff._trace.tracer import freeze, freeze_ignoring_gradient, lift, node_of, peek
from pyjdiff._transforms.control.attempts import Attempt

#: From the solver and the arguments that it was given, by name, to its result.
Adapter = Callable[[Function, dict[str, Any]], Any]

_ADAPTERS: dict[Function, Adapter] = {}
#: Where the adapters of each package of SciPy are.
_MODULES = {"optimize": "optimize", "integrate": "ode.adapters"}


def adapts(*solvers: Function) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        _ADAPTERS.update(dict.fromkeys(solvers, adapter))
        return adapter

    return register


class _Traced(BaseException):
    """Ends SciPy's own run, when its function turns out to read a traced value."""


def _run_scipy(tape: Tape, f: Function, args: Any, kwargs: Any, on_traced: Function) -> Any:
    """`on_traced(is_differentiated)` is told when a function that SciPy calls is not plain."""

    def watched(function: Any, is_first: bool = False) -> Any:
        if type(function) in (list, tuple) and any(map(callable, function)):  # events
            return type(function)(map(watched, function))
        is_function = type(function) in (FunctionType, MethodType, functools.partial)
        is_object = callable(function) and (is_first or is_users_class(type(function)))
        if not (is_function or is_object):
            return function

        def call(*args: Any, **kwargs: Any) -> Any:
            with Region(tape, differentiated=False) as region:
                result = lift_all(intercept(function)(*args, **kwargs))
            if len(tape.statements) > region.start or holds_tracer(result):
                # A function that only compares a value would leave it with a gradient of zero.
                ops = {statement.op for statement in tape.statements[region.start :]}
                read = () if "stop_gradient" in ops else region.captures.values()
                nodes = [*read, *map(node_of, tracers_in(result))]
                on_traced(any(node.is_differentiated for node in nodes))
            return result

        vars(call).update(getattr(function, "__dict__", {}) if is_function else {})
        vars(call).pop("__wrapped__", None)
        with contextlib.suppress(ValueError):  # curve_fit counts the parameters
            call.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        return call

    args = [watched(x, i == 0) if i == 0 or callable(x) else x for i, x in enumerate(args)]
    named = {
        k: v if k == "args" else watched(v, k in ("f", "fun", "func")) for k, v in kwargs.items()
    }
    return call_watched(call_library, f, *args, **named)


def _stop(_: bool) -> None:
    raise _Traced


@hooks_its_functions
def call_solver(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    tape = CURRENT.tape
    assert tape is not None
    if tape.journal is not None:
        tape.journal.expose(kwargs.get("constraints"))  # whose functions get no hooks
    module = _MODULES[f.__module__.split(".")[1]]
    module = "elementwise_solvers" if f.__module__.endswith("elementwise") else module
    importlib.import_module(f"{__package__}.{module}")

    def as_constant() -> Any:
        def check(is_differentiated: bool) -> None:
            if is_differentiated:
                refuse_function(name_of(f))

        return _run_scipy(tape, f, args, kwargs, check)

    given = args, kwargs
    if f not in _ADAPTERS:
        return as_constant()
    if not (holds_tracer(lift_all(given)) or holds_stand_in(given)):
        plain = Attempt(tape, lambda: _run_scipy(tape, f, args, kwargs, _stop), (_Traced,), given)
        if plain.error is None:
            return plain.result
    adapted = functools.partial(_ADAPTERS[f], f)
    traced = Attempt(tape, lambda: adapted(_by_name(f, *lift_all(given))), (Exception,), given)
    if traced.error is None:
        return traced.result
    # Where no gradient is at stake, SciPy's result can still be a constant, under guards.
    try:
        constant = Attempt(tape, as_constant)
    except Exception:
        tape.unrepeatable = RAISED
        raise
    if constant.error is None:
        return constant.result
    if isinstance(traced.error, NoRule):
        refuse_function(f"{name_of(f)} with {traced.error}")
    if traced.is_refused and tape.refusal is None:
        assert isinstance(traced.error, DifferentiationError)
        tape.refusal = traced.error
    tape.unrepeatable = RAISED
    raise traced.error


def _by_name(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    bound = inspect.signature(f).bind(*args, **kwargs)
    return dict(zip(bound.signature.parameters, bound.args)) | bound.kwargs


def refuse_options(options: dict[str, Any], *names: str) -> None:
    """Take these out of `options`. Only their defaults, which are empty, have a rule."""
    for name in names:
        value = options.pop(name, None)
        if not (value is None or value is False or (type(value) in (list, tuple) and not value)):
            raise NoRule(f"{name}=")


def must_run(count: Any) -> None:
    """Keep the statement that gives this `count` alive: its result says that it has succeeded."""
    guard(operand(count >= 0))


def inside(a: Any, b: Any) -> Any:
    """A point between two others, at which a function is unlikely to be singular."""
    low, high = sorted((float(peek(a)), float(peek(b))))
    if np.isfinite(low) and np.isfinite(high):
        return np.array(low + 0.382 * (high - low))
    return np.array(low + 0.382 if np.isfinite(low) else min(high, 0.0) - 0.382)


def pickled(settings: Any) -> bytes:
    """A snapshot of plain `settings` that can be compared and hashed."""
    try:
        return pickle.dumps(settings)
    except (pickle.PicklingError, AttributeError, TypeError):
        raise NoRule("a function among its options") from None


def plain_operands(arrays: list[Any], what: str, way_out: str, is_discrete: bool) -> list[Any]:
    """The values behind a solution, for working out a part of it that no statement holds."""
    arrays = list(map(lift, arrays))
    if is_discrete:
        return list(map(freeze_ignoring_gradient, arrays))
    if holds_differentiated(arrays):
        refuse(f"{what} has no differentiation rule: it depends on the solver's steps.", way_out)
    return [freeze(x, what) for x in arrays]


class Result(OptimizeResult):  # type: ignore[misc]
    """A solver's result. `rest(name)` gives a field that it lacks, or raises `KeyError`."""

    def __init__(self, fields: Mapping[str, Any], rest: Callable[[str], Any]) -> None:
        super().__init__(fields)
        object.__setattr__(self, "_rest", rest)

    def __missing__(self, name: str) -> Any:
        if name.startswith("_"):
            raise KeyError(name)
        return self._rest(name)

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def __repr__(self) -> str:
        return "\n".join(f"{name}: {value!r}" for name, value in self.items())
