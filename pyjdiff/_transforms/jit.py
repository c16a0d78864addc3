"""`jit`: trace once for each signature and path, then run the compiled program."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from pyjdiff._base.errors import GuardFailed, TiedBranch, check_callable, name_of
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.draws import DRAWS, DRAWS_FROM_NEW_GENERATOR
from pyjdiff._capture.state.calls import reads_only
from pyjdiff._capture.state.compiled import Abandoned, CompiledScope
from pyjdiff._capture.state.guards import Check
from pyjdiff._capture.state.habits import Habits
from pyjdiff._ir.program import Statement, statements_in
from pyjdiff._numpy.plain import RAISED
from pyjdiff._runtime.progress import Task
from pyjdiff._trace.capturing import CAPTURING, Loops, capturing
from pyjdiff._trace.devices import device_of, placed
from pyjdiff._trace.refusals import is_too_long, obstacle_in_package
from pyjdiff._trace.tape import CURRENT, Tape, refuse
from pyjdiff._transforms import tables
from pyjdiff._transforms.device_snapshot import executable_of, place
from pyjdiff._transforms.float16 import is_float16, rounding_of
from pyjdiff._transforms.retracing import READS_LOG, STALE, new_signature, new_state, stopped_by
from pyjdiff._transforms.running.executable import Executable
from pyjdiff._transforms.snapshot import Call, Snapshot, take_snapshot

MAX_SIGNATURES = 64
MAX_PATHS = 16
#: Each attempt at a trace may find one more array that cannot be an input. After these, none is.
MAX_ATTEMPTS = 8
#: The most calls that run uncompiled between two tries at tracing.
MAX_PATIENCE = 64
#: The traced result is kept in case the first compiled run stops, unless it is larger than this.
MAX_KEPT_BYTES = 16 << 20


class _NoResult(Exception):
    """The trace cannot give the result of its own call."""


def _put(cache: dict[Hashable, Any], signature: Hashable, entry: Any) -> None:
    cache.pop(signature, None)
    cache[signature] = entry
    if len(cache) > MAX_SIGNATURES:
        del cache[next(iter(cache))]


class _Scope(CompiledScope):
    #: Those of its tape, which lets go of them when the trace ends.
    statements: Sequence[Statement] = ()
    _arguments = 0

    def begin(self, tape: Tape, f: Any, call: Any) -> None:
        self.statements, self._arguments = tape.statements, len(tape.statements)
        super().begin(tape, f, call)

    def length(self) -> int:
        return len(self.statements)

    def may_end_without_tracers(self, error: BaseException) -> bool:
        """A trace that is too long gets much shorter only if little of it is the arguments'."""
        if self.inputs and is_too_long(error):
            depends = [True] * self._arguments
            for statement in self.statements[self._arguments :]:
                depends.append(any(depends[arg] for arg in statement.args))
            if 10 * sum(depends) > len(depends):
                return False
        return self.can_try_without_tracers()


def _obstacle_of(snapshot: Snapshot | None, scope: CompiledScope) -> str | None:
    if snapshot is not None:
        return snapshot.unrepeatable
    if scope.abandoned is not None:
        return scope.abandoned.reason
    return "has a comparison that NumPy and the compiled program round to different sides"


@dataclass(eq=False, slots=True)
class _Path:
    """The program for one way through the function."""

    snapshot: Snapshot
    executable: Executable
    check: Check
    skipped: list[tuple[int, Hashable]]


