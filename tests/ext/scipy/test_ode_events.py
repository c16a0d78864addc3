"""The events of `solve_ivp`, against closed forms and SciPy's own values."""

import math

import numpy as np
import pytest
from helpers import executables
from scipy import optimize
from scipy.integrate import quad, solve_ivp
from solver_checks import check, close

import pyjdiff as pjd

TIGHT = {"rtol": 1e-9, "atol": 1e-12}


def event(f, terminal=False, direction=0):
    f.terminal, f.direction = terminal, direction
    return f


def cooling(rate, level=0.25, end=50, **options):
    reached = event(lambda t, y: y[0] - level, True)
    return solve_ivp(lambda t, y: -rate * y, (0, end), [1.0], events=reached, **TIGHT | options)


def test_time_to_cool(mode):
    wait = lambda rate: cooling(rate).t_events[0][0]
    close(mode(pjd.grad(wait))(0.5), -math.log(4) / 0.25, 1e-7)


def test_the_gradient_of_a_batch_of_events():
    total = lambda rates: pjd.vmap(lambda rate: cooling(rate).t_events[0][0])(rates).sum()
    close(pjd.grad(total)(np.array([1.0, 2.0])), -math.log(4) / np.array([1, 4]), 1e-7)


def test_an_event_that_never_fires(mode):
    def f(x):
        solution = cooling(x[0], 1e6, x[1])
        assert solution.status == 0 and solution.y_events[0].shape == (0,)
        return solution.y[0, -1]

    close(mode(pjd.grad(f))(np.array([1.0, 2.0])), np.exp(-2) * np.array([-2, -1]), 1e-7)


def test_the_last_time_and_state_to_the_second_order():
    def f(p):
        wall = event(lambda t, y, _: y[0] - p[1] * t, True, -1)
        falling = lambda t, y, g: [y[1], -g]
        solution = solve_ivp(falling, (p[3], 9), [p[2], 0], events=[wall], args=(p[0],), **TIGHT)
        return np.array([solution.t[-1], *solution.y[:, -1], solution.y_events[0][0, 1]])

    def exact(p):
        g, speed, height, t0 = p
        fall = (np.sqrt(speed**2 + 2 * g * (height - speed * t0)) - speed) / g
        return np.array([t0 + fall, speed * (t0 + fall), -g * fall, -g * fall])

    check(f, [2.0, 0.4, 1.5, 0.3], exact)


def swinging(frequency, end=10.0, **options):
    slope = lambda t, y: [y[1], -(frequency**2) * y[0]]
    return solve_ivp(slope, (0, end), [1.0, 0.0], **options)


@pytest.mark.parametrize(
    ("method", "end"),
    [("RK23", 12), ("RK45", -12), ("DOP853", 12), ("Radau", -12), ("BDF", 12), ("LSODA", -12)],
)
def test_counts_directions_and_times_are_scipys(method, end):
    events = [event(lambda t, y: y[0], 3), event(lambda t, y: y[0] - 0.5, direction=1)]
    options = {"method": method, "events": events, "rtol": 1e-7, "atol": 1e-9}

    def f(frequency):
        found = swinging(frequency, end, t_eval=np.linspace(0, end, 7), **options)
        return [found.t, found.y, *found.t_events, *found.y_events], (found.status, found.nfev)

    (arrays, counts), (expected, expected_counts) = pjd.jit(f)(1.1), f(1.1)
    is_explicit = method in ("RK23", "RK45", "DOP853")
    assert counts[0] == 1 and (counts == expected_counts or not is_explicit)
    for found, wanted in zip(arrays, expected):
        close(found, wanted, 1e-11 if is_explicit else 1e-6)
    slope = pjd.grad(lambda frequency: sum(times.sum() for times in f(frequency)[0][2:4]))(1.1)
    close(slope, -np.sign(end) * (4.5 + 5 / 3) * np.pi / 1.1**2, 1e-4)


def test_the_number_of_events_is_guarded():
    crossing = lambda t, y: y[0]
    total = lambda frequency: swinging(frequency, events=crossing, **TIGHT).t_events[0].sum()
    slope = pjd.jit(pjd.grad(total))
    for frequency, halves, traces in ((1.0, 4.5, 1), (1.05, 4.5, 1), (1.3, 8, 2)):
        close(slope(frequency), -halves * np.pi / frequency**2, 1e-7)
        assert len(executables(slope)) == traces
    same = np.array([1.0, 1.05])
    close(pjd.vmap(pjd.grad(total))(same), -4.5 * np.pi / same**2, 1e-7)
    with pytest.raises(pjd.DifferentiationError):
        pjd.vmap(pjd.grad(total))(np.array([1.0, 1.3]))


def test_the_attributes_of_an_event_are_read_anew():
    crossing = event(lambda t, y: y[0], True, -1)
    slope = pjd.jit(pjd.grad(lambda frequency: swinging(frequency, events=crossing, **TIGHT).t[-1]))
    for crossing.direction, crossing.terminal, halves in ((-1, 1, 0.5), (1, 1, 1.5), (-1, 2, 2.5)):
        close(slope(1.0), -halves * np.pi, 1e-7)


def test_an_event_that_ends_only_some_steps_of_a_scan_is_refused():
    def f(rates):
        return pjd.scan(lambda total, x: (total + cooling(x, end=2).t[-1], None), 0.0, rates)[0]

    close(pjd.grad(f)(np.array([1.0, 2.0])), -math.log(4) / np.array([1, 4]), 1e-7)
    with pytest.raises(pjd.DifferentiationError):
        pjd.grad(f)(np.array([1.0, 0.1]))


