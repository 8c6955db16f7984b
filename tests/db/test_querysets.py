import pytest
from django.db import connection

from django_flowq.db import querysets
from django_flowq.models import Job
from tests.monitoring.tasks import note


@pytest.fixture
def job_ids(db):
    return [note.using(tenant=tenant).enqueue().id for tenant in "aabbc"]


def get_cancelled_ids():
    return list(Job.objects.filter(status="cancelled").order_by("id").values_list("id", flat=True))


def test_iterate_id_pages_with_slice_evaluates_it_once(job_ids):
    pages = querysets.iterate_id_pages(Job.objects.order_by("-id")[:4], 2, finished_at=None)
    assert next(pages) == job_ids[1:3]
    note.enqueue()
    Job.objects.get(id=job_ids[3]).cancel()
    assert list(pages) == [job_ids[4:]]


def test_cancel_with_union_cancels_both_operands(job_ids):
    assert Job.objects.filter(tenant="a").union(Job.objects.filter(tenant="c")).cancel() == 3
    assert get_cancelled_ids() == [*job_ids[:2], job_ids[4]]


@pytest.mark.postgres
def test_cancel_with_distinct_on_preserves_selection(job_ids):
    assert Job.objects.order_by("tenant", "id").distinct("tenant").cancel() == 3
    assert get_cancelled_ids() == job_ids[::2]


def test_iterate_id_pages_with_concurrent_delete_terminates(job_ids):
    statements = []

    def delete_before_second_statement(execute, *statement):
        statements.append(statement)
        if len(statements) == 2:
            Job.objects.all().delete()
        return execute(*statement)

    with connection.execute_wrapper(delete_before_second_statement):
        assert list(querysets.iterate_id_pages(Job.objects.all(), 2)) == [job_ids[:2]]
