"""grad, value_and_grad, vjp and stop_gradient, and the conventions that they follow."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest
import scipy.special
from helpers import assert_same

import pyjdiff as pjd

X = np.array([0.5, -1.5, 2.0])
Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: np.ndarray
    bias: float


NUMBERS = [1.5, np.float64(1.5), np.float32(1.5), np.array(1.5), np.array(1.5, "f4")]
OTHERS = [
    *NUMBERS,
    2,
    True,
    np.int8(2),
    np.array(2),
    np.zeros(0),
    np.zeros((2, 0), "f4"),
    X,
    [1, 2],
]


@pytest.mark.parametrize("other", OTHERS, ids=repr)
@pytest.mark.parametrize("x", NUMBERS, ids=repr)
def test_traced_and_untraced_arguments_mix(x, other, mode):
    def f(scale, x, other):
        return np.sum(np.multiply(x * x, other)) * scale

    value, gradient = mode(pjd.value_and_grad(f, argnums=1))(2, x, other)
    assert_same(value, f(2, x, other))
    assert type(gradient) is type(x) and np.result_type(gradient) == np.result_type(x)
    assert gradient == 6 * np.sum(other)


def test_empty_argument(mode):
    def f(empty, x):
        return np.sum(np.concatenate([x, np.tanh(empty).ravel()]) ** 2) + np.sum(empty.T @ empty)

    gradients = mode(pjd.grad(f, (0, 1)))(np.zeros((0, 2)), X)
    assert_same(gradients, (np.zeros((0, 2)), 2 * X))


def test_trees(mode):
    def f(p):
        assert list(p) == ["z", "a", "none"]
        return np.sum(p["z"].weight * p["a"][0].left) + p["z"].bias ** 2

    tree = {"z": Layer(X, 3.0), "a": [Pair(X * 2, np.float32(1))], "none": None}
    expected = {"z": Layer(X * 2, 6.0), "a": [Pair(X, np.float32(0))], "none": None}
    assert_same(mode(pjd.grad(f))(tree), expected)


def test_argnums_keywords_and_aux(mode):
    def f(a, b, *, power):
        return np.sum(a * b**power), {"product": a * b, "label": "fit"}

    transformed = mode(pjd.value_and_grad(f, argnums=(-1, 0), has_aux=True))
    (value, aux), gradients = transformed(X, X + 1, power=2)
    assert aux.pop("label") == "fit"
    assert_same((value, aux), (np.sum(X * (X + 1) ** 2), {"product": X * (X + 1)}))
    assert_same(gradients, (2 * X * (X + 1), (X + 1) ** 2))


def test_same_array_twice(mode):
    assert_same(mode(pjd.grad(lambda a, b: np.sum(a * b**2), (0, 1)))(X, X), (X**2, 2 * X**2))


def test_constant_function(mode):
    assert_same(mode(pjd.value_and_grad(lambda x: np.inf))(X), (np.inf, 0 * X))


def test_float32_stays_float32(mode):
    x = X.astype("f4")
    value, gradient = mode(pjd.value_and_grad(lambda x, s: np.sum(s * x**2) / 2))(x, 3.0)
    assert_same((value, gradient), (np.sum(3 * x**2) / 2, 3 * x))
    assert_same(mode(pjd.grad(lambda x: np.sum(x * X)))(x), x)


def test_other_byte_order(mode):
    assert_same(mode(pjd.grad(lambda x: np.sum(x**2)))(X.astype(">f8")), 2 * X)


def test_higher_orders(mode):
    third = pjd.grad(pjd.grad(pjd.grad(np.sin)))
    assert mode(third)(0.3) == pytest.approx(-np.cos(0.3))


def test_levels_are_not_confused(mode):
    assert mode(pjd.grad(lambda x: x * pjd.grad(lambda y: x + y)(1.0)))(5.0) == 1.0
    assert mode(pjd.grad(lambda x: x * pjd.grad(lambda y: x * y)(x)))(5.0) == 10.0


def test_value_that_leaves_an_inner_function_keeps_its_gradient(mode):
    def outer(x):
        kept = []
        slope = pjd.grad(lambda y: kept.append(y**3) or y**2)(x)
        return slope + kept[0]

    assert mode(pjd.grad(outer))(2.0) == 2 + 12


def test_inner_gradient_sees_a_captured_array_as_it_was(mode):
    def outer(x):
        weights = x * 1.0
        weights[0] = 1.0
        _, pullback = pjd.vjp(lambda y: weights * y, x)
        weights[1] = 7.0
        return np.sum(pullback(np.ones(3))[0] ** 2)

    assert_same(mode(pjd.grad(outer))(X), 2 * X * [0, 1, 1])


def test_vjp():
    x = X.copy()
    out, pullback = pjd.vjp(lambda a, b: {"p": a * b, "n": np.argmax(a), "s": np.sum(a)}, x, 2.0)
    assert_same(out, {"p": 2 * X, "n": np.int64(2), "s": np.sum(X)})
    x[:] = 0
    for scale in (1.0, 3.0):
        gradients = pullback({"s": 1, "n": 0, "p": scale * np.ones(3)})
        assert_same(gradients, (np.full(3, 2 * scale + 1), float(scale * X.sum())))
    with pytest.raises(TypeError, match="The cotangent is"):
        pullback(1.0)
    with pytest.raises(ValueError, match=r"cotangent\['p'\].*shape \(2,\)"):
        pullback({"s": 1, "n": 0, "p": np.ones(2)})


def test_stop_gradient(mode):
    assert_same(mode(pjd.grad(lambda x: np.sum(x * pjd.stop_gradient({"a": x})["a"])))(X), X)
    assert mode(pjd.grad(pjd.grad(lambda x: x**2 * pjd.stop_gradient(x))))(3.0) == 6.0
    assert pjd.stop_gradient(X) is X


def test_stopped_value_may_go_anywhere(mode):
    f = mode(pjd.grad(lambda x: np.sum(x * scipy.special.mathieu_a(1, pjd.stop_gradient(x)))))
    assert_same(
        [f(X), f(2 * X)], [scipy.special.mathieu_a(1, X), scipy.special.mathieu_a(1, 2 * X)]
    )


def test_grad_follows_changing_state():
    state = {"weights": np.ones(3), "power": 2, "index": 0}
    f = pjd.grad(lambda x: np.sum(state["weights"] * x ** state["power"]) + x[state["index"]])
    assert_same(f(X), 2 * X + [1, 0, 0])
    state["weights"][1] = 5
    assert_same(f(X), 2 * X * [1, 5, 1] + [1, 0, 0])
    state.update(power=3, index=2)
    assert_same(f(X), 3 * X**2 * [1, 5, 1] + [0, 0, 1])


@pytest.mark.parametrize("size", [2, 200])
def test_constant_is_copied_at_each_use(size, mode):
    def f(x):
        buffer, total = np.empty(size), 0.0
        for level in (2.0, 5.0):
            buffer[:] = level
            total += np.sum(buffer * x)
        buffer[:] = -1
        return total

    assert_same(mode(pjd.grad(f))(np.ones(size)), np.full(size, 7.0))


def test_results_share_no_memory(mode):
    f = mode(pjd.value_and_grad(lambda x, y: (np.sum(x + y), x), (0, 1), has_aux=True))
    x = X.copy()
    arrays = [x, *[a for _ in range(3) for a in pjd.tree.leaves(f(x, x)) if np.ndim(a)]]
    assert all(a.flags.writeable for a in arrays)
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (lambda x: np.sum(np.where(x > 0, np.log(x), x)), [2.0, -1.0, 0.0], [0.5, 1, 1]),
        (lambda x: np.sum(np.sqrt(x)[x > 0]), [16.0, -1.0], [0.125, 0]),
        (lambda x: np.sqrt(np.sum(x**2)) + x[1], [0.0, 0.0], [0, 1]),
        (lambda x: np.linalg.norm(x) + np.hypot(x[0], x[1]), [0.0, 0.0], [0, 0]),
        (lambda x: np.sum(np.abs(x)), [0.0, -2.0], [0, -1]),
        (lambda x: np.max(x), [3.0, 3.0, 1.0, 3.0], [1 / 3, 1 / 3, 0, 1 / 3]),
        (lambda x: np.minimum(x[0], x[1]), [1.0, 1.0], [0.5, 0.5]),
        (lambda x: x[0] ** 0.0 + 0.0 ** x[1] + x[0] ** x[1], [0.0, 2.0], [0, 0]),
        (lambda x: np.prod(x), [3.0, 0.0, 4.0], [0, 12, 0]),
        (lambda x: np.cumprod(x)[-1], [0.0, 0.0, 4.0], [0, 0, 0]),
        (lambda x: np.logaddexp(x[0], x[1]), [-np.inf, 3.0], [0, 1]),
        (lambda x: np.sum(1 / (1 + np.exp(-x))), [-800.0, 800.0], [0, 0]),
        (lambda x: (np.array([[np.nan, np.inf], [2, 3]]) @ x)[1], [1.0, 1.0], [2, 3]),
        (lambda x: np.sum(np.sqrt(np.eye(20) @ x)[1:]), [0.0] + [4.0] * 19, [0] + [0.25] * 19),
    ],
)
def test_kinks_and_zero_times_anything(f, x, expected, mode):
    assert_same(mode(pjd.grad(f))(np.array(x)), np.array(expected, float))


def test_zero_factor_keeps_its_second_derivative(mode):
    mixed = pjd.grad(lambda b: pjd.grad(lambda a: np.sin(a) * b)(0.0))
    assert mode(mixed)(0.0) == 1.0


def test_long_float32_sum_is_accurate():
    x = np.random.default_rng(0).random(5_000_000, dtype="f4")
    assert pjd.jit(np.sum)(x) == pytest.approx(x.sum(dtype="f8"), rel=2e-7)


@dataclasses.dataclass
class Derived:
    weight: np.ndarray
    scale = 1.0

    def __post_init__(self):
        self.count = len(self.weight)


def test_dataclass_attributes_that_are_not_fields(mode):
    model = Derived(X)
    f = mode(pjd.grad(lambda m: m.count * m.scale * np.sum(m.weight)))
    assert_same(f(model).weight, np.full(3, 3.0))
    model.scale = 10.0
    assert mode(pjd.grad(lambda x, m: x * m.scale))(1.0, model) == 10
    with pytest.raises(TypeError, match=r"Derived\.scale is not a field"):
        f(model)


def test_float32_gradient_of_an_element_read_many_times():
    index, weights = np.zeros(1_000_000, int), np.full(1_000_000, 1e-5, "f4")
    gradient = pjd.grad(lambda x: np.sum(x[index] * weights) + 1e4 * x[0])(np.ones(1, "f4"))
    assert gradient[0] == pytest.approx(10_010, rel=1e-6)


def test_any_nonzero_byte_is_true(mode):
    mask = np.array([0, 2, 4], "u1").view(bool)
    assert_same(mode(pjd.grad(lambda x: np.sum(x * mask)))(X), np.array([0.0, 1, 1]))


def test_an_argument_without_a_gradient_gets_the_cure_for_its_kind():
    class Model:
        rate = 1.0

    with pytest.raises(TypeError, match=r"(?s)of type Model.*in a dataclass or a dict"):
        pjd.grad(lambda model: model.rate)(Model())
    with pytest.raises(TypeError, match=r"(?s)of type int64.*Convert it with np.asarray"):
        pjd.grad(np.sum)(np.arange(3))
