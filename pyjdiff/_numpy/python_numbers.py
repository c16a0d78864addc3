"""Python's own numbers: `float()`, `complex()`, `math`, `cmath`, and arithmetic between them."""

import cmath
import functools
import math
from typing import Any

import numpy as np

from pyjdiff._numpy.containers import holds_complex, holds_tracer, lift_all, peek_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.elementwise import from_parts, stopped
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.foreign_data import Float16Data
from pyjdiff._numpy.handlers import Args, Array, Function
from pyjdiff._numpy.integers import LIMIT, SMALL_STEP, guard_within
from pyjdiff._numpy.plain import run_plain
from pyjdiff._numpy.results import checked
from pyjdiff._trace.holding import note_domain_error
from pyjdiff._trace.tape import CURRENT, Node, cast, guard, refuse
from pyjdiff._trace.tracer import (
    PYTHON_NUMBER,
    freeze,
    is_live,
    lift,
    node_of,
    peek,
    wrap,
)

#: For `complex` and each function of `math` and `cmath`, one that also takes tracers.
MATH: dict[Function, Function] = {}


def as_python_number(x: Array, dtype: Any = None) -> Array:
    """`x.item()`, for a live tracer with one element."""
    dtype = dtype or {"f": float, "c": complex, "b": bool}.get(x.dtype.kind, np.int64)
    scalar = x.reshape(()) if x.ndim else x
    is_long = dtype is np.int64 and x.dtype.kind in "iu" and x.dtype.itemsize == 8
    if is_long and not guard_within(scalar, 1 - LIMIT, LIMIT - 1):
        return freeze(scalar, "An integer this large").item()
    return wrap(cast(node_of(scalar), np.dtype(dtype)), PYTHON_NUMBER)


def _check_not_parsed(convert: Function, args: Args) -> None:
    if args and type(args[0]) is str and (tape := CURRENT.tape) is not None and tape.showed_floats:
        number = convert(*args)
        if cmath.isfinite(number):
            refuse(
                "A float is read from text after a traced one was written as text, which would "
                "drop its gradient.",
                "Round with np.round, or parse the text before the function is called.",
            )


def to_float(*args: Any) -> Any:
    """`float`"""
    _check_not_parsed(float, args)
    if len(args) == 1 and type(args[0]) is Float16Data:
        args = (args[0].wide,)
    if len(args) != 1 or not is_live(x := lift(args[0])):
        return float(*args)
    float(peek(x))
    return as_python_number(x, np.float64)


def to_complex(*args: Any, **kwargs: Any) -> Any:
    """`complex`"""
    _check_not_parsed(complex, args)
    args, kwargs = lift_all((args, kwargs))
    expected = complex(*peek_all(args), **peek_all(kwargs))
    if not holds_tracer((args, kwargs)):
        return expected
    given = dict(zip(("real", "imag"), args), **kwargs)
    a, b = [given.get(name, 0.0) for name in ("real", "imag")]
    a, b = [x if is_live(x) else complex(x) if np.iscomplexobj(x) else float(x) for x in (a, b)]
    real, imag = to_float(a.real), to_float(b.real)
    if np.iscomplexobj(b):
        real = real - to_float(b.imag)
    if np.iscomplexobj(a):
        imag = imag + to_float(a.imag) if "imag" in given else to_float(a.imag)
    return with_value(from_parts(real, imag), expected)


def guard_python_arithmetic(ufunc: np.ufunc, args: Args, result: Any) -> None:
    """Python raises, or grows its integers, where a compiled program would carry on."""
    if not node_of(result).tape.replayed:
        return
    if result.dtype.kind in "fc":
        if ufunc in (np.divide, np.floor_divide, np.remainder, np.power):
            guard_finite(result)
        if holds_complex(result) and not holds_complex(args):  # only while this holds is it complex
            _guard_comparison((args[0] < 0) & (args[1] % 1 != 0))
        if ufunc is np.power and all(isinstance(arg, int) for arg in args):
            _guard_comparison(args[1] < 0)  # and only while this holds is it a float
    elif ufunc in (np.floor_divide, np.remainder):
        _guard_comparison(args[1] == 0)
    elif ufunc in (np.multiply, np.power):
        _guard_comparison(abs(ufunc(*[arg * 1.0 for arg in args])) <= float(LIMIT))
    elif ufunc in (np.add, np.subtract) and not any(
        type(arg) is int and abs(arg) <= SMALL_STEP for arg in args
    ):
        guard_within(result, 1 - LIMIT, LIMIT - 1)


