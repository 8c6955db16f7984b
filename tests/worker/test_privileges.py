"""Database users with limited privileges, and with settings that only the server knows."""

from contextlib import closing, contextmanager
from io import StringIO

import psycopg
import pytest
from django.core.management import call_command
from django.db import connection

from django_flowq import Job
from django_flowq.jobs import claim, leases
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.worker.support import PARTITION, create_claim_scope

pytestmark = pytest.mark.postgres

VIEW = "SELECT ON pg_stat_activity"
FUNCTION = "EXECUTE ON FUNCTION pg_stat_get_activity"


def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


@pytest.fixture(autouse=True)
def roles(server):
    execute_sql(
        "CREATE ROLE app; CREATE ROLE host_a LOGIN IN ROLE app; "
        "CREATE ROLE host_b LOGIN NOINHERIT IN ROLE app; GRANT ALL ON ALL TABLES IN SCHEMA public TO app; "
        "GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO app"
    )
    yield
    execute_sql(f"GRANT {VIEW} TO PUBLIC; GRANT {FUNCTION} TO PUBLIC")
    execute_sql("DROP OWNED BY app; DROP ROLE app, host_a, host_b")


@contextmanager
def open_abandoned_transaction(server, user):
    """Yield the lease owner of a running job, and a session with its tag that is in a transaction."""
    scope = create_claim_scope()
    tasks.noop.enqueue()
    claim.claim_jobs(PARTITION, scope, 1)
    label = f"flowq:{scope.owner.id:x}"
    with closing(psycopg.connect(server.url, user=user, application_name=label)) as session:
        session.execute("SELECT txid_current()")
        yield scope.owner, session


def is_connected(session):
    try:
        return bool(session.execute("SELECT 1"))
    except psycopg.OperationalError:
        return False


@pytest.mark.parametrize(
    ("lost_user", "setup_sql", "expected_warning"),
    [
        ("host_a", "GRANT pg_signal_backend TO app", None),
        ("host_a", "ALTER ROLE host_b INHERIT; GRANT host_a TO host_b", None),
        ("host_a", "SELECT 1", "of user 'host_a'"),
        ("postgres", "GRANT pg_signal_backend TO app", "of user 'postgres'"),
        ("host_b", f"REVOKE {VIEW} FROM PUBLIC", None),
        ("host_b", f"REVOKE {FUNCTION} FROM PUBLIC", "pg_stat_get_activity"),
    ],
    ids=["assumed role", "login role", "no privilege", "superuser", "view revoked", "function revoked"],
)
def test_release_with_limited_privileges_recovers_and_ends_or_reports_the_transaction(
    server, reconnect, caplog, lost_user, setup_sql, expected_warning
):
    execute_sql(setup_sql)
    with open_abandoned_transaction(server, lost_user) as (owner, session):
        with reconnect(USER="host_b", OPTIONS={"assume_role": "app"}):
            wait_until(lambda: leases.release_lease(owner))

        assert Job.objects.get().status == "pending"
        assert is_connected(session) == bool(expected_warning)
    warnings = [message for message in caplog.messages if "may block" in message]
    assert [expected_warning in message for message in warnings] == ([True] if expected_warning else [])


def test_release_with_a_role_set_by_the_server_ends_the_transaction(server, reconnect):
    execute_sql("ALTER ROLE host_b SET role = app")
    with open_abandoned_transaction(server, "host_b") as (owner, session):
        with reconnect(USER="host_b"):
            wait_until(lambda: leases.release_lease(owner))
        assert not is_connected(session)


def test_atomic_progress_with_repeatable_read_set_by_the_server_completes(
    start_worker, reconnect, create_barrier
):
    execute_sql("ALTER ROLE host_a SET default_transaction_isolation = 'repeatable read'")
    atomic_barrier, plain_barrier = create_barrier(), create_barrier()
    with reconnect(USER="host_a"):
        worker = start_worker()
        job = tasks.atomic_write.using(max_attempts=1).enqueue("row", atomic_barrier)
        atomic_barrier.wait_for_arrivals()
        # Once later progress is stored, the recorder has handled that of `job` too.
        tasks.report_progress.enqueue(plain_barrier)
        wait_until(Job.objects.exclude(id=job.id).filter(progress__isnull=False).exists)
        atomic_barrier.open(), plain_barrier.open()
        assert job.wait(30).status == "completed"
        worker.stop()


def test_doctor_with_the_activity_view_revoked_names_the_privilege(reconnect):
    execute_sql(f"REVOKE {VIEW} FROM PUBLIC")
    with reconnect(USER="host_a"):
        call_command("flowq", "doctor", stdout=(output := StringIO()))
    assert "pg_stat_activity" in output.getvalue()
