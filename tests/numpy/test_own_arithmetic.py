"""An operand with arithmetic of its own gets its turn as in NumPy, so no unit is dropped."""

import collections
import datetime
import operator

import numpy as np
import pytest
from helpers import assert_differentiates
from numpy.lib.mixins import NDArrayOperatorsMixin

import pyjdiff as pjd

X = np.array([0.70037, 2.20051, 3.10073])
KILO = 1000.0


class Kilometres:
    """Its methods use idioms that work only with hooks."""

    def __init__(self, number):
        self.number = number

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.number, dtype)


def metres(x):
    return np.array(x.number) * KILO if isinstance(x, Kilometres) else x


class ByOperators(Kilometres):
    pass


for name in "add sub mul truediv pow mod matmul".split():
    apply = getattr(operator, name)
    setattr(ByOperators, f"__r{name}__", lambda a, b, f=apply: f(np.array(b), metres(a)))
ByOperators.__gt__ = lambda a, b: metres(a) > np.array(b)
ByOperators.__eq__ = lambda a, b: metres(a) == np.array(b)
ByOperators.__rdivmod__ = lambda a, b: divmod(np.array(b), metres(a))


class ByPriority(ByOperators):
    __array_priority__ = 20


class BelowArrays(ByOperators):
    """It goes before a scalar, and after an array."""

    __array_priority__ = -1


class WithoutUfuncs(ByOperators):
    __array_ufunc__ = None


class ByProtocols(Kilometres, NDArrayOperatorsMixin):
    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        return getattr(ufunc, method)(*map(metres, inputs), **kwargs)

    def __array_function__(self, f, types, args, kwargs):
        if not all(issubclass(cls, (ByProtocols, np.ndarray)) for cls in types):
            return NotImplemented
        args, kwargs = pjd.tree.map(metres, (args, kwargs))
        return f(*args, **kwargs)


class ByWrapping(Kilometres):
    __array_priority__ = 20

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return ByWrapping(array)


def updated(x, other):
    y = x * 1
    y *= other
    return y


OPERATIONS = """x * q; x[0] * q; float(x[0]) * q; x + q; x - q; x / q; x ** q; x % q; x @ q
x * (x < q); x * (x[1] < q); x * (x == q); divmod(x, q)[1]; updated(x, q); updated(x[0], q)
operator.mul(x, q); sum([q], x); np.multiply(x, q); np.add(q, x); q * x; np.multiply.outer(x, q)
np.hypot(x, q, out=x * 1); np.dot(x, q); x.dot(q); np.concatenate([x, q]); np.where(x > 1, x, q)
np.clip(x, 0, q); np.trapezoid(x, q); np.average(x, weights=q); np.stack((q, x)); np.array([x, q])
"""


@pytest.mark.parametrize("cls", [ByPriority, BelowArrays, WithoutUfuncs, ByProtocols])
def test_operand_gets_its_turn(cls):
    scope, accepted = {**globals(), "q": cls(np.array([0.001, 0.002, 0.004]))}, []
    for text in OPERATIONS.strip().replace("\n", ";").split(";"):
        f = eval(f"lambda x: np.sum(metres({text}))", scope)
        try:
            f(X)
        except TypeError:
            with pytest.raises((TypeError, pjd.DifferentiationError)):
                pjd.grad(f)(X)
        else:
            accepted.append(f)
    assert len(accepted) > 10
    assert_differentiates(lambda x: sum(f(x) for f in accepted), X)


def test_result_of_a_ufunc_is_wrapped():
    q = ByWrapping(X)
    assert_differentiates(lambda x: np.sum(metres(np.multiply(x, q)) + metres(q * x**2)), X)


def test_operators_of_the_mixin_run_with_hooks():
    f = lambda x: np.sum(ByProtocols(x) * 2 + np.sin(ByProtocols(x / KILO)))
    assert_differentiates(f, X)


def test_subclass_is_asked_first_and_a_refusal_passes_the_turn():
    class Doubled(ByProtocols):
        def __array_ufunc__(self, *args, **kwargs):
            return 2 * super().__array_ufunc__(*args, **kwargs)

    class Declining(ByProtocols):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    def f(x):
        first = np.add(ByProtocols(x), Doubled(x**2))
        return np.sum(first + np.multiply(Declining(x), ByProtocols(x)))

    assert_differentiates(f, X / KILO)


def test_subclass_of_float_goes_before_a_python_number():
    class Percent(float):
        def __rmul__(self, other):
            return other * float(self) / 100

    assert_differentiates(lambda x: float(x[0]) * Percent(50) + np.sum(x * Percent(50)), X)


def test_an_array_applies_a_plain_object_to_each_element():
    class Square:
        def __rmul__(self, other):
            return np.sum(other) ** 2

    assert_differentiates(lambda x: np.sum(x * Square()) + x[0] * Square(), X)
    assert_differentiates(lambda x: np.sum(x * collections.deque([1, 2, 3])), X)
    assert_differentiates(lambda x: np.sum(x * [x[1], 2, x[0]] + [1, x[2], 3] * x), X)


class Step(Kilometres):
    def __mul__(self, other):
        return KILO * self.number * other


@pytest.mark.parametrize(
    "f",
    [
        lambda x: x * np.timedelta64(1, "h") / np.timedelta64(1, "s"),
        lambda x: (float(x[0]) * datetime.timedelta(hours=1)).total_seconds(),
        lambda x: (datetime.timedelta(hours=1) * x[0]).total_seconds(),
        lambda x: np.trapezoid(0 * x, dx=Step(2.0)),
    ],
)
def test_arithmetic_that_cannot_be_followed_is_refused(f, mode):
    np.sum(f(X))
    with pytest.raises(pjd.DifferentiationError):
        mode(pjd.grad(lambda x: np.sum(f(x))))(X)


def test_without_a_gradient_such_arithmetic_is_done_on_the_plain_value():
    seconds = pjd.jit(lambda hours: (hours * datetime.timedelta(hours=1)).total_seconds())
    assert [seconds(1.0), seconds(2.5)] == [3600, 9000]


@pytest.mark.parametrize("name", ["sum", "mean", "std", "cumsum", "ravel"])
def test_a_wrapper_can_choose_its_unit_by_the_name_of_a_method(mode, name):
    def keeping_unit(method):
        return Kilometres(method()) if method.__name__ == name else method()

    def f(x):
        return metres(keeping_unit(getattr(x, name)))

    assert np.allclose(mode(f)(X), KILO * getattr(X, name)())


def test_vmap_does_not_drop_the_unit_of_a_batch():
    with pytest.raises(TypeError, match="whose arithmetic its members would not have"):
        pjd.vmap(metres)(ByPriority(X))
