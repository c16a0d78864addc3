"""`scipy.spatial`: distances. A metric takes points along the last axis, and broadcasts others.

Trees and triangulations are steps without a rule. Here their points and distances get gradients.
"""

import functools
from typing import Any

import numpy as np
from scipy import spatial
from scipy.spatial import distance

from pyjdiff._base.errors import name_of
from pyjdiff._ext.scipy.arrays import as_double, constant, rearranged, with_value
from pyjdiff._numpy.arguments import require
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.elementwise import as_float
from pyjdiff._numpy.errstate import guard_finite
from pyjdiff._numpy.handlers import Array, Function, NoRule, implements, implements_rounding
from pyjdiff._numpy.indexing import getitem
from pyjdiff._numpy.plain import COMPLETIONS, call_without_rule
from pyjdiff._numpy.ruleless.calls import Attribute, MadeObject
from pyjdiff._trace.tracer import Tracer, kind_of, node_of, wrap

_METRICS: dict[str, Function] = {}


def _metric(metric: Function) -> Function:
    """Register it by its name: for `cdist` and `pdist`, and as SciPy's function of two vectors."""
    name = metric.__name__.removeprefix("_")

    @implements_rounding(getattr(distance, name))
    @functools.wraps(metric)
    def handler(u: Any, v: Any, *args: Any, **kwargs: Any) -> Array:
        u, v = as_double(u), as_double(v)
        if not u.size:
            raise NoRule("empty vectors")
        result = metric(u, v, *args, **kwargs)
        if name in ("euclidean", "minkowski", "seuclidean"):
            guard_finite(result)  # SciPy checks, and scales what would overflow
        return result

    return _METRICS.setdefault(name, metric)


def _weighted(terms: Array, w: Any) -> Array:
    if w is None:
        return terms
    w = as_float(w)
    require(~(w < 0), "a negative weight")
    return w * terms


def _root(total: Array, p: float) -> Array:
    """At zero its derivatives of every order are 0."""
    is_zero = total == 0
    total = np.where(is_zero, 1, total)
    return np.where(is_zero, 0, np.sqrt(total) if p == 2 else total ** (1 / p))


@_metric
def _sqeuclidean(u: Array, v: Array, w: Any = None) -> Array:
    gap = u - v
    return np.sum(_weighted(gap * gap, w), -1)


@_metric
def _euclidean(u: Array, v: Array, w: Any = None) -> Array:
    return _root(_sqeuclidean(u, v, w), 2)


@_metric
def _cityblock(u: Array, v: Array, w: Any = None) -> Array:
    return np.sum(_weighted(abs(u - v), w), -1)


@_metric
def _chebyshev(u: Array, v: Array, w: Any = None) -> Array:
    require(~np.isnan(gap := abs(u - v)), "NaN")  # which SciPy skips, unless it comes first
    return np.max(_weighted(gap, None if w is None else np.sign(as_float(w))), -1)


@_metric
def _minkowski(u: Array, v: Array, p: Any = 2, w: Any = None) -> Array:
    p = float(constant(p, "p"))
    if special := {1: _cityblock, 2: _euclidean, np.inf: _chebyshev}.get(p):
        return special(u, v, w)
    return _root(np.sum(_weighted(abs(u - v) ** p, w), -1), p)


@_metric
def _correlation(u: Array, v: Array, w: Any = None, centered: Any = True) -> Array:
    def mean(x: Array) -> Array:
        total = x.shape[-1] if w is None else np.sum(as_float(w))
        return np.sum(_weighted(x, w), -1, keepdims=True) / total

    def direction(x: Array) -> Array:
        x = x - mean(x) if centered else x
        return x / np.sqrt(np.sum(_weighted(x * x, w), -1, keepdims=True))

    gap = 1 - np.einsum("...i,...i", _weighted(direction(u), w), direction(v))
    return with_value(gap, np.clip(gap, 0, 2))


@_metric
def _cosine(u: Array, v: Array, w: Any = None) -> Array:
    return _correlation(u, v, w, centered=False)


@_metric
def _seuclidean(u: Array, v: Array, V: Any) -> Array:
    return _euclidean(u, v, 1 / as_double(V))


