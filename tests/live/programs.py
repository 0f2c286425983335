"""Runs small programs under the judge. Their backends build no kernels, and some have planted faults."""

import contextlib

import torch

from fuzzer.worker.live.block import watching


def swapping(old, new):
    """A backend that calls `new` for `old`."""

    def backend(module, examples):
        for node in module.graph.nodes:
            if node.target == old:
                node.target = new
        module.recompile()
        return module.forward

    return backend


def after(change):
    """A backend whose graphs give `change(results, arguments)`."""
    return lambda module, examples: lambda *args: change(module(*args), args)


def wrong_backward(old, new):
    from torch._dynamo.backends.common import aot_autograd

    return aot_autograd(fw_compiler=swapping(None, None), bw_compiler=swapping(old, new))


@contextlib.contextmanager
def judged():
    torch.compiler.reset()
    torch.manual_seed(0)
    with watching(None, judges=True, needs_graphs=False) as transcript:
        yield transcript


def is_clean(transcript):
    assert (transcript.wrong, transcript.doubts) == ([], []), (transcript.wrong, transcript.doubts)
    return transcript.judged > 0


def complaint(transcript):
    assert transcript.wrong, transcript
    return transcript.wrong[0].outline
