"""Complex numbers: values against NumPy, gradients against finite differences and mathematics."""

import cmath
import math

import complex_expressions as table
import complex_rules
import numpy as np
import pytest
import scipy.special
from complex_expressions import function_of, lines, loss_of, points
from helpers import assert_differentiates, assert_same, executables, finite_differences

import pyjdiff as pjd
from pyjdiff._numpy import handlers

Z, OTHER = points()[:, :3]
X = Z.real.copy()


def assert_slope(loss, gradient, z):
    """Along one random direction, which any wrong element would spoil."""
    direction = np.resize(points(1)[0], z.shape) * 1e-6
    expected = (loss(z + direction) - loss(z - direction)) / 2e-6
    assert np.vdot(gradient, direction).real / 1e-6 == pytest.approx(expected, rel=1e-6, abs=1e-6)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(("expression", "fft"), table.EXPRESSIONS)
def test_declared_functions(expression, fft):
    f = function_of(expression, fft)
    loss = loss_of(f)
    compiled = pjd.jit(lambda z: (f(z), pjd.grad(loss)(z)))
    for z in points():
        value, gradient = compiled(z)
        assert_same(value, f(z), rtol=1e-11)
        assert_slope(loss, gradient, z)
    assert len(executables(compiled)) == 1


def test_every_declared_function_is_tested():
    tested = table.called_in(" ".join(expression for expression, _ in table.EXPRESSIONS))
    tested |= complex_rules.NAMES
    tested |= {*vars(scipy.special), *vars(scipy.special._ufuncs)}  # by test_special_derivatives.py
    for load in handlers.HANDLER_LOADERS:
        load()
    declared = {f.__name__ for f in (*handlers.COMPLEX_SAFE, *handlers.COMPLEX_HANDLERS)}
    # The first is np.r_, and the others serve NumPy's own code for einsum and unique.
    assert declared <= tested | {"join", "c_einsum", "_unique_hash"}


def test_an_undeclared_handler_is_not_given_complex_numbers(monkeypatch, mode):
    monkeypatch.setattr(handlers, "COMPLEX_SAFE", handlers.COMPLEX_SAFE - {np.vdot, np.full})
    for f, cause in (
        (lambda x: abs(np.vdot(x * 1j, x)), "vdot with complex numbers"),
        (lambda x: abs(np.vdot([1j, 2, 3], x)), "vdot with complex numbers"),
        (lambda x: abs(np.full((), x[0], complex)), "full with a complex result"),
    ):
        with pytest.raises(pjd.DifferentiationError, match=cause):
            mode(pjd.grad(f))(X)


@pytest.mark.parametrize("expression", [*lines(table.LINALG)[:9], lines(table.TRANSFORMS)[1]])
def test_factorisations_without_jit_and_to_second_order(expression):
    loss, (z, other) = loss_of(function_of(expression)), points()
    gradient = pjd.jit(pjd.grad(loss))
    assert_same(pjd.grad(loss)(z), gradient(z), rtol=1e-10)
    curvature = pjd.jit(lambda z: pjd.jvp(pjd.grad(loss), (z,), (other,))[1])(z)
    expected = (gradient(z + 1e-6 * other) - gradient(z - 1e-6 * other)) / 2e-6
    assert_same(curvature, expected, rtol=1e-6)


def test_complex64(mode):
    f = function_of(
        "np.exp(m) @ v / s, F.irfft(m), la.eigh(a), la.solve(a, v), abs(m) ** 2, m.sum()"
    )
    z = points()[0].astype(np.complex64)
    assert_same(mode(f)(z), f(z), rtol=1e-5)
    expected = finite_differences(loss_of(f), z).astype(np.complex64)
    assert_same(mode(pjd.grad(loss_of(f)))(z), expected, rtol=1e-4)


UNARY = """sqrt exp expm1 log log1p log2 log10 sin cos tan sinh cosh tanh arcsin arccos arctan
arcsinh arccosh arctanh absolute sign rint negative"""
BINARY = "add subtract multiply divide power maximum minimum less less_equal equal not_equal"


def all_ufuncs(a, b):
    results = {name: getattr(np, name)(a) for name in UNARY.split()}
    return results | {name: getattr(np, name)(a[..., None], b) for name in BINARY.split()}


