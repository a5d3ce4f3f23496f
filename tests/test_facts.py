"""What a fit records of the user's loaders, batches and machine."""

import os
import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from fits import LIGHTNINGS, Points, learner, module, needs, quiet, trainer
from helpers import GPUDIAG
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, table
from gpu_callbacks.model.visible import hides_every_gpu
from gpu_callbacks.record.clock.events import HostTimes, share_out
from gpu_callbacks.record.data.objects import describe_loader
from gpu_callbacks.record.host.resources import free_shared_memory_mib


def facts(diag):
    return diag._history.recordings[-1].fit


def through_fabric(loader):
    from lightning import Fabric

    return Fabric(accelerator="cpu").setup_dataloaders(loader)


def through_accelerate(loader, **arguments):
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(loader, **{"num_processes": 1, "process_index": 0, **arguments})


@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(through_fabric, marks=needs("lightning")),
        pytest.param(through_accelerate, marks=needs("accelerate")),
    ],
)
def test_track_sees_through_a_frameworks_loader(wrap):
    with quiet() as diag:
        list(diag.track(wrap(DataLoader(Points(16), 8, num_workers=1))))
    assert (set(diag.steps.num_workers), facts(diag).loaders["train"].batch_size) == ({1}, 8)


@needs("accelerate")
@pytest.mark.parametrize(("split", "size"), [(False, 8), (True, 4)])
def test_the_batch_size_is_that_of_one_rank(split, size):
    loader = through_accelerate(DataLoader(Points(), 8), num_processes=2, split_batches=split)
    assert describe_loader(loader).batch_size == len(next(iter(loader))[0]) == size


def test_a_batch_sampler_given_as_the_sampler_tells_the_size():
    assert describe_loader(DataLoader(Points(), None, sampler=BatchSampler(range(64), 8, False))).batch_size == 8


@pytest.mark.parametrize("package", LIGHTNINGS)
def test_lightnings_teardown_is_not_training(package, tmp_path):
    class TearsDown(type(module(package))):
        def on_fit_end(self):
            self.ended_s = diag._history.recordings[-1].now()

    trainer(tmp_path, diag := quiet(), package).fit(model := TearsDown(), DataLoader(Points(), 8))
    assert diag.steps.time_s.max() <= facts(diag).trained_s <= model.ended_s


@pytest.mark.skipif(sys.platform != "linux", reason="a worker's affinity is read on Linux only")
@pytest.mark.parametrize("older_than_the_fit", [False, True])
@pytest.mark.parametrize("confined", [False, True])
def test_the_cores_that_workers_may_use(confined, older_than_the_fit):
    cpus = {min(os.sched_getaffinity(0))} if confined else os.sched_getaffinity(0)
    settings = {"num_workers": 2, "persistent_workers": True, "worker_init_fn": lambda _: os.sched_setaffinity(0, cpus)}
    loader = DataLoader(Points(16, delay_s=0.005), 8, **settings)
    if older_than_the_fit:
        list(loader)
    with quiet(verbose=False) as diag:
        for _ in range(200):  # until the workers have reported
            if list(diag.track(loader)) and diag._history.running.facts().loaders["train"].worker_cores:
                break
    assert facts(diag).loaders["train"].worker_cores == len(cpus)


@needs("fastai")
def test_fastais_planned_steps_are_those_of_all_epochs(tmp_path):
    learner(tmp_path).fit(2, cbs=(diag := quiet()))
    assert facts(diag).planned_steps == 16


def test_free_shared_memory_is_unknown_where_there_is_none(tmp_path):
    assert free_shared_memory_mib(tmp_path / "absent") is None
    assert free_shared_memory_mib(tmp_path) == pytest.approx(shutil.disk_usage(tmp_path).free / 2**20, rel=0.05)


@pytest.mark.any_gpu
def test_a_batch_that_arrives_on_the_gpu(gpu):
    def job():
        with quiet() as diag:
            for _ in range(2):
                list(diag.track([(torch.zeros(2**19, device="cuda"), torch.zeros(2**18))]))
        loader = diag._history.recordings[-1].fit.loaders["train"]
        return loader.batch_gpu_mib, loader.batch_mib

    assert gpu(job) == (2, 1)


def padded(samples, **arguments):
    return pad_sequence([torch.zeros(120 - number, 5) for number in samples], **arguments)


COLLATED = {
    "detection": lambda samples: (
        [torch.zeros(3, 9, 9) for _ in samples],
        [{"boxes": torch.zeros(2, 4)} for _ in samples],
    ),
    "a list of waveforms": lambda samples: [torch.zeros(16000) for _ in samples],
    "waveforms and lengths": lambda samples: ([torch.zeros(16000) for _ in samples], torch.zeros(len(samples))),
    "time first": lambda samples: (padded(samples), torch.zeros(len(samples))),
    "time first and short": lambda samples: (torch.zeros(5, len(samples)), torch.zeros(5, len(samples))),
    "packed": lambda samples: (pack_sequence([torch.zeros(120, 5) for _ in samples]), torch.zeros(len(samples))),
    "tokens end to end": lambda samples: torch.zeros(120 * len(samples)),
    "integers": lambda samples: {"input_ids": [[0] * 512 for _ in samples]},
    "texts": lambda samples: ["text" for _ in samples],
    "arrays": lambda samples: (np.zeros((len(samples), 3)), np.zeros(len(samples))),
    "an object": lambda samples: object(),
}
AMBIGUOUS_WITHOUT_A_LOADER = ("time first and short", "tokens end to end")


