"""Steps in which one tensor is read and updated several times. The scheduler has to keep all of that in order."""

import functools
from typing import Any

from fuzzer.model.case import Const
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.sketch import DEVICE, own_operator, plain
from fuzzer.sources.steps.strand import NUMBERS, Strand, step

_SAME_SIZE = {"float32": "int32", "float64": "int64", "float16": "int16", "bfloat16": "int16"}


class _Timeline:
    """A tensor that may be written, one index into it, and what has been read from it so far.

    Reads and updates share the index and their operands, since only loops of one shape are fused.
    """

    def __init__(self, s: Strand) -> None:
        self.s, self.dim = s, s.pick((0, s.dim() % s.rank))
        self.target = plain(s.b, s.shape, s.dtype) if s.chance(0.65) else s.x + s.x
        size = s.shape[self.dim]
        count = s.upto(3 * size, size + 1) if s.chance(0.6) else s.pick((size, s.upto(size)))
        self.picked = s.sized(self.dim, count)
        positions = s.torch.arange(count, device=DEVICE)
        ways = {lambda: s.indices([count], size): 1, lambda: positions % size: 2, lambda: positions // 2 % size: 1}
        self.index = s.b.detail.weighted(ways)()
        self.common = functools.cache(s.mate)
        self.seen: dict[tuple[int, ...], list[Any]] = {s.shape: [s.x]}
        self.indexed_share, self.common_share = s.pick((0.1, 0.5, 0.95)), s.pick((0.3, 0.95, 0.95))

    def operand(self, shape: tuple[int, ...]) -> Any:
        if self.s.chance(self.common_share):
            return self.common(shape)
        return self.s.pick(self.seen[shape]) if shape in self.seen and self.s.chance(0.7) else self.s.mate(shape)

    def elsewhere(self) -> Any:
        """The tensor's values, each at another position."""
        s, target, dim = self.s, self.target, self.dim
        ways = [lambda: target.flip(dim), lambda: target.roll(1, dim), lambda: target.sum(dim, True).to(Const(s.dtype))]
        if s.rank > 1 and s.shape[-1] == s.shape[-2]:
            ways += [lambda: target.transpose(-1, -2).clone()] * 2
        return s.pick(ways)()

    def read(self) -> None:
        s = self.s
        if s.chance(self.indexed_share):
            shape, value = self.picked, self.target[s.at(self.dim, self.index)]
        else:
            shape, value = s.shape, self.elsewhere() if s.chance(0.6) else self.target
        result = value + self.operand(shape)
        self.seen.setdefault(shape, []).append(result)
        if s.chance(0.85):
            s.b.give(result.contiguous())

    def update(self) -> None:
        s, target, dim, index = self.s, self.target, self.dim, self.index
        spread = [1] * dim + [-1] + [1] * (s.rank - dim - 1)
        by_index = [
            lambda: target.index_add_(dim, index, self.operand(self.picked)),
            lambda: target.scatter_add_(dim, index.view(*spread).expand(*self.picked), self.operand(self.picked)),
            lambda: target.index_fill_(dim, index, s.number()),
        ]
        by_index += [lambda: target.index_put_((index,), self.operand(self.picked), True)] * (dim == 0)
        others = [
            lambda: getattr(target, s.pick(("add_", "sub_", "mul_", "copy_")))(self.elsewhere()),
            lambda: getattr(target, s.pick(("add_", "mul_", "copy_")))(self.operand(s.shape)),
            lambda: target.masked_fill_(self.elsewhere() > 0, s.number()),
            self._update_distinct,
            self._update_together,
            self._update_through_view,
            self._update_by_kernel,
        ]
        s.pick(by_index if s.chance(self.indexed_share) else others)()

    def _update_distinct(self) -> None:
        s, size = self.s, self.s.shape[self.dim]
        count = s.upto(size)
        distinct = (s.torch.arange(count, device=DEVICE) + s.indices([1], size)) % size
        self.target[s.at(self.dim, distinct)] = self.operand(s.sized(self.dim, count))

    def _update_together(self) -> None:
        """The members of the lists are updated in turn, so a later one reads what an earlier one has become."""
        s, other = self.s, plain(self.s.b, self.s.shape, self.s.dtype)
        updated = s.b.detail.shuffled([self.target, other])
        operands = s.pick((updated[::-1], [self.elsewhere(), updated[0]], [self.operand(s.shape), self.elsewhere()]))
        getattr(s.torch, s.pick(("_foreach_add_", "_foreach_mul_", "_foreach_sub_")))(updated, operands)

    def _update_by_kernel(self) -> None:
        """A user's operator gets the tensor, or views of it."""
        s, dim = self.s, self.dim
        span, length = s.pick((lambda: (slice(None), s.shape[dim]), lambda: s.span(dim)))()
        shape, part = s.sized(dim, length), self.target if span == slice(None) else self.target[s.at(dim, span)]
        if s.b.setting.device != "cpu" and s.chance(0.5):
            row = tuple(slice(None) if each == dim else s.pick((0, -1)) for each in range(s.rank))
            own_operator(s.b, "triton_add_into", part[row] if s.rank > 1 else part, self.operand((length,)))
        elif s.chance(0.15):
            own_operator(s.b, "add_into_each", s.b.detail.shuffled([part, plain(s.b, shape, s.dtype)]), s.mate(shape))
        elif s.chance(0.5):
            own_operator(s.b, "add_into", part, self.operand(shape))
        elif s.chance(0.5):
            self.seen.setdefault(shape, []).append(own_operator(s.b, "doubled", part))
            s.b.give(self.seen[shape][-1])
        elif s.shape[dim] > 1 and s.chance(0.5):
            own_operator(s.b, "exchange", self.target.select(dim, 0), self.target.select(dim, -1))
        else:
            own_operator(s.b, "exchange", part, plain(s.b, shape, s.dtype))

    def _update_through_view(self) -> None:
        s, target = self.s, self.target
        if s.dtype in _SAME_SIZE and s.chance(0.3):
            target.view(Const(_SAME_SIZE[s.dtype])).bitwise_and_(-2)
        else:
            span, length = s.span(self.dim)
            target[s.at(self.dim, span)].add_(self.operand(s.sized(self.dim, length)))


@step(4, NUMBERS, growth=3, ties=True, ways=16)
def reads_and_updates(s: Strand) -> None:
    timeline = _Timeline(s)
    turns = [timeline.read, timeline.update, *(s.pick((timeline.read, timeline.update)) for _ in range(s.upto(2, 0)))]
    for turn in s.b.detail.shuffled(turns) if s.chance(0.6) else turns:
        turn()
    s.to(timeline.target if s.chance(0.5) else s.pick(timeline.seen[s.shape]))


@step(1.5, NUMBERS, ways=2)
def triton_kernel(s: Strand) -> None:
    """A user's own, which writes into a buffer that the program has left empty."""
    if s.b.setting.device != "cpu":
        s.to(own_operator(s.b, "triton_twice", s.x))


@step(1.5, FLOATS, ways=5)
def running_statistic(s: Strand) -> None:
    """A buffer is read and then updated. Backward needs what was computed from its old values."""
    buffer = plain(s.b, s.shape[-1:], s.dtype)
    scale = s.pick((lambda: buffer + 1.0, lambda: buffer * 2, lambda: (buffer - 1).cos(), buffer.clone))()
    result = getattr(s.x * scale, s.pick(("sin", "tanh", "clone")))()
    news = s.x.detach().reshape(-1, s.shape[-1]).mean(0)
    s.pick((lambda: buffer.mul_(0.5).add_(news), lambda: buffer.copy_(news), lambda: buffer.add_(1)))()
    s.to(result)


@step(0.4)
def part_of_a_storage(s: Strand) -> None:
    """A copy has a storage of its own, which starts at its first element."""
    skipped = s.upto(s.numel - 1, 0)
    own = s.x.flatten()[skipped:].clone()
    offset = s.upto(s.numel - skipped - 1, 0)
    size = s.upto(s.numel - skipped - offset)
    s.to(own.as_strided((size,), (1,), offset), (size,))
