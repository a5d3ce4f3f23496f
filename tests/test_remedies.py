"""Each remedy is found on the stacks of real calls, and its code, pasted, gives what the slow way gave."""

import copy
import functools
import http.server
import io
import json
import os
import pickle
import sys
import threading
import urllib.request
from collections import Counter
from dataclasses import replace
from itertools import takewhile
from types import SimpleNamespace

import cv2
import hugging_face
import numpy as np
import pandas as pd
import pytest
import scipy.signal
import soundfile
import torch
import torchmetrics
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision import transforms
from torchvision.transforms import v2

from gpu_callbacks.analysis.advice.remedies import remedy_for
from gpu_callbacks.analysis.advice.remedies.table import CODE_BY_FRAMEWORK, ROWS
from gpu_callbacks.analysis.advice.snippets import runnable
from gpu_callbacks.model.facts import Fit, Gpu, Loader
from gpu_callbacks.model.program import Program, Span
from gpu_callbacks.record.stacks.frames import stack_of
from gpu_callbacks.record.stacks.places import StackReader
from gpu_callbacks.record.stacks.tally import make_site

TEXTS = ["the cat sat", "a dog", "the dog sat on a cat"]


def recorded(work):
    """A fit whose sites are all the places that `work` passes, each with a second for every instruction."""
    reader, counts, top = StackReader(), Counter(), sys._getframe()

    def trace(frame, event, _):
        frame.f_trace_opcodes = frame.f_code.co_filename == __file__
        stack = []
        while frame is not top:
            stack.append((frame.f_code, frame.f_lasti, frame.f_globals))
            frame = frame.f_back
        if event in ("line", "opcode"):
            counts[reader.read(stack)] += 1
        return trace

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(earlier)
    sites = [
        replace(make_site("train", "step", place), seconds=count, first_step=1, last_step=1)
        for place, count in counts.most_common()
    ]
    return Fit(sites=sites, loaders={"train": Loader(batch_size=64, batch_mib=0.1)})


def named(fit, where):
    """The remedies of the sites, largest first. One site stands for those that end in the same function."""
    seconds, remedies = Counter(), {}
    for site in fit.sites:
        key = site.line, site.call if not site.below else None, tuple(site.below)
        if key not in remedies:
            remedies[key] = remedy_for(site, where, fit)
        seconds[remedies[key]] += site.seconds
    return [remedy for remedy, _ in seconds.most_common() if remedy]


def names(work, where):
    return [remedy.name for remedy in named(recorded(work), where)]


MASK_MODES = ("L", "P", "RGB")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    import transformers
    from transformers import BertTokenizerFast

    in_python = getattr(transformers, "BertTokenizerLegacy", transformers.BertTokenizer)  # renamed in release 5

    folder = tmp_path_factory.mktemp("remedies")
    (folder / "photos/cats").mkdir(parents=True)
    photo = Image.radial_gradient("L").convert("RGB").resize((80, 60))
    photo.save(folder / "photos/cats/0.JPG")
    classes = Image.fromarray((np.indices((60, 80)).sum(axis=0) // 7 % 3 * 100).astype(np.uint8))
    for mode in MASK_MODES:
        classes.convert(mode).save(folder / f"photos/{mode}.png")
    soundfile.write(folder / "clip.flac", np.sin(np.arange(800) / 9), 8000)
    table = pd.DataFrame({"name": list("abab"), "label": [0, 1, 2, 0], "size": [0.5, 1.5, 2.5, 3.5]})
    table.to_csv(folder / "table.csv", index=False)
    table.to_json(folder / "table.json")
    table.to_pickle(folder / "table.pickle")
    np.savez(folder / "arrays.npz", x=np.arange(6))
    for number in range(2):
        np.save(folder / f"{number}.npy", np.arange(6) * number)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "a", "dog"]
    (folder / "vocab.txt").write_text("\n".join(words))
    tokenizer = BertTokenizerFast(str(folder / "vocab.txt"))
    tokenizer.save_pretrained(folder / "tokenizer")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield SimpleNamespace(
            folder=folder,
            photo=photo,
            jpeg=str(folder / "photos/cats/0.JPG"),
            table=table,
            tokenizer=tokenizer,
            python_tokenizer=in_python(str(folder / "vocab.txt")),
            url=f"http://127.0.0.1:{server.server_port}/table.csv",
        )
        server.shutdown()


def small_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))
    model(torch.randn(5, 3)).square().sum().backward()
    return model


MODEL, SCORES, LABELS = small_model(), torch.rand(6, 3), torch.arange(6) % 3
LOSS, PIXELS, WAVE = torch.tensor(0.5), np.zeros((8, 8, 3), np.uint8), torch.rand(400)


