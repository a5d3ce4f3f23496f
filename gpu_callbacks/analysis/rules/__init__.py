"""Importing a family registers its rules."""

from gpu_callbacks.analysis.rules import (
    cpu,
    data,
    gpu_work,
    handover,
    hardware,
    loop,
    memory,
    oom,
    padding,
    ram,
    ranks,
    sync,
    validation,
)

__all__ = [
    "cpu",
    "data",
    "gpu_work",
    "handover",
    "hardware",
    "loop",
    "memory",
    "oom",
    "padding",
    "ram",
    "ranks",
    "sync",
    "validation",
]
