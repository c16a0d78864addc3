"""Seeded random programs with loops, branches, calls and writes. Run it with two seeds to try many."""

import random
import sys

PREAMBLE = """
import math
import numpy as np

DATA = np.sin(np.arange(12.0) ** 2 + 0.3)

class Box:
    def __init__(self, v):
        self.v, self.w = v, 0.25

    def push(self, t):
        if t > self.v:
            self.w = math.sin(self.w + t)
            return self.w
        self.v = 0.5 * self.v + math.cos(t)
        return t

def first(values, limit):
    for k, value in enumerate(values):
        if value > limit:
            return value * (k + 1)
    return 0.5 * limit

def f(x):
    a, b, c = x[0], 0.7, 0
    u, v, m = np.sin(x * 1.7), np.cos(np.arange(6.0)), np.outer(x[:3], DATA[:6])
    box, table, log = Box(x[1]), {"p": x[2], "q": 0.15}, [0.35]
    n = 1
"""
RESULT = """
    total = a + 2 * b - c + box.v * box.w + table["p"] - table["q"] + 0.1 * n
    return total + u @ DATA[:6] + v @ DATA[6:] + np.sum(np.cos(m)) + np.sum(np.sin(np.array(log)))
"""


class Writer:
    def __init__(self, seed):
        self.rng, self.lines, self.count = random.Random(seed), [], 0
        self.indices, self.items = [], []

    def pick(self, *options):
        chosen = self.rng.choice(options)
        return chosen() if callable(chosen) else chosen

    def constant(self):
        return f"{self.rng.uniform(0.1, 0.9):.4f}"

    def index(self):
        """From 0 to 5."""
        of_values = (lambda: f"int(abs({self.number(0)}) * 3.13 + 0.017) % 6", "np.argmax(x * DATA[n % 6 : n % 6 + 6])")
        return self.pick(*self.indices * 3, lambda: str(self.rng.randrange(6)), "n % 6", *of_values)

    def vector(self):
        return self.pick("u", "v", "x", lambda: f"m[({self.index()}) % 3]")

    def number(self, depth=2):
        if depth == 0:
            plain = ("a", "b", "c", "box.v", "box.w", 'table["p"]', 'table["q"]', "log[-1]", *self.items)
            return self.pick(*plain, self.constant, lambda: f"{self.pick(*'uvx')}[{self.pick(*self.indices, '2', '-1')}]")
        x, y = (lambda: self.number(depth - 1),) * 2
        return self.pick(
            lambda: self.number(0),
            lambda: f"({x()} {self.pick(*'+-*')} {y()})",
            lambda: f"{x()} / (1.5 + {y()} ** 2)",
            lambda: f"{self.pick('math.cos', 'np.tanh')}({x()})",
            lambda: f"{self.pick('min', 'max')}({x()}, {y()} + {self.constant()})",
            lambda: f"({x()} if {self.condition(0)} else {y()})",
            lambda: f"{self.vector()}[{self.index()}]",
            lambda: f"np.sum({self.vector()}[{self.index()} :] ** 2)",
            lambda: f"first({self.vector()}, {x()} + {self.constant()})",
            lambda: f"box.push({x()} + {self.constant()})",
            lambda: f"sum(t * {self.constant()} for t in {self.vector()} if t > {self.constant()})",
        )

    def condition(self, depth=1):
        def compare():
            return f"{self.number(depth)} {self.pick('<', '>=')} {self.number(0)} - {self.constant()} + 0.50031"

        if depth == 0:
            return self.pick(compare, lambda: f"({self.pick(*self.indices, 'n')}) % 2 == 0")
        return self.pick(
            compare,
            lambda: f"{self.condition(0)} {self.pick('and', 'or', 'and not')} {self.condition(0)}",
            lambda: f"-{self.constant()} < {self.number(1)} < {self.constant()}3",
        )

    def simple(self):
        def bounded():
            return f"math.sin({self.number()} + {self.constant()})"

        target, i = self.pick("u", "v"), self.index()
        return self.pick(
            lambda: f"{self.pick(*'abc', 'box.v', 'table[' + repr(self.pick(*'pq')) + ']')} = {bounded()}",
            lambda: f"{self.pick(*'abc')} += 0.1 * {bounded()}",
            lambda: f"{target}[{i}] {self.pick('=', '+=', '*=')} {bounded()}",
            lambda: f"m[({i}) % 3, {self.index()}] = {bounded()}",
            lambda: f"k = {i}; {target}[k:] = np.sin({self.vector()}[: 6 - k] + {self.number(1)})",
            lambda: f"{target} = np.cos({self.vector()} * {self.vector()}[::-1] + {self.constant()})",
            lambda: f"{target} *= np.cos({self.vector()})",
            lambda: f"m[:, 1:] = np.tanh(m[:, :-1] + {self.vector()}[1:])",
            lambda: f"log.append({bounded()})",
            "u, v = v, u",
            "a, b = b, a",
            "v = u",
            "n += 1",
        )

    def loop(self, depth):
        self.count += 1
        i, t = f"i{self.count}", f"t{self.count}"
        head, indices, items = self.pick(
            (f"for {i} in range(6):", [i], []),
            (f"for {i} in range({self.index()}):", [i], []),
            (f"for {i} in range(5, {self.index()}, -2):", [i], []),
            (f"for {t} in {self.vector()}:", [], [t]),
            (f"for {i}, {t} in enumerate(reversed({self.vector()})):", [i], [t]),
            (f"for {i}, {t} in zip(range(4), DATA):", [i], [t]),
            (f"while {i} < 5 and ({self.condition(0)} or {i} < 2):", [i], []),
        )
        if head.startswith("while"):
            self.add(depth, f"{i} = -1")
        self.add(depth, head)
        if head.startswith("while"):
            self.add(depth + 1, f"{i} += 1")
        outer = self.indices, self.items
        self.indices, self.items = self.indices + indices, self.items + items
        self.block(depth + 1, True)
        self.indices, self.items = outer

    def add(self, depth, line):
        self.lines.append("    " * depth + line)

    def block(self, depth, may_leave):
        for _ in range(self.rng.randint(1, 4 if depth < 3 else 2)):
            chance = self.rng.random()
            if chance < 0.15 and depth < 4:
                self.loop(depth)
            elif chance < 0.35 and depth < 5:
                self.add(depth, f"if {self.condition()}:")
                self.block(depth + 1, may_leave)
                if self.rng.random() < 0.5:
                    self.add(depth, self.pick("else:", lambda: f"elif {self.condition()}:"))
                    self.block(depth + 1, may_leave)
            elif chance < 0.45 and may_leave:
                self.add(depth, f"if {self.condition()}:")
                self.add(depth + 1, self.pick("break", "continue", "continue", lambda: f"return {self.number()} + u[1] + x[4]"))
            else:
                self.add(depth, self.simple())


def random_program(seed):
    """Its source, and the function."""
    writer = Writer(seed)
    for _ in range(1 + seed % 2):
        writer.loop(1)
    source, names = PREAMBLE + "\n".join(writer.lines) + RESULT, {}
    exec(compile(source, f"<program {seed}>", "exec"), names)
    return source, names["f"]


def check(seed):
    """Returns the reasons why any of its loops was not captured."""
    from loop_checks import POINTS, assert_right, noting

    import pyjdiff as pjd
    from pyjdiff._trace.capturing import Loops

    _, f = random_program(seed)
    compiled = pjd.jit(pjd.value_and_grad(f))
    with noting(Loops.ALL) as notes:
        for x in POINTS[:2]:
            assert_right(f, x, compiled(x), 1e-5)
    with noting(Loops.ALL if seed % 4 else Loops.NONE):
        assert_right(f, POINTS[2], pjd.value_and_grad(f)(POINTS[2]), 1e-5)
    return sorted({note.reason for note in notes if note.reason})


if __name__ == "__main__":
    for seed in range(*map(int, sys.argv[1:])):
        try:
            if reasons := check(seed):
                print(seed, reasons)
        except Exception as error:
            print(seed, "FAILED", repr(error)[:300])
