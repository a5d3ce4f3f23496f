import socket
import subprocess
import sys

import pytest
from conftest import TESTS, child_environment
from fits import needs
from helpers import problems, unchecked

import gpu_callbacks

SCRIPT = TESTS / "distributed_fit.py"
TORCHRUN = (
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
)


def assert_rank_one_is_blamed(folder, output, cause, function):
    run = gpu_callbacks.load(folder / "run")
    straggler = run.report.findings[0]
    assert problems(run.report) == ["ranks.straggler"]
    assert (straggler.evidence["rank"], straggler.evidence["cause"], straggler.location.function) == (
        1,
        cause,
        function,
    )
    assert run.steps[run.steps.stage == "train"].groupby("rank").size().tolist() == [40, 40]
    assert output.count("GPUDiag  ") == output.count("GPUDiag: training on") == 1 and "Rank 1 keeps" in output


@needs("lightning")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn", "ddp_notebook"])
def test_lightning(shell, tmp_path, strategy):
    done = shell(sys.executable, SCRIPT, "lightning", strategy, "loader")
    assert_rank_one_is_blamed(tmp_path, done.stdout, "data.io-bound", "__getitem__")
    assert ("parent's report: None" in done.stdout) == (strategy != "ddp")


@needs("lightning")
def test_a_failure_in_spawned_ranks_is_recorded(shell, tmp_path):
    assert shell(sys.executable, SCRIPT, "lightning", "ddp_notebook", "raises").returncode == 1
    assert gpu_callbacks.load(tmp_path / "run").report.ended_by == "MemoryError"


@needs("fastai")
@needs("accelerate")
def test_fastai(shell, tmp_path):
    done = shell(*TORCHRUN, SCRIPT, "fastai", "-", "loader", ACCELERATE_USE_CPU="true")
    assert_rank_one_is_blamed(tmp_path, done.stdout, "data.io-bound", "__getitem__")


def test_a_plain_loop_under_torchrun(shell, tmp_path):
    done = shell(*TORCHRUN, SCRIPT, "loop", "-", "host")
    assert_rank_one_is_blamed(tmp_path, done.stdout, "loop.host-code", "tokenise")


def on_two_nodes(tmp_path, fault):
    """Each in a folder of its own, with a temporary folder of its own. Gives rank 0's output."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    nodes = []
    for rank in range(2):
        (folder := tmp_path / f"node{rank}").mkdir()
        settings = {
            "RANK": rank,
            "WORLD_SIZE": 2,
            "LOCAL_WORLD_SIZE": 1,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": port,
        }
        environment = child_environment(**settings, TMPDIR=folder)
        nodes.append(
            subprocess.Popen(
                [sys.executable, SCRIPT, "loop", "-", fault],
                cwd=folder,
                env=environment,
                stdout=subprocess.PIPE,
                text=True,
            )
        )
    try:
        return next(iter([node.communicate(timeout=120)[0] for node in nodes]))
    finally:
        for node in nodes:
            node.kill()


def test_two_nodes_with_no_shared_disk(tmp_path):
    assert_rank_one_is_blamed(tmp_path / "node0", on_two_nodes(tmp_path, "host"), "loop.host-code", "tokenise")
    assert not (tmp_path / "node1/run").exists()


def test_a_dead_rank_does_not_make_us_hang(tmp_path):
    assert "ended by RuntimeError" in on_two_nodes(tmp_path, "dies")
    assert "no other rank" in unchecked(gpu_callbacks.load(tmp_path / "node0/run").report)["ranks.straggler"]
