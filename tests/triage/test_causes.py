"""Findings are grouped by what one fix would cure, and a corpus makes known only that."""

import dataclasses
from pathlib import Path

import pytest
from msgspec.structs import replace

from fuzzer.campaign.investigation import Investigator, Policy
from fuzzer.model import entries, files
from fuzzer.model.case import Data, Ref
from fuzzer.model.errors import Stopped
from fuzzer.model.events import Aspect, Event, Rewrite, Source
from fuzzer.model.faults import Fault
from fuzzer.model.joins import JOIN_EDITS
from fuzzer.model.outcomes import Failure, Outcome
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.routes import Route, least_route
from fuzzer.model.traits import conditions_of, without
from fuzzer.triage.causes import cause_of
from fuzzer.triage.faults import Failing
from fuzzer.triage.known import KnownFaults
from fuzzer.triage.reduction import Effort
from oracles import Kind, Status
from tests.cases import call, case_of, relu_of_addmm, tensor

PASSES = Path(__file__).with_name("planted_causes.py")


def line_of(mark):
    return next(n for n, line in enumerate(PASSES.read_text().split("\n"), 1) if line.endswith(f"# HERE {mark}"))


@pytest.fixture
def investigate(runner, tmp_path):
    """Each call is a run of its own, with the pass `name` of the given text."""

    def run(name, case, text=None, corpus=(), stage=Stage.POST_GRAD_PRE, earlier=(), policy=None):
        custom = CustomPass.from_file(PASSES, name, stage)
        custom = dataclasses.replace(custom, source=text, path=str(tmp_path / f"{hash(text)}.py")) if text else custom
        passes = (*(CustomPass.from_file(PASSES, other, stage) for other in earlier), custom)
        own = dataclasses.replace(runner, custom=passes, catalog=runner.catalog.with_extra(passes))
        investigator = Investigator(own, tmp_path, policy or Policy(confirms=False), corpus)
        case = replace(case, extra_passes=(*earlier, name))
        route = max(Route.TRACE, least_route(case))
        failing = Failing(case, own.probe(case, route), route)
        return investigator.findings[investigator.investigate(failing, Effort())]

    return run


@pytest.fixture
def filed(tmp_path):
    def entry(finding):
        case = files.load(tmp_path / finding.dir / "case.json")
        entry = entries.Entry(id=finding.id, title="", identity=finding.identity, records=(), case=case)
        return entry.seen_as(finding.fault, finding.digest)

    return entry


def unary(op):
    return case_of([tensor("x", 3, 4)], [call("y", "torch.neg", "x"), call("z", op, "y"), call("w", "torch.abs", "z")])


def baddbmm(**scales):
    return case_of([tensor(name, 2, 3, 3) for name in "abc"], [call("y", "torch.baddbmm", "a", "b", "c", **scales)])


def scaled_sum(*operands):
    inputs = [tensor(name, 3, 3) for name in "ab"]
    return case_of(inputs, [call("p", "torch.sin", "a"), call("y", "torch.add", *operands, alpha=3)])


def test_a_shared_helper_is_one_cause_whichever_pass_shows_it(investigate):
    found = [
        investigate("rebuilds_addmm", relu_of_addmm("float64", alpha=3)),
        investigate("rebuilds_baddbmm", baddbmm(alpha=-1)),
    ]
    assert (len({finding.id for finding in found}), len({finding.cause for finding in found})) == (2, 1)
    assert {(f.source.file, f.source.function, f.source.line) for f in found} == {
        (str(PASSES), "_without_keywords", line_of("shared"))
    }
    assert found[0].fault == Fault("_without_keywords", "values", ("alpha",))


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        ("two_scales", {"alpha": relu_of_addmm(alpha=3), "beta": relu_of_addmm(beta=3)}),
        ("two_operators", {"sin": unary("torch.sin"), "tanh": unary("torch.tanh")}),
        ("two_crashes", {"key": unary("torch.sin"), "index": unary("torch.tanh")}),
    ],
)
def test_two_mistakes_in_one_function_stay_two_and_each_has_its_line(investigate, name, cases):
    found = {mark: investigate(name, case) for mark, case in cases.items()}
    assert len({finding.cause for finding in found.values()}) == 2
    assert {mark: (f.source.function, f.source.line) for mark, f in found.items()} == {
        mark: (name, line_of(mark)) for mark in cases
    }


def test_what_a_base_class_forgot_is_one_cause_for_all_its_subclasses(investigate):
    def siblings(op, dtype):
        inputs = [tensor("a", 4), tensor("b", 4, dtype=dtype)]
        return case_of(inputs, [call("y", op, "a"), call("z", op, "b")], ["y", "z"])

    sin = investigate("BatchSin", siblings("torch.sin", "float64"), stage=Stage.PRE_GRAD)
    cos = investigate("BatchCos", siblings("torch.cos", "bfloat16"), stage=Stage.PRE_GRAD)
    assert (sin.cause, sin.source.function, cos.source.function) == (cos.cause, "BatchSin.fuse", "BatchCos.fuse")


