"""Watches a block of code in the caller's own process."""

import contextlib
from collections.abc import Iterator

import torch

from fuzzer.model.mapped import DataFile
from fuzzer.model.transcript import Transcript
from fuzzer.torch_internals.capturing.interception import intercepting
from fuzzer.worker.capture.collector import Collector
from fuzzer.worker.capture.recorder import Recorder
from fuzzer.worker.live.session import Session


@contextlib.contextmanager
def watching(data: DataFile | None, judges: bool, needs_graphs: bool) -> Iterator[Transcript]:
    """If it `needs_graphs`, what was compiled earlier is compiled again, since it would not come to Inductor."""
    collector = Collector(data, keeps_all=needs_graphs)
    if needs_graphs:
        torch.compiler.reset()
    if not judges:
        with intercepting(Recorder(collector, compiles=True)):
            yield collector.transcript
        return
    session, error = Session(collector), None
    try:
        with session.listening():
            yield collector.transcript
    except Exception as raised:
        error = raised
        raise
    finally:
        session.finish(error)
        session.close()
