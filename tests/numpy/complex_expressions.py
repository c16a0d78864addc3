"""An expression for each function that is declared to take complex numbers.

`m` is a 4 by 3 matrix, `a` is square, `p` is positive definite by either triangle, `v` is a vector
and `s` is a scalar. All are complex, and `x` is a real vector.
"""

import re

import numpy as np
import scipy.fft
import scipy.sparse.linalg

import pyjdiff as pjd

ARRAYS = """
np.array([s, 1, x[0]]), np.asarray(x, complex), np.asanyarray(m), np.ascontiguousarray(m.T)
np.asfortranarray(m), np.copy(m), np.astype(x, complex), m.astype(bool), np.real(m), np.imag(m)
np.complex128(x[0]), np.bool(s), np.complex64(np.round(s)), np.full(2, s), np.full_like(v, x[0])
np.float64(s), np.float32(np.round(s)), np.int32(9 * s), np.int64(9 * s), v.astype(float)
np.zeros_like(v) + np.ones_like(v) + np.shape(np.empty_like(v))[0] * np.ndim(m) * np.size(m) * v
s * np.isscalar(s) * np.iscomplexobj(s) * np.iterable(v) * (1 + np.isrealobj(s))
v.astype(np.result_type(s, x)) * bool(np.array2string(v) + np.array_str(v))
v * np.shares_memory(v, v.imag) + np.shares_memory(v.real, v.imag) + np.may_share_memory(m, m[1])
np.linspace(s, v, 3), np.logspace(s, 1, 3), np.r_[v, x, 1j]
written(np.copyto, m, v), written(np.fill_diagonal, a, v), written(np.put, v, [0, 0], m[0, :2])
written(np.putmask, v, x > 0, s), written(np.place, v, x > 0, m), written(np.add.at, v, [1, 1], s)
written(np.put_along_axis, v, np.array([2]), s, 0)
np.positive(v), np.conjugate(v), np.square(v), np.exp2(v), np.reciprocal(v), np.float_power(v, s)
np.isnan(gaps(v)), np.isinf(v + [0, np.inf, 0]), np.isfinite(gaps(v)), np.logical_not(v - s)
np.logical_and(v, x > 0), np.logical_or(v - s, 0), np.logical_xor(v, v - s), np.where(v - s, m, x)
np.clip(m, -0.3, 0.4 + 1j), np.round(m, 1), np.around(9 * m), np.isclose(v, s), np.allclose(v, v)
np.array_equal(v, v.conj()), np.sinc(m), np.fmax(gaps(m), v), np.fmin(m, gaps(v))
np.select([x > 0], [v], s), np.choose([0, 1, 0], [v, x]), np.apply_along_axis(np.cumsum, 0, m)
sum(i[0] * z for i, z in np.ndenumerate(v)), np.piecewise(v, [np.arange(3) > 0], [np.exp, 1j])
np.angle(m), np.angle(v, deg=True) / 90, np.angle(x), np.iscomplex(v), np.isreal(v - v.imag * 1j)
np.sort_complex(m), np.sort_complex(x), np.real_if_close(v), np.real_if_close(v + v.conj())
np.nan_to_num(gaps(m), nan=2), np.absolute(v, dtype=float), np.multiply(x, x, dtype=complex)
np.reshape(m, (2, 6)), np.ravel(m, "F"), np.squeeze(np.expand_dims(v, 0)), np.atleast_1d(s)
np.atleast_2d(v), np.atleast_3d(v), np.transpose(m), np.swapaxes(m, 0, 1), np.moveaxis(m, 0, 1)
np.rollaxis(m, 1), np.matrix_transpose(m), np.broadcast_to(v, (2, 3)), np.broadcast_arrays(m, x)
np.flip(m), np.flipud(m), np.fliplr(m), np.concatenate([v, x]), np.stack([v, x]), np.hstack([v, s])
np.vstack([m, x]), np.dstack([v, x]), np.append(x, s), np.column_stack([v, x]), np.split(m, 2)
np.array_split(v, 2), np.vsplit(m, 2), np.hsplit(m, 3), np.dsplit(m[None], 3), np.tile(v, 2)
np.roll(m, 1), np.diff(m, prepend=s), np.meshgrid(v, x), np.insert(v, 1, s), np.resize(v, 5)
np.block([[v, x]]), np.rot90(m), np.unstack(m), np.diagflat(v), np.compress([0, 1, 1], v)
np.extract([1, 0, 1], v), np.lib.stride_tricks.sliding_window_view(v, 2), np.take(m, [5, 5])
np.take_along_axis(m, np.argsort(m), 1), np.repeat(v, 2), np.delete(v, 1), np.diagonal(m)
np.pad(m, 1, constant_values=s), np.pad(v, 2, "reflect"), np.diag(v), np.tril(m), np.triu(m)
np.sort(m, 0), np.nonzero(v - s), np.flatnonzero(v - s), np.argwhere(v - s), np.argmax(m, 0)
np.argmin(m), np.sum(m, 0, where=x > 0), np.max(m, 1), np.amax(m), np.min(m, initial=0), np.amin(v)
np.count_nonzero(v - s), np.any(v - s), np.all(v - s), np.mean(m, 0), np.var(m, 1, ddof=1)
np.std(m, where=x > x.min()), np.prod(m, 0), np.median(m, 0), np.cumsum(m), np.cumprod(m, 1)
np.cumulative_sum(v, include_initial=True), np.cumulative_prod(v), np.trace(m), np.ptp(m, 0)
np.average(m, 1, v + 2), np.nanmean(gaps(m), 1), np.nansum(gaps(m), 0), np.nanprod(gaps(v))
np.nancumsum(gaps(v)), np.nancumprod(gaps(v)), np.cov(m, v, ddof=0), np.cov(v), np.corrcoef(m.T)
np.cov(m, rowvar=False, aweights=[1, 2, 3, 1]), np.trapezoid(m, v), np.gradient(m), np.ediff1d(v)
np.convolve(v, m[:, 0]), np.correlate(v, m[:, 0], "same"), np.correlate(m[:, 1], v, "full")
np.interp(2 * x, [-1, 0, 1], v, right=s), np.matmul(m, a), np.einsum("ij,j,kj", m, x, a)
np.tensordot(m, a, 1), np.dot(m, v), np.inner(m, v), np.vdot(v, a[0]), np.outer(v, x)
np.cross(m, v), np.kron(v, a), np.vecdot(m, v), np.matvec(m, v), np.vecmat(v, a)
np.tile(m, (3, 3)) @ np.tile(a, (3, 2)) / 30, np.tile(m, (4, 4)).T @ np.tile(m[:, 0], 4) / 30
np.polyval(v, m), np.polyadd(v, x[1:]), np.polysub(x, v), np.polyint(v), np.polyder(v), np.vander(v)
P.polynomial.polyval(m, v), P.polynomial.polyvander(v, 2), P.chebyshev.chebval(x, v)
P.chebyshev.chebvander(v, 2), P.hermite.hermval(v, x), P.hermite.hermvander(v, 2)
P.hermite_e.hermeval(v, v), P.hermite_e.hermevander(v, 2), P.legendre.legval(v, v)
P.legendre.legvander(v, 2), P.laguerre.lagval(v, v), P.laguerre.lagvander(v, 2)
np.add.reduceat(m, [0, 2], 1), np.subtract.accumulate(m), np.multiply.reduce(m), np.lexsort(m)
written(np.multiply.at, v, [0, 0], m[0, :2]), np.polymul(v, a[0]), np.polydiv(a[0], a[1, 1:])
np.poly1d(v)(s), np.trim_zeros(np.r_[0, v]), np.var(m, mean=1j), np.fromiter(m.flat, complex)
np.pad(m, 4, "reflect", reflect_type="odd"), np.pad(m, 1, "linear_ramp", end_values=1j)
m.view(), m.getfield(complex), np.require(m), np.asarray_chkfinite(v), np.array_equiv(v, v)
np.apply_over_axes(np.sum, m, 0), np.fromfunction(lambda i, k: i * k, (2,), k=s), np.isfortran(m)
np.diag_indices_from(a), np.tril_indices_from(m), np.triu_indices_from(m), np.can_cast(v, float)
np.common_type(v) is complex, len(np.einsum_path("i,i", v, v)), np.min_scalar_type(v[:0]).itemsize
sum(a * b for a, b in np.broadcast(v, s)), sum(a * a for a in np.nditer(v)), np.finfo(s).bits
bool(np.array_repr(v) + np.format_float_positional(s.real) + np.format_float_scientific(s.real))
np.info(v) is None, v
"""

