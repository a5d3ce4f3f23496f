"""The kinds of work that the host can be doing. The host is the CPU side: the process that runs the training loop."""

from __future__ import annotations

from enum import Enum


class Activity(Enum):
    LAUNCH = "launching the model's operations, which is sending them to the GPU"
    BACKWARD = "launching the backward pass"
    FRAMEWORK = "the framework's own work"
    SYNC = "reading from the GPU"
    COPY = "copying to the GPU"
    COLLECTIVE = "waiting for other ranks"
    HOST_CODE = "Python or CPU work"
    CALLBACK = "a callback"
    CACHE = "clearing caches"
    CHECKPOINT = "saving"
    ANOMALY = "detecting anomalies"
    COMPILE = "compiling"
    DATASET = "the dataset and the collate function, which workers could run"
    SAMPLER = "choosing samples, which is never left to workers"
    FEEDING = "making batches outside a DataLoader"
    WORKERS = "waiting for workers"
    HANDOVER = "taking batches from workers, and pinning them"
    RESTART = "starting and stopping workers"
    UNKNOWN = "not sampled"


LAUNCHING = (Activity.LAUNCH, Activity.BACKWARD, Activity.FRAMEWORK)
LOADING = (Activity.DATASET, Activity.WORKERS, Activity.SAMPLER, Activity.FEEDING, Activity.HANDOVER)
