"""`pjd.julia`: values, transforms, definitions, exceptions and threads across the boundary."""

import collections
import copy
import dataclasses
import gc
import pickle
import re
import sys
import threading
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import ROOT, assert_same, executables, run_python

import pyjdiff as pjd
from pyjdiff import DifferentiationError
from pyjdiff._runtime.failures import JuliaError

# One process compiles the Julia code that these share with the cross-language suite.
pytestmark = pytest.mark.xdist_group("crossing")

julia, function = pjd.julia.eval, pjd.julia.function
X = np.array([0.5, -1.5, 2.0])
Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Layer:
    w: float
    name: str


def apply(f, x):
    """Python, Julia, and then `f` in Python."""
    return function("(f, x) -> f(2 .* x) .* x")(f, x)


def test_exports():
    public = [name for name in vars(pjd.julia) if not name.startswith("_")]
    assert sorted(public) == pjd.julia.__all__ == ["activate", "eval", "function", "include"]


def test_the_example_of_pyfunction():
    page = (ROOT / "docs/reference/api/julia-package.md").read_text()
    source, shown = re.search(r"(?s)```julia\n(python_norm.*?)  # (.*?)\n```", page).groups()
    assert julia(f"let; {source} == {shown} end")


# Values


@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (2, 3, 4), (2, 3, 4, 5), (0,), (2, 0, 3)])
def test_each_element_keeps_its_position(shape):
    x = np.arange(np.prod(shape), dtype=float).reshape(shape)
    strided = np.zeros([2 * n for n in shape])[(*[np.s_[::-2]] * len(shape), ...)]
    strided[...] = x
    column_major = function("x -> (size(x), copy(vec(x)), x)")
    for given in (x, np.array(x, order="F"), strided, x.astype(">f8")):
        assert_same(column_major(given), (shape, x.ravel("F"), x))


