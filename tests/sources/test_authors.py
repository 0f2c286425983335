"""Passes and operators as their authors have them."""

import dataclasses
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.near_misses import NearMisses
from fuzzer.campaign.seeding import read_examples
from fuzzer.model import files
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import RunRepro
from fuzzer.model.routes import Route
from fuzzer.model.vocabulary import FLOATS
from fuzzer.report.repro import repro_script
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Generator, Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.sources.mutator import Mutator
from fuzzer.torch_internals.running import program
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Kind, Status
from tests.cases import call, case_of, tensor

FORMS = Path(__file__).with_name("planted_forms.py")


def with_form(runner, name):
    custom = CustomPass.from_file(FORMS, name, Stage.POST_GRAD_PRE)
    return dataclasses.replace(runner, custom=(custom,), catalog=runner.catalog.with_extra([custom]))


def sine_of_sum(**keywords):
    nodes = [call("s", "torch.add", "x", "y", **keywords), call("z", "torch.sin", "s")]
    return case_of([tensor("x", 4, 6), tensor("y", 4, 6)], nodes, extra_passes=("right_matcher",))


@pytest.mark.parametrize(
    ("name", "is_adapted"),
    [
        ("wrong_matcher", True),
        ("takes_a_module", True),
        ("returns_a_module", True),
        ("takes_inputs", True),
        ("calls_its_graph_gm", False),
    ],
)
def test_each_form_of_a_pass_is_run_and_blamed(runner, name, is_adapted):
    runner, nodes = with_form(runner, name), [call("y", "torch.relu", "x"), call("z", "torch.neg", "y")]
    case = case_of([tensor("x", 4, 6)], nodes, extra_passes=(name,))
    failure = runner.probe(case, Route.AOT).failure
    assert (failure.kind, failure.event.rewrite.name) == (Kind.VALUES, name)
    (form,) = runner.pass_forms(case)
    assert form.is_adapted is is_adapted
    if name == "returns_a_module":
        script = repro_script(case, failure, "title", [form])
        assert runner.executor.run(RunRepro(script, files.dumps(case)), fresh=True) == 1


def test_a_pattern_that_a_library_adds_to_torchs_is_sampled_and_fires_only_for_its_pass(runner):
    own = Runner.open(runner.executor, (CustomPass.from_file(FORMS, "Library", Stage.POST_GRAD_PRE),))
    case = Mixer(own, Selection(families=("patterns",), custom=("Library",))).case(0, 0).case
    assert own.probe(case, Route.AOT).failure.event.rewrite == Rewrite("Library", "Library.__init__.as_if_even")
    assert own.probe(replace(case, extra_passes=()), Route.AOT).status is Status.PASSED


def test_a_keyword_that_the_matcher_overlooks_is_torchs_fault(runner, tmp_path):
    runner, case = with_form(runner, "right_matcher"), sine_of_sum(alpha=2)
    if not (outcome := runner.probe(case, Route.AOT)).fired:
        pytest.skip(f"the matcher of torch {torch.__version__} heeds keywords")
    investigator = Investigator(runner, tmp_path, Policy(confirms=False))
    finding = investigator.findings[investigator.investigate(Failing(case, outcome, Route.AOT), Effort())]
    assert finding.source.file == "torch/_inductor/pattern_matcher.py"
    assert "right_matcher" not in finding.cause
    assert "not any(node.kwargs.keys() & {'alpha'} for node in match.nodes)" in finding.forgot


def test_a_near_miss_has_the_one_difference_that_lost_the_match(runner):
    runner, case = with_form(runner, "right_matcher"), sine_of_sum()
    misses = NearMisses(runner, Selection(custom=("right_matcher",)))
    for _ in range(2):
        misses.offer(case, runner.probe(case, Route.TRACE))
    (waiting,) = misses.waiting
    misses.examine(*waiting)
    found = {miss.difference: miss for miss in misses.found}
    assert found["extra user"].pattern == "sine_of_sum"
    assert "v0" in found["extra user"].missed
    assert not {"other size", "related operator"} & found.keys()


