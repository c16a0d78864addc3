"""The object that stands in for an array or a number while a function is traced.

Its NumPy face (operators, methods and protocols) is added by `pyjdiff._numpy.methods`.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import ndarray

from pyjdiff._base.lazy_lists import LazyList
from pyjdiff._base.libraries import ON_DEVICES
from pyjdiff._base.memory import owner_of
from pyjdiff._trace.mirrors import mirrored
from pyjdiff._trace.refusals import refuse_outside_write, refuse_stored_member
from pyjdiff._trace.subclasses import (
    SubclassTracer,
    is_subclass,
    map_instance,
    note_read,
    tracer_of,
)
from pyjdiff._trace.tape import (
    CURRENT,
    HIDING,
    Node,
    Value,
    bind,
    check_aliases,
    refuse,
    specialise,
)
from pyjdiff._trace.views import Reshape, Step, read_through, untraced, write_through


class Kind(enum.Enum):
    """What a tracer stands for."""

    ARRAY = enum.auto()
    NUMPY_SCALAR = enum.auto()
    PYTHON_NUMBER = enum.auto()


ARRAY, NUMPY_SCALAR, PYTHON_NUMBER = Kind


def kind_of(value: Any) -> Kind:
    if type(value) is Tracer:
        return value._kind
    if isinstance(value, ndarray):
        return ARRAY
    return NUMPY_SCALAR if isinstance(value, np.generic) else PYTHON_NUMBER


def as_kind(value: Any, kind: Kind) -> Any:
    if kind is ARRAY:
        return value if type(value) is ndarray else np.asarray(value)
    return value[()] if kind is NUMPY_SCALAR else value.item()


class Tracer:
    """Either a base, which holds its latest node, or a view that reads through `_steps` of one."""

    __slots__ = (
        "__weakref__",
        "_base",
        "_base_node",
        "_body",
        "_kind",
        "_labels",
        "_node",
        "_promotion",
        "_steps",
        "_writeable",
    )

    def __init__(self, node: Node, kind: Kind = ARRAY) -> None:
        if kind is ARRAY and type(node.value) is not ndarray:
            # Views are recognised by their memory, and a scalar has none to share.
            node = Node(node.tape, node.id, np.asarray(node.value), node.regions)
        self._node = node
        self._kind = kind
        self._body = node.tape.mode.body
        self._writeable = True
        self._base: Tracer | None = None
        #: The base's node when `_node` was read from it.
        self._base_node: Node | None = None
        self._steps: tuple[Step, ...] = ()
        #: What ties this base to the plain array that it has taken over from.
        self._promotion: Any = None
        #: For a view that stands for a labelled array, its labels.
        self._labels: Any = None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `match` and libraries see the type that it stands for. We test `type(x)`."""
        return type(as_kind(self._node.value, self._kind))

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def steps_of(tracer: Tracer) -> tuple[Step, ...]:
    """From its base as that is now, whose shape may have been assigned since it was last read."""
    base, seen = tracer._base, tracer._base_node
    if base is None or seen is None or seen.value.shape == base._node.value.shape:
        return tracer._steps
    return Reshape(seen.value.shape), *tracer._steps


def node_of(tracer: Tracer) -> Node:
    """What a live tracer holds now, after any writes to its base."""
    base = tracer._base
    if base is None:
        return tracer._node
    if tracer._labels is not None:
        tracer._labels.check_reader()
    if base._node is not tracer._base_node or tracer._node.id in base._node.tape.expired:
        tracer._steps = steps_of(tracer)
        tracer._node, tracer._base_node = read_through(base._node, tracer._steps), base._node
    return tracer._node


def peek(value: Any) -> Any:
    """The plain value behind a tracer. Nothing is recorded, so it must not affect the result."""
    if type(value) is not Tracer:
        return value
    if not value._node.tape.live:
        if value._node.is_mapped:
            refuse_stored_member()
        if value._labels is not None:
            return value._labels.final(_contents(value))
    return _contents(value)


def _contents(tracer: Tracer) -> Any:
    base = tracer._base
    if base is not None and base._node is not tracer._base_node:
        return as_kind(read_through(base._node.value, untraced(steps_of(tracer))), tracer._kind)
    return as_kind(tracer._node.value, tracer._kind)


def is_live(value: Any) -> bool:
    return type(value) is Tracer and value._node.tape.live


def wrap(value: Value, kind: Kind = ARRAY) -> Any:
    """A new array or number for the user's code, which shares memory with nothing."""
    if type(value) is not Node:
        return as_kind(value, kind)
    value = value.tape.detached(value)
    if value.dtype.kind not in "fc" and not value.tape.replayed:
        # No gradient passes through it and it is never computed again, so it can be plain.
        return as_kind(value.value, kind)
    if kind is PYTHON_NUMBER and value.dtype == bool and not value.is_mapped:
        return bool(specialise(value))  # only the real thing `is True`
    return Tracer(value, kind)


def view_of(
    parent: Any, steps: Sequence[Step], writeable: bool = True, node: Node | None = None
) -> Any:
    """A view of a tracer, which sees later writes and passes on its own.

    `node` is what it holds now, if that is known.
    """
    if type(parent) is not Tracer:
        return wrap(read_through(parent, steps))
    view = Tracer(node or read_through(node_of(parent), steps))
    if parent._kind is ARRAY:
        view._base = parent if parent._base is None else parent._base
        view._base_node = view._base._node
        view._steps = (*steps_of(parent), *steps)
    view._writeable = writeable and parent._writeable
    return view


