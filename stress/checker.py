"""The reliability promises, as checks of a run's results. Each check yields (rule, violating value)."""

import json
from collections import Counter, defaultdict
from itertools import pairwise

from stress import plan

_MAX_EXAMPLES = 3
# A limit counts claims, but a handler logs its start slightly later. A freeze lengthens that lag.
_START_LAG_SECONDS = 0.3
_RESUME_LAG_SECONDS = 2.0


def find_violations(run_results):
    violations = defaultdict(list)
    expected_keys = {
        plan.build_key(order, kind, index)
        for order in run_results.committed
        for kind, job_count in run_results.offered[order].items()
        for index in range(job_count)
    }
    for check in (
        _check_transactions,
        _check_outcomes,
        _check_effects,
        _check_durable_results,
        _check_celery,
        _check_limits,
        _check_occurrences,
        _check_liveness,
    ):
        for name, value in check(run_results, expected_keys):
            violations[name].append(value)
    return [
        f"{name}: {len(values):,}, such as {values[:_MAX_EXAMPLES]}" for name, values in violations.items()
    ]


def _get_kind(key):
    return key.split("/")[1]


def _check_transactions(run_results, expected_keys):
    yield from (("accepted order lost", order) for order in run_results.accepted - run_results.committed)
    yield from (
        ("rolled-back order committed", order) for order in run_results.rolled_back & run_results.committed
    )
    stored = Counter(job.key for job in run_results.jobs if job.key and not job.is_step)
    stored.update(key for key, _ in run_results.workflows)
    yield from (("accepted job lost", key) for key in expected_keys if key not in stored)
    yield from (("job stored twice", key) for key, copies in stored.items() if copies > 1)
    yield from (("uncommitted job stored", key) for key in stored if key not in expected_keys)
    yield from (("uncommitted job ran", key) for key in run_results.ran - expected_keys)


def _check_outcomes(run_results, expected_keys):
    for job in run_results.jobs:
        if job.status not in ("completed", "failed", "cancelled"):
            yield f"job stuck {job.status}", job.key
        elif job.status != "completed" and not (job.is_step and plan.is_failing_saga(job.key)):
            yield f"valid job {job.status}", job.key
        elif job.status == "completed" and job.key and job.key not in run_results.ran:
            yield "job completed without running", job.key
        if (job.status == "failed") != bool(job.has_dead_letter):
            yield "dead letter missing or unexpected", job.key
        if job.completions != (job.status == "completed"):
            yield "job not completed exactly once", job.key


def _check_effects(run_results, expected_keys):
    effects_by_key = defaultdict(list)
    for key, name in run_results.effects:
        effects_by_key[key].append(name)
    statuses = dict(run_results.workflows)
    atomic_kinds = ("atomic", "flaky", "target") if run_results.has_atomic_targets else ("atomic", "flaky")
    for key in expected_keys:
        if (kind := _get_kind(key)) == "saga":
            rolled_back = ("failed", ["reserve", "charge", "refund", "release"])
            expected_outcome = (
                rolled_back if plan.is_failing_saga(key) else ("completed", ["reserve", "charge", "ship"])
            )
            if (actual := (statuses.get(key), effects_by_key.pop(key, []))) != expected_outcome:
                yield "workflow unfinished or inconsistent", (key, *actual)
        elif kind == "durable":
            expected_names = ["first", "sent", *["child"] * plan.DURABLE_SIZE, "last"]
            if (names := effects_by_key.pop(key, [])) != expected_names:
                yield "durable step repeated, skipped or out of order", (key, names)
        elif kind == "approval" and statuses.get(key) != "completed":
            yield "workflow unfinished or inconsistent", (key, statuses.get(key))
        elif kind in atomic_kinds and (names := effects_by_key.pop(key, [])) != ["done"]:
            yield "atomic effect not exactly once", (key, names)
    yield from (("effect of no job", key) for key in effects_by_key)


