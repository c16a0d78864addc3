"""Exact, fast gradients of ordinary NumPy code."""

from pyjdiff import _numpy as _numpy  # registers NumPy's functions with the tracer
from pyjdiff import distributed, interop, julia, nn, optim, tree
from pyjdiff._check import check_grads
from pyjdiff._control.checkpoint import checkpoint
from pyjdiff._control.cond import cond
from pyjdiff._control.custom_vjp import custom_vjp
from pyjdiff._control.loops import scan, while_loop
from pyjdiff._devices.arrays import to_device
from pyjdiff._errors import DifferentiationError
from pyjdiff._eval_shape import eval_shape
from pyjdiff._gradients import grad, stop_gradient, value_and_grad, vjp
from pyjdiff._host.implicit import implicit
from pyjdiff._jacobians import hessian, jacobian, jvp
from pyjdiff._jit import jit
from pyjdiff._nans import debug_nans
from pyjdiff._program import trace
from pyjdiff._saved.program import load
from pyjdiff._vmap import vmap

__all__ = [
    "DifferentiationError",
    "check_grads",
    "checkpoint",
    "cond",
    "custom_vjp",
    "debug_nans",
    "distributed",
    "eval_shape",
    "grad",
    "hessian",
    "implicit",
    "interop",
    "jacobian",
    "jit",
    "julia",
    "jvp",
    "load",
    "nn",
    "optim",
    "scan",
    "stop_gradient",
    "to_device",
    "trace",
    "tree",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
