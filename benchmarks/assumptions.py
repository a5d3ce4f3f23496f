"""Times, on this machine, what `model/assumptions.py` assumes about workers. It needs no GPU."""

import statistics
import time

import torch
from torch.utils.data import DataLoader, Dataset

from gpu_callbacks.model import assumptions

BATCHES = 200
LARGE_MIB = 16


class Batches(Dataset):
    """Each is made beforehand, so that a worker does nothing but hand it over."""

    def __init__(self, count, mib=0.0):
        self.count, self.batch = count, torch.ones(max(1, int(mib * 2**18)))

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.batch[None]


def with_one_worker(dataset, start_method="fork"):
    return DataLoader(dataset, batch_size=1, num_workers=1, multiprocessing_context=start_method)


def start_and_stop_s(start_method):
    began = time.perf_counter()
    list(with_one_worker(Batches(1), start_method))
    return time.perf_counter() - began


def fetch_s(mib, pause_s):
    """With no pause the worker sets the pace. With one, each batch is ready, and only has to be received."""
    batches, times = iter(with_one_worker(Batches(BATCHES, mib))), []
    for _ in range(BATCHES - 1):
        time.sleep(pause_s)
        began = time.perf_counter()
        next(batches)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def main():
    small_s, large_s = fetch_s(0, pause_s=0), fetch_s(LARGE_MIB, pause_s=0)
    measured = {
        "FORK_S": statistics.median(start_and_stop_s("fork") for _ in range(9)),
        "SPAWN_S": statistics.median(start_and_stop_s("spawn") for _ in range(3)),
        "HANDOVER_S": small_s,
        "HANDOVER_S_PER_MIB": (large_s - small_s) / LARGE_MIB,
        "RECEIVE_S": fetch_s(0, pause_s=0.01),
    }
    for name, seconds in measured.items():
        assumed_s = getattr(assumptions, name)
        print(
            f"{name:20} {1000 * seconds:9.2f} ms, {seconds / assumed_s:.2f} times the assumed {1000 * assumed_s:g} ms"
        )


if __name__ == "__main__":
    main()
