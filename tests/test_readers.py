"""Flat CSVs and run folders as spreadsheets, editors and accidents leave them."""

import csv
import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest.mock import Mock

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from storage_runs import assert_same, assert_same_rows, make_run, piece

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Fit, Machine
from gpu_callbacks.model.tables import STEP_COLUMNS, RunData
from gpu_callbacks.readers.load import read
from gpu_callbacks.storage.sheet import MAX_TABLE_MIB
from gpu_callbacks.storage.write import write_csv, write_folder

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=50)
RUN = make_run(8)
CLEAN = RUN.steps.to_csv(index=False, lineterminator="\n")
SHORT = "fit,epoch,step,stage,time_s,data_ms,compute_ms\n"


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(content):
        path = tmp_path_factory.mktemp("file") / "run.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read(path)

    return load


def test_a_flat_file_of_steps_alone_has_a_fit_for_each_rank(load):
    run = RunData.join([make_run(), make_run(rank=1), make_run(fit=3)])
    loaded = load(run.steps.to_csv(index=False))
    common = {"source": "csv", "finished": True, "machine": Machine(cores=16)}
    assert [replace(fit, callback=None) for fit in loaded.fits] == [
        Fit(fit=0, rank=0, world_size=2, device="cuda:0", **common),
        Fit(fit=0, rank=1, world_size=2, device="cuda:1", **common),
        Fit(fit=3, rank=0, world_size=1, device="cuda:0", **common),
    ]
    assert loaded.fits[0].callback != loaded.fits[2].callback
    assert_same_rows(loaded.steps, run.steps)
    assert_same_rows(loaded.samples, run.samples.iloc[:0])


def test_the_contracts_columns_are_enough(load):
    contract = list(STEP_COLUMNS)[: list(STEP_COLUMNS).index("rank")]
    loaded = load(RUN.steps[contract].to_csv(index=False))
    assert_same_rows(loaded.steps[contract], RUN.steps[contract])
    assert loaded.steps.host_ms.isna().all()
    assert loaded.fits[0].machine.cores is None


@seeded
@given(
    dialect=st.sampled_from([(",", "."), (";", ","), (";", "."), ("\t", ","), ("\t", "."), (",", ",")]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], ["sep=;"], ["Résumé of run 3", ""]]),
    spelling=st.sampled_from([str, str.upper, lambda name: name.replace("_", " ").title() + " "]),
    columns=st.permutations([*STEP_COLUMNS, "notes"]),
    rows=st.permutations(range(8)),
    blank_at=st.integers(1, 9),
    blank=st.sampled_from([0, 3, len(STEP_COLUMNS)]),
)
def test_a_spreadsheets_copy_gives_the_same_steps(
    load, dialect, quoting, encoding, line_end, title, spelling, columns, rows, blank_at, blank
):
    frame = RUN.steps.assign(notes='a "b", c; d').iloc[rows][columns].rename(columns=spelling)
    lines = frame.to_csv(index=False, sep=dialect[0], decimal=dialect[1], quoting=quoting).splitlines()
    lines.insert(blank_at, dialect[0] * blank)
    assert_same_rows(load(line_end.join([*title, *lines, ""]).encode(encoding)).steps, RUN.steps)


@seeded
@given(length=st.integers(len("".join(CLEAN.splitlines(True)[:2])), len(CLEAN)))
def test_a_flat_file_cut_anywhere_gives_its_whole_rows(load, length):
    whole_rows = CLEAN[: length + 1].count("\n") - 1
    assert_same_rows(load(CLEAN[:length]).steps, RUN.steps.iloc[:whole_rows])


def test_a_cut_line_that_was_ended_or_padded_is_dropped(load):
    for ending in ("\n\n", "," * (len(STEP_COLUMNS) - 4) + "\n"):
        assert_same_rows(load(CLEAN + "0,2,8,tr" + ending).steps, RUN.steps)


def test_a_last_line_without_a_line_end_is_kept(load):
    assert_same_rows(load(CLEAN.strip()).steps, RUN.steps)


def test_timestamps_are_brought_to_utc(load):
    text = CLEAN.replace("T00:00:", " 05:30:").replace("Z,", "+05:30,")
    assert_same_rows(load(text).steps, RUN.steps)


def test_joined_files_and_long_files_load(load):
    run = make_run(25_000)
    text = piece(run, 0, 9).steps.to_csv(index=False) + piece(run, 9).steps.to_csv(index=False)
    assert_same_rows(load(text).steps, run.steps)


@seeded
@given(at=st.integers(0, len(CLEAN)), removed=st.integers(0, 30), added=st.binary(max_size=4) | st.text('",;\n.-e9'))
def test_damage_gives_a_run_or_one_line(load, at, removed, added):
    added = added if isinstance(added, bytes) else added.encode()
    try:
        loaded = load(CLEAN[:at].encode() + added + CLEAN[at + removed :].encode())
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert len(loaded.steps) >= len(RUN.steps) - 2


