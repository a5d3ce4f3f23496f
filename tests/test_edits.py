"""Real programs are run, edited as a finding says, patched by git, and run again."""

import re
import runpy
import subprocess
import sys
import textwrap
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from fits import needs
from helpers import end_loader_workers
from synthetic import report_of, steady_run

import gpu_callbacks
from gpu_callbacks.analysis.advice.edits.lines import rewritten, unified_diff
from gpu_callbacks.analysis.advice.edits.wording import changes_for, in_own_words
from gpu_callbacks.analysis.advice.frameworks import BOTH_LOADERS, NO_NAN_FILTER, framework_of
from gpu_callbacks.analysis.advice.remedies.photos import shrinking
from gpu_callbacks.analysis.causes.culprits import culprits
from gpu_callbacks.cli import main
from gpu_callbacks.model.facts import Fit, Holders, Loader, Site
from gpu_callbacks.model.program import HUGGING_FACE_PARSERS, Call, Program, Span
from gpu_callbacks.model.report import Finding
from gpu_callbacks.readers.load import read
from gpu_callbacks.record.source import files
from gpu_callbacks.render.html import write_page
from gpu_callbacks.render.report import report_on
from gpu_callbacks.storage.write import write_csv, write_folder

pytestmark = pytest.mark.filterwarnings("ignore:.*(pin_memory|worker|Setting `accelerator)")

HEAD = """\
import argparse, torch
from torch.utils.data import DataLoader, TensorDataset
from gpu_callbacks import GPUDiag
data, held_out = (TensorDataset(torch.rand(size, 2), torch.rand(size, 1)) for size in (16, 8))
model, diag = torch.nn.Linear(2, 1), GPUDiag(verbose=False, on_cpu="ignore")
def fit(batches, valid=()):
    with diag:
        for x, y in diag.track(batches, model=model):
            model(x).sum().backward()
        for x, y in diag.track(valid, stage="valid") if valid else ():
            pass
"""
WORKERS = {"num_workers": 2, "persistent_workers": True}


