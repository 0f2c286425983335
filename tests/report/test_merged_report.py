"""`fusefuzz report`, on run folders written for the purpose."""

import json
import os
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from fuzzer.model.events import Source
from fuzzer.model.findings import Finding, Growth, Novelty
from fuzzer.model.summary import CaseCounts, FileResult, FileVerdict, PassCounts, Summary
from fuzzer.report import plots
from fuzzer.report.changes import Absence, compare
from fuzzer.report.junit import junit_text
from fuzzer.report.markdown import markdown_text
from fuzzer.report.merging import merge
from fuzzer.report.page import page_text
from fuzzer.report.runs import Run, find_runs
from fuzzer.report.sightings import sightings_of
from oracles import Kind

MARKUP = "<img src=x>|*a* [b](c) </pre>]]>\x1b\n# d"


def finding(name="fuse-values-000001", **fields):
    usual = {"kind": Kind.VALUES, "pass_name": "fuse", "device": "cpu", "confirmed": True, "nodes": 3}
    return Finding(**{"id": name, "dir": f"findings/{name}", **usual, **fields})


def summary(*findings, reached=None, torch="2.13.0", **fields):
    reached = {"cpu/float32": 40} if reached is None else reached
    passes = {"fuse": PassCounts(50, sum(reached.values()), reached)}
    cases = CaseCounts(run=50, rewritten=40)
    return Summary(torch=torch, cpu_seconds=2.0, cases=cases, passes=passes, findings=list(findings), **fields)


@pytest.fixture
def written(tmp_path):
    def write(name, summary):
        summary.write(tmp_path / name)
        for found in summary.findings:
            (folder := tmp_path / name / found.dir).mkdir(parents=True)
            (folder / "repro.py").write_text(f"# from {name}: {found.detail}\n")
            (folder / "before.txt").write_text("x\ny = add(x)\n")
            (folder / "after.txt").write_text("x\ny = fused(x)\n")
        return Run.read(tmp_path / name)

    return write


def test_shards_merge_by_id_and_keep_the_smallest_case(fusefuzz, written, tmp_path):
    written("runs/a", summary(finding(count=2), finding("other", status=Novelty.KNOWN)))
    run = written("runs/b", summary(finding(count=3, nodes=2), torch="2.9.0"))
    (run.folder_of(finding()) / "link").symlink_to(tmp_path / "runs/a/summary.json")
    result = fusefuzz("report", "runs", "runs/a", "--out", "runs/merged")
    merged = result.summary
    assert (result.returncode, merged["torch"], merged["cases"]["run"]) == (1, "2.9.0, 2.13.0", 100)
    assert merged["passes"]["fuse"]["reached"] == {"cpu/float32": 80}
    first, _ = merged["findings"]
    assert (first["count"], first["nodes"], first["versions"]) == (5, 2, {"2.9.0": "fails", "2.13.0": "fails"})
    folder = tmp_path / "runs/merged" / first["dir"]
    assert "from runs/b" in (folder / "repro.py").read_text()
    assert not (folder / "link").exists()
    junit = ElementTree.parse(tmp_path / "runs/merged/junit.xml").getroot()
    assert junit.attrib == {"name": "fusefuzz", "time": "0.0", "tests": "3", "failures": "1", "errors": "0"}
    assert [suite.get("skipped") for suite in junit] == ["1", "0"]

    assert len(find_runs([tmp_path / "runs"])) == 2
    assert fusefuzz("report", "runs/merged", "--exit-zero", "--out", "again").summary == merged
    assert fusefuzz("report", "runs", "--out", "runs/a").returncode == 2


def test_a_fault_known_on_one_torch_does_not_hide_its_return_on_another(written):
    known = written("a", summary(finding(status=Novelty.KNOWN, nodes=1)))
    assert merge([known, written("b", summary(finding(), torch="2.16.0"))]).summary.findings[0].fails_run


