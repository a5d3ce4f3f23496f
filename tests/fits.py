"""Small real fits on the CPU, whose values are real, in each framework."""

import importlib
import importlib.util
import random
import time

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gpu_callbacks import GPUDiag


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"{package} is not installed")


LIGHTNINGS = [
    pytest.param("lightning.pytorch", marks=needs("lightning")),
    pytest.param("pytorch_lightning", marks=needs("pytorch_lightning")),
]
EVERY_FRAMEWORK = ["loop", pytest.param("fastai", marks=needs("fastai")), LIGHTNINGS[0]]


def quiet(**arguments):
    for name in ("lightning.pytorch", "pytorch_lightning"):  # as a user has, before making the callback
        if importlib.util.find_spec(name.partition(".")[0]):
            importlib.import_module(name)
    return GPUDiag(**{"on_cpu": "ignore", **arguments})


class Points(Dataset):
    """Noisy, so that the random state of whoever loads them shows in the weights."""

    def __init__(self, size=64, delay_s=0.0, fails_at=None):
        self.size, self.delay_s, self.fails_at = size, delay_s, fails_at

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        if self.fails_at and index == self.fails_at[0]:
            raise self.fails_at[1]
        if self.delay_s:
            time.sleep(self.delay_s)
        return self.sample(index)

    def sample(self, index):
        return torch.rand(4) + index % 2 + random.random(), index % 2


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 2))


def learner(folder, data=None, net=None, loader=None, **arguments):
    from fastai.basics import DataLoader, DataLoaders, Learner, accuracy

    importlib.import_module("fastai.callback.all")
    loaders = DataLoader(data or Points(), bs=8, **loader or {}), DataLoader(Points(16), bs=8)
    dls = DataLoaders(*loaders, device=torch.device("cpu"))
    return Learner(dls, net or network(), nn.CrossEntropyLoss(), metrics=accuracy, path=folder, **arguments)


def module(package="lightning.pytorch", net=None):
    class Module(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net or network()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

        def validation_step(self, batch, batch_idx, dataloader_idx=0):
            self.net(batch[0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    return Module()


def trainer(folder, diag, package="lightning.pytorch", **arguments):
    defaults = {"accelerator": "cpu", "max_epochs": 2, "enable_progress_bar": False, "enable_model_summary": False}
    callbacks = ([diag] if diag else []) + arguments.pop("callbacks", [])
    return importlib.import_module(package).Trainer(
        default_root_dir=folder, callbacks=callbacks, **{**defaults, **arguments}
    )


def fit(framework, folder, diag, data=None, net=None, epochs=2, **loader):
    """Gives the network."""
    net, data = net or network(), data or Points()
    if framework == "fastai":
        loader.pop("multiprocessing_context", None)
        learner(folder, data, net, loader).fit(epochs, cbs=diag)
    elif framework == "loop":
        plain_loop(diag, DataLoader(data, 8, **loader), net, epochs)
    else:
        runs = trainer(folder, diag, framework, max_epochs=epochs)
        runs.fit(module(framework, net), DataLoader(data, 8, **loader), DataLoader(Points(16), 8))
    return net


def plain_loop(diag, loader, net, epochs):
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    track = diag.track if diag else lambda batches, **_: batches
    with diag or torch.enable_grad():
        for _ in range(epochs):
            for x, y in track(loader, model=net):
                nn.functional.cross_entropy(net(x), y).backward()
                optimiser.step()
                optimiser.zero_grad()
            for x, _ in track(DataLoader(Points(16), 8), stage="valid"):
                net(x)
