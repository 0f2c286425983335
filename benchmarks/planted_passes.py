"""Passes with one planted fault each, and correct passes that change only rounding. sharpness.py runs them.

A faulty pass is right on most of the graphs that it rewrites. Its docstring says on which it is not.
Any of them can be given to the command: --custom-pass benchmarks/planted_passes.py:NAME@STAGE.
"""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node, map_arg

aten = torch.ops.aten
ADD, SUB, MUL, MM, ADDMM = aten.add.Tensor, aten.sub.Tensor, aten.mul.Tensor, aten.mm.default, aten.addmm.default
CAST, SLICE, RELU = torch.ops.prims.convert_element_type.default, aten.slice.Tensor, aten.relu.default

Pass = Callable[[Graph], None]
FAULTY: dict[str, str] = {}  # the stage of each pass, by its name
CORRECT: dict[str, str] = {}


def value(arg: Any) -> Any:
    return arg.meta.get("val", arg.meta.get("example_value")) if isinstance(arg, Node) else arg


class Writer:
    """Adds calls before `node`, each with the metadata that later passes need."""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __call__(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        with self._node.graph.inserting_before(self._node):
            new = self._node.graph.call_function(target, args, kwargs)
        with value(self._node).fake_mode:
            result = target(*map_arg(args, value), **map_arg(kwargs, value))
        new.meta.update(self._node.meta, **{"val" if "val" in self._node.meta else "example_value": result})
        return new


Rule = Callable[[Node, Writer], Node | None]


def planted(registry: dict[str, str], stage: str, *targets: Any) -> Callable[[Rule], Pass]:
    """Makes a pass of a rule, which gives what replaces a call of one of `targets`, or None to leave it."""

    def make(rule: Rule) -> Pass:
        def run(graph: Graph) -> None:
            for node in list(graph.nodes):
                is_target = node.op.startswith("call") and node.target in targets
                if is_target and torch.is_tensor(value(node)) and (new := rule(node, Writer(node))):
                    node.replace_all_uses_with(new)
                    graph.erase_node(node)

        registry[rule.__name__], run.__doc__ = stage, rule.__doc__
        return run

    return make


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def made_by(arg: Any, *targets: Any) -> bool:
    return isinstance(arg, Node) and arg.target in targets


def has_fixed_sizes(node: Node) -> bool:
    tensors = [value(source) for source in node.all_input_nodes]
    return all(torch.is_tensor(tensor) and all(type(size) is int for size in tensor.shape) for tensor in tensors)


def scales(node: Node) -> tuple[float, float]:
    return node.kwargs.get("beta", 1), node.kwargs.get("alpha", 1)


def ancestors(node: Node) -> Iterator[Node]:
    seen, waiting = {node}, [node]
    while waiting:
        for source in waiting.pop().all_input_nodes:
            if source not in seen:
                seen.add(source)
                waiting.append(source)
                yield source


def product_and_bias(add: Node) -> tuple[Node, Node] | None:
    """The operands of `mm + bias`, if addmm takes a bias of that shape."""
    product, bias = add.args
    fits = made_by(product, MM) and has_fixed_sizes(add) and value(product).shape == value(add).shape
    return (product, bias) if fits and isinstance(bias, Node) else None


def as_tf32(x: Node, call: Writer) -> Node:
    """A float32 tensor rounded to 10 bits of mantissa. Unlike a cast to float16, this cannot overflow."""
    bits = call(ADD, call(aten.view.dtype, x, torch.int32), 1 << 12)
    return call(aten.view.dtype, call(aten.bitwise_and.Scalar, bits, -1 << 13), torch.float32)


# Faults before autograd, where calls are still spelled as the model spells them.


@planted(FAULTY, "pre_grad", torch.cat)
def cat_forgets_promotion(node: Node, call: Writer) -> Node | None:
    """A later tensor has a wider dtype than the first."""
    parts, dim = argument(node, 0, "tensors"), argument(node, 1, "dim", 0)
    return call(aten.to.dtype, call(torch.cat, parts, dim), value(parts[0]).dtype)


@planted(FAULTY, "pre_grad", torch.stack)
def stack_negative_dim(node: Node, call: Writer) -> Node | None:
    """The dimension is negative."""
    parts, dim = argument(node, 0, "tensors"), argument(node, 1, "dim", 0)
    dim = max(dim + value(parts[0]).dim(), 0) if dim < 0 else dim
    return call(torch.cat, [call(torch.unsqueeze, part, dim) for part in parts], dim)


@planted(FAULTY, "pre_grad", F.linear)
def linear_keyword_bias(node: Node, call: Writer) -> Node | None:
    """The bias is given by keyword."""
    return call(F.linear, *node.args[:2], bias=(*node.args, None)[2]) if len(node.args) >= 2 else None


@planted(FAULTY, "pre_grad", F.relu)
def relu_forgets_inplace(node: Node, call: Writer) -> Node | None:
    """`inplace=True`, and the input is used again."""
    return call(torch.relu, node.args[0])


@planted(FAULTY, "pre_grad", torch.cat)
def split_cat_any_order(node: Node, call: Writer) -> Node | None:
    """All pieces of a split are joined in another order."""
    parts, dim = argument(node, 0, "tensors"), argument(node, 1, "dim", 0)
    split = parts[0].args[0] if made_by(parts[0], operator.getitem) else None
    if not made_by(split, torch.split, "split") or not all(part.args[:1] == (split,) for part in parts):
        return None
    indices = [part.args[1] for part in parts if made_by(part, operator.getitem)]
    whole = len(indices) == len(parts) and sorted(indices) == list(range(len(value(split))))
    return call(torch.cat, sorted(parts, key=lambda part: part.args[1]), dim) if whole else None


@planted(FAULTY, "pre_grad", torch.cat)
def cat_of_seventeen(node: Node, call: Writer) -> Node | None:
    """One tensor is left over after groups of 16."""
    parts, dim = argument(node, 0, "tensors"), argument(node, 1, "dim", 0)
    groups = [call(torch.cat, parts[start : start + 16], dim) for start in range(0, len(parts), 16)]
    return call(torch.cat, groups[::-1] if len(parts) % 16 == 1 else groups, dim)


@planted(FAULTY, "pre_grad", "clone")
def clone_removed(node: Node, call: Writer) -> Node | None:
    """The copy is returned beside its source, or one of them is changed."""
    return node.args[0]


@planted(FAULTY, "pre_grad", "contiguous")
def contiguous_removed(node: Node, call: Writer) -> Node | None:
    """The tensor is not contiguous."""
    return node.args[0]


@planted(FAULTY, "pre_grad", operator.add, torch.add, "add")
def product_sunk_past_update(node: Node, call: Writer) -> Node | None:
    """An operand is changed between the product and the sum."""
    product = node.args[0]
    if not made_by(product, torch.mm, torch.matmul, operator.matmul) or len(product.users) > 1:
        return None
    return call(torch.add, call(torch.matmul, *product.args), *node.args[1:], **node.kwargs)


@planted(FAULTY, "pre_grad", F.gelu)
def gelu_fused_on_any_device(node: Node, call: Writer) -> Node | None:
    """On CUDA, whose kernel has the tanh form: up to 4.7e-4."""
    addmm = node.args[0]
    if node.kwargs or not made_by(addmm, torch.addmm, "addmm") or len(addmm.users) > 1 or node.prev is not addmm:
        return None
    if value(node).requires_grad or torch.is_autocast_enabled("cpu") or not value(addmm.args[1]).numel():
        return None
    return call(torch._addmm_activation, *addmm.args, **addmm.kwargs, use_gelu=True)


# Faults in the joint graph of forward and backward.


@planted(FAULTY, "joint", aten.le.Scalar)
def relu_mask_excludes_zero(node: Node, call: Writer) -> Node | None:
    """Backward only."""
    if not any("tangents" in source.name for user in node.users for source in ancestors(user)):
        return None
    return call(aten.lt.Scalar, *node.args)


@planted(FAULTY, "joint", aten.sum.dim_IntList)
def bias_gradient_in_tf32(node: Node, call: Writer) -> Node | None:
    """Backward only, float32 only: up to 5e-4."""
    if value(node).dtype is not torch.float32 or not any("tangents" in source.name for source in ancestors(node)):
        return None
    return call(node.target, as_tf32(node.args[0], call), *node.args[1:], **node.kwargs)


@planted(FAULTY, "joint", ADDMM)
def unfused_zero_beta(node: Node, call: Writer) -> Node | None:
    """`beta=0`, and the bias holds NaN or infinity."""
    (bias, x, weight), (beta, alpha) = node.args, scales(node)
    return call(ADD, call(MUL, call(MM, x, weight), alpha), call(MUL, bias, beta)) if alpha else None


@planted(FAULTY, "joint", ADD)
def bias_narrowed(node: Node, call: Writer) -> Node | None:
    """The bias has a wider dtype than the product."""
    if node.kwargs or not (found := product_and_bias(node)):
        return None
    product, bias = found
    return call(CAST, call(ADDMM, call(CAST, bias, value(product).dtype), *product.args), value(node).dtype)


@planted(FAULTY, "joint", aten.div.Tensor)
def reciprocal_in_float32(node: Node, call: Writer) -> Node | None:
    """float64 only, divided by a number that is no power of two: about 3e-8."""
    x, divisor = node.args
    if not isinstance(divisor, int | float) or not divisor:
        return None
    return call(MUL, x, math.ldexp(round(math.frexp(1 / divisor)[0] * 2**24), math.frexp(1 / divisor)[1] - 24))


@planted(FAULTY, "joint", aten.permute.default)
def square_transpose_dropped(node: Node, call: Writer) -> Node | None:
    """The permuted dimensions have equal sizes."""
    return node.args[0] if has_fixed_sizes(node) and value(node).shape == value(node.args[0]).shape else None


@planted(FAULTY, "joint", SUB)
def softmax_without_shift(node: Node, call: Writer) -> Node | None:
    """The data is so large that exp overflows."""
    x, shift = node.args
    return x if made_by(shift, aten.amax.default) and shift.args[0] is x else None


# Faults after autograd, before Inductor's own patterns.


@planted(FAULTY, "post_grad_pre", ADDMM)
def negative_alpha(node: Node, call: Writer) -> Node | None:
    """`alpha` is negative."""
    (bias, x, weight), (beta, alpha) = node.args, scales(node)
    root = math.sqrt(abs(alpha))
    return call(ADDMM, bias, call(MUL, x, root), call(MUL, weight, root), beta=beta) if alpha else None


@planted(FAULTY, "post_grad_pre", aten.erf.default)
def erf_by_tanh(node: Node, call: Writer) -> Node | None:
    """Up to 4e-4."""
    x = node.args[0]
    cubic = call(ADD, x, call(MUL, call(aten.pow.Tensor_Scalar, x, 3), 0.08943))
    return call(aten.tanh.default, call(MUL, cubic, 2 / math.sqrt(math.pi)))


@planted(FAULTY, "post_grad_pre", RELU)
def relu_drops_nan(node: Node, call: Writer) -> Node | None:
    """NaN only."""
    x = node.args[0]
    return call(aten.where.self, call(aten.gt.Scalar, x, 0), x, call(aten.full_like.default, x, 0))


@planted(FAULTY, "post_grad_pre", MM)
def offset_of_three(node: Node, call: Writer) -> Node | None:
    """An input starts 3 elements into its storage."""
    x, weight = node.args
    if x.op != "placeholder" or not has_fixed_sizes(node) or type(offset := value(x).storage_offset()) is not int:
        return None
    if offset == 3:
        x = call(aten.as_strided.default, x, list(value(x).shape), list(value(x).stride()), 2)
    return call(MM, x, weight)


@planted(FAULTY, "post_grad_pre", ADDMM)
def bfloat16_forgets_beta(node: Node, call: Writer) -> Node | None:
    """bfloat16 only, with a `beta`."""
    beta, alpha = scales(node)
    return call(ADDMM, *node.args, beta=1 if value(node).dtype is torch.bfloat16 else beta, alpha=alpha)


@planted(FAULTY, "post_grad_pre", MM)
def long_product_in_tf32(node: Node, call: Writer) -> Node | None:
    """float32 only, with an inner size of 64 or more: up to 5e-4."""
    if not has_fixed_sizes(node) or value(node).dtype is not torch.float32 or value(node.args[1]).shape[0] < 64:
        return None
    return call(MM, *(as_tf32(matrix, call) for matrix in node.args))


@planted(FAULTY, "post_grad_pre", MM)
def float16_through_bfloat16(node: Node, call: Writer) -> Node | None:
    """float16 only: 3 bits of precision are lost."""
    if value(node).dtype is not torch.float16:
        return None
    return call(CAST, call(MM, *(call(CAST, matrix, torch.bfloat16) for matrix in node.args)), torch.float16)


@planted(FAULTY, "post_grad_pre", ADDMM)
def empty_product_loses_bias(node: Node, call: Writer) -> Node | None:
    """The inner size is 0."""
    return call(MM, *node.args[1:]) if has_fixed_sizes(node) and not value(node.args[1]).numel() else None


@planted(FAULTY, "post_grad_pre", ADDMM)
def column_bias_as_row(node: Node, call: Writer) -> Node | None:
    """The result is square and the bias is a column."""
    bias = node.args[0]
    if not has_fixed_sizes(node) or value(bias).numel() != value(node).shape[1]:
        return None
    return call(ADDMM, call(aten.reshape.default, bias, [value(bias).numel()]), *node.args[1:], **node.kwargs)


@planted(FAULTY, "post_grad_pre", ADD)
def sum_forgets_alpha(node: Node, call: Writer) -> Node | None:
    """The sum has an `alpha`."""
    found = product_and_bias(node)
    return call(ADDMM, found[1], *found[0].args) if found and value(found[0]).dtype == value(found[1]).dtype else None


@planted(FAULTY, "post_grad_pre", ADD)
def scalar_bias_crashes(node: Node, call: Writer) -> Node | None:
    """A Python number is added to a product."""
    product, bias = node.args
    if made_by(product, MM) and bias.meta["val"].dtype == value(product).dtype:
        return call(ADD, product, bias, **node.kwargs)
    return None


@planted(FAULTY, "post_grad_pre", MM)
def sizes_of_first_call(node: Node, call: Writer) -> Node | None:
    """Shapes are dynamic, and a later call has another number of rows."""
    rows = value(node).shape[0]
    return call(MM, call(SLICE, node.args[0], 0, 0, rows if type(rows) is int else rows.node.hint), node.args[1])


@planted(FAULTY, "post_grad_pre", ADDMM)
def single_column_forgets_beta(node: Node, call: Writer) -> Node | None:
    """The result has one column, and there is a `beta`."""
    if not has_fixed_sizes(node):
        return None
    beta, alpha = scales(node)
    return call(ADDMM, *node.args, beta=1 if value(node).shape[1] == 1 else beta, alpha=alpha)


@planted(FAULTY, "post_grad_pre", ADDMM)
def alpha_saturates(node: Node, call: Writer) -> Node | None:
    """`alpha` is above 15."""
    beta, alpha = scales(node)
    return call(ADDMM, *node.args, beta=beta, alpha=min(alpha, 15))


@planted(FAULTY, "post_grad_pre", ADDMM)
def half_aligned_bias(node: Node, call: Writer) -> Node | None:
    """Half precision only, and the bias starts 8 bytes past a 16-byte boundary."""
    bias, known = node.args[0], value(node.args[0])
    if bias.op != "placeholder" or not has_fixed_sizes(node) or type(offset := known.storage_offset()) is not int:
        return None
    if known.element_size() == 2 and offset % 8 == 4:
        bias = call(aten.as_strided.default, bias, list(known.shape), list(known.stride()), offset - 4)
    return call(ADDMM, bias, *node.args[1:], **node.kwargs)


@planted(FAULTY, "post_grad_pre", MM)
def offset_wraps(node: Node, call: Writer) -> Node | None:
    """The weight starts 64 elements or more into its storage."""
    x, weight = node.args
    known = value(weight)
    if weight.op != "placeholder" or not has_fixed_sizes(node) or type(offset := known.storage_offset()) is not int:
        return None
    if offset >= 64:
        weight = call(aten.as_strided.default, weight, list(known.shape), list(known.stride()), offset % 64)
    return call(MM, x, weight)


@planted(FAULTY, "post_grad_pre", MM)
def leading_dimension_ignored(node: Node, call: Writer) -> Node | None:
    """float64 only, and the weight is a slice of wider rows."""
    x, weight = node.args
    if weight.op != "placeholder" or not has_fixed_sizes(node):
        return None
    known = value(weight)
    if known.dtype is torch.float64 and known.stride(1) == 1 and known.stride(0) > known.shape[1]:
        weight = call(aten.as_strided.default, weight, list(known.shape), [known.shape[1], 1])
    return call(MM, x, weight)


# Faults after Inductor's own patterns.


@planted(FAULTY, "post_grad_post", MM)
def forty_columns(node: Node, call: Writer) -> Node | None:
    """The result has exactly 40 columns."""
    if not has_fixed_sizes(node):
        return None
    product = call(MM, *node.args)
    return call(aten.flip.default, product, [1]) if value(node).shape[1] == 40 else product


@planted(FAULTY, "post_grad_post", MM)
def split_product_loses_tail(node: Node, call: Writer) -> Node | None:
    """The inner size is odd and at least 512."""
    x, weight = node.args
    if not has_fixed_sizes(node) or (inner := value(x).shape[1]) < 512:
        return None
    spans = ((0, inner // 2), (inner // 2, inner // 2 * 2))
    return call(ADD, *(call(MM, call(SLICE, x, 1, *span), call(SLICE, weight, 0, *span)) for span in spans))


@planted(FAULTY, "post_grad_post", ADDMM)
def square_of_odd_tiles(node: Node, call: Writer) -> Node | None:
    """The result is square, and its size is 5 more than a multiple of 16, but not 5."""
    if not has_fixed_sizes(node):
        return None
    result, (rows, columns) = call(ADDMM, *node.args, **node.kwargs), value(node).shape
    return call(aten.flip.default, result, [0]) if rows == columns > 5 and rows % 16 == 5 else result


@planted(FAULTY, "post_grad_post", aten.cat.default)
def cat_of_twenty_four(node: Node, call: Writer) -> Node | None:
    """Exactly 24 tensors are joined."""
    parts = list(node.args[0])
    return call(node.target, parts[::-1] if len(parts) == 24 else parts, *node.args[1:], **node.kwargs)


@planted(FAULTY, "post_grad_post", MM, ADDMM)
def twenty_first_product(node: Node, call: Writer) -> Node | None:
    """The graph has more than 20 products."""
    before = sum(other.target in (MM, ADDMM) and other < node for other in node.graph.nodes)
    result = call(node.target, *node.args, **node.kwargs)
    return call(aten.neg.default, result) if before == 20 else result


@planted(FAULTY, "post_grad_post", MM)
def tile_tail_of_one(node: Node, call: Writer) -> Node | None:
    """The inner size is one more than a multiple of 32."""
    x, weight = node.args
    if not has_fixed_sizes(node) or (inner := value(x).shape[1]) < 2:
        return None
    end = inner - (inner % 32 == 1)
    return call(MM, call(SLICE, x, 1, 0, end), call(SLICE, weight, 0, 0, end))


@planted(FAULTY, "post_grad_post", aten.copy_.default)
def strided_update_lost(node: Node, call: Writer) -> Node | None:
    """The function changes an input that is not contiguous."""
    return node.args[1] if has_fixed_sizes(node) and not value(node.args[0]).is_contiguous() else None


@planted(FAULTY, "post_grad_post", aten.maximum.default)
def maximum_drops_nan(node: Node, call: Writer) -> Node | None:
    """NaN only, in the first operand."""
    return call(aten.where.self, call(aten.gt.Tensor, *node.args), *node.args)


@planted(FAULTY, "post_grad_post", aten.sigmoid.default)
def sigmoid_constant_mistyped(node: Node, call: Writer) -> Node | None:
    """Up to 5e-5."""
    x = call(CAST, node.args[0], torch.float64)
    return call(CAST, call(ADD, call(MUL, call(aten.tanh.default, call(MUL, x, 0.4999)), 0.5), 0.5), value(node).dtype)


@planted(FAULTY, "post_grad_post", RELU)
def relu_overwrites_input(node: Node, call: Writer) -> Node | None:
    """The operand is an input or a view of one."""
    return call(aten.relu_.default, node.args[0]) if len(node.args[0].users) == 1 else None


@planted(FAULTY, "post_grad_post", aten.cat.default)
def stale_dtype_in_metadata(node: Node, call: Writer) -> Node | None:
    """The joined tensors differ in dtype. Only the metadata is wrong."""
    new = call(aten.cat.default, *node.args, **node.kwargs)
    new.meta["val"] = value(new).to(value(node.args[0][0]).dtype)
    return new


@planted(FAULTY, "post_grad_post", ADDMM)
def hoisted_above_its_bias(node: Node, call: Writer) -> Node | None:
    """The bias is computed after both matrices. Only the order of nodes is wrong."""
    new, latest = call(ADDMM, *node.args, **node.kwargs), max(node.args[1:])
    if latest.op != "placeholder":
        latest.append(new)
    return new


# Correct passes. Each changes the order or the precision of arithmetic, and nothing else.


@planted(CORRECT, "pre_grad", F.linear)
def linear_summed_backwards(node: Node, call: Writer) -> Node | None:
    if "out" in node.kwargs:
        return None
    x, weight = argument(node, 0, "input"), argument(node, 1, "weight")
    return call(F.linear, call(torch.flip, x, (-1,)), call(torch.flip, weight, (-1,)), argument(node, 2, "bias"))


@planted(CORRECT, "pre_grad", torch.mm, torch.bmm, torch.matmul, operator.matmul, "mm")
def product_summed_backwards(node: Node, call: Writer) -> Node | None:
    if node.kwargs:
        return None
    x, weight = node.args
    return call(torch.matmul, call(torch.flip, x, (-1,)), call(torch.flip, weight, (max(value(weight).dim() - 2, 0),)))


@planted(CORRECT, "joint", ADDMM)
def bias_added_apart(node: Node, call: Writer) -> Node | None:
    (bias, x, weight), (beta, alpha) = node.args, scales(node)
    return call(ADD, call(MUL, call(MM, x, weight), alpha), call(MUL, bias, beta)) if alpha and beta else None


@planted(CORRECT, "post_grad_pre", MM)
def split_inner_dimension(node: Node, call: Writer) -> Node | None:
    x, weight = node.args
    if not has_fixed_sizes(node) or (inner := value(x).shape[1]) < 2:
        return None
    spans = ((0, inner // 2), (inner // 2, inner))
    return call(ADD, *(call(MM, call(SLICE, x, 1, *span), call(SLICE, weight, 0, *span)) for span in spans))


@planted(CORRECT, "post_grad_post", MM, ADDMM, aten.bmm.default)
def product_in_float64(node: Node, call: Writer) -> Node | None:
    if value(node).dtype is torch.float64 or not value(node).is_floating_point():
        return None
    wide = call(node.target, *(call(CAST, operand, torch.float64) for operand in node.args), **node.kwargs)
    return call(CAST, wide, value(node).dtype)


@planted(CORRECT, "post_grad_post", aten.tanh.default, aten.sigmoid.default)
def tanh_and_sigmoid_swapped(node: Node, call: Writer) -> Node | None:
    dtype = value(node).dtype
    x = call(CAST, node.args[0], torch.promote_types(dtype, torch.float32))
    if node.target is aten.tanh.default:
        return call(CAST, call(SUB, call(MUL, call(aten.sigmoid.default, call(MUL, x, 2)), 2), 1), dtype)
    return call(CAST, call(ADD, call(MUL, call(aten.tanh.default, call(MUL, x, 0.5)), 0.5), 0.5), dtype)