class Project:
    def __init__(self, folder, monkeypatch):
        self.folder, self._monkeypatch = folder, monkeypatch

    def write(self, body, head=HEAD, name="train.py", ending="\n"):
        (self.folder / name).write_bytes((head + textwrap.dedent(body).lstrip("\n")).replace("\n", ending).encode())
        return self

    def run(self, *flags):
        self._monkeypatch.setattr(sys, "argv", ["train.py", *flags])
        try:
            self.names = runpy.run_path(str(self.folder / "train.py"), run_name="__main__")
        finally:
            sys.modules.pop("own_module", None)
            end_loader_workers()
        gpu_callbacks.last().save(self.folder / "run")
        self.facts = read(self.folder / "run").fits[-1]
        return self

    def finding(self, change, both=False):
        fix = framework_of(self.facts).loader_call(change) + BOTH_LOADERS * both
        return Finding("data.slow", "", "", fix, change=change)

    def general(self, *lines):
        """A finding with no `change`, of a fit that was as if on a GPU, where the optimiser is not fused."""
        self.facts.holders = self.facts.holders or Holders(optimizer="AdamW", updates_all_at_once=True)
        return Finding("loop.sync", "", "", "\n".join(lines))

    def told(self, change, both=False):
        return in_own_words(self.finding(change, both), self.facts)

    def apply(self, *findings):
        lines = rewritten([changes_for(finding, self.facts) for finding in findings])
        self.git_apply(unified_diff(lines, lambda file: Path(file).name).encode())
        return self.run(*sys.argv[1:])

    def git_apply(self, patch):
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, cwd=self.folder, check=True)

    def text(self, head=HEAD):
        return (self.folder / "train.py").read_bytes().decode().removeprefix(head)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """The program is alone in its process, as the other tests' modules would count as its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    modules = files._modules
    monkeypatch.setattr(files, "_modules", lambda: {f: s for f, s in modules().items() if f.startswith(str(tmp_path))})
    return Project(tmp_path, monkeypatch)


LAYOUTS = {
    "one-line": (
        "loader = DataLoader(data, batch_size=4)  # größe\nfit(loader)\n",
        "loader = DataLoader(data, batch_size=4, num_workers=2, persistent_workers=True)  # größe\nfit(loader)\n",
    ),
    "after-non-ascii": (
        "é = '日本'; größe = DataLoader(data, 4, num_workers=0,)\nfit(größe)\n",
        "é = '日本'; größe = DataLoader(data, 4, num_workers=2, persistent_workers=True,)\nfit(größe)\n",
    ),
    "a-line-each": (
        "loader = DataLoader(\n\tdata,\n\tnum_workers=0,  # none\n\tbatch_size=4,  # few\n)\nfit(loader)\n",
        "loader = DataLoader(\n\tdata,\n\tnum_workers=2,  # none\n\tbatch_size=4,  # few\n"
        "\tpersistent_workers=True,\n)\nfit(loader)\n",
    ),
    "no-trailing-comma": (
        "loader = DataLoader(\n    data,\n    batch_size=4  # few, (or 8)\n)\nfit(loader)\n",
        "loader = DataLoader(\n    data,\n    batch_size=4,  # few, (or 8)\n    num_workers=2,\n"
        "    persistent_workers=True,\n)\nfit(loader)\n",
    ),
    "positional": (
        "loader = DataLoader(data, 4, False, None, None, 0)\nfit(loader)\n",
        "loader = DataLoader(data, 4, False, None, None, 2, persistent_workers=True)\nfit(loader)\n",
    ),
    "unnamed-on-a-last-line-without-an-end": (
        "other = DataLoader(held_out, 4)\nfit(DataLoader(data, 4))",
        "other = DataLoader(held_out, 4)\nfit(DataLoader(data, 4, num_workers=2, persistent_workers=True))",
    ),
    "known-kwargs": (
        "more = {'shuffle': True}\nloader = DataLoader(data, **more)\nfit(loader)\n",
        "more = {'shuffle': True}\nloader = DataLoader(data, **more, num_workers=2, persistent_workers=True)\n"
        "fit(loader)\n",
    ),
    "updated-kwargs": (
        "more = dict(batch_size=4)\nif data:\n    more.update({'num_workers': 1})\nfit(DataLoader(data, **more))\n",
        "more = dict(batch_size=4)\nif data:\n    more.update({'num_workers': 2})\n"
        "fit(DataLoader(data, **more, persistent_workers=True))\n",
    ),
    "constant": (
        "class CFG:\n    workers = 0\nloader = DataLoader(data, num_workers=CFG.workers)\nfit(loader)\n",
        "class CFG:\n    workers = 2\n"
        "loader = DataLoader(data, num_workers=CFG.workers, persistent_workers=CFG.workers > 0)\nfit(loader)\n",
    ),
    "a-variable-with-another-use": (
        "n = 0\ntorch.manual_seed(n)\nfit(DataLoader(data, num_workers=n))\n",
        "n = 0\ntorch.manual_seed(n)\nfit(DataLoader(data, num_workers=2, persistent_workers=True))\n",
    ),
    "in-a-loop-over-a-dict": (
        "one = DataLoader(data)\nfor each in {'train': one}.values():\n    fit(each)\n",
        "one = DataLoader(data, num_workers=2, persistent_workers=True)\n"
        "for each in {'train': one}.values():\n    fit(each)\n",
    ),
    "rebound": (
        "loader = DataLoader(data)\nloader = DataLoader(data)\nfit(loader)\nloader = DataLoader(data)\n",
        "loader = DataLoader(data)\nloader = DataLoader(data, num_workers=2, persistent_workers=True)\nfit(loader)\n"
        "loader = DataLoader(data)\n",
    ),
    "from-a-function-that-has-returned": (
        "def make():\n    a = DataLoader(held_out)\n    b = DataLoader(data)\n    return a, b\n"
        "def main():\n    valid, train = make()\n    fit(train)\nmain()\n",
        "def make():\n    a = DataLoader(held_out)\n    b = DataLoader(data, num_workers=2, persistent_workers=True)\n"
        "    return a, b\ndef main():\n    valid, train = make()\n    fit(train)\nmain()\n",
    ),
    "an-attribute": (
        "class Job:\n    def __init__(self, n=0):\n        self.dl = DataLoader(data, num_workers=n)\n"
        "    def go(self):\n        fit(self.dl)\nJob(n=0).go()\n",
        "class Job:\n    def __init__(self, n=0):\n"
        "        self.dl = DataLoader(data, num_workers=n, persistent_workers=n > 0)\n"
        "    def go(self):\n        fit(self.dl)\nJob(n=2).go()\n",
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_edit_keeps_the_layout_and_runs(project, name):
    before, after = LAYOUTS[name]
    project.write(before).run().apply(project.finding(WORKERS))
    assert project.text() == after
    assert (project.facts.loaders["train"].num_workers, project.facts.loaders["train"].persistent_workers) == (2, True)


def test_windows_line_endings_stay(project):
    before, after = LAYOUTS["no-trailing-comma"]
    [edit] = project.write(before, ending="\r\n").run().told(WORKERS).edits
    assert edit.old == "    batch_size=4  # few, (or 8)" and "\r" not in edit.new
    assert project.apply(project.finding(WORKERS)).text("") == (HEAD + after).replace("\n", "\r\n")


UNCERTAIN = {
    "either-branch": "if len(data):\n    loader = DataLoader(data)\nelse:\n    loader = DataLoader(data, 1)\n",
    "kwargs-with-the-setting": "more = {}\nmore['num_workers'] = 0\nloader = DataLoader(data, **more)\n",
    "unknown-kwargs": "loader = DataLoader(data, **dict(num_workers=0))\n",
    "kwargs-of-a-function": "def make(**more):\n    return DataLoader(data, **more)\nloader = make()\n",
    "kwargs-from-elsewhere": "more = vars(argparse.Namespace())\nloader = DataLoader(data, **more)\n",
    "unpacked": "loader = DataLoader(*[data, 4])\n",
    "own-class": "class DataLoader(DataLoader):\n    def __init__(self, rows):\n        super().__init__(rows)\n"
    "loader = DataLoader(data)\n",
    "another-value": "loader = DataLoader(data, num_workers=0)\nloader.num_workers, loader.prefetch_factor = 1, 2\n",
    "a-library-made-it": "import copy\nspare = DataLoader(data)\nloader = copy.copy(spare)\n",
    "last-argument-in-brackets": "loader = DataLoader(data, (4))\n",
    "spawned-workers": "loader = DataLoader(data)\n",
    "a-credential": "loader = DataLoader(data)  # password=hunter2\n",
}


@pytest.mark.parametrize("name", UNCERTAIN)
def test_where_the_place_is_not_certain_the_general_fix_stays(project, name):
    project.write(UNCERTAIN[name] + "fit(loader)\n").run()
    if name == "spawned-workers":
        project.facts.loaders["train"].start_method = "spawn"
    told = project.told(WORKERS)
    assert (told.edits, told.fix) == ([], "DataLoader(..., num_workers=2, persistent_workers=True)")
    assert "hunter2" not in (project.folder / "run/run.json").read_text()


@pytest.mark.parametrize(
    "call", ["DataLoader(data, batch_sampler=[[0, 1]])", "DataLoader(data, batch_size=len(data) // 4)"]
)
def test_a_batch_size_that_is_worked_out_is_shown_and_not_edited(project, call):
    told = project.write(f"loader = {call}\nfit(loader)\n").run().told({"batch_size": 8})
    assert not told.edits and told.location.source == f"loader = {call}"


def test_a_smaller_batch_is_no_edit_where_nothing_would_accumulate(project):
    assert not project.write("loader = DataLoader(data, 4)\nfit(loader)\n").run().told({"batch_size": 2}).edits


@pytest.mark.parametrize(
    ("body", "places"),
    [
        ("train = DataLoader(data)\nvalid = DataLoader(held_out)\nfit(train, valid)\n", 2),
        ("both = {k: DataLoader(v) for k, v in dict(a=data, b=held_out).items()}\nfit(both['a'], both['b'])\n", 1),
        ("from own_module import make\ntrain, valid = make(data), make(held_out)\nfit(train, valid)\n", 1),
    ],
)
def test_both_loaders_are_changed_once(project, body, places):
    project.write(
        "from torch.utils import data\ndef make(rows):\n    return data.DataLoader(rows)\n", "", "own_module.py"
    )
    assert len(project.write(body).run().told(WORKERS, both=True).edits) == places
    project.apply(project.finding(WORKERS, both=True))
    assert [loader.num_workers for loader in project.facts.loaders.values()] == [2, 2]


@pytest.mark.parametrize(
    "body",
    [
        "train = DataLoader(data)\nvalid = DataLoader(held_out, num_workers=1)\n",
        "def make(rows, n):\n    return DataLoader(rows, num_workers=n)\n"
        "train, valid = make(data, 0), make(held_out, 1)\n",
    ],
)
def test_a_loader_without_workers_is_not_told_to_keep_them(project, body):
    project.write(body + "fit(train, valid)\n").run().apply(project.finding({"persistent_workers": True}, both=True))
    assert [loader.persistent_workers for loader in project.facts.loaders.values()] == [False, True]


def test_two_findings_change_one_call_and_a_second_round_goes_on_top(project):
    project.write("loader = DataLoader(data, batch_size=2)\nfit(loader)\n").run()
    project.apply(*map(project.finding, ({"num_workers": 1}, {"batch_size": 4}, {"pin_memory": True})))
    project.apply(project.finding(WORKERS))
    call = "DataLoader(data, batch_size=4, num_workers=2, pin_memory=True, persistent_workers=True)"
    assert project.text() == f"loader = {call}\nfit(loader)\n"


FLAGS = """
    def make(rows, count):
        return DataLoader(rows, num_workers=count)
    def main():
        parser = argparse.ArgumentParser()
        parser.add_argument("-j", "--jobs", type=int, default=0)
        parser.add_argument("--batch-size", type=int, default=1)
        parser.add_argument("--amp", action="store_true")
        parser.add_argument("--save-memory", dest="use_checkpoints", action="store_true")
        parser.add_argument("--hub-token")
        args = parser.parse_args()
        model.set_grad_checkpointing = lambda enable: None
        print(args.amp, args.batch_size)
        if args.use_checkpoints:
            model.set_grad_checkpointing(enable=True)
        loader = make(data, args.jobs)
        fit(loader)
    main()
