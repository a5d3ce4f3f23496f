"""`tune` puts back every object that a trial changes, whatever its kind or size, or refuses and says why."""

import gc
import itertools
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from fits import Points, network
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler
from tunables import BRIEFLY, ONE_LIGHTNING, seed, tunable, tune_with
from tunables import patient as patient

from gpu_callbacks import InputError, tune
from gpu_callbacks.tuning.state.objects import SavedState

STEPS_TAKEN = 0


def ran(tuning):
    return tuning.rows[0].outcome == "ok"


class Average:
    def __init__(self, net):
        self.shadow, self.updates = {name: value.clone() for name, value in net.named_parameters()}, 0

    @torch.no_grad()
    def update(self):
        self.updates += 1
        for value in self.shadow.values():
            value.add_(1)


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("module", [__name__, "torch.utils.data"], ids=["the-users", "a-librarys"])
def test_an_average_of_the_weights_needs_no_state_dict_and_need_not_be_listed(is_listed, module):
    net = network()
    average = type("Average", (), {"__init__": Average.__init__, "update": Average.update, "__module__": module})(net)
    assert ran(tune(lambda batch: average.update(), DataLoader(Points(), 8), restore=[average][:is_listed], **BRIEFLY))
    assert average.updates == 0 and all(value.equal(average.shadow[name]) for name, value in net.named_parameters())


def test_globals_closures_class_attributes_slots_and_a_weights_hooks_are_restored():
    class Meter:
        __slots__ = ("total",)
        calls = 0

        def add(self):
            Meter.calls += 1
            self.total += 1

    meter, steps, state, outputs, weight = Meter(), 0, {"step": 0}, [], nn.Parameter(torch.ones(1))
    meter.total, tensors = 0, [torch.zeros(1) for _ in range(100)]

    def step(batch):
        global STEPS_TAKEN, NEVER_SET_BEFORE
        nonlocal steps
        STEPS_TAKEN = NEVER_SET_BEFORE = steps = steps + 1
        state["step"] += 1
        meter.add()
        tensors[37].add_(1)
        outputs.append(batch)
        weight.register_hook(lambda gradient: 2 * gradient)

    tuning = tune(step, DataLoader(Points(), 8), restore=[], **BRIEFLY)
    assert (STEPS_TAKEN, steps, state, meter.total, Meter.calls, outputs) == (0, 0, {"step": 0}, 0, 0, [])
    weight.sum().backward()
    assert ran(tuning) and "NEVER_SET_BEFORE" not in globals() and (tensors[37], weight.grad) == (0, 1)


def test_a_log_keeps_the_trials_entries_and_is_named_unless_it_is_listed():
    losses, listed = [0.5], [0.5]
    tuning = tune(lambda batch: [one.append(1.0) for one in (losses, listed)], [1] * 8, restore=[listed], **BRIEFLY)
    assert len(losses) > 1 and listed == [0.5]
    assert "What the trials added to losses is still there. Clear it before you train" in tuning.notes


class PerClass(Sampler):
    def __init__(self):
        self.indices = [np.arange(32) for _ in range(100)]

    def __len__(self):
        return 32

    def __iter__(self):
        for indices in self.indices:
            np.random.shuffle(indices)
        return iter(self.indices[-1].tolist())


def test_a_samplers_hundred_arrays_and_a_large_array_on_the_model_are_restored():
    net, sampler = network(), PerClass()
    net.bank = np.zeros(2_500_000)
    assert ran(
        tune(lambda batch: net.bank.put(-1, 1), DataLoader(Points(), 8, sampler=sampler), restore=[net], **BRIEFLY)
    )
    assert not net.bank.any() and all(indices.tolist() == list(range(32)) for indices in sampler.indices)


def test_the_state_of_over_ten_thousand_parameters_is_restored():
    optimiser = torch.optim.SGD([nn.Parameter(torch.zeros(1)) for _ in range(10_001)], 0.1, momentum=0.9)
    for parameter in optimiser.param_groups[0]["params"]:
        optimiser.state[parameter]["momentum_buffer"] = torch.zeros(1)
    saved, tensors = SavedState([optimiser], []), [parameter.data, optimiser.state[parameter]["momentum_buffer"]]
    for tensor in tensors:
        tensor.add_(1)
    saved.restore()
    assert tensors == [0, 0]


class ChangesItsSamples(Dataset):
    def __init__(self):
        self.records = [{"box": [0]} for _ in range(30_000)]
        self.images, self.masks = np.zeros((30_000, 600), np.uint8), torch.zeros(30_000, 150)
        self.table, self.seen = pd.DataFrame({"reads": np.zeros(30_000)}), bytearray(30_000)
        self.counts = Counter()

    def __len__(self):
        return 30_000

    def __getitem__(self, index):
        self.records[index]["box"][0] = self.images[index] = self.masks[index] = 1
        self.table.iloc[index, 0] = self.seen[index] = self.counts[index] = 1
        return index


def test_samples_that_loading_changes_in_place_are_restored():
    data = ChangesItsSamples()
    tuning = tune(len, DataLoader(data, 8, shuffle=True), restore=[], **BRIEFLY)
    changed = data.images.any(), data.masks.any(), data.table.reads.any(), any(data.seen), data.counts
    assert ran(tuning) and not any(changed) and data.records == [{"box": [0]}] * 30_000
    assert "RAM" not in str(tuning)


