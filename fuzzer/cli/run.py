"""`fusefuzz run`."""

from fuzzer.campaign.harness import harnessed
from fuzzer.campaign.running import run_campaign
from fuzzer.cli import arguments as shared
from fuzzer.cli import display
from fuzzer.cli.run_options import RunOptions, process_start, settled, with_run_options

DEFAULT_TIME = "10m"


@with_run_options
def run(options: RunOptions) -> None:
    """Generate cases, run the passes on them, and minimize what fails."""
    started, plan = process_start(), options.plan(DEFAULT_TIME)
    devices, custom = plan.search.selection.devices or None, shared.custom_passes(options.custom_pass)
    with harnessed("run", options.out, options.workers, devices, custom, options.scheduler, options.resume) as harness:
        plan = settled(plan, harness.runner.catalog)
        display.print_start(harness, plan)
        with display.progress() as status:
            summary = run_campaign(harness, plan, started, display.CampaignView(status, started, plan.seconds))
    display.print_summary(summary, harness.root)
    raise options.exit(summary)
