"""Runs tests' jobs on the GPU, each in a fresh fork, so that the frameworks are imported only once."""

import contextlib
import gc
import importlib
import logging
import os
import pickle
import sys
import traceback
from unittest import mock


def run_job(job, folder, environment):
    os.setsid()
    os.chdir(folder)
    os.environ.update(environment)
    output = os.open("output.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faults, handler = [], logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno < logging.WARNING or faults.append(record.getMessage()) or True)
    logging.getLogger("gpu_callbacks").addHandler(handler)
    logging.getLogger("gpu_callbacks").setLevel(logging.DEBUG)
    try:
        result = pickle.dumps((pickle.loads(job)(), None, faults))
    except BaseException:
        result = pickle.dumps((None, traceback.format_exc(), faults))
    sys.stdout.flush()
    with open("result.pickle", "wb") as file:
        file.write(result)


def import_if_installed(*names):
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def preload():
    gc.disable()  # collections would be a quarter of the time that these imports take
    import torch

    with mock.patch.object(torch.cuda, "is_available", lambda: False):  # importing fastai would start CUDA
        import_if_installed("fastai.callback.all", "fastai.vision.all")
    import_if_installed("lightning", "pytorch_lightning", "transformers.trainer", "torch.utils.tensorboard")
    import_if_installed("transformers.models.bert.modeling_bert")
    import_if_installed("torch._dynamo", "fits", "helpers", "jobs", "gpu_callbacks.record.tables")
    import_if_installed("gpu_callbacks.live.autosave", "gpu_callbacks.live.monitor", "gpu_callbacks.live.run")
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # set by importing Lightning
    gc.freeze()  # in a fork, a full collection copies the whole heap
    gc.enable()


def serve():
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    preload()
    while sys.stdin.buffer.peek():
        request = pickle.load(sys.stdin.buffer)
        if not (pid := os.fork()):
            try:
                run_job(*request)
            finally:
                os._exit(0)
        print(pid, file=replies)
        os.waitpid(pid, 0)
        print("done", file=replies)


if __name__ == "__main__":
    serve()
