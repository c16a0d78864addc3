"""Exact, fast gradients of ordinary NumPy code.

`grad(f)` gives the gradient of a function, and `jit(grad(f))` gives it at full speed. Functions
such as these, which take a function and return another, are *transforms*. They nest in any order.

Arguments and results are *trees*: arrays and numbers, nested in tuples, lists, dicts, named tuples
and dataclasses. The examples in all docstrings assume these imports:

>>> import numpy as np
>>> import pyjdiff as pjd
>>> from pyjdiff import nn

The public modules are `tree`, `nn`, `optim`, `interop`, `julia` and `distributed`. Any name that
starts with an underscore is private.
"""

from pyjdiff import _ext as _ext  # registers the other libraries
from pyjdiff import _loops as _loops  # hooks the heads of loops
from pyjdiff import _numpy as _numpy  # registers NumPy's functions
from pyjdiff import distributed, interop, julia, nn, optim, tree
from pyjdiff._base.errors import DifferentiationError
from pyjdiff._ext.cupy.placing import to_device
from pyjdiff._ir.nans import debug_nans
from pyjdiff._loops.explain import explain
from pyjdiff._transforms.check import check_grads
from pyjdiff._transforms.control.checkpoint import checkpoint
from pyjdiff._transforms.control.cond import cond
from pyjdiff._transforms.control.custom_vjp import custom_vjp
from pyjdiff._transforms.control.loops import scan, while_loop
from pyjdiff._transforms.eval_shape import eval_shape
from pyjdiff._transforms.gradients import grad, stop_gradient, value_and_grad, vjp
from pyjdiff._transforms.jacobians import hessian, jacobian, jvp
from pyjdiff._transforms.jit import jit
from pyjdiff._transforms.program import trace
from pyjdiff._transforms.replacing import replace, restore
from pyjdiff._transforms.saving import load
from pyjdiff._transforms.solvers.implicit import implicit
from pyjdiff._transforms.vmap import vmap

__all__ = [
    "DifferentiationError",
    "check_grads",
    "checkpoint",
    "cond",
    "custom_vjp",
    "debug_nans",
    "distributed",
    "eval_shape",
    "explain",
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
    "replace",
    "restore",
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
