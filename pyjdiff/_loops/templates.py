"""What an operator or a library's function computes, as the tracer records it for some types.

So a loop has the dtypes, checks and functions that any other code has. A *template* is traced
once, on made-up values from which nothing may be decided, and is then written into each loop.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from pyjdiff._base.errors import name_of
from pyjdiff._base.trees import Structure, flatten, unflatten
from pyjdiff._capture.callees import intercept
from pyjdiff._capture.given import ON_CHANGE, RUNNING
from pyjdiff._capture.places import is_atom
from pyjdiff._ir.program import IR, needed_in
from pyjdiff._loops import mixed
from pyjdiff._loops.arrays import converted, element, is_dense, is_ordered, mapped, materialised
from pyjdiff._loops.emitter import Emitter
from pyjdiff._loops.inlining import CHECKS, inline
from pyjdiff._loops.values import (
    BOOL,
    FLOAT,
    INT,
    NUMBER_DTYPES,
    PYTHON_DTYPES,
    DType,
    Lazy,
    Number,
    Scalar,
    Unsupported,
    Value,
    View,
    common_dtype,
    is_array,
    is_static,
    lesser_dtype,
)
from pyjdiff._numpy.errstate import raised_errors
from pyjdiff._trace.scopes import Region
from pyjdiff._trace.session import is_numeric, leaf_value, tracing
from pyjdiff._trace.tape import bind
from pyjdiff._trace.ties import apart_from_ties
from pyjdiff._trace.tracer import ARRAY, NUMPY_SCALAR, PYTHON_NUMBER, Kind, Tracer, node_of, peek

#: A float and an integer to try. Most functions take the first pair.
_SAMPLES = ((0.6, 1), (1.7, 0))


class Argument(NamedTuple):
    cls: type
    dtype: DType
    shape: tuple[int, ...] = ()
    order: Literal["C", "F"] = "C"


class Constant:
    """Equal only to one that is the same, unlike 0.0 and -0.0, or 1 and True."""

    def __init__(self, value: Any) -> None:
        self.value, self._key = value, (type(value), repr(value) if is_atom(value) else id(value))

    def __eq__(self, other: object) -> bool:
        return type(other) is Constant and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


class Member(NamedTuple):
    """A method or an attribute of its first argument, as a function."""

    name: str
    is_called: bool

    def __call__(self, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        member = getattr(owner, self.name)
        return member(*args, **kwargs) if self.is_called else member


class Result(NamedTuple):
    cls: type
    #: The position of the argument that it is a view of, if any.
    base: int | None
    is_writeable: bool
    #: Whether NumPy lays it out by rows.
    is_ordered: bool
    #: Whether it is that very argument, as with `out`.
    is_base: bool = False


class Template(NamedTuple):
    #: From the arguments and the `constants` to the traced results, and then the changed arguments.
    program: IR
    needed: frozenset[int]
    constants: list[Any]
    structure: Structure
    #: For each leaf, a `Result` or else a `Constant`.
    leaves: list[Any]
    changed: list[int]


def describe(f: Any) -> str:
    return f.name if type(f) is Member else name_of(f)


def _sample(argument: Argument, samples: tuple[float, int]) -> Any:
    shape, dtype = argument.shape, argument.dtype
    if dtype.kind not in "fc":
        return np.full(shape, samples[1], dtype, argument.order)
    # As a matrix it is positive definite.
    pattern = 1 + np.eye(shape[-2], shape[-1]) if len(shape) > 1 else 1
    return np.full(shape, samples[0] * pattern, dtype, argument.order)


def _built(signature: Any, tracers: Iterator[Any]) -> Any:
    if type(signature) is Argument:
        return next(tracers)
    if type(signature) is Constant:
        return signature.value
    cls, parts = signature
    items = [_built(part, tracers) for part in parts]
    return slice(*items) if cls is slice else cls(items)


def _arguments_in(signature: Any) -> Iterator[Argument]:
    if type(signature) is Argument:
        yield signature
    elif type(signature) is not Constant:
        for part in signature[1]:
            yield from _arguments_in(part)


def _varied(signature: Any, changes: dict[int, Argument]) -> Any:
    """With other arguments at some positions."""
    positions = itertools.count()

    def vary(part: Any) -> Any:
        if type(part) is Argument:
            return changes.get(next(positions), part)
        return part if type(part) is Constant else (part[0], tuple(map(vary, part[1])))

    return vary(signature)


def _leaf(leaf: Any, tracers: list[Tracer]) -> Result | Constant:
    if type(leaf) is Tracer:
        bases = (i for i, x in enumerate(tracers) if x is leaf or x is leaf._base)
        is_ordered = np.asarray(peek(leaf)).flags.c_contiguous
        is_base = any(x is leaf for x in tracers)
        return Result(type(peek(leaf)), next(bases, None), leaf._writeable, is_ordered, is_base)
    if type(leaf) is np.ndarray and is_numeric(leaf):
        return Result(np.ndarray, None, leaf.flags.writeable, leaf.flags.c_contiguous)
    if not is_atom(leaf):
        raise TypeError
    return Constant(leaf)


def _kind_of(cls: type) -> Kind:
    return ARRAY if cls is np.ndarray else PYTHON_NUMBER if cls in PYTHON_DTYPES else NUMPY_SCALAR


def _trace(f: Any, signature: Any, names: tuple[str, ...], samples: tuple[float, int]) -> Template:
    arguments = list(_arguments_in(signature))
    with apart_from_ties(), tracing(True, ()) as tape, warnings.catch_warnings(action="ignore"):
        inputs = [tape.input(_sample(x, samples)) for x in arguments]
        with Region(tape, inputs, mapped=True, made_up=True) as region:
            tracers = [Tracer(node, _kind_of(x.cls)) for node, x in zip(region.inputs, arguments)]
            firsts, args = [x._node for x in tracers], _built(signature, iter(tracers))
            count, call = len(args) - len(names), f if type(f) is Member else intercept(f)
            found, structure = flatten(call(*args[:count], **dict(zip(names, args[count:]))))
            leaves = [_leaf(x, tracers) for x in found]
            outputs = [leaf_value(x) for x, leaf in zip(found, leaves) if type(leaf) is Result]
            changed = [i for i, x in enumerate(tracers) if x._node is not firsts[i]]
            outputs += [node_of(tracers[i]) for i in changed]
            program, captures = region.extract(
                tape.read(bind("tuple", list(map(tape.read, outputs))))
            )
        if tape.unrepeatable is not None:
            raise TypeError
    needed, constants = frozenset(needed_in(program, CHECKS)), [x.value for x in captures]
    return Template(program, needed, constants, structure, leaves, changed)


def _settings() -> Any:
    """What else a template depends on, besides the functions that the user has replaced."""
    return raised_errors(), RUNNING.keys


@functools.lru_cache(maxsize=8192)
def _template(f: Any, signature: Any, names: tuple[str, ...], settings: Any) -> Template | None:
    """None if it raises or is refused."""
    for samples in _SAMPLES:
        try:
            return _trace(f, signature, names, samples)
        except Exception:
            continue
    return None


def _required(f: Any, signature: Any, names: tuple[str, ...] = ()) -> Template:
    if (template := _template(f, signature, names, _settings())) is None:
        raise Unsupported(f"calls {describe(f)} with arguments for which that cannot be compiled")
    return template


def _representative(types: frozenset[type], dtype: DType) -> type:
    """The class to compute with: Python's own if it may be, since that has the most checks."""
    own = next((cls for cls, given in PYTHON_DTYPES.items() if given == dtype), None)
    return own if own and not types.isdisjoint(PYTHON_DTYPES) else dtype.type


