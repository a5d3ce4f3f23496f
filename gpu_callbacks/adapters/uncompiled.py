"""Keep `torch.compile` out of the methods that a compiled function of the user's may call."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_not_yet_hidden: list[tuple[type, str]] = []


class _Marked:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __set_name__(self, owner: type, name: str) -> None:
        setattr(owner, name, self._method)
        _not_yet_hidden.append((owner, name))


def uncompiled(method: F) -> F:
    """Marks a method for `torch.compiler.disable`, which cannot be applied yet: it imports the whole compiler."""
    return cast(F, _Marked(method))


def hide_from_compiler() -> None:
    """Apply the marks, if the program has imported the compiler. Making a torch optimiser imports it."""
    if _not_yet_hidden and hasattr(sys.modules.get("torch._dynamo"), "disable"):
        while _not_yet_hidden:
            owner, name = _not_yet_hidden.pop()
            setattr(owner, name, sys.modules["torch"].compiler.disable(vars(owner)[name]))
