"""The pattern of a program's Jacobian, which is kept for programs of the same structure.

It is read from the optimised pullback, as the cotangents that each gradient depends on. So it
follows the rules that give the entries, the user's own among them.
"""

import functools
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.source import NOWHERE
from pyjdiff._ext.scipy.sparsity.colouring import Colouring, colour
from pyjdiff._ext.scipy.sparsity.graph import Graph, Matrix
from pyjdiff._ext.scipy.sparsity.programs import NO_FACTS, Analysis, Described, sources, unknown
from pyjdiff._ir.nests.walking import with_sources
from pyjdiff._ir.program import (
    IR,
    NOTHING,
    TupleType,
    input_types,
    leaf_types,
    leaf_values,
    needed_in,
    nest,
    one_statement,
)
from pyjdiff._runtime import calls
from pyjdiff._transforms.control.linearity import has_black_box_rule
from pyjdiff._transforms.running.executable import Executable

#: The most patterns that are kept for one program, which differ in its indices or its zeros.
_MOST_KEPT = 4
_lock = threading.Lock()


@dataclass(eq=False)
class Pattern:
    #: Of booleans in CSR form, with a row for each result and a column for each variable.
    matrix: Matrix
    #: It holds while the inputs at these positions have these zeros, and these values.
    zeros: dict[int, Any]
    values: dict[int, Any]
    may_go_forward: bool

    @functools.cached_property
    def colouring(self) -> Colouring:
        return colour(self.matrix, self.may_go_forward)

    @functools.cached_property
    def rows(self) -> Any:
        return np.repeat(np.arange(self.matrix.shape[0]), np.diff(self.matrix.indptr))

    def holds_for(self, inputs: Sequence[Any]) -> bool:
        has_zeros = all(np.array_equal(inputs[i] == 0, x) for i, x in self.zeros.items())
        return has_zeros and all(
            np.array_equal(inputs[i], x, equal_nan=x.dtype.kind in "fc")
            for i, x in self.values.items()
        )


class Selections(NamedTuple):
    """What computes the elements that each traced mask selects, as in `x[x > 0]`."""

    program: IR
    #: The positions of its inputs among those of the differentiated program.
    inputs: list[int]


def _selections(pullback: IR, masks: list[int], places: dict[int, int]) -> Selections | None:
    type_ = TupleType(tuple(pullback.statements[i].type for i in masks))
    statements = (*pullback.statements, NOTHING._replace(args=tuple(masks), type=type_))
    needed = needed_in(whole := IR(statements, len(statements) - 1, type_))
    inputs = [i for i, s in enumerate(statements) if s.op == "input" and i in needed]
    if not places.keys() >= {*inputs}:  # one reads the cotangent
        return None
    kept = tuple(s if i in needed else NOTHING for i, s in enumerate(statements))
    return Selections(IR(kept, whole.output, type_), [places[i] for i in inputs])


class _Patterns:
    """Those of one program."""

    def __init__(self, program: IR, variables: tuple[int, ...], rules: object) -> None:
        # Calls from different lines share their patterns.
        self._kept = _kept_for(with_sources(program, lambda _: NOWHERE), variables, rules)
        self._types, self._variables = input_types(program), variables
        self._output, self._may_go_forward = program.output_type, not has_black_box_rule(program)
        others = [i for i in range(len(self._types)) if i not in variables]
        self._order = [*variables, *others]
        types = [self._types[i] for i in self._order]
        if self._order != sorted(self._order):
            *inputs, call = one_statement("call", types, self._output, (program,)).statements
            call = call._replace(args=tuple(np.argsort(self._order).tolist()))
            program = IR((*inputs, call), len(inputs), self._output)
        gradients, params = TupleType(tuple(types[: len(variables)])), (program, len(variables))
        pullback = one_statement("pullback", [self._output, *types], gradients, params)
        optimised = Executable(pullback, minds_ties=False).optimised()
        statements = list(optimised.statements)
        read = {i for s in statements for i in s.args}
        places = dict(
            zip([i for i, s in enumerate(statements) if s.op == "input"][1:], self._order)
        )
        #: The inputs that the gradient reads, but for the variables.
        self._usable = {i for at, i in places.items() if at in read} & {*others}
        masks = [i for i, s in enumerate(statements) if s.op == "true_positions"]
        self.selections = _selections(optimised, masks, places) if masks else None
        for at in masks:  # they become further inputs
            statements[at] = statements[at]._replace(op="input", args=(), params=())
            self._usable.add(len(self._types))
            self._order.append(len(self._types))
            self._types.append(statements[at].type)
        self._pullback = IR(tuple(statements), optimised.output, optimised.output_type)

    def find(self, inputs: Sequence[Any]) -> Pattern:
        known = {
            i: np.asarray(x) for i, x in enumerate(inputs) if i in self._usable and x is not None
        }
        # A pattern that was found for a full matrix would hold for a banded one, but waste it.
        key = {i: x.ndim > 0 and x.dtype.kind in "fc" and not x.all() for i, x in known.items()}
        for other, pattern in self._kept.copy():
            if other == key and pattern.holds_for(inputs):
                return pattern
        with np.errstate(all="ignore"):
            pattern = self._analyse(known)
        with _lock:
            self._kept[:] = [(key, pattern), *self._kept[: _MOST_KEPT - 1]]
        return pattern

    def _analyse(self, known: dict[int, Any]) -> Pattern:
        analysis = Analysis(graph := Graph())
        seeds = [sources(graph, t.shape) for t in leaf_types(self._output)]
        inputs = [
            analysis.given(i, known[i]) if i in known else unknown(self._types[i])
            for i in self._order
        ]
        result = analysis.run(self._pullback, [nest(self._output, iter(seeds)), *inputs])
        gradients, facts = list(leaf_values(result)), NO_FACTS
        for gradient in gradients:
            facts |= gradient.ids_rest_on
        values = {i: x.copy() for i, x in known.items() if facts.values >> i & 1}
        zeros = {i: x == 0 for i, x in known.items() if facts.zeros >> i & 1 and i not in values}
        matrix = graph.reached(_joined(gradients), _joined(seeds)).T.tocsr()
        matrix.sort_indices()
        matrix.indices, matrix.indptr = (
            x.astype(np.int32) for x in (matrix.indices, matrix.indptr)
        )
        return Pattern(matrix, zeros, values, self._may_go_forward)


def _joined(arrays: Sequence[Described]) -> Any:
    return np.concatenate([np.empty(0, np.int32), *(x.ids.ravel() for x in arrays)])


@functools.lru_cache(maxsize=16)
def _kept_for(*_: Any) -> list[tuple[Any, Pattern]]:
    return []


_patterns = functools.lru_cache(maxsize=16)(_Patterns)


def selections_of(program: IR, variables: Sequence[int]) -> Selections | None:
    return _patterns(program, tuple(variables), calls.generations().rules).selections


def pattern_of(program: IR, variables: Sequence[int], inputs: Sequence[Any]) -> Pattern:
    """For all the results of `program`, and its inputs at the positions `variables`.

    `inputs` has an array for each input whose value may be relied on, and None for the others. The
    pattern holds for all values of those and of the variables. The results of the program's
    `Selections` may follow; without them, a mask may select any elements.
    """
    return _patterns(program, tuple(variables), calls.generations().rules).find(inputs)
