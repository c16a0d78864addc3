"""The compiled steppers of `solve_ivp`, against SciPy's values and closed forms."""

import math

import numpy as np
import pytest
from scipy import integrate, linalg, optimize, sparse
from scipy.integrate import quad, solve_ivp
from solver_checks import check, close, differences

import pyjdiff as pjd
from pyjdiff._ext.scipy.ode import screening, smooth, values
from pyjdiff._ext.scipy.ode.native import solver
from pyjdiff._transforms.solvers import jumps

TIGHT = {"rtol": 1e-9, "atol": 1e-12}
EXPLICIT = ["RK23", "RK45", "DOP853"]


@pytest.fixture
def compiled_only(monkeypatch):
    """Inside a trace, SciPy may start a solve but not take a step."""

    def forbid():
        monkeypatch.setattr(integrate.OdeSolver, "step", lambda _: pytest.fail("SciPy steps"))

    return forbid


def van_der_pol(t, y, mu):
    return [y[1], mu * (1 - y[0] ** 2) * y[1] - y[0] + np.sin(t)]


@pytest.mark.parametrize("method", EXPLICIT)
def test_values_are_scipys_to_rounding(method, compiled_only):
    def f(mu, span, **options):
        found = solve_ivp(van_der_pol, span, [2.0, 0.0], method, args=(mu,), **options)
        between = found.sol([1.7, 0.2]) if found.sol else np.ones(1)
        return np.array(found.t), np.array(found.y), between, found.nfev

    cases = [
        ((0, 9), {}),
        ((0, 9), {"t_eval": [0, 0.1, 0.11, 4, 9], "rtol": 1e-7, "atol": [1e-9, 1e-3]}),
        ((2, 0), {"t_eval": [1.5, 0.5], "first_step": 1.5}),
        ((0, 9), {"max_step": 0.01, "dense_output": True}),
    ]
    expected = [f(1.5, span, **options) for span, options in cases]
    compiled_only()
    for (span, options), (*arrays, count) in zip(cases, expected):
        *found, nfev = pjd.jit(lambda mu, span=span, options=options: f(mu, span, **options))(1.5)
        assert nfev == count
        # The error estimate of a very short step is mostly rounding, which moves the later steps.
        for ours, scipys, tolerance in zip(found, arrays, (1e-5, 1e-5, 1e-9)):
            close(ours, scipys, 1e-10 if "t_eval" in options else tolerance)


def test_radau_takes_scipys_steps(compiled_only):
    def f(mu):
        jac = lambda t, y, mu: [[0, 1], [-2 * mu * y[0] * y[1] - 1, mu * (1 - y[0] ** 2)]]
        options = {"args": (mu,), "jac": jac, "t_eval": [1, 40, 100], "rtol": 1e-5}
        found = solve_ivp(van_der_pol, (0, 100), [2.0, 0.0], "Radau", **options)
        return found.y, (found.nfev, found.nlu)

    states, counts = f(100.0)
    compiled_only()
    found, found_counts = pjd.jit(f)(100.0)
    assert found_counts == counts
    close(found, states, 1e-8)


@pytest.mark.parametrize(("method", "sign"), [("RK45", 1), ("Radau", -1)])
def test_many_values_take_the_adjoint_and_other_derivatives_agree(method, sign, compiled_only):
    times, start = sign * np.array([0, 0.4, 1.5]), np.array([1.0, -2.0])

    def f(p):
        slope = lambda t, y: p[:4].reshape(2, 2) @ y
        return solve_ivp(slope, times[[0, -1]], p[4] * start, method, times, **TIGHT).y.T

    compiled_only()
    exact = lambda p: np.array([linalg.expm(t * p[:4].reshape(2, 2)) @ start * p[4] for t in times])
    p = np.array([-0.3, 1.0, -0.8, 0.2, 0.7])
    check(f, p, exact, order=2 if method == "RK45" else 1)
    close(pjd.jacobian(lambda p: f(p)[-1])(p), differences(lambda p: exact(p)[-1], p), 1e-7)


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_the_adjoint_of_a_solution_at_rest(method, compiled_only):
    def f(p):
        slope = lambda t, y: [y[1], -100 * np.sin(y[0]) + np.sum(p)]
        return solve_ivp(slope, (0, 2), [0, 0], method, rtol=1e-6, atol=1e-9).y[0, -1]

    compiled_only()
    close(pjd.grad(f)(np.zeros(6)), np.full(6, (1 - np.cos(20)) / 100), 1e-4)


def test_the_adjoint_reads_a_stiff_state_between_long_steps():
    """The state follows `sin(t)` closely whatever the steps, but a step's curve may not."""

    def f(p):
        slope = lambda t, y: [-1e6 * (y[0] - np.sin(t)), -p.sum() * y[0] ** 2 * y[1]]
        return solve_ivp(slope, (0, 9), [0, 1], "Radau", rtol=1e-6, atol=1e-9).y[1, -1]

    close(pjd.grad(f)(np.zeros(6)), np.full(6, np.sin(18) / 4 - 4.5), 1e-5)


