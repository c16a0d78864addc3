"""The cache of compiled modules, with files and folders in every bad state."""

import os
from concurrent.futures import ThreadPoolExecutor

import cupy
import pytest
from cupy._machine import machine

from pyjdiff._gpu import compiling, disk_cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    return tmp_path / "pyjdiff"


def is_kept(key):
    return disk_cache.cached(key, lambda: b"made again") != b"made again"


@pytest.mark.parametrize(
    "damage", [lambda _: b"", lambda data: data[:-1], lambda data: data[:40] + b"?" + data[41:]]
)
def test_a_damaged_file_is_replaced(folder, damage):
    disk_cache.cached("key", lambda: b"a long enough binary")
    assert is_kept("key")
    (path,) = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert disk_cache.cached("key", lambda: b"mended") == b"mended" and is_kept("key")


def test_a_file_serves_only_under_its_own_name(folder):
    for key in "ab":
        disk_cache.cached(key, key.encode)
    first, second = folder.iterdir()
    contents = first.read_bytes()
    first.write_bytes(second.read_bytes()), second.write_bytes(contents)
    assert not is_kept("a") and not is_kept("b")


def test_a_folder_that_cannot_be_written_only_costs_time(folder):
    """Permissions would not stop root, so other things are in the way."""
    disk_cache.cached("key", bytes)
    (path,) = folder.iterdir()
    path.unlink(), path.mkdir()
    assert not is_kept("key") and list(folder.iterdir()) == [path]
    path.rmdir(), folder.rmdir(), folder.touch()
    assert not is_kept("key")


def test_cupys_setting_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    assert not is_kept("key") and not folder.exists()


def test_the_longest_unused_files_go(folder, monkeypatch):
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 2500)
    for key in "ab":
        disk_cache.cached(key, lambda: bytes(1000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    assert is_kept("a")
    disk_cache.cached("c", lambda: bytes(1000))
    assert list(map(is_kept, "acb")) == [True, True, False]


def test_writers_and_trimmers_may_race(monkeypatch):
    """They share nothing but the folder, so threads stand for processes."""
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 250_000)
    keys = [str(i % 4) for i in range(200)]
    with ThreadPoolExecutor(8) as pool:
        found = pool.map(lambda key: disk_cache.cached(key, lambda: key.encode() * 100_000), keys)
        assert all(binary == key.encode() * 100_000 for key, binary in zip(keys, found))


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (cupy, "__version__", "15.0.0"),
        (cupy.cuda.nvrtc, "getVersion", lambda: (13, 1)),
        (cupy.cuda.Device, "compute_capability", "80"),
        (compiling, "EXACT_OPTIONS", ("--std=c++20",)),
    ],
)
def test_another_toolchain_compiles_again(owner, name, value, monkeypatch):
    def is_compiled():
        """As in a new process, which also compiles an empty kernel."""
        machine.reset()
        compiling._exact_module.cache_clear(), compiling._toolchain.cache_clear()
        compiling.exact_module('extern "C" __global__ void k() {}')
        compiling._toolchain.cache_clear()
        return machine.counts["nvrtc"] == 2

    assert is_compiled() and not is_compiled()
    monkeypatch.setattr(owner, name, value)
    assert is_compiled()
