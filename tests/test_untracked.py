"""`with GPUDiag():` around code that tracks nothing."""

import gc
import itertools
import sys
import threading
import time
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import fits
import hugging_face
import pytest
import torch
from conftest import JOB_TIMEOUT_S
from fits import Points, needs, network, quiet
from helpers import forget_imports
from torch import nn
from torch.utils.data import DataLoader

import gpu_callbacks
from gpu_callbacks import CPUFallbackError, CPUFallbackWarning, GPUDiag
from gpu_callbacks.record.clock.steps import StepTimer


class Training:
    """Eight training batches an epoch, and two of validation."""

    def __init__(self, **loader):
        torch.manual_seed(0)
        fits.random.seed(0)
        self.net = network()
        self.optimizer = torch.optim.SGD(self.net.parameters(), 0.1)
        self.train = DataLoader(Points(), 8, shuffle=True, **loader)
        self.valid = DataLoader(Points(12), 6)

    def loss(self, batch):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def step(self, batch):
        self.loss(batch).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def epoch(self):
        for batch in self.train:
            self.step(batch)

    def validate(self):
        self.net.eval()
        with torch.no_grad():
            for batch in self.valid:
                self.loss(batch)
        self.net.train()


def get_batch():
    return torch.rand(8, 4), torch.arange(8) % 2


def epochs_with_validation(job):
    for _ in range(2):
        job.epoch()
        job.validate()


def validation_with_gradients_on(job):
    for _ in range(2):
        job.epoch()
        for batch in job.train:
            job.loss(batch)


def validation_in_mid_epoch(job):
    for number, batch in enumerate(job.train):
        job.step(batch)
        if number == 3:
            job.validate()


def statistics_first(job):
    sum(x.mean() for x, _ in job.train)
    job.epoch()


def a_look_at_the_data_first(job):
    next(iter(job.train))
    kept = iter(job.valid)
    next(kept)
    job.epoch()


def accumulating_gradients(job):
    for number, batch in enumerate(job.train, 1):
        job.loss(batch).backward()
        if number % 4 == 0:
            job.optimizer.step()


def accumulating_losses(job):
    losses = []
    for batch in job.train:
        losses.append(job.loss(batch))
        if len(losses) == 4:
            sum(losses).backward()
            job.optimizer.step()
            losses = []


def two_optimizers(job, batches=None):
    critic = nn.Linear(2, 1)
    second = torch.optim.Adam(critic.parameters())
    for batch in batches or job.train:
        critic(job.net(batch[0]).detach()).sum().backward()
        second.step()
        job.step(batch)


def two_loaders(job):
    for batch, _ in zip(job.train, DataLoader(Points(), 8), strict=True):
        job.step(batch)


def iterators_that_start_again(job):
    loaders = [job.train, DataLoader(Points(24), 8)]
    iterators = [iter(loader) for loader in loaders]
    for _ in range(12):
        for index, loader in enumerate(loaders):
            if (batch := next(iterators[index], None)) is None:
                iterators[index] = iter(loader)
                batch = next(iterators[index])
        job.step(batch)


def a_new_iterator_each_step(job):
    for _ in range(3):
        job.step(next(iter(job.train)))


def one_batch_again_and_again(job):
    batch = next(iter(job.train))
    for _ in range(5):
        job.step(batch)


def cycling(job):
    for batch in itertools.islice(itertools.cycle(job.train), 20):
        job.step(batch)


def prefetching(job):
    batches = iter(job.train)
    batch = next(batches)
    while batch:
        following = next(batches, None)
        job.step(batch)
        batch = following


def prefetching_on_a_thread(job):
    batches, queue = iter(job.train), Queue()
    thread = threading.Thread(target=lambda: [queue.put(batch) for batch in batches])
    thread.start()
    thread.join()
    for _ in range(8):
        job.step(queue.get())


def no_loader(job):
    for _ in range(5):
        for _ in range(3):
            job.loss(get_batch()).backward()
        job.optimizer.step()


def no_loader_and_two_optimizers(job):
    two_optimizers(job, [get_batch() for _ in range(5)])


