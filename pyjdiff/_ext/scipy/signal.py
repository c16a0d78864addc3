"""`scipy.signal`: convolutions, and the linear maps that have no feedback."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.polynomial import legendre
from scipy import fft, signal

from pyjdiff._ext.scipy.arrays import as_double, constant, require_finite
from pyjdiff._ext.scipy.correlation import correlated, extended
from pyjdiff._numpy.arguments import promoted
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import as_float, from_parts
from pyjdiff._numpy.handlers import (
    Array,
    NoRule,
    implements_complex,
    implements_rounding,
)
from pyjdiff._numpy.shapes import static

#: SciPy's names for boundaries, and those of `np.pad`.
_BOUNDARIES = {
    **dict.fromkeys(("fill", "pad"), "constant"),
    **dict.fromkeys(("wrap", "circular"), "wrap"),
    **dict.fromkeys(("symm", "symmetric"), "symmetric"),
}
#: Where SciPy uses Fourier transforms, so do we for kernels of more elements than this.
_FOURIER_KERNEL = 256


def _operands(in1: Any, in2: Any) -> list[Array]:
    x, y = promoted(as_array(in1), as_array(in2))
    if x.dtype.kind != "f" or not x.size or not y.size:
        raise NoRule("integers, or an empty array,")
    return [x, y]


def _by_transforms(x: Array, kernel: Array, axes: list[int]) -> Array:
    """The full convolution, followed by zeros."""
    sizes = [fft.next_fast_len(x.shape[i] + kernel.shape[i] - 1, real=True) for i in axes]
    spectrum = np.fft.rfftn(x, sizes, axes) * np.fft.rfftn(kernel, sizes, axes)
    return np.fft.irfftn(spectrum, sizes, axes)


def convolved(
    x: Array,
    kernel: Array,
    mode: str,
    axes: Collection[int],
    boundary: str | None = None,
    fill: Any = 0,
    rounds_up: bool = False,
    may_transform: bool = False,
) -> Array:
    """Without a `boundary`, zeros lie all around. `rounds_up` centres an even kernel later."""
    spans = {}  # of the full convolution
    for axis in axes:
        n, k = x.shape[axis], kernel.shape[axis]
        spans[axis] = {
            "full": (0, n + k - 1),
            "same": ((k - 1 + rounds_up) // 2, (k - 1 + rounds_up) // 2 + n),
            "valid": (min(n, k) - 1, max(n, k)),
        }[mode]
    x_size, kernel_size = (math.prod(a.shape[axis] for axis in axes) for a in (x, kernel))
    if may_transform and min(x_size, kernel_size) > _FOURIER_KERNEL:
        full = _by_transforms(x, kernel, list(axes))
        return full[tuple(slice(*spans.get(axis, (None,))) for axis in range(x.ndim))]
    if kernel_size > x_size and (boundary is None or mode == "valid"):
        x, kernel = kernel, x
    margins = {
        axis: (kernel.shape[axis] - 1 - start, stop - x.shape[axis])
        for axis, (start, stop) in spans.items()
    }
    x = extended(x, margins, boundary or "constant", fill)
    return correlated(x, np.flip(kernel, tuple(axes)), axes)


@implements_rounding(signal.convolve)
def _convolve(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Array:
    x, kernel = _operands(in1, in2)
    if not x.ndim:
        return x * kernel
    if method == "auto":
        if any(as_array(a).dtype.kind in "iu" for a in (in1, in2)):
            require_finite(x, kernel)  # SciPy then converts the largest of each to an integer
        method = signal.choose_conv_method(*peek_all((x, kernel)), mode)
    if method == "fft":
        return _fftconvolve(x, kernel, mode)
    if mode == "same" and x.ndim > 1:
        require_finite(kernel)  # SciPy multiplies it with the margins too
    return convolved(x, kernel, mode, range(x.ndim))


@implements_rounding(signal.correlate)
def _correlate(in1: Any, in2: Any, mode: Any = "full", method: Any = "auto") -> Array:
    return _convolve(in1, np.flip(as_array(in2)), mode, method)


@implements_rounding(signal.fftconvolve, signal.oaconvolve)
def _fftconvolve(in1: Any, in2: Any, mode: Any = "full", axes: Any = None) -> Array:
    x, kernel = _operands(as_float(in1), as_float(in2))
    if not x.ndim:
        return x * kernel
    require_finite(x, kernel)
    chosen = range(x.ndim) if axes is None else normalize_axis_tuple(static(axes), x.ndim)
    # Broadcasting is a convolution with one element, and "same" cuts it likewise.
    axes = [i for i in range(x.ndim) if i in chosen or (mode == "same" and x.shape[i] == 1)]
    return convolved(x, kernel, mode, axes, may_transform=True)


def _define_planar(f: Any, is_correlation: bool) -> None:
    @implements_rounding(f)
    def handler(
        in1: Any, in2: Any, mode: Any = "full", boundary: Any = "fill", fillvalue: Any = 0
    ) -> Array:
        x, kernel = _operands(in1, in2)
        if boundary not in _BOUNDARIES:
            raise NoRule(f"boundary={boundary!r}")
        if mode != "valid":
            require_finite(kernel)  # SciPy multiplies it with the margins too
        is_zero = _BOUNDARIES[boundary] == "constant" and type(fillvalue) is int and not fillvalue
        boundary = None if is_zero else _BOUNDARIES[boundary]
        kernel = np.flip(kernel) if is_correlation else kernel
        fill = as_array(fillvalue).reshape(())
        return convolved(x, kernel, mode, (0, 1), boundary, fill, rounds_up=is_correlation)


_define_planar(signal.convolve2d, is_correlation=False)
_define_planar(signal.correlate2d, is_correlation=True)


def _define_complex(f: Any, conjugates: bool = False) -> None:
    """`f` is linear in each operand, so it can take their parts in turn."""

    def handler(in1: Any, in2: Any, mode: Any = "full", *args: Any, **options: Any) -> Array:
        x, kernel = promoted(as_float(in1), as_float(in2))
        kernel = kernel.conj() if conjugates else kernel
        fill = args[1] if len(args) > 1 else options.get("fillvalue", 0)
        if np.any(constant(fill, "fillvalue")):
            raise NoRule("complex numbers and fillvalue=")
        require_finite(x, kernel)
        rr, ri, ir, ii = [
            dispatch(f, (a, b, mode, *args), options)
            for a in (x.real, x.imag)
            for b in (kernel.real, kernel.imag)
        ]
        return from_parts(rr - ii, ri + ir)

    implements_complex(f)(handler)


_f: Any
for _f in (signal.convolve, signal.fftconvolve, signal.oaconvolve, signal.convolve2d):
    _define_complex(_f)
for _f in (signal.correlate, signal.correlate2d):
    _define_complex(_f, conjugates=True)


#: The names that `savgol_filter` has for boundaries, and those of `np.pad`.
_EXTENSIONS = {"mirror": "reflect", "nearest": "edge", "wrap": "wrap", "constant": "constant"}


@implements_rounding(signal.savgol_filter)
def _savgol_filter(
    x: Any,
    window_length: Any,
    polyorder: Any,
    deriv: Any = 0,
    delta: Any = 1.0,
    axis: Any = -1,
    mode: Any = "interp",
    cval: Any = 0.0,
) -> Array:
    width, degree, deriv, axis = static((window_length, polyorder, deriv, axis))
    x, half = np.moveaxis(as_double(x), axis, -1), width // 2
    if not x.size:
        raise NoRule("an empty array")
    require_finite(x)
    weights = signal.savgol_coeffs(width, degree, deriv)[::-1].reshape(*[1] * (x.ndim - 1), -1)
    if mode == "interp":
        # Each end is a polynomial, fitted to its window.
        sites = np.linspace(-1, 1, width)
        fit = np.linalg.pinv(legendre.legvander(sites, degree))
        slopes = legendre.legder(np.eye(degree + 1), deriv, 2 / max(width - 1, 1))
        values = legendre.legval(sites, slopes)
        first = x[..., :width] @ fit.T @ values[:, :half]
        last = x[..., -width:] @ fit.T @ values[:, width - half :]
        inner = correlated(x, weights, [x.ndim - 1])[..., 1 - width % 2 :]
        y = np.concatenate([first, inner, last], -1)
    else:
        margins = {x.ndim - 1: (width - 1 - half, half)}
        y = correlated(extended(x, margins, _EXTENSIONS[mode], cval), weights, [x.ndim - 1])
    return np.moveaxis(y / as_double(delta) ** deriv if deriv else y, -1, axis)


@implements_rounding(signal.detrend, complex=True)
def _detrend(data: Any, axis: Any = -1, type: Any = "linear", bp: Any = 0) -> Array:
    x, axis = as_double(data), static(axis)
    if type in ("constant", "c"):
        return x - np.mean(x, axis, keepdims=True)
    x, pieces = np.moveaxis(x, axis, -1), []
    breaks = np.unique(np.r_[0, np.ravel(constant(bp, "bp")), x.shape[-1]]).astype(int)
    if not x.size or breaks[0] < 0:
        raise NoRule("an empty array, or a negative breakpoint,")
    require_finite(x)
    for piece in np.split(x, breaks[1:-1], -1):
        ramp = np.arange(piece.shape[-1]) - (piece.shape[-1] - 1) / 2
        centred = piece - np.mean(piece, -1, keepdims=True)
        slope = np.sum(centred * ramp, -1, keepdims=True) / (ramp @ ramp or 1)
        pieces.append(centred - slope * ramp)
    return np.moveaxis(np.concatenate(pieces, -1), -1, axis)


@implements_rounding(signal.hilbert, complex=True)
def _hilbert(x: Any, N: Any = None, axis: Any = -1) -> Array:
    x = np.moveaxis(as_double(x), static(axis), -1)
    n = x.shape[-1] if N is None else static(N)
    gains = np.where(2 * np.arange(n // 2 + 1) % n == 0, 1.0, 2.0)
    return np.moveaxis(np.fft.ifft(np.fft.rfft(x, n) * gains, n), -1, static(axis))


@implements_rounding(signal.upfirdn)
def _upfirdn(h: Any, x: Any, up: Any = 1, down: Any = 1, axis: Any = -1, *, cval: Any = 0) -> Array:
    (x, h), (up, down, axis) = _operands(as_float(x), as_float(h)), static((up, down, axis))
    require_finite(x)
    x = np.moveaxis(x, axis, -1)
    spread = extended(x[..., None], {x.ndim: (0, up - 1)}, "constant").reshape(*x.shape[:-1], -1)
    spread = spread[..., : (x.shape[-1] - 1) * up + 1]
    full = convolved(spread, h.reshape(*[1] * (x.ndim - 1), -1), "full", [x.ndim - 1])
    return np.moveaxis(full[..., ::down], -1, axis)
