"""What is known about a fit besides its tables. These classes are stored field by field in `run.json`.

A field may be added with a default, but never renamed or removed. `None` means unknown.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from gpu_callbacks.model.program import Program

START_UP_S = 30.0  # a program may take this long over its imports and its data before it touches a GPU
PCIE_3_LANE_MIB_PER_S = 11_500 / 16  # what real cards reach from pinned memory; each generation doubles it
UNREAD = "the counted step is large, and is read later in the fit"  # a `Fit.why_not_counted`

# What a profiler saw the host do. readers/traces/host.py says how each is known.
Operation = Literal[
    "launch", "full queue", "copy", "blocking copy", "read-back", "synchronize", "collective", "fetch", "workers",
    "batch release", "pause", "lone pause", "cpu operator", "allocate", "free", "compile", "profiler",
]  # fmt: skip


@dataclass
class Gpu:
    """A card, numbered as `nvidia-smi` numbers it."""

    index: int = 0
    name: str | None = None
    memory_mib: float | None = None
    capability: str | None = None
    max_clock_mhz: float | None = None
    pcie_generation: int | None = None  # the highest that both the card and the machine have
    pcie_lanes: int | None = None

    @property
    def pinned_mib_per_s(self) -> float:
        """How fast its link copies. One that is not known is taken for PCIe 3 with 16 lanes."""
        return PCIE_3_LANE_MIB_PER_S * 2.0 ** ((self.pcie_generation or 3) - 3) * (self.pcie_lanes or 16)


@dataclass
class Machine:
    system: str | None = None
    architecture: str | None = None
    executable: str | None = None
    notebook: bool = False
    service: str | None = None  # Colab, Kaggle or SageMaker
    container: bool = False
    wsl: bool = False
    slurm_job: bool = False
    slurm_gave_gpus: bool = False
    cores: float | None = None  # after affinity and cgroup limits; each vCPU or hyperthread counts as one
    physical_cores: float | None = None  # that those run on
    ram_free_mib: float | None = None
    shm_free_mib: float | None = None  # in /dev/shm, where workers put their batches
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
    batches: int | None = None  # in a pass, where that can be told without running the user's code
    has_batch_sampler: bool = False  # the user's own, or ready-made batches, so that the loader takes no `batch_size`
    persistent_workers: bool = False
    pin_memory: bool = False
    prefetch_factor: int | None = None
    start_method: str | None = None
    is_a_stream: bool = False  # an IterableDataset
    unsharded: bool = False  # an IterableDataset that every worker would read whole
    batch_mib: float | None = None  # of the first batch, while it was in host memory
    batch_dtype: str | None = None
    batch_pinned: bool | None = None
    batch_gpu_mib: float | None = None  # of the first batch, where the loader gave it on the GPU
    token_batch: str | None = None  # the key of its labels, if it is a dict of only those and a tokenizer's outputs
    copy_blocks: bool | None = None  # where accelerate's loader copies batches to the GPU: whether it waits to do so
    holds_cuda: bool = False  # the dataset or the collate function holds or makes CUDA tensors
    open_file: str | None = None  # the type of a file or connection that the dataset keeps open
    image: str | None = None  # the size and format of the dataset's image files, as in "1000×750 JPEG"
    worker_batch_ms: float | None = None  # what one worker takes to fetch one batch
    worker_start_ms: float | None = None  # from the creation of a worker to its first fetch
    worker_cores: int | None = None  # the CPUs that the workers' affinity allows, all workers together
    queued_s: float | None = None  # beside workers: how long the training thread queued for a core within its fetches
    other_threads_pct: float | None = None  # of the time in slow fetches, that in which other Python threads computed
    busiest_thread: str | None = None  # of those
    shutdown_s: float = 0.0  # waiting to learn that a pass has no more batches


@dataclass
class Padding:
    """From a sample of the training batches that have token ids and a mask."""

    batches: int = 0  # that were read
    uneven_batches: int = 0  # those whose samples differ in length, or that have only one
    samples: int = 0  # this and the rest are totals over the batches that the sample stands for
    positions: int = 0
    up_to_longest: int = 0  # the positions, were each batch padded only to its longest sample
    tokens: int = 0


@dataclass
class Model:
    parameters: int | None = None
    dtype: str | None = None
    backward_pct: float | None = None  # of the parameters, at or after the first trainable one, when most frozen
    reduced_precision: bool | None = None  # autocast, TF32 or half-precision weights
    anomaly_mode: bool = False
    threads: int | None = None


@dataclass
class Holders:
    """Exact sizes on the GPU, between two steps or where memory ran out."""

    weights_mib: float = 0.0  # with the buffers
    trainable_mib: float = 0.0  # the weights that get a gradient, which is as large as they are
    gradients_now_mib: float = 0.0
    optimizer_mib: float | None = None  # its state so far; None where no optimiser was found
    optimizer: str | None = None  # such as "AdamW" or "SGD with momentum"
    updates_all_at_once: bool = False  # with `foreach`, whose scratch is as large as all trainable weights
    allowed_mib: float | None = None  # to PyTorch, where the program has limited it to a fraction of the card
    can_checkpoint: bool = False  # the model has a switch for gradient checkpointing, and that is off
    has_complex_weights: bool = False

    @property
    def can_be_fused(self) -> bool:
        return self.optimizer in ("Adam", "AdamW") and self.updates_all_at_once and not self.has_complex_weights


@dataclass
class Census:
    """From the allocations of a few steady training steps."""

    moments: list[tuple[float, float]] = field(default_factory=list)  # MiB that are fixed, and that grow with the batch
    allocations: int = 0  # in one step; nearly each is the output of a kernel
    largest_block_mib: float = 0.0  # of those that grow
    largest_fixed_block_mib: float = 0.0  # of the others, such as a large layer's gradient
    leftovers_mib: float = 0.0  # tensors that outlive a step, and are not among the `Holders`
    resting_mib: float = 0.0  # the most that was allocated between these steps
    inputs_vary: bool = False  # in size, among these steps
    longest_inputs: float = 1.0  # the growing part of the fit's heaviest step, as a multiple of that in `moments`
    allocated_in_a_step_mib: tuple[float, float] = (0.0, 0.0)  # in the heaviest of these: the fixed, and the growing
    line_without_gradients: Line | None = None  # the user's line, if a part of the forward pass has no gradients
    line_with_most_blocks: Line | None = None  # of the forward pass, in any code but PyTorch's own

    @property
    def activations_mib(self) -> float:
        return self.longest_inputs * max((growing for _, growing in self.moments), default=0.0)


@dataclass
class Operations:
    """Totals over the operations of one kind in one part of a step. The optimiser's are shared among an update's steps.

    part  forward; no_grad, which no gradient goes through; recomputed; backward; optimizer; or backward_tail, which
          follows the last gradient of a weight matrix, and serves only norms, biases and embeddings
    kind  matmul, convolution, depthwise, attention or recurrent, which have a `dtype`; or norm, foreach, other,
          solver (linear algebra and the like) or irregular (such as sorting and scattering)
    """

    part: str = "forward"
    kind: str = "other"
    dtype: str = ""  # float64, float32, tf32, float16 or bfloat16
    count: float = 0.0
    flops: float = 0.0
    bytes: float = 0.0  # read and written
    fixed_bytes: float = 0.0  # those of the weights, which are the same for any batch


@dataclass
class CountedStep:
    """One steady training step, and the GPU's time in the parts of the next few. That includes its pauses in them."""

    operations: list[Operations] = field(default_factory=list)  # none if `Fit.why_not_counted`
    trainable_pct: float | None = None
    batch_size: int | None = None
    allocated_mib: float = 0.0  # in all, whether or not it was freed again
    recomputed_mib: float = 0.0  # what checkpointing makes again, and so need not hold
    no_grad_mirrors_training: bool = False  # the layers without gradients are shaped like those that train
    norms_train_first: bool = False  # the model's first trainable parameter is a norm's
    embedding_share: float = 0.0  # of the trainable weights, those of embeddings that could have sparse gradients
    looped_share: float = 0.0  # of the forward pass's operations, those that run once for each slice of the batch
    slices: int = 0  # in such a loop; as many as the batch has samples, if it takes them one by one
    custom_operations: int = 0  # of extensions, whose work is not counted
    forward_ms: float | None = None
    backward_ms: float | None = None
    optimizer_ms: float | None = None