def no_loader_but_for_validation(job):
    for _ in range(2):
        for _ in range(3):
            job.step(get_batch())
        job.validate()


def no_backward(job):
    for batch in job.train:
        weights = list(job.net.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(job.loss(batch), weights), strict=True):
            weight.grad = gradient
        job.optimizer.step()


def with_accelerate(job):
    from accelerate import Accelerator

    job.net, job.optimizer, job.train, job.valid = Accelerator(cpu=True).prepare(
        job.net, job.optimizer, job.train, job.valid
    )
    epochs_with_validation(job)


def with_fabric(job):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu")
    job.net, job.optimizer = fabric.setup(job.net, job.optimizer)
    job.train, job.valid = fabric.setup_dataloaders(job.train, job.valid)
    for _ in range(2):
        for batch in job.train:
            fabric.backward(job.loss(batch))
            job.optimizer.step()
        job.validate()


TWO_EPOCHS = [("train", 0, 8), ("valid", 0, 2), ("train", 1, 8), ("valid", 1, 2)]
PROGRAMS = {
    epochs_with_validation: TWO_EPOCHS,
    validation_with_gradients_on: [("train", 0, 8), ("valid", 0, 8), ("train", 1, 8), ("valid", 1, 8)],
    validation_in_mid_epoch: [("train", 0, 4), ("valid", 0, 2), ("train", 0, 4)],
    statistics_first: [("valid", 0, 8), ("train", 0, 8)],
    a_look_at_the_data_first: [("valid", 0, 2), ("train", 0, 8)],
    accumulating_gradients: [("train", 0, 8)],
    accumulating_losses: [("train", 0, 8)],
    two_optimizers: [("train", 0, 8)],
    two_loaders: [("train", 0, 8)],
    iterators_that_start_again: [("train", 0, 8), ("train", 1, 4)],
    a_new_iterator_each_step: [("train", 0, 1), ("train", 1, 1), ("train", 2, 1)],
    one_batch_again_and_again: [("train", 0, 1), ("train", 1, 4)],
    cycling: [("train", 0, 8), ("train", 1, 12)],
    prefetching: [("train", 0, 8)],
    prefetching_on_a_thread: [("train", 0, 8)],
    no_loader: [("train", 0, 5)],
    no_loader_and_two_optimizers: [("train", 0, 5)],
    no_loader_but_for_validation: [("train", 0, 3), ("valid", 0, 2), ("train", 1, 3), ("valid", 1, 2)],
    no_backward: [("train", 0, 8)],
    with_accelerate: TWO_EPOCHS,
    with_fabric: TWO_EPOCHS,
}


def passes(diag):
    rows = zip(diag.steps.stage, diag.steps.epoch, strict=True)
    return [(*key, len(list(group))) for key, group in itertools.groupby(rows)]


def state_of(net):
    return [*net.state_dict().values(), torch.get_rng_state()]


def assert_same(one, other):
    assert len(one) == len(other)
    assert all(map(torch.equal, one, other))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_the_passes_are_found_and_training_is_unchanged(program, monkeypatch):
    side_by_side = program in (two_loaders, iterators_that_start_again)  # however busy the machine is
    monkeypatch.setattr("gpu_callbacks.adapters.loops.passes.SAME_STEP_S", 10 if side_by_side else 0)
    monkeypatch.setattr("gpu_callbacks.adapters.loops.adapter.LONGEST_LAST_STEP_S", float("inf"))
    diag = quiet(verbose=False)
    program(alone := Training())
    expected = state_of(alone.net)
    job = Training()
    with diag:
        program(job)
    assert_same(state_of(job.net), expected)
    assert passes(diag) == PROGRAMS[program]
    train = diag.steps[diag.steps.stage == "train"]
    assert list(train.step) == list(range(len(train)))
    assert (diag.report.source, diag.report.device, len(diag.reports)) == ("loop", "cpu", 1)


