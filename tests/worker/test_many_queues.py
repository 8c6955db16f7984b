"""The cost of a job does not grow with the number of queue names."""

import sys
from uuid import uuid4

import pytest

from django_flowq import Concurrency, enqueue_many, remote_task, task
from django_flowq.db.partitions import Partition
from django_flowq.events import wakeups
from django_flowq.jobs import claim, finalize, remote_leases
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.limits import admission
from tests.worker import tasks
from tests.worker.support import PARTITION, create_claim_scope


@task(concurrency=Concurrency(1))
def run_serially() -> None: ...


run_remotely = remote_task("tests.run_remotely")


def count_calls(action):
    """The function calls and generator steps in `action`, a measure of CPU that no load can change."""
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.once
@pytest.mark.parametrize("window_ends_at", [0.0, 100.0], ids=["due", "delayed"])
def test_partition_rotation_with_more_partitions_makes_no_more_calls(window_ends_at):
    def count_calls_per_claim(partition_count):
        scheduler = PartitionScheduler(scope=None)
        for number in range(partition_count):
            scheduler.wake(Partition(1, str(number)), window_ends_at)

        def claim_from_each_partition():
            for _ in range(partition_count):
                scheduler.record_claim(scheduler.get_next_due(1.0), [], 1, 1.0, 1.0)
                scheduler.get_next_due_time()

        return count_calls(claim_from_each_partition) / partition_count

    assert count_calls_per_claim(500) < 1.1 * count_calls_per_claim(50)


@pytest.mark.once
def test_delayed_partition_when_woken_early_is_due_once():
    scheduler = PartitionScheduler(scope=None)
    scheduler.wake(PARTITION, window_ends_at=2.0)
    scheduler.record_claim(scheduler.get_next_due(1.0), [], 1, 1.0, 1.0)
    assert scheduler.get_next_due(1.0) is None and 1.0 < scheduler.get_next_due_time() < 2.0
    scheduler.wake(PARTITION)
    scheduler.record_claim(scheduler.get_next_due(1.0), [], 1, 3.0, 3.0)
    assert scheduler.is_idle and scheduler.get_next_due(4.0) is None


def test_finish_with_many_limited_queues_wakes_its_own_and_few_others(transactional_db, monkeypatch):
    monkeypatch.setattr(admission, "_MAX_QUEUES_TO_WAKE", 3)
    for name in [*"abcdefgh", "z", "z"]:
        run_serially.using(queue_name=name, priority=int(name == "z")).enqueue()
    scope, partition, woken_partitions = (
        create_claim_scope(),
        PARTITION._replace(queue_name="z", limited=True),
        [],
    )
    runs = claim.claim_jobs(partition, scope, 1)
    monkeypatch.setattr(wakeups, "local_listeners", [woken_partitions.append])

    finalize.finalize_jobs(scope.owner, runs)

    assert partition in woken_partitions and len(woken_partitions) == 4


@pytest.mark.parametrize("is_remote", [False, True], ids=["capacity", "remote"])
def test_claim_with_more_queues_makes_no_more_calls(db, configure, is_remote):
    configure(QUEUES={"default": {"capacity": 10}})
    scope, handler = create_claim_scope(), run_remotely if is_remote else tasks.noop
    handler.enqueue_many([{}] * 3)

    def claim_job():
        assert (
            remote_leases.lease_jobs("default", worker="test")
            if is_remote
            else claim.claim_jobs(PARTITION, scope, 1)
        )

    claim_job()
    call_count = count_calls(claim_job)
    # So many that one call for each exceeds the periodic query for tenants, which a claim may make.
    queue_count = 2_000
    enqueue_many(handler.using(queue_name=uuid4().hex).prepare() for _ in range(queue_count))
    assert count_calls(claim_job) < call_count + queue_count
