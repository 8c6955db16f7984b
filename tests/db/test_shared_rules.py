"""A rule that SQL, querysets and Python each express must give the same result in every form."""

from datetime import UTC, datetime, timedelta
from itertools import product

import pytest

from django_flowq.db import database, job_state, pauses
from django_flowq.db.instances import build_instance
from django_flowq.db.partitions import CLAIM_ORDER, CLAIM_ORDER_SQL, get_claim_order_key
from django_flowq.db.queries import claim, workflow_rows
from django_flowq.models import Job, Pause, Workflow
from django_flowq.models.job import RANK

pytestmark = pytest.mark.django_db

TIMESTAMP = datetime(2030, 1, 1, tzinfo=UTC)
RUNNING = {"status": "running", "stage": None, "started_at": TIMESTAMP}


def select_ids(clause, params=None):
    return [
        database.to_uuid(row[0]) for row in database.fetch_all(f"SELECT id FROM flowq_job {clause}", params)
    ]


def test_claim_order_forms_agree():
    for priority, seconds, _ in product((0, 5, -5), (1, 0), range(2)):
        run_after = TIMESTAMP + timedelta(seconds=seconds)
        Job.objects.create(task_name="task", priority=priority, run_after=run_after, holder=1, **RUNNING)
    jobs = sorted(
        Job.objects.all(),
        key=lambda job: get_claim_order_key(job.priority, job.run_after.timestamp(), job.id),
    )
    expected = [job.id for job in jobs]
    assert (jobs[0].priority, jobs[0].run_after) == (5, TIMESTAMP)
    assert [job.id for job in Job.objects.order_by(*CLAIM_ORDER)] == expected
    assert select_ids(f"ORDER BY {CLAIM_ORDER_SQL}") == expected
    assert [job.id for job in claim.get_running_jobs(Job.objects.all())] == expected


def test_ranked_indexes_end_with_claim_order():
    suffixes = [
        tuple(
            getattr(expression, "name", expression) for expression in index.expressions[-len(CLAIM_ORDER) :]
        )
        for index in Job._meta.indexes
        if RANK in index.expressions
    ]
    assert set(suffixes) == {CLAIM_ORDER}


@pytest.mark.parametrize(("run_count", "expected_count"), [(None, 2), (0, 1)])
def test_ownership_forms_agree(run_count, expected_count):
    for owner_id, runs in product((1, 2), (0, 1)):
        Job.objects.create(task_name="task", holder=owner_id, runs=runs, **RUNNING)
    Job.objects.create(task_name="task", holder=1, status="completed", stage=None, finished_at=TIMESTAMP)
    expected = {job.id for job in Job.objects.filter(job_state.build_ownership_filter(1, run_count))}
    condition = job_state.build_ownership_sql("flowq_job", None if run_count is None else "%(runs)s")
    assert len(expected) == expected_count
    assert set(select_ids(f"WHERE {condition}", {"holder": 1, "runs": run_count})) == expected


@pytest.mark.parametrize(("failure_count", "limit_key"), [(0, None), (2, "key")])
def test_waiting_status_and_due_stage_forms_agree(failure_count, limit_key):
    Job.objects.create(task_name="task", failures=failure_count, gate=limit_key, stage=2)
    stage = job_state.get_due_stage(limit_key)
    rows = database.fetch_all(
        f"SELECT {job_state.WAITING_STATUS_SQL}, {job_state.DUE_STAGE_SQL} FROM flowq_job"
    )
    assert rows == [(job_state.get_waiting_status(failure_count), stage)]
    assert Job.objects.values_list(job_state.DUE_STAGE, flat=True).get() == stage


def test_pause_filter_forms_agree():
    Pause.objects.create(queue_name="all", tenant=None, created_at=TIMESTAMP)
    Pause.objects.create(queue_name="one", tenant="a", created_at=TIMESTAMP)
    paused = set()
    is_unpaused = (
        f"{pauses.build_queue_unpaused_sql('%(queue)s')} AND {pauses.build_tenant_unpaused_sql('%(queue)s')}"
    )
    for queue_name, tenant in product(("all", "one", "none"), ("a", "b", "")):
        job = Job.objects.create(task_name="task", queue_name=queue_name, tenant=tenant)
        is_paused = queue_name == "all" or (queue_name, tenant) == ("one", "a")
        assert Pause.objects.filter(pauses.build_pause_filter(queue_name, tenant)).exists() == is_paused
        assert (job.id not in select_ids(f"WHERE {is_unpaused}", {"queue": queue_name})) == is_paused
        paused |= {job.id} if is_paused else set()
    assert set(select_ids(f"WHERE {pauses.IS_JOB_PAUSED_SQL}")) == paused


def test_build_row_with_field_missing_from_struct_raises():
    class IncompleteRow(workflow_rows.Row):
        model = Workflow

    with pytest.raises(TypeError, match="steps_total"):
        workflow_rows.build_row(IncompleteRow, id="0")


def test_build_instance_equals_loaded_row(django_assert_num_queries):
    values = {"task_name": "task", "queue_name": "default", "stage": 1}
    values |= {"created_at": TIMESTAMP, "run_after": TIMESTAMP}
    job = Job.objects.get(id=Job.objects.create(payload={"n": 1}, **values).id)
    with django_assert_num_queries(0):
        built = build_instance(Job, values | {"id": job.id.hex, "payload": '{"n":1}'}, "default")
        for field in Job._meta.concrete_fields:
            assert getattr(built, field.attname) == getattr(job, field.attname), field.attname