"""


def test_a_value_from_a_flag_names_the_flag(project):
    project.write(FLAGS).run("--save-memory", "--hub-token", "letmein")
    assert project.told({"num_workers": 2}).fix == "Run it with --jobs 2"
    assert project.told({"precision": "bf16-mixed"}).fix == "Run it with --amp"
    recompute = project.told({"gradient_checkpointing": False})
    assert recompute.fix == "Run it without --save-memory" and "enable=True" in recompute.location.source
    assert "Run it" not in project.told({"batch_size": 4}).fix  # the loader does not use that flag
    assert "letmein" not in (project.folder / "run/run.json").read_text()
    assert project.apply(project.finding(WORKERS)).facts.loaders["train"].num_workers == 0  # it runs without the flag
    assert project.run("--jobs", "2").facts.loaders["train"].persistent_workers


def test_a_flag_that_is_on_or_was_changed_is_not_named(project):
    project.write(FLAGS.replace("loader = make", "args.jobs += 1; loader = make")).run("--amp")
    changes = ({"num_workers": 2}, {"precision": "16-mixed"}, {"gradient_checkpointing": False})
    assert not [change for change in changes if "Run it" in project.told(change).fix]


def test_a_flag_that_nothing_reads_is_not_named(project):
    project.write(FLAGS.replace("print(args.amp,", "print(")).run()
    assert "Run it" not in project.told({"precision": "16-mixed"}).fix


LIBRARY = """
def train(workers=0, batch=4):
    fit(DataLoader(data, batch, num_workers=workers))
