"""Makes a run of one trace, or of a folder of them."""

from __future__ import annotations

import zlib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from gpu_callbacks.model.facts import Fit, Gpu, Loader, Machine, Model, Trace
from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, RunData, table
from gpu_callbacks.readers.traces.card import Card
from gpu_callbacks.readers.traces.events import Events, Kind
from gpu_callbacks.readers.traces.file import Distributed, TraceFile, holds_json, parse
from gpu_callbacks.readers.traces.host import Host
from gpu_callbacks.readers.traces.sites import sites_of
from gpu_callbacks.readers.traces.spans import Spans
from gpu_callbacks.readers.traces.stacks import Stacks
from gpu_callbacks.readers.traces.steps import Steps, find_steps
from gpu_callbacks.storage.files import refusal

SAMPLES = 200  # of equal length, so that their mean is the utilisation
SHORTEST_S = 1e-6  # the resolution of a trace's clock
MOST_RANKS = 1 << 20  # no job has more, so a larger number is a damaged file


def read_trace(path: Path) -> RunData:
    if run := _run_in(path):
        return run
    raise refusal(path, "JSON, but not a trace of torch.profiler: no traceEvents in it are operators or kernels")


def read_traces(folder: Path) -> RunData | None:
    """None if it holds no trace. A rank's traces become its fits, in the order of their names."""
    paths = sorted(path for path in folder.iterdir() if path.name.lower().endswith((".json", ".json.gz")))
    runs, seen = [], Counter[int]()
    for run in filter(None, map(_run_in, filter(holds_json, paths))):
        number = seen[rank := run.fits[0].rank]
        seen[rank] += 1
        fit = replace(run.fits[0], fit=number)
        runs.append(RunData([fit], run.steps.assign(fit=number), run.samples.assign(fit=number)))
    return RunData.join(sorted(runs, key=lambda run: (run.fits[0].fit, run.fits[0].rank))) if runs else None


def _run_in(path: Path) -> RunData | None:
    parsed = parse(path)
    events = Events.of(parsed.trace_events or [])
    if not len(events.of_kind(Kind.OPERATOR, Kind.ANNOTATION, Kind.KERNEL)):
        return None
    distributed = parsed.distributed_info or Distributed()
    if not (0 <= distributed.rank < MOST_RANKS and distributed.world_size <= MOST_RANKS):
        raise refusal(path, f"the trace is damaged: it is of rank {distributed.rank} of {distributed.world_size}")
    card = Card(events)
    host = Host(events, card)
    steps = find_steps(events, host)
    if steps.steady.seconds < SHORTEST_S:
        raise refusal(path, "the trace covers next to no time")
    stacks = Stacks(events.on(host.thread))
    # A copy that the host does not wait for keeps the GPU from its kernels, wherever the host is meanwhile.
    copying = card.uploads.spans() - card.kernels - host.uploading
    idle = Spans.between(steps.begin_s, steps.end_s) - card.occupied - copying
    fit = Fit(
        rank=distributed.rank,
        world_size=max(distributed.world_size, distributed.rank + 1),
        source="trace",
        callback=f"trace-{zlib.crc32(events.begins.tobytes()):08x}",
        wall_s=round(steps.end_s - steps.begin_s, 9),
        finished=True,
        device=_device(parsed, events, card),
        gpu=card.index,
        machine=Machine(gpus=_cards(parsed, card)),
        model=Model(reduced_precision=card.reduced_precision),
        loaders=_loaders(host, card, steps),
        sites=sites_of(host, stacks, steps, idle) if len(steps.ends) else [],
        trace=Trace(
            has_cpu_events=host.is_recorded,
            has_stacks=stacks.has_frames,
            startup_steps=steps.startup,
            collectives_s=round((card.collectives_alone & steps.steady).seconds, 9),
            copying_s=round((copying & steps.steady).seconds, 9),
            unseen_s=round((card.unseen & steps.steady).seconds, 9) if card.index is not None else 0.0,
        ),
    )
    return RunData([fit], _step_table(fit, host, card, steps, idle), _sample_table(fit, card, steps))


