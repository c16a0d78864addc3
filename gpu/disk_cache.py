"""Compiled modules on disk, beside CuPy's own and under its settings.

CuPy's cache cannot hold them: all that goes through it is compiled to flush subnormal numbers.
A file is a digest and a binary. Whatever is wrong with it or its folder only costs a compilation.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

#: Beyond this, the files that have gone unused the longest are removed.
MAX_BYTES = 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path | None:
    if os.environ.get("CUPY_CACHE_IN_MEMORY") == "1":
        return None
    parent = os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache")
    return Path(parent, "pyjdiff")


def _digest(path: Path, binary: bytes) -> bytes:
    """It covers the name, so that a whole file in another's place is seen too."""
    return hashlib.sha256(path.name.encode() + binary).digest()


def _read(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    if data[:_DIGEST_BYTES] != _digest(path, binary := data[_DIGEST_BYTES:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return binary


def _write(path: Path, binary: bytes) -> None:
    """Another process sees all of the file or none."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{uuid.uuid4().hex}.bin")
    try:
        unfinished.write_bytes(_digest(path, binary) + binary)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def _trim(directory: Path) -> None:
    files = []
    for path in directory.glob("*.bin"):
        with contextlib.suppress(OSError):  # another process may have removed it
            files.append(((status := path.stat()).st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        if (total := total + size) > MAX_BYTES:
            path.unlink(missing_ok=True)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` gives, which must depend on nothing but `key`."""
    if (directory := folder()) is None:
        return make()
    path = directory / f"{hashlib.sha256(key.encode()).hexdigest()}.bin"
    if (binary := _read(path)) is None:
        binary = make()
        with contextlib.suppress(OSError):
            _write(path, binary)
            _trim(directory)
    return binary
