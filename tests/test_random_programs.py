"""The tracer, the reverse pass and the executor together, on programs that nobody chose."""

import contextlib

import numpy as np
import pytest
from helpers import assert_same
from random_programs import random_program

import pyjdiff as pjd


def check_program(seed):
    source, x = random_program(seed)
    scope = {"np": np}
    exec(source, scope)
    f, rng = scope["f"], np.random.default_rng(seed)
    eager = pjd.value_and_grad(f, has_aux=True)
    compiled = pjd.jit(eager)
    nearby = x.copy(order="K")
    nearby += 1e-4 * rng.normal(size=x.shape)
    try:
        for point in (x, nearby):
            result, gradient = eager(point)
            assert_close(result, f(point))
            assert_close(compiled(point), (result, gradient))
        direction = rng.normal(size=x.shape)
        tangent = pjd.jvp(lambda x: f(x)[0], (nearby,), (direction,))[1]
        assert_close(tangent, np.sum(gradient * direction))
        errors = []
        for step in (1e-5, 1e-7, 1e-9):  # a large step may cross a branch
            above, below = nearby.copy(order="K"), nearby.copy(order="K")
            above += step * direction
            below -= step * direction
            with contextlib.suppress(ValueError):  # or resize a mask, which NumPy then rejects
                slope = (f(above)[0] - f(below)[0]) / (2 * step)
                errors.append(abs(slope - np.sum(gradient * direction)))
        assert min(errors) <= 1e-4 * (1 + np.linalg.norm(gradient))
    except Exception as error:
        if "overlaps its target" in str(error):  # NumPy's own result is arbitrary
            return
        error.add_note(f"seed {seed}, x of shape {x.shape}:\n{source}")
        raise


def assert_close(actual, expected):
    # Adding 1 gives sums that cancel to nearly zero an absolute tolerance.
    assert_same(*pjd.tree.map(lambda a: abs(a) * 0.5 + a + 1, (actual, expected)), rtol=1e-7)


@pytest.mark.parametrize("part", range(10))
def test_random_programs(part, request):
    for seed in range(part, request.config.getoption("programs"), 10):
        check_program(seed)


def test_random_programs_compiled(compiled_tier, request):
    for seed in range(request.config.getoption("programs") // 20):
        check_program(seed)


def test_random_programs_threaded(threaded, request):
    for seed in range(request.config.getoption("programs") // 2):
        check_program(seed)
