"""What a framework is given in place of its loader."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

import torch

ENDLESS_BATCHES = 1_000_000  # more than any trial takes


class TrialOver(BaseException):
    """Leaves the framework's loop at once, so that it neither validates, saves nor tears anything down."""


class Feed:
    """One epoch that never ends, as far as the framework knows. It has the attributes of the user's `loader`."""

    def __init__(self, batches: Iterator[Any], loader: Any) -> None:
        self._batches, self._loader = batches, loader
        self._losses: list[torch.Tensor] = []
        self._saw_a_bad_number = False
        self.ran_out = False

    def __len__(self) -> int:
        return ENDLESS_BATCHES

    def __iter__(self) -> Iterator[Any]:
        for batch in self._batches:  # noqa: UP028, as `yield from` would close them if the caller drops an iterator
            yield batch
        self.ran_out = True
        raise TrialOver

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name.endswith("state_dict"):  # asking a loader for its state starts its workers
            raise AttributeError(name)
        return getattr(self._loader, name)

    def note_loss(self, loss: Any) -> None:
        """A loss on the GPU is read only after the trial, so that the step does not wait for it."""
        if isinstance(loss, dict):
            loss = loss.get("loss")
        if isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach().as_subclass(torch.Tensor))
        elif isinstance(loss, float) and not math.isfinite(loss):
            self._saw_a_bad_number = True

    def saw_a_bad_loss(self) -> bool:
        if self._saw_a_bad_number or not self._losses:
            return self._saw_a_bad_number
        losses = torch.stack([loss.reshape(()).to(self._losses[0].device, torch.float32) for loss in self._losses])
        return bool((~losses.isfinite()).any())
