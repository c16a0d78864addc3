"""Starting Julia in another process first, since a start that fails ends the process.

That process gets what this one would bring to the start: its variables, its limits, and those of
its libraries that would take the place of Julia's. A success is remembered until any of that
changes. After a failure, leaving out one thing at a time shows the cause.
"""

import contextlib
import hashlib
import json
import os
import shlex
import sys
from collections.abc import Mapping
from pathlib import Path

from pyjdiff._base.errors import explain
from pyjdiff._runtime import libjulia
from pyjdiff._runtime.children import run_child
from pyjdiff._runtime.libjulia import Plan
from pyjdiff._runtime.locate import Julia, cache_folder, complaint_in, stamps_of
from pyjdiff._runtime.relinking import relinked

_PREFIXES = ("JULIA_", "LBT_", "OPENBLAS_", "LD_", "DYLD_")
#: What Julia and our package need beyond a bare start.
_SPARE_DESCRIPTORS, _SPARE_BYTES = 32, 256 << 20


def safe_plan(julia: Julia) -> Plan:
    """A way to load Julia that has been seen to work. If there is none, the error has the cure."""
    _check_descriptors()
    loaded, limits = _substitutes(julia), libjulia.memory_limits()
    variables = {name: text for name, text in os.environ.items() if name.startswith(_PREFIXES)}
    present = stamps_of(filter(os.path.isfile, loaded.values()))
    conditions = json.dumps([julia, present, variables], sort_keys=True)
    key = hashlib.sha256(conditions.encode()).hexdigest()
    record = cache_folder() / "starts" / key[:2]  # so there are at most 256
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        library, bindir, preloads, stamps = json.loads(record.read_text())[key]
        if not limits and stamps == stamps_of(stamps):
            return Plan(library, bindir, tuple(preloads))
    plan = plain = Plan(julia.library, julia.bindir)
    # If the copies cannot be made, the start fails, and the cure is one that needs none.
    with contextlib.suppress(OSError):
        plan = relinked(julia) or plain
    failure = _failure(plan, loaded, os.environ)
    if failure is not None:
        cause, way_out = _diagnose(plan, plain, loaded, variables)
        raise RuntimeError(explain(f"Julia cannot start{cause}. It said:\n{failure}", way_out))
    with contextlib.suppress(OSError):
        folder = Path(plan.library).parent  # the time of a folder shows when a link in it is lost
        copies = [] if plan == plain else [folder, *folder.rglob("*")]
        stamps = stamps_of([plan.library, *(str(x) for x in copies if not x.is_symlink())])
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(json.dumps({key: [*plan, stamps]}))
    return plan


def _check_descriptors() -> None:
    try:
        with contextlib.ExitStack() as opened:
            for _ in range(_SPARE_DESCRIPTORS):
                opened.callback(os.close, os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        cause = (
            f"Julia cannot start, since {_SPARE_DESCRIPTORS} more files cannot be opened: {error}"
        )
        raise RuntimeError(explain(cause, "Close some, or raise `ulimit -n`.")) from None


def _substitutes(julia: Julia) -> dict[str, str]:
    """For each of Julia's libraries, another of the same name that this process has loaded."""
    found = {own: libjulia.loaded_path(os.path.basename(own)) for own in julia.files}
    real = os.path.realpath
    return {own: path for own, path in found.items() if path and real(path) != real(own)}


def _failure(plan: Plan, loaded: Mapping[str, str], environment: Mapping[str, str]) -> str | None:
    """What Julia said, if it did not start."""
    limits = libjulia.memory_limits().items()
    room = {option: limit - used - _SPARE_BYTES for option, (_, limit, used) in limits}
    if room and "OMP_NUM_THREADS" not in environment:  # each thread of BLAS takes some
        environment = {"OPENBLAS_NUM_THREADS": str(len(os.sched_getaffinity(0))), **environment}
    conditions = json.dumps([plan, list(loaded.values()), room])
    command = [sys.executable, "-I", "-S", libjulia.__file__, conditions]
    try:
        output = run_child(command, environment, seconds=120)[1]
    except OSError as error:
        return str(error) if sys.executable else None
    _, has_begun, said = os.fsdecode(output).partition(libjulia.BEGUN)
    # A program that embeds Python may name itself as the executable, and cannot rehearse.
    return None if libjulia.ENDED in said or not has_begun else complaint_in(said)


def _diagnose(
    plan: Plan, plain: Plan, loaded: Mapping[str, str], variables: Mapping[str, str]
) -> tuple[str, str]:
    """The cause, as the end of a sentence, and the way out."""

    def starts_without(*names: str) -> bool:
        rest = {name: text for name, text in os.environ.items() if name not in names}
        return _failure(plan, loaded, rest) is None

    if variables and starts_without(*variables):
        names = next(([name] for name in variables if starts_without(name)), list(variables))
        settings = " ".join(f"{name}={shlex.quote(variables[name])}" for name in names)
        return f" with {settings}", f"Correct that, or run `unset {' '.join(names)}`."
    if loaded and _failure(plain, {}, os.environ) is None:
        owns = [own for own in loaded if _failure(plain, {own: loaded[own]}, os.environ)]
        owns = owns or list(loaded)
        preload = shlex.quote(":".join(map(os.path.realpath, owns)))
        cause = f" beside {', '.join(loaded[own] for own in owns)}, which this process has loaded"
        return cause, f"Start Python with Julia's own instead: LD_PRELOAD={preload} python ..."
    if limits := libjulia.memory_limits():
        settings = " and ".join(f"`ulimit {name} {x[1] >> 10}`" for name, x in limits.items())
        way_out = "Raise that limit. Julia and each thread of BLAS reserve more than they use."
        return f" under {settings}", way_out
    return "", f"Name another Julia in PYJDIFF_JULIA, or delete {cache_folder()} and try again."
