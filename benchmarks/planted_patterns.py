"""Pattern passes as serving engines write them. Each faulty one is right on the example that it is registered with."""

import torch
import torch.nn.functional as F
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._inductor import pattern_matcher as pm

aten = torch.ops.aten
FAULTY, CORRECT = {}, {}


class Fusion:
    """One traced pattern. Its guard is given what each of the pattern's arguments is."""

    def __init__(self, pattern, replacement, examples, guard=lambda *_: True, **options):
        self.patterns = pm.PatternMatcherPass()
        self.registration, self.guard = (pattern, replacement, examples), guard
        self.options = options

    def __call__(self, graph):
        if not self.patterns.patterns:  # tracing all of this file's patterns when it loads would take seconds
            with torch._guards.tracing(None), torch._subclasses.fake_tensor.unset_fake_temporarily():
                pm.register_replacement(*self.registration, pm.fwd_only, self.patterns, self.check, **self.options)
        self.patterns.apply(graph)

    def check(self, match):
        code = self.registration[0].__code__
        given = [match.kwargs.get(name) for name in code.co_varnames[: code.co_argcount]]
        scalars = len(self.options.get("scalar_workaround", ()))
        values = [arg.meta["val"] if isinstance(arg, torch.fx.Node) else arg for arg in given]
        tensors, numbers = values[: len(values) - scalars], values[len(values) - scalars :]
        plain = all(isinstance(t, torch.Tensor) for t in tensors) and all(type(n) in (int, float) for n in numbers)
        # Before 2.16, torch's matcher overlooks keywords that the pattern does not spell.
        keywords = {key for node in match.nodes for key in node.kwargs} & {"alpha", "dtype", "rounding_mode"}
        return plain and not keywords and bool(self.guard(*values))


class Manager:
    def __init__(self, *passes):
        self.passes = passes

    def __call__(self, graph):
        for inner in self.passes:
            inner(graph)


def plant(table, name, fusion):
    table[name], globals()[name] = "post_grad_pre", fusion


def kernel(function):
    """A custom operator whose result is contiguous, and like its first operand."""
    op = torch.library.custom_op(f"planted::{function.__name__}", mutates_args=())(function)
    op.register_fake(lambda x, *_: x.new_empty(x.shape))
    return op


def floats(x, *others):
    return x.is_floating_point() and x.dim() > 0 and all(other.dtype == x.dtype for other in others)


def alike(x, *others):
    """Also contiguous, since eager's result would otherwise have other strides than a kernel's."""
    return floats(x, *others) and all(t.shape == x.shape and t.is_contiguous() for t in (x, *others))


def per_column(x, *weights):
    return alike(x) and floats(x, *weights) and x.numel() > 0 and all(w.shape == x.shape[-1:] for w in weights)


def owns_its_storage(x):
    """For an operand that is written. Inductor copies it as if it began its storage."""
    return x.storage_offset() == 0


def rows(dtype=torch.float32):
    return torch.empty(4, 16, dtype=dtype)


# RMSNorm


def rms_norm(x, weight, eps):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@kernel
def fused_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return (wide * weight / (wide.square().mean(-1, keepdim=True) + eps).sqrt()).to(x.dtype).contiguous()


@kernel
def blocked_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x[..., :64].square().mean(-1, keepdim=True) + eps) * weight


@kernel
def second_dim_rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return x * torch.rsqrt(x.square().mean(min(1, x.dim() - 1), keepdim=True) + eps) * weight


def norm_fusion(replacement, guard=lambda x, weight, eps: per_column(x, weight) and eps > 0):
    return Fusion(rms_norm, replacement, [rows(), torch.empty(16)], guard, scalar_workaround={"eps": 1e-6})


plant(CORRECT, "rms_norm_fused", norm_fusion(lambda x, weight, eps: fused_rms_norm(x, weight, eps)))
# Wrong when epsilon is not the example's.
plant(FAULTY, "rms_norm_fixed_eps", norm_fusion(lambda x, weight, eps: fused_rms_norm(x, weight, 1e-6)))
# Wrong when a row is longer than one block.
plant(FAULTY, "rms_norm_one_block", norm_fusion(lambda x, weight, eps: blocked_rms_norm(x, weight, eps)))
# Wrong when the input has more than two dimensions.
plant(FAULTY, "rms_norm_two_dims", norm_fusion(lambda x, weight, eps: second_dim_rms_norm(x, weight, eps)))
# Wrong when the weight has another dtype.
plant(
    FAULTY,
    "rms_norm_weight_dtype",
    norm_fusion(
        lambda x, weight, eps: fused_rms_norm(x, weight, eps),
        lambda x, weight, eps: per_column(x, weight.to(x.dtype)) and eps > 0,
    ),
)


