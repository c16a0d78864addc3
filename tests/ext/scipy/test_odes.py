"""`solve_ivp`, `odeint` and `quad`, against closed forms and differences."""

import math

import influenza
import numpy as np
import ode_gradients
import pytest
from helpers import executables
from scipy import integrate, interpolate, linalg, optimize, special
from scipy.integrate import odeint, quad, solve_ivp
from solver_checks import check, close, differences

import pyjdiff as pjd
from pyjdiff._ext.scipy.ode import adapters

TIGHT = {"rtol": 1e-9, "atol": 1e-11}
QUICK = {"method": "DOP853", **TIGHT}
TIMES = np.array([0.4, 1.0, 1.5])


@pytest.fixture(params=["sensitivities", "adjoint"])
def either_rule(request, monkeypatch):
    if request.param == "adjoint":
        monkeypatch.setattr(adapters, "MAX_SENSITIVITIES", 0)


def logistic(t, y, rate, capacity):
    return rate * y * (1 - y / capacity)


def logistic_curve(t, start, rate, capacity):
    return capacity / (1 + (capacity / start - 1) * np.exp(-rate * t))


def test_start_times_arguments_and_closure(either_rule):
    def f(p):
        slope = lambda t, y, rate: logistic(t, y, rate, p[2])
        times = p[3] + p[4] * TIMES
        return solve_ivp(slope, (p[3], 4), [p[0]], t_eval=times, args=(p[1],), **QUICK).y[0]

    check(f, [0.5, 1.3, 2.0, 0.2, 1.1], lambda p: logistic_curve(p[4] * TIMES, *p[:3]))


def matrix(p):
    return np.array([[-p[0], 1, 0], [-p[1], -0.1, p[0]], [0, 0.5, -30 * p[1]]])


def linear_solution(p):
    return np.array([linalg.expm(t * matrix(p)) @ [1, 0, 2] for t in TIMES]).T


@pytest.mark.parametrize("method", ["RK23", "RK45", "Radau", "BDF", "LSODA", integrate.DOP853])
def test_methods(method, either_rule):
    def f(p):
        options = {"method": method, "t_eval": TIMES, "rtol": 1e-6, "atol": 1e-8}
        return solve_ivp(lambda t, y: matrix(p) @ y, (0, 1.5), [1, 0, 2], **options).y

    p = np.array([0.7, 1.2])
    value, gradient = pjd.value_and_grad(lambda p: np.sum(f(p) ** 2))(p)
    close(value, np.sum(f(p) ** 2), 1e-6)
    close(gradient, differences(lambda p: np.sum(linear_solution(p) ** 2), p), 1e-4)


def test_odeint(either_rule):
    def f(p):
        return odeint(lambda y, t, p: matrix(p) @ y, [1, 0, 2], [0, *TIMES], (p,), **TIGHT)[1:].T

    check(f, [0.7, 1.2], linear_solution, order=1 if adapters.MAX_SENSITIVITIES == 0 else 2)


def test_odeint_backwards_with_traced_times():
    f = lambda p: odeint(logistic, p[0], [p[1], 0.5, 0.5, p[2]], (1.3, 2.0), tfirst=True, **TIGHT)
    exact = lambda p: logistic_curve(np.array([[p[1]], [0.5], [0.5], [p[2]]]) - p[1], p[0], 1.3, 2)
    check(f, [0.5, 1.0, -0.3], exact)


def robertson(t, y, k):
    first, second, third = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [third - first, first - second - third, second]


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_robertson(method):
    rates = np.array([0.04, 3e7, 1e4])

    def f(k, method=method, rtol=1e-6):
        options = {"args": (k,), "t_eval": [0.4, 40, 4000], "atol": rtol * np.array([1, 1e-5, 1])}
        y = solve_ivp(robertson, (0, 4000), [1, 0, 0], method, rtol=rtol, **options).y
        return np.log(y[:2])

    reference = lambda k: f(k, "LSODA", 1e-12)
    slopes = pjd.jit(pjd.jacobian(f))
    for k in (rates, 1.5 * rates):
        close(slopes(k) * k, differences(reference, k) * k, 1e-4)
    assert len(executables(slopes)) == 1
    if method == "LSODA":
        loss, exact = (lambda s, g=g: np.sum(g(s * rates)[:, -1]) for g in (f, reference))
        expected = differences(lambda s: differences(exact, s, 1e-2), np.ones(3), 1e-2)
        close(pjd.hessian(loss)(np.ones(3)), expected, 1e-3)


