"""A failover to a replica that has a worker's lease and lacks one of its claims."""

import pytest
from django.db import transaction

from django_flowq import Job
from django_flowq.events import wakeups
from django_flowq.models import WorkerProcess
from django_flowq.models.job import Stage
from tests.support.waiting import wait_until
from tests.worker import failover_tasks, tasks
from tests.worker.support import PARTITION, get_outcomes, terminate_other_sessions

pytestmark = pytest.mark.postgres


def revert_claim(job, ends_sessions=True):
    """Give the job's row its state before the claim. Behind a pooler, no client session ends."""
    with transaction.atomic():
        Job.objects.filter(id=job.id).update(
            status="pending", stage=Stage.LIMITED, holder=None, started_at=None
        )
        if ends_sessions:
            terminate_other_sessions()


def test_failover_with_a_lost_claim_stops_only_that_handler_before_its_rerun(
    server, start_worker, create_barrier
):
    lost_barrier, kept_barrier = create_barrier(), create_barrier()
    lost_job, kept_job = (
        failover_tasks.wait_exclusively.enqueue(lost_barrier),
        tasks.wait_at_barrier.enqueue(kept_barrier),
    )
    worker = start_worker()
    lost_barrier.wait_for_arrivals(), kept_barrier.wait_for_arrivals()

    revert_claim(lost_job)

    first_pid, second_pid = lost_barrier.wait_for_arrivals(2)
    assert lost_barrier.messages == [str(first_pid), "ClaimLost", str(second_pid)]
    lost_barrier.open(), kept_barrier.open()
    assert get_outcomes(lost_job.wait(30)) == get_outcomes(kept_job.wait(30)) == ["completed"]
    assert len(kept_barrier.messages) == 1 and "no longer has the claims" in worker.output


def test_failover_with_a_blocked_handler_kills_its_process_before_the_rerun(server, start_worker, barrier):
    job = failover_tasks.block_first_run.enqueue(barrier)
    start_worker(flowq={"CLEANUP_TIME": 0.2, "POLL_INTERVAL": 0.2})
    barrier.wait_for_arrivals()

    revert_claim(job, ends_sessions=False)

    assert job.wait(30).result is False


def test_failover_with_a_wakeup_before_the_next_poll_starts_no_second_run(server, start_worker, barrier):
    job = failover_tasks.wait_exclusively.enqueue(barrier)
    start_worker(flowq={"POLL_INTERVAL": 3600})
    barrier.wait_for_arrivals()

    revert_claim(job, ends_sessions=False)
    wakeups.notify_now([PARTITION._replace(limited=True)])

    barrier.wait_for_arrivals(2)
    assert barrier.messages[1] == "ClaimLost"


def test_failover_during_a_drain_stops_the_handler(server, start_worker, barrier):
    job = failover_tasks.wait_exclusively.enqueue(barrier)
    start_worker("--max-jobs", 1)
    barrier.wait_for_arrivals()
    wait_until(
        lambda: WorkerProcess.objects.count() > 1, message="No replacement started, so there is no drain."
    )

    revert_claim(job)

    wait_until(lambda: "ClaimLost" in barrier.messages)
    barrier.open()
    assert get_outcomes(job.wait(30)) == ["completed"]
