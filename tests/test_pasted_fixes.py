"""Each framework's own fixes run as pasted, and keep what the user's code was for."""

import pytest
from fits import LIGHTNINGS, Points, learner, module, needs, trainer
from torch.utils.data import DataLoader

from gpu_callbacks.analysis.advice.frameworks import FASTAI, LIGHTNING


def code_of(template, **values):
    """The lines after the sentence."""
    return template.format(**values).splitlines()[1:]


@pytest.mark.parametrize("package", LIGHTNINGS)
@pytest.mark.parametrize(
    "template", [LIGHTNING.save_each_epoch, LIGHTNING.save_every_n_epochs], ids=["each", "every-n"]
)
def test_a_short_lightning_fit_still_ends_with_a_checkpoint(package, template, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    *before, after = code_of(template, package=package, epochs=10)
    exec("\n".join(before), names := {})
    names["trainer"] = trainer(tmp_path, None, package, callbacks=[names["saver"]], max_epochs=1)
    names["trainer"].fit(module(package), DataLoader(Points(16), 8))
    exec(after, names)
    resumed = trainer(tmp_path, None, package)
    resumed.fit(module(package), DataLoader(Points(16), 8), ckpt_path="last.ckpt")
    assert resumed.global_step == 4


@pytest.mark.parametrize("package", LIGHTNINGS)
def test_lightning_keeps_a_progress_bar(package, tmp_path):
    exec("\n".join(code_of(LIGHTNING.callback_cures["ProgressBar"], package=package)), names := {})
    runs = trainer(tmp_path, None, package, callbacks=[names["bar"]], enable_progress_bar=True)
    runs.fit(module(package), DataLoader(Points(16), 8))
    assert runs.progress_bar_callback.refresh_rate == 50


@needs("fastai")
def test_a_short_fastai_fit_still_saves_its_last_weights_and_prints_each_epoch(tmp_path, capsys):
    names = {"learn": learner(tmp_path)}
    *before, after = code_of(FASTAI.save_every_n_epochs, epochs=10)
    exec("\n".join(before), names)
    exec("\n".join(code_of(FASTAI.callback_cures["ProgressCallback"])), names)
    learn = names["learn"]
    learn.fit(2, cbs=names["saver"])
    exec(after, names)
    trained = learn.model[0].weight.tolist()
    assert learner(tmp_path).load("last", with_opt=False).model[0].weight.tolist() == trained
    assert [row[:3] for row in capsys.readouterr().out.splitlines()] == ["[0,", "[1,"]
