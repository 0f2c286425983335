"""A job that workers can import."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    function: object
    args: tuple = ()
    seconds: float = 60.0

    def perform(self):
        return self.function(*self.args)
