"""Passes that change nothing, and differ only in how their work or their stack grows."""


def linear(graph):
    for node in graph.nodes:
        sorted(user.name for user in node.users)


def quadratic(graph):
    """Its inner loop calls nothing, so only counting lines can see it."""
    nodes, twins = list(graph.nodes), 0
    for one in nodes:
        for other in nodes:
            twins += one.target is other.target


def cubic(graph):
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    for one in nodes:
        for two in nodes:
            sum(three is one or three is two for three in nodes)


def capped(graph):
    """Quadratic and recursive, but only within a window of nodes."""
    nodes = list(graph.nodes)

    def look_back(position, left):
        return position and left and look_back(position - 1, left - 1)

    for position in range(len(nodes)):
        look_back(position, 40)


def exponential(graph):
    waiting = [graph.output_node()]
    while waiting:
        waiting += [arg for arg in waiting.pop().args[:2] for arg in (arg if isinstance(arg, tuple | list) else [arg])]


def recursive(graph):
    """Eight frames for each node, so that a small graph overflows."""

    def depth(node, frames=8):
        if frames > 1:
            return depth(node, frames - 1)
        return 1 + depth(node.all_input_nodes[0]) if node.all_input_nodes else 0

    depth(graph.output_node())


def quadratic_in_backward(graph):
    if any(node.name.startswith("tangents") for node in graph.nodes):
        quadratic(graph)


def raising(graph):
    raise ValueError("planted")
