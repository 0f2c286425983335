"""Jobs for writing repro scripts: how a custom pass is called, and whether a script really fails."""

import contextlib
import io
import runpy
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fuzzer.execute.protocol import COMPILE_SECONDS
from fuzzer.passes import CustomPass


@dataclass(frozen=True)
class ReadPassForm:
    custom: CustomPass
    seconds: float = 60.0

    def perform(self) -> tuple[bool, bool]:
        from fuzzer.torch_internals.custom import load_form

        return load_form(self.custom)


@dataclass(frozen=True)
class RunRepro:
    """A repro script's exit status, and the type of what it raised. It runs in the worker, where torch is loaded."""

    script: str
    case_file: str
    seconds: float = COMPILE_SECONDS

    def perform(self) -> tuple[int, str]:
        from fuzzer.torch_internals.routes import settings_restored

        with tempfile.TemporaryDirectory() as folder, settings_restored(), contextlib.redirect_stdout(io.StringIO()):
            Path(folder, "case.json").write_text(self.case_file, encoding="utf-8")
            Path(folder, "repro.py").write_text(self.script, encoding="utf-8")
            try:
                runpy.run_path(str(Path(folder, "repro.py")), run_name="__main__")
            except SystemExit as leaving:
                return int(leaving.code or 0), ""
            except Exception as error:
                return 1, type(error).__name__
        return 0, ""
