"""A connection that enqueues repeatedly prepares its INSERT, with no other change in behaviour."""

from datetime import timedelta

import pytest
from django.db import IntegrityError, OperationalError, connection, transaction
from django.forms import model_to_dict

from django_flowq import Job
from django_flowq.db import database
from tests.jobs.tasks import add, echo

pytestmark = pytest.mark.postgres


def count_prepared_executions():
    return database.fetch_all(
        "SELECT coalesce(sum(generic_plans + custom_plans), 0) FROM pg_prepared_statements"
    )[0][0]


def execute_sql(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)


@pytest.fixture(autouse=True)
def prepare_insert(transactional_db):
    connection.close()
    for number in range(10):
        add.enqueue(number)
    assert count_prepared_executions()
    Job.objects.all().delete()
    yield
    connection.close()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"priority": -3, "tenant": "o'hara %s \\", "metadata": {"é": "$1"}, "timeout": None},
        {"run_after": timedelta(hours=1), "start_by": timedelta(hours=2), "timeout": 0.25},
        {"idempotency_key": "100%"},
    ],
)
def test_prepared_insert_with_options_stores_them_unchanged(options):
    execution_count = count_prepared_executions()
    job = echo.using(**options).enqueue("it's ☃ \\ %s")

    assert count_prepared_executions() == execution_count + 1
    assert model_to_dict(job) == model_to_dict(Job.objects.get())
    assert job.payload == {"value": "it's ☃ \\ %s"}


def test_prepared_insert_with_duplicate_key_returns_existing_job():
    first, second = (add.using(idempotency_key="once").enqueue(1) for _ in range(2))
    assert (second.id, second.is_duplicate, Job.objects.count()) == (first.id, True, 1)


@pytest.mark.parametrize("reset", ["DISCARD ALL", "DEALLOCATE ALL"])
def test_enqueue_after_session_reset_stores_job(reset):
    execute_sql(reset)
    with transaction.atomic():
        add.enqueue(1)
    add.enqueue(2)
    add.enqueue(3)
    assert Job.objects.count() == 3


def test_prepared_insert_on_error_raises_django_exception():
    execute_sql("ALTER TABLE flowq_job ADD CONSTRAINT max_priority CHECK (priority < 5)")
    try:
        with pytest.raises(IntegrityError, match="max_priority"):
            add.using(priority=5).enqueue(1)
    finally:
        execute_sql("ALTER TABLE flowq_job DROP CONSTRAINT max_priority")
    add.enqueue(2)

    with connection.copy().temporary_connection() as other:
        other.execute("SELECT pg_terminate_backend(%s, 30000)", [connection.connection.info.backend_pid])
    with pytest.raises(OperationalError):
        add.enqueue(3)
    connection.close_if_unusable_or_obsolete()
    add.enqueue(4)
    assert sorted(job.payload["a"] for job in Job.objects.all()) == [2, 4]


def test_prepared_insert_with_failing_commit_raises():
    execute_sql("ALTER TABLE flowq_job ADD CONSTRAINT at_commit UNIQUE (priority) INITIALLY DEFERRED")
    try:
        add.enqueue(1)
        with pytest.raises(IntegrityError, match="at_commit"):
            add.enqueue(2)
    finally:
        execute_sql("ALTER TABLE flowq_job DROP CONSTRAINT at_commit")


def test_enqueue_after_column_type_change_stores_job():
    # With a key, so that neither includes a NOTIFY and both are the same statement.
    add.using(idempotency_key="before").enqueue(0)
    execute_sql("ALTER TABLE flowq_job ALTER payload TYPE jsonb USING payload::jsonb")
    try:
        job = add.using(idempotency_key="after").enqueue(1)
    finally:
        execute_sql("ALTER TABLE flowq_job ALTER payload TYPE text")
    assert Job.objects.get(id=job.id).payload == {"a": 1}


def test_enqueue_with_execute_wrapper_or_query_log_exposes_insert(django_assert_num_queries):
    statements = []
    with connection.execute_wrapper(lambda run, sql, *rest: (statements.append(sql), run(sql, *rest))[1]):
        add.enqueue(1)
    assert [sql.split()[0] for sql in statements] == ["INSERT"]
    with django_assert_num_queries(1):
        add.enqueue(2)


def test_enqueue_in_pipeline_mode_stores_job():
    with connection.connection.pipeline():
        job = add.enqueue(1)
    assert Job.objects.get() == job
