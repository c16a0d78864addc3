"""Gradients against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pyjdiff._base.errors import check_callable, explain
from pyjdiff._base.trees import flatten, paths, unflatten
from pyjdiff._trace.session import is_float
from pyjdiff._trace.tracer import as_kind, kind_of, lift
from pyjdiff._transforms.devices import call_plainly, follows_devices
from pyjdiff._transforms.gradients import grad

#: Beyond this many elements, an array is checked along a random direction and at a sample of them.
MAX_ELEMENTS = 200

#: A scalar function of a list of arrays.
Scalar = Callable[[list[Any]], Any]


class _Mismatch(NamedTuple):
    excess: float
    message: str


@follows_devices
def check_grads(f: Callable[..., Any], args: Sequence[Any], order: int = 1) -> None:
    """Compare the derivatives of `f` at `args` with finite differences, up to `order`.

    It returns None if they agree, and otherwise raises an `AssertionError` that names the worst
    element. `f` may return any tree of arrays.

    >>> pjd.check_grads(lambda v: np.sum(np.sin(v)), (np.array([1.0, 2.0]),), order=2)
    >>> pjd.check_grads(lambda v: v[0] + pjd.stop_gradient(v[1]), (np.array([1.0, 2.0]),))
    Traceback (most recent call last):
    AssertionError: derivative of order 1 is wrong for args[0][1]: pyjdiff gives 0.0, ...

    The differences are taken in float64, and move both parts of a complex number. Leaves that are
    not floats are held fixed. An array of more than 200 elements is checked at 200 of them, and
    along one random direction.
    """
    check_callable(f, "check_grads")
    if not isinstance(args, (tuple, list)) or order < 1:
        cause = "check_grads takes a tuple of arguments, and an order of at least 1."
        raise TypeError(explain(cause, "Call it as check_grads(f, (x,))."))
    leaves, structure = flatten(tuple(args))
    varied = [i for i, leaf in enumerate(leaves) if is_float(leaf)]
    if not varied:
        raise TypeError(explain("There are no floats in args.", "Convert them with np.asarray."))
    names = [name for name, leaf in zip(paths(structure, "args"), leaves) if is_float(leaf)]

    def of_floats(floats: list[Any]) -> Any:
        replaced = dict(zip(varied, floats))
        given = (replaced.get(i, leaf) for i, leaf in enumerate(leaves))
        return call_plainly(f, *unflatten(structure, given))

    point = [leaves[i] for i in varied]
    rng = np.random.default_rng(0)
    function: Callable[[list[Any]], Any] = of_floats
    for level in range(1, order + 1):
        scalar, epsilon = _projected(function, point, rng)
        function = grad(scalar)
        pairs = enumerate(zip(function(point), names))
        found = [_check_leaf(scalar, point, i, g, name, epsilon, rng) for i, (g, name) in pairs]
        worst = max(found)
        if worst.excess > 1:
            raise AssertionError(f"derivative of order {level} is wrong for {worst.message}")


def _widened(point: list[Any]) -> list[Any]:
    """Copies in double precision, where differences are accurate, that `f` may write into."""
    return [
        as_kind(np.array(leaf, np.result_type(leaf, np.float64)), kind_of(leaf)) for leaf in point
    ]


def _units(leaf: Any) -> tuple[complex, ...]:
    """The directions in which an element of `leaf` can move."""
    return (1, 1j) if np.iscomplexobj(leaf) else (1,)


def _projected(f: Callable[[list[Any]], Any], point: list[Any], rng: Any) -> tuple[Scalar, float]:
    """A random weighted sum of the outputs of `f`, and the precision that it is computed in."""
    outputs = [leaf for leaf in flatten(f(_widened(point)))[0] if is_float(leaf)]
    if not outputs:
        raise TypeError(explain("The function returned no floats.", "There is nothing to check."))
    is_scalar = len(outputs) == 1 and np.ndim(outputs[0]) == 0 and np.isrealobj(outputs[0])

    def weight(leaf: Any) -> Any:
        return sum(unit * rng.uniform(0.5, 1.5, np.shape(leaf)) for unit in _units(leaf))

    weights = [1.0 if is_scalar else weight(leaf) for leaf in outputs]

    def scalar(floats: list[Any]) -> Any:
        results = [leaf for leaf in map(lift, flatten(f(floats))[0]) if is_float(leaf)]
        return sum(np.sum(np.multiply(w, leaf)).real for w, leaf in zip(weights, results))

    return scalar, max(float(np.finfo(np.result_type(leaf)).eps) for leaf in outputs)


def _check_leaf(
    f: Scalar, point: list[Any], which: int, gradient: Any, name: str, epsilon: float, rng: Any
) -> _Mismatch:
    x, gradient = np.asarray(_widened(point)[which]), np.asarray(gradient)
    precision = max(epsilon, *[float(np.finfo(np.result_type(leaf)).eps) for leaf in point])
    largest = np.max(np.abs(gradient), initial=0, where=np.isfinite(gradient))

    def compare(direction: Any, label: str) -> _Mismatch:
        def moved(distance: float) -> float:
            shifted = _widened(point)
            shifted[which] = as_kind(np.asarray(x + distance * direction), kind_of(point[which]))
            return float(f(shifted))

        claimed = float(np.sum((gradient * direction.conj()).real, where=direction != 0))
        size = float(np.max(np.abs(x), where=direction != 0, initial=0))
        slack = 100 * precision * largest
        excess, estimate = min(
            (abs(claimed - slope) / (error + slack + precision**0.4 * abs(slope) + 1e-300), slope)
            if np.isfinite(claimed + slope + error)
            else (np.inf, slope)
            for slope, error in _slopes(moved, size, epsilon)
        )
        return _Mismatch(excess, f"{label}: pyjdiff gives {claimed}, finite differences {estimate}")

    found = [_Mismatch(0.0, "")]
    with np.errstate(all="ignore"):
        for flat in rng.permutation(x.size)[:MAX_ELEMENTS]:
            index = [int(i) for i in np.unravel_index(flat, x.shape)] if x.ndim else []
            for unit in _units(x):
                direction = np.zeros_like(x)
                direction[*index] = unit
                part = "" if np.isrealobj(x) else ".real" if unit == 1 else ".imag"
                found.append(compare(direction, f"{name}{index or ''}{part}"))
        if x.size > MAX_ELEMENTS and max(found).excess <= 1:
            direction = np.sum([unit * rng.normal(size=x.shape) for unit in _units(x)], axis=0)
            found.append(compare(direction, f"{name}, along a random direction"))
    return max(found)


def _slopes(f: Callable[[float], float], size: float, epsilon: float) -> list[tuple[float, float]]:
    """Central differences at 0, each with a bound on its rounding error.

    One step suits a variable of order 1, and one suits a variable of its own `size`. Steps that
    rounding would swamp are left out, since any gradient would pass them.
    """
    slopes = []
    for scale in {max(size, 1.0), size or 1.0}:
        step = scale * epsilon ** (1 / 3)
        far, near = (f(step), f(-step)), (f(step / 2), f(-step / 2))
        slope = (8 * (near[0] - near[1]) - (far[0] - far[1])) / (6 * step)
        slopes.append((slope, 20 * epsilon * max(map(abs, far)) / step))
    usable = [pair for pair in slopes if np.isfinite(pair).all()] or slopes
    least = min(error for _, error in usable)
    return [(slope, least) for slope, _ in usable]
