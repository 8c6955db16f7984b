"""Workflows with real worker processes and separate connections."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.db import connection, transaction

from django_flowq import Flow, InvalidState, Job, Ref, Workflow
from django_flowq.events import publish
from django_flowq.monitoring.stats import get_stats
from django_flowq.testing import drain
from tests.app.models import Entry
from tests.support.waiting import wait_until
from tests.workflows import tasks
from tests.workflows.support import claim, finish, get_statuses
from tests.workflows.tasks import echo, get_recorded_labels, inject_failures, record

pytestmark = pytest.mark.django_db(transaction=True)


def run_concurrently(*actions):
    barrier = threading.Barrier(len(actions))

    def run_action(action):
        try:
            barrier.wait()
            return action()
        finally:
            connection.close()

    with ThreadPoolExecutor(len(actions)) as threads:
        return list(threads.map(run_action, actions))


def build_join_flow(work):
    flow = Flow("join")
    for number in range(50):
        flow.step(f"p{number}", work(f"p{number}"))
    return flow.step("join", tasks.read_context, after=[f"p{number}" for number in range(50)])


def test_concurrent_dependencies_start_their_step_once():
    workflow = build_join_flow(echo.prepare).start()
    runs = claim()
    run_concurrently(*(lambda batch=runs[start::10]: [finish([run]) for run in batch] for start in range(10)))
    assert len(drain()) == 1
    assert len(workflow.wait(0).context["join"]) == 50


def test_concurrent_starts_with_one_key_create_one_workflow():
    started = run_concurrently(*[lambda: Flow.chain("keyed", echo).start(idempotency_key="k")] * 6)
    assert (len(set(started)), Workflow.objects.count(), Job.objects.count()) == (1, 1, 1)


def test_cancel_racing_completions_loses_no_rollback():
    flow = Flow("race", context={"items": list(range(12))})
    flow.step(
        "all", tasks.record_item, fan_out=Ref("items"), rollback=tasks.record_item.prepare(label="undo")
    )
    workflow = Flow("outer").step("sub", flow).wait_for("never").start()
    run_concurrently(workflow.cancel, *(lambda run=run: finish([run]) for run in claim(6)))
    drain()
    assert (workflow.wait(0).status, len(get_recorded_labels("item")), len(get_recorded_labels("undo"))) == (
        "cancelled",
        6,
        6,
    )


@pytest.mark.long
def test_worker_advances_workflows_for_every_job_outcome(start_worker):
    start_worker("--concurrency", 4, flowq={"CLEANUP_TIME": 0.2})
    joined = build_join_flow(tasks.record_atomically.prepare).start()
    assert (len(joined.wait(30).context["join"]), len(get_recorded_labels("p"))) == (50, 50)

    large = Flow("large", context={"filler": "x" * 70_000}).step("a", echo.prepare(5))
    large.step("b", tasks.read_context_async.prepare("a"), after="a").wait_for(
        "late", timeout=0.1, on_failure="skip"
    )
    assert (large.start().wait(30).status, Workflow.objects.get(name="large").context["b"]) == (
        "partially_failed",
        5,
    )

    held = Flow("held").step("a", echo, rollback=record.prepare("undo a"))
    held = held.step("b", tasks.wait_for_release.prepare("b"), after="a").start()
    wait_until(lambda: get_recorded_labels("holding b"))
    held.cancel()
    assert (held.wait(30).status, get_statuses(held)) == ("cancelled", {"a": "rolled_back", "b": "cancelled"})

    flow = Flow("rough").step("slow", tasks.exceed_timeout, on_failure="continue")
    failing = flow.step("crash", tasks.crash, after="slow").start().wait(60)
    assert (failing.status, get_statuses(failing)) == ("failed", {"slow": "failed", "crash": "failed"})


@pytest.mark.long
def test_rollback_resumes_after_worker_is_killed(start_worker):
    inject_failures("d")
    flow = Flow("saga").step("a", echo, rollback=record.prepare("undo a"))
    flow.step("b", echo, after="a", rollback=tasks.wait_for_release.prepare("undo b"))
    flow.step("c", echo, after="b", rollback=record.prepare("undo c"))
    workflow = flow.step("d", record.prepare("d"), after="c").start()
    first = start_worker(flowq={"LEASE": 2})
    wait_until(lambda: get_recorded_labels("holding"))
    first.kill()
    Entry.objects.create(label="release undo b")
    start_worker(flowq={"LEASE": 2})
    assert (workflow.wait(60).status, get_recorded_labels("undo")) == (
        "failed",
        ["undo c", "undo b", "undo a"],
    )


def test_watched_workflow_publishes_changes_and_outcomes_are_counted(monkeypatch):
    published = []
    monkeypatch.setattr(publish, "publish_status_changes", lambda kind, changes: published.extend(changes))
    inject_failures("item 2")
    flow = Flow("w", context={"items": [1, 2]}).step("all", tasks.record_item, fan_out=Ref("items"))
    watched, unwatched = flow.start(), flow.start()
    Workflow.objects.filter(id=watched.id).update(watched=True)
    drain()
    assert published == [(watched.id, "running"), (watched.id, "failed")]
    tasks.clear_failures()
    unwatched.retry()
    drain()
    Flow("open").wait_for("go").start()
    stats = get_stats()
    assert (stats.workflows_created, stats.workflows_completed, stats.workflows_failed) == (3, 1, 2)


@pytest.mark.postgres
def test_cancel_job_does_not_deadlock_with_finalizing_worker():
    workflow = Flow("race").step("only", echo).start()
    job, claimed, cancelled = Job.objects.get(), threading.Event(), threading.Event()

    def claim_and_record():
        # One transaction simulates a claim and an outcome that both fall within the cancelling statement.
        with transaction.atomic():
            runs = claim()
            claimed.set()
            wait_until(lambda: cancelled.is_set() or is_blocking_another())
            finish(runs)

    def cancel():
        claimed.wait()
        job.cancel()
        cancelled.set()

    run_concurrently(claim_and_record, cancel)
    assert workflow.wait(0).status == "completed"


def is_blocking_another():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        )
        return cursor.fetchone()


@pytest.mark.parametrize("change", [lambda workflow: workflow.send("go"), Workflow.cancel])
def test_wait_in_transaction_that_changed_workflow_raises(change):
    flow = Flow("held").step("first", echo, rollback=echo).wait_for("go", after="first")
    workflow = flow.step("last", echo, after="go").start()
    drain()
    with transaction.atomic():
        change(workflow)
        with pytest.raises(InvalidState, match="transaction is open"):
            workflow.wait(timeout=1)
