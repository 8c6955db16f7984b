"""Carries a durable function's state over to the job that replays it, and reruns its failed children."""

from collections.abc import Mapping
from itertools import batched
from uuid import UUID

from django.db.models import Exists, OuterRef, Q, QuerySet, Subquery

from django_flowq.db import database, querysets
from django_flowq.db.queries import checkpoints
from django_flowq.durable import child_links
from django_flowq.jobs import replay
from django_flowq.models import Checkpoint, ChildLink, DeadLetter, Job, Message, Workflow
from django_flowq.models.attempt import CheckpointKind, CheckpointStatus
from django_flowq.models.job import JobStatus

_PAGE_SIZE = 1_000
_HAS_FAILED = Q(status__isnull=False) & ~Q(status=JobStatus.COMPLETED)


def inherit_state(new_id_by_old_id: Mapping[UUID, UUID]) -> None:
    """Copy the child links, move the messages, and mark the steps whose failed children must run again."""
    checkpoints.copy_job_rows(ChildLink, new_id_by_old_id)
    messages = database.get_queryset(Message).filter(querysets.InArray("job_id", new_id_by_old_id))
    for old_id in set(messages.values_list("job_id", flat=True)):
        messages.filter(job_id=old_id).update(job_id=new_id_by_old_id[old_id])
    # A failure that a later step has reacted to, as with a refund, must remain a failure.
    later_steps = Checkpoint.objects.filter(job_id=OuterRef("job_id"), sequence__gt=OuterRef("sequence"))
    is_unhandled = ~Exists(later_steps.exclude(status=CheckpointStatus.FAILED))
    database.get_queryset(Checkpoint).filter(
        querysets.InArray("job_id", new_id_by_old_id.values()),
        Q(status=CheckpointStatus.WAITING) | Q(is_unhandled, status=CheckpointStatus.FAILED),
        kind=CheckpointKind.CHILDREN,
    ).update(status=CheckpointStatus.REPLAYING)


def adopt_replays(links: QuerySet[ChildLink]) -> None:
    """Point each of `links` whose child's dead letter was replayed at the latest replay."""
    letters = DeadLetter.objects.filter(job_id=OuterRef("child_job_id"), replay_job__isnull=False)
    while links.filter(Exists(letters), status=JobStatus.FAILED).update(
        child_job_id=Subquery(letters.values("replay_job_id")), status=None
    ):
        child_links.refresh_statuses(links)


def replay_failed_children(parent_id: UUID, step_name: str) -> None:
    """Run the step's failed and cancelled children again, unless an operator already has."""
    links = child_links.get_links(parent_id, step_name)
    child_links.refresh_statuses(links)
    adopt_replays(links)
    failed_links = links.filter(_HAS_FAILED)
    Workflow.objects.filter(id__in=failed_links.values("child_workflow_id")).retry()
    failed_links.filter(child_job=None).update(status=None)
    job_ids = database.get_queryset(Job).filter(id__in=failed_links.values("child_job_id"))
    for page in batched(job_ids.values_list("id", flat=True), _PAGE_SIZE, strict=False):
        letters = database.get_queryset(DeadLetter).filter(querysets.InArray("job_id", page))
        # A cancelled child has no dead letter, and a failed child's may have been purged.
        without_letter = set(page).difference(letters.values_list("job_id", flat=True))
        letters.replay()  # type: ignore[attr-defined]
        for old_id, new_id in replay.copy_jobs(without_letter).items():
            links.filter(child_job_id=old_id).update(child_job_id=new_id, status=None)
