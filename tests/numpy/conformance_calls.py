"""The calls that `conformance.py` makes of each function that has a rule.

An entry has the names of functions, a colon, and calls between semicolons. In a call `f` is the
function, and `{one|other}` is a choice. A name that starts with a dot is a method of arrays.

    a, e, x  of one shape; x is real      b, c  broadcast with them    o  of the same rank
    s, z     numbers; z is real           r     a positive number      j  one of Python's integers
    v, w     along the last axis, `axis`  u     any vector             t  increasing, along `axis`
    q, d     square; positive definite    m     as many rows           i  indices along `axis`
    p        between 0 and 1              g, h  positive               k  counts
    mask, axis, axes, dtype, flag and n (a small integer) are what they say.
"""

# ruff: noqa: E501  (a call takes one line)

import cmath
import io
import math
import operator
import re

import numpy as np
import scipy.sparse.linalg  # noqa: F401
from scipy import fft, integrate, interpolate, linalg, ndimage, signal, sparse, spatial, special
from scipy import stats as stats
from scipy.spatial import distance

from pyjdiff._numpy.joining import join

UNARY = """negative positive conjugate square fabs exp2 isnan isinf isfinite logical_not deg2rad
    radians rad2deg degrees reciprocal sqrt cbrt exp expm1 log log1p log2 log10 sin cos tan arcsin
    arccos arctan sinh cosh tanh arcsinh arccosh arctanh absolute sign floor ceil trunc rint invert
    signbit spacing"""
BINARY = """add subtract multiply divide power remainder floor_divide hypot logaddexp arctan2 maximum
    minimum less less_equal greater greater_equal equal not_equal bitwise_and bitwise_or bitwise_xor
    logical_and logical_or logical_xor float_power copysign nextafter logaddexp2 fmax fmin fmod
    heaviside"""
UFUNC_OPTIONS = (
    "{|||, dtype=dtype|, out=copy(e)|, out=copy(e), where=mask|, out=copy(e), casting='unsafe'}"
)

ONE_BY_ONE = (
    f"""
np.[{UNARY}]: f(a{UFUNC_OPTIONS})
np.[{BINARY}]: f({{a, b|b, a|a, j|s, a}}{UFUNC_OPTIONS})
"""
    + """
np.[modf frexp fix isposinf isneginf i0 sinc real imag iscomplex isreal]: f(a)
np.divmod divmod: f({a, b|s, a})
np.ldexp: f(a, {k|j|100 * j})
np.angle: f(a{|, deg=True})
np.[round around]: f(a{|, n})
.round: a.f({|n})
round: f({z|j}{|, n|, n})
np.clip: f(a, {b|s|None|j}, {c|z|None|300}{||, out=copy(e)|, dtype=dtype}); f(a, {min|max}=b)
.clip: a.f({b|None}, c)
np.where: f({mask|a}, {a|s|j}, {b|z|j})
np.isclose: f(a, {b|a}{|, 0.5|, r, r|, equal_nan=True})
np.nan_to_num: f(a{|, nan=z|, posinf=z, neginf=-7}); (f(y := copy(a), copy=False), y)
np.emath.[sqrt log log2 log10 arccos arcsin arctanh]: f(a)
np.emath.[logn power]: f(a, b)
operator.[add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift lt le gt ge eq ne]:
    f({a, b|b, a|a, j|j, a|s, z|j, 3|-2, j|a, 2|a, -3|a, 0.5})
operator.[iadd isub imul itruediv ifloordiv imod ipow iand ior ixor]: f(copy(a), {b|s|j})
operator.[neg pos abs invert]: f({a|s|j})
float int complex bool math.[floor ceil trunc]: f(s)
math.[exp exp2 expm1 log log1p log2 log10 sqrt cbrt sin cos tan sinh cosh tanh fabs asin acos atan
    asinh acosh atanh degrees radians isnan isinf isfinite erf erfc gamma lgamma]: f(z)
math.[atan2 pow copysign fmod hypot log]: f({z, r|r, z|z, s})
cmath.[exp log log10 sqrt sin cos tan sinh cosh tanh asin acos atan asinh acosh atanh phase polar
    isnan isinf isfinite]: f(s)
math.isclose cmath.isclose: f(z, r, rel_tol=0.5)
cmath.rect: f(r, z)
special.[erf erfc ndtr erfcx log_ndtr gammaln digamma loggamma gammasgn gamma rgamma
    log_expit expit expm1 log1p i0 i0e softplus entr exprel]: f({x|a})
special.[erfinv erfcinv ndtri logit]: f({p|p|x})
special.factorial: f(np.float64(x))
special.polygamma: f({0|1|2|5}, np.float64(x))
special.[betaln beta binom xlogy xlog1py rel_entr kl_div huber pseudo_huber boxcox boxcox1p]:
    f({x, b|g, h|x, k|g, x|k, g})
special.comb: f({np.float64(x), k|np.float64(g), h|k + 3, np.float64(k)}{|, repetition=True})
special.[gammainc gammaincc]: f(g, {h|x})
special.[betainc betaincc]: f(g, h, p)
stats.norm.ppf: f(p{|, b, g})
"""
)

