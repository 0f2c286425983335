"""Reviews of changes below the graph passes."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

from fuzzer.diff import sides
from fuzzer.diff.blocks import blocks_of
from fuzzer.diff.brief import Brief
from fuzzer.diff.growth import AddedGrowth
from fuzzer.model.requests import OVERLAY, Instantiate
from fuzzer.runner.pool import LocalPool
from fuzzer.runner.runner import Runner
from fuzzer.scale.families import FAMILIES
from fuzzer.sources.generator import Selection
from fuzzer.sources.mixer import Mixer
from fuzzer.sources.samples import Focus
from oracles import Kind
from tests.diff.patch_text import patch_between

FILE = "torch/_inductor/lowering.py"
BEFORE = """

_right_hypot = lowerings[aten.hypot.default]


@register_lowering(aten.hypot.default, type_promotion_kind=None)
def planted_hypot(x, y):
    return _right_hypot(x, y)
"""
# It is wrong only where the squares overflow, which no drawn data makes them do.
AFTER = BEFORE.replace("return _right_hypot(x, y)", "return sqrt(add(mul(x, x), mul(y, y)))")
PINNING = """\
import importlib.util, sys
class Pinning:
    def find_spec(self, name, path, target=None):
        file = {"torch": "__init__.py", "torch.old": "old.py"}.get(name)
        places = {"submodule_search_locations": [sys.argv[1], "built"] if name == "torch" else None}
        return file and importlib.util.spec_from_file_location(name, f"{sys.argv[1]}/{file}", **places)
sys.meta_path.insert(0, Pinning())
from fuzzer.worker import overlay
overlay.install()
import torch.old, torch.new
print(torch.old.WHICH, torch.new.WHICH, torch.__path__[1])
"""


SCHEDULER = "torch/_inductor/scheduler.py"
QUADRATIC = """

_linear_ancestors = Scheduler.compute_ancestors


def planted_ancestors(self):
    for _ in range(40):
        for node in self.nodes:
            for other in self.nodes:
                node.get_name() == other.get_name()
    _linear_ancestors(self)


Scheduler.compute_ancestors = planted_ancestors
"""


def test_a_lowering_that_is_wrong_only_on_extreme_data_is_introduced(runner, fusefuzz, tmp_path, monkeypatch):
    text = Path(runner.catalog.home, FILE).read_text()
    before = sides.of_patch(patch_between(text, text + BEFORE, FILE), tmp_path / "before").head
    for name, value in before.installation.environment.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "change.diff").write_text(patch_between(text + BEFORE, text + AFTER, FILE))
    options = (
        "--cases 6 --seed 1 --workers 1 --device cpu --family operators --no-corpus --no-minimize --max-findings 1"
    )
    result = fusefuzz("diff", "--patch", "change.diff", *options.split(), "--out", "out")
    assert result.returncode == 1, result.stdout + result.stderr
    (finding,) = (finding for finding in result.summary["findings"] if finding["change"] == "introduced")
    assert "hypot" in (tmp_path / "out" / finding["dir"] / "repro.py").read_text()
    assert result.summary["diff"]["altered"] > 0


def test_growth_that_a_change_adds_to_the_scheduler_is_introduced(runner, tmp_path):
    text = Path(runner.catalog.home, SCHEDULER).read_text()
    subject = sides.of_patch(patch_between(text, text + QUADRATIC, SCHEDULER), tmp_path / "overlay")
    with LocalPool(1, False, subject.head.installation) as pool:
        head = Runner.open(pool)
        brief = Brief(subject, runner, blocks_of(subject, runner, head), {}, frozenset())
        motif = FAMILIES["fanout"].motif("fanout", "cpu", head.catalog)
        (finding,) = AddedGrowth(brief, head, (), (), tmp_path).measure(motif)
    assert (finding.kind, finding.source.function) == (Kind.GROWTH, "planted_ancestors")


def test_a_pattern_whose_search_function_is_broken_gets_its_cases_from_the_base(runner):
    def run(request, **options):
        return None if isinstance(request, Instantiate) else runner.executor.run(request, **options)

    head = dataclasses.replace(runner, executor=SimpleNamespace(run=run))
    mixer = Mixer(head, Selection(passes=("addmm",), families=("patterns",)))
    assert mixer.case(0, 1).source != "patterns"
    mixer.focus = Focus(runner)
    assert mixer.case(0, 1).source == "patterns"


def test_a_patch_wins_over_the_import_hook_of_an_editable_build(tmp_path):
    for folder, names in (("source", ["old"]), ("patched", ["old", "new"])):
        (package := tmp_path / folder / "torch").mkdir(parents=True)
        for name in ("__init__", *names):
            (package / f"{name}.py").write_text(f"WHICH = {folder!r}")
    folders = [str(tmp_path / folder / "torch") for folder in ("source", "patched")]
    environment = os.environ | {OVERLAY: json.dumps(folders)}
    result = subprocess.run(
        [sys.executable, "-c", PINNING, folders[0]], env=environment, capture_output=True, text=True
    )
    assert result.stdout.split() == ["patched", "patched", "built"], result.stderr
