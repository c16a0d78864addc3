"""NumPy's functions must not take a labelled array for a bare one where that changes the result."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pyjdiff as pjd

X, GAPPY = np.array([1.0, 2.0, 4.0]), np.array([1.0, np.nan, 4.0])


@pytest.mark.parametrize(
    "change",
    [
        lambda s: np.exp(s, out=s),
        lambda s: np.add(s, 1, s),
        lambda s: np.add.at(s, [0], 1.0),
        lambda s: np.random.default_rng(0).shuffle(s),
    ],
)
def test_a_write_into_a_table_is_not_lost(change):
    def f(x):
        change(s := pd.Series(x))
        return s.iloc[0]

    with pytest.raises(pjd.DifferentiationError, match=r"writing into|in place"):
        pjd.grad(f)(X)


def test_operands_are_not_paired_by_position_where_their_values_happen_to_agree():
    def f(x):
        s = pd.Series(x)
        return np.divmod(s, s[::-1] + 9)[1].sum()

    with pytest.raises(pjd.DifferentiationError, match="different labels"):
        pjd.grad(f)(X)


def test_gaps_that_come_with_a_later_call():
    by_keyword = pjd.jit(lambda x: np.sum(a=pd.Series(x)))
    assert (by_keyword(X), by_keyword(GAPPY)) == (7, 5)
    with_dtype = pjd.jit(pjd.grad(lambda x: np.sum(xr.DataArray(x), dtype=float).item()))
    assert with_dtype(X).tolist() == [1, 1, 1]
    with pytest.raises(pjd.DifferentiationError, match="in this form"):
        with_dtype(GAPPY)
