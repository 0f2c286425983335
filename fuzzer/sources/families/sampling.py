"""Random operators. Half of the cases let Inductor replace them, and half make it keep eager's draws."""

from fuzzer.model.case import Const
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import DEVICE, modules, plain, sizes, tensor


@sketch(
    "random",
    "replace_random",
    "replace_randint",
    "fuse_seed_creation_pass",
    "_chain_random_ops_for_ordering",
    weight=0.9,
)
def noise(b: Builder) -> None:
    torch, F = modules(b)
    shape = sizes(b, 2)
    x, dtype, low = tensor(b, *shape), Const(b.dtype), b.detail.pick((0, -5, 3))
    ways = {
        lambda: torch.rand(shape, dtype=dtype, device=DEVICE): 2.0,
        lambda: torch.randn(shape, dtype=dtype, device=DEVICE): 2.0,
        lambda: torch.randint(low, low + b.detail.pick((2, 10, 1)), shape, device=DEVICE): 2.0 + 20 * ("int" in b.aim),
        lambda: torch.rand_like(x): 1.0,
        lambda: F.dropout(x, b.detail.pick((0.5, 0.1, 0.9, 0.0, 1.0))): 2.0,
        lambda: torch.bernoulli(torch.full(shape, 0.3, dtype=dtype, device=DEVICE)): 0.5,
    }
    for drawn in b.detail.shuffled([b.form.weighted(ways)() for _ in range(b.form.integer(1, 3))]):
        b.give(drawn * x if b.form.chance(0.5) else drawn)


@sketch("random", "apply_gumbel_max_trick", weight=0.2, trains=False)
def sampled_token(b: Builder) -> None:
    torch, F = modules(b)
    logits = plain(b, sizes(b, 2))
    probabilities = F.softmax(logits, dim=0 if b.odd(0.2) else -1)
    race = torch.empty_like(logits).exponential_(1)
    b.give(torch.argmax(probabilities / race, dim=-1, keepdim=True))
