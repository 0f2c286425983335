"""Steps that are whole layers: products, norms, pools, resampling and losses."""

from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.sketch import plain
from fuzzer.sources.steps.strand import Strand, step

_WIDTHS = (8, 16, 3, 17, 1, 32, 5)


@step(2.5, FLOATS, growth=4)
def linear(s: Strand) -> None:
    width, inner = s.pick(_WIDTHS), s.shape[-1]
    if s.chance(0.5):
        result = s.F.linear(s.x, s.mate((width, inner)), s.mate([width]) if s.chance(0.6) else None)
    else:
        result = s.x @ s.mate((*s.shape[:-2] * s.chance(0.5), inner, width))
    s.to(result, s.sized(-1, width))


@step(2.5, FLOATS)
def row_norm(s: Strand) -> None:
    row = s.shape[-s.upto(min(s.rank, 2)) :]
    weight = s.mate(row) if s.chance(0.7) else None
    if s.chance(0.4):
        s.to(s.F.rms_norm(s.x, row, weight, 1e-5))
    else:
        s.to(s.F.layer_norm(s.x, row, weight, s.mate(row) if s.chance(0.6) else None))


@step(1.5, FLOATS, low=3)
def channel_norm(s: Strand) -> None:
    channels = s.shape[1]
    if s.numel < 2 * s.shape[0] * channels:
        return
    weight, bias = (s.mate([channels]), s.mate([channels])) if s.chance(0.7) else (None, None)
    groups = s.pick([count for count in range(1, channels + 1) if channels % count == 0])
    ways = (
        lambda: s.F.group_norm(s.x, groups, weight, bias),
        lambda: s.F.instance_norm(s.x, weight=weight, bias=bias),
        lambda: s.F.batch_norm(
            s.x, plain(s.b, [channels], s.dtype), plain(s.b, [channels], s.dtype), weight, bias, True
        ),
    )
    s.to(s.pick(ways)())


@step(4, FLOATS, low=3, high=4, growth=4)
def pool(s: Strand) -> None:
    size, stride, ceil = s.upto(min(*s.shape[-2:], 4)), s.upto(3), s.chance(0.4)
    margin = s.upto(size // 2, 0)

    def pooled(length: int) -> int:
        count = (length + 2 * margin - size + (stride - 1) * ceil) // stride + 1
        return count - ((count - 1) * stride >= length + margin)

    if s.chance(0.5):
        result = s.F.max_pool2d(s.x, size, stride, margin, ceil_mode=ceil)
    else:
        result = s.F.avg_pool2d(s.x, size, stride, margin, ceil, s.chance(0.5), s.pick((None, None, 3)))
    s.to(result, (*s.shape[:-2], *map(pooled, s.shape[-2:])))


@step(2, FLOATS, low=3, high=4, growth=4)
def adaptive_pool(s: Strand) -> None:
    sizes = [s.upto(min(size + 1, 7)) for size in s.shape[-2:]]
    s.to(getattr(s.F, s.pick(("adaptive_avg_pool2d", "adaptive_max_pool2d")))(s.x, sizes), (*s.shape[:-2], *sizes))


@step(2.5, FLOATS, low=3, high=4, growth=7)
def resampling(s: Strand) -> None:
    mode = s.pick(("nearest", "nearest-exact", *(("linear",) if s.rank == 3 else ("bilinear", "bicubic"))))
    options = {} if "nearest" in mode else {"align_corners": s.chance(0.4)}
    if s.chance(0.5):
        sizes = [s.upto(2 * size + 1) for size in s.shape[2:]]
        result = s.F.interpolate(s.x, size=sizes, mode=mode, **options)
    else:
        factor = s.pick((2.0, 1.5, 2.5, 1.25, *(0.5, 0.75) * (min(s.shape[2:]) > 1)))
        sizes = [int(size * factor) for size in s.shape[2:]]
        result = s.F.interpolate(s.x, scale_factor=factor, mode=mode, **options)
    s.to(result, (*s.shape[:2], *sizes))


@step(1.5, FLOATS, low=4, high=4, growth=8)
def convolution(s: Strand) -> None:
    (batch, channels, *sizes), size, stride = s.shape, s.pick((1, 3)), s.upto(2)
    groups = s.pick((1, channels))
    count = groups * s.upto(2 if groups > 1 else 8)
    weight, bias = s.mate((count, channels // groups, size, size)), s.mate([count]) if s.chance(0.5) else None
    result = s.F.conv2d(s.x, weight, bias, stride, size // 2, 1, groups)
    s.to(result, (batch, count, *((length - 1) // stride + 1 for length in sizes)))


@step(1, FLOATS, low=2, high=2)
def loss(s: Strand) -> None:
    F, x, (rows, classes), how = s.F, s.x, s.shape, s.pick(("none", "mean", "sum"))
    if s.chance(0.5):
        options = {"label_smoothing": s.pick((0.0, 0.1)), "ignore_index": s.pick((-100, -100, 0))}
        s.to(F.cross_entropy(x, s.indices([rows], classes), reduction=how, **options), [rows] * (how == "none"))
    else:
        name = s.pick(("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"))
        s.to(getattr(F, name)(x, s.mate(), reduction=how), s.shape * (how == "none"))
