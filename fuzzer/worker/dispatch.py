"""Which function answers each request."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch
from torch.utils import collect_env

from fuzzer.model import requests
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.measurements import Measure
from fuzzer.model.outcomes import Outcome, Values
from fuzzer.model.passes import Catalog
from fuzzer.torch_internals.finding import catalog, code_lines, operator_code, pass_code
from fuzzer.torch_internals.hooking import custom
from fuzzer.torch_internals.running import operator_table, program
from fuzzer.worker import (
    batches,
    crashes,
    digests,
    inspecting,
    instances,
    isolation,
    judge,
    machine,
    scripts,
    site_digests,
)
from fuzzer.worker.capture.script import capture_script
from oracles import Status
from oracles.differential import describe


@functools.singledispatch
def perform(request: requests.Request[Any]) -> Any:
    raise TypeError(f"no worker function is registered for {type(request).__name__}")


perform.register(requests.ProveToolchain, machine.prove)
perform.register(requests.CollectEnvironment, functools.cache(lambda _: collect_env.get_pretty_env_info()))
perform.register(requests.DigestTorch, lambda _: digests.digests_of(Path(torch.__file__).parent))
perform.register(requests.ProbeTogether, batches.judged_together)
perform.register(requests.Inspect, inspecting.footprints)
perform.register(requests.ReadExcerpt, lambda request: code_lines.excerpt_of(request.source))
perform.register(requests.Rehearse, inspecting.rehearse)
perform.register(requests.MapOperators, operator_code.operators_behind)
perform.register(Measure, isolation.isolated)
perform.register(requests.RunRepro, scripts.run_repro)
perform.register(requests.ReadParameters, lambda request: operator_table.optional_parameters(request.name))
perform.register(requests.SurveyPass, instances.survey)
perform.register(requests.MapPasses, lambda request: pass_code.map_passes(request.files))
perform.register(requests.Instantiate, instances.instantiate)
perform.register(requests.SampleOperator, instances.sample_operator)
perform.register(requests.ReadPassForm, lambda request: custom.load_form(request.custom))
perform.register(requests.CaptureScript, capture_script)


@perform.register
def _probe(request: requests.Probe) -> Outcome:
    custom.load_all(request.custom)
    try:
        exec(request.prelude, {})
        return judge.judge(request)
    except (InputError, OSError):
        raise
    except Exception as error:
        if crashes.is_refusal_on_gpu(error):  # on other data than the verdict's. This worker will be replaced
            return Outcome(Status.INCONCLUSIVE, detail=describe(error))
        _require_inputs(request.case)
        raise


@perform.register
def _describe(request: requests.Describe) -> Values:
    custom.load_all(request.custom)
    return program.describe_values(request.case, request.or_as_traced, request.thorough, request.captures)


@perform.register
def _check_operators(request: requests.CheckOperators) -> None:
    custom.load_all(request.custom)
    operator_table.check_operators(request.case)


@perform.register
def _digest_site(request: requests.DigestSite) -> str:
    custom.load_all(request.custom)
    return site_digests.digest_of(request)


def _require_inputs(case: Case) -> None:
    """Only torch knows every value that a dtype cannot hold, and how much room a device has."""
    try:
        for call in range(len(case.later_calls) + 1):
            program.input_maker(case, call)()
    except Exception as error:
        raise InputError(f"the inputs of the case cannot be built on {case.device}: {describe(error)}") from None


@perform.register
def _read_catalog(request: requests.ReadCatalog) -> Catalog:
    custom.load_all(request.custom)
    groups = {own.name: custom.group_sizes.get(own, 0) for own in request.custom}
    return dataclasses.replace(catalog.read_catalog(), groups=groups).with_extra(request.custom)


@perform.register
def _count_branches(request: requests.CountBranches) -> dict[str, tuple[int, int]]:
    from fuzzer.torch_internals.hooking.branch_counts import count_branches

    return count_branches(request.features, request.custom)