def test_a_stepper_that_is_compiled_for_its_slope_agrees(monkeypatch):
    def loss(p):
        slope = lambda t, y: np.tanh(p[:9].reshape(3, 3) @ y)[[2, 0, 1]] - p[9] * y
        return np.sum(solve_ivp(slope, (0, 3), [1, 0, -1], t_eval=[1, 3], **TIGHT).y ** 2)

    p, both = np.cos(np.arange(10.0)), pjd.jit(pjd.value_and_grad(loss))
    both(p)
    general, blueprints, load = both(p), [], solver._load
    monkeypatch.setattr(solver, "SPECIALISED_AFTER", 0)
    monkeypatch.setattr(solver, "_load", lambda b: blueprints.append(b) or load(b))
    value, gradient = both(p)
    assert len(blueprints) == 2 and all(b.constants for b in blueprints)
    close(value, loss(p), 1e-13)
    close(gradient, general[1], 1e-11)
    close(gradient, differences(loss, p), 1e-6)


def test_a_smooth_slope_is_not_surveyed(monkeypatch):
    monkeypatch.setattr(jumps.Slope, "survey", lambda *_: pytest.fail("it has been surveyed"))
    slope = lambda t, y, p: np.maximum(p * np.exp(-y), 0) / (1 + np.sin(t) ** 2) ** 0.5
    f = lambda p: solve_ivp(slope, (0, 2), [0.0], args=(p,), **TIGHT).y[0, -1]
    total = quad(lambda t: (1 + np.sin(t) ** 2) ** -0.5, 0, 2)[0]
    close(pjd.grad(f)(0.7), total / (1 + 0.7 * total), 1e-7)


@pytest.mark.parametrize(
    "rough",
    [
        lambda x: np.exp(-((30 * x) ** 2)),
        lambda x: 1 / (1e-4 + x * x),
        lambda x: np.log1p((90 * x) ** 2),
        lambda x: np.tanh(np.concatenate([50 * x, np.zeros(1)]) @ np.ones(2)),
        lambda x: 1 / (1 + (1 + x) ** 90),
        lambda x: np.where(x > 0, 1.0, x),
        lambda x: np.minimum(-x, 0),
        lambda x: abs(np.sin(x)),
    ],
)
def test_only_the_step_that_holds_a_feature_is_in_doubt(rough, monkeypatch):
    found, screen = [], screening.doubtful_steps

    def noted(slope, shared, *_):
        points = np.array([[0, -0.3], [1, 0.2], [2, 0.2 + 1e-6]])
        found.append(screen(slope, shared, points, np.zeros((2, 1))).tolist())
        return np.zeros(1, bool)

    monkeypatch.setattr(smooth, "doubtful_steps", noted)
    pjd.grad(lambda p: solve_ivp(lambda t, y: p * rough(y), (0, 1e-3), [0.2]).y[0, -1])(1.0)
    assert found[0] == [True, False]


@pytest.mark.parametrize("count", [1, 5])
def test_a_pulse_on_a_background_is_met_even_if_it_has_no_height(count):
    def left(doses, time):
        flow = lambda t, y: doses * (0.01 + np.exp(-4 * (t - time) ** 2)) - 0.005 * y
        return solve_ivp(flow, (0, 100), np.zeros(count)).y[:, -1].sum()

    slope = pjd.jit(pjd.grad(left))
    for dose, time in ((0.0, 5.0), (1.0, 5.0), (0.0, 8.0)):
        pulse = math.sqrt(math.pi) / 2 * math.exp(-0.005 * (100 - time))
        close(slope(np.full(count, dose), time)[0], pulse + 2 * (1 - math.exp(-0.5)), 1e-2)


def test_the_adjoint_reads_small_changes_of_a_large_state():
    def f(rates):
        slope = lambda t, y: 0.02 * np.cos(t) - rates * (y - 300)
        return solve_ivp(slope, (0, 20), np.full(5, 300.0)).y[:, -1].sum()

    exact = lambda k: np.sum(0.02 * (k * (np.cos(20) - np.exp(-20 * k)) + np.sin(20)) / (1 + k * k))
    rates = np.linspace(0.2, 1, 5)
    close(pjd.grad(f)(rates), differences(exact, rates), 1e-2)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA", "odeint"])
def test_a_stiff_state_at_a_differentiated_time(method):
    def f(time):
        slope = lambda t, y: -1e6 * (y - np.cos(t))
        if method == "odeint":
            return integrate.odeint(slope, 1.0, [0, time, 3], tfirst=True)[1, 0]
        return solve_ivp(slope, (0, 3), [1.0], method, [time], rtol=1e-6, max_step=0.3).y[0, 0]

    compiled = pjd.jit(f)
    compiled(1.3)
    for transformed in (pjd.grad(f), pjd.grad(compiled)):
        close(transformed(1.3), -math.sin(1.3), 5e-3)


