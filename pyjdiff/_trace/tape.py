"""The tape: the statements recorded while a function runs, each with the value it had.

Nested transforms share one tape, on which each opens a scope (`scopes.py`). So a value that leaves
an inner function is still a traced value of the outer one.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._base.limits import MAX_TRACE_LENGTH
from pyjdiff._base.memory import address_of, has_poison, owner_of
from pyjdiff._base.source import NOWHERE, user_source
from pyjdiff._ir.primitives import IN_PLACE, PRIMITIVES
from pyjdiff._ir.program import DTYPES, IR, ArrayType, Statement, type_of
from pyjdiff._trace import current
from pyjdiff._trace.constants import copy_of, is_unchanged
from pyjdiff._trace.refusals import (
    note_obstacle,
    refusal,
    refuse_alias,
    refuse_dtype,
    refuse_foreign,
    refuse_length,
    refuse_mapped,
    refuse_stale_read,
    refuse_stored_member,
    unseen_read,
)
from pyjdiff._trace.refusals import refuse as refuse

CURRENT: current.Current[Tape] = current.CURRENT

#: The tapes, of any thread, for which some plain array does not hold what the function wrote.
HIDING: dict[Tape, None] = {}

#: Says whether a program may still be run.
Check = Callable[[], bool]

#: Constants up to this many bytes are shared by value; larger ones by address.
_SMALL_CONSTANT = 128

DOUBLE = np.dtype(np.float64)

#: Makes a named tuple in half the time that its constructor takes.
_build: Any = tuple.__new__


@functools.lru_cache(maxsize=4096)
def _array_type(dtype: np.dtype[Any], shape: tuple[int, ...]) -> ArrayType:
    """Statements share their types, which leaves the garbage collector less to visit."""
    if dtype not in DTYPES:
        refuse_dtype(dtype)
    return ArrayType(dtype, shape)


_SCALAR = _array_type(DOUBLE, ())


class Node:
    """A statement's result. `regions` has the bit of each region whose inputs it depends on."""

    __slots__ = ("id", "regions", "tape", "value")

    def __init__(self, tape: Tape, id: int, value: Any, regions: int) -> None:
        self.tape, self.id, self.value, self.regions = tape, id, value, regions

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.value.dtype

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def is_differentiated(self) -> bool:
        return bool(self.regions & self.tape.differentiated_regions)

    @property
    def is_mapped(self) -> bool:
        """Whether it is one of many, as in a batch or a loop, and says nothing of the others."""
        return bool(self.regions & self.tape.mapped_regions)


#: A node, or a constant: an ndarray, a NumPy scalar, or a tuple of constants.
Value = Any


class Batch(NamedTuple):
    """An open `vmap`."""

    bit: int
    size: int
    #: The position of the member in it.
    member: Node
    #: Whether the tape was replayed already, before this made it so.
    was_replayed: bool


class Mode(NamedTuple):
    """How the code in a scope is traced. The scopes inside it inherit what they do not change."""

    #: The innermost sealed scope. Its code may write only into the tracers that it has made.
    body: object = None
    batches: tuple[Batch, ...] = ()
    #: Whether this code runs on values that would not reach it, and whether it need not run.
    speculative: bool = False
    may_give_up: bool = False
    #: Under `eval_shape`, what gives stand-ins for the values that are not computed.
    shapes_only: Any = None
    #: While a function that may be a black box is traced, what to tell of its plain values.
    trial: Any = None
    #: In a body, what traces both sides of a branch on a mapped value.
    branches: Any = None
    #: The solvers whose functions this is in, each with how many regions were open before it.
    solvers: tuple[tuple[str, int], ...] = ()

    @property
    def in_solver(self) -> bool:
        return bool(self.solvers)


_OUTERMOST = Mode()


