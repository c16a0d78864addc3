"""Functions on trees, which are arrays and numbers nested in containers.

The containers are tuples, lists, dicts, named tuples and dataclasses. Any other object is a *leaf*,
except for `None`, which is a tree without leaves.

A dataclass is rebuilt field by field, without its `__init__` or `__post_init__`. If a
differentiated one has float attributes that are not fields, it is refused, since they may have been
derived from the fields.
"""

import contextlib as _contextlib
import math as _math
import typing as _typing
from collections import abc as _abc

import numpy as _np

from pyjdiff._base import trees as _structure
from pyjdiff._base import warnings as _warnings
from pyjdiff._numpy import containers as _containers
from pyjdiff._numpy import creation as _creation
from pyjdiff._trace import devices as _devices
from pyjdiff._trace import tape as _tape
from pyjdiff._trace import tracer as _tracer

__all__ = ["leaves", "map", "ravel"]

_Tree = _typing.Any


def leaves(tree: _Tree) -> list[_typing.Any]:
    """Return the leaves of `tree`, depth first. Those of a dict are in the order of its sorted
    keys.

    >>> pjd.tree.leaves({"w": [1.0, 2.0], "b": 3.0, "unused": None})
    [3.0, 1.0, 2.0]
    """
    return _structure.flatten(tree)[0]


def map(f: _abc.Callable[..., _typing.Any], tree: _Tree, *rest: _Tree) -> _Tree:
    """Return a tree like `tree` that holds the result of `f` for each leaf.

    The trees in `rest` must have the same structure, and their leaves are further arguments of `f`.

    >>> params, gradient = {"w": 1.0, "b": 2.0}, {"w": 4.0, "b": -2.0}
    >>> pjd.tree.map(lambda p, g: p - 0.5 * g, params, gradient)
    {'w': -1.0, 'b': 3.0}
    """
    return _structure.map_leaves(f, tree, *rest)


def _as_array(leaf: _typing.Any, device: int | None) -> _typing.Any:
    if _devices.is_device_array(leaf := _tracer.lift(leaf)):
        return leaf
    return _devices.moved(_creation.as_array(leaf), device)


def ravel(tree: _Tree) -> tuple[_typing.Any, _abc.Callable[[_typing.Any], _Tree]]:
    """Return all the numbers in `tree` as one vector, and a function that turns a vector back.

    Both work inside a traced function, so an optimiser that wants a vector can fit a tree.

    >>> flat, unravel = pjd.tree.ravel({"w": np.array([1.0, 2.0]), "b": 0.5})
    >>> flat
    array([0.5, 1. , 2. ])
    >>> pjd.grad(lambda v: np.sum(unravel(v)["w"] ** 2))(flat)
    array([0., 2., 4.])

    The vector is complex if any leaf is, and real leaves are then read back from its real part.
    Each leaf comes back in its own dtype, so write `30.0` and not `30` for a parameter. An integer
    or a boolean gets no gradient, and differentiating through one gives a warning.
    """
    found, structure = _structure.flatten(tree)
    device = _devices.device_of((tree,), {}) if _tape.CURRENT.tape is None else None
    arrays = [_as_array(leaf, device) for leaf in found]
    layout = [(array.shape, array.dtype) for array in arrays]
    is_scalar = [
        not (isinstance(_tracer.peek(leaf), _np.ndarray) or _devices.is_device_array(leaf))
        for leaf in found
    ]
    with _devices.placed(device) if device is not None else _contextlib.nullcontext():
        flat = _np.concatenate([array.ravel() for array in arrays]) if arrays else _np.zeros(0)
    size = flat.size
    discrete = [i for i, array in enumerate(arrays) if array.dtype.kind in "biu" and array.size]

    def unravel(vector: _typing.Any) -> _Tree:
        vector = _as_array(vector, None)
        if vector.shape != (size,):
            raise ValueError(f"unravel takes a vector of shape ({size},), not {vector.shape}")
        if discrete and _containers.holds_differentiated(vector):
            paths = _structure.paths(structure, "tree")
            _warnings.warn(
                f"unravel rounds {', '.join(paths[i] for i in discrete)} to whole numbers, whose "
                "gradient is zero. Give ravel floats, such as 30.0 for 30, and keep counts and "
                "options out of the tree."
            )
        pieces, start = [], 0
        for (shape, dtype), scalar in zip(layout, is_scalar):
            stop = start + _math.prod(shape)
            piece = vector[start:stop].reshape(shape)
            with piece.device if _devices.is_device_array(piece) else _contextlib.nullcontext():
                piece = (piece if dtype.kind == "c" else piece.real).astype(dtype)
            pieces.append(piece[()] if scalar else piece)
            start = stop
        return _structure.unflatten(structure, iter(pieces))

    return flat, unravel
