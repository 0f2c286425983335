"""Last calls of a strand. Nothing follows them, so their shapes need not be known, and rarer operators come cheap."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from fuzzer.model.case import Const
from fuzzer.model.operators import QUANTIZED
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources import sketch
from fuzzer.sources.builder import MAX_ELEMENTS
from fuzzer.sources.steps.strand import ANY, INTEGERS, MAX_RANK, NUMBERS, Strand

GROWTH = 8
_EXACT = (*INTEGERS, "bool")


class LastStep(NamedTuple):
    write: Callable[[Strand], Any]
    dtypes: Sequence[str]
    ranks: range
    trains: bool

    def suits(self, s: Strand) -> bool:
        fits = s.dtype in self.dtypes and s.rank in self.ranks and s.numel * GROWTH <= MAX_ELEMENTS
        return fits and (self.trains or not s.b.setting.training)


def _group(
    dtypes: Sequence[str], *writes: Callable[[Strand], Any], low: int = 0, high: int = MAX_RANK, trains: bool = True
) -> list[LastStep]:
    return [LastStep(write, dtypes, range(low, high + 1), trains) for write in writes]


def _any(s: Strand, names: str, *args: Any, **kwargs: Any) -> Any:
    return sketch.call(s.b, s.pick(names.split()), *args, **kwargs)


def _other(s: Strand) -> Any:
    """Of any dtype. Without dimensions, it has less say in the dtype of the result."""
    return s.mate(s.pick((s.shape, s.shape, (), s.shape[-1:])), s.pick((s.dtype, s.pick(NUMBERS))))


def _float(s: Strand) -> Const:
    return Const(s.pick(FLOATS))


def _how(s: Strand) -> dict[str, str]:
    return {"reduction": s.pick(("none", "mean", "sum"))}


def _signs(s: Strand) -> Any:
    return s.mate().sign().detach()


def _distinct(s: Strand, dim: int) -> Any:
    return s.torch.arange(s.shape[dim] - 1, -1, -1, device=sketch.DEVICE)


def _complex(s: Strand, x: Any) -> Any:
    return s.torch.view_as_complex(s.torch.stack([x, s.mate()], -1)) if s.chance(0.5) else s.torch.complex(x, s.mate())


def _in_complex_numbers(s: Strand) -> Any:
    """Inductor has kernels for few of these calls, and reaches the parts of the others through views."""
    z, other = _complex(s, s.x), s.pick((lambda: _complex(s, s.mate()), lambda: _other(s), s.number))()
    z = s.pick((lambda: z, z.conj, lambda: z.transpose(0, -1).contiguous().transpose(0, -1)))()
    result = _any(s, "torch.add torch.add torch.sub torch.mul", z, other)
    return _any(s, "torch.view_as_real torch.real torch.imag torch.abs", result).contiguous()


def _quantized(s: Strand) -> Any:
    """And back, with one scale for all or for each channel."""
    low, high, dtype = s.pick(((-128, 127, "int8"), (0, 255, "uint8")))
    dim, limits = s.dim() % s.rank, (low, high, Const(dtype))
    form, shape, axis = s.pick((("per_channel.default", [s.shape[dim]], [dim]), ("per_tensor.tensor", [], [])))
    how = (s.new(shape, "float32", positive=True) * 0.05, s.indices(shape, 9), *axis, *limits)
    quantized = sketch.call(s.b, f"{QUANTIZED}.quantize_{form}", s.x, *how)
    return sketch.call(s.b, f"{QUANTIZED}.dequantize_{form}", quantized, *how)


_POINTWISE = [
    *_group(
        ANY,
        lambda s: _any(s, "torch.sigmoid torch.tanh torch.sqrt torch.exp torch.erf torch.sinc torch.log1p", s.x),
        lambda s: _any(s, "torch.reciprocal torch.rsqrt torch.log2 torch.rad2deg torch.angle torch.sgn", s.x),
        lambda s: _any(s, "torch.signbit torch.isneginf torch.isposinf torch.isreal torch.logical_not", s.x),
        lambda s: _any(s, "torch.logical_and torch.logical_or torch.logical_xor", s.x, _other(s)),
        lambda s: _any(s, "torch.add torch.mul torch.maximum torch.minimum torch.div", s.x, _other(s)),
        lambda s: _any(s, "torch.lt torch.ge torch.eq torch.ne", s.x, s.pick((_other(s), 0.1, -1, 300, 1e5))),
        lambda s: _any(s, "torch.add torch.mul torch.div", s.x, s.pick((0.1, -2.5, 300, True))),
        lambda s: s.torch.where(s.mate(dtype="bool"), s.x, s.pick((_other(s), 0.1, 3))),
        lambda s: s.torch.isclose(s.x, s.mate(), rtol=0.3, atol=0.5, equal_nan=s.chance(0.5)),
        lambda s: s.torch.isin(s.x * 1, s.mate([s.upto(40)], "int64"), invert=s.chance(0.5)),
        lambda s: s.torch.full_like(s.x, s.pick((2, 0, 1, 2.5))) * s.pick((2, 0.5)),
    ),
    *_group(
        NUMBERS,
        lambda s: _any(s, "torch.sub torch.rsub torch.add", s.x, _other(s), alpha=s.pick((1, 2, 3))),
        lambda s: _any(s, "torch.clamp_min torch.clamp_max", s.x, s.pick((_other(s), 0.5, 1.5))),
        lambda s: _any(s, "torch.copysign torch.atan2", s.x, _other(s)),
        lambda s: _any(s, "torch.fmod torch.remainder", s.x, s.pick((0.5, 2.5, -1.5))),
        lambda s: s.torch.float_power(s.x, s.pick((2, 3, -1))),
        lambda s: s.pick((2, 0.5, 1, 1.5)) ** s.x.abs(),
        lambda s: s.torch.ldexp(s.x, s.indices(s.shape, 5) - 2),
        lambda s: s.torch.addcmul(s.x, _other(s), _other(s), value=s.pick((1, 2))),
    ),
    *_group(
        INTEGERS,
        lambda s: _any(s, "torch.gcd torch.lcm", s.x, s.mate()),
        lambda s: _any(s, "torch.bitwise_left_shift torch.bitwise_right_shift", s.x, s.indices(s.shape, 7)),
        lambda s: s.x ** s.indices(s.shape, 5),
        lambda s: _any(s, "torch.floor torch.ceil torch.round torch.trunc torch.nan_to_num F.relu6 F.hardtanh", s.x),
    ),
    *_group(
        FLOATS,
        lambda s: _any(s, "torch.asin torch.acos torch.atanh torch.erfinv torch.tan", s.x.tanh() * 0.9),
        lambda s: _any(s, "torch.digamma torch.acosh torch.i0 torch.special.entr torch.special.i1e", s.x.abs() + 1),
        lambda s: s.torch.logit(s.x.sigmoid(), s.pick((None, 0.1, 0.3))),
        lambda s: s.torch.nan_to_num(s.x / s.mate().round(), s.number(), s.pick((None, 5.0)), s.pick((None, -5.0))),
        lambda s: _any(s, "torch.logaddexp2 torch.special.xlog1py", s.x, s.new(s.shape, positive=True)),
        lambda s: _any(s, "F.celu F.hardshrink F.softshrink", s.x, s.pick((0.3, 1.0, 2.0))),
        lambda s: s.F.prelu(s.x, s.mate(s.pick(((1,), s.shape[1:2] or (1,))))),
        lambda s: s.F.rrelu(s.x, 0.1, 0.4),
    ),
    *_group(
        FLOATS,
        lambda s: s.torch.heaviside(s.x.round(), s.mate()),
        lambda s: s.torch.frexp(s.x).pieces(2)[s.upto(1, 0)],
        lambda s: s.x.contiguous().view(Const({"float32": "int32", "float64": "int64"}.get(s.dtype, "int16"))) < 0,
        lambda s: s.x.clamp(-400, 400).to(Const(s.pick(("float8_e4m3fn", "float8_e5m2")))).to(_float(s)),
        trains=False,
    ),
    *_group(("float32", "float64"), _in_complex_numbers, _in_complex_numbers),
    *_group(("float32",), _quantized, low=1, trains=False),
]
_REDUCING = [
    *_group(
        ANY,
        lambda s: _any(s, "torch.sum torch.nansum torch.mean torch.cumsum", s.x, s.dim(), dtype=_float(s)),
        lambda s: _any(s, "torch.softmax torch.log_softmax", s.x, s.dim(), dtype=_float(s)),
        lambda s: _any(s, "torch.sum torch.max torch.min torch.any torch.all torch.count_nonzero", s.x),
        lambda s: _any(s, "torch.logsumexp torch.any torch.all", s.x, [s.dim()], s.chance(0.5)),
        lambda s: s.x.sum_to_size(s.sized(s.dim(), 1)),
        low=1,
    ),
    *_group(
        _EXACT,
        lambda s: _any(
            s, "torch.sum torch.prod torch.cumsum torch.cumprod", s.x, s.dim(), dtype=Const(s.pick(_EXACT[:5]))
        ),
        lambda s: _any(s, "torch.prod torch.cumprod", s.x, s.dim()),
        lambda s: _any(s, "torch.max torch.min torch.cummax torch.cummin", s.x, s.dim()).pieces(2)[1],
        low=1,
    ),
    *_group(
        NUMBERS,
        lambda s: s.torch.aminmax(s.x, dim=s.dim(), keepdim=s.chance(0.5)).pieces(2)[s.upto(1, 0)],
        lambda s: s.torch.kthvalue(s.x, 1, s.dim()).pieces(1)[0],
        lambda s: _any(s, "torch.median torch.nanmedian torch.msort", s.x),
        lambda s: s.torch.searchsorted(s.x.sort().pieces(1)[0], s.mate(), right=s.chance(0.5), out_int32=s.chance(0.5)),
        low=1,
        trains=False,
    ),
    *_group(
        FLOATS,
        lambda s: _any(s, "torch.var_mean torch.std_mean", s.x, s.dim(), correction=s.pick((0, 0.5))).pieces(2)[0],
        lambda s: s.torch.nanmean(s.x, s.dim(), s.chance(0.5)),
        lambda s: _any(s, "torch.linalg.vector_norm", s.x, s.pick((0, 1, 2, 4, 0.5, -1, Const("-inf"))), s.dim()),
        lambda s: s.torch.dist(s.x, s.mate(), s.pick((1, 2, 3))),
        lambda s: s.F.cosine_similarity(s.x, s.mate(), s.dim(), s.pick((1e-3, 0.5))),
        lambda s: s.F.pairwise_distance(s.x, s.mate(), s.pick((1, 2, 3))),
        lambda s: _any(s, "torch.trapezoid torch.cumulative_trapezoid", s.x, dx=0.5, dim=s.dim()),
        lambda s: s.F.glu(s.torch.cat([s.x, s.mate()], dim := s.dim()), dim),
        low=1,
    ),
    *_group(FLOATS, lambda s: s.torch.renorm(s.x, s.pick((1, 2)), s.dim(), 1.0), low=2),
]
_MOVING = [
    *_group(
        ANY,
        lambda s: s.x.tile([s.upto(2) for _ in range(s.upto(3))]),
        lambda s: s.x.take(s.indices([5], s.numel, negative=True)),
        lambda s: s.torch.take_along_dim(s.x, s.indices(s.shape, s.shape[dim := s.dim()]), dim),
        lambda s: s.x.index_copy(dim := s.dim(), _distinct(s, dim), s.mate()),
        lambda s: s.x.masked_scatter(s.mate(s.pick((s.shape, s.shape[-1:])), "bool"), s.mate()),
        lambda s: s.x.select_scatter(s.mate(s.reduced([dim := s.dim()])), dim, s.upto(0, -s.shape[dim])),
        lambda s: s.x.slice_scatter(s.mate(s.sized(dim := s.dim(), (s.shape[dim] + 1) // 2)), dim, None, None, 2),
        lambda s: s.x.roll(s.pick((1, -2, 7))),
        lambda s: _any(s, "torch.cat torch.stack", [s.x, s.mate(dtype=s.b.dtype)], s.dim()),
        lambda s: s.F.pad(s.x, [s.upto(2, 0) for _ in range(2 * s.upto(min(s.rank, 2)))], value=s.pick((1, 0.5, 3))),
        lambda s: s.x.diff(s.upto(2), s.dim(), s.mate(), s.mate()),
        lambda s: s.x.tensor_split(3, s.dim()).pieces(3)[s.upto(2, 0)] * 2,
        lambda s: s.torch.diag_embed(s.x[s.at(-1, slice(6))], s.upto(1, -1), *s.pick(((-2, -1), (0, 1), (-1, 0)))),
        lambda s: s.F.one_hot(s.indices(s.shape, 3), 3).amax(0) * s.x[0].unsqueeze(-1),
        lambda s: _any(s, "torch.linspace", s.number(), s.number(), s.shape[-1], device=sketch.DEVICE, dtype=_float(s)),
        lambda s: s.x + s.torch.arange(s.shape[-1], device=sketch.DEVICE).mul(s.pick((0.1, 70, -1))).to(_float(s)),
        low=1,
    ),
    *_group(
        ANY,
        lambda s: s.x.rot90(s.upto(3, -3), [0, -1]),
        lambda s: s.x.diagonal_scatter(s.mate().diagonal(offset := s.upto(1, -1)), offset),
        lambda s: s.x * s.torch.eye(*s.shape[-2:], device=sketch.DEVICE, dtype=Const(s.dtype)),
        lambda s: s.x[s.indices([2, 1], s.shape[0]), ..., s.indices([3], s.shape[-1])][:, None],
        lambda s: s.torch.kron(s.x.contiguous(), s.mate([2, 2]).contiguous()),
        low=2,
    ),
    *_group(NUMBERS, lambda s: s.torch.addr(s.x, s.x[:, 0], s.mate(s.shape[1:]), beta=s.upto(2, 0)), low=2, high=2),
]
_LAYERS = [
    *_group(
        FLOATS,
        lambda s: _any(s, "F.smooth_l1_loss", s.x, s.mate(), beta=s.pick((0.0, 0.5, 2.0)), **_how(s)),
        lambda s: s.F.kl_div(s.x, s.mate().detach().relu(), **_how(s)),
        lambda s: s.F.poisson_nll_loss(s.x, s.mate().abs(), full=s.chance(0.5), **_how(s)),
        lambda s: _any(s, "F.soft_margin_loss F.hinge_embedding_loss", s.x, _signs(s), **_how(s)),
        lambda s: s.F.margin_ranking_loss(s.x, s.mate(), _signs(s), 0.3, **_how(s)),
        lambda s: s.F.binary_cross_entropy_with_logits(s.x, s.mate(), pos_weight=s.mate().detach(), **_how(s)),
        lambda s: s.F.triplet_margin_loss(s.x, s.mate(), s.mate(), swap=s.chance(0.5), **_how(s)),
        low=1,
    ),
    *_group(
        FLOATS,
        lambda s: _any(
            s,
            "F.nll_loss F.cross_entropy",
            s.x,
            s.indices(s.reduced([1]), s.shape[1]),
            s.mate(s.shape[1:2]).detach().abs() + 1,
            ignore_index=s.pick((-100, 0)),
            **_how(s),
        ),
        lambda s: s.F.cross_entropy(s.x, s.mate().softmax(1), label_smoothing=0.1, **_how(s)),
        low=2,
    ),
    *_group(
        FLOATS,
        lambda s: s.F.multi_margin_loss(s.x.double(), s.indices(s.shape[:1], s.shape[1]), s.upto(2), **_how(s)),
        lambda s: s.F.embedding_bag(s.indices([2, 3], s.shape[0]), s.x, mode=s.pick(("sum", "mean"))),
        low=2,
        high=2,
    ),
    *_group(
        FLOATS,
        lambda s: s.F.avg_pool1d(s.x, min(3, s.shape[-1] * 2), s.upto(3), 1, s.chance(0.5), s.chance(0.5)),
        lambda s: _any(s, "F.adaptive_avg_pool1d F.adaptive_max_pool1d", s.x, s.upto(5)),
        lambda s: s.F.max_pool1d(s.x, min(2, s.shape[-1]), s.upto(2), ceil_mode=s.chance(0.5)),
        low=2,
        high=3,
    ),
    *_group(
        FLOATS,
        lambda s: s.F.unfold(s.x, s.upto(2), s.upto(2), 1, s.upto(2)),
        lambda s: s.F.fold(s.F.unfold(s.x, 2, 1, 1, stride := s.upto(2)), s.shape[2:], 2, 1, 1, stride),
        lambda s: s.F.pixel_shuffle(s.x.repeat(1, 4, 1, 1), 2),
        lambda s: s.F.pixel_unshuffle(s.x.repeat(1, 1, 2, 2), 2),
        lambda s: s.F.channel_shuffle(s.torch.cat([s.x, s.mate()], 1), 2),
        lambda s: s.F.max_pool2d(s.x, 3, s.upto(2), 1, ceil_mode=s.chance(0.5), return_indices=True).pieces(2)[1],
        lambda s: s.F.pad(
            s.x, [s.upto(s.shape[-1 - i // 2] - 1, 0) % 3 for i in range(4)], s.pick(("reflect", "replicate"))
        ),
        lambda s: s.F.conv_transpose2d(s.x, s.mate((s.shape[1], 1, 3, 3)), None, 2, 1, s.upto(1, 0)),
        lambda s: s.F.interpolate(s.x, size=[s.upto(5), s.upto(5)], mode="area"),
        lambda s: s.F.grid_sample(
            s.x,
            s.mate((s.shape[0], 2, 3, 2)).detach(),
            s.pick(("bilinear", "bicubic")),
            s.pick(("zeros", "border", "reflection")),
            s.chance(0.5),
        ),
        low=4,
        high=4,
    ),
    *_group(
        ("float32", "float64"),
        lambda s: s.F.avg_pool3d(s.x, min(2, *s.shape[-3:]), s.upto(2), 0, s.chance(0.5), s.chance(0.5)),
        lambda s: s.F.max_pool3d(s.x, 2, s.upto(2), 1, ceil_mode=s.chance(0.5)),
        lambda s: s.F.local_response_norm(s.x, s.upto(3), 0.5),
        lambda s: s.F.lp_pool2d(s.x.flatten(0, -4), 2, min(2, *s.shape[-2:]), s.upto(2)),
        low=4,
    ),
]
_OF_DATA = _group(
    NUMBERS,
    lambda s: s.x[s.mate(dtype="bool")].sum(),
    lambda s: (s.x > 0).nonzero() * 2,
    lambda s: s.x.masked_select(s.x > 0).flip(0) + 1,
    lambda s: s.x * s.indices((), 5).item(),
    low=1,
    trains=False,
)
ENDINGS = (*_OF_DATA, *_POINTWISE, *_REDUCING, *_MOVING, *_LAYERS)
