"""Which variable keeps the tensors, when GPU memory grows or runs out."""

import ctypes
import gc
import sys
import threading
import time
import types
import weakref
from pathlib import Path

import fits
import hugging_face
import numpy as np
import pytest
import torch
from helpers import GPUDIAG, finding, ids
from synthetic import report_of
from torch import nn
from torch.utils.data import DataLoader

from gpu_callbacks import GPUDiag, load
from gpu_callbacks.analysis.causes.keepers import KEEP_NO_GRAPH
from gpu_callbacks.model.facts import Keeper

CARD = {"memory_mb": 2048}
QUIET = {"num_sanity_val_steps": 0, "logger": False, "enable_checkpointing": False}


def mib(size):
    return torch.empty(size, 2**18, device="cuda")


def batches(count):
    return DataLoader(fits.Points(8 * count), 8)


class Net(nn.Linear):
    """Its output is a view of 16 MiB, and its graph holds 32 more. A step is long enough for memory to be read."""

    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x):
        time.sleep(0.025)
        return (super().forward(x).repeat(1, 2**18).tanh().tanh() + 1)[:, :2]


def loop(diag, each_step, steps=12, epochs=1, valid_steps=0, net=None):
    net = (net or Net()).cuda()
    optimizer = torch.optim.Adam(net.parameters())
    with diag:
        for _ in range(epochs):
            for x, _ in diag.track(batches(steps), model=net):
                output = net(x.cuda())
                output.sum().backward()
                optimizer.step()
                each_step("train", output)
            for x, _ in diag.track(batches(valid_steps), stage="valid") if valid_steps else ():
                each_step("valid", net(x.cuda()))
    return diag.report


def count_searches():
    from gpu_callbacks.record.memory.search import Search

    searches, run = [], Search.run
    Search.run = lambda search: (searches.append(1), run(search))
    return searches


# Growth


def test_a_list_is_named_in_the_warning_the_report_and_the_saved_run(gpu, tmp_path):
    def job():
        from gpu_callbacks.live import alerts

        say, told = alerts.say, threading.Event()
        alerts.say = lambda text, stream: (say(text, stream), "memory.growth" in text and told.set())
        net, losses, data = Net().cuda(), [], [mib(4) for _ in range(100)]  # the data is larger, and does not grow
        with pytest.raises(torch.OutOfMemoryError), GPUDiag(out="run") as diag:
            for step, (x, _) in enumerate(diag.track(batches(200), model=net)):
                loss = net(x.cuda()).sum()
                loss.backward(retain_graph=True)
                losses.append(loss)
                told.wait(1 if step > 10 else 0)
        return diag.report, len(data)

    report, _ = gpu(job, **CARD)
    oom = finding(report, "memory.oom")
    assert (oom.evidence["cause"], oom.evidence["held_by"]) == ("growth", ["losses"])
    assert "32 MiB a step in training. The tensors are held by the autograd graph behind losses in job" in oom.detail
    assert "into losses" in gpu.output.partition("GPUDiag  ")[0]
    assert finding(load(tmp_path / "run").report, "memory.oom").fix == oom.fix


@pytest.mark.parametrize("cured", [False, True])
def test_a_sum_of_losses_in_validation_holds_its_graphs(gpu, cured):
    def job():
        net, total = Net().cuda(), 0
        with pytest.raises(torch.OutOfMemoryError) if not cured else torch.enable_grad(), GPUDiag() as diag:
            for x, _ in diag.track(batches(6), model=net):
                net(x.cuda()).sum().backward()
            for x, _ in diag.track(batches(70), stage="valid"):
                loss = net(x.cuda()).sum()
                total += loss.item() if cured else loss
        return diag.report

    report = gpu(job, **CARD)
    if cured:
        assert not {"memory.oom", "memory.growth"} & set(ids(report))
    else:
        oom = finding(report, "memory.oom")
        assert (oom.evidence["cause"], oom.evidence["held_by"]) == ("validation", ["total"])
        assert "loss.item()" in oom.fix and "into total" in oom.fix and "torch.no_grad()" in oom.fix


