"""What `explain` says of loops and of `jit`'s traces, and that it leaves everything as it was."""

import inspect
import random
import time
from dataclasses import dataclass

import numpy as np
import pytest
from helpers import executables
from scipy.special import mathieu_a

import pyjdiff as pjd

RATE = "slow"
SETTINGS = {"layers": [1, 2]}
TRANSFORMS = {
    "plain": lambda f: f,
    "grad": pjd.grad,
    "jit": lambda f: pjd.jit(pjd.grad(f)),
    "checkpoint": pjd.checkpoint,
}
transforms = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def line_of(f, text):
    lines, first = inspect.getsourcelines(f)
    (offset,) = (i for i, line in enumerate(lines) if text in line)
    return __file__, first + offset


def newton(target):
    root = target
    while abs(root * root - target) > 1e-12:
        root = (root + target / root) / 2
    return root


def roots(x, count=500):
    def damped(value):
        return 0.5 * value

    def unused(value):
        return 2 * value

    total = 0.0
    for _ in range(2):
        total += x
    for i in range(count):
        for j in range(i % 3):
            total += damped(newton(x + i + j))
    return total


@transforms
def test_a_compiled_loop_with_what_is_inside_it(transform):
    explanation = pjd.explain(transform(roots), 2.0, count=400)
    short, long = explanation.loops
    assert (short.source, short.is_compiled) == (line_of(roots, "for _"), False)
    assert (long.source, long.is_compiled) == (line_of(roots, "for i"), True)
    assert long.inner_loops == {line_of(roots, "for j"), line_of(newton, "while")}
    assert long.functions == {"damped", "newton"}
    text = repr(explanation)
    assert "Not compiled" in text and "It is short" in text
    assert f"Compiled: the loop at {__file__}:{long.source[1]}\n    for i in range(count):" in text


def test_a_mapped_function():
    (_, loop) = pjd.explain(pjd.vmap(roots), np.array([2.0, 3.0])).loops
    assert loop.is_compiled


@transforms
def test_a_loop_that_cannot_be_compiled(transform):
    def f(x):
        for _ in range(600):
            x = np.sin(x) + 0.1 * x
            print(end="")
        return x

    (loop,) = pjd.explain(transform(f), 1.0).loops
    assert not loop.is_compiled
    assert list(loop.declined) == [("calls print", line_of(f, "print"))]
    assert "It calls print." in repr(loop) and 'print(end="")' in repr(loop)


@transforms
def test_the_steps_that_python_takes(transform):
    def f(x):
        for i in range(2000):
            x = np.sin(x) + 0.1 * x
            if i == 300 or i == 700:
                print(end="")
        return x

    (loop,) = pjd.explain(transform(f), 1.0).loops
    assert loop.is_compiled and "Python took step 300, 700, where it calls print." in repr(loop)


