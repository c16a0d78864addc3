"""An `Operation` in PyTorch's autograd."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pyjdiff._base.errors import explain
from pyjdiff._base.trees import unflatten
from pyjdiff._ext.frameworks.operation import Converted, Operation, split_arguments


def _outside_dynamo(f: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.compile` would trace our code. Its tracer is slow to import, so wait for the user."""

    @functools.wraps(f)
    def call(*args: Any) -> Any:
        return (torch.compiler.disable(f) if "torch._dynamo" in sys.modules else f)(*args)

    return call


@_outside_dynamo
def call(converted: Converted, arguments: Any) -> Any:
    tensors, rest = split_arguments(arguments, torch.is_tensor, _wanted)
    operation = Operation.of(converted, rest).recording_for(_wanted(tensors))
    outputs = _Function.apply(operation, *tensors)
    return unflatten(operation.shared.structure, iter(outputs))


def _wanted(tensors: list[Any]) -> list[int]:
    return [i for i, x in enumerate(tensors) if torch.is_grad_enabled() and _requires_grad(x)]


def _requires_grad(tensor: Any) -> bool:
    """At any level: each transform of `torch.func` wraps the tensors of the one around it."""
    functorch = torch._C._functorch
    is_wrapped = functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.requires_grad or (is_wrapped and _requires_grad(functorch.get_unwrapped(tensor)))


def _as_array(tensor: Any) -> Any:
    try:
        array = tensor.detach().resolve_conj().resolve_neg().numpy()
    except TypeError:
        cause = f"NumPy cannot read a {tensor.dtype}, {tensor.layout} tensor on {tensor.device}."
        raise TypeError(explain(cause, "Pass a dense CPU tensor of float32 or float64.")) from None
    array.flags.writeable = False  # PyTorch would not know of a write
    return array


def _as_tensor(array: Any, may_be_shared: bool) -> Any:
    is_unfit = not array.flags.writeable or min(array.strides, default=0) < 0
    return torch.from_numpy(np.array(array) if is_unfit or may_be_shared else array)


def _has_gradient(tensor: Any) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(operation: Operation, *tensors: Any) -> tuple[Any, ...]:
        outputs = operation.run(list(map(_as_array, tensors)))
        return tuple(_as_tensor(output, operation.may_return_shared_arrays) for output in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.operation = inputs[0]
        ctx.save_for_backward(*inputs[1:], *(output[-1:] if ctx.operation.gives_ticket else ()))
        ctx.has_gradient = list(map(_has_gradient, output))

    @staticmethod
    @_outside_dynamo
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors, needed = ctx.saved_tensors, ctx.needs_input_grad[1:]
        positions = [i for i, is_needed in enumerate(needed) if is_needed]
        pullback = ctx.operation.pullback(len(tensors), positions)
        seeds = [seed for seed, is_float in zip(cotangents, ctx.has_gradient) if is_float]
        gradients = dict(zip(positions, _Function.apply(pullback, *tensors, *seeds)))
        return None, *map(gradients.get, range(len(needed)))

    @staticmethod
    def vmap(info: Any, axes: Any, operation: Operation, *tensors: Any) -> tuple[Any, int]:
        if not info.batch_size:
            cause = "A function from to_torch is under a vmap over an empty batch."
            way_out = "Only a call gives the shapes of its results, so leave empty batches out."
            raise ValueError(explain(cause, way_out))
        members = []
        for member in range(info.batch_size):
            rows = [x if a is None else x.select(a, member) for x, a in zip(tensors, axes[1:])]
            members.append(_Function.apply(operation, *rows))
        return tuple(map(torch.stack, zip(*members))), 0
