"""Writing runs, whole and as training goes, and getting them back."""

import csv
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from storage_runs import assert_same, assert_same_rows, make_run, piece, renumbered

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Fit, Line, Site
from gpu_callbacks.model.tables import SAMPLE_COLUMNS, STEP_COLUMNS, RunData, table
from gpu_callbacks.readers.load import read
from gpu_callbacks.storage.files import locked
from gpu_callbacks.storage.write import open_writer, write_csv, write_folder

FOUR_FILES = ["epochs.csv", "run.json", "samples.csv", "steps.csv"]
either_form = pytest.mark.parametrize("name", ["run", "run.CSV"])


def steps_file(path):
    return path / "steps.csv" if path.is_dir() else path


def contents(path):
    return {file.name: file.read_bytes() for file in (path.iterdir() if path.is_dir() else [path])}


def assert_epochs_stored(folder, expected):
    pd.testing.assert_frame_equal(pd.read_csv(folder / "epochs.csv"), expected)


def test_a_saved_folder_loads_equal(tmp_path):
    run = RunData.join([make_run(), make_run(rank=1, seed=1), make_run(fit=1, started=2e9, seed=2)])
    folder = write_folder(run, tmp_path / "a" / "b")
    assert sorted(os.listdir(folder)) == FOUR_FILES
    assert_same(read(folder), run)
    assert_same(read(folder / "run.json"), run)
    assert_epochs_stored(folder, run.epochs)


def test_a_fit_without_rows_loads_equal(tmp_path):
    run = RunData([Fit(started=1.0, finished=True)], table(STEP_COLUMNS), table(SAMPLE_COLUMNS))
    assert_same(read(write_folder(run, tmp_path)), run)


def test_pieces_make_the_same_files_as_one_save(tmp_path):
    run = make_run(14)
    writer = open_writer(tmp_path / "live")
    assert not (tmp_path / "live").exists()
    for start, stop in [(0, 0), (0, 3), (3, 3), (3, 4), (4, 13), (13, None)]:
        writer.append(piece(run, start, stop))
    assert contents(tmp_path / "live") == contents(write_folder(run, tmp_path / "saved"))


def test_an_unfinished_fit_loads_with_its_ended_epochs_stored(tmp_path):
    run = make_run()
    open_writer(tmp_path).append(piece(run, 0, 9))
    assert_same(read(tmp_path), piece(run, 0, 9))
    assert_epochs_stored(tmp_path, run.epochs.iloc[:2])


@either_form
def test_other_ranks_arrive_with_the_last_piece(tmp_path, name):
    own, other = make_run(fit=7), make_run(fit=7, rank=1, started=1.8e9, seed=1)
    writer = open_writer(tmp_path / name)
    writer.append(piece(own, 0, 5))
    writer.append(RunData.join([piece(own, 5), other]))
    loaded = read(tmp_path / name)
    assert [(fit.fit, fit.rank) for fit in loaded.fits] == [(0, 0), (0, 1)]
    assert_same_rows(loaded.steps, renumbered(RunData.join([own, other]), 0).steps)


@either_form
def test_writers_that_take_turns_keep_their_fits_apart(tmp_path, name):
    runs = [make_run(started=1e9 + seed, seed=seed) for seed in range(3)]
    writers = [open_writer(tmp_path / name) for _ in runs]
    for start, stop in [(0, 0), (0, 5), (5, None)]:
        for writer, run in zip(writers, runs, strict=True):
            writer.append(piece(run, start, stop))
    expected = RunData.join([renumbered(run, number) for number, run in enumerate(runs)])
    assert_same_rows(read(tmp_path / name).steps, expected.steps)


SWEEP = """
import sys
from pathlib import Path
from storage_runs import make_run, piece
from gpu_callbacks.storage.write import open_writer

seed = int(sys.argv[2])
print(flush=True)
input()
for name in ("run", "run.csv"):
    for fit in range(seed, seed + 4):
        run, writer = make_run(started=1e9 + fit, seed=fit), open_writer(Path(sys.argv[1], name))
        for start, stop in [(0, 3), (3, 7), (7, None)]:
            writer.append(piece(run, start, stop))
"""