def test_ufuncs_to_second_order():
    loss = loss_of(lambda z: all_ufuncs(z[:2], z[2:]))
    gradient = assert_differentiates(loss, Z, OTHER)
    expected = (gradient(Z + 1e-6 * OTHER)[1] - gradient(Z - 1e-6 * OTHER)[1]) / 2e-6
    assert_same(pjd.jvp(pjd.grad(loss), (Z,), (OTHER,))[1], expected, rtol=1e-6)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_branch_cuts_and_special_values_are_numpys():
    parts = [0.0, -0.0, 0.5, 1.0, -1.0, 2.0, -2.0, 1e-200, 800.0, np.inf, -np.inf, np.nan]
    z = np.array([complex(a, b) for a in parts for b in parts])
    actual, expected = pjd.jit(all_ufuncs)(z, z), all_ufuncs(z, z)
    for name, values in expected.items():
        # C leaves open some parts of results that are not finite, and much of such powers.
        is_settled = np.isfinite(values) | (name in BINARY.split()) | (abs(z) < 9)
        compared = ...
        if name == "power":
            compared = (
                (abs(z[:, None]) < 9) & (abs(z) < 9) & (np.isfinite(values) | (z == 0)[:, None])
            )
        for test in (np.isinf, np.isfinite):
            np.testing.assert_array_equal(
                test(actual[name])[compared], test(values)[compared], name
            )
        for part in (np.real, np.imag):
            ours, numpys = [
                part(np.where(is_settled, y, 0))[compared] for y in (actual[name], values)
            ]
            np.testing.assert_allclose(ours, numpys, 1e-12, 1e-13, err_msg=name)


@pytest.mark.parametrize("side", [0.0, -0.0])
def test_gradients_along_a_branch_cut(side):
    def f(x):
        z, turned = complex(x[0], side), complex(side, x[0])
        of_reals = [np.sqrt, np.log, np.arcsin, np.arccos, np.arccosh, np.arctanh]
        return [g(z) for g in of_reals], np.arcsinh(turned), np.arctan(turned), z**0.3

    assert_differentiates(loss_of(f), np.array([-2.0]), np.array([3.0]))


def test_the_convention(mode):
    assert_same(mode(pjd.grad(lambda z: z.real + 2 * z.imag))(3 + 4j), 1 + 2j)
    assert_same(mode(pjd.grad(abs))(np.complex128(3 + 4j)), np.complex128(0.6 + 0.8j))
    assert_same(mode(pjd.grad(abs))(0j), 0j)
    assert_same(mode(lambda z, c: pjd.vjp(np.exp, z)[1](c))(Z, OTHER), (np.exp(Z).conj() * OTHER,))
    assert_same(mode(lambda z, t: pjd.jvp(np.exp, (z,), (t,))[1])(Z, OTHER), np.exp(Z) * OTHER)
    assert_same(mode(lambda z, t: pjd.jvp(np.conj, (z,), (t,))[1])(Z, OTHER), OTHER.conj())
    gradients = mode(pjd.vmap(pjd.grad(lambda p: abs(p["z"] * p["x"]) ** 2)))({"z": Z, "x": X})
    assert_same(gradients, {"z": 2 * X**2 * Z, "x": 2 * X * abs(Z) ** 2})


def test_intensity_has_curvature_at_zero(mode):
    hessian = mode(pjd.hessian(lambda x: np.abs(x[0] + 2j * x[1]) ** 2))(np.zeros(2))
    assert_same(hessian, np.diag([2.0, 8.0]))


@pytest.mark.parametrize("rows", [1, 5])  # reverse mode, and forward
def test_jacobians(rows, mode):
    a = points()[0, : 3 * rows].reshape(rows, 3)
    assert_same(mode(pjd.jacobian(lambda x: a @ x))(X), a)
    assert_same(mode(pjd.jacobian(lambda z: (a @ z).real))(Z), a.conj())
    mixed = mode(pjd.jacobian(lambda x: (a @ x, x[0])))(X)
    assert_same(mixed, (a, np.eye(3)[0]))


def test_what_has_no_single_derivative_is_a_type_error():
    for transformed, cause in (
        (pjd.grad(np.sum), "needs a real result"),
        (pjd.jacobian(np.exp), "complex function of complex numbers"),
        (pjd.hessian(np.linalg.norm), "complex function of complex numbers"),
    ):
        with pytest.raises(TypeError, match=cause):
            transformed(Z)
    with pytest.raises(ValueError, match="real numbers"):
        pjd.vjp(np.abs, Z)[1](Z)


def test_check_grads_looks_at_both_parts():
    pjd.check_grads(lambda z, s: np.exp(z) * s.conjugate(), (Z, 1 + 2j), order=2)
    with pytest.raises(AssertionError, match=r"args\[0\]\[.\]\.imag"):
        pjd.check_grads(lambda z: z.real + pjd.stop_gradient(z.imag), (Z,))
    with pytest.raises(AssertionError, match="wrong"):
        pjd.check_grads(lambda x: x + 1j * pjd.stop_gradient(x), (X,))


