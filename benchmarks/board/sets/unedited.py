"""Every third plain loop of the other sets, with `track` taken out: the block has to find the training itself."""

from functools import partial

from board.job import JOBS, add_job
from board.sets import everyday, held_out, planted, reported  # noqa: F401

PLAIN_LOOPS = (
    "everyday/csv-files-and-snapshots",
    "everyday/tokenising-and-scores",
    "held_out/ok-copy-looks-slow",
    "planted/01-healthy-loop-transformer",
    "planted/04-healthy-loop-tabular",
    "planted/15-data.io-bound-loop-transformer",
    "planted/25-data.no-cores-loop-conv",
    "planted/33-loop.host-code-loop-conv",
    "planted/43-loop.checkpoint-loop-transformer",
    "planted/49-gpu.small-batches-loop-tabular",
    "reported/balanced-sampler",
    "reported/item-and-blocking-copy",
    "reported/three-small-causes",
)


def without_track(build, setup):
    fit = build(setup)

    def unedited_fit(diag):
        diag.track = lambda loader, **_: loader
        fit(diag)

    return unedited_fit


by_path = {job.path: job for job in JOBS}
for job in (by_path[path] for path in PLAIN_LOOPS):
    add_job(__name__, job.name, partial(without_track, job.build), job.causes, job.verdicts)