def test_two_processes_share_one_path(tmp_path):
    options = {"cwd": Path(__file__).parent, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    sweep = [subprocess.Popen([sys.executable, "-c", SWEEP, tmp_path, seed], **options) for seed in "04"]
    for process in sweep:
        process.stdout.readline()
    for process in sweep:
        os.write(process.stdin.fileno(), b"\n")
    for process in sweep:
        process.communicate(timeout=120)
        assert process.returncode == 0
    expected = sorted(make_run(seed=seed).steps.data_ms.tolist() for seed in range(8))
    for name in ("run", "run.csv"):
        loaded = read(tmp_path / name)
        assert all(fit.finished and not fit.faults for fit in loaded.fits)
        assert sorted(loaded.rows(fit)[0].data_ms.tolist() for fit in loaded.fits) == expected
    assert sorted(os.listdir(tmp_path / "run")) == FOUR_FILES


@contextmanager
def lock_held_on(path):
    with steps_file(path).open("r+b") as file, locked(file):
        yield file


@either_form
def test_a_running_fit_does_not_wait_for_a_held_lock_and_loses_no_row_to_it(tmp_path, name, monkeypatch):
    run, path = make_run(), tmp_path / name
    writer = open_writer(path)
    writer.append(piece(run, 0, 3))
    with lock_held_on(path), monkeypatch.context() as patch:
        before = contents(path)
        patch.setattr(time, "sleep", lambda seconds: pytest.fail("it waited"))
        writer.append(piece(run, 3, 6))
        writer.append(piece(run, 6, 9))
        assert contents(path) == before
    writer.append(piece(run, 9))
    assert_same_rows(read(path).steps, run.steps)


@either_form
def test_a_fit_that_ends_under_a_held_lock_names_the_lock_and_can_be_saved_elsewhere(tmp_path, name, faults):
    from fits import fit, quiet

    open_writer(path := tmp_path / name).append(make_run())
    with lock_held_on(path):
        fit("loop", tmp_path, diag := quiet(out=path))
    assert f"another process holds the lock on {steps_file(path)}" in str(diag.report)
    assert len(read(path).fits) == 1 and len(read(diag.save(tmp_path / "other")).steps) == len(diag.steps) > 0


@pytest.mark.parametrize("writes_for_s", [0, 60])
def test_a_save_waits_for_the_lock_only_while_its_holder_writes(tmp_path, writes_for_s, monkeypatch):
    clock = [0.0]

    def sleep(seconds):
        clock[0] += seconds
        if clock[0] < writes_for_s:
            os.write(file.fileno(), b"\n")

    write_folder(make_run(), tmp_path)
    with lock_held_on(tmp_path) as file, monkeypatch.context() as patch:
        file.seek(0, os.SEEK_END)
        patch.setattr(time, "monotonic", lambda: clock[0])
        patch.setattr(time, "sleep", sleep)
        with pytest.raises(TimeoutError, match="holds the lock"):
            write_folder(make_run(started=2e9), tmp_path)
    assert clock[0] == pytest.approx(writes_for_s + 5, abs=0.2)


def test_saving_adds_only_what_the_folder_lacks(tmp_path):
    theirs, first, second = make_run(started=1.0), make_run(seed=1), make_run(fit=1, started=2e9, seed=2)
    write_folder(theirs, tmp_path)
    write_folder(piece(first, 0, 6), tmp_path)
    for _ in range(2):
        write_folder(RunData.join([first, second]), tmp_path)
    write_folder(piece(first, 0, 6), tmp_path)
    expected = RunData.join([theirs, renumbered(first, 1), renumbered(second, 2)])
    assert_same(read(tmp_path), expected)
    assert_epochs_stored(tmp_path, expected.epochs)


@pytest.mark.parametrize("appended_first", [0, 3])
def test_saving_into_the_folder_being_written_doubles_nothing(tmp_path, appended_first):
    run, writer = make_run(), open_writer(tmp_path)
    if appended_first:
        writer.append(piece(run, 0, appended_first))
    write_folder(piece(run, 0, 9), tmp_path)
    writer.append(piece(run, appended_first, 6))
    writer.append(piece(run, 6))
    write_folder(run, tmp_path)
    assert_same(read(tmp_path), run)
    assert_epochs_stored(tmp_path, run.epochs)


def test_fits_from_flat_files_are_told_apart_by_their_rows(tmp_path):
    for seed in (0, 1):
        make_run(seed=seed).steps.to_csv(tmp_path / f"{seed}.csv", index=False)
    one, other = read(tmp_path / "0.csv"), read(tmp_path / "1.csv")
    for run in (one, other, one):
        write_folder(run, tmp_path / "run")
    write_folder(read(tmp_path / "run"), tmp_path / "run")
    assert_same(read(tmp_path / "run"), RunData.join([one, renumbered(other, 1)]))


@either_form
@pytest.mark.parametrize("lost_bytes", [2, 4, 60])
def test_a_cut_last_line_is_dropped_and_the_next_fit_follows(tmp_path, name, lost_bytes):
    killed, later, path = piece(make_run(), 0, 6), make_run(started=2e9, seed=1), tmp_path / name
    open_writer(path).append(killed if name == "run" else piece(make_run(), 0, 7))  # There the newest step waits.
    os.truncate(steps_file(path), steps_file(path).stat().st_size - lost_bytes)
    assert_same_rows(read(path).steps, killed.steps.iloc[:5])
    open_writer(path).append(later)
    assert_same_rows(read(path).steps, RunData.join([piece(killed, 0, 5), renumbered(later, 1)]).steps)


def test_zeros_left_by_a_power_cut_are_dropped(tmp_path):
    killed = piece(make_run(), 0, 6)
    open_writer(tmp_path).append(killed)
    with (tmp_path / "steps.csv").open("ab") as file:
        file.write(b"0,1,6,tr" + bytes(4096))
    assert_same(read(tmp_path), killed)


def test_rows_that_run_json_lacks_keep_their_number(tmp_path):
    write_folder(make_run(), tmp_path)
    (tmp_path / "run.json").write_text('{"format": 1, "fits": []}')
    later = make_run(started=2e9)
    open_writer(tmp_path).append(later)
    assert read(tmp_path).fits == [Fit(), replace(later.fits[0], fit=1)]


@either_form
def test_a_file_saved_again_with_windows_line_ends_is_continued(tmp_path, name):
    first, later, path = make_run(), make_run(started=2e9, seed=1), tmp_path / name
    open_writer(path).append(first)
    steps_file(path).write_bytes(b"\xef\xbb\xbf" + steps_file(path).read_bytes().strip().replace(b"\n", b"\r\n"))
    open_writer(path).append(later)
    assert_same_rows(read(path).steps, RunData.join([first, renumbered(later, 1)]).steps)


@either_form
@pytest.mark.parametrize("saved_as", [{"sep": ";", "decimal": ","}, {"decimal": ","}, {"encoding": "utf-16"}])
def test_a_file_in_a_spreadsheets_dialect_is_left_alone(tmp_path, name, saved_as):
    run, path = make_run(), tmp_path / name
    open_writer(path).append(run)
    run.steps.to_csv(steps_file(path), index=False, **saved_as)
    before = contents(path)
    with pytest.raises(InputError, match="spreadsheet"):
        open_writer(path).append(make_run(started=2e9))
    assert contents(path) == before
    assert_same_rows(read(path).steps, run.steps)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("steps.csv", "day,steps\n1,9000\n", "not a run folder"),
        ("epochs.csv", "epoch,loss\n", "not a run folder"),
        ("run.json", '{"lr": 0.1}', "no format number"),
        ("run.json", '{"format": 2, "fits": []}', "newer"),
    ],
)
def test_a_foreign_or_newer_folder_is_left_alone(tmp_path, name, text, cause):
    (tmp_path / name).write_text(text)
    for write in (open_writer(tmp_path).append, lambda run: write_folder(run, tmp_path)):
        with pytest.raises(InputError, match=cause):
            write(make_run())
    assert contents(tmp_path) == {name: text.encode()}


