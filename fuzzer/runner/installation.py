"""Which interpreter, and which torch, workers run."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

PACKAGES_HOME = Path(__file__).parents[2]


def inherited_path() -> tuple[str, ...]:
    return tuple(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


@dataclass(frozen=True)
class Installation:
    """`path` is their PYTHONPATH, on which fusefuzz's own packages have to be."""

    python: str = sys.executable
    path: tuple[str, ...] = field(default_factory=lambda: (str(PACKAGES_HOME), *inherited_path()))
    variables: dict[str, str] = field(default_factory=dict)

    @property
    def environment(self) -> dict[str, str]:
        return self.variables | {"PYTHONPATH": os.pathsep.join(self.path)}
