"""Instances of subclasses of ndarray keep their gradient, and behave as they do without a trace."""

import copy
import functools
import math
import operator
import pickle
import statistics

import numpy as np
import pytest
from helpers import assert_differentiates, finite_differences

import pyjdiff as pjd

pytestmark = pytest.mark.filterwarnings("ignore:the matrix subclass:PendingDeprecationWarning")

X = np.array([0.7, 1.3, 2.1, 0.4])


class Named(np.ndarray):
    def __new__(cls, values, name="speed"):
        made = np.asarray(values).view(cls)
        made.name = name
        return made

    def __array_finalize__(self, parent):
        self.name = getattr(parent, "name", None)


class Slotted(np.ndarray):
    __slots__ = ("name",)

    def __new__(cls, values):
        made = super().__new__(cls, np.shape(values))
        made[...] = values
        return made

    def __init__(self, values):
        self.name = "initialised"

    def __array_finalize__(self, parent):
        self.name = getattr(parent, "name", None)


class Signal(np.ndarray):
    def __new__(cls, values, step=0.5):
        made = np.array(values, dtype=float).view(cls)
        made.step = step
        return made

    def __array_finalize__(self, parent):
        self.step = getattr(parent, "step", 1.0)

    def __array_wrap__(self, array, context=None, return_scalar=False):
        return array[()] if return_scalar else super().__array_wrap__(array, context)

    def __getitem__(self, key):
        return super().__getitem__(-1 if isinstance(key, str) else key)

    def __add__(self, other):
        return super().__add__(other * self.step)

    def __call__(self, time):
        return np.polyval(np.asarray(self), time)

    @property
    def energy(self):
        return float(np.sum(np.asarray(self) ** 2) * self.step)

    @functools.cached_property
    def peak(self):
        return np.asarray(self).max()


class Kilo(np.ndarray):
    """Each ufunc takes it for a thousand times as much."""

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        plain = [1000 * x.view(np.ndarray) if isinstance(x, Kilo) else x for x in inputs]
        return super().__array_ufunc__(ufunc, method, *plain, **options)

    def __array_function__(self, f, types, args, kwargs):
        result = super().__array_function__(f, types, args, kwargs)
        return -np.asarray(result) if f is np.concatenate else result


class Box:
    def __init__(self, sides):
        self.sides = sides

    def __array__(self, dtype=None, copy=None):
        return np.array(self.sides, dtype=dtype)


class Summed(Box):
    def sum(self, axis=None, out=None):
        return 7 * np.asarray(self.sides)[0]


class Anywhere(Box):
    def __contains__(self, item):
        return True


class Doubled:
    def __init__(self, values):
        self.values = values

    def __len__(self):
        return len(self.values)

    def __getitem__(self, position):
        return 2 * np.asarray(self.values)[position]


SEEN = np.ma.array([1.0, np.nan, 3.0, 2.0], mask=[False, True, False, False])
A = np.array([[1.0, 2.0], [3.0, 5.0]]).view(np.matrix)
FIXED = Signal([1.0, 2.0, 3.0, 4.0])

