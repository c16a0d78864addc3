"""What every part of the compiler works on: the code so far, and the state at its end."""

from collections.abc import Callable, Sequence
from typing import Any

from pyjdiff._loops.arrays import materialised
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.values import (
    LOST,
    UNBOUND,
    Function,
    Lazy,
    Memory,
    Method,
    Record,
    Ref,
    Scalar,
    State,
    Union,
    Unsupported,
    Value,
)
from pyjdiff._loops.world import World


class Context:
    """`control.Interpreter` supplies what runs bytecode."""

    def __init__(self, e: Emitter, world: World) -> None:
        self.e, self.world = e, world
        self.state = State({}, [], {})
        #: The calls that lead to the current instruction, and that instruction.
        self.site: tuple[Any, ...] = ()
        #: For each outside list that is only added to, a list of what is added.
        self.logs: dict[Ref, Ref] = {}
        #: By the id of its stream, what is drawn from each generator.
        self.pools: dict[int, Any] = {}
        #: Counts the changes to arrays and objects.
        self.effects = 0
        #: The frames that wait for the current one.
        self.callers: list[State] = []
        #: The arrays that iterators run over.
        self.iterated: list[Memory] = []
        #: Whether the code has a loop that only its own tests end.
        self.has_while = False
        #: What its calls would cost a step of Python's besides their statements, in statements.
        self.call_cost = 0

    def call(
        self, f: Value, args: Sequence[Value], kwargs: dict[str, Value] | None = None
    ) -> Value:
        raise NotImplementedError

    def run(
        self,
        function: Function,
        variables: dict[str, Value],
        on_yield: Callable[[Value], None] | None = None,
    ) -> Value:
        """The result of a function whose arguments are these `variables`."""
        raise NotImplementedError

    def cases(self, tag: Scalar, cases: dict[int, Callable[[], Value]]) -> Value:
        """The result of the case that the integer `tag` names."""
        raise NotImplementedError

    def split(self, union: Union, f: Callable[[Value], Value]) -> Value:
        """`f` of whichever value it holds."""
        return self.cases(union.tag, {tag: lambda x=x: f(x) for tag, x in union.options.items()})  # type: ignore[misc]

    def kept(self, value: Value) -> Value:
        """`value` in a form that lasts."""
        if type(value) is Lazy:
            if value.is_view:
                raise Unsupported("keeps a view that cannot be told from a copy")
            return materialised(self.e, value)
        if type(value) is Method and type(value.owner) is Lazy:
            return Method(value.block, self.kept(value.owner), value.function)
        return value

    def settle(self) -> None:
        """Before a write or a branch, compute the arrays that wait on the stack."""
        self.state.stack[:] = map(self.kept, self.state.stack)

    def before_write(self) -> None:
        self.effects += 1
        self.settle()

    def new(self, cls: type) -> Ref:
        return Ref(self.e.block, cls, self.site)

    def fetch(self, holder: Ref | Record, key: Any) -> Value:
        """What a place holds. Those of a list are `lists`' to read."""
        if isinstance(holder, Record):
            return holder.values[holder.keys.index(key)] if key in holder.keys else UNBOUND
        if (holder, key) in self.state.heap:
            return self.state.heap[holder, key]
        return UNBOUND if holder.real is None else self.world.read(holder, key)

    def keys_of(self, holder: Ref | Record) -> list[Any]:
        """Of an object that the loop has made."""
        return (
            list(holder.keys)
            if isinstance(holder, Record)
            else [key for ref, key in self.state.heap if ref is holder]
        )

    def put(self, holder: Ref | Record, key: Any, value: Value) -> None:
        if isinstance(holder, Record):
            raise Unsupported(
                f"changes a {holder.cls.__name__} that an earlier step or a branch has made"
            )
        self.effects += holder.block is not self.e.block
        self.state.heap[holder, key] = self.kept(value)

    def bound(self, value: Value) -> Value:
        """The contents of a variable or a place, which Python raises for if there are none."""
        if type(value) is Union:
            for tag, option in value.options.items():
                if option is UNBOUND or option is LOST:
                    self.e.check(
                        self.e.apply("not_equal", value.tag, tag),
                        *[self.e.gap(_LOST)] * (option is LOST),
                    )
                    rest = {k: x for k, x in value.options.items() if k != tag}
                    return self.bound(
                        Union(value.tag, rest) if len(rest) > 1 else rest.popitem()[1]
                    )
        elif value is UNBOUND or value is LOST:
            raise Unsupported(
                "reads a variable or an attribute that is not set" if value is UNBOUND else _LOST
            )
        return value


_LOST = "keeps a function or an iterator from one step, or one side of a branch, to the next"
