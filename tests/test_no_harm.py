"""Whatever goes wrong, training is as it would have been without us."""

import contextlib
import errno
import io
import logging
import multiprocessing
import random
import shutil
import signal
import sys
import threading
import warnings

import numpy as np
import pytest
import torch
from fits import EVERY_FRAMEWORK, Points, fit, learner, needs, quiet
from helpers import unchecked

import gpu_callbacks
from gpu_callbacks.analysis.rule import RULES
from gpu_callbacks.live import autosave
from gpu_callbacks.record import recording
from gpu_callbacks.record.clock.steps import StepTimer


def process_state():
    threads = [thread.name for thread in threading.enumerate() if thread.name.startswith("gpudiag")]
    config = multiprocessing.current_process()._config
    return threads, sys.getswitchinterval(), sorted(config), multiprocessing.active_children()


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
@pytest.mark.parametrize("error", [ValueError("mine"), KeyboardInterrupt()])
def test_an_exception_is_unchanged_and_nothing_is_left(framework, error, tmp_path):
    before, interrupt, diag = process_state(), signal.getsignal(signal.SIGINT), quiet()
    with pytest.raises((type(error), SystemExit)) as caught:
        try:
            fit(framework, tmp_path, diag, Points(fails_at=(48, error)))
            raise error  # older Lightning swallows Ctrl-C
        finally:
            signal.signal(signal.SIGINT, interrupt)
    assert error in (caught.value, caught.value.__context__)  # Lightning exits on Ctrl-C
    assert (diag.report.steps, diag.report.ended_by) == (6, type(error).__name__)
    assert process_state() == before


@needs("fastai")
def test_a_learners_own_callback_sees_an_exception_too(tmp_path):
    learn = learner(tmp_path, Points(fails_at=(48, ValueError("mine"))), cbs=(diag := quiet()))
    before = process_state()
    with pytest.raises(ValueError, match=r"^mine$"):
        learn.fit(1)
    assert (diag.report.steps, process_state()) == (6, before)
    assert not [name for name, value in vars(learn).items() if type(value).__name__ == "Patch"]


class RandomLength:
    """Asking for a length may draw random numbers, as a sampler does that builds its buckets to count them."""

    def __len__(self):
        return 64 + int(random.random())


class BucketSampler(RandomLength, torch.utils.data.SequentialSampler):
    pass


class ResampledPoints(RandomLength, Points):
    pass


@pytest.mark.parametrize("framework", [*EVERY_FRAMEWORK, "untracked"])
@pytest.mark.parametrize("owner", ["sampler", "dataset"])
def test_no_length_is_asked_of_the_users_sampler_or_dataset(framework, owner, tmp_path):
    def random_state_after(diag):
        random.seed(1)
        data = ResampledPoints() if owner == "dataset" else Points()
        settings = {"sampler": BucketSampler(data)} if owner == "sampler" else {}
        if framework == "untracked":
            with diag or torch.enable_grad():
                fit("loop", tmp_path, None, data, **settings)
        elif framework == "fastai" and owner == "sampler":  # its loader is its own sampler
            learn = learner(tmp_path)
            loader = learn.dls.train
            loader.__class__ = type("Buckets", (RandomLength, type(loader)), {})
            learn.fit(1, cbs=diag)
        else:
            fit(framework, tmp_path, diag, data, **settings)
        return random.getstate()

    assert random_state_after(diag := quiet()) == random_state_after(None) and diag.report.steps


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
@pytest.mark.parametrize("method", [None, "fork", "spawn"])
def test_weights_and_random_state_are_bit_identical(framework, method, tmp_path, monkeypatch):
    def outcome(diag):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(1)
        if "lightning" in framework:
            monkeypatch.setenv("PL_GLOBAL_SEED", "1")  # so that both are restored
            monkeypatch.setenv("PL_SEED_WORKERS", "1")
            sys.modules[framework].seed_everything(1, workers=True)
        # A worker draws the same numbers however it was started, and a forked one starts far sooner.
        context = method if diag else "fork"
        workers = {"num_workers": 1 if method == "spawn" else 2, "multiprocessing_context": context} if method else {}
        net = fit(framework, tmp_path, diag, epochs=1 if method == "spawn" else 2, shuffle=True, **workers)
        weights = [tensor.numpy().tobytes() for tensor in net.state_dict().values()]
        return weights, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    assert outcome(quiet(out=tmp_path / "run")) == outcome(None)


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
@pytest.mark.parametrize(
    "target",
    [
        "record.clock.steps.StepTimer.step_began",
        "record.clock.steps.StepTimer.fetch_paused",
        "record.instruments.Instruments.begin_pass",
        "record.instruments.Instruments._sample",
        "record.stacks.training.StackSampler.tick",
        "record.stacks.workers.WorkerSamplers.collect",
        "live.monitor.probe_cuda",
        "live.monitor.describe_machine",
    ],
)
def test_a_failing_part_is_told_once_and_training_finishes(framework, target, tmp_path, monkeypatch, faults):
    monkeypatch.setattr(f"gpu_callbacks.{target}", lambda *_, **__: 1 / 0)
    net = fit(framework, tmp_path, diag := quiet())
    assert net[1].num_batches_tracked >= 16
    assert len(faults()) == 1 and "ZeroDivisionError" in faults()[0]
    assert any("ZeroDivisionError" in one.reason for one in diag.report.not_checked)
    assert process_state()[0] == []


