"""What must still hold in Julia for a trace that has called it to be run again."""

import weakref
from dataclasses import dataclass, field

from pyjdiff._ext.julia.values import JuliaObject
from pyjdiff._runtime import calls
from pyjdiff._runtime.messages import Reference
from pyjdiff._trace.tape import Tape


@dataclass(eq=False)
class Reliance:
    """What one trace relies on. As a check, it is that no function has been defined since."""

    generation: int = 0
    #: Julia's copies of the state that the calls have read. Later calls add to the last one.
    watches: list[Reference] = field(default_factory=list)
    #: Julia's note of where the calls have stored traced values, once one has.
    stored: Reference | None = None

    def __call__(self) -> bool:
        return calls.generations().functions == self.generation


_reliances: weakref.WeakKeyDictionary[Tape, Reliance] = weakref.WeakKeyDictionary()


def reliance_of(tape: Tape) -> Reliance:
    if tape not in _reliances:
        reliance = _reliances[tape] = Reliance()
        tape.checks.append(reliance)
        tape.on_close.append(lambda: setattr(reliance, "generation", calls.generations().functions))
    return _reliances[tape]


def add_watch(tape: Tape, watch: JuliaObject) -> None:
    reliance_of(tape).watches.append(reference := Reference(watch._handle, watch))
    tape.checks.append(lambda: calls.is_unchanged(watch._handle))
    tape.on_undo.append(lambda: calls.ask("undo", watch=reference))
