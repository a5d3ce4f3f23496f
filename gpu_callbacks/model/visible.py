"""What `CUDA_VISIBLE_DEVICES` lets a process see."""

from __future__ import annotations

UUID_PREFIXES = ("GPU-", "MIG-")


def hides_every_gpu(visible_devices: str | None, cards: int) -> bool:
    """CUDA stops at the first entry that names no card, so that one decides. A UUID is taken to name one."""
    if visible_devices is None:
        return False
    first = visible_devices.split(",")[0].strip()
    return not (first.startswith(UUID_PREFIXES) or (first.isdecimal() and int(first) < cards))