def test_a_folder_with_other_files_is_used(tmp_path):
    (tmp_path / "model.pt").write_text("weights")
    write_folder(make_run(), tmp_path)
    assert sorted(os.listdir(tmp_path)) == sorted([*FOUR_FILES, "model.pt"])


def test_a_foreign_csv_is_not_appended_to(tmp_path):
    (tmp_path / "history.csv").write_text("epoch,loss")
    with pytest.raises(InputError, match="another program"):
        open_writer(tmp_path / "history.csv").append(make_run())
    assert (tmp_path / "history.csv").read_text() == "epoch,loss"


@either_form
@pytest.mark.parametrize("cause", ["removed", "replaced"])
def test_removal_midway_is_noticed(tmp_path, name, cause):
    run, path = make_run(), tmp_path / "out" / name
    writer = open_writer(path)
    writer.append(piece(run, 0, 4))
    shutil.rmtree(tmp_path / "out")
    if cause == "replaced":
        open_writer(path).append(make_run(seed=1))
    with pytest.raises(InputError, match=cause):
        writer.append(piece(run, 4))
    assert path.exists() == (cause == "replaced")


def test_a_writer_keeps_its_place_when_the_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer = open_writer(Path("run"))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    writer.append(make_run())
    assert_same(read(tmp_path / "run"), make_run())


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs Linux's count of bytes read")
@either_form
def test_neither_an_append_nor_a_later_fit_reads_the_earlier_rows(tmp_path, name):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    run, writer = make_run(10_000, per_epoch=10_000), open_writer(tmp_path / name)
    writer.append(piece(run, 0, 9_990))
    before = bytes_read()
    writer.append(piece(run, 9_990, 9_995))
    open_writer(tmp_path / name).append(make_run(started=2e9))
    assert bytes_read() - before < steps_file(tmp_path / name).stat().st_size / 10


