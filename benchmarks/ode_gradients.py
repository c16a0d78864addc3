"""The gradient of a least-squares loss through `solve_ivp`, against jitted diffrax.

Both get the same equations and tolerances, and new parameters on every call. An error is that of
the gradient along a few directions, relative to complex steps through SciPy at far tighter
tolerances. `dense` is no model: it times the gradient of an integral over `sol.sol`.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import quad, solve_ivp

import pyjdiff as pjd

RTOL, ATOL = 1e-6, 1e-9
#: Enough for a stepper to be compiled for each model. Slow ones stop sooner.
WARM_UP_CALLS = 1300


class Model(NamedTuple):
    #: Takes the array namespace, the time, the state and the parameters.
    slope: Callable[..., Any]
    start: Any
    times: Any
    parameters: Any
    is_stiff: bool = False
    #: The method of diffrax. For a stiff model, the fastest of Kvaerno3 to 5, Tsit5 and Dopri5.
    rival: str = "Dopri5"


def predators(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Lotka-Volterra."""
    return xp.stack([p[0] * y[0] - p[1] * y[0] * y[1], p[3] * y[0] * y[1] - p[2] * y[1]])


def pendulum(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Damped and driven."""
    return xp.stack([y[1], p[2] * xp.cos(t) - p[0] * xp.sin(y[0]) - p[1] * y[1]])


def competition(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Lotka-Volterra for seven species: their 49 interactions, and one rate of growth."""
    return y * (p[49] - p[:49].reshape(7, 7) @ y)


def cascade(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Fifty pools in a row, each draining into the next at its own saturating rate."""
    flow = p * y / (1 + y)
    return xp.concatenate([xp.ones(1) / 2, flow[:-1]]) - flow


def lattice(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Toda's: 500 masses on a ring, joined by exponential springs that each have a stiffness."""
    position, speed = y[:500], y[500:]
    force = p * (xp.exp(position - xp.roll(position, -1)) - 1)
    return xp.concatenate([speed, xp.roll(force, 1) - force - 0.1 * speed])


def robertson(xp: Any, t: Any, y: Any, p: Any) -> Any:
    first, second, third = p[0] * y[0], p[1] * y[1] ** 2, p[2] * y[1] * y[2]
    return xp.stack([third - first, first - second - third, second])


def brusselator(xp: Any, t: Any, y: Any, p: Any) -> Any:
    """Two species that diffuse along 100 cells, each of which has its own feed."""
    u, v = y[:100], y[100:]

    def spread(x: Any, outside: float) -> Any:
        x = xp.concatenate([outside * xp.ones(1), x, outside * xp.ones(1)])
        return 101**2 / 50 * (x[2:] - 2 * x[1:-1] + x[:-2])

    made = u * u * v - 3 * u
    return xp.concatenate([p - u + made + spread(u, 1), spread(v, 3) - made])


def models() -> dict[str, Model]:
    rng = np.random.default_rng(0)
    preying = rng.normal(0, 0.5, (7, 7))
    interactions = np.append(0.3 * np.eye(7) + 0.1 + preying - preying.T, 1)
    long, short = np.linspace(1, 30, 30), np.linspace(0.5, 10, 20)
    wave = np.append(1 + np.sin(2 * np.pi * np.arange(1, 101) / 101), np.full(100, 3))
    rates = np.array([0.04, 3e7, 1e4])
    return {
        "predators": Model(predators, np.ones(2), short, np.array([1.5, 1, 3, 1])),
        "pendulum": Model(pendulum, np.array([1.0, 0]), long, np.array([2, 0.3, 0.5])),
        "competition": Model(competition, rng.uniform(0.5, 1, 7), long, interactions),
        "cascade": Model(cascade, rng.uniform(0, 2, 50), long, rng.uniform(1, 3, 50)),
        "lattice": Model(lattice, rng.normal(0, 0.2, 1000), short, rng.uniform(1, 2, 500)),
        "robertson": Model(
            robertson, np.eye(3)[0], np.logspace(-1, 4, 11), rates, True, "Kvaerno4"
        ),
        "brusselator": Model(brusselator, wave, short, rng.uniform(0.9, 1.1, 100), True, "Tsit5"),
    }


def scipy_loss(
    model: Model, method: str | None = None, tighter: float = 1, **options: Any
) -> Callable[[Any], Any]:
    def loss(p: Any) -> Any:
        solution = solve_ivp(
            lambda t, y: model.slope(np, t, y, p),
            (0, model.times[-1]),
            model.start.astype(p.dtype),
            method or ("Radau" if model.is_stiff else "RK45"),
            model.times,
            rtol=RTOL * tighter,
            atol=ATOL * tighter,
            **options,
        )
        return np.sum((solution.y - 0.5) ** 2)

    return loss


def error_of(model: Model) -> Callable[[Any], float]:
    p, tight = model.parameters, scipy_loss(model, "DOP853", 1e-6)
    if model.is_stiff:
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)  # its Jacobian drops the step
        marked = np.where(np.eye(len(model.start)), np.nan, 1.0)
        pattern = np.isnan([model.slope(np, 0.0, y, p) for y in marked])
        tight = scipy_loss(model, "BDF", 1e-5, jac_sparsity=pattern.T)
    many = np.random.default_rng(1).normal(size=(4, len(p)))
    directions = p * (np.eye(len(p)) if len(p) <= 4 else many)
    exact = np.array([tight(p + 1e-20j * direction).imag for direction in directions]) / 1e-20
    return lambda gradient: np.linalg.norm(directions @ gradient - exact) / np.linalg.norm(exact)


def diffrax_gradient(model: Model, method: str) -> Callable[[Any], Any]:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)

    def loss(p: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, p: model.slope(jax.numpy, t, y, p)),
            getattr(diffrax, method)(),
            t0=0.0,
            t1=model.times[-1],
            dt0=None,
            y0=model.start,
            args=p,
            saveat=diffrax.SaveAt(ts=model.times),
            stepsize_controller=diffrax.PIDController(RTOL, ATOL),
            max_steps=8192 if model.is_stiff else 4096,
        )
        return jax.numpy.sum((solution.ys - 0.5) ** 2)

    gradient = jax.jit(jax.grad(loss))
    return lambda p: np.asarray(gradient(p))


