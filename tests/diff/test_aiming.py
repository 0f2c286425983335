"""Which passes, settings and relatives a review spends its time on."""

import random
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from torch._inductor import lowering
from torch._inductor.codegen.cpp import CppVecOverrides
from torch._inductor.decomposition import select_decomp_table

from fuzzer.campaign.plan import Plan, Search
from fuzzer.campaign.seeding import read_examples
from fuzzer.diff.added_tests import script_of
from fuzzer.diff.aiming import aimed
from fuzzer.diff.blocks import Block, Half
from fuzzer.diff.hints import flipped_flags, lifted_gates, settings_behind, with_some
from fuzzer.diff.owners import SourceFile
from fuzzer.model import files
from fuzzer.model.case import Ref
from fuzzer.model.decisions import DECOMPOSITION, LOWERING
from fuzzer.model.events import Rewrite
from fuzzer.model.requests import MapOperators, Span
from fuzzer.model.vocabulary import FLOATS
from fuzzer.scale.random_motifs import can_repeat, repeated
from fuzzer.sources.generator import Selection
from fuzzer.sources.mutator import Mutator
from fuzzer.torch_internals.finding.code_lines import definition_of
from tests.cases import call, case_of, relu_of_addmm, tensor

SOURCE = """\
def helper(node):
    if config.own and getattr(config, "by_name", False) and config.width > 2:
        return config.trace.enabled or config.max_autotune

def caller(node):
    return config.of_caller and helper(node)

def stranger():
    return config.of_stranger
"""


def test_the_flags_that_changed_code_and_its_callers_read_are_flipped_in_some_cases():
    place = SourceFile("torch/x.py", SOURCE, {}).place_of(2)
    block = Block("torch/x.py", 2, Half(Path(), {2: place}), Half(Path(), {}))
    defaults = dict.fromkeys(("by_name", "of_caller", "of_stranger", "trace.enabled", "max_autotune"), False)
    flags = flipped_flags([block], defaults | {"own": True})
    assert [flip.settings for flip in flags] == [{"by_name": True}, {"of_caller": True}, {"own": False}]
    configs = [with_some(replace(relu_of_addmm(), config={"own": True}), flags, str(n)).config for n in range(40)]
    assert {(config["own"], config.get("by_name")) for config in configs} == {(True, True), (True, None)}


def test_a_size_gate_is_lifted_for_a_function_that_names_it():
    place = SourceFile("a.py", "def f():\n    return parallel_num_threads() > 1\n", {}).place_of(2)
    block = Block("torch/x.py", 2, Half(Path(), {2: place}), Half(Path(), {}))
    known = {"cpp.threads", "cpp.min_chunk_size", "max_fusion_size"}
    assert [flip.settings for flip in lifted_gates([block], known)] == [{"cpp.threads": 2, "cpp.min_chunk_size": 1}]
    assert lifted_gates([block], {"cpp.threads"}) == []


def test_code_that_only_cases_with_a_setting_reach_gets_that_setting_on_their_device():
    def lead(**config):
        return replace(relu_of_addmm(), config=config)

    def share(leads, device="cpu"):
        flips = settings_behind(leads, {"cpp_wrapper", "freezing", "other"})
        configs = [with_some(replace(relu_of_addmm(), device=device), flips, str(n)).config for n in range(200)]
        assert all(config in ({}, {"cpp_wrapper": True}) for config in configs)
        return sum(map(bool, configs)) / len(configs)

    wrapped = [lead(cpp_wrapper=True), lead(cpp_wrapper=True, other=1)]
    assert share([wrapped]) > 0.4 > share([wrapped, [lead()]]) > 0.15
    assert share([wrapped], "fake-cuda") == share([[*wrapped, lead()]]) == share([[lead(freezing=True)]]) == 0


def test_a_pass_that_no_case_reaches_is_aimed_at_only_for_want_of_another(runner):
    unreached = "_run_pre_dispatch_passes"

    def passes(*names):
        blocks = [SimpleNamespace(file="torch/x.py", owners=frozenset(map(Rewrite, names)))]
        brief = SimpleNamespace(blocks=blocks, fixes={}, needs_compiling=False)
        return aimed(Plan(Search(Selection())), runner.catalog, brief).search.selection.passes

    assert (passes(unreached, "batch_layernorm"), passes(unreached)) == (("batch_layernorm",), (unreached,))


def test_a_changed_function_below_the_passes_is_aimed_at_through_its_operators(runner):
    def operators(function, *names):
        line = definition_of(function)
        return runner.executor.run(MapOperators((Span(line.source.file, line.number, line.number),), names))

    assert Rewrite(LOWERING, "aten.avg_pool2d") in operators(lowering._avg_poolnd)
    assert Rewrite(LOWERING, "aten.gather") not in operators(lowering._avg_poolnd)
    assert Rewrite(DECOMPOSITION, "aten.hardswish") in operators(
        select_decomp_table()[torch.ops.aten.hardswish.default]
    )
    assert Rewrite(LOWERING, "aten.atan2") in operators(CppVecOverrides.atan2, "atan2")


def test_the_programs_of_added_tests_become_seeds(runner, tmp_path):
    hunk = """\
        self.common(fn, (x,))

    @unheard_of("decorator")
    def test_sums(self, device, flag):
        def fn(x):
            return x.cumsum(0).flip(0)

        self.assertEqual(1, 2)
        self.common(fn, (torch.randn(5, device=device),))

    def test_cut_short(self):
        needs_more(
"""
    (path := tmp_path / "added.py").write_text(script_of([hunk]))
    seeds = read_examples(runner, Selection(examples=(str(path),))).cases
    assert [node.op for node in seeds[0].nodes] == ["Tensor.cumsum", "Tensor.flip"]
    assert not script_of(["x = 1\n"])


def test_the_nearest_relatives_of_a_finding_have_its_other_operand_order_and_spelling(runner):
    nodes = [call("m", "torch.mm", "x", "x"), replace(call("y", "torch.add", "m", "b"), kwargs={"alpha": 2})]
    relatives = Mutator(runner, FLOATS).neighbours(case_of([tensor("x", 2, 2), tensor("b", 2, 2)], nodes))
    sums = [node for case in relatives for node in case.nodes if node.name == "y" and node.kwargs.get("alpha") == 2]
    assert (Ref("b"), Ref("m")) in {node.args for node in sums}
    assert len({node.op for node in sums}) > 1


@pytest.mark.parametrize("seed", range(6))
def test_a_case_that_returns_an_input_is_repeated_by_its_result(runner, seed):
    case = case_of([tensor("x", 2, 3), tensor("z", 2)], [call("y", "torch.sin", "x")], outputs=["z", "y"])
    assert can_repeat(case)
    assert not can_repeat(replace(case, outputs=(Ref("z"),)))
    grown = repeated("own", case, runner.describe(case), random.Random(seed)).grown(4)
    assert sum(node.op == "torch.sin" for node in files.checked(grown).nodes) == 4