@pytest.mark.parametrize(
    "options", [{"method": "BDF"}, {"method": "LSODA"}, {"method": "LSODA", "lband": 1, "uband": 1}]
)
def test_a_stiff_system_of_many_states(options):
    size = 150
    mode = np.sin(np.pi * np.arange(1, size + 1) / (size + 1))
    decay = 2 * (1 - np.cos(np.pi / (size + 1))) * 2500

    def f(p, start):
        slope = lambda t, u: 2500 * p * np.diff(u, 2, prepend=0, append=0)
        return solve_ivp(slope, (0, 1), start, rtol=1e-6, atol=1e-8, **options).y[:, -1] @ mode

    kept = np.exp(-0.8 * decay)
    close(pjd.grad(f)(0.8, mode), -decay * kept * (mode @ mode), 1e-4)
    close(pjd.grad(f, 1)(0.8, mode), kept * mode, 1e-4)  # by the adjoint equation


def test_the_error_control_sees_the_sensitivities():
    """At rest the state lets the solver take any step, and a large parameter has a tiny effect."""
    slope = lambda t, y, p: [y[1], -100 * y[0] + (p / 1e9 - 1)]
    f = lambda p: solve_ivp(slope, (0, 2), [0, 0], args=(p,), rtol=1e-6, atol=1e-9).y[0, -1]
    close(pjd.grad(f)(1e9), (1 - np.cos(20)) / 100e9, 1e-4)


def test_without_t_eval_the_ends_have_gradients():
    def f(p):
        solution = solve_ivp(
            lambda t, y: [y[1], -(p[0] ** 2) * y[0]], (p[1], -p[2]), [p[0], 0], **QUICK
        )
        assert solution.success and solution.status == 0
        position, _ = y = solution.y
        return np.array([position[-1], y[:, -1][1], y.T[0][0], y[..., -1][0], solution.t[-1]])

    def exact(p):
        angle = p[0] * (p[1] + p[2])
        return p[0] * np.array(
            [np.cos(angle), p[0] * np.sin(angle), 1, np.cos(angle), -p[2] / p[0]]
        )

    check(f, [1.2, 0.3, 0.5], exact, order=1)


@pytest.mark.parametrize("use", [lambda s: np.sum(s.y), lambda s: s.y[0, 1], lambda s: s.t.sum()])
def test_the_steps_themselves_are_only_values(use):
    f = lambda p: use(solve_ivp(lambda t, y: -p * y, (0, 5), [1.0]))
    with pytest.raises(pjd.DifferentiationError, match=r"(?s)test_odes.*Pass t_eval"):
        pjd.grad(f)(0.5)
    compiled = pjd.jit(f)
    for p in (0.5, 3.0):
        close(compiled(p), f(p), 1e-9)


def test_dense_output():
    def f(p):
        options = {"args": (p[0], 2.0), "dense_output": True, "vectorized": True}
        curve = solve_ivp(logistic, (0, 2), [0.5], **options, **QUICK).sol
        return np.append(curve([1.5, p[1], 1.5])[0], curve(p[1] / 2))

    exact = lambda p: logistic_curve(np.array([1.5, p[1], 1.5, p[1] / 2]), 0.5, p[0], 2)
    check(f, [1.3, 0.8], exact, order=1)


class Model:
    rate = 1.0

    def slope(self, t, y):
        out = np.empty(1)
        out[0] = -self.rate * SCALE * math.sqrt(y[0] ** 2)
        return out


SCALE = 1.0


