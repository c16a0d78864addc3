"""Rules for the compiled functions that SciPy's Python code calls, which is traced as it is.

Their names are private. One that a release lacks gets no rule, and a rule is used only where its
result is SciPy's own, so another release can only lead to a refusal.
"""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import numpy as np

from pyjdiff._base.trees import items_within
from pyjdiff._capture.callables import replaces
from pyjdiff._capture.callees import with_hooks
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.scipy.stand_ins import call_library
from pyjdiff._numpy.containers import lift_all, map_arrays, map_tracers, peek_all
from pyjdiff._numpy.dispatch import rehearsed
from pyjdiff._numpy.handlers import Function, NoRule, implements
from pyjdiff._trace.tape import CURRENT


def private(path: str) -> Any:
    """What `scipy.<path>` is, as in "interpolate._ppoly:evaluate"; or None."""
    try:
        return pkgutil.resolve_name(f"scipy.{path}")
    except (ImportError, AttributeError):
        return None


def in_python(f: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Trace SciPy's own `f`. Like a compiled function's, its results are new arrays."""
    return map_tracers(np.copy, lift_all(with_hooks(f)(*args, **kwargs)))


def _largest(x: Any) -> float:
    return float(np.max(np.abs(x), where=np.isfinite(x), initial=0))


def _agree(ours: Any, theirs: Any, arguments: Any) -> bool:
    if isinstance(theirs, (tuple, list)):
        return ours is None or all(_agree(*pair, arguments) for pair in zip(ours, theirs))
    if ours is None or np.shape(ours) != np.shape(theirs):  # `rehearsed` checks shapes
        return True
    eps = np.finfo(np.result_type(theirs, np.float32)).eps
    if np.allclose(ours, theirs, 0, eps**0.4 * _largest(theirs), equal_nan=True):
        return True
    # A result that cancels to nearly zero has the rounding errors of the arguments.
    floats = (x for x in items_within(arguments) if type(x) is np.ndarray and x.dtype.kind in "fc")
    return np.allclose(
        ours, theirs, 0, eps**0.6 * max([1.0, *map(_largest, floats)]), equal_nan=True
    )


def verified(f: Function, rule: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`rule(*args, **kwargs)`, provided that it gives what `f` gives for the plain values."""
    expected = []

    @functools.wraps(f, ("__name__", "__qualname__", "__module__"), ())
    def real(*args: Any, **kwargs: Any) -> Any:
        result = f(*map_arrays(np.array, args), **kwargs)  # a kernel may write into them
        expected.append(np.asarray(result) if "memoryview" in type(result).__name__ else result)
        return expected[-1]

    def ours(*args: Any, **kwargs: Any) -> Any:
        result, tape = rule(*args, **kwargs), CURRENT.tape
        is_known = tape is not None and not tape.mode.shapes_only
        if is_known and not _agree(peek_all(result), expected[-1], peek_all(args)):
            raise NoRule("arguments for which pyjdiff's version of it gives other values")
        return result

    return rehearsed(real, ours, args, kwargs, rounds=True)


def handles(f: Any, handler: Function, complex: bool = False) -> None:
    """A direct handler, for a function that may be missing or have no module."""
    if f is not None:
        implements(f, direct=True, complex=complex)(handler)
        replaces(f)(lambda _, f: functools.partial(call_watched, call_library, f))


def implements_verified(f: Any, complex: bool = False) -> Callable[[Function], Function]:
    def register(rule: Function) -> Function:
        handles(f, functools.wraps(rule)(functools.partial(verified, f, rule)), complex)
        return rule

    return register
