"""Find the passes and steps of a loop that tracks nothing, from its loaders, backward passes and optimisers.

Every pass counts as validation until a backward pass shows that it trains. Where no loader feeds the training, a step
runs from one update of the weights to the next.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from math import inf
from time import perf_counter
from typing import TYPE_CHECKING, Any

from gpu_callbacks.adapters.base import STEPS, guarded
from gpu_callbacks.adapters.loops.passes import Iteration, PassAdapter, Watcher, loaders_of
from gpu_callbacks.adapters.loops.updates import Updates
from gpu_callbacks.adapters.tracked import stand_in

if TYPE_CHECKING:
    from gpu_callbacks.live.monitor import Monitor

MOST_UPDATES_A_BATCH = 32  # beyond these, the loop has stopped using its loader
MOST_BATCHES_AHEAD = 4  # that a prefetcher takes before it gives the first
SEARCH_EVERY_S = 10.0  # for the model, since a search reads the whole heap


class FinderAdapter(PassAdapter):
    """A subclass says when there is a fit."""

    def _forget_fit(self) -> None:
        super()._forget_fit()
        self._backwards = self._backwards_when_updated = 0  # backward passes so far, and at the latest update
        self._calls_backward = self._has_optimizer = False
        self._updates, self._updates_of_batch = Updates(), 0
        self._without_loader = False  # steps run from update to update
        self._batches_ahead = 0  # that a prefetcher has taken, and the loop has yet to train on
        self._let_go: list[Iteration] = []  # dropped, with a batch that may still be trained on
        self._validating: weakref.WeakSet[Any] = weakref.WeakSet()  # loaders whose latest pass did not train
        self._searched_at = -inf
        self._model_trains_in = True  # its `training` flag at a backward pass: some loops train in eval mode
        self.starting_stage = "train"  # the likely one, of the loader whose workers are being started

    def fit(self) -> Monitor | None:
        """The running fit, which is begun if there is none."""
        raise NotImplementedError

    def is_on_training_thread(self) -> bool:
        raise NotImplementedError

    # Loaders

    def iterate(self, loader: Any, make_iterator: Callable[[], Any]) -> Any:
        if not self.hears():
            return make_iterator()
        watcher = Watcher(self, Iteration(loader, None, "valid"))
        return stand_in(watcher.start(make_iterator), watcher)

    @guarded(STEPS)
    def starting(self, iteration: Iteration) -> None:
        if self.fit():
            self._loader_is_called(iteration)
            self.starting_stage = "train" if iteration.looks_like_training else "valid"
            super().starting(iteration)

    @guarded(STEPS)
    def asked(self, iteration: Iteration) -> None:
        if self.fit():
            if self._let_go or iteration.stage == "valid" or iteration not in self._open:
                self._loader_is_called(iteration)
            super().asked(iteration)
            iteration.batches += 1
            iteration.backwards_when_given, self._updates_of_batch = self._backwards, 0

    def _loader_is_called(self, iteration: Iteration) -> None:
        self._close_those_let_go()
        self.leave_steps_without_loader()
        model = self._model()
        iteration.with_gradients = sys.modules["torch"].is_grad_enabled()
        iteration.looks_like_training = (
            iteration.with_gradients
            and (model is None or model.training == self._model_trains_in)
            and iteration.loader not in self._validating
        )
        if iteration not in self._open:
            feeds_this_step = iteration.looks_like_training and self._step_awaits_backward()
            iteration.stage = "train" if feeds_this_step else "valid"

    def _step_awaits_backward(self) -> bool:
        return any(one.stage == "train" and self._gave_lately(one) for one in self._in_step)

    def _gave_lately(self, iteration: Iteration) -> bool:
        """Since the latest backward pass."""
        return iteration.has_given and iteration.backwards_when_given == self._backwards

    @guarded(STEPS)
    def opened(self, iteration: Iteration) -> Monitor | None:
        if monitor := self.monitor:
            loaders = loaders_of(self._open_beside_partners(iteration))
            in_doubt = iteration.stage == "valid"
            monitor.pass_began(iteration.stage, max(self._epoch, 0), loaders, self._model(), in_doubt)
        return monitor

    @guarded(STEPS)
    def closed(self, iteration: Iteration) -> None:
        if iteration not in self._open or not self.is_on_training_thread():
            return
        is_unused = iteration in self._in_step and self._gave_lately(iteration) and not iteration.exhausted
        if is_unused and iteration.with_gradients:  # as in next(iter(loader))
            self._let_go.append(iteration)
            return
        if iteration.stage == "valid" and self._backwards and iteration.batches > 1:
            self._validating.add(iteration.loader)
        super().closed(iteration)

    def _close_those_let_go(self) -> None:
        while self._let_go:
            super().closed(self._let_go.pop())

    def _close_all(self) -> None:
        self._let_go = []
        for iteration in self._open.copy():
            super().closed(iteration)

    # Training

    def is_training(self, tensors: Iterable[Any]) -> None:
        """`tensors` are the losses or the weights."""
        if not (monitor := self.fit()):
            return
        if trained_on := [one for one in self._open if self._has_been_trained_on(one)]:
            self._turn_to_training(monitor, trained_on, tensors)
        elif not (self._without_loader or any(one.stage == "train" and one.has_given for one in self._open)):
            self._train_without_loader(monitor, tensors)
        self._backwards += 1

    def _has_been_trained_on(self, iteration: Iteration) -> bool:
        """A backward pass may also follow validation, with a batch that was fetched before it."""
        if iteration.stage == "train" or not self._gave_lately(iteration):
            return False
        could_be_in_use = iteration in self._in_step and (iteration.with_gradients or iteration.batches == 1)
        return iteration.looks_like_training or could_be_in_use

    def _turn_to_training(self, monitor: Monitor, trained_on: list[Iteration], tensors: Iterable[Any]) -> None:
        latest = trained_on[-1]
        self._find_model(monitor, tensors, is_surprising=not latest.looks_like_training)
        going_on = [one for one in self._open if one.stage == "train" and self._gave_lately(one)]
        if not going_on:
            self._epoch += 1
        for iteration in trained_on:
            iteration.stage = "train"
            self._validating.discard(iteration.loader)
        self._open = [*going_on, *trained_on]
        self._batches_ahead = latest.batches - 1 if latest.batches <= MOST_BATCHES_AHEAD + 1 else 0
        feeding = [one for one in self._open if one in self._in_step] or trained_on
        monitor.pass_trains(self._epoch, loaders_of(feeding), self._model())

    def _train_without_loader(self, monitor: Monitor, tensors: Iterable[Any]) -> None:
        if self._batches_ahead:  # a prefetcher's last batches, which have had their steps
            self._batches_ahead -= 1
            return
        self._close_all()
        self._find_model(monitor, tensors)
        self._epoch, self._without_loader = self._epoch + 1, True
        monitor.pass_began("train", self._epoch, None, self._model())
        monitor.step_began(None, "train")

    def _find_model(self, monitor: Monitor, tensors: Iterable[Any], is_surprising: bool = False) -> None:
        """A surprise may mean that the loop has gone on to another model."""
        from gpu_callbacks.record.discovery import discover

        if (is_surprising or self._model() is None) and perf_counter() - self._searched_at > SEARCH_EVERY_S:
            trained, self._searched_at = discover(tensors, search_heap=not self.settings.light), perf_counter()
            self._has_optimizer |= trained.has_optimizer
            if trained.model is not None:
                self._model = weakref.ref(trained.model)
            if not monitor.has_started:
                monitor.start(trained.device)
        if (model := self._model()) is not None:
            self._model_trains_in = model.training

    @guarded(STEPS)
    def backward_began(self, losses: Any) -> None:
        if self.hears():
            self.is_training(losses)
            self._calls_backward = True

    @guarded(STEPS)
    def backward_ended(self) -> None:
        if not self._has_optimizer and self.hears():
            self._weights_updated(None)

    @guarded(STEPS)
    def optimizer_stepped(self, optimizer: Any) -> None:
        if self.hears():
            if not self._calls_backward:  # its gradients come from torch.autograd.grad or torch.func
                self.is_training(weight for group in optimizer.param_groups for weight in group["params"])
            self._has_optimizer = True
            self._weights_updated(optimizer)

    def _weights_updated(self, optimizer: Any) -> None:
        is_a_repeat = self._backwards == self._backwards_when_updated  # as by an optimiser within another
        if is_a_repeat or not (monitor := self.monitor):
            return
        self._backwards_when_updated = self._backwards
        if self._without_loader:
            if self._updates.ends_a_step(optimizer):
                monitor.step_ended("train")
                monitor.step_began(None, "train")
            return
        self._close_those_let_go()
        self._updates_of_batch += 1
        if self._updates_of_batch > MOST_UPDATES_A_BATCH:
            self._close_all()

    def leave_steps_without_loader(self) -> None:
        """The step that began with the latest update never came."""
        if self._without_loader and (monitor := self.monitor):
            if monitor.timer.counts["train"]:
                monitor.step_put_off()
            monitor.pass_ended("train")
        self._without_loader = False
