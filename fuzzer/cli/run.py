"""`fusefuzz run`."""

import contextlib
import functools
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fuzzer.campaign.base import Base
from fuzzer.campaign.harness import harnessed, workers_for
from fuzzer.campaign.referee import AgainstEager
from fuzzer.campaign.running import run_campaign
from fuzzer.cli import arguments as shared
from fuzzer.cli import display
from fuzzer.cli.run_options import RunOptions, process_start, settled, with_run_options
from fuzzer.diff import sides
from fuzzer.model.errors import InputError

DEFAULT_TIME = "10m"


@with_run_options
def run(
    options: RunOptions,
    base: Annotated[
        str | None,
        typer.Option(metavar="PYTHON", help="An interpreter with an earlier torch. Exit 1 only for what that lacks."),
    ] = None,
) -> None:
    """Generate cases, run the passes on them, and minimize what fails."""
    if base is not None and options.scheduler:
        raise InputError("--base cannot be used with --scheduler, since both torches are on this machine; use --shard")
    started, plan = process_start(), options.plan(DEFAULT_TIME)
    devices, custom = plan.search.selection.devices or None, shared.custom_passes(options.custom_pass)
    with contextlib.ExitStack() as stack:
        subject = pools = None
        if base is not None:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="fusefuzz-base-"))
            subject = sides.of_interpreter(base, Path(scratch))
            display.console.print(f"note: {display.one_line(subject.notes[0])}")
            pools = functools.partial(sides.Pools, subject, *workers_for(options.workers, devices, pools=2), custom)
        workers = options.workers, devices, custom, options.scheduler
        harness = stack.enter_context(harnessed("run", options.out, *workers, options.resume, pools))
        earlier = Base(sides.base_of(harness.runner, subject)) if subject else None
        plan = settled(plan, harness.runner.catalog)
        display.print_start(harness, plan)
        with display.progress() as status:
            view = display.CampaignView(status, started, plan.seconds)
            summary = run_campaign(harness, plan, started, view, functools.partial(AgainstEager, base=earlier))
    display.print_summary(summary, harness.root)
    raise options.exit(summary)
