"""Python's operators and subscripts, for every kind of value."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pyjdiff._capture.places import is_named
from pyjdiff._loops import arrays, indexing, lists, masks, objects, products
from pyjdiff._loops.context import Context
from pyjdiff._loops.cursors import cursor_of, python_integer
from pyjdiff._loops.emitter import ENDLESS
from pyjdiff._loops.objects import class_of, is_constant, special
from pyjdiff._loops.templates import call_template, elementwise
from pyjdiff._loops.values import (
    BOOL,
    INT,
    PYTHON_DTYPES,
    UNBOUND,
    Agent,
    Cursor,
    DType,
    Generator,
    Lazy,
    Number,
    Raises,
    Range,
    Ref,
    Scalar,
    Union,
    Unsupported,
    Value,
    bounds_of,
    dtype_of,
    is_array,
    is_number,
    is_static,
    types_of,
)

_INT, _BOOL = frozenset((int,)), frozenset((bool,))
_ON_INTEGERS = {"add": "add", "sub": "subtract", "mul": "multiply"}
_REFLECTED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def folded(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`f` of constants."""
    try:
        with np.errstate(all="raise", under="ignore"):
            result = f(*args, **kwargs)
    except Exception:
        raise Raises() from None
    if not is_constant(result):
        raise Unsupported(f"makes a {type(result).__name__}")
    return result


def python_bool(x: Scalar) -> Scalar:
    return x.of_types(_BOOL) if type(x) is Number else bool(x)


def negated(c: Context, x: Scalar) -> Scalar:
    return python_bool(c.e.apply("invert", x)) if type(x) is Number else not x


def single(c: Context, x: Value) -> Scalar:
    """The only element of an array."""
    if not is_array(x):
        return x
    c.e.check(c.e.apply("equal", arrays.size_of(c.e, x.shape), 1))
    return c.e.typed(arrays.element(c.e, x, [0] * len(x.shape)), x.dtype)


def length(c: Context, x: Value) -> Scalar:
    if (method := special(c, x, "__len__")) is not None:
        return c.call(method, [])
    found = (
        x.length
        if type(x) is Range
        else cursor_of(c, x).length
        if not is_array(x)
        else x.shape[0]
        if x.shape
        else None
    )
    if found is None or class_of(x).__name__ == "Cursor":
        raise Raises()
    return found.of_types(_INT) if type(found) is Number else found


def truth(c: Context, x: Value) -> Scalar:
    if type(x) is Number or is_array(x):
        x = single(c, x)
        return python_bool(x if x.dtype == BOOL else c.e.apply("not_equal", x, 0))
    if (method := special(c, x, "__bool__")) is not None:
        return truth(c, c.call(method, []))
    if (hasattr(class_of(x), "__len__") and not is_constant(x)) or type(x) is Range:
        return python_bool(c.e.apply("less", 0, length(c, x)))
    if is_constant(x):
        return bool(x)
    if type(x) is Cursor:  # it may be a view of a dict
        raise Unsupported("takes the truth of an iterator")
    if hasattr(class_of(x), "__bool__") or not (objects.is_instance(x) or objects.is_fixed(x)):
        raise Unsupported(f"takes the truth of a {class_of(x).__name__}")
    return True


def numeric(c: Context, f: Any, operands: Sequence[Value]) -> Value:
    """`f`, which works on each element."""
    given = [lists.as_data(c, x) for x in operands]
    given = [
        call_template(c.e, np.array, [x], {}, c.before_write) if type(x) in (list, tuple) else x
        for x in given
    ]
    if all(map(is_constant, given)):
        return folded(f, *given)
    for other in (x for x in given if not (is_number(x) or is_array(x))):
        raise Unsupported(f"computes with a {class_of(other).__name__}")
    return elementwise(c.e, f, given)


def unary(c: Context, name: str, x: Value) -> Value:
    if (method := special(c, x, f"__{name}__")) is not None:
        return c.call(method, [])
    if not (is_number(x) or is_array(x)):
        raise Raises()
    return numeric(c, getattr(operator, name), [x])


