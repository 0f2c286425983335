"""Runs a user's script."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

from fuzzer.model.requests import EXPORTED, CaptureScript, Script
from fuzzer.model.transcript import Transcript


def run_script(script: Script) -> BaseException | None:
    """What ended it, if it did not end well. torch is left for the script to import, after it has set its variables."""
    sys.argv = [str(script.path), *script.arguments]
    sys.path.insert(0, str(script.path.parent))
    try:
        _run(script.path)
    except SystemExit as leaving:
        return leaving if leaving.code else None
    except BaseException as error:
        return error
    return None


def ending_of(error: BaseException | None) -> str | None:
    if error is None:
        return None
    if isinstance(error, SystemExit):
        return f"it exited with {error.code!r}"
    from fuzzer.torch_internals.capturing.entry_points import is_dynamos
    from oracles.differential import describe

    return f"it {'failed in Dynamo, before Inductor, with' if is_dynamos(error) else 'raised'} {describe(error)}"


def capture_script(request: CaptureScript) -> Transcript:
    from fuzzer.torch_internals.capturing import entry_points, interception
    from fuzzer.torch_internals.running import operator_table
    from fuzzer.worker.capture.collector import Collector
    from fuzzer.worker.capture.recorder import Recorder

    collector = Collector(request.script.data, keeps_all=True)
    with (
        interception.intercepting(Recorder(collector, compiles=False)),
        entry_points.redirected(),
        entry_points.without_packages(collector.transcript.notes.append),
        contextlib.redirect_stdout(io.StringIO()),
        operator_table.admitting(),
    ):
        collector.transcript.ending = ending_of(run_script(request.script))
    return collector.transcript


def _run(path: Path) -> None:
    if path.suffix == EXPORTED:
        from fuzzer.torch_internals.capturing.entry_points import run_exported

        run_exported(path)
    elif path.match("test_*.py") or path.match("*_test.py"):
        import pytest

        sys.exit(int(pytest.main([str(path), "-q", "-p", "no:cacheprovider", "--capture=sys", *sys.argv[1:]])))
    else:
        runpy.run_path(str(path), run_name="__main__")