def test_a_sum_of_losses_in_training_holds_what_no_backward_pass_has_freed(gpu):
    def job():
        net, total = Net().cuda(), 0
        with GPUDiag() as diag:
            for x, _ in diag.track(batches(12), model=net):
                net(x.cuda()).sum().backward()
                total += net(x.cuda()).sum()
        return diag.report

    growth = finding(gpu(job), "memory.growth")
    assert (growth.evidence["held_by"], growth.evidence["grows_in"]) == (["total"], "train")
    assert "autograd graph behind total" in growth.detail and "no_grad" not in growth.fix


@pytest.mark.parametrize("stage", ["train", "valid"])
@pytest.mark.parametrize("framework", ["lightning", "fastai"])
def test_an_attribute_is_named_with_its_class_and_its_stage(gpu, framework, stage):
    def with_lightning():
        class Classifier(type(fits.module())):
            outputs = None

            def training_step(self, batch):
                self.outputs += [mib(10)] * (stage == "train")
                return super().training_step(batch)

            def validation_step(self, batch, batch_idx):
                self.outputs += [mib(10)] * (stage == "valid")
                super().validation_step(batch, batch_idx)

        module = Classifier()
        module.net, module.outputs = Net(), []
        runs = fits.trainer(Path(), diag := GPUDiag(), accelerator="gpu", max_epochs=6, **QUIET)
        runs.fit(module, batches(4), batches(4))
        return diag.report

    def with_fastai():
        from fastai.basics import Callback

        class Classifier(Callback):
            def before_fit(self):
                self.outputs = []

            def after_pred(self):
                self.outputs += [mib(10)] * (self.training == (stage == "train"))

        callbacks = [Classifier(), diag := GPUDiag()]
        learn = fits.learner(Path(), fits.Points(32), Net(), cbs=callbacks)
        learn.dls.to("cuda")
        learn.fit(6)
        return diag.report

    growth = finding(gpu(with_lightning if framework == "lightning" else with_fastai), "memory.growth")
    assert growth.evidence["grows_in"] == stage and "held by self.outputs in Classifier." in growth.detail
    assert ("validation" in growth.title) == (stage == "valid") and ".detach().cpu() into self.outputs" in growth.fix


@pytest.mark.parametrize(("resets", "memory_mb"), [(False, 16384), (False, 1024), (True, 1024)])
def test_a_metric_that_is_never_reset(gpu, resets, memory_mb):
    def job():
        from torchmetrics.classification import BinaryCalibrationError

        class Segmenter(type(fits.module())):
            def validation_step(self, batch, batch_idx):
                scores = self.net(batch[0])[0, 0].expand(3 * 2**20)
                self.calibration.update(scores.sigmoid(), (scores > 0).long())

            def on_validation_epoch_end(self):
                if resets:
                    self.calibration.reset()

        module = Segmenter()
        module.net, module.calibration = Net(), BinaryCalibrationError(validate_args=False)
        runs = fits.trainer(Path(), diag := GPUDiag(), accelerator="gpu", max_epochs=7, **QUIET)
        with pytest.raises(torch.OutOfMemoryError) if memory_mb < 2000 and not resets else torch.enable_grad():
            runs.fit(module, batches(4), batches(4))
        return diag.report

    report = gpu(job, memory_mb=memory_mb)
    if resets:
        assert not {"memory.oom", "memory.growth"} & set(ids(report))
    else:
        found = finding(report, "memory.oom" if memory_mb < 2000 else "memory.growth")
        assert "validation" in found.detail and "the metric self.calibration in Segmenter" in found.detail
        assert found.fix.startswith("Call reset() on self.calibration")


