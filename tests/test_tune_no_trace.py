"""`tune` changes nothing and writes nothing."""

import gc
import multiprocessing
import os
import pickle
import random
import signal
import threading

import numpy as np
import pytest
import torch
from fits import Points, needs, network, quiet, trainer
from torch import nn
from torch.utils.data import DataLoader, Dataset
from tunables import BRIEFLY, FRAMEWORKS, ONE_LIGHTNING, Augmented, lightning_module, seed, tunable, with_patience
from tunables import patient as patient

import gpu_callbacks
from gpu_callbacks import InputError, tune
from gpu_callbacks.tuning.state.objects import SavedState


def weights(net):
    return {name: tensor.tolist() for name, tensor in net.state_dict().items()}


def everything(net, folder):
    return {
        "weights": weights(net),
        "gradients": [parameter.grad is None for parameter in net.parameters()],
        "modes": [module.training for module in net.modules()],
        "random": (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()),
        "flags": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.get_float32_matmul_precision()),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGALRM)],
        "timer": signal.getitimer(signal.ITIMER_REAL),
        "environment": dict(os.environ),
        "files": sorted(folder.rglob("*")),
        "workers": multiprocessing.active_children(),
        "last": gpu_callbacks.last(),
    }


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_seeded_fit_after_it_has_the_same_bits(framework, tmp_path):
    tunable(framework, tmp_path)  # importing a framework draws random numbers
    outcomes = []
    for tunes in (True, False):
        seed()
        job = tunable(framework, tmp_path, net := network(), Augmented(32, delay_s=0.0005))
        if tunes:
            before = everything(net, tmp_path)
            tuning = job.tune(budget_s=0.7, allow=["batch_size"], verbose=False)
            assert everything(net, tmp_path) == before
            assert tuning.trials.outcome.tolist()[:2] == ["ok", "ok"]
        job.fit()
        outcomes.append((weights(net), torch.rand(1).item()))
    assert outcomes[0] == outcomes[1]


@pytest.mark.parametrize("framework", ["loop", FRAMEWORKS[1]])
def test_between_two_fits_it_keeps_the_optimiser_and_running_workers(framework, tmp_path):
    tunable(framework, tmp_path)
    outcomes = []
    for tunes in (False, True):
        seed()
        job = tunable(framework, tmp_path, net := network(), Augmented(16), num_workers=1, persistent_workers=True)
        job.fit()
        if tunes:
            job.tune(**BRIEFLY)
        job.fit()
        outcomes.append(weights(net))
    assert outcomes[0] == outcomes[1]


class FailsLater(nn.Module):
    def __init__(self, fail):
        super().__init__()
        self.fail, self.calls = fail, 0

    def forward(self, x):
        self.calls += 1
        if self.calls == 4:
            torch.autocast("cpu").__enter__()  # as fastai leaves it, when an error comes between two events
            self.fail()
        return x


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("framework", ONE_LIGHTNING)
@pytest.mark.parametrize(("fail", "error"), [(press_ctrl_c, KeyboardInterrupt), (lambda: 1 / 0, ZeroDivisionError)])
def test_no_trace_after_an_error_or_ctrl_c(framework, fail, error, tmp_path, request):
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    job = tunable(framework, tmp_path, net := network().append(FailsLater(fail)).eval(), num_workers=1)
    before = everything(net, tmp_path)
    with pytest.raises(error):
        job.tune(verbose=False)
    assert everything(net, tmp_path) == before and net[-1].calls == 0


OPENED = None


class Stateful(Dataset):
    def __init__(self, path):
        self.path, self.file, self.cache, self.order = path, None, {}, np.arange(32)
        self.generators = np.random.default_rng(0), random.Random(0), torch.Generator().manual_seed(0)

    def __len__(self):
        return 32

    def __getitem__(self, index):
        global OPENED
        OPENED = self.file = self.file or self.path.open()
        self.cache[index] = self.order[index] = index + 1
        numpy, python, torchs = self.generators
        return torch.rand(4, generator=torchs) + numpy.random() + python.random(), index % 2


def test_a_dataset_keeps_its_generators_and_does_not_keep_a_file_that_workers_would_share(tmp_path):
    (path := tmp_path / "samples").touch()
    tunable("loop", tmp_path, data=(data := Stateful(path))).tune(**BRIEFLY)
    assert (data.file, OPENED, data.cache, data.order.tolist()) == (None, None, {}, list(range(32)))
    assert data[0][0].tolist() == Stateful(path)[0][0].tolist()


def test_what_the_step_names_is_restored_though_it_was_not_listed_and_a_schedule_is_not_overrun():
    net, generator = network(), np.random.default_rng(0)
    optimiser = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, total_steps=16)

    def step(batch):
        optimiser.zero_grad()
        nn.functional.cross_entropy(net(batch[0] * generator.random()), batch[1]).backward()
        optimiser.step()
        schedule.step()

    before = weights(net), optimiser.param_groups[0]["lr"]
    assert set(tune(step, DataLoader(Points(), 8), restore=[], **BRIEFLY).trials.outcome) == {"ok"}
    assert (weights(net), optimiser.param_groups[0]["lr"]) == before and not optimiser.state
    assert generator.random() == np.random.default_rng(0).random()


