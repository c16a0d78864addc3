"""Python's own branches on mapped values, against plain Python member by member."""

import bisect
import contextlib
import dataclasses
import heapq
import inspect
import math
from collections import deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest

import pyjdiff as pjd
from pyjdiff._ir.program import statements_in
from pyjdiff._trace.tape import CURRENT

#: Each of them is the first member in some order, so each side is traced off its path.
XS = np.array([-2.3, -0.4, 0.3, 0.9, 1.7, 3.2])
TABLE = np.array([2.0, 3.0, 5.0])
Pair = namedtuple("Pair", "low high")
CASES = {}


def case(f):
    CASES[f.__name__] = f
    return f


@dataclasses.dataclass
class Tank:
    level: float
    spilled: float = 0.0

    def fill(self, amount):
        self.level += amount
        if self.level <= 1:
            return 0.0
        self.spilled += self.level - 1
        self.level = 1.0
        return self.spilled


class LeakyTank(Tank):
    def fill(self, amount):
        if amount > 0.5:
            return 2 * super().fill(amount / 2)
        return super().fill(amount)


class Slotted:
    __slots__ = ("value",)


@case
def chain(x):
    if x < -1:
        y = x * x
    elif x < 0.5:
        y = 2
    elif x < 2:
        y = np.sin(x)
    else:
        y = 1 / x
    return y * x


@case
def expressions(x):
    return np.hypot(x if x > 0 else 2 * x, np.clip(x, a_min=0 if x > 1 else -1, a_max=2)) + x * (
        3 if -1 < x <= 1 else 5 if x > 3 or not x > -2 else 7
    )


@case
def logic_as_values(x):
    inside, other = x > -1 and x < 2, not (x > 0 or x < -2)
    return x * inside + x * x * other + (np.maximum(x, 0) or 4.0) + bool(x > 1) * x + (0 < x < 1)


@case
def early_returns(x):
    def rate(v):
        if v < 0:
            return 0.0
        for start in range(20):
            if start / 4 <= v < start / 4 + 0.1:
                return v * start
        return v**3

    return rate(x) + rate(x + 1)


@case
def continue_and_break(x):
    total = 0
    for i, weight in enumerate(np.linspace(0.5, 2, 12)):
        if x * weight < -1:
            continue
        if total > 4 and x > 0:
            break
        total += x * weight + i
    else:
        total = total * x
    return total + i * x


@case
def nested_loops(x):
    total = 0.0
    for i in range(3):
        j = 0
        while j < 4:
            j += 1
            if x * j > i + 0.5:
                break
            total += x * j
        if total < -20:
            break
    return total + j


@case
def array_writes(x):
    plain, traced = np.zeros(4), x * np.ones(4)
    head = traced[:2]
    if x > 0:
        plain[0] = 1.5
        head *= x
        fresh = np.zeros(4)
        fresh[2] = x
    else:
        plain[1:] += x
        fresh = np.ones(4)
    fresh[0] = x * x
    if x > 1:
        plain.fill(2.0)
    return np.sum((plain + fresh) * traced * np.arange(1, 5)) + head[1]


@case
def objects(x):
    tank, slotted, table, items = LeakyTank(0.2), Slotted(), {"a": 1.0, "b": x}, [x, 2.0]
    slotted.value = 1.0
    spilled = sum(tank.fill(x * share) for share in (0.3, 0.5, 0.9))
    if x > 0.5:
        table["a"] += x
        items.append(x * x)
        slotted.value = x
    else:
        table["b"] = items[0] = 3.0
        items.append(1)
    return spilled + tank.level + table["a"] * table["b"] + sum(items) * slotted.value


@case
def objects_from_an_iterator(x):
    tanks = [Tank(0.1 * i) for i in range(4)]
    for tank in tanks:
        if x < tank.level:
            break
        tank.level += x
    return sum(i * tank.level for i, tank in enumerate(tanks))


@case
def new_containers(x):
    if x > 0:
        made = {"pair": Pair(x, 2.0), "tank": Tank(x), "list": [x, 1]}
        same = made["list"]
    else:
        same = [0.5, x * x]
        made = {"pair": Pair(1.0, x), "tank": Tank(0.5, x), "list": same}
    same[0] = same[0] * x
    return made["pair"].low * made["pair"].high + made["tank"].fill(0.3) + sum(made["list"])