def _result_dtype(template: Template) -> DType | None:
    (leaf,) = template.leaves
    return template.program.output_type.elements[0].dtype if type(leaf) is Result else None  # type: ignore[union-attr]


@functools.lru_cache(maxsize=8192)
def _of_numbers(
    f: Any, operands: tuple[Any, ...], settings: Any
) -> tuple[Template, DType, frozenset[type], list[tuple[bool, ...]]]:
    """For a function of numbers. Each operand is a `Constant`, or classes and their dtype.

    Last come the flags of the operands of two kinds with which the result is of its lesser kind.
    """

    def template_for(classes: Sequence[Any]) -> Template:
        parts = tuple(x if type(x) is Constant else Argument(x, NUMBER_DTYPES[x]) for x in classes)
        template = _required(f, (list, parts))
        if template.structure is not None or _result_dtype(template) is None:
            raise Unsupported(f"calls {describe(f)}, which does not give one number")
        return template

    main = template_for([x if type(x) is Constant else _representative(*x) for x in operands])
    dtype: Any = _result_dtype(main)
    results: dict[tuple[Any, ...], type] = {}
    for classes in itertools.product(*[[x] if type(x) is Constant else x[0] for x in operands]):
        template = template_for(classes)
        cls: Any = template.leaves[0].cls
        results[classes] = _result_dtype(template).type if cls is np.ndarray else cls  # type: ignore[union-attr]
    if common_dtype(types := frozenset(results.values())) != dtype:
        raise Unsupported("computes with a number whose type differs from step to step")
    cases = {
        tuple(
            mixed.is_lesser_kind(NUMBER_DTYPES[cls], x[0])
            for cls, x in zip(classes, operands)
            if type(x) is not Constant and lesser_dtype(x[0]) is not None
        )
        for classes, result in results.items()
        if mixed.is_lesser_kind(NUMBER_DTYPES[result], types)
    }
    return main, dtype, types, sorted(cases)


