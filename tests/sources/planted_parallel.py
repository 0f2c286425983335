"""Passes over collectives. Each is right unless it is given a `mistake`."""

import functools

import torch
import torch.distributed as dist

aten, c10d = torch.ops.aten, torch.ops._c10d_functional
WAIT = c10d.wait_tensor.default


def _call(graph, target, *args):
    node = graph.call_function(target, args)
    values = torch.fx.map_arg(args, lambda source: source.meta["val"])
    with next(source.meta["val"].fake_mode for source in node.all_input_nodes):
        node.meta["val"] = target(*values)
    return node


def _reduced(node):
    """The all-reduce behind a wait, if nothing else uses either."""
    if getattr(node, "target", None) is WAIT and node.args[0].target is c10d.all_reduce.default:
        return node.args[0] if len(node.users) == len(node.args[0].users) == 1 else None
    return None


def _remove(graph, *waits):
    for wait in waits:
        collective = wait.args[0]
        graph.erase_node(wait)
        graph.erase_node(collective)


def add_first(graph, mistake=""):
    """The sum of two all-reduces becomes one all-reduce."""
    for add in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        first, second = map(_reduced, add.args)
        if not (first and second) or first is second or add.kwargs:
            continue
        x, y = (each.args[0].meta["val"] for each in (first, second))
        is_linear = first.args[1] in ("sum", "avg") or mistake == "any reduction"
        if is_linear and first.args[1:] == second.args[1:] and x.dtype == y.dtype and x.is_floating_point():
            with graph.inserting_before(add):
                total = _call(graph, aten.add.Tensor, first.args[0], second.args[0])
                started = _call(graph, c10d.all_reduce.default, total, *first.args[1:])
                add.replace_all_uses_with(started if mistake == "no wait" else _call(graph, WAIT, started))
            waits = add.args
            graph.erase_node(add)
            _remove(graph, *waits)


def shard_activation(graph, mistake=""):
    """Sequence parallelism: each rank applies the activation to its own rows."""
    size = dist.get_world_size()
    for node in list(graph.nodes):
        is_rowwise = node.target in (aten.relu.default, aten.mul.Tensor) and len(node.all_input_nodes) == 1
        if not (is_rowwise and (reduced := _reduced(node.args[0]))):
            continue
        x, how, group = reduced.args
        value = x.meta["val"]
        is_static = all(isinstance(n, int) for n in value.shape)
        if how in ("sum", "avg") and is_static and value.dim() and value.numel() and not value.shape[0] % size:
            with graph.inserting_before(node):
                dense = _call(graph, aten.clone.default, x)
                dense.kwargs = {"memory_format": torch.contiguous_format}
                dense.meta["val"] = dense.meta["val"].contiguous()
                how = "sum" if mistake == "always a sum" else how
                part = _call(graph, WAIT, _call(graph, c10d.reduce_scatter_tensor.default, dense, how, size, group))
                part = _call(graph, node.target, part, *node.args[1:])
                whole = _call(graph, WAIT, _call(graph, c10d.all_gather_into_tensor.default, part, size, group))
                if mistake == "ranks reversed":
                    whole = _call(graph, aten.roll.default, whole, [value.shape[0] // size], [0])
                node.replace_all_uses_with(whole)
            wait = node.args[0]
            graph.erase_node(node)
            _remove(graph, wait)


def start_early(graph, mistake=""):
    """Each collective moves up to its operand, so that more work overlaps it."""
    if mistake == "by rank" and dist.get_rank():
        return
    collectives = [node for node in graph.nodes if str(node.target).startswith("_c10d_") and node.target is not WAIT]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for node in collectives:
        operand = node.args[0]
        if isinstance(operand, torch.fx.Node) and node is not first:
            (first.prev if operand.op == "placeholder" else operand).append(node)


def mean_as_sum(graph, mistake=""):
    """For a backend without `avg`."""
    for node in graph.find_nodes(op="call_function", target=c10d.all_reduce.default):
        (wait, *others), value = node.users, node.meta["val"]
        if node.args[1] == "avg" and not others and value.dtype in (torch.float32, torch.float64):
            node.update_arg(1, "sum")
            with graph.inserting_after(wait):
                mean = _call(graph, aten.div.Tensor, wait, 2 if mistake == "two ranks" else dist.get_world_size())
            wait.replace_all_uses_with(mean, delete_user_cb=lambda user, mean=mean: user is not mean)


any_reduction = functools.partial(add_first, mistake="any reduction")
no_wait = functools.partial(add_first, mistake="no wait")
always_a_sum = functools.partial(shard_activation, mistake="always a sum")
ranks_reversed = functools.partial(shard_activation, mistake="ranks reversed")
by_rank = functools.partial(start_early, mistake="by rank")
two_ranks = functools.partial(mean_as_sum, mistake="two ranks")
