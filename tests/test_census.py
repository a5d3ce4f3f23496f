"""The account of memory, against the allocator's own figures. The simulator runs PyTorch's allocator."""

import sys
import time

import pytest
import torch
from helpers import ids, problems, unchecked
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from gpu_callbacks import GPUDiag, last, load
from gpu_callbacks.readers.load import read
from gpu_callbacks.record.memory import holders
from gpu_callbacks.record.memory.blocks import Block, Weight, fullest_moments, mark_the_fixed

MIB = 2**20
WIDTH = 2048
LAYER_MIB = WIDTH * WIDTH * 4 / MIB
FAST = {"tflops": 10_000, "pcie_generation": 6}


def layers(count=4):
    linears = [nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)]
    return nn.Sequential(*(one for linear in linears for one in (linear, nn.GELU()))).cuda()


def train(net, diag, size=1000, steps=8, optimizer=None, accumulation=1, after_step=lambda step: None):
    optimizer = optimizer or torch.optim.AdamW(weight for weight in net.parameters() if weight.requires_grad)
    loader = DataLoader(TensorDataset(torch.zeros(size * steps, 1)), size)
    for step, (x,) in enumerate(diag.track(loader, model=net) if diag else loader, 1):
        net(x.cuda().expand(-1, WIDTH).to(next(net.parameters()).dtype)).sum().backward()
        if step % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
        after_step(step)


def report_of(net, settings=None, **training):
    with GPUDiag(verbose=False, **settings or {}) as diag:
        train(net, diag, **training)
    return diag.report


def tied():
    net = layers()
    net[2].weight = net[0].weight
    return net


def half_frozen():
    net = layers()
    net[:4].requires_grad_(False)
    return net


def with_adapters():
    net = layers().requires_grad_(False)
    return net.extend([nn.Linear(WIDTH, 128, bias=False), nn.Linear(128, WIDTH, bias=False)]).cuda()


@pytest.mark.parametrize(
    ("make", "weights", "trainable"),
    [
        (layers, 4, 4),
        (tied, 3, 3),
        (half_frozen, 4, 2),
        (with_adapters, 4.125, 0.125),
        (lambda: layers().half(), 2, 2),
    ],
    ids=["plain", "tied", "frozen", "adapters", "half"],
)
def test_weights_gradients_and_state_are_exact_and_the_peak_is_the_allocators(gpu, make, weights, trainable):
    memory, peak_mib = gpu(lambda: (report_of(make()).memory, torch.cuda.max_memory_allocated() / MIB), **FAST)
    exact = {"weights": weights, "gradients": trainable, "optimizer": 2 * trainable}
    assert {name: memory[name] / LAYER_MIB for name in exact} == exact
    assert memory["peak"] == pytest.approx(peak_mib, rel=0.01)


def test_only_activations_grow_with_the_batch(gpu):
    small, large = (gpu(lambda size=size: report_of(layers(), size=size).memory, **FAST) for size in (1000, 3000))
    assert large["activations"] == pytest.approx(3 * small["activations"], rel=0.02)
    assert large["temporary"] == pytest.approx(small["temporary"], rel=0.02)
    assert small["temporary"] == pytest.approx(4 * LAYER_MIB, rel=0.02)  # AdamW's roots of its second moments


def test_what_outlives_a_step_is_counted_apart(gpu):
    def job():
        forgotten = torch.empty(300 * MIB, dtype=torch.uint8, device="cuda")
        return report_of(layers()).memory["leftovers"], len(forgotten)

    without = gpu(lambda: report_of(layers()).memory["leftovers"], **FAST)
    assert gpu(job, **FAST)[0] - without == pytest.approx(300, abs=1)