def test_a_cause_stays_known_when_its_lines_are_moved(investigate, filed):
    moved = "# a new release\n\n" + PASSES.read_text()
    before = investigate("two_crashes", unary("torch.sin"))
    after = investigate("two_crashes", unary("torch.sin"), moved, [filed(before)])
    assert (after.cause, after.status, after.source.line) == (before.cause, "known", before.source.line + 2)


def test_another_mistake_in_a_function_with_a_known_one_is_new(investigate, filed):
    corpus = [filed(investigate("two_operators", unary("torch.sin")))]
    assert investigate("two_operators", unary("torch.sin"), corpus=corpus).status == "known"
    assert investigate("two_operators", unary("torch.tanh"), corpus=corpus).status == "new"


def test_half_a_fix_is_new_and_can_be_filed_beside_the_cured_entry(investigate, filed):
    whole = investigate("loses_alpha", scaled_sum("b", "b"))
    corpus = [filed(whole)]
    half = PASSES.read_text().replace(
        "node.kwargs:\n            _rep", 'node.kwargs and node.args[0].op != "placeholder":\n            _rep'
    )
    found = investigate("loses_alpha", scaled_sum("p", "b"), half, corpus)
    assert (found.cause, found.status) == (whole.cause, "new")
    assert found.id != whole.id
    assert investigate("loses_alpha", scaled_sum("p", "b"), half, [*corpus, filed(found)]).status == "known"


@pytest.mark.parametrize(
    ("members", "dim", "position"),
    [([0, "other", 1], 1, 2), ([0, 0, 1], 1, 2), ([1, 0], 1, 2), ([0, 1], 0, 1), ([0, 1], 1, None)],
)
def test_each_trait_of_a_join_is_seen_and_can_be_taken_away(members, dim, position):
    joined = [Ref("pieces", member) if isinstance(member, int) else member for member in members]
    nodes = [call("pieces", "torch.split", "x", 2, dim=1), call("y", "torch.cat", joined, dim)]
    case = case_of([tensor("x", 2, 4), tensor("other", 2, 2)], nodes)
    expected = () if position is None else (list(JOIN_EDITS)[position],)
    assert conditions_of(case) == expected
    assert not any(conditions_of(without(case, trait)) for trait in expected)


def test_an_empty_piece_is_a_trait_and_the_other_pieces_keep_their_places_without_it():
    def joining(sizes, *pieces):
        nodes = [call("cut", "torch.split", "x", sizes), call("y", "torch.cat", [Ref("cut", n) for n in pieces])]
        return case_of([tensor("x", 5)], nodes)

    assert conditions_of(joining([0, 3, 0, 2], 1, 2, 3)) == ("an empty piece",)
    assert without(joining([0, 3, 0, 2], 1, 2, 3), "an empty piece") == joining([3, 2], 0, 1)
    assert without(joining([3, 2, 0], 2), "an empty piece") == joining([3, 2], 1)


def test_a_cause_is_the_same_when_another_fusion_builds_the_graph_that_shows_it(investigate):
    pieces, cut = [Ref("pieces", i) for i in (1, 0, 2)], call("pieces", "torch.unbind", "x")
    written = case_of([tensor("x", 3, 4)], [cut, call("y", "torch.stack", pieces)])
    sines = [call(f"y{i}", "torch.sin", piece) for i, piece in enumerate(pieces)]
    batched = case_of([tensor("x", 3, 4)], [cut, *sines], [node.name for node in sines])
    found = [
        investigate("forgets_order", case, stage=Stage.PRE_GRAD, earlier=["BatchSin"]) for case in (written, batched)
    ]
    assert found[0].cause == found[1].cause
    assert "out of order" in found[1].forgot


def test_a_symbolic_size_that_a_pass_writes_into_the_graph_is_not_taken_for_its_mistake(investigate):
    static = case_of([tensor("x", 3, 4)], [call("y", "torch.sin", "x"), call("z", "Tensor.view", "y", -1)])
    cases = (static, replace(static, dynamic=True))
    found = [investigate("narrows_wider_copy", case, stage=Stage.PRE_GRAD) for case in cases]
    assert found[0].cause == found[1].cause
    assert "strides" in found[1].forgot


def test_an_update_of_another_tensor_does_not_make_an_alias_the_cause(investigate):
    nodes = [call("c", "torch.clone", "x"), call("v", "Tensor.view", "c", -1), call("y", "torch.tanh", "v")]
    plain = case_of([tensor("x", 3, 4), tensor("other", 2)], nodes)
    updating = replace(plain, nodes=(*nodes, call("u", "Tensor.mul_", "other", 2)))
    found = [investigate("nudges_before_viewing", case, stage=Stage.PRE_GRAD) for case in (plain, updating)]
    assert found[0].cause == found[1].cause
    assert "wrong values" in found[1].forgot


