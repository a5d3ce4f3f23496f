"""Writes small traces as the PyTorch profiler would, for a host that queues work and a GPU that runs it in order."""

import gzip
import json
from contextlib import contextmanager

HOST, AUTOGRAD, STREAM = 100, 101, 7
OLD_CATEGORIES = {
    "cpu_op": "Operator",
    "user_annotation": "Operator",
    "cuda_runtime": "Runtime",
    "kernel": "Kernel",
    "gpu_memcpy": "Memcpy",
}
CARD = {"id": 0, "name": "Tesla T4", "totalGlobalMem": 15 << 30, "computeMajor": 7, "computeMinor": 5}


class Recorder:
    """Times are in microseconds."""

    def __init__(self, **header):
        self.header = {"deviceProperties": [CARD], **header}
        self.events, self.now, self.gpu_free, self.thread = [], 1_000.0, 0.0, HOST

    def add(self, category, name, begin, length, thread=None, **arguments):
        event = {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": thread or self.thread}
        self.events.append({**event, "ts": begin, "dur": length, "args": arguments})

    @contextmanager
    def within(self, name, category="user_annotation", **arguments):
        self.add(category, name, self.now, 0, **arguments)
        event = self.events[-1]
        yield
        event["dur"] = self.now - event["ts"]

    def python(self, frame, **arguments):
        return self.within(frame, "python_function", **arguments)

    def pause(self, us):
        self.now += us

    def call(self, name, until=0):
        number, begin = len(self.events) + 1, self.now
        self.now = max(begin + 5, until)
        self.add("cuda_runtime", name, begin, self.now - begin, correlation=number)
        return number

    def queue(self, category, name, us, number, **arguments):
        begin = max(self.now, self.gpu_free)
        self.gpu_free = begin + us
        if name:
            self.add(category, name, begin, us, STREAM, correlation=number, device=0, **arguments)

    def launch(self, gpu_us, host_us=20, kernel="volta_fp16_gemm", operator="aten::mm", call="cudaLaunchKernel"):
        """With no name for the kernel, it runs and the trace lacks it."""
        with self.within(operator, "cpu_op"):
            self.queue("kernel", kernel, gpu_us, self.call(call))
            self.pause(host_us - 5)

    def fetch(self, us, workers=False):
        kind = "MultiProcessing" if workers else "SingleProcess"
        with self.within(f"enumerate(DataLoader)#_{kind}DataLoaderIter.__next__"):
            self.pause(us)

    def upload(self, mib, us, blocking=True):
        with self.within("aten::to", "cpu_op"):
            name = f"Memcpy HtoD ({'Pageable' if blocking else 'Pinned'} -> Device)"
            self.queue("gpu_memcpy", name, us, self.call("cudaMemcpyAsync"), bytes=mib * 2**20)
            if blocking:
                self.call("cudaStreamSynchronize", until=self.gpu_free)

    def item(self):
        with self.within("aten::item", "cpu_op"):
            self.call("cudaStreamSynchronize", until=self.gpu_free)

    def train(self, gpu_us=500, host_us=20, exchange_us=0):
        """Ten kernels: three forward, six backward on autograd's thread, and one for the update."""
        for _ in range(3):
            self.launch(gpu_us, host_us)
        self.thread = AUTOGRAD
        for _ in range(6):
            self.launch(gpu_us, host_us, operator="autograd::engine::evaluate_function: MmBackward0")
        if exchange_us:
            self.launch(exchange_us, kernel="ncclDevKernel_AllReduce_Sum_f32", operator="c10d::allreduce_")
        self.thread = HOST
        with self.within("Optimizer.step#SGD.step"):
            self.launch(gpu_us, host_us)

    def steps(self, step, count=6, marked=True):
        for number in range(count):
            begin = self.now
            step(self, number)
            if marked:
                self.add("user_annotation", f"ProfilerStep#{number + 3}", begin, self.now - begin)
                self.add("gpu_user_annotation", f"ProfilerStep#{number + 3}", begin, 1e6, STREAM)
        return self

    def only(self, *categories):
        self.events = [event for event in self.events if event["cat"] in categories]
        return self

    def in_the_old_format(self):
        for event in self.events:
            event.update(cat=OLD_CATEGORIES.get(event["cat"], event["cat"]), tid=str(event["tid"]))
        return self

    def text(self):
        return json.dumps({"schemaVersion": 1, **self.header, "traceEvents": self.events})

    def write(self, path):
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(gzip.compress(self.text().encode()) if path.suffix == ".gz" else self.text().encode())
        return path


def slow_loader(trace, number, us=15_000):
    trace.fetch(us)
    trace.train()
    trace.item()


def well_fed(trace, number):
    trace.fetch(50, workers=True)
    trace.train()
    trace.item()


def with_a_metric(trace, number):
    with trace.python("/home/ann/train.py(10): step"):
        well_fed(trace, number)
        with (
            trace.python("/home/ann/train.py(3): score", CallFrom="/home/ann/train.py:14"),
            trace.python("sklearn/metrics/_classification.py(9): f1_score", CallFrom="/home/ann/train.py:5"),
        ):
            trace.pause(10_000)


def rank_of_two(rank, gpu_us=500, exchange_us=100, fetch_us=50):
    def step(trace, _):
        trace.fetch(fetch_us)
        trace.train(gpu_us, exchange_us=exchange_us)
        trace.item()

    return Recorder(distributedInfo={"rank": rank, "world_size": 2}).steps(step)