# A line is a function of `x`: statements between semicolons, and then what it returns.
OWN_CLASSES = """
Named(x) ** 2, float(np.sum(Named(x))), Named(X) * x, x * Named(X), X * Named(x)[::-1]
n = Named(x); n.mean(), n.std(), np.median(n), np.diff(n), n.reshape(2, 2).T, n.copy(), n @ n
n = Named(x); np.concatenate([n, n]), np.zeros_like(n), np.linalg.inv(n.reshape(2, 2)), n.flat[1:]
n = Named(np.zeros(4)); n[1:] = x[:3]; n += x; n, n.sum(), n[1], np.sin(n)
n = Named(x * 1); n[0] = 3; n *= n; copy.copy(n), copy.deepcopy(n), list(n), math.sin(n.sum())
n = Named(x * 1); plain = np.asarray(n); plain[0] = x[1] ** 2; n[2:] *= 2; n, plain
z = np.zeros(4); n = z.view(Named); total = n.sum; z[:] = x; total(), -n, n.T, list(n), n > 1
n = Named(x); type(n) is Named, hasattr(n, "other"), np.asanyarray(n) is n, callable(n), max(n)
y = x * 2; n = Named(y); y[1:].base, n.base is y, n[1:][1:].base is n, n.copy().base is None
n = Named(x * 2); (n + n).base, n[1:].base, n[[0]].base is n
Slotted(x) * 2, x[Named(x) > 1], X[Named(x) > 1], x[Named(X) > 1]
s = Signal(x, x[0]); s.energy, s.peak, s["last"], s + x, x + s, s.sum(), (s * 2).energy, s(x[1])
s = Signal([1.0, 2.0], x[0]); s + 1, s.energy, (s * 2).energy
FIXED + x, sum([FIXED, x, x]), functools.reduce(operator.add, [FIXED, x]), FIXED[x > 1] * x[0]
x * X.view(Kilo), X.view(Kilo) * x, x.view(Kilo).sum(), np.mean(x.view(Kilo)), x.view(Kilo).cumsum()
np.concatenate([x.view(Kilo), x]), np.diff(x.view(Kilo)), x.dot(X.view(Kilo))
"""
MASKED = """
np.sum((x[0] - SEEN) ** 2), SEEN * x, x / SEEN, np.exp(x * SEEN), (SEEN**x).sum(), np.var(SEEN * x)
m = np.ma.array(x, mask=[0, 1, 0, 0]); m.mean(), m.std(), m.max(), m.cumsum(), m[1:], m[0], m[1]
m = np.ma.array(x, mask=[0, 1, 0, 0]); m.compressed(), m.filled(2), np.asarray(m), np.r_[m, m]
np.ma.masked_where(x > 1, x) ** 2, np.ma.masked_invalid(np.where(x > 1, np.nan, x)).mean()
np.ma.log(x - 1), np.ma.average(SEEN * x, weights=x), np.ma.dot(SEEN, x), np.ma.median(SEEN * x)
np.ma.concatenate([SEEN * x, x]), np.ma.where(x > 1, SEEN, x), np.ma.masked_where(x > 1, X) * x
m = np.ma.zeros(4); np.multiply(SEEN, x, out=m); m.sum(), m, np.add(m, SEEN[::-1], m)
m = SEEN.copy(); m *= x; m[0] = x[1]; m[2] = np.ma.masked; m
m = np.ma.array(x.reshape(2, 2), mask=[[0, 1], [0, 0]]); m.sum(0), np.broadcast_to(m, (2, 2), True)
"""
MATRICES = """
m = np.matrix(x.reshape(2, 2)); m * A, A * m, m.I, m**2, m[0], m[:, 1], m.sum(0), m.A1, m.cumsum()
m = np.matrix([[x[0], 1], [x[2], x[1]]]); np.eye(2) * m, np.kron(m, A), np.bmat([[m]]), np.diag(m)
m = np.asmatrix(x.reshape(2, 2)); math.prod([np.ones((2, 2)), m]), np.linalg.solve(m, A), m.take(1)
np.einsum("ij,j,kj", A, x[:2], A * x[2], optimize=["einsum_path", (1, 2), (0, 1)])
m = A.copy(); m[:, 0] = A[:, 1] * x[0]; m, x[:2] * A, x[0] * A
"""
CONVERTED = """
z = np.zeros(4); z[:] = Box(x); y = x * 1; y[:2] = Box(x[2:]); z, y
np.sin(Box(x)), np.asarray(Box(x)) * Box(x), X * Box(x), Box(x) * X, np.sum(Box(x)), X.dot(Box(x))
np.array([Box(x), Box(x * x)]), X + [Box(x)], np.stack([Box(x), x]), np.sum(Summed(x))
x.__array__(), X in Anywhere(x), np.ma.array(Box(x), mask=[0, 1, 0, 0]), (x * 1).clip(Box(X / 2))
np.asarray(Doubled(x)), np.exp(Doubled(x)), x * Doubled(x), X * Doubled(x), np.mean(Doubled(x))
"""
ASTROPY = """
(x << u.m).to(u.km), (x * u.m + LENGTHS).to_value(u.cm), LENGTHS * x, x / LENGTHS, (x * u.J).cgs
np.sqrt(constants.G * x * u.Msun / LENGTHS).to("km/s") / 1e5, np.sin(x * u.deg), (x * u.m).value
q = x * u.m; q.std(), np.concatenate([q, LENGTHS]), np.linalg.norm(q), q[0], np.linspace(*q[:2], 3)
q = np.zeros(4) * u.m; q[:2] = x[:2] * u.km; q += x * u.cm; q, float(x[0] * u.m / LENGTHS[0])
Angle(x, u.rad).wrap_at(1 * u.rad).degree, u.Quantity([x[0] * u.m, x[1] * u.km])
"""
PINT = """
np.sqrt(x * units.m**2) + X * units.Quantity(x, "cm"), units.Quantity(x, "degC").to("K")
q = units.Quantity(x, "m"); np.mean(q), np.concatenate([q, q]), np.sin(q / units.km), q[0] * q
"""