DISTRIBUTIONS = {
    "cauchy expon gumbel_r halfcauchy halfnorm laplace logistic norm rayleigh uniform": "",
    "chi2 gamma invgamma lognorm pareto t weibull_min": "g, ",
    "beta": "g, h, ",
    "bernoulli geom": "p, ",
    "poisson": "g, ",
    "binom": "{5|k + 2}, p, ",
    "nbinom": "g, p, ",
    "betabinom": "{5|k + 2}, g, h, ",
}
for names, shapes in DISTRIBUTIONS.items():
    for name in names.split():
        is_discrete = isinstance(getattr(stats, name), stats.rv_discrete)
        density, point = ("pmf", "{k|k|x}") if is_discrete else ("pdf", "{x|p}")
        given = shapes + ("{|loc=j}" if is_discrete else "{|z, r|scale=h}")
        tails = "" if name == "betabinom" else "cdf logcdf sf logsf"
        ONE_BY_ONE += f"stats.{name}.[{density} log{density} {tails}]: f({point}, {given})\n"
        ONE_BY_ONE += f"stats.{name}: f({given}).{{|log}}{density}({point})\n"

OTHERS = """
np.[array asarray asanyarray ascontiguousarray asfortranarray asarray_chkfinite require]:
    f({a|[a, e]|[[s, 1], [j, z]]|(j, j)}{|, dtype})
np.array: f(a, ndmin=3)
np.[copy from_dlpack real_if_close sort_complex flipud fliplr matrix_transpose atleast_1d atleast_2d
    atleast_3d nonzero flatnonzero argwhere ravel squeeze transpose where]: f(a)
np.[atleast_1d atleast_2d atleast_3d broadcast_arrays]: f(a, b, s)
np.astype np.ndarray.astype: f(a, dtype)
np.[float32 float64 complex64 complex128 bool int32 int64]: f({a|s})
np.full: f(np.shape(a), {b|s|j}{|, dtype})
np.full_like: f(a, {b|s|j}{|, dtype|, shape=(2, *np.shape(a))})
np.[zeros_like ones_like]: f(a{|, dtype})
np.empty_like: (y := f(a{|, dtype})).shape, y.itemsize
np.[shape ndim size isscalar iscomplexobj isrealobj iterable isfortran diag_indices_from
    tril_indices_from triu_indices_from]: f({a|q})
np.[array2string array_str array_repr]: type(f(a)) is str
np.[format_float_positional format_float_scientific]: type(f(z)) is str
np.info: f(np.asarray(a), output=io.StringIO())
np.[result_type common_type]: str(f(a, b))
np.min_scalar_type: str(f({j|a}))
np.can_cast: f(a, dtype)
np.einsum_path: f('...,...', a, b)[1]
np.frombuffer: f(y := np.ravel(a).copy(), y.dtype{|, 1})
np.ndarray.[view getfield]: f(a, a.dtype)
np.[shares_memory may_share_memory]: f(a[..., ::2], {a[..., 1::2]|a|e})
np.[allclose array_equal array_equiv]: f(a, {a|b|e})
np.array_equal: f(a, a, equal_nan=True)
np.reshape: f(a, {-1|np.shape(a)[::-1]|(1, -1)}{|, order='F'})
np.ravel: f(a, 'F')
np.[expand_dims flip]: f(a, {axis|axes})
np.squeeze: f(np.expand_dims(a, axis), {axis|None})
np.transpose: f(a, np.roll(np.arange(np.ndim(a)), n))
np.[swapaxes moveaxis rollaxis]: f(a, axis, n)
np.broadcast_to: f(b, (2, *np.shape(a)))
np.[concatenate stack]: f({[a, e]|(a, e, a)|a}{|, axis|, axis, dtype=dtype, casting='unsafe'})
np.concatenate: f([a, s, u], None); f([a, e], axis, out=np.concatenate([e, e], axis))
np.[hstack vstack row_stack dstack column_stack]: f({[a, e]|(v, v)|[a, s]|a})
np.[hstack vstack]: f([a, e], dtype=dtype, casting='unsafe')
np.append: f(a, {e|s|j}{|, axis})
np.[split array_split]: f(a, {1|2|[1]|[3, 1]|[-1, 9]}, axis)
np.[vsplit hsplit dsplit]: f(a, {1|2|[1, 2]})
np.unstack: f(a, axis=axis)
np.tile: f(a, {n|(2, 1)|(1, n, 2)})
np.repeat: f(a, {n|j|np.arange(len(w))}{|, axis})
np.roll: f(a, {n|j|(1, 2)}, axes)
np.rot90: f(a, n{|, (axis, 0)})
np.resize: f(a, {n|(2, 3)|()})
np.block: f({a|[a, e]|[[a, e], [e, a]]|[s, u]|[[s], [z]]})
np.meshgrid: f({a|u, v|u, s, v}{|, indexing='ij'|, sparse=True})
np.diff: f(a, n{|, axis}{|, prepend=s|, append=e|, prepend=j, append=s})
np.ediff1d: f(a{|, s|, u, to_begin=s})
np.insert: f(a, {n|[0, 1]|slice(0, 2)}, {s|b|j}{|, axis})
np.delete: f(a, {n|i|slice(None, None, 2)|w > 0}{|, axis})
np.pad: f(a, {n|(1, 7)}{|, constant_values={s|(s, z)|j}|, 'linear_ramp'{|, end_values=z}})
    f(a, {n|(7, 2)}, {'edge'|'wrap'|'reflect'|'symmetric'|'maximum'|'minimum'|'mean'|'median'})
    f(a, (5, 2), {'reflect'|'symmetric'}, reflect_type='odd'); f(a, 1, 'mean', stat_length=2)
    f(a, 1, lambda lane, width, *_: lane.__setitem__(0, lane[1]))
np.[diag diagflat tril triu]: f({a|v}{|, n})
np.[diagonal trace]: f(a{|, n|, n, axis, 0})
np.trace: f(a, {dtype=dtype|out=copy(e[0, 0])})
np.linalg.[diagonal trace]: f(a{|, offset=n})
np.linalg.trace: f(a, dtype=dtype)
np.linalg.matrix_transpose: f(a)
np.lib.stride_tricks.sliding_window_view: f(a, {n, axis|(1, 2), (0, -1)})
np.take: f(a, {i|j|[i, i]}{|, axis}{|, mode='wrap'|, mode='clip'})
np.take_along_axis: f(a, np.argsort(e, axis, stable=True), axis); f(a, i, None)
np.compress: f({w|w > 0}, a{|, axis})
np.extract: f({mask|e}, a)
np.choose: f({mask|(e > 0) * 2 - (e > 1) * 3}, {[a, b]|[s, a, z, j]}{|, mode='wrap'|, mode='clip'})
np.select: f([mask, b > 0], [{a|j}, {c|s}]{|, z|, j})
np.piecewise: f(a, {[mask]|[mask, e > 0]}, {[np.negative, s]|[z, lambda y: y * 2.5]})
np.[sort argsort]: f(a{|, axis|, None}, stable=True)
np.sort: f(a, axis)
np.partition: np.take(f(a, n, axis), n, axis), np.sort(f(a, n, axis), axis)
np.argpartition: np.take(np.take_along_axis(a, f(a, n, axis), axis), n, axis)
np.lexsort: f({(a, e)|a}{|, axis})
np.searchsorted: f(np.sort(u), {a|j}{|, 'right'}); f(u, a, sorter=np.argsort(u, stable=True))
np.digitize: f(a, {t|t[::-1]}{|, True})
np.unique: f(a{|, True|, True, True, True|, False, True}{|, axis=axis|, equal_nan=False})
np.[unique_counts unique_inverse unique_all]: tuple(f(a))
np.unique_values: np.sort(f(a))
np.isin: f(a, {u|e|j}{|, invert=True})
np.in1d np.[union1d intersect1d setxor1d setdiff1d]: f(a, {u|e})
np.intersect1d: f(a, e, return_indices=True)
np.trim_zeros: f(a{|, 'f'|, 'b'|, axis=axis})
np.ix_: f(i, {i|w > 0})
np.unravel_index: f({i|j}, (2, 3){|, 'F'})
np.ravel_multi_index: f((i, {i|j}), (4, 5){|, 'wrap'|, 'clip'}{|, order='F'})
np.[sum prod nansum nanprod]: f(a, axes{|, dtype}{|, keepdims=True}{||, where=mask|, initial={s|j}})
np.[sum prod mean var std max nansum nanmean]: f(a, 0, out=copy(e[0]))
np.[max min amax amin nanmax nanmin]: f(a, axes{|, keepdims=True}{||, initial={s|j}{|, where=mask}})
np.[any all]: f(a, axes{|, keepdims=True}{|, where=mask})
np.[count_nonzero ptp median nanmedian]: f(a, axes{|, keepdims=True})
np.[mean nanmean]: f(a, axes{||, dtype}{|, keepdims=True}{||, where=mask})
np.[var std nanvar nanstd]: f(a, axes{||, dtype}{|, ddof=n|, correction=1}{|, keepdims=True}{||, where=mask})
    f(a, axes, mean=s)
np.[argmax argmin nanargmax nanargmin]: f(a{|, axis}{|, keepdims=True})
np.[cumsum cumprod nancumsum nancumprod]: f(a{|, axis|, axis, dtype|, axis, out=np.atleast_1d(copy(e))})
np.[cumulative_sum cumulative_prod]: f(a, axis=axis{|, dtype=dtype}{|, include_initial=True})
np.average: f(a, {axes|axis, w|axes, e|axes, p}{|, returned=True}{|, keepdims=True})
np.[quantile nanquantile]: f(a, {0.3|[0, 0.45, 1]|1|p}, axes{|, keepdims=True}{|, method=METHODS})
    f(a, 0.3, axes, method='inverted_cdf', weights=p)
np.[percentile nanpercentile]: f(a, {33|[0, 45.5, 100]|100 * p}, axes{|, method=METHODS})
np.cov: f(a{|, e}{|, rowvar=False}{|, bias=True|, ddof=n|, aweights=abs(v)|, dtype=dtype})
np.corrcoef: f(a{|, e}{|, rowvar=False}{|, dtype=dtype})
np.bincount: f(i{|, i * s|, None, 7})
np.histogram: f(a, {3|t|'auto'}{|, (-1, r)}{|, density=True}{|, weights=e})
np.histogram_bin_edges: f(a, {3|t|'sturges'}{|, (z, 9)})
np.histogram2d: f(v, {v * v|np.flip(v)}, {2|(2, 3)|[t, t]}{|, density=True|, weights=v})
np.histogramdd: f({a|[v, v]}, 2{|, density=True})
np.arange: f({z|s, z|z, 5, r|j|j, 4, 0.7}{|, dtype=dtype})
np.[linspace logspace]: f({a, b|s, z|j, 4}, {n|4}{|, endpoint=False}{|, dtype=dtype}{|, axis=axis})
np.linspace: f(a, b, n, flag, True)
np.logspace: f(a, b, 3, base={g|r})
np.geomspace: f({g, h|-r, -g|a, b}, {n|4}{|, endpoint=False}{|, dtype=dtype}{|, axis=axis})
np.kaiser: f({n|6}, z)
np.interp: f(a, t, w{|, s, z|, period=r})
np.trapezoid np.trapz integrate.trapezoid: f(a{|, {t|e|w}|, dx={s|j}}, axis=axis)
integrate.cumulative_trapezoid: f(a{|, {t|e}|, dx=s}, axis=axis{|, initial=0})
integrate.simpson: f(a{|, t|, dx=s}, axis=axis)
np.gradient: f(a{|, r|, {t|w}, axis=axis|, axis=axes}{|, edge_order=2})
np.unwrap: f(a{|, r}, axis=axis{|, period={r|4}})
np.[convolve correlate]: f({u, v|s, v}{|, 'full'|, 'same'|, 'valid'})
np.[matmul dot inner] np.linalg.matmul operator.matmul: f({a, m|a, v|v, m|a, e|a, s|q, q})
np.[vdot outer kron]: f(a, {e|o|s|v})
np.linalg.outer: f(u, v)
np.[tensordot] np.linalg.tensordot: f(a, {e, axes=([axis], [axis])|o, axes=0|v, axes=1|e})
np.einsum: f({'...i,...i'|'i...,i...->...'|'...,...'|'...i,...j->...ji'}, a, {e|b}{|, optimize=True})
    f({'...ii'|'...ii->...i'|'...ij->...'|'i...->...i'}, q{|, dtype=dtype, casting='unsafe'})
    f('...ij,...jk,j', q, m, v); f('...,...', a, b, out=copy(e))
np.cross np.linalg.cross: f(np.stack([a, e, a * a], -1), np.stack([b, b + b, c], -1))
np.cross: f(a, e, axis=axis)
np.vecdot np.linalg.vecdot: f(a, {e|b}{|, axis=axis})
np.matvec: f(a, v)
np.vecmat: f(v, m)
np.linalg.[inv det slogdet eigvals]: f(q)
np.linalg.eig: magnitudes(f(q))
np.linalg.solve: f(q, {m|v})
np.linalg.cholesky: f(d{|, upper=True})
np.linalg.[eigh eigvalsh]: magnitudes(f({d|q}{|, 'U'}))
np.linalg.[svdvals matrix_rank pinv]: f({a|q})
np.linalg.svd: magnitudes(f({a|q}{|, False|, compute_uv=False}))
    magnitudes(f(d, hermitian=True, compute_uv=flag))
np.linalg.qr: magnitudes(f(a{|, 'r'|, 'complete'}))
np.linalg.cond: f(q{|, 1|, -2|, 'fro'|, np.inf})
np.linalg.matrix_rank: f(a, {r|rtol=0.3})
np.linalg.pinv: f(d, hermitian=True)
np.linalg.lstsq: f(m, {v|q})
np.linalg.matrix_power: f(q, {n|5})
np.linalg.multi_dot: f({[q, m]|[v, q, m]|[q, q, q, v]})
np.linalg.tensorsolve: f(q, v)
np.linalg.tensorinv: f(q, 1)
np.linalg.norm linalg.norm: f(a{|, ORDERS|, ORDERS, axes}{|, keepdims=True})
linalg.norm: f(u)
np.linalg.vector_norm: f(a, axis=axes, ord=ORDERS, keepdims=flag)
np.linalg.matrix_norm: f(a, ord=ORDERS, keepdims=flag)
np.roots: np.sort(abs(f(u))), np.sum(f(u))
np.poly: f({u|q})
np.fft.[fft ifft rfft irfft hfft ihfft] fft.[fft ifft rfft irfft hfft ihfft]:
    f(a{|, 5|, 2, axis|, None, axis}{|, norm='ortho'|, norm='forward'})
np.fft.[fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn]
    fft.[fft2 ifft2 rfft2 irfft2 fftn ifftn rfftn irfftn hfft2 ihfft2 hfftn ihfftn]:
    f(a{|, axes=axes|, (3, 4), (0, -1)|, (-1, 2), (-1, 0)}{|, norm='ortho'|, norm='forward'})
np.fft.[fftshift ifftshift] fft.[fftshift ifftshift]: f(a, axes)
np.fft.[fftfreq rfftfreq] fft.[fftfreq rfftfreq]: f({4|5}, s)
fft.[dctn idctn dstn idstn]: f(a, {2|3}{|, axes=axes}{|, norm='ortho'})
fft.[dct idct dst idst]: f(a, {1|2|3|4}, {None|3}, axis{|, 'ortho'})
np.polyval: f(u, {a|s})
np.[polyadd polysub polymul polydiv]: f(u, {v|s})
np.polyint: f(u, n{|, s})
np.polyder: f(u, n)
np.polyfit: f(t, {w|np.stack([w, t], 1)}, n{|, w=t + 3}{|, full=True|, cov=True|, cov='unscaled'})
np.vander: f(u{|, n|, n, True})
np.poly1d: f(u){|.deriv()|.integ()}(a)
np.polynomial.[Polynomial Chebyshev Hermite HermiteE Legendre Laguerre]: f(u{|, [0, 3]})(a)
np.polynomial.polynomial.polyvalfromroots: f({a, u|v, a|v, a, False})
np.apply_along_axis: f({np.sum|np.cumsum|lambda y: np.outer(y, u)|lambda y: s}, axis, a)
np.apply_over_axes: f({np.sum|np.max}, a, {axis|(0, -1)})
np.fromfunction: f(lambda *y, by: sum(y) * by, np.shape(a), by=s)
np.fromiter: f({np.ravel(a)|[s, z, j]}, dtype)
np.ndenumerate: list(f(a))
np.minmax: f(a, axis{|, keepdims=True}{|, initial=s|, initial=(s, 0)})
np.broadcast: list(f(a, s))
np.nditer: list(f([a, s], ["zerosize_ok"], order="{C|F}"))
np.finfo: a * f(s).eps
np.vectorize: f(lambda y, by: y * by + 1{|, [dtype]})(a, b)
np.copyto: (f(y := copy(a), {b|s|j}{|, 'unsafe'}{|, where=mask}), y)
np.put: (f(y := copy(a), {i|j}, {u|s|j}{|, 'wrap'|, 'clip'}), y)
np.fill_diagonal: (f(y := copy({a|q}), {u|s|j}{|, True}), y)
np.[putmask place]: (f(y := copy(a), mask, {u|s|e|j}), y)
np.put_along_axis: (f(y := copy(a), np.argsort(e, axis, stable=True), {s|e|j}, axis), y)
operator.getitem: a[KEYS]
operator.setitem: assigned(copy(a), np.s_[KEYS], {s|j|z|e[KEYS]})
join: np.{r_|c_}[{|'0,2', |'-1', |'1,2,0', |'0,3,1', |'-1,3,-2', }{a, e|a, s|j, u, z|a|s, 1:3, v|z:4:3j, v|v, :r}]
.[all any max min sum prod mean std var]: a.f({|axes|axes, keepdims=True})
.[argmax argmin cumsum cumprod]: a.f({|axis})
.[conj conjugate copy flatten ravel nonzero squeeze transpose tolist diagonal trace view]: a.f()
.argsort: a.f(axis, 'stable')
.argpartition: np.take(np.take_along_axis(a, a.f(n, axis), axis), n, axis)
.sort: ((y := copy(a)).f(axis), y)
.partition: ((y := copy(a)).f(n, axis), np.take(y, n, axis))
.astype: a.f(dtype)
.choose: mask.f({a, b|[s, a]})
.compress: a.f(w > 0, axis)
.dot: a.f({v|m|s})
.fill: ((y := copy(a)).f({s|j}), y)
.getfield: a.f(a.dtype)
.setfield: ((y := copy(a)).f(b, y.dtype), y)
.setflags: ((y := copy(a)).f(write=False), y, y.flags.writeable)
.item: a.f({|n|j})
.put: ((y := copy(a)).f(i, u), y)
.[repeat take]: a.f(n{|, axis})
.reshape: a.f({-1|1, -1|a.shape[::-1], order='F'})
.searchsorted: t.f(a)
.swapaxes: a.f(axis, 0)
.to_device: a.f('cpu')
math.fsum: f(u)
math.[dist sumprod]: f(v, v[::-1])
special.multigammaln: f(g + 2, {1|3})
special.logsumexp: f({a|x}, axes{|, {b|g}}{|, keepdims=True}{|, return_sign=True})
special.[softmax log_softmax]: f({a|x}, axes)
stats.entropy: f(p{|, g|, base=r}, axis=axis)
stats.multivariate_normal.[pdf logpdf]: f(x, v, {d|r|abs(v)})
stats.multivariate_t.[pdf logpdf]: f(x, v, d{|, r})
stats.dirichlet.[pdf logpdf]: f((p / np.sum(p, -1, keepdims=True)).T, abs(v) + 1)
stats.multinomial.[pmf logpmf]: f(np.floor(3 * p), {3|j}, p / np.sum(p, -1, keepdims=True))
stats.[multivariate_normal multivariate_t]: f(v, d).{|log}pdf(x)
stats.dirichlet: f(abs(v) + 1).{|log}pdf((p / np.sum(p, -1, keepdims=True)).T)
stats.multinomial: f(3, p / np.sum(p, -1, keepdims=True)).{|log}pmf(np.floor(3 * p))
Normal.[pdf logpdf]: f(stats.multivariate_normal(np.ones(size := x.shape[-1]), np.eye(size) + 1), x)
Student.[pdf logpdf]: f(stats.multivariate_t(np.ones(x.shape[-1]), df=3), x)
Dirichlet.[pdf logpdf]: f(stats.dirichlet(np.arange(len(p)) + 1.5), p / np.sum(p, 0))
Multinomial.[pmf logpmf]: f(stats.multinomial(3, [0.2, 0.8]), np.stack([k, 3 - k], -1))
linalg.eigvals: np.sort(f(q).real), np.sort(f(q).imag)
linalg.[det inv expm svdvals pinv lu_factor]: f({q|q|a})
linalg.inv: f(d, assume_a={'pos'|'sym'|'lower triangular'}, lower=flag)
linalg.solve: f(q, {m|v}{|, transposed=True}); f(d, m, flag, assume_a={'pos'|'sym'|'her'|'diagonal'})
linalg.solve_triangular: f(q, {m|v}, {0|1|'C'}, flag{|, True})
linalg.solve_banded: f((1, 1), np.stack([v, v * 0 + 20, v]), {v|m})
linalg.[cholesky cho_factor]: f(d, flag)
linalg.cho_solve: f((q, flag), {m|v})
linalg.lu_solve: f(linalg.lu_factor(q), {m|v}{|, 1})
linalg.[eigh eigvalsh]: magnitudes(f({d|q, d}{|, lower=False|, type=2|, subset_by_index=(0, 0)}))
linalg.svd: magnitudes(f({q|a, False|a, compute_uv=False}))
linalg.qr: magnitudes(f(a{|, mode='economic'|, mode='r'}))
linalg.lstsq: f(m, {v|q})
linalg.eig: np.sort(f(q)[0].real)
linalg.eigvalsh_tridiagonal: f(v, v[1:])
linalg.polar: f({q|m}{|, 'left'})
linalg.pinvh: f(d{|, lower=False})
linalg.lu: f({q|m}{|, True|, p_indices=True})
linalg.solve_toeplitz: f((np.append(20, v[1:]), v), {v|m})
linalg.block_diag: f(a, {e|v|s})
linalg.[circulant toeplitz hankel]: f({a|u})
linalg.[toeplitz hankel]: f(u, v)
ndimage.[correlate convolve]: f(a, oMARGINS{|, origin=n})
ndimage.[correlate1d convolve1d]: f(a, u, axisMARGINS{|, origin=n})
ndimage.gaussian_filter1d: f(a, 0.7, axis, nMARGINS)
ndimage.gaussian_filter: f(a, {0.7|0}, nMARGINS{|, axes=axes})
ndimage.uniform_filter1d: f(a, {2|3}, axisMARGINS)
ndimage.uniform_filter: f(a, {1|2|3}MARGINS{|, axes=axes})
ndimage.[sobel prewitt]: f(a, axisMARGINS)
ndimage.[gaussian_laplace gaussian_gradient_magnitude]: f(a, 0.7MARGINS)
ndimage.[spline_filter spline_filter1d]: f(a, {2|3|5}{|, mode='reflect'})
ndimage.map_coordinates: f(v, [x], order={0|1|3}MARGINS)
ndimage.shift: f(a, z, order={1|2|3}MARGINS)
ndimage.zoom: f(a, 1.5, order={1|3}MARGINS)
ndimage.rotate: f(a, 31, order={1|3}MARGINS)
ndimage.affine_transform: f(m, [[0.9, 0.13], [z, 1.1]], 0.31, order={1|3}MARGINS)
ndimage.fourier_shift: f(a, z)
ndimage.laplace: f(aMARGINS)
signal.[convolve correlate]: f(a, o{|, 'same'|, 'valid'}{|, method='direct'|, method='fft'})
signal.[fftconvolve oaconvolve]: f(a, {o|e}{|, 'same'|, 'valid'}{|, axes=axes})
signal.[convolve2d correlate2d]: f(q, m, {'full'|'same'|'valid'}{|, 'wrap'|, 'symm'|, 'fill', z})
signal.lfilter: f({u|s}, {[4, 1]|np.append(9, v)|2}, a, axis); f([1, 2], [3, 1], v, zi=[z])
signal.filtfilt: f([1, 0.5], [1, 0.2], a, axis, padlen=1)
signal.sosfilt: f([[1, 0.5, 0, 1, 0.2, 0]], a, axis)
signal.sosfiltfilt: f([[1, 0.5, 0, 1, 0.2, 0]], a, axis, padlen=1)
signal.savgol_filter: f(a, 3, 1, axis=axis{|, mode='mirror'})
signal.detrend: f(a, axis{|, 'constant'})
signal.upfirdn: f(u, a, {1|3}, {1|2}, axis)
signal.hilbert: f(a{|, 4}, axis=axis)
distance.[chebyshev cityblock correlation cosine euclidean sqeuclidean]: f(w, t{|, t + 3})
distance.minkowski: f(w, t{|, 1|, 3|, np.inf|, 1.5, t + 3})
distance.seuclidean: f(w, t, t + 3)
distance.mahalanobis: f(v, v[::-1], d)
distance.cdist: f(m.T, q{|, METRICS})
distance.pdist: f({m|q}{|, METRICS})
distance.squareform: f({u|q, checks=False})
spatial.distance_matrix: f(m.T, q{|, 1|, 3})
interpolate.CubicSpline: f(t, a, axis{|, 'natural'|, 'clamped'})({x|z}{|, 1})
interpolate.CubicHermiteSpline: f(t, a, e, axis{|, False})({x|z})
interpolate.PPoly.__call__: f(interpolate.PchipInterpolator([0, 1, 3], [1, 2, 0]), a{|, 1})
interpolate.make_interp_spline: f(t, a, {0|1|2|3}, axis=axis)({x|z}{|, 1})
interpolate.make_lsq_spline: f(t, a, [t[0], t[0], t[-1], t[-1]], 1, axis=axis)({x|z})
interpolate.interp1d: f(t, a, KINDS, axis, {bounds_error=False|fill_value='extrapolate'})({x|z})
interpolate.RegularGridInterpolator: f((t,), np.moveaxis(a, axis, 0), bounds_error=False)(u)
sparse.[coo_array coo_matrix csc_array csc_matrix csr_array csr_matrix dia_array dia_matrix]:
    {f(m)|f(m).T|(f(q) @ f(m))|(f(m) * s)|(f(q) + f(q).T)|f(m, dtype=dtype)}.toarray(); f(q) @ v
sparse.[coo_array csr_matrix]: f((i * z, (i, i[::-1])), (6, 6)).toarray()
sparse.[diags diags_array]: f([v, v[1:]], offsets=[0, 1]).toarray()
sparse.spdiags: f(np.stack([v, v]), [0, 1]).toarray()
sparse.[hstack vstack block_diag]: f([sparse.csr_array(q), sparse.csr_array(d)]).toarray()
sparse.[bmat block_array]: f([[sparse.csr_array(q), sparse.coo_array(m)]]).toarray()
sparse.[tril triu]: f(sparse.csr_array(m), n).toarray()
sparse.kron: f(sparse.csr_array(m), {q|sparse.csr_array(q)}).toarray()
sparse.[issparse isspmatrix]: f({a|sparse.csr_array(m)})
"""

