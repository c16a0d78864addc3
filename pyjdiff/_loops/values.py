"""What the variables of a loop hold while it is compiled.

A known value is the Python object itself, and a tuple is a tuple of values. The classes here
stand for the rest.
"""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._ir.nests.code import Instruction
from pyjdiff._ir.program import DTYPES

#: One of the classes here, a tuple of values, or a constant.
Value = Any
#: A `Number`, or a constant one.
Scalar = Any
DType = np.dtype[Any]
BOOL, INT, FLOAT = np.dtype(bool), np.dtype(np.int64), np.dtype(np.float64)
PYTHON_DTYPES: dict[type, DType] = {bool: BOOL, int: INT, float: FLOAT, complex: np.dtype(complex)}
NUMBER_DTYPES: dict[type, DType] = PYTHON_DTYPES | {dtype.type: dtype for dtype in DTYPES}


class Unsupported(Exception):
    """The code at hand cannot be compiled. The message completes "it ..."."""


class Raises(Unsupported):
    """Python would raise here."""

    def __init__(self, reason: str = "raises an error") -> None:
        super().__init__(reason)


class Restart(BaseException):
    """Something has been learnt that changes the code so far."""


class Exhausted(BaseException):
    """The compiler has done all the work that one loop is worth. No branch may go on instead."""


class Special(enum.Enum):
    #: Beside a callee on the stack.
    NULL = enum.auto()
    #: What a variable or a place holds before it is assigned.
    UNBOUND = enum.auto()
    #: A function, an iterator or the like that was made on only one of the ways here.
    LOST = enum.auto()
    #: As the key of a place: all that a list holds.
    ITEMS = enum.auto()


NULL, UNBOUND, LOST, ITEMS = Special


class Block:
    """Instructions in the making. It can use the values of the blocks on its `path`."""

    __slots__ = ("instructions", "known", "loops", "path", "rounds")

    def __init__(self, parent: Block | None, rounds: float | None = None) -> None:
        self.instructions: list[Instruction] = []
        #: Its values, by how they are computed.
        self.known: dict[Any, Number] = {}
        self.path: tuple[Block, ...] = (*parent.path, self) if parent else (self,)
        #: If it is the body of a loop, how often that may run it.
        self.rounds = rounds
        self.loops: int = (parent.loops if parent else 0) + (rounds is not None)

    def sees(self, other: Block) -> bool:
        depth = len(other.path)
        return depth <= len(self.path) and self.path[depth - 1] is other


@dataclass(slots=True, eq=False)
class Number:
    id: int
    dtype: DType
    block: Block
    #: What its class may be in Python: a variable that starts as `0.0` soon holds a NumPy scalar.
    types: frozenset[type]
    #: Of an integer: its range, and its form as a sum of multiples of others, with 1 under `None`.
    low: float = -math.inf
    high: float = math.inf
    terms: dict[int | None, int] | None = None
    #: If its classes are of two kinds, such as `int` and `float`: whether it is of the lesser now.
    is_lesser: Scalar = None

    def of_types(self, types: frozenset[type], is_lesser: Scalar = None) -> Number:
        return Number(
            self.id, self.dtype, self.block, types, self.low, self.high, self.terms, is_lesser
        )


def is_number(value: Value) -> bool:
    return type(value) is Number or type(value) in NUMBER_DTYPES


def types_of(x: Scalar) -> frozenset[type]:
    return x.types if type(x) is Number else frozenset((type(x),))


def dtype_of(x: Value) -> DType:
    return NUMBER_DTYPES.get(type(x)) or x.dtype


def kind_of(dtype: DType) -> str:
    return dtype.kind.replace("u", "i")


@functools.cache
def lesser_dtype(types: frozenset[type]) -> DType | None:
    """For classes of two kinds, such as `int` and `float`, that which serves for the lesser."""
    kinds = {kind_of(NUMBER_DTYPES[cls]) for cls in types if cls in NUMBER_DTYPES}
    return None if len(kinds) < 2 else INT if "i" in kinds else FLOAT


def common_dtype(types: frozenset[type]) -> DType | None:
    """That which serves for numbers of all these classes, if there is one."""
    dtypes = {NUMBER_DTYPES[cls] for cls in types}
    widest = max((dtype.kind for dtype in dtypes), key="buifc".index)
    if BOOL in dtypes:
        return BOOL if widest == "b" else None
    own = {NUMBER_DTYPES[cls] for cls in types if cls not in PYTHON_DTYPES}
    chosen = {d for d in own if d.kind == widest} or {d for d in dtypes if d.kind == widest}
    dtype = chosen.pop()
    if chosen or len(set(map(kind_of, dtypes))) > 2:
        return None
    return dtype if own <= {dtype, lesser_dtype(types)} else None


