"""An `Operation` in PyTorch's autograd."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pyjdiff._errors import explain
from pyjdiff._interop.operation import Operation, split_arguments
from pyjdiff._structure import unflatten


def call(f: Callable[..., Any], repeat: Callable[..., Any], arguments: Any) -> Any:
    tensors, rest = split_arguments(arguments, torch.is_tensor, _wanted)
    operation = Operation(f, repeat, rest)
    outputs = _apply(operation, tensors)
    return unflatten(operation.structure, iter(outputs))


def _wanted(tensors: list[Any]) -> tuple[int, ...]:
    return tuple(i for i, x in enumerate(tensors) if x.requires_grad and torch.is_grad_enabled())


def _apply(operation: Operation, tensors: list[Any]) -> tuple[Any, ...]:
    return _Function.apply(_Call(operation, _wanted(tensors)), *tensors)


@dataclasses.dataclass
class _Call:
    """Not a tuple, which `torch.func` would take apart."""

    operation: Operation
    wanted: tuple[int, ...]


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
    def forward(call: _Call, *tensors: Any) -> tuple[Any, ...]:
        operation = call.operation
        outputs = operation.run(list(map(_as_array, tensors)), call.wanted)
        return tuple(_as_tensor(output, operation.may_return_shared_arrays) for output in outputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.has_gradient = list(map(_has_gradient, output))

    @staticmethod
    def backward(ctx: Any, *cotangents: Any) -> tuple[Any, ...]:
        tensors = ctx.saved_tensors
        positions = tuple(i for i, is_needed in enumerate(ctx.needs_input_grad[1:]) if is_needed)
        pullback = ctx.call.operation.pullback(len(tensors), positions)
        if positions != ctx.call.wanted:  # nested transforms of `torch.func` each want their own
            pullback.known = None
        seeds = [seed for seed, is_float in zip(cotangents, ctx.has_gradient) if is_float]
        gradients = dict(zip(positions, _apply(pullback, [*tensors, *seeds])))
        return None, *map(gradients.get, range(len(tensors)))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], call: _Call, *tensors: Any) -> tuple[Any, int]:
        members = []
        for member in range(info.batch_size):
            own = dataclasses.replace(call.operation)
            rows = [x if a is None else x.select(a, member) for x, a in zip(tensors, axes[1:])]
            members.append(_apply(own, rows))
            call.operation.structure = own.structure
        return tuple(map(torch.stack, zip(*members))), 0
