"""How soon a campaign catches each planted fault, and whether it blames a correct pass.

    python benchmarks/sharpness.py [--patterns] [--only NAME]... [--rewritten N] [--seed S]... [--out DIR]

Every trial is an ordinary campaign at the passes level on one worker, so its cases depend on the seed alone.
Exits 1 if a fault is missed or an alarm is false.
"""

import argparse
import contextlib
import functools
import math
import multiprocessing
import runpy
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import psutil

from fuzzer.campaign.harness import Harness
from fuzzer.campaign.plan import Plan, Search
from fuzzer.campaign.running import run_campaign
from fuzzer.model.errors import Stopped
from fuzzer.model.findings import Finding
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import Request
from fuzzer.model.routes import Level
from fuzzer.model.summary import Summary
from fuzzer.model.vocabulary import FAKE_CUDA
from fuzzer.runner.executor import Executor
from fuzzer.runner.pool import LocalPool, available_cores
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Selection

T = TypeVar("T")
PLANTED, PATTERNS = (Path(__file__).with_name(f"planted_{kind}.py") for kind in ("passes", "patterns"))
CATCH_CPU_SECONDS = 240.0  # two minutes on two cores
REWRITTEN_PER_TRIAL = 850


@dataclass(frozen=True)
class Trial:
    """Runs until the first finding or, if `rewritten` is given, until that many cases were rewritten."""

    name: str
    stage: str
    seed: int
    rewritten: int | None = None
    cpu_seconds: float = CATCH_CPU_SECONDS
    file: Path = PLANTED


@dataclass(frozen=True)
class Result:
    trial: Trial
    summary: Summary
    cpu_seconds: float

    @property
    def catch(self) -> Finding | None:
        return next((f for f in self.summary.findings if f.pass_name == self.trial.name and f.fails_run), None)

    @property
    def alarms(self) -> int:
        """Failing cases, but for those that fail without the pass as well."""
        return self.summary.cases.failed - self.summary.cases.elsewhere


class _Loan:
    """One worker of a warm pool. A campaign ends by stopping its executor, and the pool has to outlive that."""

    width = 1

    def __init__(self, pool: Executor) -> None:
        self._pool, self._stopped = pool, False

    def run(self, job: Request[T], fresh: bool = False) -> T:
        if self._stopped:
            raise Stopped
        return self._pool.run(job, fresh)

    def stop(self) -> None:
        self._stopped = True

    def remote_cpu_seconds(self) -> float:
        return 0.0


class _Referee:
    """Watches a campaign, and ends it when the trial is over."""

    def __init__(self, trial: Trial, loan: _Loan) -> None:
        self._trial, self._loan, self._before = trial, loan, _cpu_seconds()

    @property
    def spent(self) -> float:
        return _cpu_seconds() - self._before

    def tick(self, summary: Callable[[], Summary]) -> None:
        if self.spent > self._trial.cpu_seconds or summary().cases.rewritten >= (self._trial.rewritten or math.inf):
            self._loan.stop()

    def found(self, finding: Finding) -> None:
        """The summary has it too."""


def _cpu_seconds() -> float:
    total, me = 0.0, psutil.Process()
    for process in (me, *me.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def run_trial(pool: Executor, trial: Trial, out: Path) -> Result:
    loan, root = _Loan(pool), out / f"{trial.name}-{trial.seed}"
    root.mkdir(parents=True)
    runner = Runner.open(loan, (CustomPass.from_file(trial.file, trial.name, Stage(trial.stage)),))
    selection = Selection(("cpu", FAKE_CUDA), custom=(trial.name,), generates_code=False)
    plan = Plan(
        Search(selection, trial.seed, Level.PASSES), max_findings=None if trial.rewritten else 1, minimize=False
    )
    referee = _Referee(trial, loan)
    summary = run_campaign(Harness(runner, root), plan, time.monotonic(), referee)
    summary.write(root)
    return Result(trial, summary, referee.spent)


@functools.cache
def _own_pool() -> LocalPool:
    """Never closed: its worker ends when this process does."""
    return LocalPool(1, gpu=False)


def _run_and_print(out: Path, trial: Trial) -> Result:
    result = run_trial(_own_pool(), trial, out)
    cases, catch = result.summary.cases, result.catch
    if trial.rewritten:
        verdict = f"{result.alarms} false alarms, {cases.inconclusive} inconclusive"
    else:
        verdict = f"{catch.kind}: {catch.detail[:70]}" if catch else "MISSED"
    counts = f"{cases.run:6} {cases.rewritten:9} {result.cpu_seconds:7.1f}"
    print(f"{trial.name:28} {trial.stage:14} {trial.seed:5} {counts}  {verdict}", flush=True)
    return result


def _trials(options: argparse.Namespace, faulty: dict[str, str], correct: dict[str, str]) -> list[Trial]:
    seeds = list(dict.fromkeys(options.seed or [0]))
    limit, file = options.cpu_seconds, options.file
    trials = [Trial(name, stage, seed, None, limit, file) for seed in seeds for name, stage in faulty.items()]
    each = math.ceil(options.rewritten / max(len(correct), 1))
    parts = math.ceil(each / REWRITTEN_PER_TRIAL)
    return trials + [
        Trial(name, stage, 1000 * seeds[0] + part, math.ceil(each / parts), math.inf, file)
        for part in range(parts)
        for name, stage in correct.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", action="append", metavar="NAME", help="a pass, `faulty` or `correct`; repeatable")
    parser.add_argument("--patterns", dest="file", action="store_const", const=PATTERNS, default=PLANTED)
    parser.add_argument("--rewritten", type=int, default=20_000, metavar="N", help="cases for all correct passes")
    parser.add_argument("--seed", action="append", type=int, metavar="S", help="repeat it to try each fault again")
    parser.add_argument("--cpu-seconds", type=float, default=CATCH_CPU_SECONDS, metavar="T", help="for each fault")
    parser.add_argument("--workers", type=int, default=available_cores(), metavar="N")
    parser.add_argument("--out", type=Path, metavar="DIR", help="keep each trial's run folder here")
    options = parser.parse_args()
    planted = runpy.run_path(str(options.file))
    only = set(options.only or ("faulty", "correct"))
    if unknown := only - {"faulty", "correct", *planted["FAULTY"], *planted["CORRECT"]}:
        parser.error(f"no planted pass is named {min(unknown)}")
    if options.out and options.out.exists():
        parser.error(f"{options.out} exists already")
    faulty, correct = (
        {name: stage for name, stage in planted[group.upper()].items() if only & {name, group}}
        for group in ("faulty", "correct")
    )
    print(f"{'pass':28} {'stage':14} {'seed':>5} {'cases':>6} {'rewritten':>9} {'CPU s':>7}", flush=True)
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(options.workers, spawning) as processes:
        run = functools.partial(_run_and_print, options.out or Path(scratch))
        results = list(processes.map(run, _trials(options, faulty, correct)))
    hunts, checks = ([r for r in results if r.trial.name in group] for group in (faulty, correct))
    caught, alarms = sum(result.catch is not None for result in hunts), sum(result.alarms for result in checks)
    rewritten = sum(result.summary.cases.rewritten for result in checks)
    print(f"{caught} of {len(hunts)} faults caught; {alarms} false alarms in {rewritten} rewritten cases")
    return int(caught < len(hunts) or alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
