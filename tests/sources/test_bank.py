"""The shipped cases that lead to each function below the graph passes."""

import ast
from random import Random

from fuzzer.diff.leads import named_like, nearest_known
from fuzzer.model import files
from fuzzer.model.events import jumps_in
from fuzzer.sources import bank
from fuzzer.sources.generator import BANK, Selection
from fuzzer.sources.mixer import Mixer
from tests.cases import relu_of_addmm

HELPERS = """
def pack(x): ...
def scan(x): return pack(x)
class Kernel:
    def write(self): return self.part()
    def part(self): return scan(1)
"""


def test_every_case_is_well_formed_and_this_torch_runs_nearly_all(runner):
    cases = bank.shipped().cases
    assert all(files.checked(case) == case for case in cases)
    assert {place for places in bank.shipped().uses.values() for place in places} == set(range(len(cases)))
    assert sum(bool(runner.describe(case)) for case in Random(0).sample(cases, 100)) >= 95


def test_a_bank_is_read_as_it_was_written(tmp_path):
    written = bank.Bank(bank.FORMAT, "2.13.0", [relu_of_addmm(), relu_of_addmm(alpha=2)], {"a": [1, 0], "b": [1]})
    written.write(tmp_path / "bank.json")
    assert bank.Bank.read(tmp_path / "bank.json") == written
    assert written.leading_to(["a", "b", "unknown"]) == written.cases[::-1]


def test_a_function_that_the_bank_lacks_is_found_by_its_nearest_caller():
    functions = list(bank.functions_of(ast.parse(HELPERS)))
    assert nearest_known({"pack"}, functions, {"pack", "scan"}) == {"pack"}
    assert nearest_known({"pack"}, functions, {"scan", "Kernel.part"}) == {"scan"}
    assert nearest_known({"pack"}, functions, {"Kernel.write"}) == {"Kernel.write"}
    assert nearest_known({"pack"}, functions, {"other"}) == set()


def test_a_feature_that_a_condition_names_leads_to_the_case_that_has_it():
    uses = {"Node.is_split_scan": [0], "SplitScanKernel.scan": [7], "SplitScanKernel.grid": [7], "get_size": [3]}
    assert [uses[name] for name in named_like({"splitscan", "getsize", "unknown"}, uses)] == [[7]]


def test_the_first_cases_for_a_function_run_it(runner):
    file = "torch/_inductor/lowering.py"
    with open(f"{runner.catalog.home}/{file}", encoding="utf-8") as source:
        function = dict(bank.functions_of(ast.parse(source.read())))["slice_scatter"]
    made = Mixer(runner, Selection(passes=("lowering",)), functions=["slice_scatter"]).case(0, 0)
    jumps = jumps_in(file, runner.rehearse(made.case, launches=False, scouts=True).branches)
    assert made.source == BANK
    assert any(function.lineno < line <= function.end_lineno for _, line in jumps)


def test_a_run_for_a_graph_pass_or_one_dtype_takes_nothing_from_it(runner):
    for selection in (Selection(passes=("addmm",)), Selection(dtypes=("float16",)), Selection(generates_code=False)):
        assert BANK not in Mixer(runner, selection)._stock.shares
    assert BANK in Mixer(runner, Selection())._stock.shares