def test_each_element_of_an_adjoint_gradient_is_resolved():
    def f(p, **options):
        slope = lambda t, y: -p[0] * (y - 300) + p[1] * np.sin(p[2] * t + p[3]) + p[4]
        return solve_ivp(slope, (0, 10), [280.0, 280.0], **options).y[0, -1]

    p = np.array([1.5, 0.1, 5, 0.2, 0])
    expected = differences(lambda p: f(p, method="DOP853", rtol=1e-13), p)
    np.testing.assert_allclose(pjd.grad(f)(p), expected, 1e-2)


@pytest.mark.parametrize("options", [{}, {"rtol": 1e-6, "atol": 1e-9}])
def test_a_gradient_does_not_depend_on_the_call_before(options, monkeypatch):
    def f(p, **options):
        slope = lambda t, y: -p[0] * (y - p[4]) + p[1] * np.sin(p[2] * t + p[3])
        return solve_ivp(slope, (0, 10), [p[4] - 1, 0], **options).y[0, -1]

    monkeypatch.setattr(solver, "SPECIALISED_AFTER", math.inf)  # which may change the rounding
    gradient, found = pjd.jit(pjd.grad(lambda p: f(p, **options))), {}
    easy, hard = (0.3, 1, 1, 0.2, 2), (1.5, 0.1, 5, 0.2, 300)
    middling = 1.5, 0.1, 5, 0.2, 10
    for p in easy, easy, hard, hard, middling, middling, hard, easy, middling:
        result = gradient(np.array(p))
        np.testing.assert_array_equal(result, found.setdefault(p, result))
    for p, result in found.items():
        expected = differences(lambda p: f(p, method="DOP853", rtol=1e-13, atol=1e-13), np.array(p))
        np.testing.assert_allclose(result, expected, 1e-2)


def test_infusion_stop_time(mode):
    def level(stop):
        flow = lambda t, y: (3.0 if t < stop else 0.0) - y
        return solve_ivp(flow, (0, 2), [0.0], **TIGHT).y[0, -1]

    close(mode(pjd.grad(level))(0.7), 3 * math.exp(0.7 - 2), 1e-6)


def test_a_jump_that_moves_among_many_values():
    def level(stops):
        return (
            solve_ivp(lambda t, y: 3 * (t < stops) - y, (0, 2), np.zeros(5), **TIGHT).y[:, -1].sum()
        )

    stops = np.linspace(0.3, 1.5, 5)
    close(pjd.grad(level)(stops), 3 * np.exp(stops - 2), 1e-6)


FLIP = np.array([[0.0, 1.0], [1.0, 0.0]])


@pytest.mark.parametrize("method", [*EXPLICIT, "BDF"])
def test_two_level_atom(method):
    def f(drive, **options):
        turn = lambda t, psi: -1j * drive * (FLIP @ psi)
        return solve_ivp(turn, (0, 1), [1 + 0j, 0j], method, **options).y[:, -1]

    excited = lambda drive: abs(f(drive, rtol=1e-8, atol=[1e-10, 1e-11])[1]) ** 2
    close(pjd.grad(excited)(0.6), math.sin(1.2), 1e-6)
    close(pjd.jit(f)(6.0), f(6.0), 1e-6 if method == "BDF" else 1e-12)


def test_complex_starts_and_parameters():
    def f(p):
        rate = p[0] * 1j - p[1]
        found = solve_ivp(lambda t, y: rate * y, (0, 2), [p[2] + 1j], dense_output=True, **TIGHT)
        return found.sol([0.5, 2])[0].real + found.y[0, -1].imag

    def exact(p):
        y = (p[2] + 1j) * np.exp((p[0] * 1j - p[1]) * np.array([0.5, 2]))
        return y.real + y[1].imag

    check(f, [1.3, 0.4, 0.7], exact)


def test_an_integral_over_a_dense_output_solves_once(monkeypatch):
    def area(k):
        found = solve_ivp(lambda t, y: -k * y, (0, 3), [1.0], dense_output=True, **TIGHT)
        return quad(lambda t: found.sol(t)[0], 0, 3)[0]

    slope, solves, march = pjd.jit(pjd.grad(area)), [], values.march
    slope(1.0)
    for module in (values, smooth):
        monkeypatch.setattr(module, "march", lambda *a, **k: solves.append(1) or march(*a, **k))
    close(slope(2.0), (7 * math.exp(-6) - 1) / 4, 1e-7)
    assert 2 <= len(solves) <= 5