@pytest.mark.parametrize(
    ("before", "now", "fails"),
    [
        (summary(), summary(finding()), True),
        (summary(finding()), summary(finding()), False),
        (summary(finding(status=Novelty.KNOWN)), summary(finding()), True),
        (summary(), summary(finding(confirmed=False), finding("b", status=Novelty.FLAKY)), False),
        (summary(finding(cause="c")), summary(finding("b", cause="c")), False),
        (summary(finding()), summary(finding(cause="c"), finding("b", cause="c")), False),
        (summary(finding(cause="c")), summary(finding("b", cause="d")), True),
        (summary(), summary(reached={}), True),
        (summary(), replace(summary(), passes={}), True),
        (summary(reached={}), summary(reached={}), False),
    ],
)
def test_only_a_new_finding_or_a_lost_pass_fails(before, now, fails):
    assert compare(now, before).fails is fails


@pytest.mark.parametrize(
    ("now", "absence"),
    [
        (summary(), Absence.LIKELY_FIXED),
        (summary(reached={"cpu/float32": 4}), Absence.NOT_SEEN),
        (replace(summary(), cases=CaseCounts(untriaged=1)), Absence.NOT_SEEN),
        (summary(reached={"cpu/float16": 400, "cuda/float32": 400}), Absence.NOT_TRIED),
    ],
)
def test_a_missed_finding_is_not_called_fixed_without_evidence(now, absence):
    [gone] = compare(now, summary(finding(count=20, dtypes=("float32",)))).gone
    assert gone.absence is absence


def test_reports_go_by_cause(written):
    worst = finding(cause="c", source=Source("torch/a.py", "f", 7), forgot="It forgot alpha.")
    released = written("a", summary(finding(nodes=1), files=[FileResult("a.py", FileVerdict.PASSED)]))
    merged = merge([released, written("b", summary(finding("mild", kind=Kind.STRIDE, cause="c"), worst))])
    changes = compare(merged.summary, None)
    junit = junit_text(merged.summary, changes)
    assert (changes.headline, junit.count("<failure"), len(merged.summary.files)) == ("1 new cause", 1, 1)
    for text in (junit, markdown_text(merged, changes), page_text(merged, changes)):
        assert (text.count("torch/a.py:7 in f"), text.count(worst.forgot)) == (1, 1)
        assert text.index(worst.id) < text.index("mild")
    assert compare(summary(worst), merged.summary).gone == []


@pytest.mark.parametrize("known", [[], [finding(status=Novelty.KNOWN)]], ids=["no finding", "known cause"])
def test_a_wrong_program_is_red_whatever_its_cause_and_the_baseline(fusefuzz, written, tmp_path, known):
    said, ids = "call 3 of <b>step</b> has wrong values", [found.id for found in known]
    wrong = FileResult("train.py", FileVerdict.FAILED, ids, calls=40, judged=12, wrong=[said])
    others = [FileResult("right.py", FileVerdict.PASSED), FileResult("open.py", FileVerdict.INCONCLUSIVE)]
    written("runs/a", summary(files=others, torch_path="/one/torch"))
    written("runs/b", summary(*known, files=[wrong], torch_path="/other/torch"))
    result = fusefuzz("report", "runs", "--baseline", "runs", "--out", "out")
    assert (result.returncode, f"wrong program: train.py: {said}" in result.stdout) == (1, True)
    merged = Summary.read(tmp_path / "out")
    assert (merged.files, merged.torch_path) == ([*others, wrong], "/one/torch; /other/torch")
    tests = ElementTree.parse(tmp_path / "out/junit.xml").findall("testsuite[@name='fusefuzz.programs']/testcase")
    outcomes = {test.get("name"): [part.tag for part in test] for test in tests}
    assert outcomes == {"right.py": [], "open.py": ["skipped"], "train.py": ["failure"]}
    markdown = MarkdownIt().enable("table").render((tmp_path / "out/report.md").read_text())
    for page in (markdown, (tmp_path / "out/report.html").read_text()):
        assert all(part in page for part in ("1 wrong program", "call 3 of &lt;b&gt;step", "12 of 40"))
    assert (tmp_path / "out/annotations.txt").read_text().startswith("::error file=train.py,")
    assert not compare(summary(files=others), None).fails


def test_a_finding_says_where_it_was_not_seen(written):
    found = finding(device="cuda", seen_on=("Model A",), dtypes=("float16",))
    runs = [
        written("a", summary(found, reached={"cuda/float16": 5}, devices={"cuda": "Model A"})),
        written("b", summary(reached={"cuda/float16": 7, "cuda/float32": 1}, devices={"cuda": "Model B"})),
    ]
    assert sightings_of(found, runs) == [
        "Seen on Model A; not on Model B (8 rewritten cases).",
        "Seen with float16; not with float32 (1 rewritten case).",
    ]


