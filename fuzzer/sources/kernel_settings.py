"""The settings with which a case is taken to the compile level. They are a part of it, so they shrink with it."""

from collections.abc import Collection
from random import Random
from typing import Any

from msgspec.structs import replace

from fuzzer.model.case import Case
from fuzzer.model.operators import may_draw, name_of
from fuzzer.model.traits import dtypes_of
from fuzzer.model.vocabulary import TEMPLATE_CONFIGS, device_kind, is_gpu, is_real

VARIED_ON_CPU, VARIED_ON_GPU, TEMPLATED, GRAPHED, MIXED_ORDER, THREADED = 0.12, 0.35, 0.12, 0.06, 0.6, 0.1
WRAPPED_IN_CPP = 0.01  # such a case takes as long as five others
# A worker has one thread. Users have several, and tensors that are large enough for them.
_THREADS = {"cpp.threads": 2, "cpp.min_chunk_size": 1}
_ANYWHERE: tuple[dict[str, Any], ...] = (
    {"aggressive_fusion": True},
    {"max_fusion_size": 2},
    {"score_fusion_memory_threshold": 0},
    {"loop_ordering_after_fusion": False},
    {"realize_reads_threshold": 1, "realize_opcount_threshold": 2},
    {"unroll_reductions_threshold": 1},
    {"unroll_reductions_threshold": 32},
    {"force_pointwise_cat": True},
    {"inplace_buffers": False},
    {"reorder_for_peak_memory": False},
    {"memory_planning": True},
    {"expand_dimension_for_pointwise_nodes": True},
    {"force_layout_optimization": True},
    {"compute_all_bounds": True},
)
# Some lower a gate that only large tensors pass.
_ON_CPU: tuple[dict[str, Any], ...] = (
    {"cpp.enable_tiling_heuristics": False},
    {"cpp.dynamic_threads": True, "cpp.min_chunk_size": 1},
    {"cpp.fallback_scatter_reduce_sum": False, **_THREADS},
    {"cpp.enable_loop_tail_vec": False},
    {"cpp.use_two_step_variance_threshold": 1},
    {"disable_padding_cpu": False, "padding_stride_threshold": 4},
)
_ON_GPU: tuple[dict[str, Any], ...] = (
    {"combo_kernels": True},
    {"padding_stride_threshold": 4},
    {"padding_stride_threshold": 4, "pad_dynamic_shapes": True},
    {"split_reductions": False},
    {"triton.split_reductions_as_grid": True},
    {"triton.use_two_step_variance_threshold": 1},
    {"triton.persistent_reductions": False},
    {"triton.cooperative_reductions": True},
    {"triton.decompose_sort_ops": True},
    {"triton.prefer_nd_tiling": True, "triton.max_tiles": 3},
    {"triton.prefer_nd_tiling": True, "triton.tile_reductions": True},
    {"triton.use_block_ptr": True},
    {"triton.coalesce_tiling_analysis": False},
    {"emulate_precision_casts": True},
)
VARIATIONS = (_THREADS, *_ANYWHERE, *_ON_CPU, *_ON_GPU)
# Choosing among kernels by timing them takes most of a compilation, holds up the GPU, and makes verdicts vary.
UNTIMED = dict.fromkeys(
    ("triton.autotune_pointwise", "dynamic_scale_rblock", "benchmark_epilogue_fusion", "shape_padding"), False
)


def for_compiling(case: Case, known: Collection[str]) -> Case:
    """Its seed decides. `known` are the settings that this torch has, and the case's own come first."""
    choice, gpu = Random(case.seed), device_kind(case.device) == "cuda"
    added: dict[str, Any] = {}
    if choice.random() < (VARIED_ON_GPU if gpu else VARIED_ON_CPU):
        for settings in choice.sample(_ANYWHERE + (_ON_GPU if gpu else _ON_CPU), choice.randint(1, 2)):
            added |= settings
    if not gpu and choice.random() < THREADED:
        added |= _THREADS
    added |= _templates(case, choice) if gpu else _cpp_templates(case)
    if gpu:
        added |= UNTIMED
        if _may_sum_both_ways(case) and choice.random() < MIXED_ORDER:
            added["triton.mix_order_reduction_non_strict_mode"] = True
        if _may_reduce_blocks(case):
            added["triton.nested_reduction"] = True
        if case.config.get("force_shape_pad"):
            del added["shape_padding"]
        may_be_graphed = is_gpu(case.device) and not (case.later_calls or any(map(may_draw, case.nodes)))
        if choice.random() < GRAPHED and may_be_graphed:
            case, added = _called_thrice(case), added | {"triton.cudagraphs": True}
    if is_real(case.device) and choice.random() < WRAPPED_IN_CPP and "triton.cudagraphs" not in added:
        added["cpp_wrapper"] = True
    return replace(case, config={key: value for key, value in added.items() if key in known} | case.config)


def _may_sum_both_ways(case: Case) -> bool:
    """Over rows and over columns, as backward does for a weight. Large tensors get one kernel for the two."""
    sums = sum(name_of(node).endswith(("sum", "mean", "norm", "prod")) for node in case.nodes)
    return sums + case.training > 1


def _may_reduce_blocks(case: Case) -> bool:
    """Fusing that with a reduction over whole rows is the default only in later releases."""
    return any(name_of(node) == "unflatten" for node in case.nodes)


def _templates(case: Case, choice: Random) -> dict[str, Any]:
    """With no rival, a template is sure to be used."""
    multiplies = any(name_of(node).endswith(("mm", "matmul", "linear")) for node in case.nodes)
    if not (case.config.get("max_autotune_gemm") or (multiplies and choice.random() < TEMPLATED)):
        return {}
    backend = "TRITON" if _fits_a_template(case) else "ATEN"
    return {"max_autotune_gemm": True, "max_autotune_gemm_backends": backend, TEMPLATE_CONFIGS: 1}


def _cpp_templates(case: Case) -> dict[str, Any]:
    """They need constant weights, so only a case that is made for them has any."""
    if not (case.config.get("freezing") and case.config.keys() & {"max_autotune", "max_autotune_gemm"}):
        return {}
    return {"max_autotune_gemm_backends": "CPP" if _fits_a_template(case) else "ATEN"}


def _fits_a_template(case: Case) -> bool:
    """There is none for float64 or for empty products."""
    return "float64" not in dtypes_of(case) and all(0 not in spec.layout.shape for spec in case.inputs)


def _called_thrice(case: Case) -> Case:
    """The first call warms up, the second records, and the third replays. Its offsets give it other data."""
    movable = (spec for spec in case.inputs if not (spec.parameter or spec.base or spec.data.captured))
    moved = {spec.name: replace(spec.layout, offset=spec.layout.offset + 16) for spec in movable}
    return replace(case, later_calls=({}, moved))
