"""What a fit records of the user's loaders, batches and machine."""

import shutil

import pytest
import torch
from fits import LIGHTNINGS, Points, module, needs, quiet, trainer
from torch.utils.data import BatchSampler, DataLoader

from gpu_callbacks.record.host import free_shared_memory_mib
from gpu_callbacks.record.objects import describe_loader


def facts(diag):
    return diag._history.recordings[-1].fit


def through_fabric(loader):
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup_dataloaders(loader)


def through_accelerate(loader, **arguments):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, **{"num_processes": 1, "process_index": 0, **arguments})


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(through_fabric, marks=needs("lightning")),
        pytest.param(through_accelerate, marks=needs("accelerate")),
    ],
)
def test_track_sees_through_a_frameworks_loader(wrap):
    with quiet() as diag:
        list(diag.track(wrap(DataLoader(Points(16), 8, num_workers=1))))
    assert (set(diag.steps.num_workers), facts(diag).loaders["train"].batch_size) == ({1}, 8)


@needs("accelerate")
@pytest.mark.parametrize(("split", "size"), [(False, 8), (True, 4)])
def test_the_batch_size_is_that_of_one_rank(split, size):
    loader = through_accelerate(DataLoader(Points(), 8), num_processes=2, split_batches=split)
    assert describe_loader(loader).batch_size == len(next(iter(loader))[0]) == size


def test_a_batch_sampler_given_as_the_sampler_tells_the_size():
    assert describe_loader(DataLoader(Points(), None, sampler=BatchSampler(range(64), 8, False))).batch_size == 8


@pytest.mark.parametrize("package", LIGHTNINGS)
def test_lightnings_teardown_is_not_training(package, tmp_path):
    class TearsDown(type(module(package))):
        def on_fit_end(self):
            self.ended_s = diag._history.recordings[-1].now()

    trainer(tmp_path, diag := quiet(), package).fit(model := TearsDown(), DataLoader(Points(), 8))
    assert diag.steps.time_s.max() <= facts(diag).trained_s <= model.ended_s


def test_free_shared_memory_is_unknown_where_there_is_none(tmp_path):
    assert free_shared_memory_mib(tmp_path / "absent") is None
    assert free_shared_memory_mib(tmp_path) == pytest.approx(shutil.disk_usage(tmp_path).free / 2**20, rel=0.05)


@pytest.mark.any_gpu
def test_a_batch_that_arrives_on_the_gpu(gpu):
    def job():
        with quiet() as diag:
            for _ in range(2):
                list(diag.track([(torch.zeros(2**19, device="cuda"), torch.zeros(2**18))]))
        loader = diag._history.recordings[-1].fit.loaders["train"]
        return loader.batch_gpu_mib, loader.batch_mib

    assert gpu(job) == (2, 1)
