"""Every primitive against NumPy, and every rule against finite differences."""

import itertools

import numpy as np
import pytest
from helpers import assert_same, executables, finite_differences, julia
from primitive_operands import LAYOUTS, SPECIAL, carries_gradients, operands_for, traced
from primitive_table import TABLE

import pyjdiff as pjd
from pyjdiff._ir.primitives import PRIMITIVES, UFUNCS
from pyjdiff._transforms.running import executable as _executable

FLOATS = [np.float64, np.float32]


def varying(f, operands, position):
    """`f` as a function of one of its operands."""
    return lambda x: f(*operands[:position], x, *operands[position + 1 :])


def check_value(op, arrays):
    compiled = pjd.jit(traced(op))
    assert_same(compiled(*arrays), pjd.tree.map(np.asarray, TABLE[op].numpy(*arrays)))
    assert len(executables(compiled)) == 1
    (path,) = next(iter(compiled._compiled.programs.values()))
    snapshot, executable = path.snapshot, path.executable
    assert op in [statement.op for statement in snapshot.program.statements]
    executable.statistics()  # raises unless Julia has run it


def check_rules(op, arrays):
    row, rng = TABLE[op], np.random.default_rng(0)
    outputs = row.numpy(*arrays)
    weights = pjd.tree.map(lambda y: rng.normal(size=y.shape).astype(y.dtype), outputs)
    wide = [x.astype(float) if x.dtype.kind == "f" else x for x in arrays]

    def weighted(results):
        return sum(pjd.tree.leaves(pjd.tree.map(lambda y, w: np.sum(y * w), results, weights)))

    def gradient(position, operands):
        _, pullback = pjd.vjp(varying(traced(op), operands, position), operands[position])
        return pullback(weights)[0]

    for position in [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]:
        reference = varying(lambda *xs: weighted(row.numpy(*xs)), wide, position)
        expected = finite_differences(reference, wide[position], 1e-6)
        actual = pjd.jit(gradient, static_argnums=0)(position, arrays)
        assert (actual.shape, actual.dtype) == (arrays[position].shape, arrays[position].dtype)
        tolerance = 1e-6 if actual.dtype == np.float64 else 1e-4
        np.testing.assert_allclose(actual, 0 if row.flat else expected, tolerance, tolerance)


def check(op, dtype, layout):
    arrays = operands_for(op, dtype, layout)
    before = [x.copy() for x in arrays]
    check_value(op, arrays)
    # Broadcasting makes ties of more than two, where central differences are not the convention.
    if carries_gradients(op) and (op, layout) != ("reduce_max", "broadcast"):
        check_rules(op, arrays)
    assert_same(arrays, before, rtol=1e-300)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("op", TABLE)
def test_primitive(op, dtype, layout):
    check(op, dtype, layout)


@pytest.mark.parametrize("dtype", FLOATS)
def test_compiled_loops_agree(dtype, compiled_tier):
    for op in TABLE:
        check(op, dtype, "dense")


@pytest.mark.parametrize(
    "op", sorted(set(filter(carries_gradients, TABLE)) - {"guard", "stop_gradient"})
)
def test_rules_can_be_differentiated(op):
    arrays = operands_for(op, np.float64, "dense")
    floats = [i for i, x in enumerate(arrays) if x.dtype.kind == "f"]

    def curved(*operands):
        return sum(np.sum(np.sin(y)) for y in pjd.tree.leaves(traced(op)(*operands)))

    def slope(*operands):
        return sum(np.sum(np.cos(g)) for g in pjd.grad(curved, floats)(*operands))

    first = pjd.jit(slope)
    for i, actual in zip(floats, pjd.jit(pjd.grad(slope, floats))(*arrays)):
        expected = finite_differences(varying(first, arrays, i), arrays[i], 1e-6)
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("op", sorted(set(TABLE) - {"call", "guard", "iota", "true_positions"}))
def test_batches_equal_loops(op):
    arrays = operands_for(op, np.float64, "dense")
    batches = [np.stack([x, np.flip(x) if x.dtype.kind != "f" else x * 0.9]) for x in arrays]
    for axes in itertools.product((0, None), repeat=len(arrays)):
        if 0 in axes:
            args = [x[0] if axis is None else x for x, axis in zip(batches, axes)]
            members = [[x if a is None else x[i] for x, a in zip(args, axes)] for i in range(2)]
            results = [TABLE[op].numpy(*member) for member in members]
            expected = pjd.tree.map(lambda *ys: np.stack(ys), *results)
            assert_same(pjd.jit(pjd.vmap(traced(op), axes))(*args), expected)


