"""Diagnose jobs whose faults are known, apply the advice, and measure what it gains. The jobs are in board/sets/."""

import argparse
import json
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from board.fits import Fits
from board.job import all_jobs
from board.scoring import missed_targets, score, totals


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="TEXT", help="jobs whose SET/NAME holds one of these"
    )
    parser.add_argument("--quick", action="store_true", help="every third job")
    parser.add_argument("--list", action="store_true", help="name the jobs and their true verdicts, and run nothing")
    parser.add_argument("--cures", action="store_true", help="only time each job as written and with all its cures")
    folders = parser.add_mutually_exclusive_group()
    folders.add_argument("--out", type=Path, metavar="FOLDER", help="keep each fit here, in place of the job's last")
    folders.add_argument("--resume", type=Path, metavar="FOLDER", help="run only the fits that this folder lacks")
    folders.add_argument("--rescore", type=Path, metavar="FOLDER", help="judge this folder's fits again, and run none")
    options = parser.parse_args()
    options.jobs = [job for job in all_jobs() if any(text in job.path for text in options.only)]
    if not options.jobs:
        parser.error("no job's name holds that text; --list names them")
    if options.rescore and not any((options.rescore / job.path).is_dir() for job in options.jobs):
        parser.error(f"{options.rescore} holds no fit of these jobs")
    return options


def describe(one):
    parts = [f"{one.set + '/' + one.job:56}{one.verdict or '':20}"]
    if one.predicted:
        parts.append(f"plan {one.predicted:.2f}, measured {one.measured or 'not'}")
    wrongs = {
        "WRONG VERDICT": not one.verdict_is_true,
        f"CSV says {one.csv_verdict}": one.csv_verdict != one.verdict,
        f"FALSE ALARM {one.false_alarms}": one.false_alarms,
        f"LINES {one.lines}": set(one.lines.values()) - {"right"},
        f"HARM {one.harmful_changes}": one.harmful_changes,
        f"LIMIT BEATEN {one.beaten_limits}": one.beaten_limits,
        f"FAILED {one.failures}": one.failures,
        f"NO FIT {one.unmeasured}": one.unmeasured,
    }
    return " ".join([*parts, *(text for text, applies in wrongs.items() if applies)])


def describe_cures(fits):
    """For whoever writes a job: whether it runs, how long it takes, and whether its causes are real."""
    cures = [cause.name for cause in fits.job.causes if cause.has_a_cure]
    outcomes = [fits.outcome(), fits.outcome(cures=cures)] if cures else [fits.outcome()]
    times = [one.error or f"{one.wall_s:.1f} s" if one else "no fit" for one in outcomes]
    return f"{fits.job.path:56}{', cured: '.join(times)}"


def print_totals(by_set):
    print(f"\n{'':34}" + "".join(f"{name:>12}" for name in by_set))
    for measure in by_set["all"]:
        print(f"{measure:34}" + "".join(f"{total[measure]!s:>12}" for total in by_set.values()))


def run_board(options, out, shared):
    scores = []
    for job in options.jobs[:: 3 if options.quick else 1]:
        fits = Fits(job, out, None if options.rescore else shared)
        if options.out:
            fits.forget()
        if options.cures:
            print(describe_cures(fits), flush=True)
        elif one := score(fits):
            scores.append(one)
            print(describe(one), flush=True)
    if options.cures:
        return 0
    by_set = {one.set: totals([other for other in scores if other.set == one.set]) for one in scores}
    by_set["all"] = totals(scores)
    print_totals(by_set)
    (out / "scoreboard.json").write_text(json.dumps({"totals": by_set, "jobs": list(map(asdict, scores))}, indent=1))
    missed = missed_targets(by_set["all"])
    print(f"\nMissed: {'; '.join(missed)}" if missed else "\nEvery target is met")
    return 1 if missed else 0


def main():
    options = parse_options()
    if options.list:
        print("\n".join(f"{job.path:56}{' '.join(job.verdicts)}" for job in options.jobs))
        return 0
    with tempfile.TemporaryDirectory() as scratch:
        out = (options.out or options.resume or options.rescore or Path(scratch)).resolve()
        (shared := out / "shared").mkdir(parents=True, exist_ok=True)
        return run_board(options, out, shared)


if __name__ == "__main__":
    sys.exit(main())
