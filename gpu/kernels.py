"""The generated kernels of a program and its sub-programs, which make one module.

A size in a kernel's text makes its index arithmetic cheap. But the steps of an unrolled loop may
each have other sizes, so where many texts differ only in those, the ones that differ are arguments.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .codegen import C_TYPES
from .compiling import exact_module, read_source

_HEADERS = ("scalars.cuh", "complex.cuh", "loops.cuh")
#: A literal of type int or long long, and not a part of a name or of a float.
_INTEGER = re.compile(r"(?<![\w.])(?<!\de-)(\d+(?:ll)?)(?![\w.])")
#: Up to this many texts of one form keep their sizes.
_MAX_VARIANTS = 3
_MAX_PARAMETER_BYTES = 4096


class _Shared(NamedTuple):
    text: str
    #: By the number of each text that this one serves for, the arguments that follow its own.
    sizes: dict[int, list[Any]]


def _parameter_bytes(text: str) -> int:
    """At most, with the padding that alignment may need."""
    listed = text.partition(")")[0]
    return 8 * (listed.count(",") + 1) + 16 * listed.count("const Complex<double>")


def _generalised(variants: dict[int, list[str]]) -> _Shared | None:
    """One kernel for texts that are split at their integers, if its parameters fit."""
    pieces, listed = [], ""
    sizes: dict[int, list[Any]] = {number: [] for number in variants}
    names: dict[tuple[str, ...], str] = {}
    for column in zip(*variants.values()):
        if len(set(column)) > 1 and column not in names:
            names[column] = f"n{len(names)}"
            values = [int(literal.removesuffix("ll")) for literal in column]
            is_wide = max(values) >= 2**31 or any(literal.endswith("ll") for literal in column)
            dtype = np.dtype(np.int64 if is_wide else np.int32)
            listed += f", const {C_TYPES[dtype]} {names[column]}"
            for arguments, value in zip(sizes.values(), values):
                arguments.append(dtype.type(value))
        pieces.append(names.get(column, column[0]))
    text = "".join(pieces).replace(")", f"{listed})", 1).replace("(, ", "(", 1)
    return _Shared(text, sizes) if _parameter_bytes(text) <= _MAX_PARAMETER_BYTES else None


class Kernels:
    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        #: By number, once they are compiled: the function, and the last of its arguments.
        self.functions: dict[int, tuple[Any, list[Any]]] = {}

    def number_of(self, text: str) -> int:
        """`text` is a kernel from its list of parameters on."""
        return self._numbers.setdefault(text, len(self._numbers))

    def _shared(self) -> Iterator[_Shared]:
        forms: dict[tuple[str, ...], dict[int, list[str]]] = defaultdict(dict)
        for text, number in self._numbers.items():
            pieces = _INTEGER.split(text)
            forms[tuple(pieces[::2])][number] = pieces
        for variants in forms.values():
            if len(variants) > _MAX_VARIANTS and (shared := _generalised(variants)):
                yield shared
            else:
                yield from (_Shared("".join(pieces), {n: []}) for n, pieces in variants.items())

    def source(self) -> str:
        return _source(list(self._shared()))

    def compile(self) -> None:
        if kernels := list(self._shared()):
            module = exact_module(_source(kernels))
            for position, kernel in enumerate(kernels):
                function = module.get_function(f"fused{position}")
                self.functions.update({n: (function, last) for n, last in kernel.sizes.items()})


def _source(kernels: list[_Shared]) -> str:
    texts = [f'extern "C" __global__ void fused{i}{k.text}' for i, k in enumerate(kernels)]
    return "\n".join([*map(read_source, _HEADERS), *texts])
