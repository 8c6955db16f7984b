"""Claims that a worker builds before it sleeps, and executes when it is woken."""

from contextlib import closing

import pytest
from django.db import OperationalError, connection, connections

from django_flowq import Job, pause_queue
from django_flowq.db import clock
from django_flowq.db.backends.postgresql import prepared
from django_flowq.jobs import claim
from django_flowq.models.job import ExecutorType
from django_flowq.worker import shared_state
from django_flowq.worker.options import Options
from django_flowq.worker.process.claimer import Claimer
from tests.worker import tasks
from tests.worker.support import PARTITION, IdleExecutor, create_claim_scope

pytestmark = pytest.mark.postgres


@pytest.fixture(autouse=True)
def scope(transactional_db, monkeypatch):
    monkeypatch.setattr(prepared, "in_worker", True)
    connection.close()
    yield create_claim_scope()
    connection.close()


def count_running_jobs():
    return Job.objects.filter(status="running").count()


def test_prepared_claim_before_execution_takes_no_job(scope):
    early = tasks.noop.enqueue()
    prepared_claim = claim.prepare_claim(PARTITION, scope, 2)
    urgent, _ = tasks.noop.using(priority=1).enqueue(), tasks.noop.enqueue()
    assert not count_running_jobs()

    before = clock.now()
    runs = prepared_claim.claim()

    assert [run.id for run in runs] == [urgent.id, early.id] and all(run.definition for run in runs)
    assert Job.objects.filter(status="running", started_at__gt=before).count() == 2


@pytest.mark.parametrize(
    "reset_session",
    [
        lambda: connection.close(),
        lambda: (connection.close(), connection.connect()),
        lambda: connection.cursor().execute("DISCARD ALL"),
    ],
)
def test_prepared_claim_after_session_reset_takes_jobs(scope, reset_session):
    job, prepared_claim = tasks.noop.enqueue(), claim.prepare_claim(PARTITION, scope, 2)
    reset_session()
    assert [run.id for run in prepared_claim.claim()] == [job.id]


def test_prepared_claim_on_terminated_session_takes_no_job(scope):
    tasks.noop.enqueue()
    prepared_claim = claim.prepare_claim(PARTITION, scope, 2)
    with closing(connections.create_connection("default")) as other, other.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(%s, 30000)", [connection.connection.info.backend_pid])

    with pytest.raises(OperationalError):
        prepared_claim.claim()
    connection.close()
    assert not count_running_jobs()


def test_prepared_claim_after_pause_takes_no_job(scope):
    prepared_claim = claim.prepare_claim(PARTITION, scope, 2)
    tasks.noop.enqueue()
    pause_queue("default")
    assert prepared_claim.claim() == []


def test_prepare_claim_when_limited_leased_or_counted_returns_none(scope, configure):
    assert not claim.prepare_claim(PARTITION._replace(limited=True), scope, 2)
    assert not claim.prepare_claim(PARTITION, type(scope)(scope.owner, lease_seconds=30), 2)
    configure(QUEUES={"default": {"capacity": 5}})
    assert not claim.prepare_claim(PARTITION, scope, 2)


@pytest.mark.parametrize(("capacity", "expected_counts"), [(3, [3, 3]), (10, [4, 10])])
def test_claim_after_preparation_uses_the_current_capacity(scope, monkeypatch, capacity, expected_counts):
    shared_array = shared_state.map_shared_array(shared_state.allocate_memory(4))
    executor = IdleExecutor(ExecutorType.THREAD, range(4), shared_array, None, None)
    claimer = Claimer(scope.owner, Options(), [executor], set(), shared_array)

    def claim_and_count():
        claimer._claim_jobs(executor)
        return count_running_jobs()

    with closing(claimer.wakeup_socket):
        claimer._wake_partition(PARTITION, 0)
        assert claim_and_count() == 0
        monkeypatch.setattr(executor, "get_capacity", lambda: capacity - count_running_jobs())
        tasks.noop.enqueue_many([{}] * 20)
        claimer._wake_partition(PARTITION, 0)

        assert [claim_and_count(), claim_and_count()] == expected_counts
