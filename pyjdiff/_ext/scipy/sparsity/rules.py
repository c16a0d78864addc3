"""For each primitive on arrays, the ids of its result. One without a rule here is dense."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._ext.scipy.sparsity.graph import CONSTANT, LIMIT, ZERO, Graph, Ids, has_nodes
from pyjdiff._ir.convolution import as_matrix, each_tap, padded
from pyjdiff._ir.declarations import having
from pyjdiff._ir.primitives import PRIMITIVES
from pyjdiff._ir.program import Shape, Statement, leaf_types, leaf_values, nest

#: From the graph, the statement and the ids of its operands.
Rule = Callable[..., Any]

ELEMENTWISE = having("elementwise")
#: The elementwise primitives that are zero if all their operands are, if any is, or the first.
SUMS = ELEMENTWISE & having(linear="jointly")
PRODUCTS = ELEMENTWISE & having(linear="separately")
QUOTIENTS = ELEMENTWISE & having(linear=0)
#: They only move elements, so they can move ids.
MOVES = having("view") | {"concatenate", "split_axis", "set_slice", "barrier", "stop_gradient"}
INDEXING = having("indexes")


def _shape(statement: Statement) -> Shape:
    return next(leaf_types(statement.type)).shape


def _everywhere(statement: Statement, ids: Ids) -> Any:
    types = leaf_types(statement.type)
    return nest(statement.type, (np.broadcast_to(ids, t.shape) for t in types))


def dense(graph: Graph, statement: Statement, *operands: Any) -> Any:
    parts = [
        np.array([CONSTANT], np.int32),
        *map(np.ravel, filter(has_nodes, leaf_values(operands))),
    ]
    return _everywhere(statement, graph.merged(np.concatenate(parts), (0,))[0])


def _elementwise(graph: Graph, statement: Statement, *operands: Ids) -> Any:
    if statement.op in PRODUCTS or statement.op in QUOTIENTS:
        a, b = operands
        is_zero = (a == ZERO) | (b == ZERO) if statement.op in PRODUCTS else a == ZERO
        operands = np.where(is_zero, ZERO, a), np.where(is_zero, ZERO, b)
    elif statement.op not in SUMS:
        operands = (np.int32(CONSTANT), *operands)
    return _everywhere(statement, functools.reduce(graph.union, operands))


def _moved(_: Graph, statement: Statement, *operands: Any) -> Any:
    return PRIMITIVES[statement.op](*operands, *statement.params)


def _add_slice(graph: Graph, statement: Statement, x: Ids, v: Ids) -> Ids:
    old = PRIMITIVES["slice"](x, *statement.params, v.shape)
    return PRIMITIVES["set_slice"](x, graph.union(old, v), *statement.params)


def _reduced(graph: Graph, statement: Statement, x: Ids) -> Ids:
    return graph.merged(x, tuple(statement.param("axes"))).reshape(_shape(statement))


def _cumulative_sum(graph: Graph, statement: Statement, x: Ids) -> Ids:
    if not has_nodes(x):
        return np.maximum.accumulate(x, statement.param("axis"))
    graph.link(sums := graph.new(x.shape), x)
    along = np.moveaxis(sums, statement.param("axis"), 0)
    graph.link(along[1:], along[:-1])
    return sums


def _through(graph: Graph, factor: Ids, x: Ids) -> Ids:
    """What `factor @ x` depends on by way of `x`. It broadcasts to their product."""
    if factor.all() or np.count_nonzero(factor) * x.shape[-1] > LIMIT // 4:
        return graph.merged(x, (-2,))
    *members, rows, terms = np.nonzero(factor)
    shape = (*factor.shape[:-1], width := x.shape[-1])
    places = np.ravel_multi_index((*members, rows), shape[:-1])[:, None] * width + np.arange(width)
    return graph.grouped(math.prod(shape), places, x[*members, terms]).reshape(shape)


def _product(graph: Graph, a: Ids, b: Ids) -> Ids:
    stack = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (np.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b))
    parts = [_through(graph, a, b)] if has_nodes(b) else []
    parts += [_through(graph, b.mT, a.mT).mT] if has_nodes(a) else []
    if not parts:
        terms = (a != ZERO).astype(np.float32) @ (b != ZERO).astype(np.float32)
        return (terms > 0).astype(np.int32)
    return np.broadcast_to(functools.reduce(graph.union, parts), (*a.shape[:-1], b.shape[-1]))


def _solve(graph: Graph, statement: Statement, a: Ids, b: Ids) -> Any:
    """Each column of each member of the stack is on its own."""
    ids = graph.union(graph.merged(a, (-2, -1)), graph.merged(b, (-2,)))
    return _everywhere(statement, np.maximum(ids, CONSTANT))


def _window(statement: Statement) -> list[Any]:
    return [statement.param(name) for name in ("stride", "padding", "dilation")]


def _add_product(graph: Graph, total: Ids, a: Ids, b: Ids, rank: int) -> None:
    total = total.swapaxes(-rank - 2, -rank - 1)
    total[...] = graph.union(total, _product(graph, a, b).reshape(total.shape))


def _convolve(graph: Graph, statement: Statement, images: Ids, kernels: Ids) -> Ids:
    stride, padding, dilation = _window(statement)
    rank, images = len(stride), padded(images, padding)
    features = np.zeros(_shape(statement), np.int32)
    for tap, met in each_tap(kernels.shape[-rank:], features.shape[-rank:], stride, dilation):
        _add_product(graph, features, kernels[tap], as_matrix(images[met], rank), rank)
    return features


def _convolve_to_images(graph: Graph, statement: Statement, features: Ids, kernels: Ids) -> Ids:
    (stride, padding, dilation), shape = _window(statement), _shape(statement)
    rank, images = len(stride), padded(np.zeros(shape, np.int32), padding)
    matrix = as_matrix(features, rank)
    for tap, met in each_tap(kernels.shape[-rank:], features.shape[-rank:], stride, dilation):
        _add_product(graph, images[met], kernels[tap].mT, matrix, rank)
    return images[..., *[slice(p, p + n) for p, n in zip(padding, shape[-rank:])]]


def _convolve_to_kernels(graph: Graph, statement: Statement, images: Ids, features: Ids) -> Ids:
    stride, padding, dilation = _window(statement)
    rank, images = len(stride), padded(images, padding)
    kernels, matrix = np.zeros(_shape(statement), np.int32), as_matrix(features, rank)
    for tap, met in each_tap(kernels.shape[-rank:], features.shape[-rank:], stride, dilation):
        kernels[tap] = _product(graph, matrix, as_matrix(images[met], rank).mT)
    return kernels


def indexed(
    graph: Graph, statement: Statement, x: Ids, indices: Sequence[Any], shape: Shape, *v: Ids
) -> Ids:
    """A gather or a scatter. The `indices` broadcast to `shape`; one that is None may be any."""
    axes = tuple(axis for axis, i in enumerate(indices) if i is None or not x.shape[axis])
    # A run that comes to an index out of range has no result, so any other will do.
    key = tuple(
        np.broadcast_to(0 if axis in axes else np.clip(np.int64(i), -n, n - 1), shape)
        for axis, (i, n) in enumerate(zip(indices, x.shape))
    )
    if not v:
        return (graph.merged(x, axes) if axes else x)[key]
    extent = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    places = np.arange(count := math.prod(extent)).reshape(extent)[key]
    if statement.op == "scatter" and not axes:
        x = np.array(x)
        x[key] = ZERO
    return graph.union(x, graph.grouped(count, places, v[0]).reshape(extent))


RULES: dict[str, Rule] = {
    **dict.fromkeys((*ELEMENTWISE, "special"), _elementwise),
    **dict.fromkeys(MOVES, _moved),
    **dict.fromkeys(having("reduces"), _reduced),
    **dict.fromkeys(("matmul", "chain_matmul"), lambda graph, _, a, b: _product(graph, a, b)),
    **dict.fromkeys(("solve", "chain_solve"), _solve),
    "add_slice": _add_slice,
    "check_defined": lambda graph, statement, x, fails: x,
    "cumulative_sum": _cumulative_sum,
    "fft": lambda graph, statement, z: _everywhere(statement, graph.merged(z, (-1,))),
    "convolve": _convolve,
    "convolve_to_images": _convolve_to_images,
    "convolve_to_kernels": _convolve_to_kernels,
}