@pytest.mark.filterwarnings("error")
def test_ravel():
    flat, unravel = pjd.tree.ravel({"x": X, "z": Z})
    assert_same(flat, np.concatenate([X, Z]))
    assert_same(unravel(flat), {"x": X, "z": Z})


def parts_of_a_traced_array(x):
    z = x * (1 + 2j)
    real, tail = z.real, z[1:].imag
    z.real *= 2
    z.imag[0] = x[1] ** 2
    z[2] *= z[0]
    np.add.at(z.imag, [1, 1], x[:2])
    tail[::-1] += x[1:]
    w = z.copy()
    w.imag = real
    return z, real, tail, w


def parts_of_a_plain_array(x):
    z = np.full((2, 3), 1 + 2j)
    imag = z.T.imag
    z.real[0] = x
    imag[1:, 1] = x[:2] ** 2
    z[1, 0] = x[0] * 3j
    z.imag *= x
    z.real = z.real[::-1] + 1
    fresh, looped = np.empty(3, complex), np.ones(3, complex)
    fresh.real, fresh.imag = x, [x[1], 2, x[0]]
    for i, item in enumerate(looped):
        looped[(i + 1) % 3] = item * fresh[i]
    return z, imag, looped


def python_numbers(x):
    z = complex(x[0], x[1]) * (1 - 2j) + complex(x[2]) / complex(imag=x[0], real=2)
    w = complex(z, z.conjugate()) ** 2 + (x[0] * 1j).item()
    radius, angle = cmath.polar(w)
    assert isinstance(z, complex) and cmath.isfinite(z) and z
    functions = cmath.exp, cmath.sqrt, cmath.log, cmath.acosh, cmath.phase, abs
    return [f(z) for f in functions], cmath.rect(angle, radius), cmath.log(x[0], z), w.imag


@pytest.mark.parametrize("f", [parts_of_a_traced_array, parts_of_a_plain_array, python_numbers])
def test_programs(f):
    compiled = pjd.jit(f)
    for x in (X, OTHER.real.copy()):
        assert_same(compiled(x), f(x))
    assert_differentiates(loss_of(f), X, OTHER.real.copy())


def test_control_flow():
    def f(z):
        last, states = pjd.scan(lambda c, row: (np.sin(c * row) + c.conj() / 3, c * 1j), z[0], z)
        chosen = pjd.cond(z[0].real > 0, np.exp, np.conj, last)
        _, grown = pjd.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * z), (0, z))
        return states, pjd.checkpoint(np.square)(chosen), grown

    assert_differentiates(loss_of(f), Z, -Z)


def test_a_python_power_changes_type_with_its_base():
    compiled = pjd.jit(lambda x: x**0.5)
    for x in (-4.0, 4.0, -9.0):
        assert_same(compiled(x), x**0.5)


def test_dropping_the_imaginary_part_warns_or_raises_as_in_numpy(mode):
    def stored(z, convert=lambda s: s):
        x = np.zeros(2)
        x[0] = convert(z[0])
        return x[0]

    for f in (stored, lambda z: z.astype(float)[0], lambda z: math.fabs(z[0] + 9)):
        with pytest.warns(np.exceptions.ComplexWarning):
            assert_same(mode(pjd.grad(f))(Z), np.array([1, 0, 0], complex))
    for f in (lambda z: stored(z, complex), lambda z: np.add(z, 1, out=abs(z))[0]):
        with pytest.raises(TypeError):
            mode(pjd.grad(f))(Z)


def test_unseen_access_to_a_complex_array_is_refused(mode):
    def read(x):
        z = np.zeros(3, complex)
        view = memoryview(z)
        z.imag[0] = x[0]
        return np.sum(abs(x * np.frombuffer(bytes(view), complex)))

    def reinterpreted(x):
        z = np.zeros(3, complex)
        z.view(float)[:3] = x
        return abs(z[0])

    for f in (read, reinterpreted):
        with pytest.raises(pjd.DifferentiationError):
            mode(pjd.grad(f))(X)


def long_loops(x):
    z = np.exp(x) * (1 + 2j) * x
    return np.sum((z * z.conj() + z)[1:] * z[:-1], 0), np.max(z[::2], 1)


@pytest.mark.parametrize("tier", ["compiled_tier", "threaded"])
def test_long_loops(tier, request, capfd):
    request.getfixturevalue(tier)
    x = np.random.default_rng(0).uniform(-1, 1, (1500, 3))
    assert_same(pjd.jit(long_loops)(x), long_loops(x), rtol=1e-12)
    assert capfd.readouterr().err == ""
