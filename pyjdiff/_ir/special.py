"""The parameter of the primitive `special`; `julia/solvers/special.jl` is the other side."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Ufunc:
    """A special function that an extension knows. Its name means the same in every process."""

    name: str


#: What answers Julia's questions about one: where its loops are, and what its derivatives are.
SERVERS: list[Callable[[dict[str, Any]], dict[str, Any]]] = []
