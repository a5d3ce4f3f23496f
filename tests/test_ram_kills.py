"""What `gpudiag run` says of a program that is killed. The kernel's count of kills is a file of the test's own."""

import os
import signal
import subprocess
import sys

import pytest
from conftest import ROOT
from helpers import GPUDIAG
from test_run import RUN, TRAINING, write

from gpu_callbacks.record.host import kills, resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts these kills")
OWN_COUNTER = """
from pathlib import Path
from gpu_callbacks.record.host import resources
resources.CGROUP = Path.cwd()
"""
KILLING = """
import os, time

def count_a_kill():
    with open("next", "w") as file:
        file.write("oom 4\\noom_kill 4\\n")
    os.replace("next", "memory.events")

def die(*_):
    os.kill(os.getpid(), 9)
"""
WORKER_DIES = """
def load(self, index):
    while index == 20:
        if os.path.exists("ready"):
            FOR_RAM and count_a_kill(), die()
        time.sleep(0.05)
    return torch.rand(4)

Data.__getitem__, net = load, torch.nn.Linear(4, 1)
for step, x in enumerate(torch.utils.data.DataLoader(Data(), 4, num_workers=1)):
    net(x).sum().backward()
    if step == 4:
        open("ready", "w").close(), time.sleep(100)
"""
CERTAIN = "the kernel killed the program because RAM ran out"


@pytest.fixture
def told(shell, tmp_path):
    def run(code, *command, start=(*RUN, "--on-cpu", "ignore")):
        write(tmp_path, "site/sitecustomize.py", OWN_COUNTER)
        write(tmp_path, "memory.events", "oom 3\noom_kill 3\n")
        write(tmp_path, "main.py", KILLING + code)
        paths = os.pathsep.join([str(tmp_path / "site"), str(ROOT)])
        return shell(*start, *command or ["main.py"], PYTHONPATH=paths).stderr

    return run


@pytest.mark.parametrize("command", [(), ("--", "env", sys.executable, "main.py")], ids=["script", "command"])
def test_a_kill_for_ram_is_named_and_a_plain_kill_is_not(command, told):
    assert CERTAIN in told("count_a_kill(), die()", *command)
    assert "RAM ran out" not in told("die()", *command)


def test_a_watched_command_too(told):
    assert CERTAIN in told("count_a_kill(), die()", "--", sys.executable, "main.py", start=(*GPUDIAG, "watch"))


@pytest.mark.parametrize("ending", ["time.sleep(5), die()", "pass", "raise ValueError"])
def test_another_process_that_is_killed_is_not_blamed_on_the_program(ending, told):
    assert "RAM ran out" not in told(f"count_a_kill()\n{ending}")


@pytest.mark.parametrize("for_ram", [True, False])
def test_a_killed_worker(for_ram, told):
    said = told(f"{TRAINING}\nFOR_RAM = {for_ram}\n{WORKER_DIES}")
    assert "DataLoader worker (pid" in said and CERTAIN not in said
    assert ("a loader worker was probably killed because RAM ran out" in said) == for_ram


def test_a_training_process_that_is_killed_under_a_launcher(told):
    code = f"{TRAINING}\ntrain(1)\nwhile not os.path.exists('run/run.json'): time.sleep(0.1)\ncount_a_kill(), die()"
    said = told(code, "--out", "run", "--", "sh", "-c", f"{sys.executable} main.py; exit 1")
    assert "a training process was probably killed because RAM ran out" in said


@pytest.mark.parametrize("file", ["job/memory.events", "memory.events", "memory/job/memory.oom_control", "vmstat"])
def test_the_nearest_count_is_read(file, tmp_path, monkeypatch):
    for name, path in (("CGROUP", ""), ("OWN_CGROUPS", "own"), ("VMSTAT", "vmstat")):
        monkeypatch.setattr(resources, name, tmp_path / path)
    assert resources.kills_for_ram() is None
    (tmp_path / "memory").mkdir()
    write(tmp_path, "own", "4:memory:/job\n0::/job")
    write(tmp_path, "vmstat", "oom_kill 70")
    write(tmp_path, file, "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n")
    assert resources.kills_for_ram() == 2


def test_a_program_that_is_still_dying_was_not_spared(monkeypatch):
    counts = iter([0, 1, 1])
    monkeypatch.setattr(kills, "kills_for_ram", lambda: next(counts))
    watch = kills.Kills()
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as program:
        os.kill(program.pid, signal.SIGKILL)
        watch.look(program.pid), watch.look(program.pid)
    assert watch.is_recent and not watch.spared_the_program
