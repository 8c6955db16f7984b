"""A debounced job that was claimed, and released before it started."""

import pytest
from django.db import transaction

from django_flowq import Debounce, Job, task, testing
from tests.limits.support import run_in_thread


@pytest.fixture
def reindex():
    @task(debounce=Debounce(0, key="doc"))
    def reindex(doc: int, version: int) -> int:
        return version

    return reindex


def drain_results():
    testing.drain()
    return list(Job.objects.order_by("id").values_list("result", flat=True))


def test_released_job_merges_later_calls_again(worker, reindex):
    job = reindex.enqueue(1, 1)
    for version in (2, 3):
        worker.release(worker.claim())
        assert reindex.enqueue(1, version) == job
    assert drain_results() == [3]


def test_released_job_leaves_key_to_newer_job(worker, reindex):
    reindex.enqueue(1, 1)
    runs = worker.claim()
    newer = reindex.enqueue(1, 2)
    worker.release(runs)
    assert reindex.enqueue(1, 3) == newer
    assert drain_results() == [1, 3]


def test_released_job_with_cancel_request_merges_no_calls(worker, reindex):
    job = reindex.enqueue(1, 1)
    runs = worker.claim()
    job.cancel()
    worker.release(runs)
    assert reindex.enqueue(1, 2) != job


@pytest.mark.postgres
def test_release_does_not_wait_for_producer_transaction(transactional_db, worker, reindex):
    reindex.enqueue(1, 1)
    runs = worker.claim()
    with transaction.atomic():
        reindex.enqueue(1, 2)
        run_in_thread(lambda: worker.release(runs)).result(30)
    assert drain_results() == [1, 2]