def test_weights_that_are_updated_by_hand_make_a_step_of_each_backward_pass():
    weight, left_over = torch.ones(4, requires_grad=True), Training()
    with quiet(verbose=False) as diag:
        for _ in range(6):
            (weight * left_over.net[0].bias.sum().item()).sum().backward()
            weight.data -= weight.grad
    assert diag.report.steps == 6


def test_the_search_for_the_model_keeps_no_tensor_alive(request):
    job, batch = Training(), get_batch()
    inputs = weakref.ref(batch[0])
    gc.disable()
    request.addfinalizer(gc.enable)
    with quiet(verbose=False) as diag:
        job.step(batch)
        del batch
        assert inputs() is None
    assert list(diag.steps.trainable_pct) == [100]


def test_the_block_keeps_no_model_alive():
    job = Training()
    with quiet(verbose=False):
        job.epoch()
        next(kept := iter(job.valid))
        model = weakref.ref(job.net)
        del job
        gc.collect()
        assert model() is None
        assert len(list(kept)) == 1


def test_each_stage_has_its_own_loader_and_the_model_is_found(tmp_path):
    job = Training(num_workers=1, persistent_workers=True)
    job.net[0].requires_grad_(False)
    with quiet(verbose=False, out=tmp_path / "run") as diag:
        sum(x.mean() for x, _ in job.train)
        epochs_with_validation(job)
    steps = gpu_callbacks.load(tmp_path / "run").steps
    assert list(steps.stage) == list(diag.steps.stage)
    train, valid = steps[steps.stage == "train"], steps[steps.stage == "valid"].tail(4)
    assert (set(train.batch_size), set(train.num_workers)) == ({8}, {1})
    assert (set(valid.batch_size), set(valid.num_workers)) == ({6}, {0})
    assert set(train.trainable_pct.round()) == {round(100 * 34 / 74)}
    assert diag.report.time["startup"] == pytest.approx(train.time_s.iloc[0], abs=1e-3)


def hooked():
    import accelerate.data_loader
    import fastai.learner
    import lightning

    return [
        DataLoader.__iter__,
        accelerate.data_loader.DataLoaderShard.__iter__,
        torch.autograd._engine_run_backward,
        torch.distributed.destroy_process_group,
        fastai.learner.Learner.fit,
        lightning.Trainer.fit,
        list(sys.modules["torch.optim.optimizer"]._global_optimizer_post_hooks),
        list(sys.meta_path),
    ]


def test_everything_is_hooked_only_inside_the_block_even_if_it_raises():
    before, job = hooked(), Training()
    with pytest.raises(KeyError), quiet(verbose=False) as diag:
        assert all(now != earlier for now, earlier in zip(hooked(), before, strict=True))
        kept = iter(job.train)
        job.step(next(kept))
        raise KeyError
    assert hooked() == before
    assert len(list(kept)) == 7
    assert (diag.report.ended_by, diag.report.steps) == ("KeyError", 1)


def test_an_error_before_the_first_backward_pass_of_an_epoch_is_one_of_training():
    job = Training()
    with pytest.raises(KeyError), quiet(verbose=False) as diag:
        job.epoch()
        for _ in job.train:
            raise KeyError
    assert diag._history.recordings[0].fit.failure.stage == "train"


def test_once_track_is_called_only_tracked_loaders_count():
    before, job = hooked(), Training()
    with quiet(verbose=False) as diag:
        job.epoch()
        for batch in diag.track(job.valid, model=job.net):
            job.step(batch)
        assert hooked() == before
        job.epoch()
    assert (passes(diag), len(diag.reports)) == ([("train", 0, 2)], 1)


@pytest.mark.parametrize("tracks", [False, True])
def test_a_block_in_each_of_two_threads_records_that_threads_fit(tracks):
    before, interval, together = hooked(), sys.getswitchinterval(), threading.Barrier(2, timeout=JOB_TIMEOUT_S)

    def fit(job, epochs):
        with quiet(verbose=False) as diag:
            for batch in diag.track(job.train) if tracks and epochs == 1 else job.train:
                together.wait()
                job.step(batch)
            for _ in range(epochs - 1):
                job.epoch()
        return [report.steps for report in diag.reports]

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(fit, [Training(), Training()], [1, 3])) == [[8], [24]]
    assert (hooked(), sys.getswitchinterval()) == (before, pytest.approx(interval))


