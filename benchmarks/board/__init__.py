"""The scoreboard's jobs, and how they are run and judged."""

import os

# Before NumPy and torch are imported, so that a job's work takes as long on any number of cores.
os.environ["OMP_NUM_THREADS"] = "1"