"""


def with_a_library(project, body):
    (library := project.folder / "site-packages").mkdir()
    (library / "engine.py").write_text(HEAD + LIBRARY)
    return project.write(f"import runpy, sys\ntrain = runpy.run_path('{library}/engine.py')['train']\n{body}\n", "")


def test_a_setting_that_is_given_to_a_library_is_edited_there(project):
    with_a_library(project, "train(workers=0, batch=4)").run()
    project.apply(*map(project.finding, ({"num_workers": 1}, {"batch_size": 8})))
    assert project.text().endswith("train(workers=1, batch=8)\n") and project.facts.loaders["train"].num_workers == 1


@pytest.mark.parametrize(
    ("typed", "advised"),
    [
        ("workers=0", "workers=2"),
        ("+data.num_workers=0", "+data.num_workers=2"),
        ("--num-workers 0", "--num-workers 2"),
        ("--data.workers=0", "--data.workers=2"),
        ("workers=3", None),
        ("train.workers=0 valid.workers=0", None),
        ("coworkers=0", None),
    ],
)
def test_a_typed_flag_is_named_if_it_has_the_loaders_value(project, typed, advised):
    fix = with_a_library(project, "train()").run(*typed.split()).told({"num_workers": 2}).fix
    assert fix == f"Run it with {advised}" if advised else "Run it" not in fix


def test_keywords_are_added_to_a_call_that_has_none():
    end = Span("train.py", 1, "", "arguments = TrainingArguments(", "", ")\n")
    facts = Fit(source="transformers", loaders={"train": Loader(0, 8, start_method="fork")})
    facts.program = Program(calls=[Call("trainer", "TrainingArguments", end, ["train"], end=end)])
    [edit] = in_own_words(Finding("", "", "", "", change=WORKERS), facts).edits
    assert edit.new == "arguments = TrainingArguments(dataloader_num_workers=2, dataloader_persistent_workers=True)"


def test_every_switch_of_checkpointing_is_turned_off(project):
    project.write("""
        def switch(on):
            return lambda *_, **__: setattr(model, "on", on)
        model.gradient_checkpointing_enable, model.gradient_checkpointing_disable = switch(True), switch(False)
        from own_module import prepare_model_for_kbit_training
        prepare_model_for_kbit_training(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})  # as in the recipe
        fit(DataLoader(data))
    """)
    library = "def prepare_model_for_kbit_training(model, use_gradient_checkpointing=True):\n    pass\n"
    project.write(library, "", "own_module.py").run()
    off = {"gradient_checkpointing": False}
    assert [edit.new for edit in project.told(off).edits] == [
        "prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)",
        "model.gradient_checkpointing_disable()  # as in the recipe",
    ]
    assert project.names["model"].on and not project.apply(project.finding(off)).names["model"].on


def fusing(project):
    return project.general(framework_of(project.facts).fused_optimizer)


def test_the_optimiser_is_fused(project):
    project.write("optimizer = torch.optim.AdamW(model.parameters(), 0.1)  # as ever\nfit(DataLoader(data))\n").run()
    assert "in the optimiser" not in in_own_words(fusing(project), project.facts).fix
    assert project.apply(fusing(project)).names["optimizer"].defaults["fused"]
    assert "0.1, fused=True)  # as ever" in project.text()


@pytest.mark.parametrize(
    "made",
    [
        "torch.optim.AdamW(model.parameters(), foreach=True)",
        "torch.optim.AdamW(model.parameters(), **vars(argparse.Namespace(fused=None)))",
        "(AdamW := lambda weights: None, AdamW(model.parameters()))",
        "torch.optim.RMSprop(model.parameters())",
    ],
)
def test_an_optimiser_that_may_refuse_it_is_not_fused(project, made):
    project.write(f"optimizer = {made}\nfit(DataLoader(data))\n").run()
    assert in_own_words(fusing(project), project.facts).fix == "fused=True in the optimiser"


def test_complex_weights_cannot_be_fused():
    assert not Holders(optimizer="Adam", updates_all_at_once=True, has_complex_weights=True).can_be_fused


@pytest.mark.skipif(sys.version_info < (3, 11), reason="a frame has no class before 3.11")
def test_a_librarys_transform_is_placed_at_the_line_that_made_it(project):
    project.write("""
        from torchvision import datasets, transforms as T
        steps = T.Compose([
            T.ToTensor(),
            T.GaussianBlur(51),
        ])
        photos = datasets.FakeData(32, (3, 128, 128), transform=steps)
        with diag:
            for x, y in diag.track(DataLoader(photos), model=model):
                model(x[0, 0, 0, :2]).sum().backward()
    """).run()
    in_the_loader = [(site, site.seconds) for site in project.facts.sites if site.phase == "fetch"]
    unplaced = [(replace(site, file=None, callers=[]), seconds) for site, seconds in in_the_loader]
    place = culprits(SimpleNamespace(facts=project.facts), unplaced, "loader")[0].location
    assert place.source == "T.GaussianBlur(51)," and place.library.endswith("GaussianBlur.forward")


LIGHTNING = """
    import lightning as L
    class Rows(L.LightningDataModule):
        def __init__(self, size):
            super().__init__()
            self.size = size
        def train_dataloader(self):
            return DataLoader(data, batch_size=self.size)
        def test_dataloader(self):
            return DataLoader(held_out, batch_size=self.size)
    class Net(L.LightningModule):
        def training_step(self, batch):
            return self.net(batch[0]).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)
    net, diag = Net(), GPUDiag(verbose=False)
    net.net = model
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = L.Trainer(max_epochs=1, accelerator="cpu", callbacks=[diag], **quiet)
    trainer.fit(net, Rows(4))