def write(target: Tracer, steps: Sequence[Step], value: Value) -> None:
    """Replace what `steps` select of `target` by `value`, which has its shape and dtype."""
    if not target._writeable:
        raise ValueError("assignment destination is read-only")
    base = target if target._base is None else target._base
    steps, node, tape = (*steps_of(target), *steps), base._node, base._node.tape
    # A trial or `eval_shape` may be rolled back. If not, the sealed scope refuses it at its end.
    if base._body is not tape.mode.body and not (tape.mode.shapes_only or tape.mode.trial):
        refuse_outside_write()
    value = tape.read(value)  # now, since the write may outdate the array that it is from
    for scope in tape.scopes:
        scope.before_write(base)
    if tape.mode.shapes_only:  # a write changes no shape, but the contents are unknown from here on
        base._node = tape.record("identity", [tape.read(node)], (), node.value)
        return
    if steps and not (type(node.value) is ndarray and id(owner_of(node.value)) in tape.scratch):
        node = Node(tape, node.id, np.array(node.value, order="K"), node.regions)
        tape.scratch[id(node.value)] = node.value
    owner = owner_of(node.value) if type(node.value) is ndarray else None
    updated = tape.read(write_through(node, steps, value))
    if type(updated.value) is not ndarray or owner_of(updated.value) is not owner or not steps:
        # All of it was replaced. Keep the array's own memory order, which later views depend on.
        contents = np.empty_like(node.value)
        contents[...] = updated.value
        updated = Node(tape, updated.id, contents, updated.regions)
        tape.scratch.pop(id(owner), None)
        tape.scratch[id(contents)] = contents
    base._node = updated
    if base._promotion is not None:
        base._promotion.note_write(steps, value)


def lift(value: Any, fills: bool = True) -> Any:
    """`value` as the trace must see it.

    A plain array that has been written into becomes its tracer, a tracer whose trace has ended
    becomes its plain value, and a device array becomes a NumPy one. If it `fills`, the list of a
    compiled loop becomes a real one.
    """
    kind = type(value)
    if kind is Tracer:
        return value if value._node.tape.live else lift(peek(value))
    if kind is ndarray:
        if HIDING:
            tape, owner = CURRENT.tape, owner_of(value)
            promotion = None if tape is None else tape.promotions.get(id(owner))
            if promotion is None or len(HIDING) > 1 or promotion.tape.outdated_arrays:
                check_aliases(value, owner)
            if promotion is not None:
                return promotion.tracer_for(value)
    elif kind is LazyList:
        return value.filled() if fills else value
    elif kind.__module__ in ON_DEVICES and (mirror := mirrored(value)) is not value:
        return lift(mirror)
    elif kind is SubclassTracer:
        if not tracer_of(value)._node.tape.live:
            note_read(value)
            return map_instance(lift, value, lambda attribute: type(attribute) is Tracer)
    elif HIDING and is_subclass(kind):
        return map_instance(lift, value, lambda _: False)
    return value


def freeze(tracer: Any, consumer: str) -> Any:
    """The plain value of a tracer that no gradient passes through, for code that needs one."""
    if not is_live(tracer):
        return peek(tracer)
    node = node_of(tracer)
    if node.tape.mode.trial is not None:
        node.tape.mode.trial.before_freezing(node, consumer)
    if node.is_differentiated:
        refuse(
            f"{consumer} needs a plain value, which would drop the gradient of a traced one.",
            "Write this step with NumPy functions that pyjdiff supports or, if no gradient "
            "should flow through it, pass the value through pjd.stop_gradient.",
        )
    node.tape.froze_floats |= node.dtype.kind in "fc"
    return _read_only_copy(specialise(node), tracer._kind)


def freeze_ignoring_gradient(tracer: Any) -> Any:
    """`freeze` for code whose result is integers or booleans, and so has no gradient to lose."""
    if not is_live(tracer):
        return peek(tracer)
    return _read_only_copy(specialise(bind("stop_gradient", (node_of(tracer),))), tracer._kind)


def value_for_text(tracer: Any) -> Any:
    """Floats are shown as they are now. Integers also make names and keys, so they are guarded."""
    if is_live(tracer) and tracer.dtype.kind not in "fc":
        if node_of(tracer).is_mapped:
            if (branches := tracer._node.tape.mode.branches) is not None:
                branches.before_refusing(node_of(tracer))
            refuse(
                "This integer or boolean stands for many, such as the members of a vmap or the "
                "steps of a loop, so it cannot be printed or made into text.",
                "Return it, and print it afterwards.",
            )
        return freeze(tracer, "Text")
    if is_live(tracer):
        tracer._node.tape.showed_floats.append(_as_shown(peek(tracer)))
    return peek(tracer)


def _as_shown(value: Any) -> Any:
    """A copy of a few numbers. NaN stands for any, which spares a copy of many."""
    return np.array(value) if np.size(value) <= 1000 else np.nan


def _read_only_copy(value: Any, kind: Kind) -> Any:
    """A write to the copy would not reach the tracer, so it has to fail."""
    copy = np.array(value, order="K")
    copy.flags.writeable = False
    return as_kind(copy, kind)
