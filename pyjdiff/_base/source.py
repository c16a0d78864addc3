"""Finding the user's current line, and the way from there into packages."""

import functools
import itertools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

from pyjdiff._base.files import GPU_FOLDER as GPU_FOLDER
from pyjdiff._base.files import ByFile, installed_package_of, path_in_library
from pyjdiff._base.files import is_in_package as is_in_package
from pyjdiff._base.files import is_library_file as is_library_file
from pyjdiff._base.files import is_our_file as is_our_file
from pyjdiff._base.public_names import function_running, public_name

Source = tuple[str, int]
#: For a statement that no error points at.
NOWHERE: Source = ("", 0)
_UNKNOWN: Source = ("<unknown>", 0)
_MOST_CALLS = 6

#: The owners of code that is in no package. Messages leave out ours, Python's and most of NumPy's.
_USER, _HIDDEN, _GENERATED = "<user>", "", "<generated>"


def _owner_of(filename: str) -> str:
    if parts := path_in_library(filename):
        return _HIDDEN if parts[0] == "numpy" and parts[1] != "ma" else parts[0]
    if is_library_file(filename):
        return _HIDDEN
    return _GENERATED if filename.startswith("<") else installed_package_of(filename) or _USER


_OWNERS = ByFile(_owner_of)


def _owner_of_generated(frame: FrameType) -> str:
    """Code without a file, such as a dataclass's `__init__`, belongs to its module's owner."""
    filename = frame.f_globals.get("__file__")
    return (isinstance(filename, str) and installed_package_of(filename)) or _USER


class Call(NamedTuple):
    """A stretch of the stack that is inside one package."""

    package: str
    #: The function through which the package was entered.
    entry: str
    #: The innermost line.
    line: Source
    #: The functions that can be given a rule, from the entry inwards.
    functions: tuple[str, ...]


class InPackage(tuple[str, int]):
    """A source that knows the `calls` that led into packages, innermost first, and the user's line.

    It equals the bare line, but no `InPackage` that was reached in another way.
    """

    calls: tuple[Call, ...]
    users_line: Source | None
    #: What Julia has for its file. It ends with the file's name, which printed programs show.
    label: str
    stack: "tuple[_Frame, ...]"

    def __eq__(self, other: object) -> bool:
        return self is other if type(other) is InPackage else tuple.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return _source_of, (self.stack,)


#: A frame's owner, file and line, and the module and name of its function.
_Frame = tuple[str, str, int, Any, str]
_BY_LABEL: dict[Source, InPackage] = {}
_BY_DESCRIPTION: dict[str, InPackage] = {}


def _label_of(source: InPackage) -> str:
    way = [f"{call.entry} at {call.line[0]}:{call.line[1]}" for call in source.calls]
    way += ["{}:{}".format(*source.users_line)] if source.users_line else []
    folder = "" if os.path.dirname(source[0]) else os.curdir + os.sep
    return f"({', from '.join(way)}) {folder}{source[0]}"


def _call_of(package: str, frames: list[_Frame]) -> Call:
    names = [public_name(str(module), qualname) for *_, module, qualname in reversed(frames)]
    # A decorator's wrapper comes before the function that the user knows.
    entry = next((name for name in names if "<" not in name.shown), names[0])
    functions = list(dict.fromkeys(name.expression for name in names if name.expression))
    inner = [] if is_library_file(frames[0][1]) else functions[1:][-1:]
    return Call(package, entry.shown, frames[0][1:3], (*functions[:1], *inner))


@functools.lru_cache(maxsize=1 << 14)
def _source_of(stack: tuple[_Frame, ...]) -> Source:
    frames = list(stack)
    users_line = frames.pop()[1:3] if frames and frames[-1][0] == _USER else None
    while users_line is None and frames and is_library_file(frames[-1][1]):
        frames.pop()  # whatever has started an installed program
    source = next((x[1:3] for x in frames if not is_library_file(x[1])), users_line or _UNKNOWN)
    runs = itertools.groupby(frames, lambda frame: frame[0])
    calls = tuple(_call_of(package, list(run)) for package, run in runs)
    if not calls:
        return source
    made = InPackage(source)
    made.calls, made.users_line, made.stack = calls, users_line, stack
    made.label = _label_of(made)
    return _BY_LABEL.setdefault((made.label, source[1]), made)