for name in BINARY.split():
    OTHERS += f"""
np.{name}.reduce: f(a{{|, axis|, axes}}{{||, dtype=dtype}}{{|, keepdims=True}}{{||, initial=s{{|, where=mask}}}})
np.{name}.accumulate: f(a, axis{{||, dtype}})
np.{name}.reduceat: f(a, i, axis)
np.{name}.outer: f(a, {{u|s}})
np.{name}.at: (f(y := np.atleast_1d(copy(a)), {{i|i|j|(..., i)|mask}}, {{s|j|z|b}}), y)
"""
OTHERS += "np.[negative sqrt absolute].at: (f(y := np.atleast_1d(copy(a)), i), y)\n"
for module, prefix in {
    "polynomial": "poly", "chebyshev": "cheb", "hermite": "herm", "hermite_e": "herme",
    "legendre": "leg", "laguerre": "lag",
}.items():  # fmt: skip
    OTHERS += """
@val: f({a, u|s, a|v, a|v, a, False})
@val2d @grid2d: f(v, v[::-1], {a|q})
@val3d @grid3d: f(v, v[::-1], v, a)
@vander: f(a, n)
@vander2d: f(a, e, (n, 2))
@vander3d: f(a, e, a, (1, n, 2))
@der: f(a, n{|, s}, axis=axis)
@int: f(a, n{|, [z]|, [], z, r}, axis=axis)
@fit: f(t, {w|np.stack([w, t], 1)}, {n|[0, 2]}{|, w=t + 3}{|, full=True})
""".replace("@", f"np.polynomial.{module}.{prefix}")

