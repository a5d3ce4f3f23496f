"""When a running fit hears its diagnosis, on a clock of the test's own."""

import io
from types import SimpleNamespace

import pytest
from synthetic import steady_run

from gpu_callbacks import GPUDiag
from gpu_callbacks.live import alerts
from gpu_callbacks.live.alerts import FIRST_ADVICE_S, Alerts


class RunningFit(Alerts):
    """Its recent steps are those that the test gives."""

    def __init__(self):
        self.now_s, self.run, self.output = 0.0, steady_run(), io.StringIO()
        self.timer = SimpleNamespace(
            counts={"train": 200}, fetching_since=None, memory=SimpleNamespace(allocated=500), step_s=0.0
        )
        self.ram = SimpleNamespace(in_use_mib=1000, limit_mib=16000)
        recording = SimpleNamespace(fit=self.run.fits[0], now=lambda: self.now_s)
        super().__init__(SimpleNamespace(timer=self.timer, recording=recording, ram=self.ram), self.output)
        self.import_analysis()

    def _recent(self):
        return self.run

    def told_within(self, seconds, **steps):
        self.run, told_before, end_s = steady_run(**steps), self.output.tell(), self.now_s + seconds
        self.timer.step_s = self.run.steps.time_s[0]
        while self.now_s < end_s:
            self.now_s += self.tick()
        return self.output.getvalue()[told_before:]


def test_a_long_fit_hears_the_diagnosis_once_and_again_when_it_changes():
    fit = RunningFit()
    assert fit.told_within(FIRST_ADVICE_S, data_ms=80) == ""
    assert fit.told_within(1000, data_ms=80).count("data.io-bound") == 1
    assert fit.told_within(200, data_ms=40) == ""
    later = fit.told_within(1000, data_ms=0)
    assert later.count("so far") == later.count("healthy") == 1


def test_the_diagnosis_is_of_the_latest_steps(monkeypatch):
    pytest.importorskip("torch")
    monkeypatch.setattr(alerts, "RECENT_STEPS", 6)
    with GPUDiag(on_cpu="ignore") as diag:
        list(diag.track(range(20)))
        recent = Alerts(diag._history.running._instruments, None)._recent()
    assert recent.steps.step.tolist() == list(range(14, 20))
    assert (
        recent.steps.time_s.iloc[0] == 0 and recent.steps.time_s.iloc[-1] <= recent.fits[0].wall_s < diag.report.wall_s
    )