def _of_sequences(c: Context, name: str, a: Value, b: Value) -> Value:
    sequence, other = (a, b) if class_of(a) in (list, tuple) else (b, a)
    items, cls, result = lists.contents(c, sequence), class_of(sequence), None
    if isinstance(items, tuple) and name == "mul":
        is_long = type(other) is Number or (type(other) is int and other > lists.SHORT)
        if is_long and cls is list and len(items) == 1 and is_number(items[0]):
            return lists.repeated(
                c, items[0], c.e.apply("maximum", indexing.integer(c.e, other), 0)
            )
        result = items * other if type(other) is int else None
    elif isinstance(items, tuple) and name == "add" and class_of(other) is cls:
        result = items + more if isinstance(more := lists.contents(c, other), tuple) else None
    if result is None:
        raise Unsupported(f"compares or combines {cls.__name__}s in a way that cannot be compiled")
    return lists.new_list(c, result) if cls is list else result


def _cannot_overflow(x: Value) -> bool:
    """Whether it is an `int` so small that its sums and products need no check."""
    return is_number(x) and types_of(x) == _INT and max(map(abs, bounds_of(x))) < 2**31


def _shifted(c: Context, name: str, a: Value, b: Value) -> Value:
    if not (dtype_of(a) == INT and is_number(b) and dtype_of(b) == INT):
        raise Unsupported("shifts the bits of something other than 64-bit integers")
    for holds in c.e.apply("less_equal", 0, b), c.e.apply("less", b, 62):
        c.e.check(holds, c.e.gap("shifts by a count that is negative or very large"))
    return binary(c, "mul" if name == "lshift" else "floordiv", a, binary(c, "pow", 2, b))


def _has_identity(c: Context, x: Value) -> bool:
    """Whether it is equal to itself alone."""
    return objects.is_instance(x) and all(
        c.world.member(x.cls, name) is vars(object)[name] for name in ("__eq__", "__ne__")
    )


def _defers(c: Context, number: Value, other: Value) -> bool:
    """Whether a number leaves an operator to `other`. NumPy's first look for an array in it."""
    cls = class_of(other)
    if types_of(number) <= PYTHON_DTYPES.keys() or c.world.member(cls, "__array_ufunc__") is None:
        return True
    is_sequence = hasattr(cls, "__len__") and hasattr(cls, "__getitem__")
    return not (is_sequence or any(name.startswith("__array") for name in dir(cls)))


def binary(c: Context, name: str, a: Value, b: Value) -> Value:
    """`name` is that of a function in `operator`, without underscores."""
    f, e = getattr(operator, f"__{name}__"), c.e
    if (is_number(a) or is_array(a)) and (is_number(b) or is_array(b)):
        if name in _ON_INTEGERS and _cannot_overflow(a) and _cannot_overflow(b):
            return python_integer(e.apply(_ON_INTEGERS[name], a, b))
        if name in ("lshift", "rshift") and not (is_constant(a) and is_constant(b)):
            return _shifted(c, name, a, b)
        return products.matmul(c, a, b) if name == "matmul" else numeric(c, f, [a, b])
    if is_constant(a) and is_constant(b):
        return folded(f, a, b)
    if objects.is_instance(b) and class_of(a) is not b.cls and issubclass(b.cls, class_of(a)):
        raise Unsupported("combines an instance with one of a subclass")
    own, reflected = (
        special(c, a, f"__{name}__"),
        special(c, b, f"__{_REFLECTED.get(name, 'r' + name)}__"),
    )
    if own is not None or (reflected is not None and is_number(a) and _defers(c, a, b)):
        result = c.call(own, [b]) if own is not None else c.call(reflected, [a])
        if result is NotImplemented or type(result) is Union:
            raise Unsupported("has an operator that may give NotImplemented")
        return result
    if name in ("eq", "ne") and all(x is None or _has_identity(c, x) for x in (a, b)):
        return is_same(c, a, b) if name == "eq" else negated(c, is_same(c, a, b))
    kinds = {class_of(a), class_of(b)}
    if kinds == {type} and name in ("eq", "ne"):
        return f(a, b)
    if np.ndarray in kinds and kinds & {list, tuple} and name != "matmul":
        return numeric(c, f, [a, b])
    if name in ("eq", "ne") and any(
        is_number(x) and (y is None or type(y) is str) for x, y in ((a, b), (b, a))
    ):
        return name == "ne"
    if kinds & {list, tuple} and np.ndarray not in kinds:
        return _of_sequences(c, name, a, b)
    raise Unsupported(
        f"applies an operator to a {class_of(a).__name__} and a {class_of(b).__name__}"
    )


