import pytest

from fuzzer.diff.owners import SourceFile
from fuzzer.model.events import Rewrite

TEXT = '''\
LIMIT = 4
def shared(node):
    """A docstring."""
    return node.size < LIMIT
@register(
    "relu",
)
def first(node):
    return shared(node)
def second(node):
    # A comment.
    return shared(node)
def unused(node):
    return node
def register_third():
    pattern = "tanh"
    def third(node):
        return node
'''
STARTS = {"first": (2, 5), "second": (2, 10), "third": (17,)}
PASSES = {Rewrite(name): frozenset(("a.py", line) for line in lines) for name, lines in STARTS.items()}


@pytest.mark.parametrize(
    ("line", "owners", "runs_in_a_pass"),
    [
        (4, "first second", True),
        (6, "first", False),
        (12, "second", True),
        (14, "", False),
        (16, "third", False),
        (18, "third", True),
    ],
)
def test_a_line_belongs_to_the_rewrites_that_run_or_register_it(line, owners, runs_in_a_pass):
    place = SourceFile("a.py", TEXT, PASSES).place_of(line)
    assert (sorted(owner.name for owner in place.owners), place.is_pass_code) == (owners.split(), runs_in_a_pass)


def test_comments_and_docstrings_are_no_code():
    source = SourceFile("a.py", TEXT, PASSES)
    assert [source.runnable(range(line, line + 1)) for line in (3, 11, 12)] == [(), (), (12,)]
