"""Following dependence through the code of a nest, round by round.

A float is its id. An integer or a boolean is its value, a set of a few that it may have, or None.
Both sides of a branch that is not known are taken and joined, and a loop of unknown length becomes
a cycle.
"""

import functools
import itertools
import math
from array import array as packed
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.sparsity.graph import CONSTANT, FIRST_NODE, ZERO, Graph, Ids
from pyjdiff._ext.scipy.sparsity.rules import PRODUCTS, QUOTIENTS, SUMS
from pyjdiff._ir.nests import scalars
from pyjdiff._ir.nests.code import LOOPS, NONE, WRITES, Call, Code, Instruction, flattened
from pyjdiff._ir.program import input_types

Step = Callable[[], None]
#: An array's number, and a position in it.
Cell = tuple[int, int]
Contents = dict[Cell, Any]

#: The most instructions that are followed in one nest.
_BUDGET = 30_000_000
#: A loop that may stop at any round is followed round by round if it has no more than these.
_MOST_OPEN_ROUNDS = 1_000_000
#: No loop lives to see so many rounds.
_ENDLESS = 2**60
_MOST_OPTIONS = 16
_MOST_FORKS = 12
_LARGEST = scalars.UNBOUNDED[1]


class TooLong(Exception):
    """The nest has to count as dense."""


@functools.cache
def _on_integers(op: str, operands: tuple[Any, ...], result: Any) -> Callable[..., Any]:
    names = [f"v{i}" for i in range(len(operands))]
    text = scalars.expression(op, operands[-1], result, names)
    if text is None or op in scalars.MAY_RAISE or not scalars.NATIVE.issuperset(operands):
        exact = scalars.on_scalars(op, operands, result)
        return lambda *values: np.asarray(exact(*values)).item()
    return eval(f"lambda {', '.join(names)}: {text}")


def _options(value: Any) -> Any:
    return value if type(value) is frozenset else (value,)


def _one_of(values: Any) -> Any:
    found = frozenset(values)
    if None in found or len(found) > _MOST_OPTIONS or max(map(abs, found)) > _LARGEST:
        return None
    return found if len(found) > 1 else next(iter(found))


def _applied(op: str, f: Callable[..., Any], operands: list[Any]) -> Any:
    """An operation on integers, of which some are not known exactly."""
    if op == "remainder" and operands[0] is None and type(divisor := operands[1]) is int:
        return _one_of(range(divisor)) if 0 < divisor <= _MOST_OPTIONS else None
    if op == "where" and type(operands[0]) is bool:
        return operands[1 if operands[0] else 2]
    if any(x is None for x in operands):
        return None
    return _one_of(itertools.starmap(f, itertools.product(*map(_options, operands))))


_EITHER = frozenset((False, True))


@dataclass(eq=False)
class _Exits:
    """The states in which a loop may stop."""

    #: For the cells that differ between them, their join.
    joined: Contents = field(default_factory=dict)
    #: For each cell that has been written since the latest, what it was then.
    latest: Contents = field(default_factory=dict)
    has_any: bool = False


