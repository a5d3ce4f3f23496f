"""Tell the code in a fix from its prose, and the code that runs as it is from a sketch with names to fill in."""

from __future__ import annotations

import builtins
import re
import symtable
from typing import Literal

SKETCH = "# A sketch: put in your own names"
Kind = Literal["prose", "code", "edit"]
_EDIT = re.compile(r"\S.*?:\d+  [-+ ] ")  # the first row of one, as in "train.py:31  - loader = ..."
_SENTENCE = re.compile(r"[A-Z][a-z]*\b(?![(.])")  # "Nothing is broken" is also Python
_COMMAND = re.compile(r"(\S+|\"[^\"]+\"|'[^']+') -m pip |(pip|export|unset|sudo) |\$env:")


def parts_of(fix: str) -> list[tuple[Kind, str]]:
    """Its stretches of prose and of code, and each edit."""
    parts: list[tuple[Kind, str]] = []
    for line in fix.split("\n"):
        kind = parts[-1][0] if parts and line.startswith(" ") else _kind_of(line)
        if parts and parts[-1][0] == kind and (kind != "edit" or line.startswith(" ")):
            line = f"{parts.pop()[1]}\n{line}"
        parts.append((kind, line))
    return parts


def _kind_of(line: str) -> Kind:
    if _EDIT.match(line):
        return "edit"
    if _COMMAND.match(line):
        return "code"
    return "code" if not _SENTENCE.match(line) and (_symbols(line) or _symbols(f"{line}\n pass")) else "prose"


def _symbols(code: str) -> symtable.SymbolTable | None:
    try:  # Python would warn of the backslashes in a Windows path
        return symtable.symtable(code.replace("\\", "/"), "<fix>", "exec")
    except (SyntaxError, ValueError):
        return None


def runnable(fix: str) -> str | None:
    """The code that needs no name of the user's, and binds only what it imports and the functions that it defines."""
    return "\n".join(part for kind, part in parts_of(fix) if kind == "code" and _stands_alone(part)) or None


def _stands_alone(code: str) -> bool:
    if not (table := _symbols(code)):
        return False
    is_only_imports = all(line.startswith(("import ", "from ")) for line in code.split("\n"))
    return not (is_only_imports or _users_names(table))


def _users_names(table: symtable.SymbolTable) -> set[str]:
    """The globals that the code reads or sets, without what it imports and the functions that it defines."""
    own = {one.get_name() for one in table.get_symbols() if one.is_imported() or one.is_namespace()}
    used, waiting = set(), [table]
    while waiting:
        scope = waiting.pop()
        used |= {one.get_name() for one in scope.get_symbols() if one.is_global()}
        waiting += scope.get_children()
    return used - own - set(vars(builtins))


def marked_if_a_sketch(code: str) -> str:
    """So that nobody pastes it as it is. A call with `...` for its other arguments shows that by itself."""
    table = _symbols(code)
    return f"{SKETCH}\n{code}" if table and _users_names(table) and "(..., " not in code else code
