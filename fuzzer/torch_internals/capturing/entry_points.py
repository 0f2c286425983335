"""The ways into Inductor other than torch.compile: exported models, packages, and the scripts that torch writes."""

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo import debug_utils
from torch._dynamo.exc import BackendCompilerFailed, TorchDynamoException
from torch._dynamo.repro import after_aot, after_dynamo
from torch.utils._pytree import tree_map_only

AHEAD_OF_TIME = "not judged: AOTInductor's C++ wrapper: the exported graph was compiled with torch.compile"


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    """The scripts that torch writes for a graph go through torch.compile."""
    with (
        mock.patch.object(after_aot, "run_repro", _run_repro),
        mock.patch.object(after_dynamo, "run_repro", _run_repro),
    ):
        yield


@contextlib.contextmanager
def trying_packages() -> Iterator[None]:
    """Each package is called on its example inputs, since the script may only build it."""
    build = torch._inductor.aoti_compile_and_package

    def build_and_call(program: Any, *args: Any, **kwargs: Any) -> Any:
        path = build(program, *args, **kwargs)
        if isinstance(path, str | os.PathLike) and not program.graph_signature.buffers_to_mutate:
            with contextlib.suppress(Exception), torch.random.fork_rng():  # whoever listens has seen the error
                examples, keywords = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), program.example_inputs)
                torch._inductor.aoti_load_package(path)(*examples, **keywords)
        return path

    with mock.patch.object(torch._inductor, "aoti_compile_and_package", build_and_call):
        yield


@contextlib.contextmanager
def without_packages(on_note: Callable[[str], None]) -> Iterator[None]:
    """Exported programs go through torch.compile instead. `on_note` is told what that leaves unjudged."""
    packages: dict[str, Any] = {}

    def compile_package(
        program: Any, *_: Any, package_path: Any = None, inductor_configs: Any = None, **__: Any
    ) -> Any:
        own = {key: value for key, value in (inductor_configs or {}).items() if not key.startswith("aot_inductor")}
        package_path = package_path or f"package_{len(packages)}.pt2"
        packages[str(package_path)] = _called_once(program, own)
        on_note(AHEAD_OF_TIME)
        return package_path

    def load_package(path: Any, *args: Any, load: Any = torch._inductor.aoti_load_package, **kwargs: Any) -> Any:
        return packages[str(path)] if str(path) in packages else load(path, *args, **kwargs)

    with (
        mock.patch.object(torch._inductor, "aoti_compile_and_package", compile_package),
        mock.patch.object(torch._inductor, "aoti_load_package", load_package),
    ):
        yield


def run_exported(path: Path) -> None:
    _called_once(torch.export.load(path))


def _called_once(program: Any, options: dict[str, Any] | None = None) -> Callable[..., Any]:
    """An exported program, compiled and called on its example inputs."""
    compiled = torch.no_grad()(torch.compile(program.module(), options=options or None))
    args, kwargs = program.example_inputs
    compiled(*args, **kwargs)
    return compiled


def _run_repro(module: Any, load_args: Any, *, save_dir: Any = None, autocast: bool = False, **_: Any) -> None:
    """The end of `fx_graph_runnable.py`, and of the scripts that torch's minifier writes."""
    load_args(reader := debug_utils.InputReader(save_dir))
    with torch.autocast("cuda", enabled=autocast):
        torch.compile(module)(*reader.args)


def is_dynamos(error: BaseException) -> bool:
    return isinstance(error, TorchDynamoException) and not isinstance(error, BackendCompilerFailed)
