"""The names that a case may use for dtypes, devices, constants, scopes and config."""

import re
from collections.abc import Iterable
from typing import Any

from fuzzer.model.errors import InputError, unknown

FLOATS = ("float32", "float16", "bfloat16", "float64")
HALVES = ("float16", "bfloat16")
ITEM_BYTES = {
    "float32": 4, "float16": 2, "bfloat16": 2, "float64": 8,
    "bool": 1, "uint8": 1, "int8": 1, "int16": 2, "int32": 4, "int64": 8,
    "uint16": 2, "uint32": 4, "uint64": 8,
    "complex64": 8, "complex128": 16, "float8_e4m3fn": 1, "float8_e5m2": 1,
}  # fmt: skip
_DTYPE_ALIASES = {
    "fp32": "float32", "f32": "float32", "float": "float32",
    "fp16": "float16", "f16": "float16", "half": "float16",
    "bf16": "bfloat16", "fp64": "float64", "f64": "float64", "double": "float64",
    "long": "int64", "int": "int32", "short": "int16",
}  # fmt: skip
NON_FINITE = ("nan", "inf", "-inf")
TORCH_CONSTANTS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d", "strided")
CONSTANTS = (*NON_FINITE, *TORCH_CONSTANTS, "...", "device")
SCOPES = ("no_grad", "enable_grad", "autocast:off", *(f"autocast:{dtype}" for dtype in HALVES))
FAKE_CUDA = "fake-cuda"
OPTION_GROUPS = ("pre_grad_fusion_options", "post_grad_fusion_options")
TEMPLATE_CONFIGS = "test_configs.max_mm_configs"  # how many block sizes of a template compete

# Settings that write files, start programs or reach the network. A case file must be safe to open.
_UNSAFE_CONFIG = re.compile(
    r"^(trace|aot_inductor|aot_inductor_mode|rocm|cuda|cutlass|halide)\.|^test_configs\.(?!max_mm_configs$)|"
    r"debug|dump|(^|[._])(dir|path|file|log|save|store|cxx|profile|profiler)($|_)|"
    r"cache|remote|compile_threads|worker|subproc|custom"
)
_WORDS = re.compile(r"[A-Za-z0-9_,-]*")
_TEXT_CONFIG = re.compile(r"backends?$|search_space$|_mode$|^bucket_\w+_fx$|^pre_grad_pass_timing$")


def dtype_name(text: str) -> str:
    """The canonical name of a dtype, from any usual spelling."""
    name = text.strip().lower().removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if name not in ITEM_BYTES:
        raise unknown("dtype", text, ITEM_BYTES)
    return name


def is_narrowed(dtypes: Iterable[str]) -> bool:
    """Whether a run is held to some of the floats. It then has no integers but its indices."""
    return set(dtypes) != set(FLOATS)


def device_name(text: str) -> str:
    if not re.fullmatch(r"cpu|fake-cuda|cuda(:[0-9]{1,3})?", text):
        raise unknown("device", text, ("cpu", "cuda", "cuda:0", FAKE_CUDA))
    return text


def is_gpu(device: str) -> bool:
    return device.startswith("cuda")


def device_kind(device: str) -> str:
    """`cpu` or `cuda`: whose passes a case for `device` meets."""
    return "cpu" if device == "cpu" else "cuda"


def is_real(device: str) -> bool:
    """`fake-cuda` only labels CPU tensors, and has its kernels interpreted."""
    return device != FAKE_CUDA


def torch_device(device: str) -> str:
    """The device that torch is told, and that a script for a case names."""
    return "cuda" if device == FAKE_CUDA else device


def real_device(device: str) -> str:
    """Where the tensors of a case for `device` really live."""
    return "cpu" if device == FAKE_CUDA else device


def is_safe_setting(key: str, value: Any) -> bool:
    if not re.fullmatch(r"\w+(\.\w+)*", key, re.ASCII) or _UNSAFE_CONFIG.search(key):
        return False
    return _is_plain(value, words=key in OPTION_GROUPS or bool(_TEXT_CONFIG.search(key)))


def check_config(config: dict[str, Any]) -> None:
    for key, value in config.items():
        if not is_safe_setting(key, value):
            raise InputError(f"config {key!r} is not allowed in a case: it could run code or touch files")
        if key in OPTION_GROUPS and not (isinstance(value, dict) and all(isinstance(v, dict) for v in value.values())):
            raise InputError(f"config {key!r} must map each pass name to an object of options")


def _is_plain(value: Any, words: bool) -> bool:
    if isinstance(value, dict):
        return all(isinstance(k, str) and _WORDS.fullmatch(k) and _is_plain(v, words) for k, v in value.items())
    if isinstance(value, list | tuple):
        return all(_is_plain(item, words) for item in value)
    if isinstance(value, str):
        return words and bool(_WORDS.fullmatch(value))
    return value is None or isinstance(value, bool | int | float)
