"""Numbers of two kinds, such as a variable that is an `int` in some steps and a `float` in others.

The code computes in the greater kind, and a flag says when Python would have the lesser. Where the
two would then differ, the run stops, so that Python takes that step.
"""

import functools
from collections.abc import Iterable

from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.values import (
    BOOL,
    INT,
    NUMBER_DTYPES,
    DType,
    Number,
    Scalar,
    Value,
    dtype_of,
    kind_of,
    lesser_dtype,
)

#: A float holds every integer below this.
EXACT = 2**53
_INEXACT = "computes with a number whose type differs from step to step"
_AS_ARRAY = "makes an array whose dtype differs from step to step"


def is_mixed(x: Value) -> bool:
    return type(x) is Number and lesser_dtype(x.types) is not None


def classes_of_kind(types: frozenset[type], dtype: DType) -> frozenset[type]:
    return frozenset(cls for cls in types if kind_of(NUMBER_DTYPES[cls]) == kind_of(dtype))


def is_lesser_kind(dtype: DType, types: frozenset[type]) -> bool:
    return (lesser := lesser_dtype(types)) is not None and dtype.kind == lesser.kind


def all_of(e: Emitter, flags: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(e.apply, "bitwise_and"), flags, True)


def any_of(e: Emitter, flags: Iterable[Scalar]) -> Scalar:
    return functools.reduce(functools.partial(e.apply, "bitwise_or"), flags, False)


def flag_among(e: Emitter, x: Scalar, types: frozenset[type]) -> Scalar:
    """The `is_lesser` of `x`, as it goes to where numbers of all these classes do."""
    if is_mixed(x):
        return x.is_lesser
    if dtype_of(x) == INT and (type(x) is Number or float(x) != int(x)):
        for holds in e.apply("less", -EXACT, x), e.apply("less", x, EXACT):
            e.check(holds, e.gap(_INEXACT))
    return is_lesser_kind(dtype_of(x), types)


def result(e: Emitter, x: Number, types: frozenset[type], is_lesser: Scalar) -> Number:
    """`x` is what an operation gives in the greater kind. The lesser must be able to hold that."""
    plain, fits = e.apply("stop_gradient", x), []
    if x.dtype.kind == "c":
        fits.append(e.apply("equal", e.apply("imag", plain), 0))
        plain = e.apply("real", plain)
    if lesser_dtype(types) == INT:
        fits.append(e.apply("equal", e.apply("trunc", plain), plain))
        fits.append(e.apply("less", e.apply("absolute", plain), EXACT))
        # No integer is -0.0, and adding 0.0 takes that away.
        x = e.apply("where", is_lesser, e.plus(x, 0), x)
    is_greater = e.apply("invert", e.typed(is_lesser, BOOL))
    e.check(e.apply("bitwise_or", is_greater, all_of(e, fits)), e.gap(_INEXACT))
    return x.of_types(types, is_lesser)


def as_lesser(e: Emitter, x: Number, dtype: DType) -> Number:
    """What `x` is while its flag holds."""
    real = e.apply("real", x) if x.dtype.kind == "c" else x
    return e.cast(e.apply("where", x.is_lesser, real, 0), dtype)


def stop_if(e: Emitter, is_lesser: Scalar) -> None:
    """Before an array gets its dtype from a number."""
    e.check(e.apply("invert", e.typed(is_lesser, BOOL)), e.gap(_AS_ARRAY))


def sure_dtype(e: Emitter, x: Value) -> DType:
    if is_mixed(x):
        stop_if(e, x.is_lesser)
    return dtype_of(x)
