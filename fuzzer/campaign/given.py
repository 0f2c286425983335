"""Reads and judges the cases that users bring: case files, corpus entries and scripts."""

import dataclasses
import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fuzzer.campaign.replays import Replay, placed, replays_of
from fuzzer.model import entries, files, storage
from fuzzer.model.case import FORMAT, Case
from fuzzer.model.errors import InputError, WorkerLost, unknown
from fuzzer.model.findings import Workaround
from fuzzer.model.operators import is_custom
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import EXPORTED, CaptureScript, CheckOperators, Script
from fuzzer.model.transcript import Transcript
from fuzzer.model.vocabulary import OPTION_GROUPS
from fuzzer.runner import following, torchrun
from fuzzer.runner.runner import Runner

# As if each call of torch.compile had these among its `options`. The settings also reach other ways into Inductor.
_WITH_OPTIONS = """\
import torch._inductor.config
options = {0!r}
for key, value in options.items():
    setattr(torch._inductor.config, key, value)
def compiling(self, *args, original=torch._TorchCompileInductorWrapper.__call__, **kwargs):
    self.apply_options(options)
    return original(self, *args, **kwargs)
torch._TorchCompileInductorWrapper.__call__ = compiling
"""


@dataclass(frozen=True)
class Given:
    """What there is to judge in one file, and a runner that knows its passes.

    A script has a `transcript`, and `was_judged` if that comes from its real compiled calls. Then `script`
    can run it again.
    """

    runner: Runner
    replays: tuple[Replay, ...]
    transcript: Transcript = field(default_factory=Transcript)
    was_judged: bool = False
    script: Script | None = None

    @property
    def cases(self) -> tuple[Case, ...]:
        return tuple(replay.case for replay in self.replays)

    @property
    def refusals(self) -> list[str]:
        return list(dict.fromkeys(call.refusal for call in self.transcript.graph_calls if call.refusal))


def read(path: Path) -> Case | None:
    """The file's case, or None for a script. This needs no worker."""
    if os.path.exists(path / "case.json"):
        path = path / "case.json"
    if path.suffix == EXPORTED and os.path.isfile(path):
        return None
    if path.suffix == ".py":
        try:
            compile(path.read_bytes(), str(path), "exec")
        except OSError as error:
            raise InputError(f"{path}: cannot read the script: {error.strerror}") from None
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            raise InputError(f"{path}: not a valid Python script: {error}") from None
        return None
    document = storage.read_document(path, "case file", FORMAT)
    return entries.from_document(document, path).case if "records" in document else files.from_document(document, path)


def of_case(runner: Runner, case: Case, device: str | None = None, extra: Sequence[str] = ()) -> Given:
    _check_passes(runner, case)
    case = placed(case, device, extra)
    runner.executor.run(CheckOperators(case, runner.passes_of(case)))
    return Given(runner, (Replay(case),))


def captured(runner: Runner, script: Script, device: str | None = None, extra: Sequence[str] = ()) -> Given:
    """Its graphs run in eager, and only their replays will be judged. Raises InputError to refuse it."""
    try:
        transcript = runner.executor.run(CaptureScript(script), fresh=True)
    except WorkerLost as lost:
        raise InputError(f"the script could not be followed to its end: {lost.reason}") from None
    if not transcript.graph_calls:
        raise _compiled_nothing(transcript)
    return of_transcript(runner, transcript, False, device, extra, script.path)


def followed(
    runner: Runner, script: Script, device: str | None, extra: Sequence[str], stopped: threading.Event
) -> Given:
    """It runs as it is, and its compiled calls are judged. Raises InputError to refuse it."""
    script = dataclasses.replace(script, keeps_all=bool(device or extra), ranks=torchrun.ranks_asked_for())
    transcript = following.follow(script, stopped, runner.executor.rest)
    if torchrun.is_missed(transcript.ending) and not (script.ranks or transcript.graphs):
        script = dataclasses.replace(script, ranks=torchrun.FEWEST_RANKS)
        transcript = following.follow(script, stopped, runner.executor.rest)
        transcript.notes.append(f"it asks for torchrun's variables, so it was run as {script.ranks} ranks")
    if not (transcript.graphs or transcript.wrong or transcript.doubts):
        raise _compiled_nothing(transcript)
    return dataclasses.replace(of_transcript(runner, transcript, True, device, extra, script.path), script=script)


def passes_with(runner: Runner, found: Given, workaround: Workaround, stopped: threading.Event) -> bool:
    """Runs the script again. It has to get as far as before, with no call wrong or in a new doubt."""
    assert found.script
    lines = workaround if isinstance(workaround, str) else _WITH_OPTIONS.format(workaround)
    script, before = dataclasses.replace(found.script, prelude=lines, keeps_all=False), found.transcript
    after = following.follow(script, stopped, runner.executor.rest)
    is_whole = after.is_complete and after.judged > 0 and after.calls >= before.calls and after.ending is None
    return is_whole and not after.wrong and set(after.doubts) <= set(before.doubts)


def of_transcript(
    runner: Runner,
    transcript: Transcript,
    was_judged: bool,
    device: str | None = None,
    extra: Sequence[str] = (),
    path: Path | None = None,
) -> Given:
    """`path` is the script's, which may define operators."""
    replays = replays_of(transcript, device, extra, was_judged)
    own = {custom.name: custom for call in transcript.graph_calls for custom in call.custom}
    calls_own = any(is_custom(node) for replay in replays for node in replay.case.nodes)
    if path and calls_own and not any(Path(each.code.path) == path for each in own.values()):
        library = CustomPass.from_file(path, "", Stage.POST_GRAD_PRE, name=f"operators of {path.name}")
        own[library.name] = library
    transcript.doubts += [
        f"its own pass {other.name} took the place of the one from {other.path} at stage {other.stage}"
        for other in runner.custom
        if own.get(other.name, other) != other
    ]
    custom = (*own.values(), *(other for other in runner.custom if other.name not in own))
    runner = dataclasses.replace(runner, custom=custom, catalog=runner.catalog.with_extra(tuple(own.values())))
    return Given(runner, tuple(replays), transcript, was_judged)


def _compiled_nothing(transcript: Transcript) -> InputError:
    why = transcript.ending or "it ended without calling a function compiled with Inductor"
    return InputError(f"the script compiled nothing: {why}")


def _check_passes(runner: Runner, case: Case) -> None:
    """torch ignores most names that it does not know, and a case whose pass is ignored would pass in silence."""
    for name in (name for key in OPTION_GROUPS for name in case.config.get(key, ())):
        if name not in runner.catalog.targets:
            raise InputError(f"{unknown('pass', name, runner.catalog.targets)} (torch {runner.catalog.torch})")
    for key in case.config.keys() - runner.catalog.settings:
        raise InputError(f"{unknown('config', key, runner.catalog.settings)} (torch {runner.catalog.torch})")
