"""The check of published packages is not run here, but it must be able to tell right from wrong."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import pyjdiff as pjd

TRIAL = runpy.run_path(str(Path(__file__).parents[1] / "checks" / "packages" / "trial.py"))


@pytest.mark.parametrize(
    ("f", "outcome"),
    [
        (lambda x: x[0] * np.log(x[1]), "right"),
        (lambda x: x[0] + 1e-3 * np.log(pjd.stop_gradient(x[1])), "WRONG"),
        (lambda x: x[0] * np.frombuffer(x.tobytes())[1], "refused"),
    ],
)
def test_outcome(f, outcome):
    f.points = [2.0, 3e6], [1.0, 5e6]
    expected = [TRIAL["reference"](f, point) for point in f.points]
    assert TRIAL["attempt"](f, expected)["outcome"] == outcome


def test_function_without_a_slope_is_no_objective():
    with pytest.raises(ArithmeticError):
        TRIAL["reference"](lambda x: np.floor(x[0]), [2.5])
