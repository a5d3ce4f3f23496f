"""A context takes hundreds of MiB of a card, so none of our threads may open one on a card that does not train."""

import time

import pytest
import torch
from fits import module, network, trainer
from torch.utils.data import DataLoader

from gpu_callbacks import GPUDiag, last

SECOND_CARD = "cuda:1"


def batches_until_the_queue_was_read():
    """Tokens and their mask, on the GPU and on the CPU, so that every instrument has something to look at."""
    tokens = torch.ones(4, 4, dtype=torch.int64)
    for _ in range(3000):
        yield tokens.to(SECOND_CARD), tokens.to(SECOND_CARD), tokens
        time.sleep(0.01)
        if any(site.gpu_busy is not None for site in last()._data.fits[-1].sites):
            return
    raise AssertionError("the stack sampler never asked the GPU")


def contexts():
    import gpusim

    return gpusim.counters()["contexts"]


@pytest.mark.parametrize("sets_device", [True, False], ids=["as a rank does", "with the current device left at 0"])
def test_a_plain_loop(gpu, sets_device):
    def job():
        if sets_device:
            torch.cuda.set_device(SECOND_CARD)
        net = network().to(SECOND_CARD)
        with GPUDiag(out="run") as diag:
            for _ in diag.track(batches_until_the_queue_was_read(), model=net):
                net(torch.zeros(4, 4, device=SECOND_CARD)).sum().backward()
        return contexts(), torch.cuda.current_device()

    assert gpu(job, gpus=2) == (1, int(sets_device))


def test_a_fit_that_our_own_thread_ends(gpu):
    def job():
        diag = GPUDiag()
        list(diag.track(batches_until_the_queue_was_read(), model=network().to(SECOND_CARD)))
        del diag
        while not last()._data.fits[-1].finished:
            time.sleep(0.05)
        return contexts()

    assert gpu(job, gpus=2) == 1


def test_lightning(gpu, tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((torch.zeros(4, 4), torch.zeros(4).long()) for _ in batches_until_the_queue_was_read())

    def job():
        runs = trainer(tmp_path, GPUDiag(), accelerator="gpu", devices=[1], max_epochs=1, limit_val_batches=0)
        runs.fit(module(), DataLoader(Stream(), None))
        return contexts()

    assert gpu(job, gpus=2) == 1