CHOICES = {
    "METHODS": """'lower' 'higher' 'nearest' 'midpoint' 'inverted_cdf' 'averaged_inverted_cdf'
        'closest_observation' 'interpolated_inverted_cdf' 'hazen' 'weibull' 'median_unbiased'
        'normal_unbiased'""",
    "ORDERS": "None 0 1 -1 2 -2 3 0.5 np.inf -np.inf 'fro' 'nuc'",
    "MARGINS": ",mode='reflect' ,mode='constant',cval=z ,mode='wrap' ,mode='mirror' ,mode='nearest'",
    "METRICS": """'chebyshev' 'cityblock' 'correlation' 'cosine' 'minkowski',p=3 'seuclidean'
        'sqeuclidean'""",
    "KINDS": "'linear' 'nearest' 'nearest-up' 'previous' 'next' 'zero' 'slinear' 'quadratic' 'cubic'",
    "KEYS": """... () None n j i mask ::-1 1:,None ...,i i,...,i j,...,::2 :,i,None,n [i,i],0 True
        ...,v>0 :j n,:,i""",
}


def copy(x):
    return np.array(x)


def assigned(x, key, value):
    x[key] = value
    return x


def magnitudes(factors):
    """For vectors whose signs are arbitrary."""
    return [abs(x) for x in factors] if isinstance(factors, (tuple, list)) else factors


