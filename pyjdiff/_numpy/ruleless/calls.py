"""A call with the arrays taken out of its arguments, so that it can be made on other values."""

import copy
import enum
import functools
import io
import pickle
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np

from pyjdiff._base.errors import own_name
from pyjdiff._base.libraries import IMPURE, PURE, package_of
from pyjdiff._numpy.handlers import Args, Function, Options
from pyjdiff._numpy.ruleless.forms import (
    Fixed,
    Held,
    Results,
    Slot,
    Unfit,
    filled,
    form_of,
    is_container,
    is_same,
)
from pyjdiff._trace.session import is_numeric, leaf_value
from pyjdiff._trace.tape import Node, Value, value_of
from pyjdiff._trace.tracer import ARRAY, Tracer, as_kind, kind_of, lift, node_of, wrap

WRITES = "writes into an array of floats that it is given"

#: In place of a result: the call has failed, perhaps only as its floats were read-only.
_READ_ONLY = object()
_ATOMS = (NoneType, int, float, complex, str, range, type(...), np.generic, np.dtype, enum.Enum)


@dataclass(frozen=True)
class Attribute:
    """The function that reads an attribute of an instance of `owner`."""

    owner: type
    name: str

    def __call__(self, instance: Any) -> Any:
        return getattr(instance, self.name)


@dataclass
class Made:
    """The object at `position` among those that `call` has returned for `operands`."""

    call: "Call"
    position: int
    operands: list[Value]
    value: Any
    #: The caller's arrays whose memory the real object would share, each with what it held.
    shared: list[tuple[Any, Value]]

    #: Whether guards hold the operands as they are, so that the real object serves from then on.
    is_frozen: bool = False

    @property
    def is_traced(self) -> bool:
        return not self.is_frozen and any(type(x) is Node and x.tape.live for x in self.operands)

    def arguments(self) -> tuple[Args, Options]:
        """Those of `call`, as they were. Objects are left out."""

        def leaf(form: Any) -> Any:
            return wrap(self.operands[form.position], form.kind) if type(form) is Slot else None

        return filled(self.call.form, leaf)

    def check_shared(self) -> None:
        for source, before in self.shared:
            now = leaf_value(lift(source))
            if type(now) is not type(before) or not (
                now.id == before.id if type(now) is Node else is_same(now, before)
            ):
                raise Unfit("uses an array that was written into after the object was made of it")


class MadeObject:
    """Takes the place of an object that a step has made. `objects.py` gives it its face."""

    __slots__ = ("_made",)
    _made: Made


@dataclass(frozen=True)
class _Inner:
    """The place of a `Made`: its call among the inner ones, and where its operands start."""

    call: int
    start: int
    position: int


class Outcome(Results):
    #: The operands that were written into. Their new contents are the last of the `arrays`.
    written: list[int]
    #: The operands that something still holds.
    kept: list[int]


def unbound(f: Any) -> tuple[Any, Args]:
    """A function for `f`, and the object to give it first if `f` has one."""
    owner = getattr(f, "__self__", None)
    if isinstance(f, (type, Attribute)) or isinstance(owner, (ModuleType, type, np.ufunc)):
        return f, ()
    if owner is None:
        return (f, ()) if hasattr(f, "__name__") else (type(f).__call__, (f,))
    if type(f) is MethodType:
        return f.__func__, (owner,)
    # It may be that of a base class, by `super`.
    members: Any = (vars(base).get(f.__name__) for base in type(owner).__mro__)
    found = [m for m in members if hasattr(m, "__get__") and m.__get__(owner) == f]
    return (found[0], (owner,)) if found else (f, ())


def library_of(f: Any) -> str:
    if type(f) is Attribute:
        return package_of(f.owner)
    if (own := package_of(type(f))) in ("numpy", "numba"):
        return own
    module = getattr(getattr(f, "__objclass__", f), "__module__", None)
    return str(module).partition(".")[0].lstrip("_")


