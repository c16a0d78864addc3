"""Calls to Julia in a Python loop that is being compiled.

On made-up values a function might raise, or never end. So Python takes a step first, and the
function is traced again on the arguments that it was given there. No such trace outlives the
loop's compilation, and what `jit` must check has been noted by the real call.
"""

import itertools
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import DifferentiationError
from pyjdiff._capture.places import same
from pyjdiff._ext.julia.checks import reliance_of
from pyjdiff._ext.julia.exchange import OPEN, opened, take_news
from pyjdiff._ext.julia.samples import Sample, samples_of
from pyjdiff._ext.julia.values import Encoded, JuliaObject, decode, encode, kind_in_python
from pyjdiff._ir.program import ArrayType
from pyjdiff._ir.serialisation import decode as decode_program
from pyjdiff._loops import lists, objects
from pyjdiff._loops.context import Context
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.values import (
    NUMBER_DTYPES,
    Columns,
    Unsupported,
    Value,
    dtype_of,
    is_array,
    is_number,
    is_static,
    types_of,
)
from pyjdiff._loops.ways import Way, write_call
from pyjdiff._runtime import calls
from pyjdiff._runtime.failures import JuliaError
from pyjdiff._runtime.messages import Message, Reference
from pyjdiff._trace.refusals import refuse_foreign
from pyjdiff._trace.tracer import as_kind

_MOST_WAYS = 8
_AS_REPLAYED = {
    "replayed": True,
    "tentative": True,
    "in_body": False,
    "watch": None,
    "stored": None,
}

#: Julia's replies, by a sample and which of its leaves are traced. A body is compiled many times.
_replies: weakref.WeakKeyDictionary[Emitter, dict[Any, Message]] = weakref.WeakKeyDictionary()


class _Unlike(Exception):
    """The sample is of a call with other types, shapes or options."""


class _Call(NamedTuple):
    """A call in the loop, on the values of a sample."""

    sample: Sample
    arguments: Any
    #: The values of the loop that are traced, by their positions among the leaves.
    traced: dict[int, Value]
    handles: list[JuliaObject]


def _as_tree(c: Context, value: Value) -> Any:
    """With Python's own containers."""
    if objects.is_dict(value):
        return {key: _as_tree(c, x) for key, x in objects.entries(c, value).items()}
    if isinstance(value, tuple):
        return tuple.__new__(type(value), [_as_tree(c, x) for x in value])
    if lists.is_list(value) and not isinstance(items := lists.contents(c, value), Columns):
        return value.cls(_as_tree(c, x) for x in items)
    if is_array(value):
        if not is_static(value.shape):
            raise Unsupported("passes an array whose size changes to Julia")
        return c.kept(value)
    if is_number(value):
        if len({NUMBER_DTYPES[cls] for cls in types_of(value)}) > 1:
            raise Unsupported("passes a number whose type differs from step to step to Julia")
    elif value is not None and type(value) not in (str, JuliaObject):
        raise Unsupported(f"passes a {objects.class_of(value).__name__} to Julia")
    return value


def _call_on(sample: Sample, arguments: Any) -> _Call | None:
    traced, handles, positions = {}, [], itertools.count()

    def filled(x: Any, real: Any) -> Any:
        if isinstance(x, (tuple, list, dict)):
            if type(real) is not type(x) or len(real) != len(x):
                raise _Unlike
            if isinstance(x, dict):
                if list(x) != list(real):
                    raise _Unlike
                return {key: filled(item, real[key]) for key, item in x.items()}
            items = list(map(filled, x, real))
            return tuple.__new__(type(x), items) if isinstance(x, tuple) else items
        position = next(positions)
        if same(x, real):
            handles.extend([x] * (type(x) is JuliaObject))
            return x
        if is_array(x):
            fits = type(real) is np.ndarray and (real.dtype, real.shape) == (x.dtype, x.shape)
        else:
            fits = is_number(x) and is_number(real) and dtype_of(real) == dtype_of(x)
        if not fits or (type(real) is int and abs(real) >= 2**63):
            raise _Unlike
        traced[position] = x
        return Encoded(["traced", position, np.asarray(real), is_array(x)])

    try:
        return _Call(sample, filled(arguments, sample.arguments), traced, handles)
    except _Unlike:
        return None


def _ask(callee: Any, arguments: Any, trace: Message | None) -> Any:
    encoded = encode(arguments, lambda _: refuse_foreign())
    with opened(call_out=None):
        reply = calls.ask("call", callee=callee, arguments=encoded, trace=trace)
    take_news(reply)
    return reply


