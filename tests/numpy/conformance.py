"""Random calls of the functions in `conformance_calls.py`, traced and compared with the real thing.

A trace holds NumPy's own values, so it is the recorded program that is compared, as the interpreter
runs it on other operands. `python tests/numpy/conformance.py 0 200 [name ...]` tries 200 seeds.
"""

import functools
import random
import re
import sys
import warnings
from typing import NamedTuple

import numpy as np
from conformance_calls import CALLS, EDGES, ELEMENTWISE, MODERATE, NAMESPACE, TOLERANCES, UNDEFINED

import pyjdiff as pjd
from pyjdiff._base.errors import GuardFailed
from pyjdiff._capture.callees import intercept
from pyjdiff._ir.interpreter import Interpreter, evaluate_primitive
from pyjdiff._ir.program import type_of
from pyjdiff._trace.session import leaf_value, tracing
from pyjdiff._trace.tape import bind
from pyjdiff._trace.tracer import Tracer, kind_of, lift, wrap

RANKS = range(5)
DTYPES = "f8 f8 f8 f8 f4 f4 f4 i8 i8 i4 i2 i1 u1 u8 ? c16 c8".split()
SIZES = (0, 1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6)
TIES = [0.0, -0.0, 1.0, -1.0, 2.0, -2.0, 0.5, 3.0]
SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]
MISSING = [0.0, 1.0, np.nan]
#: Where a program stops, `jit` traces the function again.
STOPS = (GuardFailed, IndexError, np.linalg.LinAlgError)


def extremes(dtype, is_moderate):
    if is_moderate:
        sizes = [40, 800] if dtype.kind in "biu" else [1e-12, 1e-3, 40.5, 800]
        return [*sizes, *[-size for size in sizes if dtype.kind != "u"]]
    if dtype.kind in "iu":
        return [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1]
    info = np.finfo(dtype if dtype.kind != "b" else float)
    sizes = [info.smallest_subnormal * 2**12, info.tiny, 1e-20, 40.5, 800, 1e20, info.max / 4]
    return [*SPECIAL, *sizes, *[-size for size in sizes]]


class Operand(NamedTuple):
    shape: tuple
    dtype: np.dtype
    #: What turns numbers about zero into values of its kind.
    form: object = None
    #: For a single number: `item` for Python's, and `scalar` for NumPy's.
    kind: str = "array"
    order: str = "C"

    def sample(self, rng, values):
        parts = 2 * rng.normal(size=(2, *self.shape))
        x = np.asarray(parts[0] + 1j * parts[1] if self.dtype.kind == "c" else parts[0])
        x = np.asarray(x if self.form is None else self.form(x))
        if self.dtype.kind in "bu":
            x = x > 0 if self.dtype.kind == "b" else abs(x)
        x = np.array(x, order=self.order).astype(self.dtype)
        if values in ("extreme", "moderate"):
            pool = extremes(self.dtype, values == "moderate")
        elif self.dtype.kind in "fc":
            pool = {"ties": TIES, "special": SPECIAL, "missing": MISSING}.get(values, [])
        else:
            pool = [0, 1, 2] * (values == "ties")
        pool = np.array(pool, object if self.dtype == np.uint64 else None).astype(self.dtype)
        if pool.size and (self.form is None or values != "ties"):
            chosen = rng.random(self.shape) < (0.8 if values == "ties" else 0.3)
            x[chosen] = rng.choice(pool, self.shape)[chosen]
        if self.kind == "item" and self.dtype.kind in "iu":  # jit traces no larger ones
            return max(min(x.item(), 2**53 - 1), 1 - 2**53)
        return x if self.kind == "array" else x[()] if self.kind == "scalar" else x.item()


