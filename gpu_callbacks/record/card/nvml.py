"""Every call to NVML. A query that a card refuses gives None."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pynvml

from gpu_callbacks.model.facts import Gpu
from gpu_callbacks.model.units import MIB

_START_ERRORS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "absent",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "no-driver",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "mismatch",
}
# NVIDIA has renamed these calls. Old drivers have only the second name, and future ones only the first.
_TEMPERATURE = ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature")
_THROTTLE_REASONS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")
# UnicodeDecodeError is among these because some WSL2 drivers give a card name that is not valid text.
_REFUSALS = (pynvml.NVMLError, getattr(pynvml, "NVMLLibraryMismatchError", pynvml.NVMLError), UnicodeDecodeError)


@dataclass
class Reading:
    """One card at one moment. The names are columns of the samples table."""

    gpu: int
    gpu_util_pct: float | None = None
    mem_used_mib: float | None = None
    mem_total_mib: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    clock_mhz: float | None = None
    throttle_bits: int | None = None
    other_processes: int | None = None
    other_mem_mib: float | None = None


def _ask(query: Callable[..., Any], *args: Any) -> Any:
    try:
        return query(*args)
    except _REFUSALS:
        return None


class Card:
    def __init__(self, handle: Any, index: int) -> None:
        self._handle, self.index = handle, index
        self.refusal: str | None = None  # why utilisation could not be read

    def describe(self) -> Gpu:
        memory = self._memory()
        capability = _ask(pynvml.nvmlDeviceGetCudaComputeCapability, self._handle)
        return Gpu(
            self.index,
            _ask(pynvml.nvmlDeviceGetName, self._handle),
            memory.total / MIB if memory else None,
            "{}.{}".format(*capability) if capability else None,
            _ask(pynvml.nvmlDeviceGetMaxClockInfo, self._handle, pynvml.NVML_CLOCK_SM),
            # We take the highest generation, since an idle card drops to the first. We take the current lanes, since a
            # slot may have fewer than its card.
            pcie_generation=_ask(pynvml.nvmlDeviceGetMaxPcieLinkGeneration, self._handle),
            pcie_lanes=_ask(pynvml.nvmlDeviceGetCurrPcieLinkWidth, self._handle),
        )

    def read(self, detailed: bool = True) -> Reading:
        reading = Reading(self.index)
        try:
            reading.gpu_util_pct = pynvml.nvmlDeviceGetUtilizationRates(self._handle).gpu
        except _REFUSALS as error:
            self.refusal = str(error)
        if memory := self._memory():
            reading.mem_used_mib, reading.mem_total_mib = memory.used / MIB, memory.total / MIB
        if detailed:
            milliwatts = _ask(pynvml.nvmlDeviceGetPowerUsage, self._handle)
            reading.power_w = None if milliwatts is None else milliwatts / 1000
            reading.temperature_c = self._ask_first(_TEMPERATURE, pynvml.NVML_TEMPERATURE_GPU)
            reading.clock_mhz = _ask(pynvml.nvmlDeviceGetClockInfo, self._handle, pynvml.NVML_CLOCK_SM)
            reading.throttle_bits = self._ask_first(_THROTTLE_REASONS)
        return reading

    def processes(self) -> dict[int, float | None] | None:
        """The MiB that each process holds, by process id.

        Windows and WSL2 give no MiB. In a container, the ids may be those that the processes have outside it.
        """
        found = _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, self._handle)
        if found is None:
            return None
        return {
            process.pid: None if process.usedGpuMemory is None else process.usedGpuMemory / MIB for process in found
        }

    def _ask_first(self, names: tuple[str, ...], *args: Any) -> Any:
        answers = (_ask(getattr(pynvml, name), self._handle, *args) for name in names if hasattr(pynvml, name))
        return next((answer for answer in answers if answer is not None), None)

    def _memory(self) -> Any:
        # Version 1 of this query counts the driver's reserved memory as used. Version 2 does not, like nvidia-smi.
        query = pynvml.nvmlDeviceGetMemoryInfo
        return _ask(query, self._handle, pynvml.nvmlMemory_v2) or _ask(query, self._handle)


class Nvml:
    """A session with NVML. NVML counts its sessions, so closing this one leaves the program's own open."""

    def __init__(self) -> None:
        self.error: str | None = None
        try:
            pynvml.nvmlInit()
        except _REFUSALS as error:
            self.error = _START_ERRORS.get(getattr(error, "value", None), str(error))

    def close(self) -> None:
        if not self.error:
            _ask(pynvml.nvmlShutdown)

    def versions(self) -> dict[str, str]:
        if self.error:
            return {}
        cuda = _ask(pynvml.nvmlSystemGetCudaDriverVersion)
        found = {
            "driver": _ask(pynvml.nvmlSystemGetDriverVersion),
            "driver_cuda": cuda and f"{cuda // 1000}.{cuda % 1000 // 10}",  # 12020 is 12.2
        }
        return {name: version for name, version in found.items() if version}

    def cards(self) -> list[Card]:
        count = 0 if self.error else _ask(pynvml.nvmlDeviceGetCount) or 0
        handles = (_ask(pynvml.nvmlDeviceGetHandleByIndex, index) for index in range(count))
        return [Card(handle, index) for index, handle in enumerate(handles) if handle]

    def card(self, uuid: str) -> Card | None:
        """Find a card by the UUID that torch gives, since CUDA and NVML number the cards differently."""
        handle = None if self.error else _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        index = _ask(pynvml.nvmlDeviceGetIndex, handle) if handle else None
        return None if index is None else Card(handle, index)