def test_one_callback_in_two_threads_at_once_says_what_to_do(faults):
    def fit():
        with diag:
            Training().epoch()

    with quiet(verbose=False) as diag, ThreadPoolExecutor(1) as threads:
        threads.submit(fit).result()
    assert len(faults()) == 1 and "Give each thread its own" in faults()[0]


def test_what_the_program_does_after_training_is_no_part_of_the_fit(monkeypatch):
    job, real_clock, late_s = Training(), time.perf_counter, [0]
    monkeypatch.setattr("gpu_callbacks.record.recording.time.perf_counter", lambda: real_clock() + late_s[0])
    with quiet(verbose=False) as diag:
        job.epoch()
        late_s[0] = 1000
    assert diag.report.wall_s == pytest.approx(diag.steps.time_s.max(), abs=1e-3)


@pytest.mark.parametrize(("after_s", "steps"), [(0, 3), (10**6, 2)])
def test_a_last_step_that_nothing_ends_is_left_out_if_it_is_far_too_long(after_s, steps, monkeypatch):
    job, real_running_s = Training(), StepTimer.running_s.fget
    monkeypatch.setattr("gpu_callbacks.adapters.loops.adapter.LONGEST_LAST_STEP_S", JOB_TIMEOUT_S)
    with quiet(verbose=False) as diag:
        batches = iter(job.train)
        for _ in range(3):
            job.step(next(batches))
        monkeypatch.setattr(StepTimer, "running_s", property(lambda timer: real_running_s(timer) + after_s))
    assert diag.report.steps == steps


def test_a_failure_of_ours_is_told_once_and_training_goes_on(monkeypatch, faults):
    monkeypatch.setattr("gpu_callbacks.live.monitor.Instruments", None)
    epochs_with_validation(alone := Training())
    expected, job = state_of(alone.net), Training()
    with GPUDiag(on_cpu="ignore"):
        epochs_with_validation(job)
    assert_same(state_of(job.net), expected)
    assert len(faults()) == 1


def test_a_block_in_which_nothing_trains_says_so():
    with quiet(verbose=False) as diag:
        Training().validate()
    assert diag.report.verdict == "inconclusive"
    assert "no backward pass" in diag.report.summary


