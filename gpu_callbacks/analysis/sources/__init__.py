"""The sources of evidence. Each builds the ledger from what it has, and says what it cannot see."""

from __future__ import annotations

from gpu_callbacks.analysis.evidence import Evidence
from gpu_callbacks.analysis.sources.live import LightFit, LiveFit
from gpu_callbacks.analysis.sources.outside import GpuLog, MachineCheck, WatchedCommand
from gpu_callbacks.analysis.sources.trace import TracedFit
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.tables import RunData

_WITHOUT_STEPS = {"nvidia-smi": GpuLog, "watch": WatchedCommand, "check": MachineCheck}


def evidence_of(run: RunData, facts: Fit) -> Evidence:
    if facts.trace:
        return TracedFit(run, facts, evidence_of)
    source = _WITHOUT_STEPS.get(facts.framework or facts.source, LightFit if facts.light else LiveFit)
    return source(run, facts, evidence_of)