def _check_durable_results(run_results, expected_keys):
    """A durable function returns its messages, and then its children's results, each once and in order."""
    numbers = range(1, plan.DURABLE_SIZE + 1)
    expected = [*numbers, *(-number for number in numbers)]
    for job in run_results.jobs:
        is_parent = job.key and _get_kind(job.key) == "durable" and not job.is_step
        if is_parent and json.loads(job.result or "null") != expected:
            yield "durable message or child result lost, repeated or out of order", (job.key, job.result)


def _check_celery(run_results, expected_keys):
    """Each task of a canvas has one job and the right result. A task without `acks_late` never runs twice."""
    expected_results = {}
    for order in run_results.canvas_orders & run_results.committed:
        expected_results[f"c{order}/body/0"] = str(sum(range(1, plan.CANVAS_SIZE + 1)))
        for index in range(plan.CANVAS_SIZE):
            expected_results |= {f"c{order}/{kind}/{index}": str(index + 1) for kind in ("chain", "part")}
            expected_results[f"c{order}/charge/{index}"] = None
    job_counts = Counter(task_id for task_id, *_ in run_results.celery_jobs)
    for task_id in {*job_counts, *expected_results}:
        if job_counts[task_id] != (task_id in expected_results):
            yield "Celery task not stored exactly once", (task_id, job_counts[task_id])
    for task_id, status, result, reason in run_results.celery_jobs:
        if _get_kind(task_id) == "charge" and run_results.charges[task_id] not in (1, status == "completed"):
            yield "Celery task without acks_late repeated or skipped", task_id
        is_crashed_charge = _get_kind(task_id) == "charge" and reason == "worker_crashed"
        if (status, result) != ("completed", expected_results.get(task_id)) and not is_crashed_charge:
            yield "Celery task unfinished or wrong", (task_id, status, result)


def _check_limits(run_results, expected_keys):
    """Count only runs whose outcome was accepted: a stale run has lost its slot and may overlap the next."""
    timed_keys = {key for key, *_ in run_results.intervals}
    accepted = {
        (job.key, float(job.result)) for job in run_results.jobs if job.key in timed_keys and job.result
    }
    intervals = [
        (key, started_at, ended_at)
        for key, started_at, ended_at in run_results.intervals
        if (key, started_at) in accepted
    ]
    limited = [interval for interval in intervals if _get_kind(interval[0]) == "limited"]
    running = 0
    for timestamp, change in sorted(
        [(started_at, 1) for _, started_at, _ in limited] + [(ended_at, -1) for *_, ended_at in limited]
    ):
        if (running := running + change) > plan.CONCURRENCY_LIMIT:
            yield "concurrency limit exceeded", timestamp
    starts = sorted(
        started_at
        for key, started_at, _ in intervals
        if _get_kind(key) == "rated"
        and not any(
            0 <= started_at - resumed_at < _RESUME_LAG_SECONDS for resumed_at in run_results.resume_times
        )
    )
    for first, first_excess in zip(starts, starts[plan.STARTS_PER_SECOND :], strict=False):
        if first_excess - first < 1 - _START_LAG_SECONDS:
            yield "rate limit exceeded", (first, round(first_excess - first, 3))
    yield from (("batch too large", size) for size in run_results.batches if size > plan.BATCH_SIZE)


def _check_liveness(run_results, expected_keys):
    for fault_name, latency in run_results.probes:
        if latency > plan.MAX_PROBE_LATENCY:
            yield "unrelated jobs stalled", (fault_name, round(latency, 1))
    for fault_name in set(run_results.faults).difference(name for name, _ in run_results.probes):
        if plan.FAULTS[fault_name].is_probed:
            yield "fault without a probe", fault_name


def _check_occurrences(run_results, expected_keys):
    if not run_results.ticks:
        yield "schedule never fired", "tick"
    for (earlier, _), (later, _) in pairwise(sorted(run_results.ticks)):
        if later - earlier < plan.TICK_SECONDS / 2:
            yield "two jobs for one occurrence", later
        elif later - earlier > plan.TICK_SECONDS * 1.5:
            yield "occurrence without a job", earlier + plan.TICK_SECONDS