@_metric
def _mahalanobis(u: Array, v: Array, VI: Any) -> Array:
    gap = u - v
    return _root(np.sum((gap @ np.atleast_2d(as_float(VI))) * gap, -1), 2)


def _between(
    u: Array, v: Array, points: list[Array], metric: Any, options: dict[str, Any]
) -> Array:
    """`points` are all that there are, from which two metrics estimate their scales."""
    name = metric.lower() if isinstance(metric, str) else None
    if name not in _METRICS or not options.keys() <= {"p", "w", "V", "VI"}:
        raise NoRule(f"metric={metric!r}" + "".join(f", {option}=" for option in options))
    if not u.shape[-1]:
        raise NoRule("points without coordinates")
    options = {option: value for option, value in options.items() if value is not None}
    if name == "seuclidean" and "V" not in options:
        options["V"] = np.var(np.concatenate(points), 0, ddof=1)
    if name == "mahalanobis" and "VI" not in options:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(np.concatenate(points).T)))
    return _METRICS[name](u, v, **options)


@implements_rounding(distance.cdist)
def _cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Array:
    a, b = as_double(XA), as_double(XB)
    return _between(a[:, None], b[None], [a, b], metric, options)


@implements_rounding(distance.pdist)
def _pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Array:
    x = as_double(X)
    first, second = np.triu_indices(len(x), 1)
    return _between(x[first], x[second], [x], metric, options)


@implements_rounding(spatial.distance_matrix)
def _distance_matrix(x: Any, y: Any, p: Any = 2, threshold: Any = None) -> Array:
    return _minkowski(as_double(x)[:, None], as_double(y)[None], p)


@implements_rounding(distance.squareform)
def _squareform(X: Any, force: Any = "no", checks: Any = True) -> Array:
    x = as_array(X)
    if x.ndim == 2 and checks:
        require(np.all(x == x.T) & np.all(np.diagonal(x) == 0), "a matrix that is not of distances")
    return rearranged(functools.partial(distance.squareform, checks=False), x)


def _construct(cls: type, /, *args: Any, **kwargs: Any) -> Any:
    return call_without_rule(cls, name_of(cls), args, kwargs)


def _given(holder: Any, position: int, name: str) -> Any:
    args, kwargs = holder._made.arguments()
    return args[position] if position < len(args) else kwargs[name]


def _points_of(holder: Any) -> Array | None:
    """The points that a stand-in was made of, by its class."""
    made = holder._made
    if made.call.f is not type(made.value):
        return None
    return as_double(_given(holder, 0, "data" if hasattr(made.value, "data") else "points"))


def _own_points(result: Array, holder: Any) -> Array:
    if (points := _points_of(holder)) is None or points.shape != result.shape:
        return result
    points.flags.writeable = False
    return points


def _query(
    result: Any, tree: Any, x: Any, k: Any = 1, eps: Any = 0, p: Any = 2, *_: Any, **__: Any
) -> Any:
    distances, indices = result
    is_made = issubclass(type(tree), MadeObject)
    real = tree._made.value if is_made else tree
    points = _points_of(tree) if is_made else real.data
    if points is None or not real.n or type(distances) is not Tracer or type(p) is Tracer:
        return result
    x, neighbours = as_double(x), as_array(indices)
    is_found = neighbours < real.n
    gaps = x.reshape(*x.shape[:-1], *[1] * (neighbours.ndim + 1 - x.ndim), real.m)
    gaps = gaps - getitem(points, np.where(is_found, neighbours, 0))
    if real.boxsize is not None:
        box = as_double(_given(tree, 5, "boxsize") if is_made else real.boxsize)
        gaps = gaps - box * np.rint(gaps / np.where(box > 0, box, np.inf))
    lengths = with_value(_minkowski(gaps, np.zeros(()), p), distances)
    found: Array = np.where(is_found, lengths, np.inf)
    return wrap(node_of(found), kind_of(distances)), indices


for _class in (spatial.KDTree, spatial.cKDTree):
    implements(_class, direct=True, complex=True)(functools.partial(_construct, _class))
    COMPLETIONS.update({_class.query: _query, Attribute(_class, "data"): _own_points})
for _class in (spatial.ConvexHull, spatial.Delaunay, spatial.Voronoi):
    COMPLETIONS[Attribute(_class, "points")] = _own_points