"""


@needs("lightning")
def test_lightning(project):
    project.write(LIGHTNING).run()
    project.apply(*map(project.finding, ({"precision": "bf16-mixed"}, {"batch_size": 2}, {"num_workers": 1})))
    trainer, loader = project.names["trainer"], project.facts.loaders["train"]
    assert (trainer.precision, trainer.accumulate_grad_batches) == ("bf16-mixed", 2)
    assert (loader.batch_size, loader.num_workers) == (2, 1) and "Rows(2)" in project.text()


@needs("lightning")
@pytest.mark.parametrize("clipping", ["", "gradient_clip_val=1, "])
def test_lightning_fuses_only_without_clipping(project, clipping):
    project.write(LIGHTNING.replace("SGD", "Adam").replace("max_epochs", f"{clipping}max_epochs")).run()
    assert bool(in_own_words(fusing(project), project.facts).edits) != bool(clipping)


@needs("lightning")
@pytest.mark.parametrize("is_run_by_it", [True, False])
def test_lightning_clis_flags_are_named(project, is_run_by_it):
    made = """\
    from lightning.pytorch.cli import LightningCLI
    class Rows(L.LightningDataModule):
        def __init__(self, batch_size: int = 4, workers: int = 0):
            super().__init__()
            self.save_hyperparameters()
        def train_dataloader(self):
            return DataLoader(data, batch_size=self.hparams.batch_size, num_workers=self.hparams.workers)
    Net.net = model
    Net.configure_optimizers = lambda self: torch.optim.SGD(model.parameters(), 0.1)
    quiet = dict(logger=False, enable_checkpointing=False, accelerator="cpu", max_epochs=1, callbacks=[diag])
    cli = LightningCLI(Net, Rows, trainer_defaults=quiet, save_config_callback=None, run=%s)