ON_CHANGE.extend((_template.cache_clear, _of_numbers.cache_clear))


def _is_any_of(e: Emitter, cases: list[tuple[bool, ...]], flags: list[Scalar]) -> Scalar:
    def is_so(flag: Scalar, wanted: bool) -> Scalar:
        return flag if wanted else e.apply("invert", e.typed(flag, BOOL))

    return mixed.any_of(e, (mixed.all_of(e, map(is_so, flags, case)) for case in cases))


def _key(x: Value) -> Any:
    if is_array(x):
        return frozenset((x.dtype.type,)), x.dtype
    return (x.types, x.dtype) if type(x) is Number else Constant(x)


def elementwise(e: Emitter, f: Any, operands: Sequence[Value]) -> Value:
    """`f` of numbers, or of each element of arrays. Some operand is not constant."""
    template, dtype, types, cases = _of_numbers(f, tuple(map(_key, operands)), _settings())
    given = [x for x in operands if is_array(x) or type(x) is Number]

    def compute(*numbers: Scalar) -> Scalar:
        inputs = [x if type(x) is Number else e.cast(x, y.dtype) for x, y in zip(numbers, given)]
        return inline(e, template.program, template.needed, inputs, template.constants)[0]

    is_lesser = _is_any_of(e, cases, [x.is_lesser for x in given if mixed.is_mixed(x)])
    if any(is_array(x) and x.shape for x in given):
        if cases:
            mixed.stop_if(e, is_lesser)
        return mapped(e, compute, given, dtype)
    result = e.typed(compute(*[element(e, x, ()) for x in given]), dtype).of_types(types)
    if cases:
        return mixed.result(e, result, types, is_lesser)
    if np.int64 in types and result.high - result.low == math.inf:  # NumPy's integers wrap around
        result.low, result.high = -math.inf, math.inf
    return result


def _signature(value: Value, found: list[Value]) -> Any:
    if type(value) is Number:
        if len(value.types) > 1 and value.dtype not in (
            FLOAT,
            PYTHON_DTYPES[int],
            PYTHON_DTYPES[bool],
        ):
            raise Unsupported("computes with a number whose type differs from step to step")
        found.append(value)
        return Argument(
            next(iter(value.types)) if len(value.types) == 1 else value.dtype.type, value.dtype
        )
    if is_array(value):
        if not is_static(value.shape):
            raise Unsupported(
                "passes an array whose size changes to a function that needs a fixed one"
            )
        found.append(value)
        return Argument(np.ndarray, value.dtype, value.shape)
    if type(value) in (tuple, list):
        return type(value), tuple(_signature(item, found) for item in value)
    if not (is_atom(value) or type(value) is type):
        raise Unsupported(f"passes a {getattr(value, 'cls', type(value)).__name__} to a library")
    return Constant(value)


def _outcome(template: Template | None) -> Any:
    """All that it gives but the numbers."""
    if template is None:
        return None
    constants = [leaf for leaf in template.leaves if type(leaf) is Constant]
    return constants, template.program.output_type


