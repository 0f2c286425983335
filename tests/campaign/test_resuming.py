"""What a run depends on must be the same when it is resumed. A small folder stands for torch."""

import contextlib
import re
from types import SimpleNamespace

import pytest

from fuzzer.campaign.plan import Search
from fuzzer.campaign.resuming import claim
from fuzzer.campaign.store import Store
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass
from fuzzer.sources.generator import Selection
from fuzzer.worker.digests import SAMPLE_BYTES, digests_of

BINARY = "0" * 3 * SAMPLE_BYTES
FILES = {
    "torch/_inductor/lowering.py": "a = 1\n",
    "torch/lib/libtorch.so": BINARY,
    "own/fuse.py": "import guards\ndef fuse(graph): ...\n",
    "own/guards.py": "a = 1\n",
    "model.py": "from layers import a\n",
    "layers.py": "a = 1\n",
    "finding/case.json": "{}",
}


@pytest.fixture
def resume(tmp_path):
    """Writes or deletes files, and claims the run's database again."""

    def again(files, spec="own/fuse.py:fuse"):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).unlink() if text is None else (tmp_path / name).write_text(text)
        executor = SimpleNamespace(run=lambda _: digests_of.__wrapped__(tmp_path / "torch"))
        custom = (CustomPass.parse(spec, tmp_path),)
        runner = SimpleNamespace(catalog=SimpleNamespace(torch="2.13"), executor=executor, custom=custom)
        examples = (str(tmp_path / "model.py"), str(tmp_path / "finding"))
        with contextlib.closing(Store(tmp_path / "run.sqlite")) as store:
            claim(store, Search(Selection(custom=("fuse",), examples=examples)), runner)
            return store.fact("digests", dict)

    again(FILES)
    return again


@pytest.mark.parametrize(
    ("files", "difference"),
    [
        ({"torch/_inductor/lowering.py": "a = 2\n"}, "torch has changed (torch/_inductor/lowering.py differs)"),
        ({"torch/_inductor/lowering.py": None, "torch/a.py": ""}, "lowering.py is gone, torch/a.py is new)"),
        ({"torch/lib/libtorch.so": BINARY[1:] + "1"}, "libtorch.so differs"),
        ({f"torch/{letter}.py": "" for letter in "abcdefg"}, "torch/e.py is new, and 2 more files)"),
        ({"own/fuse.py": "import guards\ndef fuse(g): ...\n"}, "the custom pass fuse has changed (fuse.py differs)"),
        ({"own/guards.py": "a = 2\n"}, "the custom pass fuse has changed (guards.py differs)"),
        ({"layers.py": "a = 2\n"}, "model.py has changed (layers.py differs)"),
        ({"finding/case.json": "[]"}, "finding has changed (case.json differs)"),
    ],
)
def test_a_change_is_refused_and_named(resume, files, difference):
    with pytest.raises(InputError, match=re.escape(difference)):
        resume(files)


def test_another_stage_is_refused_and_a_refusal_records_nothing(resume):
    before = resume({})
    with pytest.raises(InputError, match="its stage differs"):
        resume({}, "own/fuse.py:fuse@joint")
    assert resume({}) == before


def test_bytecode_unrelated_files_and_a_moved_pass_are_no_change(resume):
    moved = {name.replace("own/", "moved/"): text for name, text in FILES.items()}
    assert resume({}) == resume(moved | {"torch/__pycache__/a.pyc": "", "moved/other.py": ""}, "moved/fuse.py:fuse")
