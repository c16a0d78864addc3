"""Code without hooks, around a plain array that traced values are written into."""

# The cases are source text, which uses these imports and has long lines.
# ruff: noqa: E501, F401

import collections
import contextlib
import contextvars
import copy
import cProfile
import ctypes
import dataclasses
import functools
import heapq
import itertools
import logging
import operator
import queue
import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.ndimage
import scipy.sparse
import scipy.sparse.linalg
import xarray as xr
from helpers import assert_same, finite_differences

import pyjdiff as pjd
from pyjdiff._capture import reach

X = np.array([1.0, 2.0, 3.0])
UNSEEN = "cannot see into"


@contextlib.contextmanager
def debugger():
    before = sys.gettrace()
    sys.settrace(lambda *_: None)
    try:
        yield
    finally:
        sys.settrace(before)


SURROUNDINGS = (contextlib.nullcontext, cProfile.Profile, debugger)


def function_of(lines, before=""):
    """`f(x)` from lines that are joined by semicolons, and the globals that `before` has made."""
    names = dict(globals(), B=np.zeros(3))
    exec(before.replace("; ", "\n"), names)
    *body, result = lines.split("; ")
    exec("\n ".join(["def f(x):", *body, f"return x[0] * {result}"]), names)
    return names["f"], names


def cases(text):
    return [line.split(" | ") for line in text.strip().splitlines()]


class Counter:
    """Python calls each of these by itself. They only compare, which a NaN would survive."""

    def __init__(self, row=None):
        self.row = row

    def count(self, *_):
        return int(np.sum(self.row > 1.5))

    __int__ = __index__ = __hash__ = __enter__ = count

    def __exit__(self, *_):
        pass

    def __lt__(self, other):
        return self.count() > 1

    def __array__(self, *_, **__):
        return np.array(self.count())


