"""Figures about a machine that predictions need, and that a fit does not measure.

Most describe workers that do not run yet. Once workers run, their start, their time for a batch and the hand-over are
measured, and the ledger holds those. `benchmarks/assumptions.py` times the first five on any machine.
"""

# Fitted to fits on the simulated GPU, on one Linux machine with two vCPUs. None has been checked on many cores.
# On such a machine, that benchmark gives 0.6 to 1.2 times the first five.
FORK_S = 0.04  # to start and to stop one forked worker
SPAWN_S = 3.0  # to start a spawned worker, which imports torch and the user's script again
HANDOVER_S = 0.001  # for a worker to put any batch into shared memory
HANDOVER_S_PER_MIB = 0.0007  # and on top of that, for the batch's size
RECEIVE_S = 0.002  # for the training thread to take a batch from a worker
STEP_OVERHEAD_S = 0.001  # up to this much of any work in a step is mostly function calls, not copying samples
OVERHEAD_PER_SAMPLE = 1 / 3  # the share of such work that grows with the batch
SHARED_CORE_YIELD = 0.85  # the useful share of the workers' time when they compete with the training thread for cores

# Chosen on the jobs of `benchmarks/memory.py`, with PyTorch's own allocator on the simulated GPU.
# Blocks never fill the allocator's segments exactly, so beyond the peak of allocated memory there must be room for
FRAGMENTATION = 0.04  # this share of that peak
SPARE_BLOCKS = 1.5  # and this many of the largest block that grows with the batch, as it needs one free piece

# In real traces from V100, A100 and RTX 2080 Ti cards, the shortest kernels take 1 to 3 µs.
SHORTEST_KERNEL_S = 2e-6  # what a kernel takes however little it computes
SLOWEST_LAUNCH_S = 170e-6  # and eager PyTorch takes 16 to 170 µs from one launch to the next
# In those traces a launch costs Python 3 to 17 µs, and one follows another after 16 µs or more, with the profiler on.
LAUNCH_S = 5e-6  # what an operation costs Python on a GPU, beyond what it costs on the CPU
SEND_S = (10e-6, 40e-6)  # all that it costs Python: on a fast machine, and on a slow one
PAGEABLE_MIB_PER_S = 6000.0  # copies from ordinary memory moved 3.6 to 10.7 GB/s

# Not measured by us.
WHOLE_BATCH_MIB_PER_S = 100.0  # the least that array code moves, apart from the cost of its calls
CORE_FLOPS, CORE_BYTES_PER_S = 20e9, 10e9  # a cautious guess at one core: AVX2 peaks at 80 GFLOP/s or so
MOST_CONTEXT_MIB = 1024.0  # for CUDA's context, where the driver does not say; a real T4's takes 135
MOST_CONTEXT_SHARE = 0.2  # of a card of under 5 GiB, since a context grows with the card's number of cores
SECOND_THREAD_YIELD = 0.3  # what a core's second hyperthread adds to it at best, by Intel's own figure
FORKED_MIB, SPAWNED_MIB = 150.0, 700.0  # a cautious guess at one worker's RAM; a spawned one has its own torch
NVML_LAG_S = 0.1  # a utilisation reading is of a period that ended about this long ago; NVML's periods are 1/6 to 1 s
