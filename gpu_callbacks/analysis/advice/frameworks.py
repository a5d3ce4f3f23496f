"""How each framework spells a setting, and what it cannot do. Rules ask here, and never test a fit's source."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from gpu_callbacks.analysis.advice.wheels import is_older
from gpu_callbacks.model.facts import Fit
from gpu_callbacks.model.packages import KERAS_ARRAYS, is_installed

BOTH_LOADERS = ", for the validation loader too"
NO_NAN_FILTER = "TrainingArguments(..., logging_nan_inf_filter=False)"
_A_LIBRARYS_LOADER = "Give the loader {settings} (a library may have another name for that)"
_PAD_TO_LONGEST = "Pad each batch only to its longest sample: tokenise without padding"
_PAD_ROWS = (
    "Or, where a sample is a tensor of token ids, call this in it for the ids and their mask:\n"
    "def pad_rows(rows, pad_id=0):\n"
    "    from torch.nn.utils.rnn import pad_sequence\n"
    "    mask = pad_sequence([row.new_ones(len(row)) for row in rows], batch_first=True)\n"
    "    return pad_sequence(rows, batch_first=True, padding_value=pad_id), mask"
)
_GROUP_BY_LENGTH = "Put samples of like length in a batch, which makes their order less random:"


@dataclass(frozen=True)
class Framework:
    """The defaults are a plain loop's. Texts are templates for `str.format`."""

    name: str | None = None  # None for what is no training framework, such as a log
    package: str = ""  # to import from
    why_no_persistent_workers: str = ""  # empty where persistent_workers works
    one_call_makes_both_loaders: bool = False
    one_batch_size_for_both: bool = False
    gpus_per_batch: int = 1  # its setting of the batch size is for each of these
    no_workers_on: tuple[str, ...] = ()  # systems where it turns workers off
    no_workers_in_notebooks_on: tuple[str, ...] = ()
    fetches_a_whole_accumulation: bool = False  # at once, before the first of its steps
    loader_uses_gpu: bool = False
    feeding_cure: str = "Move it into the Dataset of a DataLoader, where workers do it ahead of time"
    host_code_cure: str = (
        "Do it less often, on whole tensors on the GPU, or in the Dataset, where workers run it ahead of time"
    )
    copies_batches: bool = False  # to the GPU, so that the user's code does not
    reads_back_every_step: bool = False
    own_callbacks: tuple[str, ...] = ()  # these are the training itself, and cannot be run less often
    setting_names: Mapping[str, str] = field(default_factory=dict)
    loader: str = "DataLoader(..., {settings})"
    without_batch_size: str = "Make batches of about {size:,} samples, in the batch sampler or the dataset"
    accumulation: str = "gradients accumulated over {factor} steps"
    bf16: str = 'with torch.autocast("cuda", dtype=torch.bfloat16): around the forward pass'
    fp16: str = 'with torch.autocast("cuda"): around the forward pass, with a torch.amp.GradScaler()'
    compile: str = "model.compile()"
    tune_arguments: str = ""  # empty where the source of a run does not tell how to call tune
    less_validation: str = "Validate on a part of the set while training, under torch.no_grad(), and on all at the end"
    validation_memory: str = (
        "Validate under torch.no_grad(), keep no outputs on the GPU, and use smaller validation batches"
    )
    adafactor: str = "torch.optim.Adafactor"
    lean_optimizer: str = "foreach=False in the optimiser"
    fused_optimizer: str = "fused=True in the optimiser"
    no_checkpointing: str = "Turn gradient checkpointing off. The results stay the same"
    freeze_norms: str = "Call requires_grad_(False) on the norm layers of the frozen part too"
    no_anomaly_mode: str = ""
    callback_cures: Mapping[str, str] = field(default_factory=dict)  # by the end of the callback's name
    checkpoint_callback: str | None = ""  # None where the framework saves outside any callback
    save_each_epoch: str = ""
    save_every_n_epochs: str = ""
    several_gpus: str = "Wrap the model in DistributedDataParallel, and run torchrun --nproc-per-node={gpus} train.py"
    several_gpus_in_notebook: str = ""
    select_cpu: str = 'use "cpu" wherever the program says "cuda"'
    select_device: str = 'model.to("{device}"), and in the loop x, y = x.to("{device}"), y.to("{device}")'
    no_cache_clearing: str = ""
    unblocked_copy: str = "Accelerator(dataloader_config=accelerate.DataLoaderConfiguration(non_blocking=True))"
    dynamic_padding: str = (
        f"{_PAD_TO_LONGEST}.\n"
        f"Give each DataLoader a collate_fn= that pads, such as transformers' DataCollatorWithPadding.\n{_PAD_ROWS}"
    )
    length_grouping: str = (
        f"{_GROUP_BY_LENGTH}\n"
        "def batches_by_length(lengths, size={size}):\n"
        "    import torch\n"
        "    batches = [batch.tolist() for batch in torch.tensor(lengths).argsort().split(size)]\n"
        "    return torch.utils.data.SubsetRandomSampler(batches)\n"
        "Give it each sample's length, and the DataLoader its result as batch_sampler=, for batch_size= and shuffle="
    )
    groups_across_ranks: bool = False  # `length_grouping` still gives each rank its own samples

    @property
    def keeps_workers(self) -> bool:
        return not self.why_no_persistent_workers

    def spelled(self, change: Mapping[str, Any]) -> str:
        if "batch_size" in change:
            change = {**change, "batch_size": max(1, change["batch_size"] // self.gpus_per_batch)}
        return ", ".join(f"{self.setting_names.get(name, name)}={value}" for name, value in change.items())

    def loader_call(self, change: Mapping[str, Any]) -> str:
        return self.loader.format(settings=self.spelled(change))


PLAIN = Framework(name="loop", tune_arguments="step, loader, restore=[model, optimizer]")
WITHOUT_A_LOADER = replace(
    PLAIN,
    loader="Use {settings}",
    feeding_cure="Do it once before training if its result does not change, or else ahead of time in other processes",
    host_code_cure="Do it less often, or on whole tensors on the GPU",
    tune_arguments="",
)
FASTAI = Framework(
    name="fastai",
    why_no_persistent_workers=(
        "fastai cannot keep its workers. Each takes time to start, so try fewer, with num_workers= in the DataLoaders"
    ),
    one_call_makes_both_loaders=True,
    one_batch_size_for_both=True,
    no_workers_on=("Darwin",),
    no_workers_in_notebooks_on=("Windows",),
    loader_uses_gpu=True,
    feeding_cure="In batch_tfms, work on the whole batch with torch operations. Put work for each image in item_tfms",
    copies_batches=True,
    reads_back_every_step=True,
    own_callbacks=(
        *("Recorder", "TrainEvalCallback", "CastToTensor", "ParamScheduler", "MixedPrecision"),
        *("GradientAccumulation", "GradientClip", "DistributedTrainer"),
    ),
    setting_names={"batch_size": "bs"},
    loader="Build the DataLoaders with {settings}, as in dblock.dataloaders(..., {settings})",
    accumulation="cbs=GradientAccumulation({samples})",
    bf16="learn.to_bf16()",
    fp16="learn.to_fp16()",
    compile="learn.model.compile()",
    tune_arguments="learn",
    freeze_norms="Make the learner with train_bn=False, as in vision_learner(..., train_bn=False)",
    adafactor="opt_func=partial(OptimWrapper, opt=torch.optim.Adafactor)",
    less_validation="Use a smaller validation set, as with valid_pct=0.1. Its metrics get noisier",
    callback_cures={
        "ProgressCallback": "Train without the bar, printing each epoch's row:\nlearn.remove_cb(learn.progress)"
    },
    checkpoint_callback="SaveModelCallback",
    save_every_n_epochs=(
        "To keep the best weights with fewer saves, raise its min_delta=. If the last weights will do, use\n"
        "from fastai.callback.tracker import SaveModelCallback\n"
        "saver = SaveModelCallback(every_epoch={epochs})  # in cbs=\n"
        'learn.save("last")  # after the fit'
    ),
    several_gpus=(
        "import fastai.distributed\n"
        "with learn.distrib_ctx(): learn.fit(...)\n"
        "and start it with accelerate launch train.py"
    ),
    several_gpus_in_notebook=(
        "import accelerate, fastai.distributed\n"
        "with learn.distrib_ctx(in_notebook=True): learn.fit(...)\n"
        "in a function train. Restart the kernel, and before anything uses the GPU run\n"
        "accelerate.notebook_launcher(train, num_processes={gpus})"
    ),
    select_cpu="learn.dls.cpu(), and learn.model.cpu()",
    select_device=(
        'learn.dls.to("{device}"), or build the DataLoaders without device="cpu". fastai moves the model to them'
    ),
    dynamic_padding=(
        f"{_PAD_TO_LONGEST}.\n"
        f"Give each DataLoader a create_batch= that pads, such as transformers' DataCollatorWithPadding.\n{_PAD_ROWS}"
    ),
    length_grouping=(
        f"{_GROUP_BY_LENGTH}\n"
        "def loader_by_length(dataset, lengths, create_batch, bs={size}):\n"
        "    from fastai.text.data import SortedDL\n"
        "    return SortedDL(dataset, res=lengths, bs=bs, shuffle=True, create_batch=create_batch)"
    ),
)
LIGHTNING = Framework(
    name="lightning",
    package="lightning.pytorch",
    copies_batches=True,
    setting_names={"accumulation": "accumulate_grad_batches"},
    accumulation="Trainer(accumulate_grad_batches={factor})",
    bf16='Trainer(precision="bf16-mixed")',
    fp16='Trainer(precision="16-mixed")',
    compile="module = torch.compile(module)",
    tune_arguments="trainer, module, loader",
    less_validation="Validate on a part of the set: Trainer(limit_val_batches=0.25). Its metrics get noisier",
    fused_optimizer="fused=True in the optimiser. It fails with gradient_clip_val= under mixed precision",
    no_anomaly_mode="Trainer(detect_anomaly=False)",
    callback_cures={
        "Logger": "Log less often: raise log_every_n_steps= in Trainer(...)",
        "ProgressBar": (
            "Draw the bar less often. Put this one in callbacks=, in place of any other:\n"
            "from {package}.callbacks import TQDMProgressBar\n"
            "bar = TQDMProgressBar(refresh_rate=50)"
        ),
    },
    checkpoint_callback="ModelCheckpoint",
    save_each_epoch=(
        "Save once an epoch:\n"
        "from {package}.callbacks import ModelCheckpoint\n"
        "saver = ModelCheckpoint(every_n_epochs=1)  # in callbacks=, with your dirpath= and monitor=\n"
        'trainer.save_checkpoint("last.ckpt")  # after trainer.fit'
    ),
    save_every_n_epochs=(
        "If you need the best epoch but never resume, add save_weights_only=True. Else save every {epochs} epochs:\n"
        "from {package}.callbacks import ModelCheckpoint\n"
        "saver = ModelCheckpoint(every_n_epochs={epochs})  # in callbacks=, with your dirpath= and monitor=\n"
        'trainer.save_checkpoint("last.ckpt")  # after trainer.fit'
    ),
    several_gpus='Trainer(devices={gpus}, strategy="ddp")',
    several_gpus_in_notebook=(
        'Trainer(devices={gpus}, strategy="ddp_notebook")\nRestart the kernel, and use no GPU before trainer.fit'
    ),
    select_cpu='Trainer(accelerator="cpu")',
    select_device='Trainer(accelerator="gpu")',
)
TRANSFORMERS = Framework(
    name="transformers",
    package="transformers",
    one_call_makes_both_loaders=True,
    fetches_a_whole_accumulation=True,
    feeding_cure="Move it into the dataset or the data_collator, where workers do it ahead of time",
    copies_batches=True,
    own_callbacks=("DefaultFlowCallback",),
    setting_names={
        "batch_size": "per_device_train_batch_size",
        "num_workers": "dataloader_num_workers",
        "persistent_workers": "dataloader_persistent_workers",
        "drop_last": "dataloader_drop_last",
        "pin_memory": "dataloader_pin_memory",
        "prefetch_factor": "dataloader_prefetch_factor",
        "accumulation": "gradient_accumulation_steps",
    },
    loader="TrainingArguments(..., {settings})",
    accumulation="gradient_accumulation_steps={factor}",
    bf16="TrainingArguments(..., bf16=True)",
    fp16="TrainingArguments(..., fp16=True)",
    compile="trainer.model.compile()",
    tune_arguments="trainer",
    validation_memory=(
        "For compute_metrics, Trainer keeps all logits on the GPU. Keep only what the metric needs:\n"
        "Trainer(..., preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1))\n"
        "If it fails on the first batch, lower per_device_eval_batch_size"
    ),
    adafactor='TrainingArguments(..., optim="adafactor")',
    lean_optimizer='TrainingArguments(..., optim="adamw_torch_fused")',
    fused_optimizer='TrainingArguments(..., optim="adamw_torch_fused")',
    no_checkpointing="TrainingArguments(..., gradient_checkpointing=False), and no call that turns it on in the model",
    less_validation=(
        'Evaluate less often: raise eval_steps= in TrainingArguments(..., eval_strategy="steps")\n'
        "Or give Trainer a part of the set as eval_dataset=. Its metrics get noisier"
    ),
    callback_cures={
        "ProgressCallback": "Log less often, or draw no bar: TrainingArguments(..., disable_tqdm=True)",
        **dict.fromkeys(
            ("TensorBoardCallback", "WandbCallback", "MLflowCallback", "PrinterCallback"),
            "Log less often: raise logging_steps= in TrainingArguments(...)",
        ),
    },
    checkpoint_callback=None,
    save_each_epoch=(
        "Save once an epoch:\n"
        'TrainingArguments(..., save_strategy="epoch")  # with load_best_model_at_end, eval_strategy="epoch" too'
    ),
    save_every_n_epochs=(
        "If you never resume, leave out the optimiser's state, which is two thirds of a checkpoint with AdamW:\n"
        "TrainingArguments(..., save_only_model=True)\n"
        "If the last weights will do, save only those:\n"
        'TrainingArguments(..., save_strategy="no", load_best_model_at_end=False)\n'
        "trainer.save_model()  # after trainer.train()"
    ),
    several_gpus="Start the same script with torchrun --nproc-per-node={gpus} train.py",
    several_gpus_in_notebook=(
        "Make the model and the Trainer in a function train. Restart the kernel, and before anything uses the GPU run\n"
        "import accelerate\n"
        "accelerate.notebook_launcher(train, num_processes={gpus})"
    ),
    select_cpu="TrainingArguments(..., use_cpu=True)",
    select_device="TrainingArguments(..., use_cpu=False), and no --cpu for accelerate launch",
    no_cache_clearing="Leave torch_empty_cache_steps= out of TrainingArguments(...), unless memory runs out without it",
    unblocked_copy='TrainingArguments(..., accelerator_config={"non_blocking": True})',
    dynamic_padding=(
        f"{_PAD_TO_LONGEST}.\n"
        "If Trainer has no data_collator= that pads, give it a DataCollatorWithPadding of your tokenizer.\n"
        "With a label on each token, give it a DataCollatorForSeq2Seq instead"
    ),
    length_grouping=f'{_GROUP_BY_LENGTH}\nTrainingArguments(..., train_sampling_strategy="group_by_length")',
    groups_across_ranks=True,
)
_GROUPING_BEFORE_TRANSFORMERS_5_2 = f"{_GROUP_BY_LENGTH}\nTrainingArguments(..., group_by_length=True)"
_LEAK_BEFORE_TRANSFORMERS_4_55 = (  # huggingface/transformers#28469
    "Upgrade transformers to 4.55 or newer before you make workers persistent: yours leaks them at each evaluation"
)
UNKNOWN = Framework(several_gpus="Use the framework's data parallelism, or rent fewer GPUs")
SEEN_FROM_OUTSIDE = replace(
    UNKNOWN, select_device="Check that the framework is a GPU build and sees the card. For PyTorch: gpudiag check"
)
_BY_SOURCE = {
    "loop": PLAIN,
    "fastai": FASTAI,
    "lightning": LIGHTNING,
    "transformers": TRANSFORMERS,
    "nvidia-smi": SEEN_FROM_OUTSIDE,
    "watch": SEEN_FROM_OUTSIDE,
}


def framework_of(facts: Fit) -> Framework:
    framework = _BY_SOURCE.get(facts.framework or facts.source, UNKNOWN)
    if framework is TRANSFORMERS:
        framework = transformers_at(facts.machine.versions.get("transformers", ""))
    if framework is PLAIN and "train" in facts.loaders and facts.loaders["train"].num_workers is None:
        framework = WITHOUT_A_LOADER
    in_steps = [site for site in facts.sites if site.phase == "step"]
    files = {site.file or "" for site in in_steps} | {line.file for site in in_steps for line in site.callers}
    if framework is PLAIN and any(map(is_installed, files)):  # a library's file is stored only if it holds the loop
        made_one = facts.program and any(call.name.endswith("DataLoader") for call in facts.program.calls)
        framework = replace(framework, tune_arguments="", loader=PLAIN.loader if made_one else _A_LIBRARYS_LOADER)
    if any(name.startswith(KERAS_ARRAYS) for site in facts.sites for name in site.below):
        framework = replace(framework, without_batch_size="model.fit(..., batch_size={size})", tune_arguments="")
    if facts.gpus_per_batch > 1:
        framework = replace(framework, gpus_per_batch=facts.gpus_per_batch)
    # A Trainer refuses the callbacks of the other Lightning package.
    if any(name.startswith("pytorch_lightning.") for site in facts.sites for name in site.above + site.below):
        return replace(framework, package="pytorch_lightning")
    return framework


def transformers_at(version: str) -> Framework:
    framework = TRANSFORMERS
    if is_older(version, "5.2"):
        framework = replace(framework, length_grouping=_GROUPING_BEFORE_TRANSFORMERS_5_2)
    if is_older(version, "4.55"):
        framework = replace(framework, why_no_persistent_workers=_LEAK_BEFORE_TRANSFORMERS_4_55)
    return framework
