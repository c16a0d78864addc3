"""`jit(f)` returns what `f` would return now, whatever Python state has changed."""

import collections
import contextlib
import contextvars
import copy
import dataclasses
import datetime
import decimal
import enum
import functools
import heapq
import io
import itertools
import logging
import operator
import os
import pathlib
import sys
import threading
import time
import tracemalloc
import types
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.sparse
import scipy.special
import torch
from helpers import assert_same, executables
from scipy.optimize import approx_fprime
from scipy.sparse.linalg import splu
from scipy.spatial import KDTree

import pyjdiff as pjd
from pyjdiff import nn

pytestmark = pytest.mark.filterwarnings("error:.*traced anew")
may_be_slow = pytest.mark.usefixtures("no_warnings")

X = np.array([1.0, 2.0, 3.0])
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def no_warnings():
    warnings.filterwarnings("ignore", ".*traced anew")


def follows(scenario, steps=5):
    """`scenario()` gives `f` and `change(step)`. Compares `jit(f)` with `f`; returns the traces."""
    traces, results = [], []
    for transform in (lambda f: f, pjd.jit):
        f, change = scenario()
        traces.clear()
        call = transform(lambda x, f=f: (traces.append(None), f(x))[1])
        results.append([])
        for step in range(steps):
            change(step)
            results[-1].append(copy.deepcopy(call(X + step % 2)))
    assert_same(results[1], results[0], rtol=1e-9)
    return len(traces)


# Each way to hold a value: from the value, a function that reads it and one that replaces it.


def in_global(value):
    space = {"held": value}
    return eval("lambda: held", space), functools.partial(space.__setitem__, "held")


def in_cell(value):
    def replace(new):
        nonlocal value
        value = new

    return lambda: value, replace


def holder(make, read, key="held", write=setattr):
    def hold(value):
        owner = make()
        write(owner, key, value)
        return lambda: read(owner), functools.partial(write, owner, key)

    return hold


def rebuilt(make, read):
    """A new container for each new value."""

    def hold(value):
        get, replace = in_cell(make(value))
        return lambda: read(get()), lambda new: replace(make(new))

    return hold


class Plain:
    @property
    def shown(self):
        return self.held

    def get(self):
        return self.held

    def __call__(self):
        return self.held

    def __getitem__(self, _):
        return self.held

    def __neg__(self):
        return self.held

    def __radd__(self, _):
        return self.held


class Derived(Plain):
    def get(self):
        return super().get()


class Slotted:
    __slots__ = ("held",)


class Forwarding:
    def __getattr__(self, name):
        return self.__dict__[name.removeprefix("get_")]


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    held: object


@dataclasses.dataclass
class Options:
    held: object
    other: object = pathlib.Path("out")


def in_class(read):
    def hold(value):
        base = type("Base", (), {"held": value})
        derived = type("Derived", (base,), {})
        return lambda: read(derived), functools.partial(setattr, base, "held")

    return hold


def in_default(value):
    def read(held=value, *, unused=0):
        return held

    return read, lambda new: setattr(read, "__defaults__", (new,))


def in_module(value):
    module = sys.modules["settings_of_a_test"] = types.ModuleType("settings_of_a_test")
    module.held = value

    def read():
        from settings_of_a_test import held

        return held

    return read, functools.partial(setattr, module, "held")


def unpacked(pair):
    _, (held,) = pair
    return held


def item(make, read, key="held"):
    return holder(make, read, key, operator.setitem)