def test_run_json_is_strict_and_keeps_unknown_keys(tmp_path):
    path = write_folder(piece(make_run(), 0, 4), tmp_path) / "run.json"
    document = json.loads(path.read_text())
    document["later"] = document["fits"][0]["later"] = 1
    path.write_text(json.dumps(document))
    run = make_run()
    run.fits[0].wall_s, run.fits[0].planned_steps = float("nan"), np.int64(5)
    write_folder(run, tmp_path)
    document = json.loads(path.read_text(), parse_constant=pytest.fail)
    assert (document["format"], document["later"], document["fits"][0]["later"]) == (1, 1, 1)
    assert read(tmp_path).fits == [replace(run.fits[0], wall_s=None)]


def test_run_json_leaves_out_the_defaults_of_sites_and_keeps_any_file_name(tmp_path):
    run = make_run()
    run.fits[0].sites = [Site(file="caf\udce9.py", seconds=1.5, gpu_busy=False, callers=[Line(line=3)])]
    stored = json.loads((write_folder(run, tmp_path) / "run.json").read_text())["fits"][0]["sites"]
    assert stored == [{"file": "caf\udce9.py", "seconds": 1.5, "callers": [{"line": 3}], "gpu_busy": False}]
    assert_same(read(tmp_path), run)


def test_run_json_stays_small_however_many_sites_the_fits_have(tmp_path):
    runs = [make_run(fit=number, started=1e9 + number) for number in range(10)]
    for run in runs:
        run.fits[0].sites = [Site(line=run.fits[0].fit, source="x" * 1000)] * 100
        writer = open_writer(tmp_path)
        writer.append(piece(run, 0, 4))
        writer.append(piece(run, 4))
    assert (tmp_path / "run.json").stat().st_size < 400_000
    assert_same(read(tmp_path), RunData.join(runs))
    (tmp_path / "run-sites/9-0.json").unlink()
    last = read(tmp_path).fits[9]
    assert last.sites == [] and "9-0.json is missing" in last.faults["reading the stack samples"]


