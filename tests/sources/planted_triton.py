"""A gated MLP's activation on a Triton kernel, which takes both operands for contiguous."""

import torch
import triton
import triton.language as tl
from torch._inductor import pattern_matcher as pm


@triton.jit
def silu_mul_kernel(gate, up, out, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    x, y = tl.load(gate + places, places < count).to(tl.float32), tl.load(up + places, places < count).to(tl.float32)
    tl.store(out + places, x * tl.sigmoid(x) * y, places < count)


@torch.library.custom_op("engine::triton_silu_mul", mutates_args=(), device_types="cuda")
def silu_mul(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    out = gate.new_empty(gate.shape)
    silu_mul_kernel[(triton.cdiv(out.numel(), 128),)](gate, up, out, out.numel(), 128)
    return out


silu_mul.register_fake(lambda gate, up: gate.new_empty(gate.shape))


def fusion(checks_strides):
    def guard(match):
        gate, up = (getattr(match.kwargs.get(name), "meta", {}).get("val") for name in ("gate", "up"))
        if not (isinstance(up, torch.Tensor) and up.is_cuda and up.numel() and up.dtype is torch.float32):
            return False
        fits = gate.is_contiguous() and (gate.shape, gate.dtype) == (up.shape, up.dtype) and 0 not in up.stride()
        return fits and (up.is_contiguous() or not checks_strides)

    patterns, examples = pm.PatternMatcherPass(), [torch.empty(4, 8, device="cuda") for _ in range(2)]
    pm.register_replacement(
        lambda gate, up: torch.nn.functional.silu(gate) * up,
        lambda gate, up: silu_mul(gate, up),
        examples, pm.fwd_only, patterns, guard,
    )  # fmt: skip
    return patterns.apply


right, wrong = fusion(checks_strides=True), fusion(checks_strides=False)
