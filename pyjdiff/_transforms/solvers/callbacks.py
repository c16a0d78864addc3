"""The function that a solver calls: traced once with all its branches, and then run compiled."""

import functools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyjdiff._base.errors import GuardFailed
from pyjdiff._base.source import labelled
from pyjdiff._ir.host import HostFunction, Unsolved, serve_host
from pyjdiff._ir.interpreter import Interpreter, evaluate_primitive
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import IR, Statement, Type
from pyjdiff._ir.serialisation import decode
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.handlers import Array, Function, NoRule
from pyjdiff._trace.scopes import Region, Scope
from pyjdiff._trace.session import results_of
from pyjdiff._trace.tape import CURRENT, Value
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, lift, peek, wrap
from pyjdiff._transforms.control.bodies import trace_body
from pyjdiff._transforms.control.subprograms import over_shared_operands
from pyjdiff._transforms.control.templates import returning
from pyjdiff._transforms.gradients import grad, stop_gradient
from pyjdiff._transforms.jacobians import jacobian
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.running.binding import bind_unless_endless
from pyjdiff._transforms.running.executable import load


def real_array(value: Any) -> Array:
    """In double precision, which is how the solvers compute."""
    array = as_array(lift_all(value))
    if array.dtype.kind == "c":
        raise NoRule("complex numbers")
    return array.astype(np.float64)


def values_of(arrays: Sequence[Any]) -> list[Value]:
    return [operand(lift(array)) for array in arrays]


def record(op: str, arrays: Sequence[Any], result: Type, *params: Any) -> list[Array]:
    """The results of a statement that holds a program or calls Python."""
    return list(results_of(bind_unless_endless(op, values_of(arrays), result, *params)))


def call_host(function: HostFunction, arrays: list[Any], *samples: Any) -> list[Array]:
    """The results of `function`, which are like the `samples` and have no gradient."""
    results = returning(samples)
    return record("host", stop_gradient(arrays), results.output_type, function, results, 0, False)


def apply_program(program: IR, *arrays: Any) -> Array:
    return record("call", arrays, program.output_type, program)[0]


@dataclass
class Callback:
    """A program from the solver's arrays, and then the `shared` ones, to one vector."""

    program: IR
    shared: list[Array]
    size: int

    def __call__(self, *own: Array) -> Array:
        return apply_program(self.program, *own, *self.shared)


def trace_callback(f: Function, samples: Sequence[Array], solver: str) -> Callback:
    """`f`, of float64 arrays like `samples`, whose result is flattened."""
    tape = CURRENT.tape
    assert tape is not None
    kinds = [ARRAY if np.ndim(peek(sample)) else NUMPY_SCALAR for sample in samples]

    def flat(values: list[Any]) -> Array:
        return np.ravel(real_array(f(*values)))

    flat.__qualname__ = "its function"
    solvers = *tape.mode.solvers, (solver, len(tape.regions))
    # The solver's values may come to depend on anything, and it takes a derivative of its own.
    with Region(tape), Scope().open(tape, solvers=solvers), np.errstate(all="ignore"):
        regions = [tape.differentiated_regions] * len(samples)
        body = trace_body(tape, flat, values_of(samples), kinds, solver, regions)
    (program,), shared = over_shared_operands(body)
    return Callback(program, list(map(wrap, shared)), body.types[0].shape[0])


@functools.lru_cache(maxsize=128)
def program_of(text: str | IR) -> IR:
    """A program that has come as a parameter. Julia sends it as text."""
    return decode(json.loads(text)) if isinstance(text, str) else text


@functools.lru_cache(maxsize=128)
def _is_faster_in_python(program: IR) -> bool:
    """A call from Julia to a solver takes as long as some fifty statements in NumPy."""
    others = [s for s in program.statements if s.op not in ("input", "tuple", "ode", "host")]
    count = sum(s.op == "ode" for s in program.statements)
    return 0 < len(others) <= 50 * count and all(
        s.op in PRIMITIVES and not s.programs for s in others
    )


def _evaluate(statement: Statement, operands: list[Any]) -> Any:
    if statement.op not in ("ode", "host"):
        return evaluate_primitive(statement, operands)
    callee, *params = statement.params
    call = {"host": statement.op, "params": [getattr(callee, "number", callee), *params]}
    call |= {
        "source": labelled(statement.source),
        "operands": [np.array(x, order="C") for x in operands],
    }
    return tuple(serve_host(call)["results"])


def invalid_point(failure: GuardFailed) -> Unsolved:
    cause = f"The function would raise an error at a point that the solver tried: {failure}"
    return Unsolved(cause, "Make it valid there, such as with np.clip.")


class Evaluator:
    """A program for a solver to call many times, on the same `shared` arrays.

    The arguments of a call are the inputs `before` and `after` those.
    """

    def __init__(self, program: IR, shared: Sequence[Any], before: int, after: int = 0) -> None:
        types: Any = [s.type for s in program.statements if s.op == "input"]
        own = [*types[:before], *types[len(types) - after :]]
        self._own = [np.empty(t.shape, t.dtype) for t in own]
        inputs = [*self._own[:before], *map(np.asarray, shared), *self._own[before:]]
        self._output = np.zeros(0)

        def interpret() -> None:
            with np.errstate(all="ignore"):
                self._output = np.asarray(Interpreter(_evaluate).run(program, inputs)[0])

        self._run: Callable[[], None] = interpret
        if not _is_faster_in_python(program):
            self._run, (self._output, *_) = load(program).on_arrays(inputs)

    def __call__(self, *own: Any) -> Any:
        for array, value in zip(self._own, own):
            array[...] = value
        try:
            self._run()
        except GuardFailed as failure:
            raise invalid_point(failure) from None
        return self._output.copy()


@functools.lru_cache(maxsize=128)
def compiled_derivative(program: IR, of_sums: int, is_jacobian: bool) -> Function:
    """For the first input: `of_sums` gradients of the sum, and then perhaps the Jacobian."""

    def gradient_of_sum(f: Function) -> Function:
        return grad(lambda *arrays: np.sum(f(*arrays)))

    f: Function = functools.partial(apply_program, program)
    for _ in range(of_sums):
        f = gradient_of_sum(f)
    return jit(jacobian(f) if is_jacobian else f)