@pytest.mark.parametrize(
    "target", ["live.monitor.Instruments", "render.report.report_on", "record.instruments.Instruments.facts"]
)
def test_training_finishes_when_there_can_be_no_report(target, tmp_path, monkeypatch, faults):
    monkeypatch.setattr(f"gpu_callbacks.{target}", lambda *_, **__: 1 / 0)
    assert fit("loop", tmp_path, quiet())[1].num_batches_tracked >= 16
    assert len(faults()) == 1 and process_state()[0] == []


@pytest.mark.parametrize("framework", EVERY_FRAMEWORK)
def test_a_signal_handlers_error_reaches_the_program_from_within_our_hook(framework, tmp_path, monkeypatch):
    def time_is_up(*_):
        raise TimeoutError("mine")

    def interrupted(timer, *arguments, began=StepTimer.step_began):
        if timer.counts["train"] == 3:
            signal.raise_signal(signal.SIGTERM)
        began(timer, *arguments)

    monkeypatch.setattr(StepTimer, "step_began", interrupted)
    before = signal.signal(signal.SIGTERM, time_is_up)
    try:
        with pytest.raises(TimeoutError, match="mine"):
            fit(framework, tmp_path, quiet())
    finally:
        signal.signal(signal.SIGTERM, before)


def test_a_failing_rule_costs_only_its_own_finding(tmp_path, monkeypatch, faults):
    monkeypatch.setitem(RULES, lambda fit: 1 / 0, ("gpu.throttled",))
    fit("loop", tmp_path, diag := quiet(on_cpu="warn"))
    assert diag.report.verdict.startswith("cpu.") and "ZeroDivisionError" in unchecked(diag.report)["gpu.throttled"]
    assert len(faults()) == 1


def test_streams_that_fail_do_not_stop_a_fit(tmp_path, monkeypatch, faults):
    class Recursing(io.StringIO):
        def write(self, text):
            raise RecursionError

    monkeypatch.setattr(sys, "stdout", Recursing())
    monkeypatch.setattr(logging.getLogger("gpu_callbacks"), "handlers", [logging.StreamHandler(Recursing())])
    fit("loop", tmp_path, diag := quiet())
    assert diag.report.steps == 16


def test_warnings_as_errors_do_not_stop_a_fit(tmp_path, faults):
    diag = quiet(on_cpu="warn")
    with warnings.catch_warnings():
        warnings.simplefilter("error", gpu_callbacks.CPUFallbackWarning)
        fit("loop", tmp_path, diag)
    assert diag.report.steps == 16 and "[cpu." in faults()[0]


@pytest.mark.parametrize("trouble", ["unwritable", "removed", "full"])
def test_trouble_with_the_folder_keeps_the_record_in_memory(trouble, tmp_path, monkeypatch, faults):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def write_and_tell(self, write=autosave.Autosave._tick):
        try:
            return write(self)
        finally:
            written.set()

    written = threading.Event()
    monkeypatch.setattr(autosave.Autosave, "_tick", write_and_tell)
    (tmp_path / "file").touch()
    out = tmp_path / ("file/run" if trouble == "unwritable" else "run")
    with quiet(out=out) as diag:
        for step in diag.track(range(20)):
            assert written.wait(60)
            if step == 10 and trouble == "removed":
                shutil.rmtree(out)
            elif step == 10 and trouble == "full":
                monkeypatch.setattr("os.replace", no_space)
    monkeypatch.undo()
    assert len(faults()) == 1 and "writing the run failed" in unchecked(diag.report)["gpudiag"]
    assert gpu_callbacks.load(diag.save(tmp_path / "elsewhere")).report.steps == 20


def test_a_killed_run_has_every_step_that_had_settled(forked, tmp_path):
    def train():
        autosave.WRITE_EVERY_S, recording.SETTLED_AFTER_S = 0.05, 0.05
        with quiet(out="run") as diag:
            for step in diag.track(range(101)):
                if step == 100:
                    signal.pause()

    def stored_steps():
        with contextlib.suppress(gpu_callbacks.InputError):  # nothing has been written yet
            return gpu_callbacks.load("run").steps.step.tolist()

    def job():
        (process := multiprocessing.get_context("fork").Process(target=train)).start()
        while process.is_alive() and len(stored_steps() or ()) < 100:
            process.join(0.05)
        process.kill()
        process.join()
        return stored_steps(), process.exitcode

    assert forked(job, TMPDIR=tmp_path) == (list(range(100)), -signal.SIGKILL)
    assert autosave.WRITE_EVERY_S + recording.SETTLED_AFTER_S < 5  # seconds that a killed run may lack
