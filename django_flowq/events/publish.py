"""Sends signals and watch notifications after a commit. `jobs.transitions` and `workflows` call it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from uuid import UUID

from django_flowq.db import database, notifications, sizes
from django_flowq.db.queries import claim
from django_flowq.models import Job
from django_flowq.signals import Event


def send_job_signal(
    event: Event, job_ids: Sequence[UUID], exceptions: Mapping[UUID, BaseException | None] | None = None
) -> None:
    """Send `event` for each job. With `exceptions`, it also carries the live exception or None."""
    if job_ids and event.has_receivers:
        database.after_commit(partial(_emit_for_jobs, event, job_ids, exceptions))


def _emit_for_jobs(
    event: Event, job_ids: Sequence[UUID], exceptions: Mapping[UUID, BaseException | None] | None
) -> None:
    for page in sizes.paginate_by_size(Job, job_ids, *claim.INPUT_COLUMNS, "result", "result_types"):
        for job in page:
            details = {} if exceptions is None else {"exception": exceptions.get(job.id)}
            event.emit(Job, job=job, **details)


def publish_status_changes(kind: str, changes: Iterable[tuple[UUID, str]]) -> None:
    """Publish (id, status) for rows marked `watched`. `kind` is "job" or "workflow"."""
    if messages := [f"{kind} {row_id} {status}" for row_id, status in changes]:
        database.after_commit(lambda: database.get_backend().notify(notifications.WATCH_CHANNEL, messages))
