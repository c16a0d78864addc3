"""The sources of the Julia package, and the copy of them in the cache that Julia loads.

Julia ties a compiled package to the path of its sources. The copy is named by its contents, so
every install of one version shares one compilation, and nothing is written beside the original.
"""

import hashlib
import os
from pathlib import Path

from pyjdiff._base.errors import explain


def source_folder() -> Path:
    """The folder with Project.toml: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).resolve().parents[1]
    bundled = package / "_julia_project"
    return bundled if bundled.exists() else package.parent


def copy_in(cache: Path, original: Path) -> Path:
    """The copy of `original`, which is made or repaired if need be."""
    paths = [original / "Project.toml", *sorted((original / "julia").rglob("*.jl"))]
    files = {path.relative_to(original).as_posix(): path.read_bytes() for path in paths}
    digest = hashlib.sha256()
    for name, contents in files.items():
        digest.update(f"{name} {len(contents)} ".encode() + contents)
    folder = cache / "packages" / digest.hexdigest()[:16]
    try:
        if os.pathsep in str(folder):
            raise OSError(f"Julia cannot load from a path with a {os.pathsep!r} in it")
        for name, contents in files.items():
            ensure_file(folder / name, contents)
    except OSError as error:
        cause = f"The Julia package cannot be put into {cache}: {error}"
        raise RuntimeError(explain(cause, "Name a writable folder in PYJDIFF_CACHE.")) from None
    return folder


def ensure_file(path: Path, contents: bytes) -> None:
    if not (path.is_file() and path.read_bytes() == contents):
        path.parent.mkdir(parents=True, exist_ok=True)
        # Other processes may be writing the same file, or compiling it.
        draft = path.with_name(f"{path.name}.{os.urandom(8).hex()}")
        try:
            draft.write_bytes(contents)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
