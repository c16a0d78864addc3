"""The CUDA source of a bundle of groups of loops.

Addresses and constants are arguments, so groups that differ only in these share a kernel. Nothing
of a program reaches the text but sizes and strides, which `kernels.py` may make arguments too.
"""

import math
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np

from .fusion import Group
from .steps import Flag, Loop, Operand, Pointer
from .views import BOOL, Buffer, DType, Formula, View, widened

#: As in loops.cuh.
THREADS = 256

C_TYPES = {
    np.dtype(code): name
    for code, name in {
        "?": "bool", "i1": "signed char", "i2": "short", "i4": "int", "i8": "long long",
        "u1": "unsigned char", "u2": "unsigned short", "u4": "unsigned", "u8": "unsigned long long",
        "f4": "float", "f8": "double", "c8": "Complex<float>", "c16": "Complex<double>",
    }.items()
}  # fmt: skip

#: Stands for the booleans that a run sets when a check fails.
STATUS = Buffer(BOOL, (), is_private=False)


class Launch(NamedTuple):
    #: The kernel from its list of parameters on.
    text: str
    grid: tuple[int, ...]
    block: tuple[int, ...]
    #: For each pointer among the parameters, a buffer and an offset in it.
    places: list[tuple[Buffer, int]]
    #: The NumPy scalars for the parameters after those.
    numbers: list[Any]


def _literal(value: Any, dtype: DType) -> str:
    name = C_TYPES[dtype]
    if dtype.kind == "c":
        parts = (_literal(part, part.dtype) for part in (value.real, value.imag))
        return f"{name}{{{', '.join(parts)}}}"
    if dtype.kind != "f":
        return f"({name}){int(value) % 2**64}ull"
    if np.isfinite(value):
        return f"({name}){float(value)!r}"
    return f"({name}){'-' * int(value < 0)}infinity()"


def _neutral(fold: str, dtype: DType) -> str:
    if fold == "Sum" or dtype.kind == "b":
        return _literal(dtype.type(fold == "Minimum"), dtype)
    if dtype.kind in "iu":
        return _literal(np.iinfo(dtype).max if fold == "Minimum" else np.iinfo(dtype).min, dtype)
    edge = math.inf if fold == "Minimum" else -math.inf
    return _literal(dtype.type(complex(edge, edge) if dtype.kind == "c" else edge), dtype)


def _power_of_two(at_least: int, at_most: int) -> int:
    return min(1 << (max(at_least, 1) - 1).bit_length(), at_most)


def _views(loops: Sequence[Loop]) -> list[View]:
    operands = [x for loop in loops for x in (*loop.operands, loop.target)]
    views = [x.view if isinstance(x, Pointer) else x for x in operands]
    return [view for view in views if isinstance(view, View)]