def test_a_computed_nan_has_the_cause_of_a_given_one(investigate):
    given = case_of([tensor("x", 3, 4, data=Data(poison="nan"))], [call("y", "torch.relu", "x")])
    computed = case_of([tensor("x", 3, 4)], [call("root", "torch.sqrt", "x"), call("y", "torch.relu", "root")])
    first, second = (investigate("clamps_by_comparing", case) for case in (given, computed))
    assert first.cause == second.cause
    assert second.forgot.endswith("non-finite data.")


def test_each_operator_that_is_called_min_has_its_own_fault():
    def cause(*operands):
        failed = Outcome(Status.FAILED, Failure(Kind.GRADIENT, ""))
        case = case_of([tensor("x", 3), tensor("y", 3)], [call("z", "torch.min", *operands)])
        return cause_of(None, Failing(case, failed, Route.COMPILE, frozenset())).fault.operators

    assert [cause("x"), cause("x", 0), cause("x", "y")] == [("min",), ("min.dim",), ("minimum",)]


def test_an_update_that_is_lost_through_one_view_does_not_explain_one_through_another():
    def failing(view):
        case = case_of([tensor("x", 2, 3)], [call("y", view, "x", 2, 3), call("z", "Tensor.mul_", "y", 3)])
        return Failing(case, Outcome(Status.FAILED, Failure(Kind.MUTATION, "")), Route.COMPILE, frozenset())

    known = cause_of(None, failing("Tensor.view")).fault
    assert known.covers(failing("Tensor.view").fault)
    assert not known.covers(failing("Tensor.expand").fault)


def test_a_fault_of_the_scheduler_goes_by_where_calls_read_and_write():
    def failing(read, use, write):
        nodes = [call("y", *read), call("z", use, "y", "u"), call("w", write, "x", 0, "i", "u")]
        case = case_of([tensor("x", 3), tensor("u", 3), tensor("i", 3, dtype="int64")], nodes, ["z"])
        outcome = Outcome(Status.FAILED, Failure(Kind.VALUES, ""), decisions=(place.rewrite,))
        return Failing(case, outcome, Route.COMPILE, frozenset())

    place = Event(Rewrite("scheduling", "Scheduler.may_fuse"))
    first = failing(("operator.getitem", "x", "i"), "torch.add", "Tensor.index_add_")
    second = failing(("torch.gather", "x", 0, "i"), "torch.gt", "Tensor.scatter_add_")
    known = cause_of(None, first, place).fault
    assert known == cause_of(None, second, place).fault
    assert known.covers(second.fault)
    assert not known.covers(failing(("torch.flip", "x", [0]), "torch.add", "Tensor.index_add_").fault)


def test_patterns_with_one_guard_share_the_cause_of_a_storage_offset():
    def cause(pattern, offset):
        culprit = Rewrite("attend", pattern)
        event = Event(culprit, Source("passes.py", f"replace_{pattern}", 1), site="attend", aspect=Aspect.VALUES)
        failed = Outcome(Status.FAILED, Failure(Kind.VALUES, "", event=event), (culprit,))
        case = case_of([tensor("x", 3, dtype="float16", offset=offset)], [call("y", "torch.sin", "x")])
        return cause_of(None, Failing(case, failed, Route.COMPILE, culprit=culprit))

    assert cause("first", 1).id == cause("second", 1).id
    assert cause("first", 1).forgot.endswith("it does not allow for a storage offset.")
    assert cause("first", 0).id != cause("second", 0).id


@pytest.mark.parametrize("has_entry", [True, False])
def test_a_run_that_stops_before_the_look_up_calls_no_known_fault_new(investigate, filed, monkeypatch, has_entry):
    corpus = [filed(investigate("rebuilds_addmm", relu_of_addmm(alpha=3)))] if has_entry else []
    policy = Policy(confirms=False, merges=True)

    def stop(*_):
        raise Stopped

    monkeypatch.setattr(KnownFaults, "explain", stop)
    if has_entry:
        with pytest.raises(Stopped):
            investigate("rebuilds_addmm", relu_of_addmm(alpha=2), corpus=corpus, policy=policy)
    else:
        assert investigate("rebuilds_addmm", relu_of_addmm(alpha=2), policy=policy).fails_run


def test_a_lost_update_is_one_cause_whatever_the_strides_of_the_copy(investigate):
    whole = case_of([tensor("x", 3, 4)], [call("y", "F.relu", "x", inplace=True)])
    relus = [call(f"y{i}", "F.relu", Ref("pieces", i), inplace=True) for i in range(2)]
    pieces = case_of(whole.inputs, [call("pieces", "torch.split", "x", 2, 1), *relus], ["y0", "y1"])
    found = [investigate("never_in_place", case, stage=Stage.PRE_GRAD) for case in (whole, pieces)]
    assert found[0].cause == found[1].cause
    assert "update in place" in found[1].forgot
