import math
import re

import numpy as np
import pytest
from helpers import assert_differentiates, assert_same
from random_programs import random_program

import pyjdiff as pjd
from pyjdiff._ir.program import leaf_types

M = np.random.default_rng(0).normal(size=(4, 3))
TABLE = np.arange(6.0).reshape(3, 2)


def looped(f, *batches):
    return pjd.tree.map(lambda *ys: np.stack(ys), *map(f, *batches))


def busy(row):
    best, out = np.argmax(row), np.zeros(3)
    out[best] = math.exp(row[0]) / float(row[1])
    out[1:] += TABLE[best] * row[np.argsort(row)][:2]
    return {"out": out, "best": best, "constant": 2.0, "sign": row > 0}


def test_equals_a_loop(mode):
    f = mode(pjd.vmap(busy))
    assert_same([f(M), f(-M)], [looped(busy, M), looped(busy, -M)])


def test_axes(mode):
    def f(p, shared, *, scale):
        return p["a"] * p["b"] * scale, shared * 2

    mapped = mode(pjd.vmap(f, in_axes=({"a": -1, "b": None}, None), out_axes=(1, None)))
    result = mapped({"a": M, "b": M[:, 0]}, TABLE, scale=M[0])
    assert_same(result, (M * M[:, :1] * M[0], 2 * TABLE))


def test_nesting(mode):
    distances = pjd.vmap(pjd.vmap(lambda a, b: np.linalg.norm(a - b), (None, 0)), (0, None))
    assert_same(mode(distances)(M, M[:2] + 1), np.linalg.norm(M[:, None] - M[:2] - 1, axis=2))
    closure = pjd.vmap(lambda a: pjd.vmap(lambda b: a * b)(M[0]))
    assert_same(mode(closure)(M[:, 0]), np.outer(M[:, 0], M[0]))


def test_per_example_gradients(mode):
    gradients = pjd.vmap(pjd.grad(lambda w, x: np.sin(w @ x) + w[np.argmax(x)]), (None, 0))
    expected = np.cos(M @ M[0])[:, None] * M + np.eye(3)[M.argmax(1)]
    assert_same(mode(gradients)(M[0], M), expected)


def test_gradient_through_a_batch():
    def loss(x):
        return np.sum(pjd.vmap(lambda row: busy(row * x[0, 0] if x[1, 1] > 0 else row)["out"])(x))

    assert_differentiates(loss, M, -M)


def test_empty_batch(mode):
    assert_same(mode(pjd.vmap(lambda row: np.outer(row, row)))(M[:0]), np.zeros((0, 3, 3)))


def test_random_programs():
    checked = 0
    for seed in range(80):
        source, x = random_program(seed)
        if " if " in source or re.search(r"[<>] -?[\d.]+\]", source):
            continue  # branches and masks are refused
        scope = {"np": np}
        exec(source, scope)
        f = pjd.value_and_grad(lambda x, f=scope["f"]: f(x)[0])
        batch = np.stack([x, x[::-1] + 0.1])
        assert_same(pjd.vmap(f)(batch), looped(f, batch), 1e-7)
        checked += 1
    assert checked >= 10


def stores_a_member(x):
    kept = []
    pjd.vmap(lambda row: kept.append(row) or row)(x[None])
    return kept[0] * 2


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda row: row if row[0] > 0 else row[1:], r"cannot\sbe joined"),
        (lambda row: row[row > 0].sum(), r"stands\sfor many"),
        (lambda row: np.zeros(int(row[0] > 0)), r"stands\sfor many"),
        (lambda row: len(row.tobytes()), r"stands\sfor many"),
        (lambda row: row * np.random.default_rng().normal(), "draws random numbers"),
        (lambda row: math.log(row[0]), "raise an error for a member"),
        (stores_a_member, "used after it"),
    ],
)
def test_what_could_differ_between_members_is_refused(f, cause, mode):
    with pytest.raises(pjd.DifferentiationError, match=cause):
        mode(pjd.vmap(f))(M)


def test_writes_of_one_member_do_not_pass_for_all():
    totals = np.arange(3.0)
    pjd.vmap(lambda row: totals[:2].fill(row[0]) or row)(M)
    assert_same(totals, np.arange(3.0))


def test_shared_operands_are_not_repeated():
    table, matrix = np.arange(500.0), np.eye(20) * 2
    lookups = pjd.grad(lambda t, i: np.sum(pjd.vmap(lambda k: t[k] ** 2)(i)))
    solves = pjd.jacobian(lambda b: np.linalg.solve(matrix, b))
    for f, args, expected in (
        (lookups, (table, np.arange(500)), 2 * table),
        (solves, (np.ones(20),), np.eye(20) / 2),
    ):
        program = pjd.trace(f, *args)
        assert_same(program(*args), expected)
        statements = program._executable.optimised().statements
        assert max(math.prod(t.shape) for s in statements for t in leaf_types(s.type)) <= 500


def test_stored_member_is_refused_after_the_call():
    kept = []
    pjd.vmap(lambda row: kept.append(row) or row)(M)
    with pytest.raises(pjd.DifferentiationError, match="used after it"):
        np.asarray(kept[0])


def test_misuse():
    with pytest.raises(ValueError, match=r"args\[0\] has 4, args\[1\] has 3"):
        pjd.vmap(np.add)(M, M.T)
    with pytest.raises(ValueError, match="does not fit"):
        pjd.vmap(np.add, (0,))(M, M)
    with pytest.raises(ValueError, match=r"in_axes for args\[1\]"):
        pjd.vmap(np.add)(M, 1.0)
    with pytest.raises(ValueError, match="there are none"):
        pjd.vmap(np.sin, None)(M)
    with pytest.raises(ValueError, match="out_axes is None for result"):
        pjd.vmap(np.sin, out_axes=None)(M)
