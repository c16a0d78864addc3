"""Random programs agree with plain Python and with finite differences, captured or not."""

import pytest
from random_loops import check


@pytest.mark.filterwarnings("ignore:jit.*traced anew")
@pytest.mark.parametrize("seed", range(24))
def test_a_random_program(seed):
    assert set(check(seed)) <= {"writes into an array that it reads by another name"}