# What is set up before the call, and what the function does.
READERS = cases("""
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; s.sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; np.sum(s > 1.5)
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; np.nansum(s)
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; (s * x).sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; (s[1] > 1)
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; (s.iloc[1] > 1)
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; s.hasnans
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; max(0, *s)
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; copy.deepcopy(s).sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; copy.copy(s).sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; abs(s).sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; sum([s, s]).sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; operator.mul(s, x).sum()
pass | b = np.zeros(3); s = pd.Series(b, copy=False); b[:] = x; np.sum(np.r_[s] > 1.5)
pass | b = np.zeros(3); d = xr.DataArray(b); b[:] = x; float(d.sum())
pass | d = xr.DataArray(np.zeros(3)); d.values[:] = x; float(d.max() > 1)
pass | b = np.zeros(3); b[:] = x; d = xr.DataArray(X.copy()); d[:] = b; float(d.sum())
pass | b = np.zeros(3); b[:] = x; d = xr.DataArray(X.copy()); d.values = b; float(d.sum())
S = pd.Series(B, copy=False) | B[:] = x; S.sum()
S = pd.Series(B, copy=False); total = S.sum | B[:] = x; total()
S = pd.Series([B, B]) | B[:] = x; np.sum(S.sum() > 1)
M = memoryview(B) | B[:] = x; (M[1] > 1)
M = memoryview(B) | B[:] = x; max(0, *M.tolist())
pass | b = np.zeros(3); m = b.data; b[:] = x; (m[1] > 1)
pass | b = np.zeros(3); m = b.flat; b[:] = x; sum(v > 1 for v in m)
pass | b = np.zeros(3); m = np.nditer(b); b[:] = x; sum(v > 1 for v in m)
pass | b = np.zeros(3); m = np.broadcast(b, 1.0); b[:] = x; sum(v > w for v, w in m)
pass | b = np.zeros(3); m = b.view([("a", "f8")])[1]; b[:] = x; (m["a"] > 1)
pass | b = np.zeros(3); p = b.ctypes.data_as(ctypes.POINTER(ctypes.c_double)); b[:] = x; (p[1] > 1)
C = np.ctypeslib.as_ctypes(B) | B[:] = x; (C[1] > 1)
R = bytearray(24); B, C = np.frombuffer(R), np.frombuffer(R) | B[:] = x; np.sum(C > 1.5)
A = scipy.sparse.csr_array(np.eye(3)); B = A.data | B[:] = x; (A > 1.5).sum()
I = iter(B) | B[:] = x; (next(I) > 0.5)
pass | b = np.zeros(3); b[:] = x; np.sum(np.array(collections.deque([b])) > 1.5)
pass | b = np.zeros(3); b[:] = x; rows = [b, X / 2]; rows.sort(key=np.sum); rows[0][0]
pass | b = np.zeros(3); b[:] = x; sum(itertools.starmap(np.nansum, [(b,)]))
pass | b = np.zeros(1); b[:] = x[1]; ([b] > [np.ones(1)])
pass | b = np.zeros(1); b[:] = x[1]; max([(np.ones(1), 0), (b, 1)])[1]
pass | b = np.zeros(3); b[:] = x; np.nansum(X + collections.deque([b]))
pass | b = np.zeros(3); b[:] = x; np.nansum(list(itertools.accumulate([b, b]))[1])
pass | b = np.zeros(3); b[:] = x; np.nansum(np.frombuffer(b"".join([b])))
pass | b = np.zeros(3); o = np.empty(1, object); o[0] = b; b[:] = x; np.nansum((o * 1)[0])
pass | b = np.zeros(3); c = np.from_dlpack(b); b[:] = x; np.nansum(c)
pass | b = np.zeros(3); b[:] = x; ThreadPoolExecutor(1).submit(Counter(b).count).result()
pass | c = Counter(np.zeros(3)); c.row[:] = x; range(9)[c]
pass | c = Counter(np.zeros(3)); c.row[:] = x; len({c: 0, 2: 0})
C = Counter(B) | B[:] = x; h = [[[[[0]]]]] * 9 + [[[[[C]]]]]; (h < h[:9] + [[[[[Counter(X)]]]]])
C = Counter(B); count = functools.cache(C.count) | B[:] = x; count()
G = (np.sum(B > 1.5) for _ in "ab") | B[:] = x; sum(G)
G = map(lambda _: np.sum(B > 1.5), "ab") | B[:] = x; sum(G)
V = contextvars.ContextVar("row"); V.set(B); G = (V.get().argmax() for _ in "a") | B[:] = x; next(G)
A, C = operator.attrgetter("row"), Counter(B); G = (A(C).argmax() for _ in "a") | B[:] = x; next(G)
F = lambda: 0; F.row = B; G = (F.row.argmax() for _ in "a") | B[:] = x; next(G)
C = Counter(B); L = []; H = [Counter()]; weakref.finalize(H[0], lambda: L.append(int(C))) | B[:] = x; H[0] = 0; L[0]
L = []; H = [type("Lease", (), {"__del__": lambda _: L.append(B[1] > 1)})()] | B[:] = x; H.pop(); L[0]
L = []; G = (np.sum(L[0][0] > 1.5) for _ in "a") | b = np.zeros(3); b[:] = x; L.extend([[b]]); next(G)
L = []; G = (np.sum(L[0] > 1.5) for _ in "a") | L.extend(np.zeros(3) for _ in "a"); L[0][:] = x; next(G)
C = Counter() | b = np.zeros(3); setattr(C, "row", b); b[:] = x; range(9)[C]
L = []; G = (np.sum(L[0] > 1.5) for _ in "a") | b = np.zeros(3); b[:] = x; m = L; m += [b]; next(G)
G = (np.sum(B > 1.5) for _ in "a") | global B; B = np.zeros(3); B[:] = x; next(G)
def g(line, out):;  out[:] = K[0] * line | global K; K = x; np.nansum(scipy.ndimage.generic_filter1d(X, g, 1))
""")  # fmt: skip


@pytest.mark.parametrize(("before", "lines"), READERS)
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_reader_without_hooks_is_refused(before, lines):
    for surroundings, mode in itertools.product(SURROUNDINGS, (lambda f: f, pjd.jit)):
        f, names = function_of(lines, before)
        with surroundings(), pytest.raises(pjd.DifferentiationError):
            mode(pjd.grad(f))(X)
        assert not np.isnan(names["B"]).any()
    function_of(lines, before)[0](X)  # it is a valid program
    assert (sys.gettrace(), sys.getprofile()) == (None, None)


