"""What a report says of the files that `check` and `minimize` judged."""

from collections.abc import Sequence

from fuzzer.model.summary import FileResult, FileVerdict
from fuzzer.report.review import Table


def why_wrong(result: FileResult) -> str:
    parts = list(result.wrong)
    if result.findings:
        parts.append(f"see {', '.join(result.findings)}")
    return "; ".join(parts) or "compiled, it does not do what eager does"


def wrong_line(result: FileResult) -> str:
    return f"{result.file}: {why_wrong(result)}"


def program_tables(results: Sequence[FileResult]) -> list[Table]:
    """The wrong programs come first, since a long table is cut."""
    rows = [
        (
            result.file,
            result.verdict.value,
            f"{result.judged:,} of {result.calls:,}" if result.calls else "",
            ", ".join(result.findings),
            "; ".join(result.not_judged),
        )
        for result in sorted(results, key=lambda result: result.verdict is not FileVerdict.FAILED)
    ]
    return [Table("Programs", ("File", "Verdict", "Compiled calls judged", "Findings", "Notes"), rows)] if rows else []
