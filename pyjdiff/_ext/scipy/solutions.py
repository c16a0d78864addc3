"""What the adapters of `scipy.optimize` share: a search as a statement, and SciPy's result."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._capture.callees import intercept
from pyjdiff._ext.scipy.active_sets import OPTIMUM_TOLERANCE, Curvature
from pyjdiff._ext.scipy.optimality import Optimum, Rows, as_minimum
from pyjdiff._ext.scipy.searches import COUNTS, Derivative, Search
from pyjdiff._ext.scipy.solvers import Result, must_run, plain_operands
from pyjdiff._numpy.containers import holds_complex, holds_differentiated, holds_tracer
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.tape import value_of
from pyjdiff._trace.tracer import PYTHON_NUMBER, wrap
from pyjdiff._transforms.control.black_boxes import outside_any_trace
from pyjdiff._transforms.control.templates import split
from pyjdiff._transforms.gradients import grad
from pyjdiff._transforms.solvers.callbacks import Callback, call_host, trace_callback
from pyjdiff._transforms.solvers.implicit import as_root

Options = dict[str, Any]


class Solution:
    """The vector `x` of that `size` which `solver` finds, as yet without derivatives.

    The first of the `functions` is the solver's own, and the others are constraints. `extras` is
    the length of the vector of that name, which `Search` describes.
    """

    def __init__(
        self, solver: Function, options: Options, size: int, *functions: Callback, extras: int = 0
    ) -> None:
        if holds_complex(options):
            raise NoRule("complex numbers")
        self.name, (template, own) = name_of(solver), split(options)
        self._operands = [*map(wrap, own), *(x for f in functions for x in f.shared)]
        self._search = Search(solver, tuple(f.program for f in functions), template, extras)
        samples = np.empty(size + extras), np.empty(len(COUNTS), np.int64)
        found, self._counts = call_host(self._search, self._operands, *samples)
        self.x = found[:size] if extras else found
        self.extras: Array = found[size:] if extras else None
        must_run(abs(self._counts[0]))

    def minimises(
        self, objective: Function, bounds: Sequence[Array] | None, constraints: Sequence[Rows] = ()
    ) -> Optimum | None:
        """Give `x` the derivatives of an optimum. Returns that, if it has limits and a gradient."""
        bounds = bounds or (np.array(-np.inf), np.array(np.inf))
        if constraints or holds_tracer(bounds) or any(np.isfinite(x).any() for x in bounds):
            optimum = Optimum(self.name, self.x, objective, bounds, constraints)
            self.x = optimum.x
            return optimum if optimum.is_differentiated else None
        slopes = trace_callback(grad(objective), [self.x], self.name)
        self.x = as_root(self.x, slopes, OPTIMUM_TOLERANCE)
        if self.x.size and holds_differentiated(slopes.shared):
            curvature = Curvature(self.name, slopes.program)
            (is_minimum,) = call_host(curvature, [self.x, *slopes.shared], np.array(True))
            self.x = as_minimum(self.name, self.x, is_minimum)
        return None

    @functools.cached_property
    def _report(self) -> dict[str, Any]:
        """SciPy's own, from solving again for the traced values."""
        values = [np.array(value_of(operand(x))) for x in self._operands]
        with outside_any_trace():
            return self._search.report(values)

    def field(self, name: str) -> Any:
        if name in COUNTS:
            count = operand(self._counts[COUNTS.index(name)])
            if value_of(count) < 0:
                raise KeyError(name)
            return wrap(count, PYTHON_NUMBER)
        value = self._report[name]
        if not isinstance(value, str):
            is_discrete = type(value) not in (list, tuple) and np.asarray(value).dtype.kind in "biu"
            way_out = "Work it out from the solution, such as with pjd.jacobian or pjd.hessian."
            plain_operands(self._operands, f"The {name} of {self.name}", way_out, is_discrete)
        return value

    def result(self, derived: dict[str, Function], **fields: Any) -> Result:
        """A field in `derived` is that function of `x`, traced only if it is read."""
        return Result(fields, lambda n: derived[n](self.x) if n in derived else self.field(n))


def take_function(
    options: Options, name: str, spreads: bool = False, **exact: Derivative
) -> Function:
    """Take the user's function and its `args` out of `options`, and put in the `exact` derivatives.

    A solver that `spreads` takes any iterable for `args`, and the others only a tuple.
    """
    f, args = intercept(options.pop(name)), options.pop("args", ())
    args = tuple(args) if spreads or isinstance(args, tuple) else (args,)
    kwargs = options.pop("kwargs", None) or {}
    returns_more = any(options.get(key) is True for key in exact)
    for key, derivative in exact.items():
        if options.get(key) is True or callable(options.get(key)):
            options[key] = derivative
    return lambda x: f(x, *args, **kwargs)[0] if returns_more else f(x, *args, **kwargs)


def traced(solver: Function, f: Function, guess: Array) -> Callback:
    """`f`, which takes arrays like `guess`, as a function of a vector."""
    return trace_callback(lambda x: f(x.reshape(guess.shape)[()]), [guess.ravel()], name_of(solver))


def linear_function(matrix: Array, sample: Array, solver: str) -> Callback:
    return trace_callback(lambda x: matrix @ x, [sample], solver)
