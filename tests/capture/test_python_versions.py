"""Every instruction of the running Python is known, and its newer syntax is traced and compiled."""

import dis
import gc
import sys
import textwrap
import types

import bytecode
import numpy as np
import pytest
from helpers import assert_differentiates, finite_differences
from loop_checks import POINTS, assert_agrees, assert_compiled, noting

import pyjdiff as pjd
from pyjdiff._capture import rewriting
from pyjdiff._loops import instructions

X = POINTS[0]


class Record:
    pass


def since(minor):
    return pytest.mark.skipif(sys.version_info < (3, minor), reason=f"needs Python 3.{minor}")


def module_of(source, **names):
    """Older Pythons could not parse this file if it had the source itself."""
    module = types.ModuleType("model")
    vars(module).update(np=np, **names)
    exec(textwrap.dedent(source), vars(module))
    return module


def function_of(body):
    return module_of("def f(x):\n" + textwrap.indent(textwrap.dedent(body), "    ")).f


def test_every_instruction_is_known():
    # The others are the compiler's own, or those of a debugger, which `co_code` never shows.
    names = {name for name, n in dis.opmap.items() if n < 256 and "INSTRUMENTED" not in name}
    opcode = sys.modules["opcode"]
    names.update(*(getattr(opcode, f"_intrinsic_{n}_descs", ()) for n in (1, 2)))
    assert names - rewriting.KNOWN <= {"CALL_INTRINSIC_1", "CALL_INTRINSIC_2"}


@since(14)
def test_every_common_constant_is_known():
    from pyjdiff._capture.bytecodes import _COMMON_CONSTANTS

    for number, real in enumerate(sys.modules["opcode"]._common_constants):
        ours = _COMMON_CONSTANTS[bytecode.instr.CommonConstant(number).name]
        assert ours is real or real in (tuple, list, set, any, all)


def test_an_unknown_instruction_is_refused(monkeypatch):
    monkeypatch.setattr(rewriting, "KNOWN", rewriting.KNOWN - {"UNARY_NEGATIVE"})
    with pytest.raises(pjd.DifferentiationError, match=r"line 3.*unknown instruction UNARY_NEG"):
        pjd.grad(function_of("y = x.sum()\nreturn -y"))(X)


@pytest.mark.parametrize("method", ["from_code", "to_code"])
def test_a_failure_of_the_assembler_is_refused(monkeypatch, method):
    def fail(*_):
        raise AssertionError

    monkeypatch.setattr(bytecode.Bytecode, method, fail)
    with pytest.raises(pjd.DifferentiationError, match=r"made of f .* cannot be"):
        pjd.grad(function_of("return x.sum()"))(X)


def test_an_instruction_without_a_handler_leaves_the_loop_to_python(monkeypatch):
    monkeypatch.delitem(instructions._HANDLERS, "UNARY_NEGATIVE")
    notes = assert_agrees(function_of("for i in range(9):\n    x = -x * x[0]\nreturn x.sum()"))
    assert "has the instruction UNARY_NEGATIVE" in {note.reason for note in notes}


TEMPLATES = [
    "note = t'{x.shape}'\nreturn np.sum(x**2)",
    "a, b = t'{x!r:>{len(x)}} and {x[0]:.2f}'.values\nreturn np.sum(a * b)",
    "return sum(part.value**2 for part in t'{x[0]}{x[1]!s}' + t'{x[2]=}' if type(part) is not str)",
    "a = np.zeros(2)\nheld = t'{a}'\na[0] = x[0] ** 2\nreturn held.values[0].sum() * x[1]",
    "for i in range(9):\n    x = np.sin(t'{x}'.values[0])\nreturn x.sum()",
]


@since(14)
@pytest.mark.parametrize("body", TEMPLATES)
def test_template_strings(body):
    assert_agrees(function_of(body))


@since(14)
def test_a_template_is_the_one_that_python_makes():
    f = module_of(
        """
        def f(x, log):
            n, width = 3, 7
            made = t"a{n}b{n!r}{n + 1!s:>{width}}{'é'!a}{n:.2f}{n=}{n!r:x}"
            log.append(repr(made))
            return x.sum()
        """
    ).f
    f(X, expected := [])
    pjd.grad(f)(X, found := [])
    assert found == expected


@since(14)
def test_jit_follows_what_a_template_hands_to_code_without_hooks():
    model = module_of(
        """
        GAINS = [1.0]
        def f(x):
            return x * float(repr(t'{GAINS}').partition('[')[2].partition(']')[0])
        """
    )
    compiled = pjd.jit(model.f)
    for model.GAINS[0] in 2.0, 3.0:
        assert compiled(1.0) == model.GAINS[0]


