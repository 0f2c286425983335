"""Patches, applied to a folder that stands for an installed torch."""

import functools

import pytest

from fuzzer.diff import sides
from fuzzer.diff.patches import applied
from fuzzer.diff.texts import text_blocks
from fuzzer.model.errors import InputError
from fuzzer.model.outcomes import Outcome
from oracles import Status
from tests.diff.patch_text import patch_between

FILE = "torch/_inductor/passes.py"
TEXT = "".join(f"line_{number} = {number}\n" for number in range(20))
EDITED = TEXT.replace("line_9 = 9", "line_9 = -9")


def patch(old=TEXT, new=EDITED, source=f"a/{FILE}", target=f"b/{FILE}"):
    return patch_between(old, new, source, target)


def of(path):
    return patch(source=f"a/{path}", target=f"b/{path}")


@pytest.fixture
def home(tmp_path):
    (tmp_path / "site" / FILE).parent.mkdir(parents=True)
    (tmp_path / "site" / FILE).write_text(TEXT)
    return tmp_path / "site"


@pytest.mark.parametrize(
    "text",
    [
        patch(),
        f"diff --git a/{FILE} b/{FILE}\nindex 1a2b3c4..5d6e7f8 100644\n{patch()}",
        f"From 1a2b Mon Sep 17 00:00:00 2001\nSubject: [PATCH] Negate\n\n---\n {FILE} | 2 +-\n\n{patch()}-- \n2.39\n",
        patch(source=FILE, target=FILE),
        patch().replace("= 8\n", "= 8  \n").replace("= 9\n", "= 9 \n"),
        patch() + "\n\n",
        patch(source=f"{FILE}.orig", target=FILE),
        patch("moved = 1\n" * 7 + TEXT, "moved = 1\n" * 7 + EDITED),
        patch(TEXT, TEXT.replace("= 9", "= 99")) + patch(TEXT.replace("= 9", "= 99"), EDITED),
    ],
    ids=["plain", "git", "mail", "no prefix", "trailing spaces", "empty lines", "orig", "moved hunk", "two commits"],
)
def test_the_usual_forms_apply(home, text):
    assert applied(text, home).files == {FILE: EDITED}
    assert (home / FILE).read_text() == TEXT


@pytest.mark.parametrize(
    "names",
    [
        "a/pytorch/{} b/pytorch/{}",
        "i/{} w/{}",
        "before/{} after/{}",
        "v1/site-packages/{} v2/site-packages/{}",
        "../checkout/{} ./{}",
        "/envs/torch/lib/python3.12/site-packages/{} /envs/torch/lib/python3.12/site-packages/{}",
        "/home/torch/test/checkout/{} /home/torch/test/checkout/{}",
        "a/third_party/pytorch/{} b/third_party/pytorch/{}",
        "a/torch/{} b/torch/{}",
        "{} /tmp/edited.py",
        "/tmp/saved.py {}",
        "C:\\src\\torch\\_inductor\\passes.py C:\\new\\torch\\_inductor\\passes.py",
        "a/_inductor/passes.py b/_inductor/passes.py",
        "torch.orig/_inductor/passes.py torch.new/_inductor/passes.py",
        "passes.py.orig passes.py",
        "passes.py passes_fixed.py",
    ],
)
def test_a_file_of_the_package_is_found_under_any_prefix(home, names):
    (home / "torch/passes.py").write_text("namesake = 1\n")
    source, target = names.format(FILE, FILE).split()
    text = patch(source=source, target=target)
    assert applied(text, home).files == applied(f"diff -ru {source} {target}\n{text}", home).files == {FILE: EDITED}


@pytest.mark.parametrize("prefix", ["new/torch/_inductor", "/home/torch/src/torch/_inductor", "b/_inductor"])
def test_a_file_is_added_under_any_prefix(home, prefix):
    assert applied(patch("", "x = 1\n", "/dev/null", f"{prefix}/a.py"), home).files == {
        "torch/_inductor/a.py": "x = 1\n"
    }


