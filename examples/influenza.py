"""Calibrate an SIR model to an outbreak of influenza, with standard errors and a plot of the fit.

The counts are of boys confined to bed on 14 days of 1978, at an English boarding school of 763.
They are from "Influenza in a boarding school", British Medical Journal 1978, 1:587, as tabulated in
the R package outbreaks.
"""

import argparse

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares

import pyjdiff as pjd

BOYS = 763
DAYS = np.arange(1.0, 15.0)
IN_BED = np.array([3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4])
NAMES = ["infections a day", "recoveries a day", "ill on day 0"]


def sir(t, state, infection, recovery):
    susceptible, ill = state
    new_cases = infection * susceptible * ill / BOYS
    return [-new_cases, new_cases - recovery * ill]


def ill_on(days, parameters):
    infection, recovery, first = parameters
    start, rates = [BOYS - first, first], (infection, recovery)
    return solve_ivp(sir, (0, days[-1]), start, t_eval=days, args=rates, rtol=1e-8, atol=1e-8).y[1]


def residuals(parameters):
    """Of the square roots, whose variance is about the same for small and large counts."""
    return np.sqrt(ill_on(DAYS, parameters)) - np.sqrt(IN_BED)


def standard_errors(f, parameters, covariance):
    """Of the results of `f`, by the delta method."""
    slopes = pjd.jacobian(f)(parameters)
    return np.sqrt(np.sum((slopes @ covariance) * slopes, -1))


def plot(parameters, covariance, path):
    days = np.linspace(0, DAYS[-1], 141)
    curve = ill_on(days, parameters)
    margin = 1.96 * standard_errors(lambda p: ill_on(days, p), parameters, covariance)
    axes = Figure(figsize=(6, 4), layout="constrained").subplots()
    axes.fill_between(days, curve - margin, curve + margin, alpha=0.25, label="95% interval")
    axes.plot(days, curve, label="SIR model")
    axes.plot(DAYS, IN_BED, "ko", label="observed")
    axes.set(xlabel="day", ylabel="boys in bed", title="Influenza in a boarding school, 1978")
    axes.legend()
    axes.figure.savefig(path, dpi=150)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", default="influenza.png", help="where to draw the fit")
    path = parser.parse_args(arguments).plot

    jacobian = pjd.jit(pjd.jacobian(residuals))
    fit = least_squares(residuals, [1.0, 0.3, 1.0], jacobian, bounds=(0, np.inf))
    if not fit.success:
        raise SystemExit(fit.message)
    variance = 2 * fit.cost / (len(DAYS) - len(fit.x))
    covariance = variance * np.linalg.inv(fit.jac.T @ fit.jac)

    def reproduction_number(parameters):
        return parameters[0] / parameters[1]

    rows = list(zip(NAMES, fit.x, np.sqrt(np.diag(covariance))))
    error = standard_errors(reproduction_number, fit.x, covariance)
    print(f"{'':18}{'estimate':>10}{'std. error':>12}")
    for name, estimate, spread in [*rows, ("R0", reproduction_number(fit.x), error)]:
        print(f"{name:18}{estimate:10.3f}{spread:12.3f}")
    plot(fit.x, covariance, path)
    print(f"The fit is drawn in {path}.")


if __name__ == "__main__":
    main()
