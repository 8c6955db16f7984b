"""Database configurations: poolers, roles, isolation levels, routers and SQLite's defaults."""

import os
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import psycopg
import pytest
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from django_flowq import Attempt, Flow, Job
from django_flowq.models import WorkerProcess
from tests.app.models import Entry
from tests.support.pgbouncer import run_pgbouncer
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.worker.support import (
    assert_stays_true,
    build_databases,
    get_outcomes,
    get_sleeping_queries,
    terminate_other_sessions,
    wait_for_all_jobs,
)


def assert_every_feature_works(worker, create_barrier):
    """Exercise each feature through `worker`, which is already running."""
    jobs = [
        tasks.write.enqueue("plain"),
        tasks.async_write.using(run_after=0.1).enqueue("async"),
        tasks.fail_first.enqueue(),
        tasks.run_limited.enqueue(),
        tasks.run_batch.enqueue(1),
        tasks.atomic_write.enqueue("atomic", barrier := create_barrier()),
        Flow.chain("chain", tasks.get_pid, tasks.async_get_pid).start(),
    ]
    schedule = tasks.noop.schedule("often", every=0.2)
    barrier.wait_for_arrivals()
    wait_until(schedule.jobs.filter(status="completed").exists)
    schedule.pause()
    barrier.open()
    assert [job.wait(30).status for job in jobs] == ["completed"] * len(jobs)
    assert get_outcomes(jobs[5]) == ["completed"]
    assert sorted(Entry.objects.values_list("label", flat=True)) == ["async", "atomic", "plain"]
    assert tasks.call_exit.enqueue().wait(30).status == "failed"

    query_job = tasks.query_forever.enqueue()
    (abandoned,) = wait_until(get_sleeping_queries)
    os.kill(worker.get_worker_processes()[0].pid, signal.SIGKILL)
    wait_until(lambda: set(get_sleeping_queries()) - {abandoned})
    assert len(get_sleeping_queries()) == 1, "The retry ran beside the dead process's query."
    query_job.cancel()
    assert get_outcomes(query_job.wait(30)) == ["lost", "cancelled"]
    wait_until(lambda: not get_sleeping_queries())
    assert worker.stop() == 0 and "met an error" not in worker.output


@pytest.mark.postgres
@pytest.mark.needs("pgbouncer")
def test_worker_behind_pgbouncer_supports_every_feature(server, reconnect, start_worker, create_barrier):
    with run_pgbouncer(server.port) as port, reconnect(PORT=port, DISABLE_SERVER_SIDE_CURSORS=True):
        assert_every_feature_works(start_worker(), create_barrier)


@pytest.mark.postgres
@pytest.mark.needs("pgbouncer")
def test_recovery_behind_pgbouncer_ends_only_the_dead_process_transaction(
    server, reconnect, start_worker, barrier
):
    with run_pgbouncer(server.port) as port, reconnect(PORT=port), ExitStack() as stack:
        worker = start_worker()
        wrapped, *sent = tasks.capture_statements.enqueue().wait(30).result
        assert wrapped == "SELECT current_query()"
        assert [sql.startswith("/* flowq:") for sql in sent] == [True, True]
        job = tasks.atomic_write.enqueue("once", barrier)
        barrier.wait_for_arrivals()
        # Enough to take over server connections that the worker process has used.
        url = f"postgres://postgres@127.0.0.1:{port}/postgres"
        other_sessions = [stack.enter_context(psycopg.connect(url)) for _ in range(5)]
        transactions = [session.execute("SELECT txid_current()").fetchone() for session in other_sessions]

        os.kill(worker.get_worker_processes()[0].pid, signal.SIGKILL)
        barrier.open()

        assert get_outcomes(job.wait(30)) == ["lost", "completed"]
        assert [
            session.execute("SELECT txid_current()").fetchone() for session in other_sessions
        ] == transactions


@pytest.mark.postgres
def test_worker_with_server_binding_role_and_repeatable_read_supports_every_feature(
    server, reconnect, start_worker, create_barrier
):
    with connection.cursor() as cursor:
        cursor.execute(
            "CREATE ROLE owner; CREATE ROLE login LOGIN NOINHERIT IN ROLE owner; "
            "GRANT ALL ON ALL TABLES IN SCHEMA public TO owner; "
            "GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO owner"
        )
    binding = {"server_side_binding": True, "prepare_threshold": 0}
    options = {**binding, "isolation_level": 3, "assume_role": "owner"}

    with reconnect(OPTIONS=binding):
        assert_every_feature_works(
            start_worker(DATABASES=build_databases(USER="login", OPTIONS=options)), create_barrier
        )