def test_no_loops_and_mistakes():
    assert repr(pjd.explain(lambda f: f, f=1.0)).endswith("<lambda> runs no Python loop.")
    with pytest.raises(TypeError, match="takes a function"):
        pjd.explain(1.0)
    with pytest.raises(ZeroDivisionError):
        pjd.explain(lambda x: 1 // 0, 1.0)
    with pytest.raises(pjd.DifferentiationError, match="inside a transform"):
        pjd.grad(lambda x: pjd.explain(np.sin, x))(1.0)


def test_a_refusal_is_shown_after_the_loops():
    slope = pjd.grad(lambda x: mathieu_a(1, roots(x)))
    for f in (slope, pjd.jit(slope)):
        explanation = pjd.explain(f, 2.0)
        assert explanation.loops[1].is_compiled and "It is refused: " in repr(explanation)


def test_a_function_that_jit_runs_uncompiled():
    def f(x):
        return roots(x) + 0 * time.time()

    explanation = pjd.explain(pjd.jit(pjd.grad(f)), 2.0)
    assert explanation.loops[1].is_compiled and "jit can keep no program" in repr(explanation)
    assert "runs as plain Python" in repr(pjd.explain(f, 2.0))


@transforms
def test_an_outside_iterator_keeps_its_items(transform):
    items = iter([1.0, 2.0])
    assert "iterator" in repr(pjd.explain(transform(lambda x: x * next(items)), 1.0))
    assert list(items) == [1.0, 2.0]


@pytest.mark.parametrize(
    "name, fails", [*((name, False) for name in TRANSFORMS), ("grad", True), ("jit", True)]
)
def test_everything_is_left_as_it_was(name, fails):
    transform = TRANSFORMS[name]

    class Model:
        level, history, buffer = 1.0, [], np.zeros(500)

    own, given = np.random.default_rng(0), np.random.default_rng(1)

    def f(x, rng):
        for i in range(500):
            Model.buffer[i] = x * own.normal() + rng.normal()
        Model.level = Model.level * x + np.random.normal()
        Model.history.append(1)
        total = np.sum(Model.buffer)
        if fails:
            raise KeyError
        return total + (random.random() if transform is pjd.grad else 0)

    def state():
        generators = own.bit_generator.state, given.bit_generator.state, random.getstate()
        return generators, repr(np.random.get_state()), Model.level, len(Model.history)

    before = state()
    if fails:
        with pytest.raises(KeyError):
            pjd.explain(transform(f), 2.0, given)
    else:
        assert pjd.explain(transform(f), 2.0, given).loops[0].is_compiled
    assert state() == before and type(Model.level) is float and not Model.buffer.any()


def test_the_cache_is_left_as_it_was():
    scale = 1.0
    f = pjd.jit(lambda x: scale * x)
    assert pjd.explain(f, 1.0).traces == 0 and not executables(f)
    f(1.0)
    kept, scale = executables(f), 2.0
    explanation = pjd.explain(f, np.ones(3))
    assert (explanation.traces, explanation.retraced_because) == (1, None)
    assert executables(f) == kept and not f._compiled._habits.varying
    assert f(1.0) == 2.0


@dataclass
class Layer:
    weights: np.ndarray


def reason(f, *args, **kwargs):
    f(*args, **kwargs)
    explanation = pjd.explain(f, *args, **kwargs)
    assert f"last because {explanation.retraced_because}" in repr(explanation)
    return explanation.retraced_because


@pytest.mark.parametrize(
    "first, second, expected",
    [
        (np.ones(3), np.ones(4), "`p` changed from float64[3] to float64[4]"),
        (np.ones(3), np.ones(3, "f"), "`p` changed from float64[3] to float32[3]"),
        (np.ones(3), np.ones(6)[::2], "the strides of `p` changed from (8,) to (16,)"),
        (1.0, 1, "`p` changed from a float to an int"),
        ({"mode": "a"}, {"mode": "b"}, "`p['mode']` changed from 'a' to 'b'"),
        ({"a": 1.0}, {"b": 1.0}, "`p['b']` was new; `p['a']` was gone"),
        ([1.0], (1.0,), "the containers in `p` changed in type or in order"),
        (Layer(np.ones(1)), Layer(np.ones(2)), "`p.weights` changed from float64[1] to float64[2]"),
        (np.sin, np.cos, "`p` changed from sin to cos"),
        (object(), object(), "`p` was another object"),
    ],
)
def test_a_new_signature(first, second, expected):
    f = pjd.jit(lambda x, p: 2 * x)
    f(1.0, first)
    assert reason(f, 1.0, second) == expected


def test_other_ways_to_call():
    f = pjd.jit(lambda x, y=1.0: x * y)
    f(1.0)
    assert reason(f, 1.0, 2.0) == "it had 2 positional argument(s), and 1 before"
    f(1.0, y=2.0)
    assert reason(f, 1.0, y=np.ones(2)) == "`kwargs['y']` changed from a float to float64[2]"
    with np.errstate(all="raise"):
        assert reason(f, 1.0, y=np.ones(2)) == "np.errstate had changed"


def test_state_that_has_changed(monkeypatch):
    class Car:
        wheels = 4

        def __init__(self):
            self.load = np.ones(2)

        @pjd.jit
        def weight(self, x):
            return x * len(RATE) * len(SETTINGS["layers"]) * self.wheels * self.load.sum() * gear

    car, gear = Car(), 1.0
    car.weight(1.0)
    monkeypatch.setitem(globals(), "RATE", "quick")
    assert reason(car.weight, 1.0) == "`RATE` had changed"
    monkeypatch.setitem(SETTINGS, "layers", [1])
    assert reason(car.weight, 1.0) == "`SETTINGS['layers']` had changed"
    car.load = np.ones(3)
    assert reason(car.weight, 1.0) == "`self.load` had changed"
    Car.wheels = 6
    assert reason(car.weight, 1.0) == "`Car.wheels` had changed"
    gear = 2.0
    assert reason(car.weight, 1.0) == "`gear` had changed"


def test_a_guard_that_has_failed():
    def f(x):
        if x > 0:
            return x
        return -x

    jitted = pjd.jit(f)
    jitted(1.0)
    text = reason(jitted, -1.0)
    assert "branched on" in text and "at {}:{}".format(*line_of(f, "if x")) in text


def test_a_compiled_loop_that_has_stopped():
    def f(x):
        for _ in range(1000):
            x = x + 1
            if 1500 < x < 1501:
                print(end="")
        return x

    jitted = pjd.jit(f)
    jitted(0.5)
    text = reason(jitted, 1000.5)
    assert "499 steps in" in text and "at {}:{}".format(*line_of(f, "print")) in text


def test_a_trace_that_was_not_kept():
    f = pjd.jit(lambda x: x * np.random.default_rng(0).normal())
    f(1.0)
    assert "generator that it makes, so that no program was kept" in reason(f, 1.0)


def test_the_warning_has_the_line_and_names_explain():
    f = pjd.jit(lambda x: int(x))
    with pytest.warns(RuntimeWarning, match=r"(?s)keep changing.*int\(x\).*pjd.explain") as given:
        for n in range(20):
            f(float(n))
    assert given[0].filename == __file__
