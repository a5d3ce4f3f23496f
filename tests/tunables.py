"""A small job in each framework, which a test can tune and then fit."""

import importlib
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pytest
import torch
from fits import LIGHTNINGS, Points, needs, network, trainer
from torch import nn
from torch.utils.data import DataLoader, default_collate

from gpu_callbacks import tune
from gpu_callbacks.tuning.bench import Bench
from gpu_callbacks.tuning.speed import Speed

FRAMEWORKS = [
    "loop",
    pytest.param("fastai", marks=needs("fastai")),
    *LIGHTNINGS,
    pytest.param("transformers", marks=needs("transformers")),
]
ONE_LIGHTNING = [*FRAMEWORKS[:3], FRAMEWORKS[4]]
BRIEFLY = {"budget_s": 0.3, "verbose": False}


def with_patience(monkeypatch):
    """However long a busy machine stalls a step, it is not called hung."""
    for name in ("FIRST_STEP_PATIENCE_S", "STEP_PATIENCE_S", "SHORTEST_PATIENCE_S"):
        monkeypatch.setattr(f"gpu_callbacks.tuning.bench.{name}", 120)


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    with_patience(monkeypatch)


def with_modelled_speeds(monkeypatch):
    """Trials run, but their speeds are those of a job that 4 workers, bf16 and larger batches help, on any machine."""
    measure = Bench._measure
    with_patience(monkeypatch)

    def modelled(bench, kind, change):
        result = measure(bench, kind, change)
        loading_s = 0 if kind == "ceiling" else 0.04 / (1 + change.get("num_workers", 0))
        step_s = max(loading_s, 0.008) / (2 if "precision" in change else 1)
        speed = Speed(change.get("batch_size", 8) / step_s, step_s, 0.0, step_s, 0.0)
        return replace(result, speed=speed) if result.speed else result

    monkeypatch.setattr(Bench, "_measure", modelled)
    monkeypatch.setattr("gpu_callbacks.tuning.search.Search._has_time", lambda search: True)


def tune_with(monkeypatch, change):
    """The search tries this change and advises it, however the machine's speed comes out."""

    def run(search):
        search.present = search._bench.trial("present", {})
        search.winner = search._bench.trial("candidate", change)

    monkeypatch.setattr("gpu_callbacks.tuning.search.Search.run", run)


@dataclass
class Tunable:
    tune: Callable
    fit: Callable
    owner: object  # the learner, the trainer or the loader


class Augmented(Points):
    """It draws from every global generator."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.rand(), y


def seed():
    for function in (random.seed, np.random.seed, torch.manual_seed):
        function(0)


def plain(folder, net, data, device="cpu", **settings):
    optimiser = torch.optim.Adam(net.to(device).parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.StepLR(optimiser, 3, 0.9)
    is_a_stream = isinstance(data, torch.utils.data.IterableDataset)
    loader = DataLoader(data, 8, not is_a_stream, generator=torch.Generator().manual_seed(1), **settings)

    def step(batch):
        loss = nn.functional.cross_entropy(net(batch[0].to(device)), batch[1].to(device))
        loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
        return loss

    def fit():
        for _ in range(2):
            for batch in loader:
                step(batch)

    return Tunable(partial(tune, step, loader, restore=[net, optimiser, schedule]), fit, loader)


def with_fastai(folder, net, data, device="cpu", **settings):
    from fastai.basics import DataLoader, DataLoaders, Learner
    from fastai.callback.all import CSVLogger, GradientClip, SaveModelCallback

    loaders = DataLoader(data, bs=8, shuffle=True, **settings), DataLoader(Points(16), bs=8)
    callbacks = [GradientClip(0.5), CSVLogger(), SaveModelCallback(every_epoch=True)]
    dls = DataLoaders(*loaders, device=torch.device(device))
    learn = Learner(dls, net, nn.CrossEntropyLoss(), path=folder, cbs=callbacks)
    learn.remove_cb(learn.progress)
    return Tunable(partial(tune, learn), partial(learn.fit_one_cycle, 2), learn)


def lightning_module(package, net):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = net, importlib.import_module("torchmetrics").SumMetric()

        def training_step(self, batch):
            self.seen(len(batch[0]))
            self.log("seen", self.seen)
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1]) * (1 + self.seen.sum_value / 1000)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    return Module()


def with_lightning(package, folder, net, data, device="cpu", **settings):
    runs = trainer(folder, None, package, accelerator=device, devices=1, accumulate_grad_batches=2)
    arguments = lightning_module(package, net), DataLoader(data, 8, shuffle=True, **settings)
    return Tunable(partial(tune, runs, *arguments), partial(runs.fit, *arguments), runs)


def with_transformers(folder, net, data, device="cpu", **settings):
    from transformers import Trainer, TrainingArguments

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, labels):
            return {"loss": nn.functional.cross_entropy(self.net(x), labels)}

    def collate(samples):
        return dict(zip(("x", "labels"), default_collate(samples), strict=True))

    arguments = TrainingArguments(
        str(folder),
        num_train_epochs=2,
        gradient_accumulation_steps=2,
        use_cpu=device == "cpu",
        save_steps=4,
        report_to="none",
        disable_tqdm=True,
        **{f"dataloader_{name}": value for name, value in settings.items()},
    )
    runs = Trainer(Model(), arguments, collate, data)
    return Tunable(partial(tune, runs), runs.train, runs)


def tunable(framework, folder, net=None, data=None, **settings):
    builders = {"loop": plain, "fastai": with_fastai, "transformers": with_transformers}
    build = builders.get(framework) or partial(with_lightning, framework)
    return build(folder, net or network(), Augmented() if data is None else data, **settings)
