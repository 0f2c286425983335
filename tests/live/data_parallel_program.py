"""A script for torchrun, whose graph DDP cuts in two, and whose pass is wrong."""

import os

import torch
import torch._inductor.config
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(int(os.environ["LOCAL_RANK"]))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 520), torch.nn.Linear(520, 520)

    def forward(self, x):
        return self.second(self.first(x).tanh())


def sine_for_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
        node.target = torch.ops.aten.sin.default


torch._inductor.config.post_grad_custom_post_pass = sine_for_tanh
model = torch.compile(torch.nn.parallel.DistributedDataParallel(Net(), bucket_cap_mb=1))
model(torch.randn(2, 4)).sum().backward()
dist.destroy_process_group()
