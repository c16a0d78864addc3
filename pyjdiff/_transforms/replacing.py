"""`replace` and `restore`: what traces call in place of a function that the user cannot edit."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Generator, Hashable
from types import GeneratorType, MethodType
from typing import Any, NoReturn

import numpy as np

from pyjdiff._base.errors import check_callable, explain, name_of
from pyjdiff._base.libraries import ON_DEVICES, READ_AS_ARRAYS, package_of
from pyjdiff._base.trees import flatten
from pyjdiff._capture.bypassing import watch_for
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.given import GIVEN, ON_CHANGE, RUNNING, Rules, key_of
from pyjdiff._capture.unhooked import handed_back
from pyjdiff._trace.tape import CURRENT
from pyjdiff._transforms.constant_calls import with_constant_result
from pyjdiff._transforms.gradients import stop_gradient

Function = Callable[..., Any]

#: How to get the function of a member of a class.
_FUNCTION_OF = {
    property: "fget",
    functools.cached_property: "func",
    staticmethod: "__func__",
    classmethod: "__func__",
}
#: An operator does what they do, and is no call.
_OF_OPERATORS = [
    getattr(np, name)
    for name in """
        add subtract multiply divide floor_divide remainder divmod power matmul negative positive
        less less_equal greater greater_equal equal not_equal invert bitwise_and bitwise_or
        bitwise_xor left_shift right_shift
    """.split()
]


def _running(key: Hashable, f: Function, /, *args: Any, **kwargs: Any) -> Any:
    outer, RUNNING.keys = RUNNING.keys, RUNNING.keys | {key}
    try:
        return f(*args, **kwargs)
    finally:
        RUNNING.keys = outer


def _resumed(key: Hashable, steps: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """A stand-in that is a generator runs after its call has returned."""
    sent = None
    with contextlib.closing(steps):
        while True:
            try:
                item = _running(key, steps.send, sent)
            except StopIteration as end:
                return end.value
            sent = yield item


def _in_place_of(f: Function, stand_in: Function) -> Function:
    key = key_of(f)
    target = with_constant_result(f) if stand_in is stop_gradient else stand_in

    def call(*args: Any, **kwargs: Any) -> Any:
        return intercept(target)(*args, **kwargs)

    def replaced(*args: Any, **kwargs: Any) -> Any:
        if (tape := CURRENT.tape) is None or key in RUNNING.keys:  # a library has kept this
            return intercept(f)(*args, **kwargs)
        if tape.journal is not None:  # so that what it reads is followed
            tape.journal.adopt(target)
        result = _running(key, call, *args, **kwargs)
        return _resumed(key, result) if type(result) is GeneratorType else handed_back(result)

    replaced.__name__ = replaced.__qualname__ = name_of(f)
    with contextlib.suppress(TypeError, ValueError):  # a solver may count the parameters
        vars(replaced)["__signature__"] = inspect.signature(f)
    return replaced


class Replacement:
    """What `replace` returns. As a context manager, it ends with its block."""

    def __init__(self, f: Function, stand_in: Function) -> None:
        self.function, self.stand_in, self.key = f, stand_in, key_of(f)
        self.call = _in_place_of(f, stand_in)

    def __enter__(self) -> None:
        _update(lambda x: x is not self, self)

    def __exit__(self, *_: object) -> None:
        _update(lambda x: x is not self)

    def __repr__(self) -> str:
        return f"<replacement of {name_of(self.function)}>"


class _Version(dict[Hashable, Hashable]):
    """The key of each stand-in, by that of its function."""

    #: So that no other object takes those keys.
    replacements: list[Replacement]


#: Oldest first. Of those for one function, the latest applies.
_replacements: list[Replacement] = []
_lock = threading.RLock()


def _update(is_kept: Callable[[Replacement], bool], *new: Replacement) -> None:
    with _lock:
        _replacements[:] = [*filter(is_kept, _replacements), *new]
        latest = {x.key: x for x in _replacements}
        GIVEN.update({key: x.call for key, x in latest.items()})
        for key in GIVEN.keys() - latest.keys():
            del GIVEN[key]
        version = _Version({key: key_of(x.stand_in) for key, x in latest.items()})
        version.replacements = list(latest.values())
        Rules.version = version or ()
        watch_for(x.function for x in latest.values())
        for clear in ON_CHANGE:
            clear()
    if CURRENT.tape is not None:
        Rules.watch(CURRENT.tape)


def replacements() -> list[tuple[Function, Function]]:
    """Each function that is replaced now, with its stand-in."""
    return [(x.function, x.stand_in) for x in getattr(Rules.version, "replacements", ())]


def _function_of(member: Any, transform: str) -> Function:
    names = (name for kind, name in _FUNCTION_OF.items() if isinstance(member, kind))
    f = getattr(member, name) if (name := next(names, None)) else member
    check_callable(f, transform)
    return f


def _reject(cause: str, way_out: str) -> NoReturn:
    raise ValueError(explain(cause, way_out))


def _is_method_of_arrays(f: Any) -> bool:
    home = str(getattr(f, "__qualname__", "")).rpartition(".")[0]
    module = sys.modules.get(str(getattr(f, "__module__", "")))
    cls = getattr(f, "__objclass__", None) or getattr(module, home, None)
    if cls is np.ndarray or isinstance(getattr(f, "__self__", None), np.ndarray):
        return True
    return isinstance(cls, type) and package_of(cls) in READ_AS_ARRAYS | ON_DEVICES


def replace(f: Any, stand_in: Function) -> Replacement:
    """Make every trace call `stand_in` in place of `f`, which may be inside a package.

    That lasts until `restore(f)`. In a `with` statement it lasts until the end of the block, when
    any earlier stand-in applies again. Nothing is patched, so calls outside a trace are untouched.

    >>> import statistics
    >>> with pjd.replace(statistics.stdev, lambda data: np.std(data, ddof=1)):
    ...     pjd.grad(statistics.stdev)(np.array([1.0, 2.0, 3.0]))
    array([-0.5,  0. ,  0.5])

    While the stand-in runs, `f` is the original. So the stand-in can be `custom_vjp(f)`,
    `implicit(residual, f)`, or any function with the same arguments and values. If it is
    `stop_gradient` itself, `f` gets its arguments without their gradients, in the attributes of
    objects too, and its result is a constant; it may then not write into a traced array. See
    `docs/guides/packages.md`.

    What can be replaced
    --------------------

    - A function, a static method, a ufunc, a compiled or Numba function, a class or a callable
      object: pass it by any of its names.
    - A method, special or not, for every object: pass `Class.method`. The stand-in takes `self`
      too.
    - The method of one object: pass `obj.method`. The object may not be a dataclass or a named
      tuple, since transforms copy those.
    - A class method: pass `Class.method` for that class alone. To include its subclasses, pass
      `Class.method.__func__`; the stand-in then takes `cls` too.
    - A property or a cached property: pass `Class.name`, or `Class.name.fset` for the setter. The
      stand-in takes `self`.

    A `custom_vjp` gives gradients only to its arguments. If a method reads differentiated
    attributes, pass them to the rule, as in `lambda self, t: rule(self.mass, t)`.

    Where it applies
    ----------------

    A stand-in applies under any name, decorator or `partial`, in callbacks, inside every transform
    and solver, in all threads, and on Dask's workers. A jitted function is traced again when the
    stand-ins change. A program from `trace` keeps those that it was traced with.

    - The original still runs wherever there is no trace: in a black box, or when `jit` runs a
      function uncompiled outside any `grad`.
    - A long loop that calls `f` is traced step by step, and not compiled.
    - If compiled code calls `f` on traced values, the trace is refused. Watching for that makes
      tracing slower while any stand-in is set. It misses such a call to a built-in or Cython
      function that only uses the operators of its arguments, as `abs` does.
    - pyjdiff's own rules do not call stand-ins: replacing `np.exp` changes nothing in
      `scipy.special.softmax`. Nor can you replace the operators and methods of arrays, tables,
      sparse matrices and splines that hold traced values.
    """
    f, stand_in = _function_of(f, "replace"), _function_of(stand_in, "replace")
    if key_of(f) == key_of(stand_in):
        _reject(
            f"{name_of(f)} is given as its own stand-in.",
            "To stop its gradient, write pjd.replace(f, pjd.stop_gradient).",
        )
    if any(f is ufunc for ufunc in _OF_OPERATORS) or _is_method_of_arrays(f):
        _reject(
            f"{name_of(f)} cannot be replaced: traced values have operators and methods of their "
            "own, which would not call the stand-in.",
            "Replace the function that uses it.",
        )
    owner = f.__self__ if type(f) is MethodType else f
    if flatten(owner)[1] is not None:
        _reject(
            f"A {type(owner).__name__} is a tree, and the copies that transforms make of it would "
            "have no stand-in.",
            "Replace the method of its class, with a stand-in that takes `self` first.",
        )
    _update(lambda _: True, replacement := Replacement(f, stand_in))
    return replacement


def restore(f: Any) -> None:
    """Take back every stand-in that `replace` has given to `f`.

    >>> def square(x):
    ...     return x**2
    >>> _ = pjd.replace(square, pjd.stop_gradient)
    >>> pjd.grad(square)(3.0)
    0.0
    >>> pjd.restore(square)
    >>> pjd.grad(square)(3.0)
    6.0
    """
    key = key_of(f := _function_of(f, "restore"))
    if key not in GIVEN:
        _reject(f"{name_of(f)} has no stand-in.", "Pass the function that pjd.replace was given.")
    _update(lambda x: x.key != key)