NAMESPACE = {
    **{f.__name__: f for f in (cmath, math, operator, io, copy, assigned, magnitudes)},
    **{m.__name__.rpartition(".")[2]: m for m in (fft, integrate, interpolate, linalg, ndimage)},
    **{
        m.__name__.rpartition(".")[2]: m
        for m in (signal, sparse, spatial, special, stats, distance)
    },
    "np": np,
    "join": join,
    "Normal": type(stats.multivariate_normal()),
    "Student": type(stats.multivariate_t()),
    "Dirichlet": type(stats.dirichlet([1, 1])),
    "Multinomial": type(stats.multinomial(1, [0.5, 0.5])),
}


def _is_installed(name):
    try:
        return name[0] == "." or callable(eval(name, NAMESPACE))
    except AttributeError:
        return False


def parsed(table):
    for word, choices in CHOICES.items():
        table = table.replace(word, "{" + "|".join(choices.split()) + "}")
    for entry in re.split(r"\n(?=\S)", table.strip()):
        names, _, calls = entry.partition(":")
        calls = [call.strip() for call in re.split("[;\n]", calls) if call.strip()]
        for before, group, after in re.findall(r"([\w.]+)(?:\[([^]]*)\]([\w.]*))?", names):
            for name in [before + word + after for word in group.split() or [""]]:
                if _is_installed(name):
                    yield name, calls


