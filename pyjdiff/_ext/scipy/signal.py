"""`scipy.signal`: convolutions and linear filters."""

import functools
import math
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import fft, signal

from pyjdiff._ext.scipy.arrays import constant, define_linear, require_finite
from pyjdiff._ext.scipy.correlation import correlated, extended
from pyjdiff._ext.scipy.kernels import in_python
from pyjdiff._ir.primitives import UPPER
from pyjdiff._numpy.arguments import promoted, require
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import as_float, from_parts
from pyjdiff._numpy.handlers import (
    COMPLEX_SAFE,
    Array,
    NoRule,
    implements_complex,
    implements_rounding,
)
from pyjdiff._numpy.linalg import solve_matrices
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


def _convolved(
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
    return _convolved(x, kernel, mode, range(x.ndim))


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
    return _convolved(x, kernel, mode, axes, may_transform=True)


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
        return _convolved(x, kernel, mode, (0, 1), boundary, fill, rounds_up=is_correlation)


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
define_linear(signal.savgol_filter)
define_linear(signal.detrend, "data")
define_linear(signal.hilbert)
COMPLEX_SAFE.add(signal.hilbert)  # for its result: SciPy rejects a complex signal


@implements_rounding(signal.upfirdn)
def _upfirdn(h: Any, x: Any, up: Any = 1, down: Any = 1, axis: Any = -1, *, cval: Any = 0) -> Array:
    (x, h), (up, down, axis) = _operands(as_float(x), as_float(h)), static((up, down, axis))
    require_finite(x)
    x = np.moveaxis(x, axis, -1)
    spread = extended(x[..., None], {x.ndim: (0, up - 1)}, "constant").reshape(*x.shape[:-1], -1)
    spread = spread[..., : (x.shape[-1] - 1) * up + 1]
    full = _convolved(spread, h.reshape(*[1] * (x.ndim - 1), -1), "full", [x.ndim - 1])
    return np.moveaxis(full[..., ::down], -1, axis)


# Recursive filters

#: A recurrence takes this many samples at a time, as one triangular system.
_BLOCK = 128


def _recurrence(a: Array, forcing: Array) -> Array:
    """The `y` whose convolution with `a`, down each column, begins with `forcing`."""
    order, count = len(a) - 1, len(forcing)
    block = max(min(_BLOCK, count), order)
    # Time runs upwards: NumPy solves an upper triangle by substitution, without pivoting.
    lags = np.arange(block + order) - np.arange(block)[:, None]
    band = np.where((lags >= 0) & (lags <= order), a[np.clip(lags, 0, order)], 0)
    within, carried = band[:, :block], band[:, block:]
    forcing = extended(forcing, {0: (0, -count % block)}, "constant")[::-1]
    solved: list[Array] = []
    for part in reversed(np.split(forcing, len(forcing) // block)):
        known = part - carried @ solved[-1][:order] if solved else part
        solved.append(solve_matrices(within, known, UPPER))
    return np.concatenate(solved[::-1])[::-1][:count]


@implements_rounding(signal.lfilter)
def _lfilter(b: Any, a: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    given = [as_float(value) for value in (b, a, x, zi) if value is not None]
    b, a, x, *state = [np.atleast_1d(value) for value in promoted(*given)]
    if not x.size:
        raise NoRule("an empty array")
    require_finite(b, a, x, *state)
    require(a[0] != 0, "a leading coefficient of zero")
    b, a, axis = b / a[0], a / a[0], static(axis)
    x = np.moveaxis(x, axis, 0)
    count, lanes, delays = len(x), x.shape[1:], max(len(a), len(b)) - 1

    def through(taps: Array, columns: Array) -> Array:
        full = _convolved(columns, taps[:, None], "full", [0])
        return extended(full, {0: (0, delays + 1 - len(taps))}, "constant")

    forcing = through(b, x.reshape(count, -1))
    if state and delays:
        initial = np.broadcast_to(np.moveaxis(state[0], axis, 0), (delays, *lanes))
        forcing = forcing + extended(initial.reshape(delays, -1), {0: (0, count)}, "constant")
    y = _recurrence(a, forcing[:count]) if len(a) > 1 else forcing[:count]
    parts = [y, (forcing - through(a, y))[count:]] if state else [y]
    parts = [np.moveaxis(part.reshape(len(part), *lanes), 0, axis) for part in parts]
    return parts if state else parts[0]


def _cascade(sos: Any, x: Any, axis: Any = -1, zi: Any = None) -> Any:
    sections, states = np.atleast_2d(as_float(sos)), []
    require(sections[:, 3] == 1, "sections that are not normalised")
    for i, section in enumerate(sections):
        if zi is None:
            x = _lfilter(section[:3], section[3:], x, axis)
        else:
            x, state = _lfilter(section[:3], section[3:], x, axis, as_float(zi)[i])
            states.append(state)
    return x if zi is None else (x, np.stack(states))


define_linear(signal.sosfilt, otherwise=_cascade)
for _f in (signal.filtfilt, signal.sosfiltfilt):
    define_linear(_f, otherwise=functools.partial(in_python, _f))
