"""How many of the corpus's causes a blind campaign met again.

    python benchmarks/rediscovery.py RUN_FOLDER

The campaign is one with `--no-corpus`. Causes count if an entry of theirs fails on its torch without a GPU. One is met
if a finding has its id, or the id or a fault of one of those entries.
"""

import sys
from collections import defaultdict
from pathlib import Path

from fuzzer.model import entries
from fuzzer.model.summary import Summary


def main(folder: Path) -> int:
    summary = Summary.read(folder)
    torch = entries.release(summary.torch)
    causes = defaultdict(list)
    for entry in entries.load_all([entries.shipped_folder()]):
        if any(r.fails and not r.hardware and entries.release(r.torch) == torch for r in entry.records):
            causes[entry.cause].append(entry)
    found = {name for finding in summary.findings for name in (finding.cause, finding.id, finding.fault) if name}
    met = {cause for cause, own in causes.items() if any(found & {cause, e.id, *e.faults} for e in own)}
    for cause in sorted(causes.keys() - met):
        print(f"not met: {cause}: {causes[cause][0].title}")
    print(f"{len(met)} of {len(causes)} causes ({len(met) / len(causes):.0%}) in {summary.cases.run} cases")
    return int(len(met) < 0.8 * len(causes))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