def test_a_snapshot_restores_in_place_whatever_holds_the_state():
    class Counter:
        __slots__ = ("count",)

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    net, counter = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), Counter()
    net[1].weight, counter.count = net[0].weight, 1
    net.register_buffer("positions", torch.arange(2).expand(3, 2))
    net.register_buffer("graph", torch.eye(2).to_sparse())
    net(torch.ones(2)).sum().backward()
    weight, before = net[0].weight, (net[0].weight.tolist(), net[0].weight.grad.tolist(), net[0].weight.data_ptr())
    snapshot = SavedState([net, counter], [])
    weight.data.add_(1), weight.grad.zero_(), net.graph.mul_(3), net.double().requires_grad_(False)
    net.append(nn.ReLU()).register_forward_hook(print)
    counter.count = 2
    snapshot.restore()
    assert (weight.tolist(), weight.grad.tolist(), weight.data_ptr()) == before and net[1].weight is weight
    assert (weight.requires_grad, weight.dtype, len(net), counter.count) == (True, torch.float32, 2, 1)
    assert net.graph.to_dense().tolist() == [[1, 0], [0, 1]] and not net._forward_hooks


def test_weights_that_the_free_memory_cannot_copy_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("gpu_callbacks.tuning.state.objects.free_ram_mib", lambda: 1)
    with pytest.raises(InputError, match=r"needs 4 MiB of RAM"):
        tunable("loop", tmp_path, nn.Linear(1024, 1024)).tune()


@needs("lightning")
def test_a_datamodule_is_set_up_once_and_its_hooks_run(tmp_path):
    from lightning import LightningDataModule

    log = tmp_path / "calls"

    class Data(LightningDataModule):
        def setup(self, stage):
            log.write_text(log.read_text() + "setup " if log.exists() else "setup ")
            self.points = Points()

        def train_dataloader(self):
            return DataLoader(self.points, 8, collate_fn=lambda samples: {"samples": samples})

        def on_before_batch_transfer(self, batch, dataloader_idx):
            return torch.utils.data.default_collate(batch["samples"])

    module, data = lightning_module("lightning.pytorch", network()), Data()
    tuning = tune(trainer(tmp_path, None), module, data, **BRIEFLY)
    assert (tuning.trials.outcome[0], tuning.loader, log.read_text()) == ("ok", None, "setup ")
    assert not hasattr(data, "points") and (data.trainer, module._trainer) == (None, None)


@needs("lightning")
def test_a_module_builds_its_schedule_from_the_users_limits_and_trials_may_outlast_it(tmp_path):
    module = lightning_module("lightning.pytorch", network())
    optimiser = torch.optim.SGD(module.parameters(), 0.1)

    def configure_optimizers(self):
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.1, self.trainer.estimated_stepping_batches)
        return [optimiser], [{"scheduler": schedule, "interval": "step"}]

    type(module).configure_optimizers = configure_optimizers
    tuning = tune(trainer(tmp_path, None, max_epochs=None, max_steps=4), module, DataLoader(Points(), 8), **BRIEFLY)
    assert set(tuning.trials.outcome) == {"ok"} and optimiser.param_groups[0]["lr"] == 0.1


def test_a_callback_records_none_of_the_trials(tmp_path):
    job = tunable("loop", tmp_path, data=Points(32, 0.001))
    threads = set(threading.enumerate())
    with quiet(verbose=False) as diag:
        job.tune(budget_s=0.6, verbose=False)
    assert diag.steps.empty and gpu_callbacks.last().report.steps == 0
    assert [one for one in set(threading.enumerate()) - threads if one.name != "QueueFeederThread"] == []


@pytest.mark.any_gpu
@pytest.mark.parametrize("framework", ONE_LIGHTNING)
def test_on_a_gpu_the_memory_cublas_workspaces_generator_and_precision_are_as_before(framework, gpu, tmp_path):
    def job():
        with_patience(pytest.MonkeyPatch())
        net = network()
        tuned = tunable(framework, tmp_path, net, device="cuda")

        def state():
            gc.collect()
            devices = [str(parameter.device) for parameter in net.parameters()]
            flags = torch.get_float32_matmul_precision(), torch.is_autocast_enabled()
            return torch.cuda.memory_allocated(), torch.cuda.get_rng_state().tolist(), devices, flags

        weight = torch.ones(8, 8, device="cuda", requires_grad=True)
        nn.functional.linear(weight, weight, weight[0]).sum().backward()  # cuBLAS takes its workspaces, for good
        before, cleared = state(), []
        # A later trial would take new workspaces of the same size, so the memory alone does not show it.
        pytest.MonkeyPatch().setattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: cleared.append(True))
        tuning = tuned.tune(budget_s=1, allow="precision", verbose=False)
        return before, state(), tuning.trials, cleared

    before, after, trials, cleared = gpu(job)
    assert before == after and not cleared and set(trials.outcome) == {"ok"}