@pytest.mark.parametrize("cured", [False, True])
def test_the_logits_that_trainer_gathers(gpu, cured):
    def job():
        class Wide(Net):
            def forward(self, x, labels):
                scores = super().forward(x)
                return {"loss": scores.sum(), "logits": scores.repeat(1, 2**19)}

        def collate(rows):
            return dict(zip(("x", "labels"), torch.utils.data.default_collate(rows), strict=True))

        settings = {"use_cpu": False, "num_train_epochs": 1, "eval_strategy": "epoch", "collator": collate}
        runs = hugging_face.trainer(Path(), diag := GPUDiag(), data=fits.Points(), model=Wide(), **settings)
        runs.eval_dataset, runs.compute_metrics = fits.Points(8 * 40), lambda result: {}
        runs.accelerator.pad_across_processes = lambda tensor, **_: tensor  # it reads sizes back from the GPU
        runs.preprocess_logits_for_metrics = (lambda logits, labels: logits.argmax(-1)) if cured else None
        with torch.enable_grad() if cured else pytest.raises(torch.OutOfMemoryError):
            runs.train()
        return diag.report

    report = gpu(job, **CARD)
    assert ("memory.oom" in ids(report)) != cured
    if not cured:
        oom = finding(report, "memory.oom")
        assert oom.evidence["cause"] == "validation" and "the predictions that Trainer gathers" in oom.detail
        assert "preprocess_logits_for_metrics" in oom.fix and "eval_batch_size" not in oom.fix


def test_a_global_of_a_script_that_does_not_know_of_us(on_gpu, shell, tmp_path):
    (tmp_path / "train.py").write_text(
        "import time, torch\n"
        "net, outputs = torch.nn.Linear(4, 2**19).cuda(), []\n"
        "for x in torch.utils.data.DataLoader(torch.zeros(120, 4), 8):\n"
        "    outputs.append(net(x.cuda()))\n"
        "    outputs[-1].sum().backward()\n"
        "    time.sleep(0.025)\n"
    )
    done = shell(*on_gpu, *GPUDIAG, "run", "train.py")
    assert "tensor.detach().cpu() into outputs" in done.stdout + done.stderr


def test_two_lists_of_which_only_a_hook_knows(gpu):
    def job():
        def watch(net):
            inputs, outputs = {}, []

            def hook(*_):
                inputs[len(inputs)] = mib(4)
                outputs.append(mib(8))

            net.register_forward_hook(hook)
            return net

        return loop(GPUDiag(), lambda *_: None, net=watch(Net()))

    assert finding(gpu(job), "memory.growth").evidence["held_by"] == ["outputs", "inputs"]


@pytest.mark.parametrize("why", ["out of reach", "light"])
def test_a_holder_that_is_not_certain_gets_the_general_cure(gpu, why):
    def job():
        searches, small, kept = count_searches(), [], []

        def leak(stage, output):
            small.append(mib(2))
            if why == "light":
                kept.append(mib(12))
            else:
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(mib(12)))  # as an extension's bug would

        return loop(GPUDiag(light=why == "light"), leak), len(searches)

    report, searches = gpu(job)
    growth = finding(report, "memory.growth")
    assert growth.fix == KEEP_NO_GRAPH and "held_by" not in growth.evidence and growth.evidence["grows_in"] == "train"
    assert bool(searches) == (why != "light")


def test_a_name_from_an_earlier_rise_is_not_given_for_a_later_one():
    def fix(mib_per_step):
        keepers = [Keeper("cache", mib=300, mib_per_step=mib_per_step)]
        report = report_of(columns={"mem_allocated_mib": 500 + 10 * np.arange(200)}, keepers=keepers)
        return finding(report, "memory.growth").fix

    assert "cache" in fix(10) and fix(100) == KEEP_NO_GRAPH


@pytest.mark.parametrize(
    ("train", "valid", "valid_frees", "between", "stage"),
    [(5, 0, 0, 0, "train"), (5, 5, 0, 0, "both"), (5, 90, 1, 0, "train"), (0, 5, 0, 0, "valid"), (0, 0, 0, 90, None)],
    ids=["training", "both", "validation-lets-go", "validation", "between-epochs"],
)
def test_the_stage_in_which_memory_grows(train, valid, valid_frees, between, stage):
    place = np.arange(200) % 20
    rises = np.where(place < 10, train, valid) + (place == 0) * (between - 10 * valid * valid_frees)
    columns = {"stage": np.where(place < 10, "train", "valid"), "mem_allocated_mib": 1500 + rises.cumsum()}
    columns["step"] = (place < 10).cumsum()
    assert finding(report_of(columns=columns), "memory.growth").evidence["grows_in"] == stage


