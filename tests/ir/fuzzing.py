"""Damaged programs and messages for Julia: `python fuzzing.py FIRST_SEED COUNT`.

Each must give a result or an exception, and leave its inputs and the memory around its arrays as
they were. A seed is printed before its case, so the last line names the one that crashed.
"""

import _thread
import collections
import contextlib
import copy
import json
import math
import random
import signal
import struct
import sys
import threading
import warnings

import numpy as np

import pyjdiff as pjd
from pyjdiff._ir.program import leaf_types
from pyjdiff._ir.program import one_statement as alone_in_a_program
from pyjdiff._ir.serialisation import decode_type, encode
from pyjdiff._runtime import calls
from pyjdiff._trace.capturing import Loops, capturing

HANDLE = 2**40
MARGIN, MARK, MOST_BYTES = 256, 0xA5, 1 << 22
INTEGERS = [-(2**63), -2, -1, 0, 0, 1, 1, 2, 3, 4, 5, 7, 64, 2**31, 2**32, 2**61, 2**62, 2**63 - 1]
OTHERS = [None, True, False, 0.5, math.nan, 2**64, "", "float32", "bool", "int8", "a\0$(b)", [], {}]


def rearranging(x, i):
    y = np.concatenate([x[i], x[::-2], x.T.reshape(3, 4)]).cumsum(0)
    y[1:3, 1] = np.sort(y[0])[:2]
    np.add.at(y, i, np.split(y, [2, 4])[1])
    y[i, 0] = y[y > 0].sum()
    return np.max(y @ x.T, 0).sum() + np.fft.fft(y).real.min()


def factorising(x, i):
    a = x @ x.T + np.eye(3)
    parts = np.linalg.solve(a, x), np.linalg.cholesky(a), np.linalg.svd(x)[1], np.linalg.qr(x)[1]
    return sum(map(np.sum, (*parts, np.linalg.eigh(a)[0], np.linalg.det(a))))


def looping(x, i):
    total, rows = pjd.scan(lambda c, row: (c * row + 1, c[i]), x[0], x)
    total = pjd.cond(total[0] > 0, np.tanh, np.exp, total)
    total = pjd.while_loop(lambda s: s[0] < 2, lambda s: (s[0] + 1, s[1] * x[1]), (i[0], total))[1]
    return pjd.vmap(pjd.checkpoint(lambda row: row @ total))(x).sum() + rows.sum()


def nesting(x, i):
    u, total = np.resize(x, 20), 0.0
    for row in x:
        u[1:] += u[:-1] * row[i[1]]
        while total < row[0]:
            total += 1 + abs(u[int(total) % 3])
        total = total * np.sort(row)[1] if row[2] > 0 else np.abs(total + 1j * u[0])
    return total + u.sum()


def sample_nests():
    """Each as a program of its own."""
    args = np.random.default_rng(0).normal(size=(3, 4)), np.array([0, 2])
    with capturing(Loops.ALL):
        program = pjd.trace(pjd.value_and_grad(nesting), *args)._executable.optimised()
    nests = [s for s in program.statements if s.op in ("nest", "nest_pullback")]
    assert {s.op for s in nests} == {"nest", "nest_pullback"}
    types = [[program.statements[arg].type for arg in s.args] for s in nests]
    alone = [alone_in_a_program(s.op, t, s.type, s.params) for s, t in zip(nests, types)]
    return [json.loads(json.dumps(encode(program))) for program in alone]


def initialised(layer, shape):
    params = layer.init(np.random.default_rng(0), np.ones(shape))
    return lambda x: layer(params, x.reshape(shape))


CONVOLVE = initialised(pjd.nn.Conv2d(2, 2), (1, 1, 3, 4))
RECUR = initialised(pjd.nn.LSTM(3), (3, 2, 2))


def layered(x, i):
    pictures, (steps, _) = CONVOLVE(x), RECUR(x)
    return pictures.sum() + pjd.nn.ctc_loss(steps, np.ones((2, 1), int), [3, 2], [1, 1]).sum()


