"""`test_regression.py`: a finding as a test for PyTorch's test/inductor."""

import dataclasses
import re
import subprocess
import sys
import textwrap
from collections.abc import Sequence

from fuzzer.model.case import Case
from fuzzer.model.evidence import Evidence, Expected
from fuzzer.model.findings import Finding
from fuzzer.model.outcomes import Failure
from fuzzer.model.passes import KERNEL_PASSES, PassForm
from fuzzer.model.source import INDENT
from fuzzer.model.traits import dtypes_of
from fuzzer.model.vocabulary import HALVES, is_gpu, torch_device
from fuzzer.report.repro import core_blocks, settings_of
from fuzzer.report.repro_guards import comment, imports_for
from oracles import Kind

FILE = "test_regression.py"
# Where no wrong value was seen, no bound was measured. These only tell a right result from a grossly wrong one.
GROSS, GROSS_FOR_HALVES = 1e-3, 0.25
_COMPARED = (Kind.VALUES, Kind.GRADIENT, Kind.MUTATION, Kind.DTYPE, Kind.SHAPE, Kind.STRIDE, Kind.ALIAS)
_STORE = 'f"file://{self.file_name}"'
WIDTH = 88  # that of PyTorch's formatter
_HEAD = """\
import unittest
from unittest import mock

{imports}
from torch._dynamo.utils import counters
from torch._inductor import compile_fx, config

try:
    import xmlrunner  # noqa: F401  (run_tests needs it where CI is set)

    from torch._inductor.test_case import run_tests, TestCase
except ImportError:  # outside PyTorch's own environment
    from unittest import main as run_tests, TestCase


class {name}(TestCase):
    def setUp(self):
        super().setUp()
        torch._dynamo.reset()"""
_COUNTING = """\
        counters.clear()
        passes = compile_fx._recursive_post_grad_passes
        spy = mock.patch.object(compile_fx, passes.__name__, wraps=passes)
        self.post_grad = spy.start()
        self.addCleanup(spy.stop)

    def count(self, operator):  # in the graphs that the passes left
        graphs = [call.args[0].graph for call in self.post_grad.call_args_list]
        return sum(str(node.target) == operator for graph in graphs for node in graph.nodes)"""
_IMPORT_FOR_RANKS = "from torch.testing._internal.common_distributed import MultiProcessTestCase\n\ntry:"
_SPAWNING = """\
        self._spawn_processes()

    world_size = {ranks}"""
_RESTORING = """\
        matmul = torch.backends.cuda.matmul
        self.addCleanup(setattr, matmul, "allow_tf32", matmul.allow_tf32)"""


def regression_test(finding: Finding, title: str, case: Case, evidence: Evidence, passes: Sequence[PassForm]) -> str:
    operators = (
        finding.identity.operators[:3] if finding.identity and finding.pass_name in (None, *KERNEL_PASSES) else ()
    )
    subject = "_".join(name.strip("_") for name in operators) or finding.pass_name or "compile"
    wanted = (not case.ranks and evidence.expected) or (Expected(),)  # a rank's process runs no `setUp`
    methods = [_method(subject, expected, case, evidence.failure, passes) for expected in wanted]
    name = "Test" + _identifier(subject).title().replace("_", "")
    imports = "\n".join(line for line in imports_for("\n".join(methods)) if "mock" not in line)
    lines = ['# Owner(s): ["module: inductor"]', *comment(title, WIDTH), _HEAD.format(imports=imports, name=name)]
    if case.ranks:
        lines[-1] = lines[-1].replace("(TestCase)", "(MultiProcessTestCase)").replace("\ntry:", _IMPORT_FOR_RANKS)
        lines.append(_SPAWNING.format(ranks=case.ranks))
    if case.tf32:
        lines.append(_RESTORING)
    if any(expected.fires is not None for expected in wanted):
        lines.append(_COUNTING)
    return _formatted("\n".join([*lines, "", *methods, "", 'if __name__ == "__main__":', f"{INDENT}run_tests()", ""]))


def _formatted(text: str) -> str:
    """By the tool that PyTorch uses: one import a line, none that is unused, and lines of its width."""
    for arguments in (("check", "--fix-only", "--select=E401,F401"), ("format", f"--line-length={WIDTH}")):
        command = [sys.executable, "-P", "-m", "ruff", *arguments, "--isolated", "--no-cache", "--quiet", "-"]
        text = subprocess.run(command, input=text, capture_output=True, encoding="utf-8").stdout or text
    return text


def _method(subject: str, expected: Expected, case: Case, failure: Failure, passes: Sequence[PassForm]) -> str:
    case, name = expected.case or case, _identifier(f"test_{subject}_{expected.difference or failure.kind}")
    if not failure.in_kernel and failure.kind not in (*_COMPARED, *[Kind.ACCEPTS_INVALID] * (expected.case is None)):
        gross = GROSS_FOR_HALVES if case.autocast or case.tf32 or dtypes_of(case) & set(HALVES) else GROSS
        kind = Kind.GRADIENT if case.training else Kind.VALUES
        failure = dataclasses.replace(failure, kind=kind, tolerance=gross, beyond_defaults=False)
    blocks, freezing = core_blocks(case, failure, passes, folded=False, prints=False), bool(case.config.get("freezing"))
    lasting = set(settings_of(case)) - set(settings_of(Case((), (), (), tf32=True)))
    body = "\n\n".join("\n".join(line for line in block if line not in lasting).rstrip() for block in blocks if block)
    body = body.replace('int(os.environ["RANK"])', "self.rank").replace('os.environ.get("STORE")', _STORE)
    options = {key: value for key, value in case.config.items() if key != "freezing"}
    lines = [
        *['@unittest.skipIf(not torch.cuda.is_available(), "needs a GPU")'] * is_gpu(torch_device(case.device)),
        f"@config.patch(fx_graph_cache=False{', freezing=True' * freezing})",
        f"def {name}(self):",
        textwrap.indent("\n".join([*[f"options = {options!r}"] * bool(options), body, *_firing(expected)]), INDENT),
    ]
    return textwrap.indent("\n".join(lines), INDENT) + "\n"


def _firing(expected: Expected) -> list[str]:
    if expected.fires is None:
        return []
    sign = f"self.count({expected.sign!r})" if "." in expected.sign else f'counters["inductor"][{expected.sign!r}]'
    return [f"self.assertEqual({sign}, {expected.count})  # the pass {'fires' if expected.fires else 'does not fire'}"]


def _identifier(text: str) -> str:
    return re.sub(r"\W+", "_", text, flags=re.ASCII)
