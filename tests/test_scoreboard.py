"""The scoreboard counts each way in which a report can be wrong."""

import json

from board.fits import Fits
from board.job import Cause, Job, all_jobs
from board.scoring import Judge, Score, missed_targets, totals

from gpu_callbacks.model.report import Diagnosis, Finding, Location, PlanStep

CAUSES = (Cause("decoding", ("data.cpu-bound",), ("job.py:5",)), Cause("metric", ("loop.host-code",), ("job.py:9",)))
JOB = Job("some", "job", None, CAUSES, ("data.cpu-bound", "loop.host-code"))
WORKERS = {"num_workers": 2}
FITS = {"as-written": 8, "num_workers=2": 5, "decoding": 4, "metric": 6.4, "num_workers=2+metric": 3.2}


def finding(finding_id, line, **fields):
    return Finding(finding_id, "", "", "", location=Location("/home/job.py", line, "step"), **fields)


def judged(folder, findings, fits):
    """`fits` has the seconds or the error of each saved fit."""
    for label, result in fits.items():
        (saved := folder / JOB.path / label).mkdir(parents=True)
        outcome = {"error" if isinstance(result, str) else "wall_s": result}
        outcome["slow_lines"] = {cause.name: cause.lines for cause in CAUSES}
        (saved / "outcome.json").write_text(json.dumps(outcome))
    report = Diagnosis(findings[0].id, findings=findings, plan=[PlanStep(one.id, 2.4) for one in findings])
    result, saved_fits = Score(JOB.set, JOB.name, healthy=False, csv_verdict="data.cpu-bound"), Fits(JOB, folder)
    Judge(saved_fits, saved_fits.outcome(), report, result).judge()
    return result


def test_the_plan_is_measured_with_its_changes_and_the_other_causes_cures(tmp_path):
    findings = [finding("data.cpu-bound", 5, change=WORKERS, speedup_limit=1.7), finding("loop.host-code", 9)]
    result = judged(tmp_path, findings, FITS)
    assert (result.measured, result.changes[0]["gain"], result.limits[0]["gain"]) == (2.5, 1.6, 2)
    assert totals([result])["median error of their gain, %"] == 4
    assert missed_targets(totals([result])) == []


def test_a_wrong_report_misses_the_targets(tmp_path):
    findings = [finding("loop.sync", 5), finding("data.cpu-bound", 6, change=WORKERS, speedup_limit=1.6)]
    result = judged(tmp_path, findings, FITS | {"num_workers=2": 9})
    assert result.lines == {"decoding": "wrong", "metric": "none"}
    assert len(missed_targets(totals([result]))) == 8


def test_a_change_that_crashes_is_harm_and_one_with_no_fit_is_not_measured(tmp_path):
    findings = [finding("data.cpu-bound", 5, change=WORKERS)]
    crashed = judged(tmp_path / "crashed", findings, FITS | {"num_workers=2": "RuntimeError"})
    assert missed_targets(totals([crashed])) == ["no harmful change"]
    assert missed_targets(totals([judged(tmp_path / "new", findings, {"as-written": 8})])) == ["every fit ran"]


def test_the_sets_are_found_with_their_slow_lines():
    jobs = {job.path: job for job in all_jobs()}
    assert len(jobs) == len(all_jobs())
    assert [len(cause.lines) for cause in jobs["reported/three-small-causes"].causes] == [1, 1, 1]
    assert jobs["everyday/ok-reads-its-loss"].verdicts == ("healthy",)
