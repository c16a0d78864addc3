"""Python's own functions of many items, as code that the compiler can read."""

from collections.abc import Iterator
from typing import Any

from pyjdiff._transforms.gradients import stop_gradient


def each(values: Any) -> Iterator[Any]:
    for value in values:  # noqa: UP028
        yield value


def mapped(f: Any, rows: Any) -> Iterator[Any]:
    for row in rows:
        yield f(*row)


def filtered(f: Any, values: Any) -> Iterator[Any]:
    for value in values:
        if value if f is None else f(value):
            yield value


def index(values: Any, number: Any) -> int:
    """Python finds an item by its identity first, so being equal to it is no tie."""
    for position, value in enumerate(values):
        if isinstance(value, (list, tuple)):
            break
        if stop_gradient(value) == stop_gradient(number):
            return position
    raise ValueError


def insert(values: Any, position: int, value: Any) -> None:
    count = len(values)
    position = max(position + count, 0) if position < 0 else min(position, count)
    values.append(value)
    for i in range(count, position, -1):
        values[i] = values[i - 1]
    values[position] = value


def smaller(best: Any, value: Any) -> Any:
    return value if best is None or value[0] < best[0] else best


def larger(best: Any, value: Any) -> Any:
    return value if best is None or value[0] > best[0] else best


def is_close(a: Any, b: Any, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> bool:
    gap = abs(a - b)
    return bool(a == b or (gap < 1e308 and gap <= max(rel_tol * max(abs(a), abs(b)), abs_tol)))
