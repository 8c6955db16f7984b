"""A worker's prepared claims and outcomes, and the commit of an atomic job."""

import threading
from contextlib import closing

import pytest
from django.db import DatabaseError, connection, transaction

from django_flowq import Job, JobTimedOut
from django_flowq.db import database
from django_flowq.db.backends.postgresql import prepared, session_state
from django_flowq.jobs import claim, execute
from django_flowq.jobs.context import Runtime
from django_flowq.worker.process import interrupts
from tests.app.models import Entry
from tests.support.waiting import wait_until
from tests.worker import tasks
from tests.worker.support import PARTITION, create_claim_scope

pytestmark = pytest.mark.postgres

CREATE_BLOCKING_TRIGGER = """
    CREATE FUNCTION block_commit() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER block_commit AFTER INSERT ON flowq_attempt INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION block_commit()
"""


@pytest.fixture(autouse=True)
def scope(transactional_db, monkeypatch):
    monkeypatch.setattr(prepared, "in_worker", True)
    connection.close()
    yield create_claim_scope()
    connection.close()


def run_atomic_job(scope, mode, before_run=lambda run: None):
    job = tasks.atomic_write_with_mode.enqueue(mode)
    (run,) = claim.claim_jobs(PARTITION, scope, 1)
    before_run(run)
    execute.execute_job(run, Runtime(scope.owner, print, begin_commit=interrupts.begin_commit))
    job.refresh_from_db()
    return run, job, sorted(Entry.objects.values_list("label", flat=True))


def test_atomic_job_commits_with_completion_and_leaves_no_session_state(scope):
    statements = []
    with connection.execute_wrapper(lambda run, sql, *rest: (statements.append(sql), run(sql, *rest))[1]):
        run, job, labels = run_atomic_job(scope, "well")

    assert run.is_recorded
    assert (job.status, job.attempts.count(), labels) == ("completed", 1, ["after the commit", "written"])
    assert [session_state.needs_reset(sql) for sql in statements if "EXECUTE" in sql] == [False, False]


def test_atomic_job_with_lost_claim_commits_nothing(scope):
    run, job, labels = run_atomic_job(scope, "well", before_run=lambda run: Job.objects.update(holder=1))
    assert (run.is_recorded, run.failure.error_type, job.status, labels) == (
        False,
        "ClaimLost",
        "running",
        [],
    )


@pytest.mark.parametrize(
    ("mode", "error"), [("dangling", "IntegrityError"), ("rollback", "TransactionManagementError")]
)
def test_atomic_job_with_failing_commit_is_not_completed(scope, mode, error):
    run, job, labels = run_atomic_job(scope, mode)
    assert run.failure.error_type.endswith(error)
    assert (run.is_recorded, job.status, labels) == (False, "running", [])


def test_atomic_job_in_outer_transaction_rolls_back_with_it(scope):
    with transaction.atomic():
        assert run_atomic_job(scope, "well")[1].status == "completed"
        transaction.set_rollback(True)
    assert not Job.objects.exists() and not Entry.objects.exists()


def enter_slot(run):
    slot = interrupts.Slot()
    slot.thread_id, slot.connections = threading.get_ident(), [database.get_connection()]
    slot.enter(run)
    return slot


def run_with_blocked_commit(scope, action):
    """Call `action(run, slot, terminate_backend)` while a deferred trigger blocks the job's COMMIT."""
    blocker = connection.Database.connect(**connection.get_connection_params())
    backend_pid = connection.connection.info.backend_pid
    threads = []

    def call_action_when_blocked(run, slot):
        wait_until(lambda: blocker.execute("SELECT pg_blocking_pids(%s)", [backend_pid]).fetchone()[0])
        action(run, slot, lambda: blocker.execute("SELECT pg_terminate_backend(%s, 30000)", [backend_pid]))
        blocker.rollback()

    def block_commit(run):
        blocker.execute("SELECT pg_advisory_xact_lock(1)")
        threads.append(threading.Thread(target=call_action_when_blocked, args=(run, enter_slot(run))))
        threads[0].start()

    with closing(blocker):
        blocker.execute(CREATE_BLOCKING_TRIGGER)
        blocker.commit()
        try:
            outcome = run_atomic_job(scope, "well", before_run=block_commit)
            threads[0].join()
        finally:
            blocker.execute("DROP FUNCTION block_commit CASCADE")
            blocker.commit()
    return outcome


def test_timeout_during_commit_still_runs_callbacks(scope):
    run, job, labels = run_with_blocked_commit(
        scope, lambda run, slot, _: interrupts.interrupt(run, JobTimedOut, [slot])
    )

    assert run.interruption is JobTimedOut
    assert (run.is_recorded, job.status, labels) == (True, "completed", ["after the commit", "written"])


def test_disconnection_during_commit_fails_run_with_server_message(scope):
    run, job, labels = run_with_blocked_commit(
        scope, lambda run, slot, terminate_backend: terminate_backend()
    )

    assert "administrator command" in run.failure.message
    assert (run.is_recorded, job.status, labels) == (False, "running", [])


def test_execute_wrapper_receives_sql_and_parameters_separately(scope):
    statements = []
    with connection.execute_wrapper(lambda run, sql, *rest: (statements.append(sql), run(sql, *rest))[1]):
        _, job, _ = run_atomic_job(scope, "well")

    assert job.status == "completed" and sum("EXECUTE flowq_" in sql for sql in statements) == 2
    assert not any(str(job.id) in sql for sql in statements)


def test_atomic_job_with_lost_claim_causes_no_database_error(scope):
    def fail_on_error(execute, *arguments):
        try:
            return execute(*arguments)
        except DatabaseError as error:
            pytest.fail(str(error))

    with connection.execute_wrapper(fail_on_error):
        run, _, labels = run_atomic_job(scope, "well", before_run=lambda run: Job.objects.update(holder=1))
    assert (run.failure.error_type, labels) == ("ClaimLost", [])


def test_claim_restores_planner_settings(scope):
    tasks.noop.enqueue()
    assert claim.claim_jobs(PARTITION, scope, 1) and database.fetch_all("SHOW enable_seqscan") == [("on",)]