def bounds_of(x: Scalar) -> tuple[float, float]:
    return (x.low, x.high) if type(x) is Number else (x, x)


@dataclass(eq=False)
class Room:
    """How many rows some arrays have space for. It is settled once the loop is compiled."""

    #: Where they are made.
    block: Block
    rows: int = 0


class Order(enum.IntEnum):
    """How NumPy would lay out an array, which decides whether a reshape of it is a view."""

    UNKNOWN = enum.auto()
    #: By rows, maybe with gaps.
    ROWS = enum.auto()
    DENSE = enum.auto()


@dataclass(eq=False)
class Memory:
    """The elements of one array of the user's; or, with `sources`, of one or another of several."""

    dtype: DType
    #: In elements, for each row of its `room` if it has one.
    size: int
    #: Where it starts in the array of the code that it shares with others.
    origin: Scalar = 0
    room: Room | None = None
    #: The shape to declare, if it is a whole array of the code: an input, an output or a call's.
    shape: tuple[int, ...] | None = None
    #: For an array from outside the loop, its position among the operands.
    operand: int | None = None
    sources: set[Memory] | None = None
    #: Those among its sources, however far back, that it is known to be at times.
    roots: frozenset[Memory] = frozenset()
    #: What the loops around it carry. It may not take the place of any of those.
    avoids: Sequence[Memory] = ()
    #: In NumPy. Here it is always dense. For the column of a list, the least of its items'.
    order: Order = Order.DENSE
    #: What it holds copies of, where Python would have the very same arrays.
    originals: set[Memory] = field(default_factory=set)
    #: In how many loops it was made, and was written into.
    loops: int = 0
    written_in: int = 0
    #: When it was made, last written into and first put into a list, by the emitter's clock.
    made_at: int = 0
    written_at: int = 0
    listed_at: int = 0

    def ancestors(self) -> set[Memory]:
        """Itself, and all that it may be."""
        found, pending = {self}, [self]
        while pending:
            new = (pending.pop().sources or set()) - found
            found |= new
            pending += new
        return found


@dataclass(eq=False)
class Variable:
    """A number that can be assigned more than once."""

    dtype: DType


@dataclass(slots=True, eq=False)
class View:
    """An array. Its offset and strides count elements; like its sizes, they may be `Number`s."""

    memory: Memory
    offset: Scalar
    shape: tuple[Scalar, ...]
    strides: tuple[Scalar, ...]
    is_writeable: bool = True

    @property
    def dtype(self) -> DType:
        return self.memory.dtype


@dataclass(slots=True, eq=False)
class Lazy:
    """A new array whose elements are computed where they are used. It lives only on the stack."""

    shape: tuple[Scalar, ...]
    dtype: DType
    element: Callable[[Sequence[Scalar]], Scalar]
    #: The arrays that it reads, each with whether it does so at the index that it is asked for.
    reads: tuple[tuple[View, bool], ...] = ()
    #: Whether NumPy gives a view here, so that a copy would do only if it is used at once.
    is_view: bool = False
    #: Whether NumPy would lay it out by rows.
    is_ordered: bool = True


Array = View | Lazy


def is_array(value: Value) -> bool:
    return type(value) is View or type(value) is Lazy


def shape_of(value: Value) -> tuple[Scalar, ...]:
    return value.shape if is_array(value) else ()


def is_static(shape: Sequence[Scalar]) -> bool:
    return Number not in map(type, shape)


@dataclass(eq=False)
class Made:
    """Something that the loop has made, and that exists only from that `block` on."""

    block: Block


@dataclass(eq=False)
class Ref(Made):
    """A list, a dict, a cell or an instance. What it holds is in the state's heap."""

    cls: type
    #: What it is known by from one attempt at compiling to the next.
    key: Any
    #: The object itself, if it was there before the loop.
    real: Any = None


@dataclass(slots=True, eq=False)
class Record:
    """An object that was made on only some of the ways here. It can no longer be changed."""

    cls: type
    keys: tuple[Any, ...]
    values: tuple[Value, ...]
    #: Whether another record stands for the same object.
    is_shared: bool = False


@dataclass(slots=True, eq=False)
class Union:
    """One of several values that are too unlike to share variables, by the number in `tag`."""

    tag: Any
    options: dict[int, Value]


