"""Code that Python calls by itself gets hooks, and `jit` follows the state that it reads."""

import collections.abc
import contextlib
import copy
import dataclasses
import functools
import heapq
import itertools
import math
import operator
import threading
import typing

import numpy as np
import pytest
from helpers import assert_differentiates, assert_same, finite_differences

import pyjdiff as pjd

pytestmark = [pytest.mark.filterwarnings("error::RuntimeWarning")]
if hasattr(functools.singledispatchmethod(abs), "_method_cache"):  # in early releases of 3.13
    pytestmark.append(pytest.mark.filterwarnings("ignore:jit.*reads a singledispatchmethod"))

X = np.array([0.7, 1.3, 2.1])
STATE = {"gain": 2.0}
PROGRAMS = []


def program(f):
    PROGRAMS.append(f)
    return f


def bent(x):
    """Each step of this is refused in code without hooks."""
    row = np.zeros(2)
    row[0] = math.sin(np.asarray(x).sum()) * STATE["gain"]
    return float(row.sum())


class Curve:
    heights = property(lambda self: self.stored, lambda self, x: vars(self).update(stored=bent(x)))


class Passing(Curve):
    def __setattr__(self, name, value):
        super().__setattr__(name, value)


class Converting:
    def __setattr__(self, name, value):
        object.__setattr__(self, name, bent(value))

    def __delattr__(self, name):
        self.__dict__["last"] = bent(self.__dict__.pop(name))


@program
def setters(x):
    a, b, c, d = Passing(), Curve(), Converting(), Curve()
    a.heights, c.level = x, x
    setattr(b, "heights", 2 * x)  # noqa: B010
    Curve.heights.__set__(d, 3 * x)
    return a.heights + b.heights + c.level + Curve.heights.__get__(d)


@program
def deleters(x):
    a, b = Converting(), Converting()
    a.level, b.level = x, 2 * x
    del a.level
    delattr(b, "level")
    return a.last + b.last


class Field:
    def __set_name__(self, owner, name):
        self.name = "_" + name

    def __get__(self, instance, owner=None):
        return self if instance is None else bent(getattr(instance, self.name))

    def __set__(self, instance, value):
        setattr(instance, self.name, bent(value))

    def __delete__(self, instance):
        instance.last = bent(vars(instance).pop(self.name))


class Once:
    def __get__(self, instance, owner):
        vars(instance)["once"] = value = bent(instance.x)
        return value


class OfClass:
    def __get__(self, instance, owner):
        return bent(owner.held[0])


class lazy(property):
    def __get__(self, instance, owner=None):
        return vars(instance).setdefault("kept", super().__get__(instance, owner))


class Remembered(functools.cached_property):
    pass


class Described:
    field, once, shared = Field(), Once(), OfClass()
    slow, remembered = lazy(lambda self: bent(2 * self.x)), Remembered(lambda self: bent(self.x))

    def __init__(self, x):
        self.x = x

    @property
    def inherited(self):
        return bent(self.x)


class Derived(Described):
    @property
    def inherited(self):
        return super().inherited ** 2 + super(Derived, self).slow  # noqa: UP008


@program
def descriptors(x):
    a = Described(x)
    a.field = x
    total = a.field + a.once + a.once + a.slow + a.remembered + Derived(x).inherited
    del a.field
    return total + a.last


@program
def descriptor_of_a_class(x):
    class Local(Described):
        held = (x,)

    return Local.shared + Local(x).shared


class Intercepting:
    def __init__(self, x):
        self.x = x

    def __getattribute__(self, name):
        found = super().__getattribute__(name)
        return bent(found) if name == "x" else found

    def __getattr__(self, name):
        return bent(object.__getattribute__(self, "x") * len(name))


@program
def getattribute(x):
    a = Intercepting(x)
    return a.x + a.abc + getattr(a, "ab", 0) + operator.attrgetter("x")(a)


class OnlyNew:
    def __new__(cls, x):
        made = super().__new__(cls)
        made.value = bent(x)
        return made


class Pair(tuple):
    def __new__(cls, x):
        return super().__new__(cls, (bent(x), x[0]))


class Factory:
    def __new__(cls, x):
        return bent(x)


class Meta(type):
    def __call__(cls, x):
        made = super().__call__(x + bent(x))
        made.extra = bent(x)
        return made


class Made(metaclass=Meta):
    def __init__(self, x):
        self.value = bent(x)


@program
def constructors(x):
    made = Made(x)
    return OnlyNew(x).value + Pair(x)[0] + Factory(2 * x) + made.value * made.extra


@dataclasses.dataclass(frozen=True)
class Record:
    x: typing.Any

    def __post_init__(self):
        object.__setattr__(self, "value", bent(self.x))


class Copied:
    def __init__(self, x):
        self.x = x

    def __copy__(self):
        return Copied(bent(self.x))

    def __deepcopy__(self, memo):
        return Copied(bent(copy.deepcopy(self.x, memo)) + 1)


