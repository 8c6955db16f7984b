"""How many rows a claim reads when PostgreSQL's statistics are stale or dead rows remain."""

from contextlib import closing
from io import StringIO

import pytest
from django.core.management import CommandError, call_command
from django.db import connection, connections, transaction

from django_flowq import Job, task
from django_flowq.db import database
from django_flowq.db.backends.postgresql import prepared
from django_flowq.jobs import claim
from django_flowq.jobs.partition_scheduler import PartitionScheduler
from django_flowq.models.job import ExecutorType
from tests.worker import tasks
from tests.worker.support import PARTITION, create_claim_scope, wait_for_all_jobs

pytestmark = pytest.mark.postgres


@task(concurrency=100)
def run_limited() -> None: ...


def count_rows_read(action):
    """Return the result of `action`, and the tuples that it read from flowq_job and its indexes."""
    count = (
        "SELECT sum(pg_stat_get_xact_tuples_returned(oid)) FROM pg_class "
        "WHERE starts_with(relname, 'flowq_job')"
    )
    with transaction.atomic():
        ((before,),) = database.fetch_all(count)
        return action(), database.fetch_all(count)[0][0] - before


@pytest.mark.long
def test_claim_with_stale_statistics_reads_few_rows(transactional_db):
    scope = create_claim_scope()
    # Nothing else sees this transaction's rows, so autovacuum cannot bring the statistics up to date.
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("TRUNCATE flowq_job CASCADE; ANALYZE flowq_job")
        cursor.execute(
            "INSERT INTO flowq_job (id, stage, queue_name, task_name, payload) "
            "SELECT lpad(to_hex(number), 32, '0')::uuid, 1, 'default', %s, '{}' "
            "FROM generate_series(1, 1000000) number",
            [tasks.noop.name],
        )

        partitions, partition_row_count = count_rows_read(
            lambda: claim.get_active_partitions([ExecutorType.THREAD])
        )
        jobs, claim_row_count = count_rows_read(lambda: claim.claim_jobs(PARTITION, scope, 10))

        assert partitions == {PARTITION} and [job.id.int for job in jobs] == list(range(1, 11))
        assert partition_row_count < 10 and 10 <= claim_row_count < 100
        transaction.set_rollback(True)


@pytest.mark.parametrize("is_analyzed", [False, True], ids=["stale statistics", "analyzed"])
@pytest.mark.parametrize("is_limited", [False, True], ids=["plain", "limited"])
def test_claim_behind_another_tenants_backlog_reads_few_rows(db, is_analyzed, is_limited):
    with connection.cursor() as cursor:
        # Dead index entries from other tests would count as rows read.
        cursor.execute("TRUNCATE flowq_job CASCADE")
    handler = run_limited if is_limited else tasks.noop
    # Jobs without a tenant are found by a scan, which ends at once if they are first.
    handler.enqueue_many([{}] * 5)
    handler.using(tenant="a").enqueue_many([{}] * 3_000)
    handler.using(tenant="b").enqueue_many([{}] * 5)
    with connection.cursor() as cursor:
        # The planner settings of a worker's claims, which a test's transaction does not get.
        cursor.execute(prepared.IN_INDEX_ORDER + ("ANALYZE flowq_job" if is_analyzed else ""))
    scheduler = PartitionScheduler(create_claim_scope())
    scheduler.wake(PARTITION._replace(limited=is_limited))

    runs, row_count = count_rows_read(lambda: scheduler.claim_next(6))

    assert sorted(run.tenant for run in runs) == ["", "", "a", "a", "b", "b"] and row_count < 200


def test_claim_with_cursor_skips_dead_rows_of_old_snapshot(server, embed_worker):
    with closing(connections.create_connection("default")) as reader, reader.cursor() as cursor:
        cursor.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        cursor.execute("SELECT pg_backend_pid()")
        (backend_pid,) = cursor.fetchone()
        tasks.noop.enqueue_many([{}] * 20_000)
        worker = embed_worker()
        wait_for_all_jobs()
        worker.stop()
        tasks.noop.enqueue_many([{}] * 20)
        scope = create_claim_scope()

        first, head_row_count = count_rows_read(lambda: claim.claim_jobs(PARTITION, scope, 10))
        second, cursor_row_count = count_rows_read(
            lambda: claim.claim_jobs(PARTITION, scope, 10, after=first[-1])
        )

        assert len(first) == len(second) == 10 and not Job.objects.filter(status="pending").exists()
        assert head_row_count > 20_000 and cursor_row_count < 100
        with pytest.raises((CommandError, SystemExit)):
            call_command("flowq", "doctor", "--patience", "0.1s", stdout=(advice := StringIO()))
        assert any(str(backend_pid) in line and "snapshot" in line for line in advice.getvalue().splitlines())

    scheduler = PartitionScheduler(scope=None)
    scheduler.wake(PARTITION)
    state = scheduler.get_next_due(0)
    scheduler.record_claim(state, first, 10, started_at=0, ended_at=0.05)
    assert state.get_cursor(0.1).id == first[-1].id, "After a slow claim, the next ones resume."
    assert state.get_cursor(1.1) is None, (
        "Within a second, a claim restarts at the head, for late commits and priorities."
    )
