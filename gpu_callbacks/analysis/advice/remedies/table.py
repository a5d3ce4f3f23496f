"""The remedies. The first row that fits a site is its remedy, so the more particular of two comes first."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpu_callbacks.analysis.advice.frameworks import NO_NAN_FILTER, PLAIN
from gpu_callbacks.analysis.advice.remedies.signs import (
    Sign,
    Where,
    all_of,
    any_of,
    between_epochs,
    called,
    card_has_bf16,
    entered,
    images_are_small,
    in_a_loop,
    in_a_loop_over_locals,
    in_the_same_loop,
    in_the_same_phase,
    innermost,
    on_a_gpu,
    on_the_line,
    ran,
    samples_are_small,
    slow_in_each_step,
    under,
    within,
    without,
    written,
)


class Row(NamedTuple):
    name: str
    where: Sequence[Where]
    sign: Sign
    work: str  # `$images` stands for the dataset's own, as in "1000×750 JPEGs"
    cure: str
    code: Sequence[str] = ()  # its lines


IN_A_DATASET = ran("torch.utils.data.*")
DECODES = ran(
    "PIL.Image.open",
    "PIL.ImageFile.*load",
    "PIL.*ImagePlugin.*",
    "torchvision.io.image.*",
    "cv2.imread",
    "cv2.imdecode",
)
RESIZES = ran(
    "PIL.Image.*resize",
    "PIL.Image.*thumbnail",
    "torchvision.transforms.*.resize*",
    "fastai.vision.augment.*crop_pad",
    "cv2.resize",
)
AUGMENTS = ran(
    "torchvision.transforms.*.adjust_*",
    "torchvision.transforms.*.rotate*",
    "torchvision.transforms.*.affine*",
    "torchvision.transforms.*.perspective*",
    "torchvision.transforms.*.elastic*",
    "torchvision.transforms.*.gaussian_blur*",
    "torchvision.transforms.*auto*augment.*",
    "PIL.ImageEnhance.*",
    "PIL.Image.*rotate",
    "PIL.Image.*filter",
    "albumentations.augmentations.blur.*",
    "albumentations.augmentations.geometric.rotate.*",
)
TOKENISES = any_of(
    ran("tokenizers.*.encode*"),
    ran("transformers.tokenization_*.__call__", "transformers.tokenization_*encode*", "transformers.*.tokenize"),
    all_of(called(".encode", ".encode_batch"), written(r"(?i)tok\w*\.encode")),  # a compiled tokenizer has no frames
)
PYTHON_TOKENIZER = ran("transformers.tokenization_python.*", "transformers.tokenization_utils.*")
PICKS_ROWS = any_of(
    innermost("torch.utils.data.dataset.TensorDataset.__getitem__*", "torch.utils.data.dataset.<genexpr>"),
    all_of(within("__getitem__"), called("[]"), samples_are_small),
)
GATHERS_ROWS = innermost("torch.utils.data._utils.collate.*", "torch.utils.data._utils.fetch.*")
MAKES_A_TENSOR = called("torch.tensor", "torch.as_tensor", "torch.LongTensor", "torch.FloatTensor", "torch.Tensor")
DURING_AN_EPOCH = without(between_epochs)
WALKS_PARAMETERS = all_of(
    in_a_loop,
    in_the_same_loop(
        any_of(entered("torch.nn.modules.module.*parameters"), written(r"\bfor .*\.(\w*parameters|state_dict)\(\)"))
    ),
)
# As in `kept = torch.cat([kept, new])` and `self.kept = np.append(self.kept, new)`.
JOINS_ONTO_ITSELF = written(r"^([\w.]+) = [\w.]+\(\s*[\[(]?\1\s*,")
GRAD_SCALER = ran("torch.amp.grad_scaler.*_maybe_opt_step*")
FUSED_OPTIMISER = [PLAIN.fused_optimizer]
COPIES = called(".to", ".cuda", ".to(non_blocking)", ".cuda(non_blocking)")

ROWS = [
    # Text
    Row(
        "tokenizer-loading",
        ["loader"],
        ran("transformers.*tokenization_*.from_pretrained"),
        "loading a tokenizer again and again",
        "Load it once, in the dataset's __init__",
        ["from transformers import AutoTokenizer", "self.tokenizer = AutoTokenizer.from_pretrained(name)"],
    ),
    Row(
        "python-tokenizer",
        ["loader", "loop"],
        all_of(TOKENISES, on_the_line(PYTHON_TOKENIZER)),
        "tokenising with a tokenizer that is written in Python",
        "Tokenise all texts once, before training, with the fast tokenizer if the model has one",
        [
            "from transformers import AutoTokenizer",
            "tokenizer = AutoTokenizer.from_pretrained(name, use_fast=True)",
            "encoded = tokenizer(list(texts), truncation=True)  # with your settings",
        ],
    ),
    Row(
        "tokenising",
        ["loader", "loop"],
        TOKENISES,
        "tokenising text during training",
        "Tokenise all texts once, before training, and look each sample up",
        [
            "encoded = tokenizer(list(texts), truncation=True)  # once, with your settings",
            "sample = {name: rows[index] for name, rows in encoded.items()}  # in __getitem__",
        ],
    ),
    Row(
        "padding",
        ["loader"],
        any_of(
            ran("transformers.tokenization_utils_base.*pad", "transformers.data.*.pad_without_fast_tokenizer_warning"),
            all_of(in_a_loop, entered("torch.nn.functional.pad", "numpy.lib.*.pad")),
        ),
        "padding the samples of a batch one by one",
        "Keep each sample as a tensor, and pad the batch in one call",
        [
            "from torch.nn.utils.rnn import pad_sequence",
            "input_ids = pad_sequence(rows, batch_first=True, padding_value=pad_id)  # pads on the right",
            "attention_mask = pad_sequence([row.new_ones(len(row)) for row in rows], batch_first=True)",
        ],
    ),
    Row(
        "element-by-element",
        ["loader"],
        all_of(in_a_loop, called("[]", "python"), written(r"^\w+\[\w+, ?\w+\] = ")),
        "filling a tensor or array element by element",
        "Assign whole rows or slices at once; rows of different lengths can be padded in one call",
        [
            "import torch",
            "from torch.nn.utils.rnn import pad_sequence",
            "batch = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=pad_id)",
        ],
    ),
    # The network. It comes before the formats, whose readers may be waiting for it.
    Row(
        "network",
        ["loader"],
        ran("http.client.*", "urllib.request.*", "urllib3.*", "requests.*", "httpx.*", "botocore.*"),
        "reading samples over the network",
        "Copy the files to a local disk once, several at a time, and read the copies",
        [
            "from concurrent.futures import ThreadPoolExecutor",
            "from urllib.request import urlretrieve",
            "with ThreadPoolExecutor(16) as pool:",
            "    paths = [path for path, _ in pool.map(urlretrieve, urls)]",
        ],
    ),
    # Images
    Row(
        "fastai-batch-augmentation",
        ["loader"],
        all_of(on_a_gpu, ran("fastai.data.load.*__iter__"), ran("fastai.vision.augment.*"), without(IN_A_DATASET)),
        "running fastai's batch_tfms",
        "They are on the GPU already, and take as many calls for any batch: leave some out, "
        "or use a larger bs and tune the learning rate again",
    ),
    Row(
        "augmentation",
        ["loader"],
        all_of(AUGMENTS, without(DECODES)),
        "augmenting images on the CPU",
        "Shrink each image before it is augmented, or augment whole batches on the GPU, "
        "with Kornia or fastai's batch_tfms",
    ),
    Row(
        "large-images",
        ["loader"],
        all_of(
            any_of(DECODES, RESIZES), without(images_are_small), in_the_same_phase(DECODES), in_the_same_phase(RESIZES)
        ),
        "decoding and resizing $images",
        "Train on copies that were shrunk once, to a little over the size that you use, "
        "with any boxes or masks scaled alike",
    ),
    Row(
        "image-decoding",
        ["loader"],
        DECODES,
        "decoding $images",
        "Decode them once and keep the pixels, if they fit in memory",
        [
            "from PIL import Image",
            'images = [Image.open(path).convert("RGB") for path in paths]  # once',
            "image = images[index].copy()  # in __getitem__",
        ],
    ),
    Row(
        "image-resizing",
        ["loader"],
        RESIZES,
        "resizing images on the CPU",
        "If the resizing is not random, do it once, before training; small images are better enlarged on the GPU",
    ),
    Row(
        "to-float",
        ["loader"],
        ran(
            "torchvision.transforms.*.to_tensor",
            "torchvision.transforms.*.normalize*",
            "torchvision.transforms.*.to_dtype*",
            "torchvision.transforms.*.convert_image_dtype",
        ),
        "turning each image into normalised floats",
        "Load bytes, which are a quarter of the size, and convert each batch on the GPU",
        [
            "import torch",
            "from torchvision.transforms import v2",
            "to_bytes = v2.PILToTensor()  # in the dataset, in place of ToTensor and Normalize",
            "normalise = v2.Compose([v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, std)])",
            "x = normalise(x)  # in the step, once x is on the GPU",
        ],
    ),
    Row(
        "opencv",
        ["loader"],
        ran("cv2.*"),
        "OpenCV's operations on each image",
        "Do those that are not random once, before training, and shrink each image before the others",
    ),
    # Audio
    Row(
        "resampling",
        ["loader"],
        ran("torchaudio.*resample*", "librosa.*.resample", "scipy.signal.*.resample*", "scipy.signal._upfirdn.*"),
        "resampling each clip",
        "Resample the clips once, before training, and keep or save the result",
        [
            "from scipy.signal import resample_poly",
            "clips = [resample_poly(clip, new_rate, old_rate, axis=-1) for clip in clips]  # or your own resampler",
        ],
    ),
    Row(
        "spectrograms",
        ["loader"],
        ran(
            "torch.functional.stft",
            "torchaudio.*.spectrogram",
            "torchaudio.transforms.*Spectrogram.*",
            "librosa.*.stft",
            "librosa.*spectrogram",
            "scipy.signal.*.stft",
            "scipy.signal.*.spectrogram",
        ),
        "computing a spectrogram for each clip",
        "Load waveforms, and compute a whole batch's spectrograms on the GPU",
        [
            "import torch",
            "window = torch.hann_window(n_fft, device=waves.device)  # in the step, once waves is on the GPU",
            "power = torch.stft(waves, n_fft, hop_length, window=window, return_complex=True).abs() ** 2",
        ],
    ),
    Row(
        "audio-decoding",
        ["loader"],
        ran("soundfile.*", "librosa.core.audio.load", "torchaudio.*load*"),
        "reading and decoding audio files",
        "Decode them once and keep the samples, if they fit in memory; or else read only the part that you use",
        ["import soundfile", 'clips = [soundfile.read(path, dtype="float32")[0] for path in paths]'],
    ),
    # Tables and arrays
    Row(
        "csv-files",
        ["loader"],
        entered("pandas.io.parsers.*", "numpy.lib.*.loadtxt", "numpy.lib.*.genfromtxt"),
        "parsing a CSV file while loading",
        "Parse each file once, before training, if the tables fit in memory",
        ["import pandas as pd", "tables = {path: pd.read_csv(path) for path in set(paths)}  # with your settings"],
    ),
    Row(
        "table-files",
        ["loader"],
        entered("pandas.io.*.read_*", "pyarrow.parquet.*"),
        "reading a table from a file while loading",
        "Read each file once, before training, with only the columns that you use, if the tables fit in memory",
    ),
    Row(
        "npz-files",
        ["loader"],
        entered("numpy.lib.*npyio*.__getitem__"),
        "unpacking a whole array from an .npz file at each lookup",
        "Unpack the arrays once, if they fit in memory; or else save them as .npy, and load that with mmap_mode='r'",
        ["import numpy as np", "with np.load(path) as archive:", "    arrays = dict(archive)"],
    ),
    Row(
        "array-files",
        ["loader"],
        entered("numpy.lib.*npyio*.load"),
        "opening a NumPy file for each sample",
        "Open one memory-mapped file, once; arrays of one shape can be packed into it",
        [
            "import numpy as np",
            "first = np.load(paths[0])",
            'packed = np.lib.format.open_memmap("packed.npy", "w+", first.dtype, (len(paths), *first.shape))',
            "for index, path in enumerate(paths):",
            "    packed[index] = np.load(path)",
        ],
    ),
    Row(
        "pickles",
        ["loader"],
        entered("_pickle.load*", "pickle.load*", "torch.serialization.load", "joblib.*.load"),
        "unpickling data while loading",
        "Load each file once, before training, if the data fit in memory; or else store arrays that can be mapped",
    ),
    Row(
        "json",
        ["loader"],
        entered("json.load", "json.loads"),
        "parsing JSON while loading",
        "Parse it once, before training, and keep only the fields that you use",
        [
            "import json, pathlib",
            "records = {path: json.loads(pathlib.Path(path).read_bytes()) for path in set(paths)}",
        ],
    ),
    Row(
        "pandas-search",
        ["loader", "sampler"],
        all_of(
            entered("pandas.*"),
            on_the_line(ran("pandas.core.arraylike.*__eq__", "pandas.*.comparison_op", "pandas.*._getitem_bool_array")),
        ),
        "searching a whole DataFrame for matching rows",
        "Find the rows of every key once, before training",
        ["positions = df.groupby(column).indices  # once", "rows = df.iloc[positions[key]]"],
    ),
    Row(
        "pandas-rows",
        ["loader"],
        entered(
            "pandas.core.indexing.*", "pandas.core.*.__getitem__", "pandas.core.*.__getattr__", "pandas.*.iterrows"
        ),
        "a pandas row lookup for each sample",
        "Take the columns out as arrays once, and index those",
        [
            "columns = {name: df[name].to_numpy() for name in df}  # once, in __init__",
            "row = {name: values[index] for name, values in columns.items()}  # in place of df.iloc[index]",
        ],
    ),
    Row(
        "row-by-row",
        ["loader"],
        any_of(PICKS_ROWS, all_of(GATHERS_ROWS, in_the_same_phase(PICKS_ROWS))),
        "picking rows one by one and stacking them into a batch",
        "Index the tensors with a whole batch at once",
        [
            "from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset",
            "rows = TensorDataset(features, labels)",
            "batches = BatchSampler(RandomSampler(rows), batch_size, drop_last=False)  # range(len(rows)) keeps order",
            "loader = DataLoader(rows, batch_size=None, sampler=batches)",
        ],
    ),
    Row(
        "tensor-building",
        ["loader"],
        MAKES_A_TENSOR,
        "building tensors from Python values while loading",
        "Convert the data to tensors once, before training, and index or stack those",
        ["import torch", "tensors = [torch.tensor(row) for row in rows]"],
    ),
    Row(
        "sampler-arrays",
        ["sampler"],
        all_of(
            in_a_loop,
            entered("numpy.array", "numpy.asarray", "torch.tensor", "numpy.where", "numpy.*nonzero", "torch.where"),
        ),
        "rebuilding or searching an array at each draw of the sampler",
        "Build the array, and find the samples of each class, once, in the sampler's __init__",
        [
            "import pandas as pd",
            'members = pd.DataFrame({"label": labels}).groupby("label").indices  # the positions of each label',
        ],
    ),
    # Metrics
    Row(
        "trainer-logits",
        ["loop"],
        ran("transformers.trainer_pt_utils.*to_cpu_and_numpy"),
        "the joining of an evaluation's logits",
        "Keep only what the metric needs. For an accuracy, move the argmax from compute_metrics to "
        "Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))",
    ),
    Row(
        "sklearn-metric",
        ["loop"],
        all_of(DURING_AN_EPOCH, entered("sklearn.*"), on_the_line(ran("sklearn.metrics.*"))),
        "a scikit-learn metric within the epoch",
        "Collect the predictions, and compute it once an epoch",
        [
            "import torch",
            "kept.append((y, predictions.detach()))  # in the step, with kept = [] before each epoch",
            "y_true, y_pred = (torch.cat(parts).cpu().numpy() for parts in zip(*kept))  # after the epoch",
        ],
    ),
    Row(
        "growing-array",
        ["loop"],
        all_of(
            entered("torch.cat", "torch.concat*", "numpy.concatenate", "numpy.*.append", "*stack", "pandas.*.concat"),
            JOINS_ONTO_ITSELF,
            slow_in_each_step,
            without(under("torch.nn.modules.*")),
        ),
        "copying all earlier results to add each new one",
        "Append to a list, and join it once, after the epoch",
        [
            "import torch",
            "parts.append(output.detach().cpu())  # in the step, with parts = [] before each epoch",
            "outputs = torch.cat(parts)  # after the epoch",
        ],
    ),
    Row(
        "torchmetrics-checks",
        ["loop", "sync"],
        ran("torchmetrics.functional.classification.*_tensor_validation"),
        "torchmetrics checking its arguments",
        "Once a run has passed these checks, give each metric validate_args=False",
        [
            "from torchmetrics import Accuracy",
            'metric = Accuracy("multiclass", num_classes=num_classes, validate_args=False)  # and so for the others',
        ],
    ),
    Row(
        "torchmetrics-compute",
        ["loop"],
        all_of(DURING_AN_EPOCH, any_of(ran("torchmetrics.*.forward"), entered("torchmetrics.*_wrap_compute*"))),
        "torchmetrics computing its value within the epoch",
        "Only update the metric in the step, and compute it once an epoch",
        [
            "metric.update(predictions, y)  # in the step, in place of metric(predictions, y)",
            "value = metric.compute()  # after the epoch",
            "metric.reset()",
        ],
    ),
    Row(
        "torchmetrics-reads",
        ["sync"],
        all_of(DURING_AN_EPOCH, ran("torchmetrics.*")),
        "torchmetrics reading values back from the GPU",
        "Collect the predictions, and give them to the metric once an epoch",
        [
            "import torch",
            "kept.append((predictions.detach(), y))  # in the step, with kept = [] before each epoch",
            "value = metric(*map(torch.cat, zip(*kept)))  # after the epoch",
        ],
    ),
    # Logging
    Row(
        "histograms",
        ["loop", "sync"],
        all_of(DURING_AN_EPOCH, ran("numpy.*.histogram", "torch.utils.tensorboard.*histogram")),
        "histograms that are taken within the epoch",
        "Take them once an epoch, or every few hundred steps",
    ),
    Row(
        "figures",
        ["loop"],
        ran("matplotlib.*"),
        "drawing figures",
        "Keep the numbers and draw them after training, or draw less often",
    ),
    Row(
        "lightning-progress-values",
        ["sync"],
        all_of(DURING_AN_EPOCH, ran("*lightning.*.logger_connector.result.*metrics")),
        "Lightning reading back a value that is logged with prog_bar=True",
        "Log each step's value without prog_bar, and show the epoch's mean in the bar",
        [
            'self.log("loss", loss)',
            'self.log("epoch_loss", loss, prog_bar=True, on_step=False, on_epoch=True)',
        ],
    ),
    Row(
        "lightning-logged-numbers",
        ["sync"],
        ran("*lightning.*core.module.*__to_tensor"),
        "self.log copying a Python number to the GPU",
        "Log tensors that are on the GPU already, with no .item()",
        ["import torch", 'self.log("value", torch.full((), float(value), device=self.device))  # for a Python number'],
    ),
    Row(
        "lightning-logger",
        ["loop", "sync"],
        all_of(DURING_AN_EPOCH, ran("*lightning.*.logger_connector.*log_metrics", "*lightning.*.loggers.*")),
        "Lightning writing to its logger",
        "Raise log_every_n_steps",
        ["trainer.log_every_n_steps *= 10  # or give it to Trainer(...)"],
    ),
    Row(
        "tensorboard",
        ["loop", "sync"],
        all_of(DURING_AN_EPOCH, entered("torch.utils.tensorboard.*")),
        "writing to TensorBoard within the epoch",
        "Write every 50 steps, and leave flushing to the writer",
        ["if step % 50 == 0:", '    writer.add_scalar("loss", loss, step)'],
    ),
    Row(
        "csv-writing",
        ["loop"],
        all_of(DURING_AN_EPOCH, entered("pandas.*.to_csv")),
        "writing a CSV file within the epoch",
        "Collect the rows, and write the file once an epoch",
        [
            "import pandas as pd",
            "rows.append(row)  # in the step",
            "pd.DataFrame(rows).to_csv(path, index=False)  # after the epoch",
        ],
    ),
    Row(
        "tensor-printing",
        ["sync"],
        all_of(DURING_AN_EPOCH, ran("torch._tensor.*__format__", "torch._tensor.*__repr__", "torch._tensor_str.*")),
        "printing or formatting a tensor that is on the GPU",
        "Show it every 50 steps",
        ["if step % 50 == 0:", '    print(f"step {step}: loss {loss:.4f}")'],
    ),
    Row(
        "progress-bar",
        ["loop"],
        ran("tqdm.*.refresh", "tqdm.*.display", "tqdm.*.set_postfix*", "*lightning.*.callbacks.progress.*"),
        "redrawing the progress bar",
        "Redraw it less often",
        ["bar.set_postfix(loss=value, refresh=False)  # tqdm still redraws ten times a second"],
    ),
    Row(
        "printing",
        ["loop"],
        all_of(DURING_AN_EPOCH, any_of(called("print", ".flush", "os.fsync", "posix.fsync"), entered("logging.*"))),
        "printing or flushing a log within the epoch",
        "Write every 50 steps, and flush once an epoch",
    ),
    # The model's parameters
    Row(
        "deepcopy",
        ["loop"],
        all_of(entered("copy.deepcopy"), on_the_line(ran("torch.nn.parameter.*__deepcopy__"))),
        "copying a model with deepcopy",
        "Make the copy once, and load the weights into it",
        [
            "import copy",
            "snapshot = copy.deepcopy(model)  # once",
            "snapshot.load_state_dict(model.state_dict())  # in place of each later copy",
        ],
    ),
    Row(
        "gradient-norms",
        ["loop", "sync"],
        all_of(WALKS_PARAMETERS, in_the_same_loop(written(r"\.grad\b.*\bnorm\(|norm\(.*\.grad\b"))),
        "taking the norm of each gradient in a Python loop",
        "Take all the norms in one call, and read the total back only when you log it",
        [
            "import torch",
            "gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]",
            "total_norm = torch.stack(torch._foreach_norm(gradients)).norm()",
        ],
    ),
    Row(
        "weight-averaging",
        ["loop"],
        all_of(WALKS_PARAMETERS, in_the_same_loop(written(r"\.lerp_?\(|\b1(\.0?)? ?- ?[a-z]"))),
        "averaging weights in a Python loop over the parameters",
        "Update them all in one call",
        [
            "from torch.optim.swa_utils import get_ema_multi_avg_fn",
            "get_ema_multi_avg_fn(decay)(list(ema_model.parameters()), list(model.parameters()), None)",
        ],
    ),
    Row(
        "parameter-loop",
        ["loop", "sync"],
        WALKS_PARAMETERS,
        "a Python loop over the model's parameters",
        "Treat them all in one call, with the torch._foreach_ functions, or run the loop less often",
    ),
    # Loops over a batch
    Row(
        "reads-in-a-loop",
        ["sync"],
        all_of(in_a_loop_over_locals, called(".item", "float", "int", "bool", "if", "min", "max", "sorted")),
        "reading values from the GPU one at a time, in a Python loop",
        "Replace the loop with operations on whole tensors (masks, amax, torch.where), "
        "or read the tensor once before it, with .tolist()",
    ),
    Row(
        "tensor-loop",
        ["loop"],
        all_of(
            in_a_loop_over_locals,
            any_of(entered("torch.*"), called("[]", "operator", "min", "max")),
            in_the_same_loop(all_of(entered("torch.*"), without(entered("torch.nn.modules.*", "torch.optim.*")))),
            without(in_the_same_loop(ran("torch.nn.modules.*", "torch.autograd.*", "torch.optim.*"))),
        ),
        "a Python loop of small tensor operations",
        "If its iterations are independent, do them all at once, with operations on whole tensors or torch.vmap",
        ["import torch", "losses = torch.vmap(loss_of_one_sample)(outputs, targets)"],
    ),
    # Waiting for the GPU
    Row(
        "trainer-nan-filter",
        ["sync"],
        all_of(innermost("transformers.trainer.*_run_epoch", "transformers.trainer.*_inner_training_loop"), ran("if")),
        "Trainer testing each loss for NaN",
        "Turn the test off. Training is the same, and a loss that is NaN then shows in the logs",
        [NO_NAN_FILTER],
    ),
    Row(
        "trainer-logging",
        ["sync"],
        innermost("transformers.trainer.*_maybe_log_save_evaluate"),
        "Trainer reading the loss for its logs",
        "Log less often",
        ["TrainingArguments(..., logging_steps=50)"],
    ),
    Row(
        "grad-scaler-or-bf16",
        ["sync"],
        all_of(GRAD_SCALER, card_has_bf16),
        "GradScaler reading its overflow flag back",
        "Use a fused optimiser, which reads the flag on the GPU, or bf16, which needs no scaler",
        FUSED_OPTIMISER,
    ),
    Row(
        "grad-scaler",
        ["sync"],
        GRAD_SCALER,
        "GradScaler reading its overflow flag back",
        "Use one of PyTorch's fused optimisers, which read the flag on the GPU",
        FUSED_OPTIMISER,
    ),
    Row(
        "nan-check",
        ["sync"],
        all_of(called("if", "bool", ".item"), written(r"\bis(nan|inf|finite)\(")),
        "testing a tensor for NaN or infinity",
        "If the test only stops the fit, keep its result on the GPU and look at it every 50 steps, and before saving",
        [
            "diverged = diverged | ~loss.isfinite().all()  # with diverged = False before training",
            "if step % 50 == 0 and diverged:",
            '    raise FloatingPointError("the loss is not finite")',
        ],
    ),
    Row(
        "tensor-test",
        ["sync"],
        called("if", "bool"),
        "an `if` on a tensor that is on the GPU",
        "Choose on the GPU, with torch.where, or test less often",
        ["import torch", "value = torch.where(condition, if_true, if_false)"],
    ),
    Row(
        "masks",
        ["sync"],
        any_of(
            called("[]", ".nonzero", "torch.nonzero", ".masked_select", "torch.masked_select"),
            entered("torch._tensor.*unique"),
            all_of(entered("torch._jit_internal.*"), ran("torch.functional._unique_impl")),
        ),
        "selecting elements in a way that waits for the GPU, as a boolean mask, nonzero and unique do",
        "Keep the tensor's shape and blank out the rest with torch.where, and keep any indices on the GPU",
        ["import torch", "loss = torch.where(mask, losses, 0).sum() / mask.sum()  # in place of losses[mask].mean()"],
    ),
    Row(
        "tensor-on-device",
        ["sync"],
        MAKES_A_TENSOR,
        "making a GPU tensor from Python values, which waits for the GPU",
        "Make a constant once, before training, and a single number with torch.full",
        ["import torch", "number = torch.full((), value, device=device)"],
    ),
    Row(
        "collected-outputs",
        ["sync"],
        all_of(DURING_AN_EPOCH, any_of(called(".cpu"), all_of(called(".to"), written(r"\.to\(.cpu.\)")))),
        "copying results to the CPU within the epoch",
        "If they are small, keep them on the GPU and copy them once an epoch",
        [
            "import torch",
            "parts.append(output.detach())  # in the step, with parts = [] before each epoch",
            "outputs = torch.cat(parts).cpu()  # after the epoch",
        ],
    ),
    Row(
        "blocking-copy",
        ["sync"],
        all_of(COPIES, without(written("cpu|non_blocking=True"))),
        "a copy to the GPU that waits for all earlier work",
        "Copy from pinned memory, without blocking",
        ["x = x.to(device, non_blocking=True)  # with pin_memory=True in the DataLoader"],
    ),
    Row(
        "unpinned-copy",
        ["sync"],
        all_of(COPIES, without(written("cpu"))),
        "a copy to the GPU that waits for all earlier work",
        "Pin the tensor's memory first, as a large copy waits otherwise: with pin_memory=True in a DataLoader, "
        "or with its .pin_memory()",
    ),
    Row(
        "number-reading",
        ["sync"],
        all_of(DURING_AN_EPOCH, called(".item", "float", "int", ".tolist")),
        "reading a number back from the GPU",
        "Add it up on the GPU, and read the total when you report it",
        [
            "total = total + loss.detach().double()  # in the step, with total = 0 before each epoch",
            "mean_loss = total.item() / steps  # after the epoch",
        ],
    ),
]

# Where a framework spells the cure in its own way. It is empty where the row's code would not work there.
CODE_BY_FRAMEWORK: dict[tuple[str, str], Sequence[str]] = {
    ("image-decoding", "fastai"): [],
    ("row-by-row", "fastai"): [],
    ("progress-bar", "lightning"): [
        "from lightning.pytorch.callbacks import TQDMProgressBar  # or from pytorch_lightning.callbacks",
        "callbacks.append(TQDMProgressBar(refresh_rate=20))  # for Trainer(callbacks=callbacks)",
    ],
    ("grad-scaler-or-bf16", "fastai"): ["import fastai.callback.fp16", "learn = learn.to_fp32().to_bf16()"],
    ("grad-scaler-or-bf16", "lightning"): ['precision = "bf16-mixed"  # for Trainer(precision=precision)'],
    ("grad-scaler-or-bf16", "transformers"): ["TrainingArguments(..., fp16=False, bf16=True)"],
    ("grad-scaler", "transformers"): ['TrainingArguments(..., optim="adamw_torch_fused")'],
    ("row-by-row", "transformers"): [],
    ("grad-scaler", "fastai"): [],
    ("grad-scaler", "lightning"): [],  # it refuses to clip gradients for a fused optimiser
}
