"""Tell which calls end a step in a loop that has no loader."""

from __future__ import annotations

from typing import Any


class Updates:
    """Of several optimisers, as in a GAN, one leads, so that a round of them is one step."""

    def __init__(self) -> None:
        self._leader: int | None = None
        self._followers: set[int] = set()  # those that have stepped since the leader did

    def ends_a_step(self, optimizer: Any) -> bool:
        if self._leader not in (None, id(optimizer)) and id(optimizer) not in self._followers:
            self._followers.add(id(optimizer))
            return False
        self._leader, self._followers = id(optimizer), set()
        return True
