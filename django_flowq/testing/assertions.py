"""Assertions about stored jobs, for a project's tests."""

from typing import Any

from django_flowq import json_codec
from django_flowq.db import database
from django_flowq.models import Attempt, Job
from django_flowq.models.job import JobStatus
from django_flowq.tasks.task import Task
from django_flowq.values import conversions

_MAX_LISTED_JOBS = 20


def assert_enqueued(task: Task[Any, Any], /, *, times: int | None = None, **arguments: Any) -> Job | None:
    """Assert that a job of `task` exists with these arguments among its own, and return the newest.

    With `times`, exactly that many must; `times=0` asserts that none does.
    """
    for name in arguments:
        task.definition.arguments.check_known(name)
    jobs = list(database.get_queryset(Job).filter(task_name=task.name).order_by("id"))
    decode = task.definition.arguments.decode
    matches = [
        job
        for job in jobs
        if arguments.items()
        <= decode(json_codec.encode(job.payload), job.payload_types, conversions.make_lazy_instance).items()
    ]
    if not matches if times is None else len(matches) != times:
        expected = "a job" if times is None else f"{times} jobs"
        raise AssertionError(
            f"Expected {expected} of {task.name} with {arguments}, and found {len(matches)}. "
            f"Its jobs have: {[job.payload for job in jobs[:_MAX_LISTED_JOBS]]}"
        )
    return matches[-1] if matches else None


def get_failed_jobs(task: Task[Any, Any] | None = None) -> list[Job]:
    """Return the jobs, of `task` or of all tasks, that have failed or wait for a retry, oldest first."""
    jobs = database.get_queryset(Job).filter(status__in=(JobStatus.FAILED, JobStatus.RETRYING))
    return list((jobs.filter(task_name=task.name) if task else jobs).order_by("id"))


def assert_no_failures() -> None:
    """Assert that `get_failed_jobs()` is empty. The message has each error, and the first job's traceback."""
    if jobs := get_failed_jobs():
        lines = [f"{job.task_name} {job.id} ({job.status}): {job.error}" for job in jobs[:_MAX_LISTED_JOBS]]
        attempts = database.get_queryset(Attempt).filter(job=jobs[0]).order_by("-number")
        traceback = attempts.values_list("traceback", flat=True).first() or ""
        raise AssertionError(
            "\n".join([f"Expected no failed jobs, and found {len(jobs)}:", *lines, traceback])
        )