def test_samples_that_ram_has_no_room_to_copy_are_said_and_those_mapped_from_a_file_are_not_copied(
    tmp_path, monkeypatch
):
    def notes(samples):
        return " ".join(tune(len, DataLoader(samples, 8), restore=[], **BRIEFLY).notes)

    monkeypatch.setattr("gpu_callbacks.tuning.state.objects.free_ram_mib", lambda: 40)
    mapped = np.memmap(tmp_path / "samples", np.uint8, "w+", shape=(20_000, 1000))
    assert "RAM had no room" in notes(np.array(mapped)) and "RAM had no room" in notes([[0] for _ in range(30_000)])
    assert "RAM" not in notes(mapped) + notes(torch.from_numpy(mapped))


@pytest.mark.parametrize("framework", ONE_LIGHTNING)
def test_asking_for_a_length_that_draws_random_numbers_changes_no_order(framework, tmp_path):
    class CountsByShuffling(Points):
        own = random.Random(0)

        def __len__(self):
            self.own.random(), random.random(), torch.rand(1)
            return 64

    job = tunable(framework, tmp_path, data=CountsByShuffling())

    def states():
        return CountsByShuffling.own.getstate(), random.getstate(), torch.get_rng_state().tolist()

    before = states()
    assert ran(job.tune(allow="batch_size", **BRIEFLY)) and states() == before


class BatchesByShuffling(Sampler):
    """Like samplers that pack sequences, it has to shuffle in order to know how many batches there will be."""

    def __init__(self):
        self.order, self.random = list(range(64)), np.random.default_rng(0)

    def __len__(self):
        self.random.shuffle(self.order), random.shuffle(self.order)
        return 8

    def __iter__(self):
        len(self)
        return (self.order[start : start + 8] for start in range(0, 64, 8))


def test_a_sampler_that_shuffles_when_asked_for_its_length_gives_the_real_fit_the_same_order(monkeypatch):
    def order(tunes):
        seed()
        loader = DataLoader(range(64), batch_sampler=BatchesByShuffling())
        if tunes:
            loader = tune(len, loader, restore=[], **BRIEFLY).loader
        return [batch.tolist() for _ in range(2) for batch in loader]

    tune_with(monkeypatch, {"pin_memory": False})
    assert order(tunes=True) == order(tunes=False)


# Iterators


def test_a_step_reads_a_copy_of_an_iterator_and_one_that_has_no_copy_is_refused_unread():
    counter, numbers, other = itertools.count(), iter(range(10**9)), iter(DataLoader(range(64)))
    generator = (number for number in range(64))
    assert ran(tune(lambda batch: (next(counter), next(numbers), generator), [1] * 8, restore=[], **BRIEFLY))
    for name, step in (("generator", lambda batch: next(generator)), ("other", lambda batch: next(other))):
        with pytest.raises(InputError, match=f"the iterator `{name}`, which can be read only once"):
            tune(step, [1] * 8, restore=[], **BRIEFLY)
    assert [next(one) for one in (counter, numbers, generator, other)] == [0] * 4


class Repeating:
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        while True:
            yield from self.sampler


class KeepsItsIterator(DataLoader):
    """Its workers run on into the next epoch, and it ends them when it is dropped."""

    def __init__(self, *arguments, **named):
        super().__init__(*arguments, **named)
        vars(self)["batch_sampler"] = Repeating(self.batch_sampler)
        self.iterator = super().__iter__()

    def __len__(self):
        return len(self.batch_sampler.sampler)

    def __iter__(self):
        return itertools.islice(self.iterator, len(self))

    def __del__(self):
        self.dataset.closed = True
        for worker in getattr(self.iterator, "_workers", ()):
            worker.terminate()


class WhoLoads(Points):
    closed = False

    def __getitem__(self, index):
        worker = torch.utils.data.get_worker_info()
        return index, worker.num_workers if worker else 0


@pytest.mark.parametrize("workers", [0, 1])
def test_a_loader_that_keeps_its_iterator_is_tried_with_new_settings_and_goes_on_where_it_was(workers, monkeypatch):
    def new_loader():
        seed()
        return KeepsItsIterator(WhoLoads(), 8, shuffle=True, generator=torch.Generator(), num_workers=workers)

    def two_epochs(loader):
        return [indices.tolist() for _ in range(2) for indices, _ in loader]

    expected, loader, seen = two_epochs(new_loader()), new_loader(), set()
    tune_with(monkeypatch, {"num_workers": 2})
    tuning = tune(lambda batch: seen.add(int(batch[1][0])), loader, restore=[], **BRIEFLY)
    assert seen == {workers, 2} and two_epochs(loader) == expected
    assert (len(tuning.loader), int(next(iter(tuning.loader))[1][0])) == (8, 2)
    del tuning
    gc.collect()
    assert not loader.dataset.closed and len(two_epochs(loader)) == 16


# The process


def use_tf32(batch):
    torch.set_float32_matmul_precision("high")


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
@pytest.mark.parametrize(("before", "after"), [("tf32", "ieee"), ("none", "tf32")])
def test_the_precision_of_matrix_products_still_follows_the_general_setting(before, after, forked):
    def job():
        from torch import backends

        backends.fp32_precision = before
        tune(use_tf32, [1] * 8, restore=[], **BRIEFLY)
        backends.fp32_precision = after
        return backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision

    assert forked(job) == (after, after)
