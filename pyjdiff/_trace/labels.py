"""Labelled arrays, such as the columns of a table, and the tracers that stand for them.

A tracer's labels are kept beside it. What its methods then mean is for the library's
`LabelledType` to say. A `TracedTable` is the reverse: the library's object, with tracers beside it.
"""

import functools
import hashlib
import pickle
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from pyjdiff._base.libraries import LibraryType, library_type
from pyjdiff._base.trees import flatten, unflatten
from pyjdiff._trace.tape import refuse
from pyjdiff._trace.tracer import is_live, view_of

#: By the id of a live tracer: itself, and an object with its labels.
LABELS: dict[int, tuple[Any, Any]] = {}


class TracedTable:
    """A base of the class that a library's own object has while it holds traced numbers."""

    #: Its numbers, as a tracer with labels.
    as_array: Callable[[], Any]


#: Makes a labelled array again, from an array like that which was taken out of it.
Rebuild = Callable[[Any], Any]


class Floats(NamedTuple):
    """The floats of a table, as one array."""

    numbers: Any
    #: Whether it holds nothing else.
    is_all: bool
    rebuild: Rebuild
    #: `rebuild` for a function that must not change the copy that it gets.
    stand_in: Rebuild
    #: Gives a key that stands for its labels and its other contents.
    rest: Callable[[], Hashable]


class LabelledType(LibraryType):
    is_labelled = True

    #: `(like, values)`: an object with the labels of `like`.
    with_values: Callable[[Any, Any], Any]
    #: Each gives what takes a value's place for one operator or subscript, or for one attribute.
    operand: Callable[[Any], Any]
    owner: Callable[[Any], Any]
    #: `(f, args, kwargs)`: a function that has a handler, on both labels and tracers.
    call: Callable[..., Any]
    #: What a value would be without the trace.
    untraced: Callable[[Any], Any]

    def check_reader(self, like: Any) -> None:
        """Refuse if code without hooks is using the tracer with the labels of `like`."""

    def relabelled(self, like: Any, values: Any) -> Any:
        """`with_values` for an array that may be traced."""
        if is_live(values):
            return attach_labels(values, like)
        return self.with_values(like, values) if type(values) is np.ndarray else values

    def floats_of(self, value: Any) -> Floats | None:
        """For a transform that would trace them, if it can."""
        return None

    def taken_apart(self, value: Any) -> tuple[Any, Rebuild] | None:
        """The traced numbers of `value`, and what puts others in their place."""
        if id(value) not in LABELS:
            return None
        return value, functools.partial(self.relabelled, LABELS[id(value)][1])


def labelled_type(value: Any) -> LabelledType:
    """Of a value that `has_labels`."""
    like = LABELS[id(value)][1] if id(value) in LABELS else value
    return cast(LabelledType, library_type(type(like)))


def is_labelled(value: Any) -> bool:
    return library_type(type(value)).is_labelled


def has_labels(value: Any) -> bool:
    return id(value) in LABELS or is_labelled(value)


class _Labels:
    """What a tracer knows of them. Only the hooks give its methods their library's meaning."""

    def __init__(self, like: Any) -> None:
        self._like = like

    def final(self, values: Any) -> Any:
        return with_values(self._like, np.array(values))

    def check_reader(self) -> None:
        labelled_type(self._like).check_reader(self._like)


def attach_labels(values: Any, like: Any) -> Any:
    """A view of the tracer `values` that stands for an object with the labels of `like`."""
    tracer = view_of(values, ())
    tracer._labels = _Labels(like)
    LABELS[id(tracer)] = tracer, like
    tracer._node.tape.on_close.append(functools.partial(LABELS.pop, id(tracer)))
    return tracer


def keeping_labels(original: Any, copy: Any) -> Any:
    """A new tracer that takes the place of `original`."""
    if id(original) not in LABELS:
        return copy
    return labelled_type(original).relabelled(LABELS[id(original)][1], copy)


def is_traced_table(value: Any) -> bool:
    return issubclass(type(value), TracedTable)


def as_leaf(value: Any) -> Any:
    """For a transform that takes a table for an array."""
    return value.as_array() if is_traced_table(value) else value


def taken_apart(leaves: list[Any]) -> tuple[list[Any], dict[int, Rebuild]]:
    """`leaves` with an array for each labelled one, and by position what makes that again."""
    found = {i: labelled_type(x).taken_apart(x) for i, x in enumerate(leaves) if has_labels(x)}
    parts = {i: pair for i, pair in found.items() if pair is not None}
    arrays = [parts[i][0] if i in parts else leaf for i, leaf in enumerate(leaves)]
    return arrays, {i: pair[1] for i, pair in parts.items()}


def floats_of(leaf: Any) -> Floats | None:
    return labelled_type(leaf).floats_of(leaf) if is_labelled(leaf) else None


def map_tables(f: Callable[[Any], Any], tree: Any) -> Any:
    """`tree`, with `f` applied to the traced numbers of each table in it."""
    leaves, structure = flatten(tree)
    if not any(map(is_traced_table, leaves)):
        return tree
    for i in [i for i, leaf in enumerate(leaves) if is_traced_table(leaf)]:
        (numbers,), rebuilds = taken_apart([leaves[i]])
        leaves[i] = rebuilds[0](f(numbers))
    return unflatten(structure, iter(leaves))


def without_labels(value: Any) -> Any:
    return view_of(value, ()) if id(value := as_leaf(value)) in LABELS else value


def as_bare_array(value: Any) -> Any:
    """Of a value that `is_labelled`."""
    return without_labels(value) if is_traced_table(value) else np.asarray(value)


def check_unlabelled(leaves: Iterable[Any], role: str) -> None:
    for leaf in filter(has_labels, leaves):
        like = LABELS[id(leaf)][1] if id(leaf) in LABELS else leaf
        refuse(
            f"{role} is a {type(like).__name__}, and would lose its labels.",
            "Convert it with .to_numpy(), after which std, sum and indexing are NumPy's.",
        )


def digest(value: Any) -> bytes | None:
    """Of the contents and labels of an object that is known by them."""
    if not library_type(type(value)).is_hashed_by_contents:
        return None
    total = hashlib.sha256()
    total.update(pickle.dumps(value, 5, buffer_callback=lambda part: total.update(part.raw())))
    return total.digest()


def with_values(like: Any, values: Any) -> Any:
    return labelled_type(like).with_values(like, values)
