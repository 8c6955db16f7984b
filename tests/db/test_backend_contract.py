"""The contract of `Backend`. Every test runs on each dialect, and branches only on capabilities."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from datetime import UTC, datetime, timedelta
from uuid import uuid4

import pytest
from django.db import connection, connections

from django_flowq.db import clock, database, leases, locks, querysets, sizes
from django_flowq.db.queries import finalize, workflow_rows
from django_flowq.db.queries.claim import get_running_jobs
from django_flowq.db.queries.finalize import Transition
from django_flowq.db.queries.workflow_rows import WorkflowRow
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs.leases import open_lease
from django_flowq.models import Attempt, Job, Workflow
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db

TIMESTAMP = datetime(2030, 5, 6, 7, 8, 9, 123456, UTC)
AWKWARD_STRINGS = ["a'b", 'c"d', "e\\f", "100%", "{g,h}", "NULL", "é"]
OWNER = LeaseOwner(7, "worker")


@pytest.fixture
def backend():
    return database.get_backend()


def create_jobs(count, **fields):
    return Job.objects.bulk_create(Job(task_name="task", **fields) for _ in range(count))


def select_column(sql, params=()):
    return [row[0] for row in database.fetch_all(sql, params)]


def call_on_other_connection(function):
    def call_and_close():
        try:
            return function()
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as executor:
        return executor.submit(call_and_close).result(30)


def build_workflow_row(**values):
    workflow_id = uuid4().hex
    return workflow_rows.build_row(
        WorkflowRow,
        id=workflow_id,
        root_id=workflow_id,
        name="workflow",
        created_at=TIMESTAMP,
        initial_context="{}",
        **values,
    )


@pytest.mark.parametrize("count", [0, 1, 2])
def test_in_sql_with_uuids_matches_only_those(backend, count):
    expected = {job.id for job in create_jobs(3)[:count]}
    sql = f"SELECT id FROM flowq_job WHERE {backend.build_in_sql('id', '%s', 'uuid')}"
    assert set(map(database.to_uuid, select_column(sql, [backend.encode_list(expected)]))) == expected


def test_list_sql_with_special_characters_round_trips(backend):
    sql = f"SELECT given.value FROM {backend.build_list_sql('%s')}"
    assert select_column(sql, [backend.encode_list(AWKWARD_STRINGS)]) == AWKWARD_STRINGS


def test_json_rows_sql_returns_typed_columns(backend):
    rows = [(text, index + 0.5) for index, text in enumerate([*AWKWARD_STRINGS, None])]
    sql = backend.build_json_rows_sql(["text", "double precision"])
    assert database.fetch_all(sql, [database.encode_json(rows)]) == rows


def test_column_fragments_convert_stored_values(backend):
    (job,) = create_jobs(1, run_after=TIMESTAMP, tenant="é€")
    columns = [backend.build_epoch_sql("run_after"), backend.build_hex_sql("id")]
    columns.append(sizes.build_size_sql("tenant", "error"))
    (row,) = database.fetch_all(f"SELECT {', '.join(columns)} FROM flowq_job", ())
    assert row == (pytest.approx(TIMESTAMP.timestamp(), abs=1e-6, rel=0), job.id.hex, 5)
    hour = Job.objects.values_list(querysets.HourOf("run_after"), flat=True).get()
    assert hour == datetime(2030, 5, 6, 7, tzinfo=UTC)


def test_adapt_values_equal_what_the_orm_stores(backend):
    (job,) = create_jobs(1, run_after=TIMESTAMP)
    params = backend.adapt_values([job.id, TIMESTAMP], connection)
    assert select_column("SELECT count(*) FROM flowq_job WHERE id = %s AND run_after = %s", params) == [1]


def test_now_sql_after_advance_agrees_with_clock(backend):
    with clock.restore_offset():
        clock.advance_to(clock.now() + timedelta(days=3))
        before, params = backend.read_clock(), {}
        now = backend.build_epoch_sql(backend.build_now_sql(params))
        (seconds,) = select_column(f"SELECT {now}", params)
        assert before.timestamp() - 1e-5 <= seconds <= backend.read_clock().timestamp() + 1e-5
    assert before > clock.now() + timedelta(days=2)


def test_locking_fragments_update_first_rows(backend):
    job_ids = sorted(job.id for job in create_jobs(3))
    query = f"SELECT {backend.row_locator} FROM flowq_job ORDER BY id {backend.build_row_lock_sql(True)}"
    condition = backend.build_in_query_sql(backend.row_locator, backend.build_limit_sql(query, "%(limit)s"))
    sql = f"UPDATE flowq_job SET priority = 1 WHERE {condition} RETURNING id"
    rows = backend.fetch_prepared(sql, {"limit": 2})
    assert sorted(database.to_uuid(job_id) for (job_id,) in rows) == job_ids[:2]


def test_lateral_lock_sql_runs_query_for_each_value(backend):
    expected = {min(job.id for job in create_jobs(2, tenant=tenant)) for tenant in "ab"}
    create_jobs(1, tenant="c")
    query = "SELECT id FROM flowq_job WHERE tenant = given.value ORDER BY id LIMIT 1"
    sql = backend.build_lateral_lock_sql(backend.build_list_sql("%s"), query)
    assert set(map(database.to_uuid, select_column(sql, [backend.encode_list("ab")]))) == expected


def test_job_sample_of_small_table_is_complete(backend):
    create_jobs(5)
    source, weight = backend.build_job_sample_sql()
    assert (select_column(f"SELECT count(*) FROM {source}"), weight) == ([5], 1)


def test_update_column_sets_each_value_and_shared_values(backend):
    first, second, other = create_jobs(3, start_by=TIMESTAMP)
    later = TIMESTAMP + timedelta(days=1)
    backend.update_column(Job, "start_by", {first.id: later, second.id: None}, priority=4)
    stored = {job.id: (job.start_by, job.priority) for job in Job.objects.all()}
    assert stored == {first.id: (later, 4), second.id: (None, 4), other.id: (TIMESTAMP, 0)}


@pytest.mark.parametrize("change", [{"holder": 8}, {"runs": 1}])
def test_write_outcomes_skips_job_that_is_no_longer_owned(change):
    create_jobs(2, status="running", stage=None, holder=OWNER.id, started_at=clock.now())
    lost, owned = jobs = get_running_jobs(Job.objects.all())
    owned.result = '"done"'
    Job.objects.filter(id=lost.id).update(**change)
    assert finalize.write_outcomes(OWNER, Transition("completed", "completed"), jobs) == [owned]
    assert Job.objects.values_list("id", "result").get(status="completed") == (owned.id, "done")
    assert list(Attempt.objects.values_list("job_id", "number", "worker")) == [(owned.id, 1, OWNER.name)]


def test_write_rows_inserts_and_updates(backend):
    first, second = build_workflow_row(), build_workflow_row()
    assert backend.write_rows([first, second], {}, False) == []
    assert backend.write_rows([], {first: {"id": first.id, "retry_count": 2}}, False) == []
    loaded = workflow_rows.load_rows(WorkflowRow, [first.id, second.id], lock=True)
    assert {row.id: row.retry_count for row in loaded} == {first.id: 2, second.id: 0}


def test_insert_row_if_unique_with_duplicate_key_returns_false(backend):
    assert [backend.insert_row_if_unique(build_workflow_row(idempotency_key="key")) for _ in range(2)] == [
        True,
        False,
    ]
    assert Workflow.objects.count() == 1


def test_insert_with_writes_executes_deferred_writes(backend):
    writes = backend.write_rows([build_workflow_row()], {}, True)
    assert bool(writes) == backend.supports_combined_writes
    if writes:
        sql = (
            "INSERT INTO flowq_job (id, payload, task_name, queue_name, stage) "
            "VALUES (%s, '{}', 'task', 'default', 1) RETURNING task_name"
        )
        assert backend.insert_with_writes(connection, sql, [uuid4().hex], writes, None) == [("task",)]
    assert Workflow.objects.count() == 1


def test_copy_rows_stores_every_row_or_is_unsupported(backend):
    rows = [(uuid4().hex, "{}", name, "default", 1) for name in AWKWARD_STRINGS]
    with nullcontext() if backend.supports_copy else pytest.raises(NotImplementedError):
        backend.copy_rows(connection, "flowq_job (id, payload, task_name, queue_name, stage)", rows)
    expected_names = set(AWKWARD_STRINGS) if backend.supports_copy else set()
    assert set(Job.objects.values_list("task_name", flat=True)) == expected_names


def test_atomic_with_error_rolls_back(transactional_db):
    with pytest.raises(ZeroDivisionError), locks.atomic_read_committed():
        create_jobs(1)
        raise ZeroDivisionError
    assert not Job.objects.exists()


def test_named_lock_excludes_others_until_commit(backend, transactional_db):
    def try_locks():
        with database.atomic():
            return backend.try_acquire_lock("first"), backend.try_acquire_lock("second")

    with database.atomic():
        backend.acquire_locks(["first"], prefer_indexes=True)
        assert database.blocks_other_writers() == backend.has_global_write_lock
        if not backend.has_global_write_lock:
            assert call_on_other_connection(try_locks) == (False, True)
    assert call_on_other_connection(try_locks) == (True, True)


def test_extend_leases_changes_expiry_and_prevents_removal(backend, transactional_db):
    open_lease(OWNER, concurrency=1, async_concurrency=1)
    expires_at = TIMESTAMP.replace(microsecond=0)
    backend.extend_leases([OWNER.id], expires_at)
    leases.remove_lease(OWNER.id, if_expired_by=expires_at)
    assert [lease.expires_at for lease in leases.get_leases()] == [expires_at]
    leases.remove_lease(OWNER.id, if_expired_by=expires_at + timedelta(seconds=1))
    assert leases.get_leases() == []


def test_terminate_sessions_with_unused_tag_ends_nothing(backend):
    assert backend.terminate_sessions(connection, "flowq:unused") == (0, [])


def test_commit_is_detected_by_notification_or_data_version(backend, transactional_db):
    if not backend.has_notifications:
        version = backend.get_data_version()
        call_on_other_connection(lambda: create_jobs(1))
        assert backend.get_data_version() != version
        return
    expected, received = [f"{index:0100}" for index in range(200)], []
    with closing(backend.create_listener("flowq_contract", 60)) as listener:
        wait_until(lambda: listener.read_messages() or listener.connect_count)
        backend.notify("flowq_contract", expected)
        wait_until(lambda: received.extend(listener.read_messages()) or len(received) >= len(expected))
    assert received == expected


def test_diagnostics_of_healthy_database_report_sizes_and_no_fault(backend):
    create_jobs(1)
    assert any(table.total_bytes for table in backend.diagnostics.get_table_statistics())
    assert not backend.diagnostics.is_activity_hidden()
    assert backend.diagnostics.probe_notifications() is None
    assert backend.check_driver(connection) == []