@case
def comprehensions(x):
    items = [x * k if x > k else k for k in range(-2, 8)]
    table = {k: -x if x < k else x * x for k in range(3)}
    return sum(v * v if v > 1 else v for v in items) + sum(table.values())


@case
def cells(x):
    count = 0.0

    def add(v):
        nonlocal count
        if v > 0:
            count += v * v

    if x < -1:
        return x
    scale = 2 * x
    add(x), add(x - 1)
    return count + sum(scale * k for k in range(3))


@case
def guarded_operations(x):
    v, i = float(x), int(x)
    total = math.sqrt(v - 1) + math.acosh(v) + (v - 1) ** 0.5 if v > 1 else math.log(1.5 - v)
    if i != 0:
        total += v / i + 7 // i
    if 0 <= i < 3:
        total += TABLE[i] * x
    if x > 0:
        total += np.linalg.cholesky(x * np.eye(2))[0, 0] + np.sqrt(x) + math.floor(np.log(x))
    return total


@case
def numbers(x):
    root = np.sqrt(x) if x > 0 else math.nan
    missing = 1.0 if math.isnan(root) else 0.0
    return min(x, 1.0) * max(x, -1, x * x - 2) + math.floor(x) * x + math.ceil(x) + missing


@case
def inside_try_and_with(x):
    with np.errstate(all="ignore"):
        y = np.log(x) if x > 0 else x
    try:
        if x > 1:
            y = y + {}["missing"]
        y = y * 2
    except KeyError:
        y = y * x
    finally:
        y = y + 1
    return y


@case
def objects_that_only_a_collection_holds(x):
    owner = Tank(np.ones((3, 2)), deque([Tank(0.1), Tank(0.9)]))
    boxed = np.array([SimpleNamespace(level=1.0), None])
    for i, row in enumerate(owner.level):
        if x < i:
            break
        row[0] = 3.0
    for tank in owner.spilled:
        if x < tank.level:
            break
        tank.level = x * x
    if x > 1:
        boxed[0].level = x
    return x * np.sum(owner.level) + sum(t.level for t in owner.spilled) + boxed[0].level


@case
def a_compiled_loop_with_several_exits(x):
    y, steps = x * x + 0.1, 0
    while y < 20:
        y, steps = y * 1.7, steps + 1
        if steps > 5:
            break
        if 9 < y < 11:
            return -y
    else:
        y = y * x
    return y + steps


@case
def a_compiled_loop_in_a_side(x):
    if x > 0:
        while x < 10:  # which would not end on the other side
            x = x * 2
        levels = np.zeros(3)
        for i in range(600):
            levels[i % 3] += np.sin(x + i)
        return levels[0] + x
    return x


@case
def the_list_of_a_compiled_loop(x):
    items = []
    for i in range(400):
        items.append(np.sin(x * i / 400) * x)
    if x > 0:
        items[3] = x * x
    return items[3] + items[-1]


JOINED = list(CASES)


@case
def strings(x):
    def phase(v):
        return "wet" if v > 0 else "dry"

    return {"wet": x * x, "dry": 3 * x}[phase(x)] * (2 if x > 1 else 1)


@case
def list_lengths(x):
    kept = [x * k for k in range(3) if x > k]
    return len(kept) * x + sum(kept) + sum(x * k for k in range(2) if x < k)


@case
def plain_numbers_as_keys(x):
    k = 0
    for i, edge in enumerate([-1, 0, 1]):
        if x > edge:
            k = i + 1
    return [x, 2 * x, x * x, 5.0][k] + sum(range(k)) + (x, 1.0)[not x > 2]


@case
def chosen_arrays_are_written(x):
    a, b = np.zeros(2), x * np.ones(2)
    chosen = a if x > 0 else b
    chosen[0] = 7 * x
    row = a[:1] if x > 1 else b[:1]
    b[0] += x
    return a[0] + 2 * b[0] + 3 * row[0]


@case
def a_number_or_an_array_without_axes(x):
    held = np.array(x * x)
    chosen = held if x > 0 else 1.0
    chosen += x
    return held + 2 * chosen


