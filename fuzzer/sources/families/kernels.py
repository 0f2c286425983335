"""Strands of any operators that share their values, for what exists only in lowering, scheduling and kernels."""

import math

from fuzzer.model.decisions import STAGES
from fuzzer.model.passes import HORIZONTAL_FUSION, VERTICAL_FUSION
from fuzzer.model.vocabulary import is_narrowed
from fuzzer.sources.builder import MAX_ELEMENTS, Builder, Shape
from fuzzer.sources.recipes import sketch
from fuzzer.sources.steps import blocks, layers, pointwise, reductions, updates
from fuzzer.sources.steps.growing import end_rarely, extend, give
from fuzzer.sources.steps.strand import INTEGERS, STEPS, End, Strand

# Around the widths of vectors and blocks, and long enough for a reduction to loop or to be split.
SIZES = {4: 4, 2: 3, 3: 4, 8: 4, 5: 3, 1: 1.5, 6: 2, 7: 2, 16: 3, 17: 2, 9: 1, 12: 1, 32: 1.5, 33: 1, 64: 1, 67: 0.7}
DYNAMIC_SHARE = 0.15
_LONG = (130, 256, 1025, 2048, 4100, 8200)


def _shape(b: Builder, known: list[End]) -> Shape:
    if known and b.form.chance(0.65):
        return b.detail.pick(known).shape
    shape = [b.detail.weighted(SIZES) for _ in range(b.form.weighted({2: 5, 3: 3, 4: 3, 1: 1}))]
    if len(shape) > 1 and b.detail.chance(0.2):  # whole tiles and ragged ones, with rows as long as columns
        shape[-2:] = b.detail.pick(((32, 32), (16, 16), (64, 32), (33, 33), (40, 64), (96, 24)))
    elif b.odd(0.12):
        shape[b.detail.integer(0, len(shape) - 1)] = b.detail.pick(_LONG)
    while math.prod(shape) > MAX_ELEMENTS * (1 if max(shape) in _LONG else 0.25):
        dim = max(range(len(shape)), key=lambda dim: shape[dim] * (shape[dim] not in _LONG))
        shape[dim] = (shape[dim] + 1) // 2
    return tuple(shape)


@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=0.8)
@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=3.0, needs_gpu=True)
def strands(b: Builder) -> None:
    known: list[End] = []
    b.dynamic_share = DYNAMIC_SHARE
    exact = not is_narrowed(b.setting.dtypes)
    for _ in range(b.form.integer(2, 4)):
        dtype = b.detail.pick((*INTEGERS, "bool")) if b.form.chance(0.22) and exact else b.dtype
        s = Strand(b, known, _shape(b, known), dtype)
        ends_rarely = exact and b.form.chance(0.5)
        extend(s, b.form.integer(0, 3) if ends_rarely else b.form.integer(2, 6))
        if ends_rarely:
            end_rarely(s)
        give(s)


@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=2.5)
@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=6.0, needs_gpu=True)
def few_steps(b: Builder) -> None:
    """So little surrounds the step that a fault is seldom hidden, and the case is cheap to judge and to shrink."""
    b.dynamic_share, exact = DYNAMIC_SHARE, not is_narrowed(b.setting.dtypes)
    s = Strand(b, [], _shape(b, []), b.detail.pick((*INTEGERS, "bool")) if b.form.chance(0.22) and exact else b.dtype)
    extend(s, b.form.chance(0.3))
    if exact and b.form.chance(0.3):
        end_rarely(s)
    else:
        b.form.weighted({step: step.ways for step in STEPS if step.suits(s)}).write(s)
        extend(s, b.form.chance(0.3))
    give(s)


@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=2.0)
@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=2.0, needs_gpu=True)
def updates_among_reads(b: Builder) -> None:
    """Most of the scheduler's faults are in the order of these."""
    b.dynamic_share = DYNAMIC_SHARE
    s = Strand(b, [], tuple(b.detail.weighted(SIZES) for _ in range(b.form.integer(1, 3))), b.dtype)
    extend(s, 1, updates)
    give(s)


@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=0.3)
@sketch("kernels", VERTICAL_FUSION, HORIZONTAL_FUSION, *STAGES, weight=2.0, needs_gpu=True)
def rows_then_parts(b: Builder) -> None:
    """A reduction over each row and then work on its blocks or lanes, all of which may become one kernel."""
    b.dynamic_share, width = DYNAMIC_SHARE, b.detail.pick((16, 32, 32, 64, 96, 128, 256, 384, 1056, 2048))
    rows = b.detail.pick(((), (1,), (2,), (3,), (4,), (2, 3), (8,), (16,), (33,)))
    s = Strand(b, [], (*rows, width) if math.prod(rows) * width <= MAX_ELEMENTS else (2, width), b.dtype)
    extend(s, b.form.chance(0.25), pointwise)
    if s.dtype != b.dtype:
        s.cast(b.dtype)
    if b.form.chance(0.8):
        b.form.pick((layers.row_norm, blocks.scaled_by_row, blocks.scaled_by_row, reductions.centring))(s)
    if b.form.chance(0.2):
        give(s)
    for _ in range(b.form.integer(1, 2)):
        extend(s, 1, blocks)
        extend(s, b.form.chance(0.25), pointwise)
    give(s)


@sketch("kernels", *(step.aim for step in STEPS if step.aim), weight=0.1, trains=False)
def around_a_rare_step(b: Builder) -> None:
    s, rare = Strand(b, [], _shape(b, []), b.dtype), [step for step in STEPS if step.aim]
    extend(s, b.form.integer(0, 2), pointwise)
    if (step := b.form.pick([step for step in rare if step.aim == b.aim] or rare)).suits(s):
        step.write(s)
    extend(s, b.form.integer(1, 2))
    give(s)
