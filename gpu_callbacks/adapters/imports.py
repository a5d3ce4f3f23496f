"""Act on a module once the program has imported it, since importing it ourselves could change what the program does."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from gpu_callbacks.model.patch import Patch


class ImportWatch:
    """Calls `on_import` whenever one of these modules has been imported, and at the start if any is there."""

    def __init__(self, names: Iterable[str], on_import: Callable[[], None]) -> None:
        self._names, self._on_import = list(names), on_import

    def start(self) -> None:
        sys.meta_path.insert(0, self)
        if any(name in sys.modules for name in self._names):
            self._on_import()

    def stop(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._names or self not in sys.meta_path:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later_finders if hasattr(finder, "find_spec"))
        spec = next(filter(None, specs), None)
        if spec and hasattr(spec.loader, "__dict__") and not isinstance(spec.loader, type):
            self._follow(spec.loader, name)
        return spec

    def _follow(self, loader: Any, name: str) -> None:
        def execute_and_tell(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
            patch.undo()
            execute(module)
            if module.__name__ == name and self in sys.meta_path:
                self._on_import()

        patch = Patch(loader, "exec_module", execute_and_tell)