HELD = lambda owner: owner.held
HOOKED = {
    "global": in_global,
    "cell": in_cell,
    "default": in_default,
    "import": in_module,
    "attribute": holder(Plain, HELD),
    "property": holder(Plain, lambda owner: owner.shown),
    "method": holder(Plain, lambda owner: owner.get()),
    "super": holder(Derived, lambda owner: owner.get()),
    "operators": holder(Plain, lambda owner: owner() + owner[0] + -owner + (0 + owner)),
    "getattr": holder(Plain, lambda owner: getattr(owner, "held", None)),
    "vars": holder(Plain, lambda owner: vars(owner)["held"]),
    "partial": holder(Plain, lambda owner: functools.partial(HELD, owner)()),
    "slot": holder(Slotted, HELD),
    "__getattr__": holder(Forwarding, lambda owner: owner.get_held),
    "namespace": holder(types.SimpleNamespace, HELD),
    "module": holder(lambda: types.ModuleType("settings"), HELD),
    "function": holder(lambda: lambda: None, HELD),
    "class": in_class(HELD),
    "new instance": in_class(lambda cls: cls().held),
    "dict": item(dict, lambda table: table["held"]),
    "get": item(dict, lambda table: table.get("held", 0)),
    "items": item(dict, lambda table: sum(value for _, value in table.items())),
    "values": item(collections.OrderedDict, lambda table: sum(table.values())),
    "keywords": item(dict, lambda table: (lambda held: held)(**table)),
    "merged": item(
        dict, lambda table: {**table}["held"] + dict(table)["held"] + (table | {})["held"]
    ),
    "list": item(lambda: [0.0, 0.0], lambda row: row[-1], 1),
    "slice": item(lambda: [0.0, 0.0], lambda row: row[1:][0] + (row + row)[3], 1),
    "star": item(lambda: [0.0], lambda row: (lambda held: held)(*row), 0),
    "zip": item(
        lambda: [0.0], lambda row: sum(a * i for i, (a, _) in enumerate(zip(row, row), 1)), 0
    ),
    "numpy": item(lambda: [0.0], lambda row: np.stack(row)[0], 0),
    "tree": item(dict, lambda table: pjd.tree.leaves(table)[0]),
    "returned": rebuilt(lambda value: [value], lambda row: pjd.cond(True, lambda: row, list)[0]),
    "unpacked": rebuilt(lambda value: ("label", [value]), unpacked),
    "named tuple": rebuilt(lambda value: Pair(0, value), lambda pair: pair.second),
    "replace": rebuilt(Options, lambda options: dataclasses.replace(options, other=1).held),
    "deque": item(lambda: collections.deque([0.0]), lambda row: row[0], 0),
    "chain map": item(collections.ChainMap, lambda table: table["held"]),
    "dict subclass": item(type("Table", (dict,), {}), lambda table: table["held"]),
    "dataclass": rebuilt(Record, lambda record: record.held + pjd.tree.leaves(record)[0]),
}


class Described:
    class Doubler:
        def __get__(self, instance, _):
            return 2 * instance.held

    doubled = Doubler()

    def __enter__(self):
        return self.held

    def __exit__(self, *_):
        pass

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.held)


class Intercepting:
    def __getattribute__(self, name):
        return object.__getattribute__(self, name.removeprefix("get_"))


def entered(owner):
    with owner as held:
        return held


def matched(owner):
    match owner:
        case Plain(held=held):
            return held


def behind_library(value):
    read, replace = in_global(value)
    return lambda: np.apply_along_axis(lambda _: read(), 0, X), replace


UNHOOKED = {
    "descriptor": holder(Described, lambda owner: owner.doubled),
    "with": holder(Described, entered),
    "__array__": holder(Described, lambda owner: np.asarray(owner) * 1),
    "__getattribute__": holder(Intercepting, lambda owner: owner.get_held),
    "attrgetter": holder(Plain, operator.attrgetter("held")),
    "copy": holder(Plain, lambda owner: copy.deepcopy(owner).held),
    "match": holder(Plain, matched),
    "pandas": item(dict, lambda table: pd.DataFrame(table, range(3)).rolling(1).sum().values[:, 0]),
    "callback": behind_library,
}


def scenario_of(hold, kind):
    def scenario():
        array = X.copy()
        read, replace = hold(0.5 if kind == "float" else array)
        changes = {
            "float": lambda step: replace(0.5 + step),
            "new array": lambda step: replace(X + step),
            "refilled array": lambda step: np.add(array, step, out=array),
        }
        return pjd.value_and_grad(lambda x: np.sum(x**2 * (read() - 4))), changes[kind]

    return scenario


@pytest.mark.parametrize("name", HOOKED)
def test_changes_cost_no_new_traces(name):
    assert follows(scenario_of(HOOKED[name], "new array"), 3) == 1
    assert follows(scenario_of(HOOKED[name], "refilled array"), 3) == 1
    assert follows(scenario_of(HOOKED[name], "float"), 4) == 2


