"""Sample inside DataLoader worker processes, touching neither the loader nor its dataset.

A forked worker starts its sampler from an after-fork hook. A spawned one starts it while it unpickles its
process's configuration. Each reports through a file in a temporary folder, and stops when that folder is gone.
"""

from __future__ import annotations

import json
import multiprocessing
import multiprocessing.util
import os
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from gpu_callbacks.model.places import Place
from gpu_callbacks.record.host.schedstat import RunQueue
from gpu_callbacks.record.stacks.frames import SAFE, stack_of
from gpu_callbacks.record.stacks.gil import PATIENT_INTERVAL_S, GilWait
from gpu_callbacks.record.stacks.places import StackReader
from gpu_callbacks.record.stacks.tally import Sighting, Tally, Total

REPORT_EVERY_S = 0.2
# Rarer than the training thread's samples, since those of all workers add up.
SHORTEST_PERIOD_S, LONGEST_PERIOD_S, PERIOD_PER_S = 0.01, 0.5, 1 / 50
FREQUENT_FOR_S = 1.0
ENOUGH_FETCHING_S = 0.05  # to give shares of
_FETCHING, _AWAITING_WORK = "torch.utils.data._utils.fetch", "multiprocessing.queues"


class Workers:
    """The training process's side."""

    def __init__(
        self, tally: Tally, stage: Callable[[], str], user_file: str | None, in_child: Callable[[], None]
    ) -> None:
        self._tally, self._stage, self._user_file, self._in_child = tally, stage, user_file, in_child
        self._started, self._owner = time.time(), os.getpid()
        self._folder: str | None = tempfile.mkdtemp(prefix="gpudiag-")
        self._offsets: dict[Path, int] = {}
        self._recent = [0.0, 0.0, 0.0]
        self._older: dict[int, tuple[float, ...]] = {}
        self._children_before = {child.pid for child in getattr(multiprocessing.process, "_children", set()).copy()}
        self.fetch_s = {"train": 0.0, "valid": 0.0}
        self.start_s: dict[str, deque[float]] = {stage: deque(maxlen=100) for stage in self.fetch_s}
        self.cpus: dict[str, set[int]] = {stage: set() for stage in self.fetch_s}
        self.latest: Place | None = None
        self._must_forget = False
        multiprocessing.util.register_after_fork(self, Workers._after_fork)
        self._config: dict[str, Any] = getattr(multiprocessing.current_process(), "_config", {})
        self._config[f"gpudiag-{id(self)}"] = self

    def _arguments(self) -> tuple[Any, ...] | None:
        if self._folder and _starting_worker():
            return self._folder, self._stage(), self._user_file, self._started, time.time()
        return None

    def _after_fork(self) -> None:
        with suppress(Exception):
            self._in_child()
            if arguments := self._arguments():
                start_in_worker(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        with suppress(Exception):
            if arguments := self._arguments():
                return start_in_worker, arguments
        return int, ()

    def adopt(self, pids: list[int]) -> None:
        """Workers older than the fit have no sampler, so they are measured from outside."""
        self._older = {pid: times for pid in pids if pid in self._children_before and (times := _from_outside(pid))}
        self.cpus["train"].update(*map(_allowed_cpus, self._older))

    def forget_samples(self) -> None:
        """Those so far, which the sampling thread may not have read yet."""
        self._must_forget = True

    def collect(self) -> tuple[float | None, float | None]:
        """The shares of recent fetching in which the training loader computed, and waited for a core."""
        for path in Path(self._folder).iterdir() if self._folder else ():
            self._read(path)
        if self._must_forget:
            self._must_forget, self.fetch_s = False, dict.fromkeys(self.fetch_s, 0.0)
            self._tally.forget("worker")
        for pid, before in self._older.items():
            self._older[pid] = now = _from_outside(pid) or before
            self._add([after - earlier for after, earlier in zip(now, before, strict=True)])
        wall, cpu, queued = self._recent
        if wall < ENOUGH_FETCHING_S:
            return None, None
        self._recent = [0.0, 0.0, 0.0]
        return min(100.0, 100 * cpu / wall), min(100 * queued / wall, 100.0)

    def _add(self, times: list[float]) -> None:
        self._recent = [total + more for total, more in zip(self._recent, times, strict=True)]

    def _read(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._offsets.get(path, 0))
            lines = [line for line in file if line.endswith(b"\n")]
        self._offsets[path] = self._offsets.get(path, 0) + sum(map(len, lines))
        for stage, times, places, start_s, cpus, last in map(json.loads, lines):
            self.cpus[stage].update(cpus)
            if start_s is not None:
                self.start_s[stage].append(start_s)
            if stage == "train":
                self._add(times)
            for place, seconds in places:
                self.latest = Place.from_json(place)
                self.fetch_s[stage] += seconds
                self._tally.add(Sighting(stage, "worker", self.latest), Total(seconds))
            if last:
                path.unlink()
                del self._offsets[path]

    def close(self) -> None:
        folder, self._folder = self._folder, None
        self._config.pop(f"gpudiag-{id(self)}", None)
        self._stage, self._in_child = str, lambda: None  # a worker's Process object may keep us, but not the model
        if folder and os.getpid() == self._owner:
            shutil.rmtree(folder, ignore_errors=True)


def _starting_worker() -> bool:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_globals.get("__name__") != "torch.utils.data.dataloader":
        frame = frame.f_back
    return frame is not None and frame.f_code.co_name == "__init__"


def _allowed_cpus(pid: int) -> list[int]:
    """A worker's affinity may differ from the training process's: some OpenMP runtimes confine each forked child."""
    if sys.platform == "linux":
        with suppress(ProcessLookupError):
            return list(os.sched_getaffinity(pid))
    return []


def _from_outside(pid: int) -> tuple[float, ...] | None:
    import psutil

    queue = RunQueue(str(pid))
    try:
        return time.perf_counter(), sum(psutil.Process(pid).cpu_times()[:2]), queue.seconds()
    except psutil.Error:
        return None
    finally:
        queue.close()


def start_in_worker(folder: str, stage: str, user_file: str | None, started: float, created: float) -> None:
    """`started` is the Unix time at which the fit began, and `created` that at which this worker did."""
    with suppress(Exception):
        sampler = _WorkerSampler(Path(folder, f"{os.getpid()}-{time.monotonic_ns()}"), stage, user_file, started)
        threading.Thread(target=sampler.run, args=(created,), name="gpudiag", daemon=True).start()


class _WorkerSampler:
    def __init__(self, path: Path, stage: str, user_file: str | None, started: float) -> None:
        self._path, self._folder, self._stage, self._started = path, str(path.parent), stage, started
        self._reader, self._thread = StackReader(user_file=user_file), threading.get_ident()
        self._times = [0.0, 0.0, 0.0]
        self._places: dict[Place, float] = {}
        self._gil, self._usual_interval = GilWait(time.perf_counter()), sys.getswitchinterval()
        self._start_s: float | None = None  # until it has been reported

    def run(self, created: float) -> None:
        queue = RunQueue("self")
        with suppress(Exception):  # the folder is gone when the fit is over
            while not getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None):
                time.sleep(SHORTEST_PERIOD_S)
            multiprocessing.util.Finalize(None, self._report_last, exitpriority=0)
            sys.setswitchinterval(PATIENT_INTERVAL_S)
            while not self._is_in(_FETCHING, _AWAITING_WORK):
                time.sleep(SHORTEST_PERIOD_S)
            self._start_s = time.time() - created
            self._sample(queue)
        sys.setswitchinterval(self._usual_interval)
        queue.close()

    def _is_in(self, *modules: str) -> bool:
        return not SAFE or any(scope.get("__name__") in modules for _, _, scope in stack_of(self._thread))

    def _sample(self, queue: RunQueue) -> None:
        def clocks() -> tuple[float, float, float]:
            return time.perf_counter(), time.process_time() - time.thread_time(), queue.seconds()

        jitter, before, was_fetching = random.Random(), clocks(), True
        reported = before[0]
        while True:
            period_s = (time.time() - self._started - FREQUENT_FOR_S) * PERIOD_PER_S
            period_s = min(LONGEST_PERIOD_S, max(SHORTEST_PERIOD_S, period_s))
            self._sleep(period_s * jitter.uniform(0.5, 1.5))
            stack = stack_of(self._thread)
            fetching = any(scope.get("__name__") == _FETCHING for _, _, scope in stack)
            now = clocks() if fetching else (time.perf_counter(), 0.0, 0.0)
            if fetching:
                place = self._reader.read(stack)
                self._places[place] = self._places.get(place, 0) + now[0] - before[0]
            if fetching and was_fetching:
                self._times = [total + end - start for total, end, start in zip(self._times, now, before, strict=True)]
            before, was_fetching = now, fetching
            if now[0] - reported > REPORT_EVERY_S:
                reported = now[0]
                self._report(last=False)

    def _sleep(self, seconds: float) -> None:
        """A low switch interval slows the worker's other threads, so it is kept for just before the sample."""
        now = time.perf_counter()
        due = now + seconds
        while now < due:
            rests = self._gil.can_rest(due - now)
            wake_at = due - self._gil.lead_s if rests else due
            sys.setswitchinterval(self._usual_interval if rests or self._gil.others_compute else self._gil.interval_s)
            time.sleep(wake_at - now)
            now = time.perf_counter()
            self._gil.note(now, now - wake_at if now >= due else 0.0, seconds)

    def _report(self, last: bool) -> None:
        times, places, self._times, self._places = self._times, self._places, [0.0, 0.0, 0.0], {}
        start_s, self._start_s = self._start_s, None
        if places or start_s or last or not os.path.exists(self._folder):
            line = json.dumps([self._stage, times, list(places.items()), start_s, _allowed_cpus(os.getpid()), last])
            with self._path.open("a") as file:
                file.write(line + "\n")

    def _report_last(self) -> None:
        with suppress(Exception):
            self._report(last=True)
