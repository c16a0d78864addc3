"""The pattern of a random compiled loop has every entry that plain Python shows, at any point."""

import random

import numpy as np
import pytest
from loop_checks import noting

import pyjdiff as pjd

SIZE = 16


def random_loop(seed):
    pick = random.Random(seed).choice
    lines = ["def f(x):", " u, c = np.zeros(len(x)), 0.5", " for i in range(2, len(x) - 2):"]
    lines += ["  a, k = 0.3, i"]

    def element():
        return pick([f"x[i + {pick(range(-2, 3))}]", "x[i]", "x[k]", "a", "a", "c", "u[i]"])

    def number():
        form = pick(
            ["{} * {}", "{} + {}", "math.sin({})", "max({}, {} - 0.1)", "{} / (2 + {} ** 2)"]
        )
        return form.format(element(), element())

    def block(depth):
        for _ in range(pick([1, 2, 3]) + 2 * (depth == 2)):
            test = f"x[i + {pick(range(-2, 3))}] > {pick([-0.5, 0, 0.9])}"
            kind = pick(range(10 if depth < 4 else 6))
            if kind < 5:
                target = pick(["a =", "a +=", "c =", "u[i] =", "u[i] +=", "u[k] +=", "u[k] ="])
                lines.append(" " * depth + f"{target} math.sin({number()})")
            elif kind == 5:
                index = pick(["i - 1", "i + 1", "int(abs(x[i]) * 5) % 3", "int(abs(x[i]))"])
                lines.append(" " * depth + f"k = {index}")
            elif kind == 6:
                lines.append(" " * depth + f"if {test}: {pick(['continue', 'break'])}")
            elif kind == 7:
                lines.append(" " * depth + f"if {test}:")
                block(depth + 1)
                lines.append(" " * depth + "else:")
                block(depth + 1)
            else:
                name = f"n{len(lines)}"
                counted = f"for _ in range({pick([2, 'int(abs(x[i]) * 2)'])}):"
                lines.append(" " * depth + f"{name} = x[i]")
                lines.append(" " * depth + pick([counted, f"while {name} < 1:"]))
                lines.append(" " * depth + f" {name} += 0.7")
                block(depth + 1)

    block(2)
    source = "\n".join([*lines, "  u[i] += a", " return u"])
    exec("import math\nimport numpy as np\n" + source, scope := {})
    return source, scope["f"]


def check(seed):
    (source, f), rng = random_loop(seed), np.random.default_rng(seed)
    first, *others = rng.normal(size=(20, SIZE))
    with noting() as notes:
        matrix = pjd.jacobian(f, sparse=True)(first)
    assert not any(note.reason for note in notes), source
    matrix.data[:] = 1
    for x in others:
        moves = np.array([f(x + step) != f(x) for step in 1e-9 * np.eye(SIZE)]).T
        assert not np.any(moves & (matrix.toarray() == 0)), source
    if seed % 4 == 0:
        energy = lambda x: np.sum(f(x) * np.arange(SIZE))
        with noting():
            compiled, dense = (pjd.jit(pjd.hessian(energy, sparse=s)) for s in (True, False))
            for x in others:
                np.testing.assert_allclose(compiled(x).toarray(), dense(x), 0, 1e-9, err_msg=source)
    return matrix.nnz


@pytest.mark.parametrize("seed", range(1, 7))
def test_a_random_loop(seed):
    check(seed)
