"""Trace and save the programs that `run.py` runs. This needs Julia, and no GPU."""

import sys
import warnings

import search_path

search_path.extend(stand_in=True)

import cases  # noqa: E402
import gpu_recurrent  # noqa: E402

import pyjdiff as pjd  # noqa: E402

if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    cases.FOLDER.mkdir(exist_ok=True)
    programs = {name: make() for name, make in cases.CASES.items()} | gpu_recurrent.programs()
    for name in sys.argv[1:] or programs:
        f, args = programs[name]
        pjd.trace(f, *args).save(path := cases.FOLDER / f"{name}.pjd")
        print(path.name, path.stat().st_size, "bytes")
