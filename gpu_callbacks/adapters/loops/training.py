"""What the backward passes and optimiser steps of a loop show about its model, where `track` has not named one."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterable
from math import inf
from time import perf_counter
from typing import Any

from gpu_callbacks.adapters.loops.passes import LoaderPass, Passes

SEARCH_EVERY_S = 10.0  # a search for the model reads the whole heap, which can take a tenth of a second


class Training:
    def __init__(self, passes: Passes) -> None:
        self._passes = passes
        self.backwards = 0  # backward passes so far
        self.calls_backward = False  # False while gradients come only from torch.autograd.grad or torch.func
        self.has_optimizer = False
        self.validation_loaders: weakref.WeakSet[Any] = weakref.WeakSet()  # their latest pass did not train
        self._backwards_when_updated = 0
        self._training_flag = True  # `model.training` at a backward pass: some loops train in eval mode
        self._searched_at = -inf
        self._leading_optimizer: int | None = None  # its id
        self._stepped_since_leader: set[int] = set()

    def note_signs_of_stage(self, asked: LoaderPass) -> None:
        model = self._passes.model()
        asked.with_gradients = sys.modules["torch"].is_grad_enabled()
        asked.looks_like_training = (
            asked.with_gradients
            and (model is None or model.training == self._training_flag)
            and asked.loader not in self.validation_loaders
        )

    def gave_since_backward(self, one: LoaderPass) -> bool:
        return one.has_given and one.backwards_when_asked == self.backwards

    def is_a_new_update(self) -> bool:
        """False for a second optimiser step on the same gradients, as by one optimiser within another."""
        is_new, self._backwards_when_updated = self.backwards != self._backwards_when_updated, self.backwards
        return is_new

    def is_leading(self, optimizer: Any) -> bool:
        """Of several optimisers, as in a GAN, only the first ends a step, until another steps twice without it."""
        if self._leading_optimizer not in (None, id(optimizer)) and id(optimizer) not in self._stepped_since_leader:
            self._stepped_since_leader.add(id(optimizer))
            return False
        self._leading_optimizer, self._stepped_since_leader = id(optimizer), set()
        return True

    def find_model(self, tensors: Iterable[Any], may_have_changed: bool = False) -> None:
        """`tensors` are the losses or the weights. The first call also starts the fit on their device."""
        from gpu_callbacks.record.discovery import discover

        passes, monitor = self._passes, self._passes.monitor
        if (may_have_changed or passes.model() is None) and perf_counter() - self._searched_at > SEARCH_EVERY_S:
            found, self._searched_at = discover(tensors, search_heap=not monitor.fit.light), perf_counter()
            self.has_optimizer |= found.has_optimizer
            if found.model is not None:
                passes.model = weakref.ref(found.model)
            if not monitor.has_started:
                monitor.start(found.device)
        if (model := passes.model()) is not None:
            self._training_flag = model.training