@dataclass(eq=False)
class Population:
    """Objects from before the loop that it knows by number, so that one code serves for all."""

    #: A plain class or `list`. None for the sundry things that lists hold, such as strings.
    cls: type | None
    members: list[Any] = field(default_factory=list)
    #: By its id, or by its value if it is a string, the number of each.
    numbers: dict[Any, int] = field(default_factory=dict)
    #: The ways in which the loop treats each attribute that is an array.
    uses: dict[Any, Use] = field(default_factory=dict)
    #: By an attribute, whether nothing else holds any of its arrays.
    are_owned: dict[Any, bool] = field(default_factory=dict)
    #: Of lists: the list that they were found in, and the places there of those that only it holds.
    holder: Any = None
    owned: dict[int, int] = field(default_factory=dict)

    def number_of(self, real: Any) -> int:
        """It is added if it is new."""
        key = real if type(real) is str else id(real)
        if self.numbers.setdefault(key, len(self.members)) == len(self.members):
            self.members.append(real)
        return self.numbers[key]


class Use(enum.Enum):
    IN_PLACE = enum.auto()
    REPLACED = enum.auto()
    BOTH = enum.auto()


@dataclass(slots=True, eq=False)
class Agent:
    """A member of a population."""

    population: Population
    index: Scalar

    @property
    def cls(self) -> Any:
        return self.population.cls


class Field(NamedTuple):
    """A number of one of some classes, an array or an object, in each item of a list."""

    types: frozenset[type]
    dtype: DType
    shape: tuple[int, ...]
    #: For an object, what the number stands for; and among sundry things, which it may be.
    population: Population | None = None
    choices: frozenset[int] = frozenset()


class Layout(NamedTuple):
    """The items of a list: one field each, or several in a tuple, a list or a dict."""

    cls: type | None
    fields: tuple[Field, ...]
    #: Of a dict.
    keys: tuple[Any, ...] = ()

    @property
    def stored(self) -> tuple[Field, ...]:
        """The fields, and then an `is_lesser` for each whose numbers are of two kinds."""
        flag = Field(frozenset((np.bool_,)), BOOL, ())
        return *self.fields, *(flag for x in self.fields if lesser_dtype(x.types) is not None)

    @property
    def has_arrays(self) -> bool:
        return any(np.ndarray in field.types for field in self.fields)

    @property
    def has_objects(self) -> bool:
        return any(field.population is not None for field in self.fields)


@dataclass(slots=True, eq=False)
class Columns:
    """The contents of a list as an array for each stored field, with a row for each item."""

    layout: Layout
    parts: tuple[View, ...]

    @property
    def length(self) -> Scalar:
        return self.parts[0].shape[0]


@dataclass(eq=False)
class Slice(Made):
    start: Value
    stop: Value
    step: Value


@dataclass(eq=False)
class Range(Made):
    start: Scalar
    step: Scalar
    length: Scalar


@dataclass(eq=False)
class Function(Made):
    code: Any
    globals: dict[str, Any]
    cells: tuple[Ref, ...] = ()
    defaults: tuple[Value, ...] = ()
    keyword_defaults: dict[str, Value] = field(default_factory=dict)


@dataclass(eq=False)
class Method(Made):
    owner: Value
    #: A function, or the name of a method of an array, a number or a container.
    function: Any


@dataclass(eq=False)
class Super(Made):
    cls: type
    instance: Value


@dataclass(eq=False)
class Generator(Made):
    """A call of a generator function that has not started."""

    function: Function
    variables: dict[str, Value]
    is_used: bool = False


@dataclass(eq=False)
class Cursor(Made):
    """An iterator, as its length and a function that gives the item at a position."""

    length: Scalar
    item: Callable[[Scalar], Value]
    #: Whether a loop over it is better written out, a step for each item.
    is_unrolled: bool
    #: Makes sure that it ends where it was expected to.
    check_end: Callable[[], Any] = lambda: None
    is_used: bool = False


def views_in(value: Value) -> Iterator[View]:
    kind = type(value)
    if kind is View:
        yield value
    parts = (
        value if isinstance(value, tuple)
        else value.values if kind is Record
        else value.options.values() if kind is Union
        else value.variables.values() if kind is Generator
        else [*value.defaults, *value.keyword_defaults.values()] if kind is Function
        else [view for view, _ in value.reads] if kind is Lazy
        else [value.owner] if kind is Method
        else ()
    )  # fmt: skip
    for part in parts:
        yield from views_in(part)


@dataclass(slots=True)
class State:
    """Of one frame, but for the heap: what the places that have been written hold."""

    variables: dict[str, Value]
    stack: list[Value]
    heap: dict[tuple[Ref, Any], Value]

    def copy(self) -> State:
        return State(dict(self.variables), list(self.stack), dict(self.heap))