@program
def copies(x):
    inner = Copied(x)
    first, (second,) = copy.deepcopy([inner, (inner,)])
    assert first is second
    return dataclasses.replace(Record(X), x=x).value + copy.copy(inner).x * first.x


class Scope:
    def __init__(self, x):
        self.x = x

    def __enter__(self):
        return bent(self.x)

    def __exit__(self, kind, *_):
        self.last = bent(2 * self.x)
        return kind is KeyError


@contextlib.contextmanager
def scope(x):
    yield bent(x)


@program
def managers(x):
    first, second = Scope(x), Scope(2 * x)
    with first as a, scope(x) as b, contextlib.ExitStack() as stack:
        c = stack.enter_context(Scope(3 * x))
    with second:
        raise KeyError
    return a * b + c + first.last + second.last


class Logged:
    def __init__(self, f):
        self.f = f

    def __get__(self, instance, owner):
        return functools.partial(self, instance)

    def __call__(self, *args):
        return bent(self.f(*args))


@functools.cache
def fibonacci(n, t):
    return bent(t) if n < 2 else (fibonacci(n - 1, t) + fibonacci(n - 2, t)) / 2 + t


class Decorated:
    @Logged
    def logged(self, x):
        return 2 * x

    @functools.singledispatchmethod
    def chosen(self, x):
        return 0.0

    @chosen.register
    def _(self, x: np.ndarray):
        return bent(x)

    def _scaled(self, factor, x):
        return bent(factor * x)

    __call__ = staticmethod(bent)
    doubled = functools.partialmethod(_scaled, 2)

    @np.errstate(all="ignore")
    def __getitem__(self, x):
        return bent(x)


@program
def decorators(x):
    def adding(f):
        offset = bent(x)
        return lambda: f() + offset

    @adding
    def local():
        return x[0]

    a = Decorated()
    total = a(x) + operator.call(bent, x) + np.piecewise(x, [x > 9], [0, lambda v: bent(v)])[0]
    return total + a.logged(x) + a.chosen(x) + a.doubled(x) + a[x] + local() + fibonacci(40, x[0])


class Steps:
    def __init__(self, x):
        self.x, self.count = x, 0

    def __iter__(self):
        return self

    def __next__(self):
        self.count += 1
        if self.count > 2:
            raise StopIteration
        return bent(self.count * self.x)


class Indexed:
    def __init__(self, x):
        self.x = x

    def __getitem__(self, index):
        return bent(self.x[index])

    def __delitem__(self, index):
        self.last = bent(self.x[index])

    def __reversed__(self):
        return iter([bent(self.x)])


@program
def iteration(x):
    a, b = Steps(x)
    steps = Steps(x)
    assert iter(steps) is steps and next(steps) and 5.0 not in Indexed(x)
    total = a * b + sum(v for v in Steps(2 * x)) + max(*Indexed(x)) + list(Steps(x))[1]
    total += tuple(Indexed(x))[2] + next(reversed(Indexed(x))) + math.fsum(Steps(x))
    indexed = Indexed(x)
    del indexed[1]
    return total + sum(itertools.chain(Steps(x), Indexed(x))) + indexed.last


@program
def callbacks(x):
    rows = [x, 2 * x, 3 * x]
    rows.sort(key=lambda row: -bent(row))
    total = sum(itertools.starmap(bent, [(x,)])) + rows[0][0] + heapq.nlargest(1, rows, bent)[0][1]
    return total + [*itertools.accumulate(x, lambda a, b: bent(a * b))][-1]


class Table(collections.abc.Mapping):
    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return bent(self.x[key])

    def __iter__(self):
        return iter(range(3))

    def __len__(self):
        return 3


class Filling(dict):
    def __missing__(self, key):
        return bent(self["x"])


class Checked(collections.UserDict):
    def __setitem__(self, key, value):
        super().__setitem__(key, bent(value))


@program
def mappings(x):
    table, checked = Table(x), Checked(a=x)
    checked.update(b=2 * x)
    return table.get(1) + sum(table.values()) + Filling(x=x)["y"] + checked["a"] * checked["b"]


@functools.total_ordering
class Number:
    def __init__(self, x):
        self.x = x

    def __add__(self, other):
        return bent(self.x)

    def __rdivmod__(self, other):
        return bent(self.x), other

    def __pow__(self, other):
        return bent(self.x * other)

    def __lt__(self, other):
        return bent(self.x) < other

    def __eq__(self, other):
        return bent(self.x) == other

    def __float__(self):
        return bent(self.x)

    def __int__(self):
        return int(bent(self.x) * 10)

    def __repr__(self):
        return f"{bent(self.x):.1f}"


class Preferred(Number):
    def __radd__(self, other):
        return bent(self.x) ** 2


