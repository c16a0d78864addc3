"""What a compiled loop cannot do, Python does: a whole loop, or one step of it."""

import itertools
import math
import traceback

import numpy as np
import pytest
from loop_checks import POINTS, assert_agrees, assert_compiled, assert_right, noting, with_outcome

import pyjdiff as pjd
from pyjdiff._trace.capturing import Loops, Outcome

DATA = np.random.default_rng(1).normal(size=400)
pytestmark = pytest.mark.filterwarnings("ignore:jit.*traced anew")


def sorts(x):
    total = 0.0
    for d in DATA[:20]:
        total += sorted([x[0], x[1], d])[0]
    return total


def shares_its_iterator(x):
    values, total = iter(DATA[:20]), 0.0
    for d in values:
        total += d * x[0]
        if abs(total) > 0.5:
            break
    return total * next(values, 3.0)


def changes_what_it_has_listed(x):
    y, history = x * 1, []
    for d in DATA[:12]:
        y += 0.1 * d * x
        history.append(y)
    return np.sum(np.array(history) ** 2)


def changes_a_list_in_a_list(x):
    rows = []
    for d in DATA[:12]:
        rows.append(row := [d * x[0]])
        row.append(x[1])
    return np.sum(np.array(rows) ** 2)


def adds_to_the_list_that_it_walks(x):
    values = [x[0]] * 20
    for v in values:
        if len(values) < 40:
            values.append(v * x[1])
    return sum(values)


def stops_a_generator_with_effects(x):
    seen, total = [], 0.0
    for d in DATA[:12]:
        total += any(seen.append(v) or v > d for v in x)
    return total * sum(seen)


def has_huge_integers(x):
    seed, total = 1, 0.0
    for _ in range(30):
        seed = (6364136223846793005 * seed + 1) % 2**64
        total += x[seed % 6] ** 2
    return total


def has_ragged_windows(x):
    total = 0.0
    for i in range(40):
        total += np.sum(DATA[:40][i : i + 3] ** 2) * x[i % 6]
    return total


def shares_a_product(x):
    pairs, total = itertools.product(range(6), repeat=2), 0.0
    for i, j in pairs:
        total += x[i] * x[j]
        if total > 4:
            break
    return total * sum(next(pairs, (1, 1)))


def writes_over_its_pairs(x):
    y, values = np.tile(x, 4), [*x, *x]
    for i, (a, b) in enumerate(itertools.pairwise(y)):
        y[i + 1] = np.sin(a + b)
    for i, (a, b) in enumerate(itertools.pairwise(values)):
        values[i + 1] = a * b
    return y.sum() + sum(values)


def rare_steps_among_itertools(x):
    total, y = 0.0, DATA[:90] * x[0]
    for (i, j), k in zip(itertools.product(range(15), range(6)), itertools.count(5, 3)):
        total = 0.99 * total + (sorted(x)[j] if k == 125 else x[j] * i * k)
    for i, j in itertools.combinations(range(15), 2):
        total = 0.99 * total + (sorted(x)[0] if i * j == 44 else x[j % 6] * i)
    for i, (a, b) in enumerate(itertools.pairwise(y)):
        total += a * b
        if i == 40:
            y[41] = sorted(x)[0]
    return total


def ends_a_count_by_any(x):
    total = 0.0
    for d in DATA[:12]:
        total += x[0] * d * any(k * x[1] > 2 for k in itertools.count())
    return total


def sums_numbers_of_many_sizes(x):
    total = 0.0
    for t in range(12):
        total += x[0] * math.fsum([1e100, 1e50, t, -1e100, -1e50])
    return total


def changes_a_record_in_a_list(x):
    rows = []
    for d in DATA[:12]:
        rows.append(row := {"a": d * x[0]})
        row["a"] *= x[1]
    return sum(row["a"] ** 2 for row in rows)


def keeps_the_last_record(x):
    rows = []
    for d in DATA[:12]:
        rows.append(last := {"a": d * x[0]})
    last["a"] = x[1]
    return rows[-1]["a"] ** 2


def changes_a_record_by_another_name(x):
    rows = [{"a": d} for d in DATA[:70]]
    last, total = rows[-1], 0.0
    for row in rows:
        last["a"] += x[0]
        total += row["a"] * x[1]
    return total


@pytest.mark.parametrize(
    "f",
    [
        shares_a_product,
        writes_over_its_pairs,
        rare_steps_among_itertools,
        ends_a_count_by_any,
        sums_numbers_of_many_sizes,
        changes_a_record_in_a_list,
        keeps_the_last_record,
        changes_a_record_by_another_name,
        sorts,
        shares_its_iterator,
        changes_what_it_has_listed,
        changes_a_list_in_a_list,
        adds_to_the_list_that_it_walks,
        stops_a_generator_with_effects,
        has_huge_integers,
        has_ragged_windows,
    ],
    ids=lambda f: f.__name__,
)
def test_python_takes_over_with_the_same_result(f):
    assert any(note.reason for note in assert_agrees(f))


def test_a_first_step_that_is_special_is_taken_by_python():
    def f(x):
        totals = {}
        for d in DATA[:30]:
            totals["sum"] = totals.get("sum", 0) + x[0] * x[1] * d
        return totals["sum"]

    assert [note.step for note in with_outcome(assert_agrees(f), Outcome.COMPILED)] == [1]


