"""`scipy.fft`: those of `numpy.fft`, Hermitian ones in more dimensions, cosines and sines."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import fft

from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ext.scipy.correlation import extended
from pyjdiff._numpy.elementwise import from_parts
from pyjdiff._numpy.fft import implement_module
from pyjdiff._numpy.handlers import Array, implements_rounding
from pyjdiff._numpy.shapes import static

implement_module(fft)

#: The frequency `k` of a transform has the phase `π (j + a) (k + b) / (n + c)` at the sample `j`.
_OFFSETS = {
    ("cos", 1): (0.0, 0.0, -1),
    ("sin", 1): (1.0, 1.0, 1),
    ("cos", 4): (0.5, 0.5, 0),
    ("sin", 4): (0.5, 0.5, 0),
}


@functools.lru_cache(maxsize=4)
def _turns(count: int, start: float, step: float, scale: float) -> Any:
    turns = scale * np.exp(-1j * np.pi * (start + step * np.arange(count)))
    turns.flags.writeable = False
    return turns


def _scaled(x: Array, places: Sequence[int], factor: float) -> Array:
    """`x`, with its first or last element along the last axis, or both, times `factor`."""
    first, last = (factor if place in places else 1 for place in (0, -1))
    if x.shape[-1] == 1 or not places:
        return x * (first * last)
    return np.concatenate([x[..., :1] * first, x[..., 1:-1], x[..., -1:] * last], -1)


def _alternating(x: Array) -> Array:
    return x * (1 - 2 * (np.arange(x.shape[-1]) & 1)).astype(np.int8)


def _sums(wave: str, kind: int, x: Array, scale: float) -> Array:
    """`scale` times the sums of `x` times each wave, along the last axis."""
    n = x.shape[-1]
    if kind in (1, 4):
        a, b, c = _OFFSETS[wave, kind]
        half = n + c
        spectrum = np.fft.fft(x * _turns(n, 0, b / half, 1) if b else x, 2 * half)[..., :n]
        spectrum = spectrum * _turns(n, a * b / half, a / half, scale)
        return spectrum.real if wave == "cos" else -spectrum.imag
    if wave == "sin" and kind == 2:
        return _sums("cos", 2, _alternating(x), scale)[..., ::-1]
    if wave == "sin":
        return _alternating(_sums("cos", 3, x[..., ::-1], scale))
    # Makhoul's order, the even samples and then the odd ones backwards, halves the transform.
    turns = _turns(n, 0, 0.5 / n, scale)
    if kind == 2:
        folded = np.concatenate([x[..., ::2], x[..., 1::2][..., ::-1]], -1)
        return (np.fft.fft(folded) * turns).real
    folded, count = np.fft.fft(x * turns).real, (n + 1) // 2
    pairs = np.stack([folded[..., :count], folded[..., ::-1][..., :count]], -1)
    return pairs.reshape(*x.shape[:-1], 2 * count)[..., :n]


def _transform(
    wave: str, is_inverse: bool, x: Array, kind: int, n: Any, norm: Any, orthogonalize: Any
) -> Array:
    """Along the last axis, cut or padded to the length `n`."""
    if n is not None:
        x = extended(x, {x.ndim - 1: (0, n - x.shape[-1])}, "constant")
    kind = {2: 3, 3: 2}.get(kind, kind) if is_inverse else kind
    period = 2 * (x.shape[-1] + (_OFFSETS[wave, 1][2] if kind == 1 else 0))
    power = 0.5 if norm == "ortho" else int((norm == "forward") != is_inverse)
    is_orthogonal = norm == "ortho" if orthogonalize is None else orthogonalize
    # The samples and frequencies that lie on an axis of symmetry count half.
    ends = [0, -1] if (wave, kind) == ("cos", 1) else []
    end = [0] if wave == "cos" else [-1]
    x = _scaled(x, end if kind == 3 else ends, 0.5**0.5 if is_orthogonal else 0.5)
    y = _sums(wave, kind, x, 2 / period**power)
    return _scaled(y, end if kind == 2 else ends, 0.5**0.5) if is_orthogonal else y


def _define(name: str) -> None:
    transform = functools.partial(_transform, "cos" if "c" in name else "sin", name[0] == "i")

    @implements_rounding(getattr(fft, f"{name}n"), complex=True)
    def of_axes(
        x: Any,
        type: Any = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        *,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Array:
        x, (kind, orthogonalize) = as_double(x), static((type, orthogonalize))
        if x.dtype.kind == "c":
            parts = (x.real, x.imag)
            return from_parts(
                *[of_axes(part, kind, s, axes, norm, orthogonalize=orthogonalize) for part in parts]
            )
        s, axes = [v if v is None else np.atleast_1d(static(v)).tolist() for v in (s, axes)]
        axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
        for n, axis in zip(s or [-1] * len(axes), axes):
            y = transform(
                np.moveaxis(x, axis, -1), kind, None if n == -1 else n, norm, orthogonalize
            )
            x = np.moveaxis(y, -1, axis)
        return x

    @implements_rounding(getattr(fft, name), complex=True)
    def of_axis(
        x: Any,
        type: Any = 2,
        n: Any = None,
        axis: Any = -1,
        norm: Any = None,
        *,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Array:
        return of_axes(x, type, n, axis, norm, orthogonalize=orthogonalize)


for _name in ("dct", "idct", "dst", "idst"):
    _define(_name)