@pytest.mark.parametrize(
    ("cell", "value"),
    [('"1,234.5"', 1234.5), ('"1,234"', 1234), ("1 234.5", 1234.5), ("12.5 ms", 12.5), ("1.25E+01", 12.5)],
)
def test_numbers_as_spreadsheets_show_them(load, cell, value):
    assert load(f"{SHORT}0,0,0,Train,0.5,{cell},2.5\n").steps.data_ms.tolist() == [value]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        ("\ufeff\n \n", "empty"),
        (bytes(range(256)), "binary"),
        (b"PK\x03\x04abc", "workbook"),
        (b"\x1f\x8b\x08", "compressed"),
        ("epoch,step,loss\n0,1,0.5\n", "not a run or a GPU log.*epoch,step,loss"),
        (SHORT, "no rows"),
        ("fit,epoch,step,stage,time_s,data_ms\n0,0,0,train,1,2\n", "lacks compute_ms"),
        (SHORT + "0,0,0,train,1,2,3\n\n0,0,1,train,2,#REF!,3\n", "line 4: '#REF!' under 'data_ms' is not a number"),
        (SHORT + "0,0,0,train,1,2,3\n#REF!,0,1,train,2,2,3\n", "line 3: '#REF!'"),
        (SHORT + "0,0,0,train,1,inf,3\n", "line 2: 'inf'"),
        (SHORT + "0,0,0,train,1,True,3\n", "line 2: 'True'"),
        (SHORT + "0,0,0,train,1,2 s,3\n", "unit"),
        (SHORT + "0,0,0,test,1,2,3\n", "line 2: stage is 'test'"),
        (SHORT + "0,0.5,0,train,1,2,3\n", "line 2: epoch is '0.5', not a whole number"),
        (SHORT + ",0,0,train,1,2,3\n", "line 2: fit is empty"),
        (SHORT + "0,0,0,train,1,2\n0,0,1,train,1,2,3\n", "line 2: 6 cells where the header has 7"),
        (SHORT + "0,0,0,train,1,2,5,3\n", "line 2: 8 cells"),
        (SHORT + '0,0,0,train,1,2,3\n0,0,1,"train,1,2,3\n0,0,2,train,1,2,3\n', "line 3: a quote is left open"),
        (SHORT + "0,0,0,train,1,2,3\n" * 3 + "0,0,0,train,1,2\x009,3\n", "line 5: binary"),
        (SHORT.replace(",", ";") + "0;0;0;train;0,5;1.234;3\n", "'1.234' under 'data_ms' could be a decimal or"),
        (SHORT.replace(",", "\t") + "0\t0\t0\ttrain\t1\t1,234\t3\n", "'1,234' under 'data_ms' could be a decimal or"),
        (SHORT.strip() + ",data_ms\n0,0,0,train,1,2,3,4\n", "two columns data_ms"),
        pytest.param(SHORT + "0" * 200_000, "line 2: longer than", id="long line"),
    ],
)
def test_bad_files_get_their_cause(load, content, cause):
    with pytest.raises(InputError, match=cause):
        load(content)


@pytest.mark.parametrize(
    "error", [MemoryError(), pd.errors.ParserError("Error tokenizing data. C error: out of memory")]
)
def test_a_lack_of_memory_is_not_blamed_on_the_file(load, monkeypatch, error):
    monkeypatch.setattr(pd, "read_csv", Mock(side_effect=error))
    with pytest.raises(InputError, match="not enough memory"):
        load(CLEAN)


def test_bad_paths_get_their_cause(tmp_path):
    folder = write_folder(RUN, tmp_path / "run")
    write_csv(RUN, tmp_path / "huge.csv")
    os.truncate(tmp_path / "huge.csv", (MAX_TABLE_MIB << 20) + 1)
    for path, cause in [
        (tmp_path / "new\nline", r"new\\nline: no such file"),
        ("", "not a path"),
        (tmp_path, "no run.json"),
        (tmp_path / "huge.csv", "too large"),
        (folder / "samples.csv", "give the folder"),
        (folder / "epochs.csv", "give the folder"),
    ]:
        with pytest.raises(InputError, match=cause):
            read(path)
    (tmp_path / "huge.csv").unlink()
    (folder / "samples.csv").unlink()
    with pytest.raises(InputError, match=r"samples\.csv: no such file"):
        read(folder)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"format": 1, "fi', "not valid JSON"),
        pytest.param("[" * 100_000, "not valid JSON", id="deep"),
        ("[]", "no format number"),
        ('{"format": 2}', "format 2 is newer.*upgrade"),
        ('{"format": 1, "fits": {}}', "no list of fits"),
        ('{"format": 1, "fits": [3]}', r"fits\[0\]: Expected `object`"),
        ('{"format": 1, "fits": [{"wall_s": "long"}]}', r"fits\[0\]: Expected `float.*wall_s"),
        ('{"format": 1, "fits": [{"wall_s": 1e999}]}', "too large a number"),
        ('{"format": 1, "fits": [{"rank": true}]}', "Expected `int`.*rank"),
        ('{"format": 1, "fits": [{"machine": {"gpus": [{"name": 4}]}}]}', r"machine.gpus\[0\].name"),
        ('{"format": 1, "fits": [{}, {}]}', "same number"),
    ],
)
def test_a_bad_run_json_gets_its_cause(tmp_path, text, cause):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError, match=cause):
        read(tmp_path)


def test_unknown_keys_and_columns_are_ignored(tmp_path):
    write_folder(RUN, tmp_path)
    document = json.loads((tmp_path / "run.json").read_text())
    document["later"] = document["fits"][0]["later"] = document["fits"][0]["machine"]["later"] = [1]
    (tmp_path / "run.json").write_text(json.dumps(document, indent=2), encoding="utf-16")
    RUN.samples.assign(later="x").to_csv(tmp_path / "samples.csv", index=False)
    assert_same(read(tmp_path), RUN)


def test_reading_imports_no_torch(tmp_path):
    script = "import sys; from gpu_callbacks.readers.load import read; read(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, write_folder(RUN, tmp_path)]).strip() == b"False"
