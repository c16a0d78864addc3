"""Running Julia in a process whose libstdc++ is older than Julia was built for.

NumPy has loaded the system's libstdc++, and Linux checks Julia's libraries against that one alone.
Julia needs only a few functions that an old one lacks. So it is loaded from copies in which those
versions are marked as optional, with its own libstdc++ behind the system's. That then supplies
just the missing functions, and the process keeps one C++ runtime.
"""

import contextlib
import hashlib
import mmap
import os
import struct
from collections.abc import Iterator
from pathlib import Path

from pyjdiff._runtime.libjulia import Plan, loaded_path
from pyjdiff._runtime.locate import Julia, cache_folder
from pyjdiff._runtime.sources import ensure_file

_NAME = "libstdc++.so.6"
_SHT_GNU_VERNEED, _VER_FLG_WEAK = 0x6FFFFFFE, 2


def relinked(julia: Julia) -> Plan | None:
    """How to load Julia, if this process's libstdc++ is too old for it."""
    system = loaded_path(_NAME)
    own = next((path for path in julia.files if os.path.basename(path).startswith(_NAME)), None)
    if system is None or own is None:
        return None
    root, offered = Path(julia.library).parent.resolve(), Path(system).read_bytes()
    patches = {}
    for path in {Path(file).resolve() for file in julia.files}:
        offsets = [at for version, at in _needed_versions(path) if version + b"\0" not in offered]
        if offsets and path.is_relative_to(root):
            patches[path] = offsets
    if not patches:
        return None
    prefix = Path(julia.bindir).parent
    stamps = [stamp for path, stamp in julia.files.items() if Path(path).is_relative_to(prefix)]
    digest = hashlib.sha256(repr([stamps, sorted(patches.items())]).encode()).hexdigest()
    _mirror(root, folder := cache_folder() / "relinked" / digest[:16], patches)
    return Plan(str(folder / Path(julia.library).name), julia.bindir, (system, own))


def _mirror(source: Path, target: Path, patches: dict[Path, list[int]]) -> None:
    """Link to all that is in `source`, since the libraries find each other by relative paths."""
    target.mkdir(parents=True, exist_ok=True)
    for entry in source.iterdir():
        copy, real = target / entry.name, Path(os.path.realpath(entry))
        if entry in patches:
            _ensure_patched(entry, copy, patches[entry])
        elif any(entry in path.parents for path in patches):
            _mirror(entry, copy, patches)
        else:
            with contextlib.suppress(FileExistsError):
                copy.symlink_to(os.path.relpath(real, source) if real in patches else entry)


def _ensure_patched(original: Path, copy: Path, offsets: list[int]) -> None:
    contents = bytearray(original.read_bytes())
    for offset in offsets:
        struct.pack_into("<H", contents, offset, _VER_FLG_WEAK)
    ensure_file(copy, bytes(contents))


def _needed_versions(path: Path) -> Iterator[tuple[bytes, int]]:
    """Each version of libstdc++ that a 64-bit ELF file needs, and the offset of its flags."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        if data[:6] != b"\x7fELF\x02\x01":
            return

        def text(at: int) -> bytes:
            return data[at : data.find(b"\0", at)]

        table, size, count = struct.unpack_from("<Q10xHH", data, 0x28)
        sections = [
            struct.unpack_from("<4xI16xQ8xII", data, table + i * size) for i in range(count)
        ]
        for kind, need, link, libraries in sections:
            for _ in range(libraries if kind == _SHT_GNU_VERNEED else 0):
                strings = sections[link][1]
                versions, name, first, to_next_need = struct.unpack_from("<2xHIII", data, need)
                entry = need + first
                for _ in range(versions if text(strings + name) == _NAME.encode() else 0):
                    version, to_next_entry = struct.unpack_from("<8xII", data, entry)
                    yield text(strings + version), entry + 4
                    entry += to_next_entry
                need += to_next_need