def lines(*texts):
    return [line for text in texts for line in text.strip().splitlines()]


def function_of(line, names):
    *statements, result = line.split("; ")
    space = {**globals(), **names, "copy": copy, "math": math, "operator": operator}
    exec("def f(x):\n    " + "\n    ".join([*statements, f"return {result}"]), space)
    return space["f"]


def total(result):
    if isinstance(result, (tuple, list)):
        return sum(total(part) * (i + 1) for i, part in enumerate(result))
    numbers = np.ravel(np.asarray(np.ma.filled(getattr(result, "magnitude", result), 0))) * 1.0
    return np.sum(numbers * np.cos(np.arange(numbers.size) + 0.5))


def described(result):
    if isinstance(result, (tuple, list)):
        return list(map(described, result))
    attributes = [str(getattr(result, name, None)) for name in ("name", "unit", "units", "mask")]
    return type(result), np.shape(result), attributes


def assert_behaves(line, **names):
    f = function_of(line, names)
    _, found = pjd.grad(lambda x: (x[0], repr(described(f(x)))), has_aux=True)(X)
    assert found == repr(described(f(X.copy())))
    assert_differentiates(lambda x: total(f(x)), X, X[::-1] * 1.01)


@pytest.mark.parametrize("line", lines(OWN_CLASSES, MASKED, MATRICES, CONVERTED))
def test_value_class_attributes_and_gradient(line):
    assert_behaves(line)


@pytest.mark.parametrize("line", lines(ASTROPY))
def test_astropy(line):
    u = pytest.importorskip("astropy.units")
    constants = pytest.importorskip("astropy.constants")
    angle = pytest.importorskip("astropy.coordinates").Angle
    assert_behaves(line, u=u, constants=constants, Angle=angle, LENGTHS=np.arange(1.0, 5) * u.km)


@functools.cache
def registry():
    return pytest.importorskip("pint").UnitRegistry()


@pytest.mark.parametrize("line", lines(PINT))
def test_pint(line):
    assert_behaves(line, units=registry())


def test_errors_of_units_are_the_packages_own(mode):
    u = pytest.importorskip("astropy.units")
    with pytest.raises(u.UnitConversionError):
        mode(pjd.grad(lambda x: np.sum(x * u.m + x * u.s).value))(X)

    def assign(q):
        np.zeros(1)[0] = q

    for f in (lambda q: np.array([q, q]), assign, math.sin):
        with pytest.raises(TypeError, match="only dimensionless"):
            mode(pjd.grad(lambda x, f=f: (f(x[0] * u.m), x[0])[1]))(X)


def misfit(level, seen=SEEN):
    return np.sum((seen - level) ** 2)


def test_masked_data_under_vmap_scan_and_second_derivatives(mode):
    slopes = 2 * (3 * X - 6)
    assert np.allclose(mode(pjd.vmap(pjd.grad(misfit)))(X), slopes)
    scanned = pjd.grad(lambda x: pjd.scan(lambda so_far, s: (so_far + misfit(s), None), 0.0, x)[0])
    assert np.allclose(mode(scanned)(X), slopes)
    assert np.allclose(mode(pjd.hessian(misfit))(X), np.diag([2, 0, 2, 2]))


def test_a_branch_on_a_mapped_value_may_change_an_instance():
    def f(s):
        signal, masked = Signal(s * X), np.ma.array(s * X)
        if s > 1:
            signal.step, masked[0] = 3.0, np.ma.masked
        return signal.energy + masked.sum()

    assert np.allclose(pjd.vmap(f)(X), [f(s) for s in X])