"""
    after = "" if is_run_by_it else "    cli.trainer.fit(cli.model, cli.datamodule)\n"
    command = ["fit"] * is_run_by_it
    project.write(LIGHTNING.partition("    net, diag")[0] + made % is_run_by_it + after).run(*command)
    fixes = [project.told(one).fix for one in ({"precision": "bf16-mixed"}, {"batch_size": 2}, {"num_workers": 1})]
    project.run(*command, *(word for fix in fixes for word in fix.removeprefix("Run it with ").split()))
    trainer, loader = project.names["cli"].trainer, project.facts.loaders["train"]
    assert (trainer.precision, trainer.accumulate_grad_batches) == ("bf16-mixed", 2)
    assert (loader.batch_size, loader.num_workers) == (2, 1)


@needs("fastai")
@pytest.mark.parametrize("maker", ["Learner", "own_learner"])
def test_fastais_norms_are_frozen_in_its_own_call(project, maker):
    project.write(f"""
        from fastai.basics import DataLoaders, Learner
        own_learner = lambda dls, net, loss_func: globals()["Learner"](dls, net, loss_func)
        dls = DataLoaders.from_dsets(data, held_out, bs=4, num_workers=0).cpu()
        learn = {maker}(dls, model, loss_func=lambda out, y: out.sum())
        learn.fit(1, cbs=diag)
    """).run()
    finding = project.general(framework_of(project.facts).freeze_norms, "Check the accuracy")
    if maker == "Learner":
        assert in_own_words(finding, project.facts).fix.endswith("out.sum(), train_bn=False)\nCheck the accuracy")
        assert not project.apply(finding).names["learn"].train_bn
    else:
        assert in_own_words(finding, project.facts).fix == finding.fix


@needs("fastai")
@pytest.mark.parametrize(
    "loaders",
    [
        "Datasets(range(16), [[row], [row]], splits=[range(8), range(8, 16)]).dataloaders(4, num_workers=0)",
        "DataLoaders(TfmdDL(data, bs=4, num_workers=0), TfmdDL(held_out, bs=4, num_workers=0))",
        "DataLoaders.from_dsets(data, held_out, bs=4, num_workers=0)",
    ],
)
def test_fastai(project, loaders):
    project.write(f"""
        from fastai.basics import Datasets, DataLoaders, Learner, TfmdDL
        import fastai.callback.fp16
        def row(index):
            return torch.rand(2)
        dls = {loaders}
        learn = Learner(dls.cpu(), model, loss_func=lambda out, y: out.sum())
        learn.fit(1, cbs=diag)
    """).run()
    [edit] = project.told({"precision": "bf16-mixed"}).edits
    assert edit.new == "learn = Learner(dls.cpu(), model, loss_func=lambda out, y: out.sum()).to_bf16()"
    project.apply(*map(project.finding, ({"num_workers": 1}, {"batch_size": 8})))
    assert [(one.num_workers, one.batch_size) for one in project.facts.loaders.values()] == [(1, 8), (1, 8)]


TEXTS = """
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import HfArgumentParser, PreTrainedTokenizerFast, Trainer, TrainingArguments
    from hugging_face import bert
    words = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1}, "a"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer, model = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]"), bert()
    class Texts(torch.utils.data.Dataset):
        def __len__(self):
            return 16
        def __getitem__(self, index):
            tokens = tokenizer("a " * (1 + index % 3), padding="max_length", max_length=32, return_tensors="pt")
            return {"labels": index % 2, **{name: row[0] for name, row in tokens.items()}}
"""
TRAINER = """
    arguments = TrainingArguments(
        "out", use_cpu=True, num_train_epochs=1, save_strategy="no", report_to=[], disable_tqdm=True,
        hub_token="letmein",
        gradient_checkpointing=True,
        seed=1
    )
    trainer = Trainer(model, arguments, train_dataset=Texts(), callbacks=[diag])
    trainer.train()
    loader = trainer.get_train_dataloader()
"""
TEXT_LOOP = """
    loader = DataLoader(Texts(), batch_size=4)
    with diag:
        for batch in diag.track(loader, model=model):
            model(**batch).loss.backward()
