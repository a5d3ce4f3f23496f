"""The demo: a fit with a slow loader, its diagnosis, the same fit with the advice applied, and `tune`."""

from __future__ import annotations

import time
import warnings
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from gpu_callbacks.adapters.callback import GPUDiag
from gpu_callbacks.live.console import say
from gpu_callbacks.model.units import duration
from gpu_callbacks.render.report import Report
from gpu_callbacks.tuning.tune import tune

LATENCY_S = 0.003  # of reading one image from a network share
IMAGES, BATCH_SIZE, EPOCHS = 1600, 16, 2  # a slow fit of about 10 s, with enough steps for a steady diagnosis
WARM_UP_BATCHES = 3  # enough to start CUDA, so that neither timed fit pays for it
TUNE_BUDGET_S = 10  # as long as the slow fit, which is enough for a few trials
SIDE, CLASSES = 16, 10  # the images are small, so that reading them is only waiting
CPU_CHANNELS, GPU_CHANNELS = 32, 1024  # so that either device has some work, but less than the loader


class RemoteImages(Dataset[tuple[torch.Tensor, int]]):
    """Noise with a bright row, whose number is the label. Reading one takes as long as from a network share."""

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(LATENCY_S)  # stands for a network read
        image = torch.rand(1, SIDE, SIDE)
        image[0, index % CLASSES] += 1
        return image, index % CLASSES


class _Training:
    def __init__(self, device: str) -> None:
        width = CPU_CHANNELS if device == "cpu" else GPU_CHANNELS
        layers = [nn.Conv2d(1, width, kernel_size=3), nn.ReLU(), nn.Conv2d(width, width, kernel_size=3), nn.ReLU()]
        side = SIDE - 2 * 2  # each of the two convolutions trims a pixel from either edge
        self.model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * side**2, CLASSES)).to(device)
        self.optimiser, self._device = torch.optim.SGD(self.model.parameters(), lr=0.01), device

    def step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> None:
        images, labels = batch
        loss = nn.functional.cross_entropy(self.model(images.to(self._device)), labels.to(self._device))
        self.optimiser.zero_grad()
        loss.backward()
        self.optimiser.step()


def _fit(device: str, settings: dict[str, Any], epochs: int = EPOCHS, batches: int | None = None) -> Report:
    training = _Training(device)
    loader = DataLoader(
        RemoteImages(), BATCH_SIZE, sampler=range(batches * BATCH_SIZE) if batches else None, **settings
    )
    with GPUDiag(verbose=False, on_cpu="ignore") as diag:
        for _ in range(epochs):
            for batch in diag.track(loader, model=training.model):
                training.step(batch)
    assert diag.report is not None
    return diag.report


def run_demo(check: Report) -> int:
    device = check.device or "cpu"
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "This DataLoader will create")  # these workers mostly sleep
    reason = f" ({check.verdict}: see gpudiag check)" if check.findings else ""
    say(f"Training a small network on {device}{reason}. Each image takes {LATENCY_S * 1000:.0f} ms to read.\n")
    _fit(device, {}, epochs=1, batches=WARM_UP_BATCHES)
    say(str(slow := _fit(device, {})))
    _try_the_advice(device, slow)
    say("\nA prediction cannot know this machine. tune(step, loader, restore=[model, optimiser]) measures it:")
    training, loader = _Training(device), DataLoader(RemoteImages(), BATCH_SIZE)
    tune(training.step, loader, restore=[training.model, training.optimiser], budget_s=TUNE_BUDGET_S)
    return 0


def _try_the_advice(device: str, slow: Report) -> None:
    advice = next((finding for finding in slow.findings if finding.change and finding.id.startswith("data.")), None)
    if advice is None:
        say("\nOn this machine, no loader setting is predicted to help.")
        return
    say(f"\nThe same fit with {', '.join(f'{name}={value}' for name, value in advice.change.items())}:")
    before_s, after_s = slow.wall_s or 0, _fit(device, advice.change).wall_s or 0
    say(
        f"  predicted {advice.speedup:.1f}× faster, "
        f"measured {before_s / after_s:.1f}× ({duration(after_s)} instead of {duration(before_s)})"
    )
