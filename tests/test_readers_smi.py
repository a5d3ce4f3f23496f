"""Logs of nvidia-smi, real and written here."""

from datetime import datetime, timezone
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_callbacks.model.errors import InputError
from gpu_callbacks.model.facts import Gpu
from gpu_callbacks.model.tables import RunData
from gpu_callbacks.readers.load import read
from gpu_callbacks.render.report import report_on

REAL = Path(__file__).resolve().parents[2] / "shared" / "data" / "nvidia-smi"
needs_real_logs = pytest.mark.skipif(not REAL.is_dir(), reason="the shared recordings are absent")
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)
MIDNIGHT = datetime(2025, 6, 14, tzinfo=timezone.utc).timestamp()


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    def load(text, encoding="utf-8"):
        path = tmp_path_factory.mktemp("log") / "gpu.log"
        path.write_bytes(text.encode(encoding))
        return read(path)

    return load


def per_gpu(run, column="gpu_util_pct"):
    return {gpu: rows.dropna().tolist() for gpu, rows in run.samples.groupby("gpu")[column]}


def figures(run):
    """Rows, mean utilisation and peak memory of each GPU."""
    utils, memories = per_gpu(run), per_gpu(run, "mem_used_mib")
    return [
        (rows, round(sum(utils[gpu]) / rows, 2) if utils[gpu] else None, max(memories[gpu], default=None))
        for gpu, rows in run.samples.groupby("gpu").size().items()
    ]


@needs_real_logs
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("v100s_units_header.csv", (107, 3.67, 1094)),
        ("a100_nounits_header.csv", (965, 31.56, None)),
        ("repeated_header.csv", (40, 94.80, None)),
        ("h100_mig_na_cells.csv", (1, None, 11125)),
        ("v100_dmon.txt", (749, 8.52, None)),
        ("h100_mig_dmon.txt", (5, None, None)),
    ],
)
def test_real_logs_give_their_figures(load, name, expected, encoding):
    assert figures(load((REAL / name).read_text(), encoding)) == [expected]


@needs_real_logs
@pytest.mark.parametrize(
    ("name", "header", "expected"),
    [
        (
            "4gpu_noheader_nounits.csv",
            "timestamp, utilization.gpu, memory.used",
            [(97, 0, peak) for peak in (11409, 10851, 10911, 13325)],
        ),
        (
            "noheader_units.csv",
            "timestamp,utilization.gpu,utilization.memory,memory.used,memory.free,temperature.gpu,power.draw",
            [(1923, 1.43, 20137)],
        ),
    ],
)
def test_real_logs_load_once_the_advised_header_is_added(load, name, header, expected):
    with pytest.raises(InputError, match="no header: add a first line"):
        read(REAL / name)
    assert figures(load(f"{header}\n{(REAL / name).read_text()}")) == expected


def test_the_facts_of_a_log(load):
    run = load(
        "timestamp, index, name, driver_version, memory.total [MiB], clocks.max.sm [MHz], clocks.current.sm [MHz], "
        "utilization.gpu [%], power.draw [W], temperature.gpu, clocks_throttle_reasons.active\n"
        "2025/06/14 00:00:00.000, 2, Tesla T4, 535.10, 15360 MiB, 1590 MHz, 585 MHz, 7 %, 27.50 W, 81, 0x0000000060\n"
        "2025/06/14 00:00:01.500, 2, Tesla T4, 535.10, 15360 MiB, 1590 MHz, 585 MHz, [N/A], [Not Supported], 82, 0x0\n"
    )
    (fit,) = run.fits
    assert (fit.source, fit.finished, fit.gpu, fit.started, fit.wall_s) == ("nvidia-smi", True, None, MIDNIGHT, 1.5)
    assert fit.machine.gpus == [Gpu(index=2, name="Tesla T4", memory_mib=15360, max_clock_mhz=1590)]
    assert fit.machine.versions == {"driver": "535.10"}
    columns = ["gpu_util_pct", "power_w", "temperature_c", "clock_mhz", "throttle_bits"]
    assert [per_gpu(run, name)[2] for name in columns] == [[7], [27.5], [81, 82], [585, 585], [0x60, 0]]
    assert run.steps.empty


