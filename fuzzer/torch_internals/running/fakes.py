"""Running a function on tensors that have no data, as the compiler does when it traces."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode


def as_traced(function: Callable[..., Any], args: Sequence[Tensor]) -> Any:
    """Tracing checks less than the kernels do, so this has results for some calls that eager refuses."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode, enable_python_dispatcher():
        return function(*map(mode.from_tensor, args))
