"""Calls a function and keeps all that a caller could see afterwards."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves

from oracles.pieces import pieces
from oracles.verdict import Kind

Function = Callable[..., Any]
InputMaker = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Observation:
    """`inputs` are as the call left them. `gradients` has one entry for each input that requires one.

    `labels` may name the outputs, the inputs and the gradients, in that order.
    """

    inputs: list[Tensor]
    outputs: list[Tensor]
    gradients: list[Tensor]
    labels: Sequence[str] = ()

    def numbers(self) -> list[tuple[Kind, str, Tensor]]:
        """Every tensor whose values are judged, with the kind of failure that a difference in it is."""
        return [(kind, label, _as_real(tensor)) for kind, label, tensor in self.tensors()]

    def tensors(self) -> list[tuple[Kind, str, Tensor]]:
        groups = (
            (Kind.VALUES, "output {}", self.outputs),
            (Kind.MUTATION, "input {} after the call", self.inputs),
            (Kind.GRADIENT, "gradient {}", self.gradients),
        )
        found = [(kind, label.format(i), t) for kind, label, tensors in groups for i, t in enumerate(tensors)]
        return [(kind, self.labels[i] if self.labels else label, t) for i, (kind, label, t) in enumerate(found)]


# Runs the reference once more, on equal inputs and inside the given context.
Rerun = Callable[[AbstractContextManager[Any]], Observation]


def rerun_of(function: Function, make_inputs: InputMaker, gradients: bool) -> Rerun:
    def rerun(context: AbstractContextManager[Any]) -> Observation:
        args = make_inputs()
        # Dynamo, which eager's torch.cond calls, would give up for good on any function that it meets under a mode.
        with torch.compiler.set_stance("force_eager"), context:
            return observe(function, args, gradients)

    return rerun


def dense_parts(tensor: Tensor) -> dict[str, Tensor]:
    """The plain tensors that hold its values, each with the path from it. A subclass has its inner tensors."""
    if is_traceable_wrapper_subclass(tensor):
        if wait := getattr(tensor, "trigger_wait", None):  # the result of a collective
            wait()
        inner = ((name, getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
        parts = ((name, dense_parts(part)) for name, part in inner if isinstance(part, Tensor))
        return {f".{name}{path}": part for name, below in parts for path, part in below.items()}
    if tensor.is_nested:
        return {f"[{i}]": part for i, part in enumerate(tensor.unbind())}
    if tensor.is_quantized:
        return {"": tensor.dequantize()}
    return {"": tensor if tensor.layout is torch.strided else tensor.to_dense()}


def _as_real(tensor: Tensor) -> Tensor:
    return torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor


def observe(function: Function, args: Sequence[Any], gradients: bool) -> Observation:
    inputs = [leaf for leaf in tree_leaves(list(args)) if isinstance(leaf, Tensor)]
    wanted = [tensor for tensor in inputs if tensor.requires_grad] if gradients else []
    with torch.set_grad_enabled(gradients):
        results = tree_leaves(function(*args))
    outputs = [torch.as_tensor(leaf) for leaf in results if isinstance(leaf, Tensor | bool | int | float)]
    found = _gradients(outputs, wanted) if wanted else []
    if any(tensor.is_cuda for tensor in inputs):
        torch.cuda.synchronize()  # a kernel's fault must surface in the call that caused it
    return Observation(_all_parts(inputs), _all_parts(outputs), _all_parts(found))


def _all_parts(tensors: list[Tensor]) -> list[Tensor]:
    return [part for tensor in tensors for part in dense_parts(tensor).values()]


def _gradients(outputs: list[Tensor], wanted: list[Tensor]) -> list[Tensor]:
    """Each output element gets its own weight, so that gradients that are permuted or swapped differ."""
    roots = [
        (i, y.to_dense() if y.layout is not torch.strided else y) for i, y in enumerate(outputs) if y.requires_grad
    ]
    if not roots:
        return [torch.zeros_like(tensor) for tensor in wanted]
    weights = [_weights(i, y) for i, y in roots]
    found = torch.autograd.grad([y for _, y in roots], wanted, weights, allow_unused=True)
    return [torch.zeros_like(tensor) if g is None else g for tensor, g in zip(wanted, found, strict=True)]


def _weights(start: int, output: Tensor) -> Tensor:
    weights = output.new_empty(output.numel())
    for piece in pieces(weights):
        piece.copy_(torch.arange(start, start + len(piece)).cos())
        start += len(piece)
    return weights.view(output.shape)