def _with_integers(
    e: Emitter, variant: Callable[[dict[int, Argument]], Template | None], given: list[Value]
) -> Scalar | None:
    """Stop where the integers among numbers of two kinds would change what a call gives.

    But if they only make its one number an integer, give the flag for that.
    """
    flags = {i: x.is_lesser for i, x in enumerate(given) if mixed.is_mixed(x)}

    def with_integers(positions: Any) -> Template | None:
        return variant(dict.fromkeys(positions, Argument(np.int64, INT)))

    if not flags or _outcome(with_integers(flags)) == (usual := _outcome(variant({}))):
        return None
    needed = [i for i in flags if _outcome(with_integers(flags.keys() - {i})) == usual]
    is_lesser = (
        mixed.all_of(e, map(flags.get, needed)) if needed else mixed.any_of(e, flags.values())
    )
    if all(
        t
        and t.structure is None
        and _result_dtype(t) == dtype
        and t.leaves[0].cls is not np.ndarray
        for t, dtype in ((variant({}), FLOAT), (with_integers(needed), INT))
    ):
        return is_lesser
    mixed.stop_if(e, is_lesser)
    return None


def _with_orders(
    e: Emitter, variant: Callable[[dict[int, Argument]], Template | None], given: list[Value]
) -> list[Any]:
    """The leaves, of which those are not ordered that follow an argument which may not be."""
    leaves = variant({}).leaves  # type: ignore[union-attr]
    by_columns = {
        i: Argument(np.ndarray, x.dtype, x.shape, "F")
        for i, x in enumerate(given)
        if not is_ordered(e, x)
    }
    other = variant(by_columns)
    return [
        leaf._replace(is_ordered=False)
        if type(leaf) is Result and not (other and other.leaves[i].is_ordered)
        else leaf
        for i, leaf in enumerate(leaves)
    ]


def call_template(
    e: Emitter,
    f: Any,
    args: Sequence[Value],
    kwargs: dict[str, Value],
    before_write: Callable[[], None],
) -> Value:
    """`f` of numbers and of arrays with fixed shapes, in tuples and lists."""
    given: list[Value] = []
    signature = _signature([*args, *kwargs.values()], given)
    template = _required(f, signature, tuple(kwargs))

    def variant(changes: dict[int, Argument]) -> Template | None:
        return _template(f, _varied(signature, changes), tuple(kwargs), _settings())

    is_mixed = any(type(x) is Number and len(x.types) > 1 for x in given)
    if is_mixed and any(x.dtype.itemsize < 8 and x.dtype.kind != "b" for x in given):
        raise Unsupported("computes with a number whose type differs from step to step")
    orders = {x for x in (*args, *kwargs.values()) if type(x) is str}
    if orders & {"K", "A"} or (
        ("F" in orders or f is np.asfortranarray)
        and any(type(x) is View and len(x.shape) > 1 and not is_dense(e, x) for x in given)
    ):
        raise Unsupported("depends on the order of an array in memory")
    if any(type(given[i]) is Lazy and given[i].is_view for i in template.changed):
        raise Unsupported("writes into a view that cannot be told from a copy")
    is_lesser, results = _with_integers(e, variant, given), _with_orders(e, variant, given)
    if template.changed:
        before_write()
        given = [materialised(e, x) if type(x) is Lazy else x for x in given]
    outputs = iter(
        inline(e, template.program, template.needed, given, template.constants, template.changed)
    )
    leaves = [
        leaf.value
        if type(leaf) is Constant
        else _result(e, leaf, next(outputs), given, template.changed)
        for leaf in results
    ]
    if is_lesser is not None:
        return mixed.result(e, leaves[0], leaves[0].types | {np.int64}, is_lesser)
    return unflatten(template.structure, iter(leaves))


def _result(
    e: Emitter, result: Result, value: Value, given: list[Value], changed: list[int]
) -> Value:
    if result.cls is not np.ndarray:
        return e.typed(element(e, value, ()), NUMBER_DTYPES[result.cls]).of_types(
            frozenset((result.cls,))
        )
    base = None if result.base is None else given[result.base]
    if result.is_base and result.base in changed:
        return base
    if (
        type(base) is View
        and type(value) is View
        and value.memory is base.memory
        and is_dense(e, base)
    ):
        return View(
            value.memory,
            value.offset,
            value.shape,
            value.strides,
            value.is_writeable and result.is_writeable,
        )
    copy = converted(e, value)
    copy.is_view = type(base) is View or (type(base) is Lazy and base.is_view)
    copy.is_ordered = result.is_ordered
    return copy
