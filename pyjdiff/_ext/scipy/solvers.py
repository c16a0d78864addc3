"""Calls to SciPy's solvers from the user's code, and what their adapters share.

Whether a call involves traced values shows only once its function runs. So SciPy starts as usual,
and at the first sign of one the call is made again as a statement.
"""

import contextlib
import functools
import importlib
import inspect
import itertools
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

import numpy as np
from scipy import optimize

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._capture.callees import intercept, with_hooks
from pyjdiff._capture.state.calls import hooks_its_functions
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.scipy import constraints
from pyjdiff._ext.scipy.arrays import constant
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

ADAPTERS: dict[Function, Adapter] = {}
#: Where the adapters of each package of SciPy are.
_MODULES = {
    "optimize": ("optimize", "fitting", "linear_programs"),
    "integrate": ("ode.adapters", "multiple_integrals"),
}
#: Formulas, which have no steps that must converge.
_EXPLICIT = (optimize.rosen, optimize.rosen_der, optimize.rosen_hess, optimize.rosen_hess_prod)


def adapts(*solvers: Function) -> Callable[[Adapter], Adapter]:
    def register(adapter: Adapter) -> Adapter:
        ADAPTERS.update(dict.fromkeys(solvers, adapter))
        return adapter

    return register


class _Traced(BaseException):
    """Ends SciPy's own run, when its function turns out to read a traced value."""


def _run_scipy(tape: Tape, f: Function, args: Any, kwargs: Any, on_traced: Function) -> Any:
    """`on_traced(is_differentiated)` is told when a function that SciPy calls is not plain."""

    def watched(function: Any, is_first: bool = False) -> Any:
        if type(function) in (list, tuple) and any(map(callable, function)):  # such as events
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

    def watched_field(holder: Any, name: str) -> Any:
        value = getattr(holder, name)
        return watched(value, name == "fun") if callable(value) else constant(value, name)

    def watched_constraints(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(watched_constraints, value))
        if isinstance(value, dict):
            return {k: x if k == "args" else watched(x, k == "fun") for k, x in value.items()}
        return constraints.map_fields(watched_field, value)

    def prepared(name: str, value: Any) -> Any:
        if name in constraints.PARAMETERS:
            return watched_constraints(value)
        is_first = name in ("f", "fun", "func") or (bool(args) and value is args[0])
        return value if name == "args" else watched(value, is_first)

    positional, named = _map_arguments(prepared, f, args, kwargs)
    return call_watched(call_library, f, *positional, **named)


def _map_arguments(change: Function, f: Function, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Those of a call of `f`, with `change(name, value)` for each."""
    names = itertools.chain(inspect.signature(f).parameters, itertools.repeat(""))
    return tuple(map(change, names, args)), {k: change(k, x) for k, x in kwargs.items()}


def _stop(_: bool) -> None:
    raise _Traced


@hooks_its_functions
def call_solver(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    tape = CURRENT.tape
    assert tape is not None
    if f in _EXPLICIT and holds_tracer(lift_all((args, kwargs))):
        return with_hooks(f)(*args, **kwargs)
    modules = _MODULES[f.__module__.split(".")[1]]
    for module in ["elementwise_solvers"] if f.__module__.endswith("elementwise") else modules:
        importlib.import_module(f"{__package__}.{module}")
    fields: list[Any] = []

    def read(name: str, value: Any) -> Any:
        if name in constraints.PARAMETERS:
            fields.extend(constraints.fields_in(value := constraints.as_read(value)))
        return value

    args, kwargs = _map_arguments(read, f, args, kwargs)

    def as_constant() -> Any:
        def check(is_differentiated: bool) -> None:
            if is_differentiated:
                refuse_function(name_of(f))

        return _run_scipy(tape, f, args, kwargs, check)

    given = args, kwargs
    if f not in ADAPTERS:
        return as_constant()
    if not (holds_tracer(lift_all((given, fields))) or holds_stand_in(given)):
        plain = Attempt(tape, lambda: _run_scipy(tape, f, args, kwargs, _stop), (_Traced,), given)
        if plain.error is None:
            return plain.result
    adapted = functools.partial(ADAPTERS[f], f)
    traced = Attempt(tape, lambda: adapted(_by_name(f, *lift_all(given))), (Exception,), given)
    if traced.error is None:
        return traced.result
    # Where no gradient is at stake, SciPy's result can still be a constant, under guards.
    try:
        untraced = Attempt(tape, as_constant)
    except Exception:
        tape.unrepeatable = RAISED
        raise
    # A step without a rule would be refused later, but not for the cause that is known now.
    has_cause = not isinstance(traced.error, NoRule)
    if untraced.error is None and not (has_cause and holds_differentiated(untraced.result)):
        return untraced.result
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


class Result(optimize.OptimizeResult):  # type: ignore[misc]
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