def test_attributes_and_globals_are_read_anew(monkeypatch):
    model = Model()

    def f(rate):
        model.rate = rate
        wrong = lambda t, y: [[5.0 * rate]]
        return solve_ivp(model.slope, (0, 1), [1.0], "LSODA", jac=wrong, **TIGHT).y[0, -1]

    for scale in (1.0, 2.0):
        monkeypatch.setitem(globals(), "SCALE", scale)
        close(pjd.grad(f)(0.5), -scale * np.exp(-0.5 * scale), 1e-7)


def test_branches_on_the_time():
    def f(p):
        def slope(t, y):
            if t < 1:
                return [-p[0] * y[0]]
            return [-max(y[0], 0.0) * (p[1] if t < 2 else 1)]

        return solve_ivp(slope, (0, 3), [1.0], "LSODA", **TIGHT).y[0, -1]

    check(f, [0.5, 0.8], lambda p: np.exp(-p[0] - p[1] - 1))


def test_a_value_that_only_a_late_branch_reads():
    f = lambda p: odeint(lambda y, t: 0.0 if t < 1 else p, 0.0, [0, 3], **TIGHT)[-1, 0]
    close(pjd.grad(f)(0.5), 2.0, 1e-6)


def test_a_fixed_jump_inside_a_loop_has_a_gradient():
    dose = lambda t, p: pjd.scan(lambda u, x: (u + p * (t < x), None), 0.0, TIMES)[0]
    close(pjd.grad(lambda p: quad(dose, 0, 2, (p,), points=TIMES)[0])(0.7), TIMES.sum(), 1e-8)


def test_schedules_daily_data_and_clipping_take_few_paths():
    daily = np.array([1.0, 3.0, 2.0])

    def slope(y, t, p):
        rate = daily[min(int(t), 2)] + sum(max(-1, amount) - amount for amount in [y[0]] * 7)
        for start in np.arange(4) / 2:
            if start < t <= start + 0.25:
                rate += 1
        return p * rate

    f = lambda p: odeint(slope, 0.0, [0, 3], (p,), hmax=0.1, rtol=1e-6, atol=1e-6, mxstep=9999)[
        1, 0
    ]
    close(np.array(pjd.value_and_grad(f)(2.0)), [14, 7], 1e-4)


def test_many_branches_of_an_integrand_are_joined():
    def steps(t, p):
        height = 0.0
        for k in range(12):  # 4,096 paths, which no comparison with a constant rules out
            if p * t > k / 4 + 0.1:
                height += 1
        return height

    # Each step lasts from (k / 4 + 0.1) / p to 2.
    value, slope = pjd.value_and_grad(lambda p: quad(steps, 0, 2, (p,), limit=500)[0])(1.7)
    starts = sum(k / 4 + 0.1 for k in range(12))
    close(np.array([value, slope]), [24 - starts / 1.7, starts / 1.7**2], 1e-5)


def by_break(t, p):
    for stage in [(0.5, 1.0), (p, 4.0), (9.0, 2.0)]:
        if t < stage[0]:
            break
    return stage[1]


def by_name(t, p):
    return {"low": 1.0, "high": 4.0, "late": 2.0}["low" if t < 0.5 else "high" if t < p else "late"]


def by_position(t, p):
    k = 0
    if t >= 0.5:
        k = 1 if t < p else 2
    return {"k0": 1.0, "k1": [0, 4.0][min(k, 1)], "k2": 2.0}[f"k{k}"]


def by_math(t, p):
    return math.exp(math.log(t - 0.5) * 0) * (4.0 if t < p else 2.0) if t > 0.5 else 1


@pytest.mark.parametrize("rate", [by_break, by_name, by_position, by_math])
def test_a_switch_that_moves_however_it_is_written(rate):
    f = lambda p: solve_ivp(lambda t, y: [rate(t, p)], (0, 2), [0.0], **TIGHT).y[0, -1]
    close(np.array(pjd.value_and_grad(f)(1.2)), [0.5 + 4 * 0.7 + 2 * 0.8, 2], 1e-5)


