"""Models on several ranks: tensor and sequence parallelism, sharded weights, summed gradients, and experts."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from fuzzer.model.case import Const
from fuzzer.model.collectives import GROUP, WAIT
from fuzzer.model.operators import COLLECTIVES
from fuzzer.sources.builder import Builder
from fuzzer.sources.families.transformer import quantized, rms_norm
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import call, modules, plain, sizes, tensor

_PIPELINING = "micro_pipeline_tp_pass"


def _ranks(b: Builder) -> int:
    b.ranks = b.ranks or b.detail.pick(b.setting.ranks)
    return b.ranks


def _own(b: Builder, *shape: int, dtype: str | None = None) -> Any:
    """An input for which each rank has other data."""
    x = plain(b, shape, dtype)
    b.inputs[-1] = replace(b.inputs[-1], per_rank=True)
    return x


def _started(b: Builder, name: str, *args: Any) -> Any:
    _ranks(b)
    return call(b, f"{COLLECTIVES}.{name}.default", *args, GROUP)


def _wait(b: Builder, x: Any) -> Any:
    return call(b, f"{COLLECTIVES}.{WAIT}.default", x)


def _reduction(b: Builder, others: Sequence[str] = ("avg", "max", "min")) -> str:
    return b.detail.pick(others) if b.odd(0.25) else "sum"


def _all_reduce(b: Builder, x: Any) -> Any:
    return _wait(b, _started(b, "all_reduce", x, _reduction(b)))


def _all_gather(b: Builder, x: Any, dim: int = 0) -> Any:
    """Along another dimension than the first, as torch's own function spells that."""
    whole = _wait(b, _started(b, "all_gather_into_tensor", x, _ranks(b)))
    return modules(b)[0].cat(whole.chunk(b.ranks).pieces(b.ranks), dim) if dim else whole


def _reduce_scatter(b: Builder, x: Any, dim: int = 0) -> Any:
    x = modules(b)[0].cat(x.chunk(_ranks(b), dim).pieces(b.ranks)) if dim else x
    return _wait(b, _started(b, "reduce_scatter_tensor", x, _reduction(b, ("avg",)), _ranks(b)))


def _rows(b: Builder) -> int:
    """Mostly a number that the ranks can share."""
    return _ranks(b) * b.detail.pick((2, 1, 3, 4)) + b.odd(0.1)


def _ending(b: Builder, y: Any, shape: Sequence[int]) -> Any:
    """What engines fuse with a collective: a bias or a residual, a norm or an activation, and quantization."""
    _, F = modules(b)
    if b.form.chance(0.55):
        y = y + tensor(b, *(shape if b.form.chance(0.7) else shape[-1:]))
        b.give(*[y] * b.form.chance(0.5))
    ends: dict[Callable[[], Any], float] = {
        lambda: rms_norm(b, y, shape[-1]): 4,
        lambda: F.layer_norm(y, shape[-1:]): 1,
        lambda: b.detail.pick((F.relu, F.silu, F.gelu))(y): 1.5,
        lambda: y * b.detail.pick((0.5, 2, -1.5)): 1,
        lambda: y.softmax(b.detail.pick((-1, 0))): 0.5,
        lambda: y: 2,
    }
    return b.form.weighted(ends)()


@sketch("collectives", "deduplicate_wait_tensors", "reinplace_inplaceable_ops", weight=0.25, trains=False)
def tensor_parallel(b: Builder) -> None:
    _, F = modules(b)
    shape = [*sizes(b, b.form.chance(0.2), 3), _rows(b), b.detail.pick((8, 16, 4, 6))]
    x = tensor(b, *shape) if b.form.chance(0.5) else _own(b, *shape)
    for _ in range(b.form.weighted({1: 4, 2: 1})):
        inner = b.detail.pick((4, 8, 5))
        if b.form.chance(0.25):
            y = _own(b, *shape)
        elif b.form.chance(0.5):
            y = F.linear(F.relu(F.linear(x, _own(b, inner, shape[-1]))), _own(b, shape[-1], inner))
        else:
            y = x @ _own(b, shape[-1], shape[-1])
        started = _started(b, "all_reduce", y, _reduction(b))
        b.give(*[y] * b.odd(0.1))
        x = _ending(b, _wait(b, started), shape)
        if b.aim == "deduplicate_wait_tensors":
            b.give(_wait(b, started) * 2)
    b.give(quantized(b, x) if b.form.chance(0.15) else x)


