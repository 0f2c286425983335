"""Passes as plain data: those that the installed torch has, and those that users bring."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from fuzzer.model import modules
from fuzzer.model.case import Case
from fuzzer.model.collectives import USUAL_RANKS
from fuzzer.model.decisions import STAGES
from fuzzer.model.errors import InputError, unknown
from fuzzer.model.events import Source
from fuzzer.model.thresholds import thresholds_of
from fuzzer.model.vocabulary import FAKE_CUDA, OPTION_GROUPS

ADDMM_ACTIVATION = "addmm_activation"
# What Inductor does after lowering. These change no FX graph, and so have no events.
VERTICAL_FUSION, HORIZONTAL_FUSION = "vertical_fusion", "horizontal_fusion"
TEMPLATE, TEMPLATE_EPILOGUE, TEMPLATE_PROLOGUE = "kernel_template", "template_epilogue", "template_prologue"
KERNEL_PASSES = frozenset({VERTICAL_FUSION, HORIZONTAL_FUSION, TEMPLATE, TEMPLATE_EPILOGUE, TEMPLATE_PROLOGUE})
BELOW_THE_PASSES = KERNEL_PASSES | set(STAGES)
_BUILT_IN = Path(__file__).resolve().parents[1] / "torch_internals" / "addmm_activation.py"


class Stage(StrEnum):
    """Where in Inductor a pass runs. Each value is also a place for a custom pass."""

    PRE_GRAD = "pre_grad"
    JOINT = "joint"
    POST_GRAD_PRE = "post_grad_pre"
    POST_GRAD_POST = "post_grad_post"

    @property
    def hook(self) -> str:
        """The Inductor setting that installs a custom pass here."""
        return {
            Stage.PRE_GRAD: "pre_grad_custom_pass",
            Stage.JOINT: "joint_custom_post_pass",
            Stage.POST_GRAD_PRE: "post_grad_custom_pre_pass",
            Stage.POST_GRAD_POST: "post_grad_custom_post_pass",
        }[self]


@dataclass(frozen=True)
class CustomPass:
    """A pass from outside torch. It carries its file's text, so a worker needs no shared filesystem.

    One with a `module` is imported by that name, so a worker needs its package. One without an `attribute` is no pass:
    its file is loaded for the operators that it defines. `origin` has the code of a pass whose file only rebuilds it.
    """

    name: str
    stage: Stage
    path: str
    source: str = field(repr=False)
    attribute: str
    module: str = ""
    origin: "CustomPass | None" = None

    @property
    def code(self) -> "CustomPass":
        return self.origin or self

    @property
    def is_built_in(self) -> bool:
        """Then it is no user's source, and a script imports it by its public name."""
        return (self.path, self.attribute) == (str(_BUILT_IN), "AddmmActivation")

    @property
    def is_distributed(self) -> bool:
        return bool(re.search(r"\btorch\.distributed\b|\bimport distributed\b|c10d", self.code.source))

    @property
    def joins_a_group(self) -> bool:
        return "init_process_group" in self.code.source

    @property
    def home(self) -> Path:
        """The folder from which its imports start."""
        path = Path(self.path)
        return path.parents[self.module.count(".") + (path.stem == "__init__") if self.module else 0]

    @property
    def definition(self) -> Source:
        code = self.code
        found = re.search(rf"^(def |class )?{code.attribute}\b", code.source, re.MULTILINE)
        return Source(code.path, code.attribute, 1 + code.source.count("\n", 0, found.start() if found else 0))

    @classmethod
    def parse(cls, spec: str, folder: Path = Path()) -> "CustomPass":
        """From `FILE.py:NAME[@STAGE]` or `package.module:NAME[@STAGE]`."""
        match = re.fullmatch(r"(.+):([A-Za-z_]\w*)(?:@(.*))?", spec, re.DOTALL)
        if not match:
            raise InputError(
                f"a custom pass is written FILE.py:NAME[@STAGE] or package.module:NAME[@STAGE], not {spec!r}"
            )
        file, name, stage = match.groups(Stage.POST_GRAD_PRE.value)
        if stage not in set(Stage):
            raise unknown("stage", stage, [known.value for known in Stage])
        if not modules.is_module_name(file, folder):
            return cls.from_file(folder / file, name, Stage(stage))
        path = modules.file_of(file, folder).absolute()  # not resolved: a link may lead out of the package
        return replace(cls.from_file(path, name, Stage(stage)), path=str(path), module=file)

    @classmethod
    def from_file(cls, path: Path, attribute: str, stage: Stage, name: str | None = None) -> "CustomPass":
        try:
            source = path.read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise InputError(f"{path}: cannot read the custom pass: {getattr(error, 'strerror', error)}") from None
        path = path.resolve()
        return cls(name or attribute, stage, str(path), source, attribute, modules.name_if_relative(path, source))


@dataclass(frozen=True)
class PassForm:
    """A custom pass, with how its name becomes something that Inductor can call.

    One that `is_adapted` takes a module, is a matcher, or returns a new graph.
    Unless it `is_installed`, a case needs only the operators that its file defines.
    """

    custom: CustomPass
    is_class: bool = False
    wants_inference: bool = False
    is_adapted: bool = False
    is_installed: bool = True