@pytest.mark.parametrize("name", UNHOOKED)
def test_changes_that_code_without_hooks_reads(name):
    for kind in ("float", "new array", "refilled array"):
        follows(scenario_of(UNHOOKED[name], kind), 3)
    assert follows(lambda: (scenario_of(UNHOOKED[name], "new array")()[0], lambda _: None), 3) == 1


def changing(make, f, change):
    def scenario():
        state = make()
        return lambda x: f(x, state), lambda step: change(state, step)

    return scenario


def redefine_in_place(state, step):
    state.f.__code__ = eval(f"lambda x: x ** {step}").__code__


def namespace(**values):
    return lambda: types.SimpleNamespace(**copy.deepcopy(values))


def set_value(values):
    return lambda state, step: setattr(state, "value", values[step % len(values)])


def subclass_of_plain():
    return type("Fresh", (Plain,), {"held": 1.0})()


SAME_AT_FIRST_SIGHT = {
    "zeros": (lambda x, s: np.copysign(x, s.value), [0.0, -0.0]),
    "types": (lambda x, s: x * len(str(s.value)), [1, 1.0, True, np.float32(1)]),
    "times": (
        lambda x, s: x * s.value.astype(float),
        [np.timedelta64(1, "h"), np.timedelta64(60, "m")],
    ),
    "decimals": (lambda x, s: x * len(str(s.value)), [decimal.Decimal(d) for d in ("1.0", "1.00")]),
    "shapes": (lambda x, s: x.sum() * s.value, [np.ones(2), np.ones((2, 1)), np.ones(2, "f4")]),
    "orders": (lambda x, s: x * next(iter(s.value.values())), [{"a": 1, "b": 2}, {"b": 2, "a": 1}]),
    "lengths": (lambda x, s: x * len(s.value) if s.value else x, [[], [5], [5, 5]]),
    "sets": (lambda x, s: x * ("a" in s.value), [{"a"}, {"b"}]),
    "keys": (lambda x, s: x * ("a" in s.value), [{"a": 0}, {}]),
    "functions": (lambda x, s: s.value(x), [np.sin, lambda x: 2 * x, lambda x: 3 * x]),
    "optional": (lambda x, s: x if s.value is None else x * s.value, [None, X]),
    "masks": (lambda x, s: x[s.value], [X > 1, X > 2, X < 3]),
    "strings": (lambda x, s: x * (s.value == "a"), [np.array(list(t)) for t in ("abc", "aab")]),
    "programs": (lambda x, s: s.value(x), [pjd.jit(np.sin), pjd.grad(lambda x: x @ x)]),
    "slices": (lambda x, s: x[s.value].sum() * s.value.stop, [slice(0, 2), slice(1, 3)]),
    "dates": (lambda x, s: x * s.value.day, [datetime.date(2001, 1, day) for day in (1, 2)]),
    "accessors": (lambda x, s: x * s.value.str.len()[0], [pd.Series([t]) for t in ("a", "bb")]),
    "offsets": (lambda x, s: x * np.arange(9.0)[s.value : s.value + 3], [0, 3, 6, 1]),
}


@pytest.mark.parametrize("name", SAME_AT_FIRST_SIGHT)
def test_values_that_must_be_told_apart(name):
    f, values = SAME_AT_FIRST_SIGHT[name]
    follows(changing(types.SimpleNamespace, f, set_value(values)))


@pytest.mark.parametrize("name", ["zeros", "types", "times", "decimals"])
def test_static_arguments_that_must_be_told_apart(name):
    f, values = SAME_AT_FIRST_SIGHT[name]
    plain = lambda x, value: f(x, types.SimpleNamespace(value=value))
    compiled = pjd.jit(plain, static_argnums=1)
    assert_same([compiled(X, value) for value in values], [plain(X, value) for value in values])


