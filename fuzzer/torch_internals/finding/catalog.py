"""Reads from the installed torch which passes and settings it has."""

import dataclasses
import importlib
import importlib.util
import platform
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from fuzzer.model.errors import InputError
from fuzzer.model.passes import Catalog, Target

OLDEST_TORCH = (2, 11)
_NEEDED = {
    "torch._inductor.compile_fx": ("compile_fx", "_recursive_post_grad_passes", "_recursive_joint_graph_passes"),
    "torch._inductor.fx_passes.group_batch_fusion": ("PRE_GRAD_FUSIONS", "apply_group_batch_fusion"),
    "torch._inductor.fx_passes.split_cat": ("PRE_GRAD_PATTERNS", "POST_GRAD_PATTERNS"),
    "torch._inductor.pattern_matcher": ("PatternMatcherPass", "LoweringPatternEntry"),
}
_LARGE_TENSOR_BYTES = 16 << 20
_HELPERS = ("normalization_pass", "normalization_aten_pass")
_PERMUTE = ("linear_permute_fusion", "permute_linear_fusion", "permute_matmul_fusion")
_TIDYING = re.compile(r"pointless_(view|convert|permute)|unnecessary_")
# Why no generated case makes a pass fire.
_UNREACHED = {
    "bucket_fsdp|decomp_comms|overlap|spmd": "it needs a training step on several ranks",
    "low_contention|current_device": "it needs several GPUs",
    "^remove_identity|^fuse_conv_bn|bn_eval_graph_transform$": "it needs a call of a module, which Dynamo inlines",
    "pre_dispatch": "it runs only on exported graphs",
    "profiler": "it needs a profiler's marker in the graph",
    "^qconv_binary|woq_int4": "it needs weights that a quantizer's own pass has packed",
    "functionalized_dtype": "it changes only the notes on a node",
    "constructors_to|iota_device": "it needs CPU tensors beside a real GPU's",
    "offset_creation": "it needs random numbers on a real GPU",
    "duplicate_packed": "it needs a weight that a frozen model packs twice",
    "^mark_mixed": "it only marks nodes for binary_folding",
}
_ABOUT_PRODUCTS_OR_JOINS = re.compile(r"(^|_)(add|b|badd)?mm($|_)|bias|(^|_)cat(_|$)|split")


def require_supported_torch() -> None:
    version = tuple(int(part) for part in re.findall(r"\d+", torch.__version__)[:2])
    if version < OLDEST_TORCH:
        raise InputError(f"torch {torch.__version__} is unsupported: fusefuzz needs torch 2.11 or newer")
    for module, names in _NEEDED.items():
        try:
            loaded = importlib.import_module(module)
        except ImportError as error:
            raise InputError(f"torch {torch.__version__} is unsupported: cannot import {module}: {error}") from None
        for name in names:
            if not hasattr(loaded, name):
                raise InputError(f"torch {torch.__version__} is unsupported: it lacks {module}.{name}")


def read_catalog() -> Catalog:
    from torch._inductor import config

    from fuzzer.torch_internals.finding import registrations

    settings = frozenset(config._config)
    found = {target.name: target for target in _found_targets()}
    lent = {name: found.pop(name) for name in registrations.owners & found.keys()}
    aimed_at = (*_optional_targets(), *_default_targets(), *_configured_targets())
    targets = {
        t.name: dataclasses.replace(
            t, source=own.source, patterns=own.patterns, is_pattern=own.is_pattern, off_switches=own.off_switches
        )
        for t in aimed_at
        for own in [found.get(t.name, t)]
    }
    targets |= {name: target for name, target in found.items() if name not in targets}
    return Catalog(
        torch=str(torch.__version__),
        python=platform.python_version(),
        targets={name: target for name, target in targets.items() if settings.issuperset(target.switch)},
        settings=settings,
        gpus=tuple(torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())),
        cpu=_cpu_model(),
        lent=lent,
        home=str(Path(torch.__file__).parents[1]),
        flags={key: entry.default for key, entry in config._config.items() if isinstance(entry.default, bool)},
        no_interpreter="" if importlib.util.find_spec("triton") else "Triton is not installed (`pip install triton`)",
    )