class Tape:
    """With `replayed`, the program will be run on other values, so decisions need guards."""

    # With this many attributes, a dict of them would be slow to make and to read.
    __slots__ = (
        "__weakref__", "_constants", "_source", "_unrepeatable", "arguments", "backups", "checks",
        "compiled_function", "elements", "expired", "fill_results", "froze_floats",
        "has_subclasses", "inputs", "journal", "live", "made_up_regions", "mapped_regions", "mode",
        "on_close", "on_undo", "open_regions", "outdated", "outdated_arrays", "private",
        "promotions", "refusal", "regions", "regions_opened", "replaced", "replayed", "scopes",
        "scratch", "showed_floats", "statements", "unwritten", "warning_filters", "watch",
        "written_mirrors", "wrote_copies",
    )  # fmt: skip

    def __init__(self, replayed: bool) -> None:
        self.replayed = replayed
        #: Those in force when a replayed trace began. The function has set any others.
        self.warning_filters = tuple(warnings.filters)
        self.live = True
        self.statements: list[Statement] = []
        self._source = NOWHERE
        self.inputs: dict[int, Node] = {}
        #: The open scopes, outermost first, and those among them that are regions.
        self.scopes: list[Any] = []
        self.regions: list[Any] = []
        self.mode = _OUTERMOST
        #: Sets of regions, a bit for each. The made-up ones are traced for want of real values.
        self.open_regions = self.mapped_regions = self.made_up_regions = 0
        self.regions_opened = 0
        #: The statements of closed bodies. They ran once, where the program runs them any times.
        self.expired: set[int] = set()
        self._constants: dict[Any, Node] = {}
        #: The elements read from vectors since a region last opened or closed, by vector and index.
        self.elements: dict[tuple[int, int], Node] = {}
        #: Arrays that traced writes overwrite in place, by id.
        self.scratch: dict[int, Any] = {}
        #: Plain arrays that have been written into, by the id of the memory's owner.
        self.promotions: dict[int, Any] = {}
        #: By id, the plain arrays that the function has made, and that only its variables hold.
        self.private: MutableMapping[int, Any] | None = None
        #: What keeps code without hooks from the other plain arrays that hold traced values.
        self.watch: Any = None
        #: Whether an argument that a transform has copied was written into.
        self.wrote_copies = False
        #: What has missed a write by another name: plain arrays, each by a function that refuses
        #: it; and nodes, which are `expired` too, each with a test of whether the write mattered.
        self.outdated_arrays: dict[Callable[[], None], Any] = {}
        self.outdated: dict[int, Callable[[], bool]] = {}
        #: By id, the labelled arrays for which `+=` or its kin has given a tracer.
        self.replaced: dict[int, Any] = {}
        #: The device arrays whose copies in NumPy have been written into, by the id of the copy.
        self.written_mirrors: dict[int, Any] = {}
        #: The leaves of the caller's arguments. The first write sorts the arrays among them into
        #: `unwritten`, by the id of their owner; `backups` has the old contents of the others.
        self.arguments: list[Any] = []
        self.unwritten: dict[int, list[Any]] = {}
        self.backups: dict[int, Any] = {}
        #: The first refusal. It is raised again at the end, should anyone catch or replace it.
        self.refusal: DifferentiationError | None = None
        self._unrepeatable: str | None = None
        #: Whether a tracer has stood for an instance of a subclass of ndarray.
        self.has_subclasses = False
        #: Whether floats were used as constants under a guard, which hides them from gradients.
        self.froze_floats = False
        #: The traced floats that were turned into text, from which they could be read back.
        self.showed_floats: list[Any] = []
        #: The function that `jit` compiles. Nothing but the compiled program needs its results.
        self.compiled_function: Any = None
        #: If it left their values blank, what fills them in.
        self.fill_results: Callable[[], None] | None = None
        #: Under `jit`, and in or after the body of a statement, what hears of Python's state.
        self.journal: Any = CURRENT.journal_for and CURRENT.journal_for(self)
        #: What must hold outside Python before each run, and what undoes the trace's changes there.
        self.checks: list[Check] = []
        self.on_undo: list[Callable[[], Any]] = []
        #: Called once the trace has ended.
        self.on_close: list[Any] = []

    @property
    def unrepeatable(self) -> str | None:
        """Why the program must not be run again, if it must not."""
        return self._unrepeatable

    @unrepeatable.setter
    def unrepeatable(self, reason: str | None) -> None:
        if reason is not None:
            note_obstacle(self, reason)
        self._unrepeatable = reason

    @property
    def differentiated_regions(self) -> int:
        return self.open_regions & ~self.mapped_regions

    @property
    def hides_writes(self) -> bool:
        """Whether some array holds other values for code without hooks."""
        return bool(self.promotions or self.written_mirrors or self.replaced)

    def record(self, op: str, nodes: Sequence[Node], params: tuple[Any, ...], value: Any) -> Node:
        regions = self.mode.shapes_only.bit if self.mode.shapes_only and nodes else 0
        args = []
        for node in nodes:
            regions |= node.regions
            args.append(node.id)
        if type(value) is tuple:
            type_ = type_of(value)
        else:
            type_ = _array_type(dtype := value.dtype, value.shape)
            if (dtype is not DOUBLE and dtype.kind not in "fc") or op == "stop_gradient":
                regions &= self.mapped_regions
        source = user_source(3)
        # The statements of a line share it, which is a quarter of a long trace's memory.
        self._source = source = self._source if source == self._source else source
        statements = self.statements
        if (position := len(statements)) >= MAX_TRACE_LENGTH:
            refuse_length(f"The trace has reached its limit of {MAX_TRACE_LENGTH:,} operations.")
        statements.append(_build(Statement, (op, tuple(args), params, type_, source)))
        return Node(self, position, value, regions)

    def record_scalar(self, op: str, a: Node, b: Node, value: np.float64) -> Node:
        """`read` and `record` for two of this tape's numbers, in as few steps as can be."""
        start = self.regions[-1].start if self.regions else 0
        if a.id < start or b.id < start or self.expired or self.mapped_regions:
            self.read(a)
            self.read(b)
        source = user_source(4)
        self._source = source = self._source if source == self._source else source
        if (position := len(self.statements)) >= MAX_TRACE_LENGTH:
            refuse_length(f"The trace has reached its limit of {MAX_TRACE_LENGTH:,} operations.")
        self.statements.append(_build(Statement, (op, (a.id, b.id), (), _SCALAR, source)))
        return Node(self, position, value, a.regions | b.regions)

    def read(self, value: Value) -> Node:
        """`value` as an operand of the next statement."""
        node = value if type(value) is Node else self._constant(value)
        if node.tape is not self:
            refuse_foreign()
        if node.id in self.expired:
            if node.id not in self.outdated:
                if self.mode.branches is not None:
                    self.mode.branches.before_refusing(node)
                refuse_stored_member()
            if self.outdated[node.id]():
                refuse_alias()
        if self.mapped_regions and node.regions & self.mapped_regions & ~self.open_regions:
            refuse_stored_member()
        if self.regions and node.id < self.regions[-1].start:
            for region in self.regions:
                if node.id < region.start and node.id not in region.captures:
                    region.captures[node.id] = self.detached(node)
        return node

    def detached(self, node: Node) -> Node:
        """`node` with a value that later writes will not change."""
        value = node.value
        if self.scratch and type(value) is ndarray and id(owner_of(value)) in self.scratch:
            return Node(self, node.id, value.copy(order="K"), node.regions)
        return node

    def input(self, value: Any) -> Node:
        if self.replayed or type(value) is not ndarray:
            node = self.record("input", (), (), value)
        else:  # a program that runs only here never shows its inputs, so they need no line
            node = Node(self, len(self.statements), value, 0)
            type_ = _array_type(value.dtype, value.shape)
            self.statements.append(_build(Statement, ("input", (), (), type_, NOWHERE)))
        self.inputs[node.id] = node
        return node

    def number(self, dtype: np.dtype[Any], number: float) -> Node:
        """The constant for a number of Python's, which a loop may use again and again."""
        if (node := self._constants.get(key := (dtype, number, self.replayed))) is None:
            node = self._constant(dtype.type(number))
            if number == number and number != 0:  # as keys, the two zeros are equal
                self._constants[key] = node
        return node

    def _constant(self, value: Any) -> Node:
        """A copy of `value` as it is now; the caller may change it after this use."""
        if type(value) is tuple:
            return self.record("tuple", [self.read(element) for element in value], (), value)
        if HIDING:
            if type(value) is ndarray:
                check_aliases(value, owner_of(value))
            if has_poison(value):
                refuse_stale_read()
        if self.mode.shapes_only:
            return self.input(value)
        small = value.nbytes <= _SMALL_CONSTANT
        is_literal = self.replayed and value.ndim == 0
        place = value.tobytes() if small else (address_of(value), value.strides)
        node = self._constants.get(key := (value.dtype, value.shape, place, is_literal))
        if node is None or not (small or is_unchanged(node.value, value)):
            if is_literal and _is_plain_number(number := value.item()):
                node = self.record("literal", (), (value.dtype, number), value.dtype.type(number))
            elif small or self.replayed or value.dtype not in DTYPES:
                node = self.input(np.array(value, order="K"))
            else:
                node = self.input(copy_of(value))
            self._constants[key] = node
        return node

    def program(self, output: Node) -> IR:
        return IR(tuple(self.statements), output.id, self.statements[output.id].type)

    def rely_on(self, checks: Iterable[Check]) -> None:
        self.checks += [check for check in checks if check not in self.checks]

    def undo_outside(self) -> None:
        """Take back what the trace has done to state that is not Python's."""
        for undo in reversed(self.on_undo):
            undo()

    def close(self) -> None:
        """Let go of everything, since a stored tracer keeps its tape alive."""
        self.live, self.journal = False, None
        self.statements, self.inputs, self._constants, self.elements = [], {}, {}, {}
        self.scratch, self.promotions, self.refusal, self.fill_results = {}, {}, None, None
        self.arguments, self.unwritten, self.backups = [], {}, {}
        self.expired, self.written_mirrors, self.private, self.replaced = set(), {}, None, {}
        if HIDING:
            HIDING.pop(self, None)
        while self.on_close:
            self.on_close.pop()()


