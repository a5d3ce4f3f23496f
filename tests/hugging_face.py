"""Small real fits with Hugging Face's Trainer. Nothing is downloaded."""

import random

import torch
from fits import Points
from torch.nn.utils.rnn import pad_sequence


class Sentences(Points):
    def __init__(self, size=32, **troubles):
        super().__init__(size, **troubles)

    def sample(self, index):
        return {"input_ids": torch.randint(1, 20, (4 + index % 3,)) + random.randrange(9), "labels": index % 2}


def collate(rows):
    tokens = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}


def bert(width=8):
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "num_attention_heads": 1}
    return BertForSequenceClassification(BertConfig(vocab_size=32, **sizes))


def trainer(folder, *callbacks, data=None, model=None, kind=None, compute_metrics=None, collator=collate, **arguments):
    from transformers import Trainer, TrainingArguments, set_seed

    set_seed(0)
    defaults = {
        "use_cpu": True,
        "num_train_epochs": 2,
        "per_device_train_batch_size": 8,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    return (kind or Trainer)(
        model or bert(),
        TrainingArguments(str(folder), **defaults | arguments),
        data_collator=collator,
        train_dataset=Sentences() if data is None else data,
        eval_dataset=Sentences(16),
        compute_metrics=compute_metrics,
        callbacks=list(callbacks),
    )
