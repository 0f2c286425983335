"""Tensors that the graph makes itself, which constant folding and small peephole patterns rewrite."""

from typing import Any

from fuzzer.model.case import Const
from fuzzer.model.vocabulary import FLOATS, ITEM_BYTES, is_narrowed
from fuzzer.sources import operands
from fuzzer.sources.builder import Builder
from fuzzer.sources.recipes import sketch
from fuzzer.sources.sketch import DEVICE, indices, modules, sizes, tensor


def _dtype(b: Builder) -> Const:
    exact = (b.dtype,) if is_narrowed(b.setting.dtypes) else ("int64", "int32", "bool", "uint8")
    return Const(b.detail.pick((*exact, b.other_dtype())) if b.odd(0.3) else b.dtype)


def _uniform(b: Builder, shape: list[int], dtype: Const) -> Any:
    torch, _ = modules(b)
    if b.form.chance(0.5):
        return getattr(torch, b.detail.pick(("zeros", "ones")))(shape, dtype=dtype, device=DEVICE)
    value = b.detail.pick((0, 1, 1, 0.0, 1.0, 2, 3, 0.5, 2.5, 0.1, *[-1, -0.0] * (dtype.name in FLOATS)))
    return torch.full(shape, value, dtype=dtype, device=DEVICE)


@sketch("constants", "constant_fold_uniform_value", weight=1.6)
def arithmetic_with_a_constant(b: Builder) -> None:
    torch, _ = modules(b)
    shape = sizes(b, b.form.pick((2, 1, 3)))
    x = tensor(b, *shape)
    own = b.detail.weighted({tuple(shape): 5, tuple(shape[-1:]): 1, (): 1, (2, *shape): 0.5})
    constant = _uniform(b, list(own), _dtype(b)) if b.form.chance(0.8) else torch.ones_like(x)
    steps = (
        lambda c: c * 2, lambda c: c + 1, lambda c: c.sin(), lambda c: c.to(_dtype(b)), lambda c: c.unsqueeze(0),
        lambda c: c / 3, lambda c: c * 0, lambda c: c.clone(), lambda c: c > 0,
    )  # fmt: skip
    for _ in range(b.form.weighted({0: 5, 1: 3, 2: 1})):
        constant = b.form.pick(steps)(constant)
    ways = (
        lambda: x + constant, lambda: constant + x, lambda: x * constant, lambda: constant * x,
        lambda: x - constant * 1,
        lambda: x / (constant * 1 + b.detail.pick((0, 4))), lambda: torch.add(x, constant * 1, alpha=2),
    )  # fmt: skip
    y = b.form.pick(ways)()
    b.give(y.cos() if b.form.chance(0.4) else y, *[constant] * b.odd(0.2))


@sketch("constants", "pointless_cumsum_replacement", weight=0.5)
def positions_from_a_mask(b: Builder) -> None:
    shape = sizes(b, b.form.pick((2, 1, 3)))
    mask, dim = _uniform(b, shape, _dtype(b)), b.detail.integer(-len(shape), len(shape) - 1)
    positions = mask.cumsum(dim, **{"dtype": _dtype(b)} if b.odd(0.2) else {})
    b.give(positions * tensor(b, *shape) if b.form.chance(0.5) else positions, *[mask] * b.odd(0.2))


@sketch("constants", "scatter_upon_const_tensor", weight=0.5)
def one_hot(b: Builder) -> None:
    shape = sizes(b, b.form.pick((2, 2, 3)))
    dim = b.detail.integer(-len(shape), len(shape) - 1)
    selector = [size - b.odd(0.05) for size in shape]
    selector[dim] = 1 + b.odd(0.1)
    labels = indices(b, selector, shape[dim])
    hot = _uniform(b, shape, _dtype(b)).scatter(dim, labels, b.detail.pick((1, 1.0, 0.9, 2, 0.1)))
    b.give(hot * tensor(b, *shape) if b.form.chance(0.5) else hot)


@sketch("constants", "constant_fold_uniform_value", "fix_iota_device", weight=0.4)
def causal_mask(b: Builder) -> None:
    torch, _ = modules(b)
    (length,) = sizes(b, 1)
    steps, x = torch.arange(length, device=DEVICE), tensor(b, length, length)
    hidden = steps[None] > steps[:, None] if b.form.chance(0.5) else _uniform(b, [length] * 2, Const("bool")).triu(1)
    b.give(x.masked_fill(hidden, b.detail.pick((-1e4, 0))), x[steps.flip(0)] + steps * operands.scalar(b))


@sketch("constants", "pointless_convert", "reuse_dtype_conversions", weight=0.7)
def casts(b: Builder) -> None:
    x, first = tensor(b, *sizes(b, 2)), Const(b.other_dtype())
    if b.aim == "reuse_dtype_conversions":
        b.give(x.to(first) * 2, b.form.pick((lambda: x, x.t, lambda: x[1:]))().to(first) + 1)
    else:
        between = _dtype(b) if b.odd(0.3) else first
        narrow = [
            name for name in b.setting.dtypes if name != between.name and ITEM_BYTES[name] <= ITEM_BYTES[between.name]
        ]
        last = b.detail.pick(narrow if narrow and not b.odd(0.25) else b.setting.dtypes)
        b.give((x.abs() * 3).to(between).to(Const(last)) * 2)


@sketch("constants", "numpy_compat_normalization", weight=0.15)
def numpy_keywords(b: Builder) -> None:
    torch, _ = modules(b)
    shape = sizes(b, b.form.pick((2, 3)))
    x, y, axis = tensor(b, *shape), tensor(b, *shape), b.detail.integer(-len(shape), len(shape) - 1)
    ways = (
        lambda: torch.sum(x, axis=axis, keepdims=b.detail.chance(0.5)), lambda: torch.mean(a=x, axis=axis),
        lambda: torch.stack([x, y], axis=axis), lambda: torch.cat([x, y], axis=axis), lambda: torch.sub(x1=x, x2=y),
    )  # fmt: skip
    b.give(b.form.pick(ways)() * 2)


@sketch("constants", "pointless_view", "pointless_view_pair", "pointless_permute_pair", weight=0.9)
def there_and_back(b: Builder) -> None:
    """Views that cancel, or nearly. Sizes of 1, and equal ones, let a wrong one run."""
    shape = [b.detail.pick((2, 2, 3, 4, 1)) for _ in range(b.form.pick((2, 3, 3)))]
    is_empty = b.odd(0.1)  # and then any other size fits
    shape[0] *= not is_empty
    x, order = tensor(b, *shape).cos(), b.detail.shuffled(range(len(shape)))
    if b.aim == "pointless_permute_pair":
        back = b.detail.shuffled(order) if b.odd(0.3) else [order.index(dim) for dim in range(len(shape))]
        y = x.permute(order).permute(back)
    else:
        near = ([shape[dim] for dim in order], [*shape, 1], [1, *shape], [-1, *[1] * (len(shape) - 1)])
        last = b.detail.pick(near) if b.odd(0.3) else b.detail.pick((shape, [-1, *shape[1:]]))
        last = [*shape[:-1], shape[-1] + 1] if is_empty else last
        y = (x.reshape(-1) if b.aim.endswith("pair") else x).reshape(last)
    b.give(y.sin())
