"""`scipy.ndimage`: filters, and by import the rest."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from scipy import ndimage

from pyjdiff._ext.scipy import resampling  # noqa: F401
from pyjdiff._ext.scipy.arrays import as_double, require_finite
from pyjdiff._ext.scipy.correlation import correlated, extended
from pyjdiff._ext.scipy.kernels import implements_verified, private
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements_rounding
from pyjdiff._numpy.shapes import static
from pyjdiff._trace.tracer import Tracer

#: SciPy's names for boundaries, and those of `np.pad`.
_MODES = {
    **dict.fromkeys(("reflect", "grid-mirror"), "symmetric"),
    **dict.fromkeys(("constant", "grid-constant"), "constant"),
    **dict.fromkeys(("wrap", "grid-wrap"), "wrap"),
    "mirror": "reflect",
    "nearest": "edge",
}


def _image(input: Any) -> Array:
    """SciPy adds in float64, whatever the result's dtype."""
    x = as_array(input)
    if x.dtype.kind != "f" or not x.size or not x.ndim:
        raise NoRule("an input that is empty, a scalar or of integers")
    return as_double(x)


def _for_each_axis(x: Array, axes: Any, *options: Any) -> Iterator[tuple[Any, ...]]:
    """Each axis with its options, each of which is one value or a sequence."""
    axes = range(x.ndim) if axes is None else normalize_axis_tuple(static(axes), x.ndim)
    lists = [[v] * len(axes) if isinstance(v, str) or not np.iterable(v) else v for v in options]
    return zip(axes, *lists)


