"""Sparse matrices that are filled entry by entry, and their factors."""

import numpy as np
import pytest
from helpers import assert_differentiates
from scipy import sparse
from scipy.sparse import linalg

import pyjdiff as pjd

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass")

X = np.array([1.5, 2.0, 0.7])
LOAD = np.array([1.0, -2.0, 0.5, 3.0])


def by_entries(k, x):
    k.setdiag(1.0)
    for i, spring in enumerate(x):
        k[i, i] += spring
        k[i + 1, i + 1] += spring
        k[i, i + 1] -= spring
    return k


def by_blocks(k, x):
    k.setdiag(1.0)
    for i, spring in enumerate(x):
        block = np.ix_([i, i + 1], [i, i + 1])
        k[block] = k[block].toarray() + spring * np.array([[1, -1], [-0.5, 1]])
    k[0, :] = 0
    k[0, 0] = 1
    return k


def fixed(k):
    k[3, :] = 0
    k[3, 3] = 2
    return k


USES = {
    "solve": lambda k: linalg.spsolve(k.tocsr(), LOAD),
    "part": lambda k: linalg.spsolve(k[1:, 1:].tocsc(), LOAD[1:]),
    "product": lambda k: k @ LOAD,
    "dense": lambda k: k.toarray(),
    "dense as np.matrix": lambda k: np.asarray(k.tocsr().todense() @ k.tocsr().sum(axis=1)),
    "sum as np.matrix": lambda k: np.asarray((sparse.csr_matrix(np.eye(4)) + k.toarray()) ** 2),
    "boundary": lambda k: linalg.spsolve(fixed(k.tocsr().tolil()).tocsr(), LOAD),
    "conversion": lambda k: sparse.csr_array(k).T @ LOAD,
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    ("make", "fill"),
    [
        (sparse.lil_matrix, by_entries),
        (sparse.lil_array, by_blocks),
        (sparse.dok_array, by_entries),
    ],
)
def test_assembly(make, fill, use):
    assert_differentiates(lambda x: np.sum(USES[use](fill(make((4, 4)), x)) ** 2), X)


@pytest.mark.parametrize("make", [sparse.lil_array, sparse.dok_array])
def test_entry_that_is_zero_has_a_gradient(make, mode):
    def f(x):
        k = make((2, 2))
        k[0, 1] = x
        return (k.tocsr() @ np.array([2.0, 3.0]))[0]

    slope = mode(pjd.grad(f))
    np.testing.assert_allclose([slope(0.0), slope(1.0), slope(0.0)], 3)


@pytest.mark.filterwarnings("ignore:.*is traced anew")
def test_matrix_from_outside_is_filled_on_every_call(mode):
    k = sparse.lil_array((2, 2))

    def f(x):
        k[0, 0], k[1, 1] = x, x * x
        return np.sum(k.tocsr() @ np.ones(2))

    slope = mode(pjd.grad(f))
    for x in 1.0, 2.0, 3.0, 4.0:
        assert slope(x) == 1 + 2 * x
        np.testing.assert_array_equal(k.toarray(), np.diag([x, x * x]))


def test_batch_and_second_derivative():
    def f(x):
        return linalg.spsolve(by_entries(sparse.lil_array((4, 4)), x).tocsc(), LOAD)[0]

    def dense(x):
        k = np.diag(1 + np.r_[x, 0] + np.r_[0, x]) - np.diag(x, 1)
        return np.linalg.solve(k, LOAD)[0]

    batch = np.stack([X, 2 * X])
    np.testing.assert_allclose(pjd.vmap(pjd.grad(f))(batch), pjd.vmap(pjd.grad(dense))(batch))
    np.testing.assert_allclose(pjd.hessian(f)(X), pjd.hessian(dense)(X), atol=1e-12)


@pytest.mark.parametrize(
    "solve",
    [
        lambda k, b: linalg.splu(k).solve(b),
        lambda k, b: linalg.splu(k).solve(np.outer(b, [1, 2]), "T"),
        lambda k, b: linalg.factorized(k)(b),
    ],
)
def test_factors(solve):
    def f(x):
        k = sparse.diags_array([x, np.full(4, 3.0)], offsets=[1, 0]).tocsc()
        return np.sum(solve(k, LOAD * x[0]) ** 2)

    assert_differentiates(f, X)


def test_constant_factors_step_a_traced_state():
    k = sparse.csc_array(np.diag([3.0, 1, 2, 4])[::-1] + np.eye(4, k=1) + np.eye(4) / 9)
    factors, solve = linalg.splu(k), linalg.factorized(k)
    assert_differentiates(lambda x: np.sum(solve(factors.solve(np.r_[x, 1] ** 2, "T")) ** 2), X)


def test_a_traced_matrix_is_an_instance_of_scipys_class(mode):
    def f(x):
        a = sparse.diags(x, format="csc")
        assert isinstance(a, sparse.csc_matrix) and not isinstance(a, sparse.sparray)
        assert isinstance(sparse.linalg.splu(a), sparse.linalg.SuperLU)
        return a.__class__(a).sum()

    assert mode(pjd.grad(f))(np.ones(2)).tolist() == [1, 1]
