"""Hooked code keeps a valid line table where the source has very long lines."""

import pytest

from pyjdiff._capture.functions import hooked_function


@pytest.mark.parametrize("width", [120, 130, 200, 250, 300])
def test_line_table_ends_with_the_code(width):
    space = {}
    exec(f"def f(x):\n    y = x\n    y = ({' ' * width}x + y)\n    return y", space)
    code = hooked_function(space["f"]).__code__
    *_, (_, end, line) = code.co_lines()
    assert (end, line) == (len(code.co_code), 4)
