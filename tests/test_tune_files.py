"""No trial changes the user's files, or runs what they have for the end of a fit."""

import os
import pickle
import shutil
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from fits import Points, learner, module, needs, network, trainer
from torch.utils.data import DataLoader
from tunables import BRIEFLY, tunable
from tunables import patient as patient

from gpu_callbacks import tune


def files_in(folder):
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def with_torch(state):
    torch.save(state, "latest")
    assert torch.load("latest") == state


def with_pickle(state):
    with open("latest", "wb") as file:
        pickle.dump(state, file)


def with_safetensors(state):
    pytest.importorskip("safetensors.torch").save_file({"weight": torch.ones(1)}, "latest")


def with_torchscript(state):
    torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), "latest")
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save("traced")


def atomically(state):
    torch.save(state, "draft")
    os.replace("latest", "previous")
    Path("draft").replace("latest")


def in_a_new_folder(state):
    os.makedirs("steps/1", exist_ok=True)
    np.save("steps/1/weights", np.ones(1))
    shutil.copy2("steps/1/weights.npy", "latest")


def in_place_of_the_old(state):
    shutil.rmtree("best")
    os.mkdir("best")
    Path("best/weights").write_text("trial")
    os.remove("latest")
    os.symlink("best/weights", "latest")


def through_a_temporary_file(state):
    with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
        pickle.dump(state, file)
    os.replace(file.name, "latest")


def after_moving_the_old_folder(state):
    os.rename("best", "second-best")
    os.makedirs("best")
    torch.save(state, "best/weights")


def in_the_background(state):
    def save():
        time.sleep(0.05)
        torch.save(state, "latest")

    threading.Thread(target=save).start()


SAVES = [with_torch, with_pickle, with_safetensors, with_torchscript]
SAVES += [atomically, through_a_temporary_file, in_the_background]


@pytest.mark.parametrize("save", [*SAVES, in_a_new_folder, in_place_of_the_old, after_moving_the_old_folder])
def test_a_step_that_saves_a_one_cycle_schedule_runs_and_changes_no_file(save, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "best").mkdir()
    for name in ("latest", "best/weights"):
        (tmp_path / name).write_text("real")
    optimiser = torch.optim.SGD(network().parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=4)
    before, functions = files_in(tmp_path), (open, os.replace, os.open)

    def step(batch):
        schedule.step()
        save(schedule.state_dict())

    assert set(tune(step, DataLoader(Points(), 8), restore=[], **BRIEFLY).trials.outcome) == {"ok"}
    assert files_in(tmp_path) == before and (open, os.replace, os.open) == functions


def test_a_checkpoint_is_whole_if_the_process_is_killed_in_a_trial(forked, tmp_path):
    def step(batch):
        torch.save("trial", tmp_path / "latest")
        os.kill(os.getpid(), signal.SIGKILL)

    def job():
        if not (child := os.fork()):
            tune(step, [1], restore=[])
        return os.waitpid(child, 0)[1]

    torch.save("real", tmp_path / "latest")
    assert (forked(job, TMPDIR=tmp_path), torch.load(tmp_path / "latest")) == (signal.SIGKILL, "real")


def test_a_real_checkpoint_that_an_earlier_thread_saves_during_a_trial_is_kept(tmp_path):
    def step(batch):
        pool.submit(torch.save, "new", tmp_path / "latest").result()

    with ThreadPoolExecutor(1) as pool:
        pool.submit(torch.save, "old", tmp_path / "latest").result()
        tune(step, [1] * 8, restore=[], **BRIEFLY)
    assert torch.load(tmp_path / "latest") == "new"


def test_a_datasets_cache_stays_and_a_log_that_grew_is_named(tmp_path):
    class Caches(Points):
        def __getitem__(self, index):
            (tmp_path / f"{index}.npy").write_text("sample")
            return index

    def step(batch):
        with open(tmp_path / "losses.txt", "a") as log:
            log.write("0.5\n")

    tuning = tune(step, DataLoader(Caches(), 8), restore=[], **BRIEFLY)
    assert (tmp_path / "0.npy").exists()
    assert f"What the trials appended to {tmp_path / 'losses.txt'} is still there" in tuning.notes


@needs("lightning")
def test_a_lightning_hook_finds_its_logger_and_its_loader_and_saves_no_checkpoint(tmp_path):
    from lightning.pytorch.loggers import CSVLogger

    class Module(type(module())):
        def on_train_batch_end(self, *arguments):
            assert len(self.trainer.train_dataloader.dataset) == 64
            Path(self.logger.log_dir, "sample.png").touch()
            Path(self.trainer.log_dir, "sample.txt").touch()
            for path in (tmp_path / "latest.ckpt", tmp_path / "new" / "step.ckpt", "memory://latest.ckpt"):
                self.trainer.save_checkpoint(path)

    (tmp_path / "latest.ckpt").write_text("real")
    runs, before = trainer(tmp_path, None, logger=CSVLogger(tmp_path)), files_in(tmp_path)
    assert set(tune(runs, Module(), DataLoader(Points(), 8), **BRIEFLY).trials.outcome) == {"ok"}
    assert files_in(tmp_path) == before
    assert not pytest.importorskip("fsspec").filesystem("memory").exists("latest.ckpt")


@needs("lightning")
@pytest.mark.parametrize("stops", [False, True])
def test_lightning_runs_no_teardown_and_no_hook_for_an_end_or_an_error(stops, tmp_path):
    from lightning import LightningDataModule

    called = []
    ends = {"teardown": lambda self, stage: called.append("teardown")}

    class Data(type("Data", (LightningDataModule,), ends)):
        def train_dataloader(self):
            return DataLoader(Points(), 8)

        def on_exception(self, exception):
            called.append("on_exception")

    class Module(type("Module", (type(module()),), ends)):
        def on_train_batch_end(self, *arguments):
            self.trainer.should_stop = stops

        def on_train_epoch_end(self):
            called.append("on_train_epoch_end")

    runs, arguments = trainer(tmp_path, None, max_epochs=1), (Module(), Data())
    outcome = tune(runs, *arguments, **BRIEFLY).rows[0].outcome
    assert (outcome, called) == ("stopped: training ended by itself" if stops else "ok", [])
    runs.fit(*arguments)
    assert called == ["on_train_epoch_end", "teardown", "teardown"]


@needs("fastai")
def test_a_fastai_callback_that_cancels_the_fit_gets_no_after_fit(tmp_path):
    from fastai.basics import Callback, CancelFitException

    called = []

    class Stops(Callback):
        def before_batch(self):
            raise CancelFitException

        def after_fit(self):
            called.append("after_fit")

    assert (tune(learner(tmp_path, cbs=Stops()), **BRIEFLY).rows[0].outcome, called) == (
        "stopped: training ended by itself",
        [],
    )


@needs("transformers")
def test_a_hugging_face_step_that_saves_the_model_changes_no_file(tmp_path):
    job = tunable("transformers", tmp_path, net := network())
    job.owner.save_model()
    net.register_forward_hook(lambda *arguments: job.owner.save_model())
    before = files_in(tmp_path)
    assert job.tune(**BRIEFLY).rows[0].outcome == "ok" and files_in(tmp_path) == before
