"""Running a saved program in NumPy, with the compiled executor's conduct."""

from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.source import describe
from pyjdiff._ir.interpreter import Interpreter, evaluate_primitive
from pyjdiff._ir.nests.evaluation import evaluate_nest
from pyjdiff._ir.nests.walking import NESTS
from pyjdiff._ir.program import IR, Statement, input_types, leaf_types, leaf_values, nest


def _each_matrix(statement: Statement, operands: list[Any]) -> Any:
    """NaN for those that cannot be factorised. A guard follows, if that is an error."""
    results = [np.full(t.shape, np.nan, t.dtype) for t in leaf_types(statement.type)]
    for index in np.ndindex(operands[0].shape[:-2]):
        try:
            parts = list(leaf_values(evaluate_primitive(statement, [x[index] for x in operands])))
        except np.linalg.LinAlgError:
            continue
        for whole, part in zip(results, parts):
            whole[index] = part
    if statement.op == "chain_solve":
        return np.where(operands[1].any(axis=-2, keepdims=True), results[0], 0)
    return nest(statement.type, iter(results))


def _evaluate(statement: Statement, operands: list[Any]) -> Any:
    if statement.op in NESTS:
        return evaluate_nest(statement, operands, Interpreter(_evaluate).run)
    try:
        return evaluate_primitive(statement, operands)
    except np.linalg.LinAlgError:
        return _each_matrix(statement, operands)
    except (DifferentiationError, IndexError) as error:
        raise type(error)(f"{error}\n{describe(statement.source)}") from None


def interpret(program: IR, arrays: list[Any]) -> list[Any]:
    """The output's arrays, which share memory with nothing, given the inputs'."""
    leaves = iter(arrays)
    inputs = [nest(type_, leaves) for type_ in input_types(program)]
    with np.errstate(all="ignore"):
        output = Interpreter(_evaluate).run(program, inputs)
    return [np.array(leaf, order="C") for leaf in leaf_values(output)]
