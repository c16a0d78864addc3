"""The tree that a saved program returns, as JSON."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from pyjdiff._base.errors import explain
from pyjdiff._base.trees import Recipe, Structure
from pyjdiff._ir.saved.inference import Malformed
from pyjdiff._trace.tracer import Kind

_SEQUENCES = {"tuple": tuple, "list": list}
_DICTS = {"dict": dict, "ordered": OrderedDict}


def _fields(kind: Any, detail: Any) -> list[str] | None:
    """Of a named tuple or a dataclass."""
    if hasattr(kind, "__dataclass_fields__"):
        return [*detail.fields, *detail.extras]
    return list(kind._fields) if hasattr(kind, "_fields") else None


def _plain(value: Any, role: str) -> Any:
    if type(value) not in (str, int):
        cause = f"The result has a {role} of type {type(value).__name__}, which cannot be saved."
        raise TypeError(explain(cause, "Use a string or an integer."))
    return value


def encode_tree(structure: Structure, leaves: Iterator[Any]) -> list[Any]:
    """Each of `leaves` is the kind of a computed one, or a fixed value."""
    if structure is None:
        leaf = next(leaves)
        return ["computed", leaf.name] if type(leaf) is Kind else ["fixed", _plain(leaf, "leaf")]
    kind, detail, parts = structure
    if isinstance(detail, Recipe):
        cause = f"The result holds a {kind.__name__}, which cannot be saved."
        raise TypeError(explain(cause, "Return its arrays."))
    children = [encode_tree(part, leaves) for part in parts]
    if (fields := _fields(kind, detail)) is not None:
        return ["record", kind.__name__, fields, children]
    if issubclass(kind, dict):
        keys = [_plain(key, "key") for key in detail[0]]
        return ["ordered" if kind is OrderedDict else "dict", keys, children]
    return ["none"] if kind is type(None) else [kind.__name__, children]


def _record(name: str, fields: list[Any], within: Structure) -> Structure:
    if within is None or (within[0].__name__, _fields(*within[:2])) == (name, fields):
        return within
    return next(filter(None, (_record(name, fields, child) for child in within[2])), None)


def decode_tree(layout: Any, arguments: Structure, leaves: list[Any]) -> Structure:
    """No class is imported: a record takes that of its like among the `arguments`, or is a dict."""

    def decoded(children: list[Any]) -> tuple[Structure, ...]:
        return tuple([decode_tree(child, arguments, leaves) for child in children])

    match layout:
        case ["computed", str(name)] if name in Kind.__members__:
            leaves.append(Kind[name])
            return None
        case ["fixed", str(value) | int(value)]:
            leaves.append(value)
            return None
        case ["none"]:
            return type(None), None, ()
        case ["tuple" | "list" as name, list(children)]:
            return _SEQUENCES[name], None, decoded(children)
        case ["record", str(name), list(fields), list(children)] if len(fields) == len(children):
            if like := _record(name, fields, arguments):
                return like[0], like[1], decoded(children)
            return decode_tree(["ordered", fields, children], arguments, leaves)
        case ["dict" | "ordered" as name, list(keys), list(children)] if all(
            type(key) in (str, int) for key in keys
        ) and len(set(keys)) == len(keys) == len(children):
            return _DICTS[name], (tuple(keys), None, ()), decoded(children)
    raise Malformed("the tree of the result is amiss")
