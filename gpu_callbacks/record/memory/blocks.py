"""Tell the allocations that grow with the batch from those that do not, by their size, thread and lifetime.

A block stays the same for any batch only if it is as large as one of the weights: it is then a gradient, a copy for
autocast, or the optimiser's scratch. But an activation may be of that size too, as in a layer of 1024 by 1024 with a
batch of 1024. The forward pass shows when that is so, and then all blocks of that size are taken to grow, except the
gradients and what follows the backward pass. A doubt thus makes the largest batch smaller, never larger.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

import numpy as np

from gpu_callbacks.model.units import MIB

CAST_SHARE = 0.5  # of the weights' bytes have a half-size copy under autocast, which leaves out embeddings and norms
SAME_INPUTS = 1.001  # a step may also copy the next few batches, or a number to log
BATCH_FACTORS = np.append(0, np.geomspace(1 / 64, 4096, 37))  # a moment is kept if it is the peak for one of these


class Weight(NamedTuple):
    bytes: int
    half_bytes: int | None  # of its copy under autocast; None unless it is float32
    is_trainable: bool


@dataclass(slots=True)
class Block:
    bytes: int
    step: int
    in_backward: bool
    born: int  # its place among the trace's events
    died: float = inf
    grows: bool = True
    frames: Sequence[Mapping[str, Any]] = ()  # the stack that allocated it, innermost first


def mark_the_fixed(step: Sequence[Block], weights: Sequence[Weight]) -> None:
    """For the blocks of one step, in order. Sets `grows`."""
    backward_ends = max(block.born for block in step if block.in_backward)
    forward = Counter(block.bytes for block in step if not block.in_backward and block.born < backward_ends)
    halves = Counter(weight.half_bytes for weight in weights if weight.half_bytes)
    is_autocast = _bytes(forward & halves) >= CAST_SHARE * _bytes(halves)
    in_doubt = set(forward - halves if is_autocast else forward)
    weight_sizes = {weight.bytes for weight in weights} | (set(halves) if is_autocast else set())
    gradients = Counter(weight.bytes for weight in weights if weight.is_trainable)
    for block in sorted(step, key=lambda block: -block.died):
        if block.in_backward and block.died > backward_ends and gradients[block.bytes]:
            gradients[block.bytes] -= 1
            block.grows = False
        elif block.bytes in weight_sizes:
            block.grows = block.bytes in in_doubt and block.born <= backward_ends


def inputs_vary(steps: Sequence[Sequence[Block]]) -> bool:
    """By the forward and backward passes alone, as with accumulation only some steps clip and update."""
    sizes = []
    for step in steps:
        backward_ends = max(block.born for block in step if block.in_backward)
        sizes.append(sum(block.bytes for block in step if block.grows and block.born <= backward_ends))
    return max(sizes) > SAME_INPUTS * min(sizes)


def _bytes(sizes: Counter[int]) -> int:
    return sum(size * count for size, count in sizes.items())


def largest_mib(blocks: Iterable[Block]) -> float:
    return round(max((block.bytes for block in blocks), default=0) / MIB, 3)


def fullest_moments(blocks: Sequence[Block], others: Sequence[tuple[int, int]], since: int) -> list[tuple[int, int]]:
    """The fixed and the growing bytes, over what was held when the trace began, wherever the peak may be.

    `others` are the frees of older blocks, as a place and a size. Only the events from `since` on are looked at.
    """
    changes = [(block.born, block.bytes, block.grows) for block in blocks]
    changes += [(int(block.died), -block.bytes, block.grows) for block in blocks if block.died < inf]
    changes += [(place, -size, False) for place, size in others]
    place, size, grows = np.array(sorted(changes), dtype=np.int64).T
    fixed, growing = (np.cumsum(size * (grows == kind))[place >= since] for kind in (False, True))
    peaks = sorted({int(np.argmax(fixed + factor * growing)) for factor in BATCH_FACTORS})
    return [(int(fixed[at]), int(growing[at])) for at in peaks]
