"""Options that several commands share, and the parsing of their values."""

import re
from pathlib import Path
from typing import Annotated

import typer

from fuzzer.model import vocabulary
from fuzzer.model.entries import shipped_folder
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass

Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="Where results go. Default: a new folder in fusefuzz-runs/.")
]
Workers = Annotated[
    int | None,
    typer.Option(
        min=1,
        max=4096,
        metavar="N",
        help="Worker processes. Default: one per core, as far as memory allows GPU workers.",
    ),
]
Device = Annotated[str | None, typer.Option(metavar="D", help="cpu, cuda, cuda:N or fake-cuda.")]
Families = Annotated[list[str] | None, typer.Option("--family", metavar="F", help="Only this family. Repeatable.")]
CustomPasses = Annotated[
    list[str] | None,
    typer.Option(
        "--custom-pass",
        metavar="FILE.py:NAME[@STAGE]",
        help="Your own pass; package.module may stand for FILE.py. Repeatable.",
    ),
]
NoCorpus = Annotated[bool, typer.Option("--no-corpus", help="Leave out the shipped corpus of known faults.")]
Corpora = Annotated[
    list[Path] | None, typer.Option("--corpus", metavar="DIR", help="A corpus of your own. Repeatable.")
]
ExitZero = Annotated[bool, typer.Option("--exit-zero", help="Exit 0 even if something new is found.")]
Strict = Annotated[
    bool, typer.Option("--strict/--no-strict", help="Exit 4, or 0, if there is no failure but no verdict either.")
]
NO_VERDICT = 4

_UNITS = {"": 1, "s": 1, "m": 60, "h": 3600}
_AMOUNT = r"(\d+(?:\.\d+)?)([smh]?)"


def seconds(text: str) -> float:
    """From `90`, `45s`, `10m` or `1h30m`."""
    total = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_AMOUNT, text))
    if not re.fullmatch(r"(\d+(\.\d+)?[smh])*(\d+(\.\d+)?)?", text) or total <= 0:
        raise InputError(f"--time {text!r} is not a duration; write 45s, 10m or 1h30m")
    return total


def shard(text: str) -> tuple[int, int]:
    """`I/N` as an offset and a stride. Both 0..N-1 and 1..N name N different shards, so either habit works."""
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 0 <= int(match[1]) <= int(match[2]) or not int(match[2]):
        raise InputError(f"--shard {text!r} must be I/N with I from 1 to N, as in 2/4")
    return (int(match[1]) - 1) % int(match[2]), int(match[2])


def devices(names: list[str] | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(vocabulary.device_name, names or ())))


def custom_passes(specs: list[str] | None) -> tuple[CustomPass, ...]:
    return tuple(dict.fromkeys(map(CustomPass.parse, specs or ())))


def corpus_folders(no_corpus: bool, own: list[Path] | None) -> tuple[Path, ...]:
    return (*[shipped_folder()] * (not no_corpus), *(own or ()))
