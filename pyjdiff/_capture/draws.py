"""Random draws as inputs of a compiled program: recorded while tracing, and redone for each run."""

import contextlib
import copy
import pickle
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator, RandomState, mtrand

from pyjdiff._numpy.indexing import getitem
from pyjdiff._trace.session import is_numeric
from pyjdiff._trace.tape import Tape, refuse
from pyjdiff._trace.ties import note_generator
from pyjdiff._trace.tracer import NUMPY_SCALAR, kind_of, wrap

DRAWS = "draws random numbers, or from a generator made outside it"
DRAWS_FROM_NEW_GENERATOR = "draws random numbers from a generator that it makes"

#: The generator behind the functions of `np.random`.
GLOBAL = mtrand._rand


def state_of(generator: Any) -> Any:
    if isinstance(generator, Generator):
        return generator.bit_generator.state
    return generator.get_state(legacy=False)


def set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, Generator):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


def numpys_method(generator: Any, name: str) -> Any:
    """Unbound, and not a subclass's, whose code has been traced."""
    return getattr(Generator if isinstance(generator, Generator) else RandomState, name)


def _stream(generator: Any) -> int:
    """Equal for generators that share their state."""
    return id(getattr(generator, "bit_generator", generator))


def fingerprint(generator: Any) -> bytes:
    seeds = generator.bit_generator.seed_seq if isinstance(generator, Generator) else None
    return pickle.dumps((state_of(generator), getattr(seeds, "n_children_spawned", 0)))


class Draw(NamedTuple):
    #: A position in `Draws.sources`.
    source: int
    method: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    dtype: np.dtype[Any]
    #: A position among the program's constants.
    slot: int


class Draws(NamedTuple):
    #: Each is a captured generator, or the position of one among the leaves of the arguments.
    sources: list[Any]
    draws: list[Draw]

    def generators(self, leaves: list[Any]) -> list[Any]:
        return [leaves[source] if type(source) is int else source for source in self.sources]

    def redo(self, generators: list[Any], constants: list[Any]) -> list[Any]:
        """`constants`, with new numbers in place of those that were drawn."""
        constants = constants.copy()
        for source, method, args, kwargs, dtype, slot in self.draws:
            constants[slot] = np.asarray(method(generators[source], *args, **kwargs), dtype)
        return constants