def load_tokenizer(files):
    return type(files.tokenizer).from_pretrained(files.folder / "tokenizer")


def collate_with_padding(files):
    from transformers import DataCollatorWithPadding

    collate = DataCollatorWithPadding(files.tokenizer)
    return lambda: collate([{"input_ids": [1]}, {"input_ids": [1, 2]}])


def fill_token_by_token(rows):
    batch = torch.zeros(len(rows), max(map(len, rows)), dtype=torch.long)
    for place, row in enumerate(rows):
        for position, token in enumerate(row):
            batch[place, position] = token
    return batch


def encode_with_tokenizers(files):
    from tokenizers import BertWordPieceTokenizer

    word_pieces = BertWordPieceTokenizer(str(files.folder / "vocab.txt"))
    return lambda: word_pieces.encode(TEXTS[0])


def look_up_npz(files):
    archive = np.load(files.folder / "arrays.npz")
    return lambda: archive["x"]


def draw_classes(labels):
    for wanted in range(3):
        np.flatnonzero(np.array(labels) == wanted)


def score_with_sklearn(files):
    from sklearn.metrics import f1_score

    return lambda: f1_score([0, 1], [1, 1])


def grow(kept=SCORES):
    kept = torch.cat([kept, SCORES])


def grow_array(kept=PIXELS):
    kept = np.append(kept, PIXELS)


def use_metric(method, **settings):
    metric = torchmetrics.Accuracy("multiclass", num_classes=3, average="macro", **settings)
    return lambda: getattr(metric, method)(SCORES, LABELS)


def draw_a_figure(files):
    from matplotlib.lines import Line2D

    return lambda: Line2D([0], [1])


def write_to_tensorboard(files, method):
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(files.folder / "board")
    return lambda: getattr(writer, method)("loss", LOSS, 0)


def redraw_a_bar(files):
    from tqdm import tqdm

    bar = tqdm(file=io.StringIO())
    return lambda: bar.set_postfix(loss=1)


def gradient_norm(model):
    total = 0
    for weight in model.parameters():
        total += weight.grad.norm(2).item() ** 2
    return total**0.5


@torch.no_grad()
def average(ema_model, model, decay=0.9):
    for kept, weight in zip(ema_model.parameters(), model.parameters(), strict=True):
        kept.mul_(decay).add_(weight, alpha=1 - decay)


def penalty(model):
    return sum(weight.abs().sum() for weight in model.parameters())


def largest_of_each(scores):
    return [max(row) for row in scores]


def loss_of_one_sample(scores, label):
    return torch.logsumexp(scores, 0) * label


def losses_one_by_one(scores, labels):
    losses = []
    for index in range(len(scores)):
        losses.append(torch.logsumexp(scores[index], 0) * labels[index])
    return torch.stack(losses)


def scaled_step(files):
    model = small_model()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    scaler.scale(LOSS)
    return lambda: scaler.step(optimizer)


def check_for_nan():
    if torch.isnan(LOSS):
        raise FloatingPointError


def branch():
    if LOSS > 1:
        raise OverflowError


def now(work):
    """For work that needs no preparation."""
    return lambda files: functools.partial(work, files)


