"""The primitive `special`: under transforms, in loops, files and solvers, and its refusals."""

import contextlib

import numpy as np
import pytest
from helpers import ROOT, assert_same
from scipy import integrate, special

import pyjdiff as pjd
from pyjdiff._ir.saved import container

X = np.array([0.5, 1.7, 4.0])


def test_the_bessel_functions_follow_their_recurrences():
    x = 1.7
    assert_same(pjd.grad(lambda t: special.j0(t))(x), float(-special.j1(x)))
    assert np.isclose(pjd.grad(lambda t: special.y0(t))(x), -special.y1(x))
    assert np.isclose(pjd.grad(special.i1)(x), special.ivp(1, x))
    assert np.isclose(pjd.grad(lambda t: special.iv(2.5, t))(x), special.ivp(2.5, x))


def test_the_length_scale_of_a_matern_kernel():
    def correlation(length):
        r = 1.3 / length
        return r**0.8 * special.kv(0.8, r)

    for slope in pjd.grad(correlation), pjd.jit(pjd.grad(correlation)):
        for length in 2.0, 3.0:
            r = 1.3 / length
            assert np.isclose(slope(length), r**1.8 * special.kv(0.2, r) / length)


def test_any_order():
    f = lambda x: special.jv(2, x)
    for order in range(1, 6):
        f = pjd.grad(f)
        assert np.isclose(f(1.7), special.jvp(2, 1.7, order))


def test_a_pullback_that_is_differentiated_later():
    _, pullback = pjd.vjp(lambda x: special.kv(0.3, x), X)
    np.testing.assert_allclose(pjd.grad(lambda w: pullback(w)[0].sum())(X), special.kvp(0.3, X))


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.complex64, np.complex128])
def test_values_are_scipys_own_in_any_layout(dtype):
    orders = np.arange(4, dtype=np.float32)[:, None, None]
    f = pjd.jit(
        lambda x: (special.jv(orders, x.T[::-1]), special.airy(x), special.kv(orders, x[:0]))
    )
    for scale in 1, 2:
        x = (scale * np.outer(X, X)).astype(dtype)
        found = f(x)
        np.testing.assert_array_equal(found[0], special.jv(orders, x.T[::-1]), strict=True)
        np.testing.assert_array_equal(found[1], special.airy(x), strict=True)
        assert found[2].shape == (4, 0, 3)


def test_a_long_array():
    x = np.linspace(0, 9, 40_001)
    np.testing.assert_array_equal(
        pjd.jit(pjd.grad(lambda x: special.j0(x).sum()))(x), -special.j1(x)
    )


def test_single_precision_is_differentiated_in_double():
    x = np.float32([0.5, 190])
    slope = pjd.grad(lambda x: special.k0e(x).sum())(x)
    assert slope.dtype == np.float32
    np.testing.assert_allclose(
        slope, special.k0e(x.astype(float)) - special.k1e(x.astype(float)), 1e-6
    )


def test_batches_and_forward_mode():
    f = lambda v, x: special.iv(v, x)
    orders = np.array([0.0, 1.5])
    table = pjd.vmap(pjd.vmap(pjd.grad(f, 1), (None, 0)), (0, None))(orders, X)
    np.testing.assert_allclose(table, special.ivp(orders[:, None], X))
    np.testing.assert_allclose(pjd.jvp(lambda x: f(1.5, x), (X,), (X,))[1], X * table[1])
    hessian = pjd.hessian(lambda x: f(orders[:, None], x).sum())(X)
    np.testing.assert_allclose(hessian, np.diag(special.ivp(orders[:, None], X, 2).sum(0)))


def test_the_gradient_for_a_complex_argument():
    z = 0.4 + 0.9j
    slope = 2 / np.sqrt(np.pi) * np.exp(-z * z)
    assert np.isclose(pjd.grad(lambda z: special.erf(z).real)(z), np.conj(slope))
    assert np.isclose(pjd.grad(lambda t: special.wofz(1j * t).real)(0.0), -2 / np.sqrt(np.pi))


def test_an_element_that_is_masked_adds_no_nan():
    f = lambda r: np.where(r > 0, r * special.k1(r), 1).sum()
    np.testing.assert_allclose(pjd.grad(f)(np.array([0.0, 2.0])), [0, -2 * special.k0(2.0)])


def test_out_and_where():
    def f(x):
        y = np.zeros(3)
        special.j0(x, out=y, where=x > 1)
        return y.sum()

    np.testing.assert_allclose(pjd.grad(f)(X), -special.j1(X) * (X > 1))


def series(x):
    total = 0.0
    for n in range(400):
        total += special.jv(n % 3, x * n / 400)
    return total


def test_a_compiled_loop():
    n = np.arange(400)
    assert " = nest(" in str(pjd.trace(series, 1.5))
    for order, f in enumerate([pjd.grad(series), pjd.grad(pjd.grad(series))], 1):
        expected = np.sum(special.jvp(n % 3, 1.5 * n / 400, order) * (n / 400) ** order)
        assert np.isclose(pjd.jit(f)(1.5), expected)


