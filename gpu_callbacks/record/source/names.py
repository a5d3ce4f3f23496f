"""What the names in the user's source stand for: their live values, and the places that gave them those."""

from __future__ import annotations

import argparse
import ast
import sys
from collections.abc import Callable, Iterator
from functools import cached_property
from types import FrameType, ModuleType
from typing import Any

from gpu_callbacks.model.program import HUGGING_FACE_PARSERS, SETTING_OF, Flag
from gpu_callbacks.model.secrets import masked
from gpu_callbacks.record.data.reachable import fields_of, is_a
from gpu_callbacks.record.memory.variables import locals_of
from gpu_callbacks.record.source.files import (
    FUNCTIONS,
    Binding,
    Source,
    around,
    name_of,
    parent_of,
    scope_of,
    source_of,
    span_of,
)

UNKNOWN: Any = object()
MOST_HOPS = 6  # from a use of a value back to its start: through an attribute, a parameter and a variable or two
_RETURN_THEIR_OBJECT = ("to", "cuda", "load", "to_fp16", "to_bf16", "to_fp32")
_SWITCHES = {"store_true": False, "store_false": True, "BooleanOptionalAction": None}  # and the default of each


class Names:
    """It holds the program's variables, so keep it no longer than one look takes."""

    def __init__(self, sources: dict[Source, dict[str, Any]], frames: list[FrameType]) -> None:
        self.sources = sources
        self.calls = [call for source in sources for call in source.calls]
        self.running: dict[Any, int] = {}  # the scopes on the stack, and the line that each is at
        self._locals: dict[tuple[Any, str], Any] = {}
        self._selves: dict[ast.ClassDef, Any] = {}
        for frame in reversed(frames):
            if scope := self._scope_of_frame(frame):
                self.running[scope] = frame.f_lineno
                self._locals |= {(self._home(name, scope), name): value for name, value in locals_of(frame).items()}
        self.know(*(value for (_, name), value in self._locals.items() if name == "self"))

    def know(self, *things: Any) -> None:
        """Take each for the `self` of its classes' methods."""
        for thing in things:
            for base in type(thing).__mro__:
                for source, space in self.sources.items():
                    if base.__name__ in source.classes and base.__module__ == space.get("__name__"):
                        self._selves[source.classes[base.__name__]] = thing

    def _scope_of_frame(self, frame: FrameType) -> Any:
        code = frame.f_code
        for source in (one for one in self.sources if one.file == code.co_filename):
            named = [one for one in source.functions if getattr(one, "name", "<lambda>") == code.co_name]
            holding = [one for one in named if one.lineno <= frame.f_lineno <= one.end_lineno]
            return source.tree if code.co_name == "<module>" else next(reversed(holding), None)
        return None

    def _home(self, name: str, scope: Any) -> Any:
        """The function or module whose variable this is."""
        while scope_of(scope) and not (isinstance(scope, FUNCTIONS) and (scope, name) in source_of(scope).bindings):
            scope = scope_of(scope)
        return scope

    # Live values

    def variables(self, seen_from: Any = None) -> dict[str, Any]:
        """Those that a node can see. Without one, those of all the scopes on the stack."""
        scopes = list(self.running) if seen_from is None else list(around(seen_from))
        found: dict[str, Any] = {}
        for source in dict.fromkeys(map(source_of, scopes)):
            found |= self.sources[source]
        return found | {name: value for (home, name), value in self._locals.items() if home in scopes}

    def value(self, node: Any) -> Any:
        """Of a literal, a variable, an attribute or an item. Else `UNKNOWN`."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name) and node.id == "self":
            return self._selves.get(_class_of(node), UNKNOWN)
        if isinstance(node, ast.Name):
            home = self._home(node.id, scope_of(node))
            if scope_of(home):
                return self._locals.get((home, node.id), UNKNOWN)
            return self.sources[source_of(node)].get(node.id, UNKNOWN)
        if isinstance(node, ast.Attribute) and (owner := self.value(node.value)) is not UNKNOWN:
            return (vars(owner) if type(owner) in (type, ModuleType) else fields_of(owner)).get(node.attr, UNKNOWN)
        if isinstance(node, ast.Subscript) and is_a(owner := self.value(node.value), dict):
            return dict.get(owner, key, UNKNOWN) if type(key := self.value(node.slice)) is str else UNKNOWN
        return UNKNOWN

    # Where a value comes from

    def bindings(self, node: Any) -> list[Binding]:
        """The places that may have given a variable, `self.x`, `Config.x` or `module.x` its present value."""
        if isinstance(node, ast.Name):
            return self._bound(node.id, self._home(node.id, scope_of(node)))
        if not isinstance(node, ast.Attribute):
            return []
        found = [one for source in self.sources for one in source.bindings.get((None, f".{node.attr}"), ())]
        if name_of(node.value) == "self":
            return [one for one in found if _class_of(one.target) is _class_of(node)]
        owner = self.value(node.value)
        for source, space in self.sources.items():
            classes: list[Any] = [one for name, one in source.classes.items() if space.get(name, source) is owner]
            for scope in [source.tree] if type(owner) is ModuleType and vars(owner) is space else classes:
                found += source.bindings.get((scope, node.attr), ())
        return found

    def _bound(self, name: str, home: Any) -> list[Binding]:
        source = source_of(home)
        homes = [home] if scope_of(home) else [one.tree for one in self._with_globals(self.sources[source])]
        return self.in_force([one for home in homes for one in source_of(home).bindings.get((home, name), ())])

    def _with_globals(self, space: Any) -> list[Source]:
        return [source for source, other in self.sources.items() if other is space]

    def in_force(self, bindings: list[Binding]) -> list[Binding]:
        """Without those that are still to come, and those that a later one has certainly replaced."""
        done = [one for one in bindings if not self.is_to_come(one.target)]
        for place, one in reversed(list(enumerate(done))):
            statement = next((node for node in around(one.target) if isinstance(node, ast.stmt)), None)
            is_certain = isinstance(statement, ast.Assign) and parent_of(statement) is scope_of(statement)
            if is_certain and not _wraps_itself(one):
                return done[place:]
        return done

    def is_running(self, node: Any) -> bool:
        """Whether the statement that holds it is on the stack. For a loop, that is its first lines or its body."""
        statement = next(one for one in around(node) if isinstance(one, ast.stmt))
        return bool(statement.lineno <= self.running.get(scope_of(node), 0) <= (statement.end_lineno or 0))

    def innermost(self) -> tuple[Any, int] | None:
        """The innermost of the user's scopes on the stack, and the line that it is at."""
        return next(reversed(self.running.items()), None)

    def is_to_come(self, node: Any) -> bool:
        in_a_loop = any(isinstance(one, ast.For | ast.While) for one in around(node))
        return not in_a_loop and node.lineno > self.running.get(scope_of(node), node.lineno)

    def origin(self, node: Any, hops: int = MOST_HOPS) -> Any:
        """Follow a value back to a literal or to `args.x`, for as long as there is one way that it can have come."""
        if not hops or isinstance(node, ast.Constant) or self.flag_key(node):
            return node
        if isinstance(node, ast.Subscript) and isinstance(table := self.origin(node.value, hops - 1), ast.Dict):
            items = {name and ast.dump(name): item for name, item in zip(table.keys, table.values, strict=True)}
            earlier: list[Any] = [items.get(ast.dump(node.slice))]
        else:
            earlier = [given for one in self.bindings(node) for given in self._given(one)]
        origins = {self.origin(one, hops - 1) if one else None for one in earlier}
        flags = {one and self.flag_key(one) for one in origins}
        is_one_way = None not in origins and (len(origins) == 1 or (len(flags) == 1 and None not in flags))
        return origins.pop() if is_one_way else node

    def _given(self, binding: Binding) -> list[ast.expr | None]:
        target, value, index = binding
        if isinstance(target, ast.arg):
            return self._passed_to(target) or [None]
        if index is None:
            return [value]
        return [value.elts[index] if isinstance(value, ast.Tuple) and index < len(value.elts) else None]

    def _passed_to(self, parameter: ast.arg) -> list[ast.expr | None]:
        """What each call of its function gives it."""
        function, passed = scope_of(parameter), []
        owner, signature = scope_of(function), function.args
        name = getattr(function, "name", None)
        in_order = [*signature.posonlyargs, *signature.args]
        defaults = dict(zip(reversed(in_order), reversed(signature.defaults), strict=False))
        defaults |= dict(zip(signature.kwonlyargs, signature.kw_defaults, strict=True))
        if isinstance(owner, ast.ClassDef):
            in_order, name = in_order[1:], owner.name if name == "__init__" else name
        for call in (call for call in self.calls if name_of(call) == name):
            given = dict(zip((one.arg for one in in_order), call.args, strict=False))
            given |= {one.arg: one.value for one in call.keywords if one.arg}
            is_unpacked = any(isinstance(one, ast.Starred) for one in call.args) or not all(
                k.arg for k in call.keywords
            )
            passed.append(None if is_unpacked else given.get(parameter.arg, defaults.get(parameter)))
        return passed

    def makers(self, holds: Callable[[Any], bool]) -> list[Any]:
        """The expressions whose result the variables that hold an object may have been given."""
        targets = [bound[0].target for source in self.sources for bound in source.bindings.values()]
        holders = [one for one in targets if isinstance(one, ast.Name | ast.Attribute) and holds(self.value(one))]
        # All of them hold the same object, so the one with the plainest history will do.
        histories = [list(dict.fromkeys(made)) for made in map(self.made, holders) if made]
        return min(
            histories, key=lambda made: (not all(isinstance(one, ast.Call) for one in made), len(made)), default=[]
        )

    def made(self, node: Any, index: int | None = None, hops: int = MOST_HOPS) -> list[Any]:
        """The expressions, mostly calls, that may have made this value. It looks into the user's own functions."""
        inner: list[tuple[Any, int | None]] = []
        if isinstance(node, ast.Name | ast.Attribute):
            bound = [one for one in self.bindings(node) if not _wraps_itself(one)]
            inner = [(one.value, one.place) for one in bound if one.value]
            if len(inner) < len(bound):
                inner = []
        elif isinstance(node, ast.Tuple | ast.List):
            inner = [(one, None) for one in (node.elts if index is None else node.elts[index : index + 1])]
        elif isinstance(node, ast.Dict):
            inner = [(one, None) for one in node.values]
        elif isinstance(node, ast.DictComp | ast.ListComp | ast.GeneratorExp):
            inner = [(node.value if isinstance(node, ast.DictComp) else node.elt, None)]
        elif isinstance(node, ast.Subscript):
            inner = [(node.value, None)]
        elif isinstance(node, ast.IfExp):
            inner = [(node.body, index), (node.orelse, index)]
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and _is_chained(node.func):
            inner = [(node.func.value, None)]
        elif isinstance(node, ast.Call) and name_of(node) not in HUGGING_FACE_PARSERS:  # TRL may be a checkout
            inner = [(value, index) for value in self.results_of(name_of(node))]
        if not (inner and hops):
            return [] if isinstance(node, ast.Constant) else [node]
        return [maker for value, at in inner for maker in self.made(value, at, hops - 1)]

    def results_of(self, function: str, live: bool = False) -> Iterator[ast.expr]:
        """What the user's functions of this name return. `live` takes only the methods of known objects."""
        for source in self.sources:
            for one in source.functions:
                if getattr(one, "name", None) == function and (not live or scope_of(one) in self._selves):
                    yield from source.returns.get(one, ())

    # Flags

    @cached_property
    def flags(self) -> dict[str, Flag]:
        """Those of `add_argument` whose present value is known, by their attribute."""
        spaces = [fields_of(one) for one in self.variables().values() if is_a(one, argparse.Namespace)]
        values = {name: value for space in spaces for name, value in space.items()}
        found = {}
        for call in (call for call in self.calls if name_of(call) == "add_argument"):
            names = [name for name in map(self.value, call.args) if type(name) is str and name.startswith("-")]
            options = {one.arg: one.value for one in call.keywords}
            name = next((one for one in names if one.startswith("--")), names[0] if names else "")
            key = self.value(options["dest"]) if "dest" in options else name.lstrip("-").replace("-", "_")
            if name and type(key) is str and (flag := self._flag(name, key, options, values.get(key, UNKNOWN))):
                found[key], flag.place = flag, span_of(call) if key in SETTING_OF else None
        return found

    def _flag(self, name: str, key: str, options: dict[Any, ast.expr], value: Any) -> Flag | None:
        action = name_of(how) or self.value(how) if (how := options.get("action")) else "store"
        default = self.value(options["default"]) if "default" in options else _SWITCHES.get(action)
        if action in _SWITCHES:  # with another default, it may be on whether or not it is given
            is_plain = type(value) is bool and _SWITCHES[action] in (None, default)
        else:  # with type=bool, --x False gives True
            is_plain = action == "store" and "nargs" not in options and type(value) in (int, str, type(None))
        typed = [part for word in sys.argv for part in word.split("=")]
        is_default = is_plain and type(value) is type(default) and value == default
        is_as_parsed = is_default or (is_plain and (name if action in _SWITCHES else str(value)) in typed)
        is_set_again = any((None, f".{key}") in source.bindings for source in self.sources)
        is_read = any(key in source.attributes_read for source in self.sources)
        if not (is_plain and is_read) or (is_set_again and not is_as_parsed):
            return None
        choices = [self.value(one) for one in getattr(options.get("choices"), "elts", ())]
        words = [masked(str(one)) for one in choices if type(one) in (str, int)]
        return Flag(name, masked(value) if type(value) is str else value, action, words)

    def flag_key(self, node: Any) -> str | None:
        """For `args.x`. Within a function that has returned, its `args` can be told only by the name."""
        if not (isinstance(node, ast.Attribute) and node.attr in self.flags):
            return None
        owner = self.value(node.value)
        is_parsed = (
            name_of(node.value) in ("args", "opt", "opts") if owner is UNKNOWN else is_a(owner, argparse.Namespace)
        )
        return node.attr if is_parsed else None


def _class_of(node: Any) -> Any:
    return next((one for one in around(node) if isinstance(one, ast.ClassDef)), None)


def _is_chained(method: ast.Attribute) -> bool:
    return method.attr in _RETURN_THEIR_OBJECT and isinstance(method.value, ast.Call)


def _wraps_itself(binding: Binding) -> bool:
    """As in `model, loader = accelerator.prepare(model, loader)` and `learn = learn.to_fp16()`."""
    if not isinstance(call := binding.value, ast.Call) or name_of(call) == "DataLoader":
        return False
    given = [*call.args, getattr(call.func, "value", call)]
    return any(type(one) is type(binding.target) and name_of(one) == name_of(binding.target) for one in given)
