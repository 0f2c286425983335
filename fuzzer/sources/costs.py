"""Guesses at how long a case takes, from its text alone."""

import math

from fuzzer.model.case import Call, Case, Node, storage_sizes
from fuzzer.model.operators import name_of
from fuzzer.model.outcomes import Values
from fuzzer.model.routes import Route, least_route

FIXED_COST, ELEMENTS_PER_COST, SECONDS_PER_COST = 2, 4000, 0.04
# How much longer code takes to generate for backward too, for symbols, and again for a later call.
TRAINING, SYMBOLS, LATER_CALL = 1.5, 1.5, 0.5
_COMPOSITE = ("softmax", "norm", "dropout", "attention", "conv")


def traced_size(case: Case) -> int:
    """About how many operators take as long as the case at the passes level, where Dynamo is the exception."""
    return sum(map(_size_of, case.nodes)) * (1 + 2 * case.training) * (1 + 3 * (least_route(case) is Route.DYNAMO))


def cost_of(case: Case, values: Values | None = None) -> float:
    """The same at the compile level. A result may be far larger than the inputs, and a number costs nothing."""
    tensors = {name for name, _ in values} if values else {node.name for node in case.nodes}
    nodes = [node for node in case.nodes if node.name in tensors]
    nodes += [part.node for node in case.nodes for part in node.parts() if isinstance(part, Call)]
    results = (math.prod(value.layout.shape) for value in (values or {}).values())
    elements = max([sum(storage_sizes(case.inputs).values()), *results])
    modes = TRAINING**case.training * SYMBOLS**case.dynamic * (1 + LATER_CALL * len(case.later_calls))
    return (FIXED_COST + sum(map(_size_of, nodes))) * modes + elements / ELEMENTS_PER_COST


def _size_of(node: Node) -> int:
    return 5 if any(word in name_of(node) for word in _COMPOSITE) else 1
