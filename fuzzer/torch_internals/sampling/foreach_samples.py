"""The OpInfos of the operators on lists of tensors, which optimizers call. They take other arguments than the rest."""

from collections.abc import Iterator
from typing import Any

import torch

LENGTHS = [1, 3]


class ForeachSamples:
    def __init__(self, info: Any, in_place: bool) -> None:
        self._info, self._in_place = info, in_place
        self.name, self.supports_autograd = info.name + "_" * in_place, info.supports_autograd and not in_place

    def supported_dtypes(self, device: str) -> set[torch.dtype]:
        return set(self._info.supported_dtypes(device))

    supported_backward_dtypes = supported_dtypes

    def op(self, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        results = getattr(torch, self.name)(tensors, *args, **kwargs)
        return tensors if self._in_place else results

    def sample_inputs_func(self, _: Any, device: str, dtype: torch.dtype, trains: bool) -> Iterator[Any]:
        yield from self._info.sample_inputs_func(self._info, device, dtype, trains, num_input_tensors=LENGTHS)
