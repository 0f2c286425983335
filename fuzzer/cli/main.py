"""The `fusefuzz` command, and its exit statuses."""

import signal
import sys
import traceback
from typing import Annotated

import typer

from fuzzer import __version__
from fuzzer.cli import check, corpus, diff, display, passes, report, run, scale, streams
from fuzzer.model.errors import OUT_OF_ROOM, InputError, Stopped

BAD_INPUT, OWN_FAULT, INTERRUPTED = 2, 3, 130

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (run.run, check.check, check.minimize, diff.diff, scale.scale, report.report, passes.passes):
    app.command()(command)
app.add_typer(corpus.app, name="corpus")


def _print_version(asked: bool) -> None:
    if asked:
        display.console.print(f"fusefuzz {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", is_eager=True, callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """A differential fuzzer for PyTorch Inductor's fusion passes.

    Exit status: 0 nothing new, 1 a new finding, 2 bad usage or input, 3 a fault in fusefuzz, 4 no verdict.
    """


def main() -> None:
    streams.outlast_readers()
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))  # how CI cancels a job
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        own, passed_on = _split(sys.argv[1:])
        app(own, prog_name="fusefuzz", obj=passed_on)
    except InputError as error:
        _leave(f"error: {error}", BAD_INPUT)
    except Stopped:
        _leave("interrupted", INTERRUPTED)
    except OSError as error:
        full = error.errno in OUT_OF_ROOM
        advice = ". The disk is full; the results so far are kept, and `run --resume` goes on from them" * full
        _leave(f"error: {error.filename or 'writing results'}: {error.strerror or error}{advice}", BAD_INPUT)
    except Exception:
        _leave(f"{traceback.format_exc()}\nThis is a fault in fusefuzz, not in your input.", OWN_FAULT)


def _split(words: list[str]) -> tuple[list[str], list[str]]:
    """What follows `--` is for the script that `check` or `minimize` runs."""
    if words[:1] in (["check"], ["minimize"]) and "--" in words:
        return words[: words.index("--")], words[words.index("--") + 1 :]
    return words, []


def _leave(message: str, status: int) -> None:
    display.errors.print(message)
    sys.exit(status)
