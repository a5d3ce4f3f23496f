"""Name the variables that keep tensors: when to search for them, and when a name is certain."""

from __future__ import annotations

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf, isnan
from types import FrameType
from typing import Any

import torch

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Fit, Keeper
from gpu_callbacks.model.secrets import masked
from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.memory import history
from gpu_callbacks.record.memory.search import Name, Search
from gpu_callbacks.record.memory.variables import Variable, is_users, last_error, own_stack, variables_in

PART = "the search for what keeps tensors"
FEWEST_RISES = 3  # in training: two come from accumulated gradients and the optimiser's state
LEAST_GROWTH_MIB = 8  # a quarter of what is reported as growth, so that the name is known by then
LARGE_SHARE = 0.05  # of the card: validation often keeps less until it ends, and so little is never blamed
LEAST_LEFTOVERS_MIB = 200  # a tenth of the smallest cards, and less is never blamed
NAMED_SHARE = 0.1  # of the memory in question: what holds less is not worth a name
EXPLAINED = (0.5, 1.25)  # times the memory in question: names that hold less, or more, are not what holds it


@dataclass
class _Rise:
    """The memory between the steps of one stage."""

    first_mib: float
    highest_mib: float
    rises: int = 0
    search_at_mib: float = 0.0  # of growth
    # At the latest search:
    step: int = 0
    searched_mib: float = inf
    sizes: dict[Name, tuple[int, int]] = field(default_factory=dict)  # all bytes, and those in graphs
    unfinished: set[Name] | None = None


class KeeperFinder:
    """A name is certain if, between two searches, what it holds has grown as the allocated memory has.

    The second search comes at the next rise, and each further one when the growth has doubled.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._rises: dict[str, _Rise] = {}
        self._older: set[tuple[int, int]] = set()  # than the fit: the address and the size of each block

    def memory_was_read(self, stage: str, step: int, allocated_mib: float) -> None:
        """On the training thread, after a step."""
        if not (rise := self._rises.get(stage)) or isnan(rise.first_mib):  # a loop's device may become known late
            self._rises[stage] = _Rise(allocated_mib, allocated_mib)
        elif allocated_mib > rise.highest_mib:
            rise.highest_mib, rise.rises = allocated_mib, rise.rises + 1
            grown_mib = allocated_mib - rise.first_mib
            if stage == "train":
                grows = rise.rises >= FEWEST_RISES and grown_mib >= LEAST_GROWTH_MIB
            else:
                grows = grown_mib >= LARGE_SHARE * (self._fit.card.memory_mib or inf)
            may_search = self._fit.on_cuda and not self._fit.light and PART not in self._fit.faults
            if grows and grown_mib >= rise.search_at_mib and may_search:
                rise.search_at_mib = grown_mib * (2 if rise.search_at_mib else 1)
                with contained(self._fit.faults, PART):
                    self._search_again(stage, step, rise)

    def _search_again(self, stage: str, step: int, rise: _Rise) -> None:
        search = _search(list(own_stack()))
        sizes = {name: (held.bytes, held.in_graph) for name, held in search.held.items()}
        if rise.unfinished is not None and search.unfinished is not None:
            risen = (rise.highest_mib - rise.searched_mib) * MIB
            keepers, unsure = [], rise.unfinished | search.unfinished
            for name, (size, in_graph) in sizes.items():
                size_before, in_graph_before = rise.sizes.get(name, (0, 0))
                if name not in unsure and (grown := size - size_before) >= NAMED_SHARE * risen:
                    is_graph = name.kind == "tensors" and 2 * (in_graph - in_graph_before) > grown
                    keeper = _keeper(name._replace(kind="graph") if is_graph else name, stage, size)
                    keeper.mib_per_step = round(grown / MIB / max(1, step - rise.step), 4)
                    keepers.append((grown, keeper))
            is_explained = EXPLAINED[0] <= sum(grown for grown, _ in keepers) / risen <= EXPLAINED[1]
            if is_explained or not unsure:  # a search that ran out of time does not disprove an earlier one
                self._keep(stage, [keeper for _, keeper in keepers if is_explained])
        rise.step, rise.searched_mib, rise.sizes, rise.unfinished = step, rise.highest_mib, sizes, search.unfinished

    def training_begins(self, allocated_mib: float) -> None:
        """Note which blocks exist, to tell them from a step's own if memory runs out."""
        if allocated_mib >= LEAST_LEFTOVERS_MIB and not self._fit.light and not history.why_unavailable():
            with contained(self._fit.faults, PART):
                self._older = {
                    (block["address"], block["requested_size"])
                    for segment in torch.cuda.memory_snapshot()
                    for block in segment["blocks"]
                    if block["state"] == "active_allocated"
                }

    def memory_ran_out(self, error: BaseException, model: torch.nn.Module, optimizers: list[Any]) -> None:
        if self._older:
            with contained(self._fit.faults, PART):
                self._name_leftovers(error, _addresses_of(model, optimizers))

    def _name_leftovers(self, error: BaseException, in_use: set[int]) -> None:
        """Every variable that holds them, since memory is freed only when all have let go."""
        leftovers = {address: size for address, size in self._older if address not in in_use}
        if (total := sum(leftovers.values())) < LEAST_LEFTOVERS_MIB * MIB:
            return
        ended = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        frames = dict.fromkeys(frame for frame in (*ended, *own_stack()) if is_users(frame))
        blocks = _by_variable(_search(list(frames), for_leftovers=True), leftovers, in_use)
        sizes = {name: sum(leftovers[address] for address in held) for name, held in blocks.items()}
        named = [name for name, size in sizes.items() if size >= NAMED_SHARE * total]
        together = {address for name in named for address in blocks[name]}
        if sum(leftovers[address] for address in together) >= EXPLAINED[0] * total:
            self._keep("before", [_keeper(name, "before", sizes[name]) for name in named])

    def _keep(self, stage: str, keepers: list[Keeper]) -> None:
        others = [one for one in self._fit.keepers if one.stage != stage]
        self._fit.keepers = others + sorted(keepers, key=lambda one: -one.mib)


