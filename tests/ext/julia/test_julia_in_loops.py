"""A Python loop that calls Julia is compiled into one nest, with Julia's own loops inside it."""

import numpy as np
import pytest
from helpers import assert_same, finite_differences
from loop_checks import noting, with_outcome

import pyjdiff as pjd
from pyjdiff._runtime.failures import JuliaError
from pyjdiff._trace.capturing import Loops, Outcome, capturing

pytestmark = [pytest.mark.xdist_group("crossing"), pytest.mark.filterwarnings("ignore:jit")]

julia = pjd.julia.eval
P = np.array([0.7, 0.4])
STEPS = 40


@pytest.fixture(scope="module")
def jl():
    return julia("""module Steps
        Base.Experimental.@optlevel 0
        using ..PyJDiff, LinearAlgebra, Random
        function relax(x, p, n=600)
            for _ in 1:n
                x += 0.002 * (sin(x * p[1]) - (x > 0.6 ? p[2] * (x - 0.6)^3 : 0.0))
            end
            return x
        end
        function diffuse(u, k; rounds)
            u, v = copy(u), copy(u)
            for _ in 1:rounds
                for i in 2:size(u, 1)-1, j in axes(u, 2)
                    v[i, j] = u[i, j] + k * (u[i-1, j] - 2u[i, j] + u[i+1, j] + 0.1j)
                end
                u, v = v, u
            end
            return (field=u, peak=u[2, 3], name="rod")
        end
        function root(a)
            x = a
            while abs(x * x - a) > 1e-13
                x = (x + a / x) / 2
            end
            return x
        end
        function solved(x, p)
            y = [x, 1.0]
            for _ in 1:60
                y = [2+p[1] 0.5; 0.3 1+p[2]] \\ (y .+ x)
            end
            return y[1]
        end
        zigzag(x, p) = x > 0.5 ? x * p[2] - 0.1 : x > 0.3 ? 0.9 : x + p[1] / 3
        weighted(x, p, t) = 0.9x + p[t%2+1] * sin(0.1t)
        repeated(x, p, t) = relax(x, p, 5 + t)
        after_ten(x, p) = x < 10 ? error("too small") : 10 + sqrt(x - 10) + p[1]
        falls(x, p) = x - p[1] + 0log(x)
        mapped(x, p) = first(p.rates) * cos(x) + p.shift[2]
        function softplus(x, d)
            total = 0.0
            for i in 1:600
                y = x[1] * d * sin(i)
                total += max(y, 0) + log1p(exp(-abs(y)))
            end
            return total / 600
        end
        skips_zero(x, d) = x[1] == 0 ? 0.0 : x[1] * d
        gain = 2.0
        const TABLE, LOG, COUNT = [1.0], Float64[], Ref(0.0)
        inner(x) = sin(x)
        follows(x, p) = gain * TABLE[1] * inner(x) * p[1] / 4 + p[2]
        counts(x, p) = (COUNT[] += 1; 0.5x + p[1] * COUNT[])
        draws(x, p) = 0.5x + p[1] * rand()
        logs(x, p) = (push!(LOG, 1.0); 0.5x + p[1])
        prints(x, p) = (println("step"); flush(stdout); 0.5x + p[1])
        calls(f, x, p) = f(x) * p[1]
        const HOOK = Ref{Any}(nothing)
        calls_hook(x, p) = HOOK[](x) * p[1]
        const KEPT = [0.0]
        keep(x) = (KEPT[1] = x; nothing)
        recalls(x, p) = 0.5x + KEPT[1] * p[2]
    end
    name -> getglobal(Steps, Symbol(name))""")


def iterated(step, start=0.5, steps=STEPS):
    def model(p):
        x, total = start, 0.0
        for t in range(steps):
            x = step(x, p, t)
            total += x * np.cos(t)
        return total

    return model