# The remedy, where the work runs, and a function of the files that prepares the work and returns it.
CASES = [
    ("tokenizer-loading", "loader", now(load_tokenizer)),
    ("python-tokenizer", "loader", now(lambda f: f.python_tokenizer(TEXTS[0]))),
    ("tokenising", "loader", now(lambda f: f.tokenizer(TEXTS[0], padding="max_length", max_length=8))),
    ("tokenising", "loader", now(lambda f: f.tokenizer.backend_tokenizer.encode(TEXTS[0]))),
    ("tokenising", "loader", encode_with_tokenizers),
    ("element-by-element", "loader", now(lambda f: fill_token_by_token([[1], [2, 3]]))),
    ("padding", "loader", collate_with_padding),
    ("padding", "loader", now(lambda f: [nn.functional.pad(row, (0, 2)) for row in SCORES])),
    ("network", "loader", now(lambda f: urllib.request.urlopen(f.url).read())),
    ("augmentation", "loader", now(lambda f: transforms.functional.adjust_hue(f.photo, 0.1))),
    ("augmentation", "loader", now(lambda f: v2.RandomRotation(30)(f.photo))),
    ("large-images", "loader", now(lambda f: transforms.Resize(8)(Image.open(f.jpeg).convert("RGB")))),
    ("large-images", "loader", now(lambda f: cv2.resize(cv2.imread(f.jpeg), (8, 8)))),
    ("image-decoding", "loader", now(lambda f: Image.open(f.jpeg).convert("RGB"))),
    ("image-resizing", "loader", now(lambda f: v2.RandomResizedCrop(8)(f.photo))),
    ("to-float", "loader", now(lambda f: transforms.Normalize(0.5, 0.5)(transforms.ToTensor()(f.photo)))),
    ("opencv", "loader", now(lambda f: cv2.GaussianBlur(PIXELS, (3, 3), 1))),
    ("resampling", "loader", now(lambda f: scipy.signal.resample_poly(np.zeros(90), 2, 3))),
    ("spectrograms", "loader", now(lambda f: torch.stft(WAVE, 64, return_complex=True))),
    ("spectrograms", "loader", now(lambda f: scipy.signal.spectrogram(np.zeros(300)))),
    ("audio-decoding", "loader", now(lambda f: soundfile.read(f.folder / "clip.flac"))),
    ("csv-files", "loader", now(lambda f: pd.read_csv(f.folder / "table.csv"))),
    ("table-files", "loader", now(lambda f: pd.read_pickle(f.folder / "table.pickle"))),
    ("npz-files", "loader", look_up_npz),
    ("array-files", "loader", now(lambda f: np.load(f.folder / "0.npy"))),
    ("pickles", "loader", now(lambda f: pickle.loads(b"N."))),
    ("json", "loader", now(lambda f: json.loads("[1]"))),
    ("pandas-search", "loader", now(lambda f: f.table[f.table["label"] == 1])),
    ("pandas-rows", "loader", now(lambda f: f.table.iloc[1]["label"])),
    ("pandas-rows", "loader", now(lambda f: f.table.loc[1, "label"])),
    ("row-by-row", "loader", now(lambda f: list(DataLoader(TensorDataset(SCORES, LABELS), 3)))),
    ("tensor-building", "loader", now(lambda f: torch.tensor([1, 2]))),
    ("sampler-arrays", "sampler", now(lambda f: draw_classes([0, 1, 2]))),
    ("sklearn-metric", "loop", score_with_sklearn),
    ("growing-array", "loop", now(lambda f: grow())),
    ("growing-array", "loop", now(lambda f: grow_array())),
    ("torchmetrics-compute", "loop", lambda f: use_metric("__call__", validate_args=False)),
    ("torchmetrics-checks", "loop", lambda f: use_metric("update")),
    ("torchmetrics-reads", "sync", lambda f: use_metric("update", validate_args=False)),
    ("histograms", "loop", now(lambda f: np.histogram(PIXELS))),
    ("histograms", "loop", lambda f: write_to_tensorboard(f, "add_histogram")),
    ("figures", "loop", draw_a_figure),
    ("tensorboard", "loop", lambda f: write_to_tensorboard(f, "add_scalar")),
    ("csv-writing", "loop", now(lambda f: f.table.to_csv(io.StringIO()))),
    ("tensor-printing", "sync", now(lambda f: f"{LOSS:.3f}")),
    ("tensor-printing", "sync", now(lambda f: print(LOSS))),
    ("progress-bar", "loop", redraw_a_bar),
    ("printing", "loop", now(lambda f: print(1, flush=True))),
    ("deepcopy", "loop", now(lambda f: copy.deepcopy(MODEL))),
    ("gradient-norms", "sync", now(lambda f: gradient_norm(MODEL))),
    ("weight-averaging", "loop", now(lambda f: average(MODEL, MODEL, 1))),
    ("parameter-loop", "loop", now(lambda f: penalty(MODEL))),
    ("reads-in-a-loop", "sync", now(lambda f: largest_of_each(SCORES))),
    ("tensor-loop", "loop", now(lambda f: losses_one_by_one(SCORES, LABELS))),
    ("grad-scaler", "sync", scaled_step),
    ("nan-check", "sync", now(lambda f: check_for_nan())),
    ("tensor-test", "sync", now(lambda f: branch())),
    ("masks", "sync", now(lambda f: SCORES[SCORES > 0.5])),
    ("masks", "sync", now(lambda f: torch.unique(LABELS))),
    ("tensor-on-device", "sync", now(lambda f: torch.tensor(1.0, device=LOSS.device))),
    ("collected-outputs", "sync", now(lambda f: SCORES.cpu())),
    ("collected-outputs", "sync", now(lambda f: SCORES.to("cpu"))),
    ("blocking-copy", "sync", now(lambda f: SCORES.to(LOSS.device))),
    ("unpinned-copy", "sync", now(lambda f: SCORES.to(LOSS.device, non_blocking=True))),
    ("number-reading", "sync", now(lambda f: LOSS.item())),
]