def test_the_report_of_odeint():
    def f(p):
        y, report = odeint(lambda y, t: -p * y, 1.0, [0, 1], full_output=True)
        assert report["message"] == "Integration successful." and report["nst"][0] > 5
        return y[1, 0], report

    close(pjd.grad(lambda p: f(p)[0])(0.5), -np.exp(-0.5), 1e-6)
    with pytest.raises(pjd.DifferentiationError, match="The hu of odeint"):
        pjd.grad(lambda p: f(p)[1]["hu"][0])(0.5)


def test_a_kink_that_moves():
    f = lambda p: solve_ivp(lambda t, y: [max(t - p, 0)], (0, 1), [0.0], **TIGHT).y[0, -1]
    close(pjd.grad(f)(0.3), -0.7, 1e-6)
    close(pjd.hessian(f)(0.3), 1.0, 1e-6)


def test_batches_and_single_precision(mode):
    f = lambda p: solve_ivp(lambda t, y: -p[0] * y, (0, 1), p[1:], **QUICK).y[0, -1]
    batch = np.array([[0.5, 1], [2, 3]], np.float32)
    expected = np.exp(-batch[:, :1]) * np.stack([-batch[:, 1], [1, 1]], 1)
    for transformed in (pjd.vmap(pjd.grad(f)), pjd.grad(lambda b: np.sum(pjd.vmap(f)(b)))):
        gradients = mode(transformed)(batch)
        assert gradients.dtype == np.float32
        close(gradients, expected, 1e-6)
    assert pjd.eval_shape(f, batch[0]).shape == ()


def test_nested_solvers():
    forcing = interpolate.interp1d([0, 2], [0, 2])

    def shooting(p):
        def miss(speed):
            slope = lambda t, y: [y[1], p[0] * forcing(t)]
            return solve_ivp(slope, (0, 1), [0, speed], **QUICK).y[0, -1] - p[1] ** 2

        return optimize.brentq(miss, -9, 9)

    check(shooting, [0.6, 1.2], lambda p: p[1] ** 2 - p[0] / 6, order=1)
    root = lambda c: optimize.brentq(lambda x: x * x - c, 0, 9)
    close(pjd.grad(lambda p: quad(lambda t: root(p * t), 1, 4)[0])(1.0), 7 / 3, 1e-8)


def falls(t, y):
    return y[0] - 0.5


falls.terminal = True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p: solve_ivp(lambda t, y: p * y * y, (0, 3), [1.0]).y[0, -1], "did not converge"),
        (lambda p: odeint(lambda y, t: np.sin(1e5 * p * t), 0.0, [0, 9])[1, 0], "Excess work"),
        (lambda p: solve_ivp(lambda t, y: p / y, (0, 1), [0.0]).y[0, -1], "not finite"),
        (lambda p: solve_ivp(lambda t, y: -p * y, (0, 1), [1.0], events=falls).y[0, -1], "events"),
        (lambda p: solve_ivp(lambda t, y: 1j * p * y, (0, 1), [1j]).y[0, -1].real, "complex"),
        (lambda p: solve_ivp(lambda t, y: special.jv(p, y), (0, 1), [1.0]).y[0, -1], "jv"),
        (lambda p: odeint(lambda y, t: -p * math.log(1 - t), 0.0, [0, 2])[1, 0], "would raise"),
        (lambda p: solve_ivp(lambda t, y: p, (0, 1), [0], dense_output=True).sol(2)[0], "outside"),
        (lambda p: quad(lambda t: p / t, 0, 1)[0], "quad did not converge"),
        (lambda p: quad(lambda t: 1.0 * (t < p / 2) + (t < 0.5), 0, 2)[0], "jumps at 0.5"),
    ],
)
def test_failures_name_their_cause_and_line(f, cause, mode):
    with pytest.raises(pjd.DifferentiationError, match=rf"(?s){cause}.*test_odes.py"):
        mode(pjd.grad(f))(1.0)


def test_a_right_hand_side_with_a_memory_is_refused():
    def f(p):
        tripped = []

        def slope(t, y):
            if not tripped and y[0] > 2:
                tripped.append(True)
            return [0.0 if tripped else p]

        return solve_ivp(slope, (0, 1), [0.0]).y[0, -1]

    with pytest.raises(pjd.DifferentiationError, match="keeps a state"):
        pjd.grad(f)(1.0)