def in_place(c: Context, name: str, a: Value, b: Value) -> Value:
    if (method := special(c, a, f"__i{name}__")) is not None:
        return c.call(method, [b])
    if class_of(a) is list:
        if name != "add":
            raise Unsupported("repeats a list in place")
        c.call(objects.get_attribute(c, a, "extend"), [b])
        return a
    if not is_array(a):
        return binary(c, name, a, b)
    c.before_write()
    result = binary(c, name, a := c.kept(a), b)
    if not np.can_cast(dtype_of(result), a.dtype, "same_kind") or (
        is_array(result) and len(result.shape) > len(a.shape)
    ):
        raise Raises()
    arrays.assign(c.e, a, result)
    return a


def is_same(c: Context, a: Value, b: Value) -> Scalar:
    """`a is b`"""
    for x, y in ((a, b), (b, a)):
        if type(x) is Union:
            tests = (
                c.e.apply("bitwise_and", c.e.apply("equal", x.tag, tag), is_same(c, option, y))
                for tag, option in x.options.items()
            )
            return python_bool(functools.reduce(functools.partial(c.e.apply, "bitwise_or"), tests))
    for x, y in ((a, b), (b, a)):
        if type(x) is Number and type(y) is bool and x.types == _BOOL:
            return x if y else negated(c, x)
        if x is None or (type(x) is bool and not (type(y) is Number and bool in y.types)):
            return x is y
    if type(a) is type(b) is Agent and a.population is b.population:
        return python_bool(c.e.apply("equal", a.index, b.index))
    if all(
        type(x) in (Ref, Agent) or (is_named(x) and not type(x).__module__.startswith("pyjdiff"))
        for x in (a, b)
    ):
        return a is b
    raise Unsupported("asks whether two values are the very same object")


def contains(c: Context, container: Value, item: Value) -> Scalar:
    if objects.is_dict(container):
        return negated(c, is_unbound(c, c.fetch(container, objects.key_of(item))))
    if is_constant(item) and (
        is_constant(container)
        or (type(container) is frozenset and all(map(is_constant, container)))
    ):
        return folded(operator.contains, container, item)
    options = (
        tuple(container)
        if type(container) is frozenset
        else lists.contents(c, container)
        if class_of(container) in (list, tuple)
        else None
    )
    if (
        type(options) is not tuple
        or not all(is_constant(x) or indexing.is_integer(x) for x in options)
        or not (is_number(item) or is_constant(item))
    ):
        raise Unsupported(f"looks for a value in a {class_of(container).__name__}")
    tests = [truth(c, binary(c, "eq", item, x)) for x in options]
    return python_bool(functools.reduce(functools.partial(c.e.apply, "bitwise_or"), tests, False))


def is_unbound(c: Context, value: Value) -> Scalar:
    tags = [tag for tag, x in value.options.items() if x is UNBOUND] if type(value) is Union else []
    return c.e.apply("equal", value.tag, tags[0]) if tags else value is UNBOUND


def _entry_by_number(c: Context, table: Value, key: Number) -> Value:
    found, e = objects.entries(c, table), c.e
    if not 0 < len(found) <= lists.MOST_CASES or any(
        type(x) is not int or abs(x) >= ENDLESS for x in found
    ):
        raise Unsupported("looks up a dict by a key that changes")
    tests = [e.apply("equal", key, x) for x in found]
    e.check(functools.reduce(functools.partial(e.apply, "bitwise_or"), tests))
    return c.cases(key, {k: lambda x=x: x for k, x in found.items()})  # type: ignore[misc]


