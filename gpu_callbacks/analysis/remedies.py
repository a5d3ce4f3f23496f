"""What was seen under the user's line, and its own cure."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from gpu_callbacks.model.facts import Fit, Site

# In a dataset, collate function or batch transform; in a sampler; on the host within the loop; waiting for the GPU.
Where = Literal["loader", "sampler", "loop", "sync"]


@dataclass(frozen=True)
class Remedy:
    name: str
    work: str  # a noun phrase that can stand within a sentence, as in "a pandas row lookup for each sample"
    cure: str  # one sentence, with no full stop
    code: str = ""  # runs as pasted, imports included


def remedy_for(site: Site, where: Where, fit: Fit) -> Remedy | None:
    """None where the work is not one that we know."""
    return None
