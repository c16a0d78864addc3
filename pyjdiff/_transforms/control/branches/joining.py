"""Joining what two sides leave in variables, arrays and objects, by one `cond` statement."""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from types import MethodType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.source import Source
from pyjdiff._capture.places import DICTS, MISSING, WHOLE, attributes_of, fetch, is_atom, same
from pyjdiff._capture.state.bodies import BodyScope
from pyjdiff._capture.state.journal import KEYS, NO_STATE
from pyjdiff._capture.state.purity import is_users_class
from pyjdiff._capture.state.scopes import Store
from pyjdiff._ir.program import ArrayType
from pyjdiff._numpy.integers import guard_within
from pyjdiff._trace.labels import has_labels
from pyjdiff._trace.session import is_numeric, plain_array
from pyjdiff._trace.tape import Node, Value, bind, cast
from pyjdiff._trace.tracer import (
    ARRAY,
    NUMPY_SCALAR,
    PYTHON_NUMBER,
    Tracer,
    kind_of,
    lift,
    peek,
    write,
)
from pyjdiff._transforms.control.branches.aliases import Aliases, memory_of
from pyjdiff._transforms.control.branches.sides import Outcomes, Side
from pyjdiff._transforms.control.branches.widening import Widened
from pyjdiff._transforms.control.subprograms import Body, adapts, over_shared_operands
from pyjdiff._transforms.running.binding import bind_traced

#: What a side has for a value that no member of that side will read.
ABSENT: Any = object()
#: Among the values of an outcome, if there are others: whether it is the member's.
REACHED = ".reached"
#: What a container has besides its items.
_SETTINGS = ("maxlen", "default_factory")

_LEFT_BEHIND = (
    "This was left by a side of a branch on a mapped value, in an object that outlives the "
    "function, so it may come from another member or step."
)


class Mismatch(Exception):
    """Holds the reason why two sides cannot be joined."""


class _Output(NamedTuple):
    """The tracer that gets it, and the array or number of each side."""

    result: Tracer
    parts: Sequence[Any]
    type: ArrayType


def _describe(value: Any) -> str:
    if value is MISSING:
        return "nothing"
    if is_numeric(value):
        return f"a {_type_of(value)}"
    if isinstance(value, (list, tuple, dict, set, deque)):
        return f"a {type(value).__name__} of {len(value)}"
    return repr(value) if is_atom(value) else f"a {type(value).__name__}"


def _mismatch(*parts: Any) -> Mismatch:
    return Mismatch("one side leaves {} where the other leaves {}".format(*map(_describe, parts)))


def _same(a: Any, b: Any) -> bool:
    return a is b or (is_atom(a) and same(a, b))


def _type_of(number: Any) -> ArrayType:
    array = number if type(number) is Tracer else plain_array(number)
    return ArrayType(array.dtype, array.shape)


def _largest_exact(own: np.dtype[Any], dtype: np.dtype[Any]) -> int | None:
    """Up to which size integers of their `own` dtype are exact in `dtype`, unless all are."""
    if own.kind not in "iu" or dtype.kind not in "fc":
        return None
    limit: int = 2 ** (np.finfo(dtype).nmant + 1)
    return limit if limit < np.iinfo(own).max else None


def _is_rounded(number: Any, dtype: np.dtype[Any]) -> bool:
    limit = _largest_exact(_type_of(number).dtype, dtype)
    return limit is not None and abs(int(peek(number))) > limit


def _is_record(kind: type) -> bool:
    """Whether all of an instance is in its `__dict__`."""
    bases = kind.__mro__[:-1]
    is_plain = all(is_users_class(base) and not vars(base).get("__slots__") for base in bases)
    return kind is SimpleNamespace or (bool(bases) and is_plain)


