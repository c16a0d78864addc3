"""How often a trace may differentiate a solution, which a stiff one limits."""

from pyjdiff._numpy.handlers import Array
from pyjdiff._trace.tape import CURRENT, Tape
from pyjdiff._trace.tracer import node_of

_INTEGRATORS = {"quad", "quad_vec", "solve_ivp", "odeint"}
#: A derivative of their results takes only as many of their functions. A minimiser takes one more.
_OF_SAME_ORDER = _INTEGRATORS | {
    *("brentq", "brenth", "bisect", "ridder", "toms748", "newton", "root_scalar"),
    *("fsolve", "root", "fixed_point", "find_root", "implicit"),
}


def open_derivatives() -> int:
    """How many are being taken, with one for each solver. The trace serves no more than that."""
    tape = CURRENT.tape
    assert tape is not None
    tape.froze_floats = True
    return int(tape.differentiated_regions.bit_count())


def order_in(times: Array) -> int:
    """The highest order of any derivative that may be taken for these `times`."""
    tape, order = CURRENT.tape, open_derivatives()
    assert tape is not None
    names = [name.rpartition(".")[2] for name, _ in tape.mode.solvers]
    order -= sum(name in _OF_SAME_ORDER for name in names)
    # The first derivative of an integral for its limit is the integrand itself.
    return order - (order > 1 and bool(names) and _are_integrated(tape, names, times))


def _are_integrated(tape: Tape, names: list[str], times: Array) -> bool:
    """In a solver's function, whether only variables of integration move these `times`."""
    bodies = [next(r for r in tape.regions[depth:] if r.inputs) for _, depth in tape.mode.solvers]
    pending = [tape.read(node_of(times)).id]
    seen = {body.inputs[0].id for body, name in zip(bodies, names) if name in _INTEGRATORS}
    variables = {node.id for region in tape.regions for node in region.inputs}
    while pending:
        if (id_ := pending.pop()) in seen:
            continue
        seen.add(id_)
        if (outer := bodies[0].captures.get(id_)) is not None:
            if outer.is_differentiated:
                return False
        elif id_ in variables:
            return False
        else:
            pending += tape.statements[id_].args
    return True
