"""`scipy.interpolate` on scattered points: linear pieces on a triangulation, and radial bases."""

import functools
from typing import Any

import numpy as np
from scipy.interpolate import LinearNDInterpolator

from pyjdiff._capture.callables import replaces
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.scipy.arrays import as_double, constant
from pyjdiff._ext.scipy.kernels import handles, implements_verified, in_python, private
from pyjdiff._ext.scipy.matrix_roots import computed_by
from pyjdiff._numpy.containers import holds_tracer, lift_all, peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.handlers import Array, NoRule
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.plain import refuse_function, run_plain
from pyjdiff._numpy.shapes import static


@implements_verified(private("interpolate._rgi:_ndim_coords_from_arrays"))
def _stacked(points: Any, ndim: Any = None) -> Array:
    points = points[0] if type(points) is tuple and len(points) == 1 else points
    if type(points) is tuple:
        return np.stack(np.broadcast_arrays(*map(as_double, points)), -1)
    points = as_array(points)
    return points.reshape(-1, static(ndim) or 1) if points.ndim == 1 else points


def _triangulated(points: Any, values: Any, fill_value: Any = np.nan, rescale: Any = False) -> Any:
    """SciPy's own object, which holds the traced values. Its compiled code rejects those."""
    points, fill_value = constant(points, "points"), constant(fill_value, "fill_value")
    real = run_plain(LinearNDInterpolator, points, peek_all(values), fill_value, static(rescale))
    real.values = as_double(values).reshape(real.values.shape)
    return real


handles(LinearNDInterpolator, _triangulated)


def _simplices(xi: Any, triangulation: Any) -> Any:
    return triangulation.find_simplex(xi).astype(np.int64)


def _on_simplices(real: Any, /, *points: Any, **options: Any) -> Any:
    points, values = lift_all((points, real.values))
    if not holds_tracer((points, values)):
        return real(*points, **options)
    count = real.points.shape[1]
    xi = as_float(_stacked(points, count))
    if xi.shape[-1] != count:
        return run_plain(LinearNDInterpolator(real.tri, peek_all(values)), peek_all(xi))  # raises
    flat = as_double(xi).reshape(-1, count)
    flat = flat if real.scale is None else (flat - real.offset) / real.scale
    try:
        if options not in ({}, {"simplex_tolerance": 1.0}):
            raise NoRule(", ".join(f"{name}=" for name in options))
        found = computed_by(_simplices, {"xi": flat}, triangulation=real.tri)
    except NoRule as reason:
        refuse_function(f"scipy.interpolate.LinearNDInterpolator with {reason}")
    maps = getitem(real.tri.transform, found)
    shares = np.sum(maps[:, :-1] * (flat - maps[:, -1])[:, None], -1)
    shares = np.concatenate([shares, 1 - np.sum(shares, 1, keepdims=True)], 1)
    corners = getitem(values, getitem(real.tri.simplices.astype(np.int64), found))
    result = np.where(found[:, None] < 0, real.fill_value, np.sum(shares[..., None] * corners, 1))
    return result.reshape(xi.shape[:-1] + real.values_shape)


@replaces(instances_of=[LinearNDInterpolator], is_first=True)
def _call(_: Any, f: Any) -> Any:
    is_unchanged = type(f).__call__ is LinearNDInterpolator.__call__
    return functools.partial(call_watched, _on_simplices, f) if is_unchanged else None


for _name in ("_build_and_solve_system", "compute_interpolation"):
    if _python := private(f"interpolate._rbfinterp_xp:{_name}"):
        handles(
            private(f"interpolate._rbfinterp_np:{_name}"), functools.partial(in_python, _python)
        )
