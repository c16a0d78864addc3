"""The sparse matrices of CuPy that a traced function comes across. Each use takes SciPy's copy."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from pyjdiff._base.libraries import package_of
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.lookup import get_attribute
from pyjdiff._capture.objects import operate
from pyjdiff._capture.unhooked import before_library_call
from pyjdiff._numpy.containers import map_items
from pyjdiff._trace.devices import note_device
from pyjdiff._trace.tape import CURRENT

_OPERATORS = "add sub mul truediv matmul".split()


def _is_matrix_class(cls: type) -> bool:
    """Not a subclass of the user's, whose arithmetic a copy on the host would not have."""
    module = sys.modules.get("cupyx.scipy.sparse") if package_of(cls) == "cupyx" else None
    return module is not None and issubclass(cls, (module.spmatrix, module.sparray))


def is_device_matrix(value: Any) -> bool:
    return _is_matrix_class(type(value))


def with_host_matrices(value: Any) -> Any:
    """`value`, with SciPy's matrix for each of CuPy's in its lists, tuples and dicts."""
    if type(value) in (list, tuple, dict):
        return map_items(lambda f, item: f(item), with_host_matrices, value)
    if (tape := CURRENT.tape) is None or not is_device_matrix(value):
        return value
    note_device()
    before_library_call(tape, value.get, "cupy", ())
    if tape.journal is not None:
        tape.journal.expose(value)
    return value.get()


def _operator(name: str, is_reflected: bool, matrix: Any, other: Any) -> Any:
    if CURRENT.tape is None:  # a function that was defined in a trace keeps its hooks
        return getattr(matrix, f"__{'r' * is_reflected}{name}__")(other)
    operands = with_host_matrices([matrix, other])
    return operate(name, *(operands[::-1] if is_reflected else operands))


def _method(name: str, matrix: Any, other: Any) -> Any:
    if CURRENT.tape is None:
        return getattr(matrix, name)(other)
    matrix, other = with_host_matrices([matrix, other])
    return intercept(get_attribute(matrix, name))(other)


def methods_of(cls: type) -> dict[str, Callable[..., Any]]:
    """What the user's code calls in place of the methods that take an operand."""
    if not _is_matrix_class(cls):
        return {}
    methods: dict[str, Callable[..., Any]] = {
        name: functools.partial(_method, name) for name in ("dot", "multiply")
    }
    for name in _OPERATORS:
        methods[f"__{name}__"] = functools.partial(_operator, name, False)
        methods[f"__r{name}__"] = functools.partial(_operator, name, True)
    return methods
