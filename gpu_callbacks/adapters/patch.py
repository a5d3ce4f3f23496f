"""Stand in for one method of one object while a fit runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

_ABSENT = object()


class Patch:
    """Calls `wrapper(original, ...)`. Pickled or copied in mid-fit, it is the original again."""

    def __init__(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._wrapper = owner, name, wrapper
        self.original, self._own_before = getattr(owner, name), vars(owner).get(name, _ABSENT)
        self._undone = False
        vars(owner)[name] = self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self.original, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.original,)

    def undo(self) -> None:
        fields, self._undone = vars(self._owner), True
        self._wrapper = lambda original, *args, **kwargs: original(*args, **kwargs)
        # Where another has wrapped us in turn, we stay as a plain call until that one is undone.
        while isinstance(top := fields.get(self._name), Patch) and top._undone:
            if top._own_before is _ABSENT:
                del fields[self._name]
            else:
                fields[self._name] = top._own_before