def sample_programs():
    """As Python sends them, and as Julia has expanded them."""
    args, samples = (np.random.default_rng(0).normal(size=(3, 4)), np.array([0, 2])), []
    for f in (rearranging, factorising, looping, layered):
        traced = pjd.trace(pjd.value_and_grad(f), *args)
        samples += [traced._snapshot.program, traced._executable.optimised()]
    return [json.loads(json.dumps(encode(program))) for program in samples]


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield value, key
        if isinstance(item, (dict, list)):
            yield from places(item)


def damage(rng, document):
    container, key = rng.choice(list(places(document)) or [([0], 0)])
    choice = rng.random()
    if choice < 0.1:
        del container[key]
    elif choice < 0.2 and isinstance(container, list):
        container.insert(key, copy.deepcopy(container[key]))
    else:
        is_number = type(container[key]) is int and choice < 0.9
        container[key] = copy.deepcopy(rng.choice(INTEGERS if is_number else INTEGERS + OTHERS))


def one_statement(rng, program):
    """A damaged statement on inputs, with the type that its rule gives it, so that it is run."""
    by_op = {statement[0]: statement for statement in rng.sample(program["statements"], 20)}
    op, args, params, _, _ = copy.deepcopy(rng.choice(list(by_op.values())))
    types = [copy.deepcopy(program["types"][program["statements"][arg][3]]) for arg in args]
    if rng.random() < 0.5:  # a size or a dtype changes throughout, which most rules accept
        old, new = rng.randint(1, 4), rng.choice(INTEGERS[3:])
        if rng.random() < 0.3:
            old, new = "float64", rng.choice(["float32", "complex128", "int64", "uint8", "bool"])
        for container, key in places([types, params] if rng.random() < 0.5 else types):
            container[key] = new if container[key] == old else container[key]
    else:
        damage(rng, params if params and rng.random() < 0.7 else types)
    result = calls.ask("infer", op=op, types=types, params=params)
    last = len(types)
    statements = [["input", [], [], position, 0] for position in range(last)]
    statements.append([op, list(range(last)), params, last, 0])
    return program | {"types": [*types, result], "statements": statements, "output": [last, last]}


def instructions(block):
    for instruction in block:
        yield block, instruction
        for inner in instruction[5]:
            yield from instructions(inner)


def damaged_nest(rng, program):
    """Most of these changes leave valid code, which then means something else."""
    program = copy.deepcopy(program)
    code = rng.choice([x for x in program["statements"][-1][2] if type(x) is dict][-2:])
    for _ in range(rng.randint(1, 3)):
        found, choice = list(instructions(code["body"])), rng.random()

        def any_of(*ops, found=found):
            return rng.choice([pair for pair in found if pair[1][0] in ops] or found)

        if choice < 0.25:
            any_of("literal")[1][4] = rng.choice(INTEGERS)
        elif choice < 0.4:
            block, x = any_of("check", "store", "accumulate", "call", "if")
            block.remove(x)
        elif choice < 0.5:
            any_of("for", "each")[1][0] = rng.choice(["for", "each"])
        elif choice < 0.6:
            any_of("reserve", "release")[1][0] = rng.choice(["reserve", "release"])
        elif choice < 0.7:
            any_of("load", "store", "accumulate")[1][3] = rng.randint(-1, len(code["locals"]))
        elif choice < 0.8:
            x = any_of("load", "store", "accumulate", "for", "each", "reserve", "release")[1]
            integers = [y[1] for _, y in found if y[1] >= 0 and code["dtypes"][y[1]] == "int64"]
            x[2][-1:] = [rng.choice([value for value in integers if value <= max(x[2], default=9)])]
        elif choice < 0.9:
            rng.choice(code["locals"])["shape"] = rng.choice([[], [0], [1], [2], [2**59], [2**62]])
        else:
            damage(rng, code)
    if any(MOST_BYTES < math.prod(type_["shape"]) < 2**50 for type_ in code["locals"]):
        raise MemoryError
    return program


