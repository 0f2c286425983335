"""`fusefuzz run`."""

import contextlib
import dataclasses
import math
import os
import random
import time
from pathlib import Path
from typing import Annotated

import psutil
import typer

from fuzzer.campaign import given
from fuzzer.campaign.harness import harnessed
from fuzzer.campaign.plan import Plan, Search
from fuzzer.campaign.run_folder import DATABASE
from fuzzer.campaign.running import default_devices, run_campaign, stored_search
from fuzzer.campaign.store import Store
from fuzzer.cli import arguments as shared
from fuzzer.cli import display
from fuzzer.model.errors import InputError
from fuzzer.model.routes import Level
from fuzzer.model.vocabulary import dtype_name
from fuzzer.sources.generator import Selection, check_selection

DEFAULT_TIME = "10m"
SHUTDOWN_SECONDS = 0.5


def run(
    time_limit: Annotated[
        str | None,
        typer.Option("--time", metavar="T", help="Such as 45s or 1h. Default: 10m, or no limit with --cases."),
    ] = None,
    cases: Annotated[int | None, typer.Option(min=0, metavar="N", help="Stop after this many cases.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="S", help="Default: a random one, which is printed.")] = None,
    workers: shared.Workers = None,
    out: shared.Out = None,
    resume: Annotated[bool, typer.Option("--resume", help="Go on with the run in --out.")] = False,
    device: Annotated[
        list[str] | None, typer.Option(metavar="D", help="cpu, cuda, cuda:N or fake-cuda. Repeatable.")
    ] = None,
    dtype: Annotated[list[str] | None, typer.Option(metavar="T", help="Only this dtype. Repeatable.")] = None,
    family: shared.Families = None,
    passes: Annotated[
        list[str] | None, typer.Option("--pass", metavar="NAME", help="Test only this pass. Repeatable.")
    ] = None,
    custom_pass: shared.CustomPasses = None,
    example: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FILE", help="Mutate the graphs of a script, an exported model or a case file. Repeatable."
        ),
    ] = None,
    level: Annotated[Level | None, typer.Option(help="Only this level, and no confirmation.")] = None,
    max_findings: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Stop at this many new findings.")
    ] = None,
    no_minimize: Annotated[
        bool, typer.Option("--no-minimize", help="Keep failing cases as they were generated.")
    ] = False,
    no_corpus: shared.NoCorpus = False,
    corpus: shared.Corpora = None,
    exit_zero: shared.ExitZero = False,
    strict: shared.Strict = False,
    shard: Annotated[str | None, typer.Option(metavar="I/N", help="Take every Nth case, for a CI matrix.")] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    guidance: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Start from an earlier run's guidance.json.")
    ] = None,
    no_guidance: Annotated[bool, typer.Option("--no-guidance", help="Draw every case afresh.")] = False,
    coverage: Annotated[
        bool, typer.Option("--coverage", help="Measure the passes' branch coverage, and steer by it.")
    ] = False,
) -> None:
    """Generate cases, run the passes on them, and minimize what fails."""
    started = time.monotonic() - min(time.time() - psutil.Process().create_time(), 1.0)
    limit = shared.seconds(time_limit or DEFAULT_TIME) if time_limit is not None or cases is None else math.inf
    custom = shared.custom_passes(custom_pass)
    base = _stored(out) if resume else Search(Selection(devices=()), seed=0 if shard else random.randrange(1 << 31))
    old, level = base.selection, level or base.level
    selection = Selection(
        shared.devices(device) or old.devices,
        tuple(sorted(set(map(dtype_name, dtype)))) if dtype else old.dtypes,
        tuple(dict.fromkeys(family or old.families)),
        tuple(dict.fromkeys(passes or old.passes)),
        tuple(custom_pass.name for custom_pass in custom),
        generates_code=level is not Level.PASSES,
        examples=tuple(dict.fromkeys(map(os.path.abspath, example or old.examples))),
    )
    check_selection(selection)
    for name in example or ():
        given.read(Path(name))  # refuses a bad file before any worker starts
    search = Search(
        selection,
        base.seed if seed is None else seed,
        level,
        shared.shard(shard) if shard is not None else base.shard,
        base.guided and not no_guidance,
        base.coverage or coverage,
    )
    with harnessed("run", out, workers, selection.devices or None, custom, scheduler, resume) as harness:
        devices = selection.devices or default_devices(harness.runner.catalog, level)
        search = dataclasses.replace(search, selection=dataclasses.replace(selection, devices=devices))
        folders = shared.corpus_folders(no_corpus, corpus)
        plan = Plan(search, limit - SHUTDOWN_SECONDS, cases, max_findings, not no_minimize, folders, guidance)
        torch, width = harness.runner.catalog.torch, harness.runner.executor.width
        display.console.print(f"torch {torch} on {', '.join(devices)}; seed {search.seed}; {width} workers")
        with display.progress() as status:
            summary = run_campaign(harness, plan, started, display.CampaignView(status, started, limit))
    display.print_summary(summary, harness.root)
    if any(finding.fails_run for finding in summary.findings):
        raise typer.Exit(int(not exit_zero))
    raise typer.Exit(shared.NO_VERDICT if strict and summary.no_verdict else 0)


def _stored(out: Path | None) -> Search:
    if out is None or not (out / DATABASE).exists():
        raise InputError(f"nothing to resume: {f'{out} has no {DATABASE}' if out else '--resume needs --out DIR'}")
    with contextlib.closing(Store(out / DATABASE)) as store:
        return stored_search(store) or Search(Selection(devices=()))