@program
def operators(x):
    a = Number(x)
    assert 9.0 > a and a <= 9.0 and a != 9.0  # noqa: SIM300
    total = (a + Preferred(x)) + operator.add(a, 1) + pow(a, 2) + divmod(1, a)[0] + math.exp(a)
    return total + int(Number(X + 0 * x)) + operator.methodcaller("__pow__", 3)(a)


@program
def slots_of_float(x):
    a, b = map(float, x[:2])
    assert float.__add__(a, "1") is NotImplemented and float.__lt__(a, b)
    return float.__rsub__(a, b) * float.__neg__(float.__pow__(a, 3)) + float.__rtruediv__(2.0, b)


class Ranked(Number):
    def __lt__(self, other):
        return bent(self.x) < bent(other.x)


@program
def ordering(x):
    items = [Ranked(x), Ranked(2 * x), Ranked(3 * x)]
    total = min(items).x[0] + sorted(items)[1].x[1]
    items.sort()
    return total + items[2].x[2]


@program
def text(x):
    a = Number(x)
    print(a, f"{a} {a!r}", str(a), repr(a), format(a))
    return float(a)


@pytest.mark.parametrize("f", PROGRAMS)
def test_it_gets_hooks(f, monkeypatch):
    compiled = assert_differentiates(f, X)
    monkeypatch.setitem(STATE, "gain", 3.0)
    fibonacci.cache_clear()
    value, gradient = compiled(X)
    assert_same(value, f(X), rtol=1e-10)
    np.testing.assert_allclose(gradient, finite_differences(f, X), rtol=1e-5)
    fibonacci.cache_clear()


@pytest.mark.filterwarnings("ignore:jit")
def test_source_code_gets_hooks():
    def f(x):
        space = {"x": x, "np": np}
        exec("row = np.array([x[0], 1])", space)
        own = np.zeros(3)
        own[:] = x
        return eval("np.sum(own > 1)") * eval(" math.exp(x[1])") * eval("row @ row", space)

    assert_differentiates(f, X)


class Model(Passing, Described):
    def __enter__(self):
        return self.x * self.heights

    def __exit__(self, *_):
        pass


def test_jit_follows_the_state_of_an_outside_object():
    model, viewed = Model(X.copy()), Intercepting(X.copy())
    model.heights = model.field = X

    def f(x):
        with model as row:
            return np.sum(row * x) * model.field * viewed.x

    compiled = pjd.jit(f)
    changes = [
        lambda: None,
        lambda: setattr(model, "heights", 2 * X),
        lambda: setattr(model, "field", 2 * X),
        lambda: model.x.fill(3.0),
        lambda: setattr(viewed, "x", 3 * X),
    ]
    for change in changes:
        change()
        assert_same(compiled(X), f(X), rtol=1e-12)


def test_jit_makes_the_stores_of_a_setter_on_each_call():
    converting, described = Converting(), Described(X)

    @pjd.jit
    def f(x):
        converting.level = described.field = x
        return x[0]

    for x in X, 2 * X, 3 * X:
        f(x)
        assert_same([converting.level, described._field], [bent(x)] * 2)


class Slotted:
    __slots__ = ("empty", "value")

    def __init__(self, value):
        self.value = value


class Registry(dict):
    def __init__(self):
        self.lock = threading.RLock()


def test_jit_follows_slots_and_subclasses_of_dict():
    holder, registry = Described(Slotted(1.0)), Registry()

    @pjd.jit
    def f(x):
        holder.x = Slotted(holder.x.value * registry["gain"])
        return x * holder.x.value * len(registry)

    for gain, expected in (2.0, 2), (2.0, 4), (3.0, 12), (3.0, 36):
        registry["gain"] = gain
        assert f(1.0) == holder.x.value == expected and not hasattr(holder.x, "empty")


def test_a_property_that_is_added_later():
    class Late:
        scale = 2.0

    late, state = Late(), [3.0]
    compiled = pjd.jit(lambda x: late.scale * x)
    assert compiled(1.0) == 2
    Late.scale = property(lambda _: state[0])
    assert compiled(1.0) == 3
    state[0] = 4.0
    assert compiled(1.0) == 4


@pytest.mark.parametrize(
    "fails",
    [
        lambda x: Described(x).missing,
        lambda x: setattr(Described(x), "inherited", 1),
        lambda x: delattr(Described(x), "missing"),
        lambda x: Derived.missing,
        lambda x: Number(x) * 2,
        lambda x: Number(x)[0],
        lambda x: [*Number(x)],
        lambda x: len(Indexed(x)),
        lambda x: OnlyNew(),
        lambda x: dataclasses.replace(Record(x), y=1),
        lambda x: setattr(Record(x), "x", 1),
    ],
)
def test_errors_are_those_of_python(fails):
    with pytest.raises((AttributeError, TypeError)) as expected:
        fails(X)
    for mode in lambda f: f, pjd.jit:
        with pytest.raises(expected.type):
            mode(pjd.grad(fails))(X)