LIBRARY_STATE = {
    "code": (lambda: types.SimpleNamespace(f=lambda x: x), lambda x, s: s.f(x), redefine_in_place),
    "method": (
        subclass_of_plain,
        lambda x, s: x * s.get() * s(),
        lambda s, k: setattr(type(s), ["get", "__call__"][k % 2], lambda _: 2.0 + k),
    ),
    "shadowed": (
        subclass_of_plain,
        lambda x, s: x * s.held,
        lambda s, k: vars(s).update(held=5.0) if k % 2 else vars(s).clear(),
    ),
    "long list": (
        lambda: [1.0] * 1000,
        lambda x, s: x * sum(s[i] for i in range(1000)) * max(s),
        lambda s, k: s.__setitem__(777, 2.0 + k),
    ),
    "one element": (
        lambda: pd.DataFrame({"y": np.ones(50_000)}),
        lambda x, s: x * s.y.sum(),
        lambda s, k: s.iloc.__setitem__((31_415, 0), 2.0 + k),
    ),
    "sparse": (
        lambda: scipy.sparse.csr_array(np.eye(3)),
        lambda x, s: s @ x,
        lambda s, k: s.data.fill(k),
    ),
    "spline": (
        lambda: scipy.interpolate.CubicSpline(np.arange(5.0), np.arange(5.0) ** 2),
        lambda x, s: s(x),
        lambda s, k: s.c.__imul__(2),
    ),
    "tensor": (lambda: torch.ones(3), lambda x, s: x * s.numpy(), lambda s, k: s.fill_(k)),
    "masked": (
        lambda: np.ma.array(X, mask=[0, 0, 0]),
        lambda x, s: x * s.sum(),
        lambda s, k: setattr(s, "mask", [k % 2, 0, 0]),
    ),
    "tensor's gradient": (
        lambda: torch.ones(3, requires_grad=True),
        lambda x, s: x * s.grad.numpy(),
        lambda s, k: (s * k).sum().backward(),
    ),
    "array's method": (
        lambda: (matrix := np.eye(3), matrix.dot),
        lambda x, s: s[1](x),
        lambda s, k: s[0].fill(k),
    ),
    "called back": (
        type("Density", (), {"__call__": lambda self, z: self.scale * z}),
        lambda x, s: x * scipy.integrate.fixed_quad(s, 0, 1)[0] * approx_fprime(X[:1], s).sum(),
        lambda s, k: setattr(s, "scale", k),
    ),
    "thread's own": (
        type("Local", (threading.local,), {}),
        lambda x, s: x * s.scale,
        lambda s, k: setattr(s, "scale", k),
    ),
    "enumeration": (
        lambda: enum.Enum("Phase", "SOLID").SOLID,
        lambda x, s: x * s.scale,
        lambda s, k: setattr(s, "scale", k),
    ),
    "context": (
        lambda: contextvars.ContextVar("scale"),
        lambda x, s: x * s.get(),
        lambda s, k: s.set(k),
    ),
    "factorisation": (
        types.SimpleNamespace,
        lambda x, s: x * s.lu.solve(X) * s.tree.query(X)[0],
        lambda s, k: vars(s).update(
            lu=splu(scipy.sparse.csc_array(np.diag(X + k))), tree=KDTree(k * np.eye(3))
        ),
    ),
    "rows": (
        lambda: [[1.0, 2.0] for _ in range(300)],
        lambda x, s: x * np.sum(s),
        lambda s, k: s[77].__setitem__(1, k),
    ),
    "no rule": (X.copy, lambda x, s: x * scipy.special.mathieu_a(1, s), lambda s, k: s.fill(k)),
    "view": (
        lambda: (base := np.zeros(6), base[::2]),
        lambda x, s: x * s[1],
        lambda s, k: s[0].fill(k),
    ),
    "identity": (
        lambda: [Plain(), None],
        lambda x, s: x * (s[0] is s[1]),
        lambda s, k: s.__setitem__(1, s[0] if k % 2 else Plain()),
    ),
    "layer": (
        lambda: (norm := nn.LayerNorm(), nn.Sequential([norm])),
        lambda x, s: s[1](s[1].init(GENERATOR, x), x),
        lambda s, k: setattr(s[0], "eps", 0.1 + k),
    ),
    "solver": (
        namespace(rates=X),
        lambda x, s: scipy.integrate.quad(lambda t: np.exp(-t * (x @ s.rates)), 0, 1)[0],
        lambda s, k: s.rates.fill(k),
    ),
    "scan": (
        namespace(rates=X, series=X),
        lambda x, s: pjd.scan(lambda c, v: (c * s.rates + v, c), x, s.series)[1],
        lambda s, k: (s.rates.fill(k), s.series.fill(-k)),
    ),
    "vmap": (
        namespace(batch={"rows": np.eye(3)}),
        lambda x, s: pjd.vmap(lambda batch: batch["rows"] @ x)(s.batch),
        lambda s, k: s.batch["rows"].fill(k),
    ),
    "captured parameters": (
        namespace(params={"w": X}),
        lambda x, s: pjd.grad(lambda p: np.sum(p["w"] ** 2 * x))(s.params),
        lambda s, k: s.params.update(w=X * k),
    ),
}
GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize("name", LIBRARY_STATE)
def test_other_state(name):
    follows(changing(*LIBRARY_STATE[name]), 4)


