"""The declarations that Python reads from Julia's export, and the type rules among them."""

import collections
import random
from pathlib import Path

import cases
import numpy as np
import pytest
from helpers import ROOT, julia
from pyjdiff._gpu.executor import SUPPORTED

import pyjdiff as pjd
from pyjdiff._ir import declarations
from pyjdiff._ir.interpreter import CONTROL
from pyjdiff._ir.nests.walking import NESTS
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import DTYPES, IR, TupleType
from pyjdiff._ir.saved.checking import STORABLE
from pyjdiff._ir.saved.inference import BUILTINS, Malformed, result_type
from pyjdiff._ir.serialisation import decode_type, encode_param, encode_type
from pyjdiff._runtime import calls
from pyjdiff._runtime.failures import JuliaError


def test_the_export_is_current():
    script = ROOT / "tests" / "ir" / "export_primitives.jl"
    julia(f'include(raw"{script}"); nothing')
    stored = Path(declarations.__file__).with_name("primitives.json").read_text(encoding="utf-8")
    current = julia("ExportPrimitives.exported_text()")
    assert stored == current, "Run: pyjdiff julia tests/ir/export_primitives.jl"


def names_in(tree, bound):
    """The variables that a syntax tree reads. Those that it assigns are added to `bound`."""
    if isinstance(tree, str):
        return {tree}
    if not isinstance(tree, list) or tree[0] == "quote":
        return set()
    if tree[0] in ("=", "for", "lambda"):
        bound.update(pjd.tree.leaves(tree[1]))
    parts = tree[{"=": 2, "for": 2, "lambda": 2, "if": 1, "block": 1}.get(tree[0], 0) :]
    return set().union(*(names_in(part, bound) for part in parts))


def test_python_has_every_function_that_a_type_rule_calls():
    functions = declarations.EXPORT["functions"]
    rules = [d["rule"] for d in declarations.DECLARATIONS.values() if "rule" in d]
    called = set()
    for tree in [*rules, *functions.values()]:
        bound = set()
        called |= names_in(tree, bound) - bound
    assert called - set(functions) <= set(BUILTINS)


def test_what_a_file_may_hold_runs_in_numpy_and_on_a_gpu():
    assert STORABLE - {"input"} <= {*PRIMITIVES, *CONTROL, *NESTS}
    assert STORABLE <= SUPPORTED


def test_an_unknown_trait_is_an_error():
    with pytest.raises(KeyError, match="no primitive has the trait liner"):
        declarations.having("liner")


def applications_in(program):
    for op, args, params, _, _ in program.statements:
        if op not in ("input", "tuple"):
            yield op, tuple(program.statements[i].type for i in args), params
        for param in params:
            if type(param) is IR:
                yield from applications_in(param)


def damaged(rng, x):
    """A type, a parameter or a tuple of them, with one part changed."""
    if isinstance(x, np.dtype):
        return rng.choice(sorted(DTYPES, key=str))
    if type(x) is int:
        return rng.choice([x - 1, x + 1, 0, -x, 2 * x])
    if type(x) is TupleType:
        return TupleType(damaged(rng, x.elements))
    if hasattr(x, "shape"):
        if rng.random() < 0.3:
            return x._replace(dtype=damaged(rng, x.dtype))
        return x._replace(shape=tuple(map(abs, damaged(rng, x.shape or (1,)))))
    if type(x) is not tuple or not x:
        return x
    at, copies = rng.randrange(len(x)), rng.choice([1, 1, 1, 1, 0, 2])
    return (*x[:at], *[damaged(rng, x[at])] * copies, *x[at + 1 :])


def in_julia(op, operands, params):
    message = {"types": list(map(encode_type, operands)), "params": list(map(encode_param, params))}
    try:
        return decode_type(calls.ask("infer", op=op, **message))
    except JuliaError:
        return None


def in_python(op, operands, params):
    try:
        return result_type(op, operands, params)
    except Malformed:
        return None


def test_both_languages_accept_and_reject_the_same_statements():
    samples = [
        pjd.load(ROOT / "tests" / "data" / f"program-{v}.pjd") for v in ("v1-primitives", "v3")
    ]
    rng, by_op = random.Random(0), collections.defaultdict(list)
    for saved in *samples, *map(cases.saved, ["control", "edges", "loops"]):
        for op, operands, params in applications_in(saved._program):
            by_op[op].append((operands, params))
    assert STORABLE - set(by_op) <= {"input", "tuple", "stop_gradient", "barrier"}
    accepted = collections.Counter()
    for op in sorted(set(by_op) - {"literal"}):  # Julia converts a literal's value as it reads it
        for _ in range(25):
            operands, params = rng.choice(by_op[op])
            if params and rng.random() < 0.5:
                at = rng.randrange(len(params))
                params = (*params[:at], damaged(rng, params[at]), *params[at + 1 :])
            else:
                operands = damaged(rng, operands)
            expected = in_julia(op, operands, params)
            assert in_python(op, operands, params) == expected, (op, operands, params)
            accepted[expected is not None] += 1
    assert min(accepted[True], accepted[False]) > 300
