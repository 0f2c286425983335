"""JUnit XML: a test for each program, cause and pass. Its failures are exactly what makes the report exit 1."""

import re
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from fuzzer.model.summary import FileVerdict, Summary
from fuzzer.report.causes import Group, by_cause
from fuzzer.report.changes import Changes
from fuzzer.report.issue import title_of
from fuzzer.report.programs import why_wrong

_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


def junit_text(summary: Summary, changes: Changes) -> str:
    root = Element("testsuites", name="fusefuzz", time=f"{summary.seconds:.1f}")
    findings, passes = (SubElement(root, "testsuite", name=f"fusefuzz.{name}") for name in ("findings", "passes"))
    for group in by_cause(summary.findings):
        test, title = _test(findings, group.cause), title_of(group.lead)
        if changes.is_new(group):
            result = SubElement(test, "failure", message=title, type=group.lead.kind.value)
        else:
            result = SubElement(test, "skipped", message=f"{changes.standing_of(group)}: {title}")
        result.text = _account(group)
    for name in sorted({*summary.passes, *changes.lost_passes}):
        test = _test(passes, name)
        if name in changes.lost_passes:
            SubElement(test, "failure", message=f"no longer reached: {changes.lost_passes[name]}", type="unreached")
        elif not summary.passes[name].rewrote:
            SubElement(test, "skipped", message="it rewrote no case")
    if summary.files:
        _add_programs(SubElement(root, "testsuite", name="fusefuzz.programs"), summary)
    for element in (root, *root):
        for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
            element.set(attribute, str(len(list(element.iter(tag)))))
        element.set("errors", "0")
    del root.attrib["skipped"]  # the schema allows it only on a single suite
    indent(root)
    text = _NOT_XML.sub("\ufffd", tostring(root, encoding="unicode"))
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'


def _add_programs(suite: Element, summary: Summary) -> None:
    for result in summary.files:
        test = _test(suite, result.file)
        if result.verdict is FileVerdict.FAILED:
            SubElement(test, "failure", message=why_wrong(result), type="wrong program")
        elif result.verdict is not FileVerdict.PASSED:
            SubElement(test, "skipped", message=result.verdict.value)


def _account(group: Group) -> str:
    symptoms = (f"{title_of(finding)}: {finding.dir}/repro.py" for finding in group.findings)
    return "\n".join(filter(None, (group.lead.detail, group.place, group.forgot, *symptoms)))


def _test(suite: Element, name: str) -> Element:
    return SubElement(suite, "testcase", classname=suite.attrib["name"], name=name, time="0")
