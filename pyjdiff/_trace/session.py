"""Starting and ending a trace, and passing trees into and out of it."""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain, name_of
from pyjdiff._base.trees import Structure, flatten, flatten_into, unflatten
from pyjdiff._ir.program import DTYPES, ArrayType, Type
from pyjdiff._trace.devices import backend, has_devices, is_device_array
from pyjdiff._trace.labels import as_leaf, keeping_labels
from pyjdiff._trace.mirrors import check_mirrors, mirrored
from pyjdiff._trace.promotion import check_promotions, finish_writes
from pyjdiff._trace.refusals import refuse_dtype
from pyjdiff._trace.subclasses import (
    PLAIN_ARRAYS,
    SubclassTracer,
    class_of,
    is_instance,
    map_instance,
)
from pyjdiff._trace.tape import CURRENT, Tape, Value, bind, refuse, value_of
from pyjdiff._trace.tracer import ARRAY, Kind, Tracer, is_live, lift, node_of, peek, wrap


class tracing:
    """Make a new tape current. Writes into the arrays in `arguments` are undone after it."""

    __slots__ = ("_outer", "_tape")

    def __init__(self, replayed: bool, arguments: Any) -> None:
        self._tape, self._outer = Tape(replayed), CURRENT.tape
        flatten_into(arguments, self._tape.arguments)

    def __enter__(self) -> Tape:
        CURRENT.tape = self._tape
        return self._tape

    def __exit__(self, _: Any, error: BaseException | None, traceback: Any) -> None:
        tape = self._tape
        try:
            if error is None:
                if tape.watch is not None:
                    tape.watch.check()
                if tape.promotions:
                    check_promotions(tape)
                if tape.refusal is not None:
                    raise tape.refusal
                if has_devices():
                    check_mirrors(tape)
            elif isinstance(error, Exception) and tape.refusal not in (None, error):
                # NumPy replaces an error from __float__ with one about sequences.
                raise tape.refusal.with_traceback(traceback) from None
        finally:
            CURRENT.tape = self._outer
            if tape.promotions or tape.backups:
                finish_writes(tape)
            tape.close()


@contextmanager
def current_or_new_tape(arguments: Any) -> Iterator[tuple[Tape, bool]]:
    """The tape for a transform that runs at once, and whether it is the outermost one."""
    if CURRENT.tape is not None:
        yield CURRENT.tape, False
    else:
        with tracing(replayed=False, arguments=arguments) as tape:
            yield tape, True


def is_numeric(leaf: Any) -> bool:
    """Whether a leaf can be a value of the IR."""
    if type(leaf) in (Tracer, float, complex, bool):
        return True
    if type(leaf) is int:
        return abs(leaf) < 2**53
    is_array = type(leaf) in PLAIN_ARRAYS or isinstance(leaf, np.generic)
    return is_array and leaf.dtype.newbyteorder("=") in DTYPES


def is_float(leaf: Any) -> bool:
    """Whether a leaf can carry a gradient: it is of real or complex floats."""
    if isinstance(leaf, (float, complex)):
        return True
    return getattr(leaf, "dtype", np.dtype(bool)).kind in "fc"


def plain_array(value: Any) -> Any:
    """An untraced operand as an ndarray or a NumPy scalar, in native byte order."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.generic):
            return value
        check_plain(value := mirrored(value))
        value = np.asarray(value)
    return value if value.dtype.isnative else value.astype(value.dtype.newbyteorder("="))


def check_plain(value: Any) -> None:
    if is_instance(value):
        refuse(
            f"Only a plain array can be used here: a {class_of(value).__name__} would lose its "
            "class and attributes, such as a unit or a mask.",
            "Pass its numbers, and make it again where it is needed.",
        )
    if hasattr(value, "__cuda_array_interface__") and not is_device_array(value):
        name, package = type(value).__name__, backend().package
        cause = f"This {name} is on a GPU, where pyjdiff takes only {package} arrays."
        refuse(cause, f"Convert it with {package}.asarray.")


def leaf_value(leaf: Any) -> Value:
    """A lifted, numeric leaf as a value of the IR."""
    return node_of(leaf) if type(leaf) is Tracer else plain_array(leaf)


def pack(structure: Structure, values: Iterator[Value]) -> Value:
    """A tree as one value: each container is a tuple."""
    if structure is None:
        return next(values)
    return bind("tuple", [pack(child, values) for child in structure[2]])


def unpack(structure: Structure, value: Value) -> Iterator[Value]:
    """The leaves of a packed tree."""
    if structure is None:
        yield value
    else:
        for index, child in enumerate(structure[2]):
            yield from unpack(child, bind("getindex", (value,), index))


def results_of(packed: Value, kinds: Sequence[Kind] = ()) -> Iterator[Any]:
    """The elements of a tuple, for the user's code. Without `kinds`, all are arrays."""
    kinds = kinds or [ARRAY] * len(value_of(packed))
    return (wrap(bind("getindex", (packed,), i), kind) for i, kind in enumerate(kinds))


def leaves_of(type_: Type, value: Value) -> list[Value]:
    """The arrays in a value of the IR."""
    if isinstance(type_, ArrayType):
        return [value]
    parts = [leaves_of(t, bind("getindex", (value,), i)) for i, t in enumerate(type_.elements)]
    return [leaf for part in parts for leaf in part]


def replace_tracers(tree: Any, replace: Callable[..., Any]) -> Any:
    """A tree without tracers is returned itself, since the user may rely on its identity."""
    leaves, structure = flatten(tree)
    lifted = [lift(leaf) for leaf in leaves]

    def replaced(x: Any) -> Any:
        if is_instance(x):
            return map_instance(replaced, x, lambda y: type(y) in (Tracer, SubclassTracer))
        return keeping_labels(x, replace(x)) if type(x) is Tracer else x

    results = list(map(replaced, lifted))
    return tree if all(map(operator.is_, results, leaves)) else unflatten(structure, iter(results))


def plain_results(tree: Any) -> Any:
    """What the outermost transform returns."""
    return _final_value(tree) if is_live(tree) else replace_tracers(tree, _final_value)


def _final_value(tracer: Tracer) -> Any:
    value = peek(tracer)
    return value.copy(order="K") if isinstance(value, np.ndarray) else value


def output_value(f: Callable[..., Any], leaf: Any) -> Value:
    if type(leaf := lift(as_leaf(leaf))) is Tracer:
        return node_of(leaf)
    if is_numeric(leaf):
        return leaf_value(leaf)
    if is_instance(leaf) and leaf is np.ma.masked:  # no refusal, so that a branch to it is a guard
        cause = f"{name_of(f)} returned np.ma.masked, which is no number."
        raise ValueError(explain(cause, "Leave some element unmasked, or use np.ma.filled."))
    if isinstance(leaf, (np.ndarray, np.generic, complex)):
        check_plain(leaf)
        refuse_dtype(np.asarray(leaf).dtype)
    cause = f"{name_of(f)} returned a {type(leaf).__name__}, which cannot be traced."
    raise TypeError(explain(cause, "Return arrays and numbers, or tuples, lists or dicts of them."))
