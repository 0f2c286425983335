"""How much of the compiler a case is taken through."""

from enum import IntEnum, StrEnum

from fuzzer.model.case import Case
from fuzzer.model.operators import mutates
from fuzzer.model.passes import Catalog

FULL_PIPELINE_EVERY = 25


class Level(StrEnum):
    PASSES = "passes"
    COMPILE = "compile"


class Route(IntEnum):
    """How much of the compiler runs, cheapest first. All but COMPILE belong to the passes level."""

    PRE_GRAD = 0  # pre-grad passes alone
    TRACE = 1  # every pass, on a plain trace; for inference without updates in place
    AOT = 2  # every pass, through AOTAutograd, without Dynamo
    DYNAMO = 3  # the same behind Dynamo, which dynamic shapes, later calls, control flow and freezing need
    COMPILE = 4  # plain torch.compile


def least_route(case: Case) -> Route:
    """The cheapest route that can hold `case`."""
    needs_dynamo = (
        case.dynamic
        or case.later_calls
        or case.numbers
        or case.has_lambdas
        or case.config.get("freezing")
        or any(spec.dynamic_dims for spec in case.inputs)
        or (any(spec.base for spec in case.inputs) and any(map(mutates, case.nodes)))
        or any(node.scopes for node in case.nodes)
    )
    return Route.DYNAMO if needs_dynamo else Route.TRACE if case.ranks else Route.PRE_GRAD


def screening_route(case: Case, catalog: Catalog) -> Route:
    """The cheapest route that runs every pass that `case` switches on."""
    chosen = [
        target for target in catalog.targets.values() if (target.switch or target.extra) and target.enabled_in(case)
    ]
    early = bool(chosen) and all(target.pre_grad for target in chosen)
    # A few pre-grad cases go the whole way, where the default passes meet what the early ones made.
    is_chosen = case.seed % FULL_PIPELINE_EVERY == 1  # not 0, which is the seed of every minimized case
    return max(least_route(case), Route.PRE_GRAD if early and not is_chosen else Route.TRACE)
