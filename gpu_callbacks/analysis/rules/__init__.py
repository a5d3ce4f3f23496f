"""Importing a family registers its rules."""

from gpu_callbacks.analysis.rules import cpu, data, gpu_work, hardware, loop, memory, ranks

__all__ = ["cpu", "data", "gpu_work", "hardware", "loop", "memory", "ranks"]