class Pair(NamedTuple):
    rows: list
    weight: float


@dataclasses.dataclass
class State:
    row: np.ndarray

    def __hash__(self):
        return 0


@np.errstate(all="ignore")
def fill_quietly(out, x):
    out[:] = x


@contextlib.contextmanager
def filled(x):
    row = np.zeros(3)
    row[:] = x
    yield row


ORDINARY = cases("""
pass | B[:] = x; np.sum(B**2)
pass | b = np.zeros(3); b[:] = x; t = pd.DataFrame({"y": X}); t["b"] = b; t.b.sum()
pass | b = np.zeros(3); b[:] = x; t = pd.DataFrame({"y": X}); t.loc[:, "y"] = b; t.y.sum()
pass | b = np.zeros(3); b[:] = x; t = pd.DataFrame({"y": X}); t.y = b; t.y.sum()
pass | b = np.zeros(3); b[:] = x; pd.DataFrame({"b": b}).b.sum()
M = np.ma.array(B) | B[:] = x; np.sum(M > 1.5)
M = B.view(np.recarray) | B[:] = x; M.argmax()
pass | b = np.zeros(3); b[:] = x; pd.DataFrame(row for row in [b, b]).sum().sum()
pass | c = Counter(np.zeros(3)); c.row[:] = x; (np.array([0] * 9 + [c])[-1])
pass | B[:] = x; t = pd.DataFrame({"y": X}); t[["y"]] = B[:, None]; t.y.sum()
pass | b = np.zeros(3); b[:] = x; pd.DataFrame({"y": X}).assign(b=lambda _: b).b.sum()
T = pd.DataFrame({"y": X}) | B[:] = x; ((B - T.y) ** 2).sum() + T.y.std()
T = pd.DataFrame({"y": X}) | b = np.zeros(3); for i in range(3): b[i] = x[i] * T.y[i]; b.sum()
pass | b = np.zeros(3); scipy.ndimage.uniform_filter1d(X, 2, output=b); b[0] = x[1]; b @ x
pass | b = np.ones(3); total = pd.Series(b).sum(); b[:] = x; total * b[1]
pass | d = xr.DataArray(np.zeros(3)); for i in range(d.size): d.values[i] = x[i]; d.to_numpy()[1]
A = scipy.sparse.csr_array(np.eye(3)) | A.data[:] = x; (A @ x).sum() + A.dot(X)[1]
A = scipy.sparse.csc_array(np.eye(3)) | A.data[:] = x; scipy.sparse.linalg.spsolve(A, X)[1]
pass | B[:] = x; Pair([B], 2.0).rows[0][1] * State(B).row[2]
pass | s = State(np.zeros(3)); s.row[:] = x; len({s}) * copy.deepcopy(s).row[1]
pass | s = State(np.zeros(3)); s.row[:] = x; pjd.vmap(lambda a, s: a * s.row, (0, None))(X, s)[1, 1]
pass | o = np.empty(1, object); o[0] = np.zeros(3); o[0][:] = x; o[0][1]
pass | B[:] = x; next(iter(functools.partial(np.nansum, B), None))
pass | d = collections.UserDict(b=np.zeros(3)); d["b"][:] = x; sum(d.values())[1] + d.get("b")[2]
class Own(pjd.nn.Dense):;  top = property(lambda self: self.row.max()) | o = Own(1); object.__setattr__(o, "row", B); B[:] = x; o.top
pass | fill_quietly(B, x); B[1]
pass | with filled(x) as row: total = row.sum(); total
pass | B[:] = x; d = collections.deque([B]); d.rotate(); sum(itertools.chain(d, [B]))[1]
pass | B[:] = x; h = [(2, B)]; heapq.heappush(h, (1, X)); operator.itemgetter(1)(h)[1][1]
pass | B[:] = x; rows = [B, X / 2]; rows.sort(key=lambda row: row[2]); rows[1][1]
pass | B[:] = x; types.SimpleNamespace(rows=[B]).rows[0][1] + int(Counter(X))
C = Counter(B) | B[:] = x; scipy.integrate.quad(lambda t, c: t * c.row[1], 0, 1, (C,))[0]
pass | B[:] = x; np.apply_along_axis(lambda row: B * row, 0, X)[1]
pass | B[:] = x; ThreadPoolExecutor(1).submit(np.sum, X).result() * B[1]
pass | B[:] = x; np.fromiter((v for v in B), float)[1]
""")  # fmt: skip