@pytest.mark.postgres
def test_worker_with_routers_uses_the_write_alias(server, reconnect, start_program):
    with reconnect(NAME="template1"), connection.cursor() as cursor:
        terminate_other_sessions()
        for name in ("queue", "replica"):
            cursor.execute(f"CREATE DATABASE {name} TEMPLATE postgres")
    aliases = build_databases() | {
        name: build_databases(NAME=name)["default"] for name in ("queue", "replica")
    }

    # Nothing is replicated to this replica, which simulates unbounded lag.
    script = start_program(
        "-m", "tests.worker.routed", DATABASES=aliases, DATABASE_ROUTERS=["tests.worker.routed.Router"]
    )

    assert script.wait() == 0, script.output
    assert "met an error" not in script.output


@pytest.mark.long
@pytest.mark.sqlite
def test_sqlite_with_default_locking_serves_two_workers_and_web_writers(reconnect, start_worker, tmp_path):
    with closing(sqlite3.connect(tmp_path / "plain.sqlite3")) as copy:
        connection.ensure_connection()
        connection.connection.backup(copy)
        copy.execute("PRAGMA journal_mode=DELETE")

    def read_then_write():
        with transaction.atomic():
            return Entry.objects.create(label="request", data=Entry.objects.count())

    def enqueue(first):
        try:
            for number in range(first, first + 25):
                (tasks.atomic_write if number % 2 else tasks.write).enqueue(f"job {number}")
        finally:
            connection.close()

    # Locking is at its defaults. On a slow disk, waiting for fsync would use up the writers' five seconds.
    with reconnect(NAME=str(tmp_path / "plain.sqlite3"), OPTIONS={"init_command": "PRAGMA synchronous=OFF"}):
        workers = [start_worker(flowq={"LEASE": 3}) for _ in range(2)]
        wait_until(lambda: WorkerProcess.objects.count() == 2)
        assert_stays_true(1.5, read_then_write)

        with ThreadPoolExecutor(4) as executor:
            list(executor.map(enqueue, range(0, 100, 25)))
        wait_for_all_jobs()

        labels = list(Entry.objects.exclude(label="request").values_list("label", flat=True))
        assert len(labels) == len(set(labels)) == Attempt.objects.filter(outcome="completed").count() == 100
        assert [worker.stop() for worker in workers] == [0, 0]
        assert not any("met an error" in worker.output for worker in workers)


@pytest.mark.once
def test_start_without_autocommit_is_refused(reconnect):
    with reconnect(AUTOCOMMIT=False), pytest.raises(CommandError, match="needs AUTOCOMMIT"):
        call_command("runworker", "--burst")


@pytest.mark.once
def test_start_without_tables_is_refused(reconnect, tmp_path):
    with reconnect(NAME=str(tmp_path / "empty.sqlite3")), pytest.raises(CommandError, match="migrate"):
        call_command("runworker", "--burst")


def test_enqueue_with_one_idempotency_key_on_twenty_connections_creates_one_job(transactional_db):
    def request(number):
        try:
            if number % 2:
                return tasks.noop.using(idempotency_key="same").enqueue().id
            with transaction.atomic():
                job = tasks.noop.using(idempotency_key="same").enqueue()
                Entry.objects.create(label="the transaction is still usable")
            return job.id
        finally:
            connection.close()

    with ThreadPoolExecutor(20) as executor:
        with transaction.atomic():
            # Hold the key until the other sessions are blocked on it, and then roll back.
            tasks.noop.using(idempotency_key="same").enqueue()
            job_ids = executor.map(request, range(20))
            wait_until(lambda: connection.vendor == "sqlite" or count_blocked_sessions() == 20)
            transaction.set_rollback(True)
        assert set(job_ids) == {Job.objects.get().id}
    assert Entry.objects.count() == 10


def count_blocked_sessions():
    with connection.cursor() as cursor:
        cursor.execute(
            "SELECT count(DISTINCT pid) FROM pg_locks "
            "WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        )
        return cursor.fetchone()[0]