@seeded
@given(
    rounds=st.integers(1, 8).flatmap(
        lambda gpus: st.lists(st.lists(st.integers(0, 100), min_size=gpus, max_size=gpus), min_size=2, max_size=6)
    ),
    told_by=st.sampled_from(["index", "uuid", "timestamp", "header"]),
    units=st.booleans(),
    separator=st.sampled_from([", ", ",", ";", "\t"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    order=st.permutations(range(4)),
)
def test_every_row_goes_to_its_gpu(load, rounds, told_by, units, separator, encoding, order):
    def line(*cells):
        return separator.join(str(cells[at]) for at in order) + "\r\n"

    header = line("pstate" if told_by == "header" else told_by, *["utilization.gpu [%]"] * 2, "memory.used [MiB]")
    text = ""
    for second, utils in enumerate(rounds):
        text += header if told_by == "header" or not second else ""
        for gpu, util in enumerate(utils):
            labels = {"index": gpu, "uuid": f"GPU-{9 - gpu}a", "timestamp": f"2025/06/14 00:00:0{second}.00{gpu}"}
            text += line(labels.get(told_by, "P0"), *[f"{util}{' %' * units}"] * 2, f"5{' MiB' * units}")
    run = load(text, encoding)
    assert per_gpu(run) == {gpu: list(utils) for gpu, utils in enumerate(zip(*rounds, strict=True))}
    assert run.samples.time_s.isna().all() == (told_by != "timestamp")


@pytest.mark.parametrize(
    "text",
    [
        "name, utilization.gpu\n" + "Tesla T4, 90\nTesla P4, 0\n" * 4,
        "memory.used, utilization.gpu\n" + "".join(f"{9000 + row}, 90\n3, 0\n" for row in range(4)),
    ],
)
def test_unlabelled_gpus_are_told_apart_by_their_values(load, text):
    assert per_gpu(load(text)) == {0: [90] * 4, 1: [0] * 4}


CYCLING_MEMORY = [(1000, 5000, 9000)[row % 3] for row in range(24)]


def test_gpus_that_only_their_memory_tells_apart_come_with_a_word_of_doubt(load):
    run = load("memory.used, utilization.gpu\n" + "".join(f"{mib}, 90\n" for mib in CYCLING_MEMORY))
    assert "ambiguous" in str(report_on(run)) and "add index" in str(report_on(run))


@pytest.mark.parametrize("stamp", ["00:00:{:02}", "00:{:02}:00"])
def test_cycling_memory_at_even_times_is_one_gpu(load, stamp):
    rows = "".join(f"2025/06/14 {stamp.format(row)}, {mib}, 90\n" for row, mib in enumerate(CYCLING_MEMORY))
    run = load("timestamp, memory.used, utilization.gpu\n" + rows)
    assert (figures(run), run.fits[0].faults) == ([(24, 90, 9000)], {})


def boxed_table(minute, util):
    return f"""Sat Jun 14 00:0{minute}:00 2025
+-----------------------------------------------------------------------------+
| NVIDIA-SMI 470.57.02    Driver Version: 470.57.02    CUDA Version: 11.4     |
| GPU  Name        Persistence-M| Bus-Id        Disp.A | Volatile Uncorr. ECC |
| Fan  Temp  Perf  Pwr:Usage/Cap|         Memory-Usage | GPU-Util  Compute M. |
|===============================+======================+======================|
|   0  Tesla T4            Off  | 00000000:00:04.0 Off |                    0 |
| N/A   61C    P0    66W /  70W |   {util}00MiB / 15109MiB |     {util}%      Default |
+-------------------------------+----------------------+----------------------+
|   3  NVIDIA A100 80GB    On   | 00000000:00:05.0 Off |                   On |
|ERR!   30C    P0    N/A /  N/A |     13MiB / 81920MiB |     N/A      Default |
+-------------------------------+----------------------+----------------------+
|    0   N/A  N/A      4711      C   python                           1200MiB |
epoch {minute}: loss 0.5
"""


def test_plain_tables_among_other_output(load):
    run = load("job 17 starts\n" + boxed_table(0, 40) + boxed_table(1, 60) + boxed_table(2, 99)[:540])
    assert figures(run) == [(2, 50, 6000), (2, None, 13)]
    assert (per_gpu(run, "power_w"), per_gpu(run, "temperature_c")[3]) == ({0: [66, 66], 3: []}, [30, 30])
    (fit,) = run.fits
    assert (fit.started, fit.wall_s, fit.machine.versions) == (MIDNIGHT, 60, {"driver": "470.57.02"})
    assert fit.machine.gpus == [Gpu(0, "Tesla T4", 15109), Gpu(3, "NVIDIA A100 80GB", 81920)]


@pytest.mark.parametrize("before", ["Collecting torch\n" * 200, '{"lr": 0.1}\n', "[INFO] job 17\n"])
def test_plain_tables_of_a_new_driver_after_any_other_output(load, before):
    run = load(before + boxed_table(0, 40).replace("Driver Version", "KMD Version"))
    assert (figures(run)[0], run.fits[0].machine.versions) == ((1, 40, 4000), {"driver": "470.57.02"})


def test_a_chart_of_the_processs_gpu(load):
    run = load('"Relative Time (Process)","a - system/gpu.process.0.gpu"\n"15","80"\n"30","90"\n')
    assert figures(run) == [(2, 85, None)]


@needs_real_logs
def test_real_plain_tables():
    ((rows, util, _),) = figures(read(REAL / "a40_plain_tables.log"))
    assert (rows, util) == (134, pytest.approx(22.0, abs=0.05))


def test_a_chart_of_weights_and_biases_gives_a_fit_for_each_run(load):
    series = ["a - b - system/gpu.0.gpu", "a - b - system/gpu.1.gpu", "7c - system/gpu.0.gpu"]
    header = ["Relative Time (Process)", *(name + end for name in series for end in ("", "__MIN", "__MAX"))]
    header += ["7c - system/gpu.0.memoryAllocatedBytes", "7c - system/gpu.0.memory", "7c - system/gpu.process.0.gpu"]
    rows = [
        [15.5, 80, 1, 99, 0, 0, 0, "", "", "", "", "", ""],
        [16, "", "", "", "", "", "", 20, 1, 99, 2**30, 7, 7],
        [30.5, 90, 1, 99, 2, 0, 9, "", "", "", "", "", ""],
    ]
    run = load("\n".join(",".join(f'"{cell}"' for cell in row) for row in [header, *rows]))
    first, second = (RunData([fit], *run.rows(fit)) for fit in run.fits)
    assert (figures(first), figures(second)) == ([(2, 85, None), (2, 1, None)], [(1, 20, 1024)])
    assert (first.fits[0].wall_s, report_on(run, 0).gpu_util_pct) == (15, 85)


def test_timestamps_that_lost_their_seconds_do_not_make_gpus(load):
    rows = "".join(f"6/14/2025 0:0{row // 6},{row}\n" for row in range(18))
    assert per_gpu(load("timestamp,utilization.gpu\n" + rows)) == {0: list(range(18))}


@pytest.mark.parametrize(
    "header",
    [
        "gpu_util,mem_used",
        "GPU Utilization (%),Memory Used (MB)",
        "GPU %,GPU memory [MiB]",
        "util,memory_used_mib",
        "Utilization Gpu [%],Memory Used [Mi B]\n-,-",
        "load,used\nutilization.gpu [%], memory.used [MiB]",
        "mem_used,gpu_util\nutilization.gpu [%], memory.used [MiB]",
        "GPU log of 14 June\n\nUTILIZATION.GPU,MEMORY.USED\n%,MiB",
    ],
)
def test_self_written_headers(load, header):
    assert figures(load(f"{header}\n40 %, 512 MiB\n60 %, 2048 MiB\n")) == [(2, 50, 2048)]


def test_a_headers_unit_is_applied(load):
    assert figures(load("gpu_util;mem_used (GiB)\n40;1,5\n")) == [(1, 40, 1536)]


@pytest.mark.parametrize(
    ("before", "after", "dated"),
    [
        ("2025/06/13 23:59:59.000", "2025/06/14 00:00:01.000", True),
        ("2025-06-14T05:29:59+05:30", "2025-06-14T00:00:01Z", True),
        ("13.06.2025 23:59:59", "14.06.2025 00:00:01", True),
        ("6/13/2025 11:59:59 PM", "6/14/2025 12:00:01 AM", True),
        ("Fri Jun 13 23:59:59 UTC 2025", "Sat Jun 14 00:00:01 UTC 2025", True),
        ("1749859199", "1749859201", True),
        ("1749859199000", "1749859201000", True),
        ("45821.999988426", "45822.000011574", True),
        ("01/02/2025 10:00:00", "01/02/2025 10:00:02", False),
        ("23:59:59", "00:00:01", False),
        ("59:59.0", "00:01.0", False),
        ("0.5", "2.5", False),
        ("5.0E-01", "2.5E+00", False),
    ],
)
def test_timestamps(load, before, after, dated):
    run = load(f"timestamp,utilization.gpu\n{before},1\n{after},2\n")
    assert run.samples.time_s.tolist() == [0, 2]
    assert run.fits[0].started == (MIDNIGHT - 1 if dated else None)


@pytest.mark.parametrize("separator", ["   ", ", "])
def test_dmon_with_dates_memory_and_a_cut_line(load, separator):
    lines = [
        "#Date Time gpu pwr gtemp sm mem fb",
        "#YYYYMMDD HH:MM:SS Idx W C % % MB",
        "20250614 00:00:00 0 70 50 90 30 1200",
        "20250614 00:00:00 1 20 30 - - 1000",
        "20250614 00:00:01 0 70 50 80 30 1300",
        "20250614 00:00:01 1 20 30 - - 10",
    ]
    run = load("\n".join(separator.join(line.split()) for line in lines))
    assert figures(run) == [(2, 85, 1300), (1, None, 1000)]
    assert (run.fits[0].started, run.fits[0].wall_s) == (MIDNIGHT, 1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("85 %, 1200 MiB\n", "no header: add a first line"),
        ("    0    21    46     0     0\n", "no header: add a first line"),
        ("utilization.gpu [%]\n", "no rows"),
        ("utilization.gpu, memory.used [pages]\n5, 9\n", "line 1: the unit of 'memory.used"),
        ("utilization.gpu, memory.used\n1200 MiB, 85 %\n", "line 2: '1200 MiB' under 'utilization.gpu'"),
        ("utilization.gpu, memory.used\n1200, 85\n", "line 2: 1200 cannot be a value of utilization.gpu"),
        ("utilization.gpu, memory.used\n5, 9\nmemory.used, utilization.gpu\n9, 5\n", "line 3: a second header"),
        ("utilization.gpu\n" + "90\n0\n" * 8, "several GPUs.*add index"),
        ("utilization.gpu\n1\n2\nutilization.gpu\n1\nutilization.gpu\n1\n2\n", "several GPUs"),
        ("index, utilization.gpu\n0, 5\nTotal, 5\n", "line 3: 'Total' is not a GPU's index"),
        ("timestamp, utilization.gpu\n2025/06/14 00:00:00, 5\nsoon, 5\n", "line 3: 'soon' is not a time"),
        ("timestamp, utilization.gpu\n01/02/2025 23:59:59, 5\n02/02/2025 00:00:01, 5\n", "day or month first"),
        ("time,cpu,memory_used\n1,50,300\n", "not a run or a GPU log"),
        ("name,utilization\nAda,80\n", "not a run or a GPU log"),
        ("# gpu pid type sm mem\n 0 12 C 50 3\n", "not a run or a GPU log"),
        ("Sat Jun 14\n+---+\n| NVIDIA-SMI 535.10 |\n", "no table .* lists a GPU"),
        ("====NVSMI LOG====\n", "--query-gpu"),
        ('"Step","a - system/cpu"\n"1","5"\n', "export the one called GPU Utilization"),
        ('"Step","a - system/gpu.0.gpu"\n"1","500"\n', "line 2: 500 cannot be a value of a - system"),
    ],
)
def test_bad_logs_get_their_cause(load, text, cause):
    with pytest.raises(InputError, match=cause):
        load(text)


LOG = "timestamp, name, utilization.gpu [%], memory.used [MiB]\n" + "".join(
    f"2025/06/14 00:00:0{row // 2}.00{row}, Tesla T4, {row} %, 100{row} MiB\n" for row in range(8)
)


@seeded
@given(at=st.integers(0, len(LOG)), removed=st.integers(0, 30), added=st.text('",;\n#.-e9 \0é', max_size=5))
def test_damage_gives_samples_or_one_line(load, at, removed, added):
    try:
        run = load(LOG[:at] + added + LOG[at + removed :])
    except InputError as error:
        assert str(error).isprintable()
    else:
        assert len(run.samples) >= 6


@seeded
@given(length=st.integers(len("".join(LOG.splitlines(True)[:5])), len(LOG)))
def test_a_log_cut_anywhere_gives_its_whole_rows(load, length):
    rows = range(LOG[: length + 1].count("\n") - 1)
    assert per_gpu(load(LOG[:length]), "mem_used_mib") == {gpu: [1000 + row for row in rows[gpu::2]] for gpu in (0, 1)}
