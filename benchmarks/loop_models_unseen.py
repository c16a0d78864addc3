"""Six more models in the form of `loop_models.py`, written without regard to the loop compiler.

They show what a new user may expect, so they are never to be adapted to it.
"""

import math
from dataclasses import dataclass

import numpy as np


def epidemic(scale=1):
    """A stochastic SEIR model of towns, each of which locks down while its wards are full."""
    towns, days, substeps = max(int(40 * scale), 1), 365, 4
    rng = np.random.default_rng(0)
    population = rng.uniform(2e4, 5e5, towns)
    reported = rng.poisson(40, (towns, days)).astype(float)

    def objective(theta, population, reported, rng):
        beta, sigma, gamma, lockdown_effect, reporting = theta
        dt = 1.0 / substeps
        error = 0.0
        for town in range(len(population)):
            N = population[town]
            S, E, Inf, R = N - 50.0, 30.0, 20.0, 0.0
            locked = False
            for day in range(days):
                if not locked and Inf / N > 0.004:
                    locked = True
                elif locked and Inf / N < 0.001:
                    locked = False
                contact = beta * (1 + 0.2 * np.cos(2 * np.pi * day / 365))
                if locked:
                    contact *= 1 - lockdown_effect
                cases = 0.0
                for _ in range(substeps):
                    expected = (contact * S * Inf / N + 0.5) * dt
                    infections = expected + np.sqrt(expected) * rng.standard_normal()
                    infections = min(max(infections, 0.0), S)
                    onsets, recoveries = sigma * E * dt, gamma * Inf * dt
                    S -= infections
                    E += infections - onsets
                    Inf += onsets - recoveries
                    R += recoveries
                    cases += onsets
                error += (np.log1p(reporting * cases) - np.log1p(reported[town, day])) ** 2
        return error / reported.size

    theta = np.array([0.45, 0.25, 0.2, 0.7, 0.3])
    return objective, (theta, population, reported, np.random.default_rng(1))


def neuron(scale=1):
    """A Hodgkin-Huxley membrane under current steps, fitted by its trace and its spike times."""
    dt, n = 0.02, int(50_000 * scale)
    current = np.where(np.arange(n) * dt % 200 < 120, 10.0, 0.0)
    recording = -60 + 5 * np.random.default_rng(0).normal(size=n)

    def objective(conductances, current, recording):
        def vtrap(x, y):
            if abs(x / y) < 1e-6:
                return y * (1 - x / y / 2)
            return x / (math.exp(x / y) - 1)

        g_na, g_k, g_leak = conductances
        v, m, h, n = -65.0, 0.053, 0.596, 0.318
        trace = np.empty(len(current))
        spikes = []
        for i, injected in enumerate(current):
            alpha_m, beta_m = 0.1 * vtrap(-(v + 40), 10.0), 4 * math.exp(-(v + 65) / 18)
            alpha_h, beta_h = 0.07 * math.exp(-(v + 65) / 20), 1 / (1 + math.exp(-(v + 35) / 10))
            alpha_n, beta_n = 0.01 * vtrap(-(v + 55), 10.0), 0.125 * math.exp(-(v + 65) / 80)
            m += dt * (alpha_m * (1 - m) - beta_m * m)
            h += dt * (alpha_h * (1 - h) - beta_h * h)
            n += dt * (alpha_n * (1 - n) - beta_n * n)
            ionic = g_na * m**3 * h * (v - 50) + g_k * n**4 * (v + 77) + g_leak * (v + 54.4)
            previous = v
            v += dt * (injected - ionic)
            if previous < 0 <= v:
                spikes.append((i - previous / (v - previous)) * dt)
            trace[i] = v
        loss = np.mean((trace - recording) ** 2)
        if len(spikes) > 1:
            loss += (np.mean(np.diff(np.array(spikes))) - 20) ** 2
        return loss

    return objective, (np.array([120.0, 36.0, 0.3]), current, recording)


def autocallable(scale=1):
    """A note that is called early or knocked in, priced on paths of the Heston model."""
    paths, steps, per_quarter = max(int(1500 * scale), 1), 156, 13
    shocks = np.random.default_rng(0).standard_normal((paths, steps, 2))

    def objective(market, shocks):
        spot, v0, kappa, theta, xi, rho, rate = market
        dt, coupon = 1 / 52, 0.02
        payoffs = np.zeros(shocks.shape[0])
        for path in range(shocks.shape[0]):
            s, v, lowest = spot, v0, spot
            for step in range(steps):
                z1 = shocks[path, step, 0]
                z2 = rho * z1 + math.sqrt(1 - rho**2) * shocks[path, step, 1]
                vol = math.sqrt(v * dt) if v > 0 else 0.0
                s *= math.exp((rate - 0.5 * max(v, 0.0)) * dt + vol * z1)
                v += kappa * (theta - max(v, 0.0)) * dt + xi * vol * z2
                lowest = min(lowest, s)
                quarter, week = divmod(step + 1, per_quarter)
                if week == 0 and s >= 105:
                    payoffs[path] = 100 * (1 + coupon * quarter) * math.exp(-rate * quarter / 4)
                    break
            else:
                redemption = min(s, 100.0) if lowest < 70 else 100.0
                payoffs[path] = redemption * math.exp(-rate * steps * dt)
        return payoffs.mean()

    return objective, (np.array([100.0, 0.04, 1.5, 0.05, 0.5, -0.7, 0.03]), shocks)


