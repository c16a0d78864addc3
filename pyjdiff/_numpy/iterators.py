"""NumPy's iterators over several arrays at once. Those here give elements of traced arrays."""

from typing import Any, NoReturn

import numpy as np

from pyjdiff._numpy.containers import holds_tracer, peek_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.dispatch import dispatch
from pyjdiff._numpy.handlers import Array, NoRule, implements
from pyjdiff._numpy.layouts import numbered
from pyjdiff._numpy.plain import refuse_function, run_plain
from pyjdiff._trace.tracer import lift

_TRACKING = frozenset(("multi_index", "c_index", "f_index", "zerosize_ok"))
#: They change no element that is visited, nor the order.
_WITHOUT_EFFECT = frozenset(("buffered", "refs_ok", "reduce_ok"))
#: What `nditer` tells of where it is.
_PROGRESS = frozenset(
    """
    finished has_index has_multi_index index iterindex iternext itersize multi_index ndim nop shape
    """.split()
)


class _Broadcast:
    """`np.broadcast`, most of whose users only ask for its shape."""

    def __init__(self, *args: Any) -> None:
        plain = run_plain(np.broadcast, *peek_all(args))
        self._arrays = [np.broadcast_to(as_array(x), plain.shape) for x in args]
        self.shape, self.size, self.numiter = plain.shape, plain.size, plain.numiter
        self.nd = self.ndim = plain.ndim
        self.index = 0

    def __iter__(self) -> "_Broadcast":
        return self

    def __next__(self) -> tuple[Array, ...]:
        if self.index == self.size:
            raise StopIteration
        position, self.index = np.unravel_index(self.index, self.shape), self.index + 1
        return tuple(a[position] for a in self._arrays)

    def reset(self) -> None:
        self.index = 0

    @property
    def iters(self) -> NoReturn:
        refuse_function("numpy.broadcast.iters")


implements(np.broadcast, direct=True, complex=True)(_Broadcast)


def _is_by_rows(a: Array) -> bool:
    strides = [stride for stride, size in zip(a.strides, a.shape) if size > 1]
    return strides == sorted(map(abs, strides), reverse=True)


class _Iterator:
    """`np.nditer`. NumPy's own goes over the positions of the elements."""

    __slots__ = ("_arrays", "_dtypes", "_positions", "_writable")

    def __init__(
        self,
        op: Any,
        flags: Any = None,
        op_flags: Any = None,
        op_dtypes: Any = None,
        order: Any = "K",
        casting: Any = "safe",
    ) -> None:
        if unknown := set(flags or ()) - _TRACKING - _WITHOUT_EFFECT:
            raise NoRule(f"the flag {min(unknown)!r}")
        given = list(op) if type(op) in (list, tuple) else [op]
        copies = [x if x is None else np.array(peek_all(x)) for x in given]
        with run_plain(np.nditer, copies, flags, op_flags, op_dtypes, order, casting) as plain:
            self._dtypes = plain.dtypes
            self._writable = [plain.itersize and plain[i].flags.writeable for i in range(plain.nop)]
            self._arrays = [
                np.zeros_like(made)
                if x is None
                else as_array(x)
                if holds_tracer(x)
                else np.asarray(x)
                for x, made in zip(given, plain.operands)
            ]
        if order not in ("C", "F") and not all(map(_is_by_rows, self._arrays)):
            raise NoRule("an order that follows the memory layout")
        if any(w and a.dtype != t for w, a, t in zip(self._writable, self._arrays, self._dtypes)):
            raise NoRule("a write through another dtype")
        tracked: Any = list(_TRACKING.intersection(flags or ()))
        order = "F" if order == "F" else "C"
        self._positions: Any = np.nditer(list(map(numbered, self._arrays)), tracked, order=order)

    def __getattr__(self, name: str) -> Any:
        if name not in _PROGRESS:
            if name.startswith("_") or not hasattr(np.nditer, name):
                raise AttributeError(name)
            refuse_function(f"numpy.nditer.{name}")
        return getattr(self._positions, name)

    @property
    def operands(self) -> tuple[Array, ...]:
        return tuple(map(lift, self._arrays))

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, which: Any) -> Any:
        if type(which) is slice:
            return tuple(self[i] for i in range(len(self))[which])
        a = lift(self._arrays[which])
        element = a[*np.unravel_index(self._positions[which], a.shape), ...]
        if not self._writable[which]:
            element = element.astype(self._dtypes[which], copy=False)
            element.flags.writeable = False
        return element

    def __setitem__(self, which: Any, value: Any) -> None:
        if type(which) is slice:
            refuse_function("Assigning to a slice of numpy.nditer")
        dispatch(np.copyto, (self[which], value, "unsafe"), {})

    @property
    def value(self) -> Any:
        return self[:] if len(self) > 1 else self[0]

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        next(self._positions)
        return self.value

    def reset(self) -> None:
        self._positions.reset()

    def close(self) -> None:
        self._positions.close()

    def __enter__(self) -> "_Iterator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


implements(np.nditer, direct=True, complex=True)(_Iterator)
