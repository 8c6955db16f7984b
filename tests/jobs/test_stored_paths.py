"""Dotted paths that rows store. Moving or renaming their targets changes what stored rows mean."""

import pytest
from django import tasks as django_tasks
from django.utils.module_loading import import_string

from django_flowq import PermanentError, task, testing
from django_flowq.tasks import registry
from tests.jobs.tasks import add


@django_tasks.task
def django_task():
    pass


@task
def return_unencodable():
    return object()


@task
def enqueue_over_capacity():
    add.using(queue_name="bounded").enqueue_many([{"a": 1}, {"a": 2}])


@task
def raise_permanent_error():
    raise PermanentError


@pytest.mark.parametrize(
    ("failing_task", "error_type"),
    [
        (raise_permanent_error, "PermanentError"),
        (return_unencodable, "django_flowq.tasks.results.UnstorableResult"),
        (enqueue_over_capacity, "django_flowq.jobs.backpressure.BatchExceedsCapacity"),
    ],
)
def test_dead_letter_of_flowq_error_keeps_error_type(db, configure, failing_task, error_type):
    """A new `error_type` splits a dead-letter pattern, so list it in CHANGELOG.md."""
    configure(QUEUES={"bounded": {"capacity": 1}})
    failing_task.enqueue()
    assert testing.run_next().dead_letter.error_type == error_type


@pytest.mark.once
def test_find_task_with_stored_adopter_registers_django_task(monkeypatch):
    """`find_task` suppresses ImportError, so a moved adopter would leave queued jobs without a handler."""
    adopter = "django_flowq.integrations.django_tasks.adopt"
    assert callable(import_string(adopter))
    monkeypatch.delitem(registry.tasks, django_task.module_path, raising=False)
    assert registry.find_task(django_task.module_path, {}) is None
    assert registry.find_task(django_task.module_path, {"adopter": adopter}).name == django_task.module_path
