"""What was seen of the user's own source: the calls that hold a fit's settings, and the program's flags.

These are stored like the classes of `facts.py`, and under the same rules. Credentials are masked.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from gpu_callbacks.model.report import Location

# Each setting, by our name for it, with the keywords and flags that usually give it.
SETTING_NAMES = {
    "batch_size": ("batch_size", "bs", "batch", "per_device_train_batch_size", "train_batch_size"),
    "num_workers": ("num_workers", "dataloader_num_workers", "workers", "n_workers"),
    "persistent_workers": ("persistent_workers", "dataloader_persistent_workers"),
    "pin_memory": ("pin_memory", "dataloader_pin_memory", "pin_mem"),
    "prefetch_factor": ("prefetch_factor", "dataloader_prefetch_factor"),
    "collate_fn": ("collate_fn", "data_collator"),
    "accumulation": ("accumulate_grad_batches", "gradient_accumulation_steps"),
    "precision": ("precision", "mixed_precision"),
    "amp": ("amp", "use_amp"),
    "bf16": ("bf16",),
    "fp16": ("fp16",),
    "gradient_checkpointing": ("gradient_checkpointing", "use_gradient_checkpointing", "grad_checkpointing"),
    "padding": ("padding", "pad_to_max_length"),
    "fused": ("fused", "foreach"),  # an optimiser takes only one of them
    **{name: (name,) for name in ("optim", "train_bn", "logging_nan_inf_filter", "accelerator_config")},
}
SETTING_OF = {keyword: setting for setting, keywords in SETTING_NAMES.items() for keyword in keywords}
# The methods that turn gradient checkpointing on, and the calls that turn it off.
CHECKPOINTING_OFF = {
    "gradient_checkpointing_enable": "gradient_checkpointing_disable()",
    "enable_gradient_checkpointing": "disable_gradient_checkpointing()",
    "set_grad_checkpointing": "set_grad_checkpointing(False)",
}
# These calls make a flag of each of Trainer's settings. The second is TRL's.
HUGGING_FACE_PARSERS = ("parse_args_into_dataclasses", "parse_args_and_config")


@dataclass
class Span:
    """A piece of one line. `before + text + after` is the whole line, with its ending."""

    file: str = ""
    line: int = 0
    function: str = ""
    before: str = ""
    text: str = ""
    after: str = ""
    is_exact: bool = True  # False where something was masked: then `before` is the whole line
    above: str | None = None  # the lines next to it, for a patch. "" beyond the file, and None where one was masked
    below: str | None = None

    def location(self, library: str | None = None) -> Location:
        return Location(self.file, self.line, self.function, (self.before + self.text + self.after).strip(), library)


@dataclass
class Argument:
    written: Span | None = None  # its expression. None where that runs over several lines, or is within `**`
    literal: Span | None = None  # the number or word that it comes from, here or wherever the variable is set
    flag: str | None = None  # the key in `Program.flags` of the flag that it comes from
    maker: str | None = None  # the name of the function or class whose result it is


@dataclass
class Call:
    """A call that was found to have made one of the fit's objects, or to give one of its settings."""

    # loader (PyTorch's), loaders (fastai's), trainer (Lightning's, or TrainingArguments), collating (Hugging Face's
    # Trainer), learner, norms (the learner's own arguments), optimizer, checkpointing, tokenizer or transform
    role: str = ""
    name: str = ""  # of the function
    start: Span = field(default_factory=Span)  # from that name to the end of the call or of its line
    stages: list[str] = field(default_factory=list)  # whose loaders it made
    arguments: dict[str, Argument] = field(default_factory=dict)  # by the keys of `SETTING_NAMES`
    end: Span | None = None  # where a keyword can be added, or for a learner a method. None where that is not certain
    indent: str | None = None  # of its last argument, if that has a line to itself
    starts_statement: bool = False  # its first line is also its statement's, so that a line can go before it
    tokenizer: str | None = None  # the variable that holds one, as seen from this call


@dataclass
class Flag:
    """One of argparse's or LightningCLI's, or any that was typed."""

    name: str = ""  # as in "--workers", or "workers=" where the value follows at once
    value: bool | int | str | None = None
    action: str = "store"  # or store_true, store_false or BooleanOptionalAction
    choices: list[str] = field(default_factory=list)
    place: Span | None = None  # where it is declared


@dataclass
class Program:
    folder: str = ""  # the working directory
    entry: Span | None = None  # the user's innermost line on the stack as training began
    calls: list[Call] = field(default_factory=list)
    flags: dict[str, Flag] = field(default_factory=dict)  # by their attribute, and only those that give a setting
    # The model takes any length and one label a sample, and texts are tokenised one by one or by `map`. No loader or
    # trainer besides those in `calls` may need them padded.
    may_pad_by_batch: bool = False
    photos: str | None = None  # the folder, among those that the program names, that holds the training images
    resize: Span | None = None  # the transform that takes them to the largest size, as in "Resize(460)"
    resize_to: int | None = None
    only_photos: bool = False  # the source mentions no masks, boxes or files of labels, which go with the images
