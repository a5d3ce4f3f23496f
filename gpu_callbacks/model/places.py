"""Where a thread is: its stack, cut down to the user's lines and the library functions around them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from gpu_callbacks.model.facts import Line, Site

MOST_LINES = 6  # of the user's, from the innermost: enough to reach the loop from a helper


class UserLine(NamedTuple):
    """A `Line` without its source, which can be a key."""

    file: str
    line: int
    function: str
    loop_over: str | None = None

    def as_line(self) -> Line:
        return Line(self.file, self.line, self.function, loop_over=self.loop_over)


class Place(NamedTuple):
    """The fields mean what those of a `Site` do."""

    lines: tuple[UserLine, ...] = ()  # innermost first
    above: tuple[str, ...] = ()
    below: tuple[str, ...] = ()
    call: str | None = None
    callback: str | None = None
    library: str | None = None

    @classmethod
    def from_json(cls, fields: list[Any]) -> Place:
        lines, above, below, *names = fields
        return cls(tuple(UserLine(*line) for line in lines), tuple(above), tuple(below), *names)

    def as_site(self, read_line: Callable[[UserLine], Line] = UserLine.as_line, **fields: Any) -> Site:
        """`read_line` may add the source. `fields` are the site's others."""
        lines = [read_line(line) for line in self.lines]
        return Site(
            **(vars(lines[0]) if lines else {}),
            callers=lines[1:],
            above=list(self.above),
            below=list(self.below),
            call=self.call,
            callback=self.callback,
            library=self.library,
            **fields,
        )
