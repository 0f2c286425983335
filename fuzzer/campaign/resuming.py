"""A resumed run must make the same cases and run them on the same code, or its counts would mean nothing."""

import hashlib
import importlib.util
from collections.abc import Mapping
from pathlib import Path

import msgspec

from fuzzer.campaign.plan import Search
from fuzzer.campaign.store import Store
from fuzzer.model.errors import InputError
from fuzzer.model.passes import CustomPass, Stage
from fuzzer.model.requests import DigestTorch
from fuzzer.report.pass_files import copies_of, copy_home
from fuzzer.runner.runner import Runner

FILES_NAMED = 5
# For each thing that a run depends on, such as "torch", the digests of its files by their names.
Digests = dict[str, dict[str, str]]


def stored_search(store: Store) -> Search | None:
    return store.fact("search", Search)


def claim(store: Store, search: Search, runner: Runner) -> None:
    """Records what the run depends on. Raises InputError, with what differs, if the store has recorded otherwise."""
    torch = runner.catalog.torch
    if (before := store.fact("torch", str)) not in (None, torch):
        raise InputError(f"cannot resume: the run was made with torch {before}, and this is {torch}")
    if (stored := stored_search(store)) and stored != search:
        old, new = ({**vars(s), **vars(s.selection), "selection": None} for s in (stored, search))
        changes = ", ".join(f"{key} was {msgspec.to_builtins(old[key])}" for key in old if old[key] != new[key])
        raise InputError(f"cannot resume with other settings: {changes}")
    passes = [custom for custom in runner.custom if custom.name in search.selection.custom]
    digests = {"torch": runner.executor.run(DigestTorch())}
    digests |= {f"the custom pass {p.name}": _of_code(p) | {"its stage": p.stage.value} for p in passes}
    digests |= {f"the example {name}": _of_example(Path(name)) for name in search.selection.examples}
    claim_files(store, digests)
    store.set_fact("torch", torch)
    store.set_fact("search", search)


def claim_base(store: Store, base: Runner) -> None:
    claim_files(store, {"the torch of --base": base.executor.run(DigestTorch())})


def claim_use_of_base(store: Store, base: Runner | None) -> None:
    """Findings are judged against a base from a run's start, or not at all."""
    had_base = store.fact("has base", bool)
    if had_base is None and next(store.visits(), None):
        had_base = False
    if had_base not in (None, base is not None):
        raise InputError(f"cannot resume: the run was made {'with' if had_base else 'without'} --base")
    store.set_fact("has base", base is not None)
    if base:
        claim_base(store, base)


def claim_files(store: Store, digests: Digests) -> None:
    """What the store has no digests of is taken as it is now."""
    stored = store.fact("digests", Digests) or {}
    changed = [name for name, files in digests.items() if stored.get(name, files) != files]
    if changed:
        how = "; ".join(f"{name} has changed ({_differences(stored[name], digests[name])})" for name in changed)
        raise InputError(f"cannot resume: {how}. Undo that, or start a new run with another --out")
    if digests.keys() - stored.keys():
        store.set_fact("digests", stored | digests)


def _differences(old: Mapping[str, str], new: Mapping[str, str]) -> str:
    names = sorted({name for name, _ in old.items() ^ new.items()})
    found = [f"{name} {'is new' if name not in old else 'differs' if name in new else 'is gone'}" for name in names]
    rest = f", and {len(found) - FILES_NAMED} more files" if found[FILES_NAMED:] else ""
    return ", ".join(found[:FILES_NAMED]) + rest


def _of_code(custom: CustomPass) -> dict[str, str]:
    """Its file and the modules of its own that it imports. They go by relative paths, since a checkout may move."""
    home, texts = copy_home(custom.code), copies_of(custom.code)
    return {str(path.relative_to(home)): hashlib.sha256(text.encode()).hexdigest() for path, text in texts.items()}


def _of_example(path: Path) -> dict[str, str]:
    file = path / "case.json" if path.is_dir() else path
    if file.suffix == ".py":
        source = importlib.util.decode_source(file.read_bytes())
        return _of_code(CustomPass(file.stem, Stage.PRE_GRAD, str(file.resolve()), source, attribute=""))
    with file.open("rb") as stream:
        return {file.name: hashlib.file_digest(stream, "sha256").hexdigest()}
