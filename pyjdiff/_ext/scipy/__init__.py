"""SciPy in terms of primitives. Each module is imported once the user has imported its namesake."""

import functools
import importlib.util
import math
import pkgutil
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from pyjdiff._base import libraries
from pyjdiff._base.extras import import_extra
from pyjdiff._capture.callables import has_own_rule, replacement_for, replaces, substitute
from pyjdiff._capture.lookup import replacement
from pyjdiff._capture.watching import call_watched
from pyjdiff._ext.scipy import values as values  # registers the values of four primitives
from pyjdiff._ext.scipy.stand_ins import call_library
from pyjdiff._numpy.handlers import HANDLER_LOADERS
from pyjdiff._numpy.plain import refuse_function
from pyjdiff._numpy.python_numbers import MATH, replace_math
from pyjdiff._trace.tape import Tape
from pyjdiff._transforms.jacobians import SPARSE_JACOBIANS

_INTEGRATORS = ("dblquad", "nquad", "odeint", "quad", "quad_vec", "solve_ivp", "tplquad")
#: Code that takes as many steps as its values need, which may be too few for their derivatives.
_CONVERGING = """
    optimize. differentiate. odr. _lib._elementwise_iterative_method.
    integrate._bvp integrate._cubature integrate._ivp integrate._ode integrate._quad_vec
    integrate._quadpack integrate._rules integrate._tanhsinh
    interpolate._bary_rational.AAA linalg._matfuncs.funm
    linalg._matfuncs.signm linalg._matfuncs_inv_ssq linalg._expm_frechet linalg.interpolative
    sparse.linalg._isolve sparse.linalg._eigen sparse.linalg._expm_multiply sparse.linalg._funm
    sparse.linalg._matfuncs sparse.linalg._onenormest sparse.linalg._svdp
"""
_NAMESAKES = {
    "kernel_density": "stats",
    "recursive_filters": "signal",
    "rotations": "spatial.transform",
}
_MODULES = [module.name for module in pkgutil.iter_modules(__path__)]


def _ours(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}")


def _load_handlers() -> None:
    for name in _MODULES:
        if f"scipy.{_NAMESAKES.get(name, name)}" in sys.modules:
            _ours(name)


class _AnyObject(libraries.LibraryType):
    def methods(self, cls: type) -> dict[str, Callable[..., Any]]:
        package = str(cls.__module__).partition("._")[0]
        is_known = package in ("scipy.sparse", "scipy.stats")
        return _ours(package.removeprefix("scipy.")).methods_of(cls) if is_known else {}


class _TracedSparse(libraries.LibraryType):
    def opened(self, value: Any) -> tuple[type, Any, list[Any]]:
        return _ours("sparsity.layouts").opened(value)


class _SuperLU(libraries.LibraryType):
    is_immutable = True


@replaces(methods_of=["scipy"])
def _method(_: Tape, f: Any) -> Any:
    """One that was bound outside the user's function, where no hook saw it."""
    return replacement(f.__self__, getattr(f, "__name__", "")) if type(f) is MethodType else None


@replaces(instances_of=[BuiltinFunctionType])
def _factors(_: Tape, f: Any) -> Any:
    is_solve = f.__name__ == "solve" and type(f.__self__).__name__ == "SuperLU"
    return functools.partial(_ours("sparse").solve_with_factors, f) if is_solve else None


@replaces(instances_of=["scipy"])
def _instance(tape: Tape, f: Any) -> Any:
    count = len(sys.modules)
    _load_handlers()  # they may bring a rule for its class
    return replacement(f, "__call__") if len(sys.modules) == count else replacement_for(tape, f)


@replaces(instances_of=[FunctionType])
def _solver(_: Tape, f: Any) -> Any:
    module = str(f.__module__)  # not its globals, which a decorator has from another module
    if module.startswith("scipy.sparse.linalg"):
        _ours("sparse")  # an operator may hide the only traced values, which would load it
    integrates = module.startswith("scipy.integrate") and f.__name__ in _INTEGRATORS
    # Their loops stop at a tolerance, so the derivative of their steps is not that of the solution.
    if integrates or module.startswith("scipy.optimize"):
        return functools.partial(_ours("solvers").call_solver, f)
    return None


@replaces(modules=["scipy.optimize._constraints"])
def _constraint(tape: Tape, f: Any) -> Any:
    """Loading that module registers what makes these objects from traced values."""
    _ours("constraints")
    return replacement_for(tape, f) if has_own_rule(tape, f) else None


@replaces(modules=["scipy"])
def _function(_: Tape, f: Any) -> Any:
    return functools.partial(call_watched, call_library, f)


def _sparse_jacobian(f: Callable[..., Any], argnums: Any) -> Callable[..., Any]:
    import_extra("scipy.sparse", "sparse=True", "nn")
    return _ours("sparsity.jacobians").sparse_jacobian(f, argnums)


def _special(name: str, equivalent: str, x: Any) -> Any:
    if importlib.util.find_spec("scipy") is None:
        refuse_function(f"math.{name}, unless SciPy is installed,")
    return getattr(importlib.import_module("scipy.special"), equivalent)(x)


for _name, _equivalent in {
    "erf": "erf",
    "erfc": "erfc",
    "gamma": "gamma",
    "lgamma": "gammaln",
}.items():
    replace_math(_f := getattr(math, _name), functools.partial(_special, _name, _equivalent))
    substitute({_f: MATH[_f]})

libraries.register_package("scipy", libraries.CALLED_AS_IS, libraries.PURE, libraries.OF_ARRAYS)
libraries.register_package("scipy", libraries.WITH_HANDLERS, libraries.TAKING_TRACERS)
libraries.register_package("scipy.", libraries.HOOKED_ON_DEMAND)
libraries.CONVERGING.update(f"scipy.{name}" for name in _CONVERGING.split())
libraries.IMPURE.update(("loadmat", "mmread"))
libraries.register_type("scipy", _AnyObject())
libraries.register_type("pyjdiff.TracedSparse", _TracedSparse())
for _package in ("scipy", "builtins"):  # its module depends on the release
    libraries.register_type(f"{_package}.SuperLU", _SuperLU())
HANDLER_LOADERS.append(_load_handlers)
SPARSE_JACOBIANS.append(_sparse_jacobian)