@pytest.mark.parametrize(("in_validation", "unfreezes", "grows"), [(9, 0, True), (0, 0, False), (9, 1, False)])
def test_a_few_epochs_show_growth_only_if_validation_rises_and_the_model_stays(in_validation, unfreezes, grows):
    epoch, place = np.divmod(np.arange(250), 50)
    columns = {"stage": np.where(place < 40, "train", "valid"), "epoch": epoch, "step": (place < 40).cumsum()}
    columns["mem_allocated_mib"] = 500 + 90 * epoch + in_validation * np.maximum(0, place - 39)
    report = report_of(steps=250, columns={**columns, "trainable_pct": 50 + unfreezes * epoch})
    assert ("memory.growth" in ids(report)) == grows
    assert not grows or "about 90 MiB in each validation" in finding(report, "memory.growth").detail


# What the search costs, and what it leaves alone


def test_a_steady_fit_is_never_searched(gpu):
    def job():
        searches, losses = count_searches(), []
        report = loop(GPUDiag(), lambda _, output: losses.append(output.sum().detach()), 8, 4, valid_steps=3)
        return ids(report), len(searches)

    found, searches = gpu(job)
    assert searches == 0 and "memory.growth" not in found


def test_the_search_runs_no_code_of_the_users_and_never_waits_for_the_gpu(gpu):
    def job():
        import gpusim
        from torch.utils.checkpoint import checkpoint

        ran = []

        def tell(*_, **__):
            ran.append(sys._getframe(1).f_code.co_name)

        spies = dict.fromkeys(("__getattr__", "__len__", "__iter__", "__getitem__", "__bool__", "__eq__"), tell)
        spies |= dict.fromkeys(("values", "items", "untyped_storage", "__hash__"), tell)
        spies |= dict.fromkeys(("grad", "grad_fn", "is_cuda", "__class__"), property(tell))
        nosy = [type("Nosy", (base,), spies)(*made) for base, *made in ((object,), (list, [1]), (dict, {1: 1}))]
        nosy.append(type("Lazy", (types.ModuleType,), {**spies, "__getattribute__": tell})("lazy"))
        nosy.append(mib(1).as_subclass(type("Nosy", (torch.Tensor,), {**spies, "__torch_function__": tell})))
        weight = mib(1).requires_grad_()
        nosy.append(checkpoint(lambda x: (tell(), x.tanh())[1], weight, use_reentrant=False))
        with torch.autograd.graph.saved_tensors_hooks(lambda x: x, tell):
            nosy.append(weight.tanh())
        nosy += [torch.eye(3).to_sparse(), torch.empty(3, device="meta"), nn.LazyLinear(3).cuda()]

        def syncs_of(light):
            before, kept = gpusim.counters()["syncs"], []
            report = loop(GPUDiag(light=light), lambda *_: kept.append(mib(10)))
            return gpusim.counters()["syncs"] - before, finding(report, "memory.growth").evidence.get("held_by")

        syncs_of(True)  # the first fit also pays for what is set up once
        ran.clear()
        return syncs_of(True), syncs_of(False), ran

    (without, _), (with_search, names), ran = gpu(job)
    assert names == ["kept"] and ran == [] and with_search == without


def test_the_search_keeps_nothing_alive_and_leaves_locals_alone(gpu):
    def job():
        def train(diag, kept):
            net, doomed = Net().cuda(), mib(1)
            gone = weakref.ref(doomed)
            for _ in diag.track(batches(12), model=net):
                net(torch.zeros(8, 4).cuda()).sum().backward()
                kept.append(mib(10))
            del doomed
            return gone() is None

        def with_settings(diag, rate=0.1):
            settings = locals()
            return train(diag, []), sorted(settings)

        gc.disable()
        with GPUDiag() as diag:
            was_freed, settings = with_settings(diag)
        return was_freed, settings, finding(diag.report, "memory.growth").evidence["held_by"]

    assert gpu(job) == (True, ["diag", "rate", "train"], ["kept"])