class Recorder:
    """The draws of one trace."""

    def __init__(self) -> None:
        #: For the id of each generator that stands for an argument, the position of that leaf.
        self.positions: dict[int, int] = {}
        self._stand_ins: list[Generator] = []
        #: By id, the generators that were there before the call.
        self._lasting: dict[int, Any] = {}
        self._draws: list[tuple[Any, Any, Any, Any, np.dtype[Any], int]] = []
        #: By stream: a generator, with its state before the first draw and after the latest.
        self._first: dict[int, tuple[Any, Any]] = {}
        self._expected: dict[int, tuple[Any, bytes]] = {}
        self._has_drawn = False
        self.outlasts(GLOBAL)

    def outlasts(self, generator: Any) -> None:
        """The function can reach a generator that it has not made."""
        self._lasting[id(generator)] = generator
        if _stream(generator) not in self._expected:
            self._expect(generator)

    def stand_in(self, generator: Generator, position: int) -> Generator:
        """Another object for the same stream, which tells this argument from its aliases."""
        self._stand_ins.append(alias := Generator(generator.bit_generator))
        self.positions[id(alias)] = position
        self._expect(alias)
        return alias

    def _expect(self, generator: Any) -> None:
        self._first.setdefault(_stream(generator), (generator, state_of(generator)))
        self._expected[_stream(generator)] = generator, fingerprint(generator)

    def _was_used_unseen(self, stream: int) -> bool:
        generator, expected = self._expected[stream]
        return fingerprint(generator) != expected

    def draw(self, tape: Tape, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The result of a generator's `method`, traced if it can be drawn again."""
        generator = method.__self__
        stream = _stream(generator)
        self._has_drawn = True
        if id(generator) not in self.positions and id(generator) not in self._lasting:
            tape.unrepeatable = tape.unrepeatable or DRAWS_FROM_NEW_GENERATOR
        if tape.unrepeatable is None and self._was_used_unseen(stream):
            tape.unrepeatable = DRAWS
        try:
            result = method(*args, **kwargs)
        except Exception:
            tape.unrepeatable = DRAWS
            raise
        if tape.unrepeatable is None and not is_numeric(result):
            tape.unrepeatable = DRAWS
        if tape.unrepeatable is not None:
            return result
        self._expect(generator)
        node = tape.input(np.asarray(result))
        args, kwargs = copy.deepcopy((args, kwargs))
        is_numpys = hasattr(generator, method.__name__)  # or it makes the draws of a whole loop
        unbound = numpys_method(generator, method.__name__) if is_numpys else method.__func__
        self._draws.append((generator, unbound, args, kwargs, node.dtype, node.id))
        return wrap(node, kind_of(result))

    def finish(self, tape: Tape, constants: list[int]) -> Draws | None:
        """The draws to redo, given the ids of the inputs that follow the arguments."""
        if tape.unrepeatable is None and any(map(self._was_used_unseen, self._expected)):
            tape.unrepeatable = DRAWS
        if not self._draws:
            return None
        generators = {id(draw[0]): draw[0] for draw in self._draws}
        sources = {key: number for number, key in enumerate(generators)}
        slots = {node: slot for slot, node in enumerate(constants)}
        return Draws(
            [self.positions.get(key, generator) for key, generator in generators.items()],
            [
                Draw(sources[id(generator)], method, args, kwargs, dtype, slots[node])
                for generator, method, args, kwargs, dtype, node in self._draws
            ],
        )

    def has_drawn(self) -> bool:
        return self._has_drawn or any(map(self._was_used_unseen, self._expected))

    def rewind(self) -> None:
        for generator, state in self._first.values():
            set_state(generator, state)

    @contextlib.contextmanager
    def recording(self, tape: Tape) -> Iterator[None]:
        _recorders[tape] = self
        try:
            yield
        finally:
            del _recorders[tape]


_recorders: dict[Tape, Recorder] = {}


def draw(tape: Tape, method: Any, *args: Any, **kwargs: Any) -> Any:
    """Call a generator's `method`, which writes into nothing, on plain arguments."""
    # A mapped region runs many times for one run of the program, so one draw cannot serve it.
    if tape in _recorders and not tape.open_regions & tape.mapped_regions:
        return _recorders[tape].draw(tape, method, args, kwargs)
    forbid_replay(tape)
    return method(*args, **kwargs)


def has_drawn(tape: Tape) -> bool:
    """Whether a trace under `jit` has drawn random numbers so far."""
    return tape.unrepeatable == DRAWS or _recorders[tape].has_drawn()


def can_draw_for_members(tape: Tape) -> bool:
    """Whether `vmap` alone repeats this code, so that one draw can hold a part for each run."""
    bits = sum(batch.bit for batch in tape.mode.batches)
    is_fresh = bits != 0 and (tape in _recorders or not tape.mode.batches[0].was_replayed)
    return is_fresh and bits == tape.open_regions & tape.mapped_regions


def draw_for_members(tape: Tape, method: Any, shape: tuple[int, ...], *args: Any) -> Any:
    """Each member's own part of `method(shape, *args)`, drawn for the whole batch at once."""
    note_generator(method.__self__)
    args = ((*[max(batch.size, 1) for batch in tape.mode.batches], *shape), *args)
    whole = _recorders[tape].draw(tape, method, args, {}) if tape in _recorders else method(*args)
    return getitem(whole, tuple(wrap(batch.member, NUMPY_SCALAR) for batch in tape.mode.batches))


def forbid_replay(tape: Tape) -> None:
    if tape.mode.speculative:  # its trace may be given up, but the numbers would stay drawn
        refuse(
            "A branch of cond or the body of a while_loop draws random numbers.",
            "Draw them outside, and pass them in as an array.",
        )
    if tape.replayed:
        tape.unrepeatable = DRAWS
