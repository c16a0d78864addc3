"""`scipy.ndimage`: an image as a spline, read at other coordinates."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage, special

from pyjdiff._ext.scipy.arrays import LONGEST, as_double, constant, require_finite
from pyjdiff._ext.scipy.kernels import implements_verified
from pyjdiff._ext.scipy.linear_maps import LinearMap
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.containers import holds_tracer
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.elementwise import stopped
from pyjdiff._numpy.handlers import Array, NoRule, implements_rounding
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.shapes import along, static
from pyjdiff._trace.tracer import Tracer

#: In some modes, SciPy extends the image by this many samples before it fits the spline.
_MARGIN = 12


def _image(input: Any, output: Any) -> Array:
    image = as_array(input)
    if isinstance(output, np.ndarray):
        raise NoRule("output=")
    if np.dtype(image.dtype if output is None else output).kind != "f" or not image.size:
        raise NoRule("a result of integers, or an empty image,")
    return as_double(image)


def _long_filter(transposed: bool, order: int, axis: int, mode: str, image: Any) -> Any:
    """Its matrix is symmetric, but that a sample on a mirror has no copy beyond it."""
    if not transposed or mode in ("grid-mirror", "grid-wrap", "nearest", "reflect"):
        return ndimage.spline_filter1d(image, order, axis, mode=mode)
    weights = np.r_[0.5, np.ones(image.shape[axis] - 2), 0.5]
    filtered = ndimage.spline_filter1d(np.moveaxis(image, axis, -1) / weights, order, mode=mode)
    return np.moveaxis(filtered * weights, -1, axis)


def _prefiltered(image: Array, order: int, axes: Sequence[int], mode: str) -> Array:
    """The coefficients of the spline. The filter's value at the identity is its matrix."""
    for axis in axes:
        if not holds_tracer(image):
            image = ndimage.spline_filter1d(image, order, axis, mode=mode)
            continue
        require_finite(image)
        if image.shape[axis] > LONGEST:
            image = LinearMap(ndimage.spline_filter1d, _long_filter, order, axis, mode)(image)
            continue
        matrix = ndimage.spline_filter1d(np.eye(image.shape[axis]), order, 1, mode=mode)
        matrix[abs(matrix) < 1e-100] = 0  # subnormal numbers are slow
        image = np.moveaxis(np.moveaxis(image, axis, -1) @ matrix, -1, axis)
    return image


@implements_rounding(ndimage.spline_filter1d)
def _spline_filter1d(
    input: Any, order: Any = 3, axis: Any = -1, output: Any = np.float64, mode: Any = "mirror"
) -> Array:
    return _prefiltered(_image(input, output), static(order), [static(axis)], mode)


@implements_rounding(ndimage.spline_filter)
def _spline_filter(
    input: Any, order: Any = 3, output: Any = np.float64, mode: Any = "mirror"
) -> Array:
    image = _image(input, output)
    return _prefiltered(image, static(order), range(image.ndim), mode)


@functools.cache
def _weight_polynomials(order: int) -> Any:
    """Row `p` has, for each sample under a uniform B-spline, the factor of the `p`th power."""
    table = np.zeros((order + 1, order + 1))
    for power, sample in np.ndindex(table.shape):
        knots = range(order - sample + 1)
        terms = (
            (-1) ** i * math.comb(order + 1, i) * (order - sample - i) ** (order - power)
            for i in knots
        )
        table[power, sample] = math.comb(order, power) * sum(terms) / math.factorial(order)
    return table


def _folded(index: Array, length: int, mode: str) -> Array:
    """Where the samples beyond the ends come from."""
    if mode == "grid-constant":  # the image has a border of `cval`
        return np.clip(index + 1, 0, length + 1)
    if mode == "nearest" or length == 1:
        return np.clip(index, 0, length - 1)
    if mode == "grid-wrap":
        return index % length
    if mode in ("reflect", "grid-mirror"):
        index = index % (2 * length)
        return np.where(index < length, index, 2 * length - 1 - index)
    index = index % (2 * length - 2)
    return np.where(index < length, index, 2 * length - 2 - index)


