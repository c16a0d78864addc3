"""A rule that was written for real numbers would drop a conjugate unseen."""

import numpy as np
import pytest
from complex_rules import CALLS
from helpers import finite_differences

import pyjdiff as pjd

Z = np.array([2 + 0.4j, 0.3 - 0.7j, -0.2 + 0.5j, 1.5 - 0.3j])


@pytest.mark.parametrize("names", CALLS)
def test_the_gradient_is_that_of_differences(names):
    def loss(z):
        result = np.ravel(CALLS[names](z, z.reshape(2, 2)))
        return np.sum(np.abs(result - 0.3j * np.arange(1, result.size + 1)) ** 2)

    np.testing.assert_allclose(pjd.grad(loss)(Z), finite_differences(loss, Z), 1e-5, 1e-6)
