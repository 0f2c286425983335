"""Passes whose mistakes are shared, or sit side by side. `# HERE` marks the line that a report should name."""

import operator

import torch

aten = torch.ops.aten


def _replace(graph, node, target, *args, **kwargs):
    with graph.inserting_before(node):
        new = graph.call_function(target, args, kwargs)
    new.meta.update(node.meta)
    node.replace_all_uses_with(new)
    graph.erase_node(node)


def _calls(graph, target):
    return graph.find_nodes(op="call_function", target=target)


def _without_keywords(graph, target):
    for node in _calls(graph, target):
        _replace(graph, node, target, *node.args)  # HERE shared


def rebuilds_addmm(graph):
    _without_keywords(graph, aten.addmm.default)


def rebuilds_baddbmm(graph):
    _without_keywords(graph, aten.baddbmm.default)


def two_scales(graph):
    for node in _calls(graph, aten.addmm.default):
        if "alpha" in node.kwargs:
            node.kwargs = {**node.kwargs, "alpha": 1}  # HERE alpha
        else:
            node.kwargs = {**node.kwargs, "beta": 1}  # HERE beta


def two_operators(graph):
    for node in _calls(graph, aten.sin.default):
        _replace(graph, node, aten.cos.default, *node.args)  # HERE sin
    for node in _calls(graph, aten.tanh.default):
        _replace(graph, node, aten.sigmoid.default, *node.args)  # HERE tanh


def clamps_by_comparing(graph):
    for node in _calls(graph, aten.relu.default):
        with graph.inserting_before(node):
            zeros = graph.call_function(aten.zeros_like.default, node.args)
        zeros.meta.update(node.meta)
        _replace(graph, node, aten.fmax.default, *node.args, zeros)


def two_crashes(graph):
    for node in _calls(graph, aten.sin.default):
        node.meta["absent"]  # HERE key
    for node in _calls(graph, aten.tanh.default):
        node.args[5]  # HERE index


class _Batching:
    """For pre_grad. It groups by shape alone."""

    def __call__(self, graph):
        nodes = _calls(graph, self.target)
        if len(nodes) > 1 and len({node.meta["example_value"].shape for node in nodes}) == 1:
            with graph.inserting_before(min(nodes)):
                self.fuse(graph, nodes)

    def fuse(self, graph, nodes):
        raise NotImplementedError


class BatchSin(_Batching):
    target = staticmethod(torch.sin)

    def fuse(self, graph, nodes):
        whole = graph.call_function(torch.sin, (graph.call_function(torch.stack, ([n.args[0] for n in nodes],)),))
        for i, node in enumerate(nodes):
            node.replace_all_uses_with(graph.call_function(torch.select, (whole, 0, i)))


class BatchCos(_Batching):
    target = staticmethod(torch.cos)

    def fuse(self, graph, nodes):
        whole = graph.call_method("cos", (graph.call_function(torch.stack, ([n.args[0] for n in nodes],)),))
        for i, node in enumerate(nodes):
            node.replace_all_uses_with(graph.call_method("select", (whole, 0, i)))


def loses_alpha(graph):
    for node in _calls(graph, aten.add.Tensor):
        if "alpha" in node.kwargs:
            _replace(graph, node, aten.add.Tensor, *node.args)


def forgets_order(graph):
    """For pre_grad. It takes any stack of pieces for the tensor that they were cut from."""
    for node in _calls(graph, torch.stack):
        cuts = {piece.args[0] for piece in node.args[0] if piece.target is operator.getitem}
        if len(cuts) == 1 and len(node.args[0]) == len((cut := cuts.pop()).users) and cut.target is torch.unbind:
            _replace(graph, node, torch.clone, cut.args[0])


def narrows_wider_copy(graph):
    """For pre_grad. The size that it writes into the graph is symbolic if shapes are."""
    for node in _calls(graph, torch.sin):
        with graph.inserting_before(node):
            wide = graph.call_function(torch.sin, (graph.call_function(torch.cat, ([node.args[0]] * 2, 1)),))
        _replace(graph, node, torch.narrow, wide, 1, 0, node.meta["example_value"].shape[1])


def nudges_before_viewing(graph):
    """For pre_grad. The new view shares storage with a node that the old result did not, which harms nothing."""
    for node in _calls(graph, torch.tanh):
        view = node.args[0]
        copy = view.args[0]
        with graph.inserting_before(copy):
            copy.target, copy.args = torch.tanh, (graph.call_function(torch.mul, (copy.args[0], 1.001)),)
        node.replace_all_uses_with(view)
        graph.erase_node(node)


def never_in_place(graph):
    """For pre_grad."""
    for node in _calls(graph, torch.nn.functional.relu):
        _replace(graph, node, torch.relu, *node.args)
