"""`jit`: trace once for each signature and path, then run the compiled program."""

import functools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from pyjdiff._devices.arrays import device_of, placed
from pyjdiff._devices.halves import is_half, rounding_of
from pyjdiff._devices.snapshots import executable_of, place
from pyjdiff._errors import GuardFailed, check_callable, name_of
from pyjdiff._executable import Executable
from pyjdiff._intercept.callees import intercept
from pyjdiff._intercept.draws import DRAWS, DRAWS_FROM_NEW_GENERATOR, Recorder
from pyjdiff._snapshot import WRITES_BY_ANOTHER_NAME, Call, Snapshot, take_snapshot
from pyjdiff._tracing.tape import CURRENT

MAX_SIGNATURES = 64
MAX_PATHS = 16
MAX_GENERATORS = 256
#: The traced result is kept in case the first compiled run stops, unless it is larger than this.
MAX_KEPT_BYTES = 16 << 20

#: The programs for one signature, one for each path through the function, latest first.
Paths = tuple[tuple[Snapshot, Executable], ...]


def _put(cache: dict[Hashable, Any], signature: Hashable, entry: Any) -> None:
    cache.pop(signature, None)
    cache[signature] = entry
    if len(cache) > MAX_SIGNATURES:
        del cache[next(iter(cache))]


class Compiled:
    def __init__(self, f: Callable[..., Any], static_argnums: Sequence[int]) -> None:
        self.f = f
        self._static = tuple(map(operator.index, static_argnums))
        self.programs: dict[Hashable, Paths] = {}
        self._lock = threading.Lock()
        self._misses = 0
        #: By signature, the generators other than arguments that the latest traces drew from.
        self._captured: dict[Hashable, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs belong to this process, so another one traces the function again."""
        return Compiled, (self.f, self._static)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if CURRENT.tape is not None:  # the enclosing transform compiles the whole
            return intercept(self.f)(*args, **kwargs)
        static = self._static and [n % len(args) for n in self._static if abs(n + 0.5) < len(args)]
        call = Call(args, kwargs, static)
        paths = self.programs.get(call.signature, ())
        for path in paths:
            if path[0].is_stale:
                return self._trace(call, (), args, kwargs)
            try:
                result = path[0].run(path[1], call)
            except path[1].stops:
                # Python decides: it takes the other branch, or raises on the user's line.
                continue
            if path is not paths[0]:
                self._keep(call, path, paths)
            self._misses = 0
            return result
        return self._trace(call, paths, args, kwargs)

    def _trace(
        self, call: Call, paths: Paths, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        known = self._captured.get(call.signature, [])
        recorder, device = Recorder(known), device_of(args, kwargs)

        def run_in_python() -> Any:
            recorder.rewind()
            return self.f(*args, **kwargs)

        try:
            with placed(device):
                snapshot = take_snapshot(self.f, call, bool(kwargs), recorder)
                rounding = rounding_of(self.f) if any(map(is_half, call.leaves)) else None
                snapshot = place(snapshot, device, rounding)
        except GuardFailed:  # Julia and NumPy rounded to different sides of a comparison
            return run_in_python()
        outputs, snapshot.first_outputs = snapshot.first_outputs, None
        assert outputs is not None
        self._misses += 1
        if recorder.captured:
            generators = {id(generator): generator for generator in known} | recorder.captured
            with self._lock:
                _put(self._captured, call.signature, list(generators.values())[-MAX_GENERATORS:])
        reason = snapshot.unrepeatable
        # The first traces may be setting something up.
        if reason in (DRAWS, DRAWS_FROM_NEW_GENERATOR) and self._misses > 2:
            self._warn(
                f"it {reason}. Pass a numpy.random.Generator as an argument and call its methods, "
                "or pass the numbers as an array."
            )
        elif reason == WRITES_BY_ANOTHER_NAME:
            if self._misses > 2:
                self._warn(f"it {reason}. Pass a copy of that array.")
            return run_in_python()
        elif self._misses == MAX_PATHS and paths:
            self._warn(
                "its path depends on values that keep changing. Use np.where for branches, "
                "and compute what pyjdiff has no rule for outside it."
            )
        if snapshot.unrepeatable is None:
            executable = executable_of(snapshot)
            self._keep(call, (snapshot, executable), paths)
            held = (*outputs.arrays, *call.arrays) if outputs.fill else outputs.arrays
            # Untraced, CuPy would run `f`, with its own results or not at all.
            if device is None and sum(array.nbytes for array in held) > MAX_KEPT_BYTES:
                outputs = None
            del held
            try:
                return snapshot.run_as_traced(executable, call)  # to round as later calls will
            except executable.stops:
                if outputs is None:
                    return run_in_python()
        try:
            return snapshot.result(call, outputs.copies())
        except GuardFailed:  # as above, in a gradient that was left blank until now
            return run_in_python()

    def _keep(self, call: Call, path: tuple[Snapshot, Executable], paths: Paths) -> None:
        others = [other for other in paths if other is not path]
        with self._lock:
            _put(self.programs, call.signature, (path, *others[: MAX_PATHS - 1]))

    def _warn(self, reason: str) -> None:
        message = f"jit({name_of(self.f)}) is traced anew on every call, which is slow: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def jit(f: Callable[..., Any], static_argnums: int | Sequence[int] = ()) -> Callable[..., Any]:
    """`f`, compiled. `jit(grad(f))` is the fast way to a gradient.

    `f` is traced once for each signature: the structure, shapes and dtypes of its arguments, and
    the values of those in `static_argnums` and of leaves that are not numbers. That trace takes a
    snapshot of all other Python state: later changes to globals, attributes and captured arrays
    are not seen, and side effects such as `print` happen only while tracing.

    Branches on traced values are checked on every call, and each path is traced once and kept.
    Random numbers are drawn afresh on every call, the same ones as without `jit`.
    """
    check_callable(f, "jit")
    numbers = static_argnums if isinstance(static_argnums, Sequence) else [static_argnums]
    compiled = Compiled(f, numbers)

    @functools.wraps(f, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return compiled(args, kwargs)

    jitted._compiled = compiled  # type: ignore[attr-defined]
    return jitted