def _guard_comparison(condition: Any) -> None:
    """Guard a comparison. One of Python numbers is guarded already, unless it is mapped."""
    if is_live(condition):
        guard(node_of(condition))


def with_value(result: Any, value: complex) -> Any:
    """`result` as the number `value` of Python's, from which it differs only by rounding."""
    if not is_live(result):
        return value
    node = node_of(checked(type(value), result, value))
    return wrap(Node(node.tape, node.id, node.dtype.type(value), node.regions), PYTHON_NUMBER)


def replace_math(function: Function, equivalent: Function, convert: Function = to_float) -> None:
    def replacement(*args: Any, **kwargs: Any) -> Any:
        args = lift_all(args)
        if kwargs or not holds_tracer(args) or not all(np.ndim(peek(a)) == 0 for a in args):
            return function(*args, **kwargs)
        try:
            expected = run_plain(function, *map(peek, args))
        except ValueError:
            note_domain_error(args)
            raise
        with np.errstate(all="ignore"):
            result = equivalent(*map(convert, args))
        if type(expected) is bool:
            return bool(result)
        guard_finite(result)  # `math` raises where NumPy gives NaN
        return with_value(result, expected)

    MATH[function] = replacement


def _logarithm(x: Any, base: Any = None) -> Any:
    if base is None:
        return np.log(x)
    guard_finite(divisor := np.log(base))
    return np.log(x) / divisor


def _hypot(*sides: Any) -> Any:
    """Not by `np.hypot` in turn, whose kink would show where the first two sides are zero."""
    largest = max(abs(peek(side)) for side in sides)
    is_replayed = CURRENT.tape is not None and CURRENT.tape.replayed
    if not is_replayed and (not largest or 1e-100 < largest < 1e100):
        return np.sqrt(sum(side * side for side in sides))
    # The squares may overflow or underflow, and any positive scale gives the same function.
    scale = stopped(np.clip(np.max(abs(as_array(sides))), 1e-300, 1e300))
    return scale * np.sqrt(sum((side / scale) ** 2 for side in sides))


def _remainder(x: Any, y: Any) -> Any:
    """Exact, as `fmod` is. A quotient that lies halfway goes to the even side."""
    y = abs(y)
    rest = np.fmod(x, 2 * y)
    multiple = np.where(abs(rest) <= y / 2, 0.0, np.where(abs(rest) - y < y / 2, y, 2 * y))
    return rest - np.where(rest < 0, -multiple, multiple)[()]


for _name in """
    exp exp2 expm1 log1p log2 log10 sqrt cbrt sin cos tan sinh cosh tanh fabs asin acos atan atan2
    asinh acosh atanh pow copysign degrees radians fmod isnan isinf isfinite
""".split():
    replace_math(getattr(math, _name), getattr(np, _name))
    if hasattr(cmath, _name):
        replace_math(getattr(cmath, _name), getattr(np, _name), to_complex)
replace_math(math.log, _logarithm)
replace_math(cmath.log, _logarithm, to_complex)
replace_math(cmath.phase, np.angle, to_complex)
replace_math(cmath.rect, lambda r, phi: from_parts(r * np.cos(phi), r * np.sin(phi)))
replace_math(math.hypot, _hypot)
replace_math(math.remainder, _remainder)
replace_math(math.nextafter, np.nextafter)
replace_math(math.ulp, lambda x: np.spacing(abs(x)))
replace_math(math.ldexp, np.ldexp, lambda x: x if isinstance(x, int) else to_float(x))


