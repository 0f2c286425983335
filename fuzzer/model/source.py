"""A case as Python source. The executor runs this text and `repro.py` prints it, so the two cannot drift apart."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from fuzzer.model.case import (
    Arg,
    Call,
    Case,
    Const,
    Data,
    Fill,
    Input,
    Lambda,
    Layout,
    ListOf,
    Node,
    Number,
    Parameter,
    Ref,
    Slice,
    TupleOf,
    dense_strides,
    storage_sizes,
)
from fuzzer.model.operators import CUSTOM, INFIX, LIBRARIES, PREFIX, is_statement, spelling_of
from fuzzer.model.vocabulary import FLOATS, ITEM_BYTES, NON_FINITE, real_device

INDENT = "    "
GUARD_BYTE = 255  # a run of these is NaN in every float dtype
GUARDING = (
    "def guarded(x):  # a copy of x with 4 KiB on either side, which nothing may read or write",
    f"    whole = torch.full((x.nbytes + 8192,), {GUARD_BYTE}, dtype=torch.uint8, device=x.device)",
    "    guards.extend((whole[:4096], whole[-4096:]))",
    "    return x.new_empty(0).set_(whole.untyped_storage()[4096:-4096], 0, x.shape).copy_(x)",
)
_PREFIXES = dict.fromkeys(LIBRARIES, "torch.ops.") | {CUSTOM: "torch."}


class Compound(str):
    """An expression that needs parentheses to be an operand."""


def operand(text: str) -> str:
    return f"({text})" if isinstance(text, Compound) else text


class Speller:
    """Spells arguments and calls. `name_of` gives the text for a reference."""

    def __init__(self, name_of: Callable[[Ref], str], device: str) -> None:
        self.name_of = name_of
        self.device = device

    def arg(self, arg: Arg) -> str:
        match arg:
            case Ref():
                return self.name_of(arg)
            case ListOf(items):
                return self.items(items)
            case TupleOf(items):
                return f"({', '.join(map(self.arg, items))}{',' if len(items) == 1 else ''})"
            case Slice(items):
                return f"slice({', '.join(map(self.arg, items))})"
            case Number(index) | Parameter(index):
                return f"{'n' if isinstance(arg, Number) else 'q'}{index:d}"
            case Lambda((result,), arity):
                return Compound(f"lambda {', '.join(f'q{i}' for i in range(arity))}: {self.arg(result)}")
            case Call():
                return self.call(arg.node)
            case Const(name):
                return repr(self.device) if name == "device" else constant(name)
        return Compound(arg) if isinstance(arg, int | float) and arg < 0 else repr(arg)

    def items(self, items: Sequence[Arg]) -> str:
        return f"[{', '.join(map(self.arg, items))}]"

    def call(self, node: Node) -> str:
        """An expression, unless `operators.is_statement(node)`."""
        space, name, _ = spelling_of(node.op)
        if node.op == "operator.getitem" and len(node.args) == 2:
            return self._item(*node.args)
        if is_statement(node):  # Dynamo does not trace a call of operator.setitem
            return f"{self._item(*node.args[:2])} = {self.arg(node.args[2])}"
        args = [self.arg(arg) for arg in node.args]
        if space == "operator" and name in INFIX and len(args) == 2:
            return Compound(f"{operand(args[0])} {INFIX[name]} {operand(args[1])}")
        if space == "operator" and name in PREFIX and len(args) == 1:
            return Compound(PREFIX[name] + operand(args[0]))
        if space == "attribute":
            return f"{operand(args[0])}.{name}"
        args += [f"{key}={self.arg(arg)}" for key, arg in node.kwargs.items()]
        if space == "Tensor":
            return f"{operand(args[0])}.{name}({', '.join(args[1:])})"
        return f"{_PREFIXES.get(space, '')}{node.op}({', '.join(args)})"

    def _item(self, whole: Arg, index: Arg) -> str:
        return f"{operand(self.arg(whole))}[{self._subscript(index)}]"

    def _subscript(self, index: Arg) -> str:
        if isinstance(index, TupleOf) and len(index.items) > 1:
            return ", ".join(self._bounds(item) for item in index.items)
        return self._bounds(index)

    def _bounds(self, index: Arg) -> str:
        if not isinstance(index, Slice):
            return self.arg(index)
        return ":".join("" if part is None else self.arg(part) for part in index.items).removesuffix(":")


def constant(name: str) -> str:
    if name == "...":
        return name
    return Compound("-torch.inf") if name == NON_FINITE[2] else f"torch.{name}"


def scoped(statements: Iterable[tuple[tuple[str, ...], str]], device: str) -> Iterator[str]:
    """The lines of a body, with a `with` block around each run of statements that have the same scopes."""
    current: tuple[str, ...] = ()
    for scopes, statement in statements:
        if scopes and scopes != current:
            yield f"with {', '.join(scope_text(scope, device) for scope in scopes)}:"
        current = scopes
        yield from (INDENT * bool(scopes) + line for line in statement.split("\n"))


def scope_text(scope: str, device: str) -> str:
    name, _, dtype = scope.partition(":")
    if name != "autocast":
        return f"torch.{name}()"
    setting = "enabled=False" if dtype == "off" else f"torch.{dtype}"
    return f"torch.autocast({device.partition(':')[0]!r}, {setting})"


def plain_names(case: Case) -> dict[str, str]:
    """Identifiers for a case's values. The case's own names never reach source text."""
    inputs = {spec.name: f"x{i}" for i, spec in enumerate(case.inputs)}
    return inputs | {node.name: f"v{i}" for i, node in enumerate(case.nodes)}


def indexed(text: str, ref: Ref) -> str:
    return text if ref.index is None else f"{operand(text)}[{ref.index}]"


def function_source(case: Case, device: str | None = None) -> str:
    """`def f(...)`, with one statement for each node, returning the list of outputs."""
    names, device = plain_names(case), device or real_device(case.device)
    speller = Speller(lambda ref: indexed(names[ref.name], ref), device)
    used = {ref.name for ref in (*case.outputs, *(ref for node in case.nodes for ref in node.refs()))}

    def statement(node: Node) -> str:
        if not is_statement(node):
            return f"{names[node.name]} = {speller.call(node)}"
        return speller.call(node) + f"\n{names[node.name]} = None" * (node.name in used)

    body = scoped(((node.scopes, statement(node)) for node in case.nodes), device)
    header = f"def f({', '.join([*(names[spec.name] for spec in case.inputs), *number_arguments(case)])}):"
    return f"\n{INDENT}".join([header, *body, f"return {speller.items(case.outputs)}"])


def number_arguments(case: Case, call: int = 0) -> dict[str, str]:
    """The expression for each, by its name. They come after the tensors."""
    return {f"n{i}": repr(value) for i, value in enumerate(case.numbers_of_call(call))}


def input_expressions(
    inputs: Sequence[Input], names: Mapping[str, str], device: str, guarded: bool = False
) -> list[str]:
    """An expression for each input. The caller defines `captured(position)`, `rank`, `ranks` and what GUARDING has."""
    sizes, trained = storage_sizes(inputs), any(spec.requires_grad for spec in inputs)
    expressions = []
    for position, spec in enumerate(inputs):
        if spec.base is None:
            text = _tensor(spec, position, sizes[spec.name], "cpu" if spec.on_cpu else device, guarded)
            text = f"[{text} for _ in range(ranks)][rank]" if spec.per_rank else text
        else:
            layout = spec.layout
            base = names[spec.base] + ".detach()" * trained
            text = f"{base}.as_strided({layout.shape}, {layout.steps}, {layout.offset})"
        if spec.parameter:
            text = f"torch.nn.Parameter({text}{'' if spec.requires_grad else ', requires_grad=False'})"
        elif spec.requires_grad:
            text = f"{operand(text)}.requires_grad_()"
        expressions.append(text)
    return expressions


def _tensor(spec: Input, position: int, size: int, device: str, guarded: bool) -> str:
    layout, data = spec.layout, spec.data
    stored, view = _view_of(layout, size)
    if data.fill is Fill.CAPTURED:
        text = f"captured({position}){'.roll(rank)' if spec.per_rank else ''}" + (
            "" if device == "cpu" else f".to({device!r})"
        )
        text = f"guarded({text})" if guarded else text
        return f"{text}.as_strided({layout.shape}, {layout.steps}, {layout.offset})"
    text = _filled(spec, stored, device)
    if data.poison and 0 not in layout.shape:
        where = "" if device == "cpu" else f", device={device!r}"
        if size == 1:
            text = f"torch.full({stored}, {constant(data.poison)}{_options(spec.dtype, device)})"
        else:
            first = f"torch.arange({size}{where}){f'.view{stored}' if len(stored) > 1 else ''} == {layout.offset}"
            text = f"{operand(text)}.masked_fill({first}, {constant(data.poison)})"
    text = f"guarded({text})" if guarded else text
    return operand(text) + view if view else text


def _view_of(layout: Layout, size: int) -> tuple[tuple[int, ...], str]:
    """The shape to allocate for a storage of `size` elements, and the most natural way from there to `layout`."""
    shape, steps, count = layout.shape, layout.steps, math.prod(layout.shape)
    if size == layout.offset + count and steps == dense_strides(shape):
        if not layout.offset:
            return shape, ""
        return (size,), f"[{layout.offset}:]" + ("" if len(shape) == 1 else f".view{shape if shape else '(())'}")
    order = sorted(range(len(shape)), key=lambda dim: -steps[dim])
    if size == count and not layout.offset and steps == dense_strides(shape, order):
        back = tuple(order.index(dim) for dim in range(len(shape)))
        return tuple(shape[dim] for dim in order), ".t()" if back == (1, 0) else f".permute{back}"
    return (size,), f".as_strided({shape}, {steps}{f', {layout.offset}' if layout.offset else ''})"


def _options(dtype: str, device: str, default: str = "float32") -> str:
    return ("" if dtype == default else f", dtype=torch.{dtype}") + ("" if device == "cpu" else f", device={device!r}")


def _filled(spec: Input, shape: tuple[int, ...], device: str) -> str:
    fill, value, dtype = spec.data.fill, spec.data.value, spec.dtype
    sizes, options = ", ".join(map(str, shape)) or "()", _options(dtype, device)
    if fill is Fill.CONSTANT:
        named = {0: "zeros", 1: "ones"}.get(int(value)) if value == int(value) else None
        return f"torch.{named}({sizes}{options})" if named else f"torch.full({shape}, {float(value)!r}{options})"
    if dtype.startswith("float8"):
        return f"torch.randn({sizes}{_options('float32', device)}).to(torch.{dtype})"
    if fill is Fill.EDGES:
        edges = _edges(dtype, spec.data)
        return f"torch.tensor([{', '.join(edges)}]{_options(dtype, device, '')})[torch.randint({len(edges)}, {shape})]"
    if fill in (Fill.INTEGERS, Fill.INDEX) or not (dtype in FLOATS or dtype.startswith("complex")):
        top = max(int(value), 1)
        low, high = (0, top) if fill is Fill.INDEX else (1, 4) if fill is Fill.POSITIVE else (-top, top + 1)
        if dtype == "bool" or dtype.startswith("uint"):
            low, high = 0, 2 if dtype == "bool" else high
        return f"torch.randint({low}, {high}, {shape}{_options(dtype, device, default='int64')})"
    if fill is Fill.POSITIVE:
        return Compound(f"torch.rand({sizes}{options}) + 0.5")
    return f"torch.randn({sizes}{options})" if value == 1 else Compound(f"torch.randn({sizes}{options}) * {value!r}")


def _edges(dtype: str, data: Data) -> list[str]:
    """Zeros of both signs, ties of rounding and inexact divisors, or integers that wrap and that float32 rounds."""
    if dtype in FLOATS or dtype.startswith("complex"):
        beyond = [constant(data.poison), f"-{constant(data.poison)}"] if data.poison else []
        return [*map(repr, (0.0, -0.0, float(data.value), -float(data.value), 0.1, 0.5, -2.5, 3.0)), *beyond]
    if dtype == "bool":
        return ["False", "True"]
    bits = 8 * ITEM_BYTES[dtype]
    low, high = (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    return [
        str(number) for number in (low, high, int(data.value), 2, -3, 2**24 + 1, 2**31 + 1) if low <= number <= high
    ]