def test_a_bouncing_ball():
    floor = event(lambda t, y: y[0], True, -1)

    def f(p):
        t, y = 0.0, np.array([p[0], 0.0])
        while True:
            flight = solve_ivp(lambda t, y: [y[1], -p[1]], (t, 2.6), y, events=floor, **TIGHT)
            t, y = flight.t[-1], flight.y[:, -1]
            if flight.status == 0:
                return y
            y = np.array([0.0, -p[2] * y[1]])

    def exact(p):
        height, g, kept = p
        speed = np.sqrt(2 * g * height)
        left = 2.6 - speed / g * (1 + 2 * kept)
        return np.array([(kept**2 * speed - g * left / 2) * left, kept**2 * speed - g * left])

    check(f, [2.0, 5.0, 0.7], exact, order=1)


def test_dense_output_and_steps_end_at_the_event():
    def f(rate):
        solution = cooling(rate, dense_output=True)
        return quad(lambda t: solution.sol(t)[0], 0, solution.t[-1])[0]

    close(np.array(pjd.value_and_grad(f)(0.5)), [0.75 / 0.5, -0.75 / 0.25], 1e-7)
    steps = lambda rate: np.vstack([cooling(rate, rtol=1e-3).t, cooling(rate, rtol=1e-3).y])
    close(pjd.jit(steps)(0.5), steps(0.5), 1e-12)


def test_the_steps_are_refused_if_only_the_event_is_differentiated(mode):
    with pytest.raises(pjd.DifferentiationError, match="Pass t_eval"):
        mode(pjd.grad(lambda level: cooling(1.0, level).t.max()))(0.5)


def test_events_in_the_function_of_a_solver():
    def rate_for(time):
        return optimize.brentq(lambda rate: cooling(rate).t_events[0][0] - time, 0.1, 5)

    close(pjd.grad(rate_for)(2.0), -math.log(4) / 4, 1e-6)


def test_a_solution_that_blows_up_after_its_event():
    def f(p):
        large = event(lambda t, y: y[0] - 100, True)
        return solve_ivp(lambda t, y: p * y * y, (0, 5), [1.0], events=large, **TIGHT).t[-1]

    close(pjd.grad(f)(2.0), -0.99 / 4, 1e-7)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_the_state_that_follows_quickly_at_an_event(method):
    def f(p):
        slope = lambda t, y: [-p[0] * y[0], -1e6 * (y[1] - y[0] ** 2)]
        reached = event(lambda t, y: y[0] - p[1], True)
        options = {"events": reached, "rtol": 1e-5, "atol": 1e-8}
        return solve_ivp(slope, (0, 9), [1.0, 1.0], method, **options).y[1, -1]

    close(pjd.grad(f)(np.array([1.0, 0.3])), [0, 0.6], 5e-3)
    with pytest.raises(pjd.DifferentiationError, match="only a first derivative"):
        pjd.hessian(f)(np.array([1.0, 0.3]))


def test_terminal_events_that_tie_are_refused(mode):
    def f(rates):
        events = [event(lambda t, y, i=i: y[i] - 0.5, True) for i in range(2)]
        return solve_ivp(lambda t, y: -rates * y, (0, 9), [1, 1], events=events, **TIGHT).t[-1]

    slope = mode(pjd.grad(f))
    close(slope(np.array([1.0, 1.001])), [0, -math.log(2) / 1.001**2], 1e-7)
    close(pjd.jit(f)(np.ones(2)), math.log(2), 1e-7)
    with pytest.raises(pjd.DifferentiationError, match="at the same time"):
        slope(np.ones(2))


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853"])
def test_an_explicit_method_on_stiff_equations(method):
    def f(time):
        slope = lambda t, y: -1e3 * (y - np.cos(t))
        stop = event(lambda t, y: t - time, True)
        found = solve_ivp(slope, (0, 3), [1.0], method, events=stop, dense_output=True)
        return np.array([found.y[0, -1], found.sol(time / 2)[0]])

    close(pjd.jacobian(f)(1.3), [-math.sin(1.3), -math.sin(0.65) / 2], 1e-2)


def test_an_event_of_a_complex_state():
    def f(p):
        turned = event(lambda t, y: y[0].real - 0.5, True)
        found = solve_ivp(lambda t, y: 1j * p * y, (0, 9), [1 + 0j], events=turned, **TIGHT)
        return found.t_events[0][0] + found.y_events[0][0, 0].imag

    close(np.array(pjd.value_and_grad(f)(2.0)), [np.pi / 6 + 0.75**0.5, -np.pi / 12], 1e-7)


@pytest.mark.parametrize(
    ("slope", "level", "cause"),
    [
        (lambda t, y, p: [3 * (t - p) ** 2], lambda t, y, p: y[0] - 1, "only grazes"),
        (lambda t, y, p: [p * np.cos(t)], lambda t, y, p: y[0] - 0.9995, "only grazes"),
        (lambda t, y, p: [p], lambda t, y, p: t + 2 * (y[0] > 0.5) - 2, "jumps across zero"),
        (lambda t, y, p: [p + 0.01 * (y[0] > 0.5)], lambda t, y, p: y[0] - 0.5, "switches there"),
    ],
)
def test_events_without_a_derivative_are_refused(slope, level, cause):
    options = {"events": level, "max_step": 0.047}
    f = lambda p: solve_ivp(slope, (0, 3), [0.0], args=(p,), **options).t_events[0][0]
    assert np.isfinite(pjd.jit(f)(1.0))
    for transformed in (pjd.grad(f), lambda p: pjd.jvp(f, (p,), (1.0,))):
        with pytest.raises(pjd.DifferentiationError, match=rf"(?s){cause}.*test_ode_events.py"):
            transformed(1.0)
