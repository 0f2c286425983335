"""Reads the files that a campaign is given as examples."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fuzzer.campaign import given
from fuzzer.model import habits
from fuzzer.model.case import Case
from fuzzer.model.errors import InputError
from fuzzer.model.operators import is_custom
from fuzzer.model.outcomes import Values
from fuzzer.model.requests import Script
from fuzzer.model.vocabulary import device_kind, real_device
from fuzzer.runner.runner import Runner
from fuzzer.sources.examples import seeds_of
from fuzzer.sources.generator import Generator, Selection


@dataclass(frozen=True)
class Seeds:
    """`runner` knows the examples' passes, operators and habits. `warnings` say what was left out."""

    cases: tuple[Case, ...]
    runner: Runner
    warnings: tuple[str, ...]


def read_examples(runner: Runner, selection: Selection) -> Seeds:
    """Raises InputError for a file that gives no seed. Scripts come first, since a case may call their operators."""
    if not selection.examples:
        return Seeds((), runner, ())
    seeds: list[Case] = []
    warnings: list[str] = []
    calling: list[tuple[Case, Values]] = []  # the examples with custom operators
    files = {Path(name): given.read(Path(name)) for name in selection.examples}
    for path, case in sorted(files.items(), key=lambda item: item[1] is not None):
        try:
            if case:
                found = given.of_case(runner, case, extra=selection.custom)
            else:
                found = given.captured(runner, Script(path.resolve()), extra=selection.custom)
            runner = found.runner
            cases = [placed for each in found.cases for placed in _placed(each, selection.devices)]
            calling += [(each, runner.describe(each)) for each in cases if any(map(is_custom, each.nodes))]
            own = seeds_of(runner, cases, Generator(runner.catalog, selection).under_test)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if not own:
            why = found.refusals[0] if found.refusals else "eager refuses it, or none of its parts is small enough"
            raise InputError(f"{path}: it gives no seed: {why}")
        seeds += own
        warnings += [f"{path}: {refusal}" for refusal in found.refusals]
    return Seeds(tuple(seeds), dataclasses.replace(runner, habits=habits.learnt(calling)), tuple(warnings))


def _placed(case: Case, devices: Sequence[str]) -> list[Case]:
    """On each real device of the run. A pretended GPU is used only for an example that asks for a GPU, or if alone."""
    real = [device for device in devices if real_device(device) == device]
    alike = [device for device in devices if device_kind(device) == device_kind(case.device)]
    return [replace(case, device=device) for device in dict.fromkeys(real + alike) or devices]