@pytest.mark.parametrize(("before", "lines"), ORDINARY)
def test_what_does_not_read_it_goes_on_working(before, lines):
    expected = finite_differences(function_of(lines, before)[0], X)
    for surroundings in SURROUNDINGS:
        with surroundings():
            found = pjd.grad(function_of(lines, before)[0])(X)
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-9)


def test_an_array_that_is_stored_in_an_outer_variable():
    row = None
    counts = (np.sum(row > 1.5) for _ in "a")

    def f(x):
        nonlocal row
        own = np.zeros(3)
        own[:] = x
        row = own
        return x[0] * next(counts)

    with pytest.raises(pjd.DifferentiationError, match=UNSEEN):
        pjd.grad(f)(X)
    assert_same(row, X)


def test_an_iterator_that_is_overtaken_by_a_write():
    def f(x):
        row, count = np.zeros(3), 0
        for value in pd.Series(row, copy=False):
            count += value > 1
            row[:] = x
        return count * x[0]

    with pytest.raises(pjd.DifferentiationError, match=UNSEEN):
        pjd.grad(f)(X)


def test_with_no_way_to_watch():
    own, shared = (function_of(f"b = {array}; b[:] = x; b[1]")[0] for array in ("X.copy()", "B"))
    sys.setprofile(lambda *_: None)
    try:
        with debugger():
            assert_same(pjd.grad(own)(X), np.array([2.0, 1, 0]))
            with pytest.raises(pjd.DifferentiationError, match="Stop the profiler or the debugger"):
                pjd.grad(shared)(X)
    finally:
        sys.setprofile(None)


def test_a_function_that_takes_the_watch_away():
    lines = "B[:] = x; sys.settrace(None); sys.setprofile(None); range(9)[C]"
    with pytest.raises(pjd.DifferentiationError):
        pjd.grad(function_of(lines, "C = Counter(B)")[0])(X)


def test_text_shows_the_true_values(capsys, caplog):
    def f(x):
        state = State(np.zeros(3))
        state.row[:] = x
        print([state.row], state, f"{state!r:>9}")
        logging.getLogger(__name__).warning("%s", state)
        return state.row[1]

    assert_same(pjd.grad(f)(X), np.array([0.0, 1, 0]))
    assert capsys.readouterr().out == f"{[X]} {State(X)} {State(X)}\n"
    assert caplog.messages == [str(State(X))]


def test_putting_hooks_in_is_not_watched(monkeypatch):
    searches, search = [], reach.Reach.__iter__
    monkeypatch.setattr(reach.Reach, "__iter__", lambda self: searches.append(0) or search(self))
    long = "def long(t):; " + " t = 0.5 * t + abs(t) / 4; " * 60 + " return t"
    f, _ = function_of("B[:] = x; int(Counter(X)) * long(B[1])", long)
    assert_same(pjd.grad(f)(X), 2 * 0.75**60 * np.array([2.0, 1, 0]))
    assert len(searches) < 200


# Other threads


@contextlib.contextmanager
def server(job):
    """A thread that was started earlier, and runs `job` when it is asked to."""
    requests, replies = queue.Queue(), queue.Queue()
    thread = threading.Thread(target=lambda: requests.get() and replies.put(job()))
    thread.start()
    try:
        yield lambda: requests.put(True) or replies.get()
    finally:
        requests.put(False)
        thread.join()


