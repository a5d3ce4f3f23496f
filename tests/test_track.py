"""`track` changes nothing that a program can see, and counts what the program does."""

import copy
import gc
import itertools
import operator
import pickle
import threading
import warnings
import weakref
from collections.abc import Iterator, Sized

import pytest
import torch
from conftest import JOB_TIMEOUT_S
from fits import Points, needs, network, quiet
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader
from tqdm import tqdm

from gpu_callbacks import GPUDiag


class Steady(Points):
    def __getitem__(self, index):
        return torch.rand(4) + index, 0


class Flaky(Points):
    def __getitem__(self, index):
        if index == 2:
            raise OSError("corrupt")
        return torch.rand(1)


class Rewinds:
    """Its own iterator, which starts again at each `iter()`."""

    left = 0

    def __iter__(self):
        self.left = 3
        return self

    def __next__(self):
        if not self.left:
            raise StopIteration
        self.left -= 1
        return self.left


def failing_generator():
    yield 1
    raise OSError("broken")


LOADERS = {
    "shuffled": lambda: DataLoader(Steady(6), 2, shuffle=True),
    "flaky": lambda: DataLoader(Flaky(6), 2),
    "list": lambda: [1, 2, 3],
    "empty": list,
    "dict": lambda: {0: 1, 2: 3},
    "iterator": lambda: iter([1, 2, 3]),
    "generator": lambda: (number for number in range(3)),
    "failing generator": failing_generator,
    "rewinds": Rewinds,
    "not iterable": lambda: 3,
}
OPERATIONS = {
    "next": next,
    "len": len,
    "bool": bool,
    "hint": operator.length_hint,
    "list": list,
    "first two": lambda one: list(itertools.islice(one, 2)),
    "zip": lambda one: list(zip(one, one, strict=False)),
    "index": lambda one: one[0],
    "reversed": lambda one: list(reversed(one)),
    "contains": lambda one: None in one,
    "kinds": lambda one: [isinstance(one, kind) for kind in (DataLoader, list, Iterator, Sized)],
    "has": lambda one: [hasattr(one, name) for name in ("__len__", "__next__", "dataset", "close", "_iterator")],
    "own iterator": lambda one: iter(one) is one,
    "close": lambda one: one.close(),
    "set": lambda one: setattr(one, "collate_fn", len),
    "get": lambda one: one.batch_size,
    "copy": lambda one: list(copy.copy(one)),
    "random": lambda one: torch.rand(1),
}


def seen_by(program, objects):
    """Each instruction acts on one of the loaders, or of the iterators made so far."""
    seen = []
    for name, number in program:
        number %= len(objects)
        try:
            if name == "iter":
                objects.append(iter(objects[number]))
            elif name == "drop":
                objects[number] = objects[0]
            else:
                seen.append(repr(OPERATIONS[name](objects[number])))
        except Exception as error:
            seen.append(type(error))
    return seen, torch.get_rng_state().tolist()


def test_any_program_sees_what_it_would_see_untracked():
    @settings(max_examples=150, deadline=None, database=None)
    @given(
        st.lists(
            st.tuples(st.sampled_from(list(LOADERS)), st.sampled_from(["train", "valid"])), min_size=1, max_size=3
        ),
        st.lists(
            st.tuples(st.sampled_from(["iter", "next"] * 5 + ["drop", *OPERATIONS]), st.integers(0, 5)), min_size=6
        ),
    )
    def holds(loaders, program):
        torch.manual_seed(0)
        untracked = seen_by(program, [LOADERS[name]() for name, _ in loaders])
        torch.manual_seed(0)
        assert seen_by(program, [diag.track(LOADERS[name](), stage=stage) for name, stage in loaders]) == untracked

    with quiet(verbose=False) as diag:
        holds()
    assert len(diag.steps) > 100 and (diag.steps[["data_ms", "host_ms"]] >= 0).all(axis=None)


def test_a_corrupt_sample_costs_only_its_own_batch():
    given = 0
    with quiet() as diag:
        batches = iter(diag.track(DataLoader(Flaky(200), 8)))
        while True:
            try:
                next(batches)
            except OSError:
                continue
            except StopIteration:
                break
            given += 1
    assert given == diag.report.steps == 24


def weights_after(pairs, diag):
    torch.manual_seed(0)
    net = network()
    optimiser = torch.optim.SGD(net.parameters(), 0.1)
    a, b = DataLoader(Steady(64), 8, shuffle=True), DataLoader(Steady(32), 8, shuffle=True)
    a, b = (diag.track(a, model=net), diag.track(b)) if diag else (a, b)
    for _ in range(2):
        for (x, _), (other, _) in pairs(a, b):
            (net(x) - net(other)).square().mean().backward()
            optimiser.step()
    return [parameter.tolist() for parameter in net.parameters()]


def for_ever(loader):
    while True:
        yield from loader


@pytest.mark.parametrize(
    ("pairs", "steps"),
    [
        (lambda a, b: zip(a, b, strict=False), 4),
        (lambda a, b: zip(b, a, strict=False), 4),
        (lambda a, b: zip(a, a, strict=False), 8),
        (lambda a, b: zip(a, for_ever(b), strict=False), 8),
    ],
)
def test_two_loaders_side_by_side_make_one_step(pairs, steps, monkeypatch):
    monkeypatch.setattr("gpu_callbacks.adapters.loops.passes.SAME_STEP_S", 10)  # so that a busy machine changes nothing
    with quiet() as diag:
        tracked = weights_after(pairs, diag)
    assert tracked == weights_after(pairs, None)
    assert diag.epochs.steps.tolist() == [steps, steps] and set(diag.steps.batch_size) == {8}