SEES_AN_IF = pytest.mark.xfail(sys.version_info < (3, 11), reason="there an `if` looks like a loop", strict=True)


@pytest.mark.parametrize(("name", "where", "prepare"), CASES, ids=[case[0] for case in CASES])
def test_work_is_named_from_its_stacks(files, name, where, prepare, request):
    if name in ("nan-check", "tensor-test"):
        request.applymarker(SEES_AN_IF)
    prepare(files)()  # so that imports are done
    assert names(prepare(files), where)[0] == name


def test_work_is_named_through_the_dispatcher_of_an_older_numpy(monkeypatch):
    dispatcher = compile("lambda *arrays: append(*arrays)", "<__array_function__ internals>", "eval")
    monkeypatch.setattr(np, "append", eval(dispatcher, {"append": np.append}))
    assert names(grow_array, "loop") == ["growing-array"]


def join_features(x=SCORES):
    return torch.cat([x, SCORES])


def unroll(cell, steps):
    for step in steps:
        torch.tanh(cell(step))


def sum_in_python(values):
    return sum(float(value) for value in values.tolist())


@pytest.mark.parametrize(
    ("where", "work"),
    [
        ("loop", lambda: MODEL(SCORES)),
        ("loop", join_features),
        ("loop", lambda: unroll(MODEL[0], SCORES)),
        ("loop", lambda: sum_in_python(np.zeros(3))),
        ("loop", lambda: copy.deepcopy({"rate": 1})),
        ("loop", lambda: pd.Series([1]).iloc[0]),
        ("loader", lambda: "text".encode("utf-16")),
        ("loader", lambda: torch.utils.data.default_collate([SCORES, SCORES])),
        ("loader", lambda: nn.utils.rnn.pad_sequence([WAVE, WAVE])),
        ("sampler", lambda: np.array([1])),
        ("sync", lambda: SCORES.to(torch.float16)),
    ],
)
def test_other_work_gets_no_name(where, work):
    assert names(work, where) == []


def test_work_that_runs_once_an_epoch_is_not_told_to(files):
    fit = recorded(score_with_sklearn(files))
    assert not named(replace(fit, sites=[replace(site, between_epochs=True) for site in fit.sites]), "loop")


def test_images_are_named_by_their_size_and_only_large_ones_are_shrunk(files):
    fit = recorded(lambda: Image.open(files.jpeg).resize((8, 8)))
    fit.loaders["train"].image = "1000×750 JPEG"
    assert [remedy.work for remedy in named(fit, "loader")] == ["decoding and resizing 1000×750 JPEGs"]
    fit.loaders["train"].image = "299×224 JPEG"
    assert named(fit, "loader")[0].work == "decoding 299×224 JPEGs"


@pytest.mark.parametrize(("capability", "code"), [("8.6", "bf16-mixed"), ("7.5", ""), (None, "")])
def test_bf16_is_advised_only_for_a_card_that_has_it(files, capability, code):
    fit = replace(recorded(scaled_step(files)), source="csv", framework="lightning", gpu=0)
    fit.machine.gpus = [Gpu(capability=capability)]
    [remedy] = named(fit, "sync")
    assert ("bf16" in remedy.cure) == bool(code) == bool(remedy.code)
    assert code in remedy.code