def test_a_memory_without_branches_is_refused():
    def f(p):
        seen = {"peak": 0.0}

        def slope(t, y):
            seen["peak"] = np.maximum(seen["peak"], y[0])
            return [p * np.cos(3 * t) - seen["peak"]]

        return solve_ivp(slope, (0, 1), [0.0]).y[0, -1]

    with pytest.raises(pjd.DifferentiationError, match="keeps a state"):
        pjd.grad(f)(1.0)


def test_a_failure_after_the_trace():
    f = lambda p: solve_ivp(lambda t, y: p * y * y, (0, 1), [1.0], **QUICK)
    slope, succeeds = pjd.jit(pjd.grad(lambda p: f(p).y[0, -1])), pjd.jit(lambda p: f(p).success)
    close(slope(0.5), 4.0, 1e-7)
    with pytest.raises(pjd.DifferentiationError, match="did not converge"):
        slope(2.0)
    close(slope(-1.0), 0.25, 1e-7)
    assert succeeds(0.5) and not succeeds(2.0)


def test_a_solve_of_data_is_left_to_scipy(mode):
    f = lambda p: p * solve_ivp(lambda t, y: -y, (0, 9), [1.0], events=[falls], **TIGHT).t[-1]
    close(mode(pjd.grad(f))(1.0), np.log(2), 1e-7)


def test_quad_in_its_limits_and_parameters():
    f = lambda p: quad(lambda t, c: math.exp(-c * t) * p[3], p[0], p[1], args=(p[2],))[0]
    check(
        f,
        [0.2, 1.5, 0.7, 2.0],
        lambda p: p[3] * (np.exp(-p[2] * p[0]) - np.exp(-p[2] * p[1])) / p[2],
    )


def test_quad_with_singular_and_infinite_ends():
    f = lambda p: quad(lambda t: t ** (p[0] - 1) * np.exp(-p[1] * t), 0, np.inf)[0]
    check(f, [0.9, 1.5], lambda p: special.gamma(p[0]) / p[1] ** p[0])
    weighted = lambda p: quad(lambda t: np.exp(-p * t), 0, np.inf, weight="cos", wvar=2)[0]
    close(pjd.grad(weighted)(1.0), 3 / 25, 1e-7)


@pytest.mark.parametrize("count", [2, 3, 6, 5001])
def test_simpson_and_the_trapezoids(count):
    grid = np.linspace(0, 1, count)

    def f(p):
        x = p[0] * grid + (p[1] * grid) ** 2
        y = np.stack([np.cos(x * p[1]), x], 1)
        even, running = (
            integrate.simpson(y, dx=p[0] / count, axis=0),
            integrate.cumulative_trapezoid(y.T, x),
        )
        return integrate.simpson(y, x=x, axis=0) + even + running[:, -1]

    check(f, [0.7, 1.1], order=2 if count == 6 else 1)


def test_the_example_agrees_with_curve_fit(tmp_path, capsys):
    influenza.main(["--plot", str(tmp_path / "fit.png")])
    rows = [line.split()[-2:] for line in capsys.readouterr().out.splitlines()[1:4]]
    model = lambda days, *p: np.sqrt(influenza.ill_on(days, p))
    best, covariance = optimize.curve_fit(
        model, influenza.DAYS, np.sqrt(influenza.IN_BED), [1.7, 0.5, 0.6], bounds=(0, 9)
    )
    np.testing.assert_allclose(
        np.array(rows, float).T, [best, np.sqrt(np.diag(covariance))], 0, 1e-3
    )
    assert (tmp_path / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_the_benchmark_measures_a_right_gradient(capsys):
    ode_gradients.main(["competition", "--seconds=0", "--without-diffrax"])
    cells = capsys.readouterr().out.splitlines()[-1].split(" | ")
    assert cells[1] == "pyjdiff" and float(cells[4]) < 1e-6
