"""A refusal inside a package names its public function, its line, the user's, and a way out."""

import linecache
import pickle
import re
import sys
import warnings

import numpy as np
import pluggy
import pytest
import scipy.signal
from helpers import finite_differences
from installing import imported, installed, write_files

import pyjdiff as pjd

CORE = """
import dataclasses, functools, struct, time
import numpy as np, scipy.optimize, scipy.special

def logged(f):
    @functools.wraps(f)
    def wrapper(*args):
        return f(*args)
    return wrapper

def _packed(x):
    return struct.unpack("d", struct.pack("d", x))[0] ** 3  # packs

@logged
def volume(x):
    return 2 * _packed(x)

@dataclasses.dataclass
class Ball:
    radius: float
    def method(self): return _packed(self.radius)
    @property
    def size(self): return _packed(self.radius)
    @classmethod
    def of(cls, x): return _packed(x)

@dataclasses.dataclass
class Checked:
    radius: float
    def __post_init__(self): self.size = _packed(self.radius)

def apply(f, x):
    return f(x)

def root(a):
    return scipy.optimize.fsolve(lambda y: y * y - a, 1.0)[0]  # solves

def axis(a):
    matrix = np.array([[a, a - 1], [a - 1, 1.0]])
    return np.linalg.eigh(matrix)[1][0, 0]  # splits

def band(q):
    return scipy.special.mathieu_a(1, q)  # lacks

def timed(x):
    return x * (time.time() > 0)  # ticks

def noisy(x):
    return x * np.random.default_rng().random()  # draws

def stairs(x):
    return x * int(x)  # steps

def search(a, steps):
    low, high = 0.0, 10.0
    for _ in range(steps):
        middle = (low + high) / 2
        if middle * middle < a:  # compares
            low = middle
        else:
            high = middle
    return low
"""


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    files = {"shapes/__init__.py": "from ._core import *", "shapes/_core.py": CORE}
    with installed("shapes", tmp_path_factory.mktemp("target"), files) as module:
        yield module


def lines_in(message):
    places = re.findall(r"^  at (.*):(\d+)$", str(message), re.MULTILINE)
    return [linecache.getline(file, int(line)).strip() for file, line in places]


def check(message, function, mark, f):
    """`f` is a function of one line, and `mark` the comment on the package's."""
    lines = lines_in(message)
    assert lines[0].endswith(f"# {mark}"), message
    assert f"inside {function}, called\n  at {__file__}:{f.__code__.co_firstlineno}\n" in str(
        message
    )


def refusal_of(f, *args):
    with pytest.raises(pjd.DifferentiationError) as error:
        f(*args)
    return error.value


def follow(error, **names):
    """Run the lines of code that the message advises."""
    advice = str(error).partition("from your own code:\n")[2].splitlines()[:3]
    exec("\n".join(line.strip() for line in advice), {"pjd": pjd, **names})
    return eval(re.search(r"custom_vjp\((.*)\)", advice[0])[1], names)


def test_following_the_advice(shapes, mode):
    def f(x):
        return x * shapes.volume(x)

    slope = mode(pjd.grad(f))
    error = refusal_of(slope, 2.0)
    assert lines_in(error)[0].endswith("# packs")
    assert lines_in(error)[1:] == ["return x * shapes.volume(x)"]
    assert "inside shapes.volume" in str(error) and "shapes._core._packed" in str(error)
    assert str(pickle.loads(pickle.dumps(error))) == str(error)
    rule = {"forward": lambda x: (shapes.volume(x), x), "backward": lambda x, g: (6 * x * x * g,)}
    replaced = follow(error, shapes=shapes, **rule)
    try:
        assert [slope(2.0), slope(3.0)] == [64, 216]
    finally:
        pjd.restore(replaced)


@pytest.mark.parametrize(
    ("name", "f"),
    [
        ("Ball.method", lambda x: sys.modules["shapes"].Ball(x).method()),
        ("Ball.size", lambda x: sys.modules["shapes"].Ball(x).size),
        ("Ball.of", lambda x: sys.modules["shapes"].Ball.of(x)),
        ("Checked", lambda x: sys.modules["shapes"].Checked(x).size),
    ],
)
def test_the_advice_names_what_can_be_replaced(shapes, name, f):
    error = refusal_of(pjd.grad(f), 2.0)
    check(error, f"shapes.{name}", "packs", f)
    advised = eval(re.search(r"pjd.replace\((.*), rule", str(error))[1], {"shapes": shapes})
    with pjd.replace(advised, pjd.stop_gradient):
        assert pjd.grad(lambda x: x * f(x))(2.0) == 8


