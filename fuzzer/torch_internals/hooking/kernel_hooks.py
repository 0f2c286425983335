"""Makes the scheduler's fusions and the templates for products into passes that can be seen and switched off."""

from collections.abc import Callable, Iterator
from typing import Any

from torch._inductor import config, scheduler, select_algorithm
from torch._inductor.graph import GraphLowering

from fuzzer.model.events import Rewrite
from fuzzer.model.passes import (
    HORIZONTAL_FUSION,
    TEMPLATE,
    TEMPLATE_EPILOGUE,
    TEMPLATE_PROLOGUE,
    VERTICAL_FUSION,
    Target,
)
from fuzzer.torch_internals.finding.code_lines import definition_of
from fuzzer.torch_internals.hooking.recording import Recording

_WITHOUT_TEMPLATES = {"max_autotune_gemm_backends": "ATEN", "max_autotune_conv_backends": "ATEN"}


def targets() -> Iterator[Target]:
    """They change nearly any graph, so a case counts as rewritten by them only if it was made for them."""
    deciding, templated = scheduler.Scheduler, {"max_autotune_gemm": True}
    for name, function, switch, off in (
        (VERTICAL_FUSION, deciding.can_fuse_vertical, {}, ()),
        (HORIZONTAL_FUSION, deciding.can_fuse, {}, ()),
        (TEMPLATE, select_algorithm.TritonTemplate.generate, templated, ()),
        (TEMPLATE_EPILOGUE, deciding.can_fuse, templated, ("epilogue_fusion",)),
        (TEMPLATE_PROLOGUE, deciding.can_fuse, templated, ("prologue_fusion",)),
    ):
        line = definition_of(function)
        yield Target(
            name,
            pre_grad=False,
            switch=dict(switch),
            gpu_only=name == TEMPLATE_PROLOGUE,
            compile_only=True,
            general=True,
            off_switches=off,
            source=line and line.source,
        )


def settings_for(recording: Recording) -> dict[str, Any]:
    """A product needs some kernel, so templates are switched off by handing it to the library."""
    return {} if recording.allows(Rewrite(TEMPLATE)) else _WITHOUT_TEMPLATES


def install(listening: Callable[[], Recording | None]) -> None:
    deciding = scheduler.Scheduler
    can_fuse, fuse, generate = deciding.can_fuse, deciding.fuse_two_nodes, deciding.codegen
    lower = GraphLowering.run

    def note(nodes: Any, *fusions: Rewrite) -> None:
        if recording := listening():
            templates = [Rewrite(TEMPLATE) for node in nodes if node.is_template()]
            recording.fired.update(dict.fromkeys((*templates, *fusions)))

    def allowed(self: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        recording = listening()
        is_allowed = recording is None or recording.allows(_fusion_of(first, second))
        return is_allowed and can_fuse(self, first, second, *args, **kwargs)

    def fused(self: Any, first: Any, second: Any, *args: Any, **kwargs: Any) -> Any:
        note((first, second), _fusion_of(first, second))
        return fuse(self, first, second, *args, **kwargs)

    def generated(self: Any) -> Any:
        note(self.nodes)
        return generate(self)

    def lowered(*args: Any) -> Any:
        """A template that raises leaves no node, so any error here may be its own."""
        try:
            return lower(*args)
        except Exception:
            may_be_used = config.max_autotune or config.max_autotune_gemm
            if may_be_used and (recording := listening()) and recording.allows(Rewrite(TEMPLATE)):
                recording.fired[Rewrite(TEMPLATE)] = None
            raise

    for owner, name, wrapper in (
        (deciding, "can_fuse", allowed),
        (deciding, "fuse_two_nodes", fused),
        (deciding, "codegen", generated),
        (GraphLowering, "run", lowered),
    ):
        vars(wrapper)["__wrapped__"] = getattr(owner, name)
        setattr(owner, name, wrapper)

    def keep(code: str) -> None:
        if recording := listening():
            recording.code.append(code)

    GraphLowering.save_output_code = keep


def _fusion_of(first: Any, second: Any) -> Rewrite:
    if first.is_template() or second.is_template():
        return Rewrite(TEMPLATE_EPILOGUE if first.is_template() else TEMPLATE_PROLOGUE)
    feeds = first.get_operation_names() & second.ancestors
    kinds = ("reduction" if node.is_reduction() else "pointwise" for node in (first, second))
    return Rewrite(VERTICAL_FUSION if feeds else HORIZONTAL_FUSION, "_".join(kinds))