@dataclass
class Keeper:
    """A variable or an attribute that was found to hold tensors on the GPU."""

    name: str = ""  # as in "self.outputs"
    place: str | None = None  # its class, function or module; None in the main program
    kind: str = "tensors"  # or graph, metric, library (a library's own variable), output (a cell's) or traceback
    stage: str = "train"  # it grew from one step of this stage to another; or "before": it held them before the fit
    mib: float = 0.0  # at the latest search
    mib_per_step: float | None = None


@dataclass
class Line:
    """A line of the user's code."""

    file: str = ""
    line: int = 0
    function: str = ""
    source: str | None = None
    loop_over: str | None = None  # in a loop within a step: the local variables that it runs over, or ""


@dataclass
class Site:
    """Where stack samples found a thread, and for how long. `file` to `source` are the user's innermost line."""

    stage: str = "train"
    phase: str = "step"  # fetch, step, between, worker, or end for what follows the last step
    activity: str | None = None  # only in runs of release 0.1, which judged a stack and kept no frames
    file: str | None = None
    line: int | None = None
    function: str | None = None
    source: str | None = None
    library: str | None = None  # like `activity`; or in a trace without stacks, the label of record_function
    callback: str | None = None
    seconds: float = 0.0
    steps: int = 0  # in how many different steps it was seen
    loop_over: str | None = None  # as in `Line`
    callers: list[Line] = field(default_factory=list)  # the user's further lines, innermost first
    above: list[str] = field(default_factory=list)  # library functions that led to the user's line, outermost first
    below: list[str] = field(default_factory=list)  # and those under it; all of them if there is no such line
    call: str | None = None  # what the innermost frame was running: see record/stacks/bytecode.py
    gpu_busy: bool | None = None  # whether the GPU had work queued
    blocked_pct: float | None = None  # of second looks, those that found the thread still in a call that frees the GIL
    held_pct: float | None = None  # of the time, that in single long calls that hold the GIL
    between_epochs: bool | None = None  # before the first step of a pass; in a worker, for its first batch
    first_step: int | None = None  # the rows of the steps table in which it was seen first and last
    last_step: int | None = None
    operation: str | None = None  # only in a trace, like the next: an `Operation`
    idle_s: float | None = None  # the part of `seconds` in which the GPU had nothing to do


