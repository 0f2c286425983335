"""Cases from what a pass declares, with no code written for that pass."""

import dataclasses
from pathlib import Path
from random import Random

import pytest
import torch
from msgspec.structs import replace

from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.campaign.repro_runs import run_repro
from fuzzer.model import files
from fuzzer.model.case import Node, Ref
from fuzzer.model.errors import InputError
from fuzzer.model.events import Rewrite
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import SurveyPass
from fuzzer.model.routes import Route, screening_route
from fuzzer.sources.generator import Genome, Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.torch_internals.finding.registrations import Registration
from fuzzer.torch_internals.sampling.pattern_examples import arguments_for
from fuzzer.triage.faults import Failing
from fuzzer.triage.reduction import Effort
from oracles import Status
from tests.cases import case_of, tensor

ENGINE = Path(__file__).with_name("planted_engine.py")
SIN_SCALE, EVEN = "SinScale.register.pattern", "Cosines.register.even"


def with_engine(runner, name):
    custom = CustomPass.from_file(ENGINE, name, Stage.POST_GRAD_PRE)
    return dataclasses.replace(runner, custom=(custom,), catalog=runner.catalog.with_extra([custom]))


def screened(runner, selection, count):
    mixer = Mixer(runner, selection)
    for case in (mixer.case(0, number).case for number in range(count)):
        route = screening_route(case, runner.catalog)
        yield Failing(case, runner.probe(case, route), route)


def test_a_managers_patterns_are_found_and_its_numbers(runner):
    managed, plain = with_engine(runner, "Manager"), with_engine(runner, "long_cumprod")
    assert set(runner.executor.run(SurveyPass("Manager", managed.custom)).patterns) == {SIN_SCALE, EVEN}
    assert 700 in runner.executor.run(SurveyPass("long_cumprod", plain.custom)).numbers


def test_a_fault_in_a_mutating_operator_is_blamed_on_the_inner_pattern_and_has_a_repro(runner, tmp_path):
    runner, fired = with_engine(runner, "Manager"), set()
    for seen in screened(runner, Selection(dtypes=("float32",), families=("patterns",), custom=("Manager",)), 150):
        fired.update(seen.outcome.fired)
        if seen.outcome.failure and seen.failure.kind == "values" and Rewrite("Manager", EVEN) in fired:
            break
    investigator = Investigator(runner, tmp_path, Policy())
    finding = investigator.findings[investigator.investigate(seen, Effort())]
    assert (finding.pass_name, finding.identity.pattern, finding.confirmed) == ("Manager", SIN_SCALE, True)
    assert finding.source.function == "SinScale.register.replacement"
    case = files.load(tmp_path / finding.dir / "case.json")
    assert [node.writes for node in case.nodes if node.op == "ops.engine.scale_into.default"] == [("out",)]
    assert run_repro(tmp_path / finding.dir / "repro.py") == "fails"


def test_a_pass_without_patterns_gets_the_operators_and_sizes_that_it_names(runner):
    runner = with_engine(runner, "long_cumprod")
    outcomes = screened(runner, Selection(families=("patterns",), custom=("long_cumprod",)), 120)
    assert any(seen.outcome.failure and Rewrite("long_cumprod") in seen.outcome.fired for seen in outcomes)


def test_attention_patterns_fire_on_their_own_examples(runner):
    mixer, fired = Mixer(runner, Selection(dtypes=("float32",), passes=("fuse_attention",))), set()
    patterns = ("_sfdp_pattern_1", "_sfdp_pattern_5", "_sfdp_pattern_14")
    for pattern in patterns:
        for key in range(1, 9):
            case = mixer._unedited(Genome((key,), (), f"patterns cpu fuse_attention {pattern}"), 0).case
            if not case.training and pattern not in fired:
                fired.update(rewrite.pattern for rewrite in runner.probe(case, Route.TRACE, validates=False).fired)
    assert fired >= set(patterns)
    assert len(runner.catalog.targets["fuse_attention"].patterns) > 20


def test_a_pattern_that_trains_fires_though_its_mask_has_no_gradient(runner):
    mixer = Mixer(runner, Selection(dtypes=("float32",), passes=("fuse_attention",)))
    genomes = (Genome((key,), (), "patterns cpu fuse_attention _sfdp_pattern_6") for key in range(1, 9))
    cases = (case for genome in genomes if (case := mixer._unedited(genome, 0).case).training)
    outcomes = (runner.probe(case, Route.TRACE, validates=False) for case in cases)
    assert any("fuse_attention" in {rewrite.name for rewrite in outcome.fired} for outcome in outcomes)


def test_arguments_for_a_pattern_keep_the_order_and_the_gaps_of_its_examples():
    examples = (torch.empty_strided((2, 6, 4), (72, 1, 6)), torch.empty(4, 1, 6))
    pattern = Registration(lambda a, b: a, examples, {}, False)
    for seed in range(8):
        gapped, dense = arguments_for(pattern, Random(seed), "cpu", [torch.float32])
        _, rows, columns = gapped.shape
        assert gapped.stride() == (3 * rows * columns, 1, rows)
        assert dense.is_contiguous()


def test_a_custom_operator_is_only_a_name_until_its_file_is_given(runner):
    def calling(op, **fields):
        node = Node("y", op, (Ref("x"), Ref("x"), Ref("x")), **fields)
        return case_of([tensor("x", 2)], [node], outputs=["x"])

    for op in ("ops.nobody.scale_into.default", "ops.profiler._record_function_enter.default", "ops.aten.save.default"):
        with pytest.raises(InputError, match="give the file that defines"):
            runner.probe(calling(op), Route.AOT)
    engine, case = with_engine(runner, "Manager"), calling("ops.engine.scale_into.default", writes=(0,))
    assert engine.probe(case, Route.AOT).status is Status.PASSED
    with pytest.raises(InputError, match=r"`writes` must be \[0\]"):
        engine.probe(replace(case, nodes=(replace(case.nodes[0], writes=()),)), Route.AOT)
