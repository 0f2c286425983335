"""Runs a user's script in a worker, and collects the graphs that it hands to Inductor."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import torch

from fuzzer.model.operators import is_custom
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import EXPORTED, Captured
from fuzzer.torch_internals.interception import intercepting
from fuzzer.torch_internals.operator_table import admitting
from fuzzer.worker.capture.collector import Collector
from oracles.differential import describe


def capture_script(path: Path) -> Captured:
    collector, ending = Collector(), None
    sys.argv = [str(path)]
    sys.path.insert(0, str(path.parent))
    with intercepting(collector.on_graph), contextlib.redirect_stdout(io.StringIO()), admitting() as operators:
        try:
            _call_exported(path) if path.suffix == EXPORTED else runpy.run_path(str(path), run_name="__main__")
        except SystemExit as leaving:
            ending = f"it exited with {leaving.code!r}" if leaving.code else None
        except BaseException as error:
            ending = f"it raised {describe(error)}"
    custom = tuple(collector.custom.values())
    cases = collector.cases()
    calls_own = operators and any(is_custom(node) for case in cases for node in case.nodes)
    if calls_own and not any(Path(each.path) == path for each in custom):
        custom += (CustomPass.from_file(path, "", Stage.POST_GRAD_PRE, name=f"operators of {path.name}"),)
    return Captured(cases, custom, tuple(collector.refusals), ending, collector.omissions())


def _call_exported(path: Path) -> None:
    program = torch.export.load(path)
    args, kwargs = program.example_inputs
    with torch.no_grad():
        torch.compile(program.module())(*args, **kwargs)