def _through_packages(frame: FrameType | None) -> Source:
    frames: list[_Frame] = []
    while frame is not None:
        code = frame.f_code
        if owner := _OWNERS[code.co_filename]:
            owner = _owner_of_generated(frame) if owner is _GENERATED else owner
            name = str(frame.f_globals.get("__name__")), code.co_qualname
            if not frames and is_library_file(code.co_filename):  # whose wrappers check arguments
                name = function_running(frame)
            frames.append((owner, code.co_filename, frame.f_lineno or 0, *name))
            if owner is _USER:
                break
        frame = frame.f_back
    return _source_of(tuple(frames))


def user_source(skipped: int = 1) -> Source:
    """The innermost line on the stack that is not a library's, outside the `skipped` frames."""
    frame: FrameType | None = sys._getframe(skipped)
    while frame is not None:
        if owner := _OWNERS[filename := frame.f_code.co_filename]:
            if owner is _USER or (owner is _GENERATED and _owner_of_generated(frame) is _USER):
                return filename, frame.f_lineno or 0
            return _through_packages(frame)
        frame = frame.f_back
    return _UNKNOWN


def reached_from(caller: Source, line: Source, module: str, qualname: str) -> Source:
    """The source of a `line` that is compiled and not run, in a function called at `caller`."""
    if (owner := _OWNERS[line[0]]) in (_USER, _HIDDEN, _GENERATED):
        return line
    outer = caller.stack if type(caller) is InPackage else ((_USER, *caller, "", ""),)
    return _source_of(((owner, *line, module, qualname), *outer))


def library_caller() -> str | None:
    """The name of the library function that the user's code is in the middle of calling."""
    frame: FrameType | None = sys._getframe(1)
    name = None
    while frame is not None and is_library_file(frame.f_code.co_filename):
        if not is_our_file(frame.f_code.co_filename):
            module, qualname = function_running(frame)
            name = f"{module.split('._')[0]}.{qualname}"
        frame = frame.f_back
    return name if frame is not None else None


def labelled(source: Source) -> Source:
    """`source` as a bare pair for Julia, from which `unlabelled` gets it back."""
    return (source.label, source[1]) if type(source) is InPackage else source


def unlabelled(filename: str, line: int) -> Source:
    return _BY_LABEL.get((filename, line), (filename, line))


def _describe_line(source: Source) -> str:
    filename, line = source
    text = linecache.getline(filename, line).strip()
    return f"  at {filename}:{line}" + (f"\n    {text}" if text else "")


def _describe_calls(source: InPackage) -> Iterator[str]:
    calls = source.calls
    if len(calls) > _MOST_CALLS:
        calls = calls[: _MOST_CALLS // 2] + calls[-_MOST_CALLS // 2 :]
    for count, call in enumerate(calls, 1):
        yield _describe_line(call.line)
        yield f"  inside {call.entry}" + ", called" * bool(source.users_line or count < len(calls))
    if source.users_line:
        yield _describe_line(source.users_line)


def describe(source: Source) -> str:
    if type(source := unlabelled(*source) if type(source) is tuple else source) is not InPackage:
        return _describe_line(source)
    _BY_DESCRIPTION[text := "\n".join(_describe_calls(source))] = source
    return text


_LINE = re.compile(r"^  at (.*):(\d+)$", re.MULTILINE)


def with_calls(message: str) -> str:
    """A message from Julia, with each labelled line described in full."""

    def described(line: re.Match[str]) -> str:
        source = _BY_LABEL.get((line[1], int(line[2])))
        return line[0] if source is None else describe(source)

    return _LINE.sub(described, message)


def source_in(message: str) -> Source | None:
    """The first that a message describes."""
    if (line := _LINE.search(message)) is None:
        return None
    rest = message[line.start() :] + "\n"
    found = [text for text in list(_BY_DESCRIPTION) if rest.startswith(text + "\n")]
    return _BY_DESCRIPTION[max(found, key=len)] if found else (line[1], int(line[2]))