def test_a_rare_print_happens_at_its_steps_and_the_rest_is_compiled(capsys):
    def f(x):
        level, levels = 0.0, []
        for t, d in enumerate(DATA):
            level = 0.9 * level + x[0] * d
            levels.append(level)
            if t % 70 == 69 and t < 150:
                print(t, f"{level:.6f}")
        return np.array(levels) @ DATA

    f(POINTS[0])
    expected = capsys.readouterr().out
    with noting() as notes:
        found = pjd.value_and_grad(f)(POINTS[0])
    assert capsys.readouterr().out == expected
    assert_right(f, POINTS[0], found)
    assert [note.step for note in with_outcome(notes, Outcome.STOPPED)] == [69, 139]
    assert len(with_outcome(notes, Outcome.COMPILED)) == 3


def test_a_late_error_that_the_loop_catches():
    def f(x):
        total = 0.0
        for d in DATA:
            try:
                total += math.log(d + 2.3 + 0.01 * x[0])
            except ValueError:
                total -= x[1]
        return total

    assert with_outcome(assert_agrees(f, Loops.LONG), Outcome.STOPPED)


STEPS = 2_000_000
FAULTS = {
    "x[t // limit * 6]": IndexError,
    "[1, 2][t // limit * 2]": IndexError,
    "1 / (limit - t)": ZeroDivisionError,
    "t % (limit - t)": ZeroDivisionError,
    "math.sqrt(limit - t - x[0])": ValueError,
    "math.exp(1000 * (t // limit) * abs(x[0]) + 600)": OverflowError,
    "int(np.inf if t == limit else x[0])": OverflowError,
    "np.max(x[: min(limit - t, 6)])": ValueError,
    "np.sum(x[: 2 + t // limit] * x[:2])": ValueError,
    "fail(t) if t == limit else 0.0": KeyError,
}


@pytest.mark.parametrize("expression", FAULTS)
@pytest.mark.parametrize("transform", [lambda f: f, pjd.jit], ids=["eager", "jit"])
def test_an_error_at_a_late_step_is_pythons_own_on_its_line(expression, transform):
    source = f"""def f(x, limit):
        total = 0.0
        for t in range({STEPS}):
            total += x[1] * 1e-300 * ({expression})
        return total"""
    names = {"math": math, "np": np, "fail": {}.__getitem__}
    exec(compile(source, "<late>", "exec"), names)
    gradient = transform(pjd.grad(names["f"]))
    assert np.isfinite(gradient(POINTS[0], STEPS + 1)).all()
    with pytest.raises(FAULTS[expression]) as raised:
        gradient(POINTS[0], STEPS - 5)
    assert [
        frame.lineno for frame in traceback.extract_tb(raised.tb) if frame.filename == "<late>"
    ] == [4]


def test_an_error_leaves_the_callers_array_as_it_was():
    def f(x, work):
        for t in range(500):
            work[t] = x[0] * t
        return work.sum()

    work = np.ones(400)
    with pytest.raises(IndexError):
        pjd.grad(f)(POINTS[0], work)
    np.testing.assert_array_equal(work, 1)


def test_a_variable_that_no_step_sets_stays_unset():
    def f(x):
        for d in DATA:
            if d > 10 * x[0] + 5:
                found = d
        return found

    with noting() as notes, pytest.raises(UnboundLocalError):
        pjd.grad(f)(POINTS[0])
    assert_compiled(notes)


def test_a_list_outgrows_its_first_room():
    def f(x):
        values = [x[0]]
        while values[-1] < 3:
            values.append(values[-1] + 1e-4 * (1 + x[1]))
        return np.mean(values[:9000])

    with noting(Loops.LONG) as notes:
        assert_right(f, POINTS[0], pjd.value_and_grad(f)(POINTS[0]))
    assert_compiled(notes)


def test_a_write_into_an_argument_by_its_other_name_is_refused():
    def f(x, other):
        for t in range(500):
            x[t % 6] += other[(t + 1) % 6]
        return x.sum()

    x = POINTS[0].copy()
    with pytest.raises(pjd.DifferentiationError, match="another name"):
        pjd.grad(f)(x, x)


def test_an_array_that_a_list_holds_is_not_changed_behind_it():
    def f(x):
        y, history = x, []
        for d in DATA:
            y = np.sin(y + d)
            history.append(y)
        y *= 2
        return np.sum(history[-1])

    with pytest.raises(pjd.DifferentiationError, match="put into a list"):
        pjd.grad(f)(POINTS[0])


@pytest.mark.parametrize("size, is_compiled", [(100, True), (20_000, False)])
def test_a_few_steps_on_large_arrays_stay_statements(size, is_compiled):
    def f(v):
        for _ in range(400):
            v = np.where(v > 0.5, 0.999 * v, np.sin(v) + 0.01)
        return np.sum(v)

    report = str(pjd.explain(pjd.grad(f), np.linspace(0.1, 1, size)))
    assert report.startswith("Compiled") == is_compiled
    assert ("large arrays" in report) != is_compiled