def robot_arm(scale=1):
    """A two-link arm that tracks a circle under PD control, with limits on its torques."""
    dt, n = 0.002, int(6000 * scale)
    phase = np.arange(n) * dt * 2
    desired = np.column_stack([0.6 + 0.5 * np.sin(phase), 1.0 + 0.5 * np.cos(phase)])

    def objective(gains, desired):
        m1, m2, l1, l2, g = 2.0, 1.5, 0.5, 0.4, 9.81
        kp, kd = gains[:2], gains[2:]
        q, dq = np.zeros(2), np.zeros(2)
        cost = 0.0
        for k in range(desired.shape[0]):
            c2, s2 = np.cos(q[1]), np.sin(q[1])
            coupling = m2 * l2**2 + m2 * l1 * l2 * c2
            shoulder = (m1 + m2) * l1**2 + m2 * l2**2 + 2 * m2 * l1 * l2 * c2
            M = np.array([[shoulder, coupling], [coupling, m2 * l2**2]])
            C = m2 * l1 * l2 * s2 * np.array([[-dq[1], -dq[0] - dq[1]], [dq[0], 0.0]])
            outer = m2 * g * l2 * np.cos(q[0] + q[1])
            G = np.array([(m1 + m2) * g * l1 * np.cos(q[0]) + outer, outer])
            error = desired[k] - q
            tau = np.clip(kp * error - kd * dq + G, -40.0, 40.0)
            ddq = np.linalg.solve(M, tau - C @ dq - G - 0.1 * dq)
            dq = dq + dt * ddq
            q = q + dt * dq
            if q[1] > 1.45:  # the elbow's stop
                q[1] = 1.45
                dq[1] = 0.0
            cost += dt * (error @ error + 1e-5 * np.dot(tau, tau))
        return cost

    return objective, (np.array([80.0, 60.0, 12.0, 6.0]), desired)


@dataclass
class Vehicle:
    position: float
    speed: float
    length: float = 4.5

    def acceleration(self, leader, driver, road_length):
        """By the intelligent driver model."""
        gap = (leader.position - self.position) % road_length - leader.length
        closing = self.speed - leader.speed
        braking = self.speed * closing / (2 * math.sqrt(driver["a"] * driver["b"]))
        wanted = driver["s0"] + max(0.0, self.speed * driver["T"] + braking)
        limit = 0.6 * driver["v0"] if 600 < self.position % road_length < 700 else driver["v0"]
        return driver["a"] * (1 - (self.speed / limit) ** 4 - (wanted / gap) ** 2)

    def advance(self, acceleration, dt):
        if self.speed + acceleration * dt < 0:
            self.position -= 0.5 * self.speed**2 / acceleration
            self.speed = 0.0
        else:
            self.position += self.speed * dt + 0.5 * acceleration * dt**2
            self.speed += acceleration * dt


def traffic(scale=1):
    """Cars on a ring road with road works, fitted to their mean speed over time."""
    cars, road_length, dt = 30, 1000.0, 0.25
    observed = 15 + np.random.default_rng(0).normal(size=int(2000 * scale))

    def objective(parameters, observed):
        driver = dict(zip(["v0", "T", "s0", "a", "b"], parameters))
        fleet = [Vehicle(i * road_length / cars, 10.0 + i % 3) for i in range(cars)]
        mean_speeds = []
        for _ in range(len(observed)):
            accelerations = [
                car.acceleration(fleet[(i + 1) % cars], driver, road_length)
                for i, car in enumerate(fleet)
            ]
            for car, acceleration in zip(fleet, accelerations):
                car.advance(acceleration, dt)
            mean_speeds.append(sum(car.speed for car in fleet) / cars)
        return np.sqrt(np.mean((np.array(mean_speeds) - observed) ** 2))

    return objective, (np.array([30.0, 1.4, 2.0, 1.2, 2.0]), observed)


#: Reactants, products, activation energy in J/mol, and enthalpy in J/mol.
MECHANISM = [
    ({"A": 1, "B": 1}, {"C": 1}, 42e3, -60e3),
    ({"C": 1}, {"A": 1, "B": 1}, 75e3, 60e3),
    ({"C": 1, "B": 1}, {"P": 1}, 50e3, -45e3),
    ({"A": 2}, {"W": 1}, 65e3, -20e3),
]


def reactor(scale=1):
    """Mass-action kinetics in a fed batch reactor, whose cooling comes on above a set point."""
    samples, between, dt = max(int(200 * scale), 1), 75, 0.05
    measured = 0.5 * (1 - np.exp(-np.arange(samples) / 60))

    def objective(log_k, measured):
        concentration = {"A": 1.0, "B": 0.2, "C": 0.0, "P": 0.0, "W": 0.0}
        temperature, residuals = 310.0, []
        for step in range(len(measured) * between):
            change = {species: 0.0 for species in concentration}
            heat = 0.0
            for j, (reactants, products, activation, enthalpy) in enumerate(MECHANISM):
                rate = np.exp(log_k[j] - activation / 8.314 * (1 / temperature - 1 / 320))
                for species, order in reactants.items():
                    rate *= concentration[species] ** order
                for species, count in reactants.items():
                    change[species] -= count * rate
                for species, count in products.items():
                    change[species] += count * rate
                heat -= enthalpy * rate
            if step * dt < 300:
                change["B"] += 0.005
            for species in concentration:
                concentration[species] = max(concentration[species] + dt * change[species], 0.0)
            cooling = 0.05 * (temperature - 318) if temperature > 318 else 0.0
            temperature += dt * (heat / 4180 - cooling)
            if (step + 1) % between == 0:
                residuals.append(concentration["P"] - measured[step // between])
        return sum(r**2 for r in residuals)

    return objective, (np.log([0.05, 0.004, 0.03, 0.002]), measured)


LOOPS = (epidemic, neuron, autocallable, robot_arm, traffic, reactor)
NOT_FOR_NUMBA = (traffic, reactor)
