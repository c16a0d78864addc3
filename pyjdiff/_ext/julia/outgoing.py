"""Calling Julia from Python. During a trace Julia traces too, and its program joins the tape."""

import contextlib
import functools
import itertools
import linecache
import re
import sys
from collections.abc import Callable, Sized
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, explain
from pyjdiff._base.source import describe, user_source
from pyjdiff._capture.draws import DRAWS
from pyjdiff._ext.julia.checks import add_watch, reliance_of
from pyjdiff._ext.julia.exchange import OPEN, CallOut, opened, take_news
from pyjdiff._ext.julia.samples import note_call
from pyjdiff._ext.julia.splicing import splice
from pyjdiff._ext.julia.values import (
    JuliaObject,
    decode,
    encode,
    from_juliacall,
    is_from_juliacall,
    kind_in_python,
)
from pyjdiff._ir.serialisation import decode as decode_program
from pyjdiff._runtime import calls
from pyjdiff._runtime.failures import JuliaError
from pyjdiff._runtime.messages import Reference
from pyjdiff._trace.refusals import refuse_foreign
from pyjdiff._trace.tape import CURRENT, Node, Tape, Value
from pyjdiff._trace.tracer import ARRAY, Tracer, freeze, node_of, wrap

RAISED = "catches an error from a call between Python and Julia"

#: How many pieces of source are kept, for the lines that errors show.
_KEPT_SOURCES = 1000
_sources = itertools.count(1)


def evaluate(source: str) -> Any:
    number = next(_sources)
    name = f"<julia-{number}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    linecache.cache.pop(f"<julia-{number - _KEPT_SOURCES}>", None)
    return _run_source("evaluate_in_main", source, name)


def include(path: str) -> Any:
    return _run_source("include_in_main", path)


def _run_source(how: str, *args: str) -> Any:
    calls.prepare_for_source()
    with contextlib.suppress(AttributeError, OSError, ValueError):
        sys.stdout.flush()  # so that what Julia prints comes after
    return call(["own", how], args, {})


#: Each evaluation of an anonymous function would define a new one, and compile it again.
_ANONYMOUS = re.compile(r"\s*(\w+|\([^()]*\))\s*->")
_anonymous = functools.lru_cache(maxsize=256)(evaluate)


def function_of(source: Any) -> Callable[..., Any]:
    if isinstance(source, str):
        source = source.rstrip().removesuffix(";")
        found = _anonymous(source) if _ANONYMOUS.match(source) else evaluate(source)
    else:
        found = from_juliacall(source) if is_from_juliacall(source) else source
    if type(found) is not JuliaObject:
        cause = f"pjd.julia.function needs a Julia function, not a {type(found).__name__}."
        way_out = 'Give it source such as "x -> 2x" or a name, or a function from juliacall.'
        raise TypeError(explain(cause, way_out))
    return found


def call(callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tape = CURRENT.tape
    if tape is None:
        reply = _ask(callee, args, kwargs, lambda _: refuse_foreign(), None)
        return decode(reply["value"], lambda *_: refuse_foreign())
    try:
        return _call_traced(tape, callee, args, kwargs)
    except Exception as error:
        # The user may catch it, and then the trace holds only for values that raise.
        tape.unrepeatable = RAISED
        if isinstance(error, DifferentiationError) and tape.refusal is None:
            tape.refusal = error
        raise


JuliaObject._call = call


def _ask(
    callee: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    traced: Callable[[Tracer], Any],
    call_out: CallOut | None,
    could_be_plain: Sized = (),
) -> Any:
    arguments = encode((args, kwargs), traced)
    trace = call_out and _trace_settings(call_out.tape, tentative=len(could_be_plain) > 0)
    with opened(call_out=call_out):
        reply = calls.ask("call", callee=callee, arguments=arguments, trace=trace)
    take_news(reply)
    return reply


def _trace_settings(tape: Tape, tentative: bool) -> dict[str, Any]:
    """If a `tentative` call fails it is made again, so Julia first undoes its effects."""
    return {
        "replayed": tape.replayed,
        "tentative": tentative,
        "in_body": tape.mode.body is not None and bool(tape.open_regions & tape.mapped_regions),
        "watch": next(reversed(reliance_of(tape).watches), None),
        "stored": reliance_of(tape).stored,
    }


def _call_traced(tape: Tape, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    within = OPEN.call_in if OPEN.call_in and OPEN.call_in.tape is tape else None
    call_out, could_be_plain = CallOut(tape, within), []

    def export(tracer: Tracer, reluctantly: bool = False) -> Any:
        node = node_of(tracer)
        if not (node.is_differentiated or node.is_mapped):
            # An integer may be a size or select a method, which takes a real `Int`.
            if reluctantly or (node.ndim == 0 and node.dtype.kind not in "fc"):
                return encode(freeze(tracer, "Julia"), export)
            could_be_plain.append(node)
        return call_out.export(tape.read(node), tracer._kind is ARRAY)

    try:
        reply = _ask(callee, args, kwargs, export, call_out, could_be_plain)
    except (JuliaError, DifferentiationError):
        if not could_be_plain or tape.refusal is not None:
            raise
        reply = None
    if reply is None:
        # Under jit all data is traced, and that must not fail what works without it.
        reply = _ask(callee, args, kwargs, lambda tracer: export(tracer, True), call_out)
    if reply.get("watch"):
        add_watch(tape, decode(reply["watch"], refuse_foreign))
    if reply.get("stored"):
        stored = decode(reply["stored"], refuse_foreign)
        reliance_of(tape).stored = Reference(stored._handle, stored)
    if reply.get("obstacle") and tape.unrepeatable != DRAWS:
        tape.unrepeatable = DRAWS if reply["draws"] else reply["obstacle"]
    if callee[0] == "julia":
        note_call(tape, callee[1].number, (args, kwargs), call_out.calls_python)
    inputs = [_input(call_out, origin) for origin in reply["inputs"]]
    outputs = splice(tape, decode_program(reply["program"]), inputs, set(reply["decisions"]))

    def output(position: int, value: Any, is_array: bool) -> Any:
        node = outputs[position]
        return wrap(Node(tape, node.id, value, node.regions), kind_in_python(value, is_array))

    return decode(reply["value"], output)


def _input(call_out: CallOut, origin: list[Any]) -> Value:
    match origin:
        case ["returned", id_]:
            return call_out.exported[id_]
        case ["traced", number, value, _] if call_out.within:
            return call_out.within.take_in(number, value)
        case ["array", value]:
            return np.asarray(value)
    raise DifferentiationError(
        "The Julia function uses a value that another of Julia's traces is differentiating.\n"
        f"{describe(user_source())}\nPass that value to it as an argument."
    )