def measure(
    f: Callable[[Any], Any], p: Any, seconds: float, clock: Any
) -> tuple[float, float, Any]:
    """The seconds of the first call, the median of later ones, and the result at `p`."""
    times, results = [], []
    while len(times) < 3 or sum(times[1:]) < seconds:
        point, start = p * (1 + 1e-9 * len(times)), clock()
        results.append(f(point))
        times.append(clock() - start)
    return times[0], float(np.median(times[1:])), results[0]


def area(rate: Any) -> Any:
    options = {"dense_output": True, "rtol": 1e-8, "atol": 1e-10}
    found = solve_ivp(lambda t, y: -rate * y, (0, 3), [1.0], **options)
    return quad(lambda t: found.sol(t)[0], 0, 3)[0]


class Contest(NamedTuple):
    name: str
    model: Model
    #: For us and then for diffrax: the gradient, its error, and the seconds of its first call.
    gradients: list[Callable[[Any], Any]]
    errors: list[float]
    firsts: list[float]
    #: The seconds of our calls until a stepper is compiled for this model alone.
    early: float


def prepare(name: str, options: argparse.Namespace) -> Contest:
    model, clock = models()[name], options.clock
    p, gradients = model.parameters, [pjd.jit(pjd.grad(scipy_loss(model)))]
    if not options.without_diffrax:
        gradients.append(diffrax_gradient(model, options.method or model.rival))
    runs = [measure(f, p, options.seconds / 5, clock) for f in gradients]
    start = clock()
    for _ in range(WARM_UP_CALLS):
        if clock() - start >= 15 * options.seconds:
            break
        gradients[0](p)
    errors = list(map(error_of(model), (run[2] for run in runs)))
    return Contest(name, model, gradients, errors, [run[0] for run in runs], runs[0][1])


def report(contests: list[Contest], options: argparse.Namespace) -> None:
    heads = "Model", "States", "Parameters", "ms", "Error", "First call, s", "Early calls, ms"
    print("|", " | ".join([*heads, "diffrax, ms", "Error", "First call, s", "Times as fast"]), "|")
    print("|---" * 11 + "|")
    ratios = []
    for name, model, gradients, errors, firsts, early in contests:
        p = model.parameters
        times = [measure(f, p, options.seconds, options.clock)[1] for f in gradients]
        ours, *theirs = (
            f"{1e3 * t:.2f} | {e:.1e} | {s:.1f}" for t, e, s in zip(times, errors, firsts)
        )
        cells = [name, len(model.start), len(p), ours, f"{1e3 * early:.1f}", *theirs]
        if theirs:
            ratios.append((times[1] / times[0], errors[1] / errors[0]))
            cells.append(f"{ratios[-1][0]:.1f}")
        print("|", " | ".join(map(str, cells)), "|", flush=True)
    if ratios:
        speed, accuracy = np.exp(np.mean(np.log(ratios), axis=0))
        print(
            f"\nGeometric means: {speed:.1f} times as fast, and {accuracy:.1f} times as accurate."
        )
    if "dense" in options.models:
        both = pjd.jit(pjd.grad(area)), area
        slope, plain = (measure(f, 1.0, options.seconds, options.clock)[1] for f in both)
        print(f"\nThe gradient of quad over sol.sol costs {slope / plain:.1f} plain evaluations.")


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[*models(), "dense"])
    parser.add_argument("--seconds", type=float, default=1.0, help="for each contender")
    parser.add_argument("--without-diffrax", action="store_true")
    parser.add_argument("--method", help="of diffrax, in place of each model's own")
    clocks = {"const": time.process_time, "default": time.perf_counter, "dest": "clock"}
    parser.add_argument("--cpu-time", action="store_const", help="for a busy machine", **clocks)
    return parser.parse_args(arguments)


def main(arguments: list[str] | None = None) -> None:
    options = parse(arguments)
    pjd.grad(np.sin)(1.0)  # starts Julia
    report([prepare(name, options) for name in options.models if name != "dense"], options)


if __name__ == "__main__":
    main()