@sketch("collectives", _PIPELINING, weight=0.15, trains=False)
def sequence_parallel(b: Builder) -> None:
    _, F = modules(b)
    shape = [*sizes(b, b.form.pick((1, 1, 2)), 4), b.detail.pick((8, 4, 16, 6))]
    dim, x, inner = b.detail.integer(0, len(shape) - 2), _own(b, *shape), b.detail.pick((8, 4, 5))
    if b.form.chance(0.1):
        b.give(_all_gather(b, x @ _own(b, shape[-1], inner), len(shape) - 1))
        return
    whole = _all_gather(b, rms_norm(b, x, shape[-1]) if b.form.chance(0.3) else x, dim)
    y, *others = (whole @ _own(b, shape[-1], inner) for _ in range(b.form.weighted({1: 3, 2: 1, 3: 0.5})))
    b.give(*others, *[whole] * b.odd(0.2))
    if b.form.chance(0.7):
        partial = F.relu(y) @ _own(b, inner, shape[-1])
        b.give(*[partial] * b.odd(0.1))
        y = _reduce_scatter(b, partial, dim)
        y = _all_gather(b, y, dim) if b.form.chance(0.25) else y + x if b.form.chance(0.5) else y
    b.give(y)


@sketch(
    "collectives", "bucket_all_reduce", "bucket_all_gather", "bucket_reduce_scatter", "dedup_fsdp_reduce_scatter",
    "fuse_ddp_communication", weight=0.3, trains=False,
)  # fmt: skip
def siblings(b: Builder) -> None:
    """Collectives of one kind, as for the weights or the gradients of several layers. One may need another's result."""
    torch, _ = modules(b)
    kinds = {"all_reduce": "all_reduce|ddp", "all_gather_into_tensor": "gather", "reduce_scatter_tensor": "scatter"}
    aimed = [kind for kind, words in kinds.items() if any(word in b.aim for word in words.split("|"))]
    kind = b.form.pick(aimed or sorted(b.setting.named.intersection(kinds)) or [*kinds, "all_reduce"])
    others = ("avg", "max") if kind == "all_reduce" else ("avg",)
    reduction = b.detail.pick(others) if b.detail.chance(0.35) else "sum"
    adds, overlaps = "dedup" in b.aim or b.form.chance(0.4), b.form.chance(0.5)
    shape = [_ranks(b) * b.detail.pick((1, 2, 3)), *sizes(b, b.detail.pick((1, 0, 1, 2)), 5)]
    results: list[Any] = []
    for _ in range(b.form.integer(2, 4)):
        own = shape if adds or b.detail.chance(0.4) else [b.ranks * b.detail.pick((1, 2)), *sizes(b, 1, 5)]
        x = _own(b, *own, dtype=b.other_dtype() if b.odd(0.1) else None)
        x = b.form.weighted({lambda x: x: 3, lambda x: x * 2: 1, torch.sin: 1, lambda x: x / b.ranks: 1})(x)
        x = x.to(Const(b.other_dtype())) if b.odd(0.15) else x
        x = x + results[-1].sum() if results and not overlaps and b.odd(0.2) else x
        how = [] if "gather" in kind else [b.detail.pick(("sum", *others)) if b.odd(0.12) else reduction]
        started = _started(b, kind, x, *how, *[b.ranks] * (kind != "all_reduce"))
        results.append(started if overlaps else _wait(b, started))
    results = [_wait(b, started) for started in results] if overlaps else results
    if adds:
        b.give(results[0] + results[1] if b.form.chance(0.8) else results[0] - results[1], *results[2:])
    else:
        b.give(*(result if b.form.chance(0.7) else result * 3 for result in results))


@sketch("collectives", "reorder_for_locality", weight=0.1, trains=False)
def experts(b: Builder) -> None:
    """Tokens go to the rank of their expert and back. One rank's choice may hold for all."""
    _, F = modules(b)
    tokens, width = b.detail.pick((1, 2, 3)), b.detail.pick((4, 8, 6))
    x, parts = _own(b, _ranks(b) * tokens, width), [tokens] * b.ranks
    if b.form.chance(0.3):
        x = x * _wait(b, _started(b, "broadcast", _own(b, width), b.detail.integer(0, b.ranks - 1)))
    y = _wait(b, _started(b, "all_to_all_single", x, parts, parts))
    y = b.form.pick((lambda: F.silu(y @ _own(b, width, width)), lambda: y * _own(b, width), lambda: F.relu(y)))()
    y = _wait(b, _started(b, "all_to_all_single", y, parts, parts)) if b.form.chance(0.7) else y
    b.give(y, *([_all_reduce(b, x.sum(0))] if b.form.chance(0.3) else []))
