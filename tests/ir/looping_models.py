"""Functions of four floats whose loops are long enough to be captured."""

import math

import numpy as np

import pyjdiff as pjd
from pyjdiff._ir.nests.code import Code, flattened
from pyjdiff._ir.nests.walking import all_statements

POINT = np.array([0.3, 0.8, 1.7, 0.45])
FORCING = np.sin(np.arange(300.0) ** 1.3)


def branching(p):
    level, total = 1.0, 0.0
    for t in range(300):
        if FORCING[t] < p[0]:
            level = p[1] * level + math.exp(FORCING[t] * p[3])
        else:
            level = min(level, p[2]) / (1 + p[3] ** 2)
        total += math.log(1 + level * level)
    return total


def stencil(p):
    u, seen = np.sin(np.arange(40.0) * p[0]), 0.0
    for t in range(200):
        u[1:-1] += 0.2 * p[1] * (u[2:] - 2 * u[1:-1] + u[:-2])
        u[::-2] += 0.01 * np.tanh(p[2] * u[::2])
        seen += np.sum(u[: t % 40] ** 2) * p[3]
    return seen


def iterating(p):
    counts = np.zeros(8)
    for t in range(200):
        x = 1.0
        while True:
            step = (x**3 + p[2] * x - 2 - FORCING[t]) / (3 * x * x + p[2])
            x -= step
            if abs(step) < 1e-13:
                break
        counts[int(x * 20) % 8] += x * p[t % 4]
    return np.sum(counts**2)


def solving(p):
    """Its nest calls a program."""
    x = np.ones(3)
    for t in range(200):
        x = np.linalg.solve(np.eye(3) * (2 + p[0]) + np.outer(x, p[1:]) / 9, x + FORCING[t])
    return np.sum(x * x)


def rotating(p):
    z, narrow = p[0] + 1j * p[1], np.ones(20, np.float32)
    for t in range(200):
        z = z * np.exp(1j * p[2] * FORCING[t]) + 0.01 * p[3] * np.conj(z)
        narrow[t % 20] += np.float32(0.25)
        z = z + narrow[t % 7] / 64
    return abs(z)


MODELS = branching, stencil, iterating, solving, rotating


def every_model(p):
    """`tests/data/program-v2.pjd` is this function, so the models must not change."""
    return [pjd.value_and_grad(model)(p) for model in MODELS]


def instructions_in(program):
    codes = [x for s in all_statements(program) for x in s.params if type(x) is Code]
    return {instruction.op for code in codes for instruction in flattened(code.body)}