def test_two_loaders_that_take_turns_make_a_step_each():
    net = torch.nn.Linear(300, 300)
    with quiet() as diag:
        a, b = iter(diag.track(range(5))), iter(diag.track(range(5)))
        for _ in range(5):
            for batches in (a, b):
                next(batches)
                net(torch.zeros(300, 300)).sum().backward()
    assert diag.epochs.steps.tolist() == [10]


def test_a_tracked_loader_inside_another_is_counted_once():
    with quiet() as diag, diag.track(tqdm(diag.track(range(5)), disable=True)) as bar:
        assert list(bar) == [0, 1, 2, 3, 4]
    assert diag.epochs.steps.tolist() == [5]


def test_passes_that_are_never_run_out_are_epochs_too():
    with quiet() as diag:
        loader = diag.track(range(100))
        for _ in range(3):
            batches = iter(loader)
            for _ in range(4):
                next(batches)
    assert diag.epochs.steps.tolist() == [4, 4, 4]


def test_cycle_leaves_its_later_steps_out_but_not_their_time():
    with quiet() as diag:
        for _ in itertools.islice(itertools.cycle(diag.track(range(8))), 200):
            last_s = diag._history.recordings[-1].now()
    assert diag.report.steps == 8 and diag.steps.time_s.max() < last_s <= diag.report.wall_s + 0.001


def test_a_batch_is_not_kept():
    with quiet() as diag:
        batches = iter(diag.track(DataLoader(Points(), 8)))
        inputs = weakref.ref(next(batches)[0])
        assert inputs() is None


def test_a_pickled_tracked_loader_is_the_loader():
    assert type(pickle.loads(pickle.dumps(quiet().track(DataLoader(Points(), 8))))) is DataLoader


@needs("accelerate")
def test_a_tracked_loader_is_still_sharded():
    from accelerate.data_loader import prepare_data_loader

    assert len(prepare_data_loader(quiet().track(DataLoader(Points(), 8)), num_processes=2, process_index=0)) == 4


def our_threads():
    return [thread for thread in threading.enumerate() if thread.name == "gpudiag"]


def test_trials_with_no_block_keep_nothing_and_lose_nothing():
    def trial():
        net, diag = network(), quiet(verbose=False)
        for _ in range(2):
            list(diag.track(range(5), model=net))
        return weakref.ref(net), diag

    nets, diags = zip(*[trial() for _ in range(10)], strict=True)
    gc.collect()
    assert not any(net() for net in nets)
    assert [[report.steps for report in diag.reports] for diag in diags] == [[10]] * 10
    assert [diag._history.running is not None for diag in diags] == [False] * 9 + [True]  # the last may yet go on
    threads = our_threads()
    del diags
    for thread in threads:
        thread.join(JOB_TIMEOUT_S)
    assert not our_threads()


@pytest.mark.parametrize("early", [lambda tracked: tracked, iter])
def test_tracking_before_the_block(early):
    diag = quiet()
    batches = early(diag.track(range(5), model=network()))
    with diag:
        list(batches)
    assert [report.steps for report in diag.reports] == [5] and len(diag.samples)
    assert set(diag.steps.trainable_pct) == {100}


def test_tracking_after_the_block_leaves_the_report(faults):
    with quiet() as diag:
        list(batches := diag.track(range(5)))
    report = diag.report
    assert list(diag.track(range(2), stage="test")) == [0, 1] and not faults()
    assert list(batches) == list(batches) == [0, 1, 2, 3, 4]
    assert diag.reports == [report] and not our_threads()
    assert len(faults()) == 1 and "not recorded" in faults()[0]


def test_an_unknown_stage_is_named(faults):
    with quiet() as diag, warnings.catch_warnings():
        with pytest.warns(UserWarning, match="'trian'") as caught:
            diag.track([1], stage="trian")
        assert caught[0].filename == __file__
        warnings.simplefilter("error")
        for stage in ("training", "val", "valid", "validation", "test", "eval"):
            list(diag.track([1], stage=stage))
        assert not faults()
        diag.track([1], stage="tran")
    assert diag.steps.stage.tolist() == ["train"] + ["valid"] * 5 and "'tran'" in faults()[0]


@pytest.mark.parametrize("inside", [True, False])
def test_compiling_a_function_that_holds_the_loop(inside):
    net, loader = torch.nn.Linear(4, 2), DataLoader(Steady(), 8)

    def epoch(batches, diag):
        for x, _ in diag.track(batches, model=net) if diag else batches:
            net(x).sum()

    def breaks(*arguments):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.compile(epoch, backend="eager")(*arguments)
        return sum(torch._dynamo.utils.counters["graph_break"].values()), [str(one.message) for one in caught]

    untracked, their_warnings = breaks(loader, None)
    with GPUDiag(on_cpu="ignore") as diag:
        tracked, warned = breaks(loader, diag) if inside else breaks(diag.track(loader, model=net), None)
    assert tracked <= untracked + inside and set(warned) <= set(their_warnings) and diag.report.steps == 8
