"""A database that refuses a worker's statements or connections."""

import re
import sqlite3
from contextlib import closing

import httpx
import pytest
from django.db import OperationalError, connection

from django_flowq import Attempt, DeadLetter, Job
from django_flowq.events import counters
from django_flowq.management import health_checks
from django_flowq.models import LifetimeCounter
from tests.support.processes import find_free_port
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import lock_tasks, tasks
from tests.worker.support import build_databases, get_outcomes, wait_for_all_jobs

pytestmark = pytest.mark.django_db(transaction=True)


def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


@pytest.fixture
def role_name(server):
    """A role that is no superuser, so that privileges and connection limits apply to it."""
    execute_sql("CREATE ROLE limited LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO limited")
    yield "limited"
    execute_sql(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity WHERE usename = 'limited'; "
        "DROP OWNED BY limited; DROP ROLE limited"
    )


@pytest.mark.postgres
def test_record_result_refused_fails_only_that_job(server, start_worker):
    execute_sql("ALTER TABLE flowq_job ADD CONSTRAINT no_result CHECK (1 / (result IS NULL)::int = 1)")
    try:
        start_worker()
        refused, accepted = tasks.get_pid.enqueue(), tasks.noop.enqueue()
        wait_for_status(accepted, "completed")
        assert "could not be recorded: DataError" in wait_for_status(refused, "failed").error
    finally:
        execute_sql("ALTER TABLE flowq_job DROP CONSTRAINT no_result")


@pytest.mark.sqlite
def test_flush_database_locked_writes_the_counts_later(monkeypatch):
    monkeypatch.setattr(counters, "is_buffering", True)
    counters.increment("completed", [("acme", "default")] * 3)
    execute_sql("PRAGMA busy_timeout = 0")
    with closing(sqlite3.connect(connection.settings_dict["NAME"])) as other_connection:
        other_connection.execute("BEGIN IMMEDIATE")
        with pytest.raises(OperationalError, match="database is locked"):
            counters.flush_counters()
    connection.close()

    counters.flush_counters()

    assert LifetimeCounter.objects.get(tenant="acme", metric="completed").value == 3


def get_stall_findings():
    return [
        finding.message
        for finding in health_checks.run_checks(60)
        if finding.level == "problem" and "cannot" in finding.message
    ]


@pytest.mark.long
@pytest.mark.postgres
@pytest.mark.parametrize(
    ("privilege", "expected_text"),
    [("INSERT ON flowq_attempt", "cannot record outcomes"), ("SELECT ON flowq_pause", "cannot claim jobs")],
    ids=["recording", "claiming"],
)
def test_work_privilege_revoked_reports_the_stall_and_completes_later(
    role_name, start_worker, privilege, expected_text
):
    port = find_free_port()
    flags = ("--health-port", port, "--health-host", "127.0.0.1")
    worker = start_worker(*flags, flowq={"LEASE": 6}, DATABASES=build_databases(USER=role_name))
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http:
        wait_until(lambda: http.get("/ready").status_code == 200)
        execute_sql(f"REVOKE {privilege} FROM {role_name}")
        tasks.get_pid.enqueue_many([{}] * 20)

        wait_until(lambda: re.search(f"{expected_text}: .*permission denied", worker.output))
        wait_until(lambda: http.get("/ready").status_code == 503)
        assert expected_text in wait_until(get_stall_findings)[0]

        execute_sql(f"GRANT {privilege} TO {role_name}")
        wait_until(lambda: http.get("/ready").status_code == 200 and not get_stall_findings())

    wait_for_all_jobs()
    assert all(job.result and get_outcomes(job) == ["completed"] for job in Job.objects.all())
    assert not DeadLetter.objects.exists()


@pytest.mark.long
@pytest.mark.postgres
@pytest.mark.parametrize("connection_limit", [13, 7])
def test_run_connections_limited_completes_jobs_with_a_warning(role_name, start_worker, connection_limit):
    execute_sql(f"ALTER ROLE {role_name} CONNECTION LIMIT {connection_limit}")
    worker = start_worker(DATABASES=build_databases(USER=role_name))
    lock_tasks.run_query.enqueue_many([{"seconds": 0.1}] * 16 + [{}] * 284)

    wait_for_all_jobs()

    assert list(Attempt.objects.values_list("outcome", flat=True)) == ["completed"] * 300
    assert "is at its connection limit" in worker.output


@pytest.mark.postgres
def test_reconnect_handlers_hold_every_connection_gives_them_to_the_worker(role_name, start_worker, barrier):
    start_worker(DATABASES=build_databases(USER=role_name))
    lock_tasks.run_query.enqueue_many([{"barrier": barrier}] * 8)
    barrier.wait_for_arrivals(8)

    execute_sql(f"ALTER ROLE {role_name} CONNECTION LIMIT 8")
    execute_sql(
        "SELECT pg_terminate_backend(pid, 10000) FROM pg_stat_activity "
        f"WHERE usename = '{role_name}' AND query NOT LIKE 'SELECT pg_sleep%'"
    )
    barrier.open()

    wait_for_all_jobs()
    assert get_outcomes(lock_tasks.run_query.enqueue().wait(30)) == ["completed"]
    assert Attempt.objects.count() == 9
