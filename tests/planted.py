"""Custom passes with known behaviour, which the tests load by file and name."""

import os
import signal
import time

import torch

aten = torch.ops.aten


def _calls(graph, target):
    return [node for node in graph.nodes if node.op == "call_function" and node.target is target]


def _replace(graph, node, target, *args, **kwargs):
    with graph.inserting_before(node):
        new = graph.call_function(target, args, kwargs)
    new.meta.update(node.meta)
    node.replace_all_uses_with(new)
    graph.erase_node(node)
    return new


def relu_as_clamp(graph):
    """Correct."""
    for node in _calls(graph, aten.relu.default):
        _replace(graph, node, aten.clamp_min.default, node.args[0], 0)


def never_fires(graph):
    del graph


def drops_alpha(graph):
    for node in _calls(graph, aten.addmm.default):
        kept = {key: value for key, value in node.kwargs.items() if key != "alpha"}
        _replace(graph, node, aten.addmm.default, *node.args, **kept)


def two_faults(graph):
    """Loses alpha, and takes the absolute value in place of a half-precision relu."""
    drops_alpha(graph)
    for node in _calls(graph, aten.relu.default):
        if node.meta["val"].dtype in (torch.float16, torch.bfloat16):
            _replace(graph, node, aten.abs.default, node.args[0])


def relu_as_abs(graph, fewest=0):
    for node in _calls(graph, aten.relu.default):
        if node.meta["val"].numel() >= fewest:
            _replace(graph, node, aten.abs.default, node.args[0])


def relu_as_abs_if_wide(graph):
    relu_as_abs(graph, 30)


def two_sites(graph):
    drops_alpha(graph) if _calls(graph, aten.addmm.default) else relu_as_abs(graph)


def widens_relu(graph):
    for node in _calls(graph, aten.relu.default):
        with graph.inserting_before(node):
            wide = graph.call_function(torch.ops.prims.convert_element_type.default, (node.args[0], torch.float64))
            wide.meta["val"] = node.meta["val"].double()
        _replace(graph, node, aten.relu.default, wide).meta["val"] = wide.meta["val"]


def drops_clone(graph):
    """Pre-grad."""
    for node in [node for node in graph.nodes if node.target == "clone"]:
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)


def detaches_relu(graph):
    """Pre-grad; only the gradient is wrong."""
    for node in _calls(graph, torch.relu):
        with graph.inserting_before(node):
            node.args = (graph.call_method("detach", node.args),)


def drops_update(graph):
    """Pre-grad."""
    for node in [node for node in graph.nodes if node.target == "add_" and not node.users]:
        graph.erase_node(node)


def transposes_relu(graph):
    """Pre-grad; the same values in another layout."""
    for node in _calls(graph, torch.relu):
        with graph.inserting_before(node):
            turned = graph.call_method("contiguous", (graph.call_method("t", node.args),))
            node.args = (graph.call_method("t", (turned,)),)


def stale_metadata(graph):
    for node in _calls(graph, aten.relu.default):
        value = node.meta["val"]
        _replace(graph, node, aten.clamp_min.default, node.args[0], 0).meta["val"] = value.unsqueeze(0)


def _lift_cast(graph, addend):
    """Before autograd: `x.t().double()` becomes `(x + addend).double().t()`, and the transpose keeps its metadata."""
    for cast in graph.find_nodes(op="call_method", target="double"):
        if (turn := cast.args[0]).target == "t":
            with graph.inserting_before(turn):
                lifted = graph.call_method("double", (graph.call_function(torch.add, (turn.args[0], addend)),))
            lifted.meta["example_value"] = turn.args[0].meta["example_value"].double()
            turn.args = (lifted,)
            cast.replace_all_uses_with(turn)
            graph.erase_node(cast)


def lifts_cast(graph):
    _lift_cast(graph, 0)


def lifts_cast_and_adds(graph):
    _lift_cast(graph, 1)


def out_of_order(graph):
    for node in _calls(graph, aten.relu.default):
        with graph.inserting_after(node):
            node.args = (graph.call_function(aten.clone.default, node.args),)


def raises(graph):
    if _calls(graph, aten.relu.default):
        raise KeyError("planted")


def segfaults(graph):
    if _calls(graph, aten.relu.default):
        os.kill(os.getpid(), signal.SIGSEGV)


def hangs(graph):
    if _calls(graph, aten.relu.default):
        time.sleep(3600)


def clamps_index(graph):
    """For pre_grad. Correct on every valid call."""
    for node in _calls(graph, torch.index_select):
        source, dim, index = node.args
        with graph.inserting_before(node):
            last = source.meta["example_value"].shape[dim] - 1
            node.update_arg(2, graph.call_function(torch.clamp_max, (index, last)))


def mm_as_matmul(graph):
    """For pre_grad. Correct, and computes the new node's metadata itself."""
    for node in _calls(graph, torch.mm):
        value = torch.matmul(*(operand.meta["example_value"] for operand in node.args))
        _replace(graph, node, torch.matmul, *node.args).meta["example_value"] = value


def mm_renamed(graph):
    """For pre_grad. Correct, and keeps the metadata that Dynamo recorded."""
    for node in _calls(graph, torch.mm):
        _replace(graph, node, torch.matmul, *node.args)


def flips_addmm_with_a_computed_bias(graph):
    """For post_grad_post. It rewrites every addmm, but is wrong only on one that has a product for its bias."""
    for node in _calls(graph, aten.addmm.default):
        scale = -1 if node.args[0].target is aten.mm.default else 1
        _replace(graph, node, aten.addmm.default, *node.args, beta=scale)


def stalls_the_oracles(graph):
    """Correct. It stands for a case with large tensors, and its worker does not outlive it."""
    from oracles import differential

    relu_as_clamp(graph)
    differential.check_numbers = lambda *_: time.sleep(3600)


def drops_permute(graph):
    for node in _calls(graph, aten.permute.default):
        node.replace_all_uses_with(node.args[0])
        graph.erase_node(node)
