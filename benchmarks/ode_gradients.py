"""The gradient of a loss through `solve_ivp`, against forward differences and diffrax.

Every contender is given the same equations, tolerances and method, Dormand-Prince 5(4). The error
is that of the gradient, relative to central differences of a solve that is tighter by five digits.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.integrate import solve_ivp
from scipy.optimize import approx_fprime

import pyjdiff as pjd

RTOL, ATOL, PARAMETERS = 1e-6, 1e-9, 50


class Model(NamedTuple):
    #: Takes the array namespace, the state and the parameters.
    slope: Callable[..., Any]
    start: Any
    times: Any
    parameters: Any


def competition(xp: Any, y: Any, p: Any) -> Any:
    """Lotka-Volterra for seven species: their 49 interactions, and one rate of growth."""
    return y * (p[49] - p[:49].reshape(7, 7) @ y)


def cascade(xp: Any, y: Any, p: Any) -> Any:
    """Fifty pools in a row, each draining into the next at its own saturating rate."""
    flow = p * y / (1 + y)
    return xp.concatenate([xp.ones(1) / 2, flow[:-1]]) - flow


def models() -> dict[str, Model]:
    rng = np.random.default_rng(0)
    preying = rng.normal(0, 0.5, (7, 7))
    interactions = 0.3 * np.eye(7) + 0.1 + preying - preying.T
    times = np.linspace(1, 30, 30)
    return {
        "competition": Model(
            competition, rng.uniform(0.5, 1, 7), times, np.append(interactions, 1)
        ),
        "cascade": Model(cascade, rng.uniform(0, 2, 50), times, rng.uniform(1, 3, PARAMETERS)),
    }


def scipy_loss(model: Model, method: str = "RK45", tighter: float = 1.0) -> Callable[[Any], Any]:
    def loss(p: Any) -> Any:
        solution = solve_ivp(
            lambda t, y: model.slope(np, y, p),
            (0, model.times[-1]),
            model.start,
            method,
            model.times,
            rtol=RTOL * tighter,
            atol=ATOL * tighter,
        )
        return np.sum((solution.y - 0.5) ** 2)

    return loss


def diffrax_gradient(model: Model) -> Callable[[Any], Any]:
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)

    def loss(p: Any) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, p: model.slope(jax.numpy, y, p)),
            diffrax.Dopri5(),
            t0=0.0,
            t1=model.times[-1],
            dt0=None,
            y0=model.start,
            args=p,
            saveat=diffrax.SaveAt(ts=model.times),
            stepsize_controller=diffrax.PIDController(RTOL, ATOL),
        )
        return jax.numpy.sum((solution.ys - 0.5) ** 2)

    gradient = jax.jit(jax.grad(loss))
    return lambda p: np.asarray(gradient(p))


def measure(gradient: Callable[[Any], Any], p: Any, seconds: float) -> tuple[float, float, Any]:
    """The seconds of the first call, the median of later ones, and the gradient."""
    times = []
    while len(times) < 2 or sum(times[1:]) < seconds:
        start = time.perf_counter()
        result = gradient(p)
        times.append(time.perf_counter() - start)
    return times[0], float(np.median(times[1:])), result


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(models()))
    parser.add_argument("--seconds", type=float, default=3.0, help="for each contender")
    parser.add_argument("--without-diffrax", action="store_true")
    options = parser.parse_args(arguments)
    pjd.grad(np.sin)(1.0)  # starts Julia
    print("| Model | Gradient by | ms | Times as fast as differences | Error | First call, s |")
    print("|---|---|---|---|---|---|")
    for name in options.models:
        model = models()[name]
        p, loss, tight = model.parameters, scipy_loss(model), scipy_loss(model, "LSODA", 1e-5)
        exact = np.array([tight(p + h) - tight(p - h) for h in 1e-5 * np.eye(PARAMETERS)]) / 2e-5
        contenders = {
            "forward differences": lambda p, loss=loss: approx_fprime(p, loss),
            "pyjdiff": pjd.jit(pjd.grad(loss)),
        }
        if not options.without_diffrax:
            contenders["diffrax"] = diffrax_gradient(model)
        results = {label: measure(f, p, options.seconds) for label, f in contenders.items()}
        for label, (first, median, gradient) in results.items():
            ratio = results["forward differences"][1] / median
            error = np.linalg.norm(gradient - exact) / np.linalg.norm(exact)
            figures = f"{median * 1e3:.1f} | {ratio:.1f} | {error:.0e} | {first:.1f}"
            print(f"| {name} | {label} | {figures} |")


if __name__ == "__main__":
    main()
