"""Small cases that between them take every branch below the graph passes that a long search has reached.

They are kept in bank.json, which tools/fill_bank.py writes. Each is listed under the functions of torch for whose
branches it is needed, and under the helpers that its generated code calls.
"""

import ast
import functools
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from fuzzer.model import storage
from fuzzer.model.case import Case

FORMAT = 1
PATH = Path(__file__).with_name("bank.json")


class Bank(msgspec.Struct):
    """`uses` has, for each function, the places of its `cases`. Those for its rarest branches come first."""

    format: int
    torch: str
    cases: list[Case]
    uses: dict[str, list[int]]

    @classmethod
    def read(cls, path: Path) -> "Bank":
        return msgspec.json.decode(path.read_bytes(), type=cls)

    def leading_to(self, functions: Iterable[str]) -> list[Case]:
        """The functions take turns."""
        rounds = itertools.zip_longest(*(self.uses.get(name, ()) for name in sorted(functions)))
        places = dict.fromkeys(place for each in rounds for place in each if place is not None)
        return [self.cases[place] for place in places]

    def write(self, path: Path) -> None:
        """With a line for each case and for each function."""
        cases = ",\n".join(msgspec.json.encode(case).decode() for case in self.cases)
        uses = ",\n".join(msgspec.json.encode({name: self.uses[name]}).decode()[1:-1] for name in sorted(self.uses))
        head = msgspec.json.encode({"format": self.format, "torch": self.torch}).decode()[:-1]
        storage.write_text(path, f'{head},\n"cases":[\n{cases}\n],\n"uses":{{\n{uses}\n}}}}\n')


def functions_of(module: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """Each under the bank's name for it, `function` or `Class.method`. One inside another counts as a part of that."""
    for node in module.body:
        owner, members = (f"{node.name}.", node.body) if isinstance(node, ast.ClassDef) else ("", [node])
        yield from ((owner + member.name, member) for member in members if isinstance(member, ast.FunctionDef))


@functools.cache
def shipped() -> Bank:
    return Bank.read(PATH)
