"""Our account of memory on the simulator, against the peaks of allocated memory that a real Tesla T4 reached.

They were measured by Himanshu Janbandhu for torch-preflight (MIT), with torch 2.11, AdamW and bfloat16 autocast.
"""

import pytest
import torch

from gpu_callbacks import GPUDiag, last
from gpu_callbacks.analysis.predict.memory import measured_demand
from gpu_callbacks.analysis.sources import evidence_of
from gpu_callbacks.readers.load import read

PEAKS_MIB = {
    ("gpt2", (4, 128)): 2579.8,
    ("gpt2", (8, 256)): 5471.1,
    ("distilbert", (4, 128)): 1292.1,
    ("distilbert", (8, 256)): 1675.9,
    ("bert", (4, 128)): 2107.4,
    ("bert", (8, 256)): 3037.8,
    ("resnet50", (16, 3, 224, 224)): 1067.4,
    ("resnet50", (32, 3, 224, 224)): 1754.7,
}
T4 = {"memory_mb": 15360, "cc": 7.5, "tflops": 10_000}


def model_and_loss(name):
    import torchvision
    import transformers

    if name == "resnet50":
        return torchvision.models.resnet50(), lambda model, x: model(x).float().logsumexp(1).mean()
    if name == "gpt2":
        return transformers.GPT2LMHeadModel(transformers.GPT2Config()), lambda model, x: model(x, labels=x).loss
    encoder = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(name))
    return encoder, lambda model, x: model(x).last_hidden_state.float().square().mean()


def fit(name, shape):
    with torch.device("cuda"):
        model, loss_of = model_and_loss(name)
        batch = torch.zeros(shape, dtype=torch.float32 if name == "resnet50" else torch.long)
    optimizer = torch.optim.AdamW(model.train().parameters())
    with GPUDiag(verbose=False) as diag:
        for x in diag.track([batch] * 5, model=model):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = loss_of(model, x)
            loss.backward()
            optimizer.step()
    last().save("run")
    return diag.report.memory["peak"]


@pytest.mark.parametrize(("name", "shape"), PEAKS_MIB, ids=[f"{name}-{shape[0]}" for name, shape in PEAKS_MIB])
def test_the_peak_is_the_real_cards(gpu, name, shape):
    assert gpu(lambda: fit(name, shape), **T4) == pytest.approx(PEAKS_MIB[name, shape], rel=0.055)


def test_the_real_peak_at_twice_the_batch_is_predicted(gpu, tmp_path):
    gpu(lambda: fit("resnet50", (16, 3, 224, 224)), **T4)
    run = read(tmp_path / "run")
    predicted = measured_demand(evidence_of(run, run.fits[-1])).peak_mib(32)
    assert predicted == pytest.approx(PEAKS_MIB["resnet50", (32, 3, 224, 224)], rel=0.05)