@dataclass
class Rehearsal:
    """What a forward and a backward pass allocated when they ran on fake tensors, with the batch that failed."""

    moments: list[tuple[float, float]] = field(default_factory=list)  # as in `Census`, without the weights
    accumulating_moments: list[tuple[float, float]] = field(default_factory=list)  # beside gradients that are there
    largest_block_mib: float = 0.0
    largest_fixed_block_mib: float = 0.0
    forward_mib: float = 0.0  # the peak until the model returned
    output_mib: float = 0.0  # the model's output, where the loop keeps it until the next step


@dataclass
class Failure:
    """The exception that ended a fit."""

    type: str = ""
    message: str = ""
    stage: str | None = None
    allocated_mib: float | None = None
    reserved_mib: float | None = None
    # The rest are known only where the GPU's memory ran out.
    phase: str | None = None  # forward, backward or optimizer
    batch_size: int | None = None  # of the step that failed
    in_half_precision: bool | None = None  # by the types that ran in that step
    before_training_mib: float | None = None  # allocated as the first pass over a loader began
    forward_share: float | None = None  # how much of the step's activations had been made
    also_imported: list[str] | None = None  # of jax and tensorflow
    longest_inputs: float | None = None  # the dataset's longest sample, as a multiple of this batch's length
    # "failed" is that step. With the longest inputs: "longest", "half", "checkpointing" and "shorter".
    rehearsals: dict[str, Rehearsal] | None = None
    shorter_inputs: list[int] | None = None  # the tokens, or the sides of the images, in "shorter"


@dataclass
class Command:
    """A watched program, with its whole process tree."""

    name: str = ""
    gpus: list[int] = field(default_factory=list)  # those it was seen on
    busy_cores: float | None = None  # the mean
    peak_ram_mib: float | None = None


