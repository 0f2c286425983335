"""Cases on several ranks."""

import dataclasses
import subprocess
import sys
from pathlib import Path
from random import Random

import pytest
import torch
from msgspec.structs import replace

from fuzzer.model import collectives, files, traits
from fuzzer.model.case import Node, Ref, to_arg
from fuzzer.model.operators import name_of
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.routes import Route
from fuzzer.report.repro import repro_script
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.sources.mutator import Mutator
from fuzzer.torch_internals.running import program
from oracles import Kind, Status
from tests.cases import call, case_of, tensor

PLANTED = Path(__file__).with_name("planted_parallel.py")


def waited(name, collective, x, *args):
    started = Node(f"{name} started", f"_c10d_functional.{collective}.default", (Ref(x), *map(to_arg, args), "0"))
    return [started, call(name, "_c10d_functional.wait_tensor.default", started.name)]


def own(name, *shape):
    return tensor(name, *shape, per_rank=True)


def sum_of_two(how="sum"):
    nodes = [*waited("a", "all_reduce", "x", how), *waited("b", "all_reduce", "y", how)]
    return case_of([own("x", 6, 4), own("y", 6, 4)], [*nodes, call("z", "torch.add", "a", "b")], ranks=2)


def activation(how, ranks=2):
    return case_of([own("x", 6, 4)], [*waited("a", "all_reduce", "x", how), call("z", "torch.relu", "a")], ranks=ranks)


def of_two_sizes():
    nodes = [*waited("a", "all_reduce", "x", "sum"), *waited("b", "all_reduce", "y", "sum")]
    nodes.insert(0, call("x", "torch.sin", "w"))
    return case_of([own("w", 6), own("y", 4)], nodes, ["a", "b"], ranks=2)


def judged(runner, name, case, route=Route.TRACE):
    custom = CustomPass.from_file(PLANTED, name, Stage.POST_GRAD_PRE)
    runner = dataclasses.replace(runner, custom=(custom,), catalog=runner.catalog.with_extra([custom]))
    return runner.probe(replace(case, extra_passes=(name,)), route), runner


@pytest.mark.parametrize(
    ("collective", "args", "expected"),
    [
        ("all_reduce", ["avg"], lambda xs, rank: sum(xs) / 3),
        ("all_gather_into_tensor", [3], lambda xs, rank: torch.cat(xs)),
        ("reduce_scatter_tensor", ["sum", 3], lambda xs, rank: sum(xs).chunk(3)[rank]),
        ("all_to_all_single", [[2] * 3, [2] * 3], lambda xs, rank: torch.cat([x.chunk(3)[rank] for x in xs])),
        ("broadcast", [1], lambda xs, rank: xs[1]),
    ],
)
def test_each_rank_has_its_own_data_and_an_update_happens_once(collective, args, expected):
    nodes = [call("u", "Tensor.add_", "same", 1), *waited("y", collective, "x", *args)]
    case = case_of([own("x", 6, 4), tensor("same", 5)], nodes, ranks=3)
    inputs, before = program.input_maker(case)(), program.input_maker(case)()[1]
    results = program.function_of(case)(*inputs)
    assert not torch.equal(inputs[0], inputs[2])
    torch.testing.assert_close(results, [expected(inputs[::2], rank) for rank in range(3)])
    torch.testing.assert_close(inputs[1::2], [before + 1] * 3)


@pytest.mark.parametrize(
    ("right", "wrong", "case", "kind"),
    [
        ("add_first", "any_reduction", sum_of_two("max"), Kind.VALUES),
        ("add_first", "no_wait", sum_of_two(), Kind.VALUES),
        ("shard_activation", "always_a_sum", activation("avg"), Kind.VALUES),
        ("shard_activation", "ranks_reversed", activation("sum"), Kind.VALUES),
        ("mean_as_sum", "two_ranks", activation("avg", ranks=3), Kind.VALUES),
        ("start_early", "by_rank", of_two_sizes(), Kind.CRASH),
    ],
)
def test_a_planted_fault_is_caught_and_its_right_twin_is_not(runner, right, wrong, case, kind):
    assert judged(runner, right, case)[0].status is Status.PASSED
    failure = judged(runner, wrong, case)[0].failure
    assert failure.kind is kind
    if kind is Kind.VALUES:
        assert (failure.event.rewrite.name, failure.event.source.function) == (wrong, right)
    else:
        assert "collective number 1, rank 0 calls AllReduce" in failure.detail


