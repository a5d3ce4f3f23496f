"""Read a fit's GPUs through NVML, without ever waiting long for it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from math import isnan

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.record.background import Call
from gpu_callbacks.record.card.nvml import Card, Nvml, Reading

PATIENCE_S = 0.25  # a sound driver answers in milliseconds, and nobody notices a pause this short
PROCESSES_EVERY_S = 2.0  # the list of processes is NVML's slowest query, and seldom changes
LONGEST_NVML_PERIOD_S = 1.1  # NVML averages utilisation over up to 1 s, and the rest is a margin
POLL_EVERY_S = 0.1  # below NVML's shortest period of 1/6 s, so that no period is missed
IDLE_PCT = 10  # another process that uses less of the card is not worth delaying the fit for
_START_ERRORS = {
    "absent": "its library was not found",
    "no-driver": "no driver is loaded",
    "mismatch": "version mismatch",
}


def other_processes_mib(processes: dict[int, float | None], own_pid: int, reserved_mib: float) -> list[float | None]:
    """The memory of each process but ours. In a container, NVML may list ours under another id."""
    if processes and own_pid not in processes:
        # Take ours to be the smallest process that holds what our allocator has reserved, or else the largest.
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
                fit.faults["NVML"] = "NVML does not know this GPU, which is usual for one slice of a card (MIG)"
            return []
        from_torch, self._cards = fit.card, [card for card in cards if card]
        gpus = [card.describe() for card in self._cards]
        for name, value in vars(from_torch).items():
            if getattr(gpus[0], name) is None:
                setattr(gpus[0], name, value)
        fit.machine.gpus, fit.gpu = gpus, gpus[0].index
        fit.machine.versions = {**fit.machine.versions, **self._nvml.versions()}
        return self._read()

    def measure_other_processes(self, own_work_is_done: Callable[[], bool]) -> None:
        """If the card is shared and busy, delay the fit by one of NVML's periods. The load then is the others'."""
        readings = self.read()
        if not (readings and readings[0].other_processes and own_work_is_done()):
            return
        deadline, seen = time.perf_counter() + LONGEST_NVML_PERIOD_S, []
        while readings and (util := readings[0].gpu_util_pct) is not None:
            seen.append(readings[0])
            if util < IDLE_PCT or time.perf_counter() > deadline:
                # Keep the lowest reading, since the first ones may include our own earlier work.
                least = min(seen, key=lambda one: (one.gpu_util_pct or 0) * (one.clock_mhz or 1))
                self._fit.util_before_pct, self._fit.clock_before_mhz = least.gpu_util_pct, least.clock_mhz
                return
            time.sleep(POLL_EVERY_S)
            readings = self.read()

    def read(self, fresh_processes: bool = False) -> list[Reading]:
        """A reading of each card, the training device first. The list is empty if NVML does not answer in time."""
        if fresh_processes:
            self._listed_at = 0
        # Wait for each call only once, so that a hung driver does not slow every later reading.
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
            own_pid, reserved_mib = os.getpid(), self._reserved_mib()
            self._others = None if processes is None else other_processes_mib(processes, own_pid, reserved_mib)
        if self._others is not None:
            readings[0].other_processes = len(self._others)
            readings[0].other_mem_mib = None if None in self._others else sum(filter(None, self._others))
        return readings

    def close(self) -> None:
        if self._call and not self._call.done():
            self._fit.faults.setdefault("NVML", "NVML was slow to answer")
        elif self._nvml:
            Call(self._nvml.close).done(PATIENCE_S)
