"""A change that alters no case has a verdict only if all that it adds or removes has run."""

import itertools

import pytest

from fuzzer.diff.blocks import Block, Half, changed_ranges, with_idle_ones_unreached
from fuzzer.diff.owners import SourceFile
from fuzzer.model.events import jump_name

FILE = "torch/_inductor/scheduler.py"
PLAIN = "def can_fuse(node):\n    size = node.size\n    return size > 1\n"
GUARDED = PLAIN.replace("    return", "    if size > 99:  # rare\n        return size % 2  # never\n    return")


def reached(before, after, folder):
    """When every line runs that does not say `never`."""
    sources, jumps = {}, []
    for name, text in (("after", after), ("before", before)):
        (folder / name).write_text(text)
        sources[name] = SourceFile(FILE, text, {})
        ran = [number for number, line in enumerate(text.splitlines(), 1) if "never" not in line]
        jumps.append({jump_name(FILE, jump) for jump in itertools.pairwise(ran)})

    def half(name, lines):
        return Half(folder / name, {line: sources[name].place_of(line) for line in sources[name].runnable(lines)})

    blocks = [Block(FILE, 1, half("after", new), half("before", old)) for old, new in changed_ranges(before, after)]
    results = [block.result(*jumps, ()) for block in blocks]
    assert all(result.reached for result in results)
    return all(result.reached for result in with_idle_ones_unreached(blocks, results))


@pytest.mark.parametrize(
    ("before", "after", "has_verdict"),
    [
        (GUARDED, PLAIN, False),
        (PLAIN, GUARDED, False),
        (GUARDED, GUARDED.replace("99", "98").replace("% 2", "% 3"), False),
        (GUARDED.replace("never", "ran"), PLAIN, True),
        (GUARDED, GUARDED.replace("size", "count").replace("node.count", "node.size"), True),
        (PLAIN, GUARDED.replace("return size % 2", "raise ValueError(size)"), True),
        (PLAIN, GUARDED.replace("return size % 2", "fusion_log.debug('large')"), True),
    ],
)
def test_a_guard_that_never_held_was_not_tested(before, after, has_verdict, tmp_path):
    assert reached(before, after, tmp_path) is has_verdict


def test_the_approach_to_a_line_has_those_that_set_its_variables(tmp_path):
    text = "def f(x):\n    if x:\n        scale = 2\n    else:\n        scale = 3\n" + "    other = 0\n" * 6
    source = SourceFile(FILE, text + "    return x * scale\n", {})
    assert Half(tmp_path, {12: source.place_of(12)}).approach == {3, 5, 8, 9, 10, 11, 12}