def _rounded_down_at_halves(x: Array, length: int, mode: str) -> Array:
    """Where SciPy rounds a reflection of `x`, so that halves go the other way."""
    if mode in ("reflect", "grid-mirror"):
        return x % (2 * length) >= length
    if mode != "mirror" or length == 1:
        return False
    within = x % (2 * length - 2)
    return np.where(x < 0, within > length - 1, within >= length)


def _taps(x: Array, length: int, order: int, mode: str) -> tuple[Array, Array]:
    """The samples of an axis that count at the coordinates `x`, and their weights.

    Reflections apply to the indices alone, so the weights are smooth across the ends.
    """
    require_finite(x)
    if mode == "wrap" and length > 1:  # its ends overlap, so it is no periodic spline
        turns = np.where(x < 0, np.ceil(x / (length - 1)) - 1, np.floor(x / (length - 1)))
        x = x - (length - 1) * np.where((x < 0) | (x > length - 1), turns, 0)
    x = x if order % 2 else x + 0.5
    cell = np.floor(stopped(x))
    if order == 0:
        cell = cell - ((cell == x) & _rounded_down_at_halves(x - 0.5, length, mode))
    elif order == 1 and mode in ("constant", "wrap"):  # the last sample has a slope on its left
        cell = np.minimum(cell, max(length - 2, 0))
    column = (-1, *[1] * x.ndim)
    first = np.clip(cell, -(2.0**53), 2.0**53).astype(np.int64) - order // 2
    indices = _folded(first + np.arange(order + 1).reshape(column), length, mode)
    *lower, weights = (row.reshape(column) for row in _weight_polynomials(order))
    for row in reversed(lower):
        weights = weights * (x - cell) + row
    return indices, weights


def _resampled(
    image: Array,
    coordinates: Sequence[Array],
    is_grid: bool,
    order: Any = 3,
    mode: Any = "constant",
    cval: Any = 0.0,
    prefilter: Any = True,
) -> Array:
    """`coordinates` has an array for each axis. If they span a grid, each is a vector."""
    order, cval, shape, margin = int(static(order)), as_double(cval), image.shape, 0

    def bordered(width: int) -> Array:
        options = {} if mode == "nearest" else {"constant_values": cval}
        return dispatch(np.pad, (image, width, "constant" if options else "edge"), options)

    if static(prefilter) and order > 1:
        if mode in ("nearest", "grid-constant"):
            image = bordered(margin := _MARGIN)
        image = _prefiltered(image, order, range(image.ndim), mode)
    taps = [_taps(x + margin, n, order, mode) for x, n in zip(coordinates, image.shape)]
    if mode == "grid-constant":
        image = bordered(1)
    if is_grid:
        for axis, (indices, weights) in enumerate(taps):
            weights = weights.reshape(weights.shape + (1,) * (len(shape) - axis - 1))
            image = np.sum(getitem(image, along(axis, indices)) * weights, axis)
        coordinates = [
            x.reshape(-1, *[1] * (len(shape) - i - 1)) for i, x in enumerate(coordinates)
        ]
    else:
        spread = (np.expand_dims(t[0], tuple(range(1, len(shape) - i))) for i, t in enumerate(taps))
        image = getitem(image, tuple(spread))
        for axis, (_, weights) in enumerate(taps):
            weights = np.expand_dims(weights, tuple(range(1, len(shape) - axis)))
            image = np.sum(image * weights, 0)
    if mode == "constant":
        for x, length in zip(coordinates, shape):
            image = np.where((x < 0) | (x > length - 1), cval, image)
    return image


@implements_verified(ndimage.map_coordinates)
def _map_coordinates(
    input: Any, coordinates: Any, output: Any = None, *args: Any, **options: Any
) -> Array:
    return _resampled(_image(input, output), list(as_double(coordinates)), False, *args, **options)


