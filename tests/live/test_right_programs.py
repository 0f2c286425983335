"""Right programs pass, and do exactly what they do when nobody watches."""

import collections
import contextlib
import dataclasses
import io
import logging
import random
import threading
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils import checkpoint

from tests.live.programs import after, is_clean, judged


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", **options)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.GELU(), nn.Dropout(0.2), nn.Linear(8, 1))


def training():
    model = network()
    optimizer, fast = torch.optim.AdamW(model.parameters()), compiled(model)
    for _ in range(30):
        optimizer.zero_grad()
        fast(torch.randn(16, 4)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def whole_step():
    model = nn.Linear(4, 2)
    optimizer = torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1))

    @compiled
    def step(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        optimizer.step()
        return loss.item()

    return [step(torch.randn(3, 4)) for _ in range(3)], model.state_dict()


def accumulating():
    model, seen = nn.Linear(4, 4), []
    model.weight.register_hook(lambda gradient: seen.append(gradient.clone()))
    fast = compiled(model)
    for _ in range(2):
        fast(fast(torch.randn(2, 4)).relu_()).sum().backward()
    return seen, model.weight.grad


def checkpointed():
    model, x = nn.Linear(4, 4), torch.randn(2, 4, requires_grad=True)
    inside = compiled(lambda x: checkpoint.checkpoint(model, x, use_reentrant=False).sin())
    checkpoint.checkpoint(compiled(model), inside(x), use_reentrant=False).sum().backward()
    return x.grad, model.weight.grad


def autocast():
    model = nn.Linear(4, 4)
    with torch.autocast("cpu"):
        loss = (compiled(model)(torch.randn(2, 4)) + model(torch.ones(4))).sum()
    loss.backward()
    return model.weight.grad


def inference():
    with torch.inference_mode():
        cache = torch.zeros(3, 4)
        model = network().eval()
        fast = compiled(lambda i, x: model(cache.index_copy_(0, i, x)))
        return [fast(torch.tensor([i]), torch.randn(1, 4)) for i in range(3)], cache


@dataclasses.dataclass
class State:
    steps: int = 0
    history: collections.deque = dataclasses.field(default_factory=lambda: collections.deque(maxlen=2))


def python_state():
    state, log, total = State(), {}, 0

    @compiled
    def step(x):
        nonlocal total
        state.steps, total = state.steps + 1, total + 2
        state.history.append(x + 1)
        log.setdefault("sums", []).append(x.sum())
        print("step", state.steps)
        logging.getLogger("program").warning("step")
        return {"x": x * state.steps}

    return [step(torch.ones(2)) for _ in range(3)], state.steps, list(state.history), log, total


def other_generators():
    generator = torch.Generator().manual_seed(1)
    own = compiled(lambda x: x + torch.randn(2, generator=generator))
    pythons = compiled(lambda x: x * random.random())
    numpys = compiled(lambda x: x * torch.compiler.disable(lambda: np.random.rand())())
    return [f(torch.ones(2)) for f in (own, pythons, numpys) * 2]


def writes_a_file():
    file = io.StringIO()
    compiled(lambda x: (print(x.sum().item(), file=file), x + 1))(torch.ones(2))
    return file.getvalue()


def asks_if_compiling():
    return compiled(lambda x: x + (1 if torch.compiler.is_compiling() else 2))(torch.ones(2))


def control_flow():
    x = torch.randn(3, requires_grad=True)
    compiled(lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)))(x).sum().backward()
    return x.grad


def transforms():
    return compiled(torch.vmap(torch.func.grad(lambda x: x.sin().sum())))(torch.randn(3, 2))


def refused_by_both():
    with contextlib.suppress(IndexError):
        compiled(lambda x, i: x[i])(torch.ones(2), torch.tensor([5]))
        return "accepted"


def threads():
    fast, results = compiled(nn.Linear(4, 4)), {}
    fast(torch.ones(4))
    workers = [threading.Thread(target=lambda i=i: results.update({i: fast(torch.ones(4) * i)})) for i in range(4)]
    for method in (threading.Thread.start, threading.Thread.join):
        list(map(method, workers))
    return dict(sorted(results.items()))


def other_defaults():
    with torch.device("cpu"), contextlib.ExitStack() as stack:
        stack.callback(torch.set_default_dtype, torch.float32)
        torch.set_default_dtype(torch.float64)
        return compiled(lambda x: x + torch.ones(2) / 3)(torch.ones(2))


def reshaping_its_input():
    x = torch.randn(2, 3)
    return compiled(lambda x: x.t_().unsqueeze_(0).mul_(2) + 1)(x), x, x._version


def state_that_cannot_be_copied():
    model = nn.Linear(2, 2)
    model.lock, model.product = threading.Lock(), model.weight * 2
    return compiled(model)(torch.ones(2))


