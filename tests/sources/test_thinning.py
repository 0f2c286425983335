from random import Random

import pytest

from fuzzer.model import traits
from fuzzer.model.entries import Entry, Record
from fuzzer.model.findings import Identity
from fuzzer.sources.thinning import KEPT, Thinning
from oracles import Kind
from tests.cases import relu_of_addmm


@pytest.mark.parametrize(("fails", "aim", "share"), [(True, "addmm", KEPT), (False, "addmm", 1), (True, "pad_mm", 1)])
def test_only_what_repeats_a_live_fault_of_the_same_pass_gets_rarer(runner, fails, aim, share):
    case, identity = relu_of_addmm(alpha=3), Identity(Kind.VALUES, "addmm", traits=("alpha",))
    records = (Record(torch=runner.catalog.torch, device="cpu", fails=fails),)
    thinning = Thinning(
        runner.catalog, [Entry(id=identity.id, title="", identity=identity, records=records, case=case)]
    )
    kept = [traits.has(thinning.applied(case, [aim], Random(seed)), "alpha") for seed in range(500)]
    assert sum(kept) / len(kept) == pytest.approx(share, abs=0.06)
