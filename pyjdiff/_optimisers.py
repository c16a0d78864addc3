"""Optimisers as pure functions. The step count is an array, so one compiled program serves all."""

import copy
import functools
import itertools
from collections.abc import Callable, Collection, KeysView, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._base.trees import Structure, flatten, matches, paths, sketch, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._numpy.creation import operand
from pyjdiff._numpy.elementwise import from_parts
from pyjdiff._trace.session import is_float, is_numeric
from pyjdiff._trace.tape import cast
from pyjdiff._trace.tracer import ARRAY, kind_of, lift, wrap
from pyjdiff._transforms.devices import follows_devices
from pyjdiff.nn._devices import compiles_on_devices
from pyjdiff.nn._files import leaf_names
from pyjdiff.nn._inputs import Array, as_operand
from pyjdiff.nn._operands import (
    as_number,
    as_real,
    first_invalid,
    is_zero,
    number_within,
    reject_option,
)

Tree = Any
LearningRate = float | Callable[[int], float]
Patterns = str | Collection[str]
Groups = Mapping[str | tuple[str, ...], Mapping[str, Any]]
#: From a parameter, its gradient and its moments, the new parameter and moments.
Rule = Callable[..., tuple[Array, ...]]

_BELOW_ONE = float(np.nextafter(1, 0))
_NAMES_SHOWN = 12


def _matching(owner: str, patterns: Patterns, names: list[str]) -> set[int]:
    """The positions of the `names` that any of the patterns selects."""
    found: set[int] = set()
    for pattern in _as_patterns(owner, patterns):
        literal = pattern.replace("[", "[[]")  # a name such as "k[0]" must not select "k0"
        forms = literal, f"{literal}.*"
        own = {i for i, name in enumerate(names) if any(fnmatchcase(name, p) for p in forms)}
        if not own:
            cause = f"{owner} has the pattern {pattern!r}, which matches no parameter."
            shown = ", ".join(names[:_NAMES_SHOWN]) + ", ..." * (len(names) > _NAMES_SHOWN)
            raise ValueError(explain(cause, f"Their names are {shown}."))
        found |= own
    return found


def _as_patterns(owner: str, patterns: Any) -> tuple[str, ...]:
    patterns = (patterns,) if isinstance(patterns, str) else patterns
    is_sequence = isinstance(patterns, (list, tuple, set, frozenset, KeysView))
    if not is_sequence or not all(isinstance(pattern, str) for pattern in patterns):
        cause = f"{owner} was given {patterns!r} to select parameters."
        way_out = 'Pass their names, or patterns such as "encoder.*", and not the arrays.'
        raise TypeError(explain(cause, way_out))
    return tuple(patterns)


