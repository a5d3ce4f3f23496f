"""Jobs after public reports of an idle GPU, written without sight of the rules or of what they say of these jobs."""

import gc
import math
import random

import h5py
import numpy as np
import torch
import torch.nn.functional as F
from board.job import job
from board.kit import DEVICE, TextModel, fastai_fit, lightning_fit, mlp, plain_fit, resnet
from scipy import ndimage
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from torch import nn

LOADER = ["data.cpu-bound"]
HOST_CODE = ["loop.host-code"]
CALLBACK = ["loop.host-code", "loop.callbacks"]


class Samples:
    """A dataset that calls `load` with each index."""

    def __init__(self, count, load):
        self.count, self.load = count, load

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def same_size_net(convolution, inputs, width, outputs):
    """Gives scores for each pixel, or for each frame of a recording."""
    layers = [convolution(inputs, width, 3, padding=1), nn.ReLU()]
    for _ in range(3):
        layers += [convolution(width, width, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*layers, convolution(width, outputs, 1))


def smooth_noise(side):
    noise = ndimage.gaussian_filter(np.random.rand(side, side), 6)
    return ((noise - noise.min()) / np.ptp(noise)).astype(np.float32)


def organ_masks(side, organs):
    return np.stack([smooth_noise(side) > 0.6 for _ in range(organs)])


def signed_distances(masks):
    outside = [ndimage.distance_transform_edt(~mask) for mask in masks]  # slow: distance_maps
    inside = [ndimage.distance_transform_edt(mask) for mask in masks]  # slow: distance_maps
    return torch.from_numpy(np.float32(outside) - np.float32(inside))  # slow: distance_maps


@job(unpacking=LOADER)
def whole_volume_for_a_slice(setup):
    """Each slice decompresses its whole scan (MIC-DKFZ/nnUNet#566). Cure: map an uncompressed copy."""
    scan = np.random.randint(1024, size=(16, 96, 96), dtype=np.int16)
    np.savez_compressed(setup.folder / "scan.npz", scan=scan)
    np.save(setup.folder / "scan.npy", scan)
    mapped = np.load(setup.folder / "scan.npy", mmap_mode="r")

    def load(index):
        volume = mapped if setup.cured("unpacking") else np.load(setup.folder / "scan.npz")["scan"]  # slow: unpacking
        depth = index % 13
        return torch.from_numpy(np.array(volume[depth : depth + 3, 32:64, 32:64], np.float32)), index % 10

    return fastai_fit(setup, resnet(), Samples(896, load), 1, batch_size=32)


@job(distance_maps=HOST_CODE)
def boundary_loss(setup):
    """The loss computes distance maps at each step (JunMa11/SegLossOdyssey#42). Cure: compute them once."""
    scan, masks = torch.from_numpy(smooth_noise(128))[None], [organ_masks(128, 3) for _ in range(16)]
    stored_maps = torch.stack([signed_distances(mask) for mask in masks]).to(DEVICE)
    loader = setup.loader(Samples(320, lambda index: (scan, index % len(masks))), batch_size=8, shuffle=True)
    net = same_size_net(nn.Conv2d, 1, 128, 3).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), 0.01)

    def fit(diag):
        with diag:
            for scans, cases in diag.track(loader, model=net):
                probabilities = net(scans.to(DEVICE)).sigmoid()
                if setup.cured("distance_maps"):
                    maps = stored_maps[cases.to(DEVICE)]
                else:
                    maps = torch.stack([signed_distances(masks[case]) for case in cases])  # slow: distance_maps
                optimizer.zero_grad()
                (probabilities * maps.to(DEVICE)).mean().backward()
                optimizer.step()

    return fit


def edit_distance(heard, said):
    above = list(range(len(said) + 1))
    for row_number, letter in enumerate(heard, 1):  # slow: error_rate
        row = [row_number]
        for column, wanted in enumerate(said):  # slow: error_rate
            row.append(min(row[-1] + 1, above[column + 1] + 1, above[column] + (letter != wanted)))  # slow: error_rate
        above = row
    return above[-1]


@job(error_rate=[*CALLBACK, "loop.validation"])
def error_rate_report(setup):
    """Validation scores every transcript in Python (mozilla/DeepSpeech#187). Cure: score one batch, at the end."""
    from lightning.pytorch import Callback

    class ErrorRate(Callback):
        errors = 0

        def on_validation_batch_end(self, trainer, module, outputs, batch, batch_idx):
            if setup.cured("error_rate") and (batch_idx > 0 or trainer.current_epoch + 1 < trainer.max_epochs):
                return
            guesses, transcripts = module.net(batch[0]).argmax(1).tolist(), batch[1].tolist()
            for heard, said in zip(guesses, transcripts, strict=True):
                self.errors += edit_distance(heard, said)  # slow: error_rate

    utterance = torch.randn(40, 128), torch.randint(30, (128,))
    train, valid = setup.loader([utterance] * 352, batch_size=32), setup.loader([utterance] * 128, batch_size=32)
    return lightning_fit(same_size_net(nn.Conv1d, 40, 1152, 30), train, 3, valid, callbacks=[ErrorRate()])


