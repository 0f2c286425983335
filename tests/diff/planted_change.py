"""Patterns that are appended to torch's post_grad.py, before a change and after it."""

BEFORE = """
from torch import atan as _imported


@register_graph_pattern(CallFunction(aten.atan.default, Arg()), pass_dict=pass_patterns[0])
def to_be_misled(match, x):
    match.replace_by_example(lambda x: -_imported(-x), [x])


def _replaced(match, function, *operands):
    match.replace_by_example(function, list(operands))


@register_graph_pattern(CallFunction(aten.sinh.default, Arg()), pass_dict=pass_patterns[0])
def to_be_broken(match, x):
    _replaced(match, lambda x: -torch.sinh(-x), x)


@register_graph_pattern(CallFunction(aten.cosh.default, Arg()), pass_dict=pass_patterns[0])
def to_be_fixed(match, x):
    match.replace_by_example(lambda x: -torch.cosh(-x), [x])


@register_graph_pattern(CallFunction(aten.hypot.default, Arg(), Arg()), pass_dict=pass_patterns[0])
def to_be_half_fixed(match, x, y):
    if not all(operand.meta["val"].is_contiguous() for operand in (x, y)):
        match.replace_by_example(lambda x, y: -torch.hypot(x, y), [x, y])
    if x.meta["val"].dim() == 40:
        return "no case has so many dimensions"
"""
AFTER = (
    BEFORE.replace("-torch.sinh(-x)", "torch.sinh(-x)")
    .replace("-torch.cosh(-x)", "torch.cosh(-x)")
    .replace("for operand in (x, y)", "for operand in (y,)")
    .replace("import atan as", "import tanh as")
    .replace("so many", "that many")
)