def test_the_cpu_check_comes_before_the_first_update(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    job = Training()
    before = job.net[0].weight.clone()
    with pytest.raises(CPUFallbackError), GPUDiag(on_cpu="raise", verbose=False):
        job.epoch()
    assert torch.equal(job.net[0].weight, before)
    with pytest.warns(CPUFallbackWarning) as told, GPUDiag(verbose=False):
        job.step(get_batch())
        assert [one.category for one in told].count(CPUFallbackWarning) == 1


def fit_in(framework, folder, diag=None):
    torch.manual_seed(0)
    fits.random.seed(0)
    if framework == "transformers":
        trainer = hugging_face.trainer(folder, *filter(None, [diag]))
        trainer.train()
        trainer.evaluate()
        return trainer.model, trainer.callback_handler.callbacks
    if framework == "fastai":
        learn = fits.learner(folder)
        learn.dls.one_batch()
        learn.fit(2, cbs=diag)
        learn.validate()
        return learn.model, learn.cbs
    trainer, module = fits.trainer(folder, diag, framework), fits.module(framework)
    trainer.fit(module, DataLoader(Points(), 8), DataLoader(Points(16), 8))
    trainer.validate(module, DataLoader(Points(16), 8))
    return module, trainer.callbacks


@pytest.mark.parametrize("framework", ["fastai", "lightning.pytorch", "pytorch_lightning", "transformers"])
def test_a_frameworks_fit_gets_its_own_adapter(framework, tmp_path):
    expected = state_of(fit_in(framework, tmp_path)[0])
    with quiet(verbose=False) as diag:
        model, callbacks = fit_in(framework, tmp_path)
    assert_same(state_of(model), expected)
    assert diag not in list(callbacks)
    source = "lightning" if "lightning" in framework else framework
    assert [(report.source, report.steps) for report in diag.reports] == [
        (source, 8 if source == "transformers" else 16)
    ]
    assert gpu_callbacks.last().report.source == source


@pytest.mark.parametrize("framework", ["fastai", "lightning.pytorch", "transformers"])
def test_a_fit_with_its_own_callback_is_recorded_once(framework, tmp_path):
    with quiet(verbose=False) as outer:
        fit_in(framework, tmp_path, own := quiet(verbose=False))
    assert len(own.reports) == 1
    assert not any(report.steps for report in outer.reports)
    with quiet(verbose=False) as same:
        fit_in(framework, tmp_path, same)
    assert [report.steps for report in same.reports] == [own.report.steps]


def test_a_framework_that_is_imported_inside_the_block(forked):
    def job():
        for name in [name for name in sys.modules if name.startswith("pytorch_lightning")]:
            del sys.modules[name]
        with GPUDiag(on_cpu="ignore", verbose=False) as diag:
            fit_in("pytorch_lightning", ".")
        return diag.report.source, diag.report.steps

    assert forked(job) == ("lightning", 16)


def test_an_import_inside_the_block_leaves_the_other_hooks_alone(forked):
    def job():
        forget_imports("pytorch_lightning")
        with quiet(verbose=False):
            before = DataLoader.__iter__
            import pytorch_lightning

            return DataLoader.__iter__ is before, hasattr(pytorch_lightning.Trainer.fit, "__wrapped__")

    assert forked(job) == (True, True)


def test_compiled_code_gets_the_same_graphs_and_no_warning(forked):
    def job():
        def run():
            graphs, job = [], Training()
            torch.compiler.reset()
            backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
            job.net = torch.compile(job.net, backend=backend, fullgraph=True)
            job.optimizer.step = torch.compile(job.optimizer.step, backend=backend)
            job.epoch()
            job.step = torch.compile(job.step, backend=backend)
            job.epoch()
            return [len(graph.graph.nodes) for graph in graphs], [tensor.tolist() for tensor in job.net.parameters()]

        alone = run()
        with warnings.catch_warnings(record=True) as told, quiet(verbose=False) as diag:
            watched = run()
        return alone, watched, [str(one.message) for one in told], diag.report.steps

    alone, watched, told, steps = forked(job)
    assert (watched, told, steps) == (alone, [], 16)


@pytest.mark.any_gpu
def test_the_device_is_found_after_a_trial_on_the_cpu(gpu):
    def job():
        training = Training()
        with quiet(verbose=False) as diag:
            training.step(get_batch())
            training.net.cuda()
            torch.cuda.set_sync_debug_mode("error")
            for _ in range(6):
                training.net(torch.rand(8, 4, device="cuda")).sum().backward()
                training.optimizer.step()
        return [(report.device, report.steps) for report in diag.reports]

    assert gpu(job) == [("cpu", 1), ("cuda:0", 6)]


@needs("lightning")
def test_as_a_callback_of_fabric_it_says_what_to_use(faults):
    from lightning import Fabric

    fabric = Fabric(accelerator="cpu", callbacks=[quiet()])
    fabric.setup(network())
    for hook in ("on_train_start", "on_train_epoch_start", "on_train_batch_end"):
        fabric.call(hook, loss=1.0)
    assert len(faults()) == 1
    assert "Fabric" in faults()[0] and "with GPUDiag():" in faults()[0]


@needs("keras")
def test_as_a_callback_of_keras_it_says_what_to_use(faults, monkeypatch, tmp_path):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    x, y = torch.rand(16, 4).numpy(), torch.rand(16, 1).numpy()
    history = model.fit(x, y, epochs=2, validation_split=0.25, verbose=0, callbacks=[diag := quiet()])
    model.predict(x, verbose=0, callbacks=[diag])
    assert len(history.history["val_loss"]) == 2
    assert len(faults()) == 1
    assert "Keras" in faults()[0] and "gpudiag run" in faults()[0]
