"""Measure the padding in a sample of the training batches, and never wait for the GPU to do it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_callbacks.model.containment import contained
from gpu_callbacks.model.facts import Fit, Padding
from gpu_callbacks.record.data.batches import tensors_in

FIRST_BATCHES = 4  # each of these is read, so that even a short fit has a figure
REST_PER_READING = 1000  # after those, a pause of this many times its own length follows each reading: a cost of 0.1%
MOST_TENSORS = 16  # of a batch: a batch of text has fewer fields than this
MOST_MATRICES = 5  # ids, token types, a mask, labels and a mask for the loss
_TOKEN_TYPES = (torch.int64, torch.int32)
_MASK_TYPES = (*_TOKEN_TYPES, torch.bool, torch.uint8, torch.float32)


class _Copy(NamedTuple):
    """Tensors on their way from the GPU."""

    tensors: list[torch.Tensor]
    arrived: Any  # a CUDA event
    stands_for: int  # batches


class PaddingSampler:
    """Use it on the training thread only."""

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._due = 0.0
        self._readings = self._batches_since = 0
        self._copy: _Copy | None = None
        self._sees_host_batches = False

    def before_the_copy(self, batch: Any) -> None:
        """For a loader that copies its batches to the GPU itself."""
        self._sees_host_batches = True
        self._offer(batch)

    def at_the_step(self, batch: Any) -> None:
        if not self._sees_host_batches:
            self._offer(batch)

    def _offer(self, batch: Any) -> None:
        self._batches_since += 1
        if (began := perf_counter()) < self._due:
            return
        self._due = inf  # no further batch is read if this one fails or holds no text
        with contained(self._fit.faults, "measuring padding"):
            if tensors := _tokens_and_masks(batch):
                self._read(tensors)
                now = perf_counter()
                self._due = now + (REST_PER_READING * (now - began) if self._readings >= FIRST_BATCHES else 0)

    def _read(self, tensors: list[torch.Tensor]) -> None:
        device = tensors[0].device
        if device.type == "cpu":
            self._add(tensors, self._take_count())
        elif not torch.cuda.is_current_stream_capturing():
            self.collect()
            if self._copy is None:
                copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
                self._copy = _Copy(copies, torch.cuda.current_stream(device).record_event(), self._take_count())

    def _take_count(self) -> int:
        """A reading counts for all batches since the last one. Otherwise slow ones would weigh more than fast ones."""
        count, self._batches_since = self._batches_since, 0
        self._readings += 1
        return count

    def collect(self) -> None:
        """Read the copy from the GPU, if it has arrived."""
        if (copy := self._copy) and copy.arrived.query():
            self._copy = None
            self._add(copy.tensors, copy.stands_for)

    def _add(self, tensors: list[torch.Tensor], stands_for: int) -> None:
        matrices = [tensor.numpy() for tensor in tensors]
        if (lengths := _lengths(matrices)) is None:
            return
        known = self._fit.padding or Padding()
        self._fit.padding = replace(
            known,
            batches=known.batches + 1,
            uneven_batches=known.uneven_batches + int(lengths.min() < lengths.max() or len(lengths) == 1),
            positions=known.positions + stands_for * matrices[0].size,
            up_to_longest=known.up_to_longest + stands_for * len(lengths) * int(lengths.max()),
            tokens=known.tokens + stands_for * int(lengths.sum()),
            samples=known.samples + stands_for * len(lengths),
        )


def _tokens_and_masks(batch: Any) -> list[torch.Tensor]:
    """The first matrix of integers, and those of its shape, among which may be token ids and their mask.

    The list is empty if the batch has a larger input. Beside images or sound, text is little of the work, and such
    models often need texts of a fixed length.
    """
    with torch._C.DisableTorchFunctionSubclass():
        tensors = [one for one in islice(tensors_in(batch), MOST_TENSORS) if _can_be_read(one)]
        first = next((one for one in tensors if one.dim() == 2 and one.dtype in _TOKEN_TYPES), None)
        if first is None or any(one.is_floating_point() and one.numel() > first.numel() for one in tensors):
            return []
        alike = [one for one in tensors if _is_like(one, first)][:MOST_MATRICES]
        return [one.detach().as_subclass(torch.Tensor) for one in alike] if len(alike) > 1 else []


def _can_be_read(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and tensor.numel() > 0 and tensor.device.type in ("cpu", "cuda")


def _is_like(tensor: torch.Tensor, first: torch.Tensor) -> bool:
    return tensor.dtype in _MASK_TYPES and tensor.shape == first.shape and tensor.device == first.device


def _lengths(matrices: list[NDArray[Any]]) -> NDArray[Any] | None:
    """The number of real tokens in each row, or None if no mask says. A mask is known by its values, not its name."""
    masks = [one for one in matrices if ((one == 0) | (one == 1)).all()]
    # Labels are negative where the loss ignores them.
    tokens = next((one for one in matrices if one.dtype.kind == "i" and one.min() >= 0 and one.max() > 1), None)
    if tokens is None:
        return None
    fitting = [real.sum(axis=1) for real in _both_readings(masks) if _marks_padding(real, tokens)]
    # Token types that are all zero look like a mask that hides nothing, so take the mask that hides the most.
    return min(fitting, key=np.sum, default=None)


def _both_readings(masks: list[NDArray[Any]]) -> Iterator[NDArray[np.bool_]]:
    """Hugging Face marks the real tokens with ones, and `nn.Transformer` marks the padding."""
    for mask in masks:
        yield mask == 1
        yield mask == 0


def _marks_padding(real: NDArray[np.bool_], tokens: NDArray[Any]) -> bool:
    """Padding is one token, repeated at the same end of every row. A mask for the loss hides ordinary tokens."""
    on_the_right = real[:, 0].all() and (real[:, 1:] <= real[:, :-1]).all()
    on_the_left = real[:, -1].all() and (real[:, 1:] >= real[:, :-1]).all()
    if not (on_the_right or on_the_left):
        return False
    hidden = tokens[~real]
    return not len(hidden) or bool((hidden == hidden[0]).all())
