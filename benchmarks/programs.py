"""Programs from other fields than `workloads.py`, which show whether the speed carries over.

Each takes a `Library` and a size factor, and gives `(function, arguments)`: the function that is
timed, already transformed. NumPy's versions loop in Python; JAX's use `lax.scan`.
"""

import math

import numpy
import workloads
from numpy.random import default_rng


def log_sum_exp(lib, values, axis):
    if lib.logsumexp is not None:
        return lib.logsumexp(values, axis)
    return workloads.log_sum_exp(lib.xp, values, axis)


def gaussian_process(lib, scale=1):
    """The marginal likelihood of 400 points in 5 dimensions, by a Cholesky factor."""
    xp, rng, count = lib.xp, default_rng(0), int(400 * scale**0.5)

    def evidence(logs, points, values, identity):
        scaled = points * xp.exp(-logs[2:])
        squares = xp.sum((scaled[:, None, :] - scaled[None, :, :]) ** 2, axis=2)
        factor = xp.linalg.cholesky(xp.exp(logs[0] - 0.5 * squares) + xp.exp(logs[1]) * identity)
        white = lib.solve_lower(factor, values)
        return 0.5 * xp.sum(white**2) + xp.sum(xp.log(xp.diagonal(factor)))

    data = rng.normal(size=(count, 5)), rng.normal(size=(count, 1)), numpy.eye(count)
    return lib.value_and_grad(evidence), (0.1 * rng.normal(size=7), *data)


def kalman_filter(lib, scale=1):
    """The likelihood of 200 observations of 2 numbers, from a state of 4."""
    xp, rng = lib.xp, default_rng(0)

    def deviance(model, observations, start):
        move, view = model["move"], model["view"]
        drift, noise = xp.diag(xp.exp(model["drift"])), xp.diag(xp.exp(model["noise"]))

        def step(state, observed):
            mean, spread, total = state
            mean, spread = move @ mean, move @ spread @ move.T + drift
            error, doubt = observed - view @ mean, view @ spread @ view.T + noise
            gain = xp.linalg.solve(doubt, view @ spread).T
            total = total + error @ xp.linalg.solve(doubt, error) + xp.linalg.slogdet(doubt)[1]
            return mean + gain @ error, spread - gain @ view @ spread, total

        return lib.fold(step, start, observations)[2]

    model = {
        "move": 0.8 * numpy.eye(4) + 0.05 * rng.normal(size=(4, 4)),
        "view": rng.normal(size=(2, 4)),
        "drift": numpy.full(4, -1.0),
        "noise": numpy.zeros(2),
    }
    start = numpy.zeros(4), numpy.eye(4), numpy.zeros(())
    return lib.value_and_grad(deviance), (model, rng.normal(size=(int(200 * scale), 2)), start)


def hidden_markov(lib, scale=1):
    """The forward algorithm in logarithms, for 12 Gaussian states and 500 observations."""
    xp, rng = lib.xp, default_rng(0)

    def log_likelihood(model, observations):
        moves = model["moves"] - log_sum_exp(lib, model["moves"], 1)[:, None]
        errors = (observations[:, None] - model["means"]) * xp.exp(-model["widths"])
        scores = -0.5 * errors**2 - model["widths"]

        def step(belief, score):
            return log_sum_exp(lib, belief[:, None] + moves, 0) + score

        return log_sum_exp(lib, lib.fold(step, scores[0], scores[1:]), 0)

    model = {
        "moves": rng.normal(size=(12, 12)),
        "means": rng.normal(size=12),
        "widths": 0.1 * rng.normal(size=12),
    }
    return lib.value_and_grad(log_likelihood), (model, rng.normal(size=int(500 * scale)))


def lennard_jones(xp, positions, identity):
    offsets = positions[:, None, :] - positions[None, :, :]
    inverse = (1 - identity) / (xp.sum(offsets**2, axis=2) + identity) ** 3
    return 2 * xp.sum(inverse**2 - inverse)


def lattice(count):
    side = math.ceil(count ** (1 / 3))
    sites = numpy.indices((side,) * 3).reshape(3, -1).T[:count]
    return 1.1 * sites + 0.05 * default_rng(0).normal(size=(count, 3)), numpy.eye(count)


def pair_potential(lib, scale=1):
    """The forces among 500 Lennard-Jones particles."""
    energy = lambda positions, identity: lennard_jones(lib.xp, positions, identity)  # noqa: E731
    return lib.value_and_grad(energy), lattice(int(500 * scale**0.5))