def test_methods_and_partials_under_a_transform():
    class Model:
        y = X

        def loss(self, w, extra):
            return np.sum((w - self.y) * extra["scale"] * w)

    model, extra = Model(), {"scale": X.copy()}
    slope = pjd.jit(pjd.grad(functools.partial(model.loss, extra=extra)))
    for k in range(3):
        model.y, extra["scale"][0] = X * k, k
        assert_same(slope(X), (2 * X - model.y) * extra["scale"])


def test_attributes_of_arguments_and_of_their_keys():
    first, second = Plain(), Plain()
    f = pjd.jit(lambda data, weights: data.held * sum(k.held * w for k, w in weights.items()))
    for k in range(3):
        first.held, second.held = X * k, X + k
        assert_same(f(first, {second: 2.0}), 2 * first.held * second.held)


def test_a_refilled_tensor_as_an_argument():
    layer, params, batch = (
        nn.Dense(1, bias=False),
        {"weight": np.ones((1, 2), "f4")},
        torch.ones(1, 2),
    )
    slope = pjd.jit(pjd.grad(lambda p, x: layer(p, x).sum()))
    for k in range(3):
        assert slope(params, batch.fill_(k))["weight"].tolist() == [[k, k]]


@pytest.mark.parametrize("make", [pjd.optim.SGD, pjd.optim.AdamW])
def test_a_learning_rate_that_is_set(make):
    def scenario():
        optimiser = make(0.1)
        state = optimiser.init(X)
        return lambda p: optimiser.update(p, p, state), lambda k: setattr(optimiser, "lr", 0.5**k)

    assert follows(scenario) == 2


def test_a_variable_that_holds_not_implemented(mode):
    answer = NotImplemented
    assert mode(pjd.grad(lambda x: x * ((lambda: answer)() is NotImplemented)))(2.0) == 1


def test_a_global_that_appears():
    space = {}
    exec("def f(x):\n try: return x * scale\n except NameError: return x", space)
    f = pjd.jit(space["f"])
    assert f(2.0) == 2
    space["scale"] = 3
    assert f(2.0) == 6


