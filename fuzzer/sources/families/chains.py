"""Two products in a row, a product and its loss, and reductions that share their operand."""

from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import indices, modules, sizes, tensor


@sketch("chains", "b2b_gemm_handler", weight=0.15, trains=False)
def back_to_back_products(b: Builder) -> None:
    """The fused kernel pays only if the matrix in the middle is much larger than the operands."""
    torch, _ = modules(b)
    long, short = b.detail.pick((256, 200, 512)), b.detail.pick((32, 16, 24))
    between = b.form.pick((torch.relu, torch.tanh, lambda y: y, lambda y: y * 0.5))
    if b.form.chance(0.6):
        b.give(between(tensor(b, long, short) @ tensor(b, short, long)) @ tensor(b, long, short))
    else:
        b.give(tensor(b, short, long) @ between(tensor(b, long, short) @ tensor(b, short, long)))


@sketch("chains", "chunk", weight=0.03, must_train=True)
def logits_into_a_loss(b: Builder) -> None:
    """The logits are far larger than what goes in and what comes out, so they can be made a few rows at a time."""
    _, F = modules(b)
    rows, inner, classes = map(b.detail.pick, ((12, 24, 13), (2, 3), (16, 33)))
    x, bias = tensor(b, rows, inner), tensor(b, classes, weight=True) if b.form.chance(0.5) else None
    logits = F.linear(x * 2 if b.form.chance(0.3) else x, tensor(b, classes, inner, weight=True), bias)
    logits = b.form.pick((lambda y: y, lambda y: y.float(), lambda y: (y / 3).tanh() * 3))(logits)
    losses = (
        lambda: F.cross_entropy(logits, indices(b, [rows], classes), reduction=b.detail.pick(("mean", "sum"))),
        lambda: logits.softmax(-1).square().sum(),
        lambda: (logits * logits).mean(),
    )
    b.give(b.form.pick(losses)())


@sketch("chains", "reuse_partial", weight=0.25)
def partial_and_whole_reduction(b: Builder) -> None:
    x, name = tensor(b, b.detail.pick((64, 65, 63)), 64), b.form.pick(("max", "min"))
    part = getattr(x, f"a{name}")(b.detail.pick((-1, 0, [0, 1])), keepdim=not b.odd(0.2))
    b.give(part, getattr(x, b.detail.pick((name, f"a{name}")))())


@sketch("chains", "_fuse_addcdiv_to_fma", weight=0.2)
def optimizer_step(b: Builder) -> None:
    shape = sizes(b, 2)
    weight, momentum, root = tensor(b, *shape), tensor(b, *shape), tensor(b, *shape, positive=True)
    b.give(weight + momentum / root * b.detail.pick((-0.1, 2, 1, 0)))
