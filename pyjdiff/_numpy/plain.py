"""Calling a library's own function during a trace, on plain values."""

import functools
from collections.abc import Hashable
from types import FunctionType
from typing import Any, NoReturn

from pyjdiff._base.libraries import library_type
from pyjdiff._numpy.containers import holds_differentiated, map_tracers
from pyjdiff._numpy.handlers import HANDLERS, Args, Function, Options
from pyjdiff._numpy.ruleless.calls import Arguments, unbound
from pyjdiff._numpy.ruleless.forms import Unfit
from pyjdiff._numpy.ruleless.objects import map_made_objects, plain, stand_in_for
from pyjdiff._numpy.ruleless.recording import Recording, missing_rule
from pyjdiff._trace.tape import CURRENT, refuse
from pyjdiff._trace.tracer import freeze

#: Why a trace cannot be replayed.
RAISED = "catches an error that NumPy raised"

#: For a method or an `Attribute`, what gives the floats of its step their gradients. It takes the
#: step's result, and then the arguments.
COMPLETIONS: dict[Hashable, Function] = {}


def run_plain(f: Function, *args: Any, **kwargs: Any) -> Any:
    """Run NumPy's own code on plain values during a trace."""
    if CURRENT.tape is not None and CURRENT.tape.mode.shapes_only:
        return CURRENT.tape.mode.shapes_only.of_call(f, args, kwargs, exact=True)
    return run_noting_errors(f, args, kwargs)


def run_noting_errors(f: Function, args: Args, kwargs: Options) -> Any:
    try:
        return f(*args, **kwargs)
    except Exception:
        # The user may catch it, and then the trace holds only for values that raise.
        if CURRENT.tape is not None:
            CURRENT.tape.unrepeatable = RAISED
        raise


def _makes_closed_objects(f: Any) -> bool:
    """Whether it is a class whose real instances could take traced values no better."""
    if not isinstance(f, type) or library_type(f).methods(f):
        return False
    return f in HANDLERS or type(f.__init__) is not FunctionType  # type: ignore[misc]


def call_without_rule(f: Function, name: str, args: Args, kwargs: Options) -> Any:
    """Call `f` on plain values. A gradient that reaches a float of its result is refused."""
    reason = None
    if (tape := CURRENT.tape) is not None:
        try:
            step = Recording(tape, Arguments(f, name, args, kwargs))
            if step.is_wanted():
                outcome = step.run(run_noting_errors, _makes_closed_objects(f))
                result = step.result(outcome, functools.partial(stand_in_for, call_without_rule))
                return _completed(f, result, args, kwargs)
        except Unfit as unfit:
            reason = next(iter(unfit.args), None)

    def real(stand_in: Any) -> Any:
        return plain(stand_in, name, reason)

    if holds_differentiated((args, kwargs)):
        refuse(*missing_rule(name, reason))
    args, kwargs = map_made_objects(real, (args, kwargs))
    args, kwargs = map_tracers(lambda tracer: freeze(tracer, name), (args, kwargs))
    try:
        return run_noting_errors(f, args, kwargs)
    except ValueError as error:
        if "read-only" not in str(error):  # frozen copies are, so that no write is lost
            raise
    refuse(f"{name} writes into a traced array, which is not supported.", "Assign by indexing.")


def _completed(f: Any, result: Any, args: Args, kwargs: Options) -> Any:
    f, owner = unbound(f)
    complete = COMPLETIONS.get(f) if isinstance(f, Hashable) else None
    return result if complete is None else complete(result, *owner, *args, **kwargs)


def refuse_function(name: str) -> NoReturn:
    refuse(*missing_rule(name))