class _Writer:
    """Of one group. A thread has a row, which is an index of the axes that are kept, and a lane."""

    def __init__(
        self,
        group: Group,
        stored: Container[Buffer],
        parameters: dict[tuple[Buffer, int], str],
        numbers: list[Any],
    ) -> None:
        self._group, self._stored, self._parameters = group, stored, parameters
        self._numbers = numbers
        self._views = _views(group.loops)
        self._reduced = group.reduction.axes if group.reduction else ()
        self._kept = [axis for axis in range(len(group.shape)) if axis not in self._reduced]
        self._index = "unsigned" if math.prod(group.shape) < 2**31 else "unsigned long long"
        #: The axes that have a coordinate. The others were merged into one of these.
        self._coordinates: list[int] = []
        self._registers: dict[View, str] = {}
        self._loads: list[str] = []
        self._work: list[str] = []
        self._rows = math.prod(group.shape[axis] for axis in self._kept)
        self._length = math.prod(group.shape) // self._rows
        self._lanes, self._adjacent = self._layout() if group.reduction else (1, True)
        #: How many threads a block could use.
        self.threads = _power_of_two(self._rows * self._lanes, THREADS)

    def _unravel(self, counter: str, axes: Sequence[int]) -> list[str]:
        shape, sizes = self._group.shape, dict[int, int]()
        inner = None
        for axis in reversed(axes):
            if inner is not None and all(
                view.strides[axis] == view.strides[inner] * sizes[inner] for view in self._views
            ):
                sizes[inner] *= shape[axis]
            else:
                sizes[inner := axis] = shape[axis]
        lines, below = [], 1
        for axis, size in sizes.items():
            wraps = f" % {size}" * (axis != inner)
            lines.append(f"const long long i{axis} = {counter} / {below}{wraps};")
            below *= size
        self._coordinates += sizes
        return lines

    def _distance(self, view: View) -> str:
        terms = [f"i{a} * {view.strides[a]}" for a in self._coordinates if view.strides[a]]
        return " + ".join(terms) or "0"

    def _parameter(self, buffer: Buffer, offset: int) -> str:
        return self._parameters.setdefault((buffer, offset), f"p{len(self._parameters)}")

    def _number(self, value: Any) -> str:
        """Equal values get a parameter each, or the text would depend on which are equal."""
        self._numbers.append(value)
        return f"c{len(self._numbers) - 1}"

    def _element(self, view: View) -> str:
        return f"{self._parameter(view.buffer, view.offset)}[{self._distance(view)}]"

    def _define(self, lines: list[str], dtype: DType, code: str) -> str:
        name = f"v{len(self._loads) + len(self._work)}"
        lines.append(f"const {C_TYPES[dtype]} {name} = {code};")
        return name

    def _operand(self, operand: Operand) -> str:
        if isinstance(operand, Flag):
            return self._parameter(STATUS, operand.position)
        if isinstance(operand, Pointer):
            return f"(&{self._element(operand.view)})"
        if isinstance(buffer := operand.buffer, Formula):
            if buffer.value is None:
                return f"({self._number(np.int64(operand.offset))} + {self._distance(operand)})"
            return self._number(buffer.value)
        if operand not in self._registers:
            self._registers[operand] = self._define(
                self._loads, operand.dtype, self._element(operand)
            )
        return self._registers[operand]

    def _body(self) -> list[str]:
        """Loads come first and stores last, so a value stays in its register in between."""
        stores: dict[View, str] = {}
        for number, loop in enumerate(self._group.loops):
            code = loop.code.format(*map(self._operand, loop.operands))
            if loop.target is None:
                self._work.append(f"{code};")
            elif loop.fold:
                value = f"op_cast<{C_TYPES[widened(loop.target.dtype)]}>({code})"
                self._work.append(f"a{number} = {loop.fold}()(a{number}, {value});")
            else:
                name = self._define(self._work, loop.target.dtype, code)
                stores[loop.target] = self._registers[loop.target] = name
        kept = [(view, name) for view, name in stores.items() if view.buffer in self._stored]
        return [*self._loads, *self._work, *[f"{self._element(v)} = {name};" for v, name in kept]]

    def _layout(self) -> tuple[int, bool]:
        """How many lanes a row has, and whether those are neighbours in a warp."""
        arrays = [view for view in self._views if not isinstance(view.buffer, Formula)]
        largest = max(arrays, key=lambda view: sum(map(bool, view.strides)))
        strides = [(abs(stride), axis) for axis, stride in enumerate(largest.strides) if stride]
        if not strides or min(strides)[1] in self._reduced:
            return _power_of_two(self._length // 4, THREADS), True
        most = 1 if self._rows >= 2**16 else THREADS // _power_of_two(self._rows, 16)
        return _power_of_two(self._length // 4, most), False

    def _reduction(self, threads: int, parts: int) -> list[str]:
        lanes, rows, before, after = self._lanes, self._rows, [], []
        for number, loop in enumerate(self._group.loops):
            if loop.fold and loop.target:
                name, dtype = f"a{number}", loop.target.dtype
                before.append(
                    f"{C_TYPES[widened(dtype)]} {name} = {_neutral(loop.fold, widened(dtype))};"
                )
                # The suffix keeps these from becoming arguments, which a template's cannot be.
                layout = f"{loop.fold}, {lanes}u, {1 if self._adjacent else threads // lanes}u"
                place = f"(&{self._element(loop.target)})[part * {rows}ll]"
                after.append(f"{name} = fold_lanes<{layout}>({name}, lane);")
                after.append(
                    f"if (k < {rows} && lane == 0) {place} = op_cast<{C_TYPES[dtype]}>({name});"
                )
        start = f"{self._index} r = part * {lanes} + lane"
        head = f"for ({start}; k < {rows} && r < {self._length}; r += {lanes * parts})"
        return [
            *before,
            *_braced(head, [*self._unravel("r", self._reduced), *self._body()]),
            *after,
        ]

    def write(self, threads: int, first: int) -> tuple[list[str], int]:
        """The code for blocks of `threads` from number `first` on, and how many it takes."""
        reduction, lanes, across = self._group.reduction, self._lanes, threads // self._lanes
        tiles, parts = -(-self._rows // across), reduction.parts if reduction else 1
        row, lane = (
            (f"/ {lanes}", f"% {lanes}") if self._adjacent else (f"% {across}", f"/ {across}")
        )
        tile = f"({self._index})((blockIdx.x - {first}) % {tiles})"
        lines = [f"const {self._index} k = {tile} * {across} + threadIdx.x {row};"]
        lines += self._unravel("k", self._kept)
        if reduction is None:
            return [*lines, *_braced(f"if (k < {self._rows})", self._body())], tiles
        lines.append(f"const unsigned part = (blockIdx.x - {first}) / {tiles};")
        lines.append(f"const unsigned lane = threadIdx.x {lane};")
        return [*lines, *self._reduction(threads, parts)], tiles * parts


def _braced(head: str, lines: list[str]) -> list[str]:
    return [f"{head} {{", *[f"    {line}" for line in lines], "}"]


def generate(groups: Sequence[Group], stored: Container[Buffer]) -> Launch:
    """`stored` has the buffers that are seen outside a group; the others stay in registers."""
    parameters: dict[tuple[Buffer, int], str] = {}
    numbers: list[Any] = []
    writers = [_Writer(group, stored, parameters, numbers) for group in groups]
    threads, blocks, lines = max(writer.threads for writer in writers), 0, []
    for writer in writers:
        code, count = writer.write(threads, blocks)
        lines += _braced(f"{'else ' * bool(blocks)}if (blockIdx.x < {blocks + count})", code)
        blocks += count
    listed = [f"{C_TYPES[b.dtype]} *{name}" for (b, _), name in parameters.items()]
    listed += [f"const {C_TYPES[x.dtype]} c{i}" for i, x in enumerate(numbers)]
    text = "\n".join(_braced(f"({', '.join(listed)})", lines))
    return Launch(text, (blocks,), (threads,), list(parameters), numbers)
