"""What a worker imports, in an environment whose site-packages holds fusefuzz, as after `pip install`."""

import os
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

from fuzzer.runner.installation import PACKAGES_HOME

CALLER = """
import os, subprocess, sys
from fuzzer.runner.installation import Installation
{setup}
installation = Installation()
asked = "import torch, other, json, fuzzer; print(torch.PLACE, other.PLACE)"
subprocess.run([sys.executable, "-P", "-c", asked], env=os.environ | installation.environment, check=True)
print(len(installation.path))
"""


def packages_in(folder):
    for name in ("torch", "other"):
        (folder / name).mkdir(parents=True)
        (folder / name / "__init__.py").write_text(f"PLACE = {folder.name!r}")


@pytest.fixture(scope="module")
def imported(tmp_path_factory):
    """Where a worker's `torch` and `other` come from, and the length of its PYTHONPATH."""
    root = tmp_path_factory.mktemp("installed")
    venv.create(root / "venv", symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": root / "venv"}))
    for folder in (site, root / "mine", root / "mine:too"):
        packages_in(folder)
    (site / "json.py").write_text("raise ImportError('site-packages hides the standard library')")
    for name in ("fuzzer", "oracles"):
        (site / name).symlink_to(PACKAGES_HOME / name)

    def run(setup="", path="", flags=("-P",), cwd=root):
        command = [root / "venv/bin/python", *flags, "-c", CALLER.format(setup=setup)]
        result = subprocess.run(command, cwd=root / cwd, env=os.environ | {"PYTHONPATH": path}, capture_output=True)
        return (result.stdout + result.stderr).decode()

    return run


AS_MODULE = "import importlib.util; __spec__ = importlib.util.spec_from_loader('fuzzer.__main__', None)"


@pytest.mark.parametrize(
    ("caller", "start"),
    [
        ({}, "site-packages site-packages\n0"),
        ({"path": "mine"}, "mine mine\n1"),
        ({"path": "mine", "flags": ["-I"]}, "site-packages site-packages\n0"),
        ({"setup": "sys.path.insert(0, 'mine')"}, "mine mine\n1"),
        ({"setup": "sys.path.append('mine')"}, "site-packages site-packages"),
        ({"setup": "sys.path.insert(0, 'mine'); import torch; del sys.path[0]"}, "mine "),
        ({"setup": "import torch; sys.path.insert(0, 'mine')"}, "site-packages "),
        ({"flags": [], "cwd": "mine"}, "mine mine"),
        ({"flags": [], "cwd": "mine", "setup": AS_MODULE}, "site-packages site-packages"),
    ],
    ids=["plain", "PYTHONPATH", "isolated", "inserted", "appended", "removed", "too late", "own folder", "-m fuzzer"],
)
def test_workers_import_what_their_caller_does(imported, caller, start):
    assert imported(**caller).startswith(start)


def test_a_torch_that_pythonpath_cannot_name_is_refused(imported):
    assert "mine:too: workers cannot import from" in imported("sys.path.insert(0, 'mine:too')")
