"""NumPy and Julia functions as differentiable operations of PyTorch and JAX.

The extras `torch` and `jax` install those frameworks. Arguments and results are trees. `f` gets the
framework's arrays as read-only NumPy arrays on the same memory, and any other argument as it is. A
plain `f` is traced for every gradient, and its results are copied. `pjd.jit(f)` is compiled, as is
its gradient. Complex gradients follow each framework's own convention. Under the framework's
`vmap`, `f` is called once for each member.

The forward pass keeps its program and a copy of the values that it read, random numbers included.
Derivatives of any order come from those, so state may change before the backward pass. In three
cases `f` runs again, and the call is refused if it then reads anything else:

- For a second or higher derivative through a custom rule.
- Where Python has branched on a tie, whose other side is not in the program.
- When JAX has compiled or batched the call, and later calls with other state have recorded 64 MB.
"""

import functools as _functools
import importlib as _importlib
from collections.abc import Callable as _Callable
from typing import Any as _Any

from pyjdiff._base.errors import check_callable as _check_callable
from pyjdiff._base.extras import import_extra as _import_extra
from pyjdiff._ext.frameworks.operation import Converted as _Converted

__all__ = ["to_jax", "to_torch"]


def to_torch(f: _Callable[..., _Any]) -> _Callable[..., _Any]:
    """`f` as a function of trees of CPU tensors, which PyTorch can differentiate in reverse mode.

    It works with `backward`, `create_graph`, and `grad`, `vjp`, `jacrev` and `vmap` of
    `torch.func`. Inside `torch.compile` it is a break in the graph, so `fullgraph=True` raises. So
    do forward mode, `vmap` over an empty batch, and tensors that are not dense, on the CPU and of a
    NumPy dtype. PyTorch takes over the results of a `pjd.jit(f)` without a copy.

    >>> import torch
    >>> roughness = pjd.interop.to_torch(lambda x: np.sum(np.diff(x) ** 2))
    >>> x = torch.tensor([0.0, 1.0, 3.0], requires_grad=True)
    >>> roughness(x).backward()
    >>> x.grad
    tensor([-2., -2.,  4.])
    """
    return _converted(f, "torch")


def to_jax(f: _Callable[..., _Any]) -> _Callable[..., _Any]:
    """`f` as a function of trees of JAX arrays, which JAX can differentiate in reverse mode.

    It works with `jax.grad` and `jax.vjp` to any order, `jax.jit` and `jax.vmap`. Forward mode
    raises, and so does `jax.hessian`: nest `jax.jacrev` instead.

    Under `jax.jit`, the shapes of the result come from `pjd.eval_shape`. If `f` branches on values,
    it is instead called once on ones. Results are narrowed to 32 bits unless JAX has 64 enabled.

    >>> import jax
    >>> roughness = pjd.interop.to_jax(lambda x: np.sum(np.diff(x) ** 2))
    >>> jax.grad(roughness)(np.float32([0.0, 1.0, 3.0]))
    Array([-2., -2.,  4.], dtype=float32)
    """
    return _converted(f, "jax")


def _converted(f: _Callable[..., _Any], framework: str) -> _Callable[..., _Any]:
    _check_callable(f, f"to_{framework}")
    _import_extra(framework, f"pjd.interop.to_{framework}", framework)
    call = _importlib.import_module(f"pyjdiff._ext.{framework}.function").call
    function = _Converted(f)

    @_functools.wraps(f, updated=())
    def converted(*args: _Any, **kwargs: _Any) -> _Any:
        return call(function, (args, kwargs))

    return converted
