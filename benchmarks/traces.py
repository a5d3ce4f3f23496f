"""The time to read and judge a trace, against that of parsing its JSON alone: python benchmarks/traces.py [TRACE ...]

With no argument, it records two traces on the CPU, one of them with Python stacks.
"""

import argparse
import gzip
import json
import tempfile
import time
from pathlib import Path

import gpu_callbacks

TURNS = 3


def record(path, with_stack):
    import torch

    net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(20)))
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_stack=with_stack) as profiler:
        for batch in torch.utils.data.DataLoader(torch.ones(400, 8), 4):
            net(batch).sum().backward()
            optimizer.step()
    profiler.export_chrome_trace(str(path))
    return path


def seconds(work, argument):
    began = time.perf_counter()
    work(argument)
    return time.perf_counter() - began


def measure(path):
    """The parser is given the JSON in memory. We also read the file and unpack it."""
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    turns = [
        (seconds(json.loads, content), seconds(lambda path: gpu_callbacks.load(path).report, path))
        for _ in range(TURNS)
    ]
    parsing_s, ours_s = map(min, zip(*turns, strict=True))
    size = f"{len(content) / 2**20:.1f} MiB"
    print(f"{path.name:50}{size:>10}  json.loads {parsing_s:.3f} s  report {ours_s:.3f} s  {ours_s / parsing_s:.2f}×")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path)
    paths = parser.parse_args().traces
    with tempfile.TemporaryDirectory() as folder:
        for path in paths or [record(Path(folder, "plain.json"), False), record(Path(folder, "stacks.json"), True)]:
            measure(path)


if __name__ == "__main__":
    main()
