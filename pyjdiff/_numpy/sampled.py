"""Functions known at sample points: interpolation, calculus and convolution."""

import math
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from pyjdiff._numpy.arguments import promoted, require
from pyjdiff._numpy.containers import holds_complex
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.elementwise import as_float, from_parts, stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.searching import insertion_points
from pyjdiff._numpy.shapes import concatenate, static
from pyjdiff._trace.tape import bind
from pyjdiff._trace.tracer import peek, wrap


@implements_rounding(np.interp, complex=True)
def _interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    if holds_complex((x, xp, period)):
        raise NoRule("complex positions")
    if holds_complex((fp, left, right)):

        def of_part(part: Function) -> Array:
            low, high = [end if end is None else part(as_array(end)) for end in (left, right)]
            return np.interp(x, xp, part(as_array(fp)), low, high, period)

        return from_parts(of_part(np.real), of_part(np.imag))
    x, xp, fp = [as_array(a).astype(np.float64) for a in (x, xp, fp)]
    if not x.size:
        return None
    if period is not None:
        require((period != 0) & np.isfinite(period), "a period that is zero or not finite")
        period, left, right = abs(period), None, None
        x, order = x % period, np.argsort(xp % period)
        xp, fp = getitem(xp % period, order), getitem(fp, order)
        xp = concatenate([xp[-1:] - period, xp, xp[:1] + period])
        fp = concatenate([fp[-1:], fp, fp[:1]])
    inside = _between_samples(x, xp, fp) if len(xp) > 1 else fp[0]
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)


def _in_order(x: Array, xp: Array) -> Array:
    """Sorted points among which each `x` falls where any search of `xp` would put it."""
    disorder = "sample points that do not increase"
    if np.all((plain := peek(xp))[:-1] <= plain[1:]):
        require(xp[:-1] <= xp[1:], disorder)
        return xp
    # Measured tables may be out of order at an edge, which matters only to an `x` that is there.
    highest = np.maximum.accumulate(stopped(xp))
    lowest = np.minimum.accumulate(stopped(xp)[::-1])[::-1]
    require(~np.isnan(xp), disorder)
    require(insertion_points(highest, x, "right") == insertion_points(lowest, x, "right"), disorder)
    return highest


def _between_samples(x: Array, xp: Array, fp: Array) -> Array:
    segment = insertion_points(_in_order(x, xp)[1:-1], x, "right")
    x0, x1, y0, y1 = [getitem(a, segment) for a in (xp[:-1], xp[1:], fp[:-1], fp[1:])]
    slope = (y1 - y0) / (x1 - x0)
    line, backwards = slope * (x - x0) + y0, slope * (x - x1) + y1
    # A sample that is not finite, or a segment of no width, has no slope to follow.
    backwards = np.where(np.isnan(backwards) & (y0 == y1), y0, backwards)
    without_slope = np.where(x == x1, y1, np.where(x == x0, y0, backwards))
    return np.where(np.isnan(line) & ~np.isnan(x), without_slope, line)


@implements_rounding(np.trapezoid, complex=True)
def _trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Array:
    y, axis = as_array(y), static(axis)
    if x is not None:
        x = as_array(x)
        if x.ndim == 1:
            x = x.reshape([-1 if i == axis % y.ndim else 1 for i in range(y.ndim)])
        dx = np.diff(x, axis=axis)
    lanes = np.moveaxis(y, axis, 0)
    heights = np.moveaxis(lanes[1:] + lanes[:-1], 0, axis)
    return np.sum((dx if np.isscalar(dx) else as_array(dx)) * heights / 2.0, axis)


if hasattr(np, "trapz"):
    implements_rounding(np.trapz)(_trapezoid)


@implements_rounding(np.gradient, complex=True)
def _gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    f = as_float(f)
    axes = range(f.ndim) if axis is None else normalize_axis_tuple(static(axis), f.ndim)
    spacings = varargs if len(varargs) == len(axes) else (varargs or (1.0,)) * len(axes)
    results = [
        np.moveaxis(_derivative(np.moveaxis(f, i, -1), as_float(spacing), edge_order), -1, i)
        for i, spacing in zip(axes, spacings)
    ]
    return results if len(results) != 1 else results[0]


def _derivative(f: Array, spacing: Array, edge_order: int) -> Array:
    """Along the last axis, from the parabola through each point and its neighbours."""
    widths = np.diff(spacing) if spacing.ndim else np.broadcast_to(spacing, f.shape[-1] - 1)
    slopes = np.diff(f) / widths
    spans = widths[:-1] + widths[1:]
    if spacing.ndim:
        before, after, middle = widths[:-1], widths[1:], f[..., 1:-1]
        # With even widths the point itself has no weight, and a NaN there must not spread.
        middle = np.where(np.all(widths == widths[0]) & ~np.isfinite(middle), 0, middle)
        central = (before / after * f[..., 2:] - after / before * f[..., :-2]) / spans
        central = central + (after - before) / (before * after) * middle
    else:
        central = (f[..., 2:] - f[..., :-2]) / spans
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order != 1:
        require(widths != 0, "a spacing of zero")
        bends = np.diff(slopes) / spans
        first, last = first - widths[0] * bends[..., :1], last + widths[-1] * bends[..., -1:]
    return concatenate([first, central, last], -1)


