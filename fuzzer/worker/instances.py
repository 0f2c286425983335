"""Makes cases of what a pass declares: its patterns, the operators that its code names, or torch's own samples."""

import contextlib
from collections.abc import Callable
from random import Random
from typing import Any

import torch
from msgspec.structs import replace

from fuzzer.model import collectives, edits, files
from fuzzer.model.case import Case
from fuzzer.model.operators import spelling_of
from fuzzer.model.passes import CustomPass, PassSurvey
from fuzzer.model.requests import Instantiate, SampleOperator, SurveyPass
from fuzzer.model.vocabulary import FLOATS, is_gpu
from fuzzer.torch_internals.finding import declarations
from fuzzer.torch_internals.finding.declarations import Declarations
from fuzzer.torch_internals.finding.registrations import registration_of
from fuzzer.torch_internals.hooking import custom
from fuzzer.torch_internals.running import operator_table, ranks
from fuzzer.torch_internals.running.program import data_like, describe_values, keeps_contracts
from fuzzer.torch_internals.sampling import operator_samples, pattern_trees
from fuzzer.torch_internals.sampling.call_recorder import CallRecorder
from fuzzer.torch_internals.sampling.pattern_examples import arguments_for
from fuzzer.worker.capture.graphs import Converter

TRIES, OPERATOR_TRIES = 25, 6
_FIRST_FUNCTIONALIZATION = {"enable_auto_functionalized_v2": False}


def survey(request: SurveyPass) -> PassSurvey:
    declared = _declared(request.name, request.custom)
    patterns = [name for name in declared.entries if _usable(declared, name)]
    by_operators = not declared.entries and any(map(pattern_trees.is_defined, declared.operators))
    names = (spelling_of(name).name for name in map(operator_table.name_of, declared.operators) if name)
    return PassSurvey((*patterns, *[""] * by_operators), tuple(sorted(declared.numbers)), frozenset(names))


def instantiate(request: Instantiate) -> Case | None:
    """On the CPU if that can run it, since a bad guess may leave a GPU unusable."""
    declared, choice = _declared(request.rewrite.name, request.custom), Random(request.key)
    entries = _usable(declared, request.rewrite.pattern)
    dtypes = [getattr(torch, name) for name in request.dtypes]
    torch.default_generator.manual_seed(request.key)
    for device in ["cpu"] * TRIES + [request.device] * TRIES * is_gpu(request.device):
        with contextlib.suppress(Exception), torch.no_grad():
            size = choice.choice(request.ranks) if request.ranks else 0
            with ranks.among_twins(size) if size else contextlib.nullcontext():
                case = _recorded(choice.choice(entries or [None]), declared, choice, device, dtypes)
            case = collectives.spread(case, size)
            if keeps_contracts(replace(case, device=device, seed=(seed := choice.randrange(10_000)))):
                return files.checked(replace(case, device=request.device, seed=seed))
    return None


def sample_operator(request: SampleOperator) -> Case | None:
    """A recipe stands for each tensor of the sample, so eager has to accept the case anew."""
    choice, dtypes = Random(request.key), [getattr(torch, name) for name in request.dtypes]
    for _ in range(OPERATOR_TRIES if operator_samples.infos() else 0):
        torch.default_generator.manual_seed(choice.randrange(1 << 31))
        with contextlib.suppress(Exception):
            if found := operator_samples.sampled(choice, dtypes, request):
                with torch.no_grad():
                    case = files.checked(replace(_case_of(*found), seed=choice.randrange(10_000)))
                if describe_values(case, thorough=True):
                    return replace(case, device=request.device)
    return None


def _declared(name: str, passes: tuple[CustomPass, ...]) -> Declarations:
    custom.load_all(passes)
    own = next((custom_pass for custom_pass in passes if custom_pass.name == name), None)
    return declarations.of_custom(own) if own else declarations.of_torch(name)


def _usable(declared: Declarations, pattern: str) -> list[Any]:
    entries = declared.entries.get(pattern, ())
    return [entry for entry in entries if registration_of(entry) or pattern_trees.can_grow(entry.pattern)]


def _recorded(entry: Any, declared: Declarations, choice: Random, device: str, dtypes: list[torch.dtype]) -> Case:
    registration, grower = entry and registration_of(entry), pattern_trees.Grower(choice, device, dtypes)
    if registration:
        arguments = arguments_for(registration, choice, device, dtypes)
        return _case_of(lambda: registration.search(*arguments), registration.trains)
    if entry:
        return _case_of(lambda: grower.grow(entry.pattern))
    operators = list(filter(pattern_trees.is_defined, declared.operators))
    return _case_of(lambda: grower.chain(choice.choices(operators, k=choice.choice((1, 2, 2, 3)))))


def _case_of(program: Callable[[], Any], trains: bool = False) -> Case:
    with CallRecorder() as recorder:
        results = program()
    graph = Converter(recorder.module(results), recorder.inputs)
    # A pattern that trains has only the gradients that its examples ask for: none for a mask, say.
    wanted = [tensor.requires_grad for tensor in recorder.inputs]
    wanted = wanted if any(wanted) else [True] * len(wanted)
    inputs = tuple(
        replace(spec, data=data_like(tensor), requires_grad=trains and spec.dtype in FLOATS and own)
        for spec, tensor, own in zip(graph.inputs(), recorder.inputs, wanted, strict=True)
    )
    config = _FIRST_FUNCTIONALIZATION if recorder.functionalizes_by_first_version else {}
    case = edits.pruned(Case(inputs, tuple(graph.nodes), graph.outputs, config=config, training=trains))
    if not case.nodes:
        raise ValueError("it computes nothing")
    return case
