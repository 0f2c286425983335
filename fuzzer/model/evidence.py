"""What was observed of a finding. Its report may state this, and nothing else."""

from msgspec import Struct

from fuzzer.model.case import Case
from fuzzer.model.events import Event
from fuzzer.model.outcomes import Failure

AGREES = "agrees with eager"
WITHOUT_PASS = "inductor without the pass"


class Expected(Struct, frozen=True):
    """What a regression test asserts of a pass: whether it `fires`, seen from the `count` of a counter or an operator.

    It is about the finding's own case, unless it has a `case`, which passes and has the `difference`.
    """

    fires: bool | None = None
    sign: str = ""
    count: int = 0
    difference: str = ""
    case: Case | None = None


class Evidence(Struct, omit_defaults=True):
    """`ablation` has the result of each compilation that was tried: by backend, and WITHOUT_PASS.

    `nearest` is a case that was seen to pass, and how it differs. `obstacle` says why a confirmation that was tried
    gave no answer. `environment` is the output of `torch.utils.collect_env`.
    """

    failure: Failure
    confirmed: bool | None = None
    ablation: dict[str, str] = {}
    event: Event | None = None
    nearest: tuple[str, Case] | None = None
    obstacle: str = ""
    environment: str = ""
    expected: tuple[Expected, ...] = ()