def test_a_thread_sees_the_true_values_and_the_call_is_refused(mode):
    shared, seen = types.SimpleNamespace(row=np.zeros(3)), []

    def outside(x):
        shared.row[:] = x
        return x[0] * ask()

    def published(x):
        row = np.zeros(3)
        row[:] = x
        shared.row = row
        return x[0] * ask()

    def assigned_later(x):
        with server(lambda: seen.append(np.copy(row)) or 1) as ask:
            row = np.zeros(3)
            row[:] = x
            return x[0] * ask()

    def submitted(x):
        row = np.zeros(3)
        with ThreadPoolExecutor(1) as pool:
            row[:] = x
            return x[0] * pool.submit(lambda: seen.append(row.copy()) or 1).result()

    for f in outside, published, assigned_later, submitted:
        job = lambda: seen.append(shared.row.copy()) or 1
        with server(job) as ask, pytest.raises(pjd.DifferentiationError, match="another thread"):
            mode(pjd.grad(f))(X)
        assert_same(seen.pop(), X)


@pytest.mark.parametrize("in_a_worker", [False, True])
def test_a_thread_that_polls(in_a_worker):
    box, stop = types.SimpleNamespace(row=None, signs=None), threading.Event()

    def poll():
        while not stop.wait(0.001):
            box.signs = None if box.row is None else box.row > 0

    def f(x):
        row = np.zeros(3)
        row[:] = x
        box.row = row
        while box.signs is None:
            pass
        return np.sum(x * box.signs)

    threading.Thread(target=poll).start()
    with ThreadPoolExecutor(1) as pool, pytest.raises(pjd.DifferentiationError, match="thread"):
        try:
            pool.submit(pjd.grad(f), X).result() if in_a_worker else pjd.grad(f)(X)
        finally:
            stop.set()


def test_another_threads_write_is_kept(mode):
    results = np.zeros((3, 3))

    def f(x):
        results[0] = 2 * x
        ask()
        results[2, 1:] = x[1:]
        return x[0]

    with server(lambda: results[1].fill(7)) as ask, pytest.raises(pjd.DifferentiationError):
        mode(pjd.grad(f))(X)
    assert_same(results, np.array([2 * X, [7, 7, 7], [0, 2, 3]]))


@pytest.mark.parametrize("is_traced", [False, True])
def test_only_the_functions_writes_into_an_argument_are_undone(is_traced):
    results = np.ones((3, 3))

    def f(x, table):
        table[0] = 2 * (x if is_traced else X)
        ask()
        np.add.at(table, 0, 1)
        table.T[1:, 2] += (x if is_traced else X)[1:]
        return x[0]

    with server(lambda: results[1].fill(7)) as ask, contextlib.suppress(pjd.DifferentiationError):
        pjd.grad(f)(X, results)
    assert_same(results, np.array([[1.0] * 3, [7.0] * 3, [1.0] * 3]))


def test_threads_that_have_nothing_to_do_with_it():
    def loss(x, state):
        state.row[:] = x
        return state.row @ state.row

    states = [types.SimpleNamespace(row=np.zeros(3)) for _ in range(8)]
    with ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(lambda s: pjd.grad(loss)(X, s), states)), [2 * X] * 8)
        with server(X.sum):
            assert_same(pjd.grad(loss)(X, states[0]), 2 * X)


def test_percent_shows_the_numbers_of_a_filled_array_in_a_container():
    def f(x):
        row = np.zeros(3)
        row[:] = x
        return x[0] * ("nan" not in "%s" % [row] + "%(row)s" % {"row": row})  # noqa: UP031

    assert pjd.grad(f)(X).tolist() == [1, 0, 0]


@pytest.mark.parametrize(
    "write",
    [
        "row.flat[0] = 1",
        "row[:2].flat = 1",
        "row.put(0, 1)",
        "np.put(row, ind=[3], v=1, mode='wrap')",
        "np.place(row, FIRST, 1)",
        "np.putmask(row, FIRST, 1)",
        "np.copyto(row, 1, where=FIRST)",
        "np.add(row, 1, row, where=FIRST)",
        "np.add(row, 1, out=row, where=FIRST)",
        "np.put_along_axis(row, np.array([1]), 1, 0)",
    ],
)
def test_undoing_a_write_into_some_elements_keeps_another_threads(write):
    row, space = np.zeros(3), {"np": np, "FIRST": np.array([True, False, False])}
    exec(f"def f(x, row, ask):\n    {write}\n    ask()\n    return x", space)
    with server(lambda: row[2:].fill(7)) as ask:
        pjd.grad(space["f"])(1.0, row, ask)
    assert row.tolist() == [0, 0, 7]