@case
def chosen_objects(x):
    first, second = Tank(0.0), Tank(0.5)
    (first if x > 0 else second).fill(x / 4)
    return first.level + 3 * second.level


@case
def identity(x):
    found, low, high = False, Pair(1.0, 2.0), Pair(3.0, 4.0)
    if x > 0:
        found = True
    pair, array = (low, TABLE) if x > 1 else (high, -TABLE)
    return x * (found is True) + x * x * (pair is low) + 5 * (array is TABLE)


@case
def bound_on_one_side(x):
    if x > 0:
        root = np.sqrt(x)
    maybe = None if x < 1 else x
    return (root if x > 0 else 0.0) + (0 if maybe is None else maybe)


@case
def decided_by_python_itself(x):
    heap = [1.0]
    if x > 0:
        heapq.heappush(heap, 0.25)
    is_dosing = any(start <= x < start + 0.5 for start in range(2))
    return sorted([x, 0.5])[0] * bisect.bisect([-1, 2], x) + is_dosing * x + heap[0]


@case
def a_long_schedule(x):
    return x * sum(start for start in range(12) if start / 4 <= x < start / 4 + 0.1)


@case
def a_caller_catches(x):
    def checked(v):
        if v < 0:
            raise ValueError(v)
        return v * v

    try:
        return checked(x)
    except ValueError:
        return 3 * x


@case
def leaves_a_with(x):
    log = []

    @contextlib.contextmanager
    def noting():
        yield
        log.append(2.0)

    def f():
        with noting(), np.errstate(all="ignore"):
            if x > 0:
                return x * x
        return x

    return f() * sum(log)


@case
def an_iterator_goes_on(x):
    items = iter([1.0, 2.0, 3.0, 4.0, 5.0])
    for _, item in zip(range(3), items):
        if x < item:
            break
    return x * next(items)


@case
def integer_arrays_and_generators(x):
    def steps():
        yield x if x > 1 else 2 * x

    counts = np.zeros(2, int)
    if x > 0:
        counts[0] += 1
    return x * counts[0] + sum(steps())


@case
def a_closure_of_one_side(x):
    def scaled(v):
        return lambda: v * x

    if x < 0:
        return x
    f = scaled(x * x)
    if x > 1 and x < 3:
        return 1.0
    return f()


class Countdown:
    left = 3

    def __iter__(self):
        return self

    def __next__(self):
        self.left -= 1
        if self.left < 0:
            raise StopIteration
        return self.left


@case
def an_iterator_of_ones_own(x):
    for k in (countdown := Countdown()):
        if x > k:
            break
    return x * countdown.left


def slopes(f, xs, h=1e-6):
    return np.array([(f(x + h) - f(x - h)) / (2 * h) for x in xs])


@pytest.mark.parametrize("name", CASES)
def test_each_member_takes_its_own_side(name):
    f = CASES[name]
    for xs in (XS, XS[::-1], np.roll(XS, 3)):
        np.testing.assert_allclose(pjd.vmap(f)(xs), [f(x) for x in xs], rtol=1e-12)
    assert np.geterr()["invalid"] == "warn"


