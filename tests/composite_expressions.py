"""Expressions for the functions that are composed of other NumPy functions.

The names are those of test_numpy_functions.py. `gaps(m)` is `m` with NaN at every fifth element.
"""

import re

import numpy as np

import pyjdiff as pjd

COMPOSITES = """
np.sum(m, 0, where=v > 0, initial=s); np.prod(m, 1, where=m > 0, initial=s)
np.max(m[:0], 0, initial=s); np.max(t, (0, 2), where=m < 0, initial=s, keepdims=True)
np.min(m, initial=0); np.min(np.argsort(m), 1, where=v > 0, initial=2)
np.any(m > 0, 0, where=v > 0); np.all(m > 0, 1, where=v > 0); np.mean(m, 1, where=v > v.min())
np.var(m, 0, float, correction=1); np.std(m, 1, where=v > v.min(), ddof=1, keepdims=True)
np.diff(m, 2, prepend=s, append=m[:, :2]); np.take(v, [-5, 1, 9], mode="wrap")
m.take(np.argsort(v) - 1, 0, mode="clip"); np.cumulative_sum(m, axis=1, include_initial=True)
np.cumulative_prod(v, include_initial=True); np.ptp(m, 1); np.average(m, 0, returned=True)
np.average(m, 1, v * v, True); np.average(t, (2, 1), np.exp(m.T), keepdims=True)
np.average([1, 2, 3, 4], weights=v * v); np.cov(m); np.cov(v)
np.cov(m, m[:, 0], rowvar=False, bias=True)
np.cov(m, v, ddof=2, fweights=[1, 2, 3, 1], aweights=v**2 + 9); np.corrcoef(m, v); np.corrcoef(v)
np.quantile(m, 0.3); np.quantile(t, [0, 0.45, 1], (0, 2), keepdims=True)
np.percentile(m, [10, 75], 1); np.quantile(v, np.sin(s) ** 2)
np.quantile([3, 1, 7], np.sin(v) ** 2); np.quantile(v, 0.4, method="lower")
np.percentile(m, 40, method="higher"); np.quantile(v, [0.5, 0.9], method="nearest")
np.quantile(m, 0.4, 0, method="midpoint"); np.nanquantile(gaps(m), [0.3, 1], 1)
np.nanpercentile(gaps(t), 60, (0, 1), keepdims=True); np.nanmedian(gaps(m), 0)
np.nanmedian(gaps(m)); np.nansum(gaps(m), 0, keepdims=True); np.nanprod(gaps(m), 1)
np.nancumsum(gaps(m)); np.nancumprod(gaps(m), 1); np.nanmax(gaps(m), 0); np.nanmin(gaps(m))
np.nanargmax(gaps(m), 1); np.nanargmin(gaps(m)); np.nanmean(gaps(m), 1)
np.nanvar(gaps(m), 1, ddof=1); np.nanstd(gaps(t)); np.bincount([0, 2, 2, 1], v, 5)
np.bincount(np.argmax(m, 0), v); np.bincount(np.argmax(m, 0)); np.sinc(m); np.sinc(s / 9)
np.logaddexp2(m, v); np.fmax(gaps(m), v); np.fmin(s, gaps(m)); np.fmod(2 * m, v)
np.heaviside(np.rint(m), v); np.nan_to_num(gaps(m), nan=s)
np.nan_to_num(m + [0, np.inf, -np.inf, 0], posinf=s, neginf=-2)
np.select([m > 1, m > 0], [v, m], s); np.select([v > 0], [2]); np.choose(np.argmax(m, 0), m)
np.choose([[-1], [4]], [v, s], mode="clip"); np.logspace(s, v, 3)
np.logspace(0, 1, 3, False, 1 + v * v); np.geomspace(-s * s, -1 - v * v, 4)
np.interp(m, [-1, 0, 0.5, 1], v); np.interp(m, np.sort(v), v, s, 2); np.interp(s, [0, 1], [1, 3])
np.interp([0.1, 0.2], np.sort(v), [1, 2, 0, 4]); np.interp(m, v, m[0], period=2)
np.interp(v, [0], [s]); np.trapezoid(m, v); np.trapezoid(m, dx=s, axis=0); np.trapezoid(t, m)
np.trapezoid(m, m[:, 0], axis=0); np.gradient(m); np.gradient(t, s, axis=(0, 2))
np.gradient(m, s, np.cumsum(np.exp(v)), edge_order=2); np.gradient(m[0], np.arange(4) + v / 9)
np.ediff1d(m, s, v); np.unwrap(5 * m); np.unwrap(5 * m, 3, 0, period=2 + s * s)
np.searchsorted(np.sort(v), gaps(m), "right"); np.searchsorted(v, m); np.digitize(m, [-1, 0, 1])
np.digitize(m, [1, 0], right=True); np.convolve(v, m[0, :3]); np.convolve(v, m.ravel(), "same")
np.convolve(m.ravel(), v[:3], "same"); np.convolve(t.ravel(), t.ravel()[:18], "valid")
np.convolve([1, 2], s); np.correlate(m.ravel(), v); np.correlate(v, m.ravel(), "same")
np.correlate(v[:3], v, "full"); np.correlate(m.ravel(), v, "same"); np.cross(v[:3], m.T)
np.cross(m, t, 0, 1, 0); np.cross([0, 0, 1], v[1:]); np.kron(m, v); np.kron(s, v)
np.kron(np.eye(2), t); np.vecdot(m, v); np.vecdot(m, m[:, 0], axis=0); np.matvec(t, v)
np.vecmat(v, t.mT); np.polyval(v, m); np.polyval([1, 2, s], 2); np.polyder(v, 2); np.vander(v)
np.vander(v, 3, True); np.polynomial.polynomial.polyval(v, m)
np.polynomial.polynomial.polyval(v, m, tensor=False); np.polynomial.chebyshev.chebval(m, v)
np.polynomial.legendre.legval(s, m.T); np.polynomial.hermite.hermval(m, v)
np.polynomial.hermite_e.hermeval(m, [1, 2, 3, 4]); np.polynomial.laguerre.lagval([0.5, 2], v)
np.polynomial.polynomial.polyvander(m, 3); np.polynomial.chebyshev.chebvander(v, 4)
np.polynomial.legendre.legvander(s, 4); np.polynomial.hermite.hermvander(v, 3)
np.polynomial.hermite_e.hermevander(v, 3); np.polynomial.laguerre.lagvander(v, 3)
np.insert(m, 1, v, 0); np.insert(v, [3, 0], [s, 2]); np.insert(np.ones(3), np.argmax(v), s)
np.resize(v, (2, 5)); np.block([[m, m[:, :1]], [v, s]]); np.block([t, t])
np.block([[t], [v * np.ones((2, 1, 1))]]); np.rot90(m); np.rot90(t, -1, (2, 0))
np.unstack(m, axis=1); np.unstack(v); np.dsplit(t, 2); np.diagflat(m[:2, :2], 1)
np.compress(v > 0, m, 1); m.compress([1, 0, 1]); np.extract(m > 0, m)
np.lib.stride_tricks.sliding_window_view(m, (2, 3))
np.lib.stride_tricks.sliding_window_view(t, 2, 1)
np.apply_along_axis(lambda lane, k: np.outer(lane, [k, s]), 1, t, 2)
np.apply_along_axis(np.sum, 0, m); [value * i for (i, j), value in np.ndenumerate(m)]
(np.put(y := m * 1, [0, -1, 5], v[:2]), y)[1]
((y := np.zeros((2, 2))).put(np.argsort(v) + 2, v, mode="clip"), y)[1]
(np.putmask((y := m * 1).T, m.T > 0, v), y)[1]; (np.place(y := np.ones((3, 4)), m > 0, v), y)[1]
(np.put_along_axis(y := m * 1, np.argsort(m)[:, :2], v[:2], 1), y)[1]
np.maximum.accumulate(m, 1); np.minimum.accumulate(m); np.logaddexp.accumulate(t, axis=-1)
np.logaddexp.reduce(m); np.logaddexp.reduce(t, 1, keepdims=True); np.logaddexp.reduce(v + 800)
np.linspace(s, v, 3, retstep=True); np.polyadd(v, [s, 1]); np.polysub(s, v); np.polyint(v, 2)
np.poly1d([1, 2, 3])(v); np.polyval(np.poly1d([1, 2]), s); np.polynomial.Polynomial([1, 2, 3])(m)
np.polynomial.Chebyshev([1, 2, 3], domain=[-4, 6])(s); np.piecewise(v, v > 0, [np.sin])
np.piecewise(m, [m < 0, m > 1], [lambda y, k: y * k, s, lambda y, k: y - y.mean()], s)
np.piecewise(s, [s < 0, s >= 0], [-1, np.exp]); np.vectorize(lambda a: a * a if a > 0 else a)(v)
np.vectorize(lambda a, b: (max(a, b), float(a) * s), otypes="dd")(m, b=v)
np.vectorize(lambda a, k: 9 * a if k else 0)(s, [0, 1]); np.vectorize(np.sin)(s)
"""


def gaps(a):
    return a + np.where(np.arange(a.size) % 5, 0, np.nan).reshape(a.shape).astype(a.dtype)


def split_expressions(text):
    return [expression.strip() for expression in re.split("[;\n]", text) if expression.strip()]


def compile_expression(expression):
    """The expression as a function of one vector of 41, and a scalar loss of that."""
    f = eval(f"lambda s, v, m, t: ({expression})")

    def of_vector(x):
        return f(x[0], x[1:5], x[5:17].reshape(3, 4), x[17:].reshape(2, 3, 4))

    def loss(x):
        parts = [np.ravel(leaf) * 1.0 for leaf in pjd.tree.leaves(of_vector(x))]
        return sum(np.sum(np.sin(part + np.arange(part.size))) for part in parts)

    return of_vector, loss
