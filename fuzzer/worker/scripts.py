"""Runs a repro script in the worker."""

import contextlib
import faulthandler
import io
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

from fuzzer.model.requests import CANNOT_TELL, RunRepro
from fuzzer.torch_internals.running.routes import settings_restored


def run_repro(request: RunRepro) -> int:
    """Only a status that the script itself gives counts. One that ends the worker, or hangs, gives WorkerLost."""
    with (
        tempfile.TemporaryDirectory() as folder,
        settings_restored(),
        mock.patch.object(sys, "path", [*sys.path]),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        for name, text in {**request.files, "case.json": request.case_file, "repro.py": request.script}.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text, encoding="utf-8")
        try:
            runpy.run_path(str(Path(folder, "repro.py")), run_name="__main__")
        except SystemExit as leaving:
            return int(leaving.code) if leaving.code in (0, 1) else CANNOT_TELL
        except Exception:
            return CANNOT_TELL
        finally:
            faulthandler.cancel_dump_traceback_later()  # the script's watchdog would end a later job
    return CANNOT_TELL
