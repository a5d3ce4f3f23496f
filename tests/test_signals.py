"""Under `gpudiag run` and `watch`, a program gets its signals and ends as it would alone, and the report is made."""

import os
import re
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest
from conftest import JOB_TIMEOUT_S, child_environment
from helpers import GPUDIAG

import gpu_callbacks
from gpu_callbacks.cli.program import relay as relay_module
from gpu_callbacks.cli.program.relay import SAME_ROUND_S
from gpu_callbacks.live.launch import has_ended

STARTS = {"run": (*GPUDIAG, "run", "--out", "run"), "watch": (*GPUDIAG, "watch", "--out", "run", "--", sys.executable)}
either_command = pytest.mark.parametrize("command", STARTS)
AS_ON_WINDOWS = "from gpu_callbacks.cli.program import start; start.IS_POSIX = False; import runpy; runpy.run_module('gpu_callbacks', run_name='__main__')"  # noqa: E501
WAITS = "import os, sys; print(os.getpid(), flush=True); sys.stdin.read()"
# Signals are passed on in order, so once SIGUSR2 has come, any second SIGTERM has come before it.
COUNTS_ITS_SIGTERMS = """
import os, signal, time
calls, last = [], []
signal.signal(signal.SIGTERM, lambda *_: calls.append(print("saving", flush=True)))
signal.signal(signal.SIGUSR2, lambda *_: last.append(1))
print(os.getpid(), flush=True)
while not last:
    time.sleep(0.01)
print(len(calls), "calls")
"""


class Job:
    """A command in a session of its own. Its processes are those that work in the test's folder."""

    def __init__(self, folder, words):
        self.folder, self.temporary = folder, folder / "tmp"
        self.temporary.mkdir()
        with open(folder / "told.txt", "w") as told:  # a pipe would make the test wait for every side process
            self.process = subprocess.Popen(
                words,
                cwd=folder,
                env=child_environment(TMPDIR=self.temporary),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=told,
                text=True,
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
            )

    @property
    def told(self):
        return (self.folder / "told.txt").read_text()

    def processes(self):
        """In the order in which they were started."""
        return [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == str(self.folder)]

    def program(self):
        program = psutil.Process(int(self.process.stdout.readline()))
        if "watch" in self.process.args:
            until(lambda: len(program.parent().children()) == 2)  # the relay starts just after the program
        return program

    def wait_for_all(self):
        code = self.process.wait(JOB_TIMEOUT_S)
        until(lambda: not self.processes())
        assert not list(self.temporary.iterdir())
        return code


def until(holds):
    deadline = time.monotonic() + JOB_TIMEOUT_S
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start_job(code, *words):
        (tmp_path / "main.py").write_text(code)
        jobs.append(Job(tmp_path, words))
        return jobs[-1]

    yield start_job
    for job in jobs:
        for process in job.processes():
            with suppress(psutil.Error):
                process.kill()
        job.process.communicate()


def each_process(job, order=list):
    for process in order(job.processes()):
        process.terminate()


def each_process_last_first(job):
    each_process(job, reversed)


def the_group(job):
    os.killpg(job.process.pid, signal.SIGTERM)


def only_gpudiag(job):
    job.process.terminate()


def assert_one_call(job, send):
    send(job)
    assert job.process.stdout.readline() == "saving\n"
    job.process.send_signal(signal.SIGUSR2)
    assert job.process.stdout.readline() == "1 calls\n"
    assert job.wait_for_all() == 0 and "GPUDiag" in job.told


@either_command
@pytest.mark.parametrize("send", [each_process, each_process_last_first, the_group, only_gpudiag])
def test_the_programs_handler_runs_once(command, send, start):
    job = start(COUNTS_ITS_SIGTERMS, *STARTS[command], "main.py")
    job.program()
    assert_one_call(job, send)


@pytest.mark.parametrize(("leave", "send"), [("setpgrp", the_group), ("setsid", the_group), ("setsid", each_process)])
def test_also_in_a_program_that_leaves_the_process_group(leave, send, start):
    job = start(f"import os; os.{leave}()" + COUNTS_ITS_SIGTERMS, *STARTS["watch"], "main.py")
    job.program()
    children = psutil.Process(job.process.pid).children()
    until(lambda: all(os.getpgid(child.pid) != job.process.pid for child in children))
    assert_one_call(job, send)


def has_pending_signals(process):
    return int(re.search(r"ShdPnd:\s*(\w+)", Path(f"/proc/{process.pid}/status").read_text())[1], 16) != 0