def _search(frames: list[FrameType], for_leftovers: bool = False) -> Search:
    search = Search(apart=for_leftovers)
    variables = variables_in(frames)
    search.add(_of_kind(variables, "tensors"))
    for space in (*(frame.f_globals for frame in frames if is_users(frame)), vars(sys.modules["__main__"])):
        search.add_globals(space)
    search.add(last_error() if for_leftovers else _of_kind(variables, "library"))
    search.run()
    return search


def _addresses_of(model: torch.nn.Module, optimizers: list[Any]) -> set[int]:
    parts = [*model.parameters(), *model.buffers()]
    parts += [part for one in optimizers for part in (one.state, one.param_groups)]
    search = Search()
    search.add(Variable("", None, part) for part in parts)
    search.run()
    return {address for held in search.held.values() for address in held.blocks}


def _of_kind(variables: list[Variable], kind: str) -> Iterable[Variable]:
    return (one for one in variables if one.kind == kind)


def _by_variable(search: Search, leftovers: dict[int, int], in_use: set[int]) -> dict[Name, set[int]]:
    """The addresses of the leftovers that each holds. A variable that also holds the model goes by its attributes."""
    needed = {name.root for name, held in search.held.items() if not in_use.isdisjoint(held.blocks)}
    blocks: dict[Name, set[int]] = defaultdict(set)
    for name, held in search.held.items():
        owner = name if name.root in needed else search.roots[name.root]
        blocks[Name(*owner[:3])] |= {address for address, _ in held.blocks.items() & leftovers.items()}
    return blocks


def _keeper(name: Name, stage: str, size: int) -> Keeper:
    return Keeper(masked(name.text), name.place and masked(name.place), name.kind, stage, round(size / MIB, 1))