@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("fixtures/format-*")), ids=lambda path: path.name)
def test_what_a_release_wrote_gains_a_fit_and_keeps_its_own(stored, tmp_path):
    path = (shutil.copytree if stored.is_dir() else shutil.copy)(stored, tmp_path / stored.name)
    before, later = read(path), make_run(started=2e9)
    open_writer(path).append(later)
    after, expected = read(path), RunData.join([before, renumbered(later, len(before.fits))])
    assert after.fits[:-1] == before.fits
    assert_same_rows(after.steps, expected.steps)
    assert_same_rows(after.samples, expected.samples)


def test_the_facts_of_a_running_fit_are_never_more_than_a_tenth_behind(tmp_path):
    writer, stored = open_writer(tmp_path), []
    for wall_s in range(100, 130, 3):
        part = piece(make_run(), 0, 0)
        part.fits[0].wall_s = wall_s
        writer.append(part)
        stored.append(read(tmp_path).fits[0].wall_s)
    assert stored == [100] * 4 + [112] * 4 + [124] * 2


@pytest.mark.parametrize(("trained_s", "last_epoch_s"), [(None, 10), (10.0, 5)])
def test_what_is_done_at_an_epochs_end_is_billed_to_that_epoch(tmp_path, trained_s, last_epoch_s):
    """Each epoch has two steps of 1 s, and then saves for 3 s with the GPU idle. A teardown takes 5 s more."""
    steps = {"epoch": [0, 0, 1, 1], "time_s": [1, 2, 6, 7], "other_ms": [0, 0, 3000, 0], "stage": "train"}
    steps |= {"data_ms": 0, "compute_ms": 1000, "batch_size": 10, "gpu_util_pct": [100, 100, 25, 100]}
    samples = {"time_s": [6.5, 8, 9, 12], "gpu": 0, "gpu_util_pct": [100, 0, 0, 0]}
    fit = Fit(started=1.0, finished=True, gpu=0, wall_s=15.0, trained_s=trained_s)
    run = RunData([fit], table(STEP_COLUMNS, steps), table(SAMPLE_COLUMNS, samples))
    assert run.epochs.duration_s.tolist() == [5, last_epoch_s]
    assert run.epochs.samples_per_s.tolist() == [4, 20 / last_epoch_s]
    assert run.epochs.gpu_util_pct.tolist() == [55, 125 / last_epoch_s]
    writer = open_writer(tmp_path)
    for start, stop in [(0, 2), (2, 3), (3, 4), (4, None)]:
        writer.append(piece(run, start, stop))
    assert_epochs_stored(tmp_path, run.epochs)


def test_write_csv_replaces_any_file_but_a_run_folders(tmp_path):
    run = make_run()
    write_folder(run, tmp_path)
    (tmp_path / "flat.csv").write_text("old")
    assert_same_rows(read(write_csv(run, tmp_path / "flat.csv")).steps, run.steps)
    before = contents(tmp_path)
    assert sorted(before) == sorted([*FOUR_FILES, "flat.csv"])
    with pytest.raises(InputError, match="part of a run folder"):
        write_csv(make_run(seed=1), tmp_path / "steps.csv")
    with pytest.raises(InputError, match="part of a run folder"):
        open_writer(tmp_path / "steps.csv").append(run)
    assert contents(tmp_path) == before


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(text=st.text(max_size=12), value=st.integers(-(10**14), 10**14))
@example(text='=HYPERLINK("x","y")', value=1)
@example(text="a;=1+1\n@b,-c\t+d", value=12340)
@example(text="'%41 ", value=0)
@example(text="N/A", value=0)
def test_any_text_and_rounded_number_round_trips_and_is_no_formula(tmp_path_factory, text, value):
    run = make_run(2)
    run = RunData(run.fits, table(STEP_COLUMNS, run.steps.assign(device=text, data_ms=value / 1e4)), run.samples)
    path = write_csv(run, tmp_path_factory.mktemp("text") / "flat.csv")
    assert_same_rows(read(path).steps, run.steps)
    for separator in ",;\t":
        with path.open(encoding="utf-8", newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert {cell for cell in cells if cell.strip().startswith(tuple("=+-@"))} <= {repr(value / 1e4)}
