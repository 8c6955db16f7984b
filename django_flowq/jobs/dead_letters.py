"""Creates the dead letters of permanently failed jobs. `finalize` and `terminate` call it."""

import hashlib
import logging
import re
from typing import Any, NamedTuple

from django.core.exceptions import ImproperlyConfigured

from django_flowq import conf
from django_flowq.db import clock, database
from django_flowq.db.records import Failure
from django_flowq.exceptions import DecryptionError
from django_flowq.jobs import rows
from django_flowq.limits import digest_key, stopped_keys
from django_flowq.models import DeadLetter, Job
from django_flowq.models.dead_letter import Reason
from django_flowq.tasks import registry
from django_flowq.tasks.task import Task

logger = logging.getLogger("django_flowq")

_MAX_PATTERN_LENGTH = 300
_VARIABLE_PART = re.compile(
    r"""[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}    # a UUID
      | \b[\w.+-]+@[\w.-]+                             # an address
      | \b(?=\w*\d)\w+(?:[.,:-]\d+)*                   # a number, a date, or an id with a digit in it
    """,
    re.IGNORECASE | re.VERBOSE,
)


class FailedJob(NamedTuple):
    job: Job
    reason: Reason
    failure: Failure


def create_dead_letters(failed_jobs: list[FailedJob]) -> None:
    """Insert the dead letters and their hooks' jobs. Call it in the transaction that fails the jobs."""
    now = clock.now()
    letters = database.get_queryset(DeadLetter).bulk_create(
        DeadLetter(
            job=job,
            created_at=now,
            reason=reason,
            queue_name=job.queue_name,
            task_name=job.task_name,
            tenant=job.tenant,
            error_type=failure.error_type,
            message=failure.message,
            location=failure.location,
            pattern=_hash_pattern(failure, job.is_encrypted),
        )
        for job, reason, failure in failed_jobs
    )
    stopped_keys.stop_keys(letters)
    calls = []
    for letter in letters:
        if hook := _get_hook_task(letter.job):
            call = hook.using(tenant=letter.tenant).prepare_callback(letter)
            calls.append(call.with_links(**rows.mark_encrypted(call.links)) if letter.is_encrypted else call)
    rows.enqueue_internal(calls)


def mask_variable_parts(message: str) -> str:
    """Replace the ids and numbers in `message`, so that one fault has the same text for every job."""
    return _VARIABLE_PART.sub("#", message[: 4 * _MAX_PATTERN_LENGTH])[:_MAX_PATTERN_LENGTH]


def _hash_pattern(failure: Failure, is_encrypted: bool) -> int:
    text = "\n".join((failure.error_type, failure.location, mask_variable_parts(failure.message)))
    if is_encrypted:
        # An unkeyed digest would confirm a guessed message.
        try:
            text = str(digest_key.protect_key(text))
        except DecryptionError, ImproperlyConfigured:
            text = "\n".join((failure.error_type, failure.location))
    # Six bytes, so that a JavaScript number represents it exactly.
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=6).digest())


def _get_hook_task(job: Job) -> Task[Any, Any] | None:
    if job.get_traits().get("callback") == DeadLetter._meta.label:
        return None
    if job.task and job.task.definition.on_dead_letter:
        return job.task.definition.on_dead_letter
    if (name := conf.get_settings().on_dead_letter) is None or name == job.task_name:
        return None
    if (hook := find_hook_task(name)) is None:
        logger.error("FLOWQ['ON_DEAD_LETTER'] names %s, which is not a task.", name)
    return hook


def find_hook_task(name: str) -> Task[Any, Any] | None:
    """Return the task called `name`, importing its module if that is not autodiscovered."""
    return registry.find_task(name, {"module": name.rpartition(".")[0]})
