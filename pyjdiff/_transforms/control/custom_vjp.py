"""`custom_vjp`: a function with a gradient of the user's own."""

import functools
import inspect
import operator
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from pyjdiff._base.errors import check_callable, explain, name_of
from pyjdiff._base.trees import Structure, flatten, paths, same_container, sketch, unflatten
from pyjdiff._capture.bypassing import is_differentiated_within
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.state.bodies import SealedScope
from pyjdiff._ir.program import IR, NOTHING, ZERO, ArrayType, TupleType, type_of
from pyjdiff._numpy.creation import operand
from pyjdiff._trace.labels import as_leaf, check_unlabelled
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.session import is_float, output_value, replace_tracers, results_of
from pyjdiff._trace.tape import CURRENT, Node, Tape, bind_known, cast, refuse
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, Kind, Tracer, kind_of, lift, node_of, wrap
from pyjdiff._transforms.control.black_boxes import (
    call_black_box,
    call_linear_black_box,
    traced_or_called,
)
from pyjdiff._transforms.control.bodies import Function, trace_body, unshared
from pyjdiff._transforms.control.linearity import (
    ABSENT_RULE,
    LINEAR_RULE,
    NONLINEAR_RULE,
    is_affine,
)
from pyjdiff._transforms.control.side_results import inside_rule, noting_side_results
from pyjdiff._transforms.control.subprograms import over_shared_operands
from pyjdiff._transforms.control.templates import returning


class _Nesting(threading.local):
    """Rules may call their own function, so the open derivatives bound how deep they go."""

    rules = 0
    backward_rules = 0
    limit = 0


_NESTING = _Nesting()


@contextmanager
def _counted(name: str) -> Iterator[None]:
    setattr(_NESTING, name, getattr(_NESTING, name) + 1)
    try:
        yield
    finally:
        setattr(_NESTING, name, getattr(_NESTING, name) - 1)


class custom_vjp:
    """Give `f` a gradient that you write yourself. Use it as a decorator, and then call `defvjp`.

    Under differentiation, `fwd(*args)` runs in place of `f`, and returns the result and any
    *residuals* that the gradient needs. `bwd(residuals, cotangent)` takes those and the gradient of
    the result, and returns a tuple with the gradient of each argument.

    >>> @pjd.custom_vjp
    ... def cube(x):
    ...     return x**3
    >>> cube.defvjp(lambda x: (cube(x), x), lambda x, g: (3 * x**2 * g,))
    >>> pjd.grad(cube)(2.0)
    12.0

    The arguments at `nondiff_argnums` may be anything, and get no gradient. Test a rule with
    `check_grads`, since pyjdiff believes it. `replace` gives one to a function inside a package.
    See `docs/guides/rules.md`.

    - `bwd` is traced when `f` is called, with a made-up cotangent. Higher derivatives differentiate
      `bwd` and the residuals.
    - `jvp` transposes `bwd`, and refuses one that is not linear in the cotangent, such as one that
      clips it. `jacobian` then uses reverse mode.
    - The result is always a copy, and `fwd` may not write into its traced arguments.
    - `f` may not close over a differentiated value, since the rule would drop its gradient.

    Black boxes
    -----------

    `f`, `fwd` and `bwd` may call Numba, C or Fortran. pyjdiff first tries to trace each of them.
    One that needs real arrays becomes a *black box*, which the compiled program calls on new arrays
    each time, also under `jit` and `vmap` and in loops.

    >>> from scipy.linalg.blas import dnrm2
    >>> length = pjd.custom_vjp(lambda x: dnrm2(x))
    >>> length.defvjp(lambda x: (dnrm2(x), x), lambda x, g: (g * x / dnrm2(x),))
    >>> pjd.jit(pjd.grad(length))(np.array([3.0, 4.0]))
    array([0.6, 0.8])

    - A black box must be a function of its arguments alone; anything else that it reads is read
      when it runs. It is called a few extra times while tracing, and refused if its results differ.
    - Floats that it leaves in an outside array, attribute or variable have no gradient. Rules may
      read them, and any other traced code that does is refused.
    - Under `jit`, `vmap` or a loop, its results and residuals must be arrays and numbers, and it
      may not close over a traced value.
    - Its arrays are contiguous, in Fortran's order if they were so when it was traced.
    - It has a first derivative only. `jvp` calls `bwd` once for each element of the result, and
      checks that it is linear. `jacobian` uses reverse mode.
    - A program that holds one cannot be saved, or run on a GPU.
    """

    __module__ = "pyjdiff"

    def __init__(self, f: Function, nondiff_argnums: Sequence[int] = ()) -> None:
        check_callable(f, "custom_vjp")
        # Not its module: an object from "numpy" would be taken for one of NumPy's functions.
        functools.update_wrapper(self, f, ("__name__", "__qualname__", "__doc__"), ())
        self._f, self._fixed = f, sorted(map(operator.index, nondiff_argnums))
        self._rule: tuple[Function, Function] | None = None

    def defvjp(self, fwd: Function, bwd: Function) -> None:
        """Set the rule.

        `fwd(*args)` returns `(result, residuals)`. `bwd(residuals, cotangent)` returns a tuple with
        the gradient of each argument, or None for zero. The arguments at `nondiff_argnums` come
        first in the call to `bwd`, and have no place in its tuple.
        """
        check_callable(fwd, "defvjp")
        check_callable(bwd, "defvjp")
        self._rule = fwd, bwd

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tape = CURRENT.tape
        if self._rule is None:
            cause = f"{name_of(self._f)} is a custom_vjp without a rule."
            raise TypeError(explain(cause, "Give it one with .defvjp(fwd, bwd)."))
        if tape is None:
            return unshared(self._f(*args, **kwargs))
        call = _Call(tape, self._f, _by_position(self._f, args, kwargs), self._fixed)
        tape.froze_floats |= bool(call.nodes)
        if not _NESTING.rules:
            # Forward mode takes two reverse passes.
            _NESTING.limit = 2 * tape.differentiated_regions.bit_count()
        with inside_rule(tape):
            if call.levels and _NESTING.backward_rules <= _NESTING.limit:
                with _counted("rules"):
                    return call.with_rule(*self._rule)
            result = unshared(traced_or_black_box(tape, self._f, call.args))
        if not call.levels and is_differentiated_within(result):
            call.refuse_unruled()
        return call.without_rule(result) if _NESTING.rules and call.nodes else result