@job(sequences=[*LOADER, *HOST_CODE])
def replay_buffer(setup):
    """A replay buffer cuts out its sequences one by one (astooke/rlpyt#180). Cure: index them all at once."""
    capacity, length, size = 50_000, 8, setup.change.get("batch_size", 2048)
    observations, actions = torch.randn(capacity, 16), torch.randint(10, (capacity,))

    def one_by_one(starts):
        sequences = torch.empty(size, length, 16)
        for place, start in enumerate(starts):  # slow: sequences
            steps = torch.arange(start, start + length) % capacity  # slow: sequences
            sequences[place] = observations[steps]  # slow: sequences
        return sequences

    def all_at_once(starts):
        steps = (starts.numpy()[:, None] + np.arange(length)) % capacity
        return torch.from_numpy(observations.numpy()[steps])

    def batches():
        extract = all_at_once if setup.cured("sequences") else one_by_one
        for _ in range(81_920 // size):
            starts = torch.randint(capacity, (size,))
            yield extract(starts).flatten(1), actions[starts]  # slow: sequences

    return plain_fit(mlp(length * 16, 4096), batches(), 1)


@job(warping=["data.no-cores"])
def elastic_warps(setup):
    """Workers on every core warp the scans (MIC-DKFZ/nnUNet#3063). Cure: warp each batch on the GPU."""
    side = 80
    scan, pixels = np.stack([smooth_noise(side) for _ in range(3)]), np.mgrid[:side, :side]

    def load(index):
        if setup.cured("warping"):
            return torch.from_numpy(scan), index % 10
        shifts = ndimage.gaussian_filter(np.random.randn(2, side, side), (0, 8, 8))  # slow: warping
        warped = [ndimage.map_coordinates(channel, pixels + 60 * shifts) for channel in scan]  # slow: warping
        return torch.from_numpy(np.stack(warped)), index % 10

    class Warp(nn.Module):
        def forward(self, scans):
            line = torch.linspace(-1, 1, side, device=scans.device)
            grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
            shifts = F.interpolate(torch.randn(len(scans), 2, 5, 5, device=scans.device), side, mode="bilinear")
            return F.grid_sample(scans, grid + 0.05 * shifts.permute(0, 2, 3, 1), "nearest", align_corners=True)

    net = nn.Sequential(Warp(), resnet()) if setup.cured("warping") else resnet()
    return lightning_fit(net, setup.loader(Samples(1152, load), batch_size=32, num_workers=2), 1)


@job(chunks=LOADER, matching=HOST_CODE)
def hdf5_chunks_and_matching(setup):
    """Images lie in large HDF5 chunks (autonomousvision/LaRa#9), and SciPy matches boxes (facebookresearch/detr#562).

    Cures: read the file once; take each box's nearest query, on the GPU.
    """
    count, queries, path = 768, 300, setup.folder / "images.h5"
    images = np.random.randint(64, size=(count, 3, 32, 32), dtype=np.uint8)
    with h5py.File(path, "w") as file:
        file.create_dataset("images", data=images, chunks=(64, 3, 32, 32), compression="gzip")
    anchors, boxes = np.random.rand(queries, 4), np.random.rand(200, 4)
    gpu_anchors, gpu_boxes = (torch.tensor(array, dtype=torch.float32, device=DEVICE) for array in (anchors, boxes))

    def load(index):
        if setup.cured("chunks"):
            return torch.from_numpy(images[index]).float(), 0
        with h5py.File(path) as file:  # slow: chunks
            return torch.from_numpy(file["images"][index]).float(), 0  # slow: chunks

    def match(offsets):
        if setup.cured("matching"):
            return (gpu_boxes[:, None] - (gpu_anchors + offsets)[:, None]).abs().sum(3).argmin(2)
        chosen = []
        for guesses in anchors + offsets.cpu().numpy():  # slow: matching
            chosen.append(linear_sum_assignment(cdist(boxes, guesses, "cityblock"))[1])  # slow: matching
        return torch.from_numpy(np.stack(chosen)).to(DEVICE)

    def set_loss(output, _):
        offsets = output.view(-1, queries, 4)
        chosen = match(offsets.detach())  # slow: matching
        return ((gpu_anchors + offsets).gather(1, chosen[..., None].expand(-1, -1, 4)) - gpu_boxes).abs().mean()

    loader = setup.loader(Samples(count, load), batch_size=32, shuffle=True)
    return plain_fit(resnet(classes=4 * queries), loader, 1, set_loss)


@job(curves=LOADER, lesions=CALLBACK)
def curves_and_lesions(setup):
    """Each scan gets a finely drawn intensity curve (Kaiseem/SLAug#2), and a metric walks the connected components
    (Lightning-AI/pytorch-lightning#3050).

    Cures: draw the curve with fewer points; count all components in one call.
    """
    from lightning.pytorch import Callback

    scan, mask = smooth_noise(128), np.random.rand(128, 128) > 0.98
    target, points = torch.from_numpy(mask).long(), 1000 if setup.cured("curves") else 100_000

    def load(index):
        controls = np.array([[0, *np.random.rand(2), 1] for _ in range(2)])
        t = np.linspace(0, 1, points)  # slow: curves
        basis = np.array([math.comb(3, k) * t**k * (1 - t) ** (3 - k) for k in range(4)])  # slow: curves
        before, after = np.sort(np.einsum("ck,kp->cp", controls, basis))  # slow: curves
        return torch.from_numpy(np.float32(np.interp(scan, before, after)))[None], target  # slow: curves

    class LesionRecall(Callback):
        found = 0

        @torch.no_grad()
        def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
            for guess in module.net(batch[0]).argmax(1).cpu().numpy():
                components, count = ndimage.label(mask)  # slow: lesions
                if setup.cured("lesions"):
                    self.found += np.count_nonzero(np.bincount(components.ravel(), guess.ravel())[1:])
                    continue
                for number in range(1, count + 1):  # slow: lesions
                    self.found += guess[components == number].sum() > 0  # slow: lesions

    loader = setup.loader(Samples(176, load), batch_size=8)
    return lightning_fit(same_size_net(nn.Conv2d, 1, 112, 2), loader, 1, callbacks=[LesionRecall()])


@job(reopening=LOADER, pictures=CALLBACK)
def reopened_arrays_and_pictures(setup):
    """Each sample opens its arrays again (torchmd/torchmd-net#235), and each step writes to TensorBoard
    (victoresque/pytorch-template#60).

    Cures: keep the arrays in memory; write one picture an epoch.
    """
    from fastai.basics import Callback
    from torch.utils.tensorboard import SummaryWriter

    count, paths = 704, [setup.folder / f"{band}.npy" for band in ("red", "green", "blue")]
    for path in paths:
        np.save(path, np.random.rand(count, 16, 16).astype(np.float32))
    in_memory = [np.load(path) for path in paths]
    writer, gallery = SummaryWriter(setup.folder / "logs"), np.random.rand(3, 448, 448).astype(np.float32)

    def load(index):
        bands = in_memory
        if not setup.cured("reopening"):
            bands = [np.load(path, mmap_mode="r") for path in paths]  # slow: reopening
        return torch.from_numpy(np.array([band[index] for band in bands])), index % 10  # slow: reopening

    class ShowInputs(Callback):
        def after_batch(self):
            if self.training and (self.iter == 0 or not setup.cured("pictures")):
                writer.add_image("inputs", gallery, self.train_iter)  # slow: pictures

    return fastai_fit(setup, resnet(), Samples(count, load), 1, batch_size=32, callbacks=[ShowInputs()])


@job(negatives=LOADER, collecting=["loop.cache-clearing", "loop.callbacks"])
def negatives_and_collecting(setup):
    """Negatives are drawn from a set of all unseen items (recommenders-team/recommenders#1379), and a callback
    collects garbage (huggingface/peft#2894).

    Cures: draw from all items and reject the seen ones; do not collect.
    """
    from fastai.basics import Callback

    items = 30_000
    catalogue, histories = set(range(items)), [random.sample(range(items), 86) for _ in range(1536)]

    def load(user):
        seen = set(histories[user])
        if setup.cured("negatives"):
            negatives = []
            while len(negatives) < 9:
                if (item := random.randrange(items)) not in seen:
                    negatives.append(item)
        else:
            negatives = random.sample(list(catalogue - seen), 9)  # slow: negatives
        *history, latest = histories[user]
        negatives.insert(user % 10, latest)
        return torch.tensor(history + negatives), user % 10

    class FreeMemory(Callback):
        def after_batch(self):
            if self.iter % 6 == 5 and not setup.cured("collecting"):
                gc.collect()  # slow: collecting
                torch.cuda.empty_cache()  # slow: collecting

    net = TextModel(512, 3)
    net.embed = nn.Embedding(items, 512)
    return fastai_fit(setup, net, Samples(len(histories), load), 1, batch_size=64, callbacks=[FreeMemory()])


@job()
def ok_copy_looks_slow(setup):
    """The host spends most of each step in a copy that waits for the last step's kernels (pytorch/pytorch#45022)."""
    image = torch.rand(3, 64, 64)
    loader = setup.loader(Samples(896, lambda index: (image, index % 10)), batch_size=32)
    return plain_fit(resnet(side=384), loader, 1)


@job()
def ok_distance_maps_without_workers(setup):
    """The training process computes distance maps while the GPU runs the last step (LIVIAETS/boundary-loss#59)."""
    scan, masks = torch.from_numpy(smooth_noise(128))[None], organ_masks(128, 2)

    def load(index):
        return scan, signed_distances(masks).argmin(0)

    return lightning_fit(same_size_net(nn.Conv2d, 1, 224, 2), setup.loader(Samples(272, load), batch_size=8), 1)