def draw_operands(choose, rank):
    """What each name in a call stands for: an `Operand`, or an option."""
    shape = tuple(choose(SIZES) for _ in range(rank))
    axis = choose(range(-rank, rank)) if rank else choose((0, -1))
    n, along = (shape[-1], shape[axis]) if rank else (choose(SIZES),) * 2
    dtype = np.dtype(choose(DTYPES))
    floating = dtype if dtype.kind == "f" else np.dtype(float)
    other = lambda: choose((dtype, dtype, np.dtype(choose(DTYPES))))
    real = lambda: choose((floating, floating, floating, np.dtype(choose(("f4", "f8", "i8")))))
    smaller = lambda: tuple(choose((k, k, 1)) for k in shape[choose((0, 0, 1, rank)) :])
    integer, positive = np.dtype(choose(("i8", "i8", "i4", "u1"))), lambda x: abs(x) + 0.2
    square, diagonal = (*shape[:-2], n, n), 4 * n * np.eye(n)

    def operand(shape, dtype, form=None, kinds=("array", "scalar", "item")):
        return Operand(shape, dtype, form, "array" if shape else choose(kinds), choose("CCCF"))

    return {
        "a": operand(shape, dtype, kinds=("array", "array", "scalar", "item")),
        "e": operand(shape, other()),
        "b": operand(smaller(), other()),
        "c": operand(smaller(), other()),
        "o": operand(tuple(choose(SIZES[1:-2]) for _ in shape), other()),
        "s": operand((), other()),
        "z": operand((), real()),
        "r": operand((), real(), positive),
        "v": operand((n,), other()),
        "w": operand((along,), other()),
        "u": operand((choose(SIZES),), other()),
        "t": operand((along,), floating, lambda x: np.cumsum(positive(x)) - 2),
        "m": operand((*shape[:-2], n, choose(SIZES)), other()),
        "q": operand(square, dtype if dtype.kind != "b" else floating, lambda x: x + diagonal),
        "d": operand(
            square, dtype if dtype.kind != "b" else floating, lambda x: x @ x.conj().mT + diagonal
        ),
        "x": operand(shape, real()),
        "p": operand(shape, floating, lambda x: 1 / (1 + np.exp(x))),
        "g": operand(smaller(), real(), positive),
        "h": operand(smaller(), real(), positive),
        "k": operand(smaller(), choose((np.dtype(int), floating)), lambda x: np.floor(abs(x))),
        "i": operand((choose(SIZES),), integer, lambda x: np.floor(9 * x) % max(along, 1)),
        "j": operand((), np.dtype(int), kinds=("item",)),
        "mask": operand(shape, np.dtype(bool), kinds=("array",)),
        "axis": axis,
        "axes": choose((None, axis, axis, tuple(i for i in range(rank) if choose((0, 1))))),
        "dtype": np.dtype(choose(DTYPES)),
        "flag": choose((False, True)),
        "n": choose((0, 1, 1, 2, 3, -1)),
    }


def _evaluate(statement, operands):
    value = evaluate_primitive(statement, operands)
    assert type_of(value) == statement.type, f"{statement} gives {type_of(value)}"
    return value


def is_number(leaf):
    return isinstance(leaf, (np.ndarray, np.generic, int, float, complex))


def traced(f, operands):
    """A function that runs the program of `f` on other operands, and whether it holds any of these.

    It gives the leaves of the result.
    """
    with tracing(replayed=True, arguments=()) as tape:
        tape.compiled_function = None
        tracers = [wrap(tape.input(np.array(x, order="K")), kind_of(x)) for x in operands]
        leaves = [lift(leaf) for leaf in pjd.tree.leaves(intercept(f)(*tracers))]
        kinds = [leaf.__class__ for leaf in leaves]
        output = bind("tuple", [leaf_value(x) for x in leaves if type(x) is Tracer])
        program = tape.program(tape.read(output))
        constants = [node.value for node in tape.inputs.values()][len(operands) :]
        fixed = {i: leaf for i, leaf in enumerate(leaves) if type(leaf) is not Tracer}
        is_general = not tape.froze_floats

        def run(operands):
            inputs = [*map(np.asarray, operands), *constants]
            values = iter(Interpreter(_evaluate).run(program, inputs))
            return [
                (kind, fixed[i] if i in fixed else next(values)) for i, kind in enumerate(kinds)
            ]

        return run, is_general, tape.unrepeatable is None


