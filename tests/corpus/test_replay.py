from unittest import mock

import pytest
from msgspec.structs import replace

from fuzzer.corpus.recording import Recorder
from fuzzer.corpus.replay import Result, replay
from fuzzer.model.entries import Entry
from fuzzer.model.findings import Identity
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.routes import Level
from fuzzer.runner.runner import Runner
from oracles import Kind
from tests.cases import call, case_of, relu_of_addmm, tensor, with_planted


@pytest.fixture
def planted(pool, passes_file):
    names = ("broken", "fixed", "crashing")
    return Runner.open(pool, tuple(CustomPass.from_file(passes_file, name, Stage.PRE_GRAD) for name in names))


def recorded(runner, entry, **options):
    tried = Recorder(runner, [entry], **options).tried(entry)
    return tried.trial, tried.entry


def test_a_fault_is_seen_without_compiling_and_its_route_is_kept(planted, entry_of):
    trial, entry = recorded(planted, entry_of())
    assert (trial.result, trial.confirmed) == (Result.FAILS, False)
    assert entry.route == "pre_grad"
    assert (entry.cause, entry.source.function, entry.source.line) == (entry.faults[0].id, "broken", 7)
    assert [(record.torch, record.fails) for record in entry.records] == [(planted.catalog.torch, True)]


def test_the_compile_level_confirms(planted, entry_of):
    trial, entry = recorded(planted, entry_of(route="aot"), level=Level.COMPILE)
    assert (trial.result, trial.confirmed) == (Result.FAILS, True)
    assert entry.route == "aot"


def test_a_fixed_fault_passes(planted, entry_of):
    assert replay(planted, entry_of("fixed", route="aot")).result is Result.PASSES


def test_another_kind_of_failure_is_not_the_known_one(planted, entry_of):
    entry = entry_of("crashing", route="aot")
    trial, after = recorded(planted, entry)
    assert (trial.result, after) == (Result.DIFFERS, entry)
    assert replay(planted, entry_of("crashing", kind=Kind.CRASH, route="aot")).result is Result.FAILS


@pytest.mark.parametrize(("signature", "result"), [("crashing: reworded", Result.FAILS), ("other: x", Result.DIFFERS)])
def test_a_crash_must_come_from_the_same_function(planted, entry_of, signature, result):
    entry = entry_of("crashing", kind=Kind.CRASH, route="aot")
    assert replay(planted, replace(entry, identity=replace(entry.identity, signature=signature))).result is result


def test_the_same_kind_from_another_pass_is_not_the_known_one(planted, entry_of):
    trial = replay(planted, entry_of("fixed", also=("broken",), route="aot"))
    assert trial.result is Result.DIFFERS
    assert "stays without fixed" in trial.detail


def test_a_fault_is_still_known_when_another_pass_would_make_the_same_mistake(pool, passes_file, entry_of):
    broken = CustomPass.from_file(passes_file, "broken", Stage.PRE_GRAD)
    passes_file.with_name("twin.py").write_text(passes_file.read_text() + "\n\ntwin = broken\n")
    runner = Runner.open(pool, (broken, CustomPass.from_file(passes_file.with_name("twin.py"), "twin", Stage.PRE_GRAD)))
    assert replay(runner, entry_of(also=("twin",), route="aot")).result is Result.FAILS


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        ({"name": "absent"}, {}, "absent"),
        ({"config": {"pre_grad_fusion_options": {"no_such_pass": {}}}}, {}, "no_such_pass"),
        ({"config": {"no_such_setting": True}}, {}, "no_such_setting"),
        ({}, {"device": "cuda:99"}, "cuda:99"),
        ({"route": "compile"}, {"level": Level.PASSES}, "compile level"),
    ],
)
def test_what_cannot_be_told_gets_no_record(planted, entry_of, fields, options, cause):
    entry = entry_of(**fields)
    trial, after = recorded(planted, entry, **options)
    assert trial.result is Result.CANNOT_TELL
    assert cause in trial.detail
    assert after == entry


def test_a_pass_that_has_moved_to_the_other_option_group_is_still_tried(planted, entry_of):
    entry = entry_of(config={"post_grad_fusion_options": {"batch_layernorm": {}}})
    assert replay(planted, entry).result is Result.FAILS


def test_a_case_that_does_not_reach_its_pass_on_another_device_has_not_passed_there(planted, entry_of):
    trial = replay(planted, entry_of("fixed", route="aot"), device="fake-cuda")
    assert (trial.result, "does not reach" in trial.detail) == (Result.CANNOT_TELL, True)


def test_an_entry_with_a_fault_is_replayed_with_one_probe(planted, entry_of):
    _, entry = recorded(planted, entry_of())
    with mock.patch.object(Runner, "probe", autospec=True, side_effect=Runner.probe) as probe:
        assert (replay(planted, entry).result, probe.call_count) == (Result.FAILS, 1)


def migrated(runner, *old):
    recorder = Recorder(runner, old)
    return [new for entry in old for new in recorder.filed(entry, recorder.tried(entry))]


def of_the_first_release(case, name, traits=()):
    identity = Identity(Kind.VALUES, name, traits=traits)
    case = replace(case, extra_passes=(name,))
    return Entry(id=identity.id, title="", identity=identity, cause="old", records=(), route="trace", case=case)


def test_an_old_entry_whose_case_holds_two_faults_is_split(runner):
    runner = with_planted(runner, "two_faults")
    old = of_the_first_release(relu_of_addmm("float16", alpha=3), "two_faults", ("alpha",))
    first, second = migrated(runner, old)
    assert (first.id, first.cause, first.case, first.faults[0].traits) == (old.id, "old", old.case, ("alpha",))
    assert (second.faults[0].traits, len(second.case.nodes)) == (("half precision",), 1)
    assert migrated(runner, first, second) == [first, second]


def test_an_old_cause_that_covers_two_sites_of_a_pass_is_split(runner):
    runner = with_planted(runner, "two_sites")
    relu = case_of([tensor("x", 4)], [call("y", "torch.relu", "x")])
    cases = {"alpha": relu_of_addmm(alpha=3), "same": relu_of_addmm(alpha=2), "relu": relu}
    old = [of_the_first_release(case, "two_sites", (name,)) for name, case in cases.items()]
    alpha, same, other = migrated(runner, *old)
    assert (alpha.cause, same.cause, other.cause) == ("old", "old", other.faults[0].id)
