"""One random motif at a time, for the share of `fusefuzz run` that looks for growth."""

from collections.abc import Sequence
from pathlib import Path

from fuzzer.corpus.entries import Entry
from fuzzer.execute.lab import Lab
from fuzzer.scale.bench import Bench
from fuzzer.scale.folder import finding_of
from fuzzer.scale.random_motifs import random_motif
from fuzzer.scale.survey import grouped, verified
from fuzzer.scale.suspects import screen
from fuzzer.triage.finding import Finding, Novelty


def sample(
    lab: Lab,
    root: Path,
    seed: int,
    number: int,
    devices: Sequence[str],
    custom_names: Sequence[str],
    corpus: Sequence[Entry],
) -> list[Finding]:
    """Measure motif `number` of `seed`, and write a folder in `root` for each finding. Raises Stopped when time is up.

    Screening takes a few seconds and verifying up to a minute, so a suspect that `corpus` explains, or that has a
    folder already, is dropped. With `custom_names`, only those passes can be at fault.
    """
    motif = random_motif(lab, seed, number, devices, custom_names)
    if motif is None:
        return []
    bench, fresh = Bench(lab, custom_names), []
    for group in grouped(bench, [screen(bench, motif)]):
        expected = finding_of(bench, group[0], corpus)
        if expected.status is Novelty.NEW and not (root / expected.dir).exists():
            fresh.append(group)
    return list(verified(bench, fresh, root, corpus))