@dataclass(frozen=True)
class PassSurvey:
    """What a pass tells of the graphs that it wants: its patterns that a case can spell, and what its code names.

    The empty pattern stands for the `operators`, whose names are without namespace or overload.
    """

    patterns: tuple[str, ...] = ()
    numbers: tuple[int, ...] = ()
    operators: frozenset[str] = frozenset()


# The file and first line of each function that a rewrite may run.
PassCode = frozenset[tuple[str, int]]


def built_in_passes() -> tuple[CustomPass, ...]:
    return (CustomPass.from_file(_BUILT_IN, "AddmmActivation", Stage.POST_GRAD_PRE, name=ADDMM_ACTIVATION),)


@dataclass(frozen=True)
class Target:
    """A pass. `switch` is the config that turns it on, and is empty if it is on by default or if that is not known.

    A `helper` only normalizes a graph for other passes, and a `general` one tidies nearly any graph, so their changes
    make a case count as rewritten only if they are named or aimed at. A `stage` runs the passes, and stands for any
    that has no hook. `unavailable` says why it cannot run at all, and `out_of_reach` why only a user's own graph can
    make it fire. `unreached` is the likely reason if a pass that may be named does not fire.
    A custom pass that needs a process group has the numbers of `ranks` that it can work with.
    """

    name: str
    pre_grad: bool
    switch: dict[str, Any] = field(default_factory=dict)
    gpu_only: bool = False
    cpu_only: bool = False
    prefers_gpu: bool = False
    picks_kernels: bool = False
    is_pattern: bool = False
    compile_only: bool = False
    helper: bool = False
    general: bool = False
    stage: bool = False
    always_on: bool = False
    batch: bool = False
    extra: bool = False
    unavailable: str | None = None
    out_of_reach: str | None = None
    thresholds: tuple[int, ...] = ()
    patterns: tuple[str, ...] = ()
    unreached: str = ""
    off_switches: tuple[str, ...] = ()  # settings that are on by default, and without which it may not run
    source: Source | None = None
    ranks: tuple[int, ...] = ()

    @property
    def counts(self) -> bool:
        return not (self.helper or self.general)

    def shares_of(self, devices: Iterable[str]) -> dict[str, float]:
        """How its cases are divided. Unless it asks for a GPU, a pretended one adds little and confirms nothing."""
        pretended = 2.0 if self.prefers_gpu or self.name in BELOW_THE_PASSES else 0.08
        weights = {device: pretended if device == FAKE_CUDA else 1.0 for device in devices}
        return {device: weight / sum(weights.values()) for device, weight in weights.items()}

    def runs_on(self, device: str) -> bool:
        if self.unavailable or (device == FAKE_CUDA and (self.picks_kernels or "freezing" in self.switch)):
            return False
        return not (self.gpu_only if device == "cpu" else self.cpu_only)

    @property
    def needs_a_gpu(self) -> bool:
        return self.runs_on("cuda") and not (self.runs_on("cpu") or self.runs_on(FAKE_CUDA))

    def enabled_in(self, case: Case) -> bool:
        if self.extra:
            return self.name in case.extra_passes
        return self.runs_on(case.device) and all(
            self.name in case.config.get(key, ()) if key in OPTION_GROUPS else case.config.get(key) == value
            for key, value in self.switch.items()
        )


@dataclass(frozen=True)
class Catalog:
    """What one installation of torch, on one machine, offers."""

    torch: str
    python: str
    targets: dict[str, Target]
    settings: frozenset[str]
    gpus: tuple[str, ...]
    cpu: str
    home: str = ""  # the folder that holds the package
    flags: dict[str, bool] = field(default_factory=dict)  # the settings that are on or off, with their defaults
    no_interpreter: str = ""  # why `fake-cuda` cannot run kernels
    lent: dict[str, Target] = field(default_factory=dict)  # the patterns that custom passes have added to torch's
    groups: dict[str, int] = field(default_factory=dict)  # the size of the group that a custom pass's file sets up

    def with_extra(self, passes: Iterable[CustomPass]) -> "Catalog":
        extra = {
            p.name: Target(
                p.name,
                p.stage is Stage.PRE_GRAD and lent.pre_grad,
                lent.switch,
                extra=True,
                source=p.definition,
                thresholds=thresholds_of(p.code.source, p.code.attribute),
                ranks=(size,) if (size := self.groups.get(p.name)) else USUAL_RANKS if p.is_distributed else (),
            )
            for p in passes
            if p.attribute
            for lent in [self.lent.get(p.name, Target(p.name, True))]
        }
        return Catalog(**{**vars(self), "targets": self.targets | extra})

    def require_device(self, device: str) -> None:
        if not self.has_device(device):
            have = f"{len(self.gpus)} GPU(s)" if self.gpus else f"no GPU; {FAKE_CUDA} stands in for one"
            raise InputError(f"device {device!r} is absent: torch {self.torch} sees {have}")

    def has_device(self, device: str) -> bool:
        return not device.startswith("cuda") or int(device.partition(":")[2] or 0) < len(self.gpus)

    def runs_kernels(self, device: str) -> bool:
        return device != FAKE_CUDA or not self.no_interpreter

    def confirming_device(self, device: str) -> str | None:
        """Where plain torch.compile can try a case for `device`."""
        return device if device != FAKE_CUDA else "cuda" if self.gpus else None

    def hardware(self, device: str) -> str:
        if device.startswith("cuda") and self.has_device(device):
            return self.gpus[int(device.partition(":")[2] or 0)]
        return self.cpu
