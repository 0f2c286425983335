"""Matches growth with the corpus: the same fault is known unless it has become clearly worse."""

from collections.abc import Iterable

from fuzzer.model.curves import Rate
from fuzzer.model.entries import Entry
from fuzzer.model.faults import Fault
from fuzzer.model.findings import Growth, Identity

# Exponents move by a few tenths between releases, and between the motifs that show one fault.
CLEARLY_WORSE = 0.6


def growth_fault(identity: Identity) -> Fault:
    """Several of torch's passes share functions, so the function alone is the site. A custom pass is its own."""
    return Fault(identity.signature or identity.pass_name or "", identity.kind)


def entry_for(identity: Identity, corpus: Iterable[Entry], torch: str) -> Entry | None:
    """Growth needs no digest of its site: its measured rate shows whether it has become worse."""
    entries = (entry for entry in corpus if entry.growth and entry.explains(torch))
    return next((entry for entry in entries if growth_fault(entry.identity) == growth_fault(identity)), None)


def is_worse(now: Growth, then: Growth) -> bool:
    if Rate.EXPONENTIAL not in (now.rate, then.rate):
        return now.exponent > then.exponent + CLEARLY_WORSE
    if now.rate != then.rate:
        return now.rate == Rate.EXPONENTIAL
    # An exponential's factor is a property of the motif as much as of the compiler.
    same_motif = now.motif is not None and then.motif is not None and now.motif.body == then.motif.body
    return same_motif and now.exponent > then.exponent + CLEARLY_WORSE
