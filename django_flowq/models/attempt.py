"""A job's attempts, written when a run is finalized, and its checkpoints, written by `Context.checkpoint`."""

from django.db import models

from django_flowq.models.encrypted_fields import EncryptableJSONField, EncryptableTextField
from django_flowq.models.fields import InstantField


class Outcome(models.TextChoices):
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    CANCELLED = "cancelled"
    SNOOZED = "snoozed"
    SUSPENDED = "suspended"
    INTERRUPTED = "interrupted"
    LOST = "lost"
    HANDLER_MISSING = "handler_missing"


class Category(models.TextChoices):
    TRANSIENT = "transient"
    RATE_LIMIT = "rate_limit"
    UNKNOWN = "unknown"
    VALIDATION = "validation"
    FATAL = "fatal"


class Attempt(models.Model):
    """The record of one run of a job that has ended."""

    Outcome = Outcome
    Category = Category

    # One index and no database foreign key, because a row is written for every run.
    pk = models.CompositePrimaryKey("job", "number")
    job = models.ForeignKey(
        "Job", models.CASCADE, related_name="attempts", db_constraint=False, db_index=False
    )
    started_at = InstantField()
    finished_at = InstantField()
    number = models.IntegerField()
    worker = models.TextField()
    outcome = models.CharField(max_length=15, choices=Outcome)
    category = models.CharField(max_length=10, choices=Category, null=True, blank=True)
    error = EncryptableTextField(null=True, blank=True)
    traceback = EncryptableTextField(null=True, blank=True)

    class Meta:
        db_table = "flowq_attempt"
        ordering = ["job_id", "number"]
        default_permissions = ()

    def __str__(self) -> str:
        return f"Attempt {self.number}: {self.outcome}"


class CheckpointKind(models.TextChoices):
    CHECKPOINT = "checkpoint"
    SLEEP = "sleep"
    MESSAGE = "message"
    CHILDREN = "children"
    PATCH = "patch"


class CheckpointStatus(models.TextChoices):
    WAITING = "waiting"
    COMPLETED = "completed"
    TIMED_OUT = "timed_out"
    # A child did not complete.
    FAILED = "failed"
    # Copied by a replay. The job's next run reruns the step's failed children.
    REPLAYING = "replaying"


class Checkpoint(models.Model):
    """The stored result of one named part of a job, which later attempts skip.

    Each step of a durable function is one. A row that 0.1.2 stored has only a name and a value.
    """

    Kind = CheckpointKind
    Status = CheckpointStatus

    pk = models.CompositePrimaryKey("job", "name")
    job = models.ForeignKey(
        "Job", models.CASCADE, related_name="checkpoints", db_constraint=False, db_index=False
    )
    name = models.CharField(max_length=255)
    value = EncryptableJSONField(null=True, blank=True)
    # The type descriptor of `value`. See values.descriptors.
    value_types = EncryptableTextField(null=True, blank=True, editable=False)
    kind = models.TextField(choices=Kind, null=True, blank=True)
    status = models.TextField(choices=Status, null=True, blank=True)
    sequence = models.IntegerField(null=True, blank=True, help_text="The order of the job's steps.")
    # True if the code need not reach it: it is nested in another checkpoint, or an operator decided so.
    is_optional = models.BooleanField(null=True, blank=True)
    created_at = InstantField(null=True, blank=True)
    due_at = InstantField(null=True, blank=True, help_text="The end of a sleep, or a wait's timeout.")
    finished_at = InstantField(null=True, blank=True)

    class Meta:
        db_table = "flowq_checkpoint"
        default_permissions = ()

    def __str__(self) -> str:
        return self.name
