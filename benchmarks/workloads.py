"""Eight objectives that stress different parts of an AD system.

Each takes an array module (`numpy` or `jax.numpy`) and a size factor, and gives `(objective,
arguments)`. The gradient is for the first argument.
"""

import numpy
from numpy.random import default_rng

TIME_STEP = 0.01
DIFFUSION_STEPS = 40


def log_sum_exp(xp, values, axis):
    peak = xp.max(values, axis=axis, keepdims=True)
    return xp.log(xp.sum(xp.exp(values - peak), axis=axis)) + xp.squeeze(peak, axis)


def tiny(xp, scale=1):
    """Ten multiplications, so all that shows is the overhead of a call."""
    return (lambda a, b: xp.sum((a, b)[0] * b)), tuple(default_rng(0).random((2, 10)))


def rosenbrock(xp, scale=1):
    """Cheap arithmetic on overlapping slices of a million numbers."""

    def valley(v):
        return xp.sum(100.0 * (v[1:] - v[:-1] ** 2) ** 2 + (1.0 - v[:-1]) ** 2)

    return valley, (default_rng(0).random(int(1e6 * scale)),)


def logsumexp(xp, scale=1):
    """A million exponentials between two reductions."""
    return (lambda v: log_sum_exp(xp, v, 0)), (default_rng(0).normal(size=int(1e6 * scale)),)


def logistic(xp, scale=1):
    """Ridge-penalised logistic regression on 20,000 rows of 50 features."""
    rng, rows = default_rng(0), int(20_000 * scale)

    def risk(weights, design, signs):
        losses = xp.logaddexp(0.0, -signs * (design @ weights))
        return xp.mean(losses) + 1e-3 * xp.dot(weights, weights)

    design, signs = rng.normal(size=(rows, 50)), rng.choice([-1.0, 1.0], rows)
    return risk, (0.1 * rng.normal(size=50), design, signs)


def mlp(xp, scale=1):
    """Cross-entropy of a 784-256-256-10 tanh network on a batch of 128, in float32."""
    rng, batch = default_rng(0), int(128 * scale)

    def cross_entropy(layers, activations, targets):
        *hidden, (last_weight, last_bias) = layers
        for weight, bias in hidden:
            activations = xp.tanh(activations @ weight + bias)
        scores = activations @ last_weight + last_bias
        return xp.mean(log_sum_exp(xp, scores, 1) - xp.sum(scores * targets, axis=1))

    layers = [
        (numpy.float32(rng.normal(0, shape[0] ** -0.5, shape)), numpy.zeros(shape[1], "float32"))
        for shape in ((784, 256), (256, 256), (256, 10))
    ]
    pixels = rng.random((batch, 784), "float32")
    targets = numpy.float32(rng.integers(10, size=(batch, 1)) == numpy.arange(10))
    return cross_entropy, (layers, pixels, targets)


def mixture(xp, scale=1):
    """25 Gaussians in 10 dimensions, with triangular precision factors, on 2,000 points."""
    rng = default_rng(0)

    def log_likelihood(model, points):
        offsets = points[:, None, :] - model["means"]
        coupled = xp.einsum("kij,nkj->nki", xp.tril(model["lower"], -1), offsets)
        distances = xp.sum((xp.exp(model["log_diag"]) * offsets + coupled) ** 2, axis=2)
        joint = model["logits"] + xp.sum(model["log_diag"], axis=1) - 0.5 * distances
        normaliser = log_sum_exp(xp, model["logits"], 0)
        return xp.sum(log_sum_exp(xp, joint, 1)) - len(points) * normaliser

    model = {
        "logits": rng.normal(size=25),
        "means": rng.normal(size=(25, 10)),
        "log_diag": 0.1 * rng.normal(size=(25, 10)),
        "lower": 0.1 * rng.normal(size=(25, 10, 10)),
    }
    return log_likelihood, (model, rng.normal(size=(int(2_000 * scale), 10)))


def runge_kutta_step(xp, state, rates):
    def lotka_volterra(z):
        prey = rates[0] * z[0] - rates[1] * z[0] * z[1]
        return xp.array([prey, rates[3] * z[0] * z[1] - rates[2] * z[1]])

    a = lotka_volterra(state)
    b = lotka_volterra(state + TIME_STEP / 2 * a)
    c = lotka_volterra(state + TIME_STEP / 2 * b)
    d = lotka_volterra(state + TIME_STEP * c)
    return state + TIME_STEP / 6 * (a + 2 * b + 2 * c + d)


def ode(xp, scale=1):
    """500 Runge-Kutta steps on two numbers, in a Python loop that builds arrays from scalars."""

    def squared_error(rates, counts):
        state, total = xp.array([1.0, 1.0]), 0.0
        for step in range(len(counts)):
            state = runge_kutta_step(xp, state, rates)
            total = total + xp.sum((state - counts[step]) ** 2)
        return total

    counts = 1 + default_rng(0).random((int(500 * scale), 2))
    return squared_error, (numpy.array([1.5, 1.0, 3.0, 1.0]), counts)


def laplacian(grid):
    around = grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2]
    return around - 4 * grid[1:-1, 1:-1]


def heat(xp, scale=1):
    """40 steps of diffusion on a 192 by 192 plate, written into `zeros` in place."""
    rng, width = default_rng(0), int(192 * scale**0.5)

    def mismatch(conductivity, measured):
        plate = xp.zeros((width, width))
        plate[0, :] = 1.0
        for _ in range(DIFFUSION_STEPS):
            plate[1:-1, 1:-1] += conductivity * laplacian(plate)
        return xp.sum((plate - measured) ** 2)

    return mismatch, (rng.uniform(0.1, 0.2, (width - 2, width - 2)), rng.random((width, width)))


WORKLOADS = (tiny, rosenbrock, logsumexp, logistic, mlp, mixture, ode, heat)

#: (layer, steps, batch, input width, hidden width, layers, bidirectional)
RECURRENT = {
    "forecast_encoder": ("GRU", 168, 32, 8, 50, 1, True),
    "ocr_head": ("LSTM", 32, 32, 512, 100, 2, True),
    "one_sequence": ("LSTM", 500, 1, 16, 64, 1, False),
    "wide": ("LSTM", 64, 64, 256, 512, 1, False),
}
