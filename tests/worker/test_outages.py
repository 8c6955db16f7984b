"""PostgreSQL crashes, and failures of the network between it and a worker."""

import pytest
from django.db import connection

from django_flowq import Attempt, Job
from django_flowq.db import database
from django_flowq.models import WorkerProcess
from tests.app.models import Entry
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.worker.support import (
    assert_stays_true,
    build_databases,
    get_outcomes,
    terminate_other_sessions,
    wait_for_all_jobs,
)

pytestmark = pytest.mark.postgres


@pytest.mark.long
def test_worker_after_database_crash_records_running_jobs(
    server, configure, embed_worker, events, create_barrier
):
    configure(LEASE=2)
    long_barrier, short_barrier = create_barrier(), create_barrier()
    workers = [embed_worker(), embed_worker()]
    long_job, short_job = (
        tasks.wait_at_barrier.enqueue(long_barrier),
        tasks.wait_at_barrier.enqueue(short_barrier),
    )
    atomic = tasks.atomic_write.using(backoff=tasks.NO_BACKOFF).enqueue("atomic", short_barrier)
    long_barrier.wait_for_arrivals(), short_barrier.wait_for_arrivals(2)
    tasks.noop.using(run_after=1).enqueue_many([{}] * 100)

    server.crash()
    short_barrier.open()
    wait_until(lambda: not any(worker.is_ready for worker in workers))
    assert_stays_true(3, lambda: all(worker.is_alive for worker in workers))
    server.start()
    connection.close()

    wait_until(lambda: all(worker.is_ready for worker in workers))
    assert_stays_true(3, lambda: not get_outcomes(long_job))
    long_barrier.open()
    wait_for_all_jobs()
    assert (
        get_outcomes(long_job) == get_outcomes(short_job) == ["completed"] and len(long_barrier.arrivals) == 1
    )
    assert atomic.wait().status == "completed" and Entry.objects.count() == 1
    assert not Attempt.objects.filter(outcome="lost").exists()

    def get_database_events():
        return [(name, details.get("reconnected")) for name, details in events if name.startswith("database")]

    assert ("database_disconnected", None) in get_database_events()
    # With so short a lease, one slow renewal counts as another outage.
    wait_until(lambda: get_database_events()[-1] == ("database_connected", True))


@pytest.mark.long
@pytest.mark.parametrize("options", [{}, {"pool": {"min_size": 6, "max_size": 6}}], ids=["plain", "pooled"])
def test_run_after_connections_are_terminated_succeeds(server, start_worker, options):
    start_worker("--concurrency", 2, DATABASES=build_databases(OPTIONS=options))

    for _ in range(3):
        for task in (tasks.write, tasks.write, tasks.async_write, tasks.atomic_write):
            assert get_outcomes(task.enqueue("row").wait(20)) == ["completed"]
        terminate_other_sessions()

    assert Entry.objects.count() == 12


def test_claim_with_stalled_listener_falls_back_to_polling(proxy, start_worker):
    start_worker(flowq={"LEASE": 2}, DATABASES=build_databases(PORT=proxy.port))
    wait_until(lambda: len(proxy.listeners) == 2)

    for proxied in proxy.listeners:
        proxied.is_stalled = True

    assert tasks.get_pid.enqueue().wait(30).status == "completed"
    wait_until(lambda: len(proxy.listeners) == 2, message="The listeners did not reconnect.")


@pytest.mark.long
def test_worker_after_network_stall_reconnects(proxy, start_worker, barrier):
    job = tasks.wait_at_barrier.enqueue(barrier)
    worker = start_worker(flowq={"LEASE": 2}, DATABASES=build_databases(PORT=proxy.port))
    barrier.wait_for_arrivals()

    proxy.stall()
    barrier.open()
    waiting = tasks.get_pid.enqueue()
    worker.wait_for_output("Lost the database")
    proxy.resume()

    assert get_outcomes(job.wait(60)) == get_outcomes(waiting.wait(60)) == ["completed"]
    assert len(barrier.arrivals) == 1
    worker.wait_for_output("The database is back")

    proxy.stall()
    assert worker.stop() == 0, "A stalled network must not prevent shutdown."


def test_commit_with_lost_response_is_neither_lost_nor_repeated(proxy, start_worker):
    # With a threshold of the project's own the worker prepares nothing, so each statement shows its text.
    proxied_databases = build_databases(PORT=proxy.port, OPTIONS={"prepare_threshold": 10**9})
    worker = start_worker(flowq={"LEASE": 3600, "POLL_INTERVAL": 0.5}, DATABASES=proxied_databases)

    for label, trigger, task in (
        ("claim", ["SET status = 'running'"], tasks.write),
        ("outcome", ["SET status = 'completed'"], tasks.write),
        ("atomic", ["COMMIT", "app_entry"], tasks.atomic_write),
    ):
        proxy.drop_response_to(*trigger)
        jobs = []
        # Repeated if a claim that was already in flight took the job.
        while proxy.trigger and len(jobs) < 10:
            jobs.append(task.enqueue(label).wait(30))

        assert proxy.trigger is None
        assert all(get_outcomes(job) == ["completed"] for job in jobs)
        assert Entry.objects.filter(label=label).count() == len(jobs)
        if label != "claim":
            worker.wait_for_output(f"{jobs[-1].id} is no longer this worker's")


def test_worker_on_read_only_server_reconnects(server, start_worker, barrier):
    job = tasks.wait_at_barrier.enqueue(barrier)
    worker = start_worker(flowq={"LEASE": 2})
    barrier.wait_for_arrivals()

    # Sessions keep the setting that they began with, as they keep the old primary after a failover.
    with connection.cursor() as cursor:
        cursor.execute("ALTER DATABASE postgres SET default_transaction_read_only = on")
        try:
            terminate_other_sessions()
            barrier.open()
            wait_until(
                lambda: database.fetch_all(
                    "SELECT 1 FROM pg_stat_activity WHERE application_name LIKE 'flowq:%'"
                )
            )
            assert_stays_true(1, lambda: not get_outcomes(job))
        finally:
            cursor.execute("ALTER DATABASE postgres RESET default_transaction_read_only")

    assert get_outcomes(job.wait(30)) == ["completed"]
    assert worker.stop() == 0 and not WorkerProcess.objects.exists()
    assert Job.objects.get().result == barrier.arrivals[0]
