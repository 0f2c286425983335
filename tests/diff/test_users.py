"""Changes to lines that run as torch loads: whom they are aimed at, and when they count as reached."""

import pytest

from fuzzer.diff.blocks import blocks_between, tracing_of
from fuzzer.diff.sides import Side, TorchChange
from fuzzer.model.events import Rewrite, jump_name
from fuzzer.runner.installation import Installation

PASSES, CONFIG, LOWERING = (f"torch/_inductor/{name}.py" for name in ("fx_passes/a", "config", "lowering"))
TEXTS = {
    PASSES: """\
import os
from math import (
    ceil,
    floor,
)
from .. import config as inductor_config
LIMIT = 4
TABLE = {"twice": 2 * LIMIT}
TABLE["none"] = 0
OPERATOR = "relu"
def first(node, os):
    if inductor_config.fuses and os:
        return ceil(node)
def second(node):
    if node:
        return floor(TABLE[node])
@register(OPERATOR)
def third(node):
    return node
""",
    CONFIG: "fuses = True\nclass cpp:\n    width = 8\n",
    LOWERING: "from . import config\ndef lower(node, scale=1):\n    return config.cpp.width\n",
}
CODE = {Rewrite(name): frozenset({(PASSES, line)}) for name, line in (("first", 11), ("second", 14), ("third", 17))}
EVERY_LINE = {(file, line) for file, text in TEXTS.items() for line in range(1, text.count("\n") + 1)}


@pytest.fixture
def blocks(tmp_path):
    def of_change(file, old, new):
        sides = []
        for name, texts in (("base", TEXTS), ("head", TEXTS | {file: TEXTS[file].replace(old, new, 1)})):
            for path, text in texts.items():
                (tmp_path / name / path).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / name / path).write_text(text)
            sides.append(Side(Installation(path=()), tmp_path / name))
        return blocks_between(TorchChange(*sides, (file,), True), CODE, CODE)

    return of_change


def is_reached(block, lines, fired=()):
    jumps = {jump_name(file, (0, line)) for file, line in lines}
    return block.result(jumps, jumps, fired).reached


@pytest.mark.parametrize(
    ("change", "owners", "users"),
    [
        ((PASSES, "    ceil,", "    trunc as ceil,"), "first", [(PASSES, 13)]),
        ((PASSES, "from math", "from numpy"), "first second", [(PASSES, 13), (PASSES, 16)]),
        ((PASSES, "LIMIT = 4", "LIMIT = 5"), "second", [(PASSES, 16)]),
        ((PASSES, '"none"] = 0', '"none"] = 1'), "second", [(PASSES, 16)]),
        ((CONFIG, "True", "False"), "first", [(PASSES, 12)]),
        ((CONFIG, "8", "16"), "", [(LOWERING, 3)]),
        ((LOWERING, "scale=1", "scale=2"), "", [(LOWERING, 3)]),
    ],
    ids=["one name", "their module", "constant", "table", "setting", "nested setting", "default argument"],
)
def test_a_line_is_aimed_at_its_users_and_reached_only_by_them(blocks, change, owners, users):
    (block,) = blocks(*change)
    assert (sorted(owner.name for owner in block.owners), block.needs_compiling) == (owners.split(), not owners)
    assert not is_reached(block, EVERY_LINE.difference(users), fired=CODE)
    spans = tracing_of([(block.file, block.added)]).spans
    for file, line in users:
        assert is_reached(block, [(file, line)])
        assert any(span.file == file and span.first <= line <= span.last for span in spans)


def test_what_a_pattern_is_registered_with_is_reached_when_it_fires(blocks):
    (block,) = blocks(PASSES, '"relu"', '"tanh"')
    assert [is_reached(block, (), [Rewrite(name)]) for name in ("first", "third")] == [False, True]


@pytest.mark.parametrize(
    ("old", "new"),
    [("import os", "import posix as os"), ("    floor,", "    floor, trunc,"), ("LIMIT = 4", "print(1)\nLIMIT = 4")],
    ids=["shadowed by an argument", "beside a used name", "binds nothing"],
)
def test_a_line_without_users_is_never_reached(blocks, old, new):
    (block,) = blocks(PASSES, old, new)
    assert (block.owners, is_reached(block, EVERY_LINE, fired=CODE)) == (set(), False)


def test_sorting_imports_is_no_change(blocks):
    assert blocks(PASSES, "    ceil,\n    floor,\n", "    floor,\n    ceil,\n") == []
