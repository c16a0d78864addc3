"""The convolution primitives in NumPy, one tap at a time. See `julia/nn/convolution.jl`."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from pyjdiff._ir.chain_products import chain_matmul
from pyjdiff._ir.program import Shape

Array = Any


def padded(images: Array, padding: Shape) -> Array:
    return np.pad(images, [(0, 0)] * (images.ndim - len(padding)) + [(p, p) for p in padding])


def each_tap(taps: Shape, positions: Shape, stride: Shape, dilation: Shape) -> Iterator[Any]:
    """For each tap, its index in the kernels, and that of what it meets in the padded images."""
    for tap in np.ndindex(taps):
        axes = zip(tap, positions, stride, dilation)
        yield (..., *tap), (..., *[slice(t * d, t * d + n * s, s) for t, n, s, d in axes])


def as_matrix(x: Array, rank: int) -> Array:
    """Images or features as [groups..., channels, members and positions]."""
    x = x.swapaxes(-rank - 2, -rank - 1)
    return x.reshape(*x.shape[: -rank - 1], np.prod(x.shape[-rank - 1 :]))


def _add_product(total: Array, a: Array, b: Array, rank: int, chain: bool) -> None:
    """Add `a @ b`, which is the `as_matrix` of an array like `total`."""
    total = total.swapaxes(-rank - 2, -rank - 1)
    total += _product(a, b, chain).reshape(total.shape)


def _product(a: Array, b: Array, chain: bool) -> Array:
    return chain_matmul(a, b) if chain else a @ b


def convolve(
    images: Array, kernels: Array, stride: Shape, padding: Shape, dilation: Shape, chain: bool
) -> Array:
    rank, images = len(stride), padded(images, padding)
    axes = zip(images.shape[-rank:], kernels.shape[-rank:], stride, dilation)
    positions = tuple((n - d * (k - 1) - 1) // s + 1 for n, k, s, d in axes)
    shape = (*images.shape[: -rank - 1], kernels.shape[-rank - 2], *positions)
    features = np.zeros(shape, images.dtype)
    for tap, met in each_tap(kernels.shape[-rank:], positions, stride, dilation):
        _add_product(features, kernels[tap], as_matrix(images[met], rank), rank, chain)
    return features


def convolve_to_images(
    features: Array, kernels: Array, stride: Shape, padding: Shape, dilation: Shape, sizes: Shape
) -> Array:
    rank = len(stride)
    shape = (*features.shape[: -rank - 1], kernels.shape[-rank - 1], *sizes)
    images, matrix = padded(np.zeros(shape, features.dtype), padding), as_matrix(features, rank)
    for tap, met in each_tap(kernels.shape[-rank:], features.shape[-rank:], stride, dilation):
        _add_product(images[met], kernels[tap].mT, matrix, rank, chain=True)
    return images[..., *[slice(p, p + n) for p, n in zip(padding, sizes)]]


def convolve_to_kernels(
    images: Array, features: Array, stride: Shape, padding: Shape, dilation: Shape, taps: Shape
) -> Array:
    rank, images = len(stride), padded(images, padding)
    matrix = as_matrix(features, rank)
    kernels = np.empty((*matrix.shape[:-1], images.shape[-rank - 1], *taps), images.dtype)
    for tap, met in each_tap(taps, features.shape[-rank:], stride, dilation):
        kernels[tap] = _product(matrix, as_matrix(images[met], rank).mT, chain=True)
    return kernels
