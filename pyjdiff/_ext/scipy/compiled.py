"""The compiled functions of `scipy.special`: SciPy gives each value, and a table its derivatives.

A call is one `special` statement, which the executor runs through the ufunc's C loop. When Julia
differentiates that, it asks for one partial derivative, and the table's entry is traced on single
numbers. An entry may call any function that has a rule, its own too, and so serves every order.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from pyjdiff._base.errors import DifferentiationError, explain
from pyjdiff._ext.scipy.arrays import as_double
from pyjdiff._ir.nests.walking import with_sources
from pyjdiff._ir.program import DTYPES, IR, NOTHING, ArrayType, Statement, TupleType, type_of
from pyjdiff._ir.serialisation import encode
from pyjdiff._ir.special import Ufunc
from pyjdiff._numpy.containers import peek_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.handlers import (
    Array,
    Function,
    NoRule,
    implements,
    implements_complex,
)
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.session import results_of, tracing
from pyjdiff._trace.tape import bind, bind_known, broadcast_to, cast
from pyjdiff._trace.ties import apart_from_ties
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, node_of, wrap

#: From all the operands to the derivative in one; or the name of an operand that has no rule.
Partial = Function | str


class _Entry(NamedTuple):
    ufunc: np.ufunc
    partials: Sequence[Partial]


_TABLE: dict[str, _Entry] = {}


def private(name: str) -> Any:
    """A ufunc that SciPy does not publish, or None in a release that lacks it."""
    return getattr(special._ufuncs, name, None)


def derivative(
    ufunc: Any,
    *partials: Partial,
    real: bool = False,
    only_complex: bool = False,
    check: Function | None = None,
) -> None:
    """State the derivatives of `ufunc`, one for each operand; of several results, as a tuple.

    They hold for complex operands too, unless it is `real`. With `only_complex`, real ones have a
    handler in other primitives. `check` takes the operands, and may refuse them.
    """
    if ufunc is None:
        return
    assert len(partials) == ufunc.nin
    _TABLE[ufunc.__name__] = _Entry(ufunc, partials)
    handler = functools.partial(_record, ufunc, check)
    if only_complex:
        implements_complex(ufunc)(handler)
    else:
        implements(ufunc, direct=True, complex=not real)(handler)


def like(ufunc: Any, formula: Function, **options: Any) -> None:
    """Give `ufunc` the derivatives of a `formula` that has its values, if only to rounding."""
    if ufunc is not None:
        derivative(ufunc, *(partial_of(formula, i) for i in range(ufunc.nin)), **options)


def partial_of(f: Function, position: int) -> Function:
    """For an entry of the table: the derivative of `f` in one of its operands."""

    def partial(*args: Array) -> Array:
        tape = node_of(args[position]).tape
        with Region(tape, [node_of(args[position])]) as region:
            y = operand(f(*args[:position], wrap(region.inputs[0]), *args[position + 1 :]))
            program, captures = region.extract(tape.read(y))
        # The values of an entry are made up, so this one need not be computed.
        x = node_of(args[position])
        packed = bind_known("pullback", [y.dtype.type(1), x, *captures], (x.value,), program, 1)
        return np.conjugate(wrap(bind("getindex", (packed,), 0)))

    return partial


# Values


def _record(ufunc: np.ufunc, check: Function | None, *args: Any) -> Any:
    arrays = [as_array(x) for x in args]
    try:
        dtypes = ufunc.resolve_dtypes((*[x.dtype for x in arrays], *[None] * ufunc.nout))
        shape = np.broadcast_shapes(*[x.shape for x in arrays])
    except (TypeError, ValueError):
        run_plain(ufunc, *peek_all(args))  # for SciPy's own error
        raise
    if check is not None:
        check(*arrays)
    operands = [broadcast_to(cast(operand(x), dtype), shape) for x, dtype in zip(arrays, dtypes)]
    packed = bind("special", operands, Ufunc(ufunc.__name__), dtypes[-1], ufunc.nout)
    results = tuple(results_of(packed, [ARRAY if shape else NUMPY_SCALAR] * ufunc.nout))
    return results if ufunc.nout > 1 else results[0]


def _entry(name: str) -> _Entry:
    if name not in _TABLE:
        cause = f"The program holds scipy.special's {name:.40}, which is not known here."
        raise DifferentiationError(explain(cause, "Upgrade pyjdiff and SciPy."))
    return _TABLE[name]


def evaluate(operands: Sequence[Any], f: Ufunc, dtype: Any, count: int) -> tuple[Any, ...]:
    """The value of the primitive. NumPy refuses the types of a statement that no loop has."""
    ufunc, dtypes = _entry(f.name).ufunc, (*[x.dtype for x in operands], *[dtype] * count)
    if (len(operands), count) != (ufunc.nin, ufunc.nout):  # it would write into a spare operand
        cause = f"The program gives {f.name} the wrong number of operands or results."
        raise ValueError(explain(cause, "Save it again."))
    results = run_plain(ufunc, *operands, signature=dtypes)
    return results if count > 1 else (results,)


class _UfuncFields(ctypes.Structure):
    """What follows the header of a `PyUFuncObject`, in NumPy's C API."""

    _fields_ = (
        *[(name, ctypes.c_int) for name in ("nin", "nout", "nargs", "identity")],
        *[(name, ctypes.POINTER(ctypes.c_size_t)) for name in ("functions", "data")],
        ("ntypes", ctypes.c_int),
    )


