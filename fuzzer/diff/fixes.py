"""The findings that a change claims to fix."""

from collections.abc import Sequence
from pathlib import Path

from fuzzer.corpus.filing import candidates
from fuzzer.model import entries
from fuzzer.model.entries import Entry
from fuzzer.model.errors import InputError, unknown


def claimed(name: str, corpus: Sequence[Entry]) -> Entry:
    """From a finding's folder, a corpus entry's file, or the id of an entry or of its cause."""
    path = Path(name)
    if path.is_file() and path.name != "case.json":
        found = [entries.load(path)]
    elif path.exists():
        found = candidates(path).entries
    else:
        found = [entry for entry in corpus if name == entry.id] or [e for e in corpus if name == e.cause][:1]
        if not found:
            raise InputError(f"--fixes: no such folder or file, and an {unknown('id', name, (e.id for e in corpus))}")
    if len(found) != 1:
        raise InputError(f"--fixes {name}: this run has {len(found)} findings; name the folder of one")
    if found[0].growth:
        raise InputError(f"--fixes {name}: growth has no relatives to try; use `fusefuzz scale` on the changed torch")
    return found[0]