def test_another_generator():
    def scenario():
        state = Plain()
        return lambda x: x * state.rng.random(), lambda k: setattr(state, "rng", make(k // 2))

    make = np.random.default_rng
    follows(scenario)


# State that the function writes


def rebinds(x, s):
    s.level = 0.5 * s.level + x
    return s.level.sum()


def updates_in_place(x, s):
    s.level *= 0.5
    s.level[1:] += x[1:]
    return s.level.sum()


def swaps_buffers(x, s):
    s.other[:] = 0.5 * s.level + x
    s.level, s.other = s.other, s.level
    return s.level - s.other


def counts(x, s):
    s.time += 0.5
    s.steps += 1
    return x * s.time / s.steps


def counts_for_a_helper(x, s):
    s.steps += 1
    return x * (lambda: getattr(s, "ste" + "ps"))()


def keeps_a_tree(x, s):
    s.table = {"mean": s.table["mean"] + x, "last": (x[0], "seen")}
    return s.table["mean"]


def writes_items(x, s):
    for key, value in s.table.items():
        s.table[key] = value + x
    return s.table["mean"]


def keeps_an_object(x, s):
    record = Plain()
    record.held = x + (s.record.held if s.record else 0)
    s.record = record
    return record.held


def writes_on_one_path(x, s):
    if x[0] > 1.5:
        s.level = s.other + x
        s.other = x * 3
        return x
    return s.level + x


def fills_a_cache(x, s):
    if "root" not in s.table:
        s.table["root"] = np.sqrt(s.level + 1)
    return x * s.table["root"]


def forgets(x, s):
    if hasattr(s, "last"):
        x = x + s.last
        del s.last
    else:
        s.last = 2 * x
    return x


def differentiates(x, s):
    def loss(x, table):
        table["mean"] = table["mean"] + x
        return np.sum(table["mean"] ** 2)

    return pjd.grad(loss)(x, s.table) + pjd.grad(loss)(x, table=s.table)


def writing(f):
    make = namespace(level=X, other=0 * X, time=0.0, steps=0, table={"mean": X}, record=None)
    return changing(make, f, lambda state, step: None)


@pytest.mark.parametrize(
    ("f", "traces"),
    [
        (rebinds, 1),
        (updates_in_place, 1),
        (swaps_buffers, 1),
        (counts, 2),
        (counts_for_a_helper, 2),
        (keeps_a_tree, 1),
        (writes_items, 1),
        (keeps_an_object, 2),
        (writes_on_one_path, 2),
        (fills_a_cache, 2),
        (forgets, 2),
        (differentiates, 1),
    ],
)
def test_state_that_is_written_and_read(f, traces):
    assert follows(writing(f), 7) == traces


def test_what_is_stored_is_real_and_keeps_its_aliases():
    state = types.SimpleNamespace(total=0.0, level=X.copy(), last=None)
    level = state.level

    def f(x):
        state.level += x
        state.total, before, state.last = state.total + float(x[0]), state.last, x
        return before

    compiled = pjd.jit(f)
    for k in range(1, 5):
        compiled(x := X.copy())
        assert state.last is x and state.level is level
        assert_same([state.total, level], [float(k), (k + 1) * X])


def test_globals_and_cells_that_are_written():
    space = {"total": 0.0}
    exec("def add(x):\n global total\n total += x\n return total", space)
    product = 1.0

    def f(x):
        nonlocal product
        product *= x
        return space["add"](product)

    compiled = pjd.jit(f)
    assert [compiled(2.0) for _ in range(4)] == [2, 6, 14, 30]
    assert (product, space["total"]) == (16, 30)


@may_be_slow
def test_a_captured_array_that_is_the_argument_too():
    def f(a):
        a *= 2
        return np.sum(a * X)

    compiled = pjd.jit(pjd.value_and_grad(f))
    assert compiled(X.copy())[0] == 28
    with pytest.raises(pjd.DifferentiationError, match="another name"):
        compiled(X)


def test_an_argument_that_is_changed_by_another_name():
    table = {"level": X}

    def f(given):
        table["level"] = 2 * table["level"]
        return given["level"]

    assert_same(pjd.jit(f)(table), 2 * X)


def test_holders_that_become_aliases():
    def f(x, s):
        s[0].held = x
        return s[1].held

    def change(s, step):
        s[0], s[1] = Plain(), Plain()
        s[1].held = 0 * X
        s[0] = s[step % 2]

    follows(changing(lambda: [None, None], f, change))


def remembers(x, s):
    s.append(x.sum())
    return np.mean(list(s)[-2:])


def takes(x, s):
    s.append(len(s))
    return x * s.pop(0) if len(s) > 2 else x


def keeps_a_heap(x, s):
    heapq.heappush(s, -len(s))
    return x * s[0]


def rotates(x, s):
    key, value = next(iter(s.items()))
    del s[key]
    s[key] = value
    return x * value


def overlapping(x, s):
    s[1][:] += x
    return s[0].sum()


class Ticker:
    count = 0.0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        return self.count

    def __enter__(self):
        return next(self)

    def __exit__(self, *_):
        pass


def numbers():
    yield from itertools.count(1.0)


def first_of(values):
    for value in values:
        return value


def shared_list():
    return (row := [0.0]), row.append


@may_be_slow
@pytest.mark.parametrize(
    ("make", "f"),
    [
        (list, remembers),
        (lambda: collections.deque(maxlen=3), remembers),
        (list, takes),
        (list, keeps_a_heap),
        (lambda: (base := np.zeros(5), base[1:4]), overlapping),
        (shared_list, lambda x, s: (s[1](1.0), x * len(s[0]))[1]),
        (lambda: collections.defaultdict(float), lambda x, s: x * (s[len(s)] + len(s))),
        (itertools.count, lambda x, s: x * next(s)),
        (lambda: iter(np.eye(9)), lambda x, s: x * next(s)[:3]),
        (lambda: itertools.cycle([1.0, 1.0, 2.0]), lambda x, s: x * s.__next__()),
        (numbers, lambda x, s: x * first_of(s)),
        (numbers, lambda x, s: x * sum(itertools.islice(s, 2))),
        (numbers, lambda x, s: x * np.fromiter(s, float, 3)),
        (numbers, lambda x, s: x * sum(a for _, a in zip(range(1), s))),
        (lambda: {"a": 1.0, "b": 2.0}, rotates),
        (io.StringIO, lambda x, s: x * s.write("a") * len(s.getvalue())),
        (Ticker, lambda x, s: x * next(s)),
        (Ticker, lambda x, s: x * first_of(s)),
        (Ticker, lambda x, s: x * entered(s)),
        (lambda: io.StringIO("1\n2\n3\n4\n5\n"), lambda x, s: x * float(s.readline())),
        (
            lambda: torch.Generator().manual_seed(0),
            lambda x, s: x[torch.randperm(3, generator=s).numpy()],
        ),
        (lambda: torch.zeros(3), lambda x, s: x * s.add_(1).numpy()),
    ],
)
def test_state_that_no_program_can_follow(make, f):
    follows(changing(make, f, lambda state, step: None))


class Timer:
    def __enter__(self):
        return time.perf_counter_ns()

    def __exit__(self, *_):
        pass


@pytest.mark.parametrize(
    "clock",
    [
        lambda: time.perf_counter_ns(),
        lambda: datetime.datetime.now().timestamp(),
        lambda: pd.Timestamp("now").value,
        lambda: entered(Timer()),
        lambda: torch.rand(1, dtype=torch.float64).item(),
        lambda: functools.lru_cache(0)(lambda: time.perf_counter_ns())(),
    ],
)
def test_clocks_are_read_on_every_call(clock):
    f = pjd.jit(pjd.grad(lambda x: x * clock()))
    with pytest.warns(RuntimeWarning, match="uncompiled on every call"):
        assert len({f(1.0) for _ in range(4)}) == 4


@may_be_slow
def test_files_and_the_environment(tmp_path, monkeypatch):
    path = tmp_path / "scale.txt"
    readers = [
        lambda: np.loadtxt(path),
        lambda: float(path.read_text()),
        lambda: float(os.environ["SCALE"]),
    ]
    compiled = [pjd.jit(lambda x, read=read: x * read()) for read in readers]
    for scale in range(3):
        path.write_text(str(scale))
        monkeypatch.setenv("SCALE", str(scale))
        assert [f(2.0) for f in compiled] == [2 * scale] * 3


def test_a_function_that_settles_is_compiled(tmp_path):
    np.save(path := tmp_path / "data.npy", X)

    class Lazy:
        @functools.cached_property
        def data(self):
            return np.load(path)

    lazy, traces = Lazy(), []
    f = pjd.jit(lambda x: (traces.append(None), x * lazy.data)[1])
    assert_same([f(X) for _ in range(5)], [X * X] * 5)
    assert len(traces) == 2 and type(lazy.data) is np.ndarray


def test_what_a_cache_holds(tmp_path):
    load, path, traces = functools.cache(lambda name: np.load(name)), str(tmp_path / "a.npy"), []
    f = pjd.jit(lambda x: (traces.append(None), pjd.vmap(lambda v: v * load(path))(x))[1])
    for k in range(3):
        np.save(path, X + k)
        load.cache_clear()
        assert_same([f(X), f(X)], [np.outer(X, X + k)] * 2)
    assert len(traces) == 1


@may_be_slow
@pytest.mark.parametrize(
    "use",
    [
        lambda t: {"0.5": 1.0, "1.5": 10.0}[f"{t:.1f}"],
        lambda t: {"k0": 1.0, "k2": 10.0}.get("k%.0f" % t),  # noqa: UP031
        lambda t: 1 + 9 * (str(t) == "1.5"),
        lambda t: 1 + 9 * repr(t).startswith("1"),
        lambda t: 1 + 9 * ("1" in format(t, ".1f")),
        lambda t: 9 * len(f"{t * 10:.0f}") - 8,
    ],
)
def test_text_of_a_float(use):
    f = pjd.jit(lambda t: use(t) * t)
    assert [f(0.5), f(1.5)] == [0.5, 15.0]


def test_effects_that_nothing_reads_happen_while_tracing(capsys, caplog):
    state = types.SimpleNamespace(calls=0, log=[], table={"w1": 2.0}, file=io.StringIO())
    lock = threading.Lock()

    def f(x):
        state.calls += 1  # which reads it
        state.log.append(f"{x[0]:.1f}")
        state.table["last"] = state.first = x[0]
        with lock, contextlib.suppress(KeyError):
            print("at {:.0f}".format(x[0]), "%.1f" % x[1], file=state.file)  # noqa: UP031, UP032
        logging.getLogger("model").warning("at %s", x[0])
        print(f"traced at {x[0]}")
        return x * state.table["w1"]

    compiled = pjd.jit(f)
    assert_same([compiled(X + k) for k in range(4)], [2 * (X + k) for k in range(4)])
    assert (state.calls, state.log, state.first) == (4, ["1.0", "2.0"], 4.0)
    assert capsys.readouterr().out == "traced at 1.0\ntraced at 2.0\n" and len(caplog.records) == 2


def test_a_log_that_another_path_reads():
    history = []

    def f(x):
        if x > 0:
            history.append(x)
            return x
        return x * len(history)

    compiled = pjd.jit(f)
    compiled(1.0), compiled(2.0)
    with pytest.raises(pjd.DifferentiationError, match="earlier calls should have written"):
        compiled(-1.0)
    history.clear()
    warnings.filterwarnings("ignore", ".*traced anew")
    assert [compiled(x) for x in (1.0, 2.0, 3.0, -1.0)] == [1, 2, 3, -3]


@may_be_slow
@pytest.mark.parametrize(
    ("reports", "cleared", "has_clock"),
    [({1, 3, 5}, None, False), ({0, 5}, None, False), ({7}, 4, False), ({5}, None, True)],
)
def test_a_log_is_never_read_with_entries_missing(reports, cleared, has_clock):
    history, count = [], 0

    def f(x, is_report):
        if not is_report:
            return history.append(x)
        return sum(history) + (time.time() < 0 if has_clock else 0)

    compiled = pjd.jit(f)
    with contextlib.suppress(pjd.DifferentiationError):
        for step in range(8):
            if step == cleared:
                history, count = history.clear() or history, 0
            assert compiled(1.0, step in reports) == (count if step in reports else None)
            count += step not in reports
    assert step >= 5


def test_paths_that_write_what_others_read():
    buffers = [0 * X, 0 * X]

    def f(x, is_even):
        buffers[is_even] = new = buffers[not is_even] + x
        return new

    compiled = pjd.jit(f)
    assert_same([compiled(X, k % 2 == 0) for k in range(6)], [k * X for k in range(1, 7)])


def test_what_is_computed_from_captured_data_alone_is_kept():
    matrix = 2 * np.eye(40)
    f = pjd.jit(lambda x: np.linalg.solve(matrix, np.ones(40)) @ x)
    assert f(np.ones(40)) == 20 and "solve" not in executables(f)[0].text()
    for scale in (4, 5, 8):
        matrix[:] = scale * np.eye(40)
        assert f(np.ones(40)) == pytest.approx(40 / scale)
    assert len(executables(f)) == 2


def test_an_error_leaves_state_as_python_does():
    def f(x, s):
        s.level += x
        s.time += 1
        return s.level[int(x[0])] * s.time

    def scenario():
        state = namespace(level=X, time=0.0)()
        return state, lambda x: f(x, state)

    (ours, traced), (theirs, plain) = scenario(), scenario()
    compiled = pjd.jit(traced)
    for function in (compiled, plain):
        function(X)
        with pytest.raises(IndexError):
            function(X + 5)
    assert_same([compiled(X), ours.level, ours.time], [plain(X), theirs.level, theirs.time])


@pytest.mark.parametrize("frame", [False, True])
def test_captured_data_is_not_copied_for_each_signature(frame):
    data = np.ones((500, 200))
    table = pd.DataFrame(data)
    matrix = (lambda: table.to_numpy()) if frame else (lambda: data)
    slope = pjd.jit(pjd.grad(lambda w, rows: np.sum((matrix()[rows] @ w) ** 2)))
    slope(np.ones(200), np.arange(1))
    tracemalloc.start()
    for size in range(2, 12):
        slope(np.ones(200), np.arange(size))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < 2 * data.nbytes