def _device(parsed: TraceFile, events: Events, card: Card) -> str | None:
    """A trace without kernels may also be of a GPU that the profiler was not asked to record."""
    if card.index is not None:
        return f"cuda:{card.index}"
    return "cpu" if parsed.device_properties == [] and not len(events.of_kind(Kind.CUDA_CALL)) else None


def _cards(parsed: TraceFile, card: Card) -> list[Gpu]:
    return [
        Gpu(
            index=device.id,
            name=device.name,
            memory_mib=device.total_global_mem and round(device.total_global_mem / 2**20),
            capability=None if device.compute_major is None else f"{device.compute_major}.{device.compute_minor}",
        )
        for device in parsed.device_properties or []
        if device.id in card.kernels_by_card
    ]


def _loaders(host: Host, card: Card, steps: Steps) -> dict[str, Loader]:
    """A trace shows whether there are workers, but not how many."""
    if not len(steps.ends):
        return {}
    loader = Loader(num_workers=0 if len(host.fetches) and not len(host.waits_for_workers) else None)
    uploads = card.uploads[steps.steady.covers(card.uploads.begins)]
    sizes = uploads.mib()
    if sizes.sum():
        loader.batch_mib = round(float(sizes.sum()) / (len(steps.ends) - steps.startup), 6)
        loader.batch_pinned = bool(sizes[uploads.match(".*Pinned")].sum() > sizes.sum() / 2)
    return {"train": loader}


def _step_table(fit: Fit, host: Host, card: Card, steps: Steps, idle: Spans) -> pd.DataFrame:
    edges = steps.edges
    seconds, data_s = np.diff(edges), host.fetches.seconds_within(edges)
    gap_s = (idle & host.fetches).seconds_within(edges)
    on_gpu_s = np.diff(card.reached_at(edges))
    # One kernel that outlasts the steps, on a stream of its own, would leave them no time on the GPU's clock.
    if on_gpu_s[steps.startup :].sum() < steps.steady.seconds / 2:
        on_gpu_s = seconds
    stage = pd.Series(np.where(steps.trains, "train", "valid"), dtype=object)
    rows = {
        "rank": fit.rank,
        "step": stage.groupby(stage).cumcount(),
        "stage": stage,
        "device": fit.device,
        "time_s": (steps.ends - steps.begin_s).round(6),
        "data_ms": 1000 * data_s,
        "host_ms": 1000 * (seconds - data_s).clip(0),
        "other_ms": 0.0,
        "gap_ms": 1000 * gap_s,
        "compute_ms": 1000 * (on_gpu_s - gap_s).clip(0),
        "gpu_util_pct": 100 * card.kernels.seconds_within(edges) / seconds if fit.on_cuda else np.nan,
        "num_workers": fit.loaders["train"].num_workers if fit.loaders else None,
    }
    frame = pd.DataFrame(rows)
    return table(STEP_COLUMNS, frame.round(dict.fromkeys(frame.columns.drop("time_s"), 4)))


def _sample_table(fit: Fit, card: Card, steps: Steps) -> pd.DataFrame:
    edges = np.linspace(steps.begin_s, steps.end_s, SAMPLES + 1)
    cards = sorted(card.kernels_by_card)
    busy_s = np.array([card.kernels_by_card[index].seconds_within(edges) for index in cards]).T.ravel()
    rows = {
        "time_s": np.repeat(edges[1:] - steps.begin_s, len(cards)).round(6),
        "gpu": np.tile(cards, SAMPLES),
        "gpu_util_pct": (100 * busy_s * SAMPLES / (steps.end_s - steps.begin_s)).clip(0, 100).round(3),
        "rank": fit.rank,
    }
    return table(SAMPLE_COLUMNS, rows)