def test_a_long_loop_over_an_instance():
    def f(x):
        sums = Signal(np.zeros(4), x[0])
        for i in range(300):
            sums[i % 4] += x[i % 4] ** 2 * sums.step / 100
        return sums.energy

    assert_differentiates(f, X)


def test_jit_follows_the_numbers_the_mask_and_the_attributes_of_a_captured_instance():
    seen, signal = SEEN.copy(), Signal(X)

    def f(x):
        return misfit(x, seen) + (signal + x).energy

    compiled = pjd.jit(pjd.grad(f))
    for holder, key, value in (
        (seen, 0, 1.0), (seen, 0, 5.0), (seen, 2, np.ma.masked), (signal, 1, 9.0),
        (vars(signal), "step", 3.0),
    ):  # fmt: skip
        holder[key] = value
        assert np.allclose(compiled(X), finite_differences(f, X))


def test_instances_are_arguments_and_results_of_jit():
    def f(level, seen, matrix):
        return (seen - level) * seen.filled()[0], matrix * matrix, Signal(seen.filled(0), level)

    compiled = pjd.jit(f)
    for arguments in (0.5, SEEN, A), (1.5, SEEN[::-1].copy(), 2 * A):
        found, expected = compiled(*arguments), f(*arguments)
        assert described(found) == described(expected)
        assert np.isclose(total(found), total(expected))
        assert found[2].step == arguments[0]
    assert compiled._compiled.traces == 1


@pytest.mark.parametrize("change", [lambda n: setattr(n, "name", "new"), lambda n: n.fill(0)])
def test_jit_refuses_to_change_an_instance_that_is_an_argument(change):
    with pytest.raises(pjd.DifferentiationError, match="writes into an argument"):
        pjd.jit(change)(Named(X.copy()))


def test_the_value_and_the_extras_are_real_instances(mode):
    def f(x):
        return np.sum(Named(x) ** 2), np.ma.masked_less(x, 1)

    (value, extra), gradient = mode(pjd.value_and_grad(f, has_aux=True))(X)
    assert described((value, extra)) == described(f(X))
    assert np.isclose(value, X @ X) and np.allclose(gradient, 2 * X)


def test_stop_gradient_keeps_the_class(mode):
    gradient = mode(pjd.grad(lambda x: np.sum(pjd.stop_gradient(SEEN * x) * x)))(X)
    assert np.allclose(gradient, (SEEN * X).filled(0))


def test_an_instance_that_outlives_its_trace_keeps_its_mask():
    kept = []
    pjd.grad(lambda x: kept.append(SEEN * x) or x[0])(X)
    assert described(np.asanyarray(kept[0])) == described(SEEN * X)
    assert np.isclose(kept[0].mean(), (SEEN * X).mean())


@pytest.mark.parametrize(
    "call",
    [
        lambda: pjd.grad(np.sum)(SEEN),
        lambda: pjd.vmap(lambda s: Named(s * X))(X),
        lambda: pjd.jacobian(Named)(X),
        lambda: pjd.grad(lambda x: pjd.scan(lambda c, s: (c * s, None), Named(x), x)[0].sum())(X),
    ],
)
def test_where_only_a_plain_array_will_do_an_instance_is_refused(call):
    with pytest.raises(pjd.DifferentiationError, match="would lose its class and attributes"):
        call()


def test_a_use_of_an_instance_that_cannot_be_followed_is_refused():
    with pytest.raises(pjd.DifferentiationError, match="depends on __getitem__ of a MaskedArray"):
        pjd.grad(lambda x: np.poly1d(SEEN * x)(0.5))(X)


@pytest.mark.parametrize("read", [pickle.dumps, statistics.fmean, np.ndarray.tobytes])
def test_code_without_hooks_cannot_read_the_numbers(read, mode):
    with pytest.raises(pjd.DifferentiationError):
        mode(pjd.grad(lambda x: (read(Named(x)), x[0])[1]))(X)


def test_a_deep_copy_of_a_masked_array_has_its_own_numbers_and_mask(mode):
    def f(x):
        first = np.ma.array(x * x, mask=[0, 1, 0, 0])
        second = copy.deepcopy(first)
        second[0], second[2] = np.ma.masked, 1.0
        return first.sum() + second.sum()

    np.testing.assert_allclose(mode(pjd.grad(f))(X), 2 * X * [1, 0, 1, 2])
