"""Calls a function and keeps all that a caller could see afterwards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from oracles.pieces import pieces
from oracles.verdict import Kind

Function = Callable[..., Any]
InputMaker = Callable[[], Sequence[Any]]


@dataclass(frozen=True)
class Observation:
    """`inputs` are as the call left them. `gradients` has one entry for each input that requires one."""

    inputs: list[Tensor]
    outputs: list[Tensor]
    gradients: list[Tensor]

    def numbers(self) -> list[tuple[Kind, str, Tensor]]:
        """Every tensor whose values are judged, with the kind of failure that a difference in it is."""
        groups = (
            (Kind.VALUES, "output {}", self.outputs),
            (Kind.MUTATION, "input {} after the call", self.inputs),
            (Kind.GRADIENT, "gradient {}", self.gradients),
        )
        return [(kind, label.format(i), t) for kind, label, tensors in groups for i, t in enumerate(tensors)]


def observe(function: Function, args: Sequence[Any], gradients: bool) -> Observation:
    inputs = [leaf for leaf in tree_leaves(list(args)) if isinstance(leaf, Tensor)]
    wanted = [tensor for tensor in inputs if tensor.requires_grad] if gradients else []
    with torch.set_grad_enabled(gradients):
        results = tree_leaves(function(*args))
    outputs = [torch.as_tensor(leaf).to_dense() for leaf in results if isinstance(leaf, Tensor | bool | int | float)]
    found = _gradients(outputs, wanted) if wanted else []
    if any(tensor.is_cuda for tensor in inputs):
        torch.cuda.synchronize()  # a kernel's fault must surface in the call that caused it
    return Observation(inputs, outputs, found)


def _gradients(outputs: list[Tensor], wanted: list[Tensor]) -> list[Tensor]:
    """Each output element gets its own weight, so that gradients that are permuted or swapped differ."""
    roots = [(i, y) for i, y in enumerate(outputs) if y.requires_grad]
    if not roots:
        return [torch.zeros_like(tensor) for tensor in wanted]
    weights = [_weights(i, y) for i, y in roots]
    found = torch.autograd.grad([y for _, y in roots], wanted, weights, allow_unused=True)
    return [torch.zeros_like(tensor) if g is None else g.to_dense() for tensor, g in zip(wanted, found, strict=True)]


def _weights(start: int, output: Tensor) -> Tensor:
    weights = output.new_empty(output.numel())
    for piece in pieces(weights):
        piece.copy_(torch.arange(start, start + len(piece)).cos())
        start += len(piece)
    return weights.view(output.shape)
