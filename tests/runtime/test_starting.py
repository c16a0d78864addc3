"""Starting Julia in surroundings that would make it end the process."""

import ctypes
import os
import platform
import re
import sys
import tomllib
from pathlib import Path

import pytest
from helpers import ROOT, posix_only, run_python
from packaging.requirements import Requirement

from pyjdiff._runtime import install, libjulia, locate, openssl, rehearsal

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it is about Linux's linker")


@pytest.fixture
def old_libstdcxx(tmp_path, monkeypatch):
    """New processes get the system's, without the version that Julia needs."""
    library = Path(libjulia.loaded_path("libstdc++.so.6")).read_bytes()
    older = tmp_path / "libstdc++.so.6"
    older.write_bytes(library.replace(b"GLIBCXX_3.4.30\0", b"GLIBCXX_3.4.99\0"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    return older


@linux_only
def test_an_old_libstdcxx_works_and_doctor_says_how(old_libstdcxx):
    done = run_python("""
        import numpy as np, pyjdiff as pjd
        from pyjdiff._command import main
        print(pjd.grad(np.sin)(0.0), pjd.julia.eval("sum(i^2 for i in 1:3)"))
        main(["doctor"])
    """)
    assert done.stdout.startswith("1.0 14\n") and "Gradient  right" in done.stdout, done.stderr
    assert f"libstdc++ {old_libstdcxx} is too old" in done.stdout


@linux_only
def test_an_old_libstdcxx_with_no_room_for_copies_has_a_cure(old_libstdcxx, tmp_path, monkeypatch):
    (tmp_path / "relinked").touch()
    with monkeypatch.context() as patch:
        patch.setenv("PYJDIFF_JULIA", locate.find_julia().executable)
        patch.setenv("PYJDIFF_CACHE", str(tmp_path))
        error = run_python("import pyjdiff as pjd; pjd.grad(abs)(1.0)").stderr
    assert f"RuntimeError: Julia cannot start beside {old_libstdcxx}, which" in error
    monkeypatch.setenv("LD_PRELOAD", re.search(r"LD_PRELOAD='?(.*?)'? python", error)[1])
    assert run_python("import pyjdiff as pjd; print(pjd.grad(abs)(-2.0))").stdout == "-1.0\n"


@posix_only
@pytest.mark.parametrize("lost", ["copy.so", "link.so", "inner/link.so"])
def test_copies_that_have_lost_a_file_are_made_and_tried_again(lost, tmp_path, monkeypatch):
    folder, tries = tmp_path / "copies", []
    (folder / "inner").mkdir(parents=True)
    (folder / "libjulia.so").touch(), (folder / "copy.so").touch()
    for place in (folder, folder / "inner"):
        (place / "link.so").symlink_to(__file__)
        os.utime(place, (1, 1))
    plan = libjulia.Plan(str(folder / "libjulia.so"), "bin")
    monkeypatch.setenv("PYJDIFF_CACHE", str(tmp_path))
    monkeypatch.setattr(libjulia, "memory_limits", dict)
    monkeypatch.setattr(rehearsal, "relinked", lambda _: plan)
    monkeypatch.setattr(rehearsal, "_failure", lambda plan, *_: tries.append(plan))
    julia = locate.Julia("1.12.0", "bin", "libjulia.so", {})
    assert [rehearsal.safe_plan(julia) for _ in range(2)] == 2 * tries == [plan, plan]
    (folder / lost).unlink()
    assert rehearsal.safe_plan(julia) == plan and len(tries) == 2


@linux_only
def test_each_fault_is_named_and_the_next_try_works():
    done = run_python("""
        import os, resource, signal, pyjdiff as pjd

        def attempt():
            try:
                print(pjd.grad(lambda x: x * x)(3.0))
            except RuntimeError as error:
                print(str(error).splitlines()[0])

        os.environ.update(JULIA_HEAP_SIZE_HINT="lots", JULIA_NUM_THREADS="2")
        attempt()
        del os.environ["JULIA_HEAP_SIZE_HINT"], os.environ["JULIA_NUM_THREADS"]
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        for kind, size in (resource.RLIMIT_NOFILE, 12), (resource.RLIMIT_AS, in_use + (200 << 20)):
            usual = resource.getrlimit(kind)
            resource.setrlimit(kind, (size, usual[1]))
            attempt()
            resource.setrlimit(kind, usual)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        os.close(0)
        attempt()
    """)
    variable, files, memory, slope = done.stdout.splitlines()
    assert variable == "Julia cannot start with JULIA_HEAP_SIZE_HINT=lots. It said:"
    assert "more files cannot be opened" in files and "under `ulimit -v" in memory
    assert (slope, done.returncode) == ("6.0", 0)


@posix_only
def test_a_julia_whose_library_is_damaged_is_reported(tmp_path, monkeypatch):
    """Its executable answers, so only the start itself shows the damage."""
    julia, library = tmp_path / "julia", tmp_path / "libjulia.so"
    library.write_bytes(Path(locate.find_julia().library).read_bytes())  # without its neighbours
    julia.write_text(f"#!/bin/sh\nprintf '1.12.0\\n{tmp_path}\\n{library}'\n")
    julia.chmod(0o755)
    monkeypatch.setenv("PYJDIFF_JULIA", str(julia))
    monkeypatch.setenv("PYJDIFF_CACHE", str(tmp_path))
    error = run_python("import pyjdiff as pjd; pjd.grad(abs)(1.0)").stderr
    assert "RuntimeError: Julia cannot start. It said:\nERROR: Unable to load dependent" in error


@linux_only
@pytest.mark.skipif(not (3,) <= (openssl.version() or ()) < (3, 3), reason="Julia's OpenSSL loads")
def test_an_old_openssl_is_explained():
    done = run_python("""
        import ssl, pyjdiff as pjd
        pjd.julia.eval("using Downloads")
    """)
    assert "OpenSSL that is too old" in done.stderr and "pyjdiff julia --project" in done.stderr


@pytest.mark.parametrize("system", ["linux", "darwin", "win32"])
@pytest.mark.parametrize("machine", ["x86_64", "AMD64", "aarch64", "arm64"])
def test_the_installer_that_is_run_is_the_one_that_pip_installs(system, machine, monkeypatch):
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    here = {"sys_platform": system, "platform_machine": machine}
    names = [x.name for x in map(Requirement, lines) if x.marker and x.marker.evaluate(here)]
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        patch.setattr(platform, "machine", lambda: machine)
        chosen = "py-rattler" if install.is_on_conda_forge() else "juliapkg"
    assert {"py-rattler", "juliapkg"}.intersection(names) == {chosen}


def test_on_windows_julias_folder_is_searched_before_it_is_loaded(monkeypatch):
    added, seen = [], []
    with monkeypatch.context() as patch:
        patch.setenv("PATH", "others")
        patch.setattr(sys, "platform", "win32")
        patch.setattr(os, "add_dll_directory", added.append, raising=False)
        patch.setattr(ctypes, "CDLL", lambda *_, **__: seen.append([*added, *os.get_exec_path()]))
        libjulia.load(libjulia.Plan("libjulia.dll", "bin"))
        executable = locate.Julia("1.12.0", "bin", "libjulia.dll", {}).executable
    assert seen == [["bin", "bin", "others"]] and executable == os.path.join("bin", "julia.exe")
