"""Every rule of the checker fails on results that violate it."""

import pytest

from stress import checker, plan
from stress.results import JobRow, RunResults

pytestmark = pytest.mark.once

PLAIN, ATOMIC, SAGA = "o1/plain/0", "o1/atomic/0", "o1/saga/0"


def build_valid_results():
    return RunResults(
        offered={1: {"plain": 1, "atomic": 1, "saga": 1}, 2: {"plain": 1}},
        accepted={1},
        rolled_back={2},
        committed={1},
        ran={PLAIN, ATOMIC, SAGA},
        ticks={(10.0, "a"), (10.5, "b")},
        jobs=[
            JobRow(PLAIN, "completed"),
            JobRow(ATOMIC, "completed"),
            JobRow(SAGA, "completed", is_step=True),
        ],
        effects=[(ATOMIC, "done"), (SAGA, "reserve"), (SAGA, "charge"), (SAGA, "ship")],
        workflows=[(SAGA, "completed")],
        faults=["freeze", "hold_transaction"],
        probes=[("hold_transaction", plan.MAX_PROBE_LATENCY)],
    )


def add_overlapping_runs(run_results, kind, count):
    run_results.offered[1][kind] = count
    for index in range(count):
        key, started_at = f"o1/{kind}/{index}", 1 + index / 100
        run_results.ran.add(key)
        run_results.jobs.append(JobRow(key, "completed", result=str(started_at)))
        run_results.intervals.append((key, started_at, 2.0))


def add_durable_function(run_results, result="[1,2,-1,-2]", effects="first sent child child last"):
    key = "o1/durable/0"
    run_results.offered[1]["durable"] = 1
    run_results.ran.add(key)
    run_results.jobs += [JobRow(key, "completed", result), JobRow(key, "completed", "-1", is_step=True)]
    run_results.effects += [(key, name) for name in effects.split()]


def update_plain_job(run_results, **changes):
    run_results.jobs[0] = run_results.jobs[0]._replace(**changes)


VIOLATIONS = {
    "accepted order lost": lambda run_results: run_results.accepted.add(2),
    "rolled-back order committed": lambda run_results: run_results.committed.add(2),
    "accepted job lost": lambda run_results: run_results.jobs.pop(0),
    "job stored twice": lambda run_results: run_results.jobs.append(run_results.jobs[0]),
    "uncommitted job stored": lambda run_results: run_results.jobs.append(JobRow("o2/plain/0", "completed")),
    "uncommitted job ran": lambda run_results: run_results.ran.add("o2/plain/0"),
    "job stuck pending": lambda run_results: update_plain_job(run_results, status="pending"),
    "valid job failed": lambda run_results: update_plain_job(run_results, status="failed"),
    "dead letter missing or unexpected": lambda run_results: update_plain_job(run_results, status="failed"),
    "job completed without running": lambda run_results: run_results.ran.remove(PLAIN),
    "job not completed exactly once": lambda run_results: update_plain_job(run_results, completions=2),
    "atomic effect not exactly once": lambda run_results: run_results.effects.append((ATOMIC, "done")),
    "Celery task not stored exactly once": lambda run_results: run_results.canvas_orders.add(1),
    "Celery task unfinished or wrong": lambda run_results: run_results.celery_jobs.append(
        ("c1/chain/0", "failed", None, "worker_crashed")
    ),
    "Celery task without acks_late repeated or skipped": lambda run_results: run_results.celery_jobs.append(
        ("c1/charge/0", "completed", None, None)
    ),
    "effect of no job": lambda run_results: run_results.effects.append(("o2/atomic/0", "done")),
    "workflow unfinished or inconsistent": lambda run_results: run_results.effects.append((SAGA, "refund")),
    "durable step repeated, skipped or out of order": lambda run_results: add_durable_function(
        run_results, effects="first first sent child child last"
    ),
    "durable message or child result lost, repeated or out of order": lambda run_results: (
        add_durable_function(run_results, result="[1,1,-1,-1]")
    ),
    "concurrency limit exceeded": lambda run_results: add_overlapping_runs(run_results, "limited", 3),
    "rate limit exceeded": lambda run_results: add_overlapping_runs(run_results, "rated", 11),
    "batch too large": lambda run_results: run_results.batches.append(16),
    "unrelated jobs stalled": lambda run_results: run_results.probes.append(("hold_transaction", 15.1)),
    "fault without a probe": lambda run_results: run_results.faults.append("limit_connections"),
    "schedule never fired": lambda run_results: run_results.ticks.clear(),
    "two jobs for one occurrence": lambda run_results: run_results.ticks.add((10.5, "c")),
    "occurrence without a job": lambda run_results: run_results.ticks.add((11.5, "c")),
}


def test_check_unfinished_approval_fails():
    run_results = build_valid_results()
    run_results.offered[1]["approval"] = 1
    run_results.workflows.append(("o1/approval/0", "running"))
    assert [problem.split(":")[0] for problem in checker.find_violations(run_results)] == [
        "workflow unfinished or inconsistent"
    ]


def test_check_results_at_the_limits_passes():
    run_results = build_valid_results()
    add_overlapping_runs(run_results, "limited", 2), add_overlapping_runs(run_results, "rated", 10)
    add_durable_function(run_results)
    assert checker.find_violations(run_results) == []


@pytest.mark.parametrize("rule", VIOLATIONS)
def test_check_violation_names_the_rule(rule):
    run_results = build_valid_results()
    VIOLATIONS[rule](run_results)
    assert rule in [problem.split(":")[0] for problem in checker.find_violations(run_results)]
