"""The methods of NumPy's generators, for traced arguments.

A draw with a traced location or scale is a standard draw, moved and stretched. A selection from a
traced array is a draw of indices. Either takes the same numbers from the stream as NumPy does.
"""

from typing import Any

import numpy as np
from numpy.random import Generator, RandomState

from pyjdiff._capture.draws import draw, forbid_replay, numpys_method, set_state, state_of
from pyjdiff._numpy.containers import holds_tracer, lift_all, map_tracers, peek_all, tracers_in
from pyjdiff._numpy.creation import as_array, operand
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array
from pyjdiff._numpy.indexing import setitem
from pyjdiff._numpy.plain import run_plain
from pyjdiff._trace.labels import is_traced_table
from pyjdiff._trace.promotion import before_write
from pyjdiff._trace.tape import Node, Tape, guard, refuse
from pyjdiff._trace.ties import note_generator
from pyjdiff._trace.tracer import Tracer, freeze, kind_of, node_of, wrap

#: The parameters of each family that has a location or a scale, in order.
_FAMILIES = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), ("loc", "scale", "size")),
    **dict.fromkeys(("exponential", "rayleigh"), ("scale", "size")),
    "gamma": ("shape", "scale", "size"),
    "lognormal": ("mean", "sigma", "size"),
    "uniform": ("low", "high", "size"),
}

#: Methods whose only effect is on the generator's stream, unless they are given `out`.
_PURE = frozenset(_FAMILIES) | frozenset(
    """
    beta binomial chisquare choice dirichlet f geometric hypergeometric integers logseries
    multinomial multivariate_hypergeometric multivariate_normal negative_binomial
    noncentral_chisquare noncentral_f pareto permutation permuted poisson power rand randint randn
    random random_sample standard_cauchy standard_exponential standard_gamma standard_normal
    standard_t triangular vonmises wald weibull zipf
    """.split()
)

#: Where `out` stands among the positional arguments.
_OUT = {"random": 2, "standard_normal": 2, "standard_exponential": 3, "standard_gamma": 3}


def call_method(tape: Tape, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    if method.__name__ == "shuffle" and any(map(is_traced_table, (*args, *kwargs.values()))):
        refuse("A traced table cannot be shuffled in place.", "Use .sample(frac=1).")
    args, kwargs, name = lift_all(args), lift_all(kwargs), method.__name__
    note_generator(method.__self__)
    if name in _FAMILIES and holds_tracer((args, kwargs)):
        return _reparameterise(tape, method, args, kwargs)
    if args and _selects_from_traced(name, args[0]):
        return _select(tape, method, args, kwargs)
    if len(args) == _OUT.get(name, -2) + 1:
        args, kwargs = args[:-1], {**kwargs, "out": args[-1]}
    target = (*args, kwargs.get("x"))[0] if name == "shuffle" else kwargs.get("out")
    if target is None and name in _PURE and not _chooses_objects(name, args, kwargs):
        args, kwargs = _plain(name, (args, kwargs))
        return draw(tape, method, *args, **kwargs)
    forbid_replay(tape)
    if type(target) is Tracer and "out" in kwargs:
        args, kwargs = _plain(name, (args, {**kwargs, "out": None}))
        filled = method(*args, **{**kwargs, "out": np.empty_like(peek_all(target))})
        setitem(target, ..., filled)
        return target
    before_write(tape, target)
    if name != "shuffle" or type(target) is not list:  # the items of a list are only moved
        args, kwargs = _plain(name, (args, kwargs))
    return method(*args, **kwargs)


def _selects_from_traced(name: str, population: Any) -> bool:
    if name == "shuffle":
        return type(population) is Tracer
    is_selection = name in ("choice", "permutation") and holds_tracer(population)
    return is_selection and np.ndim(peek_all(population)) > 0


def _chooses_objects(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The type of the result would then depend on the draw."""
    population = (*args, kwargs.get("a"))[0]
    return name == "choice" and np.asarray(peek_all(population)).dtype == object


def _plain(name: str, value: Any) -> Any:
    if any(node_of(tracer).is_differentiated for tracer in tracers_in(value)):
        refuse(
            f"A draw by {name} has no derivative for this parameter.",
            "Compute it from standard draws, as in mean + factor @ rng.normal(size=n), or pass "
            "the parameter through pjd.stop_gradient.",
        )
    return map_tracers(lambda tracer: freeze(tracer, name), value)


def _sibling(method: Any, name: str) -> Any:
    return numpys_method(method.__self__, name).__get__(method.__self__)


def _rehearse(method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """NumPy's own result, or error, from a copy of the generator."""
    owner = method.__self__
    copy: Any
    if isinstance(owner, Generator):
        copy = Generator(type(owner.bit_generator)(0))
    else:
        copy = RandomState(type(owner._bit_generator)(0))
    set_state(copy, state_of(owner))
    return run_plain(getattr(copy, method.__name__), *peek_all(args), **peek_all(kwargs))


def _reparameterise(tape: Tape, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    name, expected = method.__name__, _rehearse(method, args, kwargs)
    given = {**dict(zip(_FAMILIES[name], args)), **kwargs}
    fixed = _plain(name, {key: given[key] for key in ("shape", "size") if key in given})
    location, scale = (
        as_array(next((given[key] for key in keys if key in given), default)).astype(np.float64)
        for keys, default in ((("loc", "mean", "low"), 0), (("scale", "sigma", "high"), 1))
    )
    standard = _sibling(method, "normal") if name == "lognormal" else method
    noise = draw(tape, standard, **{**fixed, "size": np.shape(expected)})
    with np.errstate(all="ignore"):
        if name == "uniform":
            guard_finite(scale := scale - location)
        guard(operand(scale < 0))  # NumPy raises
        result = (
            np.exp(location + scale * noise) if name == "lognormal" else location + scale * noise
        )
    if type(result) is not Tracer:
        return expected
    node = node_of(result)
    return wrap(Node(tape, node.id, np.asarray(expected), node.regions), kind_of(expected))


def _select(tape: Tape, method: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Array:
    name, population = method.__name__, as_array(args[0])
    rest, kwargs = _plain(name, (args[1:], kwargs))
    _rehearse(method, (np.array(peek_all(population)), *rest), kwargs)
    names = ("size", "replace", "p", "axis", "shuffle") if name == "choice" else ("axis",)
    options = {**dict(zip(names, rest)), **kwargs}
    axis = options.pop("axis", 0)
    indexer = method if name == "choice" else _sibling(method, "permutation")
    selected = np.take(population, draw(tape, indexer, population.shape[axis], **options), axis)
    return setitem(population, ..., selected) if name == "shuffle" else selected