def traced_or_black_box(tape: Tape, f: Function, args: Sequence[Any]) -> Any:
    replayed = tape.replayed

    def call() -> Any:
        with noting_side_results(tape, f, args):
            return call_black_box(tape, f, args, replayed)

    return traced_or_called(tape, lambda: intercept(f)(*args), call, replayed)


def _by_position(f: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The rule takes every argument by position, those with defaults too."""
    # Under a decorator of another kind, such as a compiler's, there may be a function too.
    if isinstance(f, (FunctionType, MethodType)) or (kwargs and hasattr(f, "__wrapped__")):
        bound = inspect.signature(f).bind(*args, **kwargs)
        bound.apply_defaults()
        args, kwargs = bound.args, {k: v for k, v in bound.kwargs.items() if k in kwargs}
    if kwargs:
        cause = f"The rule of {name_of(f)} cannot take the keyword-only {', '.join(kwargs)}."
        raise TypeError(explain(cause, "Make it positional, in a wrapper if need be."))
    return args


class _Call:
    def __init__(self, tape: Tape, f: Function, args: tuple[Any, ...], fixed: list[int]) -> None:
        if not all(0 <= position < len(args) for position in fixed):
            cause = f"nondiff_argnums is {fixed}, but {name_of(f)} got {len(args)} argument(s)."
            raise TypeError(explain(cause, "Count them from 0."))
        self.tape, self.name, self.args, self.fixed = tape, name_of(f), args, fixed
        leaves, self.structure = flatten(tuple(a for i, a in enumerate(args) if i not in fixed))
        self.leaves = [lift(as_leaf(leaf)) for leaf in leaves]
        self.traced = [i for i, x in enumerate(self.leaves) if type(x) is Tracer and is_float(x)]
        self.nodes = [tape.detached(tape.read(node_of(self.leaves[i]))) for i in self.traced]
        #: The regions that will differentiate this call.
        self.levels = tape.differentiated_regions & functools.reduce(
            operator.or_, (node.regions for node in self.nodes), 0
        )

    def with_rule(self, fwd: Function, bwd: Function) -> Any:
        with SealedScope(self.tape, (fwd, bwd, self.args)):
            packed, structure, kinds = self._record_rule(fwd, bwd)
        self.tape.expired.remove(packed.id)
        return unflatten(structure, results_of(packed, kinds))

    def _record_rule(self, fwd: Function, bwd: Function) -> tuple[Node, Structure, list[Kind]]:
        tape = self.tape
        with Region(tape, self.nodes, differentiated=False) as region:
            result, residuals = self._forward(fwd, region.inputs)
            leaves, structure = flatten(result)
            check_unlabelled(leaves, f"The result of {name_of(fwd)}")
            results = [tape.detached(tape.read(output_value(fwd, leaf))) for leaf in leaves]
            kinds = [kind_of(lift(leaf)) for leaf in leaves]
            if any(node.is_differentiated for node in region.captures.values()):
                self.refuse_unruled()

        replayed, fixed = tape.replayed, [self.args[i] for i in self.fixed]
        likes = {i: ArrayType(x.dtype, x.shape) for i, x in zip(self.traced, self.nodes)}
        arguments = _Arguments(self.name, self.structure, likes)

        @functools.wraps(bwd, updated=())
        def gradients(cotangents: list[Any], saved: Any) -> list[Any]:
            cotangent = unflatten(structure, iter(cotangents))
            return arguments.checked_gradients(bwd, intercept(bwd)(*saved[0], saved[1], cotangent))

        @functools.wraps(bwd, updated=())
        def backward(cotangents: list[Any]) -> list[Any]:
            saved, types = (fixed, residuals), returning([node.value for node in self.nodes])
            return traced_or_called(
                tape,
                lambda: gradients(unshared(cotangents), saved),
                lambda: call_linear_black_box(tape, gradients, cotangents, saved, types, replayed),
                replayed,
            )

        # What the cotangents will depend on is not known yet, so they count as differentiated.
        with _counted("backward_rules"), Region(tape) as unknown:
            zeros = [np.zeros(node.shape, node.dtype) for node in results]
            # Dividing by these zeros must neither warn nor, as with Python's numbers, raise.
            like = [kind if kind is ARRAY else NUMPY_SCALAR for kind in kinds]
            regions = [unknown.bit] * len(zeros)
            with np.errstate(divide="ignore", invalid="ignore"):
                body = trace_body(tape, backward, zeros, like, "custom_vjp", regions, made_up=True)
        (program,), shared = over_shared_operands(body)
        has_offset = any(np.any(np.abs(sample) > 0) for sample in body.samples)
        rule = LINEAR_RULE if is_affine(program, len(zeros)) and not has_offset else NONLINEAR_RULE
        return self._statement(results, shared, program, rule), structure, kinds

    def _forward(self, fwd: Function, inputs: list[Node]) -> Any:
        """`fwd` on values hidden from the innermost derivative, which the rule serves."""
        innermost, leaves = 1 << (self.levels.bit_length() - 1), list(self.leaves)
        check_unlabelled([leaves[i] for i in self.traced], f"An argument of {self.name}")
        for i, node in zip(self.traced, inputs):
            node.regions &= ~innermost
            leaves[i] = wrap(node, kind_of(leaves[i]))
            leaves[i]._body = None  # the caller would not see a write, so it is refused
        others = iter(unflatten(self.structure, iter(leaves)))
        args = [a if i in self.fixed else next(others) for i, a in enumerate(self.args)]
        pair = traced_or_black_box(self.tape, fwd, args)
        if type(pair) not in (tuple, list) or len(pair) != 2:
            cause = f"custom_vjp needs a pair from {name_of(fwd)}."
            raise TypeError(explain(cause, "Return (result, residuals)."))
        return pair

    def refuse_unruled(self) -> NoReturn:
        refuse(
            f"{self.name} reads a differentiated value that its rule gives no gradient.",
            "Pass the value as an argument, outside nondiff_argnums. If an object holds it, write "
            "a function that takes it out and calls a rule for arrays.",
        )

    def without_rule(self, result: Any) -> Any:
        """`result`, through which a gradient is refused, since it would bypass the rule."""

        def refusing(tracer: Tracer) -> Any:
            node = self.tape.detached(node_of(tracer))
            types = TupleType(tuple(type_of(argument.value) for argument in self.nodes))
            cotangent = NOTHING._replace(op="input", type=type_of(node.value))
            zeros = NOTHING._replace(args=(ZERO,) * len(self.nodes), type=types)
            packed = self._statement([node], [], IR((cotangent, zeros), 1, types), ABSENT_RULE)
            return next(results_of(packed, [tracer._kind]))

        return replace_tracers(result, refusing)

    def _statement(self, results: list[Node], shared: list[Any], backward: IR, rule: int) -> Node:
        operands, value = [*results, *shared, *self.nodes], tuple(node.value for node in results)
        return bind_known("custom_vjp", operands, value, backward, len(results), rule)


class _Arguments(NamedTuple):
    """What `bwd` must return. A program may keep this, so it holds none of their values."""

    owner: str
    structure: Structure
    #: For each traced leaf, by its position.
    types: dict[int, ArrayType]

    def checked_gradients(self, bwd: Function, returned: Any) -> list[Any]:
        """The gradients of the traced leaves, out of what `bwd` has `returned`."""
        found = _leaves_like(
            self.structure, tuple(returned) if type(returned) is list else returned
        )
        if found is None:
            cause = (
                f"{name_of(bwd)} returned {sketch(flatten(returned)[1])}, "
                f"but the arguments of {self.owner} are {sketch(self.structure)}."
            )
            raise TypeError(explain(cause, "Return a tuple with a gradient, or None, for each."))
        gradients, names = [], paths(self.structure, "gradients")
        for i, (dtype, shape, _) in self.types.items():
            value = np.zeros(shape) if found[i] is None else operand(lift(found[i]))
            if value.shape != shape:
                cause = f"{name_of(bwd)} returned {names[i]} with the shape {value.shape}."
                raise ValueError(explain(cause, f"Give it its argument's, {shape}."))
            gradients.append(wrap(cast(value, dtype)))
        return gradients


def _leaves_like(structure: Structure, tree: Any) -> list[Any] | None:
    """The leaves of a `tree` like `structure`, in which None stands for any part; if it is one."""
    if tree is None or structure is None:
        return [tree] * len(paths(structure))
    leaves, given = flatten(tree)
    if given is None or not same_container(structure, given):
        return None
    remaining, found = iter(leaves), []
    for expected, child in zip(structure[2], given[2]):
        part = _leaves_like(expected, unflatten(child, remaining))
        if part is None:
            return None
        found += part
    return found