@pytest.mark.parametrize("name", CASES)
def test_gradients(name):
    f, xs = CASES[name], XS + 0.013
    expected = slopes(f, xs)
    total = pjd.jit(pjd.grad(lambda xs: np.sum(pjd.vmap(f)(xs))))
    np.testing.assert_allclose(total(xs), expected, rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(total(xs[::-1].copy()), expected[::-1], rtol=1e-6, atol=1e-7)
    np.testing.assert_allclose(pjd.vmap(pjd.grad(f))(xs), expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", ["chain", "objects", "array_writes", "strings", "numbers"])
def test_in_the_functions_of_scan_while_loop_and_cond(name):
    f = CASES[name]

    def by_scan(p):
        return pjd.scan(lambda total, x: (total + f(p * x), None), 0.0, XS)[0]

    def by_while(p):
        def test(state):
            return True if state[0] < len(XS) - 1 else state[0] < len(XS)

        step = lambda state: (state[0] + 1, state[1] + f(p * XS[state[0]]))
        return pjd.while_loop(test, step, (0, 0.0))[1]

    def by_cond(p):
        return np.sum(pjd.vmap(lambda x: pjd.cond(x > -9, f, np.negative, p * x))(XS))

    plain = lambda p: sum(f(p * x) for x in XS)
    for g in (by_scan, by_while, by_cond):
        value, slope = pjd.value_and_grad(g)(1.01)
        np.testing.assert_allclose([value, slope], [plain(1.01), *slopes(plain, [1.01])], 1e-6)


@pytest.mark.parametrize("name", JOINED)
def test_a_joined_function_is_called_once(name):
    calls = []
    pjd.vmap(lambda x: calls.append(1) or CASES[name](x))(XS)
    assert calls == [1]


def test_ten_branches_make_ten_statements():
    def f(x, p):
        for k in range(10):
            if np.sin(k * x) > 0:
                x = x * p + 1
        return x

    def traced(p):
        result = pjd.vmap(f, (0, None))(XS, p)
        batch = next(s for s in CURRENT.tape.statements if s.op == "batch")
        assert sum(s.op == "cond" for s in statements_in(batch.programs[0])) == 10
        return result

    np.testing.assert_allclose(pjd.jit(traced)(0.9), [f(x, 0.9) for x in XS])


def test_nested_maps_and_unmapped_decisions():
    def f(x, y, p):
        if x > y:
            return x * p if p > 0 else y
        return y * y if x > 0 else p

    compiled = pjd.jit(lambda p: pjd.vmap(lambda x: pjd.vmap(lambda y: f(x, y, p))(XS / 2))(XS))
    for p in (2.0, -1.0, 3.0):
        np.testing.assert_allclose(compiled(p), [[f(x, y, p) for y in XS / 2] for x in XS])


def line_with(text, f):
    """How a message names the line of `f` that has this text."""
    lines, first = inspect.getsourcelines(f)
    return f"py:{next(i for i, line in enumerate(lines, first) if text in line)}"


def raises(x):
    if x < 0:
        raise ValueError(f"{int(x)} is negative")
    return np.sqrt(x)


def asserts(x):
    assert 0 <= x < 100, "negative"
    return np.sqrt(x)


def fails(x):
    return np.sqrt(x) if x >= 0 else x + None  # negative


@pytest.mark.parametrize("f", [raises, asserts, fails])
def test_a_side_that_raises_is_a_guard(f):
    compiled, good = pjd.jit(pjd.vmap(f)), np.array([4.0, 9.0])
    np.testing.assert_allclose(compiled(good), [2, 3])
    for bad in ([4.0, -1.0], [-1.0, 4.0]):
        with pytest.raises(pjd.DifferentiationError, match=line_with("negative", f)):
            compiled(np.array(bad))
        with pytest.raises(pjd.DifferentiationError, match=line_with("negative", f)):
            pjd.scan(lambda c, x: (c + f(x), None), 0.0, np.array(bad))
    unreached = pjd.vmap(lambda x: f(x) if x > 1 else x)
    np.testing.assert_allclose(unreached(np.array([-1.0, 4.0])), [-1, 2])


def test_a_join_rounds_no_integer(mode):
    def f(x, n, other=0.5):
        chosen = n if x > 0 else other
        return chosen % 2

    xs, large = np.array([1.0, -1.0, 1.0]), 2**53 + 1
    assert mode(pjd.vmap(lambda x: f(x, large)))(xs).tolist() == [1, 0.5, 1]
    assert mode(pjd.vmap(lambda x: f(x, 2**24 + 1, np.float32(0.5))))(xs).tolist() == [1, 0.5, 1]
    mapped = mode(pjd.vmap(f))
    assert mapped(xs, np.array([3, large, 4])).tolist() == [1, 0.5, 0]
    assert mapped(xs, np.array([large, 3, 4])).tolist() == [1, 0.5, 0]
    with pytest.raises(pjd.DifferentiationError, match=line_with("chosen = ", f)):
        mode(pjd.vmap(f))(xs, np.array([3, 4, large]))


def test_an_error_on_both_sides_is_pythons_own():
    with pytest.raises(KeyError, match="low"):
        pjd.vmap(lambda x: {}["high"] if x > 0 else {}["low"])(XS)


def test_checks_in_a_side_hold_for_its_members():
    def root(x):
        if x > 0:
            return math.sqrt(x - 1)
        return 0.0

    f = pjd.vmap(root)
    np.testing.assert_allclose(f(np.array([-1.0, 5.0])), [0, 2])
    with pytest.raises(pjd.DifferentiationError, match=line_with("sqrt", root)):
        f(np.array([-1.0, 0.5]))


def shapes(x):
    return np.ones(2) if x > 0 else np.ones(3)  # here


def many_strings(x):
    text = ""
    for k in range(10):
        text += "a" if np.sin(k * x) > 0 else "b"  # here
    return text.count("a")


def recursion(x):
    return 1.0 if x < 0 else x * recursion(x - 1)  # here


def endless(x):
    while x > 0:  # here
        x -= 1  # here
        sorted(str(1))  # here, which no compiled loop can do
    return x


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (shapes, "cannot be joined"),
        (many_strings, "more than 64 paths"),
        (recursion, "never end"),
        (endless, "never end"),
    ],
)
def test_what_cannot_be_joined_is_refused_on_its_line(f, cause):
    with pytest.raises(pjd.DifferentiationError, match=f"(?s){cause}.*# here"):
        pjd.vmap(f)(XS)


