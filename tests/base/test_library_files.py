"""Libraries are known by their imported modules, and packages by their installers' records."""

import json
import os
import py_compile
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy
from helpers import run_python
from installing import imported, installed, with_record, write_files

import pyjdiff as pjd
from pyjdiff._base import files
from pyjdiff._base.files import is_in_package, is_library_file

#: It has a gradient only if it gets hooks.
MODEL = "import numpy as np\ndef f(x): return np.sum(np.asarray(x) ** 2)\n"


@pytest.fixture
def library(monkeypatch, request):
    """The name of a library that is not imported yet."""
    name = f"library_{abs(hash(request.node.name))}"
    monkeypatch.setattr(files, "CALLED_AS_IS", files.CALLED_AS_IS | {name})
    return name


def test_scipy_outside_site_packages(tmp_path):
    home = Path(scipy.__file__).parents[1]
    for name in "scipy", "scipy.libs":
        os.symlink(home / name, tmp_path / name)
    done = run_python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import numpy as np, pyjdiff as pjd
        from scipy import linalg
        assert linalg.__file__.startswith(sys.path[0])
        print(pjd.grad(lambda b: linalg.solve(2 * np.eye(2), b).sum())(np.ones(2)).tolist())
    """)
    assert done.stdout.strip() == "[0.5, 0.5]", done.stderr


@pytest.mark.parametrize("folder", ["numpy", "site-packages/scipy", "dist-packages/numpy/lib"])
def test_the_name_of_a_users_folder_means_nothing(tmp_path, folder):
    write_files(tmp_path / folder, {"my_model.py": MODEL})
    with imported("my_model", tmp_path / folder) as model:
        assert not is_library_file(model.__file__) and not is_in_package(model.__file__)
        assert pjd.grad(model.f)(np.array([1.0, 2.0])).tolist() == [2, 4]


@pytest.mark.parametrize(
    ("file", "module"),
    [("{}.py", "{}"), ("{}/model.py", "{}.model"), ("project/{}/__init__.py", "project.{}")],
)
def test_a_users_module_may_share_a_librarys_name(tmp_path, library, file, module):
    write_files(tmp_path, {file.format(library): MODEL})
    with imported(module.format(library), tmp_path) as model:
        assert pjd.grad(model.f)(np.array([1.0, 2.0])).tolist() == [2, 4]


def test_a_file_is_judged_again_once_its_library_is_imported(tmp_path, library):
    write_files(tmp_path, {f"{library}/__init__.py": MODEL})
    filename = str(tmp_path / library / "__init__.py")
    assert not is_library_file(filename) and not is_library_file(filename)
    with imported(library, tmp_path):
        assert is_library_file(filename)


def test_a_library_is_known_through_a_link_and_under_another_name(tmp_path, library):
    write_files(tmp_path, {"checkout/__init__.py": MODEL, "other/__init__.py": MODEL})
    os.symlink(tmp_path / "checkout", tmp_path / library)
    with imported(library, tmp_path) as module:
        assert is_library_file(module.f.__code__.co_filename)
        assert is_library_file(str(tmp_path / "checkout" / "__init__.py"))
        assert not is_library_file(str(tmp_path / "other" / "__init__.py"))


@pytest.mark.parametrize("is_compiled", [False, True])
def test_a_library_in_an_archive(tmp_path, library, is_compiled):
    write_files(tmp_path / "build", {f"{library}/__init__.py": MODEL})
    source = tmp_path / "build" / library / "__init__.py"
    file = Path(py_compile.compile(source, f"{source}c")) if is_compiled else source
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(file, f"{library}/{file.name}")
    with imported(library, tmp_path / "all.zip") as module:
        assert is_library_file(module.f.__code__.co_filename)


def test_a_wheel_on_the_path_is_installed(tmp_path):
    with zipfile.ZipFile(tmp_path / "wheeled.whl", "w") as archive:
        for name, text in with_record({"wheeled/__init__.py": MODEL}).items():
            archive.writestr(name, text)
    with imported("wheeled", tmp_path / "wheeled.whl") as module:
        assert is_in_package(module.__file__) and not is_library_file(module.__file__)


def test_only_what_a_record_lists_is_installed(tmp_path):
    write_files(tmp_path, {"beside.py": MODEL, "beside.egg-info/SOURCES.txt": "beside.py"})
    with installed("target", tmp_path, {"target/__init__.py": MODEL}) as target:
        with imported("beside", tmp_path) as beside:
            assert is_in_package(target.__file__) and not is_in_package(beside.__file__)
        assert pjd.grad(target.f)(np.array([1.0, 2.0])).tolist() == [2, 4]


def test_a_systems_packages_and_a_link_to_a_project(tmp_path):
    folder = tmp_path / "dist-packages"
    write_files(folder, {"system/__init__.py": MODEL, "system-1.egg-info/PKG-INFO": ""})
    write_files(tmp_path, {"project/linked/__init__.py": MODEL})
    os.symlink(tmp_path / "project" / "linked", folder / "linked")
    with imported("system", folder) as system, imported("linked", folder) as linked:
        assert is_in_package(system.__file__) and not is_in_package(linked.__file__)


def test_the_standard_librarys_folder_may_hold_other_code(tmp_path, monkeypatch):
    assert is_library_file(json.__file__) and not is_in_package(json.__file__)
    monkeypatch.setattr(files, "_STANDARD_LIBRARY", str(tmp_path))
    assert is_library_file(str(tmp_path / "json" / "decoder.py"))
    assert not is_library_file(str(tmp_path / "my_project" / "json.py"))
    folder = tmp_path / "venv" / "lib" / "site-packages"
    assert "venv" in sys.stdlib_module_names
    with installed("inside", folder, {"inside/__init__.py": MODEL}) as inside:
        assert is_in_package(inside.__file__) and not is_library_file(inside.__file__)
