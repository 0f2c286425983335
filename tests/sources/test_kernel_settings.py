from collections import Counter

from msgspec.structs import replace

from fuzzer.model import files
from fuzzer.sources.kernel_settings import for_compiling
from tests.cases import relu_of_addmm


def compiled(runner, case, count=600):
    return [for_compiling(replace(case, seed=seed), runner.catalog.settings) for seed in range(count)]


def test_a_gpu_gets_varied_fusion_templates_and_cuda_graphs_in_cases_that_can_be_stored(runner):
    cases = compiled(runner, replace(relu_of_addmm(), device="cuda"))
    counts = Counter(key for case in cases for key in case.config)
    assert all(0 < counts[key] < 120 for key in ("aggressive_fusion", "max_autotune_gemm", "triton.cudagraphs"))
    assert all(len(case.later_calls) == 2 * ("triton.cudagraphs" in case.config) for case in cases)
    assert all(files.checked(case) == case for case in cases)


def test_most_cases_on_the_cpu_keep_the_default_config(runner):
    cases = compiled(runner, relu_of_addmm())
    assert 0.75 < sum(not case.config for case in cases) / len(cases) < 0.95
    assert 30 < sum("cpp.threads" in case.config for case in cases) < 90
    assert not any(key.startswith("triton.") for case in cases for key in case.config)


def test_own_settings_stay_and_those_that_torch_lacks_are_not_added(runner):
    case = replace(relu_of_addmm(), device="cuda", config={"max_fusion_size": 7})
    assert {other.config["max_fusion_size"] for other in compiled(runner, case)} == {7}
    assert all(for_compiling(replace(case, seed=seed), ()).config == case.config for seed in range(100))


def test_no_template_is_forced_on_a_product_that_has_none(runner):
    cases = compiled(runner, replace(relu_of_addmm("float64"), device="cuda"))
    assert {case.config.get("max_autotune_gemm_backends") for case in cases} == {None, "ATEN"}