def test_the_users_own_callback_is_not_blamed_on_the_package(shapes):
    error = refusal_of(pjd.grad(lambda x: shapes.apply(lambda y: x.data[0], x)), np.ones(2))
    assert len(lines_in(error)) == 1 and "shapes" not in str(error).splitlines()[-1]


@pytest.mark.parametrize("is_editable", [False, True])
def test_the_users_project_has_its_line(shapes, tmp_path, is_editable):
    name = f"project{is_editable:d}"
    files = {f"{name}/__init__.py": "import shapes\ndef loss(x):\n    return shapes.volume(x)\n"}
    write_files(tmp_path, files)
    with imported(name, tmp_path) if is_editable else installed(name, tmp_path, files) as project:
        error = refusal_of(pjd.grad(project.loss), 2.0)
    assert lines_in(error)[1] == "return shapes.volume(x)"
    assert len(lines_in(error)) == (2 if is_editable else 3)
    assert "pjd.replace(shapes.volume, rule)" in str(error)


def test_a_library_that_gets_hooks_on_demand():
    f = lambda x: np.sum(scipy.signal.medfilt2d(x.reshape(2, 2)))
    error = refusal_of(pjd.grad(f), np.arange(4.0))
    assert f"  at {scipy.__path__[0]}" in str(error)
    assert re.search(rf"inside scipy.signal.\w+, called\n  at {re.escape(__file__)}:", str(error))


def test_a_wrapper_of_a_library_goes_by_the_function_that_it_wraps():
    source = """
import functools, struct
def checking(f):
    @functools.wraps(f)
    def wrapper(x): return f(float(x))
    return wrapper
@checking
def public(x): return x
"""
    namespace = {"__name__": "pluggy.made_up"}
    exec(compile(source, f"{pluggy.__path__[0]}/made_up.py", "exec"), namespace)
    message = str(refusal_of(pjd.grad(namespace["public"]), 1.0))
    assert "inside pluggy.made_up.public" in message and "<locals>" not in message


def test_a_refusal_from_julia_has_the_line_of_its_own_call(shapes, mode):
    first = lambda a: shapes.axis(a)
    second = lambda a: shapes.axis(a)
    slopes = [mode(pjd.grad(f)) for f in (first, second)]
    for slope in slopes:
        assert slope(2.0) == pytest.approx(finite_differences(shapes.axis, 2.0), abs=1e-6)
    for f, slope in zip((first, second), slopes):
        check(error := refusal_of(slope, 1.0), "shapes.axis", "splits", f)
        assert "pjd.replace(shapes.axis, rule)" in str(error)


def test_a_compiled_function_without_a_rule(shapes, mode):
    f = lambda q: shapes.band(q)
    check(error := refusal_of(mode(pjd.grad(f)), 2.0), "shapes.band", "lacks", f)
    assert str(error).startswith("mathieu_a has no")
    assert str(error).count("pjd.replace(shapes.band, rule)") == 1


def test_a_solver_that_fails_in_a_later_run(shapes):
    f = lambda a: shapes.root(a)
    slope = pjd.jit(pjd.grad(f))
    assert slope(4.0) == pytest.approx(0.25)
    with warnings.catch_warnings(action="ignore"):
        check(refusal_of(slope, -1.0), "shapes.root", "solves", f)


@pytest.mark.parametrize("steps", [45, 3000], ids=["traced", "compiled"])
def test_a_search_and_its_implicit_equation(shapes, mode, steps):
    f = lambda a: shapes.search(a, steps)
    slope = mode(pjd.grad(f))
    check(error := refusal_of(slope, 3.0), "shapes.search", "compares", f)
    assert "pjd.implicit(residual, shapes.search)" in str(error)
    with pjd.replace(shapes.search, pjd.implicit(lambda y, a, _: y * y - a, shapes.search)):
        assert slope(3.0) == pytest.approx(0.5 / 3**0.5)


@pytest.mark.parametrize(
    ("name", "mark"), [("timed", "ticks"), ("noisy", "draws"), ("stairs", "steps")]
)
def test_the_warnings_of_jit(shapes, name, mark):
    f = lambda x: getattr(shapes, name)(x)
    slope = pjd.jit(pjd.grad(f))
    with pytest.warns(RuntimeWarning, match="on every call") as caught:
        for x in np.arange(20) + 0.5:
            slope(x)
    check(str(caught[0].message) + "\n", f"shapes.{name}", mark, f)


def test_printed_and_saved_programs_have_bare_lines(shapes, tmp_path):
    program = pjd.trace(lambda x: shapes.stairs(x), 2.5)
    assert "# _core.py:" in str(program) and "test_package" not in str(program).split("mul")[-1]
    program.save(tmp_path / "program")
    assert b"target" not in (tmp_path / "program").read_bytes()
    assert pjd.load(tmp_path / "program")(2.25) == 4.5
