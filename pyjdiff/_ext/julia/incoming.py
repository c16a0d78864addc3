"""Serving Julia's calls to Python. If Julia is tracing, so do we, and hand back the program."""

import contextlib
import ctypes
import sys
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyjdiff._base.errors import DifferentiationError, name_of
from pyjdiff._base.trees import flatten
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.state.bodies import SealedScope
from pyjdiff._ext.julia.exchange import OPEN, CallIn, CallOut, lingering_tape, opened, take_news
from pyjdiff._ext.julia.outgoing import RAISED
from pyjdiff._ext.julia.values import HELD, decode, encode, kind_in_python
from pyjdiff._ir.host import serve_host
from pyjdiff._ir.nans import debug_nans
from pyjdiff._ir.serialisation import encode as encode_program
from pyjdiff._ir.special import SERVERS
from pyjdiff._runtime import messages
from pyjdiff._runtime.failures import Failures
from pyjdiff._runtime.messages import Message
from pyjdiff._trace.refusals import refuse_foreign
from pyjdiff._trace.scopes import Region, Scope
from pyjdiff._trace.session import leaves_of
from pyjdiff._trace.tape import CURRENT, Node, Tape
from pyjdiff._trace.tracer import ARRAY, Tracer, lift, node_of, wrap
from pyjdiff._transforms.control.black_boxes import outside_any_trace
from pyjdiff._transforms.control.subprograms import Body, taking

#: The latest reply to a direct call, and what it points to, kept until Julia has read it.
_reply: list[Any] = []


def serve(callback: Message) -> Message:
    take_news(callback)
    if OPEN.call_out is not None:
        OPEN.call_out.calls_python = True
    if "host" in callback or "ufunc" in callback:
        with outside_any_trace(), debug_nans(False):
            return (serve_host if "host" in callback else SERVERS[0])(callback)
    f = decode(callback["callee"], refuse_foreign)
    if not callable(f):
        raise TypeError(f"{callback['callee'][-1]} is a {type(f).__name__}, not a function.")
    if callback["arguments"] is None:  # Julia only asks whether it exists
        return {}
    settings, call_out = callback["trace"], OPEN.call_out
    if settings is None:
        with outside_any_trace():
            result = _call(f, callback["arguments"], refuse_foreign)
            return {"value": encode(result, lambda _: refuse_foreign())}
    if call_out is not None and call_out.tape is CURRENT.tape and not settings["tentative"]:
        if callback["callee"][0] == "global":  # found by its name, where no hook saw it
            call_out.tape.rely_on([_StillNamed(tuple(callback["callee"]), f)])
        return _trace_within(call_out, f, callback)
    with lingering_tape(settings["replayed"], settings["number"]) as tape:
        reply = _trace(tape, None, f, callback)
    if call_out is not None:  # its own tape has not seen what state `f` reads
        call_out.tape.rely_on([_never])
    return reply | {"unrepeatable": tape.unrepeatable if settings["replayed"] else None}


def _never() -> bool:
    return False


@dataclass(frozen=True)
class _StillNamed:
    address: tuple[str, ...]
    f: Callable[..., Any]

    def __call__(self) -> bool:
        with contextlib.suppress(AttributeError, ImportError):
            return bool(decode(self.address, refuse_foreign) == self.f)
        return False


def _trace_within(call_out: CallOut, f: Callable[..., Any], callback: Message) -> Message:
    """Trace on the tape of the Python code that called Julia, whose tracers `f` may close over."""
    try:
        with Scope().open(call_out.tape, replayed=callback["trace"]["replayed"]):
            return _trace(call_out.tape, call_out, f, callback) | {"unrepeatable": None}
    except Exception:
        call_out.tape.unrepeatable = RAISED  # Julia may catch it
        raise


def _call(f: Callable[..., Any], arguments: Any, traced: Callable[..., Any]) -> Any:
    given = decode(arguments, traced)
    leaves, structure = flatten(given)
    contents = list(map(_contents, leaves))
    result = intercept(f)(*given[0], **given[1])
    leaves_now, structure_now = flatten(given)
    if (
        structure_now != structure
        or any(a is not b for a, b in zip(leaves, leaves_now))
        or list(map(_contents, leaves)) != contents
    ):
        cause = f"{name_of(f)} writes into an argument, which is only a copy of Julia's."
        raise DifferentiationError(f"{cause}\nWork on a copy, and return it.")
    return result


def _contents(leaf: Any) -> Any:
    leaf = lift(leaf)
    if type(leaf) is Tracer:
        return node_of(leaf).id
    return leaf.tobytes() if type(leaf) is np.ndarray else None


def _trace(
    tape: Tape, call_out: CallOut | None, f: Callable[..., Any], callback: Message
) -> Message:
    outputs: list[Node] = []

    def argument(number: int, value: Any, is_array: bool) -> Any:
        return wrap(call_in.take_in(number, value), kind_in_python(value, is_array))

    def output(tracer: Tracer) -> Any:
        outputs.append(node := tape.detached(tape.read(node_of(tracer))))
        return ["traced", len(outputs) - 1, np.array(node.value), tracer._kind is ARRAY]

    call_in = CallIn(tape, 0 if call_out is None else call_out.regions)

    def is_constant(id_: int) -> bool:
        return id_ not in call_in.origins and tape.statements[id_].op in ("input", "literal")

    scope = SealedScope(tape, (f, *HELD.values()))  # Julia may pass it any callable that it holds
    with scope, Region(tape, differentiated=False) as region, ExitStack() as after:
        # The rest comes back as part of Julia's program. Later statements share the constants.
        after.callback(region.withdraw, is_constant)
        with ExitStack() as stack:
            for _ in range(max(callback["trace"]["derivatives"], call_out is None)):
                call_in.regions |= stack.enter_context(Region(tape)).bit
            stack.enter_context(opened(call_in=call_in))
            value = encode(_call(f, callback["arguments"], argument), output)
        packed = tape.record("tuple", outputs, (), tuple(node.value for node in outputs))
        program, captures = region.extract(packed)
        types = {node.id: tape.statements[node.id].type for node in captures}
    program = taking(Body(program, 0, captures, None, [], []), types)
    operands = [leaf for node in captures for leaf in leaves_of(types[node.id], node)]

    def origin(node: Node) -> list[Any]:
        if node.id in call_in.origins:
            return ["returned", call_in.origins[node.id]]
        return ["array", np.asarray(node.value)] if call_out is None else call_out.export(node)

    inputs = list(map(origin, operands))
    return {"value": value, "program": encode_program(program), "inputs": inputs}


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)  # type: ignore[untyped-decorator]
def _entry_point(text: bytes) -> int | None:
    def answer() -> tuple[bytes, list[Any]]:
        return messages.write({"result": serve(messages.read(text))})

    outcome = Failures().outcome_of(answer)
    written = outcome.get("result") or messages.write(outcome)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _reply[:] = written
    return ctypes.cast(ctypes.c_char_p(written[0]), ctypes.c_void_p).value


def attach(table_address: int) -> None:
    """Exchange entry points with a Julia that calls Python unasked; see `libpython.jl`."""
    from pyjdiff._runtime import startup

    table = (ctypes.c_void_p * 3).from_address(table_address)
    startup.attach(table[0], table[1])
    table[2] = ctypes.cast(_entry_point, ctypes.c_void_p)
