"""A case as things that torch can run: its function and its inputs."""

import contextlib
import ctypes
import math
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterator
from types import ModuleType
from typing import Any
from unittest import mock

import torch
from msgspec.structs import replace

from fuzzer.model import collectives, mapped, own_operators, source, traits
from fuzzer.model.case import Case, Data, Fill, Layout, Ref, dense_strides, refs_in, storage_sizes
from fuzzer.model.operators import FLEX, ONEDNN, is_custom, name_of, spelling_of
from fuzzer.model.outcomes import TensorInfo, Values
from fuzzer.model.vocabulary import is_gpu, real_device
from fuzzer.torch_internals import contracts
from fuzzer.torch_internals.finding.code_lines import remember_source
from fuzzer.torch_internals.running import operator_table
from fuzzer.torch_internals.running.fakes import as_traced
from fuzzer.torch_internals.running.ranks import Ranks
from oracles.observation import observe

FILE = "<fusefuzz case>"
_INDEXING = re.compile("index|gather|scatter|embedding|etitem|take|cross_entropy|nll_loss")
MAX_REHEARSED_ELEMENTS = 1 << 18
# A case is one graph. Without these settings, Dynamo would break it at `item()` and at sizes that depend on data.
WHOLE_GRAPH = {"capture_scalar_outputs": True, "capture_dynamic_output_shape_ops": True}
# After a graph break, Dynamo looks up the globals of a lambda by importing its module.
sys.modules["fusefuzz_case"] = _MODULE = ModuleType("fusefuzz_case")
vars(_MODULE).update(torch=torch, F=torch.nn.functional, operator=operator)


def _defined(text: str, **names: Any) -> Callable[..., Any]:
    """The function `f` of `text`, which is printed from a checked case and holds none of the case's own names."""
    scope = {**vars(_MODULE), **names}
    exec(compile(text, FILE, "exec"), scope)
    return scope["f"]  # type: ignore[no-any-return]


def function_of(case: Case) -> Callable[..., Any]:
    """For a case with ranks, it takes the inputs of all of them and gives all their outputs."""
    operator_table.check_operators(case)
    text = source.function_source(case)
    remember_source(FILE, text)
    return Ranks([_defined(text) for _ in range(case.ranks)]) if case.ranks else _defined(text)


def input_maker(
    case: Case, call: int = 0, guards: list[torch.Tensor] | None = None
) -> Callable[[], list[torch.Tensor]]:
    """A function that gives fresh, equal inputs each time. Given a list for `guards`, it puts two around each."""
    specs, names, device = case.inputs_of_call(call), source.plain_names(case), real_device(case.device)
    variables = [names[spec.name] for spec in specs]
    expressions = source.input_expressions(specs, names, device, guards is not None)
    lines = [f"{variable} = {text}" for variable, text in zip(variables, expressions, strict=True)]

    numbers = source.number_arguments(case, call).values()

    def captured(position: int) -> torch.Tensor:
        data, dtype = specs[position].data.captured, getattr(torch, specs[position].dtype)
        if mapping := mapped.writable(data):
            return torch.frombuffer(mapping, dtype=dtype)
        return torch.frombuffer(bytearray(data), dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)

    text = "\n    ".join(["def f(rank, ranks):", *lines, f"return [{', '.join([*variables, *numbers])}]"])
    build = _defined("\n".join([*source.GUARDING * (guards is not None), text]), captured=captured, guards=guards)

    def make() -> list[torch.Tensor]:
        inputs = []
        for rank in range(case.ranks or 1):
            torch.default_generator.manual_seed(case.seed)
            if is_gpu(device):
                torch.cuda.manual_seed_all(case.seed)
            inputs += build(rank, case.ranks)
        return inputs

    return make


def in_eager(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """Left alone, eager's higher-order operators would have Dynamo compile their functions."""
    function = under_autocast(case, function)
    is_higher_order = case.has_lambdas or any(node.op.startswith(FLEX) for node in case.nodes)
    return torch.compiler.set_stance("force_eager")(function) if is_higher_order else function


def aligned(tensor: torch.Tensor | float) -> torch.Tensor | float:
    """A copy with the same strides, at the start of a storage."""
    if not isinstance(tensor, torch.Tensor):
        return tensor
    start = int(tensor.storage_offset())
    flat = tensor.detach().as_strided((max(layout_of(tensor).extent - start, 0),), (1,), start).clone()
    return flat.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)


def under_autocast(case: Case, function: Callable[..., Any]) -> Callable[..., Any]:
    """Autocast covers the forward call only, as torch's manual asks."""
    if case.autocast is None:
        return function
    device, dtype = real_device(case.device).partition(":")[0], getattr(torch, case.autocast)

    def call(*args: Any) -> Any:
        with torch.autocast(device, dtype):
            return function(*args)

    return call


@contextlib.contextmanager
def precision_of(case: Case) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = case.tf32
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


def would_trip_a_gpu(case: Case) -> bool:
    """Whether the CPU finds an index out of range. On a GPU that ends in an assertion, which costs the worker."""
    if not is_gpu(case.device) or not any(_INDEXING.search(name_of(node)) for node in case.nodes):
        return False
    if sum(storage_sizes(case.inputs).values()) > MAX_REHEARSED_ELEMENTS:
        return False
    on_cpu = replace(case, device="cpu")
    try:
        for call in range(len(case.later_calls) + 1):
            observe(function_of(on_cpu), input_maker(on_cpu, call)(), gradients=False)
    except Exception as error:
        return bool(re.search("out of (bounds|range)", str(error)))
    return False