@pytest.mark.parametrize("framework", ["loop", "fastai", "lightning", "transformers"])
def test_the_largest_batch_fits_and_a_third_more_does_not(gpu, framework):
    def fit(size):
        import memory_jobs

        try:
            memory_jobs.train(memory_jobs.Job("resnet18", framework, size, 0), diag := GPUDiag(verbose=False))
        except torch.OutOfMemoryError:
            return None
        return diag.report

    card = {"memory_mb": 2048, **FAST}
    report = gpu(lambda: fit(8), **card)
    assert f"A batch of up to {report.largest_batch} fits; yours is 8" in str(report)
    assert gpu(lambda: fit(report.largest_batch), **card)
    assert gpu(lambda: fit(report.largest_batch * 4 // 3 + 1), **card) is None


def test_the_largest_batch_leaves_room_for_a_large_gradient(gpu):
    """VGG's largest is 392 MiB. It lands in the segments that activations have freed, and splits them."""

    def fit(size):
        import memory_jobs

        memory_jobs.train(memory_jobs.Job("vgg", "loop", size, 0, "sgd"), diag := GPUDiag(verbose=False))
        return diag.report.largest_batch

    card = {"memory_mb": 8192, **FAST}
    largest_batch = gpu(lambda: fit(8), **card)
    assert largest_batch > 90 and gpu(lambda: fit(largest_batch), **card)


def test_longer_inputs_after_the_census_lower_the_largest_batch(gpu):
    def job(lengths):
        net = layers()
        optimizer = torch.optim.SGD(net.parameters())
        with GPUDiag(verbose=False) as diag:
            for x in diag.track([torch.zeros(4, length, 1) for length in lengths], model=net):
                net(x.cuda().expand(-1, -1, WIDTH)).sum().backward()
                optimizer.step()
        return diag.report.largest_batch

    uneven = [100, 110, 90, 105, 95, 100]
    short, long = (gpu(lambda more=more: job([*uneven, more, *uneven]), **FAST) for more in (100, 440))
    assert long == pytest.approx(short / 4, rel=0.1)


def test_a_heavier_step_now_and_then_lowers_the_largest_batch(gpu):
    def job(size):
        def regularise(step):
            if step % 16 == 0:
                net(torch.zeros(3 * size, WIDTH, device="cuda")).sum().backward()

        return report_of(net := layers(), size=size, steps=20, after_step=regularise).largest_batch

    card = {"memory_mb": 4096, **FAST}
    largest_batch = gpu(lambda: job(4000), **card)
    assert largest_batch > 8000 and gpu(lambda: job(largest_batch), **card)


def test_the_largest_batch_keeps_within_the_programs_own_fraction_of_the_card(gpu):
    def job(size):
        torch.cuda.set_per_process_memory_fraction(0.1)
        return report_of(layers(), size=size).largest_batch

    largest_batch = gpu(lambda: job(1000), **FAST)
    assert largest_batch > 8000 and gpu(lambda: job(largest_batch), **FAST)


def test_where_there_is_no_count_the_report_says_why(gpu):
    def job():
        net = half_frozen()
        with GPUDiag(verbose=False) as diag:
            train(net, diag)
            train(net.requires_grad_(True), diag, steps=2)
        return diag.report

    report = gpu(job, **FAST)
    assert report.largest_batch is None and "too few training steps" in unchecked(report)["gpudiag"]


def test_it_is_taken_again_when_layers_are_unfrozen(gpu):
    def job():
        net = half_frozen()
        optimizer = torch.optim.AdamW(net.parameters())
        with GPUDiag(verbose=False) as diag:
            train(net, diag, optimizer=optimizer)
            train(net.requires_grad_(True), diag, optimizer=optimizer)
        return diag.report.memory, torch.cuda.max_memory_allocated() / MIB

    memory, peak_mib = gpu(job, **FAST)
    assert memory["optimizer"] == 8 * LAYER_MIB and memory["peak"] == pytest.approx(peak_mib, rel=0.01)


def test_with_accumulation_it_waits_for_the_optimisers_state(gpu):
    def job():
        return report_of(layers(), steps=24, accumulation=8).memory, torch.cuda.max_memory_allocated() / MIB

    memory, peak_mib = gpu(job, **FAST)
    assert memory["optimizer"] == 8 * LAYER_MIB and memory["peak"] == pytest.approx(peak_mib, rel=0.01)


def test_an_update_among_the_counted_steps_is_no_change_in_the_inputs(gpu):
    def job():
        net = layers()
        optimizer = torch.optim.AdamW(net.parameters())

        def clip(*_):
            nn.utils.clip_grad_norm_(net.parameters(), 1)

        optimizer.register_step_pre_hook(clip)
        report_of(net, steps=24, accumulation=8, optimizer=optimizer)
        last().save("run")

    gpu(job, **FAST)
    assert not read(gpu.folder / "run").fits[0].census.inputs_vary


def test_it_adds_no_wait_no_kernel_no_memory_and_no_output(gpu):
    def job(watched):
        import gpusim

        net, counted = layers(), {}

        def count(step):
            now = gpusim.counters()
            counted[step] = now["syncs"], now["kernels"], torch.cuda.max_memory_allocated()

        if watched:
            assert report_of(net, after_step=count).largest_batch
        else:
            train(net, None, after_step=count)
        return [last - first for first, last in zip(counted[1][:2], counted[8][:2], strict=True)], counted[8][2]

    alone = gpu(lambda: job(False), **FAST)
    said = gpu.output
    assert gpu(lambda: job(True), **FAST) == alone and gpu.output == said


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_it_reads_nothing_more_after_its_steps(gpu, optimizer):
    def job():
        from gpu_callbacks.record.memory import census

        read, readings, net = census.allocator_mib, [], layers()
        census.allocator_mib = lambda device: readings.append(device) or read(device)
        return report_of(net, steps=40, optimizer=optimizer(net.parameters())).largest_batch, len(readings)

    largest_batch, readings = gpu(job, **FAST)
    assert largest_batch and readings <= 6


def test_a_compiled_model_is_not_compiled_again(gpu):
    def job():
        graphs = []
        net = layers()
        net.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
        return report_of(net).largest_batch, len(graphs)

    largest_batch, graphs = gpu(job, **FAST)
    assert largest_batch and graphs == 1


def test_the_users_profiler_sees_every_step(gpu):
    def job():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profiler:
            report = report_of(layers())
        return report.largest_batch, sum(event.name == "aten::gelu" for event in profiler.events())

    largest_batch, activations = gpu(job, **FAST)
    assert largest_batch and activations == 8 * 4


@pytest.mark.parametrize("begins_after", [1, 2], ids=["before-ours", "during-ours"])
def test_the_users_own_memory_history_goes_on(gpu, begins_after):
    def job():
        def record(step):
            if step == begins_after:
                torch.cuda.memory._record_memory_history(stacks="python")

        report, before = report_of(net := layers(), after_step=record), events()
        train(net, None, steps=1)
        return report, before, events()

    def events():
        return len(torch.cuda.memory._snapshot()["device_traces"][0])

    report, before, after = gpu(job, **FAST)
    assert 0 < before < after and report.largest_batch is None and report.memory["weights"] == 4 * LAYER_MIB
    assert "records PyTorch's memory history itself" in unchecked(report)["gpudiag"]


@pytest.mark.parametrize("steps", [2, 8], ids=["cut-short", "whole"])
def test_the_history_is_off_again_afterwards(gpu, steps):
    def job():
        switch = torch._C._cuda_record_memory_history
        report_of(layers(), steps=steps)
        return torch._C._cuda_isHistoryEnabled(), torch._C._cuda_record_memory_history is switch

    assert gpu(job, **FAST) == (False, True)


@pytest.mark.parametrize("is_in_a_variable", [True, False])
def test_the_heap_is_searched_only_for_an_optimiser_that_no_variable_holds(is_in_a_variable, monkeypatch):
    searches, search, net = [], holders.instances_of, nn.Linear(2, 2)
    monkeypatch.setattr(holders, "instances_of", lambda classes: searches.append(classes) or search(classes))
    kept = torch.optim.SGD(net.parameters()) if is_in_a_variable else [torch.optim.SGD(net.parameters())]
    assert holders.optimizers_of(net) == ([kept] if is_in_a_variable else kept)
    assert bool(searches) != is_in_a_variable


def test_it_does_not_make_torch_import_its_compiler(shell, on_gpu):
    """That takes a second, and a fit of fastai has no other need of it."""
    program = """
import sys, torch
from gpu_callbacks.record.memory.history import History
history = History("cuda:0", 100)
kept = torch.ones(4, device="cuda")
print(len(history.read(lambda _: 0)[0]), "torch._inductor" in sys.modules)
"""
    assert shell(*on_gpu, sys.executable, "-c", program).stdout.split() == ["1", "False"]


def test_its_own_pause_is_not_blamed_on_the_user(gpu):
    def job():
        from gpu_callbacks.record.memory.history import History

        read = History.read
        History.read = lambda *arguments: time.sleep(1) or read(*arguments)
        return report_of(layers(), size=8, steps=60, after_step=lambda _: torch.cuda._sleep(50 * 10**6))

    report = gpu(job, **FAST)
    assert report.largest_batch and not [name for name in problems(report) if name.startswith(("loop.", "data."))]


def test_a_light_fit_counts_no_allocations_and_says_so(gpu):
    report = gpu(lambda: report_of(layers(), {"light": True}), **FAST)
    assert report.memory["weights"] == 4 * LAYER_MIB and report.memory["activations"] is report.largest_batch is None
    assert any("light fit counts no allocations" in one.reason for one in report.not_checked)


def test_no_largest_batch_while_memory_grows(gpu):
    def job():
        kept = []

        def leak(step):
            kept.append(torch.empty(4 * MIB, device="cuda"))
            time.sleep(0.025)  # quicker steps do not each get a reading of the allocator

        return report_of(layers(), steps=30, after_step=leak)

    report = gpu(job, **FAST)
    assert "memory.growth" in ids(report) and report.largest_batch is None


@pytest.mark.parametrize("name", ["run", "run.csv"])
def test_a_stored_run_has_the_same_account(gpu, tmp_path, name):
    report = gpu(lambda: report_of(layers(), {"out": name}), **FAST)
    run = load(tmp_path / name)
    assert report.largest_batch and (run.report.memory, run.report.largest_batch) == (
        report.memory,
        report.largest_batch,
    )
    assert f"A batch of up to {report.largest_batch:,} fits" in run.to_html(tmp_path / "page.html").read_text()
    (panel,) = (axes for axes in run.plot().axes if axes.get_label() == "memory")
    assert "weights 64 MiB" in panel.get_title("left") and "peak within a step" in panel.get_legend_handles_labels()[1]


def test_an_activation_as_large_as_a_weight_is_taken_to_grow():
    activation, gradient = Block(100, 0, False, born=0, died=3), Block(100, 0, True, born=1, died=6)
    passed_back, scratch = Block(100, 0, True, born=2, died=2.5), Block(100, 0, False, born=4, died=5)
    step = [activation, gradient, passed_back, scratch]
    mark_the_fixed(step, [Weight(100, 50, is_trainable=True)])
    assert [block.grows for block in step] == [True, False, True, False]


def test_a_small_batch_peaks_in_the_update_and_a_large_one_in_the_forward_pass():
    blocks = [Block(10, 0, False, born=0, died=1), Block(500, 0, False, born=2, died=3, grows=False)]
    assert fullest_moments(blocks, [], since=0) == [(0, 10), (500, 0)]