class _Optimiser:
    lr: Any
    weight_decay: Any
    #: The entries of the state that are trees like the parameters.
    _moments: tuple[str, ...]

    def __init__(self, groups: Groups | None, frozen: Patterns, **settings: Any) -> None:
        title = type(self).__name__
        vars(self).update({name: self._checked(name, value) for name, value in settings.items()})
        self.groups: dict[Any, dict[str, Any]] = {}
        self.frozen = _as_patterns(title, frozen)
        way_out = 'Pass a dict such as {"*.bias": {"weight_decay": 0}}.'
        if not isinstance(groups := {} if groups is None else groups, Mapping):
            cause = f"{title} was given a {type(groups).__name__} as its groups."
            raise TypeError(explain(cause, way_out))
        for patterns, own in groups.items():
            _as_patterns(title, patterns)
            if not isinstance(own, Mapping) or own.keys() - settings.keys():
                cause = f"{title} was given {own!r} for the group {patterns!r}."
                raise TypeError(explain(cause, f"{way_out} A group may set {list(settings)}."))
            self.groups[patterns] = {name: self._checked(name, x) for name, x in own.items()}

    def __repr__(self) -> str:
        shown = (
            f"{name}={value!r}"
            for name, value in vars(self).items()
            if name[0] != "_" and (name not in ("groups", "frozen") or value)
        )
        return f"{type(self).__name__}({', '.join(shown)})"

    def _checked(self, name: str, value: Any) -> Any:
        if name == "nesterov" or (name == "lr" and callable(value)):
            return value
        if name != "betas":
            return number_within(self, name, value, 0, 1 if name == "momentum" else np.inf)
        if not isinstance(value, (tuple, list)) or len(value) != 2:
            reject_option(self, "betas", value, "Pass a pair, such as (0.9, 0.999).")
        return tuple(number_within(self, "betas", beta, 0, _BELOW_ONE) for beta in value)

    @follows_devices
    def init(self, params: Tree) -> dict[str, Tree]:
        """The state before the first update: a dict of "step" and of trees like `params`."""
        leaves, structure = _float_leaves(type(self).__name__, "params", params)
        names = leaf_names(structure)
        frozen, _ = self._selected(names)
        types = [
            (() if i in frozen else x.shape, x.dtype) for i, x in enumerate(map(as_operand, leaves))
        ]
        state: dict[str, Tree] = {"step": np.zeros((), np.int64)}
        for moment in self._moments:
            state[moment] = unflatten(structure, itertools.starmap(np.zeros, types))
        if frozen:
            state["skipped"] = {names[i]: np.zeros((), np.int64) for i in sorted(frozen)}
        return state

    @compiles_on_devices
    def update(self, params: Tree, grads: Tree, state: Tree) -> tuple[Tree, dict[str, Tree]]:
        """New parameters and a new state, of the same types. The arguments are not changed."""
        if not isinstance(state, Mapping) or state.keys() - {"skipped"} != {"step", *self._moments}:
            found = sorted(state) if isinstance(state, Mapping) else f"a {type(state).__name__}"
            cause = f"{self!r} needs a state with {['step', *self._moments]}, not {found}."
            raise ValueError(explain(cause, "Call update(params, grads, state), after init."))
        leaves, structure = _float_leaves(type(self).__name__, "params", params)
        arrays, names = list(map(as_operand, leaves)), leaf_names(structure)
        frozen, groups = self._selected(names)
        step = as_operand(state["step"])
        skipped = {name: as_operand(count) for name, count in state.get("skipped", {}).items()}
        columns = [self._aligned("grads", grads, arrays, structure, [False] * len(names))]
        were_frozen = [name in skipped for name in names]
        for name in self._moments:
            title = f"state[{name!r}]"
            columns.append(self._aligned(title, state[name], arrays, structure, were_frozen))

        @functools.cache
        def settings(own_groups: tuple[Any, ...]) -> tuple[_Optimiser, Any]:
            variant = copy.copy(self)
            for patterns in own_groups:
                vars(variant).update(self.groups[patterns])
            return variant, variant._rate(step)

        @functools.cache
        def rule(own_groups: tuple[Any, ...], name: str | None) -> Rule:
            variant, lr = settings(own_groups)
            return variant._rule(
                lr, as_number((step if name is None else step - skipped[name]) + 1.0)
            )

        rows = []
        for i, (name, param, grad, *own) in enumerate(zip(names, arrays, *columns)):
            if i in frozen:
                rows.append(tuple(array.copy() for array in (param, *own)))
            else:
                rows.append(rule(groups[i], name if name in skipped else None)(param, grad, *own))

        def gathered(column: int) -> Tree:
            kinds = map(kind_of, leaves) if column == 0 else [ARRAY] * len(leaves)
            values = (cast(operand(row[column]), old.dtype) for row, old in zip(rows, arrays))
            return unflatten(structure, map(wrap, values, kinds))

        new = {"step": as_operand(step + 1)}
        new |= {name: gathered(column) for column, name in enumerate(self._moments, 1)}
        skipped |= {
            names[i]: as_operand(skipped.get(names[i], np.int64(0)) + 1) for i in sorted(frozen)
        }
        return gathered(0), new | ({"skipped": skipped} if skipped else {})

    def _selected(self, names: list[str]) -> tuple[set[int], list[tuple[Any, ...]]]:
        """The positions of the frozen parameters, and the groups that each parameter is in."""
        title = type(self).__name__
        members = {patterns: _matching(title, patterns, names) for patterns in self.groups}
        groups = [tuple(key for key in members if i in members[key]) for i in range(len(names))]
        return _matching(title, self.frozen, names), groups

    def _rule(self, lr: Any, count: Any) -> Rule:
        """The update of one leaf, for update number `count`, from 1."""
        raise NotImplementedError

    def _rate(self, step: Array) -> Any:
        if not callable(self.lr):
            return self.lr
        name = f"The learning rate of {type(self).__name__}"
        rate = as_real(name, intercept(self.lr)(as_number(step)))
        if rate.shape or first_invalid(rate, rate >= 0) is not None:
            cause = f"{name} is {rate}."
            raise ValueError(explain(cause, "Return one number that is not negative."))
        return as_number(rate.astype(np.float64))

    def _aligned(
        self, name: str, tree: Tree, params: list[Array], structure: Structure, unused: list[bool]
    ) -> Any:
        """The leaves of `tree`, like `params`. One that is `unused` so far may be a scalar."""
        leaves, given = flatten(tree)
        title = f"{type(self).__name__}.update"
        if not matches(structure, given):
            cause = f"{title} was given params {sketch(structure)} and {name} {sketch(given)}."
            raise ValueError(explain(cause, "Pass trees of the same structure."))
        arrays = list(map(as_operand, leaves))
        for position, (array, param) in enumerate(zip(arrays, params)):
            fits = array.shape == param.shape or (unused[position] and not array.shape)
            if not fits or not np.can_cast(array.dtype, param.dtype, "same_kind"):
                path = paths(structure)[position]
                cause = (
                    f"{title} was given params{path}, {param.dtype} of shape {param.shape}, and "
                    f"{name}{path}, {array.dtype} of shape {array.shape}."
                )
                raise ValueError(explain(cause, f"Pass {name} for these parameters."))
        return [array.astype(param.dtype, copy=False) for array, param in zip(arrays, params)]