def compare(name, found, expected, tolerance):
    assert len(found) == len(expected), f"{len(found)} results, not {len(expected)}"
    for (kind, actual), wanted in zip(found, expected):
        assert kind is type(wanted) or {kind, type(wanted)} == {bool, np.bool_}, (
            f"a {kind.__name__}, not a {type(wanted).__name__}"
        )
        if not is_number(wanted):
            assert actual == wanted
            continue
        actual, wanted = np.asarray(actual), np.asarray(wanted)
        assert type_of(actual) == type_of(wanted), f"{type_of(actual)}, not {type_of(wanted)}"
        if wanted.dtype.kind not in "fc":
            same = actual == wanted
        else:
            info = np.finfo(wanted.dtype)
            relative = max(tolerance, 300 * info.eps)
            size = np.max(abs(wanted), where=np.isfinite(wanted), initial=1)
            size = size if name not in ELEMENTWISE else 1e-3 if re.search(MODERATE, name) else 0
            same = np.isclose(actual, wanted, relative, max(relative * size, info.tiny), True)
            if name.startswith("stats") and ("log" in name or name.count(".") == 1):
                same |= (wanted < -700) & (actual < -700)  # SciPy underflows before its logarithm
            if name.startswith("stats"):
                same |= np.isnan(wanted) & (actual == 0)  # its factors overflow and underflow
            if name.endswith("logcdf"):  # past the support, SciPy does not check the shapes
                same |= np.isnan(actual) & (wanted == 0)
            if wanted.dtype.kind == "c":  # which parts are infinite and which NaN is arbitrary
                same |= ~np.isfinite(actual) & ~np.isfinite(wanted)
        if not np.all(same):
            at = tuple(map(int, np.argwhere(~np.atleast_1d(same))[0]))[: wanted.ndim]
            raise AssertionError(f"{actual[at]}, not {wanted[at]}, at {at}", at, wanted.shape)


@functools.lru_cache(maxsize=4096)
def _compiled(names, expression):
    return compile(f"lambda {', '.join(names)}: ({expression})", "<call>", "eval")


def _copies(operands):
    return [x.copy("K") if type(x) is np.ndarray else x for x in operands]


def _plainly(f, operands):
    try:
        return pjd.tree.leaves(f(*_copies(operands)))
    except Exception as error:
        return error


def _can_be_traced(leaf):
    return not is_number(leaf) or np.asarray(leaf).dtype.char not in "egGO"


