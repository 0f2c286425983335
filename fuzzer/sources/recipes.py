"""The registry of recipes. A recipe writes one piece of model code; a family is a named set of recipes."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass

from fuzzer.sources.builder import Builder, Value

Write = Callable[[Builder], list[Value]]
Sketch = Callable[[Builder], None]


@dataclass(frozen=True)
class Recipe:
    """`aims` are the passes that its graphs should make fire. `write` gives values that a next recipe may use.

    One that is `exact` has integer operands, so it is left out when a run is narrowed to some dtypes.
    """

    family: str
    write: Write
    aims: tuple[str, ...]
    weight: float
    is_sketch: bool = False
    trains: bool = True
    must_train: bool = False
    frozen: bool = False
    exact: bool = False
    needs_gpu: bool = False


_registered: list[Recipe] = []


def recipe(family: str, *aims: str, weight: float = 1.0) -> Callable[[Write], Write]:
    def register(write: Write) -> Write:
        _registered.append(Recipe(family, write, aims, weight, frozen=family == "frozen"))
        return write

    return register


def sketch(family: str, *aims: str, weight: float, **nature: bool) -> Callable[[Sketch], Sketch]:
    """For a recipe that is written with fuzzer.sources.sketch. It stands alone, and leaves variety to the mutator."""

    def register(function: Sketch) -> Sketch:
        @functools.wraps(function)
        def write(b: Builder) -> list[Value]:
            function(b)
            return []

        _registered.append(Recipe(family, write, aims, weight, is_sketch=True, **nature))
        return function

    return register


def all_recipes() -> list[Recipe]:
    from fuzzer.sources import families

    for module in pkgutil.iter_modules(families.__path__):
        importlib.import_module(f"{families.__name__}.{module.name}")
    return sorted(_registered, key=lambda item: (item.family, item.write.__name__))


def family_names() -> list[str]:
    return sorted({item.family for item in all_recipes()})
