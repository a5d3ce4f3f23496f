"""Name the variables that keep tensors: when to search for them, and when a name is certain."""

from __future__ import annotations

import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import takewhile
from math import inf, isnan
from types import FrameType

import torch

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Fit, Keeper
from gpu_callbacks.model.secrets import masked
from gpu_callbacks.model.units import MIB
from gpu_callbacks.record.memory.holders import Trainee
from gpu_callbacks.record.memory.search import Name, Search
from gpu_callbacks.record.memory.variables import Variable, is_users, last_error, own_stack, variables_in

PART = "the search for what keeps tensors"
FEWEST_RISES = 3  # in training: two come from accumulated gradients and the optimiser's state
LEAST_GROWTH_MIB = 8  # a quarter of what is reported as growth, so that the name is known by then
LARGE_SHARE = 0.05  # of the card: validation often keeps less until it ends, and so little is never blamed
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
        self._first_operation = torch.autograd._get_sequence_nr()

    @property
    def _may_search(self) -> bool:
        return self._fit.on_cuda and not self._fit.light and PART not in self._fit.faults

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
            if grows and grown_mib >= rise.search_at_mib and self._may_search:
                rise.search_at_mib = grown_mib * (2 if rise.search_at_mib else 1)
                with contained(self._fit.faults, PART):
                    self._search_again(stage, step, rise)

    def _search_again(self, stage: str, step: int, rise: _Rise) -> None:
        search = self._search(list(own_stack()))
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

    def memory_ran_out(self, error: BaseException, trainee: Trainee, before_training_mib: float) -> None:
        """Find every variable that holds what was there before the fit: memory is freed only when all let go."""
        own = trainee.holders()
        most_mib = before_training_mib - own.weights_mib
        least_mib = most_mib - own.gradients_now_mib - (own.optimizer_mib or 0)  # those may be from an earlier fit
        if self._may_search and least_mib >= LARGE_SHARE * (self._fit.card.memory_mib or inf):
            with contained(self._fit.faults, PART):
                self._name_leftovers(error, trainee, least_mib * MIB, most_mib * MIB)

    def _name_leftovers(self, error: BaseException, trainee: Trainee, least: float, most: float) -> None:
        ended = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
        before_the_model = takewhile(lambda frame: frame.f_globals.get("__name__") != torch.nn.Module.__module__, ended)
        frames = dict.fromkeys(frame for frame in (*before_the_model, *own_stack()) if is_users(frame))
        search = self._search(list(frames), for_leftovers=True)
        blocks = _apart_from(search, self._addresses_of(trainee))
        sizes = {name: sum(held.values()) for name, held in blocks.items()}
        named = [name for name in blocks if NAMED_SHARE * least <= sizes[name] <= EXPLAINED[1] * most]
        together = {address: size for name in named for address, size in blocks[name].items()}
        if EXPLAINED[0] * least <= sum(together.values()) <= EXPLAINED[1] * most:
            self._keep("before", [_keeper(name, "before", sizes[name]) for name in named])

    def _addresses_of(self, trainee: Trainee) -> set[int]:
        search = Search(self._fit.device or "")
        parts = [*trainee.weights, *trainee.model.buffers(), *(one.state for one in trainee.optimizers)]
        search.add(Variable("", None, part) for part in parts)
        search.run()
        return {address for held in search.held.values() for address in held.blocks}

    def _search(self, frames: list[FrameType], for_leftovers: bool = False) -> Search:
        device = self._fit.device or ""
        search = Search(device, apart=True, newer_than=self._first_operation) if for_leftovers else Search(device)
        variables = variables_in(frames)
        search.add(_of_kind(variables, "tensors"))
        for space in (*(frame.f_globals for frame in frames if is_users(frame)), vars(sys.modules["__main__"])):
            search.add_globals(space)
        search.add(last_error() if for_leftovers else _of_kind(variables, "library"))
        search.run()
        return search

    def _keep(self, stage: str, keepers: list[Keeper]) -> None:
        others = [one for one in self._fit.keepers if one.stage != stage]
        self._fit.keepers = others + sorted(keepers, key=lambda one: -one.mib)


def _of_kind(variables: list[Variable], kind: str) -> Iterable[Variable]:
    return (one for one in variables if one.kind == kind)


def _apart_from(search: Search, in_use: set[int]) -> dict[Name, dict[int, int]]:
    """The other blocks, by variable. Of a variable that also holds the model in use, by attribute."""
    needed = {name.root for name, held in search.held.items() if not in_use.isdisjoint(held.blocks)}
    blocks: dict[Name, dict[int, int]] = defaultdict(dict)
    for name, held in search.held.items():
        owner = name if name.root in needed else search.roots[name.root]
        blocks[Name(*owner[:3])] |= {address: size for address, size in held.blocks.items() if address not in in_use}
    return blocks


def _keeper(name: Name, stage: str, size: int) -> Keeper:
    return Keeper(masked(name.text), name.place and masked(name.place), name.kind, stage, round(size / MIB, 1))