def _replace_pairwise(function: Function, equivalent: Function) -> None:
    """For a function of two iterables of numbers."""

    def replacement(*columns: Any) -> Any:
        p, q = [[lift(value) for value in lift(column)] for column in columns]
        expected = run_plain(function, *peek_all((p, q)))
        if not holds_tracer((p, q)):
            return expected
        result = equivalent(p, q)
        return with_value(result, expected) if type(expected) is float else result

    MATH[function] = replacement


_replace_pairwise(
    math.dist, lambda p, q: MATH[math.hypot](*[to_float(a) - to_float(b) for a, b in zip(p, q)])
)
if hasattr(math, "sumprod"):  # from Python 3.12 on
    _replace_pairwise(math.sumprod, lambda p, q: sum(a * b for a, b in zip(p, q)))


#: Enough for terms that span all the exponents of a float.
_MOST_ROUNDS = 80


def _sum_and_errors(terms: Array) -> tuple[Any, Array]:
    """What each addition loses, by Knuth's two-sum."""
    sums = np.cumsum(terms)
    after, terms = stopped(sums), stopped(terms)
    before = np.concatenate([np.zeros(1), after[:-1]])
    part = after - before
    return sums[-1], (before - (after - part)) + (terms - part)


def _fsum(values: Any) -> Any:
    values = [lift(value) for value in lift(values)]
    exact = math.fsum(map(peek, values))
    if not holds_tracer(values):
        return exact
    with np.errstate(all="ignore"):
        terms = as_array(list(map(to_float, values)))
        total, errors = _sum_and_errors(terms)
        terms, high = stopped(terms), stopped(total)
        # Python raises for an overflow, and for infinities of both signs.
        is_special = np.isnan(high) == np.isnan(terms).any()
        is_special = is_special & ~np.isfinite(terms).all()
        # Each round moves more of the errors into `high` (Ogita, Rump and Oishi, 2005).
        for _ in range(_MOST_ROUNDS):
            high, errors = _sum_and_errors(np.append(errors, high))
            is_settled = is_special | (len(errors) * np.sum(abs(errors)) <= abs(high))
            if peek(is_settled):
                break
        if not guard(operand(is_settled)):
            refuse("math.fsum has numbers that nearly overflow.", "Scale them down.")
        corrected = (high + np.sum(errors)) + (total - stopped(total))
        return with_value(np.where(is_special, total, corrected)[()], exact)


MATH[math.fsum] = _fsum
MATH[complex] = to_complex
MATH[cmath.polar] = lambda z: (abs(to_complex(z)), MATH[cmath.phase](z))


def _as_number(x: Array) -> Any:
    return as_python_number(x) if is_live(x) else x.item()


def _replace_splitting(function: Function, equivalent: Function) -> None:
    """For a function that gives a number as two."""

    def replacement(x: Any, /) -> Any:
        expected = function(peek(x := lift(x)))
        return tuple(map(_as_number, equivalent(to_float(x)))) if is_live(x) else expected

    MATH[function] = replacement


_replace_splitting(math.modf, np.modf)
_replace_splitting(math.frexp, np.frexp)


def _isclose(isclose: Function, a: Any, b: Any, **tolerances: Any) -> bool:
    """As comparisons, since the answer may be that of a tie."""
    expected = isclose(peek(a := lift(a)), peek(b := lift(b)), **peek_all(tolerances))
    if not holds_tracer((a, b, tolerances)):
        return expected
    relative, absolute = tolerances.get("rel_tol", 1e-9), tolerances.get("abs_tol", 0.0)
    with np.errstate(all="ignore"):
        gap, size = abs(a - b), np.maximum(abs(a), abs(b))
        return bool((a == b) | (gap < np.inf) & (gap <= np.maximum(relative * size, absolute)))


MATH.update({f: functools.partial(_isclose, f) for f in (math.isclose, cmath.isclose)})
