"""The compiled sums of `scipy.stats.gaussian_kde`."""

from typing import Any

import numpy as np

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.kernels import implements_verified, private
from pyjdiff._ir.primitives import LOWER
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array
from pyjdiff._numpy.linalg import solve_matrices


def _log_kernels(points: Any, xi: Any, root: Any) -> Array:
    """A row for each of `xi`. `root` is the Cholesky factor of the kernel's covariance."""
    root = as_double(root)
    centres, places = (solve_matrices(root, as_double(x).T, LOWER) for x in (points, xi))
    squares = np.sum((places[:, :, None] - centres[:, None]) ** 2, 0)
    return -squares / 2 - np.sum(np.log(np.diagonal(root) * np.sqrt(2 * np.pi)))


def _density(points: Any, weights: Any, xi: Any, root: Any, dtype: Any) -> Array:
    return np.exp(_log_kernels(points, xi, root)) @ as_double(weights)


def _log_density(points: Any, weights: Any, xi: Any, root: Any, dtype: Any) -> Array:
    logs, weights = _log_kernels(points, xi, root)[..., None], as_double(weights)
    peak = np.max(np.where(stopped(weights) > 0, stopped(logs), -np.inf), 1, keepdims=True)
    return np.log(np.sum(np.exp(logs - peak) * weights, 1)) + peak[:, 0]


for _suffix, _rule in {"": _density, "_log": _log_density}.items():
    _by_dtype = private(f"stats._kde:gaussian_kernel_estimate{_suffix}.__signatures__") or {}
    for _f in _by_dtype.values():
        implements_verified(_f)(_rule)
