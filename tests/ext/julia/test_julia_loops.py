"""A Julia function whose loop is captured, under Python's transforms."""

import numpy as np
import pytest
from helpers import assert_same, finite_differences
from scipy import integrate

import pyjdiff as pjd
from pyjdiff._runtime.failures import JuliaError

pytestmark = [pytest.mark.xdist_group("crossing"), pytest.mark.filterwarnings("ignore:jit")]

P = np.array([0.7, 0.4])


@pytest.fixture(scope="module")
def jl():
    return pjd.julia.eval("""module Looping
        Base.Experimental.@optlevel 0
        using ..PyJDiff
        function level(p)
            x = 0.1
            for i in 1:600
                x += 0.01 * (i % 3 == 0 || p[1] > 1 ? sin(x * p[1]) : p[2] - x * x)
            end
            return x
        end
        function over_data(term, x)
            total = 0.0
            for i in 1:600
                total += term(x[1] * (1.5 + sin(i)))
            end
            return total / 600
        end
        softplus(x) = over_data(y -> max(y, 0) + log1p(exp(-abs(y))), x)
        skips_zero(x) = over_data(y -> y == 0 ? 0.0 : y, x)
        quotient(x) = over_data(y -> abs(y) < 1e-8 ? 1.0 : expm1(y) / y, x)
        ruled(v::Float64) = 3v
        @diffrule ruled(v) v 3dy
        function left_out(x)
            total = 0.0
            for i in 1:600
                total += i > 1 || x[1] == 0 ? 0.0 : ruled(x[1])
            end
            return total
        end
        unused(x) = (over_data(log, x); 2x[1])

        mutable struct Box; x::Float64; end
        const ARRAY, ITEMS, SUMS = zeros(2), Float64[], zeros(1)
        const BOX, TABLE = Box(0), Dict(:x => 0.0)
        typed::Float64 = 0.0
        const closure = let x = 0.0; (y -> x = y, () -> x) end
        function sum_up(x)
            for _ in 1:600
                SUMS[1] += x / 600
            end
        end
        const PLACES = (
            array=(x -> ARRAY[2] = x, () -> sum(ARRAY)),
            broadcast=(x -> ARRAY .= x, () -> ARRAY[1]),
            field=(x -> BOX.x = x, () -> BOX.x),
            dict=(x -> TABLE[:x] = x, () -> TABLE[:x]),
            new_key=(x -> TABLE[:y] = x, () -> get(TABLE, :y, 0.0)),
            pushed=(x -> push!(ITEMS, x), () -> last(ITEMS)),
            typed=(x -> (global typed = x), () -> typed),
            closure=closure,
            loop=(x -> (SUMS[1] = 0; sum_up(x)), () -> SUMS[1]),
        )
        keeper(place) = (keep = PLACES[Symbol(place)][1]; x -> (keep(x); nothing))
        user(place) = (recall = PLACES[Symbol(place)][2]; x -> recall() * x)
        put!(box, x) = (box.x = x; nothing)
    end
    name -> getglobal(Looping, Symbol(name))""")


@pytest.fixture(scope="module")
def level(jl):
    f = jl("level")
    assert " nest(" in str(pjd.trace(f, P))
    return f


def test_gradient(level, mode):
    gradient = mode(pjd.grad(level))
    for p in P, 2 * P:  # which takes the other branch
        np.testing.assert_allclose(gradient(p), finite_differences(level, p), rtol=1e-6)


def test_vmap(level, mode):
    points = np.stack([P, 2 * P])
    expected = [finite_differences(level, p) for p in points]
    np.testing.assert_allclose(mode(pjd.vmap(pjd.grad(level)))(points), expected, rtol=1e-6)


def test_scan(level, mode):
    def f(p):
        return pjd.scan(lambda x, k: (level(p * x * k), x), 1.0, np.array([1.0, 2.0, 0.5]))[0]

    expected = finite_differences(lambda p: level(p * level(2 * p * level(p)) / 2), P)
    np.testing.assert_allclose(mode(pjd.grad(f))(P), expected, rtol=1e-6)


def test_second_derivatives(level, mode):
    expected = [finite_differences(lambda p: pjd.grad(level)(p)[i], P) for i in range(2)]  # noqa: B023
    np.testing.assert_allclose(mode(pjd.hessian(level))(P), expected, rtol=1e-6)


def test_solve_ivp(level):
    def f(p):
        return integrate.solve_ivp(
            lambda t, y: -level(p * y[0]) * y, (0, 0.1), [1.0], rtol=1e-7, atol=1e-9
        ).y[0, -1]

    np.testing.assert_allclose(pjd.grad(f)(P), finite_differences(f, P), rtol=1e-5)


def test_saving_and_loading(level, tmp_path):
    pjd.trace(pjd.value_and_grad(level), P).save(tmp_path / "level.pjd")
    value, gradient = pjd.load(tmp_path / "level.pjd")(2 * P)
    assert_same(value, level(2 * P), rtol=1e-12)
    np.testing.assert_allclose(gradient, finite_differences(level, 2 * P), rtol=1e-6)


@pytest.mark.parametrize(
    ("name", "slope"), [("softplus", 0.5), ("skips_zero", 1), ("quotient", 0.5)]
)
def test_tie_inside_the_loop(jl, name, slope, mode):
    expected = slope * np.mean(1.5 + np.sin(np.arange(1, 601)))
    np.testing.assert_allclose(mode(pjd.grad(jl(name)))(np.zeros(1)), [expected], rtol=1e-5)


def test_tie_whose_other_side_is_left_out(jl, mode):
    assert mode(pjd.grad(jl("left_out")))(np.zeros(1)) == pytest.approx([3], rel=1e-6)


def test_loop_is_checked_though_its_result_is_constant(jl):
    compiled = pjd.jit(f := jl("left_out"))
    for x in np.zeros(1), np.ones(1):
        assert_same(compiled(x), f(x), rtol=1e-12)


def test_loop_raises_though_its_result_is_unused(jl):
    compiled = pjd.jit(jl("unused"))
    assert compiled(np.ones(1)) == 2
    with pytest.raises(JuliaError, match="DomainError"):
        compiled(-np.ones(1))


@pytest.mark.parametrize(
    "place",
    ["array", "broadcast", "field", "dict", "new_key", "pushed", "typed", "closure", "loop"],
)
@pytest.mark.parametrize("is_traced", [True, False], ids=["with a tracer", "with a constant"])
def test_stored_value_is_never_a_constant(jl, place, is_traced, mode):
    keep, use = jl("keeper")(place), jl("user")(place)

    def f(x):
        keep(x)
        return use(x) if is_traced else use(1.0) * x

    with pytest.raises(pjd.DifferentiationError, match="stored"):
        mode(pjd.grad(f))(3.0)
    assert use(1.0) == pytest.approx(3 if place != "array" else jl("ARRAY").sum())


@pytest.mark.parametrize("how", ["property", "call", "source", "body"])
def test_value_stored_in_a_handle_is_never_a_constant(jl, how, mode):
    box, put, get = jl("BOX"), jl("put!"), pjd.julia.function("box -> box.x")
    read = {
        "property": lambda: box.x,
        "call": lambda: get(box),
        "source": lambda: pjd.julia.eval("Looping.BOX.x"),
        "body": lambda: pjd.scan(lambda x, _: (get(box) * x, x), 1.0, np.zeros(1))[0],
    }[how]
    with pytest.raises(pjd.DifferentiationError, match="stored"):
        mode(pjd.grad(lambda x: (put(box, x), read() * x)[1]))(3.0)
