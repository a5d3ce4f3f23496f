"""`gpudiag demo`: see the diagnosis and its advice at work."""

from __future__ import annotations

import gpu_callbacks


def demo() -> int:
    ready = gpu_callbacks.check()  # It says in one line if PyTorch is missing, so it comes before the import.
    from gpu_callbacks.cli.demo_fits import run_demo

    return run_demo(ready)