# A residual sum, by an operator that works in place


def scaled_residual(x, residual, scale):
    return x * scale + residual


@torch.library.custom_op("planted::add_scaled_", mutates_args=("residual",))
def add_scaled_(residual: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    residual.add_(x * scale)


def functional_residual(x, residual, scale):
    return auto_functionalized(torch.ops.planted.add_scaled_.default, residual=residual, x=x, scale=scale)[1]


def residual_fusion(replacement):
    examples = [rows(), rows(), torch.empty(16)]

    def guard(x, residual, scale):
        return alike(x, residual) and per_column(x, scale) and owns_its_storage(residual)

    return Fusion(scaled_residual, replacement, examples, guard)


plant(CORRECT, "residual_fused", residual_fusion(functional_residual))


# The same operator in the pattern: its result is scaled by another operator


@torch.library.custom_op("planted::scale_into", mutates_args=("out",))
def scale_into(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor) -> None:
    out.copy_(x / scale)


@torch.library.custom_op("planted::silu_scale_into", mutates_args=("out",))
def silu_scale_into(out: torch.Tensor, x: torch.Tensor, scale: torch.Tensor, per_tensor: bool) -> None:
    out.copy_(F.silu(x) / (scale.flatten()[0] if per_tensor else scale))


def silu_then_scale(out, x, scale):
    return auto_functionalized(torch.ops.planted.scale_into.default, out=out, x=F.silu(x), scale=scale)[1]


def scale_fusion(per_tensor):
    def fused(out, x, scale):
        op = torch.ops.planted.silu_scale_into.default
        return auto_functionalized(op, out=out, x=x, scale=scale, per_tensor=per_tensor)[1]

    examples = [rows(), rows(), torch.empty(1)]
    return Fusion(silu_then_scale, fused, examples, lambda out, x, scale: floats(x, out, scale) and scale.numel())


plant(CORRECT, "scale_fused", scale_fusion(per_tensor=False))
# Wrong when the scale has several values. The operators work in place.
plant(FAULTY, "scale_per_tensor", scale_fusion(per_tensor=True))


# Gated MLP


def gate(x, up):
    return F.silu(x) * up


@kernel
def silu_mul(x: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(x) * up


@kernel
def silu_mul_from_storage(x: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return F.silu(x) * up.as_strided(up.shape, up.stride(), up.storage_offset() // 4 * 4)


@kernel
def silu_mul_by_exp(x: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return x * x.exp() / (1 + x.exp()) * up


@kernel
def silu_mul_by_eights(x: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    whole, out = x.shape[-1] // 8 * 8 if x.shape[-1] > 8 else None, torch.zeros_like(x)
    out[..., :whole] = (F.silu(x) * up)[..., :whole]
    return out


def gate_fusion(op):
    return Fusion(gate, lambda x, up: op(x, up), [rows(), rows()], alike)


# Wrong when an operand starts inside its storage.
plant(FAULTY, "gate_aligned_loads", gate_fusion(silu_mul_from_storage))
# Wrong when the data is so large that exp overflows.
plant(FAULTY, "gate_overflows", gate_fusion(silu_mul_by_exp))
# Wrong when the size is no multiple of 8.
plant(FAULTY, "gate_loses_tail", gate_fusion(silu_mul_by_eights))


# Rotary embedding


def rotary(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


@kernel
def fused_rotary(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    half = x.shape[-1] // 2
    turned = x.roll(half, -1) * sin
    turned[..., :half].neg_()
    return torch.addcmul(turned, x, cos).contiguous()


def rotary_fusion(replacement, guard):
    def checked(x, cos, sin):
        fits = x.dim() == 4 and x.shape[-1] % 2 == 0 and x.numel() and cos.shape == sin.shape
        return fits and alike(x) and alike(cos, sin) and floats(x, cos) and guard(x, cos)

    return Fusion(rotary, replacement, [torch.empty(2, 3, 5, 8), torch.empty(5, 8), torch.empty(5, 8)], checked)


def shared_by_heads(x, cos, sin):
    return fused_rotary(x, *(table.flatten(0, -3)[0] if table.dim() > 2 else table for table in (cos, sin)))


plant(
    CORRECT,
    "rotary_fused",
    rotary_fusion(lambda x, cos, sin: fused_rotary(x, cos, sin), lambda x, cos: cos.shape == x.shape[-2:]),
)
# Wrong when each head has its own table.
plant(FAULTY, "rotary_one_table", rotary_fusion(shared_by_heads, lambda x, cos: cos.shape == x.shape[-cos.dim() :]))


# Masks and quantization


def masked_softmax(x, mask):
    return (x - (mask == 0) * 1e4).softmax(-1)


def softmax_where_one(x, mask):
    return (x - (mask != 1) * 1e4).softmax(-1)


def quantize(x, scale):
    return (x / scale).round().clamp(-128, 127).to(torch.int8)


def quantize_symmetric(x, scale):
    return (x / scale).round().clamp(-127, 127).to(torch.int8)


# Wrong when the mask holds more than 0 and 1.
plant(
    FAULTY,
    "mask_of_ones",
    Fusion(
        masked_softmax,
        softmax_where_one,
        [rows(), rows(torch.int64)],
        lambda x, mask: alike(x) and x.shape == mask.shape,
    ),
)
# Wrong when a value reaches -128.
plant(FAULTY, "quantize_symmetric_range", Fusion(quantize, quantize_symmetric, [rows(), torch.empty(1)], floats))


# Trees with handlers


def tree_pass(pattern, handler):
    patterns = pm.PatternMatcherPass()
    pm.register_graph_pattern(pattern, pass_dict=patterns)(handler)
    return patterns.apply


def sum_of_last_dim(match, x, y, dims):
    values = [arg.meta["val"] if isinstance(arg, torch.fx.Node) else None for arg in (x, y)]
    if (
        all(isinstance(v, torch.Tensor) for v in values)
        and alike(*values)
        and not match.output_node().kwargs
        and len(dims or ()) == 1
    ):
        match.replace_by_example(lambda x, y: torch.linalg.vecdot(x, y), [x, y])


def tree_of_dot():
    product = pm.CallFunction(aten.mul.Tensor, pm.KeywordArg("x"), pm.KeywordArg("y"))
    return pm.CallFunction(aten.sum.dim_IntList, product, pm.KeywordArg("dims"))


def drop_double_transpose(match, x):
    if match.output_node().meta["val"].shape == x.meta["val"].shape and not any(
        u.op == "output" for u in match.output_node().users
    ):
        match.replace_by_example(lambda x: x.sin(), [x])


def tree_of_transposes():
    inner = pm.CallFunction(aten.sin.default, pm.CallFunction(aten.permute.default, pm.KeywordArg("x"), pm.Ignored()))
    return pm.CallFunction(aten.permute.default, inner, pm.Ignored())


# Wrong when the sum, which the tree leaves open, is over another dimension.
plant(FAULTY, "dot_ignores_dim", Manager(tree_pass(tree_of_dot(), sum_of_last_dim)))
# Wrong when the two permutations do not undo each other.
plant(FAULTY, "transposes_cancel", Manager(tree_pass(tree_of_transposes(), drop_double_transpose)))


# Managers


def conv_then_bias(x, weight, bias):
    return F.conv2d(x, weight) + bias[:, None, None]


def conv_with_bias(x, weight, bias):
    return F.conv2d(x, weight, bias)


def conv_fusion():
    examples = [torch.empty(2, 3, 6, 6), torch.empty(4, 3, 3, 3), torch.empty(4)]

    def guard(x, weight, bias):
        plain = x.dtype in (torch.float32, torch.float64) and alike(x) and alike(weight) and x.numel()
        return plain and floats(x, weight, bias) and x.dim() == 4 and bias.shape == weight.shape[:1]

    return Fusion(conv_then_bias, conv_with_bias, examples, guard)


plant(CORRECT, "manager_of_three", Manager(conv_fusion(), gate_fusion(silu_mul), residual_fusion(functional_residual)))
# Wrong when the size is no multiple of 8. Its other two patterns are correct.
plant(FAULTY, "manager_with_one_fault", Manager(conv_fusion(), rms_norm_fused, gate_fusion(silu_mul_by_eights)))  # noqa: F821


def sixty_five_products(graph):
    """Products of one input are joined, in groups that a kernel takes at most 64 of."""
    products = graph.find_nodes(op="call_function", target=aten.mm.default)
    for product in products[64:]:
        if (
            product.meta["val"].shape == products[0].meta["val"].shape
            and product.meta["val"].dtype == products[0].meta["val"].dtype
        ):
            product.args = products[0].args


FAULTY["sixty_five_products"] = "post_grad_pre"
