"""What an oracle answers."""

from dataclasses import dataclass
from enum import StrEnum


class Kind(StrEnum):
    """How a program failed."""

    CRASH = "crash"
    VALUES = "values"
    DTYPE = "dtype"
    SHAPE = "shape"
    STRIDE = "stride"
    ALIAS = "alias"
    MUTATION = "mutation"
    GRADIENT = "gradient"
    ACCEPTS_INVALID = "accepts-invalid"
    TIMEOUT = "timeout"
    RECURSION = "recursion"
    GROWTH = "growth"
    OUT_OF_BOUNDS = "out-of-bounds"
    UNWRITTEN = "unwritten"
    RACE = "race"
    BLOCK_SIZE = "block-size"


NUMERIC = (Kind.VALUES, Kind.GRADIENT, Kind.MUTATION)
# Wrong numbers, named by what they were seen to depend on.
DEPENDENT = (Kind.UNWRITTEN, Kind.RACE, Kind.BLOCK_SIZE)


class Status(StrEnum):
    PASSED = "passed"
    FAILED = "failed"
    INVALID = "invalid"  # both sides raise
    INCONCLUSIVE = "inconclusive"  # they differ, but rounding could explain any difference


@dataclass(frozen=True)
class Verdict:
    """`kind` is set exactly when the status is FAILED.

    For a numeric failure, `tolerance` is an absolute difference that rounding does not reach, or None if
    torch.testing's default tolerances show the failure and a right result would pass them. `beyond_defaults` says
    whether they show it. `by_draws` means that it shows only in the distribution over many runs, and
    `non_finite` that it shows only where eager has NaN or infinity.
    For an exception, `error` is the exception. For an alias, `output` is its
    position, or None if it is the only output and in eager has a storage of its own.
    `outline` is the detail without the values of any element.
    """

    status: Status
    kind: Kind | None = None
    detail: str = ""
    tolerance: float | None = None
    error: BaseException | None = None
    output: int | None = None
    beyond_defaults: bool | None = None
    by_draws: bool = False
    non_finite: bool = False
    outline: str = ""
    is_noise: bool = False  # it is too ill-conditioned to judge, but errs no more than eager does

    @property
    def failed(self) -> bool:
        return self.status is Status.FAILED


PASSED = Verdict(Status.PASSED)


def failure(kind: Kind, detail: str, tolerance: float | None = None, error: BaseException | None = None) -> Verdict:
    return Verdict(Status.FAILED, kind, detail, tolerance, error)
