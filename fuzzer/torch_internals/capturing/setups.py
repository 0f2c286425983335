"""Reads how a user's program has set the compiler up."""

import sys
import traceback
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch._functorch import config as functorch_config
from torch._inductor import config, pattern_matcher

from fuzzer.model.passes import Stage

HOOKS = {stage.hook: stage for stage in Stage} | {"joint_custom_pre_pass": Stage.JOINT}

# The matchers in which code from outside torch has registered a pattern.
_extended: list[Any] = []


@dataclass(frozen=True)
class Setup:
    """Inductor's `settings` that differ from the defaults, and the names of the `others` that were changed."""

    settings: dict[str, Any]
    others: tuple[str, ...]


def current(arguments: Mapping[str, Any] | None = None) -> Setup:
    """With the `arguments` that `compile_fx` was given, by name."""
    arguments = arguments or {}
    with warnings.catch_warnings(action="ignore"), config.patch(arguments.get("config_patches") or {}):
        settings = _changes(config)
        others = [f"torch._functorch.config.{key}" for key in _changes(functorch_config)]
    changed = {
        "torch.set_default_dtype": torch.get_default_dtype() is not torch.float32,
        "torch.use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "torch.backends.mkldnn.enabled": not torch.backends.mkldnn.enabled,
        "its own inner_compile": arguments.get("inner_compile") is not None,
        "its own decompositions": arguments.get("decompositions") is not None,
        "the patterns that it added to torch's own passes": bool(_extended)
        and any(matcher is own for own in _matchers_of_torch() for matcher in _extended),
    }
    return Setup(settings, (*others, *(name for name, is_changed in changed.items() if is_changed)))


def _changes(module: Any) -> dict[str, Any]:
    entries = ((key, entry) for key, entry in module._config.items() if getattr(entry, "alias", None) is None)
    return {key: value for key, entry in entries if (value := getattr(module, key)) != entry.default}


def note_registrations() -> None:
    register = pattern_matcher.PatternEntry.register

    def noting(entry: Any, pass_dicts: Any, *args: Any, **kwargs: Any) -> None:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        caller = next(name for name in modules if name not in (__name__, pattern_matcher.__name__, "contextlib"))
        if not caller.startswith("torch."):
            _extended.append(pass_dicts)
        register(entry, pass_dicts, *args, **kwargs)

    pattern_matcher.PatternEntry.register = noting


def _matchers_of_torch() -> Iterator[Any]:
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("torch._inductor.fx_passes.") else ():
            members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else (value,)
            yield from (member for member in members if isinstance(member, pattern_matcher.PatternMatcherPass))
