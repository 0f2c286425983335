"""Captures the graphs of a program without judging its calls."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from fuzzer.torch_internals.capturing import eager_state
from fuzzer.torch_internals.capturing.eager_state import Switches
from fuzzer.torch_internals.capturing.interception import Compiled, Form, Function
from fuzzer.worker.capture.collector import Collector, Sighting
from fuzzer.worker.live.sampling import Sampler


class Recorder:
    """Listens to the hooks. Unless it `compiles`, the graphs run in eager, so a script gets past any fault."""

    def __init__(self, collector: Collector, compiles: bool) -> None:
        self.compiles, self._collector = compiles, collector
        self._samplers = weakref.WeakKeyDictionary[Compiled, Sampler]()

    def on_graph(self, compiled: Compiled, examples: Sequence[Any]) -> None:
        self._collector.on_graph(compiled, examples)

    def on_call(self, compiled: Compiled, real: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if compiled.form is Form.INDUCTOR_GRAPH and not eager_state.is_tracing():
            sampler = self._samplers.setdefault(compiled, Sampler())
            if sampler.is_new(args) | sampler.is_due():
                with warnings.catch_warnings(action="ignore"):
                    self._collector.add(Sighting(compiled, args, Switches.current()))
        return real(*args, **kwargs)
