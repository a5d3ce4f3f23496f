import multiprocessing
import os
import runpy
import socket
import sys

import pytest
from conftest import TESTS
from fits import needs
from helpers import finding, problems, unchecked

import gpu_callbacks

SCRIPT = str(TESTS / "distributed_fit.py")
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def run_script(*arguments):
    """As `python SCRIPT` would, but in this process, which has the frameworks imported already."""
    sys.argv = [SCRIPT, *arguments]
    runpy.run_path(SCRIPT, run_name="__main__")


def run_rank(folder, environment, program, arguments):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    os.environ.update(environment, TMPDIR=os.getcwd())
    program(*arguments)


def run_two_ranks(*arguments, on_one_node, program=run_script):
    """With a launcher's variables. A node has a folder of its own, which is also its temporary folder."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    ranks = []
    for rank in "01":
        folder, local_rank, local_ranks = (".", rank, "2") if on_one_node else (f"node{rank}", "0", "1")
        environment = {**shared, "RANK": rank, "LOCAL_RANK": local_rank, "LOCAL_WORLD_SIZE": local_ranks}
        ranks.append(
            multiprocessing.get_context("fork").Process(target=run_rank, args=(folder, environment, program, arguments))
        )
        ranks[-1].start()
    for process in ranks:
        process.join()
    return [process.exitcode for process in ranks]


def assert_rank_one_is_blamed(folder, output, cause, function):
    run = gpu_callbacks.load(folder / "run")
    straggler = finding(run.report, "ranks.straggler")
    assert (straggler.evidence["rank"], straggler.location.function) == (1, function)
    assert run.steps[run.steps.stage == "train"].groupby("rank").size().tolist() == [15, 15]
    assert output.count("GPUDiag  ") == output.count("GPUDiag: training on") == 1 and "Rank 1 keeps" in output
    assert "training is not affected" not in output
    assert (problems(run.report), straggler.evidence["cause"]) == (["ranks.straggler"], cause)


@pytest.mark.timed
@needs("lightning")
def test_lightning(forked, tmp_path):
    forked(lambda: run_script("lightning", "ddp_notebook", "loader"), **NO_GPU)
    assert_rank_one_is_blamed(tmp_path, forked.output, "data.io-bound", "__getitem__")
    assert "parent's report: None" in forked.output


@pytest.mark.timed
@needs("lightning")
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_lightnings_ranks_in_new_interpreters(forked, tmp_path, strategy):
    forked(lambda: run_script("lightning", strategy, "loader"), **NO_GPU)
    assert_rank_one_is_blamed(tmp_path, forked.output, "data.io-bound", "__getitem__")
    assert ("parent's report: None" in forked.output) == (strategy == "ddp_spawn")


@needs("lightning")
def test_a_failure_in_spawned_ranks_is_recorded(forked, tmp_path):
    def job():
        with pytest.raises(Exception, match="MemoryError"):
            run_script("lightning", "ddp_notebook", "raises")

    forked(job, **NO_GPU)
    assert gpu_callbacks.load(tmp_path / "run").report.ended_by == "MemoryError"


@pytest.mark.timed
@needs("fastai")
@needs("accelerate")
def test_fastai(forked, tmp_path):
    forked(lambda: run_two_ranks("fastai", "-", "loader", on_one_node=True), ACCELERATE_USE_CPU="true", **NO_GPU)
    assert_rank_one_is_blamed(tmp_path, forked.output, "data.io-bound", "__getitem__")


@pytest.mark.timed
def test_a_plain_loop_under_torchrun(forked, tmp_path):
    def job():
        from torch.distributed.run import main

        forking = ["--start-method=fork", "--run-path"]
        main(["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", *forking, SCRIPT, "loop", "-", "host"])

    forked(job, **NO_GPU)
    assert_rank_one_is_blamed(tmp_path, forked.output, "loop.host-code", "tokenise")


@pytest.mark.timed
def test_two_nodes_with_no_shared_disk(forked, tmp_path):
    forked(lambda: run_two_ranks("loop", "-", "host", on_one_node=False), **NO_GPU)
    assert_rank_one_is_blamed(tmp_path / "node0", forked.output, "loop.host-code", "tokenise")
    assert not (tmp_path / "node1/run").exists()


def test_a_dead_rank_does_not_make_us_hang(forked, tmp_path):
    forked(lambda: run_two_ranks("loop", "-", "dies", on_one_node=False), **NO_GPU)
    assert "ended by RuntimeError" in forked.output
    assert "no other rank" in unchecked(gpu_callbacks.load(tmp_path / "node0/run").report)["ranks.straggler"]