def _found_targets() -> Iterator[Target]:
    """Everything that the hooks can name."""
    from fuzzer.torch_internals.finding import registry, switches
    from fuzzer.torch_internals.finding.code_lines import definition_of
    from fuzzer.torch_internals.hooking import kernel_hooks
    from fuzzer.torch_internals.stages import decisions

    def target(name: str, early: bool, function: Any, guard: Any = None, **fields: Any) -> Target:
        line = definition_of(function)
        unreached = next((reason for names, reason in _UNREACHED.items() if re.search(names, name)), "")
        gates = fields.get("switch", {})
        fields |= {"switch": switches.to_set(gates), "off_switches": switches.to_unset(gates, guard, function)}
        fields |= {"unreached": unreached, "prefers_gpu": switches.asks_for_a_gpu(function, guard)}
        return Target(name, early, source=line.source if line else None, **fields)

    registry.load_patterns()
    found = registry.registry()
    for stage, early in found.stages.items():
        yield target(stage.__name__, early, stage, general=True, always_on=True, stage=True)
    for name, known in found.functions.items():
        switch = found.switches[name] | switches.in_guard(known.function)
        nature = {"always_on": known.required, "compile_only": known.needs_lowering}
        yield target(name, known.pre_grad, known.function, switch=switch, general=True, **nature)
    for name, fusion in registry.fusions().items():
        yield target(name, False, fusion.fuse)
    yield from kernel_hooks.targets()
    yield from decisions.targets()
    grouped = defaultdict(list)
    for rewrite, entry, matcher in found.entries():
        grouped[rewrite.name].append((rewrite.pattern, entry, matcher))
    for name, members in grouped.items():
        _, entry, matcher = members[-1]
        yield target(
            name,
            found.matchers[matcher],
            registry.function_of(entry, "replace_fn"),
            registry.guard_of(entry),
            switch=found.switches[matcher] | switches.in_guard(registry.guard_of(entry)),
            is_pattern=True,
            picks_kernels=name == "fuse_attention",
            general=bool(_TIDYING.match(name)),
            compile_only=all(registry.needs_lowering(entry) for _, entry, _ in members),
            patterns=tuple(dict.fromkeys(pattern for pattern, _, _ in members if pattern)),
        )


def _optional_targets() -> Iterator[Target]:
    from torch._inductor.fx_passes import group_batch_fusion, split_cat

    for early, fusions, patterns in (
        (True, group_batch_fusion.PRE_GRAD_FUSIONS, split_cat.PRE_GRAD_PATTERNS),
        (False, group_batch_fusion.POST_GRAD_FUSIONS, split_cat.POST_GRAD_PATTERNS),
    ):
        group = "pre_grad_fusion_options" if early else "post_grad_fusion_options"
        for name in fusions:
            fbgemm = name == "group_linear"
            missing = "it needs fbgemm_gpu" if fbgemm and not group_batch_fusion.has_fbgemm else None
            switch = {group: {name: {"require_fbgemm": True} if fbgemm else {}}}
            yield Target(name, early, switch, batch=True, unavailable=missing, out_of_reach=_out_of_reach(name))
        for name, matcher in patterns.items():
            missing = None if matcher.patterns else "torch registers no pattern under this name"
            yield Target(name, early, {group: {name: {}}}, helper=name in _HELPERS, unavailable=missing)


def _default_targets() -> Iterator[Target]:
    from torch._inductor.fx_passes import joint_graph, post_grad
    from torch._inductor.pattern_matcher import LoweringPatternEntry

    yield Target("sink_cat_after_pointwise", pre_grad=True)
    for module in (joint_graph, post_grad):
        for matcher in module.pass_patterns:
            for entry in (entry for entries in matcher.patterns.values() for entry in entries):
                handler = getattr(entry, "handler", None)
                if (
                    handler
                    and handler.__module__ == module.__name__
                    and _ABOUT_PRODUCTS_OR_JOINS.search(handler.__name__)
                ):
                    name = handler.__name__
                    yield Target(
                        name,
                        pre_grad=False,
                        switch={"max_autotune_gemm": True} if name == "mm_plus_mm" else {},
                        gpu_only=name.startswith("unfuse") or name == "bmm_to_mm",
                        compile_only=isinstance(entry, LoweringPatternEntry),
                        out_of_reach=_out_of_reach(name),
                    )


def _out_of_reach(name: str) -> str | None:
    from torch._inductor.fx_passes import group_batch_fusion

    floor = getattr(group_batch_fusion, "CAT_LINEAR_CAT_TRAFFIC_FLOOR_BYTES", 0)
    if name == "cat_linear" and floor > _LARGE_TENSOR_BYTES:
        return f"it needs a tensor of {floor >> 20} MiB"
    if "scaled_mm" in name:
        return "it needs a float4 product on a Blackwell GPU"
    return "it needs a Blackwell GPU and CuTe" if "quack" in name else None


def _configured_targets() -> Iterator[Target]:
    for name in _PERMUTE:
        yield Target(name, True, {"permute_fusion": True}, gpu_only=True)
    yield Target("pad_mm", False, {"force_shape_pad": True}, gpu_only=True)
    yield Target("concat_linear", False, {"freezing": True, "cpp.enable_concat_linear": True})
    yield Target("binary_folding", False, {"freezing": True, "enable_linear_binary_folding": True})
    missing = None if torch.backends.mkldnn.is_available() else "this build of torch has no oneDNN"
    yield Target("mkldnn_fusion", False, {"freezing": True}, cpu_only=True, unavailable=missing)


def _cpu_model() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()
