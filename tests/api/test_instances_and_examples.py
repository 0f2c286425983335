"""Passes that have no name in any file, and callables as examples."""

import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch._inductor import pattern_matcher as pm

import fuzzer

QUICK = {"level": "passes", "devices": "cpu", "dtypes": "float32", "workers": 1}
TRITON = Path(__file__).parents[1] / "sources" / "planted_triton.py"


class Softsign:
    """Its patterns are registered here, before any worker exists, so their examples are lost."""

    def __init__(self, offset):
        self.patterns = pm.PatternMatcherPass()

        def pattern(x):
            return x.erf() / (x.abs() + 1)

        def replacement(x):
            return x.erf() * (x.abs() + offset).reciprocal()

        pm.register_replacement(pattern, replacement, [torch.empty(4)], pm.fwd_only, self.patterns)

    def __call__(self, graph):
        self.patterns.apply(graph)


def test_an_instance_keeps_what_its_constructor_took_down_to_the_repro(tmp_path):
    with pytest.raises(AssertionError, match=r"Softsign fails on cpu \(values\)"):
        fuzzer.fuzz_pass(Softsign(1.25), cases=60, out=tmp_path, **QUICK)
    (script,) = tmp_path.glob("findings/*/repro.py")
    assert subprocess.run([sys.executable, script], capture_output=True).returncode == 1


def test_a_callable_with_inputs_is_mutated_until_the_pass_goes_wrong(tmp_path):
    def drops_transposes(graph):
        for node in graph.nodes:
            if "lgamma" in str(node.target) and not node.args[0].meta["val"].is_contiguous():
                node.target = torch.ops.aten.abs.default

    class Block(torch.nn.Module):
        def forward(self, x):
            return x.lgamma() + 1

    with pytest.raises(AssertionError, match=r"(?s)drops_transposes fails.*lgamma"):
        fuzzer.fuzz_pass(drops_transposes, examples=[(Block(), (torch.rand(3, 4) + 1,))], out=tmp_path, **QUICK)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"custom_pass": lambda graph, lock=threading.Lock(): None}, "cannot be pickled"),  # noqa: B008
        ({"custom_pass": fuzzer.AddmmActivation, "examples": [torch.sin]}, "a callable with a tuple of its arguments"),
    ],
)
def test_what_cannot_travel_is_refused(options, cause):
    with pytest.raises(fuzzer.InputError, match=cause):
        fuzzer.fuzz_pass(**options, **QUICK)


@pytest.mark.gpu
def test_a_pass_onto_a_triton_kernel(tmp_path):
    options = {"devices": "cuda", "dtypes": "float32", "families": "patterns", "workers": 1}
    assert fuzzer.fuzz_pass(f"{TRITON}:right", cases=40, **options)["cases"]["rewritten"] > 5
    with pytest.raises(AssertionError, match=r"wrong fails on cuda \(values\)"):
        fuzzer.fuzz_pass(f"{TRITON}:wrong", cases=400, out=tmp_path, **options)