def compiling_inside():
    return compiled(lambda x: compiled(lambda y: y.sin())(x + 1))(torch.ones(2))


def cuda_graphs():
    model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 1)).cuda()
    optimizer, fast = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, mode="reduce-overhead")
    for _ in range(6):
        optimizer.zero_grad()
        fast(torch.randn(4, 8, device="cuda")).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def gpu_kernels():
    import triton
    import triton.language as tl
    from torch.nn.attention.flex_attention import flex_attention

    globals()["tl"] = tl

    @triton.jit
    def doubles(x, N: tl.constexpr):
        tl.store(x + tl.arange(0, N), 2 * tl.load(x + tl.arange(0, N)))

    def launches(x):
        doubles[(1,)](x, 64)
        return x.cos()

    x, q = torch.randn(64, device="cuda"), torch.randn(1, 2, 128, 16, device="cuda", requires_grad=True)
    torch.compile(lambda q: flex_attention(q.sin(), q, q))(q).sum().backward()
    return torch.compile(launches)(x), x


PROGRAMS = [
    training, whole_step, accumulating, checkpointed, autocast, inference, python_state, other_generators,
    writes_a_file, asks_if_compiling, control_flow, transforms, refused_by_both, threads, other_defaults,
    reshaping_its_input, state_that_cannot_be_copied, compiling_inside,
    *(pytest.param(program, marks=pytest.mark.gpu) for program in (cuda_graphs, gpu_kernels)),
]  # fmt: skip


@pytest.mark.parametrize("program", PROGRAMS)
def test_it_passes_and_no_trace_is_left(program, capsys, caplog):
    def run():
        torch.compiler.reset()
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        caplog.clear()
        result = program(), torch.rand(1), random.random(), np.random.rand()
        logged = [record.msg for record in caplog.records if record.name == "program"]
        return (
            torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.tolist, result),
            capsys.readouterr().out,
            logged,
        )

    with judged() as seen:
        watched = run()
    assert is_clean(seen)
    assert watched == run()


def test_a_long_loop_is_judged_ever_more_rarely():
    fast = torch.compile(torch.sin, backend="eager")
    with judged() as seen:
        for _ in range(1000):
            fast(torch.ones(2))
    assert is_clean(seen)
    assert (seen.calls, seen.judged < 40) == (1000, True)


def test_either_order_of_ties_is_right():
    def last_wins(_, args):
        return [3 - args[0].flip(0).sort(descending=True, stable=True).indices[:2]]

    with judged() as seen:
        torch.compile(lambda x: x.topk(2).indices, backend=after(last_wins))(torch.ones(4))
    assert is_clean(seen)


@pytest.mark.parametrize(("offset", "is_right"), [(0.0, True), (1e-3, False)])
def test_a_result_that_is_only_rounding_noise_may_be_other_noise(offset, is_right):
    def cancels(x):
        return (x - x.mean(0)).sum(0)

    backend = after(lambda _, args: [cancels(args[0].flip(0) * 3) / 3 + offset])
    with judged() as seen:
        torch.compile(cancels, backend=backend)(torch.randn(16, 64))
    assert (not seen.wrong, seen.doubts, bool(seen.notes)) == (is_right, [], is_right)


def test_the_newer_switch_for_tf32_and_warnings_as_errors():
    matmul = torch.backends.cuda.matmul
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
        matmul.fp32_precision = "tf32"
        with warnings.catch_warnings(action="ignore"):
            torch.compile(lambda x: x @ x)(torch.ones(2, 2))  # torch's own first imports warn
        with warnings.catch_warnings(action="error"), judged() as seen:
            torch.compile(lambda x: x @ x @ x)(torch.randn(9, 9))
    assert is_clean(seen)
    assert seen.graph_calls[0].case


def test_compiled_autograd_is_left_to_run():
    model = nn.Linear(3, 3)
    with torch._dynamo.config.patch(compiled_autograd=True), judged() as seen:
        compiled(lambda x: model(x).sum().backward())(torch.ones(3))
    assert (seen.wrong, model.bias.grad.tolist()) == ([], [1.0] * 3)
    assert seen.judged


def test_a_graph_that_only_runs_under_a_transform_has_no_verdict():
    with judged() as seen:
        torch.vmap(torch.compile(lambda x: x.sin(), backend="eager"))(torch.ones(2, 2))
    assert (seen.judged, seen.wrong) == (0, [])
    assert "only under a transform" in seen.doubts[0]


def test_a_function_that_fills_a_buffer_of_its_own_at_each_call():
    buffer = torch.empty(4)
    compiled = torch.compile(lambda x: buffer.copy_(x * 2), backend="aot_eager")
    with judged() as seen:
        for _ in range(3):
            compiled(torch.randn(4))
    assert (seen.judged, seen.wrong, seen.doubts) == (3, [], [])
