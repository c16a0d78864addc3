"""Models written the way their fields write them: Python loops, branches and writes.

Each maker takes a scale and returns `(objective, args)`. The gradient is for `args[0]`. The work
grows in proportion to the scale. All but those in `NOT_FOR_NUMBA` compile unchanged with
`numba.njit`, whose time for the value alone is the yardstick: a reverse pass needs a small multiple
of it.
"""

import math

import numpy as np


def runoff(scale=1):
    """A snow and soil bucket model over 30 years of days. Any change moves some branch."""
    rng, days = np.random.default_rng(0), int(11_000 * scale)
    rain = rng.exponential(6, days) * (rng.random(days) < 0.4)
    warmth = 6 + 12 * np.sin(np.arange(days) / 58.1) + rng.normal(0, 3, days)

    def objective(p, rain, warmth, gauge):
        freezing, melt_rate, capacity, shape, drying, recession = p[0], p[1], p[2], p[3], p[4], p[5]
        snow, soil, store = 0.0, 50.0, 0.0
        flow = np.zeros(len(rain))
        for t in range(len(rain)):
            if warmth[t] < freezing:
                snow += rain[t]
                water = 0.0
            else:
                melt = min(snow, melt_rate * (warmth[t] - freezing))
                snow -= melt
                water = rain[t] + melt
            recharge = water * (soil / capacity) ** shape
            soil += water - recharge
            if soil > capacity:
                recharge += soil - capacity
                soil = capacity
            soil -= drying * max(warmth[t], 0.0) * soil / capacity
            store += recharge
            flow[t] = recession * store
            store -= flow[t]
        return np.mean((flow - gauge) ** 2)

    return objective, (
        np.array([0.5, 3.0, 180.0, 2.0, 0.2, 0.08]),
        rain,
        warmth,
        rng.random(days) * 3,
    )


def volatility(scale=1):
    """The likelihood of a threshold GARCH model: one scalar recurrence."""
    returns = np.random.default_rng(0).standard_t(6, int(200_000 * scale))

    def objective(p, returns):
        variance, total = 1.0, 0.0
        for r in returns:
            shock = r - p[0]
            total += math.log(variance) + shock * shock / variance
            weight = p[2] + p[3] if shock < 0 else p[2]
            variance = p[1] + weight * shock * shock + p[4] * variance
        return total / len(returns)

    return objective, (np.array([0.01, 0.05, 0.04, 0.06, 0.88]), returns)


def implicit_diffusion(scale=1):
    """Time steps around a tridiagonal solve, element by element, forwards and backwards."""
    steps, n = int(400 * scale), 500

    def objective(conductivity, target):
        u, upper, right = np.zeros(n), np.zeros(n), np.zeros(n)
        for _ in range(steps):
            right[0] = 1.0
            for i in range(1, n - 1):
                west, east = conductivity[i - 1], conductivity[i]
                pivot = 1 + west + east + west * upper[i - 1]
                upper[i] = -east / pivot
                right[i] = (u[i] + west * right[i - 1]) / pivot
            for i in range(n - 2, -1, -1):
                u[i] = right[i] - upper[i] * u[i + 1]
        return np.sum((u - target) ** 2)

    return objective, (20 + 5 * np.sin(np.arange(n) / 30), np.linspace(1, 0, n))


