"""Valid `Code` as a Python function, `run(machine, arrays, resumed)`, which gives the stack's top.

The code may come from a file, so only its numbers reach the source. There `v3` is a value, `x3` an
array that is one number, `a3` any other, flat, and `m3` the same for single elements. In a vector
loop, `f3` and `s3` are the first value and the stride of an index. `c3` is a constant.
"""

import contextlib
import functools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from pyjdiff._ir.nests import ranges, scalars
from pyjdiff._ir.nests.code import LOOPS, NONE, WRITES, Code, Instruction, flattened
from pyjdiff._ir.nests.scalars import INT, NATIVE, UNBOUNDED, Bounds, DType

#: With fewer rounds than this, NumPy's calls cost more than they save.
_FEWEST_ROUNDS = 16
#: Python allows 20 loops inside each other, so what lies deeper is a function of its own.
_DEEPEST = 14
#: No counter and no position on the stack gets this far.
_FAR = 2**48


def _is_vector_loop(loop: Instruction) -> bool:
    """Its rounds are independent, but for what they pass on through one element."""
    varying, uses = {loop.result}, defaultdict(set)
    for x in loop.blocks[0]:
        if x.blocks or x.op in ("call", "reserve", "release"):
            return False
        if (x.op == "load" or x.op in WRITES) and varying.isdisjoint(x.args[x.op in WRITES :]):
            uses[x.array].add(x.op)
        if not varying.isdisjoint(x.args):
            varying.add(x.result)
    return loop.op == "each" and all(len(ops) == 1 for ops in uses.values())