def _loops(ufunc: np.ufunc) -> list[Any]:
    """For each: the dtypes of its operands and results, its address, and that of its data."""
    fields = _UfuncFields.from_address(id(ufunc) + object.__basicsize__)
    is_readable = (fields.nargs, fields.ntypes) == (ufunc.nargs, ufunc.ntypes) and fields.functions
    loops = []
    for i, codes in enumerate(ufunc.types if is_readable else ()):
        dtypes = [np.dtype(code) for code in codes.replace("->", "")]
        if fields.functions[i] and DTYPES.issuperset(dtypes):
            data = fields.data[i] if fields.data else 0
            loops.append([[dtype.name for dtype in dtypes], fields.functions[i], data])
    if not loops:
        cause = f"The loop of {ufunc.__name__} cannot be found in this build of SciPy."
        raise DifferentiationError(explain(cause, "Upgrade pyjdiff."))
    return loops


# Derivatives


def _spell(constant: Any, add: Callable[..., int]) -> int:
    """Add statements that give an array, since a program that Julia is sent can capture none."""
    dtype, part = constant.dtype, constant.real.dtype
    one, elements = ArrayType(dtype, (1,)), []
    for x in np.ravel(constant).tolist():
        parts = (x.real, x.imag) if dtype != part else (x,)
        ids = [add("literal", (), (part, number), ArrayType(part, ())) for number in parts]
        whole = add("complex", ids, (), ArrayType(dtype, ())) if dtype != part else ids[0]
        if not constant.ndim:
            return whole
        elements.append(add("reshape", [whole], ((1,),), one))
    packed = add("tuple", elements, (), TupleType((one,) * len(elements)))
    joined = add("concatenate", [packed], (0,), ArrayType(dtype, (constant.size,)))
    return add("reshape", [joined], (constant.shape,), type_of(constant))


def _closed(program: IR, count: int, constants: list[Any]) -> IR:
    """`program` as a function of its first `count` inputs. Its guards are left to `check`."""
    statements = list(program.statements[:count])

    def add(op: str, args: Sequence[int], params: tuple[Any, ...], type_: Any) -> int:
        statements.append(Statement(op, tuple(args), params, type_, NOTHING.source))
        return len(statements) - 1

    unguarded = tuple(NOTHING if s.op == "guard" else s for s in program.statements)
    body = IR(unguarded, program.output, program.output_type)
    args = [*range(count), *[_spell(constant, add) for constant in constants]]
    output = add("call", args, (body,), body.output_type)
    return IR(tuple(statements), output, body.output_type)


@functools.cache
def _program(ufunc: np.ufunc, partial: Function, dtypes: tuple[Any, ...]) -> IR:
    """From single numbers to the `partial` of each result, computed in double precision."""
    dtype = ufunc.resolve_dtypes((*dtypes, *[None] * ufunc.nout))[-1]
    quiet = warnings.catch_warnings(action="ignore")
    with apart_from_ties(), quiet, np.errstate(all="ignore"), tracing(True, ()) as tape:
        inputs = [tape.input(np.array(0.6 if t.kind in "fc" else 1, t)) for t in dtypes]
        with Region(tape, inputs, mapped=True, made_up=True) as region:
            args = map(wrap, region.inputs)
            found = partial(*[as_double(x) if x.dtype.kind in "fc" else x for x in args])
            slopes = [cast(operand(y), dtype) for y in (found if ufunc.nout > 1 else [found])]
            program, captures = region.extract(bind("tuple", list(map(tape.read, slopes))))
    return _closed(program, len(dtypes), [node.value for node in captures])


def answer(question: dict[str, Any]) -> dict[str, Any]:
    """What Julia asks about a ufunc: its loops, or its derivative in the operand at a position."""
    ufunc, partials = _entry(question["ufunc"])
    if "position" not in question:
        return {"arity": ufunc.nin, "loops": _loops(ufunc)}
    try:
        if isinstance(partial := partials[question["position"]], str):
            raise NoRule(partial)
        program = _program(ufunc, partial, tuple(map(np.dtype, question["dtypes"])))
    except NoRule as operand_name:
        name = f"scipy.special.{ufunc.__name__.lstrip('_')}"
        return {
            "missing": f"{name} has no differentiation rule for its {operand_name}. Keep that "
            "constant, pass it through pjd.stop_gradient, or give the function a custom_vjp."
        }
    filename, line = question["source"]
    return {"program": encode(with_sources(program, lambda _: (filename, line)))}
