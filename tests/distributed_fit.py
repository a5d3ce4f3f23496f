"""A distributed fit on the CPU in which rank 1 is slow: python distributed_fit.py FRAMEWORK STRATEGY FAULT"""

import os
import sys
import time

import torch
import torch.distributed as dist
from fits import Points, learner, module, network, trainer
from torch.utils.data import DataLoader

from gpu_callbacks import GPUDiag

DELAY_S = 0.15  # of each step, in one piece: on a busy machine, a thread waits for a core after each sleep


class SlowOnOneRank(Points):
    fetched = 0

    def __getitem__(self, index):
        self.fetched += 1
        if dist.is_initialized() and dist.get_rank() == 1 and sys.argv[3] == "loader" and self.fetched % 8 == 0:
            time.sleep(DELAY_S)
        if sys.argv[3] == "raises" and index > 200:
            raise MemoryError
        return super().__getitem__(index)


def tokenise():
    time.sleep(DELAY_S)


def broadcast_on_the_cpu(loader, values, rank):
    """fastai's own moves them to a GPU."""
    dist.broadcast(tensor := torch.tensor(values, dtype=torch.long), rank)
    return tensor.tolist()


def loop(diag, data):
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(network())
    with diag:
        for step, (x, _) in enumerate(diag.track(DataLoader(data, 16), model=net)):
            if dist.get_rank() == 1 and sys.argv[3] == "host":
                tokenise()
            if dist.get_rank() == 1 and sys.argv[3] == "dies" and step == 8:
                os._exit(0)
            net(x).sum().backward()
    dist.destroy_process_group()


if sys.argv[1] == "lightning":

    class Module(type(module())):
        """Spawning pickles it, so it needs a name of its own."""


if __name__ == "__main__":
    framework, strategy, _ = sys.argv[1:]
    torch.set_num_threads(1)
    diag, data = GPUDiag(out="run", on_cpu="ignore"), SlowOnOneRank(240)
    if framework == "lightning":
        trainer(".", diag, devices=2, strategy=strategy, max_epochs=1).fit(Module(), DataLoader(data, 8))
        print("parent's report:", diag.report and diag.report.verdict)
    elif framework == "fastai":
        from fastai.distributed import DistributedDL

        DistributedDL._broadcast = broadcast_on_the_cpu
        learn = learner(".", data)
        with learn.distrib_ctx(sync_bn=False, cpu=True):
            learn.fit(1, cbs=diag)
    else:
        loop(diag, data)