def seismic(scale=1):
    """A wave on a 300 by 300 grid for 2,000 steps, with a source and receivers."""
    steps, n = int(2000 * scale), 300
    pulse = np.exp(-(((np.arange(steps) - 40) / 12) ** 2))

    def objective(speed, pulse, seen):
        before, now = np.zeros((n, n)), np.zeros((n, n))
        misfit = 0.0
        for t in range(len(pulse)):
            after = np.zeros((n, n))
            bend = (
                now[2:, 1:-1]
                + now[:-2, 1:-1]
                + now[1:-1, 2:]
                + now[1:-1, :-2]
                - 4 * now[1:-1, 1:-1]
            )
            after[1:-1, 1:-1] = (
                2 * now[1:-1, 1:-1] - before[1:-1, 1:-1] + speed[1:-1, 1:-1] ** 2 * bend
            )
            after[10, n // 2] += pulse[t]
            before, now = now, after
            misfit += np.sum((now[5, ::10] - seen[t]) ** 2)
        return misfit

    return objective, (
        0.4 + 0.1 * np.random.default_rng(0).random((n, n)),
        pulse,
        np.zeros((steps, n // 10)),
    )


def cluster_energy(scale=1):
    """Pairs of atoms inside a cut-off: a triangular nest with `continue`."""
    n = int(700 * scale**0.5)
    side = math.ceil(n ** (1 / 3))
    lattice = np.indices((side,) * 3).reshape(3, -1).T[:n] * 1.1

    def objective(x):
        energy = 0.0
        for i in range(len(x)):
            for j in range(i):
                squared = 0.0
                for k in range(3):
                    squared += (x[i, k] - x[j, k]) ** 2
                if squared > 6.25:
                    continue
                sixth = 1 / squared**3
                energy += 4 * sixth * (sixth - 1)
        return energy

    return objective, (
        np.ascontiguousarray(lattice + np.random.default_rng(0).normal(0, 0.03, (n, 3))),
    )


def factorisation(scale=1):
    """A Cholesky factor by hand, on slices whose length changes at every step."""
    n = int(300 * scale ** (1 / 3))
    root = np.random.default_rng(0).normal(size=(n, n))

    def objective(a):
        low = np.zeros_like(a)
        for i in range(n):
            for j in range(i):
                low[i, j] = (a[i, j] - np.sum(low[i, :j] * low[j, :j])) / low[j, j]
            low[i, i] = np.sqrt(a[i, i] - np.sum(low[i, :i] ** 2))
        return np.sum(np.sin(low))

    return objective, (root @ root.T / n + np.eye(n),)


def alignment(scale=1):
    """Dynamic time warping: a table filled from its neighbours, by `min`."""
    rng, n = np.random.default_rng(0), int(600 * scale**0.5)

    def objective(a, b):
        cost = np.full((len(a) + 1, len(b) + 1), np.inf)
        cost[0, 0] = 0.0
        for i in range(1, len(a) + 1):
            for j in range(1, len(b) + 1):
                cost[i, j] = (a[i - 1] - b[j - 1]) ** 2 + min(
                    cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1]
                )
        return cost[-1, -1]

    return objective, (np.cumsum(rng.normal(size=n)), np.cumsum(rng.normal(size=n)))


def orbit(scale=1):
    """Kepler's equation at each time, by Newton's method in a `while` with `break`."""
    rng, n = np.random.default_rng(0), int(30_000 * scale)

    def objective(p, times, seen):
        total = 0.0
        for k in range(len(times)):
            mean = 2 * math.pi * times[k] / p[0]
            anomaly = mean
            while True:
                step = (anomaly - p[1] * math.sin(anomaly) - mean) / (1 - p[1] * math.cos(anomaly))
                anomaly -= step
                if abs(step) < 1e-12:
                    break
            total += (p[2] * (math.cos(anomaly) - p[1]) - seen[k]) ** 2
        return total / len(times)

    return objective, (np.array([7.3, 0.4, 2.0]), rng.uniform(0, 30, n), rng.normal(size=n))


def deposit(scale=1):
    """Particles spread over a grid: indices that come from differentiated values."""
    cells = 256

    def objective(position):
        density = np.zeros(cells)
        for x in position:
            cell = int(x * cells)
            share = x * cells - cell
            density[cell] += 1 - share
            density[(cell + 1) % cells] += share
        return np.sum((density * cells / len(position) - 1) ** 2)

    return objective, (np.random.default_rng(0).uniform(0, 0.98, int(200_000 * scale)),)


class Cruise:
    """A car under a saturating controller, with its state in attributes."""

    def __init__(self, gains):
        self.proportional, self.integral = gains
        self.speed = self.accumulated = 0.0

    def throttle(self, error):
        wanted = self.proportional * error + self.integral * self.accumulated
        if abs(wanted) > 1:
            return math.copysign(1.0, wanted)
        self.accumulated += 0.1 * error
        return wanted

    def step(self, target, slope):
        self.speed += 0.1 * (3 * self.throttle(target - self.speed) - 0.002 * self.speed**2 - slope)
        return self.speed


def controller(scale=1):
    """An object's method called in a loop, with early returns and results appended to a list."""
    n = int(40_000 * scale)

    def objective(gains, targets, slopes):
        car, speeds = Cruise(gains), []
        for target, slope in zip(targets, slopes):
            speeds.append(car.step(target, slope))
        return np.mean((np.array(speeds) - targets) ** 2)

    return objective, (
        np.array([0.4, 0.05]),
        20 + 8 * np.sign(np.sin(np.arange(n) / 400)),
        np.sin(np.arange(n) / 90) / 2,
    )


LOOPS = (
    runoff, volatility, implicit_diffusion, seismic, cluster_energy,
    factorisation, alignment, orbit, deposit, controller,
)  # fmt: skip
NOT_FOR_NUMBA = (controller,)