def test_outside_objects_are_logs_or_are_assigned_first():
    log, record = [], Tank(0.0, 0)

    def f(x):
        record.level = 1.0
        for k in range(10):
            if x > k / 4:
                log.append("high")
                record.spilled += 1
                record.level = record.level * x
        return record.level

    expected = [f(x) for x in XS]
    np.testing.assert_allclose(pjd.vmap(f)(XS), expected)


@pytest.mark.parametrize("first", [-1.0, 1.0])
def test_state_that_one_side_keeps_is_refused(first):
    record, seen = Tank(1.0), {}

    def latch(x):
        if x > 0:
            record.level = 2.0
        return record.level * x

    def previous(x):
        level = record.level
        record.level = 1.0 if x > 0 else 3.0
        return level

    def remembers(x):
        if x > 0:
            seen["high"] = 1
        return x * len(seen)

    for f in (latch, previous, remembers):
        with pytest.raises(pjd.DifferentiationError):
            pjd.vmap(f)(np.array([first, -first]))
        record.level = 1.0


def test_jit_follows_what_only_one_side_reads_or_writes():
    settings, work = Tank(2.0), np.zeros(2)

    def f(x):
        work[:] = 1.0
        if x > 0:
            work[0] = x * settings.level
        else:
            work[1] = TABLE[0] + settings.spilled
        return work @ [1.0, 10.0]

    compiled = pjd.jit(pjd.vmap(f))
    for settings.level, settings.spilled in [(2.0, 0.0), (3.0, 0.0), (3.0, 1.0), (4.0, 2.0)]:
        np.testing.assert_allclose(compiled(XS), [f(x) for x in XS])
        np.testing.assert_allclose(pjd.vmap(f)(XS), [f(x) for x in XS])


def test_an_array_that_one_side_replaces_may_be_written_afterwards():
    def f(x):
        y = x * np.ones(3)
        for k in range(12):
            if np.sin(k * x) > 0:
                y = y * 0.5
            y[k % 3] += x
        return y

    np.testing.assert_allclose(pjd.vmap(f)(XS), [f(x) for x in XS])


def test_a_step_writes_into_its_carry_on_one_side():
    def step(levels, x):
        if x > 0:
            levels[int(x) % 2] += x * levels[2]
        else:
            levels[2] *= 2
        return levels, levels[0]

    def plain(p):
        levels = np.array([p, 1.0, p * p])
        return sum(step(levels, x)[1] for x in XS) + levels[1]

    def scanned(p):
        levels, firsts = pjd.scan(step, np.array([p, 1.0, p * p]), XS)
        return np.sum(firsts) + levels[1]

    np.testing.assert_allclose(
        pjd.value_and_grad(scanned)(0.7), [plain(0.7), *slopes(plain, [0.7])]
    )


