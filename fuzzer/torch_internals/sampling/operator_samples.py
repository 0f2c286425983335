"""Calls of single operators, with the dtypes and arguments of torch's own OpInfo."""

import contextlib
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from difflib import SequenceMatcher
from operator import attrgetter
from random import Random
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._inductor.decomposition import select_decomp_table
from torch.utils._pytree import tree_leaves

from fuzzer.model.errors import InputError
from fuzzer.model.requests import SampleOperator
from fuzzer.model.vocabulary import device_kind
from fuzzer.torch_internals.finding.code_lines import unwrapped
from fuzzer.torch_internals.sampling import pattern_trees
from fuzzer.torch_internals.sampling.foreach_samples import ForeachSamples
from fuzzer.torch_internals.sampling.module_samples import ModuleSamples
from fuzzer.torch_internals.stages.decompositions import DecompositionCheck
from oracles.differential import describe

MAX_SAMPLES, SURVEYED_SAMPLES, MAX_ELEMENTS = 80, 4, 1 << 14
LIKEST, FULL_ELEMENTS = 14, 32
# A named operator is drawn again and again, and a sample with an old fault would be taken each time.
CHECKED_IF_NAMED, TRIED_IF_NAMED = 3, 12
# Their results are left open, they trust their caller, or they do not compute a tensor from tensors.
_LEFT_OUT = re.compile(r"empty|jiterator|resize|unsafe|sparse|unique|item|_segment|torch\.ops")
_FOREACH_TABLE = re.compile(r"foreach_\w+_op_db")
_WITHOUT_FUNCTIONS = (torch.nn.RNNBase, torch.nn.RNNCellBase, torch.nn.TransformerEncoderLayer)
Call = Callable[[], Any]


@functools.cache
def infos() -> list[Any]:
    """Raises InputError if torch's test helpers cannot be imported."""
    try:
        # Importing them would freeze the flags of torch's backends for good.
        with torch.backends.__allow_nonbracketed_mutation(), warnings.catch_warnings(action="ignore"):
            from torch.testing._internal import common_utils

            # They would also ask numba for a GPU, which can kill a forked process.
            with mock.patch.object(common_utils, "TEST_NUMBA", False, create=True):
                from torch.testing._internal import common_methods_invocations as tables
                from torch.testing._internal.common_modules import module_db
    except Exception as error:
        raise InputError(f"torch's OpInfo cannot be loaded: {describe(error)}") from None
    own: list[Any] = [info for info in tables.op_db if not _LEFT_OUT.search(info.name)]
    for info in (info for name, table in vars(tables).items() if _FOREACH_TABLE.fullmatch(name) for info in table):
        own += [
            ForeachSamples(info, in_place) for in_place in (False, True) if hasattr(torch, info.name + "_" * in_place)
        ]
    return own + [ModuleSamples(info) for info in module_db if issubclass(info.module_cls, _WITHOUT_FUNCTIONS)]


@functools.cache
def _leading_to(operator: str, persistent: bool) -> dict[tuple[int, bool], float]:
    """The positions of OpInfos whose samples lead to an ATen operator, and whether that takes backward, with weights.

    Going through all takes seconds, so it ends with those of the likest names if one of them does.
    """
    names, found = list(map(_plain_name, infos())), dict[tuple[int, bool], float]()
    stems = [_stem(operator)]
    if stems[0] not in names:  # then the operators that are decomposed into it may have one
        codes = {op: getattr(unwrapped(function), "__code__", None) for op, function in select_decomp_table().items()}
        stems += sorted(
            {_stem(str(op)) for op, code in codes.items() if code and operator.split(".")[1] in code.co_names}
        )
    likeness = [max(_likeness(stem, info) for stem in stems) for info in infos()]
    for rank, at in enumerate(sorted(range(len(likeness)), key=likeness.__getitem__, reverse=True)):
        if rank >= LIKEST and (found or not persistent):
            break
        leading = (trains for trains in (False, True) if operator in _operators_of(at, trains, rank < LIKEST))
        found |= {(at, trains): 0.02 + likeness[at] ** 4 for trains in itertools.islice(leading, 1)}
    return found


def _plain_name(info: Any) -> str:
    return str(info.name).rpartition(".")[2].strip("_")


