"""What the training process did at each moment of a trace."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from gpu_callbacks.model.facts import Operation
from gpu_callbacks.model.tables import Floats
from gpu_callbacks.readers.traces.card import SYNCHRONISES, Card
from gpu_callbacks.readers.traces.events import Events, Kind
from gpu_callbacks.readers.traces.spans import NEVER, Spans

PAUSE_S = 500e-6  # eager PyTorch takes 16 to 170 µs from one launch to the next, so a longer pause is other work
RELEASE_S_PER_MIB = 500e-6  # unmapping a batch that came from a worker took 140 and 290 µs a MiB on two real machines
LONE_FACTOR = 5  # a pause that is this many times as long as any other is not part of the loop's rhythm
APART_S = 1e-9  # keeps an operator apart from one that begins in the same tick in which it ends
_MARKER, _FETCH, _UPDATE = r"ProfilerStep#\d", r"enumerate\(DataLoader\)", r"Optimizer\.step#"
_BACKWARD = r"autograd::engine::evaluate_function|torch::autograd::|\w+Backward\d*$"
_COMPILING = r".*(\(dynamo_timed\)|compile_inner|entire_frame_compile)"
_BLOCKING_COPY_CALLS = r"(cuda|hip)Memcpy(WithStream|DtoH|HtoD)?$"


class Host:
    """The training thread, with the threads that launch work for it, such as autograd's."""

    def __init__(self, events: Events, card: Card) -> None:
        self._card = card
        self._annotations, operators = events.of_kind(Kind.ANNOTATION), events.of_kind(Kind.OPERATOR)
        self._backward = operators.named(_BACKWARD)
        signs = (*map(self._annotations.named, (_MARKER, _UPDATE, _FETCH)), operators[~operators.match(_BACKWARD)])
        self.thread = next((sign.busiest_thread() for sign in signs if len(sign)), -1)
        training_threads = np.append(np.unique(self._backward.threads), self.thread)
        self._operators = operators.on(np.union1d(training_threads, card.launches.threads))
        # A thread that launches work and has no operators may be a training thread under another number.
        renumbered = np.setdiff1d(card.launches.threads, operators.threads)
        self._calls = events.of_kind(Kind.CUDA_CALL).on(np.append(training_threads, renumbered))
        on_tensors = operators.on(training_threads).named("aten::")
        self._tensor_operators = Spans.of(on_tensors.begins, on_tensors.ends - APART_S)
        self._own_annotations = own = self._annotations.on(self.thread)
        self.markers, self.updates, self._fetches = own.named(_MARKER), own.named(_UPDATE), own.named(_FETCH)
        self.waits_for_workers = self._fetches.named(".*MultiProcessing").spans()
        self.fetches, self.backward = self._fetches.spans(), self._backward.spans()

    @property
    def is_recorded(self) -> bool:
        return len(self._operators) + len(self._annotations) > 0

    @cached_property
    def in_pytorch(self) -> Spans:
        optimising = self._own_annotations.named(r"Optimizer\.").spans()
        return self._operators.spans() | self._calls.spans() | self.fetches | optimising

    @cached_property
    def work_begins(self) -> Floats:
        """When each operator and launch of the model's began."""
        begins = np.sort(np.append(self._operators.begins, self._card.launches.begins))
        return begins[~(self.fetches | self.uploading).covers(begins)]

    @cached_property
    def uploading(self) -> Spans:
        return self._around(self._card.calls_of(self._card.uploads))

    def operations(self, steps: Spans) -> dict[Operation, Spans]:
        """Where several cover a moment, the first counts. What none covers is launching."""
        blocking = self._waits.spans() | self.uploading.longer_than(PAUSE_S)
        pauses = (steps - self.in_pytorch).longer_than(PAUSE_S)
        return {
            "profiler": self._last_wait,
            "compile": self._own_annotations.named(_COMPILING).spans() | self._operators.named(_COMPILING).spans(),
            "blocking copy": self.uploading.holding((blocking & self.uploading).begins),
            "copy": self.uploading,
            "read-back": self._around(self._waits.named("(?!.*(Device|Ctx)Synchronize)")),
            "synchronize": self._waits.spans(),
            "workers": self.waits_for_workers,
            "fetch": self.fetches,
            "full queue": self._card.blocked_launches & self._calls.spans(),
            "free": self._emptying_the_cache(steps),
            "allocate": self._calls.named("(cuda|hip)(Malloc|Free)$").spans(),
            "cpu operator": self._on_the_cpu(),
            "collective": self._annotations.named("gloo:").spans() & pauses,
            "batch release": self._releasing_batches(pauses),
            "lone pause": _far_longer_than_the_rest(pauses),
            "pause": pauses,
        }

    @cached_property
    def _waits(self) -> Events:
        """The calls that return only once the GPU has caught up."""
        card = self._card
        to_pageable = card.calls_of(card.downloads.named(".*Pageable")).spans().covers(self._calls.middles())
        return self._calls[self._calls.match(f"{SYNCHRONISES}|{_BLOCKING_COPY_CALLS}") | to_pageable]

    @property
    def _last_wait(self) -> Spans:
        """The profiler itself waits for the GPU before it stops."""
        last = self._calls.named("(cuda|hip)DeviceSynchronize")
        last = last[last.begins >= self._card.launches.ends.max(initial=0)]
        return Spans.of(last.begins[-1:], last.ends[-1:])

    def _around(self, calls: Events) -> Spans:
        """The training threads' calls among these, with the operators that made them."""
        calls = calls.on(np.unique(self._calls.threads))
        return self._tensor_operators.holding(calls.middles()) | calls.spans()

    def _on_the_cpu(self) -> Spans:
        """Long work within operators that never call CUDA. One that is made of many short ones does not count."""
        if not len(self._card.launches):
            return NEVER
        without_cuda = self._tensor_operators - self._tensor_operators.holding(self._calls.middles())
        changes = np.unique(np.append(self._operators.begins, self._operators.ends))
        is_long = np.diff(changes) > PAUSE_S
        return without_cuda & Spans.of(changes[:-1][is_long], changes[1:][is_long])

    def _emptying_the_cache(self, steps: Spans) -> Spans:
        """PyTorch frees memory between operators only when it is told to, unless it caches none at all."""
        frees = self._calls.named("(cuda|hip)Free$").spans() & steps
        between_operators = frees - self._operators.spans()
        return between_operators if between_operators.seconds > frees.seconds / 2 else NEVER

    def _releasing_batches(self, pauses: Spans) -> Spans:
        """Taking a batch from a worker drops the one before, which is no work of the user's."""
        batch_mib = self._card.uploads.mib().sum() / max(1, len(self.waits_for_workers))
        after_a_fetch = pauses.holding(self.waits_for_workers.ends)
        return after_a_fetch - after_a_fetch.longer_than(RELEASE_S_PER_MIB * batch_mib)


def _far_longer_than_the_rest(pauses: Spans) -> Spans:
    lengths = np.sort(pauses.ends - pauses.begins)
    return pauses.longer_than(LONE_FACTOR * lengths[-2]) if len(lengths) > 1 else pauses
