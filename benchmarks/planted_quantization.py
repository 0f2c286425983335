"""Passes over quantized graphs. Each is right unless it is given a `mistake`."""

import functools

import torch
import torch.ao.quantization.fx._decomposed
from torch._inductor.pattern_matcher import fwd_only

quantized = torch.ops.quantized_decomposed


def _replace(graph, nodes, function, *operands):
    values = [operand.meta["val"] for operand in operands]
    with values[0].fake_mode:
        traced = fwd_only(lambda *args: function(*args), values).graph
    with graph.inserting_before(nodes[-1]):
        result = graph.graph_copy(traced, dict(zip(traced.find_nodes(op="placeholder"), operands, strict=True)))
    nodes[-1].replace_all_uses_with(result)
    for node in reversed(nodes):
        graph.erase_node(node)


def _is_plain(node):
    value = node.meta["val"]
    return value.dtype is torch.float32 and value.is_contiguous() and all(type(n) is int for n in value.shape)


def stay_in_floats(graph, mistake=""):
    """A pair of quantize and dequantize needs no integers."""
    for back in graph.find_nodes(op="call_function", target=quantized.dequantize_per_tensor.default):
        there = back.args[0]
        is_pair = there.target is quantized.quantize_per_tensor.default and there.args[1:] == back.args[1:]
        if not (is_pair and len(there.users) == 1 and not back.kwargs and _is_plain(there.args[0])):
            continue
        scale, zero, low, high, dtype = there.args[1:]
        if not (scale and torch.iinfo(dtype).min <= low <= high <= torch.iinfo(dtype).max):
            continue
        zero = 0 if mistake == "no zero point" else zero
        high += mistake == "clamp off by one"

        def fused(x, scale=scale, low=low - zero, high=high - zero):
            steps = x * (1 / scale)
            return (steps.trunc() if mistake == "truncation" else steps.round()).clamp(low, high) * scale + 0.0

        _replace(graph, [there, back], fused, there.args[0])


def spell_out_channels(graph, mistake=""):
    """A scale for each channel is a product that broadcasts."""
    for node in graph.find_nodes(op="call_function", target=quantized.dequantize_per_channel.default):
        stored, scales, zeros, axis = node.args[:4]
        value, given = stored.meta["val"], [getattr(each, "meta", {}).get("val") for each in (scales, zeros)]
        if not (_is_plain(node) and _is_plain(scales) and value.is_contiguous() and value.dtype is torch.int8):
            continue
        if not zeros or given[1].dtype is not torch.int64 or {tuple(v.shape) for v in given} != {(value.shape[axis],)}:
            continue
        axis = 0 if mistake == "first axis" and value.shape[0] == value.shape[axis] else axis
        shape = [-1 if dim == axis % value.dim() else 1 for dim in range(value.dim())]

        def spelled(stored, scales, zeros, shape=shape):
            return (stored if mistake == "symmetric" else stored - zeros.view(shape)) * scales.view(shape)

        _replace(graph, [node], spelled, stored, scales, zeros)


no_zero_point = functools.partial(stay_in_floats, mistake="no zero point")
clamp_off_by_one = functools.partial(stay_in_floats, mistake="clamp off by one")
truncation = functools.partial(stay_in_floats, mistake="truncation")
first_axis = functools.partial(spell_out_channels, mistake="first axis")
symmetric = functools.partial(spell_out_channels, mistake="symmetric")
