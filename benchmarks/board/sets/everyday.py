"""Jobs that do ordinary work with ordinary libraries."""

import copy
import io
import random
import zipfile

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from board.job import job
from board.kit import (
    DEVICE,
    TextModel,
    Thumbnails,
    convnet_1d,
    fastai_fit,
    jpeg,
    lightning_fit,
    mlp,
    plain_fit,
    resnet,
)
from matplotlib.figure import Figure
from PIL import Image
from scipy.signal import resample_poly
from sklearn.metrics import precision_recall_fscore_support, roc_auc_score
from tokenizers import BertWordPieceTokenizer
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset
from torchvision import transforms

LOADER = ["data.cpu-bound"]
HOST_CODE = ["loop.host-code"]
CALLBACK = ["loop.host-code", "loop.callbacks"]


class Photos:
    """Copies of one JPEG file, which are decoded and shrunk."""

    def __init__(self, folder, count, width, height):
        self.path, self.count = folder / f"{width}x{height}.jpg", count
        self.path.write_bytes(jpeg(width, height))
        self.transform = transforms.Compose([transforms.Resize((48, 48)), transforms.ToTensor()])

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        image = Image.open(self.path).convert("RGB")  # slow: large_photos
        return self.transform(image), index % 10  # slow: large_photos


@job(archive=LOADER)
def shared_archive(setup):
    """Photographs come from one open zip file, which forked workers would garble. Cure: decode them once."""
    photo, count = jpeg(400, 300), 448
    with zipfile.ZipFile(setup.folder / "photos.zip", "w") as packing:
        for index in range(count):
            packing.writestr(f"{index}.jpg", photo)

    class Archive:
        def __init__(self):
            self.archive = zipfile.ZipFile(setup.folder / "photos.zip")

        def __len__(self):
            return count

        def __getitem__(self, index):
            image = Image.open(io.BytesIO(self.archive.read(f"{index}.jpg")))  # slow: archive
            pixels = np.array(image.resize((32, 32)), np.float32)  # slow: archive
            return torch.from_numpy(pixels).permute(2, 0, 1), index % 10

    photos = Archive()
    if setup.cured("archive"):
        photos = [photos[index] for index in range(count)]
    return plain_fit(resnet(), setup.loader(photos, batch_size=32, shuffle=True), 3)


@job(large_photos=[*LOADER, "loop.validation"])
def slow_validation_loader(setup):
    """Validation is a small part of the fit, and its few photographs are large. Cure: shrink them beforehand."""
    size = (64, 48) if setup.cured("large_photos") else (1600, 1200)
    valid = setup.loader(Photos(setup.folder, 96, *size), batch_size=8)
    return lightning_fit(resnet(side=320), setup.loader(Thumbnails(640), batch_size=32), 2, valid)


@job(collating=LOADER)
def slow_collate(setup):
    """The collate function fills its tensors token by token. Cure: pad the batch in one call."""
    rows = [(np.random.randint(1, 1000, random.randint(64, 128)).tolist(), index % 10) for index in range(1920)]

    def token_by_token(batch):
        tokens = torch.zeros(len(batch), max(len(row) for row, _ in batch), dtype=torch.long)
        for place, (row, _) in enumerate(batch):  # slow: collating
            for position, token in enumerate(row):  # slow: collating
                tokens[place, position] = token  # slow: collating
        return tokens, torch.tensor([label for _, label in batch])

    def at_once(batch):
        tokens = pad_sequence([torch.tensor(row) for row, _ in batch], batch_first=True)
        return tokens, torch.tensor([label for _, label in batch])

    loader = setup.loader(rows, batch_size=64, collate_fn=at_once if setup.cured("collating") else token_by_token)
    return lightning_fit(TextModel(256, 4), loader, 2)


@job(numpy_values=CALLBACK)
def numpy_lists(setup):
    """A callback turns NumPy's scores into Python's floats, which waits for no GPU. Cure: stay in NumPy."""
    from fastai.basics import Callback

    class MeanConfidence(Callback):
        total = 0.0

        def after_batch(self):
            scores = self.pred.detach().cpu().numpy()
            if setup.cured("numpy_values"):
                self.total += scores.max(1).sum()
                return
            for row in scores:  # slow: numpy_values
                self.total += max(row.tolist())  # slow: numpy_values
                self.total += sum(float(score) for score in row if score > 1)  # slow: numpy_values

    net = resnet(side=160, classes=5000)
    return fastai_fit(setup, net, Thumbnails(2560), 1, batch_size=64, callbacks=[MeanConfidence()])


@job(augmenting=LOADER, checkpoints=["loop.checkpoint"])
def augmenting_and_checkpoints(setup):
    """Images are augmented at full size, and each short epoch is saved. Cures: shrink first; save the last."""
    from lightning.pytorch.callbacks import ModelCheckpoint

    image, epochs = Image.open(io.BytesIO(jpeg(200, 200))).convert("RGB"), 4
    augment = [transforms.ColorJitter(0.4, 0.4, 0.4, 0.1), transforms.RandomRotation(15)]
    shrink = transforms.Resize(32)
    steps = [shrink, *augment] if setup.cured("augmenting") else [*augment, shrink]
    transform = transforms.Compose([*steps, transforms.ToTensor()])

    class Augmented:
        def __len__(self):
            return 84

        def __getitem__(self, index):
            return transform(image), index % 10  # slow: augmenting

    saving = ModelCheckpoint(setup.folder, every_n_epochs=epochs if setup.cured("checkpoints") else 1)
    loader = setup.loader(Augmented(), batch_size=12)
    settings = {"callbacks": [saving], "optimizer": torch.optim.AdamW, "enable_checkpointing": True}
    return lightning_fit(resnet(side=352), loader, epochs, **settings)