def keeps_contracts(case: Case) -> bool:
    def run() -> None:
        for call in range(len(case.later_calls) + 1):
            in_eager(case, function_of(case))(*input_maker(case, call)())

    if not (collectives.is_sound(case) and _freezes_weights(case) and _has_kernels(case)):
        return False
    if any(node.op == "torch.cond" for node in case.nodes) and not _runs_both_branches(run):
        return False
    return not any(map(is_custom, case.nodes)) or contracts.are_kept(run)


def _freezes_weights(case: Case) -> bool:
    """Inductor lowers oneDNN's quantized products only with a constant weight, which is their fourth argument."""
    products = [node for node in case.nodes if spelling_of(node.op).namespace == ONEDNN]
    if not products:
        return True
    constants = {spec.name for spec in case.inputs if spec.parameter and case.config.get("freezing")}
    for node in case.nodes:
        if all(ref.name in constants for ref in node.refs()):
            constants.add(node.name)
    return all(ref.name in constants for node in products for ref in refs_in(node.args[3:4]))


def _has_kernels(case: Case) -> bool:
    """Eager runs what the compiler has no kernel for: flex attention in float64, and Triton's on the CPU."""
    names = set(map(name_of, case.nodes))
    if "flex_attention" in names and "float64" in traits.dtypes_of(case):
        return False
    return case.device != "cpu" or names.isdisjoint(own_operators.IN_TRITON)


def _runs_both_branches(run: Callable[[], None]) -> bool:
    """The compiler also traces the branch of a `cond` that eager leaves out. Other errors are no concern here."""
    untried = []

    def cond(holds: Any, first: Callable[..., Any], second: Callable[..., Any], operands: Any = ()) -> Any:
        taken, other = (first, second) if holds else (second, first)
        untried.append(other)
        other(*operands)
        untried.pop()
        return taken(*operands)

    with mock.patch("torch.cond", cond), contextlib.suppress(Exception):
        run()
    return not untried


def describe_values(
    case: Case, or_as_traced: bool = False, thorough: bool = False, captures: Collection[Ref] = ()
) -> Values:
    """Empty if eager refuses the case. `or_as_traced` then gives what the compiler takes the values to be.

    If `thorough`, backward and the later calls have to run too, and each value comes with a recipe for its like.
    Those in `captures` come with their very data, from their first element on.
    """
    everything = replace(case, outputs=tuple(Ref(item.name) for item in case.definitions()))
    if would_trip_a_gpu(case) or not keeps_contracts(case):
        return {}
    try:
        with torch.set_grad_enabled(case.training):
            function, inputs = in_eager(case, function_of(everything)), input_maker(case)
            try:
                results = function(*inputs())
            except Exception:
                if not or_as_traced:
                    raise
                results = as_traced(function, inputs())
        for call in range(not case.training, len(case.later_calls) + 1) if thorough else ():
            observe(in_eager(case, function_of(case)), input_maker(case, call)(), case.training)
        if is_gpu(case.device):
            torch.cuda.synchronize()  # a kernel refuses its operands only later
    except Exception:
        return {}
    values, varying = {}, collectives.varying(case)
    for ref, result in zip(everything.outputs, results, strict=not case.ranks):
        for index, item in enumerate(result) if isinstance(result, list | tuple) else [(None, result)]:
            if isinstance(item, torch.Tensor):
                on_cpu = is_gpu(case.device) and not item.is_cuda
                data = data_like(item) if thorough else None
                if Ref(ref.name, index) in captures:
                    start = int(item.storage_offset())
                    data = captured_data(item, max(layout_of(item).extent - start, 0), start)
                values[ref.name, index] = TensorInfo(
                    layout_of(item), str(item.dtype)[6:], item.requires_grad, on_cpu, data, ref.name in varying
                )
    return values


def data_like(tensor: torch.Tensor) -> Data:
    """A recipe with about the tensor's range, so that an index stays an index and a variance positive."""
    if not tensor.numel() or tensor.is_complex():
        return Data()
    low, high = map(float, tensor.detach().double().aminmax())
    if not tensor.is_floating_point():
        return Data(Fill.INDEX, high + 1 + (not high)) if low >= 0 else Data(Fill.INTEGERS, max(high, -low))
    if not math.isfinite(low - high):
        return Data(poison=str(high if math.isfinite(low) else low))
    if low > 0 and tensor.numel() > 3:
        return Data(Fill.POSITIVE)
    size = max(high, -low)
    return Data() if 0.1 < size < 10 or not size else Data(value=10.0 ** round(math.log10(size / 3)))


def captured_data(tensor: torch.Tensor, size: int, start: int = 0, file: mapped.DataFile | None = None) -> Data:
    """The storage's bytes. `poison` only carries a NaN over to the recipe that may replace them.

    With a `file`, large data is kept there.
    """
    flat = tensor.detach().as_strided((size,), (1,), start).cpu().contiguous()
    poison = None
    if flat.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64) and not flat.sum().isfinite():
        poison = next((str(value) for value in flat[~flat.isfinite()][:1].tolist()), None)
    data = (ctypes.c_char * flat.nbytes).from_address(flat.data_ptr()) if size else b""
    return Data(Fill.CAPTURED, poison=poison, captured=file.stored(data) if file else bytes(data))


def layout_of(tensor: torch.Tensor) -> Layout:
    shape, strides = tuple(tensor.shape), tensor.stride()
    return Layout(shape, None if strides == dense_strides(shape) else strides, int(tensor.storage_offset()))
