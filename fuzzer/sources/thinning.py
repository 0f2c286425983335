"""Makes cases rarer that would only repeat a known fault, by taking from them the condition that it needs.

Triage would judge such a case without that condition anyway, to see what the known fault hides.
"""

from collections import defaultdict
from collections.abc import Iterable
from random import Random

from fuzzer.model import traits
from fuzzer.model.case import Case
from fuzzer.model.entries import Entry, Expectation
from fuzzer.model.passes import Catalog

KEPT = 0.3
# A program is still like itself without one of these. It would not be without training, say.
_CONDITIONS = (*traits.NODE_EDITS, traits.MIXED)


class Thinning:
    """It goes by the corpus alone, so that a case does not depend on what a run has found so far."""

    def __init__(self, catalog: Catalog, corpus: Iterable[Entry]) -> None:
        self._needs: defaultdict[str, set[str]] = defaultdict(set)
        for entry in corpus:
            name, needs = entry.identity.pass_name, entry.identity.traits
            if name and len(needs) == 1 and entry.expectation(catalog.torch) is Expectation.FAILS:
                self._needs[name].update(set(needs).intersection(_CONDITIONS))

    def applied(self, case: Case, aims: Iterable[str], choice: Random) -> Case:
        if choice.random() >= KEPT:
            for trait in sorted({trait for name in aims for trait in self._needs.get(name, ())}):
                case = traits.without(case, trait) if traits.has(case, trait) else case
        return case