LOOPS = [
    (11, "return sum([a * b for a in [x[0], x[1]] for b in x for c in 'ab'])"),
    (11, "held = [x[0]]\nreturn sum(held + [held[0] * a for a in x]) + held[0]"),
    (11, "return sum(tuple(a * a for a in x)[:2]) + sum(list(a for a in (x[0], -1.0)))"),
    (15, "return np.sum(np.array([*(a, a * a) for a in x]) * np.arange(12))"),
    (15, "return sum([*[a * b, b] for a in x for b in x[:2]][3:])"),
    (15, "return sum(*(a, a**3) for a in x)"),
    (15, "return {**{'last': a * a, i: a} for i, a in enumerate(x)}['last']"),
    (15, "return x[len({*(i, 1) for i in range(3)})] ** 2"),
]


@pytest.mark.parametrize("body", [pytest.param(body, marks=since(n)) for n, body in LOOPS])
def test_comprehensions(body):
    assert_agrees(function_of(body))


@pytest.mark.parametrize(
    "step",
    [
        "total += x[-1] * (i if x is not None else -1) if True is not False else 0",
        "total += x[0] * any(a > 0.7 for a in x) + x[1] * all(a > 0.3 for a in x)",
        "total += tuple(a * i for a in (x[0], x[1]))[1] + list(a * a for a in x)[2]",
        pytest.param("total += [*(a, a * i) for a in (x[0], x[1])][3]", marks=since(15)),
        pytest.param("total += sum(*(a, a * total) for a in x) / 9", marks=since(15)),
    ],
)
def test_it_is_compiled_in_a_loop(step):
    f = function_of(f"total = 0.0\nfor i in range(9):\n    {step}\nreturn total")
    assert_compiled(assert_agrees(f))


@pytest.mark.parametrize(
    "body",
    [
        "for a in [1.0, 2.0, 3.0]:\n    if x < a / 3:\n        break\n    x = x * 0.9\nreturn x",
        "return sum([x * a if x > 0.6 else b for a in (1.0, 2.0) for b in [3.0, 4.0]])",
        "return sum(x * a if x > 0.6 else a for a in (1.0, 2.0))",
        "return x * x if any(x > a for a in [0.9, 0.6]) else -x",
    ],
)
def test_mapped_branches_in_loops_over_lists(body):
    f = function_of(body)
    np.testing.assert_allclose(pjd.vmap(f)(X), list(map(f, X)))


def test_delegation_to_a_list_and_to_a_generator():
    source = """
        def inner(x):
            yield from [x[0] ** 2, x[1]]
            return x[2]
        def outer(x):
            yield (yield from inner(x)) * 3
        def f(x):
            return sum(outer(x))
        """
    assert_differentiates(module_of(source).f, X)


@pytest.fixture
def settings(monkeypatch):
    module = types.ModuleType("settings_to_import")
    module.GAINS, module.IS_SQUARED = np.arange(6.0), False
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return module


@since(15)
@pytest.mark.parametrize(
    "body",
    [
        "return np.sum(x * GAINS) ** (2 if IS_SQUARED else 1)",
        "return np.sum(x * other.GAINS) ** (2 if other.IS_SQUARED else 1)",
        "return np.sum(x * lazily.GAINS)",
        "return sum([x[i] ** 2 if IS_SQUARED else x[i] * GAINS[i] for i in range(6)])",
        "return sum([x[i] * GAINS[i] if other.IS_SQUARED is False else 0.0 for i in range(6)])",
        "return np.sum(x * np.vectorize(lambda i: GAINS[i])(range(6)))",
    ],
)
def test_lazy_imports(settings, mode, body):
    imports = "lazy from settings_to_import import GAINS, IS_SQUARED\n"
    source = f"{imports}lazy import settings_to_import as lazily\ndef f(x): {body}"
    gradient = mode(pjd.grad(module_of(source, other=module_of(imports)).f))
    for _ in range(3):
        with noting():
            np.testing.assert_array_equal(gradient(X), settings.GAINS)
        settings.GAINS += 1


@since(15)
@pytest.mark.parametrize(
    "body",
    [
        "return np.sum(x * TABLE['gains'])",
        "return sum(np.sum(x * gains) for gains in TABLE.values())",
        "return (lambda gains: x @ gains)(**TABLE)",
        "return sum([x[i] * TABLE['gains'][i] for i in range(6)])",
        "return (TABLE | frozendict(x=x * x))['x'] @ TABLE.get('gains')",
    ],
)
def test_frozen_dicts(mode, body):
    model = module_of(f"TABLE = frozendict(gains=np.ones(6))\ndef f(x): {body}")
    gradient, gains = mode(pjd.grad(model.f)), model.TABLE["gains"]
    for _ in range(3):
        with noting():
            np.testing.assert_allclose(gradient(X), finite_differences(model.f, X), 1e-7)
        gains += 1


def test_an_object_that_is_collected_during_the_trace():
    def f(x):
        record = Record()
        cycle = [record]
        cycle.append(cycle)
        record.total, record.pair = np.sum(x * x), (x[0] * 2, 0)
        total = record.total + 0
        del record, cycle
        gc.collect()
        return total

    np.testing.assert_allclose(pjd.grad(f)(X), 2 * X)