def _is_impure(f: Any) -> bool:
    function = getattr(f, "__self__", None) if type(f) is not np.ufunc else f
    if type(function) is np.ufunc:  # one that takes only objects hides a Python function
        return all(set(loop) <= set("O->") for loop in function.types) and bool(function.types)
    module = str(getattr(getattr(f, "__objclass__", f), "__module__", ""))
    return own_name(f) in IMPURE or module.startswith("numpy.random")


def _global_generator() -> Any:
    return np.random.get_state.__self__  # type: ignore[attr-defined]


class _Pickler(pickle.Pickler):
    #: That of the object itself, whose code is taken to be as pure as the function that made it.
    library = ""

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if value is _global_generator():  # which a library's distributions may hold
            return _global_generator, ()
        is_code = kind is FunctionType or issubclass(kind, type)
        if is_code and library_of(value) not in PURE and library_of(value) != self.library:
            raise Unfit
        if issubclass(kind, (Tracer, MadeObject, np.random.RandomState, np.random.Generator)):
            raise Unfit
        return NotImplemented


class _WithoutCounts(_Pickler):
    def persistent_id(self, value: Any) -> Any:
        return "count" if type(value) is int else None


def pickled(value: Any, counts: bool = True) -> bytes:
    """All of a library's object or, without `counts`, all but its Python integers."""
    file = io.BytesIO()
    pickler = (_Pickler if counts else _WithoutCounts)(file)
    pickler.library = library_of(type(value))
    try:
        pickler.dump(value)
    except Exception:
        raise Unfit from None
    return file.getvalue()


#: The many steps of a loop share one copy of their object.
_shared_copy = functools.lru_cache(maxsize=4)(pickle.loads)


class Arguments:
    """The `operands` of a call, and the caller's own array or number for each."""

    def __init__(self, f: Function, name: str, args: Args, kwargs: Options) -> None:
        if _is_impure(f):
            raise Unfit
        self.operands: list[Value] = []
        #: None for the operands of a stand-in.
        self.sources: list[Any] = []
        f, owner = unbound(f)
        self.call = Call(f, name)
        self.call.form = form_of(((*owner, *args), kwargs), self._leaf)
        self.call.count = len(self.operands)

    def _leaf(self, value: Any) -> Any:
        if issubclass(type(value), MadeObject) and not value._made.is_traced:
            value = value._made.value
        call, kind = self.call, type(value := lift(value))
        if issubclass(kind, MadeObject):
            (made := value._made).check_shared()
            form = _Inner(len(call.inner), len(self.operands), made.position)
            call.inner.append(made.call)
            self.operands += made.operands
            self.sources += [None] * len(made.operands)
            return form
        if kind is Tracer or (kind is np.ndarray and is_numeric(value)):
            x = leaf_value(value)
            x = x.tape.detached(node_of(value)) if kind is Tracer else np.array(x, order="K")
            position = len(self.operands)
            call.by_columns[position] = np.asarray(value_of(x)).flags.fnc
            if x.dtype.kind not in "fc" and kind_of(value) is ARRAY and value.flags.writeable:
                call.outputs.add(position)
            self.operands.append(x)
            self.sources.append(value)
            return Slot(position, kind_of(value), x.dtype, x.shape)
        if issubclass(kind, _ATOMS) or (kind is type and package_of(value) in PURE):
            if isinstance(value, str) or (isinstance(value, int) and value in (0, 1)):
                call.options.append(value)
            return Fixed((kind, repr(value)), value)
        if is_container(value):
            return None
        is_library = package_of(kind) in PURE - {"builtins", "pyjdiff"}
        if not is_library or issubclass(kind, np.ndarray) or hasattr(kind, "__next__"):
            raise Unfit
        call.objects.append(value)
        return Held(len(call.objects) - 1)


