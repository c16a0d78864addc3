"""Coefficients for `power_series`, which stands in wherever a closed form would cancel."""

import math
from collections.abc import Sequence


def hypergeometric(upper: Sequence[float], lower: Sequence[float], count: int) -> list[float]:
    """The first `count` of the hypergeometric series with these parameters."""
    coefficients = [1.0]
    for k in range(count - 1):
        ratio = math.prod(a + k for a in upper) / math.prod(b + k for b in lower) / (k + 1)
        coefficients.append(coefficients[-1] * ratio)
    return coefficients
