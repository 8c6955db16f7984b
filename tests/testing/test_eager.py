from contextlib import suppress

import pytest
from django.db import transaction

from django_flowq import Flow, InvalidOption, Job, task, testing
from tests.jobs.tasks import add, explode


@pytest.mark.parametrize(
    "_mode", [pytest.param(mode, marks=pytest.mark.django_db(transaction=mode)) for mode in (False, True)]
)
def test_run_eagerly_at_commit_waits_for_the_outermost_block(_mode):
    with testing.run_eagerly():
        assert add.enqueue(1).return_value == 2
        with transaction.atomic():
            with transaction.atomic():
                job = add.enqueue(2)
            assert Job.objects.get(id=job.id).status == "pending"
        assert job.return_value == 3
        with suppress(KeyError), transaction.atomic():
            add.enqueue(3)
            raise KeyError
    assert add.enqueue(4).status == "pending"
    assert Job.objects.count() == 3


def test_run_eagerly_at_enqueue_runs_inside_the_transaction(db):
    with testing.run_eagerly("enqueue"), transaction.atomic():
        assert add.enqueue(1).return_value == 2
        (job_id,) = add.enqueue_many([{"a": 2}])
        assert Job.objects.get(id=job_id).return_value == 3
        assert Flow("eager").step("sum", add.prepare(1)).start().status == "completed"
        assert add.using(run_after=60).enqueue(1).status == "pending"


@testing.run_eagerly()
def test_run_eagerly_with_nested_enqueue_runs_it_after_the_handler(db):
    calls = []

    @task
    def count_down(number: int):
        if number:
            count_down.enqueue(number - 1)
        calls.append(number)

    count_down.enqueue(2)
    assert calls == [2, 1, 0]


def test_run_eagerly_with_raise_errors_raises_from_enqueue(db):
    with testing.run_eagerly(raise_errors=True), pytest.raises(RuntimeError, match="seen"):
        explode.enqueue("seen")


def test_run_eagerly_with_unknown_mode_raises():
    with pytest.raises(InvalidOption, match="expected 'commit' or 'enqueue'"), testing.run_eagerly("now"):
        pass