def get_item(c: Context, container: Value, key: Value) -> Value:
    e = c.e
    if is_array(container):
        x = (
            c.kept(container)
            if not (type(container) is Lazy and container.is_view)
            else arrays.materialised(e, container)
        )
        if masks.selects(x, key):
            return masks.taken(c, x, key)
        if not indexing.is_basic(key):
            return call_template(
                e, operator.getitem, [x, lists.as_data(c, key)], {}, c.before_write
            )
        view = indexing.selected(e, x, key)
        if indexing.gives_element(x, key):
            return arrays.element(e, view, ())
        return (
            view
            if x is container or not container.is_view
            else Lazy(
                view.shape,
                view.dtype,
                functools.partial(arrays.element, e, view),
                ((view, True),),
                True,
            )
        )
    if (method := special(c, container, "__getitem__")) is not None:
        return c.call(method, [key])
    if objects.is_dict(container):
        if type(key) is Number and indexing.is_integer(key):
            return _entry_by_number(c, container, indexing.integer(e, key))
        return c.bound(c.fetch(container, objects.key_of(key)))
    if isinstance(container, tuple) or lists.is_list(container):
        return lists.item(c, container, key)
    if is_constant(container) and is_constant(key):
        return folded(operator.getitem, container, key)
    if (
        type(container) is Number
        and key == ()
        and not container.types & {int, float, bool, complex}
    ):
        return container
    raise Unsupported(f"takes an item of a {class_of(container).__name__}")


def storable(c: Context, value: Value, dtype: DType) -> Value:
    """`value`, as NumPy converts it for an array of this `dtype`."""
    if isinstance(value, tuple) or lists.is_list(value):
        value = lists.as_data(c, value)
        value = (
            value
            if is_array(value)
            else call_template(c.e, np.array, [value], {"dtype": dtype}, c.before_write)
        )
    if not (is_number(value) or is_array(value)) or (
        dtype_of(value).kind == "c" and dtype.kind != "c"
    ):
        raise Unsupported(f"puts a {class_of(value).__name__} into an array of {dtype}")
    if is_array(value) or dtype.kind not in "iu" or dtype_of(value) in (dtype, BOOL):
        return value
    if type(value) is not Number:
        return folded(dtype.type, value)
    whole = indexing.whole_part(c.e, value) if value.dtype.kind == "f" else c.e.cast(value, INT)
    limits = np.iinfo(dtype)
    c.e.check(c.e.apply("less_equal", max(int(limits.min), -ENDLESS), whole))
    c.e.check(c.e.apply("less_equal", whole, min(int(limits.max), ENDLESS)))
    return whole


def set_item(c: Context, container: Value, key: Value, value: Value) -> None:
    if is_array(container):
        c.before_write()
        x = c.kept(container)
        is_fixed = is_number(value) and is_static(x.shape)
        if masks.selects(x, key) and not (is_fixed and is_static(key.shape)):
            masks.put(c, x, key, storable(c, value, x.dtype))
        elif not indexing.is_basic(key):
            if not (x.is_writeable and is_static(x.shape)):
                raise Unsupported("writes into an array that is read-only, or whose size changes")
            call_template(
                c.e,
                operator.setitem,
                [x, lists.as_data(c, key), lists.as_data(c, value)],
                {},
                c.before_write,
            )
        elif indexing.gives_element(x, key) and is_array(value) and value.shape:
            raise Unsupported("puts an array into a single element")
        else:
            arrays.assign(c.e, indexing.selected(c.e, x, key), storable(c, value, x.dtype))
    elif (method := special(c, container, "__setitem__")) is not None:
        c.call(method, [key, value])
    elif objects.is_dict(container):
        objects.set_entry(c, container, key, value)
    elif lists.is_list(container):
        lists.set_item(c, container, key, value)
    else:
        raise Unsupported(f"assigns to an item of a {class_of(container).__name__}")


def unpacked(c: Context, value: Value, count: int | None = None) -> list[Value]:
    """All its items, of which there must be `count`, or a known number."""
    if type(value) is tuple:
        items = list(value)
    else:
        cursor = cursor_of(c, c.call(list, [value]) if type(value) is Generator else value)
        if count is None and (type(cursor.length) is not int or cursor.length > lists.MOST_CASES):
            raise Unsupported("unpacks something long, or whose length changes")
        c.e.check(count is None or c.e.apply("equal", cursor.length, count))
        items = [cursor.item(i) for i in range(cursor.length if count is None else count)]
    if count is not None and len(items) != count:
        raise Raises()
    return items