def test_a_fit_begun_at_a_debuggers_prompt_leaves_the_variables_of_its_frame(gpu):
    def job():
        kept, reports = [], []

        def debugged(precious=7):
            return precious

        def at_the_prompt(frame, event, _):
            if event == "line":
                reports.append(loop(GPUDiag(), lambda *_: kept.append(mib(10))))
            return at_the_prompt

        sys.settrace(at_the_prompt)
        result = debugged()
        sys.settrace(None)
        return result, finding(reports[0], "memory.growth").evidence["held_by"]

    assert gpu(job) == (7, ["kept"])


def test_a_large_heap_that_another_thread_changes(gpu):
    def job():
        from gpu_callbacks.record.memory.search import Search

        rows, busy, kept, stop = [{"boxes": [index]} for index in range(500_000)], {}, [], threading.Event()
        visits, visit = [], Search._visit
        Search._visit = lambda *arguments: (visits.append(1), visit(*arguments))

        def churn():
            while not stop.wait(0.0001):
                busy.update({object(): tuple([index] for index in range(3)) for _ in range(40)})
                if len(busy) > 400:
                    busy.clear()

        threading.Thread(target=churn).start()
        report = loop(GPUDiag(), lambda *_: kept.append(mib(10)))
        stop.set()
        return report, len(visits) / len(rows)

    report, visited_share = gpu(job)
    assert finding(report, "memory.growth").evidence["held_by"] == ["kept"] and visited_share < 0.05


def test_a_search_gives_up_when_its_time_is_over(gpu):
    def job():
        from gpu_callbacks.record.memory import search

        search.LONGEST_SEARCH_S, kept = 0, []
        return loop(GPUDiag(), lambda *_: kept.append(mib(10)))

    assert finding(gpu(job), "memory.growth").fix == KEEP_NO_GRAPH


# What was there before the fit


def make_model():
    return nn.Sequential(nn.Linear(4, 5000), nn.Linear(5000, 5000), nn.Linear(5000, 2)).cuda()


def trial(model, optimizer=None, diag=None):
    """About 100 MiB of weights, and 1,050 at the peak."""
    optimizer, diag = optimizer or torch.optim.Adam(model.parameters()), diag or GPUDiag()
    with diag:
        for x, _ in diag.track(batches(3), model=model):
            scratch = mib(550)
            model(x.cuda()).sum().backward()
            optimizer.step()
            del scratch
    return model


def test_models_of_earlier_trials_are_named_by_their_variable(gpu):
    def job():
        results = []
        with pytest.raises(torch.OutOfMemoryError):
            for rate in range(9):
                results.append({"rate": rate, "model": make_model()})
                trial(results[-1]["model"], diag=(diag := GPUDiag()))
        return diag.report, len(results)

    report, trials = gpu(job, **CARD)
    oom = finding(report, "memory.oom")
    assert trials > 2 and (oom.evidence["cause"], oom.evidence["held_by"]) == ("leftovers", ["results"])
    assert "del results  # in job" in oom.fix


