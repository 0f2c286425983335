"""Steps that combine the elements along dimensions: reductions, scans and sorts."""

from fuzzer.model.case import Const
from fuzzer.model.vocabulary import FLOATS
from fuzzer.sources.steps.strand import NUMBERS, Strand, step

MAX_FACTORS = 16


def _dims(s: Strand) -> list[int]:
    return sorted({s.dim() % s.rank for _ in range(s.pick((1, 1, 1, 2, 3)))})


def _statistic(s: Strand, dims: list[int], keep: bool) -> tuple[object, str]:
    name = s.pick(("sum", "sum", "amax", "amin", *("mean", "mean", "var", "logsumexp", "norm") * (s.dtype in FLOATS)))
    if name == "var":
        correction = int(any(s.shape[dim] > 1 for dim in dims) and s.chance(0.5))
        return getattr(s.x, s.pick(("var", "std")))(dims, correction=correction, keepdim=keep), s.dtype
    if name == "norm":
        return s.x.norm(s.pick((2, 1, 3, Const("inf"))), dims, keep), s.dtype
    return getattr(s.x, name)(dims, keep), s.summed_dtype if name == "sum" else s.dtype


@step(7)
def reduction(s: Strand) -> None:
    dims = _dims(s)
    keep = s.chance(0.8 if len(dims) == s.rank else 0.4)
    reduced, dtype = _statistic(s, dims, keep)
    s.to(reduced, s.reduced(dims, keep), dtype)


@step(5, NUMBERS)
def centring(s: Strand) -> None:
    """A reduction whose result meets its own operand again, as in a norm."""
    reduced, dtype = _statistic(s, _dims(s), keep=True)
    s.to(s.x - reduced if s.chance(0.6) else s.x * reduced, dtype=dtype)


@step(2, NUMBERS)
def extreme(s: Strand) -> None:
    """Among equals, torch's manual promises the first index."""
    dim, name, keep = s.dim(), s.pick(("max", "min")), s.chance(0.4)
    if s.chance(0.15):
        s.to(getattr(s.x, f"arg{name}")(), (), "int64")
    elif s.chance(0.5):
        s.to(getattr(s.x, f"arg{name}")(dim, keep), s.reduced([dim], keep), "int64")
    else:
        s.to(getattr(s.x, name)(dim, keep).pieces(1)[0], s.reduced([dim], keep))


@step(0.7)
def truth(s: Strand) -> None:
    dim, name = s.dim(), s.pick(("any", "all", "count_nonzero"))
    dtype = "int64" if name == "count_nonzero" else "uint8" if s.dtype == "uint8" else "bool"
    s.to(getattr(s.x, name)(dim), s.reduced([dim]), dtype)


@step(0.6, FLOATS)
def product(s: Strand) -> None:
    if s.shape[dim := s.dim()] <= MAX_FACTORS:
        s.to(s.x.cumprod(dim)) if s.chance(0.5) else s.to(s.x.prod(dim), s.reduced([dim]))


@step(2)
def running_sum(s: Strand) -> None:
    if s.dtype in FLOATS and s.chance(0.2):
        s.to(s.x.logcumsumexp(s.dim()))
    else:
        s.to(s.x.cumsum(s.dim()), dtype=s.summed_dtype)


@step(1.5, NUMBERS, ties=True)
def ordering(s: Strand) -> None:
    dim, name = s.dim(), s.pick(("sort", "argsort", "topk", "cummax", "cummin", "median"))
    if name in ("sort", "argsort"):
        values, places = s.x.sort(dim=dim, descending=s.chance(0.5), stable=True).pieces(2)
        s.to(values) if name == "sort" else s.to(places, dtype="int64")
    elif name == "topk":
        count = s.upto(s.shape[dim])
        s.to(s.x.topk(count, dim, s.chance(0.5)).pieces(1)[0], s.sized(dim, count))
    else:
        s.to(getattr(s.x, name)(dim).pieces(1)[0], s.reduced([dim]) if name == "median" else s.shape)


@step(2.5, FLOATS)
def softmax(s: Strand) -> None:
    s.to(getattr(s.F, s.pick(("softmax", "softmax", "log_softmax", "softmin", "normalize")))(s.x, dim=s.dim()))


@step(0.6, NUMBERS)
def difference(s: Strand) -> None:
    if s.shape[dim := s.dim()] > 1:
        s.to(s.x.diff(dim=dim), s.sized(dim, s.shape[dim] - 1))