def test_nights_follow_each_other_on_the_timeline(written):
    first = written("a", summary(finding(seconds=0), started="2026-01-01T00:00:00+00:00"))
    later = written("b", summary(finding(), finding("b"), started="2026-01-05T00:00:00+00:00"))
    plot = plots.timeline([later, first])
    assert plot.x.title.startswith("days")
    assert plot.series[0].points[-3:] == [(4, 1), (4, 2), (4, 2)]


@pytest.mark.parametrize("fields", [{"dir": "../elsewhere"}, {"dir": "/"}, {"id": "../up"}])
def test_a_summary_cannot_reach_outside_its_folder(fusefuzz, tmp_path, fields):
    summary(finding(**fields)).write(tmp_path / "run")
    result = fusefuzz("report", "run", "--out", "out")
    assert (result.returncode, "Traceback" in result.stderr, (tmp_path / "out").exists()) == (2, False, False)


@pytest.fixture
def marked_up_report(fusefuzz, written, tmp_path):
    growing = finding("slow", kind=Kind.GROWTH, growth=Growth("cubic", 3.0, MARKUP), pass_name=MARKUP)
    run = written("now", summary(finding(detail=MARKUP), growing, warnings=[MARKUP]))
    series = [{"label": MARKUP, "points": [[0, 0], [16, 4e3], [32, 3e4], [64, 2e5]]}]
    (run.folder_of(growing) / "measurements.json").write_text(
        json.dumps({"format": 1, "unit": "calls", "series": series})
    )
    written("before", summary(finding("gone")))
    result = fusefuzz("report", "now", "--baseline", "before", "--out", "out")
    assert result.returncode == 1, result.stderr
    return tmp_path / "out"


def test_text_stays_text_in_xml_and_markdown(marked_up_report):
    failure = next(ElementTree.parse(marked_up_report / "junit.xml").iter("failure"))
    assert failure.text.startswith(MARKUP.replace("\x1b", "\ufffd"))
    html = MarkdownIt().enable("table").render((marked_up_report / "report.md").read_text())
    assert "&lt;img src=x&gt;|*a* [b](c)" in html
    assert not any(tag in html for tag in ("<img", "<em>", "<a "))


INSPECTOR = """<iframe src="report.html" width="1100" onload="
  const page = this.contentDocument, all = query => [...page.querySelectorAll(query)];
  const shown = () => all('details pre').filter(pre => pre.checkVisibility()).length, before = shown();
  all('.cause > summary')[1].click();
  const filtered = [['kind', 'growth'], ['pass', 'fuse'], ['kind', 'any'], ['pass', 'any']].map(([name, text]) => {
    all(`#filter-${name} option`).find(option => option.text == text).selected = true;
    return all('.symptom > div').filter(div => div.checkVisibility()).map(div => div.id.slice(8, 12));
  });
  document.body.textContent = JSON.stringify({
    filtered, before, after: shown(), loads: all('[src], link, script').length,
    added: all('ins').map(line => line.textContent), reached: all('#reach td.shade4').map(cell => cell.textContent),
    dots: all('circle').filter(dot => dot.getBoundingClientRect().width).length, plots: all('svg').length,
    gone: page.querySelector('#changes').textContent.includes('not seen again'),
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  })"></iframe>"""


def test_the_page_works_in_a_browser(marked_up_report, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("no Chromium")
    (marked_up_report / "inspector.html").write_text(INSPECTOR)
    options = ["--headless", "--disable-gpu", "--allow-file-access-from-files", "--host-resolver-rules=MAP * ~NOTFOUND"]
    options += [f"--user-data-dir={tmp_path / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = [browser, *options, "--dump-dom", (marked_up_report / "inspector.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    assert json.loads(dom.partition("<body>")[2].partition("</body>")[0]) == {
        "filtered": [["slow"], [], ["fuse"], ["fuse", "slow"]],
        "before": 2,
        "after": 4,
        "loads": 0,
        "added": ["+y = fused(x)"] * 2,
        "reached": ["40"],
        "dots": 3,
        "plots": 2,
        "gone": True,
        "overflows": False,
    }