"""


def padding_finding(project):
    return Finding("data.padding", "", "", framework_of(project.facts).dynamic_padding)


@needs("transformers")
def test_a_trainers_arguments(project):
    project.write(TEXTS + TRAINER).run()
    assert project.told({"gradient_checkpointing": False}).location.source == "gradient_checkpointing=True,"
    changes = ({"gradient_checkpointing": False}, {"precision": "bf16-mixed"}, {"num_workers": 1}, {"batch_size": 4})
    arguments = project.apply(*map(project.finding, changes)).names["arguments"]
    assert arguments.bf16 and not arguments.gradient_checkpointing and project.facts.loaders["train"].num_workers == 1
    assert (arguments.per_device_train_batch_size, arguments.gradient_accumulation_steps) == (4, 2)
    assert "letmein" not in (project.folder / "run/run.json").read_text()


@needs("transformers")
def test_a_trainers_waits_are_ended_and_its_optimiser_is_fused(project):
    project.write(TEXTS + TRAINER.replace("seed=1", 'optim="adamw_torch"')).run()
    waits = project.general("Turn it off", NO_NAN_FILTER, "So also:", framework_of(project.facts).unblocked_copy)
    assert in_own_words(waits, project.facts).fix.startswith("Turn it off\nSo also:\ntrain.py:")
    trainer = project.apply(waits, fusing(project)).names["trainer"]
    assert not trainer.args.logging_nan_inf_filter and trainer.accelerator.non_blocking
    assert trainer.optimizer.defaults["fused"]


@needs("transformers")
def test_an_accelerator_config_of_the_users_is_kept(project):
    project.write(TEXTS + TRAINER.replace("seed=1", 'accelerator_config={"even_batches": True}')).run()
    unblocked = framework_of(project.facts).unblocked_copy
    told = in_own_words(project.general(NO_NAN_FILTER, unblocked), project.facts)
    assert told.fix.endswith(f"logging_nan_inf_filter=False,\n{unblocked}")


@needs("transformers")
@pytest.mark.parametrize("method", HUGGING_FACE_PARSERS)
def test_a_trainer_that_takes_its_settings_from_flags(project, method):
    parsed = f"""parser = HfArgumentParser(TrainingArguments)
    parser.parse_args_and_config = parser.parse_args_into_dataclasses  # as in TRL's
    arguments, = parser.{method}()
    trainer ="""
    flags = ["--output_dir=out", "--use_cpu", "--max_steps=2", "--save_strategy=no", "--report_to=none"]
    project.write(TEXTS + re.sub(r"(?s)arguments = .*trainer =", parsed, TRAINER)).run(*flags)
    advised = project.told(WORKERS).fix.removeprefix("Run it with ").split()
    assert project.run(*flags, *advised, "--bf16").facts.loaders["train"].persistent_workers
    assert project.told({"precision": "16-mixed"}).fix == "Run it with --fp16 True --bf16 False"


@needs("transformers")
@pytest.mark.parametrize("training", [TRAINER, TEXT_LOOP], ids=["trainer", "loop"])
def test_padding_goes_only_together_with_a_collator(project, training):
    project.write(TEXTS + training).run()
    told = in_own_words(padding_finding(project), project.facts)
    assert 'In place of padding="max_length", let DataCollatorWithPadding' in told.fix
    assert "max_length=32" in told.location.source
    batch = next(iter(project.apply(padding_finding(project)).names["loader"]))
    assert batch["input_ids"].shape[1] == 3


@needs("transformers")
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("with diag:", "later = DataLoader(Texts(), batch_size=2)\n    with diag:"),
        ("batch_size=4)", "batch_size=4, collate_fn=torch.utils.data.default_collate)"),
        ('{"labels": index % 2,', '{"position_ids": torch.arange(32), "labels": 0,'),
        (
            "def __getitem__(self, index):",
            "def __getitem__(self, at): return self.row(at)\n        def row(self, index):",
        ),
    ],
    ids=["another-loader", "own-collator", "another-sequence", "not-known-to-be-one-by-one"],
)
def test_padding_that_something_may_rely_on_is_quoted_and_not_edited(project, old, new):
    project.write((TEXTS + TEXT_LOOP).replace(old, new)).run()
    told = in_own_words(padding_finding(project), project.facts)
    assert not told.edits and 'without padding="max_length"' in told.fix and "DataCollatorWithPadding" in told.fix
    assert "max_length=32" in told.location.source


def slow_run(project):
    """The program's own source, in a fit that waits for its data."""
    return steady_run(data_ms=30, loader=project.facts.loaders["train"], program=project.facts.program)


@pytest.mark.parametrize("write", [write_folder, write_csv])
def test_a_saved_run_gives_the_same_edit_and_its_patch(project, write, capsysbinary):
    subprocess.run(["git", "init", "-q"], check=True)
    project.folder = project.folder / "a sub folder"  # git takes the paths of its own diffs from the top
    project.folder.mkdir()
    project._monkeypatch.chdir(project.folder)
    run = slow_run(project.write("loader = DataLoader(data, 4)\nfit(loader)\n").run())
    [found] = report_on(run).findings
    call = f"loader = DataLoader(data, 4, num_workers={found.change['num_workers']})"
    assert found.fix.startswith(f"train.py:12  - loader = DataLoader(data, 4)\n             + {call}\n")
    write(run, path := project.folder / ("slow.csv" if write is write_csv else "slow"))
    assert gpu_callbacks.load(path).report.to_dict()["findings"][0]["edits"] == [vars(found.edits[0])]
    capsysbinary.readouterr()
    assert main(["report", str(path), "--patch"]) == 0
    project.git_apply(capsysbinary.readouterr().out)
    assert project.text() == f"{call}\nfit(loader)\n"