def bundle_adjustment(lib, scale=1):
    """The robust reprojection error of 30,000 sightings of 5,000 points by 50 cameras."""
    xp, rng, count = lib.xp, default_rng(0), int(30_000 * scale)

    def error(scene, camera_index, point_index, pixels):
        cameras, points = scene[0][camera_index], scene[1][point_index]
        angle = xp.sqrt(xp.sum(cameras[:, :3] ** 2, axis=1, keepdims=True))
        axis = cameras[:, :3] / angle
        along = xp.sum(axis * points, axis=1, keepdims=True) * (1 - xp.cos(angle))
        turned = points * xp.cos(angle) + xp.linalg.cross(axis, points) * xp.sin(angle)
        seen = turned + axis * along + cameras[:, 3:6]
        flat = seen[:, :2] / seen[:, 2:]
        radius = xp.sum(flat**2, axis=1, keepdims=True)
        zoom = cameras[:, 6:7] * (1 + cameras[:, 7:8] * radius + cameras[:, 8:] * radius**2)
        return xp.sum(xp.log1p(xp.sum((zoom * flat - pixels) ** 2, axis=1)))

    cameras = 0.1 * rng.normal(size=(50, 9)) + [0, 0, 0, 0, 0, 10, 1, 0, 0]
    scene = cameras, rng.normal(size=(count // 6, 3))
    sightings = rng.integers(50, size=count), rng.integers(count // 6, size=count)
    return lib.value_and_grad(error), (scene, *sightings, 0.1 * rng.normal(size=(count, 2)))


def attention(lib, scale=1):
    """A block of causal self-attention in float32: 8 sequences of 128, with 4 heads of 32."""
    xp, rng, batch = lib.xp, default_rng(0), max(1, int(8 * scale))

    def loss(weights, x, mask):
        def heads(y):
            return xp.swapaxes(y.reshape(batch, 128, 4, 32), 1, 2)

        queries, keys, values = (heads(x @ w) for w in weights[:3])
        scores = queries @ xp.swapaxes(keys, 2, 3) / math.sqrt(32) + mask
        mixed = xp.swapaxes(lib.softmax(scores) @ values, 1, 2).reshape(batch, 128, 128)
        return xp.mean((x + mixed @ weights[3]) ** 2)

    weights = list(rng.normal(0, 128**-0.5, (4, 128, 128)).astype("float32"))
    mask = numpy.triu(numpy.full((128, 128), -1e9, "float32"), 1)
    return lib.value_and_grad(loss), (
        weights,
        rng.normal(size=(batch, 128, 128)).astype("f4"),
        mask,
    )


def hessian_vector_product(lib, scale=1):
    """The stiffness of 300 Lennard-Jones particles along one direction."""
    positions, identity = lattice(int(300 * scale**0.5))

    def product(positions, direction, identity):
        forces = lib.grad(lambda positions: lennard_jones(lib.xp, positions, identity))
        return lib.jvp(forces, (positions,), (direction,))[1]

    return product, (positions, default_rng(1).normal(size=positions.shape), identity)


def dense_jacobian(lib, scale=1):
    """The Jacobian of 2,000 residuals of a spectrum, for the 30 parameters of its 10 peaks."""
    xp, rng, count = lib.xp, default_rng(0), int(2000 * scale)

    def residuals(peaks, frequencies, measured):
        heights, centres, widths = peaks
        shapes = xp.exp(-0.5 * ((frequencies[:, None] - centres) / widths) ** 2)
        return xp.sum(heights * shapes, axis=1) - measured

    data = numpy.linspace(0, 1, count), rng.random(count)
    return lib.jacobian(residuals), (rng.uniform(0.1, 1, (3, 10)), *data)


def per_example_gradients(lib, scale=1):
    """The gradients of a 64-64-10 float32 network for each of 256 examples, by `vmap`."""
    xp, rng, count = lib.xp, default_rng(0), int(256 * scale)

    def loss(layers, x, target):
        scores = xp.tanh(x @ layers[0] + layers[1]) @ layers[2]
        return log_sum_exp(lib, scores, 0) - xp.sum(scores * target)

    layers = [rng.normal(0, 0.1, shape).astype("float32") for shape in ((64, 64), 64, (64, 10))]
    targets = numpy.eye(10, dtype="float32")[rng.integers(10, size=count)]
    each = lib.vmap(lib.grad(loss), (None, 0, 0))
    return each, (layers, rng.random((count, 64), "float32"), targets)


PROGRAMS = (
    gaussian_process,
    kalman_filter,
    hidden_markov,
    pair_potential,
    bundle_adjustment,
    attention,
    hessian_vector_product,
    dense_jacobian,
    per_example_gradients,
)
