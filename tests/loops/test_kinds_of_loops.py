"""Every kind of loop is captured, and agrees with plain Python and with finite differences."""

import pytest
from loop_cases import CASES
from loop_checks import assert_agrees, assert_compiled


@pytest.mark.filterwarnings("ignore:jit.*traced anew")
@pytest.mark.parametrize("f", CASES, ids=lambda f: f.__name__)
def test_it_is_captured_and_right(f):
    assert_compiled(assert_agrees(f))
