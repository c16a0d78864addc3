"""`dblquad`, `tplquad` and `nquad`, as one `quad` inside another; and `quad_vec`."""

from typing import Any

import numpy as np
from scipy import integrate

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.ode import adapters as adapters  # registers that of `quad`
from pyjdiff._ext.scipy.ode.problems import Problem
from pyjdiff._ext.scipy.ode.quadrature import VectorQuadrature
from pyjdiff._ext.scipy.solvers import ADAPTERS, adapts, inside, pickled, refuse_options
from pyjdiff._numpy.containers import lift_all, map_tracers
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tracer import freeze_ignoring_gradient
from pyjdiff._transforms.gradients import stop_gradient
from pyjdiff._transforms.solvers.callbacks import real_array, trace_callback


def _at(given: Any, *variables: Any) -> Any:
    """What may be given as it is, or as a function of the outer variables."""
    return lift_all(intercept(given)(*variables)) if callable(given) else given


def _nested(f: Any, levels: list[Function], args: tuple[Any, ...]) -> Any:
    """Each of the `levels`, innermost first, gives limits and options from the outer variables."""
    (a, b), options = levels[-1](*args)

    def inner(*variables: Any) -> Any:
        return _nested(f, levels[:-1], variables)[0]

    call = {"func": inner if levels[1:] else f, "a": a, "b": b, "args": args}
    return ADAPTERS[integrate.quad](integrate.quad, dict(options) | call)


@adapts(integrate.nquad)
def _nquad(_: Function, options: dict[str, Any]) -> Any:
    refuse_options(options, "full_output")
    ranges, settings, args = options["ranges"], options.get("opts"), options.get("args")
    if settings is None or isinstance(settings, dict):
        settings = [settings or {}] * len(ranges)

    def level(i: int) -> Function:
        return lambda *outer: (_at(ranges[i], *outer), _at(settings[i], *outer))

    levels = list(map(level, range(-len(ranges), 0)))
    return _nested(options["func"], levels, () if args is None else tuple(args))


@adapts(integrate.dblquad, integrate.tplquad)
def _two_or_three(solver: Function, options: dict[str, Any]) -> Any:
    settings = {name: options[name] for name in ("epsabs", "epsrel") if name in options}

    def level(count: int, *ends: str) -> Function:
        """Its limits take `count` variables, with the outermost first."""
        return lambda *outer: ([_at(options[n], *outer[:count][::-1]) for n in ends], settings)

    levels = [level(1, "gfun", "hfun"), level(0, "a", "b")]
    if solver is integrate.tplquad:
        levels.insert(0, level(2, "qfun", "rfun"))
    args = options.get("args")
    return _nested(options["func"], levels, () if args is None else tuple(args))


@adapts(integrate.quad_vec)
def _quad_vec(_: Function, options: dict[str, Any]) -> Any:
    refuse_options(options, "full_output")
    f, args, shapes = intercept(options.pop("f")), options.pop("args", ()), []
    args = args if isinstance(args, tuple) else (args,)
    ends = (real_array(options.pop(name)).reshape(()) for name in "ab")
    a, b = (np.where(np.isinf(end), stop_gradient(end), end) for end in ends)

    def integrand(x: Array) -> Array:
        value = as_array(lift_all(f(x, *args)))
        if value.dtype.kind == "f" and value.dtype != np.float64:
            raise NoRule("numbers that are not of double precision")
        shapes.append(value.shape)
        return value

    function = trace_callback(integrand, [inside(a, b)], "quad_vec")
    if len(set(shapes)) != 1 or not function.size:
        raise NoRule("a function whose result is empty, or of several shapes")
    options.pop("workers", None)
    options["points"] = map_tracers(freeze_ignoring_gradient, options.get("points"))
    solver = VectorQuadrature(pickled(constant(options, "options")))
    start = np.zeros(function.size)
    problem = Problem(lambda x, _: function(x), start, (a, b), inside(a, b), "quad_vec")
    totals, statistics = problem.solve(solver, b[None])
    return totals.reshape(shapes[0])[()], statistics[0]
