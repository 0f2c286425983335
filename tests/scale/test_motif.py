import ast

import pytest
import torch

from fuzzer.model import files
from fuzzer.model.findings import Growth
from fuzzer.report.growth_repro import growth_script
from fuzzer.report.repro_guards import core_of
from fuzzer.scale.families import FAMILIES
from fuzzer.scale.random_motifs import random_motif
from fuzzer.torch_internals.running import program


def assert_script_is_the_grown_case(motif, size=3):
    """The loop in repro.py and the unrolled case are written apart, so they must be seen to compute the same."""
    case = files.checked(motif.grown(size))
    assert len(case.nodes) == motif.nodes_at(size)
    script = ast.parse(core_of(growth_script(Growth("quadratic", 2.0, "a.b", sizes=(4, 8, 16), motif=motif), "title")))
    script.body = [part for part in script.body if isinstance(part, ast.FunctionDef | ast.Import)]
    names = {}
    exec(compile(script, "repro.py", "exec"), names)

    def arguments():
        torch.manual_seed(0)
        return names["inputs"](size)

    with torch.no_grad():
        looped = program.under_autocast(case, names["f"])(size, *arguments())
        flat = torch.utils._pytree.tree_leaves(arguments())
        unrolled = program.under_autocast(case, program.function_of(case))(*flat)
    assert [tuple(tensor.shape) for tensor in flat] == [spec.layout.shape for spec in case.inputs]
    torch.testing.assert_close(looped, unrolled, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", FAMILIES)
def test_family_and_its_script_agree(runner, name):
    assert_script_is_the_grown_case(FAMILIES[name].motif(name, "cpu", runner.catalog))


def test_random_motifs_and_their_scripts_agree(runner):
    motifs = [random_motif(runner, 1, number, ["cpu"]) for number in range(30)]
    for motif in motifs:
        assert_script_is_the_grown_case(motif)
    assert {bool(motif.carried) for motif in motifs} == {True, False}
    assert len({tuple(node.op for node in motif.body) for motif in motifs}) > 10
    assert motifs[3] == random_motif(runner, 1, 3, ["cpu"])


def test_a_chain_feeds_each_repeat_from_the_last(runner):
    case = FAMILIES["repeated_squaring"].motif("", "cpu", runner.catalog).grown(3)
    assert program.function_of(case)(torch.tensor(2.0)) == [256]
