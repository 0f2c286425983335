"""Extends a strand by steps that suit its end. Recipes and the mutator both grow programs with these."""

from types import ModuleType

from fuzzer.sources.steps import (  # noqa: F401
    blocks,
    control,
    indexing,
    layers,
    pointwise,
    reductions,
    sharing,
    sizes,
    updates,
    views,
)
from fuzzer.sources.steps.endings import ENDINGS
from fuzzer.sources.steps.strand import STEPS, Strand


def give(s: Strand) -> None:
    """Most decompositions choose their own strides for some operands. That is no fault of a kernel."""
    s.b.give(s.x.contiguous())


def extend(s: Strand, count: int, only: ModuleType | None = None) -> None:
    steps = [step for step in STEPS if only is None or step.write.__module__ == only.__name__]
    for _ in range(count):
        if usable := {step: step.weight for step in steps if step.suits(s)}:
            s.b.form.weighted(usable).write(s)
        if s.b.form.chance(0.08):
            give(s)


def end_rarely(s: Strand) -> None:
    """With a call after which the strand's shape and dtype are no longer known."""
    if endings := [ending for ending in ENDINGS if ending.suits(s)]:
        s.x = s.b.detail.pick(endings).write(s)