class Call:
    def __init__(self, f: Any, name: str) -> None:
        self.f, self.name = f, name
        self.form: Any = None
        self.count = 0
        #: For each operand of its own, whether it is in Fortran's order.
        self.by_columns: dict[int, bool] = {}
        #: The arrays of integers, which it may write into.
        self.outputs: set[int] = set()
        #: Whether it needs floats that could be written, as much compiled code does for no reason.
        self.needs_writeable = False
        #: Its arguments that are text or flags.
        self.options: list[Any] = []
        self.objects: list[Any] = []
        #: The calls that make the objects that it takes, and what each call has made last.
        self.inner: list[Call] = []
        self.latest: tuple[Sequence[Any], list[Any]] | None = None
        self._pickles: tuple[bytes, ...] = ()

    @property
    def is_known_pure(self) -> bool:
        return library_of(self.f) in PURE

    @property
    def key(self) -> Hashable:
        """Calls with equal keys give the same. It holds `f` and the objects, so their ids last."""
        f = self.f if type(self.f) is Attribute else id(self.f)
        objects: Any = self._pickles or tuple(id(x) for x in self.objects)
        layout = tuple(self.by_columns.values()), tuple(self.outputs), self.needs_writeable
        return f, self.form, layout, objects, tuple(call.key for call in self.inner)

    def detached(self, shares: bool) -> "Call":
        """This call on copies of its objects, which only if it `shares` them others may have."""
        twin = copy.copy(self)
        twin._pickles = tuple(map(pickled, self.objects))
        twin.objects = list(map(_shared_copy if shares else pickle.loads, twin._pickles))
        twin.inner = [c if shares and not c.has_objects else c.detached(shares) for c in self.inner]
        twin.latest = None
        return twin

    def has_changed_objects(self) -> bool:
        """Of a detached call: whether its copies differ from fresh ones by more than counts."""
        fresh = map(pickle.loads, self._pickles)
        return any(pickled(a, False) != pickled(b, False) for a, b in zip(self.objects, fresh))

    @property
    def has_objects(self) -> bool:
        return bool(self.objects) or any(call.has_objects for call in self.inner)

    def _made(self, arrays: Sequence[Any]) -> list[Any]:
        latest = self.latest
        if latest is None or not all(map(is_same, latest[0], arrays)):
            self.latest = latest = arrays, self.run(arrays).objects
        return latest[1]

    def held(self) -> list[Any]:
        """The objects that the latest run was given."""
        return [*self.objects, *(x for call in self.inner if call.latest for x in call.latest[1])]

    def _invoke(self, arrays: Sequence[Any], given: dict[int, Any], is_writeable: bool) -> Any:
        def leaf(form: Any) -> Any:
            if type(form) is Held:
                return self.objects[form.position]
            if type(form) is _Inner:
                call = self.inner[form.call]
                return call._made(arrays[form.start : form.start + call.count])[form.position]
            position = form.position
            x = np.array(arrays[position], order="F" if self.by_columns[position] else "C")
            if form.kind is ARRAY:
                x.flags.writeable = is_writeable or position in self.outputs
                given[position] = x
            return as_kind(x, form.kind)

        args, kwargs = filled(self.form, leaf)
        try:
            return self.f(*args, **kwargs)
        except Exception:
            if is_writeable or self.outputs.issuperset(given):
                raise
        return _READ_ONLY

    def run(self, arrays: Sequence[Any]) -> Outcome:
        """On copies of `arrays`."""
        given: dict[int, Any] = {}
        result = self._invoke(arrays, given, self.needs_writeable)
        if result is _READ_ONLY:
            result = self._invoke(arrays, given, True)
            self.needs_writeable = True
        outcome = Outcome(result, {id(x): position for position, x in given.items()})
        outcome.written = [i for i, x in given.items() if not is_same(x, arrays[i])]
        if not self.outputs.issuperset(outcome.written):
            raise Unfit(WRITES)
        # A view would have to pass writes on, and one of another dtype has the bits of floats.
        if any(np.may_share_memory(x, y) for x in given.values() for y in outcome.arrays):
            raise Unfit
        if any(x is y for x in outcome.objects for y in self.held()):
            raise Unfit("may change its object")
        outcome.form = outcome.form, tuple(outcome.written)
        outcome.arrays += [given[position] for position in outcome.written]
        outcome.arrays = [np.array(x, order="K") for x in outcome.arrays]  # it may reuse a buffer
        references = {position: weakref.ref(x) for position, x in given.items()}
        del result
        given.clear()
        outcome.kept = [position for position, ref in references.items() if ref() is not None]
        return outcome
