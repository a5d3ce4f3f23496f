"""Read a fit's GPUs through NVML, without ever waiting long for it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from math import isnan

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.record.background import Call
from gpu_callbacks.record.card.nvml import Card, Nvml, Reading

PATIENCE_S = 0.25
PROCESSES_EVERY_S = 2.0  # the process list is NVML's slowest answer
LONGEST_NVML_PERIOD_S = 1.1
IDLE_PCT = 10
_START_ERRORS = {
    "absent": "its library was not found",
    "no-driver": "no driver is loaded",
    "mismatch": "version mismatch",
}


def strangers(processes: dict[int, float | None], own_pid: int, reserved_mib: float) -> list[float | None]:
    """The memory of each other process. In a container ours may be listed under an id that is not its own."""
    if processes and own_pid not in processes:
        # Ours is then the smallest that holds what our allocator has reserved, or failing that the largest.
        held_mib = {pid: held or 0 for pid, held in processes.items()}
        large_enough = [pid for pid, held in held_mib.items() if isnan(reserved_mib) or held >= reserved_mib]
        own_pid = min(large_enough, key=held_mib.__getitem__, default=max(held_mib, key=held_mib.__getitem__))
    return [held for pid, held in processes.items() if pid != own_pid]


class GpuReader:
    def __init__(self, fit: Fit, uuids: list[str], reserved_mib: Callable[[], float]) -> None:
        """`uuids` starts with the training device's."""
        self._fit, self._reserved_mib = fit, reserved_mib
        self._nvml: Nvml | None = None
        self._cards: list[Card] = []
        self._listed_at = 0.0
        self._others: list[float | None] | None = None
        self._call: Call[list[Reading]] | None = Call(lambda: self._open(uuids))
        self._was_read = False

    def _open(self, uuids: list[str]) -> list[Reading]:
        fit, self._nvml = self._fit, Nvml()
        cards = [self._nvml.card(uuid) for uuid in uuids]
        if cards[0] is None:
            if error := self._nvml.error:
                fit.faults["NVML"] = f"NVML did not start: {_START_ERRORS.get(error, error)}"
            else:
                fit.faults["NVML"] = "NVML has no card with this UUID, as under MIG"
            return []
        from_torch, self._cards = fit.card, [card for card in cards if card]
        gpus = [card.describe() for card in self._cards]
        for name, value in vars(from_torch).items():
            if getattr(gpus[0], name) is None:
                setattr(gpus[0], name, value)
        fit.machine.gpus, fit.gpu = gpus, gpus[0].index
        fit.machine.versions = {**fit.machine.versions, **self._nvml.versions()}
        return self._read()

    def measure_neighbours(self, own_queue_is_empty: Callable[[], bool]) -> None:
        """If another process is on a busy card, hold still for one of NVML's periods: what remains is theirs."""
        readings = self.read()
        if not (readings and readings[0].other_processes and own_queue_is_empty()):
            return
        deadline, seen = time.perf_counter() + LONGEST_NVML_PERIOD_S, []
        while readings and (util := readings[0].gpu_util_pct) is not None:
            seen.append(readings[0])
            if util < IDLE_PCT or time.perf_counter() > deadline:
                # The least of the readings, since our own earlier work may be in the first ones.
                least = min(seen, key=lambda one: (one.gpu_util_pct or 0) * (one.clock_mhz or 1))
                self._fit.util_before_pct, self._fit.clock_before_mhz = least.gpu_util_pct, least.clock_mhz
                return
            time.sleep(0.1)
            readings = self.read()

    def read(self, fresh_processes: bool = False) -> list[Reading]:
        """The training device first. Empty while NVML keeps us waiting."""
        if fresh_processes:
            self._listed_at = 0
        # A call that has missed one reading is not waited for again. The one that opens NVML has missed none.
        overdue = self._was_read and self._call is not None
        self._call, self._was_read = self._call or Call(self._read), True
        if not self._call.done(0 if overdue else PATIENCE_S):
            return []
        call, self._call = self._call, None
        return call.result() or []

    def _read(self) -> list[Reading]:
        if not self._cards:
            return []
        own = self._cards[0]
        readings = [card.read(detailed=card is own) for card in self._cards]
        if own.refusal:
            self._fit.faults.setdefault("NVML", f"NVML refused to give utilisation: {own.refusal}")
        if time.perf_counter() - self._listed_at > PROCESSES_EVERY_S:
            processes, self._listed_at = own.processes(), time.perf_counter()
            self._others = None if processes is None else strangers(processes, os.getpid(), self._reserved_mib())
        if self._others is not None:
            readings[0].other_processes = len(self._others)
            readings[0].other_mem_mib = None if None in self._others else sum(filter(None, self._others))
        return readings

    def close(self) -> None:
        if self._call and not self._call.done():
            self._fit.faults.setdefault("NVML", "NVML was slow to answer")
        elif self._nvml:
            Call(self._nvml.close).done(PATIENCE_S)