def test_a_relay_that_is_slow_to_start_does_not_repeat_a_signal():
    """Its own SIGTERM and the line about it are both waiting when it starts, and the line is old."""
    blocked = partial(signal.pthread_sigmask, signal.SIG_BLOCK, relay_module.SIGNALS)
    with subprocess.Popen([sys.executable, "-c", COUNTS_ITS_SIGTERMS], stdout=subprocess.PIPE, text=True) as program:
        subprocess.run(
            [sys.executable, relay_module.__file__, program.stdout.readline().strip()],
            input="".join(
                f"{number:d} {time.monotonic() - SAME_ROUND_S}\n" for number in (signal.SIGTERM, signal.SIGUSR2)
            ),
            text=True,
            preexec_fn=lambda: (blocked(), signal.raise_signal(signal.SIGTERM)),
        )
        assert program.stdout.read() == "0 calls\n"


def test_a_signal_that_the_relay_got_long_ago_does_not_hold_back_a_later_one(start):
    job = start(COUNTS_ITS_SIGTERMS, *STARTS["watch"], "main.py")
    program = job.program()
    [relay] = [child for child in psutil.Process(job.process.pid).children() if child != program]
    relay.terminate()
    until(lambda: not has_pending_signals(relay) and relay.status() == psutil.STATUS_SLEEPING)
    time.sleep(2 * SAME_ROUND_S)
    assert_one_call(job, only_gpudiag)


def test_a_script_takes_over_the_process_and_has_no_child_of_ours(start):
    job = start(WAITS, *STARTS["run"], "main.py")
    program = job.program()
    assert (program.pid, program.children()) == (job.process.pid, [])


@either_command
def test_ctrl_c_ends_a_shells_loop(command, start):
    job = start(WAITS, "bash", "-c", f"for lr in 1 2; do {shlex.join(STARTS[command])} main.py; done")
    job.program()
    os.killpg(job.process.pid, signal.SIGINT)
    assert job.process.stdout.readline() == ""
    assert job.wait_for_all() == -signal.SIGINT and "GPUDiag" in job.told


@either_command
def test_a_segfault_ends_the_command_as_it_would_end_python(command, start):
    code = "import ctypes, resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)"
    job = start(code, *STARTS[command], "main.py")
    assert job.wait_for_all() == -signal.SIGSEGV
    assert str(gpu_callbacks.load(job.folder / "run").report) in job.told


@either_command
@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_killing_gpudiag_ends_the_program_and_the_report_survives(command, kill, start):
    job = start(WAITS, *STARTS[command], "main.py")
    program = job.program()
    kill(job.process.pid, signal.SIGKILL)
    assert job.wait_for_all() == -signal.SIGKILL and has_ended(program)
    assert str(gpu_callbacks.load(job.folder / "run").report) in job.told


@pytest.mark.parametrize(
    "words",
    [
        (*STARTS["run"], "--html", "run.html", "main.py"),
        (*STARTS["run"], "--html", "run.html", "--", "sh", "-c", "exit 1"),
        (sys.executable, "-c", AS_ON_WINDOWS, "run", "--out", "run", "--html", "run.html", "main.py"),
        (*GPUDIAG, "watch", "--out", "run", "--", "sh", "-c", "exit 1"),
    ],
    ids=["script", "shell", "without exec or fork", "watch"],
)
def test_all_is_complete_and_nothing_is_left_when_the_command_returns(words, start):
    job = start("raise KeyError", *words)
    assert job.process.wait() == 1
    told, left, files = job.told, job.processes(), sorted(os.listdir(job.folder))
    report = gpu_callbacks.load(job.folder / "run").report
    assert str(report) in told and report.ended_by == "exit status 1"
    assert ("run.html" in files, left, os.listdir(job.temporary)) == ("--html" in words, [], [])


def test_a_signal_that_the_shell_ignores_stays_ignored(start):
    code = "import signal; print(signal.getsignal(signal.SIGHUP) == signal.SIG_IGN)"
    job = start(code, "bash", "-c", f"trap '' HUP; {shlex.join(STARTS['watch'])} main.py")
    assert job.process.stdout.readline() == "True\n"


def test_the_reporter_holds_neither_the_programs_input_nor_its_output_and_loads_no_torch(start):
    job = start(WAITS, *STARTS["run"], "main.py")
    program = job.program()
    [reporter] = [one for one in job.processes() if one != program]

    def open_files(process):
        return {os.readlink(f"/proc/{process.pid}/fd/{number}") for number in (0, 1)}

    assert not open_files(reporter) & open_files(program)
    assert not [part.path for part in reporter.memory_maps() if "libtorch" in part.path]