def _trace(f: JuliaObject, call: _Call) -> Message:
    """Julia's reply, if the call does nothing but compute. Otherwise this has left no mark."""
    obstacle = "calls Python" if call.sample.calls_python else None
    try:
        obstacle = obstacle or _ask(["own", "effect_of"], ((f, *call.handles), {}), None)["value"]
        if obstacle is None:
            reply = _ask(["julia", Reference(f._handle, f)], call.arguments, _AS_REPLAYED)
            watch, stored = (decode(reply.get(key), refuse_foreign) for key in ("watch", "stored"))
            obstacle = reply["obstacle"] or (stored and "may store a traced value")
            if not obstacle:
                return reply
            if watch is not None:
                calls.ask("undo", watch=Reference(watch._handle, watch))
    except (JuliaError, DifferentiationError):
        obstacle = "needs plain values"
    raise Unsupported(f"calls {f.__name__}, which {obstacle}")


def _layout(encoded: Any, results: list[Any]) -> Any:
    """What Julia returns, with a type for each array and a class for each number.

    Those are added to the `results`.
    """
    match encoded:
        case None | str():
            return encoded
        case bool() | int() | float():
            results.append(np.asarray(encoded))
            return type(encoded)
        case ["traced", position, array, is_whole]:
            results.append(position)
        case ["array" | "number" as tag, array]:
            results.append(np.array(array))
            is_whole = tag == "array"
        case ["tuple" | "list" as tag, items]:
            return (tuple if tag == "tuple" else list)(_layout(x, results) for x in items)
        case ["record", keys, items]:
            return {key: _layout(x, results) for key, x in zip(keys, items)}
        case _:
            raise Unsupported("gets an object from Julia")
    if is_whole:
        return ArrayType(array.dtype, array.shape)
    return type(as_kind(array, kind_in_python(array, False)))


def _types_in(layout: Any) -> Iterator[Any]:
    if isinstance(layout, (ArrayType, type)):
        yield NUMBER_DTYPES[layout] if isinstance(layout, type) else layout
    elif isinstance(layout, (tuple, list, dict)):
        for part in layout.values() if isinstance(layout, dict) else layout:
            yield from _types_in(part)


def _result(c: Context, layout: Any, values: Iterator[Value]) -> Value:
    if isinstance(layout, ArrayType):
        return next(values)
    if isinstance(layout, type):
        return next(values).of_types(frozenset((layout,)))
    if isinstance(layout, dict):
        return objects.new_dict(c, [(key, _result(c, x, values)) for key, x in layout.items()])
    if isinstance(layout, (tuple, list)):
        items = [_result(c, x, values) for x in layout]
        return tuple(items) if isinstance(layout, tuple) else lists.new_list(c, items)
    return layout


def _way(call: _Call, reply: Message) -> tuple[Way, Any]:
    """And the layout of its result."""
    operands = [call.traced[x] if tag == "returned" else np.array(x) for tag, x in reply["inputs"]]
    layout = _layout(reply["value"], results := list[Any]())
    program, decisions = decode_program(reply["program"]), frozenset(reply["decisions"])
    return Way(program, decisions, operands, results), layout


def _identity(way: Way) -> Any:
    values = (*way.operands, *way.results)
    return way.program, *(x.tobytes() if type(x) is np.ndarray else x for x in values)


def call_in_loop(c: Context, f: JuliaObject, args: list[Value], kwargs: dict[str, Value]) -> Value:
    tape = c.world.tape
    # A trace of its own would take the traced values that Julia holds for constants.
    if OPEN.call_in is not None or reliance_of(tape).stored is not None:
        raise Unsupported(f"calls {f.__name__} while Julia may hold traced values")
    arguments = _as_tree(c, tuple(args)), {name: _as_tree(c, x) for name, x in kwargs.items()}
    samples, replies = samples_of(tape, f._handle), _replies.setdefault(c.e, {})
    candidates = dict.fromkeys((*reversed(samples.used), *reversed(samples.latest)))
    found = [call for sample in candidates if (call := _call_on(sample, arguments))]
    if not found:
        raise Unsupported(f"calls {f.__name__}, which has not yet run on such arguments")
    ways, first_layout = dict[Any, Way](), None
    fewest = min(len(call.traced) for call in found)
    for call in (call for call in found if len(call.traced) == fewest):
        if (key := (call.sample, *call.traced)) not in replies:
            replies[key] = _trace(f, call)
        way, layout = _way(call, replies[key])
        first_layout = first_layout if ways else layout
        # The order of a dict's keys counts.
        if repr(layout) == repr(first_layout) and ways.setdefault(_identity(way), way) is way:
            samples.used.extend([call.sample] * (call.sample not in samples.used))
        if not way.decisions or len(ways) == _MOST_WAYS:
            break
    values = write_call(c, f.__name__, list(ways.values()), list(_types_in(first_layout)))
    return _result(c, first_layout, iter(values))
