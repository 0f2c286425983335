"""`fusefuzz corpus`."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fuzzer.campaign.harness import executor_for
from fuzzer.cli import arguments as shared
from fuzzer.cli import display
from fuzzer.corpus import filing, listing, recording
from fuzzer.corpus.replay import Result, Trial
from fuzzer.model import entries
from fuzzer.model.errors import InputError
from fuzzer.model.private import needs_values
from fuzzer.model.routes import Level
from fuzzer.report.markup import is_web_address, printable
from fuzzer.runner.runner import Runner

DEFAULT_FOLDER = Path("corpus")
LOG_WIDTH = 400

app = typer.Typer(no_args_is_help=True, help="Keep known faults as regression tests.", rich_markup_mode=None)
Folder = Annotated[Path, typer.Option("--corpus", metavar="DIR", help="The corpus folder.")]


@app.command()
def add(
    paths: Annotated[list[Path], typer.Argument(metavar="PATH...", help="A finding's folder, or a whole run's.")],
    folder: Folder = DEFAULT_FOLDER,
    upstream: Annotated[str | None, typer.Option(metavar="URL", help="The report of this one fault.")] = None,
) -> None:
    """File findings as corpus entries, or add their records to the entries that they have."""
    found = [filing.candidates(path) for path in paths]
    new = [replace(entry, upstream=upstream) for candidates in found for entry in candidates.entries]
    if upstream is not None and not is_web_address(upstream):
        raise InputError(f"--upstream {upstream!r} is not an http or https address")
    if upstream is not None and (count := len({entry.id for entry in new})) != 1:
        raise InputError(f"--upstream is the report of one fault, and {count} were given")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: not a folder")
    filed = _filed(folder) if folder.exists() else {}
    for entry in new:
        path, old = filed.get(entry.id, (folder / f"{entry.id}.json", None))
        entry = filing.updated(old, entry) if old else entry
        entries.write(entry, path)
        filed[entry.id] = path, entry
        display.console.print(f"{'unchanged' if entry == old else 'updated' if old else 'added'} {path}")
        if needs_values(entry.case):
            display.console.print("  it holds tensor values of your program: take care with whom you share it")
    for name in (name for candidates in found for name in candidates.left_out):
        display.console.print(f"left out {name}: flaky, or not shown by torch.compile. Name its folder to file it")
    if not new:
        display.console.print("no finding to file")


@app.command("list")
def list_entries(
    folder: Annotated[
        Path | None,
        typer.Option("--corpus", metavar="DIR", help="Default: ./corpus if there is one, else the shipped corpus."),
    ] = None,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Show each cause, with its entries and their results by torch version."""
    corpus = entries.load_all([folder or (DEFAULT_FOLDER if DEFAULT_FOLDER.is_dir() else entries.shipped_folder())])
    listed = listing.listing_of(corpus)
    if markdown:
        display.console.print(listing.markdown(listed))
        return
    console = display.console if display.console.is_terminal else Console(width=LOG_WIDTH)
    for group, rows in listed.causes:
        console.print(Text(printable("  ".join(filter(None, (group.cause, group.place, group.forgot)))), style="bold"))
        table = Table(box=None, header_style="dim")
        for name in listed.header:
            table.add_column(Text(name), overflow="fold")
        for row in rows:
            table.add_row(*(Text(printable(cell)) for cell in row))
        console.print(table, "")
    console.print(listed.tally)


@app.command()
def record(
    folder: Folder = DEFAULT_FOLDER,
    device: shared.Device = None,
    level: Annotated[
        Level | None, typer.Option(help="passes: never generate code. compile: try plain torch.compile first.")
    ] = None,
    workers: shared.Workers = None,
    custom_pass: shared.CustomPasses = None,
) -> None:
    """Try every entry on the installed torch, and store the result. Exits 1 if one fails in another way."""
    if not folder.is_dir():
        raise InputError(f"{folder}: no such corpus folder")
    filed, custom = list(_filed(folder).values()), shared.custom_passes(custom_pass)
    devices = shared.devices([device] if device is not None else [entry.case.device for _, entry in filed])
    results: Counter[Result] = Counter()
    with executor_for(workers, devices) as executor, ThreadPoolExecutor(executor.width) as threads:
        try:
            runner = Runner.open(executor, custom)
            if device is not None:
                runner.catalog.require_device(device)
            recorder = recording.Recorder(runner, [entry for _, entry in filed], device, level)
            for (path, entry), tried in zip(filed, threads.map(recorder.tried, recorder.entries), strict=True):
                own, *others = recorder.filed(entry, tried)
                entries.write(own, path)
                results[tried.trial.result] += 1
                display.console.print(_line(entry, tried.trial))
                for other in others:
                    display.console.print(f"  its case has a second fault, which is now {entries.save(other, folder)}")
        finally:
            executor.stop()
    tally = "; ".join(f"{result}: {count}" for result, count in results.items())
    display.console.print(f"torch {runner.catalog.torch}: {tally or 'no entries'}")
    raise typer.Exit(int(Result.DIFFERS in results))


def _filed(folder: Path) -> dict[str, tuple[Path, entries.Entry]]:
    """By id, with the path, since a user may have renamed the file."""
    loaded = ((path, entries.load(path)) for path in sorted(folder.glob("*.json")))
    return {entry.id: (path, entry) for path, entry in loaded}


def _line(entry: entries.Entry, trial: Trial) -> str:
    unrecorded = trial.result in (Result.DIFFERS, Result.CANNOT_TELL)
    return f"{entry.id} on {trial.device}: {trial.result}" + f" (not recorded): {trial.detail}" * unrecorded
