"""What a dataset holds is found without running or changing it."""

import contextlib
import gzip
import io
import logging
import mmap
import sqlite3
import sys
import tarfile
import threading
import zipfile
from functools import partial
from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

import gpu_callbacks
from gpu_callbacks.model.facts import Loader
from gpu_callbacks.record.data.datasets import Datasets
from gpu_callbacks.record.data.image_headers import ImageClues
from gpu_callbacks.record.data.reachable import MOST_OBJECTS, Walk

device = "cuda"  # as a script has it, for its training loop


def facts_of(loader):
    datasets, facts = Datasets({}), Loader()
    datasets.examine("train", loader)
    for thread in threading.enumerate():
        if thread.name == "gpudiag-call":
            thread.join(10)
    datasets.fill({"train": facts})
    return facts


class Uses:
    def __init__(self, used, **unused):
        self.used = used
        vars(self).update(unused)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.read(index)

    def read(self, index):
        return self.used[index]


def wrapped(dataset):
    return DataLoader(Subset(ConcatDataset([Uses([0]), dataset]), [0]))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "cats").mkdir()
    for number in range(3):
        Image.new("RGB", (100, 75)).save(f"cats/{number}.jpg")
    (tmp_path / "rows.txt").write_text("a row\n")
    zipfile.ZipFile("rows.zip", "w").close()
    tarfile.open("rows.tgz", "w:gz").close()
    gzip.open("rows.gz", "w").close()
    np.savez("rows.npz", x=[1])
    np.save("rows.npy", [1])
    with h5py.File("rows.h5", "w") as file:
        file["x"] = [1]
    return tmp_path


@pytest.mark.parametrize(
    ("opener", "name"),
    [
        (partial(open, "rows.txt"), "file"),
        (partial(open, "rows.txt", "rb"), "file"),
        (partial(zipfile.ZipFile, "rows.zip"), "zipfile.ZipFile"),
        (partial(tarfile.open, "rows.tgz"), "tarfile.TarFile"),
        (partial(gzip.open, "rows.gz"), "gzip.GzipFile"),
        (partial(np.load, "rows.npz"), "numpy.NpzFile"),
        (partial(h5py.File, "rows.h5"), "h5py.File"),
        (partial(sqlite3.connect, "rows.db"), "sqlite3.Connection"),
        (partial(Image.open, "cats/0.jpg"), "PIL.JpegImageFile"),
    ],
)
def test_an_open_file_is_named(folder, opener, name):
    with contextlib.closing(opener()) as file:
        assert facts_of(wrapped(Uses(file))).open_file == name
        assert facts_of(DataLoader([0], collate_fn=lambda rows: file)).open_file == name


def test_files_that_workers_cannot_disturb_are_not_named(folder):
    logger = logging.Logger("rows")
    logger.addHandler(logging.StreamHandler(sys.__stderr__))
    with open("rows.txt", "rb") as closed:
        pass
    with open("log.txt", "w") as log, open("rows.txt", "rb") as behind_the_map:
        mapped = mmap.mmap(behind_the_map.fileno(), 0, access=mmap.ACCESS_READ)
        in_memory = zipfile.ZipFile(io.BytesIO((folder / "rows.zip").read_bytes()))
        harmless = [log, logger, closed, mapped, in_memory, sys.__stdin__, np.load("rows.npy", mmap_mode="r")]
        assert facts_of(wrapped(Uses(harmless, file=behind_the_map))).open_file is None


class Moves(Uses):
    def read(self, index):
        return self.used.cuda()


class MovesToTheGlobal(Uses):
    def read(self, index):
        return self.used.to(device)


class MovesToItsOwn(Uses):
    def read(self, index):
        return self.used.to(self.device)


class ReadsSettings(Uses):
    def read(self, index):
        return self.used.size, self.more["size"]


def collate_to(rows, device):
    return torch.stack(rows).to(device)


@pytest.mark.parametrize(
    ("loader", "expected"),
    [
        (wrapped(Moves(None)), True),
        (wrapped(MovesToTheGlobal(None)), True),
        (wrapped(MovesToItsOwn(None, device=torch.device("cuda", 0))), True),
        (DataLoader([0], collate_fn=partial(collate_to, device="cuda:1")), True),
        (DataLoader([0], collate_fn=MovesToItsOwn(None, device="cuda").read), True),
        (wrapped(MovesToItsOwn(None, device="cpu")), False),
        (wrapped(Uses([0], device="cuda")), False),
        (wrapped(ReadsSettings(SimpleNamespace(size=1, device="cuda"), more={"size": 1, "device": "cuda"})), False),
        (wrapped(TensorDataset(torch.zeros(4))), False),
    ],
)
def test_code_that_makes_cuda_tensors_is_seen_without_cuda(loader, expected):
    assert facts_of(loader).holds_cuda is expected
    assert not torch.cuda.is_initialized()


