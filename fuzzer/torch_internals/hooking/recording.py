"""The switches for one compilation, and what the passes did in it."""

import contextlib
import hashlib
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Graph, GraphModule

from fuzzer.model.events import Rewrite
from fuzzer.model.outcomes import Failure
from fuzzer.torch_internals.hooking.journal import Change, Journal
from fuzzer.torch_internals.hooking.snapshots import whole_state


class Observer:
    """Traces what runs below the graph passes, and so spares Dynamo."""

    def __init__(self, tracer: Callable[..., Any]) -> None:
        self._tracer = tracer

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        outer = sys.gettrace()
        sys.settrace(self._tracer)
        try:
            yield
        finally:
            sys.settrace(outer)

    def decide(self, decision: Rewrite, owner: Any, action: Callable[[], Any], counts: Callable[[Any], bool]) -> Any:
        with self.following():
            return action()


@dataclass
class Recording:
    """Lowering patterns leave nodes that only code generation can run, so without `lowers` they are noted and skipped.

    `announce` is told which pass is running. While `arguments` is not None, it gathers what each graph is called with.
    `decisions` are those below the graph passes. A compilation needs them, so `only` leaves them on.
    """

    only: frozenset[Rewrite] | None = None
    without: frozenset[Rewrite] = frozenset()
    lowers: bool = False
    announce: Callable[[str], None] = lambda running: None
    journal: Journal | None = None
    fired: dict[Rewrite, None] = field(default_factory=dict)
    deferred: dict[Rewrite, None] = field(default_factory=dict)
    touched: dict[str, frozenset[str]] = field(default_factory=dict)
    inside: Rewrite | None = None
    broken_graph: Failure | None = None
    arguments: dict[str, Any] | None = None
    tracer: Callable[..., Any] | None = None
    branches: set[str] = field(default_factory=set)
    nearby: set[str] = field(default_factory=set)
    suspect_sizes: list[dict[int, int]] = field(default_factory=list)  # in the place of those of the call
    code: list[str] = field(default_factory=list)
    decisions: dict[Rewrite, None] = field(default_factory=dict)
    lowered: list[tuple[Any, Any]] = field(default_factory=list)  # each GraphLowering, with its generated module
    observer: Observer | None = None
    busy: bool = False
    host: str = ""  # the custom pass that is running
    _latest_graphs: dict[Rewrite, Graph] = field(default_factory=dict)

    def allows(self, rewrite: Rewrite) -> bool:
        is_chosen = self.only is None or not self.only.isdisjoint((rewrite, Rewrite(rewrite.name)))
        return is_chosen and not self.refuses(rewrite)

    def refuses(self, rewrite: Rewrite) -> bool:
        return not self.without.isdisjoint((rewrite, Rewrite(rewrite.name)))

    def decide(
        self,
        decision: Rewrite,
        owner: Any,
        action: Callable[[], Any],
        counts: Callable[[Any], bool] = lambda result: result is not NotImplemented,
    ) -> Any:
        """Run the code of a decision, which was made if its result `counts` or if it raises."""
        is_made = True
        try:
            result = self.observer.decide(decision, owner, action, counts) if self.observer else action()
            is_made = counts(result)
        finally:
            if is_made:
                self.decisions[decision] = None
        return result

    def digest(self) -> str:
        """Of each graph that a rewrite made, and of the generated code. Comments and addresses vary by chance.

        A line of the C++ preprocessor is no comment.
        """
        code = [re.sub(r"(?m)\s*#( .*)?$|^\s*// .*$| at 0x\w+", "", text) for text in self.code]
        return hashlib.sha256("\n".join([self.journal.digest() if self.journal else "", *code]).encode()).hexdigest()

    def observed(self) -> contextlib.AbstractContextManager[None]:
        return self.observer.following() if self.observer else contextlib.nullcontext()

    def allows_part_of(self, name: str) -> bool:
        return self.allows(Rewrite(name)) or any(part.name == name and self.allows(part) for part in self.only or ())

    @contextlib.contextmanager
    def running(self, rewrite: Rewrite) -> Iterator[None]:
        """Blames `rewrite` for an exception, and for whatever the passes that it calls do."""
        self.busy, outer = rewrite != Rewrite(self.host), sys.gettrace()
        self.announce(" ".join(rewrite))
        sys.settrace(self.tracer or outer)
        try:
            yield
        except Exception:
            if self.busy or self.inside is None or self.inside.name != rewrite.name:
                self.inside = rewrite
            self.fired[rewrite] = None
            raise
        finally:
            sys.settrace(outer)
            self.announce(self.host if self.busy else "")
            self.busy = False

    def run(self, change: Change, state: Callable[[Graph], object], action: Callable[[], Any]) -> Any:
        """Run a pass, which has fired if `state` differs afterwards."""
        before, fired = state(change.graph), True
        if self.journal:
            self.journal.begin(change)
        try:
            with self.running(change.rewrite):
                result = action()
            if isinstance(result, GraphModule) and result.graph is not change.graph:  # it made a copy
                state, before, change.graph = _targets, _targets(change.graph), result.graph
            if fired := state(change.graph) != before:
                self.note(change)
        except Exception as error:
            change.error = error
            raise
        finally:
            if self.journal:
                self.journal.end(change, fired)
        return result

    def run_host(self, change: Change, action: Callable[[], Any]) -> None:
        """Run a custom pass. Each pattern that it applies makes events of its own."""
        before, self.host = whole_state(change.graph), change.rewrite.name
        try:
            with (
                self.journal.hosting(change) if self.journal else contextlib.nullcontext(),
                self.running(change.rewrite),
            ):
                action()
        finally:
            self.host = ""
        if whole_state(change.graph) != before:
            self.note(change)

    def guard(self, change: Change, check: Callable[[], Any]) -> Any:
        """Ask a pattern's guard, which changes nothing, but may raise."""
        try:
            with self.running(change.rewrite):
                return check()
        except Exception as error:
            if self.journal:
                change.error = error
                self.journal.begin(change)
                self.journal.end(change, fired=True)
            raise

    def note(self, change: Change) -> None:
        """Keeps `fired` in the order of the pipeline, which each graph goes through: forward, then backward.

        A pass that fired in an earlier graph still comes after those that fired before it in this one.
        """
        rewrite, graph = change.rewrite, change.graph
        self.fired[rewrite] = None
        if self._latest_graphs.setdefault(rewrite, graph) is graph:
            return
        self._latest_graphs[rewrite] = graph
        order = list(self.fired)
        place = order.index(rewrite)
        later = sorted(order[place:], key=lambda other: other == rewrite or self._latest_graphs.get(other) is not graph)
        self.fired = dict.fromkeys(order[:place] + later)


def _targets(graph: Graph) -> object:
    return [node.target for node in graph.nodes]