@pytest.mark.parametrize(
    ("framework", "width"),
    [("fastai", 8000), ("fastai", 17000), ("lightning", 12000), ("lightning", 13000)],
    ids=["fastai", "fastai-in-moving-the-model", "lightning", "lightning-in-moving-the-model"],
)
def test_a_frameworks_earlier_fit_is_named_and_not_the_one_that_runs(gpu, framework, width):
    def job():
        def make(width):
            return nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 2))

        def fit(net, diag):
            if framework == "fastai":
                learn = fits.learner(Path(), fits.Points(16), net, cbs=diag)
                learn.dls.to("cuda")
                learn.fit(1)
                return learn
            runs = fits.trainer(Path(), diag, accelerator="gpu", max_epochs=1, **QUIET)
            runs.fit(module := fits.module(net=net), batches(2))
            return module.cuda()

        baseline = fit(make(min(width, 8000) if framework == "fastai" else width), GPUDiag())
        with pytest.raises(torch.OutOfMemoryError):
            fit(make(width), diag := GPUDiag())
        return finding(diag.report, "memory.oom"), type(baseline).__name__

    oom, _ = gpu(job, **CARD)
    assert (oom.evidence["cause"], oom.evidence["held_by"]) == ("leftovers", ["baseline"])


@pytest.mark.parametrize(
    ("cells", "names"),
    [
        (["old = big()", "best, lr = {'net': old}, 3", "optimizer = Adam(old.parameters())"], "best old optimizer"),
        (["big()", "2 + 2"], "Out[1]"),
        (["old = big()", "old"], "Out[2] old"),
        (["_ = big()"], "_"),
        (["def fails(net): raise ValueError", "fails(big())"], "sys.last_traceback"),
    ],
    ids=["every-variable", "output", "variable-and-output", "underscore", "traceback"],
)
def test_in_a_notebook_the_cure_frees_the_leftovers(gpu, cells, names):
    def job():
        from IPython.core.interactiveshell import InteractiveShell
        from traitlets.config import Config

        def attempt():
            try:
                trial(make_model(), diag=(diag := GPUDiag()))
            except torch.OutOfMemoryError:
                return finding(diag.report, "memory.oom")
            return None

        shell = InteractiveShell.instance(config=Config(HistoryManager={"enabled": False}), ipython_dir=str(Path.cwd()))
        shell.push(
            {"big": lambda: nn.Linear(2**14, 2**14, device="cuda"), "Adam": torch.optim.Adam, "attempt": attempt}
        )
        for cell in (*cells, "oom = attempt()"):
            shell.run_cell(cell, store_history=True)
        oom = shell.user_ns["oom"]
        for line in oom.fix.splitlines()[1:-1]:
            shell.run_cell(line, store_history=True)
        shell.run_cell("oom = attempt()")
        return oom, shell.user_ns["oom"]

    oom, after_the_cure = gpu(job, **CARD)
    assert oom.evidence["cause"] == "leftovers" and sorted(oom.evidence["held_by"]) == names.split()
    assert after_the_cure is None


def test_leftovers_out_of_reach_are_not_blamed_on_the_model_or_the_batch(gpu):
    def job():
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(mib(1000)))
        with pytest.raises(torch.OutOfMemoryError):
            trial(make_model(), diag=(diag := GPUDiag()))
        return finding(diag.report, "memory.oom")

    oom = gpu(job, **CARD)
    assert oom.evidence["cause"] == "leftovers" and "held_by" not in oom.evidence and "del their" in oom.fix


@pytest.mark.parametrize(
    ("imported", "named", "cure"),
    [
        ("jax", "JAX", "export XLA_PYTHON_CLIENT_PREALLOCATE=false"),
        ("tensorflow", "TensorFlow", "export TF_FORCE_GPU_ALLOW_GROWTH=true"),
        ("cupy", "outside PyTorch.", "a process of its own"),
    ],
)
def test_another_library_in_the_process_holds_the_card(gpu, imported, named, cure):
    def job():
        model = make_model()
        # As those libraries do, take it from CUDA itself: three quarters of the card, like JAX.
        assert ctypes.CDLL(None).cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(3072 * 2**20)) == 0
        sys.modules.pop("jax", None), sys.modules.pop("tensorflow", None)
        sys.modules[imported] = types.ModuleType(imported)
        with pytest.raises(torch.OutOfMemoryError):
            trial(model, diag=(diag := GPUDiag()))
        return finding(diag.report, "memory.oom")

    oom = gpu(job, memory_mb=4096)
    assert oom.evidence["cause"] == "outside" and named in oom.detail and cure in oom.fix and not oom.change
