"""`linprog`, with the derivatives of the vertex that SciPy finds."""

from typing import Any

import numpy as np
from scipy import optimize

from pyjdiff._ext.scipy.arrays import constant
from pyjdiff._ext.scipy.constraints import dense_matrix, limits_of_pairs
from pyjdiff._ext.scipy.optimality import Optimum, Rows
from pyjdiff._ext.scipy.solutions import Options, Solution, linear_function
from pyjdiff._ext.scipy.solvers import adapts, refuse_options
from pyjdiff._numpy.containers import holds_differentiated
from pyjdiff._numpy.handlers import Function, NoRule
from pyjdiff._transforms.solvers.callbacks import real_array


@adapts(optimize.linprog)
def _linprog(solver: Function, options: Options) -> Any:
    refuse_options(options, "callback")
    if np.any(constant(options.pop("integrality", None), "integrality")):
        raise NoRule("integrality=")
    options["c"] = real_array(options["c"])
    size, costs = options["c"].size, options["c"].ravel()
    matrices, sides = [], []
    for kind in "ub", "eq":
        for name, convert in (f"A_{kind}", dense_matrix), (f"b_{kind}", real_array):
            if options.get(name) is not None:
                options[name] = convert(options[name])
        matrix, side = options.get(f"A_{kind}"), options.get(f"b_{kind}")
        matrices.append(np.zeros((0, size)) if matrix is None else matrix)
        sides.append(np.zeros(0) if side is None else side.ravel())
    pairs = options.get("bounds")
    is_default = pairs is None or not len(pairs) or (len(pairs) == 1 and not len(pairs[0]))
    low, high = limits_of_pairs((0, None) if is_default else pairs, size)
    options["bounds"] = np.stack([low, high], 1)
    stops = np.cumsum([size, size, len(sides[0]), len(sides[1])])
    found = Solution(solver, options, size, extras=int(stops[-1]))
    constraints = [
        Rows(f"row {{}} of {name}", linear_function(a, found.x, found.name), least, b)
        for name, a, b, least in zip(("A_ub", "A_eq"), matrices, sides, (-np.inf, sides[1]))
        if len(b)
    ]
    is_constant = not holds_differentiated(costs)
    best = Optimum(found.name, found.x, lambda x: costs @ x, (low, high), constraints, is_constant)
    x = best.unique_x().copy()
    slack, con = (b - a @ x for a, b in zip(matrices, sides))
    fields = {"x": x, "fun": costs @ best.x, "slack": slack, "con": con, "success": True}
    if options.get("method", "highs").lower().startswith("highs"):
        marginals = found.extras
        if best.is_differentiated:
            marginals = best.marginals()
            ends = (np.where(best.sides[:size] == i, marginals[:size], 0.0) for i in (-1, 1))
            marginals = np.concatenate([*ends, marginals[size:]])
        residuals = {"lower": x - low, "upper": high - x, "ineqlin": slack, "eqlin": con}
        for (name, residual), part in zip(residuals.items(), np.split(marginals, stops[:-1])):
            fields[name] = optimize.OptimizeResult(residual=residual, marginals=part)
    return found.result({}, **fields)