def _likeness(stem: str, info: Any) -> float:
    """A variant tells which of a function's operators it is for, as `reflect` does for `pad`."""
    name, variant = _plain_name(info), getattr(info, "variant_test_name", "")
    return max(SequenceMatcher(None, stem, each).ratio() for each in {name, f"{variant}_{name}", variant})


def _stem(operator: str) -> str:
    return operator.split(".")[1].strip("_").removesuffix("_backward")


@functools.cache
def _operators_of(position: int, trains: bool, throughout: bool) -> set[str]:
    """From its first samples, or from more that lie `throughout` all."""
    info = infos()[position]
    dtypes, check = info.supported_dtypes("cpu"), DecompositionCheck(compares=False)
    dtype = min(dtypes, key=lambda dtype: (dtype is not torch.float32, str(dtype)), default=None)
    if dtype and (not trains or (info.supports_autograd and dtype is torch.float32)):
        calls = list(itertools.islice(_calls(info, dtype, trains), None if throughout else SURVEYED_SAMPLES))
        for call in Random(0).sample(calls, min(len(calls), 3 * SURVEYED_SAMPLES)):
            _run(call, check, trains)
    return set(check.seen)


def _calls(info: Any, dtype: Any, trains: bool) -> Iterator[functools.partial[Any]]:
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        # `sample_inputs` would inspect the stack for a test to report to, which takes longer than the samples do.
        for sample in itertools.islice(info.sample_inputs_func(info, "cpu", dtype, trains), MAX_SAMPLES):
            if _elements((sample.input, sample.args, sample.kwargs)) <= MAX_ELEMENTS:
                yield functools.partial(info.op, sample.input, *sample.args, **sample.kwargs)


def _elements(arguments: Any) -> int:
    return sum(leaf.numel() for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor))


def _run(call: Call, check: DecompositionCheck, trains: bool) -> None:
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), check.checking():
        results = [result for result in tree_leaves(call()) if isinstance(result, Tensor) and result.requires_grad]
        if trains and results:
            torch.autograd.backward(results, [torch.randn_like(result) for result in results])


def sampled(choice: Random, dtypes: Collection[torch.dtype], request: SampleOperator) -> tuple[Call, bool] | None:
    """A call, and whether it is for training.

    All samples of the drawn OpInfo and dtype have their decompositions checked, and one that disagrees comes first.
    """
    operator, device = request.operator, device_kind(request.device)
    leading = _leading_to(operator, request.persistent) if operator else {(choice.randrange(len(infos())), False): 1.0}
    if not leading:
        return _guessed(choice, dtypes, operator) if request.persistent else None
    ((at, trains),) = choice.choices(list(leading), list(leading.values()))
    info = infos()[at]
    trains = trains or (info.supports_autograd and choice.random() < (0.12 if operator else 0.25))
    supported = info.supported_backward_dtypes if trains else info.supported_dtypes
    own = set(supported("cpu")) & set(supported(device))  # samples are made on the CPU
    usable = [dtype for dtype in dtypes if dtype in own and (dtype.is_floating_point or not trains)]
    calls = list(_calls(info, choice.choice(usable), trains)) if usable else []
    # Most samples are too small to fill a vector, or to show what depends on the data.
    calls.sort(key=lambda call: choice.expovariate(min(_elements(call.args), FULL_ELEMENTS) + FULL_ELEMENTS / 8))
    fitting: list[tuple[Call, bool]] = []
    for call in calls[:TRIED_IF_NAMED] if operator else calls:
        _run(call, check := DecompositionCheck(), trains)
        if not operator or operator in check.seen:
            fitting.append((check.seen[operator], False) if request.direct else (call, trains))
            if check.wrong:
                return fitting[-1]
            if operator and len(fitting) >= CHECKED_IF_NAMED:
                break
    return fitting[0] if fitting else None


def _guessed(choice: Random, dtypes: Collection[torch.dtype], operator: str) -> tuple[Call, bool] | None:
    """From the schema of an operator that no sample leads to, such as a new one."""
    packet = attrgetter(operator)(torch.ops)
    overloads = (getattr(packet, name) for name in packet.overloads())
    usable = [each for each in overloads if pattern_trees.is_defined(each) and not each._schema.is_mutable]
    grower = pattern_trees.Grower(choice, "cpu", list(dtypes))
    return (functools.partial(grower.chain, [choice.choice(usable)]), False) if usable else None