class Compiled:
    def __init__(self, f: Callable[..., Any], static_argnums: Sequence[int]) -> None:
        self.f = f
        self._static = tuple(map(operator.index, static_argnums))
        #: For each signature, its paths, latest first.
        self.programs: dict[Hashable, tuple[_Path, ...]] = {}
        self._lock = threading.Lock()
        self._habits = Habits()
        self._tables = tables.TableArguments()
        #: How many calls in a row have found no program.
        self._misses = 0
        #: How many calls will run uncompiled before the function is traced again.
        self._patience = 0
        #: Once a guard has failed, short loops that branch are captured too.
        self._loops = Loops.LONG
        #: How many calls have traced it, and why the latest did if it was not the first.
        self.traces = 0
        self.retraced_because: str | None = None
        #: Why the latest trace gave no program, to complete "it ...".
        self._obstacle: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs belong to this process, so another one traces the function again."""
        return Compiled, (self.f, self._static)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if CURRENT.tape is not None:  # the enclosing transform compiles the whole
            return intercept(self.f)(*args, **kwargs)
        if self._tables.are_inputs:
            args, kwargs = tables.opened(args, kwargs, self._static_positions(len(args)))
        call = Call(args, kwargs, self._static and self._static_positions(len(args)))
        paths = self.programs.get(call.signature, ())
        # Why no path served: in words, or as the check that failed.
        miss: str | Check | None = None
        for path in paths:
            if path.snapshot.is_stale:
                return self._trace(call, (), STALE)
            if path.skipped and any(self._habits.is_read(log) for _, log in path.skipped):
                miss = miss or READS_LOG
                continue
            if (found := path.check(call.leaves)) is None:
                miss = miss or path.check
                continue
            try:
                result = path.snapshot.run(path.executable, call, found)
            except TiedBranch:  # only the transform itself can look beside the tie
                return self.f(*args, **kwargs)
            except path.executable.stops as error:
                # Python decides: it takes the other branch, or raises on the user's line.
                self._loops = Loops.DECIDING
                miss = miss if type(miss) is str else stopped_by(error)
                continue
            if path is not paths[0]:
                self._keep(call, path, paths)
            for holder, written in path.skipped:
                self._habits.note_missed(written, found[holder])
            self._misses = 0
            return result
        return self._trace(call, paths, miss)

    def _static_positions(self, count: int) -> list[int]:
        return [n % count for n in self._static if abs(n + 0.5) < count]

    def _reason_to_trace(self, call: Call, miss: str | Check | None) -> str | None:
        if miss is not None:
            return miss if isinstance(miss, str) else new_state(self.f, call.signature, miss)
        if self._obstacle is not None:
            return f"it {self._obstacle}, so that no program was kept"
        with self._lock:
            latest = next(reversed(self.programs), None)
        if latest is None or latest == call.signature:  # another thread has just traced it
            return None
        return new_signature(self.f, latest, call.signature)

    def _trace(self, call: Call, paths: tuple[_Path, ...], miss: str | Check | None) -> Any:
        args, kwargs = call.arguments
        if self._tables.have_new_numbers(call.leaves):
            self.f, self._tables.are_inputs = tables.closing(self.f), True
            return self(args, kwargs)
        self._misses += 1
        if self._patience and not self._habits.missed:
            self._patience -= 1
            return self.f(*args, **kwargs)
        self.traces, self.retraced_because = self.traces + 1, self._reason_to_trace(call, miss)
        device = device_of(args, kwargs)
        with Task("compiling"):
            with placed(device):
                snapshot, scope = self._snapshot(call)
                if snapshot is not None:
                    rounding = rounding_of(self.f) if any(map(is_float16, call.leaves)) else None
                    snapshot = place(snapshot, device, rounding)
            self._obstacle = _obstacle_of(snapshot, scope)
            if snapshot is not None:
                self._explain(snapshot.unrepeatable, paths, scope)
                with contextlib.suppress(_NoResult):
                    return self._first_result(
                        call, paths, snapshot, device is None and not scope.obstacle
                    )
            elif scope.abandoned is not None:
                self._explain(scope.abandoned.reason, paths, scope)
                self._patience = min(self._misses // 2 - 1, MAX_PATIENCE) if self._misses > 2 else 0
        if scope.obstacle is not None:
            refuse(
                f"{name_of(self.f)} {scope.obstacle}, and cannot be run again as it now must be.",
                "Call it without jit.",
            )
        scope.undo()
        return self.f(*args, **kwargs)

    def rehearse(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], on_attempt: Callable[[], None]
    ) -> tuple[bool, str | None]:
        """Trace a call and undo it. Gives whether the trace ended, and why it could not be kept."""
        twin, scopes = Compiled(self.f, self._static), list[_Scope]()
        twin._loops = self._loops
        twin._habits = Habits(**{name: copy.copy(x) for name, x in vars(self._habits).items()})

        def new_scope(habits: Habits) -> _Scope:
            on_attempt()
            scopes[:] = [_Scope(habits)]
            return scopes[0]

        call = Call(args, kwargs, self._static_positions(len(args)))
        try:
            with placed(device_of(args, kwargs)):
                snapshot, scope = twin._snapshot(call, new_scope)
            if snapshot and any(s.op == "host" for s in statements_in(snapshot.program)):
                Executable(snapshot.program)  # only Julia finds a gradient that has no rule
            return snapshot is not None, _obstacle_of(snapshot, scope)
        finally:
            if scopes and hasattr(scopes[0], "tape"):
                scopes[0].undo()

    def _snapshot(
        self, call: Call, new_scope: Callable[[Habits], _Scope] = _Scope
    ) -> tuple[Snapshot | None, CompiledScope]:
        """The trace, or None if the function has to run uncompiled."""
        habits, keywords = self._habits, bool(call.arguments[1])
        loops = Loops.NONE if CAPTURING.loops is Loops.NONE else max(CAPTURING.loops, self._loops)
        for attempt in itertools.count():
            if attempt == MAX_ATTEMPTS:
                habits.takes_tracers = False
            scope = new_scope(habits)
            try:
                with capturing(loops), Task("tracing", scope.length):
                    snapshot = take_snapshot(self.f, call, keywords, scope)
            except GuardFailed:  # Julia and NumPy rounded to different sides of a comparison
                if scope.abandoned is None:
                    break
            except (Exception, Abandoned) as error:
                if scope.abandoned is None:
                    if not scope.may_end_without_tracers(error):
                        raise
                    # The error may come of a tracer, where the function has always had an array.
                    habits = dataclasses.replace(habits, takes_tracers=False)
            else:
                self._habits = habits
                return snapshot, scope
            if scope.abandoned is not None and scope.abandoned.reason is not None:
                break
            scope.undo()
        return None, scope

    def _first_result(
        self, call: Call, paths: tuple[_Path, ...], snapshot: Snapshot, can_run_again: bool
    ) -> Any:
        state, outputs = snapshot.state, snapshot.first_outputs
        assert state is not None and state.first is not None and outputs is not None
        found, state.first, snapshot.first_outputs = state.first, None, None
        if snapshot.unrepeatable is None:
            executable = executable_of(snapshot)
            self._keep(call, _Path(snapshot, executable, state.check, state.skipped), paths)
            held = (*outputs.arrays, *call.arrays) if outputs.fill else outputs.arrays
            # Untraced, the device would run `f`, with its own results or not at all.
            if can_run_again and sum(array.nbytes for array in held) > MAX_KEPT_BYTES:
                outputs = None
            del held
            with contextlib.suppress(*executable.stops):  # to round as later calls will
                return snapshot.run(executable, call, found, draws=False)
        if outputs is not None:
            # A guard may fail here too, in a gradient that was left blank until now.
            with contextlib.suppress(GuardFailed):
                return snapshot.finish(call, found, state.arrays(found), outputs.copies())
        raise _NoResult

    def _explain(self, reason: str | None, paths: tuple[_Path, ...], scope: CompiledScope) -> None:
        # The first traces may be setting something up.
        is_told = reason is not None and self._misses > 2 and hasattr(scope, "tape")
        where = obstacle_in_package(scope.tape, str(reason)) if is_told else ""
        if reason in (DRAWS, DRAWS_FROM_NEW_GENERATOR) and self._misses > 2:
            self._warn(
                f"it {reason}. Pass a numpy.random.Generator as an argument and call its methods, "
                f"or pass the numbers as an array.{where}"
            )
        elif reason not in (None, RAISED) and self._misses > 2:
            self._warn(f"it {reason}. Do that outside, and pass the outcome in.{where}")
        elif self._misses == MAX_PATHS and paths:
            self._warn(
                "its path depends on values that keep changing. It was last traced because "
                f"{self.retraced_because}\n"
                "A branch needs no new trace inside a compiled loop, and pjd.explain(f, *args) "
                "says why any loop is not compiled. Elsewhere, branch with np.where or pjd.cond. "
                "Pass in state that changes as arrays."
            )

    def _keep(self, call: Call, path: _Path, paths: tuple[_Path, ...]) -> None:
        others = [other for other in paths if other is not path]
        with self._lock:
            _put(self.programs, call.signature, (path, *others[: MAX_PATHS - 1]))

    def _warn(self, reason: str) -> None:
        slow = "is traced anew or runs uncompiled on every call, which is slow"
        message = f"jit({name_of(self.f)}) {slow}: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=6)


def jit(f: Callable[..., Any], static_argnums: int | Sequence[int] = ()) -> Callable[..., Any]:
    """Return a compiled version of `f`. `jit(grad(f))` is the fast way to a gradient.

    >>> slope = pjd.jit(pjd.grad(lambda t: t**2 if t > 0 else -t))
    >>> slope(3.0), slope(-3.0)
    (6.0, -1.0)

    Put `jit` outermost: inside another transform it only calls `f`.

    `f` is traced once for each *signature*. That is the structure of the arguments; the shapes,
    strides and dtypes of their arrays; and the values of booleans, of the arguments in
    `static_argnums`, and of leaves that are not numbers. Those values must be hashable. All NumPy
    `Generator`s count as the same. `explain` says why a function was traced again.

    - A long loop is compiled as a loop, whichever way the branches inside it go.
    - Any other branch, size, mask or `int(x)` that depends on an argument is checked on every call.
      Each path is traced once. The latest 16 paths are kept, for the latest 64 signatures.
    - `print`, logging, writing a file, and appending to a container that `f` never reads happen
      only while tracing.
    - A function without a rule is called again on every call. If it is applied only to outside
      arrays, its result is kept until they are seen to change.
    - If the compiled program fails, as on an index out of range, `f` runs again in Python, where it
      raises or catches the error.
    - `f` may not write into an array, a list or a dict that is one of its arguments. If it also
      reaches that array by another name, such as a global, it runs uncompiled.

    Python state
    ------------

    A jitted function returns what `f` would return now. Each call first checks the globals,
    closures and attributes that the trace read, and afterwards makes its assignments again. It
    misses state that is read only by a finalizer, or by the `write` method of an object that was
    given to `redirect_stdout`.

    >>> class Filter:
    ...     level, decay = np.zeros(2), 0.5
    >>> @pjd.jit
    ... def advance(v):
    ...     Filter.level = Filter.decay * Filter.level + v
    ...     return Filter.level
    >>> advance(np.ones(2)), advance(np.ones(2))
    (array([1., 1.]), array([1.5, 1.5]))

    What a change costs depends on what has changed:

    - An array is read in place, so new contents cost nothing. A new shape or dtype needs a new
      trace.
    - A float or an integer needs one more trace, and is an input of the program from then on.
    - A function, a class, a string, a length or the keys of a dict need a new trace.
    - An array or a number that a library's object gives up, as in `table.y.to_numpy()`, is fetched
      on every call and then treated as above. So is a result of `functools.cache` or `os.getenv`.
    - Any other use of such an object compares all of its contents on every call, and a change needs
      a new trace. The same goes for whatever `f` hands to compiled code.
    - An array is also compared in that way, until it first changes, if `f` branches on it a hundred
      times, or if it has 1,000 elements or more and `f` factorises it or multiplies it by another
      such matrix. That work is then done only once.

    When `f` runs uncompiled
    ------------------------

    If a call cannot be checked, `f` runs as plain Python. If that goes on, a warning gives the
    reason, which is one of these:

    - `f` takes items from an outside iterator or generator, or reads a clock or a file.
    - It calls a compiled library that is not known to be pure. The known ones are NumPy, SciPy,
      pandas, xarray, CuPy, Numba, JAX, scikit-learn, statsmodels, SymPy, tqdm and the computing
      parts of the standard library. To keep another in the program, wrap the call in `custom_vjp`.
    - It reads a container that it also changes by a method such as `append` or `pop`, or compiled
      code changes something that it reads.
    - It returns text that may show a traced float, or decides anything from such text.

    The first call on a path may start `f` more than once. Its writes are undone in between, but its
    `print`s are repeated. If one path only appends to a list and a later one reads it, that call is
    refused, since entries are missing; from then on the list is kept up to date.

    Random numbers
    --------------

    A jitted function draws the same numbers as it would without `jit`, and leaves each generator in
    the same state.

    >>> dropout = pjd.jit(lambda v, rng: v * (rng.random(v.shape) < 0.5))
    >>> rng = np.random.default_rng(0)
    >>> dropout(np.ones(4), rng), dropout(np.ones(4), rng)
    (array([0., 1., 1., 1.]), array([0., 0., 0., 0.]))

    - Draws from a `Generator` among the arguments need one trace. `f` may return the generator.
    - Draws from an outside `Generator` or `RandomState`, or from `np.random.normal` and the like,
      need one trace for each generator.
    - `f` is traced on every call, with a warning, if it makes, seeds, spawns or copies a generator,
      or hands one to a library. The same holds if it draws with `out=`, shuffles a list or a plain
      array, or chooses among strings or objects.
    - With `random`, `secrets`, `os.urandom`, PyTorch or a library's own generator, `f` is traced on
      every call or runs uncompiled, with a warning.

    In the first two cases the numbers are drawn before the program runs, and put back if it has to
    take another path, so do not share that generator with another thread. A location or a scale may
    change from call to call. A change in any other parameter needs a new trace.
    """
    check_callable(f, "jit")
    numbers = static_argnums if isinstance(static_argnums, Sequence) else [static_argnums]
    compiled = Compiled(f, numbers)

    @functools.wraps(f, updated=())
    def jitted(*args: Any, **kwargs: Any) -> Any:
        return compiled(args, kwargs)

    jitted._compiled = compiled  # type: ignore[attr-defined]
    return reads_only((), jitted)
