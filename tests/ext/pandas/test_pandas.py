"""Ordinary pandas on traced values. The oracle is the same code without a trace."""

import numpy as np
import pandas as pd
import pytest
from pandas_cases import CASES, function_of

import pyjdiff as pjd
from pyjdiff.tree import leaves

POINTS = np.array([[0.9, 0.3, 1.1], [-0.7, 0.45, 0.6]])
DIRECTION = np.array([0.6, -1.0, 0.35])


def total(result):
    """A sum of all the floats in a result, each with its own weight."""
    arrays = []
    for x in leaves(result):
        parts = [c for _, c in x.items()] if isinstance(x, pd.DataFrame) else [x]
        arrays += [np.ravel(np.asarray(c)) for c in parts if _is_float(c)]
    numbers = np.concatenate([[0.0], *arrays])
    return np.nansum(numbers * np.cos(np.arange(numbers.size)))


def _is_float(x):
    return isinstance(x, float) or (hasattr(x, "dtype") and x.dtype.kind == "f")


def assert_same_results(found, expected):
    for a, b in zip(leaves(found), leaves(expected), strict=True):
        assert type(a) is type(b)
        if isinstance(b, pd.DataFrame):
            pd.testing.assert_frame_equal(a, b, rtol=1e-6)
        elif isinstance(b, pd.Series):
            pd.testing.assert_series_equal(a, b, rtol=1e-6)
        elif _is_float(b):
            np.testing.assert_allclose(a, b, rtol=1e-9, strict=True)
        else:
            assert np.all(a == b)


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_results_and_gradients_are_those_of_the_plain_code(case):
    f = function_of(case)
    eager = pjd.grad(lambda w: (total(result := f(w)), result), has_aux=True)
    compiled = pjd.jit(eager)
    step, tolerance = (1e-2, 1e-2) if "float32" in case else (1e-6, 1e-6)
    for w, gradients in zip(POINTS, [(eager, compiled), (compiled,)]):
        expected = f(w)
        change = total(f(w + step * DIRECTION)) - total(f(w - step * DIRECTION))
        for gradient in gradients:
            slope, result = gradient(w)
            assert_same_results(result, expected)
            np.testing.assert_allclose(slope @ DIRECTION, change / (2 * step), tolerance, tolerance)