def check_aliases(array: Any, owner: Any) -> None:
    """Before the plain `array` is used: its memory may have been written by another name."""
    for tape in list(HIDING):
        is_own = tape is CURRENT.tape
        if tape.outdated_arrays and is_own:
            for refuse_it, other in tape.outdated_arrays.items():
                if np.shares_memory(array, other):
                    refuse_it()
        elif is_own and owner.base is None and tape.watch is None:
            continue
        for promotion in promotions_under(tape, array, owner):
            if not is_own:
                promotion.expose(refusal(*unseen_read("another thread, or a black box")))
            elif promotion.owner is not owner:
                refuse_stale_read("another object that shares its memory")


def promotions_under(tape: Tape, array: Any, owner: Any) -> list[Any]:
    """Those that have been written into, and whose memory is that of the plain `array`."""
    if (promotion := tape.promotions.get(id(owner))) is not None:
        return [promotion] if promotion.is_hidden else []
    if owner.base is None and not (tape.watch and tape.watch.has_foreign_memory):
        return []
    promotions = list(tape.promotions.values())
    return [p for p in promotions if p.is_hidden and np.may_share_memory(array, p.owner)]


def _is_plain_number(number: float | complex) -> bool:
    """NaN and -0.0 are not: programs are compared with `==`, which gets both wrong."""
    if isinstance(number, complex):
        return False
    return number == number and (number != 0 or math.copysign(1, number) > 0)