@pytest.mark.any_gpu
def test_cuda_tensors_and_modules_are_found_where_workers_would_meet_them(gpu):
    def look():
        from fastai.data.all import Datasets as FastaiDatasets
        from fastai.data.all import TfmdDL, Transform
        from test_datasets import ReadsSettings, Uses, facts_of, wrapped

        rows, net = torch.zeros(4, 2, device="cuda"), torch.nn.Sequential(torch.nn.Linear(2, 2)).cuda()
        module = ReadsSettings(SimpleNamespace(size=1), more={}, trainer=SimpleNamespace(model=net))

        class Embed(Transform):
            def encodes(self, index):
                return rows[index]

        holding = [
            TfmdDL([0, 1], bs=2, after_item=Embed()),
            wrapped(TensorDataset(rows)),
            wrapped(Uses([{"x": rows[0]}] * 10**6)),
            wrapped(Uses([0], encoder=net)),
            DataLoader([0], collate_fn=lambda batch: net(batch)),
            TfmdDL(TensorDataset(rows), bs=2),
            TfmdDL(FastaiDatasets(range(4), [[lambda index: rows[index]]]), bs=2),
            TfmdDL([0, 1], bs=2, after_item=lambda index: rows[index]),
        ]
        free = [
            DataLoader([0], collate_fn=module.read),
            wrapped(module),
            TfmdDL([torch.zeros(2)] * 4, bs=2, device="cuda", after_batch=lambda batch: batch + rows[0]),
        ]
        return [[facts_of(loader).holds_cuda for loader in loaders] for loaders in (holding, free)]

    assert gpu(look) == [[True] * 8, [False] * 3]


@pytest.mark.any_gpu
def test_a_batch_that_arrives_on_the_gpu_was_made_there_unless_a_wrapper_moved_it(gpu):
    def fit():
        from accelerate import Accelerator

        made_there = DataLoader([torch.zeros(2)] * 4, collate_fn=lambda rows: torch.stack(rows).to(0))
        moved = Accelerator().prepare(DataLoader([torch.zeros(2)] * 4))
        with gpu_callbacks.GPUDiag(verbose=False) as diag:
            list(diag.track(made_there))
            list(diag.track(moved, stage="valid"))
        diag.save("run")

    gpu(fit)
    assert [loader.holds_cuda for loader in saved_loaders(gpu.folder / "run").values()] == [True, False]


def saved_loaders(folder):
    from gpu_callbacks.readers.load import read

    return read(folder).fits[0].loaders


class Numbered(Uses):
    def read(self, index):
        return Image.open(f"{self.used}/{index}.jpg")


def test_images_are_described_however_the_dataset_names_them(folder):
    from fastai.vision.all import ImageDataLoaders
    from torchvision.datasets import ImageFolder

    blob = (folder / "cats/0.jpg").read_bytes()
    datasets = [
        ImageFolder(folder),
        Uses(sorted(folder.glob("cats/*"))),
        Uses(pd.DataFrame({"label": [0], "name": ["0.jpg"]}), root="cats"),
        Uses(np.array(["cats/0.jpg"])),
        Uses([blob] * 10**6),
        Uses(io.BytesIO(blob)),
        Numbered("cats"),
    ]
    fastai_loaders = ImageDataLoaders.from_folder(folder, valid_pct=0.4, bs=1, device="cpu")
    loaders = [*map(wrapped, datasets), fastai_loaders.train]
    assert [facts_of(loader).image for loader in loaders] == ["100×75 JPEG"] * len(loaders)


def test_what_is_no_image_is_not_described(folder):
    (folder / "empty.png").touch()
    for items in (["missing.jpg", "a\0.jpg"], ["empty.png"], [b"\xff\xd8\xff", b"\x89PNG", b"RIFF0000WAVE"], ["cats"]):
        assert facts_of(wrapped(Uses(items))).image is None


def test_image_files_are_read_on_another_thread(folder, monkeypatch):
    monkeypatch.setattr(ImageClues, "describe", lambda _: threading.current_thread().name)
    assert facts_of(wrapped(Uses(["cats/0.jpg"]))).image == "gpudiag-call"


def test_none_of_the_users_code_runs():
    calls = []

    def note(*arguments, **named):
        calls.append(arguments)

    hooks = dict.fromkeys(("__getattribute__", "__getitem__", "__iter__", "__len__", "__eq__", "__bool__"), note)
    properties = dict.fromkeys(("__class__", "__dict__", "used", "is_cuda"), property(note))
    spies = [type("Spy", (base,), hooks | properties)() for base in (object, list, dict, tuple, str)]
    tensor = torch.zeros(1).as_subclass(type("Spy", (torch.Tensor,), {"__torch_function__": classmethod(note)}))
    loader = wrapped(Uses([*spies, tensor]))
    calls.clear()
    assert facts_of(loader) == Loader()
    assert not calls


def test_the_walk_is_bounded():
    tree = [0]
    for _ in range(6):
        tree = [[*tree] for _ in range(16)]
    chain = None
    for _ in range(2 * MOST_OBJECTS):
        chain = Uses(chain)
    assert len(list(Walk([[str(number) for number in range(10**5)]]))) < 10
    assert len(list(Walk([tree]))) <= len(list(Walk([chain]))) == MOST_OBJECTS


def test_the_facts_are_those_of_the_first_pass_and_outlast_the_others(folder):
    class OpensOnUse(Uses):
        def read(self, index):
            self.used = self.used or zipfile.ZipFile("rows.zip")
            return index

    class KeepsOpen(Uses):
        def read(self, index):
            return len(self.used.namelist())

    train, valid = KeepsOpen(zipfile.ZipFile("rows.zip")), OpensOnUse(None)
    with gpu_callbacks.GPUDiag(verbose=False, on_cpu="ignore") as diag:
        for _ in range(3):
            list(diag.track(DataLoader(train)))
            list(diag.track(DataLoader(valid), stage="valid"))
    assert [loader.open_file for loader in saved_loaders(diag.save("run")).values()] == ["zipfile.ZipFile", None]
