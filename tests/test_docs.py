import re
import shlex
import sys

import pytest
from conftest import ROOT
from fits import Points, learner, module, needs, network
from helpers import GPUDIAG
from torch.utils.data import DataLoader

import gpu_callbacks
from gpu_callbacks.analysis import rule
from gpu_callbacks.model.ids import FINDING_IDS

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@needs("fastai")
@needs("lightning")
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.name
)
def test_every_example_runs(page, tmp_path, monkeypatch, shell):
    from lightning import Trainer

    monkeypatch.chdir(tmp_path)
    __import__("gpu_callbacks.analysis.diagnose")  # our own rules register before the registry is swapped
    monkeypatch.setattr(rule, "RULES", {})
    loader = DataLoader(Points(), 8)
    names = {"gpu_callbacks": gpu_callbacks, "GPUDiag": gpu_callbacks.GPUDiag, "Trainer": Trainer, "model": module()}
    names |= {"__name__": "example", "learn": learner(tmp_path), "net": network(), "loader": loader, "valid": loader}
    for language, example in re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.S):
        if language == "python":
            (path := tmp_path / f"example{hash(example)}.py").write_text(example, "utf-8")
            exec(compile(example, str(path), "exec"), names)
        for line in re.findall(r"^gpudiag (.*)", example, re.M):
            words = [sys.executable if word == "python" else word for word in shlex.split(line, comments=True)]
            assert shell(*GPUDIAG, *words).returncode == 0 or words == ["check"]
    for function in rule.RULES:
        from synthetic import steady_run

        from gpu_callbacks.analysis.sources import evidence_of

        run = steady_run(data_ms=20, columns={"other_ms": 20, "data_ms": 0})
        assert function(evidence_of(run, run.fits[0])).finding.cost_s == pytest.approx(4, rel=0.01)


def test_every_finding_is_explained():
    assert set(re.findall(r"^\| `([a-z]+\.[a-z0-9-]+)`", (ROOT / "docs/findings.md").read_text("utf-8"), re.M)) == set(
        FINDING_IDS
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text("utf-8")
    assert [link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()] == []
    targets = re.search(r"\.PHONY:(.*)", (ROOT / "Makefile").read_text())[1].split()
    assert set(re.findall(r"(?:^|`)make ([a-z-]+)", text, re.M)) <= set(targets)