class SGD(_Optimiser):
    """Gradient descent, with heavy-ball or Nesterov momentum, as `torch.optim.SGD`.

    `weight_decay` times the parameter is added to its gradient. With a `momentum`, the state has
    the tree `"momentum_buffer"`. `help(pjd.optim)` explains `lr`, `groups` and `frozen`.

    >>> sgd = pjd.optim.SGD(0.1, momentum=0.9, frozen="fixed")
    >>> params = {"free": np.array([1.0, 2.0]), "fixed": np.array([3.0])}
    >>> grads = {"free": np.array([1.0, -1.0]), "fixed": np.array([5.0])}
    >>> params, state = sgd.update(params, grads, sgd.init(params))
    >>> params
    {'free': array([0.9, 2.1]), 'fixed': array([3.])}
    """

    momentum: Any
    nesterov: bool

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        momentum: float = 0.0,
        *,
        nesterov: bool = False,
        weight_decay: float = 0.0,
        groups: Groups | None = None,
        frozen: Patterns = (),
    ) -> None:
        super().__init__(
            groups, frozen, lr=lr, weight_decay=weight_decay, momentum=momentum, nesterov=nesterov
        )
        variants = [vars(self), *(vars(self) | own for own in self.groups.values())]
        has_momentum = not all(is_zero(variant["momentum"]) for variant in variants)
        if not has_momentum and any(variant["nesterov"] for variant in variants):
            raise ValueError(explain("SGD was given nesterov=True alone.", "Pass a momentum too."))
        self._moments = ("momentum_buffer",) if has_momentum else ()

    def _rule(self, lr: Any, count: Any) -> Rule:
        def rule(param: Array, grad: Array, *moments: Array) -> tuple[Array, ...]:
            grad = _plus(grad, self.weight_decay, param)
            if not moments:
                return (param - lr * grad,)
            velocity = self.momentum * moments[0] + grad
            direction = grad + self.momentum * velocity if self.nesterov else velocity
            return param - lr * direction, velocity

        return rule


class Adam(_Optimiser):
    """Steps scaled by running averages of the gradient and of its square, as `torch.optim.Adam`.

    `betas` are the shares of those averages that each update keeps; the state has them as the
    trees `"exp_avg"` and `"exp_avg_sq"`. `eps` is added to the divisor. `weight_decay` times the
    parameter is added to its gradient. `help(pjd.optim)` explains `lr`, `groups` and `frozen`.

    >>> adam = pjd.optim.Adam(lambda step: 0.1 * 0.99**step)
    >>> x = np.zeros(2)
    >>> state = adam.init(x)
    >>> for _ in range(300):
    ...     x, state = adam.update(x, 2 * (x - [1, -2]), state)
    >>> x.round(2)
    array([ 1., -2.])
    """

    betas: tuple[Any, Any]
    eps: Any
    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        groups: Groups | None = None,
        frozen: Patterns = (),
    ) -> None:
        super().__init__(groups, frozen, lr=lr, weight_decay=weight_decay, betas=betas, eps=eps)

    def _decayed(self, lr: Any, param: Array, grad: Array) -> tuple[Array, Array]:
        return param, _plus(grad, self.weight_decay, param)

    def _rule(self, lr: Any, count: Any) -> Rule:
        first, second = self.betas
        step_size = as_number(lr / (1 - np.power(first, count)))
        correction = as_number(1 / np.sqrt(1 - np.power(second, count)))

        def rule(param: Array, grad: Array, mean: Array, square: Array) -> tuple[Array, ...]:
            param, grad = self._decayed(lr, param, grad)
            mean = first * mean + (1 - first) * grad
            square = second * square + (1 - second) * grad * grad
            step = step_size * mean / (np.sqrt(square) * correction + self.eps)
            return param - step, mean, square

        return lambda *row: _by_parts(rule, row) if row[0].dtype.kind == "c" else rule(*row)


