"""The matrices and `LinearOperator`s that `scipy.sparse.linalg` iterates with.

Each goes to a host function as some arrays, and a `Form` that makes an operator of them again.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from pyjdiff._base.errors import name_of
from pyjdiff._capture.callees import with_hooks
from pyjdiff._ext.scipy.stand_ins import plain_objects
from pyjdiff._ext.scipy.traced_sparse import (
    as_traced,
    interned,
    is_matrix,
    is_traced_matrix,
    times_dense,
)
from pyjdiff._ir.program import IR
from pyjdiff._numpy.containers import holds_tracer, lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements
from pyjdiff._numpy.plain import call_without_rule
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.tape import CURRENT
from pyjdiff._trace.tracer import wrap
from pyjdiff._transforms.gradients import grad
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.solvers.callbacks import Evaluator, apply_program, trace_callback


class Form(NamedTuple):
    """That of a dense matrix, of a sparse one, or with a `program` of a `LinearOperator`."""

    arrays: int
    size: int
    is_complex: bool = False
    program: IR | None = None


class Operator(NamedTuple):
    form: Form | None
    arrays: list[Array]
    #: Of a vector, or of the columns of a matrix.
    times: Callable[[Array], Array]


def _is_function(a: Any) -> bool:
    return not is_matrix(a) and hasattr(a, "matvec")


def _on_real_vectors(f: Function, is_complex: bool, x: Array) -> Array:
    """A program takes a complex vector as its real parts and then its imaginary ones."""
    if not is_complex:
        return f(x)
    y = f(np.concatenate([x.real, x.imag]))
    return y[: len(x)] + 1j * y[len(x) :]


def _traced_function(a: Any, size: int, is_complex: bool, solver: str) -> Operator:
    def matvec(x: Array) -> Array:
        if not is_complex:
            return with_hooks(a.matvec)(x)
        y = as_array(lift_all(with_hooks(a.matvec)(x[:size] + 1j * x[size:])))
        return np.concatenate([y.real, y.imag])

    assert CURRENT.tape is not None
    sample = wrap(CURRENT.tape.read(np.ones(size * (1 + is_complex))))
    callback = trace_callback(matvec, [sample], solver)

    def times(x: Array) -> Array:
        if x.ndim == 2:
            return np.stack([times(column) for column in x.T], 1)
        return _on_real_vectors(callback, is_complex, x)

    form = Form(len(callback.shared), size, is_complex, callback.program)
    return Operator(form, callback.shared, times)


def as_operator(a: Any, size: int, is_complex: bool, solver: Function) -> Operator:
    """None stands for the identity. A shape that SciPy rejects is left to it."""
    if a is None:
        return Operator(None, [], lambda x: x)
    a = a if is_matrix(a) or _is_function(a) else as_array(a)
    if tuple(a.shape) != (size, size):
        raise NoRule("matrices of these shapes")
    if _is_function(a):
        return _traced_function(a, size, is_complex, name_of(solver))
    if not is_matrix(a):
        return Operator(Form(1, size), [a], lambda x: a @ x)
    a = as_traced(a)
    entries, rows, columns = a.entries, interned(a.rows), interned(a.columns)
    times = functools.partial(times_dense, entries, rows, columns, size)
    return Operator(Form(3, size), [entries, rows, columns], times)


@functools.lru_cache(maxsize=32)
def _pullback(program: IR) -> Function:
    def form(x: Array, weights: Array, *shared: Array) -> Array:
        return np.sum(weights * apply_program(program, x, *shared))

    return jit(grad(form))


def _restored(form: Form, arrays: Sequence[Any], dtype: Any) -> Any:
    shape = (form.size, form.size)
    if (program := form.program) is not None:
        forward = Evaluator(program, arrays, 1)

        def backward(y: Any) -> Any:
            return _pullback(program)(np.ones(len(y)), np.asarray(y, float), *arrays)

        def flat(f: Function) -> Function:
            return lambda x: _on_real_vectors(f, form.is_complex, np.ravel(x))

        return linalg.LinearOperator(shape, flat(forward), flat(backward), dtype=dtype)
    entries = arrays[0].astype(np.result_type(arrays[0], np.finfo(dtype).dtype), copy=False)
    if form.arrays == 1:
        return entries
    starts = np.append(0, np.cumsum(np.bincount(arrays[1], minlength=form.size)))
    return sparse.csr_array((entries, arrays[2], starts), shape)


def restored(forms: Sequence[Form | None], arrays: Sequence[Any], dtype: Any) -> list[Any]:
    """SciPy's operators, for vectors of `dtype`, from the plain arrays of one after another."""
    operators, start = [], 0
    for form in forms:
        stop = start + (form.arrays if form else 0)
        operators.append(form and _restored(form, arrays[start:stop], dtype))
        start = stop
    return operators


def _is_traced(value: Any) -> bool:
    if not _is_function(value):
        return is_traced_matrix(value) or holds_tracer(value)
    assert CURRENT.tape is not None
    with Region(CURRENT.tape, differentiated=False), np.errstate(all="ignore"):
        return holds_tracer(lift_all(with_hooks(value.matvec)(np.ones(value.shape[1]))))


def takes_operators(*functions: Function) -> Callable[[Function], Function]:
    """The handler takes SciPy's function and the arguments by name. It runs if any is traced."""

    def register(traced: Function) -> Function:
        def handler(f: Function, /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(f).bind(*args, **kwargs).arguments
            if not any(map(_is_traced, sorted(given.values(), key=_is_function))):
                return f(*args, **kwargs)
            try:
                return traced(f, **given)
            except NoRule as reason:
                use = f"{name_of(f)} with {reason}"
                return call_without_rule(f, use, *plain_objects((args, kwargs), use))

        for f in functions:
            implements(f, direct=True, always=True, complex=True)(functools.partial(handler, f))
        return traced

    return register