class Call:
    """One of the calls of the function `name`, with random operands of this `rank`."""

    def __init__(self, name, rank, seed):
        choose = random.Random(f"{name} {rank} {seed}").choice
        self.name, self._rng = name, np.random.default_rng(choose(range(2**32)))
        self.text = choose(CALLS[name])
        while "{" in self.text:
            self.text = re.sub(r"{([^{}]*)}", lambda m: choose(m[1].split("|")), self.text)
        words = set(re.findall(r"(?<![\w.'])[a-z]+(?![\w'(]|=[^=])", self.text))
        drawn = {key: x for key, x in draw_operands(choose, rank).items() if key in words}
        operands = [key for key in drawn if type(drawn[key]) is Operand]
        first = choose(operands)
        self._traced = {key: drawn[key] for key in operands if key == first or choose((0, 1, 1))}
        # Python would try to compute a huge power of its integers.
        is_unbounded = name in ("operator.pow", "operator.lshift") and (
            not rank or words & {"j", "s"}
        )
        self._edges = ["ties", *next(e for pattern, e in EDGES if re.search(pattern, name))]
        if name in ELEMENTWISE and not is_unbounded:
            self._edges.append("moderate" if re.search(MODERATE, name) else "extreme")
        self._fixed = {
            key: x.sample(self._rng, "ordinary") if key in operands else x
            for key, x in drawn.items()
            if key not in self._traced
        }
        scope = {**NAMESPACE, **self._fixed}
        scope["f"] = eval(name, NAMESPACE) if name[0] != "." else name[1:]
        expression = self.text.replace(".f(", f"{name}(") if name[0] == "." else self.text
        self._f = eval(_compiled(tuple(self._traced), expression), scope)
        self._points = [self._sample(choose(["ordinary"] * 4 + self._edges))]
        expected = self._is_defined(self._points[0]) and _plainly(self._f, self._points[0])
        self.is_valid = type(expected) is list and all(map(_can_be_traced, expected))

    def _is_defined(self, point):
        fixed = {key: x for key, x in self._fixed.items() if is_number(x)}
        operands = fixed | dict(zip(self._traced, point))
        tests = [test for pattern, test in UNDEFINED.items() if re.search(pattern, self.name)]
        return not any(test(*operand) for test in tests for operand in operands.items())

    def _sample(self, values):
        # SciPy has no settled answers for a distribution with an infinite shape.
        shapes = "gh" if values == "special" and self.name.startswith("stats") else ""
        operands = self._traced.items()
        return [x.sample(self._rng, "missing" if key in shapes else values) for key, x in operands]

    def check(self, at_edges):
        """Whether the program computed its result, and did not merely hold it."""
        self._points += map(self._sample, ["ordinary", *(self._edges if at_edges else ())])
        run, is_general, is_kept = None, False, False
        for point in filter(self._is_defined, self._points):
            try:
                expected = _plainly(self._f, point)
                try:
                    found = run(point) if is_kept else None
                except STOPS:
                    found = None
                if isinstance(expected, Exception):
                    assert found is None, f"no error, where the function raises {expected!r}"
                    continue
                if found is None:
                    run, is_computed, is_kept = traced(self._f, point)
                    is_general |= is_computed
                    found = run(point) if is_kept else None
                if found is not None:
                    compare(self.name, found, expected, self._tolerance(point))
            except pjd.DifferentiationError as error:
                if not re.search("float16|with an output of", str(error)):
                    raise AssertionError(self._report(point, error)) from error
            except Exception as error:
                raise AssertionError(self._report(point, error)) from error
        return is_general

    def _tolerance(self, point):
        """A result in double precision may come from steps in single."""
        values = (*point, *self._fixed.values())
        dtypes = [x if isinstance(x, np.dtype) else getattr(x, "dtype", None) for x in values]
        is_single = any(dtype is not None and dtype.char in "fFhbB?" for dtype in dtypes)
        return max(
            TOLERANCES.get(self.name, 1e-10), 2e-4 * is_single, 2e-3 * ("emath" in self.name)
        )

    def _report(self, point, error):
        given = {**self._fixed, **{f"{key} (traced)": x for key, x in zip(self._traced, point)}}
        lines = [f"{self.name}: {self.text}: {type(error).__name__}: {error.args[0]}"]
        for key, x in given.items():
            if self.name in ELEMENTWISE and len(error.args) == 3 and type(x) is np.ndarray:
                lines.append(f"  {key}: {x.dtype}{list(x.shape)}")
                if x.ndim <= len(error.args[2]) and key[0] in "abcexpghk":
                    lines[-1] += f", there {np.broadcast_to(x, error.args[2])[error.args[1]]}"
            else:
                lines.append(f"  {key}: {' '.join(repr(x).split())}")
        return "\n".join(lines)


def check(name, rank, seed, at_edges=True):
    """Check the first call that the real function accepts. It says whether that was computed."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        for attempt in range(8):
            if (call := Call(name, rank, (seed, attempt))).is_valid:
                return call.check(at_edges)
    return False


if __name__ == "__main__":
    start, stop, *patterns = sys.argv[1:]
    for name in CALLS:
        if patterns and not any(re.fullmatch(pattern, name) for pattern in patterns):
            continue
        failures, computed = [], 0
        for seed in range(int(start), int(stop)):
            for rank in RANKS:
                try:
                    computed += check(name, rank, seed)
                except AssertionError as error:
                    failures.append(str(error))
        kinds = {re.sub(r"[-\d.e+, ]+", "", text.split(": ", 2)[2][:90].split("\n")[0]): text
                 for text in sorted(failures, key=len, reverse=True)}  # fmt: skip
        for text in sorted(kinds.values(), key=len)[:4]:
            print(f"[{len(failures)}] {text[:700]}", flush=True)
        if not computed and not failures:
            print(f"{name}: never computed", flush=True)