@pytest.mark.parametrize("tops", [("", ""), ("a/", "b/"), ("v1/", "v2/"), ("/home/torch/pytorch/", "pytorch/")])
@pytest.mark.parametrize(
    "path", ["test/inductor/passes.py", f"benchmarks/stubs/{FILE}", "tools/torch/a.py", "setup.py"]
)
def test_a_namesake_beside_the_package_is_not_taken_for_its_file(home, tops, path):
    result = applied(patch(source=tops[0] + path, target=tops[1] + path), home)
    assert (result.files, result.passed_over) == ({}, [path])


def test_a_name_that_fits_two_files_is_refused(home):
    (home / "torch/passes.py").write_text(TEXT)
    with pytest.raises(InputError, match=f"passes.py could be {FILE} or torch/passes.py"):
        applied(of("passes.py"), home)


def test_git_moves_a_file(home):
    text = f"diff --git a/{FILE} b/torch/a.py\nsimilarity index 100%\nrename from {FILE}\nrename to torch/a.py\n"
    assert applied(text, home).files == {FILE: None, "torch/a.py": TEXT}


def test_files_are_added_and_deleted_and_those_outside_the_package_passed_over(home):
    text = patch("", "x = 1\n", "/dev/null", "b/torch/new/a.py") + patch(TEXT, "", target="/dev/null")
    result = applied(text + of("test/inductor/test_it.py") + of("docs/a.rst") + of("test/cpp/a.cpp"), home)
    assert result.files == {"torch/new/a.py": "x = 1\n", FILE: None}
    assert result.passed_over == ["test/inductor/test_it.py", "docs/a.rst", "test/cpp/a.cpp"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "it is empty"),
        ("import torch\n", "names no file"),
        (patch().replace("@@", "@@@"), "has no hunk for this file"),
        (patch()[:-30], "not a valid unified diff"),
        (of("torch/../outside.py"), "leaves the package"),
        (patch(source="/etc/torch/a.py", target="/etc/torch/a.py"), "torch/a.py: the installed torch has no"),
        (patch(source="before.py", target="after.py"), "cannot tell which file before.py is a copy of"),
        (patch(EDITED, TEXT, "passes.py", "passes.py"), "has been applied already"),
        (of("torch/missing.py"), "has no such file"),
        (patch(TEXT.replace("= 8", "= 88"), EDITED), "hunk 1, at line 6, does not apply. The patch may be for another"),
        (patch(EDITED, TEXT), "has been applied already"),
        (patch(TEXT, TEXT.replace("= 9", "= (")), "not valid Python"),
        (patch("", "x = 1\n", "/dev/null"), "has it already"),
        ("diff --git a/torch/l b/torch/l\nnew file mode 120000\n" + patch("", "/\n", "/dev/null", "b/torch/l"), "link"),
    ],
)
def test_a_bad_patch_is_refused_with_the_reason(home, text, reason):
    with pytest.raises(InputError, match=reason):
        applied(text, home)


@pytest.fixture
def installed(home, monkeypatch):
    (home / "torch/__init__.py").write_text("")
    monkeypatch.setattr(sides, "Installation", functools.partial(sides.Installation, path=(str(home),)))


@pytest.mark.parametrize(
    "built", ["aten/src/ATen/Blas.cpp", "torch/csrc/inductor/cpp_prefix.h", "aten/src/ATen/native_functions.yaml"]
)
def test_what_needs_a_build_is_left_out_or_refused_if_it_is_all(installed, tmp_path, built):
    subject = sides.of_patch(of(f"pytorch/{built}") + patch(), tmp_path / "part")
    assert (subject.files, [reason.split()[0] for reason in subject.unreviewed]) == ((FILE,), [built])
    with pytest.raises(InputError, match="goes into torch's build"):
        sides.of_patch(of(built) + of("test/test_it.py"), tmp_path / "all")


@pytest.mark.parametrize("drifted", [7, 8, 10])
@pytest.mark.parametrize("edit", [("line_9 = 9", "line_9 = -9"), ("line_9 = 9\n", "line_9 = 9\nadded = 1\n")])
def test_a_change_applies_although_a_line_beside_it_has_drifted(home, drifted, edit):
    theirs = TEXT.replace(f"= {drifted}\n", f"= {drifted}  # since reworded\n")
    result = applied(patch(theirs, theirs.replace(*edit)), home)
    assert (result.files, len(result.loose), result.misfits) == ({FILE: TEXT.replace(*edit)}, 1, [])


