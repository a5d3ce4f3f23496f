import sys

import nbformat
import pytest
from conftest import ROOT
from fits import needs

RUN = """
import sys, nbclient, nbformat
notebook = nbformat.read(sys.argv[1], 4)
nbclient.execute(notebook, timeout=120)
nbformat.write(notebook, "executed.ipynb")
"""


def outputs(shell, tmp_path, name, *prefix, **settings):
    done = shell(*prefix, sys.executable, "-c", RUN, ROOT / f"nbs/{name}.ipynb", **settings)
    assert done.returncode == 0
    text = str([cell.get("outputs") for cell in nbformat.read(tmp_path / "executed.ipynb", 4).cells])
    assert "training is not affected" not in text
    return text


def test_a_notebook_tells_its_story_without_a_gpu(shell, tmp_path):
    text = outputs(shell, tmp_path, "review_a_csv", CUDA_VISIBLE_DEVICES="")
    expected = ["564 steps", "image/png", "digits.html", "CPUFallbackWarning", "text/html"]
    assert [part for part in expected if part not in text] == []


@pytest.mark.any_gpu
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        pytest.param("fastai_frozen_layers", ["gpu_util", "100% trainable"], marks=needs("fastai")),
        pytest.param(
            "lightning_slow_loader",
            ["Cell In[1]:20 in __getitem__:  time.sleep", "num_workers", "measured"],
            marks=needs("lightning"),
        ),
    ],
)
def test_a_notebook_tells_its_story_on_a_gpu(shell, tmp_path, on_gpu, name, expected):
    text = outputs(shell, tmp_path, name, *on_gpu, tflops=100)
    assert [part for part in [*expected, "GPU busy", "text/html"] if part not in text] == []
    assert "CPUFallbackWarning" not in text


@pytest.mark.any_gpu
def test_the_notebook_on_tune_shows_its_table_and_plot(shell, tmp_path, on_gpu):
    text = outputs(shell, tmp_path, "tune", *on_gpu)
    assert [part for part in ["ceiling (no loading)", "data:image/png", "Trained with"] if part not in text] == []
