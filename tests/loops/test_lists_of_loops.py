"""The list that a compiled loop has built does whatever a list does."""

import copy  # noqa: F401
import types

import numpy as np
import pytest
from loop_checks import POINTS, assert_agrees, assert_compiled, noting

import pyjdiff as pjd

DATA = np.random.default_rng(1).normal(size=20)
USES = """
np.sum((DATA - v) ** 2)
np.sum((v * (x[0] * DATA)) ** 2)
np.sin(v) @ DATA
np.dot(DATA, v) + np.convolve(v, x).sum()
np.array([v, v[::-1]])[1] @ DATA
np.mean(v[5:]) + np.sum(v[2:15:3][1:]) + sum(v[-3:], 1.5) + len(v[30:])
np.stack(rows, axis=1).sum(0) @ DATA + np.vstack(rows)[3, 1] + np.concatenate(rows)[7]
sum(rows)[2] + np.hstack(v[:4])[2] + np.asarray(pairs)[4, 1]
max(v) + min(v) + sorted(v)[3]
([1.0] + v + v)[25] + (v * 2)[27] + [*v][2]
v.pop() + v[-1] * len(v)
v.append(x[1]) or v.reverse() or v[0] * v[1] + np.array(v)[0]
v.__setitem__(3, x[2]) or np.array(v) @ DATA
rows[3].fill(2.0) or np.array(rows).sum()
np.array(v).fill(0) or np.asarray(rows).fill(0) or v[1] + rows[1][1]
list(zip(*pairs))[1][5] + dict(pairs)[4]
copy.deepcopy(v)[3] + copy.copy(v)[4] + list(v)[5] + tuple(v)[6]
v[0] * (type(v) is list) * isinstance(v, list) * bool(v) * (v != []) * (rows[2] is rows[2])
pjd.tree.map(np.sin, v)[3]
np.sum([a * b for a, b in zip(reversed(v), DATA)])
""".strip().splitlines()
SOURCE = """def f(x):
    v, rows, pairs, level = [], [], [], 0.0
    for i, d in enumerate(DATA):
        level = np.sin(level + d * x[0])
        v.append(level), rows.append(x * level), pairs.append((i, level * x[1]))
    return {}"""


@pytest.mark.filterwarnings("ignore:jit.*traced anew")
@pytest.mark.parametrize("use", USES)
def test_a_use(use):
    exec(SOURCE.format(use), names := dict(globals()))
    assert_compiled(assert_agrees(names["f"]))


def test_jit_stores_it_in_an_outside_object_on_every_call():
    model = types.SimpleNamespace()

    def f(x):
        model.levels = []
        for d in DATA:
            model.levels.append(d * x[0])
        return model.levels[-1]

    compiled = pjd.jit(f)
    for x in POINTS:
        with noting():
            compiled(x)
        np.testing.assert_allclose(model.levels, DATA * x[0])
