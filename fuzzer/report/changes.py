"""What is new, what is gone and what is no longer reached, against an earlier run."""

from dataclasses import dataclass, field
from enum import StrEnum

from fuzzer.model.findings import Finding
from fuzzer.model.summary import FileResult, FileVerdict, PassCounts, Summary
from fuzzer.report.causes import Group, by_cause

# If nothing had changed, a run that should have met a fault this often would miss it once in about 20,000 times.
CONVINCING_HITS = 10


class Absence(StrEnum):
    LIKELY_FIXED = "likely fixed"
    NOT_SEEN = "not seen again"
    NOT_TRIED = "not tried"


@dataclass(frozen=True)
class Gone:
    finding: Finding
    absence: Absence
    reason: str


@dataclass(frozen=True)
class Changes:
    """`new`, `lost_passes` and `wrong_programs` fail the report. `lost_passes` says for each what the counts were.

    `tried_on` are the other versions of torch on which each new finding's script was run.
    """

    new: list[Finding]
    has_baseline: bool = False
    gone: list[Gone] = field(default_factory=list)
    lost_passes: dict[str, str] = field(default_factory=dict)
    tried_on: tuple[str, ...] = ()
    wrong_programs: list[FileResult] = field(default_factory=list)

    @property
    def fails(self) -> bool:
        return bool(self.new or self.lost_passes or self.wrong_programs)

    def standing(self, finding: Finding) -> str:
        if finding.change and finding.confirmed is not False:
            return "not fixed" if finding.survives else finding.change.value
        if finding.fails_run:
            return "new" if any(new.id == finding.id for new in self.new) else "in the baseline"
        return "not shown by torch.compile" if finding.confirmed is False else finding.status.value

    def is_new(self, group: Group) -> bool:
        return any(new.cause == group.cause for new in self.new)

    def standing_of(self, group: Group) -> str:
        return "new" if self.is_new(group) else self.standing(group.lead)

    @property
    def headline(self) -> str:
        parts = []
        if self.wrong_programs:
            parts.append(counted(len(self.wrong_programs), "wrong program"))
        if self.new:
            parts.append(counted(len(by_cause(self.new)), "new cause"))
        if self.lost_passes:
            parts.append(f"{counted(len(self.lost_passes), 'pass', 'passes')} no longer reached")
        return ", ".join(parts) or "nothing new"


def counted(number: int, one: str, many: str = "") -> str:
    return f"{number:,} {one if number == 1 else many or one + 's'}"


def compare(summary: Summary, baseline: Summary | None) -> Changes:
    """A finding that was `known` in the baseline and is `new` now has come back after its fix, so it is new.

    A wrong program is red even if its cause is known, or if it was wrong in the baseline too.
    """
    failing = [finding for finding in summary.findings if finding.fails_run]
    wrong = [result for result in summary.files if result.verdict is FileVerdict.FAILED]
    if baseline is None:
        return Changes(failing, wrong_programs=wrong)
    lost = {}
    for name, old in baseline.passes.items():
        counts = summary.passes.get(name, PassCounts())
        if old.rewrote and not counts.rewrote:
            lost[name] = (
                f"rewrote {old.rewrote:,} of {counted(old.enabled, 'case')} in the baseline, "
                f"and none of {counts.enabled:,} now"
            )
    gone = [_gone(finding, summary, baseline) for finding in _only_in(baseline.findings, summary.findings)]
    gone.sort(key=lambda item: list(Absence).index(item.absence))
    new = _only_in(failing, [f for f in baseline.findings if f.fails_run])
    return Changes(new, True, gone, lost, wrong_programs=wrong)


def _only_in(ours: list[Finding], theirs: list[Finding]) -> list[Finding]:
    """Those of a cause that `theirs` lack. Ids link causes too, since runs of the first release name none."""
    ids = {finding.id for finding in theirs}
    shared = {finding.cause for finding in theirs} | {finding.cause for finding in ours if finding.id in ids}
    return [finding for finding in ours if finding.cause not in shared]


def _gone(finding: Finding, summary: Summary, baseline: Summary) -> Gone:
    if finding.growth or finding.pass_name is None:
        return Gone(finding, Absence.NOT_SEEN, "the counts do not say whether these runs could have met it")
    then, now = _chances(finding, baseline), _chances(finding, summary)
    if not now:
        return Gone(finding, Absence.NOT_TRIED, f"{finding.pass_name} rewrote no case with its device and dtypes")
    expected = now * min(finding.count / then, 1) if then else 0.0
    reason = (
        f"{finding.pass_name} rewrote {counted(now, 'such case')}; at the baseline's rate {expected:.1f} would fail"
    )
    if summary.cases.untriaged:
        return Gone(finding, Absence.NOT_SEEN, f"{reason}; it may be among the failures that were not triaged")
    # One or two hits in the baseline say little of its rate, and a replay from the corpus counts as one.
    convincing = min(expected, finding.count) >= CONVINCING_HITS
    return Gone(finding, Absence.LIKELY_FIXED if convincing else Absence.NOT_SEEN, reason)


def _chances(finding: Finding, summary: Summary) -> int:
    """The cases that the finding's pass rewrote on its kind of device, in the dtypes in which it was seen."""
    total = 0
    for place, count in summary.passes.get(finding.pass_name or "", PassCounts()).reached.items():
        device, _, dtype = place.partition("/")
        if device == finding.device.partition(":")[0] and (dtype in finding.dtypes or not finding.dtypes):
            total += count
    return total
