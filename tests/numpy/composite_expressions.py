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
(m * 2)[1:].base; np.asmatrix(m).A; np.bmat([[m, m]]).A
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
np.vectorize(lambda p, a, k: p[k] * a, excluded=[0, "k"])(m, v, k=(0, 1))
np.unique(m); np.unique(np.r_[v, v[:2], s], True, True, True); np.unique_values(v)
np.unique(np.c_[np.rint(v), v][[0, 1, 2, 1, 3]], False, True, True, 0); np.unique_all(m[[0, 1, 0]])
np.unique_counts(np.rint(m)); np.unique_inverse(np.r_[v, v]); np.unique_counts(v[[0, 0, 1]])
np.union1d(v, [0, v[0]]); np.intersect1d(m, np.r_[v, m[1]], return_indices=True)
np.intersect1d(m[:2], m[1:], True); np.setxor1d(m[:2], m[1:]); np.setdiff1d(m, m[:, 1])
np.setdiff1d(v, [], True); np.isin(m, m[0]); np.isin(np.rint(v), [0, 1], invert=True)
np.lexsort((v, v > 0)); np.lexsort(np.rint(t), 0); np.partition(m, 1)[:, 1]
np.sort(np.partition(t, (3, 9), None)[4:9]); np.sort(np.argpartition(m, 1)[:, :2])
np.histogram(m, 3); np.histogram(t, 4, (-1, 1 + s * s), True, t * t)
np.histogram(m, np.sort(v), weights=m); np.histogram(v, "sturges", density=True)
np.histogram_bin_edges(m, 2); np.histogram2d(m[0], m[1], (2, [-9, s, 9]), density=True)
np.histogram2d(m[0], v, [-9, 0, 9], weights=v); np.histogramdd(m.T, 2, weights=v * v, density=True)
np.histogramdd([v, m[0]], (1, 3), [None, (-1, 1)]); np.trim_zeros(np.r_[0, 0, v, 0, s, 0])
np.trim_zeros(np.maximum(v, 0), "b"); np.trim_zeros(np.pad(m, 1)); np.frexp(9 * m)
np.ldexp(m, [1, -2, 0, 3]); np.ldexp(v, np.argsort(v)); np.nextafter(m, v); np.spacing(m)
np.signbit(m); np.fix(3 * m); np.isposinf(m); np.isneginf(m); np.i0(2 * m); np.log(np.i0(30 * v))
np.kaiser(5, 4 * s); np.arange(s, s + 2.5); np.arange(1, 4.5, 1 + s * s / 9); np.arange(9 * s * s)
np.linspace(v, s, 3, dtype=float, axis=-1); np.linspace(0, 9 * s, 4, dtype=int)
np.logspace(s, v, 3, axis=1); np.geomspace(s * s, 1 + v * v, 3, dtype=float, axis=1)
np.apply_over_axes(np.sum, t, (0, -1)); np.apply_over_axes(lambda a, i: a.max(i) * s, m, 1)
np.fromfunction(lambda i, j, k: np.sin(i * k + j * s), (2, 3), k=s); np.fromiter(v, float, 3)
np.fromiter([v, 2 * v], (float, 4)); np.require(m.T, float, "CW"); np.asarray_chkfinite([s, 1])
np.from_dlpack(m); np.ix_(v, [s, 1]); m[np.ix_([0, 2], v > 0)]; np.array_equiv(v, [v, v])
np.unravel_index(np.argmax(t), t.shape); np.unravel_index(np.argsort(v), (2, 2), "F")
np.ravel_multi_index((np.argsort(v), 5), (4, 3), ("raise", "wrap")); np.diag_indices_from(m @ m.T)
np.tril_indices_from(m, -1); np.triu_indices_from(m); np.can_cast(v, np.float32); np.isfortran(m.T)
np.common_type(v) is np.float64; len(np.einsum_path("ij,j", m, v)); np.min_scalar_type(s).itemsize
np.mintypecode([v]) == "d"
bool(np.array_repr(v) + np.format_float_positional(s) + np.format_float_scientific(s))
np.shares_memory(m[:, ::2], m[:, 1::2]); np.shares_memory(m.T, m[1]); np.shares_memory(m, m + 0)
np.may_share_memory(m[:, ::2], m[:, 1::2]); np.may_share_memory(m[0], m[1])
np.pad(m, (2, 1), "linear_ramp", end_values=(s, 1)); np.pad(m, 1, "maximum", stat_length=2)
np.pad(v, 2, "minimum"); np.pad(m, (1, 0), "mean", stat_length=((1, 2), (3, 9)))
np.pad(m, 1, "median"); np.pad(v, (11, 8), "reflect", reflect_type="odd")
np.pad(m[:1, :3], (4, 10), "symmetric", reflect_type="odd"); np.pad(v, 1, "empty")[1:-1]
np.pad(m, 1, lambda lane, width, axis, k: lane.put(0, lane[axis + 1] * k["by"]), by=s)
np.quantile(m, [0, 0.25, 0.3, 1], method="inverted_cdf"); np.quantile(m, 0.3, 0, method="weibull")
np.quantile(m, [0, 0.25, 0.3, 1], method="averaged_inverted_cdf")
np.quantile(v, np.arange(9) / 8, method="closest_observation")
np.quantile(v, np.sin(m) ** 2, method="interpolated_inverted_cdf")
np.nanpercentile(gaps(m), [1, 40, 99], 1, method="hazen")
np.quantile(v, np.sin(s) ** 2, method="median_unbiased")
np.quantile(v, 0.4, method="normal_unbiased")
np.quantile(m, [0, 0.4, 1], 1, method="inverted_cdf", weights=[0, 1, 2, 1])
np.nanpercentile(gaps(m), 55, method="inverted_cdf", weights=m * m)
np.nanmax(gaps(m), 1, initial=s, where=v > 0); np.nanstd(gaps(m), 1, correction=1)
np.cov(m, dtype=float); np.corrcoef(m, dtype=float); np.vstack([m, v], dtype=float)
np.hstack([v, s], dtype=float); np.meshgrid(v, m[0], sparse=True); np.meshgrid(v, v, copy=False)
np.searchsorted(v, m, sorter=np.argsort(v)); np.digitize(m, np.sort(v)[::-1]); np.row_stack([v, m])
(np.nan_to_num(y := gaps(m), False, s), y); (np.fill_diagonal(y := m * 1, s), y)[1]
(np.fill_diagonal(y := np.zeros((7, 2)), v[:3], wrap=True), y)[1]
(np.fill_diagonal(y := t[:, :2, :2] * 1, v), y)[1]
(np.copyto(y := np.zeros((3, 4)), v, where=m > 0), y)[1]; np.trapz(m, v); np.in1d(m, m[0])
np.frombuffer(m, m.dtype, 5, 16); np.info(v) is None; np.isreal(m); np.iscomplex(m)
np.hypot.reduce(t, (0, 2), keepdims=True); np.hypot.reduce(m, 1, where=m > 0, initial=s)
np.subtract.reduce(m, 1, None, None, True, s, v > 0); np.arctan2.reduce(m); np.fmax.reduce(gaps(m))
np.logaddexp2.reduce(m, None); np.logaddexp.reduce(m, initial=s, where=v > 0)
np.logical_xor.reduce(m > 0); np.logical_and.reduce(np.rint(m), 1); np.maximum.reduce(m, 0, float)
np.divide.accumulate(2 + m * m, 1); np.hypot.accumulate(v); np.fmin.accumulate(gaps(v)[::-1])
np.logical_or.accumulate(m > 1, 1); np.add.accumulate(m, 1)
np.add.reduceat(t.ravel(), [0, 5, 3, 9])
np.maximum.reduceat(m, [0, 1, 3], 1); np.subtract.reduceat(v, np.sort(np.argsort(v)[:2]))
np.hypot.outer(v, m); (np.multiply.at(y := v * 1, [0, 2, 0, 0], m[0]), y)[1]
(np.maximum.at(y := np.zeros((2, 4)), np.argsort(v)[:3] % 2, m), y)[1]
(np.arctan2.at(y := m * 1, ([0, 0, 1], [1, 1, 2]), s), y)[1]; (np.sin.at(y := v * 1, [1, 1]), y)[1]
np.polymul(v, [2, s]); np.polymul([0, 2, 1], v)
np.polydiv(m.ravel()[:6], [2, s, 1]); np.polydiv([s], v)
np.polyint(v, 2, [s, 1]); np.polyfit(v + np.arange(4), m.T, 1, w=2 + v * v, cov=True)
np.polyfit(np.arange(12), m.ravel(), 2, full=True)[:4]; np.polyfit(v, m[0], 1, cov="unscaled")
np.poly1d(v)(s); (np.poly1d(v) * np.poly1d([s, 1])).deriv()(0.5)
np.polynomial.Polynomial(v)(0.5); np.polynomial.Chebyshev([s, 1, 2], [-4, 6])(v)
np.polynomial.Hermite(v)(s); np.polynomial.HermiteE(v)(s); np.polynomial.Legendre(v)(s)
np.polynomial.Laguerre(v).coef; np.polynomial.polynomial.polyvalfromroots(v, m)
np.polynomial.polynomial.polyval2d(v, v * v, m); np.polynomial.chebyshev.chebval3d(s, 0.5, s, t)
np.polynomial.legendre.leggrid2d(v, [s, 1], m); np.polynomial.laguerre.laggrid3d(v, s, [0, 1], t)
np.polynomial.hermite.hermvander2d(v, m[0], [1, 2]); np.polynomial.legendre.legder(m, 2, s, 1)
np.polynomial.hermite_e.hermevander3d(v, v, m[0], [1, 2, 1]); np.polynomial.polynomial.polyder(v, 5)
np.polynomial.chebyshev.chebint(m, 2, [s], v[0], v[1]); np.polynomial.laguerre.lagint(s, k=1)
np.polynomial.polynomial.polyfit(v + np.arange(4), m.T, [2, 0], w=2 + v * v)
np.polynomial.chebyshev.chebfit(np.linspace(-1, 1, 12), m.ravel(), 3, full=True)[1][0]
np.sum(m, 0, None, np.zeros(4)); m.max(1, None, True); np.std(m, 1, None, y := np.ones(3), 1) + y
np.clip(m, 0, s, m * 1); np.take(v, [9], None, None, "wrap"); np.sort(m, -1, None, None)
np.median(y := m * 1, 1, overwrite_input=True); np.quantile(m * 1, 0.3, 0, None, True, "lower")
np.concatenate([9 * v, [s]], dtype=int, casting="unsafe"); np.asarray(v, device="cpu", like=v)
np.zeros(4, like=v) + v; np.full_like(m, s, order="F", subok=False); np.trace(t, dtype=float)
np.var(m, 1, mean=m[:, :1]); np.std(m, mean=s); np.nanvar(gaps(m), 0, mean=v[None])
np.array_equal(gaps(m), gaps(m), equal_nan=True); np.clip(m, 0, 1, dtype=float)
np.einsum(m, [0, 30], v, [30]); np.einsum(t, [..., 27, 1], v, [1], [27, ...]); np.einsum(m, [26, 2])
np.einsum("ij,j,kj", m, v, m, optimize=["einsum_path", (1, 2), (0, 1)], dtype=float, order="C")
np.einsum("ij->j", m, out=v * 1); np.einsum("ij->ji", m, dtype=float)
np.vecdot(m, v, keepdims=True); m.argpartition(0)[:, 0]; (setattr(y := m * 1, "flat", v), y)[1]
np.add(9 * m, v, out=np.zeros((3, 4), int), casting="unsafe"); np.exp(m, order="F", subok=False)
np.modf(3 * m, y := m * 1) + (y,); np.divmod(m, v, out=(None, y := np.zeros((3, 4)))) + (y,)
np.fromiter((a * s for a in [1, 2, v[0]]), float); np.fromiter(m.T.flat, float, 5)
m.T.flat[5], m.flat[::5], m.flat[np.argsort(v)], m.flat.copy(), list(v.flat), m.flat > 0, s.flat[0]
((y := m * 1).T.flat.__setitem__(slice(1, None, 2), v), y)[1]
((y := m * 1).flat.__setitem__(np.argmax(v), s), y)[1]; np.argmax(m, 0).choose(m)
np.array([0, 1, 1, 0]).choose(v, s); ((y := m * 1).partition(1), y[:, 1])[1]
((y := m * 1).view()[0].fill(s), y, m.view(m.dtype), m.view(np.ndarray), s.view())[1:]
m.getfield(m.dtype), m.to_device("cpu"); ((y := m * 1).setfield(v, y.dtype), y)[1]
"""


def gaps(a):
    return a + np.where(np.arange(a.size) % 5, 0, np.nan).reshape(a.shape).astype(a.dtype)


def split_expressions(text):
    """Those that name a function which the installed NumPy lacks are left out."""
    expressions = [part.strip() for part in re.split("[;\n]", text) if part.strip()]
    return [e for e in expressions if all(hasattr(np, n) for n in re.findall(r"np\.(\w+)", e))]


def parts_of(x):
    return x[0], x[1:5], x[5:17].reshape(3, 4), x[17:].reshape(2, 3, 4)


def compile_expression(expression):
    """The expression as a function of one vector of 41, and a scalar loss of that."""
    f = eval(f"lambda s, v, m, t: ({expression})")

    def of_vector(x):
        return f(*parts_of(x))

    def loss(x):
        parts = [np.ravel(leaf) * 1.0 for leaf in pjd.tree.leaves(of_vector(x))]
        return sum(np.sum(np.sin(part + np.arange(part.size))) for part in parts)

    return of_vector, loss