def value_of(value: Value) -> Any:
    if type(value) is Node:
        return value.value
    return tuple(map(value_of, value)) if type(value) is tuple else value


def tape_of(operands: Sequence[Value]) -> Tape | None:
    for operand in operands:
        if type(operand) is Node:
            if operand.tape is not CURRENT.tape:
                refuse_foreign()
            return operand.tape
    return None


def bind(op: str, operands: Sequence[Value], *params: Any, in_place: bool = False) -> Value:
    """Compute a primitive, and record it if any operand is traced."""
    evaluate = (IN_PLACE if in_place else PRIMITIVES)[op]
    tape = tape_of(operands)
    if tape is None:
        return evaluate(*operands, *params)
    nodes = [tape.read(operand) for operand in operands]
    values = [node.value for node in nodes]
    if tape.mode.shapes_only:
        return tape.record(
            op, nodes, params, tape.mode.shapes_only.of_primitive(op, values, params)
        )
    return tape.record(op, nodes, params, evaluate(*values, *params))


def bind_known(op: str, operands: Sequence[Value], value: Any, *params: Any) -> Value:
    """`bind` for a primitive whose `value` has been computed already."""
    tape = tape_of(operands)
    if tape is None:
        return value
    return tape.record(op, list(map(tape.read, operands)), params, value)


def computed_once(value: Value) -> Value:
    """`value`, which a program that runs only at the traced point then takes as an input."""
    if type(value) is not Node or not value.is_differentiated:
        return value
    tape = value.tape
    if (
        tape.replayed
        or tape.mode.shapes_only
        or tape.mode.body is not None
        or len(tape.regions) != 1
    ):
        return value
    return tape.record("known", [tape.read(value), tape.input(value.value)], (), value.value)


def cast(value: Value, dtype: np.dtype[Any]) -> Value:
    if value.dtype == dtype:
        return value
    tape = CURRENT.tape
    if type(value) is ndarray and value.ndim and value.dtype in DTYPES and tape is not None:
        value = tape.read(value)  # one copy of a constant serves all its uses
    return bind("cast", (value,), dtype)


def reshape(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else bind("reshape", (value,), shape)


def broadcast_to(value: Value, shape: tuple[int, ...]) -> Value:
    return value if value.shape == shape else bind("broadcast_to", (value,), shape)


def guard(value: Value) -> Any:
    """The plain `value`. A replayed program stops if it differs, for any member of a batch."""
    if type(value) is Node and value.tape.replayed:
        bind_known("guard", (value, value.value), ())
    return value_of(value)


def specialise(value: Value) -> Any:
    """`guard` for a value that may well differ, and that is then used as a constant."""
    check_not_mapped(value)
    if type(value) is Node and value.tape.mode.may_give_up:
        raise GiveUp
    return guard(value)


class GiveUp(BaseException):
    """Ends the trace of a branch that is not taken, before it loops on values not meant for it."""


def check_not_mapped(value: Value) -> None:
    if type(value) is Node and value.is_mapped:
        if value.tape.mode.branches is not None:
            value.tape.mode.branches.before_refusing(value)
        refuse_mapped()
