"""Facts about the memory of plain arrays."""

from typing import Any

import numpy as np

Array = Any

#: A NaN with a payload of our own, which arithmetic passes on. It marks the elements of a plain
#: array whose true value is traced. Code that could read them is refused before it does, so this is
#: a second line of defence. The float32 payload is what the float64 one becomes in a cast.
POISON: dict[np.dtype[Any], Array] = {
    np.dtype("f8"): np.array(0x7FFA_5A5A_4000_0000, "u8").view("f8"),
    np.dtype("f4"): np.array(0x7FD2_D2D2, "u4").view("f4"),
}
POISON |= {
    np.dtype(whole): np.tile(POISON[np.dtype(part)], 2).view(whole).reshape(())
    for whole, part in (("c16", "f8"), ("c8", "f4"))
}


def real_parts(array: Array) -> tuple[Array, ...]:
    """The real and imaginary parts of a complex array, and any other array itself."""
    return (array.real, array.imag) if array.dtype.kind == "c" else (array,)


def owner_of(array: Array) -> Array:
    """The array whose memory `array` is a view of, or `array` itself."""
    owner, base = array, array.base
    buffers: tuple[object, ...] = ()
    while base is not None:
        if isinstance(base, np.ndarray):
            owner = base
        elif any(base is other for other in buffers):  # Cython's arrays are their own base
            break
        else:
            buffers += (base,)
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return owner


def address_of(array: Array) -> int:
    return array.__array_interface__["data"][0]


def same_bits(a: Array, b: Array) -> Array:
    if a.dtype.kind == "c":
        return same_bits(a.real, b.real) & same_bits(a.imag, b.imag)
    unsigned = f"u{a.dtype.itemsize}"
    return a.view(unsigned) == b.view(unsigned)


def is_poison(reals: Array) -> Array:
    return same_bits(np.abs(reals), POISON[reals.dtype])


def has_poison(array: Array) -> bool:
    return array.dtype in POISON and any(is_poison(part).any() for part in real_parts(array))
