"""Passes for post_grad_post whose generated code steps one element past the end of an input."""

import torch

aten = torch.ops.aten


def _past_the_end(graph):
    """The first input, and an index one past its end that the compiler cannot fold."""
    x, index = graph.find_nodes(op="placeholder")[:2]
    return x, graph.call_function(aten.add.Tensor, (index, x.meta["val"].numel()))


def reads_outside(graph):
    """What it reads counts only if it is NaN, so no other memory shows it."""
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        with graph.inserting_before(node):
            x, index = _past_the_end(graph)
            read = graph.call_function(aten._unsafe_index.Tensor, (x, [index]))
            bits = graph.call_function(aten.view.dtype, (read, torch.int32))
            node.args = (graph.call_function(aten.add.Tensor, (x, graph.call_function(aten.eq.Scalar, (bits, -1)))),)


def writes_outside(graph):
    for node in graph.find_nodes(op="call_function", target=aten.relu.default):
        with graph.inserting_before(node):
            x, index = _past_the_end(graph)
            value = graph.call_function(aten.sum.default, (x,))
            graph.call_function(torch.ops.prims._unsafe_index_put_.default, (x, [index], value))