def assert_right(f, p, found):
    np.testing.assert_allclose(found[0], f(p), rtol=1e-10)
    np.testing.assert_allclose(found[1], finite_differences(f, p, 1e-6), rtol=2e-6, atol=1e-8)


def assert_compiled_right(f, mode, most_steps=2):
    g = mode(pjd.value_and_grad(f))
    with noting() as notes:
        assert_right(f, P, g(P))
    with capturing(Loops.ALL):
        assert_right(f, 1.1 * P, g(1.1 * P))
    assert notes[-1].outcome is Outcome.COMPILED and notes[-1].step <= most_steps, notes[-3:]


def test_ten_thousand_steps_are_one_nest(jl):
    relax = jl("relax")
    f = iterated(lambda x, p, t: 0.9 * relax(x, p, 20) + 0.1, steps=10_000)

    def in_python(x, p, t):
        for _ in range(20):
            x += 0.002 * (np.sin(x * p[0]) - (p[1] * (x - 0.6) ** 3 if x > 0.6 else 0.0))
        return 0.9 * x + 0.1

    assert_same(pjd.grad(f)(P), pjd.grad(iterated(in_python, steps=10_000))(P), rtol=1e-9)
    assert str(pjd.trace(f, P)).count(" nest(") <= 2  # the first step has its own


STEP_KINDS = {
    "relax": lambda f: lambda x, p, t: 0.9 * f(x, p),
    "root": lambda f: lambda x, p, t: f(x * p[0] + p[1]),
    "solved": lambda f: lambda x, p, t: f(x, p) + 0.1,
    "weighted": lambda f: f,
    "mapped": lambda f: lambda x, p, t: f(x, {"rates": [p[0], 2.0], "shift": (1, p[1])}),
}


@pytest.mark.parametrize("name", STEP_KINDS)
def test_kinds_of_steps(jl, name, mode):
    assert_compiled_right(iterated(STEP_KINDS[name](jl(name))), mode)


def test_length_that_changes_is_left_to_python(jl, mode):
    f = iterated(jl("repeated"), steps=4)
    with capturing(Loops.ALL):
        assert_right(f, P, mode(pjd.value_and_grad(f))(P))


def test_arrays_keywords_and_named_results(jl, mode):
    diffuse, start = jl("diffuse"), np.sin(np.arange(15.0)).reshape(3, 5)

    def f(p):
        u, total = start.T.copy() * p[1], 0.0
        for _ in range(12):
            before, result = u, diffuse(u[::-1], p[0] / 40, rounds=50)
            u = result["field"]
            u[0, 1] += result["peak"] * len(result["name"]) / 10
            total += np.sum(u * before * start.T)
        return total + u.ravel()[4]

    assert_compiled_right(f, mode)


def test_each_way_that_has_been_taken_is_compiled(jl, mode):
    zigzag = jl("zigzag")
    f = iterated(lambda x, p, t: zigzag(x + 0.2 * np.sin(t), p), steps=200)
    assert_compiled_right(f, mode, most_steps=100)


def test_function_that_raises_on_other_values(jl, mode):
    after_ten = jl("after_ten")
    assert_compiled_right(iterated(lambda x, p, t: after_ten(x, p), start=20.0), mode)


def test_error_in_a_later_step_is_julias(jl, mode):
    falls = jl("falls")
    f = iterated(lambda x, p, t: falls(x, p), start=20.0)
    g = mode(pjd.value_and_grad(f))
    with capturing(Loops.ALL):
        assert_right(f, P / 2, g(P / 2))
        with pytest.raises(JuliaError, match="DomainError"):
            g(P)


def test_changes_in_julia_are_followed(jl, mode):
    follows = jl("follows")
    f = iterated(lambda x, p, t: follows(x, p))
    g, values = mode(pjd.value_and_grad(f)), set()
    changes = ["gain = 2.0", "gain = 3.0", "TABLE[1] += 0.1", "inner(x) = cos(x)"]
    for change in changes:
        julia(f"@eval Steps {change};")
        with noting() as notes:
            assert_right(f, P, found := g(P))
        assert with_outcome(notes, Outcome.COMPILED)
        values.add(found[0])
    julia("@eval Steps inner(x) = sin(x);")
    assert len(values) == len(changes)