@pytest.mark.parametrize("device", ["cpu", "fake-cuda", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_generated_code_runs_on_each_rank(runner, device):
    case = replace(activation("avg"), device=device)
    assert judged(runner, "shard_activation", case, Route.COMPILE)[0].status is Status.PASSED
    assert judged(runner, "always_a_sum", case, Route.COMPILE)[0].failure.kind is Kind.VALUES


@pytest.mark.parametrize(("name", "status"), [("by_rank", 1), ("start_early", 0)])
def test_a_repro_runs_real_ranks_and_does_not_hang(runner, tmp_path, name, status):
    failure, (_, runner) = judged(runner, "by_rank", of_two_sizes())[0].failure, judged(runner, name, of_two_sizes())
    case = replace(of_two_sizes(), extra_passes=(name,))
    (tmp_path / "repro.py").write_text(repro_script(case, failure, "title", runner.pass_forms(case)))
    assert subprocess.run([sys.executable, tmp_path / "repro.py"]).returncode == status


def test_a_program_that_breaks_the_rules_of_collectives_is_no_case(runner):
    started, wait = waited("a", "all_reduce", "x", "sum")
    programs = (
        [started],
        [started, call("early", "torch.sin", started.name), wait],
        [started, call("u", "Tensor.add_", "x", 1), wait],
        waited("a", "reduce_scatter_tensor", "x", "sum", 2),
        waited("a", "all_gather_into_tensor", "x", 3),
    )
    for nodes in programs:
        assert runner.probe(case_of([own("x", 3)], nodes, ranks=2), Route.TRACE).status is Status.INVALID


def test_torchs_own_passes_are_reached(runner):
    for name in ("bucket_all_gather", "bucket_reduce_scatter", "micro_pipeline_tp_pass", "fuse_ddp_communication"):
        mixer = Mixer(runner, Selection(passes=(name,), families=("collectives",)))
        outcomes = (runner.probe(files.checked(mixer.case(0, index).case), Route.TRACE) for index in range(20))
        assert any(each.status is Status.PASSED and name in {r.name for r in each.fired} for each in outcomes), name


def test_a_pattern_is_sampled_in_the_group_that_its_file_sets_up(runner, tmp_path):
    (path := tmp_path / "engine.py").write_text(ENGINE)
    own = Runner.open(runner.executor, (CustomPass.from_file(path, "patterns", Stage.POST_GRAD_PRE),))
    case = Mixer(own, Selection(families=("patterns",), custom=("patterns",))).case(0, 0).case
    assert (case.ranks, collectives.has_any(case), any(spec.per_rank for spec in case.inputs)) == (4, True, True)


def test_a_pass_that_leaves_it_to_torch_to_recognize_a_collective_gets_that_one(runner, tmp_path):
    (path := tmp_path / "merging.py").write_text(
        "from torch._inductor.fx_passes.bucketing import is_reduce_scatter_tensor\n"
        "def merge(graph):\n    print(list(filter(is_reduce_scatter_tensor, graph.nodes)))\n"
    )
    own = Runner.open(runner.executor, (CustomPass.from_file(path, "merge", Stage.POST_GRAD_PRE),))
    mixer = Mixer(own, Selection(custom=("merge",)))
    names = [[name_of(node) for node in mixer.case(0, index).case.nodes] for index in range(60)]
    assert sum(each.count("reduce_scatter_tensor") > 1 for each in names) >= 10


def test_every_case_has_a_group_for_a_pass_that_asks_for_its_rank(runner):
    _, own = judged(runner, "by_rank", of_two_sizes())
    mixer = Mixer(own, Selection(families=("pointwise",), custom=("by_rank",)))
    made = mixer.case(0, 0)
    assert made.case.ranks and not traits.has(made.case, "several ranks")
    cases = [mixer.relative_of(made, index, Random(index)).case for index in range(60)]
    cases += [mixer.case(0, index).case for index in range(40)]
    assert all(case.ranks and not case.training for case in cases)
    assert own.probe(replace(made.case, training=True), Route.TRACE).status is Status.INVALID


ENGINE = """
import torch, torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch._inductor import pattern_matcher as pm
from torch.testing._internal.distributed.fake_pg import FakeStore

dist.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
patterns = pm.PatternMatcherPass()
def search(x):
    return collectives.all_reduce(x, "sum", dist.group.WORLD).relu()
def fused(x):
    return collectives.all_reduce(x.relu(), "sum", dist.group.WORLD)
pm.register_replacement(search, fused, [torch.empty(4, 8)], pm.fwd_only, patterns)
"""


def test_an_edit_gives_all_collectives_another_reduction_at_once(runner):
    others = Mutator(runner, ("float32",)).neighbours(sum_of_two())
    used = [{node.args[1] for node in case.nodes if collectives.is_collective(node)} for case in others]
    assert {"max"} in used or {"min"} in used
