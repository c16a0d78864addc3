"""`dblquad`, `tplquad` and `nquad`, as one `quad` inside another."""

from typing import Any

from scipy import integrate

from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.ode import adapters as adapters  # registers that of `quad`
from pyjdiff._ext.scipy.solvers import ADAPTERS, adapts, refuse_options
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.handlers import Function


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
