"""Following dependence through an optimised program, for all values of the inputs not known."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.sparsity import rules
from pyjdiff._ext.scipy.sparsity.graph import CONSTANT, LIMIT, ZERO, Graph, Ids, has_nodes
from pyjdiff._ext.scipy.sparsity.nests import TooLong, Walk
from pyjdiff._ir import program as ir
from pyjdiff._ir.declarations import having
from pyjdiff._ir.interpreter import evaluate_primitive, run_statements
from pyjdiff._ir.nests.walking import NESTS
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import IR, Statement, Type, leaf_types, leaf_values, nest, statements_in

#: Their floats are the same in NumPy as in the executor, to the last bit.
_EXACT = rules.MOVES | having("compares", "extreme", "flat") - {"floor_divide"}
_EXACT |= {*"absolute add cast divide gather literal multiply negative subtract where".split()}
_ROUNDING = having("flat") - {"stop_gradient"}
#: So many statements of a loop are followed one by one: in any loop, and in one that has indices.
_UNROLLED, _UNROLLED_FOR_INDICES = 10_000, 500_000
_MOST_OPTIONS = 16


@dataclass(frozen=True, slots=True)
class Facts:
    """What some knowledge rests on, as sets of inputs with a bit for each."""

    #: Those whose zeros must stay where they are, and those that must not change at all.
    zeros: int = 0
    values: int = 0
    #: Whether the array is computed from the sources, whatever its ids say.
    follows_sources: bool = False
    #: Whether it is a product of floats, which the executor may add to another before rounding.
    is_product: bool = False

    def __or__(self, other: "Facts") -> "Facts":
        if other is NO_FACTS or other is self:
            return self
        if self is NO_FACTS:
            return other
        follows = self.follows_sources or other.follows_sources
        is_product = self.is_product or other.is_product
        return Facts(self.zeros | other.zeros, self.values | other.values, follows, is_product)


NO_FACTS, _OF_SOURCES = Facts(), Facts(follows_sources=True)


@dataclass(slots=True)
class Described:
    """An array: the ids of its elements, and its value if that is known."""

    ids: Ids
    ids_rest_on: Facts = NO_FACTS
    value: Any = None
    value_rests_on: Facts = NO_FACTS
    #: For integers that are not known: arrays, of which one is right at each element.
    options: tuple[Any, ...] = ()

    @property
    def choices(self) -> tuple[Any, ...]:
        return self.options if self.value is None else (self.value,)


def _all(facts: Iterable[Facts]) -> Facts:
    return functools.reduce(operator.or_, facts, NO_FACTS)


def _mapped(f: Callable[[Any], Any], tree: Any) -> Any:
    return tuple([_mapped(f, x) for x in tree]) if type(tree) is tuple else f(tree)


def _filled(type_: Type, id_: int) -> Any:
    ids = np.int32(id_)
    return nest(type_, (Described(np.broadcast_to(ids, t.shape)) for t in leaf_types(type_)))


def unknown(type_: Type) -> Any:
    return _filled(type_, CONSTANT)


def _zeros(type_: Type) -> Any:
    zeros = _filled(type_, ZERO)
    for x, t in zip(leaf_values(zeros), leaf_types(type_)):
        x.value = np.broadcast_to(t.dtype.type(0), t.shape)
    return zeros


def _described(ids: Ids, facts: Facts) -> Described:
    return Described(np.asarray(ids), facts)


def sources(graph: Graph, shape: ir.Shape) -> Described:
    return Described(graph.new(shape), _OF_SOURCES)


def _concluded(operands: Facts, x: Described) -> Described:
    """To say nothing of an array takes no facts, but to say that it has lost the sources does."""
    if operands.follows_sources:
        return Described(x.ids, x.ids_rest_on | operands, x.value, x.value_rests_on, x.options)
    if x.ids_rest_on is not NO_FACTS and np.all(x.ids == CONSTANT):
        return replace(x, ids_rest_on=NO_FACTS)
    return x


def _also_resting_on(facts: Facts, x: Described) -> Described:
    return Described(x.ids, x.ids_rest_on | facts, x.value, x.value_rests_on | facts)


def _has_indices(*programs: IR) -> bool:
    ops = {s.op for program in programs for s in statements_in(program)}
    return not ops.isdisjoint(rules.INDEXING | NESTS)


def _length(*programs: IR) -> int:
    return sum(1 for program in programs for _ in statements_in(program))


@dataclass
class Analysis:
    graph: Graph
    #: The inputs that hold floats, and those that are single numbers. Both are likely to change, so
    #: their values settle no choice whose two sides can both be taken.
    floats: int = 0
    numbers: int = 0

    def given(self, position: int, value: Any) -> Described:
        """An input whose value may be relied on."""
        bit, described = 1 << position, unknown(ir.type_of(value))
        self.floats |= bit * (value.dtype.kind in "fc")
        self.numbers |= bit * (value.ndim == 0)
        if value.ndim:
            ids = (value != 0).astype(np.int32)
            described = _concluded(NO_FACTS, _described(ids, Facts(zeros=bit)))
        return replace(described, value=value, value_rests_on=Facts(values=bit))

    def _is_settled(self, x: Described, by_numbers: bool = False) -> bool:
        changing = self.floats if by_numbers else self.floats | self.numbers
        return x.value is not None and not x.value_rests_on.values & changing

    def run(self, program: IR, inputs: Sequence[Any]) -> Any:
        return run_statements(program, inputs, self._follow, _zeros)

    def _follow(self, statement: Statement, given: list[Any]) -> Any:
        if statement.op == "getindex":
            return given[0][statement.params[0]]
        operands = tuple(given)
        result = _CONTROL.get(statement.op, Analysis._primitive)(self, statement, operands)
        facts = _all(x.ids_rest_on for x in leaf_values(operands) if x.value is None)
        return _mapped(functools.partial(_concluded, facts), result)

    def _primitive(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        type_, leaves = statement.type, list(leaf_values(operands))
        result = self._ids(statement, operands) if ir.holds_floats(type_) else unknown(type_)
        if (value := self._value(statement, operands)) is not None:
            facts = _all(x.value_rests_on for x in leaves)
            if statement.op in _ROUNDING or not ir.holds_floats(type_):
                facts = replace(facts, is_product=False) if facts.is_product else facts
            elif statement.op == "multiply":
                facts = replace(facts, is_product=True)
            for x, part in zip(leaf_values(result), leaf_values(value)):
                x.value, x.value_rests_on = np.asarray(part), facts
                if self._is_settled(x):
                    x.ids, x.ids_rest_on = np.asarray(x.value != 0, np.int32), facts
        elif isinstance(type_, ir.ArrayType) and type_.dtype.kind == "b":
            result.options = tuple(np.broadcast_to(x, type_.shape) for x in (False, True))
        elif isinstance(type_, ir.ArrayType) and type_.dtype.kind in "iu":
            result.options = _options(statement, operands)
            result.value_rests_on = _all(x.value_rests_on for x in leaves)
        return result

    def _value(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        op, kinds = statement.op, {t.dtype.kind for t in leaf_types(statement.type)}
        is_exact = "c" not in kinds and (op in _EXACT or "f" not in kinds)
        if op in ("add", "subtract") and any(x.value_rests_on.is_product for x in operands):
            return None
        if (
            is_exact
            and op in PRIMITIVES
            and all(x.value is not None for x in leaf_values(operands))
        ):
            # Whatever fails here fails in the program too, or lies in a branch that is not taken.
            with contextlib.suppress(Exception):
                return evaluate_primitive(statement, list(_mapped(lambda x: x.value, operands)))
        return None

    def _ids(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        op, facts = statement.op, NO_FACTS
        if op in rules.INDEXING:
            indices, operands = operands[1], (operands[0], *operands[2:])
        elif op == "where":
            test, operands = operands[0], operands[1:]
        leaves = list(leaf_values(operands))
        if all(x.ids_rest_on is NO_FACTS and np.all(x.ids == CONSTANT) for x in leaves):
            return unknown(statement.type)
        ids = _mapped(lambda x: x.ids, operands)
        if op in rules.INDEXING:
            found, facts = self._indexed(statement, ids, indices)
        elif op == "where" and self._is_settled(test):
            found, facts = np.where(test.value, *ids), test.value_rests_on
        else:
            found = rules.RULES.get(op, rules.dense)(self.graph, statement, *ids)
        facts |= _all(x.ids_rest_on for x in leaves)
        return _mapped(lambda part: _described(part, facts), found)

    def _is_steady(self, x: Described) -> bool:
        """Whether it is worth relying on. What comes of one float, such as the time, is not."""
        return bool(x.choices) and not x.value_rests_on.values & self.floats & self.numbers

    def _indexed(
        self, statement: Statement, ids: Sequence[Ids], indices: Sequence[Described]
    ) -> tuple[Ids, Facts]:
        choices = [i.choices if self._is_steady(i) else (None,) for i in indices]
        if math.prod(map(len, choices)) > _MOST_OPTIONS:
            choices = [x if len(x) == 1 else (None,) for x in choices]
        shape = np.broadcast_shapes(*(i.ids.shape for i in indices))
        keys = list(itertools.product(*choices))
        if statement.op == "scatter" and len(keys) > 1:  # any element may keep what it had
            statement = statement._replace(op="scatter_add")
        found = (rules.indexed(self.graph, statement, ids[0], key, shape, *ids[1:]) for key in keys)
        facts = _all(i.value_rests_on for i, x in zip(indices, keys[0]) if x is not None)
        return functools.reduce(self.graph.union, found), facts

    def _cond(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        (test, *inputs), (on_true, on_false) = operands, statement.programs
        if self._is_settled(test):
            taken = self.run(on_true if test.value else on_false, inputs)
            return tuple(_also_resting_on(test.value_rests_on, x) for x in taken)
        return tuple(
            _described(self.graph.union(a.ids, b.ids), a.ids_rest_on | b.ids_rest_on)
            for a, b in zip(self.run(on_true, inputs), self.run(on_false, inputs))
        )

    def _scan(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        body, carries, sequences, steps, backwards = statement.params
        types = list(leaf_types(statement.type))
        has_integers = any(t.dtype.kind in "iu" for t in types)
        if not (has_integers or any(has_nodes(x.ids) for x in operands)):
            return unknown(statement.type)
        carry, shared = operands[:carries], operands[carries + sequences :]
        whole, order = operands[carries : carries + sequences], slice(None, None, 1 - 2 * backwards)
        if not steps:
            return (*carry, *map(unknown, types[carries:]))
        has_indices = has_integers or _has_indices(body)
        if steps * _length(body) > (_UNROLLED_FOR_INDICES if has_indices else _UNROLLED):
            turned = [_described(x.ids[order], x.ids_rest_on) for x in whole]
            outputs = self._repeated(body, carry, turned, shared, steps)
            return (*outputs[:carries], *(replace(x, ids=x.ids[order]) for x in outputs[carries:]))
        stacked = []
        for step in range(steps)[order]:
            rows = [_row(x, step) for x in whole]
            outputs = self.run(body, [*carry, *rows, *shared])
            carry = outputs[:carries]
            stacked.append(outputs[carries:])
        return (*carry, *map(_stacked, zip(*stacked[order])))

    def _repeated(
        self,
        body: IR,
        carry: Sequence[Described],
        sequences: Sequence[Described],
        shared: Sequence[Described],
        steps: int | None,
        carry_is_last: bool = False,
    ) -> tuple[Described, ...]:
        """A loop whose body is followed once, and copied for each of the `steps`.

        If those are too many, or not known, one copy leads back to itself.
        """
        graph, inner = self.graph, replace(self, graph=Graph())
        states = [sources(inner.graph, x.ids.shape) for x in carry]
        rows = [sources(inner.graph, x.ids.shape[1:]) for x in sequences]
        others = [sources(inner.graph, x.ids.shape) if has_nodes(x.ids) else x for x in shared]
        outputs = inner.run(
            body, [*others, *states] if carry_is_last else [*states, *rows, *others]
        )
        size = inner.graph.size + inner.graph.edge_count
        is_copied = steps is not None and steps * size <= LIMIT // 10
        placed = graph.include(inner.graph, steps if steps and is_copied else 1)
        for own, x in zip([*rows, *others], [*sequences, *shared]):
            graph.link(placed(own.ids), x.ids)
        found = []
        for own, first, last in zip(states, carry, outputs):
            before, after = placed(own.ids), placed(last.ids)
            graph.link(before[0], first.ids)
            graph.link(*((before[1:], after[:-1]) if is_copied else (before, after)))
            found.append(before[0] if steps is None else after[-1])
        found += [
            np.broadcast_to(placed(x.ids), (steps or 0, *x.ids.shape))
            for x in outputs[len(carry) :]
        ]
        facts = _all(x.ids_rest_on for x in (*carry, *sequences, *shared, *outputs))
        return tuple(_described(ids, facts) for ids in found)

    def _states(
        self, test: IR, body: IR, operands: Sequence[Described]
    ) -> tuple[list[list[Described]], bool, Facts]:
        """The operands of a while loop, before each step that it is known to take and after them;
        whether it may go on; and what that rests on. If it may, the last stands for all the rest.
        """
        states, facts = [list(operands)], NO_FACTS
        for _ in range(_UNROLLED_FOR_INDICES // _length(test, body)):
            (goes_on,) = self.run(test, states[-1])
            if not self._is_settled(goes_on, by_numbers=True):
                break
            facts |= goes_on.value_rests_on
            if not goes_on.value:
                return states, False, facts
            carry = self.run(body, states[-1])
            states.append([*carry, *operands[len(carry) :]])
        count = len(list(leaf_types(body.output_type)))
        carry = self._repeated(body, states[-1][:count], (), operands[count:], None)
        is_moving = any(has_nodes(x.ids) for x in states[-1])
        inherited = _all(x.ids_rest_on for x in states[-1] if x.ids_rest_on.follows_sources)
        states[-1] = [
            x if is_moving else _concluded(inherited, unknown(type_))
            for x, type_ in zip(carry, leaf_types(body.output_type))
        ] + list(operands[count:])
        return states, True, facts

    def _while_loop(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        states, _, facts = self._states(statement.param("test"), statement.param("body"), operands)
        results = zip(states[-1], leaf_types(statement.type))
        return tuple(_also_resting_on(facts, x) for x, _ in results)

    def _while_pullback(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        test, body, backward, active = statement.params
        count = len(operands) - len(active)
        states, may_go_on, facts = self._states(test, body, operands[:count])
        cotangents = operands[count:]
        if may_go_on:
            cotangents = self._repeated(backward, cotangents, (), states[-1], None, True)
        for state in reversed(states[:-1]):
            cotangents = self.run(backward, [*state, *cotangents])
        return tuple(_also_resting_on(facts, x) for x in cotangents)

    def _nest(self, statement: Statement, operands: tuple[Any, ...]) -> Any:
        if not any(has_nodes(x.ids) for x in operands):
            return unknown(statement.type)
        inputs, facts = [], _all(x.ids_rest_on for x in operands)
        for x, type_ in zip(operands, statement.param("code").inputs):
            if type_.dtype.kind in "fc":
                inputs.append(x.ids)
            elif x.value is None or not self._is_steady(x):
                inputs.append(None)
            else:
                inputs.append(x.value)
                facts |= x.value_rests_on
        ids = [x.ids for x in operands]
        try:
            found = _through_nest(self.graph, statement, inputs, ids[len(inputs) :])
        except (TooLong, RecursionError):
            found = rules.dense(self.graph, statement, *ids)
        return tuple(_described(part, facts) for part in found)


def _options(statement: Statement, operands: tuple[Any, ...]) -> tuple[Any, ...]:
    """As for an index that a condition has chosen, or to which one was added."""
    if statement.op not in rules.ELEMENTWISE | having("view"):
        return ()
    choices = [x.choices for x in operands]
    if math.prod(map(len, choices)) > _MOST_OPTIONS:
        return ()
    with contextlib.suppress(Exception):
        return tuple(evaluate_primitive(statement, [*x]) for x in itertools.product(*choices))
    return ()


def _row(x: Described, step: int) -> Described:
    value = None if x.value is None else x.value[step, ...]
    return Described(x.ids[step, ...], x.ids_rest_on, value, x.value_rests_on)


def _stacked(rows: Sequence[Described]) -> Described:
    whole = _described(np.stack([x.ids for x in rows]), _all(x.ids_rest_on for x in rows))
    if all(x.value is not None for x in rows):
        whole.value = np.stack([x.value for x in rows])
        whole.value_rests_on = _all(x.value_rests_on for x in rows)
    return whole


def _through_nest(
    graph: Graph, statement: Statement, inputs: list[Any], cotangents: list[Ids]
) -> list[Ids]:
    """A gradient is the graph of the code in reverse. It reads the inputs where that is curved."""
    code = statement.param("code")
    if statement.op == "nest":
        return Walk(graph, code, inputs, False).run()
    wanted, inner = statement.param("wanted"), Graph()
    moving = [i for i, t in enumerate(code.inputs) if ir.holds_floats(t) and has_nodes(inputs[i])]
    own = [inner.new(x.shape) if i in (*wanted, *moving) else x for i, x in enumerate(inputs)]
    walk = Walk(inner, code, own, bool(moving))
    outputs = walk.run()
    backward = graph.include(inner, reverse=True)
    for i, cotangent in zip(statement.param("seeded"), cotangents):
        graph.link(backward(outputs[i]), cotangent)
    if moving:
        forward, pairs = graph.include(inner), walk.pairs()
        for i in moving:
            graph.link(forward(own[i]), inputs[i])
        graph.link(backward(pairs), forward(pairs[:, ::-1]))
    return [backward(own[i])[0] for i in wanted]


_CONTROL: dict[str, Callable[[Analysis, Statement, tuple[Any, ...]], Any]] = {
    "cond": Analysis._cond,
    "scan": Analysis._scan,
    "while_loop": Analysis._while_loop,
    "while_pullback": Analysis._while_pullback,
    **dict.fromkeys(NESTS, Analysis._nest),
}
