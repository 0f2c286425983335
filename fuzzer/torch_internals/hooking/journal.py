"""Keeps each change that a pass makes to a graph: the graph before and after, and the lines that made the edits."""

import contextlib
import functools
import hashlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from torch.fx import Graph, Node

from fuzzer.model.events import Rewrite
from fuzzer.torch_internals.finding import code_lines
from fuzzer.torch_internals.finding.code_lines import Line
from fuzzer.torch_internals.hooking.snapshots import Snapshot


@dataclass
class Change:
    """`function` is the pass or handler. `made` has the line that made or edited each node, and `replaced` the node
    that took over each other's uses, with the line that said so. `error` is set, and `after` is not, if it raised.
    """

    rewrite: Rewrite
    graph: Graph
    function: Any
    entry: Any = None  # the registered pattern, if it is one
    matched: Sequence[Node] = ()
    operands: dict[str, Any] = field(default_factory=dict)  # what the pattern's names stood for
    pre_grad: bool = False
    before: Snapshot | None = None
    after: Snapshot | None = None
    made: dict[Node, Line] = field(default_factory=dict)
    replaced: dict[Node, tuple[Node, Line | None]] = field(default_factory=dict)
    error: BaseException | None = None
    # Frames that only carried out an edit which their caller had decided on.
    go_betweens: set[FrameType] = field(default_factory=set)


class Journal:
    """Between passes, the stage's own function is what is running: a change that no hook saw is entered as its own."""

    def __init__(self) -> None:
        self.changes: list[Change] = []
        self._stages: list[Change] = []
        self._given: list[Snapshot | None] = []  # the graph with which each stage began
        self._open: Change | None = None
        self._on_unhooked: Callable[[Change], None] = lambda change: None

    @contextlib.contextmanager
    def stage(self, stage: Change, on_unhooked: Callable[[Change], None]) -> Iterator[None]:
        outer, self._on_unhooked = self._open, on_unhooked
        self._stages.append(stage)
        self._given.append(Snapshot.of(stage.graph))
        self._resume(stage.graph, self._given[-1])
        try:
            with _edits_reported_to(self) if len(self._stages) == 1 else contextlib.nullcontext():
                yield
            assert self._open
            self._interrupt(self._open.graph)
        finally:
            self._stages.pop()
            self._open = outer

    @contextlib.contextmanager
    def hosting(self, host: Change) -> Iterator[None]:
        """A pass that runs patterns. What it does between them is its own change, as a stage's is."""
        host.pre_grad = bool(self._stages) and self._stages[-1].pre_grad
        now = self._interrupt(host.graph)
        self._stages.append(host)
        self._resume(host.graph, now)
        try:
            yield
            now = self._interrupt(host.graph)
        except Exception as error:
            if self._open and not any(change.error is error for change in self.changes):
                self._open.error = error
                self.changes.append(self._open)
            raise
        finally:
            self._stages.pop()
            self._resume(host.graph, now)

    def begin(self, change: Change) -> None:
        change.pre_grad = bool(self._stages) and self._stages[-1].pre_grad
        change.before = self._interrupt(change.graph)
        self._open = change

    def end(self, change: Change, fired: bool) -> None:
        if change.error is None:
            change.after = Snapshot.of(change.graph)
        if fired:
            self.changes.append(change)
        change.go_betweens.clear()
        self._resume(change.graph, change.after)

    def _resume(self, graph: Graph, now: Snapshot | None) -> None:
        stage = self._stages[-1] if self._stages else None
        self._open = stage and Change(stage.rewrite, graph, stage.function, pre_grad=stage.pre_grad, before=now)

    def _interrupt(self, graph: Graph) -> Snapshot | None:
        now, gap = Snapshot.of(graph), self._open
        unseen = gap and not (gap.before and now) and len(self._stages) > 1 and (gap.made or gap.replaced)
        if gap and gap.graph is graph and (unseen or (gap.before and now and gap.before.calls != now.calls)):
            gap.after = now
            self.changes.append(gap)
            self._on_unhooked(gap)
            gap.go_betweens.clear()
        return now

    def digest(self) -> str:
        graphs = [change.after.text() if change.after else change.rewrite.name for change in self.changes]
        graphs += [given.text() for given in self._given if given]
        # Among a node's arguments, a function is printed with its address and a user's kernel with a running number.
        return hashlib.sha256(re.sub(r" at 0x\w+|_idx\W{1,4}\d+", "", "\n".join(graphs)).encode()).hexdigest()

    def note_node(self, node: Node) -> None:
        if self._open and node.graph is self._open.graph:
            given = (node.target, *(arg for arg in node.args if not isinstance(arg, list)))  # a list is copied
            if line := self._deciding_line(self._open, given if node not in self._open.made else ()):
                self._open.made[node] = line

    def note_replacement(self, old: Node, new: Node) -> None:
        if self._open and old.graph is self._open.graph:
            self._open.replaced[old] = new, self._deciding_line(self._open, (old, new))

    def _deciding_line(self, change: Change, given: Sequence[Any]) -> Line | None:
        """The innermost line of the pass, but for functions that were handed all of `given` and so chose nothing."""
        frame: FrameType | None = sys._getframe(3)
        last = None
        while frame and not code_lines.is_hook(frame):
            if code_lines.is_pass_code(frame):
                last = frame
                handed = set(map(id, code_lines.parameters(frame)))
                if given and all(id(item) in handed for item in given):
                    change.go_betweens.add(frame)
                if frame not in change.go_betweens:
                    break
            frame = frame.f_back
        return code_lines.line_in(last, last.f_lineno) if last else None


@contextlib.contextmanager
def _edits_reported_to(journal: Journal) -> Iterator[None]:
    create, assign = Graph.create_node, Node.__setattr__

    def create_node(graph: Graph, *args: Any, **kwargs: Any) -> Node:
        journal.note_node(node := create(graph, *args, **kwargs))
        return node

    def set_attribute(node: Node, name: str, value: Any) -> None:
        assign(node, name, value)
        if name in ("target", "args", "kwargs") and hasattr(node, "meta"):
            journal.note_node(node)

    def replace_all_uses_with(old: Node, replace_with: Node, *args: Any, **kwargs: Any) -> Any:
        journal.note_replacement(old, replace_with)
        return originals[Node, "replace_all_uses_with"](old, replace_with, *args, **kwargs)

    def replace_input_with(user: Node, old_input: Node, new_input: Node) -> None:
        journal.note_replacement(old_input, new_input)
        originals[Node, "replace_input_with"](user, old_input, new_input)

    wrappers: dict[tuple[type, str], Callable[..., Any]] = {
        (Graph, "create_node"): create_node,
        (Node, "__setattr__"): set_attribute,
        (Node, "replace_all_uses_with"): replace_all_uses_with,
        (Node, "replace_input_with"): replace_input_with,
    }
    originals = {place: getattr(*place) for place in wrappers}
    with contextlib.ExitStack() as stack:
        for place, wrapper in wrappers.items():
            setattr(*place, wrapper)
            stack.callback(functools.partial(setattr, *place, originals[place]))
        yield