class AdamW(Adam):
    """`Adam` that shrinks each parameter by `lr * weight_decay`, apart from its gradient.

    >>> adam = pjd.optim.AdamW(0.1, weight_decay=0.5, groups={"bias": {"weight_decay": 0}})
    >>> params = {"weight": np.array([2.0]), "bias": np.array([2.0])}
    >>> grads = {"weight": np.zeros(1), "bias": np.zeros(1)}
    >>> adam.update(params, grads, adam.init(params))[0]
    {'weight': array([1.9]), 'bias': array([2.])}
    """

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        groups: Groups | None = None,
        frozen: Patterns = (),
    ) -> None:
        super().__init__(lr, betas, eps, weight_decay, groups=groups, frozen=frozen)

    def _decayed(self, lr: Any, param: Array, grad: Array) -> tuple[Array, Array]:
        return param * (1 - lr * self.weight_decay), grad


@compiles_on_devices
def clip_by_global_norm(grads: Tree, max_norm: float, *, frozen: Patterns = ()) -> Tree:
    """`grads`, scaled down if need be so that the norm of all its numbers is at most `max_norm`.

    Leaves that match `frozen`, as for an optimiser, do not count towards the norm. Pass the same
    patterns to both: under `jit`, the gradients of frozen parameters are then never computed.

    >>> pjd.optim.clip_by_global_norm({"a": np.array([3.0]), "b": np.array([4.0])}, 1.0)
    {'a': array([0.6]), 'b': array([0.8])}
    """
    max_norm = number_within("clip_by_global_norm", "max_norm", max_norm, 0, np.inf)
    leaves, structure = _float_leaves("clip_by_global_norm", "grads", grads)
    arrays = list(map(as_operand, leaves))
    left_out = _matching("clip_by_global_norm", frozen, leaf_names(structure))
    counted = [array for i, array in enumerate(arrays) if i not in left_out]
    parts = [p for a in counted for p in ((a.real, a.imag) if a.dtype.kind == "c" else (a,))]
    # In float64, since the square of an exploding float32 gradient overflows.
    norm = np.sqrt(sum(np.sum(np.square(part.astype(np.float64))) for part in parts))
    within = norm <= max_norm
    scale = as_number(np.where(within, 1.0, max_norm / np.where(within, 1.0, norm)))
    scaled = (operand(array * scale) for array in arrays)
    return unflatten(structure, map(wrap, scaled, map(kind_of, leaves)))


def _plus(grad: Array, weight_decay: Any, param: Array) -> Array:
    return grad if is_zero(weight_decay) else grad + weight_decay * param


def _by_parts(rule: Rule, row: tuple[Array, ...]) -> tuple[Array, ...]:
    """`rule` for complex arrays, whose real and imaginary parts are parameters of their own."""
    results = zip(rule(*[z.real for z in row]), rule(*[z.imag for z in row]))
    return tuple(from_parts(real, imag) for real, imag in results)


def _float_leaves(owner: str, name: str, tree: Tree) -> tuple[list[Any], Structure]:
    leaves, structure = flatten(tree)
    leaves = [lift(leaf) for leaf in leaves]
    for position, leaf in enumerate(leaves):
        if not (is_numeric(leaf) and is_float(leaf)):
            what = getattr(leaf, "dtype", type(leaf).__name__)
            cause = f"{owner} was given {name}{paths(structure)[position]} of type {what}."
            way_out = "Pass arrays of floats, and keep buffers and counters in a tree of their own."
            raise TypeError(explain(cause, way_out))
    return leaves, structure
