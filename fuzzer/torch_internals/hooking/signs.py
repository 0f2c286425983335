"""What a test that has only torch can see of the passes: Inductor's counters, and the operators that they leave."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from unittest import mock

from torch._dynamo.utils import counters
from torch._inductor import compile_fx
from torch._ops import OpOverload


@contextlib.contextmanager
def gathered(signs: Counter[str]) -> Iterator[None]:
    """Operators go by names such as `aten.mm.default`, and no counter has a dot."""
    original = compile_fx._recursive_post_grad_passes
    with mock.patch.object(compile_fx, "_recursive_post_grad_passes", wraps=original) as passes:
        yield
    signs.update({name: count for name, count in counters["inductor"].items() if name.isidentifier()})
    targets = (node.target for call in passes.call_args_list for node in call.args[0].graph.nodes)
    signs.update(str(target) for target in targets if isinstance(target, OpOverload))
