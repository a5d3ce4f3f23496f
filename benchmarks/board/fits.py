"""Run each fit in a fresh fork of this process, which imports the frameworks once and never starts CUDA."""

import contextlib
import gc
import json
import logging
import os
import random
import shutil
import signal
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import torch

import gpu_callbacks
from board.job import Job, Setup

TIMEOUT_S = 90


@dataclass(frozen=True)
class Outcome:
    folder: Path  # the run folder
    wall_s: float | None = None
    error: str | None = None
    slow_lines: dict | None = None  # by cause, as the job's file was then


@dataclass(frozen=True)
class Fits:
    """The fits of one job, each in a folder that is named for what was applied. None is run twice."""

    job: Job
    out: Path
    shared: Path | None = None  # None: only look saved fits up

    def forget(self):
        shutil.rmtree(self.out / self.job.path, ignore_errors=True)

    def outcome(self, change=None, cures=()):
        change, cures = dict(sorted((change or {}).items())), tuple(sorted(set(cures)))
        label = "+".join([*(f"{name}={value}" for name, value in change.items()), *cures]) or "as-written"
        folder = self.out / self.job.path / label
        if self.shared and not (folder / "outcome.json").exists():
            self._run(folder, change, cures)
        if not (folder / "outcome.json").exists():
            return None
        return Outcome(folder / "run", **json.loads((folder / "outcome.json").read_text()))

    def _run(self, folder, change, cures):
        _import_frameworks()
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        with tempfile.TemporaryDirectory() as scratch:
            if not (pid := os.fork()):
                _fit_and_exit(self.job, Setup(Path(scratch), self.shared, change, cures), folder)
            try:
                _, status = os.waitpid(pid, 0)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)  # and its loader workers
        if not (folder / "outcome.json").exists():
            error = f"it ended with status {os.waitstatus_to_exitcode(status)}"
            (folder / "outcome.json").write_text(json.dumps({"error": error}))


@cache
def _import_frameworks():
    with mock.patch("torch.cuda.is_available", lambda: False):  # importing fastai would start CUDA
        for name in ("fastai.vision.all", "lightning.pytorch", "pytorch_lightning", "torch._dynamo"):
            __import__(name)
    __import__("gpu_callbacks.live.monitor")
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # set by importing Lightning
    for name in ("lightning.pytorch", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    gc.freeze()  # in a fork, a full collection copies the whole heap, and would strike one fit of a pair at random


def _fit_and_exit(job, setup, folder):
    try:
        os.setsid()
        signal.alarm(TIMEOUT_S)
        output = os.open(folder / "output.txt", os.O_WRONLY | os.O_CREAT)
        os.dup2(output, 1)
        os.dup2(output, 2)
        os.chdir(setup.folder)
        try:
            outcome = _fit(job, setup, folder / "run")
        except Exception as error:
            os.write(output, traceback.format_exc().encode())
            outcome = {"error": f"{type(error).__name__}: {str(error).strip().splitlines()[-1:]}"}
        (folder / "outcome.json").write_text(json.dumps(outcome))
    finally:
        os._exit(0)


def _fit(job, setup, folder):
    warnings.simplefilter("ignore")
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(0)
    fit, diag = job.build(setup), gpu_callbacks.GPUDiag(verbose=False)
    torch.cuda.synchronize()
    fit(diag)
    ended = time.perf_counter()
    torch.cuda.synchronize()  # a loop that never waits may end with many steps still queued
    queued_s = time.perf_counter() - ended
    diag.save(folder)
    return {"wall_s": diag.report.wall_s + queued_s, "slow_lines": {cause.name: cause.lines for cause in job.causes}}
