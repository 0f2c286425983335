"""Builds the C++ kernels of several compilations as one file. Most of the compiler's time goes to torch's headers."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import pgo
from torch._dynamo.utils import counters
from torch._inductor import config, cpu_vec_isa
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import CppPythonBindingsCodeCache, CppWrapperCodeCache
from torch._inductor.exc import CppCompileError

from fuzzer.torch_internals.capturing.eager_state import unobserved
from fuzzer.torch_internals.running.fake_cuda import answering, wrapping

_INCLUDE = re.compile(r"^\s*#include .*$", re.MULTILINE)
_ENTRY = re.compile(r'extern "C"\s+void\s+kernel\(')
_COMPLAINT = re.compile(r"^kernel(\d+):\d+:\d+: +(?:error|required from)", re.MULTILINE)
_INTEGER = re.compile(r".*\*|(const )?int64_t")


class CppBatch:
    """Until it is built, a kernel fills what it would write with zeros, which are valid as indices too."""

    def __init__(self) -> None:
        self._kernels: dict[tuple[tuple[str, ...], str], int] = {}
        self._flags, self._refused = _flags(), dict[int, Exception]()
        self._call: Callable[[int, torch.Tensor], None] | None = None

    @contextlib.contextmanager
    def gathering(self) -> Iterator[Callable[[], None]]:
        """Around one case's compilations. It gives the function that brings back what Dynamo counted for them."""
        kept: dict[str, Any] = {}

        def restore() -> None:
            counters.clear()
            counters.update(kept)

        restore()
        pgo.reset_code_state()  # all cases have one name, and Dynamo would make dynamic the sizes in which they differ
        with wrapping(AsyncCompile, "cpp_pybinding", self._kernel):
            yield restore
        kept |= copy.deepcopy(counters)

    def build(self) -> None:
        """If the compiler refuses some kernels, the others are built, and a call of a refused one raises."""
        try:
            self._build()
        except CppCompileError as error:
            self._refused = {int(number): error for number in _COMPLAINT.findall(error.output)}
            if not self._refused:
                raise
            self._build()

    def _build(self) -> None:
        includes = dict.fromkeys(line.strip() for _, source in self._kernels for line in _INCLUDE.findall(source))
        lines, cases = list(includes), []
        for (types, source), number in self._kernels.items():
            if number in self._refused:
                continue
            body = _ENTRY.sub("void kernel(", _INCLUDE.sub("", source))
            lines += [f'#line 1 "kernel{number}"', f"namespace k{number} {{", body, "}"]
            arguments = ", ".join(f"({kind})arguments[{i}]" for i, kind in enumerate(types))
            cases.append(f"case {number}: return k{number}::kernel({arguments});")
        lines += [
            '#line 1 "batch"',
            'extern "C" void kernel(int64_t number, const int64_t* arguments) { switch (number) {',
            *cases,
            "} }",
        ]
        if cases:
            self._call = CppPythonBindingsCodeCache.load_pybinding(["int64_t", "const int64_t*"], "\n".join(lines))

    def _kernel(self, original: Callable[..., Any], owner: Any, types: Sequence[str], source: str) -> Any:
        if _flags() != self._flags or not (_ENTRY.search(source) and all(map(_INTEGER.fullmatch, types))):
            return original(owner, types, source)
        number = self._kernels.setdefault((tuple(types), source), len(self._kernels))
        return functools.partial(self._run, number, types)

    def _run(self, number: int, types: Sequence[str], *args: Any) -> None:
        if number in self._refused:
            raise self._refused[number]
        if self._call is None:
            return _blank(types, *args)
        with unobserved():
            words = [arg.data_ptr() if isinstance(arg, torch.Tensor) else arg for arg in args]
            self._call(number, torch.tensor(words, dtype=torch.int64, device="cpu"))


class _NeverBuilt(Exception):
    pass


@contextlib.contextmanager
def unbuilt() -> Iterator[None]:
    """Around compilations of which no result is wanted. A C++ wrapper has no stand-in, so its call ends them."""

    def wrapper(*_: Any) -> None:
        raise _NeverBuilt

    with (
        wrapping(AsyncCompile, "cpp_pybinding", lambda _, owner, types, source: functools.partial(_blank, types)),
        answering(CppWrapperCodeCache, "load_pybinding", wrapper),
        contextlib.suppress(_NeverBuilt),
    ):
        yield


def _blank(types: Sequence[str], *args: Any) -> None:
    with unobserved():
        for kind, arg in zip(types, args, strict=True):
            if kind.endswith("*") and not kind.startswith("const"):
                arg.untyped_storage().fill_(0)


def _flags() -> object:
    names = (name for name in config._config if name.startswith("cpp.") and name.endswith("_flag"))
    return cpu_vec_isa.pick_vec_isa(), [getattr(config, name) for name in names]
