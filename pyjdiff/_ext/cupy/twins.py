"""Which function of NumPy or SciPy one of CuPy's imitates, and how to call it to mean the same.

The twin has the same name in the module of the same name. Arguments are matched by the two
signatures. What no signature shows is in `DIFFERENCES`, which follows the source of CuPy 14.2.
"""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._trace.tape import refuse

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

_OF_NUMPY = ("", ".linalg", ".fft", ".lib.stride_tricks", ".polynomial.polynomial")
_OF_SCIPY = """
    special linalg fft fftpack signal signal.windows ndimage stats interpolate spatial
    spatial.distance sparse sparse.linalg sparse.csgraph
""".split()
MODULES = {f"cupy{name}": f"numpy{name}" for name in _OF_NUMPY}
MODULES |= {f"cupyx.scipy.{name}": f"scipy.{name}" for name in _OF_SCIPY}

#: Options that say how to compute, and not what.
_HINTS = frozenset(("blocking", "plan", "block_params", "float64_coords"))
#: Defaults of these types are values. Any other, and None, stands for "not given".
_LITERALS = (bool, int, float, str, tuple)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Difference(NamedTuple):
    what: str
    way_out: str
    #: Whether it matters for a call with these arguments, by CuPy's names.
    matters: Callable[[Mapping[str, Any]], bool] = lambda _: True


def _rank(x: Any) -> int:
    return x.ndim if hasattr(x, "ndim") else 1 + _rank(x[0]) if type(x) is list and x else 0


_STATE = "lays out a filter's state otherwise", "Take the filter and its state from scipy.signal."
_FLATTENS = Difference(
    "flattens an argument of several axes",
    "Call .ravel() on it.",
    lambda given: any(_rank(x) > 1 for x in given.values()),
)
_DRAWS = Difference("draws other random numbers", "Make the matrix outside the function.")
DIFFERENCES = {
    "signal.lfilter": Difference(*_STATE, lambda given: given.get("zi") is not None),
    "signal.sosfilt": Difference(*_STATE, lambda given: given.get("zi") is not None),
    **{f"signal.{name}": Difference(*_STATE) for name in ("lfiltic", "lfilter_zi", "sosfilt_zi")},
    "signal.hilbert2": Difference("keeps the Nyquist frequency", "Use scipy.signal.hilbert2."),
    **{f"linalg.{name}": _FLATTENS for name in ("circulant", "hankel", "toeplitz")},
    "linalg.solve_triangular": Difference(
        "takes this `b` for a stack of vectors",
        "Pass b[..., None].",
        lambda given: _rank(given["b"]) + 1 == _rank(given["a"]) > 2,
    ),
    **{f"sparse.{name}": _DRAWS for name in ("rand", "random", "random_array")},
    "sparse.linalg.lsqr": Difference("is a direct solver", "Use spsolve."),
    "sparse.linalg.spilu": Difference(
        "has another algorithm for fill_factor=1",
        "Leave fill_factor out.",
        lambda given: given.get("fill_factor") == 1,
    ),
}
#: CuPy's own runs, since it takes no array and its answer is another.
_ITS_OWN = frozenset(("cupyx.scipy.fft.next_fast_len",))


class Twin(NamedTuple):
    function: Any
    #: The dotted name of CuPy's.
    name: str


@functools.cache
def _names_in(module: str) -> dict[int, list[str]]:
    names: dict[int, list[str]] = {}
    for name, member in vars(sys.modules[module]).items():
        if not name.startswith("_"):
            names.setdefault(id(member), []).append(name)
    return names


def twin_of(f: Any) -> Twin | None:
    owner = getattr(f, "__self__", None)
    if isinstance(owner, sys.modules["cupy"].ufunc):
        twin = twin_of(owner)
        method = twin and getattr(twin.function, f.__name__, None)
        return Twin(method, f"{twin.name}.{f.__name__}") if twin and method else None
    if f is getattr(sys.modules.get("cupyx"), "scatter_add", None):
        return Twin(np.add.at, "cupy.add.at")
    for module, original in MODULES.items():
        for name in _names_in(module).get(id(f), ()) if module in sys.modules else ():
            function = getattr(importlib.import_module(original), name, None)
            if callable(function) and f"{module}.{name}" not in _ITS_OWN:
                return Twin(function, f"{module}.{name}")
    return None


@functools.lru_cache(maxsize=1024)
def _signature(f: Any) -> inspect.Signature | None:
    """None unless it names its positional parameters."""
    try:
        signature = inspect.signature(f)
    except (TypeError, ValueError):
        return None
    is_open = any(p.kind is p.VAR_POSITIONAL for p in signature.parameters.values())
    return None if is_open else signature


def _refuse(twin: Twin, what: str, way_out: str) -> NoReturn:
    library = "SciPy" if twin.name.startswith("cupyx") else "NumPy"
    refuse(f"{twin.name} is traced as {library}'s function, but {what}.", way_out)


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) in _LITERALS and type(b) in _LITERALS and a == b)


def _partners(cupys: inspect.Signature, twins: inspect.Signature) -> dict[str, Parameter]:
    """For CuPy's parameters, the twin's: of the same name or, if required, in the same place."""
    partners = {
        own.name: other
        for own, other in zip(cupys.parameters.values(), twins.parameters.values())
        if own.default is own.empty and other.name not in cupys.parameters
    }
    partners |= {name: p for name, p in twins.parameters.items() if name in cupys.parameters}
    return {name: p for name, p in partners.items() if p.kind not in _VARIADIC}


def translated(f: Any, twin: Twin, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The arguments for `twin`. A call that CuPy's `f` would not take is left for it to judge."""
    kwargs = {name: x for name, x in kwargs.items() if name not in _HINTS}
    cupys, twins = _signature(f), _signature(twin.function)
    try:
        given = None if cupys is None else cupys.bind(*args, **kwargs).arguments
    except TypeError:
        given = None
    difference = DIFFERENCES.get(twin.name.removeprefix("cupyx.scipy."))
    if difference and given is not None and difference.matters(given):
        _refuse(twin, f"CuPy's {difference.what}", difference.way_out)
    if cupys is None or twins is None or given is None:
        return args, kwargs
    partners, places = _partners(cupys, twins), list(twins.parameters)
    positional, named = list[Any](), dict[str, Any]()
    for place, (name, own) in enumerate(cupys.parameters.items()):
        value, other = given.get(name, own.default), partners.get(name)
        if own.kind is own.VAR_KEYWORD:
            named |= given.get(name, {})
        elif other is None:
            if name not in _HINTS and not _is_same(value, own.default):
                _refuse(twin, f"only CuPy's has the option `{name}`", "Leave that option out.")
        elif _is_needed(own, other, value, name in given):
            goes_by_place = place < len(args) or other.kind is other.POSITIONAL_ONLY
            is_next = places.index(other.name) == len(positional)
            if goes_by_place and is_next and other.kind is not other.KEYWORD_ONLY:
                positional.append(value)
            else:
                named[other.name] = value
    return tuple(positional), named


def _is_needed(own: Parameter, other: Parameter, value: Any, is_given: bool) -> bool:
    """Whether to pass `value`, which is the default of CuPy's parameter unless `is_given`."""
    if is_given:
        means_absent = value is None and own.default is None
        return not means_absent or other.default is None or other.default is other.empty
    are_values = type(value) in _LITERALS and (
        other.default is None or type(other.default) in _LITERALS
    )
    return (are_values and not _is_same(value, other.default)) or other.default is other.empty