@dataclass
class Trace:
    """A fit that a profiler recorded. Its times are exact, and its sites and these totals leave out start-up."""

    has_cpu_events: bool = True
    has_stacks: bool = False
    startup_steps: int = 0
    collectives_s: float = 0.0  # in which the GPU ran collectives and nothing else
    copying_s: float = 0.0  # in which it only took in a copy that the host did not wait for
    unseen_s: float = 0.0  # in which it showed nothing, although it had been given work


@dataclass
class Fit:
    """One fit on one rank, or one log or watched command."""

    fit: int = 0
    rank: int = 0
    world_size: int = 1
    local_ranks: int = 1
    own_cores: bool = False  # `machine.cores` are this rank's alone
    source: str = "loop"  # fastai, lightning, transformers, loop, csv, trace, nvidia-smi, watch or check
    framework: str | None = None  # of the fit that a flat CSV was written from
    callback: str | None = None  # the same for all fits of one callback
    started: float | None = None  # Unix time
    wall_s: float | None = None
    trained_s: float | None = None  # when the framework's loop ended, if a teardown followed it
    finished: bool = False
    light: bool = False  # recorded with light=True: no stack samples, in this process or in workers
    device: str | None = None
    gpu: int | None = None  # `Gpu.index` of that device
    planned_steps: int | None = None
    accumulation: int = 1  # batches to an update, where the framework says so
    batches_after_training: int = 0  # of a plain loop, taken with gradients enabled since its last backward pass
    gpus_per_batch: int = 1  # over which DataParallel splits each batch
    gradients_ms: float | None = None  # with several ranks: from a step's start to its last gradient, on the GPU
    util_before_pct: float | None = None  # with this process idle and another one on the card
    clock_before_mhz: float | None = None  # at that reading
    peak_allocated_mib: float | None = None
    steady_peak_mib: float | None = None  # at most this, without the first step and cuDNN's trials of algorithms
    later_peak_mib: float | None = None  # exact: PyTorch's own peak, where one of those steady steps raised it
    ignore: list[str] = field(default_factory=list)
    machine: Machine = field(default_factory=Machine)
    cuda: Cuda | None = None
    model: Model = field(default_factory=Model)
    loaders: dict[str, Loader] = field(default_factory=dict)  # by stage
    padding: Padding | None = None
    holders: Holders | None = None
    census: Census | None = None
    why_no_census: str | None = None  # where one was due
    counted_steps: list[CountedStep] = field(default_factory=list)  # one for each set of trainable layers, in order
    why_not_counted: str | None = None
    inputs_repeat: bool | None = None  # from epoch to epoch; looked at only where much work has no gradients
    keepers: list[Keeper] = field(default_factory=list)  # largest first within a stage
    sites: list[Site] = field(default_factory=list)
    copies: list[Site] = field(default_factory=list)  # the user's calls that move a tensor, sampled or not
    program: Program | None = None
    failure: Failure | None = None
    command: Command | None = None
    trace: Trace | None = None
    faults: dict[str, str] = field(default_factory=dict)  # what could not be measured, and why

    @property
    def card(self) -> Gpu:
        return next((gpu for gpu in self.machine.gpus if gpu.index == self.gpu), Gpu())

    @property
    def operations(self) -> list[Operations]:
        """Of the step that was counted last."""
        return self.counted_steps[-1].operations if self.counted_steps else []

    @property
    def memory_figures(self) -> dict[str, float | None]:
        """As far as they are known by now, under the names that the loggers and the flat CSV give them."""
        holders = self.holders
        return {
            "mem_peak_mib": self.steady_peak_mib or self.peak_allocated_mib,
            "mem_weights_mib": holders.weights_mib if holders else None,
            "mem_gradients_mib": holders.trainable_mib if holders else None,
            "mem_optimizer_mib": holders.optimizer_mib if holders else None,
            "mem_activations_mib": round(self.census.activations_mib, 1) if self.census else None,
        }

    @property
    def ended(self) -> bool:
        return self.finished or self.failure is not None

    @property
    def on_cuda(self) -> bool:
        return (self.device or "").startswith("cuda")