def _filtered(
    x: Array, weights: Any, origins: dict[int, int], mode: str, cval: Any, skip_zeros: bool = False
) -> Array:
    """`x` correlated with `weights`, whose axes are the keys of `origins`."""
    weights, axes = as_double(weights), sorted(origins)
    sizes = dict(zip(axes, weights.shape))
    margins = {i: (sizes[i] // 2 + origins[i], (sizes[i] - 1) // 2 - origins[i]) for i in axes}
    kernel = weights.reshape([sizes.get(axis, 1) for axis in range(x.ndim)])
    return correlated(extended(x, margins, _MODES[mode], cval), kernel, axes, skip_zeros)


def _define(f: Any, f1d: Any, is_convolution: bool) -> None:
    def slide(input: Any, weights: Any, axes: Any, origin: Any, *boundary: Any) -> Array:
        x, weights = _image(input), as_array(weights)
        origins = dict(_for_each_axis(x, axes, static(origin)))
        if list(origins) != sorted(origins):
            raise NoRule("axes that do not increase")
        if is_convolution:
            origins = {i: n % 2 - 1 - origins[i] for i, n in zip(origins, weights.shape)}
            weights = np.flip(weights)
        return _filtered(x, weights, origins, *boundary)

    implements_rounding(f)(
        lambda input, weights, *, mode="reflect", cval=0.0, origin=0, axes=None: slide(
            input, weights, axes, origin, mode, cval, True
        )
    )
    implements_rounding(f1d)(
        lambda input, weights, axis=-1, *, mode="reflect", cval=0.0, origin=0: slide(
            input, weights, axis, origin, mode, cval
        )
    )


_define(ndimage.correlate, ndimage.correlate1d, is_convolution=False)
_define(ndimage.convolve, ndimage.convolve1d, is_convolution=True)


def _gaussian_weights(sigma: Array, order: int, radius: int) -> Array:
    """A derivative of the bell is the bell times a polynomial of Hermite."""
    z = np.arange(-radius, radius + 1) / sigma
    bell, before, hermite = np.exp(-z * z / 2), 0.0, 1.0
    for n in range(order):
        before, hermite = hermite, z * hermite - n * before
    return hermite * bell / (np.sum(bell) * sigma**order)


def _gaussian(
    x: Array, axis: int, sigma: Any, order: Any, mode: str, radius: Any, cval: Any, truncate: Any
) -> Array:
    if type(sigma) is Tracer:
        require(stopped(sigma) > 1e-15, "a sigma of zero")
        radius = static((truncate * stopped(sigma) + 0.5).astype(int)) if radius is None else radius
        return _filtered(
            x, _gaussian_weights(as_double(sigma), order, radius), {axis: 0}, mode, cval
        )
    radius = int(truncate * float(sigma) + 0.5) if radius is None else radius
    impulse = np.pad([1.0], radius)
    response = ndimage.gaussian_filter1d(impulse, sigma, 0, order, mode="constant", radius=radius)
    return _filtered(x, response[::-1], {axis: 0}, mode, cval)


@implements_rounding(ndimage.gaussian_filter1d)
def _gaussian_filter1d(
    input: Any,
    sigma: Any,
    axis: Any = -1,
    order: Any = 0,
    *,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    radius: Any = None,
) -> Array:
    x, (order, radius, truncate) = _image(input), static((order, radius, truncate))
    axis = static(axis) % x.ndim
    return _gaussian(x, axis, sigma, order, mode, radius, cval, truncate)


@implements_rounding(ndimage.gaussian_filter)
def _gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    *,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: Any = 4.0,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    x, options = _image(input), (sigma, static(order), mode, static(radius))
    for axis, width, derivative, boundary, reach in _for_each_axis(x, axes, *options):
        if type(width) is Tracer or width > 1e-15:
            x = _gaussian(x, axis, width, derivative, boundary, reach, cval, static(truncate))
    return x


def _define_by_axis(f: Any, order: int, combine: Function) -> None:
    @implements_rounding(f)
    def handler(
        input: Any, sigma: Any, *, mode: Any = "reflect", cval: Any = 0.0, truncate: Any = 4.0
    ) -> Array:
        x = _image(input)
        derivatives = [
            _gaussian_filter(x, sigma, list(orders), mode=boundary, cval=cval, truncate=truncate)
            for _, orders, boundary in _for_each_axis(
                x, None, order * np.eye(x.ndim, dtype=int), mode
            )
        ]
        return combine(np.stack(derivatives), axis=0)


_define_by_axis(ndimage.gaussian_laplace, 2, np.sum)
_define_by_axis(ndimage.gaussian_gradient_magnitude, 1, np.linalg.norm)


@implements_rounding(ndimage.uniform_filter)
def _uniform_filter(
    input: Any,
    size: Any = 3,
    *,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    axes: Any = None,
) -> Array:
    x = _image(input)
    require_finite(x)  # SciPy keeps a running sum, which a NaN never leaves
    for axis, width, shift, boundary in _for_each_axis(x, axes, *static((size, origin)), mode):
        if width > 1:
            x = _filtered(x, np.full(int(width), 1 / int(width)), {axis: shift}, boundary, cval)
    return x


@implements_rounding(ndimage.uniform_filter1d)
def _uniform_filter1d(
    input: Any,
    size: Any,
    axis: Any = -1,
    *,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
) -> Array:
    return _uniform_filter(input, size, mode=mode, cval=cval, origin=origin, axes=axis)


def _define_edges(f: Any, smoothing: list[int]) -> None:
    @implements_rounding(f)
    def handler(input: Any, axis: Any = -1, *, mode: Any = "reflect", cval: Any = 0.0) -> Array:
        x = _image(input)
        modes, axis = dict(_for_each_axis(x, None, mode)), static(axis) % x.ndim
        x = _filtered(x, [-1, 0, 1], {axis: 0}, modes.pop(axis), cval)
        for other, boundary in modes.items():
            x = _filtered(x, smoothing, {other: 0}, boundary, cval)
        return x


_define_edges(ndimage.sobel, [1, 2, 1])
_define_edges(ndimage.prewitt, [1, 1, 1])


@implements_rounding(ndimage.laplace)
def _laplace(input: Any, *, mode: Any = "reflect", cval: Any = 0.0, axes: Any = None) -> Array:
    x = _image(input)
    bends = [
        _filtered(x, [1, -2, 1], {axis: 0}, boundary, cval)
        for axis, boundary in _for_each_axis(x, axes, mode)
    ]
    return sum(bends[1:], bends[0]) if bends else x


@implements_rounding(ndimage.fourier_shift, complex=True)
def _fourier_shift(input: Any, shift: Any) -> Array:
    x = as_double(input)
    for axis, by in _for_each_axis(x, None, np.broadcast_to(as_double(shift), (x.ndim,))):
        frequencies = np.fft.fftfreq(x.shape[axis]).reshape(-1, *[1] * (x.ndim - axis - 1))
        x = x * np.exp(-2j * np.pi * frequencies * by)
    return x


# Filters that choose one of the neighbours


def _neighbours(
    input: Any, size: Any, footprint: Any, output: Any, mode: Any, cval: Any, origin: Any, axes: Any
) -> Array:
    """The image as seen from each place of the footprint, along a last axis."""
    x, (size, footprint, origin) = _image(input), static((size, footprint, origin))
    is_partial = axes is not None and tuple(np.ravel(static(axes))) != tuple(range(x.ndim))
    if output is not None or is_partial or not isinstance(mode, str):
        raise NoRule("output=, axes= or several modes")
    require(~np.isnan(x), "NaN")
    footprint = np.ones(np.broadcast_to(size, x.ndim)) if footprint is None else np.array(footprint)
    sizes = _for_each_axis(x, None, footprint.shape, origin)
    margins = {axis: (n // 2 + shift, (n - 1) // 2 - shift) for axis, n, shift in sizes}
    whole = extended(x, margins, _MODES[mode], cval)
    views = [whole[tuple(map(slice, at, at + x.shape))] for at in np.argwhere(footprint)]
    return np.stack(views, -1)


@implements_verified(private("ndimage._filters:_min_or_max_filter"))
def _extreme_filter(
    input: Any,
    size: Any,
    footprint: Any,
    structure: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    minimum: Any,
    axes: Any = None,
) -> Array:
    if structure is not None:
        raise NoRule("structure=")
    values = _neighbours(input, size, footprint, output, mode, cval, origin, axes)
    return np.min(values, -1) if minimum else np.max(values, -1)


@implements_verified(private("ndimage._filters:_rank_filter"))
def _rank_filter(
    input: Any,
    rank: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    operation: Any = "rank",
    axes: Any = None,
) -> Array:
    values = _neighbours(input, size, footprint, output, mode, cval, origin, axes)
    count, rank = values.shape[-1], static(rank)
    if operation == "percentile":
        rank = min(int(count * (rank + 100 * (rank < 0)) / 100), count - 1)
    return np.sort(values, -1)[..., count // 2 if operation == "median" else rank]
