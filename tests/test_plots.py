"""What the figure draws, for every kind of run."""

from dataclasses import replace

import matplotlib
import numpy as np
import pytest
from test_compare import as_flat_csv, outside_run, paced_run

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Gpu, Machine
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.render.plots import plot
from gpu_callbacks.storage.write import write_folder

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def drawn(figure, panel):
    axes = next(axes for axes in figure.axes if axes.get_label() == panel)
    return {one.get_label(): one for one in (*axes.lines, *axes.collections) if not one.get_label().startswith("_")}


def words(figure):
    return "\n".join(text.get_text() for text in figure.findobj(matplotlib.text.Text))


def corners(collection):
    return np.concatenate([path.vertices for path in collection.get_paths()])


def on_cpu(run):
    unknown = dict.fromkeys(["gpu_util_pct", "mem_used_mib", "mem_total_mib"], np.nan)
    steps = run.steps.assign(**unknown, mem_allocated_mib=np.nan, mem_reserved_mib=np.nan)
    return RunData([replace(run.fits[0], device="cpu", gpu=None)], steps, run.samples.assign(**unknown))


@pytest.mark.parametrize("convert", [lambda run: run, as_flat_csv])
def test_draws_the_measured_values(convert):
    figure = plot(convert(paced_run(valid=0, data_ms=10, compute_ms=30)))
    assert next(iter(drawn(figure, "utilisation").values())).get_ydata() == pytest.approx(75)
    assert {name: max(line.get_ydata()) * 1024 for name, line in drawn(figure, "memory").items()} == {
        "whole card": 5000,
        "allocated + cached": 4500,
        "allocated": 3000,
        "card's size": 15360,
    }
    tops = {name: corners(area)[:, 1].max() for name, area in drawn(figure, "steps").items()}
    assert tops == pytest.approx({"compute": 30, "data": 40, "other": 40})


def test_fits_follow_one_another_with_frozen_layers_and_validation_marked():
    run = RunData.join([paced_run(1, trainable_pct=2.0), paced_run(2, fit=1)])
    figure = plot(run)
    assert figure.axes[0].get_xlim() == pytest.approx((0, 3 * 4.65))
    assert corners(drawn(figure, "marks")["frozen layers"])[:, 0].max() == pytest.approx(4.65)
    assert "2% trainable" in words(figure)
    validation = np.unique(corners(drawn(figure, "steps")["validation"])[:, 0])
    assert validation == pytest.approx([4.5, 4.65, 9.15, 9.3, 13.8, 13.95])
    assert "frozen layers" not in drawn(plot(run, 1), "marks")
    with pytest.raises(InputError, match="no fit 7"):
        plot(run, 7)


@pytest.mark.parametrize(
    ("run", "said"),
    [
        (on_cpu(paced_run()), "No GPU memory: training ran on the CPU"),
        (outside_run(util=np.nan), "GPU utilisation was not measured"),
        (outside_run(wall_s=None, gpus=2), "the log gives no times"),
        (outside_run(gpus=16), "each of 16 GPUs"),
        (paced_run(0), "No step times"),
        (paced_run(1, 1, 0), "No step times"),
        (paced_run(machine=Machine(gpus=[Gpu(0, r"$\nosuch{$ card")])), r"$\nosuch{$ card"),
    ],
)
def test_renders_and_says_it_in_words(run, said):
    figure = plot(run)
    figure.png(dpi=30)
    assert said in words(figure)


@pytest.mark.parametrize(
    "lose", [lambda rows, lost: rows[~lost], lambda rows, lost: rows.assign(gpu_util_pct=rows.gpu_util_pct.mask(lost))]
)
def test_unmeasured_time_is_a_gap(lose):
    log = outside_run(gpus=2)
    lines = drawn(plot(replace(log, samples=lose(log.samples, log.samples.time_s.between(15, 45)))), "utilisation")
    assert list(lines) == ["GPU 0", "GPU 1"]
    values = lines["GPU 1"].get_ydata()
    assert np.isnan(values).any() and np.nanmin(values) == 50


def test_a_long_run_is_binned_and_keeps_its_memory_peak():
    run = paced_run(3000, 15, 2)
    run.steps.loc[31_234, "mem_allocated_mib"] = 9216
    figure = plot(run)
    allocated = drawn(figure, "memory")["allocated"].get_ydata()
    assert len(allocated) < 500 and allocated.max() == 9
    assert len(corners(drawn(figure, "steps")["compute"])) < 2000 and len(figure.axes[0].texts) < 30
    assert "3,000 validations" in words(figure)


def test_leaves_matplotlib_as_it_was_and_shows_once_in_a_notebook(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    folder = write_folder(paced_run(1), tmp_path / "run")
    cells = [
        f"import sys, matplotlib, gpu_callbacks\nrun = gpu_callbacks.load({str(folder)!r})",
        "before = dict(matplotlib.rcParams.copy())\nrun.plot()",
        "assert 'matplotlib.pyplot' not in sys.modules\nassert dict(matplotlib.rcParams.copy()) == before",
        "%matplotlib inline\nrun.plot()",
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
    nbclient.NotebookClient(notebook, timeout=120).execute()
    pictures = [sum("image/png" in output.get("data", {}) for output in cell.outputs) for cell in notebook.cells]
    assert pictures == [0, 1, 0, 1]
