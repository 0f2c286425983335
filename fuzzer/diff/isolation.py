"""Takes the calls of a case that the change has altered, and tries each one alone.

Its operands are then inputs, so that extreme data reaches it as it is, and no later call hides what it gives.
"""

import dataclasses
import functools
import heapq
import itertools
import threading
from collections.abc import Callable
from typing import NamedTuple

from fuzzer.model import edits
from fuzzer.model.case import Case, Node
from fuzzer.model.operators import is_view, name_of
from fuzzer.model.outcomes import Values
from fuzzer.runner.runner import Runner
from fuzzer.sources.generator import KEPT, Genome
from fuzzer.sources.mixer import Made

MOST_WAITING = 200


class _Call(NamedTuple):
    """The calls of one case share its `values`, which are worked out when the first is taken."""

    made: Made
    node: Node
    values: Callable[[], Values]


class Isolation:
    """Calls from the smallest cases come first. An operator is tried once for each device and set of dtypes."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._lock, self._order = runner, threading.Lock(), itertools.count()
        self._waiting: list[tuple[int, int, _Call]] = []
        self._tried: set[object] = set()

    def offer(self, made: Made) -> None:
        nodes = made.case.nodes
        if len(nodes) > 1 and not made.case.later_calls:
            values = functools.cache(functools.partial(self._runner.describe, made.case))
            calls = [(len(nodes), next(self._order), _Call(made, node, values)) for node in nodes if not is_view(node)]
            with self._lock:
                self._waiting = heapq.nsmallest(MOST_WAITING, (*self._waiting, *calls))

    def next_case(self) -> Made | None:
        while call := self._taken():
            if (case := _alone(call)) and self._is_new(case):
                return dataclasses.replace(call.made, case=case, genome=Genome((), (), KEPT), prospect=None)
        return None

    def _taken(self) -> _Call | None:
        with self._lock:
            return self._waiting.pop(0)[2] if self._waiting else None

    def _is_new(self, case: Case) -> bool:
        key = (name_of(case.nodes[0]), case.device, case.training, frozenset(spec.dtype for spec in case.inputs))
        with self._lock:
            is_new = key not in self._tried
            self._tried.add(key)
        return is_new and bool(self._runner.describe(case, thorough=True))


def _alone(call: _Call) -> Case | None:
    case, node = call.made.case, call.node
    cut = edits.cut(case, call.values(), {other.name for other in case.nodes if other is not node})
    return edits.pruned(cut) if cut and any(ref.name == node.name for ref in cut.outputs) else None