TRANSFORMS = """
F.fft(m), F.ifft(m, 5, 0), F.fft(x, 2, norm="ortho"), F.ifft(v, norm="forward")
F.rfft(m.real, axis=0), F.rfft(x, 6, norm="forward"), F.irfft(m), F.irfft(m, 5, 0, "ortho")
F.irfft(v, 8), F.irfft(x, 1), F.hfft(m), F.hfft(v, 5, norm="forward"), F.ihfft(m.imag, 4)
F.fft2(m), F.ifft2(m, (3, 4)), F.rfft2(m.real, axes=(1, 0)), F.irfft2(m, norm="ortho")
F.fftn(m[None], (2, -1), (0, 2)), F.ifftn(m, axes=[0]), F.rfftn(m.real), F.irfftn(m, (3, 5), (1, 0))
F.fftshift(m), F.ifftshift(m, 1), F.fftfreq(5, x[0] + 2), F.rfftfreq(4, d=x[0] + 2)
"""
SCIPY_TRANSFORMS = """
F.hfft2(m), F.hfftn(m, 5, workers=1), F.ihfft2(m.real, norm="ortho"), F.ihfftn(x=m.imag)
"""

LINALG = """
la.solve(a, m.T), la.solve(a.real, v), la.inv(a), la.det(a) / 9, la.slogdet(a)
la.cholesky(p), la.cholesky(p, upper=True), la.eigvalsh(a), la.svdvals(m), la.qr(m), la.qr(m.T)
la.eigh(a), la.eigh(a, "U")
la.svd(a), la.svd(m, False), la.svd(m.T, False), la.svd(m.reshape(2, 6), False)
la.svd(m.reshape(6, 2)).U[:, :2], la.svd(m.T).Vh[:3], la.qr(m, "complete").Q[:, :3]
la.svd(a, hermitian=True), la.pinv(a, hermitian=True), la.pinv(m), la.pinv(m.T)
la.lstsq(m, m[:, 0] ** 2), la.lstsq(m.T, a), la.cond(m), la.cond(a, 1), la.matrix_rank(m)
la.eig(a), la.eigvals(a.real * [[0, 1, 0], [1, 0, 0], [0, 0, 1]] + [[0, -3, 0], [3, 0, 0], x])
np.roots(m[:, 0] + [2, 0, 0, 0]), np.poly(v), np.poly(a) / 9, np.poly([s, s.conj(), x[0]])
la.tensorsolve(a.reshape(1, 3, 3), v[None]), la.tensorinv(a[..., None], 1), la.matrix_power(p, -2)
la.multi_dot([m, a, v]), la.vecdot(m, v), la.cross(m, v), la.trace(m), la.diagonal(m)
la.matmul(m, a), la.matrix_transpose(m), la.outer(v, x), la.tensordot(m, v, axes=1), la.norm(m)
la.norm(v, 1), la.norm(v, 0), la.norm(m, "nuc", (1, 0), True), la.vector_norm(m, ord=3)
la.matrix_norm(m, ord=2), la.matrix_norm(m), la.matrix_norm(m, ord=np.inf)
"""
SCIPY = """
E.sqrt(x - 1), E.log(x - 1), E.log2(v), E.log10(x + 2), E.logn(2, x - 1), E.power(x - 1, x)
E.arccos(x / 2), E.arcsin(v), E.arctanh(x / 2)
sl.det(a) / 9, sl.inv(a), sl.solve(a, v), sl.norm(v), sl.norm(m, 1), sl.svdvals(m), sl.expm(a / 2)
[sl.solve(p, m.T, lower, assume_a=s) for s in ("sym", "her", "pos") for lower in (False, True)]
[sl.inv(p, assume_a=s) for s in ("sym", "her", "pos")], sl.solve_banded((1, 1), a + 3, v)
[sl.solve_triangular(a, v, trans) for trans in (0, "T", "C", 2)], sl.cholesky(p), sl.eigvals(a)
[sl.cho_solve(sl.cho_factor(p, lower), v) for lower in (False, True)], sl.eigvalsh(a)
[sl.eigh(a, b, lower=lower)[1] ** 2 for b in (None, p) for lower in (False, True)]
[sl.eigh(a, p, type=kind)[1] ** 2 for kind in (2, 3)], sl.block_diag(m, x), sl.circulant(v)
sg.convolve(m, a), sg.correlate(v, m[:, 0], "same"), sg.fftconvolve(m, a.real, axes=0)
sg.oaconvolve(x, v), sg.convolve2d(m, a, "same", "wrap"), sg.correlate2d(m, a), sg.hilbert(x)
si.trapezoid(m, x), si.cumulative_trapezoid(m, v), sp.csr_array(np.tri(3) * (1 + 2j)) @ v
si.simpson(m, x=x), sp.linalg.spsolve(sp.csc_array(p), v), sp.kron(sp.csr_array(a), m).toarray()
sp.coo_array((v, ([0, 1, 1], [2, 0, 0]))) @ v, sp.dia_array((a, [0, 1, -1]), (3, 3)).conj() @ v
sp.coo_matrix(a) * v, sp.csr_matrix(a).T @ v, sp.csc_matrix(a).sum(), sp.dia_matrix(a).diagonal()
sp.vstack([sp.hstack([sp.diags(v), sp.tril(a)]), sp.bmat([[sp.triu(a), sp.diags_array(v)]])]).sum()
sp.block_array([[sp.block_diag([sp.spdiags(a, [0, 1, 2], 3, 3)])]]) @ v
v * sp.issparse(sp.diags(v)) * sp.isspmatrix(sp.diags(v))
"""
SIZE = 12 + 9 + 3
SHIFT = np.diag([2.0, -3.0, 5.0])