class Walk:
    """One run of `code`. Each input is given as the ids of its floats, its integers, or None."""

    def __init__(self, graph: Graph, code: Code, inputs: Sequence[Any], notes_pairs: bool) -> None:
        self._graph, self._code, self._notes_pairs = graph, code, notes_pairs
        self._holds_floats = [t.dtype.kind in "fc" for t in code.arrays]
        # The cell after the last has what was written to a place that is not known.
        self._arrays: list[list[Any]] = [
            [False if t.dtype.kind == "b" else ZERO] * (math.prod(t.shape) + 1) for t in code.arrays
        ]
        for cells, given in zip(self._arrays, inputs):
            cells[:-1] = [None] * (len(cells) - 1) if given is None else np.ravel(given).tolist()
        self._values: list[Any] = [None] * len(code.dtypes)
        #: A child and its parent; and two nodes whose product a second derivative may hold.
        self._edges, self._pairs = packed("i"), packed("i")
        #: For each open branch or loop that is not known, what its writes have replaced.
        self._journals: list[Contents] = []
        #: By array, the union of all its cells.
        self._wholes: dict[int, int] = {}
        #: Of the open loops that may have stopped already.
        self._exits: list[_Exits] = []
        #: Whether the path that is being followed has left its loop.
        self._has_left = False
        self._flags = {a for a, t in enumerate(code.arrays) if t.dtype.kind == "b" and not t.shape}
        #: The forks in the latest round, and the instructions followed in all.
        self._forks = self._work = 0

    def run(self) -> list[Ids]:
        """The ids of the outputs."""
        self._block(self._code.body)()
        self._graph.link(*np.array(self._edges, np.int32).reshape(-1, 2).T)
        outputs = []
        for a, type_ in enumerate(self._code.outputs, len(self._code.inputs)):
            ids = np.full(len(self._arrays[a]), CONSTANT, np.int32)
            if self._holds_floats[a]:
                ids[:] = self._arrays[a]
            outputs.append(self._graph.union(ids[:-1], ids[-1]).reshape(type_.shape))
        return outputs

    def pairs(self) -> Ids:
        return np.array(self._pairs, np.int32).reshape(-1, 2)

    def _spend(self, work: int) -> None:
        self._work += work
        if self._work > _BUDGET:
            raise TooLong

    def _node(self, *parents: int) -> int:
        node = self._graph.size
        self._graph.size += 1
        for parent in parents:
            self._edges.extend((node, parent))
        return node

    def _union(self, a: int, b: int) -> int:
        if a < FIRST_NODE or b < FIRST_NODE or a == b:
            return a if a > b else b
        node = self._graph.size
        self._graph.size += 1
        self._edges.extend((node, a, node, b))
        return node

    def _join(self, a: int, first: Any, second: Any) -> Any:
        """What an element of array `a` is if it may be either."""
        if self._holds_floats[a]:
            return self._union(first, second)
        return _one_of((*_options(first), *_options(second)))

    def _write(self, a: int, position: int, value: Any) -> None:
        cells = self._arrays[a]
        if self._journals:
            self._journals[-1].setdefault((a, position), cells[position])
        for exits in self._exits:
            exits.latest.setdefault((a, position), cells[position])
        cells[position] = value
        self._wholes.pop(a, None)

    def _whole(self, a: int) -> int:
        if a not in self._wholes:
            self._spend(len(self._arrays[a]) // 8)
            ids = set(self._arrays[a])
            self._wholes[a] = self._node(*ids) if max(ids) >= FIRST_NODE else max(ids)
        return self._wholes[a]

    def _undone(self, step: Step) -> Contents | None:
        """What `step` would write, or None if it leaves the loop."""
        journal: Contents = {}
        self._journals.append(journal)
        step()
        written = {cell: self._arrays[cell[0]][cell[1]] for cell in journal}
        for cell, old in list(journal.items()):
            self._write(*cell, old)
        self._journals.pop()
        self._spend(4 * len(written))
        has_left, self._has_left = self._has_left, False
        return None if has_left else written

    def _either(self, first: Step, second: Step) -> None:
        sides = [side for side in map(self._undone, (first, second)) if side is not None]
        self._has_left = not sides
        for cell in sides[0] | sides[-1] if sides else ():
            old = self._arrays[cell[0]][cell[1]]
            self._write(
                *cell, self._join(cell[0], sides[0].get(cell, old), sides[-1].get(cell, old))
            )

    def _any_number_of(self, step: Step) -> None:
        """Each float that a round writes becomes a node, to which the round leads back."""
        heads: Contents = {}
        while True:
            written, is_settled = self._undone(step) or {}, True
            for (a, position), value in written.items():
                old = self._arrays[a][position]
                if (a, position) not in heads and value != old:
                    head = heads[a, position] = self._node(old) if self._holds_floats[a] else None
                    self._write(a, position, head)
                    is_settled = False
            if is_settled:
                break
        for cell, value in written.items():
            if heads.get(cell) is not None:
                self._edges.extend((heads[cell], value))

    def _block(
        self, block: Sequence[Instruction], flag: int = NONE, then: Step | None = None
    ) -> Step:
        """`block` and `then`, in a loop that stops by `flag`."""
        steps = []
        for i, x in enumerate(block):
            if x.op == "if":
                written = {y.array for y in flattened([x]) if y.op in WRITES}
                rest = block[i + 1 :]
                if flag in written or (
                    not written.isdisjoint(self._flags)
                    and not any(y.op in LOOPS for y in flattened(rest))
                ):
                    then = self._fork(x, flag, self._block(rest, flag, then), flag in written)
                    break
            steps.append(self._instruction(x))
        kept = list(filter(None, [*steps, then]))

        def run() -> None:
            self._spend(len(kept) + 1)
            for step in kept:
                step()

        return run

    def _fork(self, x: Instruction, flag: int, rest: Step, may_stop: bool) -> Step:
        """A branch that sets a flag, as `break` does, has the `rest` of the round in each side.

        Joined at once, they would lose which variables have been set if the flag is.
        """
        is_apart = True

        def ending() -> None:
            if is_apart:
                rest()

        branch = self._branch(x, *(self._block(side, flag, ending) for side in x.blocks))

        def fork() -> None:
            nonlocal is_apart
            self._forks += (is_open := type(self._values[x.args[0]]) is not bool)
            is_apart = may_stop or not is_open or self._forks <= _MOST_FORKS
            branch()
            if not is_apart:
                rest()

        return fork

    def _instruction(self, x: Instruction) -> Step | None:
        if x.op == "check":  # if it fails, there is no result
            return None
        if x.op == "literal":
            dtype = self._code.dtypes[x.result]
            is_float = dtype.kind in "fc"
            self._values[x.result] = int(x.param != 0) if is_float else dtype.type(x.param).item()
            return None
        if x.op == "if":
            return self._branch(x, *map(self._block, x.blocks))
        if x.op in LOOPS:
            return self._loop(x)
        if x.op == "call":
            return functools.partial(self._call, x.param)
        if x.op == "load":
            return self._load(x)
        if x.op in WRITES:
            return self._store(x)
        if x.result == NONE or x.op in ("reserve", "release"):
            raise TooLong
        return self._float(x) if self._is_float(x.result) else self._integer(x)

    def _is_float(self, value: int) -> bool:
        return self._code.dtypes[value].kind in "fc"

    def _branch(self, x: Instruction, on_true: Step, on_false: Step) -> Step:
        values, test = self._values, x.args[0]

        def branch() -> None:
            if type(values[test]) is bool:
                (on_true if values[test] else on_false)()
            else:
                self._either(on_true, on_false)

        return branch

    def _note_exit(self, exits: _Exits) -> None:
        if not exits.has_any:
            exits.has_any = True
            self._exits.append(exits)
        for (a, position), old in exits.latest.items():
            before = exits.joined.get((a, position), old)
            exits.joined[a, position] = self._join(a, before, self._arrays[a][position])
        self._spend(4 * len(exits.latest))
        exits.latest.clear()

    def _loop(self, x: Instruction) -> Step:
        values, counter, exits = self._values, x.result, _Exits()

        def end_round() -> None:
            if (stops := self._arrays[x.array][0]) is not False:
                self._note_exit(exits)
                self._has_left = stops is True
                if stops is not True:
                    self._write(x.array, 0, False)

        body = self._block(x.blocks[0], x.array, None if x.array == NONE else end_round)

        def any_round() -> None:
            values[counter], self._forks = None, 0
            body()

        def loop() -> None:
            nonlocal exits
            exits, count = _Exits(), values[x.args[0]]
            if type(count) is not int:
                self._any_number_of(any_round)
            for i in range(count if type(count) is int else 0):
                if exits.has_any and count - i > _MOST_OPEN_ROUNDS:
                    self._any_number_of(any_round)
                    self._has_left = count > _ENDLESS
                    break
                values[counter], self._forks = i, 0
                body()
                if self._has_left:
                    break
            if exits.has_any:
                if not self._has_left:
                    self._note_exit(exits)
                self._exits.remove(exits)
                self._has_left = False
                for cell, value in (exits.latest | exits.joined).items():
                    self._write(*cell, value)

        return loop

    def _call(self, call: Call) -> None:
        """It is dense: by now its program has lost any rule of its own."""
        count = len(input_types(call.program))
        wholes = [self._whole(a) for a in call.arrays[:count] if self._holds_floats[a]]
        node = functools.reduce(self._union, wholes, CONSTANT)
        if self._notes_pairs:
            self._pairs.extend((node, node))
        for a in call.arrays[count:]:
            self._spend(size := len(self._arrays[a]) - 1)
            for position in range(size):
                self._write(a, position, node if self._holds_floats[a] else None)
            self._write(a, size, ZERO)

    def _load(self, x: Instruction) -> Step:
        values, result, a, index = self._values, x.result, x.array, x.args[0] if x.args else NONE
        cells, is_float = self._arrays[a], self._holds_floats[a]
        size = len(cells) - 1

        def at(position: int) -> Any:
            if not 0 <= position < size:  # no result rests on it
                return CONSTANT if is_float else None
            if cells[size] == ZERO:  # or False
                return cells[position]
            return self._join(a, cells[position], cells[size])

        def load() -> None:
            position: Any = 0 if index == NONE else values[index]
            if type(position) is int:
                values[result] = at(position)
            elif position is None:
                values[result] = self._whole(a) if is_float else None
            else:
                values[result] = functools.reduce(
                    functools.partial(self._join, a), map(at, position)
                )

        return load

    def _store(self, x: Instruction) -> Step:
        values, a, index = self._values, x.array, x.args[1] if x.args[1:] else NONE
        cells, is_float, adds = self._arrays[a], self._holds_floats[a], x.op == "accumulate"
        size, dtype = len(cells) - 1, self._code.arrays[a].dtype
        add = _on_integers("add", (dtype, dtype), dtype)

        def store() -> None:
            where, given = 0 if index == NONE else values[index], values[x.args[0]]
            if where is None and size != 1:
                return self._write(a, size, self._union(cells[size], given) if is_float else None)
            for position in _options(where or 0):
                if 0 <= position < size:
                    old, value = cells[position], given
                    if adds and is_float:
                        value = self._union(old, value)
                    elif adds:
                        value = _applied("add", add, [old, value])
                    is_sure = type(where) is int
                    self._write(a, position, value if is_sure else self._join(a, old, value))

        return store

    def _integer(self, x: Instruction) -> Step | None:
        values, result, args, dtypes = self._values, x.result, x.args, self._code.dtypes
        anything = _EITHER if dtypes[result].kind == "b" else None
        if any(map(self._is_float, args)):
            values[result] = anything
            return None
        f = _on_integers(x.op, tuple(dtypes[i] for i in args), dtypes[result])
        first, last = args[0], args[-1]

        def of_any() -> None:
            value = _applied(x.op, f, [values[i] for i in args])
            values[result] = anything if value is None else value

        def of_two() -> None:
            a, b = values[first], values[last]
            if type(a) is int is type(b) and -_LARGEST <= (value := f(a, b)) <= _LARGEST:
                values[result] = value
            else:
                of_any()

        return of_two if len(args) == 2 else of_any

    def _float(self, x: Instruction) -> Step | None:
        values, result, union, op = self._values, x.result, self._union, x.op
        floats = list(filter(self._is_float, x.args))
        if not floats:
            values[result] = CONSTANT
            return None
        first, last, pairs = floats[0], floats[-1], self._pairs if self._notes_pairs else None

        def choice() -> None:
            test, a, b = values[x.args[0]], values[first], values[last]
            values[result] = union(a, b) if type(test) is not bool else a if test else b

        def total() -> None:
            values[result] = union(values[first], values[last])

        def product() -> None:
            a, b = values[first], values[last]
            values[result] = union(a, b) if a and (b or op in QUOTIENTS) else ZERO
            if pairs is not None and a and b >= FIRST_NODE:
                pairs.extend((values[result] if op in QUOTIENTS else a, b))

        def curved() -> None:
            node = values[result] = functools.reduce(union, [values[i] for i in floats], CONSTANT)
            if pairs is not None:
                pairs.extend((node, node))

        if op == "where":
            return choice
        if op in SUMS or op == "stop_gradient":
            return total
        return product if op in PRODUCTS or op in QUOTIENTS else curved
