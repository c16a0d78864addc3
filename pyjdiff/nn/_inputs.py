"""The inputs of layers, as arrays and as descriptions of arrays."""

from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._base.trees import flatten, map_leaves
from pyjdiff._ir.program import Shape
from pyjdiff._numpy.containers import lift_all
from pyjdiff._numpy.creation import as_array
from pyjdiff._numpy.foreign_data import Data, as_numbers
from pyjdiff._trace.labels import without_labels
from pyjdiff._transforms.eval_shape import ShapeDtype

#: A NumPy array, or a tracer that stands for one.
Array = Any
Arrays = dict[str, Array]


def as_operand(x: Any) -> Array:
    """An array, a number or a nested list of them as one array, traced if any part is.

    float16 becomes float32.
    """
    x = as_numbers(x) if Data.exist else x
    x = as_array(lift_all(without_labels(x)))
    return x.astype(np.float32) if x.dtype == np.float16 else x


def as_arrays(tree: Any) -> Any:
    """With a NumPy array in place of each table, tensor or other kind of array."""
    return map_leaves(lambda x: as_operand(x) if hasattr(x, "__array__") else x, tree)


def describe(x: Any) -> Any:
    """The `ShapeDtype` of an input. A tree of arrays keeps its containers."""
    if _is_numbers(x):
        return _described(as_operand(x))
    return map_leaves(_described, x)


def _is_numbers(x: Any) -> bool:
    """Whether it is a number, or a nested list of them."""
    if type(x) in (list, tuple):
        return all(map(_is_numbers, x))
    is_scalar = getattr(x, "shape", None) == () and hasattr(x, "__array__")
    return is_scalar or isinstance(x, (int, float, complex))


def _described(x: Any) -> Any:
    if not isinstance(getattr(x, "dtype", None), (np.dtype, type)):
        if not hasattr(x, "__array__"):
            return x
        x = as_operand(x)
    return ShapeDtype(x.shape, np.float32 if x.dtype == np.float16 else x.dtype)


def sample(tree: Any) -> Any:
    """With an array in place of each description: floats are 1, and indices are 0."""

    def filled(x: Any) -> Any:
        is_description = type(x) is ShapeDtype
        return (
            np.broadcast_to(x.dtype.type(x.dtype.kind not in "iu"), x.shape)
            if is_description
            else x
        )

    return map_leaves(filled, tree)


def shape_of(x: Any) -> Shape:
    """The shape of an input or its description. A list counts as its first axis."""
    x = describe(x)
    if isinstance(x, (list, tuple)):
        return (len(x), *shape_of(x[0]))
    if type(x) is not ShapeDtype:
        cause = f"A layer that takes an array was given a {type(x).__name__}."
        raise TypeError(explain(cause, "Pass the parameters, and then an array."))
    return x.shape


def shapes_of(x: Any) -> Any:
    """For a message: the shape of an input, or a tree of those of its arrays."""
    x = describe(x)
    shapes = {getattr(leaf, "shape", None) for leaf in flatten(x)[0]}
    if type(x) is list and len(shapes) == 1 and None not in shapes:
        return shape_of(x)
    return map_leaves(lambda leaf: getattr(leaf, "shape", leaf), x)


def _dtypes(x: Any) -> list[np.dtype[Any]]:
    return [leaf.dtype for leaf in flatten(describe(x))[0] if type(leaf) is ShapeDtype]


def float_dtype(x: Any) -> np.dtype[Any]:
    """For what is multiplied with the input: float32 for float32, and else float64."""
    return np.dtype(np.float32 if _dtypes(x)[:1] == [np.float32] else np.float64)


def default_dtype(x: Any) -> np.dtype[Any]:
    """float64 only if the input has it, so that indices and masks never widen a network."""
    is_double = any(dtype in (np.float64, np.complex128) for dtype in _dtypes(x))
    return np.dtype(np.float64 if is_double else np.float32)


def check_generator(owner: object, rng: Any) -> None:
    if not isinstance(rng, np.random.Generator):
        cause = f"{owner} draws random numbers, and its rng is {type(rng).__name__}."
        raise TypeError(explain(cause, "Pass a generator, such as np.random.default_rng(0)."))