#: By the name of a function, its calls.
CALLS = {}
for name, calls in (*parsed(ONE_BY_ONE), *parsed(OTHERS)):
    CALLS[name] = CALLS.get(name, []) + calls
#: Those that are compared relative to each element, at huge and subnormal values too.
ELEMENTWISE = {name for name, _ in parsed(ONE_BY_ONE)}
#: By the first pattern in its name, the values that are not finite which a function is given.
EDGES = [
    (
        "fft|hilbert|sparse|fit|lstsq|svd|pinv",
        [],
    ),  # how far they spread depends on the order of sums, or on stored zeros
    # Likewise which give NaN and which infinity. And LAPACK's SVD of infinity may never return.
    ("linalg|poly|roots|signal|ndimage|interpolate|Normal|Student|multivar", ["missing"]),
    ("geomspace|gradient|pad", ["missing"]),
    ("", ["special"]),
]
#: By a pattern in its name, what an operand must not be. The real function would leave its result
#: unset, or read outside an array, which may even crash.
UNDEFINED = {
    "fft|lfilter|ndimage.rotate": lambda _, x: not np.size(x),
    "make_interp_spline": lambda key, x: key == "t" and len(x) < 2,
    "ndimage.(map_coordinates|shift|affine)": lambda key, x: key in "xz" and np.isnan(x).any(),
}
#: Those for which SciPy itself overflows or loses its digits at the ends of the range.
MODERATE = r"stats|special\.(beta|binom|comb|factorial|gammainc|kl_div|pseudo|ndtri|erfcinv|boxcox)"
#: They have tests of their own: most call Python, which the interpreter cannot.
TESTED_ELSEWHERE = """
    sparse.linalg.spsolve linalg.sqrtm linalg.logm linalg.fractional_matrix_power
    linalg.solve_sylvester linalg.solve_continuous_lyapunov linalg.solve_discrete_lyapunov
    linalg.solve_continuous_are linalg.solve_discrete_are linalg.eigh_tridiagonal
    linalg.solveh_banded interpolate.LinearNDInterpolator sparse.linalg.splu
    sparse.linalg.factorized sparse._csparsetools.lil_insert sparse._csparsetools.lil_fancy_set
    sparse._csparsetools.lil_flatten_to_array spatial.KDTree spatial.cKDTree
    linalg.cholesky_banded linalg.cho_solve_banded sparse.linalg.spilu sparse.linalg.eigsh
    sparse.linalg.expm_multiply sparse.linalg.cg sparse.linalg.cgs sparse.linalg.bicg
    sparse.linalg.bicgstab sparse.linalg.gmres sparse.linalg.lgmres sparse.linalg.gcrotmk
    sparse.linalg.minres sparse.linalg.qmr sparse.linalg.tfqmr
    math.frexp math.ldexp math.modf math.nextafter math.remainder math.ulp
""".split()
#: Relative, where that is not 1e-10.
TOLERANCES = {}