def lines(text):
    return text.strip().splitlines()


def called_in(text):
    return set(re.findall(r"\.(\w+)[(,]", text))


def gaps(z):
    return np.where(np.arange(z.size).reshape(z.shape) % 5 == 1, np.nan, z)


def written(write, target, *args):
    target = target.copy()
    write(target, *args)
    return target


def function_of(expression, fft=np.fft):
    names = {"np": np, "la": np.linalg, "P": np.polynomial, "F": fft, "E": np.emath}
    names |= {"sl": scipy.linalg, "sg": scipy.signal, "si": scipy.integrate, "sp": scipy.sparse}
    f = eval(f"lambda m, a, p, v, s, x: ({expression})", names | {"gaps": gaps, "written": written})

    def of_vector(z):
        a, v, shift = z[12:21].reshape(3, 3), z[21:], SHIFT.astype(z.dtype)
        return f(z[:12].reshape(4, 3), a + shift, a + 2 * abs(shift), v, v[0], z[:3].imag)

    return of_vector


def loss_of(f):
    """A real number that depends on each part of each result in its own way."""

    def loss(z):
        flat = np.concatenate([np.ravel(leaf) for leaf in pjd.tree.leaves(f(z))])
        offsets = np.arange(flat.size)
        return np.sum(np.sin(flat.real / 3 + offsets) + np.cos(flat.imag / 2 - offsets))

    return loss


def points(seed=5):
    real, imag = np.random.default_rng(seed).uniform(-1, 1, (2, 2, SIZE))
    return real + 1j * imag


EXPRESSIONS = [(line, np.fft) for line in lines(ARRAYS) + lines(TRANSFORMS) + lines(LINALG)]
EXPRESSIONS += [(line, scipy.fft) for line in lines(TRANSFORMS) + lines(SCIPY_TRANSFORMS)]
EXPRESSIONS += [(line, np.fft) for line in lines(SCIPY)]
