"""The part of a run's folder that is not for sharing: the user's tensor values and source files."""

from enum import StrEnum
from pathlib import Path

from msgspec.structs import replace

from fuzzer.model.case import Case, Fill

FOLDER = "private"
HOW_TO_GET = "only `fusefuzz report --with-private` copies them"


class Private(StrEnum):
    VALUES = "values"
    SOURCES = "sources"


def places_for(finding_folder: Path) -> tuple[Path, Path]:
    """Where a finding's private part may be: in its run or, if the folder was sent alone, inside it."""
    folder = finding_folder.resolve()
    return folder.parent.parent / FOLDER / folder.name, folder / FOLDER


def needs_values(case: Case) -> bool:
    return any(spec.data.fill is Fill.CAPTURED for spec in case.inputs)


def lacks_values(case: Case) -> bool:
    captured = (spec for spec in case.inputs if spec.data.fill is Fill.CAPTURED and spec.base is None)
    return any(not spec.data.captured and 0 not in spec.layout.shape for spec in captured)


def with_values(case: Case, source: Case | None) -> Case:
    """With the captured values that `source` has for inputs of the same names, or with none.

    An input without them still asks for them, so that no release takes the case for one on drawn data.
    """
    values = {spec.name: spec.data.captured for spec in source.inputs} if source else {}
    inputs = (
        replace(spec, data=replace(spec.data, captured=values.get(spec.name, b"")))
        if spec.data.fill is Fill.CAPTURED
        else spec
        for spec in case.inputs
    )
    return replace(case, inputs=tuple(inputs))
