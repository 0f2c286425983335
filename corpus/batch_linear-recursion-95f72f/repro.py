# The search for independent linears recurses once for each node above them. Seen on torch 2.2.0.
import sys, torch
import torch.nn.functional as F
from contextlib import suppress
from unittest.mock import patch
from torch._inductor.fx_passes.group_batch_fusion import PRE_GRAD_FUSIONS
if 'batch_linear' not in PRE_GRAD_FUSIONS: sys.exit(125)

def f(n, b0, b1, b2, b3, b4, w0, w1, w2, w3, w4, x):
    for i in range(n):
        y = torch.sin(x)
        x = y
    s0 = F.linear(x, w0, b0)
    s1 = F.linear(x, w1, b1)
    s2 = F.linear(x, w2, b2)
    s3 = F.linear(x, w3, b3)
    s4 = F.linear(x, w4, b4)
    return [s0, s1, s2, s3, s4]

def inputs(n):
    return [torch.randn(32), torch.randn(32), torch.randn(32), torch.randn(32), torch.randn(32), torch.randn(32, 32), torch.randn(32, 32), torch.randn(32, 32), torch.randn(32, 32), torch.randn(32, 32), torch.randn(32, 32)]

OPTIONS = {'pre_grad_fusion_options': {'batch_linear': {}}, 'fx_graph_cache': False}
class Enough(BaseException): ...  # what comes later does not matter here

def compile_at(n):
    torch._dynamo.reset()
    with suppress(Enough), patch("torch._inductor.graph.GraphLowering.run", side_effect=Enough):
        torch.compile(f, options=OPTIONS)(n, *inputs(n))

try:
    compile_at(1549)  # overflows from about 968
except Exception as error:
    print(str(error)[:500])
    sys.exit(1 if "recursion" in repr(error).lower() else 125)
