"""Edits of single calls: their constants, keywords, spelling, operand order and operator."""

import math
from typing import TypeGuard

from msgspec.structs import replace

from fuzzer.model import edits
from fuzzer.model.case import CONTAINERS, Arg, Case, Const, Input, Layout, ListOf, Node, Ref, Slice, TupleOf, to_arg
from fuzzer.model.operators import is_custom, mutates, name_of, spelling_of
from fuzzer.model.traits import leading_parameters, without_keyword
from fuzzer.model.vocabulary import ITEM_BYTES, NON_FINITE
from fuzzer.sources.mutations.subject import NothingToEdit, Subject, edit

_NUMBERS = (0, 1, -1, 2, 0.5, -0.5, 0.0, 1.0, 3, 0.1, 1.5, 10.0, 1e-3, 0.7)
_INEXACT = (0.1, 0.7, -0.3, 1.1)
_INFIX = {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv", "matmul": "matmul", "pow": "pow", "eq": "eq"}
_RELATIVES = (
    ("add", "sub"), ("mul", "div"), ("mul", "truediv"), ("amax", "amin"), ("maximum", "minimum"), ("sum", "mean"),
    ("eq", "ne"), ("gt", "ge"), ("lt", "le"), ("sqrt", "rsqrt"), ("softmax", "log_softmax"), ("view", "reshape"),
    ("silu", "gelu"), ("sigmoid", "tanh"), ("floor", "ceil"), ("round", "trunc"), ("var", "std"), ("sin", "cos"),
)  # fmt: skip
_WITH_INDICES = ("max", "min", "cummax", "cummin")
_KINDS = (
    ("sum", "mean", "prod", "amax", "amin", "argmax", "argmin", "max", "min", "any", "all", "var", "logsumexp"),
    ("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "softmax", "log_softmax"),
    ("add", "sub", "mul", "div", "pow", "floor_divide", "remainder", "fmod", "maximum", "minimum", "copysign", "atan2",
     "eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_xor", "logical_or"),
    ("neg", "abs", "sign", "floor", "ceil", "round", "trunc", "frac", "sqrt", "rsqrt", "reciprocal", "exp", "expm1",
     "log", "log1p", "sin", "tanh", "sigmoid", "erf", "relu", "signbit", "isnan"),
)  # fmt: skip
_WORDS = {"rounding_mode": ("floor", "trunc"), "approximate": ("none", "tanh")}
# Words that stand for each other in some operator's arguments. Eager tells in which.
_ALTERNATIVES = (
    ("sum", "avg", "max", "min"), ("sum", "mean", "none"), ("sum", "prod", "mean", "amax", "amin"),
    ("constant", "reflect", "replicate", "circular"), ("zeros", "border", "reflection"),
    ("nearest", "nearest-exact", "bilinear", "bicubic"), *_WORDS.values(),
)  # fmt: skip
# They choose a kernel or a place, or let a call read memory that the case does not describe.
_FIXED_KEYWORDS = ("pin_memory", "requires_grad", "non_blocking", "storage_offset", "cudnn_enable", "implicit", "copy")


def _editable(s: Subject) -> list[Node]:
    return [node for node in s.case.nodes if not any(word in name_of(node) for word in ("strided", "unsafe", "empty"))]


def _is_constant(arg: Arg) -> bool:
    if isinstance(arg, CONTAINERS):
        return any(map(_is_constant, arg.items))
    if isinstance(arg, str):
        return any(arg in words for words in _ALTERNATIVES)
    return isinstance(arg, int | float) or (isinstance(arg, Const) and arg.name in (*ITEM_BYTES, *NON_FINITE))


def _dtypes(s: Subject) -> tuple[str, ...]:
    return (*s.dtypes, *(s.exact_dtypes if s.bias.for_kernels else s.exact_dtypes[1:3]))


def _other(s: Subject, arg: Arg, rank: int) -> Arg:
    match arg:
        case bool():
            return not arg
        case int() if s.bias.for_kernels and s.chance(0.3):  # it may be an operand
            return s.pick(_INEXACT)
        case int():
            dims = [arg - rank, arg + rank, *range(-rank, rank)] if -rank <= arg < rank else []
            return s.pick(
                [arg + 1, arg - 1, 0, -arg, 2 * arg, arg // 2, *dims, *dims] if abs(arg) < 1 << 12 else [1, 3]
            )
        case float():
            near = (arg * 2, arg / 2, -arg, arg * 100, arg / 100, arg * 1.001, arg + 1)
            return s.near_threshold(1024) if s.chance(0.1) else s.pick(near if s.chance(0.5) else _NUMBERS)
        case str():
            return s.pick([word for words in _ALTERNATIVES if arg in words for word in words if word != arg])
        case Const(name):
            return to_arg(s.pick((-1e4, -1.0, 0.0, math.inf))) if name in NON_FINITE else Const(s.pick(_dtypes(s)))
    assert isinstance(arg, CONTAINERS)
    items = list(arg.items)
    if len(items) > 1 and not isinstance(arg, Slice) and s.chance(0.6):
        first, second = s.choice.sample(range(len(items)), 2)
        items[first], items[second] = items[second], items[first]
    elif isinstance(arg, ListOf) and all(type(item) is int for item in items) and s.chance(0.2):
        items.append(s.choice.randrange(max(rank, 1)))
    else:
        position = s.pick([i for i, item in enumerate(items) if _is_constant(item)])
        items[position] = _other(s, items[position], rank)
    return replace(arg, items=tuple(items))


def _rank_of(s: Subject, node: Node) -> int:
    known = (s.values.get((ref.name, ref.index)) for ref in (*node.refs(), Ref(node.name)))
    return next((len(value.layout.shape) for value in known if value), 1)


@edit(14, cues="dim dims axis")
def other_constant(s: Subject) -> Case:
    """A traced pattern ignores every number in it, and a tree often does."""
    arguments = ((node, dict[int | str, Arg](enumerate(node.args)) | node.kwargs) for node in _editable(s))
    places = [(node, key, arg) for node, given in arguments for key, arg in given.items() if _is_constant(arg)]
    node, key, old = s.pick([place for place in places if place[1] not in _FIXED_KEYWORDS])
    new = _other(s, old, _rank_of(s, node))
    # In every such call, as when q, k and v are all permuted in another way. Words mostly have to agree for a match.
    if s.chance(0.7 if isinstance(old, str) else 0.2):
        twins = {other.name: place for other, place, arg in places if (other.op, arg) == (node.op, old)}
    else:
        twins = {node.name: key}
    return replace(s.case, nodes=tuple(_with(n, twins[n.name], new) if n.name in twins else n for n in s.case.nodes))


def _with(node: Node, key: int | str, arg: Arg) -> Node:
    if isinstance(key, str):
        return replace(node, kwargs=node.kwargs | {key: arg})
    return replace(node, args=(*node.args[:key], arg, *node.args[key + 1 :]))


def _as_function(node: Node) -> Node:
    """Python's operators take no keywords."""
    names = {infix: name for name, infix in _INFIX.items()}
    if spelling_of(node.op).namespace != "operator" or name_of(node) not in names:
        return node
    return replace(node, op=f"torch.{names[name_of(node)]}")


@edit(5, cues="kwargs")
def extra_keyword(s: Subject) -> Case:
    """Any parameter that the call leaves at its default."""
    nodes = [node for node in map(_as_function, _editable(s)[:64]) if not node.op.startswith(("operator.", "ops."))]
    free = [(node, *parameter) for node in nodes for parameter in s.parameters(name_of(node))]
    free = [place for place in free if place[1] not in (*_FIXED_KEYWORDS, *place[0].kwargs)]
    named = [place for place in free if place[1] in s.bias.words]
    node, key, kind = s.pick(named if named and s.chance(0.7) else free)
    if key in _WORDS:
        return s.with_node(_with(node, key, s.pick(_WORDS[key])))
    rank = max(_rank_of(s, node), 1)
    choices: dict[str, list[Arg]] = {
        "ScalarType": [Const(dtype) for dtype in _dtypes(s)],
        "bool": [True],
        "number": [*_NUMBERS],
        "float": [0.5, 0.1, 2.0],
        "int": [*range(-rank, rank)] if "dim" in key else [0, 1, 2],
    }
    return s.with_node(_with(node, key, s.pick(next((some for word, some in choices.items() if word in kind), []))))


@edit(0.5, for_kernels=5)
def fewer_arguments(s: Subject) -> Case:
    """A keyword or the last argument is left at its default."""
    node = s.pick([node for node in s.case.nodes if node.kwargs or len(node.args) > 2])
    if node.kwargs:
        return s.with_node(without_keyword(s.pick(sorted(node.kwargs.keys() - {"device"})), node))
    return s.with_node(replace(node, args=node.args[:-1]))


@edit(1.5, for_kernels=0.5)
def other_spelling(s: Subject) -> Case:
    node = _as_function(s.pick([node for node in _editable(s) if not (is_custom(node) or mutates(node))]))
    name = name_of(node)
    if "dim" in node.kwargs and s.chance(0.2):
        return s.with_node(replace(node, kwargs={"axis" if k == "dim" else k: arg for k, arg in node.kwargs.items()}))
    if name in _INFIX and len(node.args) == 2 and not node.kwargs and s.chance(0.3):
        return s.with_node(replace(node, op=f"operator.{_INFIX[name]}"))
    return s.with_node(replace(node, op=f"{s.pick(('torch', 'Tensor', 'F', 'aten'))}.{name}"))


def _functions(s: Subject) -> list[Node]:
    nodes = map(_as_function, _editable(s))
    return [node for node in nodes if node.op.startswith(("torch.", "F.")) and not mutates(node)]


@edit(1.5, for_kernels=0)
def operands_by_keyword(s: Subject) -> Case:
    node = s.pick([node for node in _functions(s) if 0 < len(node.args) <= len(leading_parameters(node))])
    kept = s.choice.randrange(len(node.args))
    named = dict(zip(leading_parameters(node)[kept:], node.args[kept:], strict=False))
    return s.with_node(replace(node, args=node.args[:kept], kwargs=named | node.kwargs))


@edit(0.6)
def result_into_a_buffer(s: Subject) -> Case:
    """With `out=`, which a rewrite must neither drop nor hand to another call."""
    node = s.pick([node for node in _functions(s) if (node.name, None) in s.values])
    value = s.values[node.name, None]
    buffer = Input(s.new_name(), Layout(value.layout.shape), value.dtype)
    return replace(s.with_node(_with(node, "out", Ref(buffer.name))), inputs=(*s.case.inputs, buffer))


@edit(3)
def operand_order(s: Subject) -> Case:
    node = s.pick([node for node in _editable(s) if len(node.args) > 1 and not mutates(node)])
    places = [i for i, arg in enumerate(node.args) if isinstance(arg, Ref) or (type(arg) is float and i < 2)]
    if len(places) < 2:
        raise NothingToEdit
    first, second = s.choice.sample(places, 2)
    return s.with_node(_with(_with(node, first, node.args[second]), second, node.args[first]))


@edit(3, cues="cat stack getitem order sorted consecutive foreach")
def other_list(s: Subject) -> Case:
    """A list of tensors in another order, with one twice or one less, or with the empty vector that `cat` skips."""
    places = [(node, i, arg) for node in _editable(s) for i, arg in enumerate(node.args) if _lists_tensors(arg)]
    node, place, listed = s.pick(places)
    items, inputs = list(listed.items), s.case.inputs
    first, second = s.choice.randrange(len(items)), s.choice.randrange(len(items))
    match s.pick(("swap", "swap", "twice", "less", *["empty"] * (name_of(node) == "cat"))):
        case "swap":
            items[first], items[second] = items[second], items[first]
        case "twice":
            items[first : first + s.chance(0.5)] = [items[second]]
        case "less":
            del items[first]
        case "empty":
            inputs += (Input(s.new_name(), Layout((0,)), s.pick(inputs).dtype),)
            items.insert(first + s.chance(0.3), Ref(inputs[-1].name))
    return replace(s.with_node(_with(node, place, replace(listed, items=tuple(items)))), inputs=inputs)


def _lists_tensors(arg: Arg) -> TypeGuard[ListOf | TupleOf]:
    return isinstance(arg, ListOf | TupleOf) and bool(arg.items) and all(isinstance(item, Ref) for item in arg.items)


@edit(0, for_kernels=12)
def operator_of_its_kind(s: Subject) -> Case:
    """Operators of one kind share most of their lowering and their kernels, and each has some lines of its own."""
    nodes = (_as_function(node) for node in _editable(s) if not is_custom(node))
    node, kind = s.pick([(node, kind) for node in nodes for kind in _KINDS if name_of(node) in kind])
    kwargs = {key: arg for key, arg in node.kwargs.items() if key in ("dim", "keepdim")}
    args = tuple(arg.items[0] if isinstance(arg, ListOf | TupleOf) and arg.items else arg for arg in node.args[:2])
    changed = s.with_node(replace(node, op=f"torch.{(name := s.pick(kind))}", args=args, kwargs=kwargs))
    is_pair = name in _WITH_INDICES and (len(args) > 1 or "dim" in kwargs)
    used = {ref for user in s.case.nodes for ref in user.refs() if ref.name == node.name}
    used |= {ref for ref in s.case.outputs if ref.name == node.name}
    changed = edits.substituted(changed, {ref: Ref(ref.name, (ref.index or 0) if is_pair else None) for ref in used})
    return replace(changed, outputs=tuple(dict.fromkeys((*changed.outputs, *[Ref(node.name, 1)] * is_pair))))


@edit(1, for_kernels=0)
def related_operator(s: Subject) -> Case:
    pairs = [(node, pair) for node in _editable(s) for pair in _RELATIVES if name_of(node) in pair]
    node, pair = s.pick(pairs)
    name = name_of(node)
    return s.with_node(replace(node, op=node.op.replace(f".{name}", f".{pair[pair[0] == name]}", 1)))
