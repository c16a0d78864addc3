"""`Bounds`, `LinearConstraint`, `NonlinearConstraint` and their older forms, with traced values."""

import copy
import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy import optimize, sparse

from pyjdiff._capture.callables import calls_through
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.state.calls import hooks_its_functions
from pyjdiff._ext.scipy.optimality import require_small
from pyjdiff._ext.scipy.stand_ins import StandIn, holds_stand_in, map_objects
from pyjdiff._ext.scipy.traced_sparse import as_dense
from pyjdiff._numpy.containers import holds_tracer, lift_all, peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Array, Function
from pyjdiff._transforms.solvers.callbacks import real_array

_CLASSES = optimize.Bounds, optimize.LinearConstraint, optimize.NonlinearConstraint
#: The parameters of solvers that take those.
PARAMETERS = ("bounds", "constraints")


def dense_matrix(matrix: Any) -> Array:
    if sparse.issparse(matrix) or issubclass(type(matrix), StandIn):
        require_small(int(np.sqrt(4.0 * np.prod(matrix.shape))))
        matrix = as_dense(matrix)
    return real_array(matrix)


@calls_through(*_CLASSES)
@hooks_its_functions
def _construct(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """SciPy checks and shapes the values, and the traced ones then take their places."""
    if cls is optimize.NonlinearConstraint:  # which only holds them
        return cls(*args, **kwargs)
    given = lift_all(dict(inspect.signature(cls).bind(*args, **kwargs).arguments))
    if holds_stand_in(given):
        given["A"] = dense_matrix(given["A"])
    made = cls(**peek_all(given))
    for name, value in given.items():
        if holds_tracer(value):
            array = as_array(value) if cls is optimize.Bounds else real_array(value)
            if array.shape != (shape := getattr(made, name).shape):
                array = np.broadcast_to(array, shape)
            setattr(made, name, array)
    return made


def map_fields(f: Function, value: Any) -> Any:
    """Bounds or constraints, with `f(holder, name)` for each field of the objects among them."""
    if type(value) in (list, tuple):
        return type(value)(map_fields(f, item) for item in value)
    if not isinstance(value, _CLASSES):
        return value
    changed = copy.copy(value)
    vars(changed).update({name: f(value, name) for name in vars(value)})
    return changed


def as_read(value: Any) -> Any:
    """Bounds or constraints as the user's code would see them, and fit to be gone through twice."""
    is_whole = isinstance(value, (list, tuple, dict)) or hasattr(value, "shape")
    if isinstance(value, Iterable) and not is_whole:
        value = intercept(list)(value)
    return map_fields(lambda holder, name: lift_all(intercept(getattr)(holder, name)), value)


def fields_in(value: Any) -> list[Any]:
    found: list[Any] = []
    map_fields(lambda holder, name: found.append(getattr(holder, name)), value)
    return found


def limits_of_pairs(pairs: Any, size: int) -> tuple[Array, Array]:
    """From one pair for all unknowns or one for each, in which None is no limit."""
    table = real_array(map_objects(lambda x: np.nan if x is None else x, pairs))
    low, high = np.broadcast_to(table.reshape(-1, 2), (size, 2)).T
    return np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)


def limits_of(bounds: Any, size: int) -> tuple[Array, Array]:
    """From an object, or from the lower limits and the upper ones."""
    low, high = (bounds.lb, bounds.ub) if isinstance(bounds, _CLASSES) else bounds
    return np.broadcast_to(real_array(low), size), np.broadcast_to(real_array(high), size)
