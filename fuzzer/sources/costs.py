"""Guesses at how long a case takes, from its text alone."""

import math

from fuzzer.model.case import Case, storage_sizes
from fuzzer.model.operators import name_of
from fuzzer.model.outcomes import Values
from fuzzer.model.routes import Route, least_route

FIXED_COST, ELEMENTS_PER_COST, SECONDS_PER_COST = 2, 4000, 0.04
_COMPOSITE = ("softmax", "norm", "dropout", "attention", "conv")


def traced_size(case: Case) -> int:
    """About how many operators a case is traced into."""
    composite = sum(any(word in name_of(node) for word in _COMPOSITE) for node in case.nodes)
    return (len(case.nodes) + 4 * composite) * (1 + 2 * case.training) * (1 + 3 * (least_route(case) is Route.DYNAMO))


def cost_of(case: Case, values: Values | None = None) -> float:
    """About how long it takes to compile and judge, in operators. A result may be far larger than the inputs."""
    results = (math.prod(value.layout.shape) for value in (values or {}).values())
    elements = max([sum(storage_sizes(case.inputs).values()), *results])
    return FIXED_COST + traced_size(case) + elements / ELEMENTS_PER_COST
