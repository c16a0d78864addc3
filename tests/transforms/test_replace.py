"""`replace`: a rule for a function inside a package applies wherever a trace meets it."""

import dataclasses
import functools
import math
import sys
import threading
import types

import numpy as np
import pluggy
import pytest
import scipy.integrate
import scipy.optimize
import scipy.special
import scipy.stats
from installing import installed

import pyjdiff as pjd
from pyjdiff._capture.given import GIVEN, ORIGINALS

SOURCE = """
import functools, struct
import numpy as np

def square(x): return x * x
def same(x): return x
alias, TABLE, bound = square, {"f": square}, functools.partial(square)
def by_default(x, f=square): return f(x)
def through(x): return square(x)

def decorator(f):
    @functools.wraps(f)
    def wrapper(x): return f(x)
    return wrapper

decorated, quiet = decorator(square), np.errstate(all="ignore")(square)
@decorator
def first(x): return x * x
@decorator
def second(x): return x * x

class Body:
    def __init__(self, x=None): self.x = x
    def method(self, x): return x * x
    @staticmethod
    def static(x): return x * x
    @classmethod
    def of(cls, x): return x * x
    @property
    def area(self): return self.x * self.x
    @functools.cached_property
    def cached(self): return self.x * self.x
    def __call__(self, x): return x * x
    def __mul__(self, x): return x * x
    def __getitem__(self, x): return x * x
    def packed(self):
        self.calls = 1
        return opaque(self.x)
    def twin(self): return self

class Derived(Body):
    def method(self, x): return super().method(x)

def opaque(x): return struct.unpack("d", struct.pack("d", x))[0] ** 2

def bisect(a, power=2, *, steps=60):
    low, high = 0.0, 10.0
    for _ in range(steps):
        middle = (low + high) / 2
        low, high = (middle, high) if middle**power < a else (low, middle)
    return low

def in_a_loop(x):
    total = 0.0
    for i in range(2000):
        total += square(x)
    return total / 2000

def fill(out, x): out[:] = x
def powers(x):
    yield x
    yield x * x
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with installed("lab", tmp_path_factory.mktemp("target"), {"lab.py": SOURCE}) as module:
        yield module


@pytest.fixture(autouse=True)
def nothing_is_left():
    trace_function = sys.gettrace()
    yield
    assert not GIVEN and not ORIGINALS and sys.gettrace() is trace_function


def with_slope(f, slope):
    """`f`, whose gradient for its last argument is `slope` times that: no true one, so it shows."""
    rule = pjd.custom_vjp(f)
    rule.defvjp(
        lambda *args: (f(*args), args),
        lambda args, g: (*[None] * (len(args) - 1), slope * args[-1] * g),
    )
    return rule


def check(f, mode, slope=7):
    both = mode(pjd.value_and_grad(f))
    for x in 2.0, 3.0:
        assert both(x) == pytest.approx((x * x, slope * x))


ROUTES = {
    "attribute": lambda lab, x: lab.square(x),
    "alias": lambda lab, x: lab.alias(x),
    "table": lambda lab, x: lab.TABLE["f"](x),
    "partial": lambda lab, x: lab.bound(x),
    "new partial": lambda lab, x: functools.partial(lab.square, x)(),
    "default": lambda lab, x: lab.by_default(x),
    "caller": lambda lab, x: lab.through(x),
    "keyword": lambda lab, x: lab.square(x=x),
    "decorator": lambda lab, x: lab.decorated(x),
    "library's decorator": lambda lab, x: lab.quiet(x),
    "map": lambda lab, x: sum(map(lab.square, [x])),
    "vectorize": lambda lab, x: np.vectorize(lab.square)(np.array([x]))[0],
    "apply_along_axis": lambda lab, x: np.apply_along_axis(lab.square, 0, np.array([x]))[0],
    "tree.map": lambda lab, x: pjd.tree.map(lab.square, [x])[0],
    "jit": lambda lab, x: pjd.jit(lab.square)(x),
    "vmap": lambda lab, x: pjd.vmap(lab.square)(np.array([x, x]))[1],
    "scan": lambda lab, x: pjd.scan(lambda c, v: (c + lab.square(v), c), 0.0, np.array([x]))[0],
    "cond": lambda lab, x: pjd.cond(x > 0, lab.square, lab.same, x),
    "checkpoint": lambda lab, x: pjd.checkpoint(lab.square)(x),
    "root": lambda lab, x: scipy.optimize.brentq(lambda y: y - lab.square(x), 0, 20),
}


@pytest.mark.parametrize("route", ROUTES)
def test_wherever_the_trace_meets_it(lab, route, mode):
    f = ROUTES[route]
    with pjd.replace(lab.square, with_slope(lab.square, 7)):
        check(lambda x: f(lab, x), mode)


def test_as_the_function_of_a_transform_or_a_solver(lab, mode):
    with pjd.replace(lab.square, with_slope(lab.square, 7)):
        check(lab.square, mode)
        area = lambda x: scipy.integrate.quad(lambda t: lab.square(x), 0, 1)[0]
        check(area, mode)
    with pjd.replace(lab.same, lambda y: y - 3):
        assert mode(pjd.grad(lambda x: x * scipy.optimize.brentq(lab.same, -5, 5 + x)))(1.0) == 3


def test_in_a_long_loop(lab, mode):
    def steeper(x):
        return lab.square(x) + 5 * pjd.stop_gradient(x) * (x - pjd.stop_gradient(x))

    check(lab.in_a_loop, mode, 2)
    with pjd.replace(lab.square, steeper):
        check(lab.in_a_loop, mode)


@pytest.mark.parametrize(
    ("member", "use"),
    [
        (lambda c: c.method, lambda lab, x: lab.Body().method(x)),
        (lambda c: c.method, lambda lab, x: lab.Body.method(None, x)),
        (lambda c: c.method, lambda lab, x: lab.Derived().method(x)),
        (lambda c: c.static, lambda lab, x: lab.Derived().static(x)),
        (lambda c: c.of, lambda lab, x: lab.Body().of(x)),
        (lambda c: c.of.__func__, lambda lab, x: lab.Derived.of(x)),
        (lambda c: c.__call__, lambda lab, x: lab.Body()(x)),
        (lambda c: c.__mul__, lambda lab, x: lab.Body() * x),
        (lambda c: c.__getitem__, lambda lab, x: lab.Body()[x]),
    ],
)
def test_methods(lab, member, use, mode):
    check(lambda x: use(lab, x), mode, 2)
    with pjd.replace(f := member(lab.Body), with_slope(f, 7)):
        check(lambda x: use(lab, x), mode)


@pytest.mark.parametrize("name", ["area", "cached"])
def test_properties(lab, name, mode):
    rule = with_slope(lab.square, 7)
    with pjd.replace(getattr(lab.Body, name), lambda self: rule(self.x)):
        check(lambda x: getattr(lab.Body(x), name), mode)
        check(lambda x: lab.Body(x).area if name == "area" else lab.Body(x).cached, mode)


def test_a_rule_that_cannot_see_an_objects_gradient_is_refused(lab, mode):
    with pjd.replace(lab.Body.area, with_slope(lab.Body.area.fget, 7)):
        with pytest.raises(pjd.DifferentiationError, match="its rule gives no gradient"):
            mode(pjd.grad(lambda x: lab.Body(x).area))(2.0)
        assert mode(pjd.grad(lambda x: x * lab.Body(3.0).area))(2.0) == 9


def test_an_array_of_a_subclass_slips_past_no_rule(lab, mode):
    def f(x):
        return np.sum(lab.square(np.ma.array(np.array([x, x]), mask=[False, True])))

    refused = pytest.raises(pjd.DifferentiationError, match="its rule gives no gradient")
    with pjd.replace(lab.square, with_slope(lab.square, 7)), refused:
        mode(pjd.grad(f))(2.0)
    with pjd.replace(lab.square, pjd.stop_gradient):
        assert mode(pjd.grad(lambda x: x * f(x)))(2.0) == 4


def test_one_objects_method_and_a_callable_object(lab, mode):
    one, other = lab.Body(), lab.Body()
    with pjd.replace(one.method, with_slope(one.method, 7)), pjd.replace(one, with_slope(one, 5)):
        check(lambda x: one.method(x), mode)
        check(lambda x: one(x), mode, 5)
        check(lambda x: (other.method(x) + other(x)) / 2, mode, 2)


def test_a_class_and_a_generator(lab):
    with pjd.replace(lab.Body, lambda x: lab.Body(3 * x)):
        assert pjd.grad(lambda x: lab.Body(x).x)(1.0) == 3
    with pjd.replace(lab.powers, lambda x: (2 * y for _ in [0] for y in lab.powers(x))):
        assert pjd.grad(lambda x: sum(lab.powers(x)))(3.0) == 14


def test_decorated_functions_are_told_apart(lab, mode):
    with pjd.replace(lab.first, with_slope(lab.first, 7)):
        check(lambda x: lab.first(x), mode)
        check(lambda x: lab.second(x), mode, 2)


@pytest.mark.parametrize(
    "f", [np.sin, np.sum, math.sin, scipy.special.kolmogorov, scipy.stats.norm.cdf]
)
def test_compiled_functions_and_those_with_rules(f, mode):
    with pjd.replace(f, with_slope(f, 7)):
        both = mode(pjd.value_and_grad(lambda x: f(x)))
        assert [both(x) for x in (2.0, 3.0)] == [(pytest.approx(f(x)), 7 * x) for x in (2.0, 3.0)]


def test_a_librarys_method(mode):
    with pjd.replace(f := scipy.stats.norm.cdf, with_slope(f, 7)):
        assert mode(pjd.grad(lambda x: scipy.stats.norm.cdf(x)))(2.0) == 14


def test_numba(mode):
    compiled = pytest.importorskip("numba").njit(lambda x: x * x)
    with pjd.replace(compiled, with_slope(compiled, 7)):
        check(lambda x: compiled(x=x), mode)
    with pjd.replace(compiled, compiled.py_func):
        check(lambda x: compiled(x), mode, 2)


def test_the_original_in_every_part_of_a_rule(lab, mode):
    rule = pjd.custom_vjp(lab.opaque)
    rule.defvjp(lambda x: (lab.opaque(x), x), lambda x, g: (2 * lab.opaque(x) / x * g,))
    with pjd.replace(lab.opaque, rule):
        check(lambda x: lab.opaque(x), mode, 2)
        assert mode(pjd.vmap(pjd.grad(lab.opaque)))(np.array([1.0, 2.0])).tolist() == [2, 4]


def test_second_derivatives(lab, mode):
    rule = pjd.custom_vjp(lab.opaque)
    rule.defvjp(lambda x: (rule(x), x), lambda x, g: (2 * x * g,))
    with pjd.replace(lab.opaque, rule):
        assert mode(pjd.hessian(lambda x: lab.opaque(x) ** 2))(2.0) == pytest.approx(48)


def test_an_implicit_equation(lab, mode):
    rule = pjd.implicit(lambda y, a, power=2, steps=None: y**power - a, lab.bisect)
    with pjd.replace(lab.bisect, rule):
        slope = mode(pjd.grad(lambda a: lab.bisect(a) + lab.bisect(a=a, power=3, steps=70)))
        for a in 4.0, 8.0:
            assert slope(a) == pytest.approx(a**-0.5 / 2 + a ** (-2 / 3) / 3)
        assert mode(pjd.hessian(lab.bisect))(4.0) == pytest.approx(-1 / 32)


def test_stop_gradient(lab, mode):
    with pjd.replace(lab.opaque, pjd.stop_gradient), pjd.replace(lab.square, pjd.stop_gradient):
        slope = mode(pjd.grad(lambda x: x * lab.opaque(x) + x * lab.square(x=x)))
        assert [slope(x) for x in (2.0, 3.0, 4.0)] == [8, 18, 32]
        assert mode is not pjd.jit or slope._compiled.traces == 1
        assert pjd.vmap(slope)(np.array([1.0, 2.0])).tolist() == [2, 8]


def test_stop_gradient_reaches_into_an_object_and_leaves_it_as_it_was(lab, mode):
    def f(x):
        body = lab.Body(x)
        return body.packed() * body.x * body.calls

    with pjd.replace(lab.Body.packed, pjd.stop_gradient):
        slope = mode(pjd.grad(f))
        assert [slope(2.0), slope(3.0)] == [4, 9]


def test_what_stop_gradient_cannot_do_is_refused(lab, mode):
    def fills(x):
        lab.fill(out := 0 * x, x)
        return np.sum(out * x)

    with pjd.replace(lab.fill, pjd.stop_gradient), pjd.replace(lab.Body.twin, pjd.stop_gradient):
        with pytest.raises(pjd.DifferentiationError, match="writes into"):
            mode(pjd.grad(fills))(np.ones(2))
        with pytest.raises(pjd.DifferentiationError, match="cannot reach"):
            mode(pjd.grad(lambda x: lab.Body(x).twin().x))(1.0)


def test_jit_follows_rules_that_come_change_and_go(lab):
    slope, seven = pjd.jit(pjd.grad(lab.through)), with_slope(lab.square, 7)
    assert slope(1.0) == 2
    for _ in range(3):
        with pjd.replace(lab.square, seven):
            assert slope(1.0) == 7
    assert slope._compiled.traces == 2
    pjd.replace(lab.square, seven)
    with pjd.replace(lab.square, with_slope(lab.square, 5)):
        assert slope(1.0) == 5
    assert slope(1.0) == 7
    seven.defvjp(lambda x: (lab.square(x), x), lambda x, g: (9 * g,))
    assert slope(1.0) == 9
    pjd.replace(lab.square, pjd.stop_gradient)
    assert slope(1.0) == 0
    pjd.restore(lab.square)
    assert slope(1.0) == 2


def test_jit_follows_what_a_stand_in_reads(lab):
    scale, options = 2.0, types.SimpleNamespace(weights=np.ones(1))
    with pjd.replace(lab.same, lambda x: x * scale * options.weights[0]):
        slope = pjd.jit(pjd.grad(lab.same))
        assert slope(1.0) == 2
        scale = 3.0
        assert slope(1.0) == 3
        options.weights[0] = 2
        assert slope(1.0) == 6


def test_a_with_block_inside_the_traced_function(lab, mode):
    def f(x):
        with pjd.replace(lab.square, pjd.stop_gradient):
            constant = lab.through(x)
        return (constant + lab.through(x)) / 2

    check(f, mode, 1)


def test_other_callees_are_as_they_were(lab, mode):
    def f(x):
        body, values = object.__new__(lab.Body), []
        object.__setattr__(body, "x", x)
        values.append(body.area)
        return values.__getitem__(0)

    with pjd.replace(lab.same, pjd.stop_gradient):
        check(f, mode, 2)


def test_nothing_is_patched(lab):
    before, results = dict(vars(lab)), []

    def f(x):
        thread = threading.Thread(target=lambda: results.append(lab.square(3.0)))
        thread.start()
        thread.join()
        return lab.square(x)

    with pjd.replace(lab.square, lambda x: -x):
        assert pjd.grad(f)(1.0) == -1
        assert results == [9] and lab.square(3.0) == 9 and vars(lab) == before


def without_hooks(source):
    """A function of a library that is called as it is."""
    namespace = {"__name__": "pluggy.made_up"}
    exec(compile(source, f"{pluggy.__path__[0]}/made_up.py", "exec"), namespace)
    return namespace["call"]


@pytest.mark.parametrize("name", ["square", "same", "first", "bound", "sin", "sum"])
def test_a_call_from_code_without_hooks_is_refused(lab, name, mode):
    f = getattr(lab, name, None) or getattr(np, name)
    call = without_hooks("def call(table, x): return table['f'](x)")
    with pjd.replace(f, with_slope(f, 7)):
        with pytest.raises(pjd.DifferentiationError, match="has been replaced") as error:
            mode(pjd.grad(lambda x: call({"f": f}, x)))(2.0)
        assert f"{__file__}:" in str(error.value)
        assert mode(pjd.grad(lambda x: x * call({"f": f}, 2.0)))(2.0) == f(2.0)
        assert mode(pjd.grad(lambda x: call({"f": lab.second}, x)))(2.0) == 4


def test_misuse(lab):
    with pytest.raises(TypeError, match="takes a function"):
        pjd.replace("lab.square", lab.same)
    with pytest.raises(TypeError, match="not a NoneType"):
        pjd.replace(lab.square, None)
    with pytest.raises(ValueError, match="its own stand-in"):
        pjd.replace(lab.square, pjd.stop_gradient(lab.square))
    for f in np.multiply, np.ndarray.sum, np.ones(2).dot:
        with pytest.raises(ValueError, match="cannot be replaced"):
            pjd.replace(f, lab.same)
    record = dataclasses.make_dataclass("Record", ["x"], bases=(lab.Body,))(1.0)
    for f in record, record.method:
        with pytest.raises(ValueError, match="is a tree"):
            pjd.replace(f, lab.same)
    with pytest.raises(ValueError, match="has no stand-in"):
        pjd.restore(lab.square)


def test_a_constant_call_leaves_their_gradients_to_the_items_that_it_moves():
    def arrange(items):
        items.sort()
        items.insert(0, 1.0)

    def f(x):
        arrange(items := [3 * x, x])
        return items[1] * items[2]

    with pjd.replace(arrange, pjd.stop_gradient):
        assert pjd.grad(f)(2.0) == 12