def test_no_case_breaks_the_contract_of_an_operator(runner):
    runner = with_form(runner, "takes_a_module")
    case = case_of([tensor("x", 4, 6)], [call("y", "ops.forms.pairs.default", "x")])
    assert runner.probe(case, Route.AOT).status is Status.PASSED
    for broken in (tensor("x", 4, 5), tensor("x", 4, 6, strides=(1, 4)), tensor("x")):
        assert runner.probe(replace(case, inputs=(broken,)), Route.AOT).status is Status.INVALID
    mutants = [Mutator(runner, FLOATS).apply(case, [seed]) for seed in range(1, 40)]
    layouts = {mutant.inputs[0].layout for mutant in mutants if len(mutant.nodes) == 1}
    assert len(layouts) > 3
    assert all(layout.shape[-1] % 2 == 0 and layout.steps[-1] == 1 for layout in layouts if layout.extent > 1)


def test_a_kernel_that_dies_only_on_further_data_fails_with_that_data(runner):
    case = case_of([tensor("x", 4)], [call("y", "torch.relu", "x")], extra_passes=("dies_on_other_data",))
    outcome = with_form(runner, "dies_on_other_data").probe(case, Route.TRACE, screening=True)
    assert (outcome.failure.kind, bool(outcome.variant.inputs[0].data.poison)) == (Kind.CRASH, True)


def test_a_pass_gets_the_recipes_that_call_the_rare_operators_of_its_code(runner):
    runner = with_form(runner, "shifts_zero_points")
    mixer = Mixer(runner, Selection(custom=("shifts_zero_points",)))
    cases = [made.case for made in (mixer.case(0, number) for number in range(60)) if made.source == "recipes"]
    quantized = [case for case in cases if any("quantize_per_tensor" in node.op for node in case.nodes)]
    assert len(quantized) > len(cases) / 5


def test_a_case_whose_only_fault_is_stale_metadata_still_leads_the_search(runner):
    runner = with_form(runner, "leaves_stale_metadata")
    case = case_of([tensor("x", 4)], [call("y", "torch.relu", "x")], extra_passes=("leaves_stale_metadata",))
    outcome = runner.probe(case, Route.TRACE)
    assert (outcome.failure.kind, outcome.runs_right) == (Kind.DTYPE, True)


def test_cases_call_an_operator_only_as_the_examples_do(runner, tmp_path):
    (path := tmp_path / "model.py").write_text(
        "import torch\n"
        "@torch.library.custom_op('habits::halved', mutates_args=())\n"
        "def halved(x: torch.Tensor) -> torch.Tensor:\n    return x / 2\n"
        "halved.register_fake(lambda x: x / 2)\n"
        "for width in (24, 32):\n    torch.compile(lambda x: halved(x.sin()), dynamic=False)(torch.randn(3, width))\n"
    )
    own = read_examples(runner, Selection(examples=(str(path),))).runner

    def status(x):
        return own.probe(case_of([x], [call("y", "ops.habits.halved.default", "x")]), Route.TRACE).status

    assert status(tensor("x", 5, 8, dtype="bfloat16")) is Status.PASSED
    refused = (tensor("x", 5, 12), tensor("x", 8, 8, strides=(1, 8)), tensor("x", 5, 8, dtype="int8"))
    assert {status(x) for x in refused} == {Status.INVALID}


def test_a_lowered_product_reaches_its_pattern_and_needs_a_frozen_weight(runner):
    generator = Generator(runner.catalog, Selection(devices=("cpu",), passes=("qlinear",), families=("quantized",)))
    case = generator.case(0, 0).case
    assert program.keeps_contracts(case) and not program.keeps_contracts(replace(case, config={}))
    if (outcome := runner.probe(case, Route.COMPILE)).status is Status.INVALID:
        pytest.skip("oneDNN packs float8 weights for this processor")
    assert outcome.status is Status.PASSED and "qlinear" in {rewrite.name for rewrite in outcome.fired}


def test_a_repro_defines_the_operators_that_any_case_may_call(runner):
    nodes = [replace(call("u", "ops.fusefuzz.doubled.default", "x"), writes=(0,)), call("y", "torch.relu", "u")]
    case = case_of([tensor("x", 4, 6)], [*nodes, call("z", "torch.neg", "y")], extra_passes=("wrong_matcher",))
    outcome = (runner := with_form(runner, "wrong_matcher")).probe(case, Route.AOT)
    assert Rewrite("decompose_auto_functionalized") in outcome.fired
    script = repro_script(case, outcome.failure, "title", runner.pass_forms(case))
    assert runner.executor.run(RunRepro(script, files.dumps(case)), fresh=True) == 1