def _for_each_axis(values: Any, count: int) -> Array:
    return np.broadcast_to(as_double(values), (count,))


@implements_verified(ndimage.shift)
def _shift(input: Any, shift: Any, output: Any = None, *args: Any, **options: Any) -> Array:
    image = _image(input, output)
    lines = [np.arange(n) - by for n, by in zip(image.shape, _for_each_axis(shift, image.ndim))]
    return _resampled(image, lines, True, *args, **options)


@implements_verified(ndimage.zoom)
def _zoom(
    input: Any, zoom: Any, output: Any = None, *args: Any, grid_mode: Any = False, **options: Any
) -> Array:
    image, lines = _image(input, output), []
    factors = _for_each_axis(constant(zoom, "zoom"), image.ndim)
    if np.all(factors == 1) and static(
        args[3] if len(args) > 3 else options.get("prefilter", True)
    ):
        return image.copy()
    for length, factor in zip(image.shape, factors):
        count = round(length * factor)
        if static(grid_mode):
            lines.append((np.arange(count) + 0.5) * (length / max(count, 1)) - 0.5)
        else:
            lines.append(np.arange(count) * ((length - 1) / max(count - 1, 1)))
    return _resampled(image, lines, True, *args, **options)


@implements_verified(ndimage.affine_transform)
def _affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    *args: Any,
    **options: Any,
) -> Array:
    image, matrix = _image(input, output), as_double(matrix)
    shape, rank = image.shape if output_shape is None else static(output_shape), image.ndim
    if matrix.ndim == 2 and matrix.shape[1] == rank + 1:
        if len(matrix) > rank:
            require(matrix[rank] == np.eye(rank + 1)[rank], "a projective matrix")
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    offset = _for_each_axis(offset, rank)
    if matrix.ndim == 1:
        lines = [(np.arange(n) + by / m) * m for n, m, by in zip(shape, matrix, offset)]
        return _resampled(image, lines, True, *args, **options)
    grid = np.indices(shape, float, sparse=True)
    points = [sum((m * x for m, x in zip(row, grid)), by) for row, by in zip(matrix, offset)]
    return _resampled(image, points, False, *args, **options)


def _turn(degrees: Array) -> Array:
    """The matrix of a rotation, which is exact at right angles."""
    if type(degrees) is Tracer:
        quarters = np.round(stopped(degrees) / 90)
        rest, right = np.radians(degrees - 90 * quarters), quarters * (np.pi / 2)
        c, s = np.round(np.cos(right)), np.round(np.sin(right))
        c, s = c * np.cos(rest) - s * np.sin(rest), s * np.cos(rest) + c * np.sin(rest)
    else:  # to the last bit, which decides between two pixels at 45 degrees
        c, s = special.cosdg(degrees), special.sindg(degrees)
    return as_double([[c, s], [-s, c]])


@implements_verified(ndimage.rotate)
def _rotate(
    input: Any,
    angle: Any,
    axes: Any = (1, 0),
    reshape: Any = True,
    output: Any = None,
    *args: Any,
    **options: Any,
) -> Array:
    image, matrix = _image(input, output), _turn(as_double(angle))
    axes = sorted(int(axis) % image.ndim for axis in static(axes))
    planes = np.moveaxis(image, axes, (-2, -1))
    shape = before = np.array(planes.shape[-2:])
    if static(reshape):
        shape = static((abs(stopped(matrix)) @ before + 0.5).astype(np.int64))
    offset = (before - 1) / 2 - matrix @ ((shape - 1) / 2)
    turned = [
        _affine_transform(planes[index], matrix, offset, tuple(shape), None, *args, **options)
        for index in np.ndindex(planes.shape[:-2])
    ]
    return np.moveaxis(np.stack(turned).reshape(*planes.shape[:-2], *shape), (-2, -1), axes)