def fit_in_lightning(log, folder, before=lambda trainer: None, **settings):
    """Also returns the stacks at which Lightning read a tensor or made one, as a GPU would have it wait."""
    import lightning

    reader, sites = StackReader(), []

    def profile(frame, event, function):
        if event == "c_call" and function.__name__ in ("item", "tensor"):
            stack = []
            while frame.f_code is not fit_in_lightning.__code__:
                stack.append((frame.f_code, frame.f_lasti, frame.f_globals))
                frame = frame.f_back
            sites.append(replace(make_site("train", "step", reader.read(stack)), seconds=1))

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            log(self, loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    module, logger = Module(), lightning.pytorch.loggers.CSVLogger(folder)
    module.net = MODEL[0]
    quiet = {"enable_checkpointing": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, logger=logger, log_every_n_steps=1, **quiet, **settings
    )
    before(trainer)
    sys.setprofile(profile)
    try:
        trainer.fit(module, DataLoader(list(SCORES) * 2))
    finally:
        sys.setprofile(None)
    logged = pd.read_csv(f"{logger.log_dir}/metrics.csv")
    return SimpleNamespace(trainer=trainer, logged=logged, fit=Fit(sites=sites))


def log_loss(module, loss):
    module.log("loss", loss)


LIGHTNING_CASES = {
    "lightning-logger": log_loss,
    "lightning-progress-values": lambda module, loss: module.log("loss", loss, prog_bar=True),
    "lightning-logged-numbers": lambda module, loss: module.log("value", 0.25),
}


@pytest.mark.parametrize("name", LIGHTNING_CASES)
def test_lightnings_own_reads_are_told_apart(name, tmp_path):
    found = named(fit_in_lightning(LIGHTNING_CASES[name], tmp_path).fit, "sync")
    assert {remedy.name for remedy in found} == {name, "lightning-logger"}


def fit_in_a_trainer(**settings):
    """Gives the weights, and the names of the reads of a tensor at which a GPU would have it wait."""
    reader, sites = StackReader(), []

    class Reads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ in ("item", "__bool__"):
                stack = takewhile(lambda frame: frame[0] is not fit_in_a_trainer.__code__, stack_of(thread)[2:])
                sites.append(replace(make_site("train", "step", reader.read(list(stack))), seconds=1))
            return function(*args, **kwargs or {})

    runs, thread = hugging_face.trainer("output", max_steps=2, **settings), threading.get_ident()
    with Reads():
        runs.train()
    reads = {remedy.name for remedy in named(Fit(sites=sites), "sync")}
    return SimpleNamespace(weights=runs.model.state_dict(), reads=reads)


TRAINER_CASES = ("trainer-nan-filter", "trainer-logging")


@pytest.mark.parametrize(
    ("hook", "device", "is_named"),
    [("after_batch", "cuda", True), ("after_batch", "cpu", False), ("after_item", "cuda", False)],
)
def test_fastais_augmentation_is_named_only_for_batches_on_a_gpu(hook, device, is_named):
    from fastai.vision.all import DataLoader, Flip, TensorImage

    loader = DataLoader([TensorImage(torch.zeros(2, 3, 4, 4))], **{hook: functools.partial(Flip(), split_idx=0)})
    found = named(replace(recorded(lambda: list(loader)), device=device), "loader")
    assert [remedy.name for remedy in found] == (["fastai-batch-augmentation"] if is_named else [])


def test_every_row_is_tried_on_a_stack():
    tried_apart = {*LIGHTNING_CASES, *TRAINER_CASES, "grad-scaler-or-bf16", "fastai-batch-augmentation"}
    tried_apart.add("trainer-logits")  # in test_other_programs.py
    tried = {case[0] for case in CASES} | tried_apart
    assert sorted(tried) == sorted(row.name for row in ROWS)


CODE = {(row.name, "loop"): row.code for row in ROWS} | CODE_BY_FRAMEWORK
CHECKS = {}
same = torch.testing.assert_close


def checks(*row_names, framework="loop"):
    def register(check):
        CHECKS.update({(name, framework): check for name in row_names})
        return check

    return register


@pytest.mark.parametrize("key", [key for key, code in CODE.items() if code], ids="-".join)
def test_pasted_code_gives_what_the_slow_way_gave(key, files, tmp_path, monkeypatch, request):
    if key[0] in TRAINER_CASES:
        request.applymarker(SEES_AN_IF)

    def paste(**users_names):
        exec("\n".join(CODE[key]), users_names)
        return SimpleNamespace(**users_names)

    monkeypatch.chdir(tmp_path)
    CHECKS[key](paste, files)


@checks("tokenizer-loading")
def _(paste, files):
    assert paste(self=SimpleNamespace(), name=files.folder / "tokenizer").self.tokenizer(TEXTS) == files.tokenizer(
        TEXTS
    )


@checks("python-tokenizer")
def _(paste, files):
    encoded = paste(name=files.folder / "tokenizer", texts=pd.Series(TEXTS)).encoded
    assert encoded["input_ids"] == [files.python_tokenizer(text)["input_ids"] for text in TEXTS]


@checks("tokenising")
def _(paste, files):
    assert paste(tokenizer=files.tokenizer, texts=TEXTS, index=2).sample == dict(files.tokenizer(TEXTS[2]))


@checks("padding")
def _(paste, files):
    pasted = paste(rows=[torch.tensor(row) for row in files.tokenizer(TEXTS)["input_ids"]], pad_id=0)
    slow = files.tokenizer(TEXTS, padding=True, return_tensors="pt")
    same((pasted.input_ids, pasted.attention_mask), (slow["input_ids"], slow["attention_mask"]))


@checks("element-by-element")
def _(paste, files):
    same(paste(rows=[[1], [2, 3]], pad_id=0).batch, fill_token_by_token([[1], [2, 3]]))


@checks("network")
def _(paste, files):
    [path] = paste(urls=[files.url]).paths
    pd.testing.assert_frame_equal(pd.read_csv(path), files.table)
    os.remove(path)


def shrinking(files, source, only_photos):
    fit = replace(recorded(lambda: Image.open(files.jpeg).resize((8, 8))), source=source)
    fit.loaders["train"].image = "800×600 JPEG"
    resize = Span(text="Resize(26)")
    fit.program = Program(os.getcwd(), photos=f"{files.folder}/photos", resize=resize, resize_to=26)
    fit.program.only_photos = only_photos
    return named(fit, "loader")[0]


@pytest.mark.parametrize(("source", "only_photos"), [("loop", True), ("fastai", False), ("fastai", True)])
def test_photos_are_shrunk_by_code_that_runs_as_given(files, source, only_photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    remedy, by_fastai = shrinking(files, source, only_photos), source == "fastai" and only_photos
    assert "your Resize(26)" in remedy.cure and "load 'photos-small' in place of" in remedy.cure
    assert runnable(f"{remedy.cure}\n{remedy.code}") == remedy.code
    for _ in range(2):
        exec(remedy.code, names := {})
    assert set(names) - {"__builtins__"} == {"resize_images" if by_fastai else "make_small_copies"}
    slow, small = transforms.Resize(30)(Image.open(files.jpeg)), Image.open("photos-small/cats/0.JPG")
    same(np.array(small, float), np.array(slow, float), atol=8, rtol=0)
    assert Image.open(files.jpeg).size == (80, 60)
    for mode in () if by_fastai else MASK_MODES:
        mask, shrunk = Image.open(files.folder / f"photos/{mode}.png"), Image.open(f"photos-small/{mode}.png")
        assert shrunk.size == small.size and set(np.unique(shrunk)) == set(np.unique(mask))


def test_copies_that_were_made_for_a_large_size_are_not_shrunk_again(files):
    fit = recorded(lambda: Image.open(files.jpeg).resize((8, 8)))
    fit.loaders["train"].image, fit.program = "705×529 JPEG", Program(resize_to=460)
    assert "large-images" not in [remedy.name for remedy in named(fit, "loader")]


def test_a_copy_that_asks_not_to_block_is_not_told_to():
    [remedy] = named(recorded(lambda: SCORES.to(LOSS.device, non_blocking=True)), "sync")
    assert "pin_memory" in remedy.cure and "non_blocking" not in remedy.cure + remedy.code


@checks("image-decoding")
def _(paste, files):
    assert paste(paths=[files.jpeg], index=0).image.tobytes() == Image.open(files.jpeg).tobytes()


@checks("to-float")
def _(paste, files):
    mean, std = [0.4, 0.5, 0.6], [0.2, 0.3, 0.4]
    pasted = paste(mean=mean, std=std, x=v2.PILToTensor()(files.photo)[None])
    same(pasted.x[0], transforms.Normalize(mean, std)(transforms.ToTensor()(files.photo)))
    same(pasted.normalise(pasted.to_bytes(files.photo)), pasted.x[0])


@checks("resampling")
def _(paste, files):
    [clip] = paste(clips=[WAVE.numpy()], old_rate=24000, new_rate=16000).clips
    same(clip, scipy.signal.resample_poly(WAVE.numpy(), 2, 3))


@checks("spectrograms")
def _(paste, files):
    slow = torch.stft(WAVE, 64, 16, window=torch.hann_window(64), return_complex=True).abs().square()
    same(paste(waves=torch.stack([WAVE * 2, WAVE]), n_fft=64, hop_length=16).power[1], slow)


@checks("audio-decoding")
def _(paste, files):
    path = files.folder / "clip.flac"
    same(paste(paths=[path]).clips[0], soundfile.read(path)[0], check_dtype=False)


@checks("csv-files")
def _(paste, files):
    path = files.folder / "table.csv"
    pd.testing.assert_frame_equal(paste(paths=[path, path]).tables[path], files.table)


@checks("npz-files")
def _(paste, files):
    same(paste(path=files.folder / "arrays.npz").arrays, {"x": np.arange(6)})


@checks("array-files")
def _(paste, files):
    paths = [files.folder / "0.npy", files.folder / "1.npy"]
    same(np.array(paste(paths=paths).packed), np.stack([np.load(path) for path in paths]))


@checks("json")
def _(paste, files):
    path = str(files.folder / "table.json")
    assert paste(paths=[path]).records[path] == json.loads(files.table.to_json())


@checks("pandas-search")
def _(paste, files):
    table = files.table.set_axis([9, 7, 5, 3])
    pd.testing.assert_frame_equal(paste(df=table, column="name", key="b").rows, table[table["name"] == "b"])


@checks("pandas-rows")
def _(paste, files):
    assert paste(df=files.table, index=2).row == files.table.iloc[2].to_dict()


@checks("row-by-row")
def _(paste, files):
    batches = list(paste(features=SCORES, labels=torch.arange(6), batch_size=4).loader)
    features, positions = map(torch.cat, zip(*batches, strict=True))
    assert [len(x) for x, _ in batches] == [4, 2]
    same(features[positions.argsort()], SCORES)


@checks("tensor-building")
def _(paste, files):
    same(torch.stack(paste(rows=SCORES.tolist()).tensors), SCORES)


@checks("sampler-arrays")
def _(paste, files):
    same(paste(labels=LABELS.tolist()).members[1], np.flatnonzero(LABELS.numpy() == 1))


@checks("sklearn-metric")
def _(paste, files):
    pasted = paste(kept=[(LABELS[:2], SCORES[:2])], y=LABELS[2:], predictions=SCORES[2:])
    same((pasted.y_true, pasted.y_pred), (LABELS.numpy(), SCORES.numpy()))


@checks("growing-array", "collected-outputs")
def _(paste, files):
    same(paste(parts=[SCORES[:2]], output=SCORES[2:].clone().requires_grad_()).outputs, SCORES)


def accuracy():
    return torchmetrics.Accuracy("multiclass", num_classes=3)


@checks("torchmetrics-checks")
def _(paste, files):
    metric = paste(num_classes=3).metric
    same(metric(SCORES, LABELS), accuracy()(SCORES, LABELS))
    assert "torchmetrics-checks" not in names(lambda: metric(SCORES, LABELS), "sync")


@checks("torchmetrics-compute")
def _(paste, files):
    same(paste(metric=accuracy(), predictions=SCORES, y=LABELS).value, accuracy()(SCORES, LABELS))


@checks("torchmetrics-reads")
def _(paste, files):
    pasted = paste(metric=accuracy(), kept=[(SCORES[:2], LABELS[:2])], predictions=SCORES[2:], y=LABELS[2:])
    same(pasted.value, accuracy()(SCORES, LABELS))


@checks("lightning-progress-values")
def _(paste, files):
    slow = fit_in_lightning(LIGHTNING_CASES["lightning-progress-values"], "slow")
    cured = fit_in_lightning(lambda module, loss: paste(self=module, loss=loss), "cured")
    assert list(cured.logged["loss"].dropna()) == list(slow.logged["loss"])
    assert cured.trainer.progress_bar_metrics["epoch_loss"] == pytest.approx(slow.logged["loss"].mean())
    assert len(cured.fit.sites) < len(slow.fit.sites)


@checks("lightning-logged-numbers")
def _(paste, files):
    cured = fit_in_lightning(lambda module, loss: paste(self=module, value=0.25), "cured")
    assert set(cured.logged["value"]) == {0.25}
    assert [remedy.name for remedy in named(cured.fit, "sync")] == ["lightning-logger"]


@checks("lightning-logger")
def _(paste, files):
    assert list(fit_in_lightning(log_loss, "cured", lambda trainer: paste(trainer=trainer)).logged["step"]) == [9]


@checks("progress-bar", framework="lightning")
def _(paste, files):
    trainer = fit_in_lightning(log_loss, "cured", callbacks=paste(callbacks=[]).callbacks).trainer
    assert trainer.progress_bar_callback.refresh_rate == 20


@checks("grad-scaler-or-bf16", framework="lightning")
def _(paste, files):
    slow, cured = fit_in_lightning(log_loss, "slow"), fit_in_lightning(log_loss, "cured", precision=paste().precision)
    assert list(cured.logged["loss"]) == pytest.approx(list(slow.logged["loss"]), rel=0.05)
    assert cured.trainer.precision_plugin.scaler is None


@checks("grad-scaler-or-bf16", framework="fastai")
def _(paste, files):
    import fastai.callback.fp16
    from fastai.basics import DataLoaders, Learner

    learn = paste(learn=Learner(DataLoaders(), MODEL, nn.MSELoss()).to_fp16()).learn
    [precision] = [one for one in learn.cbs if isinstance(one, fastai.callback.fp16.MixedPrecision)]
    assert precision.amp_mode == fastai.callback.fp16.AMPMode.BF16


def pasted_arguments(paste):
    settings = {}
    paste(TrainingArguments=lambda _, **given: settings.update(given))
    return settings


@checks(*TRAINER_CASES)
def _(paste, files):
    slow = fit_in_a_trainer(logging_steps=1)
    cured = fit_in_a_trainer(**{"logging_steps": 1} | pasted_arguments(paste))
    assert slow.reads == set(TRAINER_CASES) and len(cured.reads) == 1
    same(cured.weights, slow.weights)


@checks("grad-scaler", "grad-scaler-or-bf16", framework="transformers")
def _(paste, files):
    (runs := hugging_face.trainer("output", max_steps=1, **pasted_arguments(paste))).train()
    assert runs.accelerator.scaler is None and (runs.args.bf16 or runs.optimizer.defaults["fused"])


@checks("tensorboard")
def _(paste, files):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board") as writer:
        for step in range(60):
            paste(writer=writer, loss=LOSS, step=step)
    written = EventAccumulator("board").Reload().Scalars("loss")
    assert [(event.step, event.value) for event in written] == [(0, 0.5), (50, 0.5)]


@checks("csv-writing")
def _(paste, files):
    *rows, row = files.table.to_dict("records")
    paste(rows=rows, row=row, path="log.csv")
    pd.testing.assert_frame_equal(pd.read_csv("log.csv"), files.table)


@checks("tensor-printing")
def _(paste, files):
    lines = []
    for step in range(60):
        paste(step=step, loss=LOSS, print=lines.append)
    assert lines == ["step 0: loss 0.5000", "step 50: loss 0.5000"]


@checks("progress-bar")
def _(paste, files):
    from tqdm import tqdm

    with tqdm(file=(screen := io.StringIO())) as bar:
        paste(bar=bar, value=0.5)
        assert "loss" not in screen.getvalue()
    assert "loss=0.5" in screen.getvalue()


@checks("deepcopy")
def _(paste, files):
    snapshot = paste(model=MODEL).snapshot
    same(snapshot.state_dict(), MODEL.state_dict())
    assert snapshot[0].weight.data_ptr() != MODEL[0].weight.data_ptr()


@checks("gradient-norms")
def _(paste, files):
    model = small_model()
    assert paste(model=model).total_norm.item() == pytest.approx(gradient_norm(model), rel=1e-5)


@checks("weight-averaging")
def _(paste, files):
    slow = small_model()
    cured = paste(ema_model=copy.deepcopy(slow), model=MODEL, decay=0.9).ema_model
    average(slow, MODEL)
    same(cured.state_dict(), slow.state_dict())


@checks("tensor-loop")
def _(paste, files):
    pasted = paste(loss_of_one_sample=loss_of_one_sample, outputs=SCORES, targets=LABELS)
    same(pasted.losses, losses_one_by_one(SCORES, LABELS))


@checks("grad-scaler", "grad-scaler-or-bf16")
def _(paste, files):
    slow = nn.Linear(3, 2)
    cured = copy.deepcopy(slow)
    assert CODE["grad-scaler", "loop"] == CODE["grad-scaler-or-bf16", "loop"] == ["fused=True in the optimiser"]
    optimizers = {one: torch.optim.AdamW(one.parameters(), 0.1, fused=one is cured) for one in (slow, cured)}
    reads = []
    for model, optimizer in optimizers.items():
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(model(SCORES).square().mean()).backward()
        reads.append(names(functools.partial(scaler.step, optimizer), "sync"))
    same(cured.state_dict(), slow.state_dict())
    assert reads == [["grad-scaler"], []]


@checks("nan-check")
def _(paste, files):
    diverged = paste(diverged=False, loss=LOSS, step=0).diverged
    diverged = paste(diverged=diverged, loss=LOSS / 0, step=1).diverged
    with pytest.raises(FloatingPointError):
        paste(diverged=diverged, loss=LOSS, step=50)


@checks("tensor-test")
def _(paste, files):
    for condition in (LOSS > 0, LOSS < 0):
        same(paste(condition=condition, if_true=SCORES, if_false=-SCORES).value, SCORES if condition else -SCORES)


@checks("masks")
def _(paste, files):
    same(paste(losses=WAVE, mask=WAVE > 0.5).loss, WAVE[WAVE > 0.5].mean())


@checks("tensor-on-device")
def _(paste, files):
    for value in (2, 0.5):
        same(paste(value=value, device="cpu").number, torch.tensor(value))


@checks("blocking-copy")
def _(paste, files):
    same(paste(x=SCORES, device="cpu").x, SCORES)


@checks("number-reading")
def _(paste, files):
    total = paste(total=0, loss=LOSS, steps=1).total
    assert paste(total=total, loss=LOSS * 2, steps=2).mean_loss == 0.75