@pytest.mark.parametrize(
    ("value", "julia_type"),
    [
        (None, "Nothing"),
        (True, "Bool"),
        (-3, "Int64"),
        (-(2**70), "BigInt"),
        ('é "\\ $x\n\0', "String"),
        (np.float64("inf"), "Float64"),
        (np.float32(0.1), "Float32"),
        (np.uint8(200), "UInt8"),
        (np.complex128(1 + 2j), "ComplexF64"),
        (np.array([[True, False]]), "Matrix{Bool}"),
        ((1, ("a", ())), "Tuple{Int64, Tuple{String, Tuple{}}}"),
        ({"b": 1, "address": None}, "@NamedTuple{b::Int64, address::Nothing}"),
        ({1: "a"}, "Dict{Int64, String}"),
        (["a", "b"], "Vector{String}"),
        (np.sin, "PyJDiff.Crossing.PyFunction"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isprintable() else None,
)
def test_value_goes_there_and_back(value, julia_type):
    assert function("repr")(function("typeof")(value)) == julia_type
    back = function("identity")(value)
    assert type(back) is type(value) and np.all(back == value)


def test_values_that_change_form():
    same = function("identity")
    assert same(Point(1, 2)) == {"x": 1, "y": 2}
    assert same(Layer(0.5, "a")) == {"w": 0.5, "name": "a"}
    assert_same(same([1, 2.5]), np.array([1.0, 2.5]))
    assert_same(julia("1:3, [1 2; 3 4]'"), (np.array([1, 2, 3]), np.array([[1, 3], [2, 4]])))
    assert julia(":a, 'b', 1 // 2, ZeroTangent()") == ("a", "b", 0.5, None)
    assert function("(x; by=1) -> x * by")(2, by=3) == 6
    assert julia("1;") is None


@pytest.mark.parametrize("value", [{1}, np.array(["a"]), np.ones(2, "f2"), object()])
def test_value_that_cannot_cross(value):
    with pytest.raises(TypeError, match="cannot be passed to Julia"):
        function("identity")(value)


def test_julia_object_stays_in_julia():
    model = julia("struct Scale{T}; by::T; end; (s::Scale)(x) = s.by .* x; Scale(3.0)")
    assert (repr(model), model.by, copy.deepcopy(model)) == ("<Julia Scale>", 3, model)
    assert_same(pjd.grad(lambda x: model(x).sum())(X), np.full(3, 3.0))
    assert not hasattr(model, "other")
    with pytest.raises(TypeError, match="cannot be pickled"):
        pickle.dumps(model)
    with pytest.raises(DifferentiationError, match="Scale that holds traced values"):
        pjd.grad(lambda x: function("Scale")(x).by)(1.0)


def test_objects_are_released_on_both_sides():
    held = julia("HELD_ONCE = WeakRef(Ref(1.0)); HELD_ONCE.value")
    callback = lambda: None
    function("typeof")(callback)
    callback = weakref.ref(callback)
    assert julia("GC.gc(); HELD_ONCE.value !== nothing")
    del held
    gc.collect()
    assert julia("GC.gc(); HELD_ONCE.value === nothing") and callback() is None


def test_result_shares_no_memory():
    kept = julia("KEPT = [1.0, 2.0]")
    kept[0] = 5
    assert julia("KEPT[1]") == 1


@pytest.mark.parametrize("transform", [lambda f: f, pjd.grad, pjd.jit])
def test_writing_into_an_argument_is_refused(transform):
    x, overwrite = X.copy(), function("x -> (x[1] = 7; sum(x))")
    for f in (overwrite, lambda y: y[0] * overwrite(x)):
        with pytest.raises(DifferentiationError, match="writes into an argument"):
            transform(f)(x)
    assert_same(x, X)
    with pytest.raises(DifferentiationError, match="writes into an argument"):
        transform(lambda y: apply(lambda z: z.__imul__(2), y).sum())(x)


def test_growing_an_argument_is_refused():
    with pytest.raises(DifferentiationError, match="writes into an argument"):
        function("push!")(["a"], "b")


# Transforms


def test_second_and_third_derivatives(mode):
    quartic = function("x -> sum(x .^ 4)")
    assert_same(mode(pjd.hessian(quartic))(X), np.diag(12 * X**2))
    assert mode(pjd.grad(pjd.grad(pjd.grad(quartic))))(2.0) == 48
    assert_same(mode(lambda x: pjd.jvp(quartic, (x,), (x,))[1])(X), 4 * np.sum(X**4))


def test_python_differentiates_julias_gradient_of_python(mode):
    slope = function("(f, x) -> grad(f, x)[2][1]")
    f = lambda x: np.sum(slope(lambda y: np.sum(y**3 * x), x))  # 3 x**3
    assert_same(mode(pjd.grad(f))(X), 9 * X**2)


def test_callback_closes_over_tracers_of_two_levels(mode):
    def outer(a):
        return np.sum(pjd.grad(lambda x: np.sum(apply(lambda y: y * a * x, x)))(X) * a)

    compiled = mode(pjd.grad(outer))
    for a in (X, X + 1):
        assert_same(compiled(a), 12 * a * X**2)
    # No argument of the call to Julia is traced.
    assert_same(mode(pjd.grad(lambda a: apply(lambda y: y * a, X).sum()))(X), 2 * X**2)


def test_callback_writes_into_arrays_and_closes_over_a_pullback(mode):
    def f(x):
        pullback = pjd.vjp(lambda pair: pair[0] * pair[1], (x, x))[1]

        def callback(y):
            buffer = np.zeros(3)
            buffer[:] = pullback(y)[0][0]
            return buffer

        return np.sum(apply(callback, x))

    compiled = mode(pjd.grad(f))
    for x in (X, X + 1):
        assert_same(compiled(x), 6 * x**2)
    outside = np.zeros(3)
    with pytest.raises(DifferentiationError, match="outlives"):
        pjd.grad(lambda x: apply(lambda y: np.add(y, y, out=outside), x).sum())(X)


def test_callback_cannot_write_into_an_object_that_julia_hands_it():
    def f(x):
        def holder():
            pass

        holder.array = np.zeros(3)
        store = lambda held, y: np.add(y, y, out=held.array)
        return function("(f, held, x) -> f(held, x)")(store, holder, x) @ holder.array

    with pytest.raises(DifferentiationError, match="outlives"):
        pjd.grad(f)(X)


def test_value_that_julia_closes_over_stays_traced_in_a_later_callback(mode):
    later = function("(run, f, x) -> run(() -> f(x))")
    through = lambda f: lambda x: later(lambda thunk: thunk(), f, x)
    assert_same(mode(pjd.grad(through(np.sin)))(np.float64(3)), np.cos(3.0))
    with pytest.raises(DifferentiationError):
        mode(pjd.grad(through(lambda x: float.fromhex(x.hex()) * x)))(3.0)
    with pytest.raises(DifferentiationError, match="stands for many"):
        mode(pjd.vmap(through(lambda x: x if x > 0 else -x)))(X)


def test_closures_on_both_sides(mode):
    square = function("x -> x .^ 2")
    twice = function("(f, x) -> f(y -> y .* x, x)")
    f = lambda x: np.sum(twice(lambda times_x, y: times_x(square(y) * x), x))
    compiled = mode(pjd.grad(f))
    for x in (X, X + 1):
        assert_same(compiled(x), 4 * x**3)


def test_trees_and_float32(mode):
    f = function('p -> (loss = sum(p.w .* p.b[1]), label = "a", count = length(p.w))')
    params = {"w": X.astype("f4"), "b": (np.float32(2), np.float32(1))}
    loss = lambda p: (lambda result: result["loss"] * result["count"])(f(p))
    expected = {"w": np.full(3, 6, "f4"), "b": (np.float32(3), np.float32(0))}
    assert_same(mode(pjd.grad(loss))(params), expected)


def test_vmap_scan_and_eval_shape(mode):
    f, rows = function("(x, w) -> (x .* w, sum(w))"), np.arange(6.0).reshape(2, 3)
    assert_same(mode(pjd.vmap(f, (0, None), (0, None)))(rows, X), (rows * X, X.sum()))
    last = lambda w: pjd.scan(lambda carry, row: f(carry + row, w), 0 * w, rows)[0].sum()
    assert_same(mode(pjd.grad(last))(X), 2 * rows[0] * X + rows[1])
    assert_same(mode(pjd.vmap(lambda x: apply(lambda y: y + x, x)))(rows), 3 * rows**2)
    assert pjd.eval_shape(f, X, X)[0].shape == (3,)


BRANCH = "x -> sum(x) > 0 ? sum(x .^ 2) : sum(x)"


def test_branch_is_guarded():
    compiled = pjd.jit(pjd.grad(function(BRANCH)))
    called_back = pjd.jit(lambda x: apply(lambda y: y if y[0] > 0 else -y, x))
    for scale in (1, -1, 2, -2):
        assert_same(compiled(scale * X), 2 * scale * X if scale > 0 else np.ones(3))
        assert_same(called_back(scale * X), 2 * np.sign(scale) * (scale * X) ** 2)
    assert len(executables(compiled)) == len(executables(called_back)) == 2


@pytest.mark.parametrize(
    "over", [pjd.vmap, lambda f: lambda x: pjd.scan(lambda c, r: (c, f(r)), 0, x)]
)
def test_branch_on_a_mapped_value_is_refused(over):
    rows = np.stack([X, X])
    with pytest.raises(DifferentiationError, match=r"(?s)sum\(x\) > 0.*pjd\.cond"):
        over(function(BRANCH))(rows)
    with pytest.raises(DifferentiationError, match=r"(?s)y\[0\] > 0.*pjd\.cond"):
        over(lambda x: apply(lambda y: y if y[0] > 0 else -y, x))(rows)


def test_mapped_call_may_branch_on_shared_values_and_factorise():
    f = function("(x, w) -> w[1] > 0 ? x .* w : x")
    compiled, rows = pjd.jit(pjd.vmap(f, (0, None))), np.stack([X, 2 * X])
    assert_same([compiled(rows, X), compiled(rows, -X)], [rows * X, rows])
    matrices = np.random.default_rng(0).normal(size=(2, 3, 3))
    solved = pjd.vmap(function("(a, b) -> a \\ b"))(matrices, rows)
    assert_same(solved, np.linalg.solve(matrices, rows[..., None])[..., 0], rtol=1e-10)


def test_integers_under_jit():
    compiled = pjd.jit(pjd.grad(function("(x, n::Int, at) -> sum(x[at]) * sum(x[1:n])")))
    for n, at in [(1, [1, 1]), (1, [2, 3]), (2, [2, 3])]:
        expected = pjd.grad(lambda x, n=n, at=at: x[np.array(at) - 1].sum() * x[:n].sum())(X)
        assert_same(compiled(X, n, np.array(at)), expected)


@pytest.mark.filterwarnings("ignore:jit")
def test_untraceable_function_is_refused_only_if_a_gradient_needs_it():
    f = function("x -> ccall(:fabs, Float64, (Float64,), sum(x))")
    with pytest.raises(DifferentiationError, match="@diffrule"):
        pjd.grad(f)(X)
    compiled = pjd.jit(pjd.grad(lambda a, x: a * f(x)))
    assert [compiled(1.0, X), compiled(1.0, 2 * X)] == [1, 2]


def test_stored_tracer_is_refused_in_a_later_call():
    keep, recall = function("x -> (global STORED = x; nothing)"), function("x -> STORED .* x")
    with pytest.raises(DifferentiationError, match="stored"):
        pjd.grad(lambda x: (keep(x), recall(x).sum())[1])(X)
    assert_same(julia("STORED"), X)
    kept = []
    with pytest.raises(DifferentiationError, match="call from Julia is used after it"):
        pjd.grad(lambda x: np.sum(apply(lambda y: kept.append(y) or y, x) * kept[0]))(X)
    assert_same(np.asarray(kept[0]), 2 * X)


def test_number_stored_by_a_callback_is_plain_only_after_julias_trace():
    log = []

    def record(y):
        log.append(y * y)
        return log[0] + y

    assert function("f -> grad(f, 3.0)[2][1]")(record) == 7
    assert_same(log.pop(), np.float64(9))
    with pytest.raises(DifferentiationError, match="outside the trace that made it"):
        function("f -> grad(x -> f(x) + f(x), 3.0)")(record)


@pytest.mark.filterwarnings("ignore:jit")
@pytest.mark.parametrize("draw", ["rand()", "rand(GENERATOR)", "rand(GENERATORS[1])"])
def test_random_numbers_are_not_frozen(draw):
    julia("import Random; GENERATOR = Random.Xoshiro(1); GENERATORS = [Random.Xoshiro(2)];")
    compiled = pjd.jit(function(f"x -> x * {draw}"))
    assert len({compiled(1.0) for _ in range(3)}) == 3


def test_seed_lasts_from_call_to_call():
    julia("import Random; Random.seed!(1);")
    assert [julia("rand()"), julia("rand()")] == list(julia("Random.seed!(1); rand(), rand()"))


def test_callback_draws_afresh_under_jit():
    f = lambda x, rng: apply(lambda y: y * rng.normal(size=3), x)
    compiled, ours, theirs = pjd.jit(f), np.random.default_rng(0), np.random.default_rng(0)
    for _ in range(3):
        assert_same(compiled(X, ours), f(X, theirs))


# Definitions


def test_redefined_function_takes_effect():
    julia("changing(x) = sum(x .^ 2)")
    f = pjd.grad(function("changing"))
    program = pjd.trace(f, X)
    cached = [f, pjd.jit(f), program, pjd.jit(lambda x: program(x))]
    assert_same([g(X) for g in cached], [2 * X] * 4)
    julia("changing(x) = sum(x .^ 3)")
    assert_same([g(X) for g in cached], [3 * X**2] * 4)


def test_rule_is_used_and_can_be_redefined(tmp_path):
    julia("""
        ruled(x::Vector{Float64}) = x .^ 2
        @diffrule ruled(x) x 2 .* dy .* x
    """)
    f = pjd.grad(lambda x: np.sum(function("ruled")(x) * x))
    compiled = pjd.jit(f)
    assert_same([f(X), compiled(X), compiled(2 * X)], [3 * X**2, 3 * X**2, 12 * X**2])
    assert_same(pjd.jacobian(f)(X), np.diag(6 * X))
    (tmp_path / "rule.jl").write_text("@diffrule ruled(x) x 5 .* dy .* x")
    pjd.julia.include(tmp_path / "rule.jl")
    assert_same([f(X), compiled(X)], [6 * X**2] * 2)


def test_rule_of_a_primitive_can_be_redefined():
    f = pjd.grad(lambda x: np.sum(np.arcsinh(x)))
    cached = [f, pjd.jit(f), pjd.trace(f, X)]
    assert_same([g(X) for g in cached], [1 / np.hypot(X, 1)] * 3)
    rules = "methods(PyJDiff.Primitives.gradient_rule, Tuple{typeof(asinh),Vararg{Any}})"
    try:
        julia("@diffrule asinh(x) x 7 .* dy")
        assert_same([g(X) for g in cached], [np.full(3, 7.0)] * 3)
    finally:
        julia(f"foreach(m -> m.module === Main && Base.delete_method(m), {rules})")
    assert_same([g(X) for g in cached], [1 / np.hypot(X, 1)] * 3)


def test_other_programs_outlast_a_definition():
    traces = []
    compiled = pjd.jit(lambda x: traces.append(1) or x * x)
    compiled(X)
    julia("unrelated() = 1")
    compiled(X)
    assert traces == [1]


def test_debug_nans_names_the_line_that_calls_a_function_with_a_rule():
    julia("unfit(x::Vector{Float64}) = x .* NaN; @diffrule unfit(x) x dy")
    compiled = pjd.jit(function("x -> 2 .* unfit(x)"))
    with pjd.debug_nans(), pytest.raises(FloatingPointError, match=r"(?s)opaque.*unfit\(x\)"):
        compiled(X)


def untraceable_square(x):
    if x[0] > 100:
        raise OverflowError("too large")
    return np.frombuffer(x.tobytes()) ** 2 + 0 * pjd.jit(np.sin)(x)


def test_compiled_program_calls_julia_which_calls_python():
    julia(f"""
        python_square = pyfunction("{__name__}", "untraceable_square")
        borrowed(x) = python_square(x)
        @diffrule borrowed(x) x 2 .* dy .* python_square(x) ./ x
    """)

    def f(x):
        try:
            return np.sum(function("borrowed")(np.exp(x)) * x)
        except OverflowError:
            return np.sum(x)

    compiled = pjd.jit(pjd.grad(f))
    with ThreadPoolExecutor(1) as pool:
        for x in (X, -X):
            assert_same(pool.submit(compiled, x).result(), np.exp(2 * x) * (1 + 2 * x))
    assert_same(compiled(X + 5), np.ones(3))
    assert_same(compiled(X), np.exp(2 * X) * (1 + 2 * X))


def test_activate_leaves_the_project_unchanged(tmp_path, monkeypatch):
    main, helper = (f'uuid = "{n * 8}-0000-4000-8000-000000000000"' for n in "ab")
    ours = julia("string(Base.PkgId(PyJDiff).uuid)")
    dependencies = f'Helper{helper.removeprefix("uuid")}\nPyJDiff = "{ours}"'
    files = {
        "Project.toml": f'name = "Colleague"\n{main}\n[deps]\n{dependencies}',
        "Manifest.toml": f'manifest_format = "2.0"\n[[deps.Helper]]\npath = "Helper"\n{helper}',
        "Helper/Project.toml": f'name = "Helper"\n{helper}',
        "Helper/src/Helper.jl": "module Helper; const SLOPE = 3; end",
        "src/Colleague.jl": """module Colleague
            using Helper, PyJDiff
            energy(x::Float64) = Helper.SLOPE * x
            @diffrule energy(x) x Helper.SLOPE * dy
            end""",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    state = lambda: {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    before = state()
    monkeypatch.chdir(tmp_path)
    pjd.julia.activate(".")
    assert pjd.grad(function("import Colleague; Colleague.energy"))(2.0) == 3
    assert state() == before
    assert not julia('any(id -> id.name in ("Pkg", "Downloads"), keys(Base.loaded_modules))')


def test_bad_input(tmp_path):
    with pytest.raises(FileNotFoundError, match="not a Julia project"):
        pjd.julia.activate(tmp_path)
    with pytest.raises(FileNotFoundError, match="no file"):
        pjd.julia.include(tmp_path / "absent.jl")
    with pytest.raises(TypeError, match=r"pjd\.julia\.include"):
        julia(tmp_path)
    for source in ("1 + 1", np.sin):
        with pytest.raises(TypeError, match="needs a Julia function"):
            function(source)
    with pytest.raises(JuliaError, match="ParseError"):
        julia("f(x) = (")


# Exceptions


@pytest.mark.parametrize("transform", [lambda f: f, pjd.grad, pjd.jit])
def test_julia_exception_has_its_message_and_line(transform, tmp_path):
    path = tmp_path / "model.jl"
    path.write_text('function picky(x)\n    x[1] < 0 || error("naïve input")\n    x[2]\nend\n')
    picky = pjd.julia.include(path)
    for f in (picky, lambda x: apply(picky, x).sum(), lambda x: apply(lambda y: picky(y), x).sum()):
        with pytest.raises(JuliaError) as caught:
            transform(f)(X)
        assert str(caught.value).startswith(f"naïve input\n  at {path}:2\n    x[1] < 0 ||")
    assert picky(-X) == 1.5


@pytest.mark.parametrize("transform", [lambda f: f, pjd.grad, pjd.jit])
def test_python_exception_comes_back_as_itself(transform):
    error = KeyError("absent")

    def fail(_):
        raise error

    with pytest.raises(KeyError) as caught:
        transform(lambda x: apply(lambda y: apply(fail, y), x).sum())(X)
    report = "".join(traceback.format_exception(caught.value))
    assert caught.value is error and "raise error" in report and "f(2 .* x) .* x" in report


def test_julia_can_catch_an_exception_but_not_an_exit():
    attempt = function("f -> try f() catch e; sprint(showerror, e) end")
    text = attempt(lambda: 1 / 0)
    assert "ZeroDivisionError: division by zero" in text and "lambda: 1 / 0" in text
    with pytest.raises(SystemExit):
        attempt(sys.exit)


def test_caught_exception_is_not_frozen_by_jit():
    root = function("x -> x > 0 ? sqrt(x) : error()")

    def f(x):
        try:
            return root(x)
        except RuntimeError:
            return 0 * x

    compiled = pjd.jit(f)
    assert [compiled(x) for x in (-1.0, 4.0, -1.0, 9.0)] == [0, 2, 0, 3]


# Threads and signals


def test_callbacks_run_on_the_calling_thread_and_may_overlap():
    barrier = threading.Barrier(4, timeout=120)

    def work(k):
        caller = threading.get_ident()

        def callback(y):
            barrier.wait()
            julia("GC.gc(false)")
            assert threading.get_ident() == caller
            return function("x -> x .^ 2")(y) * k

        return pjd.grad(lambda x: apply(callback, x).sum())(X)

    with ThreadPoolExecutor(3) as pool:
        others = [pool.submit(work, k) for k in (2, 3, 4)]
        results = [work(1), *[other.result() for other in others]]
    assert_same(results, [12 * k * X**2 for k in (1, 2, 3, 4)])


def test_callback_waits_for_a_thread_that_calls_julia():
    with ThreadPoolExecutor(1) as pool:
        result = apply(lambda y: pool.submit(apply, np.negative, y).result(timeout=120), X)
    assert_same(result, -8 * X**3)


def test_julia_code_may_start_tasks():
    spawning = function("f -> sum(fetch, [Threads.@spawn f(k) for k in 1:3])")
    assert spawning(lambda k: julia(f"{k}^2")) == 14


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_interrupt_ends_the_wait_for_julia():
    done = run_python("""
        import signal, time, pyjdiff as pjd
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        square = pjd.jit(lambda x: x * x)
        source = "(f, t) -> try Libc.systemsleep(t); f() finally global ENDED = t end"
        slow = pjd.julia.function(source)
        slow(int, 0), square(1.0)
        for seconds in 1, 600:
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.2)
                slow(int, seconds)
            except KeyboardInterrupt:
                print("interrupted", seconds == 600 or (square(2.0), pjd.julia.eval("ENDED")))
    """)
    assert done.stdout == "interrupted (4.0, 1)\ninterrupted True\n" and done.returncode == 0
