"""`jit` follows the state of methods that NumPy, Python or a library calls, with hooks or not."""

import collections
import contextlib
import enum
import functools
import inspect
import itertools
import operator
import sys

import numpy as np
import pytest

import pyjdiff as pjd

STATE = {"gain": 2.0}


def gain(*_, **__):
    return STATE["gain"]


def is_high(*_):
    return gain() > 2.5


class Duck:
    __rmul__ = __neg__ = sum = exp = gain
    __bool__ = is_high

    def __index__(self):
        return int(gain())


class Indirect:
    __getitem__ = functools.partial(gain)

    def __contains__(self, _):
        return Duck()

    __eq__ = __lt__ = __contains__

    def __len__(self):
        return Duck()

    @functools.singledispatchmethod
    def __mul__(self, _):
        return 1.0

    @__mul__.register
    def _(self, _: int):
        return gain()


class Meta(type):
    __instancecheck__ = is_high


class Kind(metaclass=Meta):
    pass


class Level(enum.Enum):
    LOW, HIGH = 1, 2

    @classmethod
    def _missing_(cls, _):
        return cls.HIGH if is_high() else cls.LOW


class Row(tuple):
    def __init__(self, _):
        pass


class Bunch(dict):
    def __init__(self):
        self.__dict__ = self


DUCKS, GAINS, BUNCH, SETTING = np.array([Duck(), Duck()]), [0.0], Bunch(), {}


@contextlib.contextmanager
def setting():
    SETTING["gain"] = gain()
    yield


@setting()
def decorated():
    return SETTING["gain"]


def assert_follows(factor):
    compiled = pjd.jit(pjd.value_and_grad(lambda x: x * factor()))
    seen = set()
    for value in 2.0, 3.0, 4.0, 2.0:
        STATE["gain"] = GAINS[0] = BUNCH["gain"] = Meta.gain = value
        assert compiled(2.0) == (2 * factor(), factor())
        seen.add(factor())
    assert len(seen) > 1


@pytest.mark.parametrize(
    "factor",
    [
        lambda: np.float64(2) * Duck(),
        lambda: (np.ones(2) * Duck())[0],
        lambda: (-DUCKS)[0],
        lambda: np.sum(Duck()),
        lambda: np.exp(Duck()),
        lambda: len(list(filter(None, [Duck()]))),
        lambda: 1 in Indirect(),
        lambda: Indirect() != 1,
        lambda: 1 if Indirect() < 1 else 2,
        lambda: len(Indirect()),
        lambda: Indirect()[0],
        lambda: Indirect() * 1,
        lambda: isinstance(1, Kind),
        lambda: Kind.gain,
        lambda: Level(7).value,
        lambda: Row(GAINS)[0],
        lambda: BUNCH.gain,
        decorated,
    ],
)
def test_what_python_and_numpy_call(factor):
    assert_follows(factor)


def test_a_private_method_that_a_base_class_calls():
    linalg = pytest.importorskip("scipy.sparse.linalg")

    class Scaling(linalg.LinearOperator):
        def _matvec(self, v):
            return v * gain()

    scaling = Scaling(float, (1, 1))
    assert_follows(lambda: (scaling @ np.ones(1))[0])


def test_a_step_of_a_pipeline():
    pipeline, base = map(pytest.importorskip, ("sklearn.pipeline", "sklearn.base"))

    class Scaling(base.BaseEstimator):
        def fit(self, x, y=None):
            self.is_fitted_ = True
            return self

        def transform(self, x):
            return np.asarray(x) * gain()

    steps = pipeline.make_pipeline(Scaling()).fit([[1.0]])
    assert_follows(lambda: steps.transform([[1.0]])[0, 0])


def test_a_cleared_cache_forgets_traced_arguments():
    def f(x):
        slope = [x]
        line = functools.cache(lambda t: slope[0] * t)
        first, slope[0] = line(x), 2 * x
        line.cache_clear()
        return first + line(x)

    assert pjd.value_and_grad(f)(2.0) == (12, 12)


@pytest.mark.parametrize("name", ["add", "mul", "mod"])
def test_operators_of_sequences_take_turns_as_in_python(name):
    def makers(side):
        for base in list, bytes, collections.deque, str:
            yield functools.partial(base, b"a")
            for special in f"__{name}__", f"__r{name}__", f"__i{name}__":
                cls = type("Sequence", (base,), {special: lambda *_, x=(side, special): x})
                yield functools.partial(cls, b"a")

    def outcomes():
        found = []
        for left, right in pairs:
            for f in getattr(operator, name), getattr(operator, f"i{name}"):
                try:
                    found.append(repr(f(left(), right())))
                except TypeError:
                    found.append(None)
        return found

    pairs = list(itertools.product(makers("left"), makers("right")))
    assert pjd.grad(lambda x: (x, outcomes()), has_aux=True)(1.0)[1] == outcomes()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "factor",
    [
        lambda: inspect.currentframe().f_globals["STATE"]["gain"],
        lambda: dict(inspect.getmembers(sys.modules[__name__]))["GAINS"][0],
    ],
)
def test_what_inspect_reads_by_any_name(factor):
    assert_follows(factor)


class Record(dict):
    pass


def test_a_stored_instance_of_a_subclass_of_dict():
    log = {}

    @pjd.jit
    def f(x):
        log["last"] = record = Record()
        record["twice"], record.thrice = 2 * x, 3 * x
        return x

    for x in 1.0, 2.0, 3.0:
        f(x)
        record = log["last"]
        assert (type(record), record["twice"], record.thrice) == (Record, 2 * x, 3 * x)
