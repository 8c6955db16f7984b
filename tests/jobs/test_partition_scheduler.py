"""The order in which a scheduler claims from partitions."""

import pytest

from django_flowq import Concurrency, remote_task, task
from django_flowq.db.partitions import Partition
from django_flowq.jobs import claim, leases, remote_leases
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.models.job import ExecutorType
from tests.worker.support import create_claim_scope

run_remotely = remote_task("tests.scheduler.run_remotely")
run_limited_remotely = remote_task("tests.scheduler.run_limited_remotely", concurrency=Concurrency(100))


@task
def noop() -> None: ...


@pytest.fixture
def scheduler(db):
    return PartitionScheduler(create_claim_scope())


def test_claim_next_with_two_queues_alternates_and_keeps_priority_order(scheduler):
    low, high = (noop.using(queue_name="a", priority=priority).enqueue() for priority in (0, 5))
    other_ids = noop.using(queue_name="b", priority=-5).enqueue_many([{}] * 2)
    for queue_name in "ab":
        scheduler.wake(Partition(ExecutorType.THREAD, queue_name))

    claimed_ids = [run.id for _ in range(4) for run in scheduler.claim_next(1)]

    assert claimed_ids == [high.id, other_ids[0], low.id, other_ids[1]]


def test_claim_round_with_a_short_partition_fills_the_limit_from_the_next(scheduler):
    for queue_name, job_count in (("a", 1), ("b", 5), ("c", 5)):
        noop.using(queue_name=queue_name).enqueue_many([{}] * job_count)
    scheduler.wake_in_claim_order(claim.get_active_partitions([ExecutorType.THREAD]))

    assert [run.queue_name for run in scheduler.claim_round(3)] == ["a", "b", "b"]
    assert [run.queue_name for run in scheduler.claim_round(1)] == ["c"]


def test_remote_lease_with_two_partitions_starves_neither(db, monkeypatch):
    monkeypatch.setattr(leases, "generate_owner_id", iter(range(2, 6)).__next__)
    for remote in (run_remotely, run_limited_remotely):
        remote.enqueue_many([{}] * 4)

    task_names = [remote_leases.lease_jobs("default", worker="test")[0].job.task_name for _ in range(4)]

    assert task_names == [run_remotely.name, run_limited_remotely.name] * 2
