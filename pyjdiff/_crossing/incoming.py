"""Serving Julia's calls to Python. If Julia is tracing, so do we, and hand back the program."""

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from pyjdiff._bridge import messages
from pyjdiff._bridge.failures import Failures
from pyjdiff._bridge.messages import Message
from pyjdiff._control.bodies import Body, over_shared_operands, sealed
from pyjdiff._crossing.loans import OPEN, Borrower, Lender, opened
from pyjdiff._crossing.outgoing import RAISED
from pyjdiff._crossing.values import HELD, decode, encode, kind_in_python
from pyjdiff._errors import DifferentiationError, explain, name_of
from pyjdiff._intercept.callees import intercept
from pyjdiff._ir import NOTHING
from pyjdiff._serialisation import encode as encode_program
from pyjdiff._structure import flatten
from pyjdiff._tracing.session import tracing
from pyjdiff._tracing.tape import CURRENT, Node, Tape, refuse_foreign
from pyjdiff._tracing.tracer import ARRAY, Tracer, lift, node_of, wrap

#: The tapes of finished calls, by the number of the Julia trace that made each. While that is
#: open, a tracer that Python has stored must not pass for a plain value.
_lingering: dict[int, list[Tape]] = {}
#: The latest reply to a direct call, and what it points to, kept until Julia has read it.
_reply: list[Any] = []


def serve(callback: Message) -> Message:
    end_traces(callback["ended"])
    for handle in callback["release"]:
        del HELD[handle]
    f = decode(callback["callee"], refuse_foreign)
    if not callable(f):
        raise TypeError(f"{callback['callee'][-1]} is a {type(f).__name__}, not a function.")
    if callback["arguments"] is None:  # Julia only asks whether it exists
        return {}
    if callback["trace"] is None:
        with _outside_any_trace():
            result = _call(f, callback["arguments"], refuse_foreign)
            return _with_value(result, lambda _: refuse_foreign())
    lender = OPEN.lender
    if lender is not None and lender.tape is CURRENT.tape:
        try:
            return _trace(lender.tape, lender, f, callback["arguments"])
        except Exception:
            lender.tape.unrepeatable = RAISED  # Julia may catch it
            raise
    with tracing(replayed=True, arguments=()) as tape:
        reply = _trace(tape, None, f, callback["arguments"])
    tape.live = True
    _lingering.setdefault(callback["trace"], []).append(tape)
    return reply


def end_traces(numbers: list[int]) -> None:
    for number in numbers:
        for tape in _lingering.pop(number, ()):
            tape.live = False


@contextmanager
def _outside_any_trace() -> Iterator[None]:
    outer, CURRENT.tape = CURRENT.tape, None
    try:
        yield
    finally:
        CURRENT.tape = outer


def _with_value(result: Any, traced: Callable[[Tracer], Any]) -> Message:
    objects: list[Any] = []
    return {"value": encode(result, traced, objects), "keep": messages.Kept(objects)}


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


def _trace(tape: Tape, lender: Lender | None, f: Callable[..., Any], arguments: Any) -> Message:
    outputs: list[Node] = []

    def argument(number: int, value: Any, is_array: bool, is_mapped: bool) -> Any:
        return wrap(borrower.borrow(number, value, is_mapped), kind_in_python(value, is_array))

    def output(tracer: Tracer) -> Any:
        outputs.append(node := tape.detached(tape.read(node_of(tracer))))
        return ["traced", len(outputs) - 1, np.array(node.value), tracer._kind is ARRAY]

    with sealed(tape), tape.region(()) as region:
        borrower = Borrower(tape, region.bit)
        try:
            with opened(borrower=borrower):
                reply = _with_value(_call(f, arguments, argument), output)
            packed = tape.record("tuple", outputs, (), tuple(node.value for node in outputs))
            program, captures = tape.extract(region, packed)
        finally:
            # They come back as part of Julia's program. Constants are shared, so they stay.
            for id_ in range(region.start, len(tape.statements)):
                if tape.statements[id_].op not in ("input", "literal"):
                    tape.statements[id_] = NOTHING
    (program,), operands = over_shared_operands(Body(program, 0, captures, None, [], []))

    def origin(node: Node) -> list[Any]:
        if node.id in borrower.origins:
            return ["returned", borrower.origins[node.id]]
        return ["array", np.asarray(node.value)] if lender is None else lender.lend(node)

    return reply | {
        "program": encode_program(program),
        "inputs": list(map(origin, operands)),
        "unrepeatable": tape.unrepeatable,
    }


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
    return ctypes.cast(written[0], ctypes.c_void_p).value


def attach(table_address: int) -> None:
    """Exchange entry points with a Julia that calls Python unasked; see `libpython.jl`."""
    from pyjdiff._bridge import startup

    table = (ctypes.c_void_p * 3).from_address(table_address)
    startup.attach(table[0], table[1])
    table[2] = ctypes.cast(_entry_point, ctypes.c_void_p)
