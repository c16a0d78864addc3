"""The bytes of a program's file: see `docs/internals/formats.md`."""

import hashlib
import json
import os
import struct
import zlib
from pathlib import Path
from typing import Any, NoReturn

from pyjdiff._base.errors import explain
from pyjdiff._base.writing import write_atomically

MAGIC = b"\x89PYJDIFF"
VERSION = 3
#: The version that added each primitive. A file has the lowest that it can, for older releases.
ADDED_IN = {"nest": 2, "nest_pullback": 2, "special": 3}

#: The magic, the version, the sizes of the deflated document and arrays, and their SHA-256.
_HEADER = struct.Struct("<8sIQQ32s")
_MAX_DOCUMENT = 1 << 28

FilePath = str | os.PathLike[str]


def write(path: FilePath, document: Any, data: bytes, version: int = VERSION) -> None:
    packed = zlib.compress(json.dumps(document, separators=(",", ":")).encode(), 9)
    data = zlib.compress(data, 1)
    digest = hashlib.sha256(packed + data).digest()
    header = _HEADER.pack(MAGIC, version, len(packed), len(data), digest)
    write_atomically(path, b"".join([header, packed, data]))


def reject(
    path: FilePath, fault: str, way_out: str = "Copy it again, or save it again."
) -> NoReturn:
    raise ValueError(explain(f"{os.fspath(path)} {fault}.", way_out)) from None


def inflate(packed: memoryview, most: int) -> bytes:
    inflater = zlib.decompressobj()
    try:
        contents = inflater.decompress(packed, most + 1)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    if len(contents) > most or not inflater.eof:
        raise ValueError("a part of it has the wrong size")
    return contents


def read(path: FilePath) -> tuple[Any, memoryview]:
    """The document, and the deflated arrays."""
    contents = Path(path).read_bytes()
    if contents.startswith(b"version https://git-lfs"):
        reject(path, "is a Git LFS pointer", "Fetch the file itself with git lfs pull.")
    if not MAGIC.startswith(contents[: len(MAGIC)]):
        way_out = "Pass a file from Program.save; for parameters, use pjd.nn.load."
        reject(path, "is not a saved pyjdiff program", way_out)
    if len(contents) < _HEADER.size:
        reject(path, f"is truncated: it has only {len(contents)} bytes")
    _, version, packed_size, data_size, digest = _HEADER.unpack_from(contents)
    if not 1 <= version <= VERSION:
        reject(path, f"has format version {version}, not 1 to {VERSION}", "Upgrade pyjdiff.")
    body, size = memoryview(contents)[_HEADER.size :], _HEADER.size + packed_size + data_size
    if len(contents) < size:
        reject(path, f"is truncated: it has {len(contents)} of its {size} bytes")
    if len(contents) > size or hashlib.sha256(body).digest() != digest:
        reject(path, "has been altered since it was saved: its checksum does not match")
    try:
        return json.loads(inflate(body[:packed_size], _MAX_DOCUMENT)), body[packed_size:]
    except (ValueError, RecursionError) as error:
        reject(path, f"does not hold a valid program: {error}")
