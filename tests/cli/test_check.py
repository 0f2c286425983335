import sys

from msgspec.structs import replace

from fuzzer.model import files
from tests.cases import PLANTED, call, case_of, relu_of_addmm, tensor

MODEL = f"""
import sys
import torch
sys.path.insert(0, {str(PLANTED.parent)!r})
from planted import relu_as_abs

class Model(torch.nn.Sequential):
    def forward(self, x):
        return super().forward(x).tanh()

model = Model(torch.nn.Linear(12, 20), torch.nn.ReLU(), torch.nn.Linear(20, 7))
model.compile(options={{"post_grad_custom_pre_pass": relu_as_abs}})
with torch.no_grad():
    model(torch.randn(9, 12))
"""
ADDMM = """
import torch
f = torch.compile(lambda b, x, w: torch.relu(torch.addmm(b, x, w)), options={options})
f(torch.randn(6), torch.randn(4, 8), torch.randn(8, 6))
"""


def test_a_script_is_minimized_to_its_pass_and_verified_in_a_new_process(fusefuzz, tmp_path):
    (tmp_path / "model.py").write_text(MODEL)
    result = fusefuzz("minimize", "model.py", "--out", "out")
    assert result.returncode == 1, result.stderr
    (finding,) = result.summary["findings"]
    assert (finding["pass"], finding["nodes"], finding["confirmed"]) == ("relu_as_abs", 1, True)
    (file,) = result.summary["files"]
    assert (file["file"], file["verdict"], file["findings"]) == ("model.py", "failed", [finding["id"]])
    assert (file["fired"], file["validated"], file["not_judged"]) == ({"relu_as_abs": 1}, {}, [])
    assert f"cause {finding['cause']}" in result.stdout
    assert list(finding["versions"].values()) == ["fails"]
    assert max(files.load(tmp_path / "out" / finding["dir"] / "case.json").inputs[0].layout.shape) == 2
    issue = (tmp_path / "out" / finding["dir"] / "issue.md").read_text()
    assert all(part in issue for part in ("float64 gives", "| `aot_eager` | agrees", "aten.abs"))
    assert "nearest case" not in issue  # the same program without its pass would say nothing


def verdicts(result):
    return [(entry["file"], entry["verdict"]) for entry in result.summary["files"]]


def test_each_file_has_its_own_verdict_and_a_refused_one_stops_no_other(fusefuzz, tmp_path):
    sound = relu_of_addmm()
    cases = {
        "operator.json": case_of([tensor("x", 2)], [call("y", "torch.rleu", "x")]),
        "pass.json": replace(sound, config={"pre_grad_fusion_options": {"batch_liner": {}}}),
        "device.json": replace(sound, device="cuda:63"),
        "invalid.json": case_of([tensor("x", 2, 3)], [call("y", "torch.mm", "x", "x")]),
        "sound.json": sound,
    }
    for name, case in cases.items():
        files.save(case, tmp_path / name)
    (tmp_path / "idle.py").write_text("raise ValueError('[bold]early\\x1b[2J')")
    refused = ["missing.json", "idle.py", *list(cases)[:-1]]
    result = fusefuzz("check", *refused, ".//sound.json", "--strict", "--workers", 1, "--out", "out")
    assert verdicts(result) == [*((name, "refused") for name in refused), (".//sound.json", "passed")]
    assert (result.returncode, result.summary["findings"]) == (2, [])
    errors = [line for line in result.stderr.splitlines() if line.startswith("error: ")]
    causes = ["cannot read", r"it raised ValueError: [bold]early\x1b[2J", "'torch.relu'"]
    causes += ["'batch_linear'", "is absent", "both refuse it"]
    for name, cause, error in zip(refused, causes, errors, strict=True):
        assert error.startswith(f"error: {name}: ") and cause in error
    assert [line.split(":")[0] for line in result.stdout.splitlines() if "passed" in line] == [".//sound.json"]


def test_a_partial_replay_is_inconclusive_which_only_strict_makes_a_status(fusefuzz, tmp_path):
    (tmp_path / "partial.py").write_text(ADDMM.format(options="{'_pre_fusion_custom_pass': lambda nodes: nodes}"))
    for flags, status in ((["--out", "lax", "--no-strict"], 0), (["--out", "strict"], 4)):
        result = fusefuzz("check", "partial.py", "--device", "fake-cuda", "--workers", 1, *flags)
        assert (result.returncode, verdicts(result)) == (status, [("partial.py", "inconclusive")])
        assert "WARNING: partial.py: it was replayed without config _pre_fusion_custom_pass" in result.stderr
        assert "passed" not in result.stdout


def test_bad_files_and_interpreters_are_refused_before_any_work(fusefuzz, tmp_path):
    (tmp_path / "broken.py").write_text("def (")
    files.save(relu_of_addmm(), tmp_path / "case.json")
    for arguments, cause in (
        (["broken.py"], "not a valid Python script"),
        (["missing.json"], "cannot read"),
        (["case.json", "--python", f"{sys.executable}-none"], "cannot run this interpreter"),
    ):
        result = fusefuzz("check", *arguments)
        assert (result.returncode, cause in result.stderr, "Traceback" in result.stderr) == (2, True, False)