@job(tokenising=LOADER, scores=HOST_CODE)
def tokenising_and_scores(setup):
    """Long texts are tokenised at each use, and scikit-learn scores each batch. Cures: do each of them once."""
    words = ["".join(random.choices("abcdefghij", k=5)) for _ in range(900)]
    vocabulary = dict.fromkeys(["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words])
    tokenizer = BertWordPieceTokenizer({word: index for index, word in enumerate(vocabulary)})
    texts = [" ".join(random.choices(words, k=400)) for _ in range(480)]

    class Reviews:
        def __len__(self):
            return len(texts)

        def __getitem__(self, index):
            tokens = tokenizer.encode(texts[index]).ids  # slow: tokenising
            return torch.tensor(tokens[:128]), index % 10

    def score(step, output, y):
        if step == 0 or not setup.cured("scores"):
            scores, truth = output.detach().cpu().numpy(), np.arange(len(y)) % 10
            precision_recall_fscore_support(truth, scores.argmax(1), zero_division=0)  # slow: scores
            for label in range(10):
                roc_auc_score(truth == label, scores[:, label])  # slow: scores

    reviews = Reviews()
    if setup.cured("tokenising"):
        reviews = [reviews[index] for index in range(len(texts))]
    return plain_fit(TextModel(512, 3), setup.loader(reviews, batch_size=32), 2, after_step=score)


@job(resampling=LOADER, figures=CALLBACK)
def resampling_and_figures(setup):
    """Clips are resampled at each use, and a callback keeps drawing the loss. Cures: do each of them once."""
    from fastai.basics import Callback

    clip = np.random.randn(44_100).astype(np.float32)
    resampled = resample_poly(clip, 160, 441)

    class Clips:
        def __len__(self):
            return 992

        def __getitem__(self, index):
            wave = resampled if setup.cured("resampling") else resample_poly(clip, 160, 441)  # slow: resampling
            return torch.from_numpy(wave).reshape(16, 1000), index % 10

    class DrawLoss(Callback):
        def after_batch(self):
            if self.iter % 4 == 3 and (self.iter + 1 == self.n_iter or not setup.cured("figures")):
                figure = Figure()  # slow: figures
                figure.subplots().plot(range(self.iter))  # slow: figures
                figure.savefig(setup.folder / "loss.png")  # slow: figures

    Figure().savefig(io.BytesIO())  # so that the fit pays for no import
    return fastai_fit(setup, convnet_1d(16, 256, 5), Clips(), 1, batch_size=32, callbacks=[DrawLoss()])


@job(csv_files=LOADER, snapshots=HOST_CODE)
def csv_files_and_snapshots(setup):
    """Each sample is a CSV file, and each step copies the model. Cures: parse once; load into one copy."""
    paths = [setup.folder / f"{index}.csv" for index in range(16)]
    for path in paths:
        pd.DataFrame(np.random.rand(48, 16)).to_csv(path, index=False)
    tables = [pd.read_csv(path) for path in paths]

    class Recordings:
        def __len__(self):
            return 992

        def __getitem__(self, index):
            number = index % len(paths)
            table = tables[number] if setup.cured("csv_files") else pd.read_csv(paths[number])  # slow: csv_files
            return torch.tensor(table.to_numpy(np.float32)).reshape(3, 16, 16), index % 10

    net = resnet(34, side=160).to(DEVICE)
    snapshots = [copy.deepcopy(net)]
    weights, kept_weights = list(net.state_dict().values()), list(snapshots[0].state_dict().values())

    def snapshot(step, output, y):
        if setup.cured("snapshots"):
            torch._foreach_copy_(kept_weights, weights)
        else:
            snapshots[0] = copy.deepcopy(net)  # slow: snapshots

    return plain_fit(net, setup.loader(Recordings(), batch_size=32), 1, after_step=snapshot)


@job()
def ok_hidden_decoding(setup):
    """A worker decodes photographs faster than the GPU uses them."""
    photos = Photos(setup.folder, 544, 320, 240)
    loader = setup.loader(photos, batch_size=32, num_workers=1, persistent_workers=True, pin_memory=True)
    return lightning_fit(resnet(side=352), loader, 2)


@job()
def ok_reads_its_loss(setup):
    """A wide model on tables. The host spends its time in .item(), while the GPU works."""
    rows = TensorDataset(torch.randn(81_920, 64), torch.randint(10, (81_920,)))
    batches = [rows[indices] for indices in torch.arange(len(rows)).split(2048)]
    losses = []

    def note_loss(step, output, y):
        losses.append(F.cross_entropy(output, y).item())

    return plain_fit(mlp(64, 6144), setup.loader(batches, batch_size=None), 2, after_step=note_loss)


@job()
def ok_light_callback(setup):
    """A callback does a little NumPy at each step of a large model."""
    from fastai.basics import Callback

    class CountGuesses(Callback):
        counts = 0

        def after_batch(self):
            self.counts = self.counts + np.bincount(self.pred.argmax(1).cpu().numpy(), minlength=10)

    return fastai_fit(setup, resnet(side=416), Thumbnails(832), 1, batch_size=32, callbacks=[CountGuesses()])
