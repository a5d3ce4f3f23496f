"""Bring every rank's record to rank 0 through the process group's store: a collective would hang on a dead rank."""

from __future__ import annotations

import itertools
import os
import pickle
import time
import zlib
from contextlib import suppress
from typing import Any

import torch.distributed as dist

from gpu_callbacks.model.facts import Fit
from gpu_callbacks.record.background import Call
from gpu_callbacks.record.recording import Recording

PATIENCE_S = 15.0  # for the other ranks' records: ranks end a fit together, unless one is still saving or has died
PATIENCE_AFTER_FAILURE_S = 2.0  # the others are then probably stuck in a collective, and the user waits for the error
REPORT_PATIENCE_S = 2 * PATIENCE_AFTER_FAILURE_S  # rank 0 first waits for the records, and then saves and reports
POLL_EVERY_S = 0.02  # too short to notice at the end of a fit, and long enough to spare the store
LINGER_S = 0.2  # the store may end with rank 0, which therefore gives the others this long to read its last message
STEPS_OF_ALL_RANKS = 1_000_000  # 145 MB on rank 0. A rank with more than its share sends only its latest steps
PIECE_BYTES = 2**22  # a store refuses values above 8 MiB
_fits = itertools.count()


class Exchange:
    def __init__(self, store: Any, fit: Fit, prefix: str) -> None:
        self._store, self._fit, self._prefix = store, fit, prefix

    @classmethod
    def join(cls, fit: Fit, local_ranks: int | None) -> Exchange | None:
        """Fills in the fit's rank. None outside a distributed fit."""
        if not (dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1):
            return None
        fit.rank, fit.world_size = dist.get_rank(), dist.get_world_size()
        fit.local_ranks = local_ranks or _local_ranks(fit.world_size)
        fit.own_cores = _has_own_cores(fit)
        exchange = cls(dist.distributed_c10d._get_default_store(), fit, f"gpudiag/{next(_fits)}")
        Call(exchange.announce).result(PATIENCE_AFTER_FAILURE_S)
        return exchange

    def announce(self) -> None:
        self._store.set(f"{self._prefix}/{self._fit.rank}/joined", "")

    def finish(self, recording: Recording, failed: bool) -> None:
        patience = PATIENCE_AFTER_FAILURE_S if failed else PATIENCE_S
        call = Call(lambda: self._send(recording) if self._fit.rank else self._gather(recording, patience))
        call.done(2 * patience)  # as long again for the transfer itself
        try:
            call.result()
        except RuntimeError as error:  # the process that held the store has ended, which is no fault of ours
            self._fit.faults["ranks"] = f"the ranks could not exchange their records: {str(error).splitlines()[0]}"

    def leave_after_failure(self) -> None:
        """A launcher ends every rank once one has gone, so the others let rank 0 save and report first."""

        def leave() -> None:
            key, deadline = f"{self._prefix}/reported", time.monotonic() + REPORT_PATIENCE_S
            if self._fit.rank == 0:
                self._store.set(key, "")
                time.sleep(LINGER_S)
            while not self._store.check([key]) and time.monotonic() < deadline:
                time.sleep(POLL_EVERY_S)

        with suppress(RuntimeError):  # from Lightning's handler of the launcher's signal, once another rank has left
            Call(leave).done(REPORT_PATIENCE_S)

    def _send(self, recording: Recording) -> None:
        key = f"{self._prefix}/{self._fit.rank}"
        latest = recording.latest(STEPS_OF_ALL_RANKS // self._fit.world_size)
        payload = zlib.compress(pickle.dumps(latest), zlib.Z_BEST_SPEED)
        starts = range(0, len(payload), PIECE_BYTES)
        for piece, start in enumerate(starts):
            self._store.set(f"{key}/{piece}", payload[start : start + PIECE_BYTES])
        self._store.set(f"{key}/pieces", str(len(starts)))
        self._store.check([f"{key}/pieces"])  # a round trip, so that exit cannot lose what was sent

    def _gather(self, recording: Recording, patience: float) -> None:
        keys = [f"{self._prefix}/{rank}" for rank in range(1, self._fit.world_size)]
        awaited = {key for key in keys if self._store.check([f"{key}/joined"])}  # the rest have no callback
        deadline, found = time.monotonic() + patience, []
        while True:
            for key in [key for key in awaited if self._store.check([f"{key}/pieces"])]:
                awaited.remove(key)
                found.append(self._take(key))
                recording.other_ranks = sorted(found, key=lambda other: other.fit.rank)
            if not awaited or time.monotonic() > deadline:
                return
            time.sleep(POLL_EVERY_S)

    def _take(self, key: str) -> Recording:
        pieces = [f"{key}/{piece}" for piece in range(int(self._store.get(f"{key}/pieces")))]
        other: Recording = pickle.loads(zlib.decompress(b"".join(map(self._store.get, pieces))))
        other.fit.fit, other.fit.callback = self._fit.fit, self._fit.callback
        for piece in pieces:
            self._store.delete_key(piece)
        return other


def _has_own_cores(fit: Fit) -> bool:
    """srun binds each of its tasks to cores of its own, but the ranks of one torchrun share their task's."""
    is_a_task = "TORCHELASTIC_RUN_ID" not in os.environ and os.environ.get("SLURM_NTASKS") == str(fit.world_size)
    return is_a_task and os.environ.get("SLURM_CPUS_PER_TASK") == f"{fit.machine.cores or 0:g}"


def _local_ranks(world_size: int) -> int:
    """From the variables of torchrun, DeepSpeed, Slurm or Open MPI. Without one, all ranks are taken to be here."""
    names = ("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), world_size)
