"""Small packages, installed in a temporary folder as `pip install --target` would."""

import contextlib
import importlib
import sys
import textwrap


def write_files(folder, files):
    for name, source in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(source))


def with_record(files):
    name = next(iter(files)).partition("/")[0].removesuffix(".py")
    return files | {f"{name}-1.0.dist-info/RECORD": "".join(f"{file},,\n" for file in files)}


@contextlib.contextmanager
def imported(name, folder):
    sys.path.insert(0, str(folder))
    try:
        yield importlib.import_module(name)
    finally:
        sys.path.remove(str(folder))
        for module in [x for x in sys.modules if x.partition(".")[0] == name.partition(".")[0]]:
            del sys.modules[module]


def installed(name, folder, files):
    write_files(folder, with_record(files))
    return imported(name, folder)
