"""Dead letters. `jobs` creates, replays and purges them, and `monitoring` summarizes them."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q

from django_flowq.models.base import PartialSaveModel, alters_data
from django_flowq.models.encrypted_fields import EncryptableTextField
from django_flowq.models.fields import InstantField
lazy from django_flowq.jobs.replay import purge_dead_letters, replay_dead_letter, replay_dead_letters
lazy from django_flowq.monitoring.dead_letter_summary import summarize_dead_letters

if TYPE_CHECKING:
    from django_flowq.models.job import Job
    from django_flowq.monitoring.dead_letter_summary import Summary


class Reason(models.TextChoices):
    MAX_ATTEMPTS_EXCEEDED = "max_attempts_exceeded"
    NON_RETRYABLE = "non_retryable"
    HANDLER_NOT_FOUND = "handler_not_found"
    WORKER_CRASHED = "worker_crashed"
    DEADLINE_MISSED = "deadline_missed"


class DeadLetterQuerySet(models.QuerySet["DeadLetter"]):
    @alters_data
    def replay(self) -> int:
        """Create a new job for each dead letter that has not been replayed, and return the count."""
        return sum(map(len, replay_dead_letters(self)))

    @alters_data
    def purge(self) -> int:
        """Delete these dead letters and return the count. Their failed jobs remain until retention."""
        return sum(purge_dead_letters(self))

    def summary(self) -> Summary:
        """Return counts by queue, task and hour, and the most frequent error patterns."""
        return summarize_dead_letters(self)

    async def areplay(self) -> int:
        """See `replay`."""
        return await sync_to_async(self.replay)()

    async def apurge(self) -> int:
        """See `purge`."""
        return await sync_to_async(self.purge)()

    async def asummary(self) -> Summary:
        """See `summary`."""
        return await sync_to_async(self.summary)()


class DeadLetter(PartialSaveModel):
    """The record of a job's permanent failure. It is kept until it is replayed or purged."""

    Reason = Reason

    id = models.BigAutoField(primary_key=True)
    job = models.OneToOneField("Job", models.CASCADE, related_name="dead_letter", db_constraint=False)
    created_at = InstantField()
    reason = models.CharField(max_length=21, choices=Reason)
    # Copied from the job, so that summaries need no join.
    queue_name = models.CharField(max_length=255)
    task_name = models.CharField(max_length=255)
    tenant = models.CharField(max_length=255, blank=True)
    error_type = models.TextField(blank=True)
    message = EncryptableTextField()
    location = models.TextField(blank=True)
    pattern = models.BigIntegerField(help_text="Equal for errors that differ only in ids and numbers.")
    replayed_at = InstantField(null=True, blank=True)
    replay_job = models.OneToOneField(
        "Job", models.SET_NULL, null=True, blank=True, related_name="replay_of", db_constraint=False
    )

    objects = DeadLetterQuerySet.as_manager()

    class Meta:
        db_table = "flowq_dead_letter"
        default_permissions = ("view",)
        permissions = [
            ("replay_deadletter", "Can replay dead letter"),
            ("purge_deadletter", "Can purge dead letter"),
        ]
        # Covering indexes for counts by queue and by pattern. Neither is partial, because SQLite would then
        # choose it for every query on unreplayed dead letters, and read the table out of order.
        indexes = [
            models.Index(fields=["queue_name", "tenant", "replayed_at"], name="flowq_dead_letter_queue"),
            models.Index(fields=["pattern", "created_at", "replayed_at"], name="flowq_dead_letter_pattern"),
        ]
        constraints = [
            models.CheckConstraint(name="flowq_dead_letter_reason", condition=Q(reason__in=Reason.values)),
            models.CheckConstraint(
                name="flowq_dead_letter_replay", condition=Q(replay_job=None) | Q(replayed_at__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return f"Dead letter {self.id}: {self.task_name}"

    @property
    def is_encrypted(self) -> bool:
        return self.job.is_encrypted

    @alters_data
    def replay(
        self,
        payload: Mapping[str, Any] | None = None,
        *,
        checkpoints: Literal["keep", "discard"] | None = None,
    ) -> Job | None:
        """Create a new job, at most once. `payload` replaces the arguments, as plain JSON values by name.

        With a `payload`, a job that has checkpoints requires `checkpoints`. Otherwise they are kept. For a
        workflow step this retries the workflow, and returns None if the step cannot start yet.
        """
        return replay_dead_letter(self, payload, checkpoints)

    async def areplay(
        self,
        payload: Mapping[str, Any] | None = None,
        *,
        checkpoints: Literal["keep", "discard"] | None = None,
    ) -> Job | None:
        """See `replay`."""
        return await sync_to_async(self.replay)(payload, checkpoints=checkpoints)
