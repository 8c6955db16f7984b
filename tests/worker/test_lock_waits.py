"""A lock that the project's transaction holds delays only the work that needs it."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta

import pytest
from django.db import connection, transaction

from django_flowq import Attempt, DeadLetter, Flow, Job, Ref, Schedule, Workflow, task
from django_flowq.db import clock
from django_flowq.jobs import claim, leases
from django_flowq.limits import breakers
from django_flowq.models import CancelRequest, WorkerProcess
from django_flowq.schedules import declared
from django_flowq.tasks import registry
from django_flowq.testing import drain
from tests.support.pgbouncer import run_pgbouncer
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import lock_tasks, tasks
from tests.worker.support import PARTITION, build_databases, create_claim_scope, get_outcomes

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


@contextmanager
def hold_transaction(operation):
    """Run `operation` in a transaction on another connection, which commits when the block ends."""
    with ThreadPoolExecutor(1) as thread:
        block = transaction.atomic()
        thread.submit(block.__enter__).result()
        try:
            yield thread.submit(operation).result(30)
        finally:
            thread.submit(block.__exit__, None, None, None).result()
            thread.submit(lambda: connection.close()).result()


def lock_jobs(*jobs):
    return hold_transaction(
        lambda: list(Job.objects.filter(id__in=[job.id for job in jobs]).select_for_update())
    )


def assert_unrelated_work_completes():
    """Claiming, recording, promotion, schedules and recovery."""
    scope = create_claim_scope()
    lost_job = tasks.noop.using(queue_name="lost", run_after=3600).enqueue()
    Job.objects.filter(id=lost_job.id).update(
        status="running", stage=None, holder=scope.owner.id, started_at=clock.now()
    )
    WorkerProcess.objects.filter(id=scope.owner.id).delete()
    schedule = tasks.get_pid.schedule("unrelated", every=1)
    job_ids = tasks.noop.using(run_after=0.1).enqueue_many([{}] * 50)
    wait_until(lambda: Job.objects.filter(id__in=job_ids, status="completed").count() == 50)
    wait_until(lambda: schedule.jobs.filter(status="completed").exists())
    wait_until(lambda: get_outcomes(lost_job)[:1] == ["lost"])
    schedule.delete()


@pytest.mark.needs("pgbouncer")
@pytest.mark.parametrize("uses_pgbouncer", [False, True], ids=["direct", "pgbouncer"])
def test_record_running_jobs_locked_defers_only_their_outcomes(server, start_worker, barrier, uses_pgbouncer):
    with run_pgbouncer(server.port) as port:
        start_worker(
            flowq={"LEASE": 2}, DATABASES=build_databases(PORT=port if uses_pgbouncer else server.port)
        )
        locked, saved, unlocked = (tasks.wait_at_barrier.enqueue(barrier) for _ in range(3))
        barrier.wait_for_arrivals(3)

        with lock_jobs(locked), hold_transaction(lambda: saved.save(update_fields=["priority"])):
            barrier.open()
            wait_for_status(unlocked, "completed")
            assert_unrelated_work_completes()
            assert get_outcomes(locked) == get_outcomes(saved) == []

        assert get_outcomes(locked.wait(30)) == get_outcomes(saved.wait(30)) == ["completed"]
        assert len(barrier.arrivals) == 3


def test_enqueue_unique_key_uncommitted_delays_only_the_schedule_with_that_key(start_worker):
    start_worker(flowq={"LEASE": 2})

    with hold_transaction(lock_tasks.alert.enqueue):
        schedule = lock_tasks.alert.schedule("same key", every=1)
        wait_for_status(lock_tasks.fail_with_hook.enqueue(), "failed")
        wait_until(lambda: Job.objects.filter(task_name=lock_tasks.alert.name, status="completed").exists())
        wait_until(lambda: "An open transaction" in Schedule.objects.get(id=schedule.id).error)
        assert_unrelated_work_completes()

    assert DeadLetter.objects.count() == 1


def test_claim_breaker_reset_uncommitted_delays_only_its_jobs(start_worker):
    start_worker(flowq={"LEASE": 2})
    wait_for_status(lock_tasks.call_service.enqueue(should_fail=True), "failed")

    with hold_transaction(lambda: breakers.reset("locked")):
        held_job = lock_tasks.call_service.enqueue()
        wait_for_status(lock_tasks.call_other_service.enqueue(), "completed")
        assert_unrelated_work_completes()

    wait_for_status(held_job, "completed")


def test_maintenance_waiting_jobs_locked_processes_the_others(start_worker):
    delayed = tasks.noop.using(run_after=3600)
    locked, unlocked = delayed.enqueue(), delayed.enqueue()
    for job in (locked, unlocked):
        CancelRequest.objects.create(job=job, reason="obsolete", created_at=clock.now())
    late_job = tasks.noop.using(start_by=timedelta(milliseconds=1)).enqueue()

    with lock_jobs(locked, late_job):
        start_worker(flowq={"LEASE": 2})
        wait_for_status(unlocked, "cancelled")
        assert_unrelated_work_completes()

    wait_for_status(locked, "cancelled"), wait_for_status(late_job, "failed")


def test_release_one_job_locked_recovers_the_others():
    scope = create_claim_scope()
    locked, unlocked = tasks.noop.enqueue(), tasks.noop.enqueue()
    claim.claim_jobs(PARTITION, scope, 2)

    with ThreadPoolExecutor(1) as thread, lock_jobs(locked):
        assert thread.submit(leases.release_lease, scope.owner).result(30) is False
        thread.submit(lambda: connection.close())
        assert (get_outcomes(locked), get_outcomes(unlocked)) == ([], ["lost"])

    wait_until(lambda: leases.release_lease(scope.owner))
    assert get_outcomes(locked) == get_outcomes(unlocked) == ["lost"]


def test_release_prefetched_job_locked_keeps_claiming(start_worker):
    start_worker(flowq={"LEASE": 2})
    owner_id = wait_until(WorkerProcess.objects.first).id
    locked, unlocked = (tasks.noop.using(run_after=3600).enqueue() for _ in range(2))
    # The state of jobs that were claimed and never started. The claimer's audit releases them.
    Job.objects.update(status="running", stage=None, holder=owner_id, started_at=clock.now())

    with lock_jobs(locked):
        wait_for_status(unlocked, "completed")
        assert_unrelated_work_completes()

    assert get_outcomes(locked.wait(30)) == ["completed"]


def test_sync_one_schedule_locked_stores_the_others(monkeypatch):
    def declare(every):
        for name in ("a", "b"):
            registry.tasks.pop(f"declared.{name}", None)
            task(name=f"declared.{name}", every=every)(lambda: None)

    monkeypatch.setattr(registry, "tasks", {})
    declare(60)
    declared.sync_schedules()
    declare(120)

    with hold_transaction(lambda: Schedule.objects.get(name="declared.a").pause()):
        assert declared.sync_schedules() is False
        assert [schedule.every for schedule in Schedule.objects.order_by("name")] == [60, 120]

    assert declared.sync_schedules() is True


def start_waiting_workflow(work, item_count=1, **options):
    flow = Flow("locked", context={"numbers": list(range(item_count))}, **options)
    flow.step("items", work, fan_out=Ref("numbers")).wait_for("message")
    return flow.step("last", tasks.get_pid, after=["items", "message"]).start()


@pytest.mark.long
@pytest.mark.parametrize(
    ("operation", "expected_status"),
    [(lambda workflow: workflow.send("message"), "completed"), (Workflow.cancel, "cancelled")],
    ids=["send", "cancel"],
)
def test_record_workflow_locked_finishes_its_jobs_and_advances_later(
    start_worker, barrier, operation, expected_status
):
    start_worker("--concurrency", 2, flowq={"LEASE": 2})
    workflow = start_waiting_workflow(
        lock_tasks.return_item_atomically.prepare(barrier=barrier), item_count=2
    )
    barrier.wait_for_arrivals(2)

    with hold_transaction(lambda: operation(workflow)):
        barrier.open()
        wait_until(lambda: Job.objects.filter(step__workflow=workflow, status="completed").count() == 2)
        assert_unrelated_work_completes()

    assert workflow.wait(30).status == expected_status


def test_advance_worker_killed_while_workflow_locked_repeats_no_job(start_worker):
    workflow = start_waiting_workflow(lock_tasks.return_item, item_count=300)

    with hold_transaction(lambda: workflow.send("message")):
        worker = start_worker()
        wait_until(lambda: Job.objects.filter(status="completed").count() == 300)
        worker.kill()

    drain()
    assert workflow.wait(0).context["items"]["results"] == list(range(300))
    assert Attempt.objects.count() == 301


def test_time_out_one_workflow_locked_fails_the_others(start_worker):
    locked, unlocked = (Flow("late", timeout=0.1).wait_for("a").wait_for("b").start() for _ in range(2))
    waiting = Flow("waiting").wait_for("a", timeout=0.1).start()

    with hold_transaction(lambda: locked.send("a")):
        start_worker()
        wait_for_status(unlocked, "failed"), wait_for_status(waiting, "failed")

    wait_for_status(locked, "failed")


def test_finalize_callback_key_uncommitted_completes_the_workflow(start_worker):
    start_worker()

    with hold_transaction(lock_tasks.alert.enqueue):
        wait_for_status(
            Flow.chain("called back", tasks.get_pid, on_completed=lock_tasks.alert).start(), "completed"
        )