def fenced(type_):
    size = math.prod(type_.shape) * type_.dtype.itemsize
    if size > MOST_BYTES:
        raise MemoryError
    memory = np.full(size + 2 * MARGIN, MARK, np.uint8)
    return memory, np.ndarray(type_.shape, type_.dtype, memory, MARGIN)


def load_and_run(rng, program):
    zeros = calls.ask("load", handle=HANDLE, program=program)["zeros"]
    calls.ask("print", handle=HANDLE)

    def leaves(number):
        return list(leaf_types(decode_type(program["types"][number])))

    inputs = [fenced(t) for s in program["statements"] if s[0] == "input" for t in leaves(s[3])]
    outputs = [fenced(t) for t, zero in zip(leaves(program["output"][1]), zeros) if not zero]
    for _, array in inputs:
        values = rng.choice([[1], [0, 1, 2], [0, 1, 2], [-1, 0, 3, 100, -(2**62)]])
        array[...] = np.resize(rng.sample(values, len(values)), array.shape).astype(array.dtype)
    before = [memory.copy() for memory, _ in inputs]
    addresses = [id(array) for _, array in inputs + outputs]
    try:
        calls.run(HANDLE, struct.pack(f"{len(addresses)}P", *addresses))
    finally:
        fences = [side for memory, _ in outputs for side in (memory[:MARGIN], memory[-MARGIN:])]
        unchanged = [np.array_equal(old, new) for old, (new, _) in zip(before, inputs)]
        if not all(unchanged) or any((fence != MARK).any() for fence in fences):
            sys.exit("memory was corrupted")


def garbled_text(rng, program):
    message = {"request": "load", "id": -1, "handle": HANDLE, "program": program}
    text = bytearray(json.dumps(message).encode())
    at = rng.randrange(len(text))
    pieces = [b"", b'"', b"\\", b"\\u", b"\\ud800", b"\xff\xc0", b"1e999", b"-", b"}", b"[" * 10**6]
    text[at : at + rng.choice([0, 1, 9, len(text)])] = rng.choice([*pieces, b'{"a":' * 10**5])
    connection = calls._connection
    reply = connection.runtime.call(connection._request, bytes(text), spawns=True)
    if "error" in json.loads(reply.decode(errors="replace")):
        raise ValueError


def damaged_call(rng):
    """A call of Julia's `identity`, on a value in the form that it crosses in."""
    value = ["record", ["a", "b"], [["list", [1, "s"]], ["dict", [1], [["integer", "0x1"]]]]]
    arguments = ["tuple", [["tuple", [value]], ["record", [], []]]]
    damage(rng, arguments)
    callee = pjd.julia.function("identity")
    calls.ask("call", callee=["julia", callee._handle], arguments=arguments, trace=None)


def case(seed, samples, nests):
    rng = random.Random(seed)
    program = rng.choice(samples)
    if seed % 20 == 0:
        garbled_text(rng, program)
    elif seed % 20 == 1:
        damaged_call(rng)
    elif seed % 20 >= 17:
        load_and_run(rng, damaged_nest(rng, rng.choice(nests)))
    elif seed % 20 < 6:
        damage(rng, program := copy.deepcopy(program))
        load_and_run(rng, program)
    else:
        load_and_run(rng, one_statement(rng, program))


def main(first, count):
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGINT, signal.default_int_handler)
    samples, nests, outcomes = sample_programs(), sample_nests(), collections.Counter()
    for seed in range(first, first + count):
        print(seed, flush=True)
        with contextlib.suppress(KeyboardInterrupt):  # a damaged loop may never end
            (timer := threading.Timer(2, _thread.interrupt_main)).start()
            try:
                case(seed, samples, nests)
                outcomes["ran"] += 1
            except Exception:
                outcomes["refused"] += 1
            timer.cancel()
    print(outcomes["ran"], outcomes["refused"], pjd.grad(lambda x: x * x)(3.0))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