def test_every_primitive_has_a_row():
    # Those that hold programs or call out are tested by themselves.
    plain = "op for (op, p) in PyJDiff.IR.PRIMITIVES if p.gradients === nothing"
    in_julia = set(julia(f"join(({plain}), ' ')").split()) - {"input"}
    assert set(TABLE) == in_julia
    assert set(PRIMITIVES) - {"special"} == in_julia - {"call", "pullback", "batch"}


RULE_TOOLS = """
function rule_key(method)
    func, position = method.sig.parameters[2:3]
    func === Any && return ""
    op = only(op for (op, p) in PyJDiff.IR.PRIMITIVES if p.func isa func)
    return "$op:$(position.parameters[1])"
end
rule_method(key) = only(m for m in methods(PyJDiff.Primitives.gradient_rule) if rule_key(m) == key)
function delete_rule(key)
    method = rule_method(key)
    folder, file = splitpath(string(method.file))[end-1:end]
    global rule_module = method.module
    lines = readlines(joinpath(dirname(pathof(PyJDiff)), folder, file))
    global deleted_rule = first(Meta.parse(join(lines[method.line:end], '\\n'), 1))
    Base.delete_method(method)
end
join(map(rule_key, methods(PyJDiff.Primitives.gradient_rule)), ' ')
"""


def test_deleting_any_rule_fails_its_test():
    """So no derivative comes from Python, and no rule is untested."""
    rules = julia(RULE_TOOLS).split()
    assert "getindex:1" in rules
    for rule in rules:
        op, position = rule.split(":")
        _executable.load.cache_clear()
        julia(f'delete_rule("{rule}")')
        try:
            missing = rf"^{op}\(.*no differentiation rule for argument {position}"
            with pytest.raises(pjd.DifferentiationError, match=missing):
                check(op, np.float32, "dense")
        finally:
            julia("Core.eval(rule_module, deleted_rule); nothing")
        check(op, np.float32, "dense")


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("dtype", [*FLOATS, np.int64, np.bool_])
def test_special_values_are_numpys(dtype):
    is_float = dtype in FLOATS
    values = np.array(SPECIAL if is_float else [0, 1, -1, 2, 7, -7, 2**63 - 1, -(2**63)]).astype(
        dtype
    )
    for op, ufunc in PRIMITIVES.items():
        if not isinstance(ufunc, np.ufunc) or ufunc is np.matmul:
            continue
        operands = [values[:, None], values][-ufunc.nin :]
        try:
            expected = ufunc(*operands)
        except (TypeError, ValueError):
            continue
        if expected.dtype in (np.float16, np.int8):
            continue
        actual = pjd.jit(ufunc)(*operands)
        limits = np.finfo(expected.dtype if expected.dtype.kind == "f" else float)
        np.testing.assert_allclose(
            actual, expected, 4 * limits.eps, limits.smallest_subnormal, err_msg=op, strict=True
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_edges_of_casts_and_powers():
    large, zero = np.array([1e19, 3.0]), np.array([-0.0, -0.0])
    assert_same(pjd.jit(lambda x: x.astype("u8"))(large), large.astype("u8"))
    assert_same(
        pjd.jit(lambda x, y: 1 / x**y)(zero, np.array([103.0, 4])), np.array([-1, 1]) * np.inf
    )


@pytest.mark.parametrize("dtype", FLOATS)
def test_compiling_wide_loops_prints_nothing(dtype, compiled_tier, capfd):
    """LLVM complains on stderr if it is told to vectorise a loop that it cannot."""
    for op in UFUNCS:
        f = pjd.jit(lambda *xs, op=op: np.exp(traced(op)(*xs).astype(dtype)))
        arrays = operands_for(op, dtype, "dense")
        assert_same(f(*arrays), np.exp(UFUNCS[op](*arrays).astype(dtype)), rtol=1e-5)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("dtype", FLOATS)
def test_curvature_of_logaddexp_far_from_a_tie(dtype):
    curvature = pjd.vmap(pjd.grad(pjd.grad(lambda t: np.logaddexp(t, 0))))
    assert_same(curvature(np.array([-800, 0, 800], dtype)), np.array([0, 0.25, 0], dtype))