class _Translator:
    def __init__(self, code: Code, finds_nans: bool) -> None:
        self._code, self._finds_nans = code, finds_nans
        self.namespace: dict[str, Any] = scalars.FUNCTIONS | ranges.FUNCTIONS
        self._lines: list[str] = []
        self._depth, self._step = 1, "-1"
        #: The lines of the blocks that lie too deep.
        self._parts: list[list[str]] = []
        self._literals: dict[int, str] = {}
        self._bounds: dict[int, Bounds] = {}
        instructions = list(flattened(code.body))
        passed = {a for x in instructions if x.op == "call" for a in x.param.arrays}
        first = len(code.inputs) + len(code.outputs)
        self._variables = {a for a, t in enumerate(code.locals, first) if not t.shape} - passed
        accesses = [x for x in instructions if x.op == "load" or x.op in WRITES]
        on_stack = tuple(dict.fromkeys(self._dtype(x) for x in accesses if x.array == NONE))
        views = "".join(f"a_{dtype.name}, m_{dtype.name}, " for dtype in on_stack)
        self._view_stack = f"[{views}capacity] = machine.views({self._constant(on_stack)})"
        #: Inside a vector loop, its values that are arrays, and those that are progressions.
        self._vectors: set[int] = set()
        self._affine: set[int] = set()

    def _line(self, text: str) -> None:
        self._lines.append(" " * self._depth + text)

    @contextlib.contextmanager
    def _under(self, head: str) -> Iterator[None]:
        self._line(head)
        self._depth, count = self._depth + 1, len(self._lines)
        yield
        if len(self._lines) == count:
            self._line("pass")
        self._depth -= 1

    def _constant(self, value: Any) -> str:
        self.namespace[name := f"c{len(self.namespace)}"] = value
        return name

    def _number(self, dtype: DType, value: Any) -> str:
        value = scalars.to_scalar(dtype, value)
        return f"({value!r})" if dtype in NATIVE and math.isfinite(value) else self._constant(value)

    def _name(self, value: int) -> str:
        return self._literals.get(value) or f"v{value:d}"

    def _range(self, value: int) -> Bounds:
        return self._bounds.get(value, UNBOUNDED)

    def _dtype(self, x: Instruction) -> DType:
        return self._code.dtypes[x.args[0] if x.op in WRITES else x.result]

    def _array(self, x: Instruction) -> str:
        return f"_{self._dtype(x).name}" if x.array == NONE else f"{x.array:d}"

    def _element(self, x: Instruction) -> str:
        if x.array in self._variables:
            return f"x{x.array:d}"
        index = x.args[x.op in WRITES :]
        return f"m{self._array(x)}[{self._name(index[0]) if index else 0}]"

    def source(self) -> str:
        code = self._code
        for a, type_ in enumerate(code.arrays):
            if a in self._variables:
                self._line(f"x{a} = {self._number(type_.dtype, 0)}")
            else:
                self._line(f"a{a} = arrays[{a}]; m{a} = machine.elements(a{a})")
        self._line(f"top, ceiling = machine.top, machine.ceiling; {self._view_stack}")
        ops = [x.op for x in code.body]
        split = ops.index("steps") if "steps" in ops else len(ops)
        with self._under("if resumed is None:"):
            self._line("first = 0")
            self._block(code.body[:split])
        if split < len(ops):
            self._steps(code.body[:split], code.body[split])
            self._block(code.body[split + 1 :])
        lines = ["def run(machine, arrays, resumed):"]
        for number, part in enumerate(self._parts):
            names = re.findall(r"\b(?:[vxfs]\d+|[am]_\w+|capacity)\b", "\n".join(part))
            shared = sorted({"top", *names})
            lines += [f" {' = '.join(shared)} = None", f" def part{number}():"]
            lines += [f"  nonlocal {', '.join(shared)}", *part]
        return "\n".join([*lines, *self._lines, " return top"])

    def _steps(self, before: Sequence[Instruction], loop: Instruction) -> None:
        """Between two rounds, the machine may take a checkpoint, or end a run from one."""
        values = [x.result for x in before if x.result != NONE and x.op not in (*LOOPS, "literal")]
        kept = ", ".join([*map(self._name, values), *[f"x{a}" for a in self._variables]])
        with self._under("else:"):
            self._line(f"(first, {kept}) = resumed")
        self._step = counter = self._counter(loop)
        with self._under(f"for {counter} in range(first, {self._name(loop.args[0])}):"):
            with self._under("if top > ceiling:"):
                self._line(f"if machine.pause(({counter}, {kept})): return top")
                self._line("top, ceiling = 0, machine.ceiling")
            self._round(loop)
        self._step = "-1"

    def _block(self, block: Sequence[Instruction]) -> None:
        for x in block:
            if x.blocks and self._depth > _DEEPEST:
                lines, depth, self._lines, self._depth = self._lines, self._depth, [], 2
                self._instruction(x)
                self._parts.append(self._lines)
                self._lines, self._depth = lines, depth
                self._line(f"part{len(self._parts) - 1}()")
            else:
                self._instruction(x)

    def _instruction(self, x: Instruction) -> None:
        op, result, args, _, param, blocks, _ = x
        name, operand = self._name(result), self._name(args[0]) if args else ""
        if op == "literal":
            self._literals[result] = self._number(self._dtype(x), param)
            if self._dtype(x) == INT:
                self._bounds[result] = int(param), int(param)
        elif op == "load":
            self._load(x)
        elif op == "store":
            self._line(f"{self._element(x)} = {operand}")
        elif op == "accumulate":
            self._accumulate(x, operand)
        elif op == "if":
            for head, block in zip((f"if {operand}:", "else:"), blocks):
                with self._under(head):
                    self._block(block)
        elif op == "check":
            self._check(x, operand)
        elif op == "call":
            self._line(f"machine.call({self._constant(param)}, arrays)")
        elif op in LOOPS:
            self._loop(x)
        elif op == "reserve":
            with self._under(f"if not 0 <= {operand} <= capacity - top:"):
                self._line(f"machine.grow(top, {operand}); {self._view_stack}")
            self._line(f"{name} = top; top += {operand}")
            self._bounds[result] = 0, _FAR
        elif op == "release":
            with self._under(f"if not 0 <= {operand} <= top:"):
                self._line(f"top = machine.refill(top, {operand}); {self._view_stack}")
            self._line(f"{name} = top = top - {operand}")
            self._bounds[result] = 0, _FAR
        else:
            dtypes, names = [self._code.dtypes[i] for i in args], list(map(self._name, args))
            ranges_ = list(map(self._range, args))
            self._bounds[result] = self._compute(x, name, dtypes, names, ranges_)

    def _check(self, x: Instruction, condition: str) -> None:
        self._line(f"if not {condition}: machine.fail({self._constant(x)}, {self._step})")

    def _load(self, x: Instruction) -> None:
        """A load that was taken out of a loop may lie outside its array. Its value is not used."""
        line = f"{self._name(x.result)} = {self._element(x)}"
        if x.array == NONE or x.array in self._variables or not x.args:
            return self._line(line)
        self._line(f"try: {line}")
        self._line(f"except IndexError: {self._name(x.result)} = m{x.array:d}[-1]")

    def _accumulate(self, x: Instruction, value: str) -> None:
        dtype, element = self._dtype(x), self._element(x)
        if dtype != INT and not self._finds_nans:
            return self._line(f"{element} {'|' if dtype.kind == 'b' else '+'}= {value}")
        self._line(f"old = {element}")
        addition = x._replace(op="add", result=x.args[0])
        self._compute(addition, "new", [dtype] * 2, ["old", value], [UNBOUNDED] * 2)
        self._line(f"{element} = new")

    def _compute(
        self, x: Instruction, name: str, dtypes: list[DType], names: list[str], given: list[Bounds]
    ) -> Bounds:
        """An elementwise primitive. NumPy computes whatever Python would not get the same."""
        dtype, operands = self._dtype(x), ", ".join(names)
        exact = f"{name} = {self._constant(scalars.on_scalars(x.op, dtypes, dtype))}({operands})"
        fast, bounds = scalars.expression(x.op, dtypes[-1], dtype, names), UNBOUNDED
        if fast is not None and x.op in scalars.MAY_RAISE:
            self._line(f"try: {name} = {fast}")
            self._line(f"except (ArithmeticError, ValueError): {exact}")
        else:
            self._line(exact if fast is None else f"{name} = {fast}")
        if dtype == INT and fast is not None:
            bounds = (-(2**64), 2**64) if dtypes[-1].kind == "f" else scalars.bounds_of(x.op, given)
            if bounds[0] < UNBOUNDED[0] or bounds[1] > UNBOUNDED[1]:
                self._line(f"if not {UNBOUNDED[0]} <= {name} <= {UNBOUNDED[1]}: {exact}")
                bounds = UNBOUNDED
        if self._finds_nans and dtype.kind in "fc":
            is_new = " and ".join([f"{name} != {name}", *[f"{n} == {n}" for n in names]])
            self._line(f"if {is_new}: {self._blame(x, name, dtypes, operands)}")
        return bounds

    def _blame(self, x: Instruction, name: str, dtypes: list[DType], operands: str) -> str:
        return f"{name} = machine.blame({self._constant((x, dtypes))}, {name}, {operands})"

    def _counter(self, loop: Instruction) -> str:
        self._bounds[loop.result] = 0, max(min(self._range(loop.args[0])[1] - 1, _FAR), 0)
        return self._name(loop.result)

    def _round(self, loop: Instruction) -> None:
        self._block(loop.blocks[0])
        if loop.array != NONE:
            flag = f"x{loop.array:d}" if loop.array in self._variables else f"m{loop.array:d}[0]"
            self._line(f"if {flag}: break")

    def _loop(self, loop: Instruction) -> None:
        count, (fewest, most) = self._name(loop.args[0]), self._range(loop.args[0])
        head = f"for {self._counter(loop)} in range({count}):"
        with contextlib.ExitStack() as otherwise:
            if most >= _FEWEST_ROUNDS and _is_vector_loop(loop):
                with self._under(f"if {count} >= {_FEWEST_ROUNDS}:"):
                    self._vector_loop(loop, count)
                if fewest >= _FEWEST_ROUNDS:
                    return
                otherwise.enter_context(self._under("else:"))
            with self._under(head):
                self._round(loop)

    def _vector_loop(self, loop: Instruction, count: str) -> None:
        self._vectors, self._affine = set(), {loop.result}
        self._line(f"f{loop.result:d}, s{loop.result:d} = 0, 1")
        written = {x.array for x in loop.blocks[0] if x.op in WRITES}
        for x in loop.blocks[0]:
            if x.op in WRITES:
                self._vector_write(x, count)
            elif not any(map(self._varies, x.args)):
                self._instruction(x)
            elif x.op == "check":
                self._check(x, f"{self._name(x.args[0])}.all()")
            elif x.op == "load" and x.array in self._variables:
                self._line(f"{self._name(x.result)} = {self._element(x)}")
            elif x.op == "load":
                values = f"read(a{self._array(x)}, {self._places(x, count)})"
                self._line(f"{self._name(x.result)} = {values}{'.copy()' * (x.array in written)}")
                self._vectors.add(x.result)
            elif not self._extends_progression(x):
                self._vector_compute(x, count)

    def _varies(self, value: int) -> bool:
        return value in self._vectors or value in self._affine

    def _whole(self, value: int, count: str) -> str:
        """The name of a value in all rounds, which is one number if it does not vary."""
        if value in self._affine and value not in self._vectors:
            self._line(f"v{value:d} = progression(f{value:d}, s{value:d}, {count})")
            self._vectors.add(value)
        return self._name(value)

    def _places(self, x: Instruction, count: str) -> str:
        if (index := x.args[-1]) not in self._affine:
            return self._name(index)
        return f"places(a{self._array(x)}, f{index:d}, s{index:d}, {count})"

    def _extends_progression(self, x: Instruction) -> bool:
        sign = {"add": "+", "subtract": "-", "multiply": "*"}.get(x.op)
        if sign is None or any(self._varies(i) and i not in self._affine for i in x.args):
            return False
        if sign == "*" and self._affine.issuperset(x.args):
            return False
        firsts = [f"f{i:d}" if i in self._affine else self._name(i) for i in x.args]
        unvarying = firsts if sign == "*" else ["0", "0"]
        strides = [f"s{i:d}" if i in self._affine else u for i, u in zip(x.args, unvarying)]
        self._line(f"f{x.result:d} = {sign.join(firsts)}; s{x.result:d} = {sign.join(strides)}")
        self._affine.add(x.result)
        return True

    def _vector_compute(self, x: Instruction, count: str) -> None:
        dtypes, name = [self._code.dtypes[i] for i in x.args], self._name(x.result)
        operands = ", ".join([self._whole(i, count) for i in x.args])
        function = self._constant(scalars.on_arrays(x.op, dtypes, self._dtype(x)))
        self._line(f"{name} = {function}({operands})")
        self._vectors.add(x.result)
        if self._finds_nans and self._dtype(x).kind in "fc":
            self._line(f"if ({name} != {name}).any(): {self._blame(x, name, dtypes, operands)}")

    def _vector_write(self, x: Instruction, count: str) -> None:
        value, dtype = self._whole(x.args[0], count), self._dtype(x)
        if x.args[1:] and self._varies(x.args[1]) and x.array not in self._variables:
            array, index = f"a{self._array(x)}", self._places(x, count)
            if x.op == "store":
                return self._line(f"{array}[{index}] = {value}")
            return self._line(f"accumulate({array}, {index}, {value})")
        scalar = self._constant(functools.partial(scalars.to_scalar, dtype))
        if x.op == "accumulate":
            self._line(f"added = {scalar}(total({self._constant(dtype)}, {value}, {count}))")
            return self._accumulate(x, "added")
        last = f"{scalar}({value}[-1])" if self._varies(x.args[0]) else value
        self._line(f"{self._element(x)} = {last}")


@functools.lru_cache(maxsize=64)
def _translated(_: int, code: Code, finds_nans: bool) -> Callable[..., int]:
    translator = _Translator(code, finds_nans)
    exec(compile(translator.source(), "<nest>", "exec"), translator.namespace)
    return translator.namespace["run"]


def translated(code: Code, finds_nans: bool = False) -> Callable[..., int]:
    """It is kept by identity, since equal code may differ in the sign of a zero."""
    return _translated(id(code), code, finds_nans)
