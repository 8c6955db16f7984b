"""SIGTERM, SIGINT and the grace period."""

import signal
import threading
from contextlib import closing

import psutil
import pytest
from django.db import connection, connections, transaction

from django_flowq import Job, Worker
from django_flowq.db import database
from django_flowq.jobs import leases
from django_flowq.models import WorkerProcess
from django_flowq.models.job import Stage
from tests.support.processes import freeze_process, is_dead
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.worker.support import assert_stays_true, build_databases, get_outcomes

pytestmark = pytest.mark.postgres


def test_shutdown_with_job_longer_than_the_lease_completes_it_once(
    configure, start_worker, embed_worker, barrier
):
    configure(LEASE=2)
    job = tasks.wait_until_stopping.enqueue(barrier)
    stopping_worker = start_worker("--grace", 100)
    barrier.wait_for_arrivals()

    stopping_worker.signal_process_group(signal.SIGTERM)
    wait_until(lambda: "stopping" in barrier.messages)
    later = tasks.get_pid.enqueue()
    embed_worker()
    assert_stays_true(3, lambda: not get_outcomes(job))
    barrier.open()

    assert stopping_worker.wait() == 0
    assert get_outcomes(job) == ["completed"] and len(set(barrier.arrivals)) == 1
    assert later.wait(30).result not in barrier.arrivals


def test_shutdown_after_grace_period_releases_jobs_without_using_an_attempt(start_worker, create_barrier):
    cooperative, asynchronous, unresponsive = create_barrier(), create_barrier(), create_barrier()
    jobs = [
        tasks.wait_at_barrier.enqueue(cooperative),
        tasks.async_wait_at.enqueue(asynchronous),
        tasks.block.enqueue(unresponsive),
    ]
    worker = start_worker("--grace", 0.2, flowq={"CLEANUP_TIME": 2})
    (pid,) = {barrier.wait_for_arrivals()[0] for barrier in (cooperative, asynchronous, unresponsive)}

    assert worker.stop() == 0

    assert is_dead(pid) and not WorkerProcess.objects.exists()
    assert "WorkerStopping" in cooperative.messages and "CancelledError" in asynchronous.messages
    for job in jobs:
        job.refresh_from_db()
        assert (job.status, job.failures, job.losses, get_outcomes(job)) == ("pending", 0, 0, ["interrupted"])


def test_shutdown_on_second_sigint_releases_jobs_immediately(start_worker, barrier):
    cooperative, unresponsive = tasks.wait_until_stopping.enqueue(barrier), tasks.block.enqueue(barrier)
    worker = start_worker("--grace", 3600, flowq={"CLEANUP_TIME": 3600})
    barrier.wait_for_arrivals(2)

    # Only to the supervisor, so that the message proves it was handled: pending signals coalesce.
    worker.send_signal(signal.SIGINT)
    wait_until(lambda: "stopping" in barrier.messages)
    assert Job.objects.filter(status="running").count() == 2
    worker.signal_process_group(signal.SIGINT)

    assert worker.wait() == 0
    assert set(Job.objects.filter(status="pending", failures=0, losses=0)) == {cooperative, unresponsive}
    assert get_outcomes(unresponsive) == ["interrupted"]
    assert "Traceback" not in worker.output


@pytest.mark.parametrize("phase", ["loading", "connecting", "spawning", "leasing"])
def test_sigterm_during_startup_leaves_no_process_or_lease(proxy, start_worker, phase):
    job = tasks.get_pid.enqueue()
    if phase == "connecting":
        proxy.stall()
    worker = start_worker(wait=False, DATABASES=build_databases(PORT=proxy.port))
    children = []
    if phase == "connecting":
        wait_until(lambda: proxy.connections)
    elif phase != "loading":
        children = wait_until(worker.get_worker_processes)
        if phase == "leasing":
            wait_until(WorkerProcess.objects.exists, interval=0.002)
        # Suspended in this phase, however late the test sends its signal.
        freeze_process(children[0].pid)
    descendants = psutil.Process(worker.process.pid).children()

    if phase == "spawning":
        # A pending signal of a stopped process goes to whichever of its threads resumes first.
        freeze_process(worker.process.pid)
    worker.send_signal(signal.SIGTERM)
    worker.send_signal(signal.SIGCONT)

    assert worker.wait(20) in ((0, -signal.SIGTERM) if phase == "loading" else (0,))
    wait_until(lambda: all(is_dead(process.pid) for process in descendants + children))
    assert Job.objects.filter(id=job.id, status="pending", runs=0).exists()
    assert not WorkerProcess.objects.exists()
    assert "Traceback" not in worker.output and "worker ready" not in worker.output


def test_lease_opened_after_its_process_died_is_removed(transactional_db, monkeypatch):
    worker, released = Worker(), threading.Event()
    open_lease, release = leases.open_lease, leases.release_lease

    def open_late(*args, **description):
        worker.request_stop()
        assert released.wait(30)
        open_lease(*args, **description)

    monkeypatch.setattr(leases, "open_lease", open_late)
    monkeypatch.setattr(leases, "release_lease", lambda *args: release(*args) and not released.set())

    worker.start().join()

    assert released.is_set() and not WorkerProcess.objects.exists()


def test_shutdown_releases_in_flight_claim(embed_worker, barrier):
    tasks.wait_until_stopping.enqueue(barrier)
    late = tasks.get_pid.using(run_after=3600).enqueue()
    worker = embed_worker()
    barrier.wait_for_arrivals()

    with transaction.atomic(), connection.cursor() as cursor:
        # Claims read this table, and so does a search that has found a job.
        cursor.execute("LOCK flowq_pause")
        with closing(connections.create_connection("default")) as other, other.cursor() as promoting:
            promoting.execute(f"UPDATE flowq_job SET stage = {Stage.READY:d} WHERE id = %s", [late.id])
        wait_until(
            lambda: database.fetch_all(
                "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
            )
        )
        worker.request_stop()
        wait_until(lambda: "stopping" in barrier.messages)
    barrier.open()

    assert worker.join(30)
    assert Job.objects.filter(id=late.id, status="pending", runs=0).exists()
