"""Importing a family registers its rules."""

from gpu_callbacks.analysis.rules import card, cpu, data, gpu, loop, memory, ranks

__all__ = ["card", "cpu", "data", "gpu", "loop", "memory", "ranks"]
