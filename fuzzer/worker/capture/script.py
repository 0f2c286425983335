"""Runs a user's script in a worker, and collects the graphs that it hands to Inductor."""

import contextlib
import dataclasses
import io
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from fuzzer.model.operators import is_custom
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import EXPORTED, Captured
from fuzzer.torch_internals import entry_points
from fuzzer.torch_internals.operator_table import admitting
from fuzzer.worker.capture.collector import collecting
from oracles.differential import describe


def capture_script(path: Path, arguments: Sequence[str], folder: Path | None) -> Captured:
    ending = None
    sys.argv = [str(path), *arguments]
    sys.path.insert(0, str(path.parent))
    with (
        collecting(compiles=False, folder=folder) as collector,
        entry_points.redirected(collector.unjudged.append),
        contextlib.redirect_stdout(io.StringIO()),
        admitting() as operators,
    ):
        try:
            _run(path, arguments)
        except SystemExit as leaving:
            ending = f"it exited with {leaving.code!r}" if leaving.code else None
        except BaseException as error:
            ending = f"it {'failed in Dynamo, before Inductor, with' if entry_points.is_dynamos(error) else 'raised'} "
            ending += describe(error)
    captured = collector.captured(ending)
    calls_own = operators and any(is_custom(node) for case in captured.cases for node in case.nodes)
    if calls_own and not any(Path(each.code.path) == path for each in captured.custom):
        library = CustomPass.from_file(path, "", Stage.POST_GRAD_PRE, name=f"operators of {path.name}")
        return dataclasses.replace(captured, custom=(*captured.custom, library))
    return captured


def _run(path: Path, arguments: Sequence[str]) -> None:
    if path.suffix == EXPORTED:
        entry_points.called_once(torch.export.load(path))
    elif path.match("test_*.py") or path.match("*_test.py"):
        import pytest

        sys.exit(int(pytest.main([str(path), "-q", "-p", "no:cacheprovider", "--capture=sys", *arguments])))
    else:
        runpy.run_path(str(path), run_name="__main__")
