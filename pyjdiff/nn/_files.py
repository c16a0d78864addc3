"""Trees as safetensors files. `docs/internals/formats.md#checkpoints` describes the format."""

import copy
import dataclasses
import hashlib
import itertools
import json
import os
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pyjdiff._base.errors import explain
from pyjdiff._base.extras import import_extra
from pyjdiff._base.trees import Structure, flatten, unflatten
from pyjdiff._base.writing import write_atomically
from pyjdiff._trace.tape import refuse
from pyjdiff._trace.tracer import Tracer, lift
from pyjdiff._transforms.devices import follows_devices

VERSION = "2"
_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = "pyjdiff.version", "pyjdiff.tree", "pyjdiff.sha256"

_DTYPES = {
    "BOOL": np.dtype("?"),
    "C64": np.dtype("<c8"),
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    **{f"{k.upper()}{8 * size}": np.dtype(f"<{k}{size}") for k in "iu" for size in (1, 2, 4, 8)},
}

Place = tuple[Any, ...]


@follows_devices
def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a tree of arrays, numbers, strings and `None` as a safetensors file.

    The file at `path` is replaced all at once, so an interruption leaves the old one whole. For a
    generator, save `rng.bit_generator.state`. See `docs/internals/formats.md#checkpoints`.

    A dict of arrays is stored under its own keys. So after `nn.save(path, params | buffers)`,
    PyTorch takes it with `model.load_state_dict(safetensors.torch.load_file(path))`.

    >>> nn.save("run.safetensors", {"params": {"weight": np.ones(2)}, "epoch": 3})
    >>> nn.load("run.safetensors")
    {'params': {'weight': array([1., 1.])}, 'epoch': 3}
    """
    library = import_extra("safetensors.numpy", "pjd.nn.save", "nn")
    tensors: dict[str, Any] = {}
    layout = json.dumps(_encode(tree, (), tensors), separators=(",", ":"))
    metadata = {_VERSION_KEY: VERSION, _TREE_KEY: layout, _CHECKSUM_KEY: _checksum(layout, tensors)}
    write_atomically(path, library.save(tensors, metadata))


@follows_devices
def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """The tree that `save` wrote, or the flat dict of arrays in any other safetensors file.

    A file that has been damaged since `save` raises `ValueError`. No code is run, so named tuples
    and dataclasses come back as dicts of their fields. With `like`, the result has that tree's
    containers, and the file must have its keys and shapes.

    >>> import collections
    >>> Line = collections.namedtuple("Line", "slope offset")
    >>> nn.save("line.safetensors", Line(2.0, 1.0))
    >>> nn.load("line.safetensors"), nn.load("line.safetensors", like=Line(0.0, 0.0))
    ({'slope': 2.0, 'offset': 1.0}, Line(slope=2.0, offset=1.0))

    To run PyTorch's weights, write them with
    `safetensors.torch.save_file(model.state_dict(), path)`, and call `net(nn.load(path), x)`: the
    buffers are found among the parameters. float16 and bfloat16 are read as float32. To train
    further, first take the buffers out, with
    `buffers = {name: params.pop(name) for name in net.init_buffers(x)}`.
    """
    library = import_extra("safetensors", "pjd.nn.load", "nn")
    contents = Path(path).read_bytes()
    try:
        entries = dict(library.deserialize(contents))
    except library.SafetensorError as error:
        cause = f"{path} is not a safetensors file, or not a whole one ({error})."
        raise ValueError(explain(cause, _advice(contents))) from None
    header = json.loads(contents[8 : 8 + int.from_bytes(contents[:8], "little")])
    metadata = header.pop("__metadata__", None) or {}
    tensors = {name: _array(path, name, **entries[name]) for name in header}
    if metadata.keys().isdisjoint((_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY)):
        # Weights to compute with, and float16 cannot be traced.
        tree = {k: a.astype(np.float32) if a.dtype == np.float16 else a for k, a in tensors.items()}
    else:
        _check_intact(path, metadata, tensors)
        try:
            tree = _decode(json.loads(metadata[_TREE_KEY]), tensors)
            if tensors:
                raise ValueError(f"it leaves out {sorted(tensors)}")
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"The tree that {path} describes does not fit its tensors ({error!r})."
            way_out = "Save it again; safetensors.numpy.load_file reads the bare tensors."
            raise ValueError(explain(cause, way_out)) from None
    return tree if like is None else _fitted(path, tree, like, ())


def _checksum(layout: str, tensors: dict[str, Any]) -> str:
    """Of the contents and not of the file, which safetensors is free to lay out as it likes."""
    names, codes = sorted(tensors), {dtype: code for code, dtype in _DTYPES.items()}
    types = [[name, codes[tensors[name].dtype], tensors[name].shape] for name in names]
    digest = hashlib.sha256(json.dumps([layout, types], separators=(",", ":")).encode())
    for name in names:
        digest.update(tensors[name].reshape(-1).view(np.uint8))
    return digest.hexdigest()


def _check_intact(path: object, metadata: dict[str, str], tensors: dict[str, Any]) -> None:
    version, checksum = metadata.get(_VERSION_KEY), metadata.get(_CHECKSUM_KEY)
    if version not in (None, "1", VERSION):
        cause = f"{path} has format version {version}, not 1 or {VERSION}."
        raise ValueError(explain(cause, "Upgrade pyjdiff."))
    if version == "1" and checksum is None:
        return
    if version != VERSION or checksum != _checksum(metadata.get(_TREE_KEY, ""), tensors):
        cause = f"{path} has been altered since it was saved: its checksum does not match."
        raise ValueError(explain(cause, "Copy it again, or use an earlier checkpoint."))


def _advice(contents: bytes) -> str:
    if contents.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x04", b"\x80\x05")):
        return (
            "It looks like a zip archive or a pickle, as torch.save and np.savez write. From "
            "PyTorch, use safetensors.torch.save_file(model.state_dict(), path)."
        )
    if contents.startswith(b"version https://git-lfs"):
        return "It is a Git LFS pointer: fetch the file itself with git lfs pull."
    return "Check the path, and that the file was copied in full and in binary mode."


def leaf_names(structure: Structure) -> list[str]:
    """The name in a file of each leaf of a tree, in the order of `flatten`."""
    names: dict[int, str] = {}
    # Not integers, which a dataclass does not count among its leaves unless they are fields.
    positions = map(float, itertools.count())
    pending: list[tuple[Place, Any]] = [((), unflatten(structure, positions))]
    for place, tree in pending:
        if (children := children_of(tree)) is not None:
            pending += [((*place, key), child) for key, child in children.items()]
        elif tree is not None:
            names[int(tree)] = _name(place)
    return [names[position] for position in range(len(names))]


def _name(place: Place) -> str:
    return ".".join(map(str, place)) or "value"


def children_of(tree: Any) -> dict[Any, Any] | None:
    """By key, field or position. None for a leaf."""
    if isinstance(tree, Mapping):
        return dict(tree)
    if isinstance(tree, (list, tuple)):
        return dict(zip(getattr(tree, "_fields", range(len(tree))), tree))
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        structure: Structure = flatten(tree)[1]
        assert structure is not None
        return {name: getattr(tree, name) for name in structure[1].fields + structure[1].extras}
    return None


def _encode(tree: Any, place: Place, tensors: dict[str, Any]) -> list[Any]:
    """The layout of `tree`, whose arrays are added to `tensors`."""
    if type(tree := lift(tree)) is Tracer:
        refuse("pjd.nn.save was given a traced value.", "Return it, and save it outside.")
    if tree is None or type(tree) in (bool, int, float, str):
        return ["value", tree]
    if (children := children_of(tree)) is None:
        return _encode_array(tree, place, tensors)
    for key in children:
        if type(key) not in (str, int):
            cause = f"pjd.nn.save was given the key {key!r}, of type {type(key).__name__}."
            raise TypeError(explain(cause, "Use strings or Python integers as keys."))
    layouts = [[key, _encode(child, (*place, key), tensors)] for key, child in children.items()]
    if type(tree) in (list, tuple):
        return [type(tree).__name__, [layout for _, layout in layouts]]
    return ["dict", layouts]


def _encode_array(leaf: Any, place: Place, tensors: dict[str, Any]) -> list[Any]:
    is_array = hasattr(leaf, "__array__") and not np.ma.isMaskedArray(leaf)
    array = np.asarray(leaf if is_array or type(leaf) is complex else None)
    array = array.astype(array.dtype.newbyteorder("<"), order="C", copy=False)
    if array.dtype not in (*_DTYPES.values(), np.dtype("<c16")):
        what = f"an array of {array.dtype}" if is_array else f"a {type(leaf).__name__}"
        way_out = "Save arrays of numbers, numbers and strings"
        if isinstance(leaf, np.random.Generator):
            way_out += "; for a generator, rng.bit_generator.state"
        raise TypeError(explain(f"pjd.nn.save cannot store {_name(place)}, {what}.", way_out + "."))
    name = _name(place)
    while name in tensors or name == "__metadata__":  # {"a.b": x} and {"a": {"b": y}} spell alike
        name += "~"
    is_complex = array.dtype.kind == "c"
    tensors[name] = np.stack([array.real, array.imag], axis=-1) if is_complex else array
    layout = ["complex" if is_complex else "array", name]
    if type(leaf) is complex:
        return ["number", layout]
    return ["scalar", layout] if isinstance(leaf, np.generic) else layout


def _array(path: object, name: str, dtype: str, shape: list[int], data: bytearray) -> Any:
    if dtype == "BF16":  # NumPy has no such type; it is the upper half of a float32
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32).reshape(shape)
    if dtype not in _DTYPES:
        cause = f"{path} holds {name!r} as {dtype}, which NumPy has no type for."
        raise ValueError(explain(cause, "Convert it to float32 before saving."))
    return np.frombuffer(data, _DTYPES[dtype]).reshape(shape).copy()


def _decode(layout: Any, tensors: dict[str, Any]) -> Any:
    """The tree for a layout. Its arrays are taken out of `tensors`."""
    match layout:
        case ["value", value]:
            return value
        case ["array", name]:
            return tensors.pop(name)
        case ["complex", name] if tensors[name].shape[-1:] == (2,):
            parts = tensors.pop(name)
            return parts.view(f"c{2 * parts.itemsize}").reshape(parts.shape[:-1])
        case ["scalar", inner]:
            return np.asarray(_decode(inner, tensors))[()]
        case ["number", inner]:
            return np.asarray(_decode(inner, tensors)).item()
        case ["list", items]:
            return [_decode(item, tensors) for item in items]
        case ["tuple", items]:
            return tuple(_decode(item, tensors) for item in items)
        case ["dict", items]:
            return {key: _decode(item, tensors) for key, item in items}
    raise ValueError(f"it has an unknown entry, {layout!r:.60}")


def _fitted(path: object, tree: Any, like: Any, place: Place) -> Any:
    """`tree` in the containers of `like`."""
    found, wanted = children_of(tree), children_of(like)
    if found is None or wanted is None:
        if found is wanted and _shape(tree) == _shape(like):
            return tree
        has, needs = _sketch(tree), _sketch(like)
    elif found.keys() != wanted.keys():
        has, needs = _keys_beyond(found, wanted), _keys_beyond(wanted, found)
    else:
        children = {key: _fitted(path, found[key], wanted[key], (*place, key)) for key in wanted}
        return _rebuilt(like, children)
    where = f" at {_name(place)}" if place else ""
    cause = f"{path} has {has}{where}, where `like` has {needs}."
    raise ValueError(explain(cause, "Load a file that was saved from the same model."))


def _keys_beyond(children: dict[Any, Any], others: dict[Any, Any]) -> str:
    keys = [key for key in children if key not in others]
    return f"the keys {keys}" if keys else "fewer keys"


def _shape(leaf: Any) -> Any:
    return None if leaf is None else tuple(getattr(leaf, "shape", ()))


def _sketch(tree: Any) -> str:
    return f"shape {_shape(tree)}" if hasattr(tree, "shape") else f"a {type(tree).__name__}"


def _rebuilt(like: Any, children: dict[Any, Any]) -> Any:
    if isinstance(like, (list, tuple)):
        return getattr(type(like), "_make", type(like))(children.values())
    if isinstance(like, Mapping):
        return OrderedDict(children) if isinstance(like, OrderedDict) else children
    rebuilt = copy.copy(like)
    for name, child in children.items():
        object.__setattr__(rebuilt, name, child)
    return rebuilt