@implements_rounding(np.ediff1d, complex=True)
def _ediff1d(ary: Any, to_end: Any = None, to_begin: Any = None) -> Array:
    a = np.ravel(as_array(ary))
    parts = [part for part in (to_begin, a[1:] - a[:-1], to_end) if part is not None]
    return concatenate(parts, None, dtype=a.dtype)


@implements_rounding(np.unwrap)
def _unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * math.pi) -> Array:
    if as_array(p).dtype.kind != "f":
        raise NoRule("integers")
    p, half = np.moveaxis(as_array(p), static(axis), -1), period / 2
    jumps = np.diff(p)
    turns = np.sign(jumps) * np.ceil((abs(jumps) - half) / period)
    turns = np.where(np.isinf(jumps), np.nan, turns)
    turns = np.where(abs(jumps) < (half if discont is None else discont), 0, turns)
    unwrapped = concatenate([p[..., :1], p[..., 1:] - period * np.cumsum(turns, -1)], -1)
    return np.moveaxis(unwrapped, -1, static(axis))


#: Kernels up to this length are sums of shifted slices, which fuse into one loop.
_SHORT_KERNEL = 16
#: Longer ones gather matrices of windows, of about this many elements at most.
_WINDOW_ELEMENTS = 1 << 20
#: Real signals with this many whole windows, of more taps than a stencil, go to `convolve`.
_MANY_WINDOWS, _STENCIL = 256, 4


def _window_sums(
    signal: Array, kernel: Array, margin: tuple[int, int], by_slices: bool = False
) -> Array:
    signal, is_sample = np.pad(signal, margin), np.pad(np.ones(len(signal), bool), margin)
    count = len(signal) - len(kernel) + 1

    def products(samples: Any, taps: Any) -> Array:
        # The margins are masked, since their zeros would spread a NaN in the kernel.
        product = getitem(signal, samples) * kernel[taps]
        return np.where(is_sample[samples], product, 0) if any(margin) else product

    if by_slices:
        terms = [products(slice(i, i + count), i) for i in range(len(kernel))]
    else:
        blocks = np.array_split(np.arange(len(kernel)), 1 + count * len(kernel) // _WINDOW_ELEMENTS)
        terms = [np.sum(products(np.arange(count)[:, None] + taps, taps), 1) for taps in blocks]
    return sum(terms[1:], terms[0])


def _sliding_products(a: Any, v: Any, mode: Any, is_convolution: bool) -> Array:
    if mode not in ("full", "same", "valid"):
        raise NoRule(f"mode={mode!r}")
    signal, kernel = [np.atleast_1d(x) for x in promoted(as_array(a), as_array(v))]
    if signal.dtype == bool:
        raise NoRule("booleans")
    kernel = kernel if is_convolution else kernel.conj()
    is_swapped = len(kernel) > len(signal)
    if is_swapped:
        signal, kernel = kernel, signal
    kernel, overhang = kernel[::-1] if is_convolution else kernel, len(kernel) - 1
    margins = {"full": (overhang, overhang), "same": (len(kernel) // 2, overhang // 2)}
    before, after = margins.get(mode, (0, 0))
    is_long = len(signal) - overhang >= _MANY_WINDOWS and len(kernel) > _STENCIL
    if is_long and signal.dtype in (np.float32, np.float64):
        images, kernels = (operand(x.reshape(1, 1, -1)) for x in (signal, kernel))
        inside = wrap(bind("convolve", (images, kernels), (1,), (0,), (1,), False)).reshape(-1)
        head = [_window_sums(signal[:overhang], kernel, (before, 0))] if before else []
        tail = [_window_sums(signal[-overhang:], kernel, (0, after))] if after else []
        total = concatenate([*head, inside, *tail])
    else:
        total = _window_sums(signal, kernel, (before, after), len(kernel) <= _SHORT_KERNEL)
    return total[::-1] if is_swapped and not is_convolution else total


@implements_rounding(np.convolve, complex=True)
def _convolve(a: Any, v: Any, mode: Any = "full") -> Array:
    return _sliding_products(a, v, mode, is_convolution=True)


@implements_rounding(np.correlate, complex=True)
def _correlate(a: Any, v: Any, mode: Any = "valid") -> Array:
    return _sliding_products(a, v, mode, is_convolution=False)