def test_a_change_without_its_context_is_not_placed_by_a_guess(home):
    (home / FILE).write_text(TEXT + "line_9 = 9\n")
    with pytest.raises(InputError, match="does not apply"):
        applied(patch().replace(" line_", " other_"), home)


def test_what_applies_is_reviewed_and_has_the_lines_of_the_patch(installed, tmp_path):
    theirs = "newer = 1\n" * 30 + TEXT.replace("line_1 = 1", "line_1 = 111")
    text = patch(theirs, theirs.replace("= 111", "= 5").replace("line_15 = 15", "line_15 = 0")) + of("torch/new.py")
    subject = sides.of_patch(text, tmp_path)
    assert subject.head.text_of(FILE) == TEXT.replace("line_15 = 15", "line_15 = 0")
    assert [reason.partition(":")[0] for reason in subject.unreviewed] == [FILE, "torch/new.py"]
    assert subject.line_in_patch(FILE, 16) == 46


def test_a_header_is_patched_where_generated_code_includes_it(installed, home, tmp_path):
    header, old = (
        "torch/csrc/inductor/cpp_prefix.h",
        "template <typename T>\ninline T halved(T x) {\n  return x / 2;\n}\n",
    )
    (copy := home / "torch/include" / header).parent.mkdir(parents=True)
    copy.write_text(old)
    subject = sides.of_patch(patch(old, old.replace("2", "3"), header, header), tmp_path)
    (block,) = text_blocks(subject)
    assert (subject.unreviewed, block.file, block.line) == ((), f"torch/include/{header}", 3)
    uses, other = (Outcome(Status.PASSED, code=(code,)) for code in ("halved(tmp0)", "tmp0 + 1"))
    assert (block.is_used(uses, uses), block.is_used(other, other)) == (True, False)


def test_a_patch_that_changes_no_code_exits_0_at_once(fusefuzz, home, tmp_path, monkeypatch):
    """This torch could start no worker."""
    (home / "torch/__init__.py").write_text("raise ImportError\n")
    (home / "torch/version.py").write_text("__version__ = '2.13.0+cpu'\n")
    monkeypatch.setenv("PYTHONPATH", str(home), prepend=":")
    (tmp_path / "a.diff").write_text(of("test/test_it.py") + of("docs/a.md") + patch(TEXT, f'"Text."\n# More.\n{TEXT}'))
    result = fusefuzz("diff", "--patch", "a.diff", "--out", "out")
    assert (result.returncode, result.summary["no_verdict"], result.summary["torch"]) == (0, [], "2.13.0+cpu")
    assert f"the code of {FILE} stays as it is" in result.summary["diff"]["notes"]


def test_an_overlay_has_the_change_and_no_stale_bytecode(installed, home, tmp_path):
    (cache := home / "torch/_inductor/__pycache__").mkdir()
    for name in ("passes", "other"):
        (cache / f"{name}.cpython-311.pyc").write_text("")
    subject = sides.of_patch(patch(), tmp_path)
    assert (subject.base.text_of(FILE), subject.head.text_of(FILE)) == (TEXT, EDITED)
    kept = (subject.head.home / "torch/_inductor/__pycache__").iterdir()
    assert [path.name for path in kept] == ["other.cpython-311.pyc"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((), "either --patch FILE or --base PYTHON"),
        (("--patch", "missing.diff"), "cannot read the patch"),
        (("--base", "./missing"), "cannot run this interpreter"),
        (("--base", "true"), "not a Python interpreter"),
        (("--patch", "missing.diff", "--fixes", "no-such-id"), "--fixes: no such folder"),
    ],
)
def test_bad_usage_exits_2(fusefuzz, tmp_path, arguments, reason):
    result = fusefuzz("diff", *arguments, "--no-corpus", "--out", "out")
    assert (result.returncode, reason in result.stderr, (tmp_path / "out").exists()) == (2, True, False)
