"""Python's own functions of many items, as code that the compiler can read."""

from collections.abc import Iterator
from typing import Any


def each(values: Any) -> Iterator[Any]:
    for value in values:  # noqa: UP028
        yield value


def smaller(best: Any, value: Any) -> Any:
    return value if best is None or value[0] < best[0] else best


def larger(best: Any, value: Any) -> Any:
    return value if best is None or value[0] > best[0] else best


def is_close(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    gap = abs(a - b)
    return bool(a == b or (gap < 1e308 and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))