def test_other_transforms_around_and_inside():
    def f(x):
        inner = pjd.checkpoint(lambda v: v**3 if v > 1 else np.sin(v))
        return (
            inner(x)
            if x > 0
            else pjd.scan(lambda c, k: (c * x if c > k else c + x, None), x, XS)[0]
        )

    np.testing.assert_allclose(pjd.vmap(f)(XS), [f(x) for x in XS])
    second = pjd.vmap(pjd.grad(pjd.grad(f)))(XS + 0.01)
    np.testing.assert_allclose(
        second, slopes(lambda x: slopes(f, [x], 1e-4)[0], XS + 0.01, 1e-4), 1e-4, 1e-5
    )
    assert pjd.eval_shape(pjd.vmap(CASES["array_writes"]), XS).shape == XS.shape
    assert pjd.vmap(CASES["guarded_operations"])(XS[:0]).shape == (0,)


def test_a_loop_whose_steps_may_each_end_it_does_not_nest():
    def f(x):
        for step in range(300):
            x = x * 1.02 + 0.01
            if abs(x) > 3.5:
                return step * x
        return x

    np.testing.assert_allclose(pjd.vmap(f)(XS), [f(x) for x in XS])


# Random programs


def random_program(seed):
    rng = np.random.default_rng(seed)
    pick = lambda *options: options[rng.integers(len(options))]
    place = lambda: pick("a", "b", "a", "v[0]", "v[1]", "t.level", "d['k']", "items[0]")
    constant = lambda: f"{rng.uniform(-1, 1):.3f}"
    comparison = lambda: f"{place()} + {constant()} * x {pick('<', '>=')} {constant()}"

    def test():
        return pick(
            *[comparison()] * 3,
            f"{comparison()} and {comparison()}",
            f"not ({comparison()} or {comparison()})",
            f"-0.7 < {place()} * x < {constant()}",
        )

    def value():
        return pick(
            f"np.sin({place()} + x)",
            f"{place()} * {place()} / 2 + {constant()}",
            constant(),
            f"np.cos({place()} if {test()} else x)",
            f"max({place()}, {constant()} * x)",
            f"helper({place()}, t)",
        )

    def block(depth, in_loop):
        for _ in range(rng.integers(1, 3) + (depth == 0)):
            kind = pick("assign", "assign", "if", "if", "for") if depth < 3 else "assign"
            if kind == "assign" or (kind == "for" and in_loop):
                yield pick(f"{place()} {pick('=', '+=')} {value()}", f"v *= np.cos({place()})")
                continue
            heads = [f"if {test()}:", f"elif {test()}:"][: rng.integers(1, 3)]
            heads = ["for i in range(2):"] if kind == "for" else heads
            for head in heads + ["else:"] * rng.integers(2):
                is_inside = in_loop or head.startswith("for")
                yield head
                yield from ("    " + line for line in block(depth + 1, is_inside))
                if kind == "if" and rng.random() < 0.3:
                    ends = ["break", "continue"] * 2 * is_inside
                    yield "    " + pick(f"return {value()}", *ends)

    return "\n    ".join([
        "def helper(u, t):", "if u > 0.1:", "    t.level += u / 3", "    return u * u",
        "return -u\ndef f(x):",
        "a, b, v, t, d, items = x, 0.4, np.zeros(2), Tank(0.3), {'k': x * x}, [0.2]",
        *block(0, False),
        "return a + 2 * b + v @ [3, 4] + 5 * t.level + 6 * d['k'] + 7 * items[0]",
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(24))
def test_random_programs(seed):
    exec(source := random_program(seed), names := {"np": np, "Tank": Tank})
    f, xs = names["f"], np.random.default_rng(seed).uniform(-2, 2, 16)
    check = lambda found, expected: np.testing.assert_allclose(
        found, expected, 1e-5, 1e-6, True, source
    )
    transform, expected = [
        (pjd.vmap(pjd.grad(f)), slopes),
        (pjd.grad(lambda xs: np.sum(pjd.vmap(f)(xs))), slopes),
        (pjd.vmap(f), lambda f, xs: [f(x) for x in xs]),
    ][seed % 3]
    check(pjd.vmap(f)(xs), [f(x) for x in xs])
    compiled = pjd.jit(transform)
    for points in (xs, -xs):
        check(compiled(points), expected(f, points))
