"""What the dispatch modes that watch or vary a run of eager have in common."""

import functools
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass_type
from torch.utils._pytree import tree_leaves

from oracles.choices import arguments


class PlainCalls(TorchDispatchMode):
    """Hands `call` each operator call on plain tensors. A subclass and a higher-order operator are seen from inside."""

    supports_higher_order_operators = True

    def call(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def call_opaque(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a higher-order operator whose calls cannot be seen, such as a Triton kernel's launch."""
        return op(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.HigherOrderOperator):
            is_wrapped = any(map(is_traceable_wrapper_subclass_type, types))
            if is_wrapped:
                return NotImplemented
            if key := _key_of_parts(func):
                with self:
                    return func._op_dk(key, *args, **kwargs)
            return self.call(func, args, kwargs)
        if "kernel" in func.name() or (plain := func.py_kernels.get(DispatchKey.CompositeExplicitAutograd)) is None:
            return self.call_opaque(func, args, kwargs)
        with self:
            return _blind_to_modes(plain)(*args, **kwargs)


@functools.cache
def _blind_to_modes(kernel: Any) -> Any:
    """Those of `cond` and `scan` assert that no mode is on, although they only make plain calls."""
    if "_get_current_dispatch_mode" not in getattr(kernel, "__globals__", ()):
        return kernel
    scope = kernel.__globals__ | {"_get_current_dispatch_mode": lambda: None}
    copy = FunctionType(kernel.__code__, scope, kernel.__name__, kernel.__defaults__, kernel.__closure__)
    copy.__kwdefaults__ = kernel.__kwdefaults__
    return copy


@functools.cache
def _key_of_parts(op: Any) -> DispatchKey | None:
    """That of the kernel which spells an operator out in others, if it is to be seen from inside.

    A step of quantization is one: only its `round` jumps. So is a collective, whose group may add and copy in this
    process. Autograd takes ATen's composites apart, so a mode meets those only in inference mode, or inside these.
    """
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if op.namespace in ("quantized_decomposed", "_c10d_functional"):
        return next(filter(has_kernel, (DispatchKey.CompositeExplicitAutograd,)), None)
    if not (op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())):
        return None
    is_whole = has_kernel(DispatchKey.CompositeImplicitAutograd) and not has_kernel(DispatchKey.CPU)
    return DispatchKey.CompositeImplicitAutograd if is_whole else None


def is_unwritten(name: str) -> bool:
    """Whether the operator of that name leaves its result's memory as it finds it."""
    return "empty" in name


def name_of(op: Any) -> str:
    """Without the overload, and the same for an update in place."""
    return str(op.overloadpacket.__name__.removesuffix("_"))


def written_by(op: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """The operands whose elements a call changes."""
    if torch.Tag.inplace_view in op.tags or not (op._schema.is_mutable or "batch_norm" in op.__name__):
        return []
    given = arguments(op, args, kwargs)
    names = [a.name for a in op._schema.arguments if a.alias_info is not None and a.alias_info.is_write]
    if not names and given.get("training"):  # a batch norm's schema does not say so
        names = ["running_mean", "running_var"]
    return [leaf for leaf in tree_leaves([given.get(name) for name in names]) if isinstance(leaf, Tensor)]


def draws(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    given = arguments(op, args, kwargs)
    if "attention" in op.__name__:
        return bool(given.get("dropout_p"))
    return "dropout" not in op.__name__ or (given.get("train") is not False and given.get("p") != 0)