@pytest.mark.parametrize(("method", "size"), [("Radau", 10_000), ("BDF", 2000)])
def test_a_large_stiff_system(method, size):
    mode = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    decay = 2 * (1 - np.cos(np.pi / (size + 1))) * size**2 / 10

    def f(p):
        slope = lambda t, u: size**2 / 10 * p[0] * np.diff(u, 2, prepend=0, append=0) - p[1:] * u
        return solve_ivp(slope, (0, 1), mode, method, rtol=1e-5, atol=1e-8).y[:, -1] @ mode

    gradient = pjd.grad(f)(np.append(0.8, np.zeros(size))) * np.exp(0.8 * decay)
    close(gradient[0], -decay * (mode @ mode), 1e-4)
    close(gradient[1:], -(mode**2), 1e-4)


def test_a_large_stiff_system_with_a_jump_that_moves():
    size = 120
    mode = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    decay = 2000 * (1 - np.cos(np.pi / (size + 1)))

    def f(stop, start):
        slope = lambda t, u: 1000 * np.diff(u, 2, prepend=0, append=0) + mode * (t < stop)
        return solve_ivp(slope, (0, 1), start, "BDF", rtol=1e-5).y[:, -1] @ mode

    expected = np.exp(-0.6 * decay) * (mode @ mode)
    close(pjd.grad(f)(0.4, mode), expected, 1e-3)
    by_stop, by_start = pjd.grad(f, (0, 1))(0.4, mode)  # by the adjoint equation
    close(by_stop, expected, 1e-3)
    close(by_start, np.exp(-decay) * mode, 1e-3)


def test_a_stiff_system_with_a_sparse_matrix_that_fills_in(compiled_only):
    line = sparse.diags_array([1.0, -2.0, 0.5], offsets=[-1, 0, 1], shape=(12, 12))
    grid, start = sparse.csr_array(200 * sparse.kronsum(line, line)), np.cos(np.arange(144)) + 1

    def f(p, start):
        options = {"method": "Radau", "rtol": 1e-7, "atol": 1e-9}
        return solve_ivp(lambda t, u: p * (grid @ u), (0, 0.02), start, **options).y[:, -1].sum()

    weights = linalg.expm(0.02 * grid.toarray()).sum(axis=0)
    compiled_only()
    close(pjd.grad(f)(1.0, start), 0.02 * weights @ (grid @ start), 1e-6)
    close(pjd.grad(f, 1)(1.0, start), weights, 1e-6)


@pytest.mark.parametrize(
    "options", [{"t_eval": [0.5, 0.2]}, {"t_eval": [2]}, {"first_step": 2}, {"atol": -1}]
)
def test_what_scipy_rejects_is_rejected(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        pjd.grad(lambda p: solve_ivp(lambda t, y: -p * y, (0, 1), [1.0], **options).y[0, -1])(1.0)


def follower(height, stiffness=1e6):
    """With this `stiffness`, it is `height * cos(t)` after the first instant."""
    slope = lambda t, y: -stiffness * (y - height * np.cos(t)) - height * np.sin(t)
    found = solve_ivp(slope, (0, 3), [height], "Radau", dense_output=True, rtol=1e-6, atol=1e-9)
    return lambda t: found.sol(t)[0]


def test_a_stiff_solution_in_a_solver_has_only_one_derivative_in_time():
    def root(height, stiffness=1e6):
        curve = follower(height, stiffness)
        return optimize.brentq(lambda t: curve(t) - 0.3, 0.5, 2.5)

    def peak(height, stiffness=1e6):
        curve = follower(height, stiffness)
        return optimize.minimize_scalar(lambda t: -curve(t) - 0.6 * t, bounds=(0.2, 1.4)).x

    def area(height):
        curve = follower(height)
        return quad(lambda t: curve(t + height if t > 1.2 else t), 0.5, 1.5)[0]

    second = lambda f: pjd.grad(pjd.grad(f))
    close(pjd.grad(root)(1.0), 0.3 / 0.91**0.5, 5e-3)
    for refused in (second(root), pjd.grad(peak), second(area)):
        with pytest.raises(pjd.DifferentiationError, match="only a first derivative"):
            refused(1.0)
    close(second(root)(1.0, 1.0), -0.3 * 1.91 / 0.91**1.5, 1e-4)
    close(pjd.grad(peak)(1.0, 1.0), -0.75, 1e-4)


def test_an_integral_of_a_stiff_solution_has_a_second_derivative():
    def area(end):
        slope = lambda t, y: -1e6 * (y - np.cos(t)) + 0 * end
        found = solve_ivp(slope, (0, 3), [1.0], "Radau", dense_output=True, rtol=1e-6, atol=1e-9)
        return quad(lambda t: found.sol(t)[0], 0.5, end)[0]

    close(pjd.grad(pjd.grad(area))(1.3), -math.sin(1.3), 5e-3)
