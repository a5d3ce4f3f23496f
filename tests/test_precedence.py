"""The table of which finding explains or outranks which, and what rules must leave to it and to the sources."""

import re
from pathlib import Path

import pytest

from gpu_callbacks.analysis import causes, rules
from gpu_callbacks.analysis.precedence import EXPLAINS, in_order, is_explained_by_any, without_the_explained
from gpu_callbacks.analysis.predict.plan import Offer, Plan
from gpu_callbacks.model.ids import FINDING_IDS, matches
from gpu_callbacks.model.report import Finding


def offer(name, cost_s=None, loaders=(), **fields):
    return Offer(Finding(name, "", "", "Mend it", cost_s=cost_s, **fields), loaders=frozenset(loaders))


def test_the_table_names_only_real_findings():
    names = {name for row in EXPLAINS for name in (*row.cause, *row.symptoms)}
    assert [name for name in names if not any(matches(one, [name]) for one in FINDING_IDS)] == []


@pytest.mark.parametrize(
    ("cause", "other", "is_explained"),
    [
        (offer("data.io-bound", loaders=["train", "valid"]), offer("loop.validation", loaders=["valid"]), True),
        (offer("data.io-bound", loaders=["train"]), offer("loop.validation", loaders=["valid"]), False),
        (offer("data.no-cores", evidence={"num_workers": 2}), offer("gpu.small-batches"), True),
        (offer("data.no-cores", evidence={"num_workers": 0}), offer("gpu.small-batches"), False),
        (offer("ranks.straggler"), offer("loop.sync"), True),
        (offer("ranks.straggler"), offer("loop.checkpoint"), False),
        (offer("gpu.frozen-layers"), offer("data.cpu-bound"), True),
        (offer("memory.oom"), offer("memory.near-limit"), True),
        (offer("memory.oom"), offer("memory.growth"), False),
        (offer("cpu.hidden"), offer("gpu.underused"), True),
    ],
)
def test_a_cause_leaves_its_symptom_out(cause, other, is_explained):
    assert without_the_explained([other, cause]) == ([cause] if is_explained else [other, cause])


def test_frozen_layers_carry_the_setting_of_the_costliest_symptom():
    loader = offer("data.cpu-bound", 3, change={"num_workers": 2})
    batch = offer("gpu.small-batches", 1, change={"batch_size": 64})
    (left,) = without_the_explained([offer("gpu.frozen-layers"), batch, loader])
    assert (left.finding.id, left.finding.change) == ("gpu.frozen-layers", {"num_workers": 2})


def test_only_a_finding_that_costs_time_explains_an_idle_gpu():
    idle = offer("gpu.underused", 0)
    assert is_explained_by_any(idle, [offer("loop.sync", 2)]) and not is_explained_by_any(idle, [offer("gpu.unused")])


def test_what_ends_the_fit_leads_then_the_plan_then_other_problems_then_notes():
    planned = [offer("loop.sync", 1), offer("data.slow", 5)]
    expected = [offer("memory.oom"), *planned, offer("gpu.shared", 9), offer("gpu.fp32", severity="note")]
    findings = [one.finding for one in expected]
    assert in_order(findings[::-1], Plan(planned)) == findings


def test_no_rule_asks_where_the_evidence_came_from():
    asks = re.compile(r"facts\.(trace|source|light)\b|is_exact|isinstance\(fit|analysis\.sources")
    files = [file for folder in (rules, causes) for file in Path(folder.__file__).parent.glob("*.py")]
    assert len(files) > 10 and [file.name for file in files if asks.search(file.read_text("utf-8"))] == []
