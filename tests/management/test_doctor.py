from datetime import timedelta

import pytest
from django.db import connection

from django_flowq import Concurrency, remote_task
from django_flowq.db import clock
from django_flowq.db.backends.postgresql import diagnostics
from django_flowq.db.backends.postgresql.listen_notify import PostgreSQLListener
from django_flowq.db.backends.sqlite import diagnostics as sqlite_diagnostics
from django_flowq.db.backends.sqlite.diagnostics import get_journal_mode
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs import leases
from django_flowq.management import health_checks
from django_flowq.models import Job
from django_flowq.tasks import registry
from django_flowq.testing import drain
from tests.monitoring.tasks import call_out, decline, note
from tests.support.pgbouncer import run_pgbouncer
from tests.support.waiting import wait_until


def get_findings(run_command, check, *arguments):
    return [
        f"{finding['level']}: {finding['message']} {finding['advice']}"
        for finding in run_command("doctor", "--json", *arguments).data
        if finding["check"] == check and finding["level"] != "ok"
    ]


def open_worker_lease(*queues):
    leases.open_lease(LeaseOwner(1, "host:1"), queues=queues, concurrency=1, async_concurrency=1)


def test_doctor_with_unserved_queue_reports_problem(run_command):
    open_worker_lease("default")
    note.enqueue()
    assert get_findings(run_command, "workers") == []
    note.using(queue_name="night mail").enqueue()
    result = run_command("doctor")
    assert result.code == 1
    assert "no worker serves night mail, which has 1 due job" in result.out
    assert "--queues 'night mail'" in result.out


def test_doctor_with_warnings_fails_only_if_strict(run_command):
    decline.enqueue()
    drain()
    open_worker_lease()
    run_command("pause", "default")
    result = run_command("doctor")
    assert (result.code, run_command("doctor", "--strict").code) == (0, 1)
    assert "1 job failed permanently" in result.out
    assert "default is paused" in result.out


def test_doctor_reports_late_jobs_late_schedules_and_expired_leases(run_command):
    open_worker_lease()
    note.enqueue()
    note.schedule("often", every=60)
    clock.advance_to(clock.now() + timedelta(minutes=10))
    assert "has been due for 10m" in get_findings(run_command, "backlog")[0]
    assert "often should have fired" in get_findings(run_command, "schedules")[0]
    assert "host:1" in get_findings(run_command, "workers")[-1]
    assert get_findings(run_command, "backlog", "--patience", "1h") == []


def test_doctor_with_unleased_remote_jobs_reports_problem(run_command, monkeypatch):
    monkeypatch.setattr(registry, "tasks", dict(registry.tasks))
    remote_task("ops.resize", queue_name="images").enqueue()
    remote_task("ops.encode", queue_name="videos", concurrency=Concurrency(1)).enqueue()
    open_worker_lease("default")
    assert get_findings(run_command, "workers") == []
    assert (
        "no remote worker is leasing from images"
        in get_findings(run_command, "workers", "--patience", "0")[0]
    )


@pytest.mark.postgres
def test_doctor_with_old_snapshot_names_backend(run_command, monkeypatch):
    # Other tests' transactions on this server are listed too, and may all be older.
    monkeypatch.setattr(diagnostics, "_MAX_REPORTED_SNAPSHOTS", 10_000)
    with connection.Database.connect(**connection.get_connection_params()) as other:
        other.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        other.execute("SELECT 'a secret'")
        remedy = f"pg_terminate_backend({other.info.backend_pid})"
        report = " ".join(get_findings(run_command, "snapshots", "--patience", "0"))
        assert remedy in report
        assert "a secret" not in report
        assert remedy not in " ".join(get_findings(run_command, "snapshots"))


@pytest.mark.postgres
def test_doctor_with_lost_notifications_warns(run_command, monkeypatch):
    monkeypatch.setattr(diagnostics, "_PROBE_TIMEOUT_SECONDS", 30)
    assert get_findings(run_command, "wake-ups") == []
    monkeypatch.setattr(PostgreSQLListener, "_receive_messages", lambda self: [])
    monkeypatch.setattr(diagnostics, "_PROBE_TIMEOUT_SECONDS", 0.1)
    assert "was not delivered" in get_findings(run_command, "wake-ups")[0]


@pytest.mark.postgres
def test_doctor_reports_dead_rows_and_disabled_autovacuum(run_command, transactional_db, monkeypatch):
    monkeypatch.setattr(health_checks, "_MIN_DEAD_ROWS", 100)
    connection.cursor().execute("ALTER TABLE flowq_job SET (autovacuum_enabled = off)")
    try:
        note.enqueue_many({} for _ in range(500))
        for priority in (1, 2):
            Job.objects.update(priority=priority)
        # A backend reports its counts as it exits.
        connection.close()
        report = wait_until(
            lambda: [finding for finding in get_findings(run_command, "bloat") if "flowq_job has" in finding]
        )
        assert "VACUUM (ANALYZE) flowq_job" in report[0]
        assert "autovacuum is off for flowq_job" in " ".join(get_findings(run_command, "bloat"))
    finally:
        connection.cursor().execute("ALTER TABLE flowq_job RESET (autovacuum_enabled)")


@pytest.mark.sqlite
def test_doctor_reports_unused_space_and_large_wal(run_command, transactional_db, monkeypatch):
    monkeypatch.setattr(health_checks, "_MIN_UNUSED_BYTES", 2**20)
    monkeypatch.setattr(health_checks, "_MAX_WAL_BYTES", 2**20)
    note.enqueue_many({"text": "x" * 100_000} for _ in range(100))
    assert "write-ahead log" in get_findings(run_command, "snapshots")[0]
    Job.objects.all().delete()
    assert "VACUUM" in get_findings(run_command, "bloat")[0]
    connection.cursor().execute("VACUUM")
    assert get_findings(run_command, "bloat") == []


def test_doctor_with_open_breaker_reports_it(run_command):
    call_out.enqueue()
    drain()
    call_out.enqueue()
    assert "ops.supplier has held its jobs" in get_findings(run_command, "breakers")[0]
    (queue,) = run_command("status", "--json").data["queues"]
    assert (queue["due"], queue["limited"], queue["scheduled"]) == (0, 1, 1)


@pytest.mark.postgres
def test_doctor_behind_pgbouncer_names_it(run_command, transactional_db, monkeypatch):
    with run_pgbouncer(connection.settings_dict["PORT"]) as port, monkeypatch.context() as patch:
        connection.close()
        patch.setitem(connection.settings_dict, "PORT", port)
        try:
            assert "PgBouncer" in get_findings(run_command, "wake-ups")[0]
        finally:
            connection.close()


@pytest.mark.sqlite
def test_doctor_with_rollback_journal_advises_wal(run_command, monkeypatch):
    assert get_journal_mode() == "wal"
    monkeypatch.setattr(sqlite_diagnostics, "get_journal_mode", lambda: "delete")
    assert "PRAGMA journal_mode=WAL" in get_findings(run_command, "sqlite")[-1]


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("version", "is_affected"),
    [
        *((version, True) for version in ("3.37.0", "3.44.5", "3.45.9", "3.50.6", "3.51.2")),
        *((version, False) for version in ("3.44.6", "3.50.7", "3.51.3", "3.53.0")),
    ],
)
def test_doctor_with_wal_reset_bug_names_version(run_command, monkeypatch, version, is_affected):
    monkeypatch.setattr(connection.Database, "sqlite_version_info", tuple(map(int, version.split("."))))
    assert (
        any(f"SQLite {version} has" in finding for finding in get_findings(run_command, "sqlite"))
        == is_affected
    )
