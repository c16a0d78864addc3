"""Six more programs in the form of `programs.py`, from fields that it does not touch."""

import numpy
from numpy.random import default_rng


def option_price(lib, scale=1):
    """The sensitivities of a call under Heston's model, from 10,000 paths of 50 steps."""
    xp, paths, dt = lib.xp, int(10_000 * scale), 1 / 50

    def price(model, shocks, ones):
        spot, variance, rate, pull, level, wobble, link = model

        def step(state, shock):
            log_price, variance = state
            positive = xp.where(variance > 1e-8, variance, 1e-8)
            spread = xp.sqrt(positive * dt)
            linked = link * shock[0] + xp.sqrt(1 - link**2) * shock[1]
            return (
                log_price + (rate - positive / 2) * dt + spread * shock[0],
                variance + pull * (level - positive) * dt + wobble * spread * linked,
            )

        gain = xp.exp(lib.fold(step, (xp.log(spot) * ones, variance * ones), shocks)[0]) - 100
        return xp.exp(-rate) * xp.mean(xp.where(gain > 0, gain, 0.0))

    model = numpy.array([100, 0.04, 0.03, 2, 0.05, 0.3, -0.7])
    shocks = default_rng(0).normal(size=(50, 2, paths))
    return lib.value_and_grad(price), (model, shocks, numpy.ones(paths))


def volume_rendering(lib, scale=1):
    """A float32 radiance field, a 24-64-4 network, seen along 512 rays at 64 depths."""
    xp, rng, rays = lib.xp, default_rng(0), int(512 * scale)

    def loss(layers, origins, directions, depths, frequencies, pixels):
        points = origins[:, None, :] + depths[:, None] * directions[:, None, :]
        angles = (points[..., None] * frequencies).reshape(rays, 64, 12)
        features = xp.concatenate([xp.sin(angles), xp.cos(angles)], axis=2)
        field = xp.tanh(features @ layers[0] + layers[1]) @ layers[2]
        thickness = xp.log1p(xp.exp(field[..., 0])) / 16
        colours = 1 / (1 + xp.exp(-field[..., 1:]))
        weights = xp.exp(thickness - xp.cumsum(thickness, axis=1)) * (1 - xp.exp(-thickness))
        return xp.mean((xp.sum(weights[..., None] * colours, axis=1) - pixels) ** 2)

    layers = [rng.normal(0, 0.2, shape).astype("f4") for shape in ((24, 64), 64, (64, 4))]
    origins, directions, pixels = rng.random((3, rays, 3), "f4")
    depths, frequencies = numpy.linspace(0, 2, 64, dtype="f4"), numpy.float32([1, 2, 4, 8])
    return lib.value_and_grad(loss), (layers, origins, directions, depths, frequencies, pixels)


def robot_arm(lib, scale=1):
    """Inverse kinematics of 7 joints along 2,000 waypoints, by products of 4 by 4 matrices."""
    xp, rng, count = lib.xp, default_rng(0), int(2000 * scale)

    def cost(angles, links, turn, targets):
        pose = links[0]
        for joint in range(7):
            angle = angles[:, joint, None, None]
            rotation = turn[0] + xp.cos(angle) * turn[1] + xp.sin(angle) * turn[2]
            pose = pose @ rotation @ links[joint + 1]
        return xp.sum((pose[:, :3, 3] - targets) ** 2) + xp.sum((angles[1:] - angles[:-1]) ** 2)

    links = numpy.tile(numpy.eye(4), (8, 1, 1))
    links[:, :3, :3] = numpy.linalg.qr(rng.normal(size=(8, 3, 3)))[0]
    links[:, :3, 3] = 0.2 * rng.normal(size=(8, 3))
    turn = numpy.array([numpy.diag([0.0, 0, 1, 1]), numpy.diag([1, 1, 0, 0]), numpy.zeros((4, 4))])
    turn[2, 0, 1], turn[2, 1, 0] = -1, 1
    data = links, turn, rng.normal(size=(count, 3))
    return lib.value_and_grad(cost), (rng.normal(size=(count, 7)), *data)


def elastic_mesh(lib, scale=1):
    """The neo-Hookean energy of 20,000 tetrahedra, wound into a helix."""
    xp, rng, count = lib.xp, default_rng(0), int(20_000 * scale)

    def energy(nodes, cells, inverse_rest):
        corners = nodes[cells]
        deformation = inverse_rest @ (corners[:, 1:] - corners[:, :1])
        swelling = xp.log(xp.linalg.det(deformation))
        stretch = xp.sum(deformation**2, axis=(1, 2))
        return xp.sum(0.5 * (stretch - 3) - swelling + 2 * swelling**2)

    turns = numpy.arange(count + 3)
    rest = numpy.stack([numpy.cos(2.3 * turns), numpy.sin(2.3 * turns), 0.6 * turns], axis=1)
    cells = turns[:count, None] + numpy.arange(4)
    inverse_rest = numpy.linalg.inv(rest[cells[:, 1:]] - rest[cells[:, :1]])
    nodes = rest + 0.03 * rng.normal(size=rest.shape)
    return lib.value_and_grad(energy), (nodes, cells, inverse_rest)


def phylogeny(lib, scale=1):
    """Felsenstein's likelihood of 5,000 sites on a tree of 16 species, for its branch lengths."""
    xp, rng, sites = lib.xp, default_rng(0), int(5000 * scale)

    def log_likelihood(log_lengths, leaves, identity):
        kept = xp.exp(-4 / 3 * xp.exp(log_lengths))[:, None, None]
        changes = kept * identity + (1 - kept) / 4
        nodes = list(leaves)
        for left in range(0, 30, 2):
            nodes.append((nodes[left] @ changes[left]) * (nodes[left + 1] @ changes[left + 1]))
        return xp.sum(xp.log(xp.mean(nodes[-1], axis=1)))

    leaves = numpy.eye(4)[rng.integers(4, size=(16, sites))]
    return lib.value_and_grad(log_likelihood), (rng.normal(-1, 0.5, 30), leaves, numpy.eye(4))


def thin_films(lib, scale=1):
    """The reflectance of 20 absorbing layers at 2,000 wavelengths, in complex numbers."""
    xp, rng, count = lib.xp, default_rng(0), int(2000 * scale)

    def error(thicknesses, indices, wavenumbers, target):
        reflections = (indices[1:] - indices[:-1]) / (indices[1:] + indices[:-1])
        delays = xp.exp(2j * (thicknesses * indices[1:-1])[:, None] * wavenumbers)
        amplitude = reflections[0]
        for layer in range(20):
            echo = amplitude * delays[layer]
            amplitude = (reflections[layer + 1] + echo) / (1 + reflections[layer + 1] * echo)
        return xp.mean((xp.abs(amplitude) ** 2 - target) ** 2)

    indices = numpy.array([1.5, *[2.3 + 0.01j, 1.4 + 0.001j] * 10, 1])
    data = indices, 2 * numpy.pi / numpy.linspace(400, 800, count), rng.random(count)
    return lib.value_and_grad(error), (rng.uniform(50, 150, 20), *data)


APPLICATIONS = (option_price, volume_rendering, robot_arm, elastic_mesh, phylogeny, thin_films)