def test_change_between_two_runs_of_a_loop(jl):
    follows, set_table = jl("follows"), pjd.julia.function("x -> (Steps.TABLE[1] = x; nothing)")
    run = iterated(lambda x, p, t: follows(x, p))

    def f(p):
        set_table(1.0)
        first = run(p)
        set_table(1.5)
        return first * run(p)

    assert_compiled_right(f, lambda g: g)


@pytest.mark.parametrize(
    ("name", "reset", "state", "reason"),
    [
        ("counts", "Steps.COUNT[] = 0", "Steps.COUNT[]", "changes `COUNT`"),
        ("draws", "Steps.Random.seed!(1)", "rand()", "draws random numbers"),
        ("logs", "empty!(Steps.LOG)", "length(Steps.LOG)", "writes to `LOG`"),
        ("prints", "nothing", "0", "may print"),
    ],
)
def test_effects_happen_once_in_each_step(jl, capfd, name, reset, state, reason):
    step = jl(name)
    f = iterated(lambda x, p, t: step(x, p), steps=12)
    julia(f"{reset};")
    expected = f(P), julia(state), capfd.readouterr().out
    julia(f"{reset};")
    with noting() as notes:
        found = pjd.value_and_grad(f)(P)[0], julia(state), capfd.readouterr().out
    assert found[0] == pytest.approx(expected[0], rel=1e-12) and found[1:] == expected[1:]
    assert not with_outcome(notes, Outcome.COMPILED)
    assert any(reason in note.reason for note in notes)


@pytest.mark.parametrize("is_argument", [True, False])
def test_python_is_called_back_once_in_each_step(jl, is_argument):
    calls, calls_hook, seen = jl("calls"), jl("calls_hook"), []

    def callback(x):
        seen.append(None)
        return np.cos(x)

    pjd.julia.function("f -> (Steps.HOOK[] = f; nothing)")(callback)
    f = iterated(
        lambda x, p, t: calls(callback, x, p) if is_argument else calls_hook(x, p), steps=9
    )
    with capturing(Loops.ALL):
        found = pjd.value_and_grad(f)(P)
    assert len(seen) == 9
    assert_right(f, P, found)


def test_value_that_julia_has_stored_is_no_constant(jl):
    keep, recalls = jl("keep"), jl("recalls")
    run = iterated(lambda x, p, t: recalls(x, p))
    with capturing(Loops.ALL), pytest.raises(pjd.DifferentiationError, match="stored"):
        pjd.grad(lambda p: (run(p), keep(p[0]), run(p))[2])(P)


@pytest.mark.parametrize("name", ["softplus", "skips_zero"])
def test_tie_in_julia(jl, name, mode):
    term, data = jl(name), np.linspace(0.5, 2, 12)

    def f(x):
        total = 0.0
        for d in data:
            total += term(x, d)
        return total

    at = np.zeros(1)
    with noting() as notes:
        found = mode(pjd.grad(f))(at)
    assert with_outcome(notes, Outcome.COMPILED)
    np.testing.assert_allclose(found, finite_differences(f, at), rtol=1e-5)


def test_under_other_transforms(jl):
    relax = jl("relax")
    f = iterated(lambda x, p, t: 0.9 * relax(x, p), start=0.1, steps=10)
    with noting() as notes:
        gradient, points = pjd.grad(f), np.stack([P, 1.1 * P])
        assert_same(pjd.vmap(gradient)(points), np.stack(list(map(gradient, points))), rtol=1e-10)
        expected = finite_differences(lambda p: gradient(p)[0], P, 1e-7)
        np.testing.assert_allclose(pjd.hessian(f)(P)[0], expected, rtol=1e-5)
    assert notes[-1].outcome is Outcome.COMPILED
