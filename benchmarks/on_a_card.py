"""Check the whole product on this machine's card, in parts of under ten minutes, and end with a table to paste."""

import argparse
import contextlib
import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

import gpu_callbacks

HERE = Path(__file__).parent
LIMIT_S = 590
GPUDIAG = ("-m", "gpu_callbacks")


class Part(NamedTuple):
    arguments: tuple  # of Python, in which {out} is the part's own folder
    summary: Callable  # of the part's folder and the lines that it printed


def lines_with(*texts):
    return lambda folder, lines: [" ".join(line.split()) for line in lines if any(text in line for text in texts)]


def last_line(folder, lines):
    return [line.strip("= ") for line in lines[-1:]]


def failed_tests(folder, lines):
    return last_line(folder, lines) + [line[:100] for line in lines if line.startswith(("FAILED", "ERROR"))][:5]


def scores(folder, lines):
    total = json.loads((folder / "scoreboard.json").read_text())["totals"]["all"]
    alarms = total["healthy jobs with a problem"] + total["faulty jobs with a false problem"]
    return [
        f"{total['true verdicts']} of {total['jobs']} verdicts true, {alarms} false alarms, "
        f"{total['that crash or slow a job']} harmful changes, median error {total['median error of their gain, %']}%",
        *last_line(folder, lines),
    ]


def unedited_script(folder, lines):
    report = gpu_callbacks.load(folder / "run").report
    source = next((finding.location.source for finding in report.findings if finding.location), "")
    if (report.verdict, report.steps) != ("data.io-bound", 40) or "time.sleep" not in source:
        raise ValueError(f"{report.verdict} after {report.steps} steps, at {source!r}")
    return [f"{report.verdict}, with its line; {report.device_name} busy {report.gpu_util_pct}%"]


def scoreboard(*sets):
    return Part((HERE / "scoreboard.py", "--quick", "--out", "{out}", "--only", *sets), scores)


PARTS = {
    "check": Part((*GPUDIAG, "check"), lambda folder, lines: [line for line in lines if line][:3]),
    "tests": Part(
        ("-m", "pytest", HERE.parent / "tests", "--real-gpu", "-m", "any_gpu", "--basetemp={out}/tmp"), failed_tests
    ),
    "profiler": Part((HERE / "against_profiler.py",), lambda folder, lines: lines[-6:]),
    "run": Part((*GPUDIAG, "run", "--out", "{out}/run", HERE / "plain_script.py"), unedited_script),
    "planted": scoreboard("planted/"),
    "plan": scoreboard("reported/", "everyday/", "held_out/", "hugging_face/", "unedited/"),
    "tune": Part((HERE / "tuning.py", "--quick", "--out", "{out}"), lines_with("met ", "MISSED")),
    "cost": Part((HERE / "cost.py", "--turns", "20", "--out", "{out}"), lines_with("GPUDiag", "without track")),
}


def run_python(arguments, log):
    """Gives the exit status, or None if time ran out."""
    with log.open("w") as file, subprocess.Popen([sys.executable, *arguments], stdout=file, stderr=file) as process:
        try:
            return process.wait(LIMIT_S)
        except subprocess.TimeoutExpired:
            for one in [*psutil.Process(process.pid).children(recursive=True), process]:
                with contextlib.suppress(psutil.Error):
                    one.kill()
            return None


def run_part(part, folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    began = time.perf_counter()
    status = run_python([str(word).replace("{out}", str(folder)) for word in part.arguments], folder / "output.txt")
    lines = (folder / "output.txt").read_text(errors="replace").splitlines()
    outcome = {0: "passed", None: "TOO LONG"}.get(status, "FAILED")
    try:
        summary = part.summary(folder, lines)
    except (OSError, ValueError, gpu_callbacks.InputError) as error:
        outcome, summary = "FAILED" if status is not None else outcome, [str(error)[:100], *last_line(folder, lines)]
    result = {"outcome": outcome, "seconds": round(time.perf_counter() - began), "summary": summary}
    (folder / "result.json").write_text(json.dumps(result))


def table(results):
    rows = [f"gpu-callbacks {gpu_callbacks.__version__}"]
    for name in PARTS:
        if result := results.get(name):
            first, *more = result["summary"] or [""]
            rows.append(f"{name:9}{result['outcome']:9}{result['seconds']:4}s  {first}")
            rows += [" " * 25 + line for line in more]
        else:
            rows.append(f"{name:9}not run")
    return "\n".join(rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS), metavar="PART", help=", ".join(PARTS))
    parser.add_argument(
        "--out", type=Path, default=Path("gpu-results"), help="keeps each part's output and run folders"
    )
    options = parser.parse_args()
    out = options.out.resolve()
    for name in options.only:
        print(f"Running {name}; its output goes to {options.out / name / 'output.txt'}", flush=True)
        run_part(PARTS[name], out / name)
        if name == "check" and json.loads((out / name / "result.json").read_text())["outcome"] != "passed":
            break
    results = {path.parent.name: json.loads(path.read_text()) for path in out.glob("*/result.json")}
    text = table(results)
    (out / "summary.txt").write_text(text + "\n", encoding="utf-8")
    print(f"\n{text}")
    return int(any(results.get(name, {}).get("outcome") != "passed" for name in options.only))


if __name__ == "__main__":
    sys.exit(main())