@pytest.mark.parametrize(
    ("body", "said"),
    [
        (FLAGS, "Run it with --jobs"),
        ("loader = DataLoader(data)\ntoken = 'letmein'\nfit(loader)\n", "may hold a credential"),
        ("fit(DataLoader(*[data]))\n", "no certain edit"),
    ],
)
def test_an_empty_patch_says_why(project, body, said, capsys):
    write_folder(slow_run(project.write(body).run()), project.folder / "slow")
    capsys.readouterr()
    assert main(["report", "slow", "--patch"]) == 1
    printed = capsys.readouterr()
    assert printed.out == "" and said in printed.err


def test_a_shared_page_has_the_edit_without_the_users_name(project):
    body = 'loader = DataLoader(data if "/home/alice/pets/x" else "alice", 4)\nfit(loader)\n'
    page = write_page(slow_run(project.write(body).run()), project.folder / "page.html").read_text()
    assert "alice" not in re.sub(r'base64,[^"]+', "", page) and ", 4, num_workers=" in page
    assert str(project.folder) not in page


def test_a_librarys_line_has_its_package_and_the_users_line_and_no_edit(project):
    library = project.folder / "site-packages/own_library"
    library.mkdir(parents=True)
    (library / "engine.py").write_text(HEAD + "def train():\n    loader = DataLoader(data)\n    fit(loader)\n")
    script = "import runpy\nengine = runpy.run_path('site-packages/own_library/engine.py')\nengine['train']()\n"
    project.write(script.replace("site-packages", str(library.parent)), "").run()
    place = gpu_callbacks.model.report.Location(str(library / "engine.py"), 9, "fit")
    told = in_own_words(replace(project.finding(WORKERS), location=place), project.facts)
    assert not told.edits and str(told.location) == "own_library/engine.py:9 in fit"
    assert "your train.py:3 in <module> calls" in told.detail


def test_a_notebook_shows_the_line_of_the_cell_that_ran_last(forked):
    cells = [HEAD, "dl = DataLoader(data, 4)", "dl = DataLoader(data, 4)  # again", "fit(dl)"]

    def job():
        from IPython.core.interactiveshell import InteractiveShell

        for cell in cells:
            InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
        gpu_callbacks.last().save("run")

    forked(job)
    told = in_own_words(Finding("", "", "", "", change={"num_workers": 2}), read(forked.folder / "run").fits[0])
    assert "Cell In[3]:1  - dl = DataLoader(data, 4)  # again" in told.fix


def test_what_the_program_lacks_is_not_advised():
    sites = [Site(activity="launch", seconds=4)]
    with_one, without = (report_of(gpu_ms=1, host_ms=20, sites=sites, loader=Loader(count, 32)) for count in (0, None))
    assert "DataLoader(" in str(with_one) and "tune(step, loader" in str(with_one)
    assert "batch_size=" in str(without) and "DataLoader" not in str(without) and "tune(" not in str(without)
    in_a_library = [replace(sites[0], file="/env/site-packages/yolo/trainer.py", line=3, function="train")]
    of_a_library = str(report_of(gpu_ms=1, host_ms=20, sites=in_a_library))
    assert "tune(" not in of_a_library and "DataLoader" not in of_a_library and "batch_size=" in of_a_library


@pytest.mark.parametrize(
    ("fix", "code"),
    [
        ("Nothing is broken", None),
        ("Add it up:\ntotal = total + loss.detach()", None),
        ("Make a constant:\nimport torch\npath = torch.zeros(1)", None),
        ("Use this:\ndef mean(rows):\n    return torch.stack(rows).mean()", None),
        ("Use this:\ndef mean(rows):\n    return sum(rows)\nOn each batch", "def mean(rows):\n    return sum(rows)"),
    ],
)
def test_code_is_only_what_needs_no_name_and_rebinds_none(fix, code):
    assert in_own_words(Finding("", "", "", fix), Fit()).code == code


def test_the_photos_folder_and_size_are_the_programs_own(project):
    from PIL import Image

    for name in ("cats", "dogs"):
        (project.folder / "data/pets" / name).mkdir(parents=True)
        Image.new("RGB", (800, 600)).save(project.folder / f"data/pets/{name}/0.jpg")
    project.write("""
        from pathlib import Path
        from torchvision import datasets, transforms as T
        root, side = Path("data"), 2
        path = root / "pets"
        fit(DataLoader(datasets.ImageFolder(path, T.Compose([T.Resize((side, side)), T.ToTensor()]))))
    """).run()
    cure, code = shrinking(project.facts.loaders["train"], project.facts)
    assert "your T.Resize((side, side))" in cure and code.endswith("make_small_copies('data/pets', 'pets-small', 3)")