class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(22))


def recorded_sizes(loader):
    with quiet(verbose=False) as diag:
        list(diag.track(loader))
    return diag.steps.batch_size.fillna(0).tolist()


@pytest.mark.parametrize("kind", COLLATED)
def test_the_batch_size_counts_samples(kind):
    assert recorded_sizes(DataLoader(range(22), 8, collate_fn=COLLATED[kind])) == [8, 8, 6]
    unknown = kind in ("tokens end to end", "an object")
    assert recorded_sizes(DataLoader(Stream(), 8, collate_fn=COLLATED[kind])) == ([0, 0, 0] if unknown else [8, 8, 6])


@pytest.mark.parametrize("kind", [kind for kind in COLLATED if kind not in AMBIGUOUS_WITHOUT_A_LOADER])
def test_with_no_loader_to_ask_a_batch_size_is_right_or_unknown(kind):
    unknown = kind in ("a list of waveforms", "time first", "texts", "an object")
    assert recorded_sizes([COLLATED[kind](range(8))] * 2) == ([0, 0] if unknown else [8, 8])


def test_samples_that_a_collate_function_leaves_out_are_not_counted():
    assert recorded_sizes(DataLoader(range(24), 8, collate_fn=lambda samples: torch.tensor(samples[1:]))) == [7, 7, 7]


def test_the_numbers_in_a_batch_are_not_visited():
    class Row(list):
        reads = 0

        def __getitem__(self, index):
            Row.reads += 1
            return super().__getitem__(index)

        def __iter__(self):
            raise AssertionError

    def reads(steps):
        Row.reads = 0
        assert set(recorded_sizes(DataLoader(range(64 * steps), 64, collate_fn=lambda _: [Row([0] * 512)] * 64))) == {
            64
        }
        return Row.reads

    assert reads(1) == reads(20) < 200


def test_the_tables_have_the_stored_columns_and_types():
    with quiet() as diag:
        list(diag.track(range(3)))
    for frame, columns in ((diag.steps, STEP_COLUMNS), (diag.samples, SAMPLE_COLUMNS)):
        pd.testing.assert_frame_equal(frame, table(columns, frame))


MILLISECONDS = st.floats(0, 100)
HOST_TIMES = st.builds(HostTimes, MILLISECONDS, st.floats(0.001, 100))


@given(MILLISECONDS, st.lists(HOST_TIMES), HOST_TIMES, MILLISECONDS)
def test_steps_without_events_share_the_time_between_events(between_ms, skipped, timed, timed_ms):
    times = share_out(between_ms, skipped, timed, timed_ms)
    assert len(times) == 2 * (len(skipped) + 1) and min(times) >= 0 and times[-1] == timed_ms
    assert sum(times) == pytest.approx(between_ms + timed_ms)


@pytest.mark.timed
@pytest.mark.parametrize(
    ("short_step_s", "fewest_events", "most_events"),
    [(3600, 2 * 500 / 16, 2 * 500 / 8), (0, 2 * 500, 2 * 500 + 4)],
    ids=["every step is short", "none is"],
)
def test_only_short_steps_go_without_events_and_the_times_still_add_up(gpu, short_step_s, fewest_events, most_events):
    def job():
        import gpusim

        from gpu_callbacks.record.clock import events, steps

        events.SHORT_STEP_S = steps.SHORT_STEP_S = short_step_s
        steps.SHORTEST_READ_PERIOD_S = steps.LONGEST_READ_PERIOD_S = 0
        net, marks = torch.nn.Linear(1, 1).cuda(), {step: torch.cuda.Event(True) for step in (0, 2, 498, "end")}
        with quiet(verbose=False) as diag:
            for step in diag.track(range(500), model=net):
                torch.cuda._sleep(100_000)
                torch.cuda.synchronize()
                if step in marks:
                    marks[step].record()
            marks["end"].record()
            torch.cuda.synchronize()
        bounds_ms = marks[2].elapsed_time(marks[498]), marks[0].elapsed_time(marks["end"])
        return diag.steps, bounds_ms, gpusim.counters()["event_records"]

    steps, (within_ms, around_ms), events = gpu(job)
    assert len(steps) == 500 and steps.gap_ms[1:].notna().all() and fewest_events <= events <= most_events
    assert within_ms <= (steps.gap_ms + steps.compute_ms)[1:-1].sum() <= around_ms


@pytest.mark.parametrize(
    ("visible", "hidden"),
    [(None, False), ("1", False), (" 0,7", False), ("GPU-1a", False), ("", True), ("-1", True), ("2,0", True)],
)
def test_what_hides_both_of_two_cards(visible, hidden):
    assert hides_every_gpu(visible, 2) == hidden


def test_a_watched_script_that_dies_at_once_is_not_said_to_train_on_the_cpu(shell, on_gpu):
    done = shell(*on_gpu, *GPUDIAG, "watch", "--", sys.executable, "-c", "import no_such_module")
    assert done.returncode == 1 and "cpu.not-selected" not in done.stderr
    assert "the command ended with exit status 1 after" in done.stderr
