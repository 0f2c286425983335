"""Cases from torch's OpInfo, and the stages that can be aimed at with them."""

import pytest
import torch
from torch._inductor.decomposition import select_decomp_table

from fuzzer.model.errors import InputError
from fuzzer.model.events import Rewrite
from fuzzer.model.requests import SampleOperator
from fuzzer.model.routes import Route
from fuzzer.sources.generator import OPERATORS, Selection, aims_of
from fuzzer.sources.mixer import Mixer
from fuzzer.torch_internals.running import program
from fuzzer.torch_internals.sampling import operator_samples
from fuzzer.torch_internals.stages.decompositions import DecompositionCheck
from fuzzer.worker.instances import sample_operator


def mixer(runner, *names):
    passes, patterns = aims_of(names)
    return Mixer(runner, Selection(passes=passes, patterns=patterns))


@pytest.mark.parametrize("operator", ["aten.hardswish", "aten.silu_backward"])
def test_the_cases_of_a_named_decomposition_reach_it(runner, operator):
    source = mixer(runner, f"decomposition:{operator}")
    sampled = [made.case for made in (source.case(0, index) for index in range(12)) if made.source == OPERATORS]
    reached = [Rewrite("decomposition", operator) in runner.probe(case, Route.AOT).decisions for case in sampled]
    assert (sum(reached) >= 4, source.warnings) == (True, set())


@pytest.mark.parametrize(
    "operator", ["aten._foreach_mul", "aten._foreach_add_", "aten.nan_to_num", "aten.replication_pad3d", "prims.sum"]
)
def test_lists_variants_and_operators_without_a_sample_get_cases(operator, monkeypatch):
    if operator == "prims.sum":
        monkeypatch.setattr(operator_samples, "_leading_to", lambda *_: {})  # it takes a search of all to know that
    cases = filter(None, (sample_operator(SampleOperator(operator, "cpu", ("float32",), key)) for key in range(6)))
    seen = set()
    for case in cases:
        with (check := DecompositionCheck(compares=False)).checking():
            program.function_of(case)(*program.input_maker(case)())
        seen |= set(check.seen)
    assert operator in seen


def test_an_operator_that_torch_does_not_decompose_is_refused(runner):
    with pytest.raises(InputError, match=r"aten\.hardswish"):
        mixer(runner, "decomposition:aten.hardswishh")


def test_the_one_sample_on_which_a_decomposition_is_wrong_comes_first(monkeypatch):
    def wrong_for_scalars(x):
        return x * x.sigmoid() + (x.dim() == 0)

    monkeypatch.setitem(select_decomp_table(), torch.ops.aten.silu.default, wrong_for_scalars)
    cases = [sample_operator(SampleOperator("aten.silu", "cpu", ("float32",), key)) for key in range(4)]
    assert {case.inputs[0].layout.shape for case in cases} == {()}
