"""What is known about a fit besides its tables. These classes are stored field by field in `run.json`.

A field may be added with a default, but never renamed or removed. `None` means unknown.
"""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Gpu:
    """A card, numbered as `nvidia-smi` numbers it."""

    index: int = 0
    name: str | None = None
    memory_mib: float | None = None
    capability: str | None = None
    max_clock_mhz: float | None = None


@dataclass
class Machine:
    system: str | None = None
    architecture: str | None = None
    executable: str | None = None
    notebook: bool = False
    service: str | None = None  # Colab, Kaggle or SageMaker
    container: bool = False
    wsl: bool = False
    cores: float | None = None  # after affinity and cgroup limits
    ram_free_mib: float | None = None
    versions: dict[str, str] = field(default_factory=dict)  # python, torch, torch_cuda, driver, driver_cuda, ...
    gpus: list[Gpu] = field(default_factory=list)


@dataclass
class Cuda:
    """How far CUDA gets in this interpreter."""

    device_count: int = 0
    error: str | None = None
    nvml_error: str | None = None  # "absent", "no-driver", "mismatch", "timeout" or NVML's own words
    visible_devices: str | None = None
    nvidia_hardware: bool = False
    arch_list: list[str] = field(default_factory=list)
    capability: str | None = None
    other_gpu: str | None = None  # a working backend that is not NVIDIA's: "mps", "rocm" or "xpu"
    emulated: bool = False  # an Intel Python on an Apple chip
    chose_cpu: bool = False
    model_seen: bool = True  # False where a plain loop gave no model=


@dataclass
class Loader:
    """A loader's settings, and totals over the fit."""

    num_workers: int | None = None  # None: not a DataLoader
    batch_size: int | None = None
    persistent_workers: bool = False
    pin_memory: bool = False
    prefetch_factor: int | None = None
    start_method: str | None = None
    unsharded: bool = False  # an IterableDataset that every worker would read whole
    batch_mib: float | None = None  # of the first batch, while it was in host memory
    batch_dtype: str | None = None
    batch_pinned: bool | None = None
    worker_batch_ms: float | None = None  # what one worker takes to fetch one batch
    shutdown_s: float = 0.0  # waiting to learn that a pass has no more batches


@dataclass
class Model:
    parameters: int | None = None
    dtype: str | None = None
    backward_pct: float | None = None  # of the parameters, at or after the first trainable one, when most frozen
    reduced_precision: bool | None = None  # autocast, TF32 or half-precision weights
    anomaly_mode: bool = False
    threads: int | None = None


@dataclass
class Site:
    """Where stack samples found a thread, and for how long."""

    stage: str = "train"
    phase: str = "step"  # fetch, step, between, or worker
    activity: str = "framework"  # see record/activity.py
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    library: str | None = None
    callback: str | None = None
    seconds: float = 0.0
    steps: int = 0  # in how many different steps it was seen


@dataclass
class Failure:
    """The exception that ended a fit."""

    type: str = ""
    message: str = ""
    stage: str | None = None
    allocated_mib: float | None = None
    reserved_mib: float | None = None


@dataclass
class Command:
    """A watched program, with its whole process tree."""

    name: str = ""
    gpus: list[int] = field(default_factory=list)  # those it was seen on
    busy_cores: float | None = None  # the mean
    peak_ram_mib: float | None = None


@dataclass
class Fit:
    """One fit on one rank, or one log or watched command."""

    fit: int = 0
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1
    own_cores: bool = False  # `machine.cores` are this rank's alone
    source: str = "loop"  # fastai, lightning, loop, csv, nvidia-smi, watch or check
    callback: str | None = None  # the same for all fits of one callback
    started: float | None = None  # Unix time
    wall_s: float | None = None
    finished: bool = False
    device: str | None = None
    gpu: int | None = None  # `Gpu.index` of that device
    planned_steps: int | None = None
    util_before_pct: float | None = None  # with this process idle and another one on the card
    peak_allocated_mib: float | None = None
    ignore: list[str] = field(default_factory=list)
    machine: Machine = field(default_factory=Machine)
    cuda: Cuda | None = None
    model: Model = field(default_factory=Model)
    loaders: dict[str, Loader] = field(default_factory=dict)  # by stage
    sites: list[Site] = field(default_factory=list)
    failure: Failure | None = None
    command: Command | None = None
    faults: dict[str, str] = field(default_factory=dict)  # what could not be measured, and why

    @property
    def card(self) -> Gpu:
        return next((gpu for gpu in self.machine.gpus if gpu.index == self.gpu), Gpu())

    @property
    def on_cuda(self) -> bool:
        return (self.device or "").startswith("cuda")
