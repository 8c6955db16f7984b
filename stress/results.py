"""The contents of the event log and the tables after a run, read with plain SQL and no django_flowq code."""

import json
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from django.db import connection

from stress import event_log

_KEY_PATTERN = re.compile(r"o(?P<order>\d+)/\w+/\d+")
_IS_CELERY_JOB = "substr(task_name, 1, 14) = 'stress.celery.'"
# The jobs that a durable function starts, which share its key as a workflow's steps do.
_IS_DURABLE_PART = "substr(task_name, 1, 12) = 'stress.part.'"
# One condition for each partial index, so that queries stay cheap in a large table.
_UNFINISHED_CONDITIONS = [*(f"stage = {stage}" for stage in range(1, 5)), "status = 'running'"]


class JobRow(NamedTuple):
    key: str | None
    status: str
    result: str | None = None
    is_step: bool = False
    has_dead_letter: bool = False
    # The number of attempts with the outcome "completed".
    completions: int = 1


@dataclass
class RunResults:
    has_atomic_targets: bool = True
    # From the event log.
    offered: dict[int, dict[str, int]] = field(default_factory=dict)
    accepted: set[int] = field(default_factory=set)
    rolled_back: set[int] = field(default_factory=set)
    ran: set[str] = field(default_factory=set)
    intervals: list[tuple[str, float, float]] = field(default_factory=list)
    batches: list[int] = field(default_factory=list)
    ticks: set[tuple[float, str]] = field(default_factory=set)
    resume_times: list[float] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    # The fault in effect, and the seconds that an order of probe jobs took to complete.
    probes: list[tuple[str, float]] = field(default_factory=list)
    canvas_orders: set[int] = field(default_factory=set)
    charges: Counter = field(default_factory=Counter)
    # From the tables.
    committed: set[int] = field(default_factory=set)
    jobs: list[JobRow] = field(default_factory=list)
    # The Celery task id, the status, the result, and the dead letter's reason.
    celery_jobs: list[tuple[str, str, str | None, str | None]] = field(default_factory=list)
    outcomes: Counter = field(default_factory=Counter)
    effects: list[tuple[str, str]] = field(default_factory=list)
    workflows: list[tuple[str, str]] = field(default_factory=list)


def collect_results():
    run_results = RunResults(has_atomic_targets=connection.vendor != "sqlite")
    for line in event_log.read_events():
        match line:
            case ["ran", key]:
                run_results.ran.add(key)
            case ["offered", order, *amounts]:
                pairs = (amount.split("=") for amount in amounts)
                run_results.offered[int(order)] = {kind: int(amount) for kind, amount in pairs}
            case ["accepted" | "rolled_back" as outcome, order]:
                getattr(run_results, outcome).add(int(order))
            case ["interval", key, started_at, ended_at]:
                run_results.intervals.append((key, float(started_at), float(ended_at)))
            case ["canvases", order]:
                run_results.canvas_orders.add(int(order))
            case ["charged", task_id]:
                run_results.charges[task_id] += 1
            case ["batch", size]:
                run_results.batches.append(int(size))
            case ["tick", timestamp, job_id]:
                run_results.ticks.add((float(timestamp), job_id))
            case ["resume", timestamp]:
                run_results.resume_times.append(float(timestamp))
            case ["fault", name, _]:
                run_results.faults.append(name)
            case ["probe", fault_name, latency]:
                run_results.probes.append((fault_name, float(latency)))
    run_results.committed = {order for (order,) in fetch_all("SELECT id FROM stress_order")}
    run_results.outcomes = Counter(
        dict(fetch_all("SELECT outcome, count(*) FROM flowq_attempt GROUP BY outcome"))
    )
    run_results.effects = fetch_all("SELECT key, name FROM stress_effect ORDER BY id")
    run_results.workflows = fetch_all("SELECT name, status FROM flowq_workflow")
    run_results.jobs = [
        JobRow(key[0] if (key := _KEY_PATTERN.search(payload)) else None, *rest)
        for payload, *rest in fetch_all(
            "SELECT substr(payload, 1, 100), status, substr(result, 1, 100), "
            f"step_id IS NOT NULL OR {_IS_DURABLE_PART}, "
            "id IN (SELECT job_id FROM flowq_dead_letter), "
            "(SELECT count(*) FROM flowq_attempt WHERE job_id = job.id AND outcome = 'completed') "
            f"FROM flowq_job job WHERE NOT {_IS_CELERY_JOB}"
        )
    ]
    run_results.celery_jobs = [
        (json.loads(payload)["id"], *rest)
        for payload, *rest in fetch_all(
            "SELECT payload, status, result, (SELECT reason FROM flowq_dead_letter WHERE job_id = job.id) "
            f"FROM flowq_job job WHERE {_IS_CELERY_JOB}"
        )
    ]
    return run_results


def count_unfinished():
    """Count unfinished jobs, and finished ones whose workflow has not advanced yet."""
    sources = [f"flowq_job WHERE {condition}" for condition in _UNFINISHED_CONDITIONS]
    counts = (f"(SELECT count(*) FROM {source})" for source in [*sources, "flowq_deferred_outcome"])
    return fetch_all(f"SELECT {' + '.join(counts)}")[0][0]


def find_unfinished_orders(queue_name):
    """Return the numbers of the orders that have an unfinished job in the queue `queue_name`."""
    selects = (
        f"SELECT payload FROM flowq_job WHERE {condition} AND queue_name = '{queue_name}'"
        for condition in _UNFINISHED_CONDITIONS
    )
    return {
        int(_KEY_PATTERN.search(payload)["order"]) for (payload,) in fetch_all(" UNION ALL ".join(selects))
    }


def fetch_all(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall()
