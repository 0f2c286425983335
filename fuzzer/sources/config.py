"""Which passes a case switches on, and with which options."""

from collections.abc import Sequence
from typing import Any

from fuzzer.model.passes import Catalog, Target
from fuzzer.model.vocabulary import OPTION_GROUPS, is_gpu
from fuzzer.sources.builder import Builder

_GROUP_OPTIONS: dict[str, tuple[Any, ...]] = {
    "max_fuse_set_size": (5, 6, 8),
    "max_fuse_search_depth": (1, 2, 10),
    "fuse_nodes_with_same_parent": (True,),
    "fuse_nodes_with_same_users": (True,),
    "shape_broadcast_batch_linear": (True,),
}
_THRESHOLD_READERS = ("_to_", "_out_of_", "split_cat_aten")


def draw_config(b: Builder, catalog: Catalog, aims: Sequence[Target], companions: Sequence[Target]) -> dict[str, Any]:
    """The config for `aims`, sometimes together with some or all of `companions`."""
    chosen = list(aims)
    optional = [target for target in companions if target.switch.keys() & OPTION_GROUPS and not target.helper]
    # Passes of the aim's own stage are likeliest to meet its output, and keep a pre-grad case cheap.
    if aims and not b.detail.chance(0.15):
        optional = [target for target in optional if target.pre_grad == aims[0].pre_grad]
    if optional and b.detail.chance(0.2):
        chosen += optional if b.detail.chance(0.25) else [b.detail.pick(optional) for _ in range(3)]
        chosen = b.detail.shuffled(chosen)
    config: dict[str, Any] = {}
    for target in chosen:
        for key, value in target.switch.items():
            if key not in OPTION_GROUPS:
                config[key] = value
                continue
            group = config.setdefault(key, {})
            if not target.batch and not b.odd(0.04):
                helpers = (t for t in catalog.targets.values() if t.helper and key in t.switch)
                config[key] = group = {**{helper.name: {} for helper in helpers}, **group}
            group[target.name] = {**value[target.name], **_options(b, target)}
    return config | _settings(b, catalog, aims)


def _options(b: Builder, target: Target) -> dict[str, Any]:
    if target.name == "decompose_mm_pass" and b.odd(0.15):
        return {"skip_dynamic_shape_dim_check": True}
    if not target.batch:
        reads = any(part in target.name for part in _THRESHOLD_READERS)
        return {key: value for key, value in b.options.items() if key == "threshold_to_cat" and reads}
    options = {key: value for key, value in b.options.items() if key == "min_fuse_set_size"}
    if b.odd(0.15):
        key = b.detail.pick(list(_GROUP_OPTIONS))
        options[key] = b.detail.pick(_GROUP_OPTIONS[key])
    if target.name == "batch_linear_post_grad" and b.detail.chance(0.6):
        options["shape_broadcast_batch_linear"] = True  # without it, linears with a 1D bias are left alone
    return options


def _settings(b: Builder, catalog: Catalog, aims: Sequence[Target]) -> dict[str, Any]:
    names = {target.name for target in aims}
    settings: dict[str, Any] = {}
    if "unfuse_bias_add_to_pointwise" in names and b.dtype in ("float16", "bfloat16") and b.detail.chance(0.8):
        settings["keep_addmm_fused_for_half_dtypes"] = False
    if names & {"concat_linear", "binary_folding"} and b.setting.device == "cpu" and b.detail.chance(0.6):
        settings["cpp.weight_prepack"] = False  # packed linears no longer match the other freezing patterns
    if "chunk" in names:  # it waits for a million elements
        settings |= {"auto_chunker.output_size_threshold": 0, "auto_chunker.amplify_ratio_threshold": 1}
        settings["auto_chunker.num_chunk"] = b.detail.pick((2, 4, 3))
    if "mm_plus_mm" in names:
        triton = is_gpu(b.setting.device) and b.detail.chance(0.5)
        settings["max_autotune_gemm_backends"] = "ATEN,TRITON" if triton else "ATEN"
    return {key: value for key, value in settings.items() if key in catalog.settings}
