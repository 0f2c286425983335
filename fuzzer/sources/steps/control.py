"""Steps that hand other steps to a higher-order operator, and one whose number changes from call to call."""

from collections.abc import Callable
from typing import Any

from fuzzer.model.case import Arg, Call, Const, Lambda, Number, Parameter, Ref, map_arg, to_arg
from fuzzer.model.operators import may_draw, mutates
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources import sketch
from fuzzer.sources.steps.strand import NUMBERS, STEPS, Strand, step

MAX_CALLS = 10


def lambda_of(s: Strand, arity: int, write: Callable[..., Any]) -> Lambda | None:
    """What `write` adds to the case, as a function of its arguments. It may read any earlier value as well."""
    b, start, before = s.b, len(s.b.nodes), (s.x, s.shape, s.dtype, len(s.known), len(s.b.returned))
    inner: dict[str, Arg] = {f"parameter {i}": Parameter(i) for i in range(arity)}
    result = write(*(sketch.Tensor(b, Ref(name)) for name in inner))
    nodes, fits = b.nodes[start:], (s.shape, s.dtype) == before[1:3]
    s.x, s.shape, s.dtype = before[:3]
    del s.known[before[3] :], b.returned[before[4] :]
    b.take_back(start)

    def inlined(arg: Arg) -> Arg:
        if not (isinstance(arg, Ref) and arg.name in inner):
            return arg
        return inner[arg.name] if arg.index is None else Call((inner[arg.name], arg.index), "operator.getitem")

    for node in (node.map(inlined) for node in nodes):
        inner[node.name] = Call((*node.args, *node.kwargs.values()), node.op, tuple(node.kwargs))
    if not fits or len(nodes) > MAX_CALLS or any(mutates(node) or may_draw(node) for node in nodes):
        return None
    return Lambda((map_arg(to_arg(result, lambda tensor: tensor.ref), inlined),), arity)


def _stepped(s: Strand, x: Any) -> Any:
    """One or two steps from `x`, which is like the end. The result has a storage of its own and plain strides."""
    s.to(x)
    for _ in range(s.upto(2)):
        usable = (kind for kind in STEPS if kind.write.__module__ != __name__ and kind.growth == 1 and kind.suits(s))
        s.b.form.weighted({kind: kind.weight for kind in usable}).write(s)
    return s.x.clone(memory_format=Const("contiguous_format"))


def _first(s: Strand, arity: int, write: Callable[..., Any]) -> Lambda | None:
    return next(filter(None, (lambda_of(s, arity, write) for _ in range(4))), None)


def _may_branch(s: Strand) -> bool:
    """The stand-in for a GPU labels only the outermost graph, and eager gives no gradient to a closure's values."""
    return s.b.setting.device == "cpu" and not s.b.setting.training and not s.b.setting.autocast


@step(1.2)
def branches(s: Strand) -> None:
    if _may_branch(s) and all(both := [_first(s, 1, lambda x: _stepped(s, x)) for _ in range(2)]):
        condition = s.mate((), "bool") if s.chance(0.5) else s.x.size(0) > s.upto(4)
        s.to(s.torch.cond(condition, *both, (s.x,)))


@step(1.0)
def loop(s: Strand) -> None:
    if _may_branch(s) and (body := _first(s, 2, lambda count, x: (count + 1, _stepped(s, x)))):
        times = s.upto(3, 0)
        going_on, start = lambda_of(s, 2, lambda count, x: count < times), s.indices((), 1)
        carried = s.x.clone(memory_format=Const("contiguous_format"))
        s.to(s.torch.while_loop(going_on, body, (start, carried)).pieces(2)[1])


@step(0.6, FLOATS, growth=4, aim="decompose_scan_to_while_loop")
def recurrence(s: Strand) -> None:
    def combine(carry: Any, row: Any) -> tuple[Any, Any]:
        return _stepped(s, carry + row), carry * 2

    if _may_branch(s) and (body := _first(s, 2, combine)):
        start, rows = s.x.clone(memory_format=Const("contiguous_format")), s.new((s.upto(3), *s.shape))
        last, each = sketch.call(s.b, "torch._higher_order_ops.scan", body, start, rows).pieces(2)
        s.b.give(each.contiguous())
        s.to(last)


@step(0.4, growth=4, aim="decompose_map_to_while_loop")
def each_row(s: Strand) -> None:
    if _may_branch(s) and (body := _first(s, 1, lambda row: _stepped(s, row))):
        s.to(sketch.call(s.b, "torch._higher_order_ops.map", body, s.torch.stack([s.x, s.mate()]))[s.pick((0, 1))])


@step(0.3, aim="canonicalize_aten_ir_passes")
def marked_as_quantization(s: Strand) -> None:
    """Inductor inlines such a region, and fuses it into a product more readily."""
    if _may_branch(s) and (body := _first(s, 1, lambda x: _stepped(s, x))):
        s.to(sketch.call(s.b, "torch._higher_order_ops.invoke_quant_packed", body, s.x, scheme="nf4"))


@step(3, FLOATS)
def recomputed(s: Strand) -> None:
    if s.b.setting.training and (body := _first(s, 1, lambda x: _stepped(s, x))):
        s.to(sketch.call(s.b, "torch.utils.checkpoint.checkpoint", body, s.x, use_reentrant=False))


@step(1.0, NUMBERS, low=0)
def changing_number(s: Strand) -> None:
    """Dynamo takes it for a constant at first, and for a symbol once it has changed."""
    kind = float if s.dtype in FLOATS and s.chance(0.7) else int
    s.b.numbers.append(tuple(kind(s.number()) for _ in range(3)))
    number, torch, x = Number(len(s.b.numbers) - 1), s.torch, s.x
    uses = (
        lambda: x * number,
        lambda: torch.add(x, s.mate(), alpha=number),
        lambda: x.clamp(min=number),
        lambda: x.masked_fill(x > number, number),
        lambda: torch.full_like(x, number) - x * number,
    )
    s.to(s.pick(uses)())
