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

IMAGES, BATCH_SIZE, EPOCHS, LATENCY_S = 1600, 16, 2, 0.003
TUNE_BUDGET_S = 10


class RemoteImages(Dataset[tuple[torch.Tensor, int]]):
    """Noise with a bright row, whose number is the label. Reading one takes as long as from a network share."""

    def __len__(self) -> int:
        return IMAGES

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        time.sleep(LATENCY_S)  # stands for a network read
        image = torch.rand(1, 16, 16)
        image[0, index % 10] += 1
        return image, index % 10


class _Training:
    def __init__(self, device: str) -> None:
        width = 32 if device == "cpu" else 1024
        layers = [nn.Conv2d(1, width, 3), nn.ReLU(), nn.Conv2d(width, width, 3), nn.ReLU()]
        self.model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * 12 * 12, 10)).to(device)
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
    _fit(device, {}, epochs=1, batches=3)  # so that neither fit pays for starting CUDA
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