class Join:
    """The `sides` are those for true and for false. A `final` join ends the function.

    `unused` has, for each side, the ids of the cells that its members will not read.
    """

    def __init__(
        self, condition: Node, sides: Sequence[Side], final: bool, unused: Sequence[set[int]]
    ) -> None:
        self._condition, self._sides, self._final, self._unused = condition, sides, final, unused
        self._tape, self._journal = condition.tape, condition.tape.journal
        self._outputs: list[_Output] = []
        #: By the ids of the parts, and by the id of each mutable one, what they have become.
        self._joined: dict[tuple[int, ...], Any] = {}
        self._merged: dict[int, Any] = {}
        #: The memory of the arrays that pass as they are, and the tuples that stand for older ones.
        self._kept: set[int] = set()
        self._tuples: list[Any] = []
        #: What is done once the outputs have their nodes.
        self._changes: list[Callable[[], Any]] = []
        #: The entries of `journal.stale` that it makes.
        self.stale: list[Any] = []
        self._journal.stale = sides[0].scope.stale | sides[1].scope.stale
        self._written = self._join_tracers()
        ends = dict.fromkeys(end for side in sides for end in side.outcomes)
        self.outcomes: Outcomes = {end: {} for end in ends}
        shared = [end for end in ends if all(end in side.outcomes for side in sides)]
        # What only one side has comes last, since it may hold objects that are merged before.
        self._join_outcomes(shared)
        self._join_state()
        self._join_outcomes([end for end in ends if end not in shared])
        self._flags = len(self._outputs)
        for end, values in self.outcomes.items() if len(ends) > 1 else ():
            reached = [end in x.outcomes and x.outcomes[end].get(REACHED, True) for x in sides]
            values[REACHED] = self._output(self._unless_raised(reached))

    def _unless_raised(self, parts: Sequence[Any]) -> list[Any]:
        return [ABSENT if side.error else part for side, part in zip(self._sides, parts)]

    def _join_outcomes(self, ends: list[Any]) -> None:
        for end in ends:
            given = [side.outcomes.get(end, {}) for side in self._sides]
            for name in (name for name in given[0] | given[1] if name != REACHED):
                self.outcomes[end][name] = self._value(*(x.get(name, ABSENT) for x in given))

    def _join_tracers(self) -> list[tuple[Tracer, Tracer]]:
        written = {
            k: x for s in self._sides if not s.error for k, (x, _) in s.scope.tracers.items()
        }
        return [(x, self._output(self._unless_raised([x, x]))) for x in written.values()]

    # Values

    def _is_old(self, value: Any) -> bool:
        return any(side.scope.is_outside(value) for side in self._sides)

    def _value(self, a: Any, b: Any) -> Any:
        if _same(a, b):
            return a
        if (key := (id(a), id(b))) not in self._joined:
            self._joined[key] = self._new_value([a, b]), a, b
        return self._joined[key][0]

    def _new_value(self, parts: list[Any]) -> Any:
        present = [x for x in parts if x is not ABSENT]
        first, kind, is_alone = present[0], type(present[0]), len(present) == 1
        if all(map(is_numeric, present)):
            return self._number(parts)
        if is_alone and (is_atom(first) or self._is_old(first)):
            return first
        if any(type(x) is not kind for x in present):
            raise _mismatch(*parts)
        if kind is MethodType and first.__func__ is present[-1].__func__:
            owners = (x if x is ABSENT else x.__self__ for x in parts)
            return MethodType(first.__func__, self._value(*owners))
        if kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_fields")):
            for side in self._sides if (is_old := any(map(self._is_old, present))) else ():
                side.scope.adopt_all([x for part in present if self._is_old(part) for x in part])
            joined = tuple.__new__(kind, self._items(parts))
            self._tuples += [joined] * is_old
            return joined
        if is_alone and id(first) in self._merged:
            return self._merged[id(first)]
        is_known = kind in (list, deque, *DICTS) or _is_record(kind)
        if is_alone and not is_known:  # if it holds a value of the side, reading that is refused
            return first
        if not is_known:
            raise _mismatch(*parts)
        if any(self._is_old(x) or id(x) in self._merged for x in present):
            raise Mismatch(f"each side chooses a {kind.__name__} that also has another name")
        for name in _SETTINGS if kind in (deque, defaultdict) else ():
            if not _same(getattr(first, name, None), getattr(present[-1], name, None)):
                raise Mismatch(f"the sides leave a {kind.__name__} with another {name} each")
        # Both are new, so one of them may stand for both.
        self._merged.update(dict.fromkeys(map(id, present), first))
        self._joined[id(parts[0]), id(parts[1])] = first, *parts
        if kind not in (list, deque, *DICTS):
            self._value(*(x if x is ABSENT else attributes_of(x) for x in parts))
        else:
            self._changes.append(functools.partial(_fill, first, self._items(parts)))
        return first

    def _items(self, parts: Sequence[Any]) -> Any:
        """Of containers of one type: a list, or for dicts a dict."""
        present = [x for x in parts if x is not ABSENT]
        first, last = present[0], present[-1]
        is_dict = type(first) in DICTS
        if len(first) != len(last) or (is_dict and not all(map(same, first, last))):
            raise _mismatch(*parts)
        if type(first) is set:
            if first != last:
                raise _mismatch(*parts)
            return first
        columns = ([x] * len(first) if x is ABSENT else x.values() if is_dict else x for x in parts)
        items = list(map(self._value, *columns))
        return dict(zip(first, items)) if is_dict else items

    def _number(self, parts: list[Any]) -> Any:
        lifted = list(map(lift, parts))
        if lifted[0] is lifted[1]:  # `+=` has left the tracer of a plain array in its variable
            return lifted[0]
        if any(x is ABSENT for x in parts):
            side, part, value = next(
                x for x in zip(self._sides, parts, lifted) if x[1] is not ABSENT
            )
            if type(value) is not Tracer or not side.has_made(value):
                self._kept |= {id(memory_of(value))} if kind_of(value) is ARRAY else set()
                return part
        if any(map(has_labels, lifted)):
            raise Mismatch("a side leaves a labelled array")
        return self._output(lifted)

    def _output(self, parts: Sequence[Any]) -> Tracer:
        present = [x for x in parts if x is not ABSENT]
        kinds, (shape, *others) = set(map(kind_of, present)), {_type_of(x).shape for x in present}
        dtypes = [_type_of(x).dtype for x in present]
        dtype = np.result_type(*dtypes)
        for x, own, other in zip(present, dtypes, dtypes[::-1]):
            is_weak = own != other and other.kind in "fc" and adapts(kind_of(x), own, other)
            dtype = other if is_weak else dtype
        # An integer may stand as a float, but nothing may change its precision unseen.
        is_changed = (
            own != dtype and kind_of(x) is not PYTHON_NUMBER and (shape or own.kind in "fc")
            for x, own in zip(present, dtypes)
        )
        if others or (
            not self._final and (any(is_changed) or any(_is_rounded(x, dtype) for x in present))
        ):
            raise _mismatch(*parts)
        result = Tracer(self._condition, kinds.pop() if len(kinds) == 1 else NUMPY_SCALAR)
        result._writeable = all(
            x._writeable if type(x) is Tracer else x.flags.writeable
            for x in present
            if kind_of(x) is ARRAY
        )
        self._outputs.append(_Output(result, parts, ArrayType(dtype, shape)))
        return result

    # Places and containers that were there before

    def _is_shared(self, holder: Any) -> bool:
        """Whether all members or steps have the same `holder`, so that it can only be a log."""
        bodies = (x for x in self._journal.scopes if isinstance(x, BodyScope) and x.repeats)
        return self._final or any(body.is_outside(holder) for body in list(bodies)[:1])

    def _join_state(self) -> None:
        scopes = [side.scope for side in self._sides if not side.error]
        containers = {key: x for scope in scopes for key, (x, _) in scope.contents.items()}
        stores = {at: store for scope in scopes for at, (store, _) in scope.places.items()}
        for container in containers.values():
            self._join_container(container)
        for place, store in stores.items():
            if place[0] not in containers:
                self._join_place(store)
        if len(scopes) == 2 and not self._final:
            self._check_new_keys(*(scope.places for scope in scopes))

    def _check_new_keys(self, first: dict[Any, Any], second: dict[Any, Any]) -> None:
        """A dict keeps the order in which it got its keys, and can be given only one."""
        added = {
            at
            for at, (store, _) in first.items()
            if at in second
            and type(store.holder) in DICTS
            and store.key not in store.holder
            and not self._is_shared(store.holder)
        }
        a, b = (
            sorted((at for at in places if at in added), key=lambda at: at[0])
            for places in (first, second)
        )
        if a != b:
            raise Mismatch("the sides add the keys of a dict in different orders")

    def _join_container(self, container: Any) -> None:
        parts = []
        for scope in (side.scope for side in self._sides):
            parts.append(scope.contents.get(id(container), (None, None))[1])
            if parts[-1] is None:
                parts[-1] = container.copy()
                for store, value in scope.places.values():
                    if store.holder is container:
                        self._journal.put(parts[-1], store.key, value)
        parts = self._unless_raised(parts)
        if self._is_shared(container) or (id(container), WHOLE) in self._journal.stale:
            items = max((x for x in parts if x is not ABSENT), key=len)
            self._changes.append(functools.partial(self._spoil, container, WHOLE))
        else:
            items = self._items(parts)
        self._journal.alter(container)
        self._changes.append(functools.partial(_fill, container, items))

    def _join_place(self, store: Store) -> None:
        holder, key, journal = store.holder, store.key, self._journal
        place, old = (id(holder), key), fetch(holder, key)
        found = [side.scope.places.get(place) for side in self._sides]
        parts = self._unless_raised([old if x is None else x[1] for x in found])
        for i, unused in enumerate(self._unused):
            parts[i] = ABSENT if parts[i] is MISSING and id(holder) in unused else parts[i]
        present = [x for x in parts if x is not ABSENT] or [MISSING]
        keeps_old = any(x[0].keeps_old if x else not s.error for x, s in zip(found, self._sides))
        is_log = place in journal.stale
        if self._is_shared(holder):
            bodies = [x for x in journal.scopes if isinstance(x, BodyScope) and x.repeats]
            earlier = bodies[0].stores.get(place) if bodies else None
            is_log |= keeps_old and (earlier is None or earlier.keeps_old)
            is_log |= not (_same(present[0], present[-1]) or _are_alike(*present))
        if not is_log:
            value = present[0] if present[0] is MISSING is present[-1] else self._value(*parts)
            self._changes.append(functools.partial(self._assign, holder, key, value, keeps_old))
            return
        value = next((x for x in present if not _same(x, old)), old)
        self._changes.append(functools.partial(self._assign, holder, key, value, True))
        self._changes.append(functools.partial(self._spoil, holder, key))
        if (old is MISSING) != (value is MISSING):
            self._changes.append(functools.partial(self._spoil, holder, KEYS))

    def _assign(self, holder: Any, key: Any, value: Any, keeps_old: bool) -> None:
        self._journal.store(holder, key, value, keeps_old)
        self._journal.put(holder, key, value)

    def _spoil(self, holder: Any, key: Any) -> None:
        if (id(holder), key) not in self._journal.stale:
            self._journal.stale[id(holder), key] = entry = holder, _LEFT_BEHIND, NO_STATE
            self.stale.append(entry)

    def widened(self, earlier: Widened, number: int) -> list[tuple[Tracer, int]]:
        """The results that one side may have of a lesser kind, each with the event at fault."""
        found = []
        for result, parts, type_ in self._outputs[len(self._written) :]:
            present = [x for x in parts if x is not ABSENT]
            events = [
                earlier.event_of(x._node.id, side.statement)
                for x, side in zip(parts, self._sides)
                if type(x) is Tracer
            ]
            events += [number for x in present if _type_of(x).dtype.kind != type_.dtype.kind]
            if causes := [event for event in events if event is not None]:
                found.append((result, min(causes)))
        return found

    # The statement

    def record(self, source: Source) -> list[Node]:
        """Returns the results that would not be mapped on any one path, as far as can be seen."""
        tape, condition, outputs = self._tape, self._condition, self._outputs
        sides = enumerate(self._sides)
        made = [x.program(functools.partial(self._values, i, source)) for i, x in sides]
        bodies = (Body(program, 0, captures, None, [], []) for program, captures, _ in made)
        programs, shared = over_shared_operands(*bodies)
        taken, samples, fixed = int(not condition.value), [], []
        for i, output in enumerate(outputs):
            samples.append(made[taken ^ (output.parts[taken] is ABSENT)][2][i].value)
        samples += [np.True_] * (not outputs)
        packed = bind_traced("cond", [condition, *shared], tuple(samples), *programs)
        tape.statements[packed.id] = tape.statements[packed.id]._replace(source=source)
        for i, (result, parts, type_) in enumerate(outputs):
            node = bind("getindex", (packed,), i)
            nodes = [nodes[i] for (_, _, nodes), x in zip(made, parts) if x is not ABSENT]
            node.regions = condition.regions | nodes[0].regions | nodes[-1].regions
            node.value = np.array(node.value, order="K") if result._kind is ARRAY else node.value
            result._node = node
            if i < self._flags and (
                type_.dtype.kind not in "fc" or not all(x.is_mapped for x in nodes)
            ):
                fixed.append(node)
        for base, result in self._written:
            write(base, (), result._node)
        while self._changes:  # which would keep this, and so the sides' arrays, alive in a cycle
            self._changes.pop(0)()
        return fixed

    def _values(self, which: int, source: Source) -> list[Value]:
        side, values = self._sides[which], []
        for _, parts, type_ in self._outputs:
            if (part := parts[which]) is ABSENT:
                zero = side.tape.read(type_.dtype.type(0))
                values.append(bind("broadcast_to", (zero,), type_.shape) if type_.shape else zero)
            else:
                value = side.contents_of(part) if type(part) is Tracer else plain_array(part)
                limit = None if self._final else _largest_exact(value.dtype, type_.dtype)
                if limit is not None and type(part) is Tracer:  # other members may have larger ones
                    guard_within(Tracer(value), -limit, limit)
                    side.tape.statements[-1] = side.tape.statements[-1]._replace(source=source)
                values.append(cast(value, type_.dtype))
        return values or [np.True_]

    def note_aliases(self, aliases: Aliases, number: int) -> None:
        private = []
        for result, parts, _ in self._outputs[len(self._written) :]:
            for part in parts:
                if part is not ABSENT and kind_of(part) is ARRAY:
                    aliases.link(result, memory := memory_of(part), number)
                    if type(memory) is not Tracer and id(memory) not in self._kept:
                        private.append(memory)
        for owner in private:
            if not any(side.scope.holds(owner) for side in self._sides):
                aliases.forget(owner)
        for joined in self._tuples:
            aliases.note_tuple(joined, number)


def _are_alike(*values: Any) -> bool:
    """Whether they are arrays or numbers of one type."""
    return all(map(is_numeric, values)) and len({_type_of(lift(x)) for x in values}) == 1


def _fill(container: Any, items: Any) -> None:
    items = items.copy()
    container.clear()
    (container.extend if hasattr(container, "extend") else container.update)(items)
