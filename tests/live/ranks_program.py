"""A training step of a tensor-parallel layer: `ranks_program.py START FAULT STORE`."""

import os
import subprocess
import sys

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives

start, fault, store = sys.argv[1:]
c10d = torch.ops._c10d_functional


class Entering(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return c10d.wait_tensor(c10d.all_reduce(gradient, "sum", "0"))


def layer(x, weight):
    y = (Entering.apply(x).tanh() @ weight).softmax(-1)
    return y * collectives.all_reduce(y.detach(), "sum", dist.group.WORLD)


def backend(module, examples):
    """Its rounding differs from eager's, as a compiler's does."""

    def compiled(graph, _):
        for node in graph.graph.nodes:
            if node.target is torch.ops.aten.tanh.default:
                node.target = lambda x: 2 * torch.sigmoid(2 * x) - 1
            is_backward = any("tangents" in other.name for other in graph.graph.nodes)
            if node.target is c10d.all_reduce.default and fault == ("gradient" if is_backward else "result"):
                node.update_arg(1, "max")
            if node.target is c10d.all_reduce.default and fault == "hang" and dist.get_rank():
                node.target = lambda x, *_: dist.recv(x, 0)
        graph.recompile()
        return graph

    return torch._dynamo.backends.common.aot_autograd(fw_compiler=compiled)(module, examples)


def work(rank):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    torch.manual_seed(rank)
    compiled, weight = torch.compile(layer, backend=backend), torch.randn(64, 8, requires_grad=True)
    for step in range(18):
        scale = 1000.0 if rank and step == 17 else 1.0  # one rank alone would judge this call
        compiled((torch.randn(4, 64) * scale).requires_grad_(), weight).square().sum().backward()
    dist.destroy_process_group()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    if start == "variables" or "RANK" in os.environ:
        work(int(os.environ["RANK"]))
    elif start == "subprocess":
        ranks = [subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"RANK": rank}) for rank in "01"]
        sys.exit(max(rank.wait() for rank in ranks))
    else:
        torch.multiprocessing.start_processes(work, nprocs=2, start_method=start)
