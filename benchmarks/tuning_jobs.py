"""The jobs of the benchmark of `tune`. On the simulator, an epoch takes about a second with the best settings."""

import io
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module

import numpy as np
import torch
import torch.nn.functional as F
from board.kit import DEVICE, jpeg
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

from gpu_callbacks import tune

BATCH_SIZE = 32


class Images(Dataset):
    def __init__(self, batches=48, read_s=0.0, side=16, device="cpu"):
        self.size, self.read_s, self.image = batches * BATCH_SIZE, read_s, torch.rand(3, side, side, device=device)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.read(index), index % 10

    def read(self, index):
        if self.read_s:
            time.sleep(self.read_s)
        return self.image


class OneReaderAtATime(Images):
    def __init__(self):
        super().__init__(batches=36, read_s=0.0008)
        self.disk = multiprocessing.Lock()

    def read(self, index):
        with self.disk:
            return super().read(index)


class SometimesSlow(Images):
    def read(self, index):
        time.sleep(0.08 if index % 64 == 0 else 0.0002)
        return self.image


class Photos(Images):
    def __init__(self, batches, width):
        super().__init__(batches)
        self.file = jpeg(width, width * 3 // 4)

    def read(self, index):
        pixels = np.array(Image.open(io.BytesIO(self.file)).resize((16, 16)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255


class ShardedStream(IterableDataset):
    def __init__(self):
        self.images = Images(read_s=0.0015)

    def __iter__(self):
        worker = get_worker_info()
        first, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        return (self.images[index] for index in range(first, len(self.images), stride))


class Network(nn.Sequential):
    """With a side of 56, a step takes the simulator about 20 ms."""

    def __init__(self, side):
        convolutions = [nn.Conv2d(3, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, 128, 3, padding=1), nn.ReLU()]
        super().__init__(nn.Upsample(side), *convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def plain(net, data, settings, epochs):
    optimizer = torch.optim.SGD(net.to(DEVICE).parameters(), 0.01)
    loader = DataLoader(data, BATCH_SIZE, shuffle=not isinstance(data, IterableDataset), **settings)

    def step(batch):
        x, y = (part.to(DEVICE, non_blocking=True) for part in batch)
        loss = F.cross_entropy(net(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def fit():
        for _ in range(epochs):
            for batch in loader:
                step(batch)

    return fit, partial(tune, step, loader, restore=[net, optimizer])


def lightning(package, net, data, settings, epochs):
    class Classifier(import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    trainer = import_module(package).Trainer(max_epochs=epochs, devices=1, **quiet)
    arguments = Classifier(), DataLoader(data, BATCH_SIZE, shuffle=True, **settings)
    return partial(trainer.fit, *arguments), partial(tune, trainer, *arguments)


def fastai(net, data, settings, epochs):
    from fastai.basics import SGD, DataLoader, DataLoaders, Learner

    train, valid = DataLoader(data, bs=BATCH_SIZE, shuffle=True, **settings), DataLoader(Images(0), bs=BATCH_SIZE)
    loaders = DataLoaders(train, valid, device=torch.device(DEVICE))
    learn = Learner(loaders, net, loss_func=nn.CrossEntropyLoss(), opt_func=SGD)
    learn.remove_cb(learn.progress)
    learn.logger = lambda row: None
    return partial(learn.fit, epochs), partial(tune, learn)


def hugging_face(net, data, settings, epochs):
    from transformers import Trainer, TrainingArguments

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, images, labels):
            return {"loss": F.cross_entropy(self.net(images), labels)}

    def collate(samples):
        return dict(zip(("images", "labels"), torch.utils.data.default_collate(samples), strict=True))

    arguments = TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=epochs,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{f"dataloader_{name}": value for name, value in settings.items()},
    )
    trainer = Trainer(Classifier(), arguments, collate, data)
    return trainer.train, partial(tune, trainer)


@dataclass(frozen=True)
class Job:
    framework: Callable
    data: Callable
    settings: dict = field(default_factory=dict)
    side: int = 56
    epochs: int = 3

    def build(self, change, epochs):
        """Gives a function that fits, and one that tunes."""
        return self.framework(Network(self.side), self.data(), self.settings | change, epochs)

    def warm_up(self):
        """What a process pays once is no part of a fit's speed."""
        self.framework(Network(self.side), Images(2), {}, 1)[0]()


JOBS = {
    "network-reads": Job(plain, partial(Images, read_s=0.002)),
    "one-reader-at-a-time": Job(plain, OneReaderAtATime),
    "too-many-workers": Job(plain, partial(Photos, 48, 160), {"num_workers": 16}),
    "dataset-on-the-gpu": Job(plain, partial(Images, read_s=0.0003, device=DEVICE)),
    "already-fast": Job(plain, Images),
    "needless-worker": Job(plain, Images, {"num_workers": 1, "persistent_workers": True}),
    "decoding": Job(plain, partial(Photos, 32, 320)),
    "large-batches": Job(plain, partial(Images, 64, side=128), {"num_workers": 1, "persistent_workers": True}, 36),
    "sometimes-slow": Job(plain, SometimesSlow, {"num_workers": 1}),
    "stream": Job(plain, ShardedStream),
    "lightning": Job(partial(lightning, "lightning.pytorch"), partial(Images, read_s=0.0015)),
    "short-epochs": Job(
        partial(lightning, "pytorch_lightning"), partial(Images, 12, read_s=0.001), {"num_workers": 4}, epochs=9
    ),
    "fastai": Job(fastai, partial(Images, read_s=0.0015)),
    "hugging-face": Job(hugging_face, partial(Images, read_s=0.0015)),
}