def test_in_an_integrand():
    area = lambda k: integrate.quad(lambda r: k * special.j1(k * r), 0, 2)[0]
    assert np.isclose(pjd.grad(area)(1.3), 2 * special.j1(2.6))


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda x: special.jv(x, 2.0), "jv has no differentiation rule for its order"),
        (lambda x: special.kv(x, 2j).real, "kv has no .* order, where its argument is complex"),
        (lambda x: special.hyp2f1(1, x, 3, 0.5), "hyp2f1 has no .* for its parameter b"),
        (lambda x: special.eval_legendre(x, 0.5), "eval_legendre has no .* for its degree"),
        (lambda x: special.ive(1, 1j * x).real, "ive with complex numbers"),
        (lambda x: special.elliprj(1, 2, 3, -x), "elliprj with a p that is negative"),
        (lambda x: special.gammaincinv(1e12 * x, 0.5), "gammaincinv with a shape"),
        (lambda x: special.mathieu_a(1, x), "mathieu_a has no differentiation rule"),
    ],
)
def test_refusals_name_the_function_and_the_line(f, cause):
    with pytest.raises(pjd.DifferentiationError, match=rf"(?s){cause}.*test_compiled_functions"):
        pjd.grad(f)(1.5)


def test_an_order_needs_no_rule_unless_its_gradient_is_needed():
    slope = pjd.jit(pjd.grad(lambda x, v: special.iv(v, x)))
    for v in 0.5, 1.5:
        assert np.isclose(slope(2.0, v), special.ivp(v, 2.0))
    stopped = pjd.grad(lambda x: special.iv(pjd.stop_gradient(x), x))
    assert np.isclose(stopped(2.0), special.ivp(2.0, 2.0))
    assert pjd.grad(lambda x: x if special.iv(x, 2.0) > 0 else -x)(1.5) == 1


def test_errors_are_scipys():
    with pytest.raises(ValueError, match="could not be broadcast"):
        pjd.grad(lambda x: special.jv(np.ones(2), x).sum())(X)
    with pytest.raises(TypeError, match="not supported for the input types"):
        pjd.grad(lambda x: special.jv(1j, x).real)(1.0)
    compiled = pjd.jit(lambda x: special.k0(x))
    compiled(1.0)
    with special.errstate(singular="raise"), pytest.raises(special.SpecialFunctionError):
        compiled(0.0)


@pytest.mark.filterwarnings("ignore:.*is traced anew or runs uncompiled")
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("count", [1, 300])
@pytest.mark.parametrize(("f", "bad"), [(special.k0, 0), (special.gammaln, 0), (special.k1, 900)])
def test_a_caught_error_is_not_frozen(f, bad, count, is_inside):
    def guarded(x):
        try:
            with special.errstate(all="raise") if is_inside else contextlib.nullcontext():
                total = 0.0
                for _ in range(count):
                    total += f(x)
                return total
        except special.SpecialFunctionError:
            return -x - 1

    compiled = pjd.jit(guarded)
    compiled(1.5)
    with contextlib.nullcontext() if is_inside else special.errstate(all="raise"):
        for x in 1.5, float(bad), 2.5:
            assert compiled(x) == pytest.approx(guarded(x))
        assert guarded(float(bad)) == -bad - 1


@pytest.mark.parametrize("f", [special.inv_boxcox, special.inv_boxcox1p])
def test_the_inverse_box_cox_at_the_end_of_its_range(f, mode):
    assert mode(pjd.grad(f))(-1.0, 1.0) == 1
    assert mode(pjd.grad(f))(-2.0, 0.5) == 0
    assert mode(pjd.grad(pjd.grad(f)))(-2.0, 0.5) == 0.5  # of (1 + y / 2) ** 2


def sample(x):
    """`tests/data/program-v3.pjd` is this function's value and gradient."""
    return np.sum(special.jv(np.array([0.0, 1.0, 2.5]), x) + special.airy(x)[0])


def assert_is_the_sample(program):
    x = X + 1
    value, gradient = program(x)
    assert np.isclose(value, sample(x))
    np.testing.assert_allclose(gradient, special.jvp([0, 1, 2.5], x) + special.airy(x)[1])


def test_the_sample_of_version_3():
    assert_is_the_sample(pjd.load(ROOT / "tests" / "data" / "program-v3.pjd"))


def test_saved_programs(tmp_path):
    path = tmp_path / "program.pjd"
    pjd.trace(pjd.grad(series), 1.0).save(path)
    assert path.read_bytes()[8] == 3
    assert np.isclose(pjd.load(path)(1.5), pjd.grad(series)(1.5))
    pjd.trace(pjd.value_and_grad(sample), X).save(path)
    assert_is_the_sample(pjd.load(path))
    document, data = container.read(path)
    statement = next(s for s in document["program"]["statements"] if s[0] == "special")
    statement[2][0]["ufunc"] = "seterr"
    container.write(path, document, container.inflate(data, 1000))
    with pytest.raises(pjd.DifferentiationError, match="seterr, which is not known"):
        pjd.load(path)(X)


def test_a_damaged_program_cannot_write_into_its_argument(tmp_path):
    path, x = tmp_path / "program.pjd", np.array([0.3, 1.0])
    pjd.trace(lambda x: special.jv(x, x), x).save(path)
    document, data = container.read(path)
    statement = next(s for s in document["program"]["statements"] if s[0] == "special")
    statement[2][0]["ufunc"] = "sici"
    container.write(path, document, container.inflate(data, 1000))
    with pytest.raises(ValueError, match="wrong number of operands"):
        pjd.load(path)(x)
    assert x.tolist() == [0.3, 1.0]
