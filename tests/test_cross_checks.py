"""A gain is predicted only where the instruments agree. Each sabotage spoils one of them in a sound recording."""

import re
from dataclasses import replace
from itertools import permutations

import pytest
from conftest import TESTS

from gpu_callbacks.analysis.diagnose import diagnose
from gpu_callbacks.analysis.sources import cross_checks, evidence_of
from gpu_callbacks.readers.load import read

RECORDINGS = sorted((TESTS / "fixtures/recordings").iterdir())
GAIN_ERROR = 0.25


@pytest.fixture(scope="module")
def with_a_plan():
    """By name: the run, and the gain of its whole plan."""
    runs = {path.name: read(path) for path in RECORDINGS}
    found = {name: (run, gain) for name, run in runs.items() if len(run.fits) == 1 and (gain := whole_gain(run))}
    assert len(found) >= 30
    return found


def whole_gain(run):
    """None if there is no plan."""
    report = diagnose(run)
    if any("no gain is predicted" in one.reason for one in report.not_checked):
        assert not report.plan and not any(one.speedup or one.speedup_limit for one in report.findings)
    return report.plan[-1].speedup if report.plan else None


def with_stacks(run, sites):
    return replace(run, fits=[replace(run.fits[0], sites=sites)])


def with_nvml_stuck(run):
    def stuck(table):
        return table.assign(gpu_util_pct=table.gpu_util_pct.where(table.gpu_util_pct.isna(), 1.0))

    return replace(run, steps=stuck(run.steps), samples=stuck(run.samples))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.name)
def test_a_sound_recording_passes_with_room_to_spare(path):
    run = read(path)
    fit = evidence_of(run, run.fits[-1])
    excess, unseen = cross_checks.stacks_against_the_clock(fit)
    assert excess < cross_checks.EXCESS_TOLERANCE * 0.75 and unseen < cross_checks.UNSEEN_TOLERANCE * 0.75
    assert cross_checks.nvml_against_the_queue(fit, fit.uncorrected_ledger) < cross_checks.NVML_TOLERANCE * 0.75
    assert cross_checks.steps_against_the_clock(fit) < cross_checks.CLOCK_TOLERANCE * 0.75


def test_without_stacks_no_gain_is_predicted(with_a_plan):
    gains = {name: whole_gain(with_stacks(run, [])) for name, (run, _) in with_a_plan.items()}
    assert {name: gain for name, gain in gains.items() if gain} == {}


def test_another_jobs_stacks_are_noticed(with_a_plan):
    """Two jobs whose phases are as long as each other's cannot be told apart so."""
    runs = [run for run, _ in with_a_plan.values()]
    mixed = [with_stacks(run, other.fits[0].sites) for run, other in list(permutations(runs, 2))[::5]]
    noticed = [run for run in mixed if evidence_of(run, run.fits[0]).why_no_gains]
    assert len(noticed) >= 0.85 * len(mixed)
    assert not any(map(whole_gain, noticed[::10]))


def test_with_nvml_stuck_a_gain_is_withheld_or_still_right(with_a_plan):
    """It is still right where the GPU was nearly idle anyway."""
    gains = {name: (whole_gain(with_nvml_stuck(run)), true) for name, (run, true) in with_a_plan.items()}
    wrong = {name: both for name, both in gains.items() if both[0] and abs(both[0] / both[1] - 1) > GAIN_ERROR}
    assert wrong == {}


def test_the_report_says_why_it_has_no_gain(with_a_plan):
    run, _ = with_a_plan["grad-scaler"]
    reasons = [one.reason for one in diagnose(with_nvml_stuck(run)).not_checked]
    assert any(re.search("the driver calls the GPU idle .* so no gain is predicted", reason) for reason in reasons)
