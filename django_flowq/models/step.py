"""Workflow steps and their deferred outcomes. The `workflows` package performs every state change."""

from typing import Any

from django.db import models
from django.db.models import Q

from django_flowq.models.base import PartialSaveModel
from django_flowq.models.encrypted_fields import EncryptableJSONField, EncryptableTextField
from django_flowq.models.fields import InstantField, JSONTextField
from django_flowq.models.workflow import UNCONSTRAINED
lazy from django_flowq.jobs.redaction import load_redactor
lazy from django_flowq.workflows.display import describe_step


class DeferredOutcome(models.Model):
    """A step's job that became final while another transaction had locked its workflow.

    The workflow advances, and this row is deleted, once that lock is released.
    """

    job_id = models.UUIDField(primary_key=True)
    root_id = models.UUIDField()
    created_at = InstantField()

    class Meta:
        db_table = "flowq_deferred_outcome"
        default_permissions = ()
        indexes = [
            models.Index(fields=["root_id"], name="flowq_deferred_outcome_root"),
            models.Index(fields=["created_at"], name="flowq_deferred_outcome_due"),
        ]

    def __str__(self) -> str:
        return str(self.job_id)


class StepStatus(models.TextChoices):
    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    COMPLETED = "completed"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    ROLLING_BACK = "rolling_back"
    ROLLED_BACK = "rolled_back"
    ROLLBACK_FAILED = "rollback_failed"


class StepKind(models.TextChoices):
    TASK = "task"
    FAN_OUT = "fan_out"
    WAIT = "wait"
    CHILD = "child"


class OnFailure(models.TextChoices):
    HALT = "halt"
    SKIP = "skip"
    CONTINUE = "continue"


CONDITION_NOT_MET = "condition not met"


class Step(PartialSaveModel):
    """One node of a workflow. `jobs` holds every job that it has had, rollbacks included."""

    Status = StepStatus
    Kind = StepKind

    # The workflow's id plus one plus `position`, so that a sibling step's primary key can be computed.
    id = models.UUIDField(primary_key=True, editable=False)
    workflow = models.ForeignKey("Workflow", models.CASCADE, related_name="steps", **UNCONSTRAINED)
    root = models.ForeignKey("Workflow", models.DO_NOTHING, related_name="+", **UNCONSTRAINED)
    # The step's latest job, excluding rollbacks. For a fan-out, the first job.
    job = models.ForeignKey(
        "Job", models.DO_NOTHING, null=True, blank=True, related_name="+", **UNCONSTRAINED
    )
    child = models.ForeignKey(
        "Workflow", models.DO_NOTHING, null=True, blank=True, related_name="+", **UNCONSTRAINED
    )
    rolls_back_before = models.ForeignKey(
        "self", models.DO_NOTHING, null=True, blank=True, related_name="+", **UNCONSTRAINED
    )
    started_at = InstantField(null=True, blank=True)
    finished_at = InstantField(null=True, blank=True)
    deadline = InstantField(null=True, blank=True, help_text="Set while it waits for a message.")
    position = models.IntegerField()
    blockers = models.IntegerField(default=0, help_text="Unfinished dependencies.")
    open_jobs = models.IntegerField(default=0)
    rounds = models.IntegerField(default=0, help_text="Times it has created jobs, including rollbacks.")
    completion_order = models.IntegerField(null=True, blank=True)
    items_total = models.IntegerField(null=True, blank=True)
    items_completed = models.IntegerField(default=0)
    items_failed = models.IntegerField(default=0, help_text="Failed or cancelled.")
    has_rollback = models.BooleanField(default=False)
    owes_rollback = models.BooleanField(default=False, help_text="A stop must roll it back.")
    status = models.CharField(max_length=15, choices=Status, default=Status.PENDING)
    kind = models.CharField(max_length=7, choices=Kind)
    on_failure = models.CharField(max_length=8, choices=OnFailure, default=OnFailure.HALT)
    name = models.CharField(max_length=255)
    error = EncryptableTextField(null=True, blank=True)
    rollback_error = EncryptableTextField(null=True, blank=True)
    dependents = JSONTextField(default=list, blank=True, help_text="Positions of the steps that follow it.")
    result = EncryptableJSONField(null=True, blank=True)
    message = EncryptableJSONField(null=True, blank=True)
    # Each *_types column holds the type descriptor of a JSON column. See values.descriptors.
    result_types = EncryptableTextField(null=True, blank=True, editable=False)
    message_types = EncryptableTextField(null=True, blank=True, editable=False)
    # Contains unredacted sensitive arguments. Display `definition` instead.
    spec = EncryptableJSONField(editable=False)

    class Meta:
        db_table = "flowq_step"
        default_permissions = ("view",)
        # The order of declaration.
        ordering = ("id",)
        indexes = [
            models.Index(
                fields=["deadline"], name="flowq_step_deadline", condition=Q(deadline__isnull=False)
            ),
        ]
        constraints = [
            models.UniqueConstraint(fields=["workflow", "name"], name="flowq_step_name"),
            models.CheckConstraint(name="flowq_step_status", condition=Q(status__in=StepStatus.values)),
            models.CheckConstraint(name="flowq_step_counts", condition=Q(blockers__gte=0, open_jobs__gte=0)),
            models.CheckConstraint(
                name="flowq_step_jobs", condition=Q(open_jobs=0) | Q(status__in=("running", "rolling_back"))
            ),
            models.CheckConstraint(name="flowq_step_waits", condition=Q(deadline=None) | Q(status="waiting")),
        ]

    def __str__(self) -> str:
        return self.name

    @property
    def is_encrypted(self) -> bool:
        return self.workflow.is_encrypted

    @property
    def after(self) -> list[str]:
        """The names of the steps that it depends on."""
        return list(self.spec.get("after", ()))

    @property
    def definition(self) -> dict[str, Any]:
        """How the step was defined, as plain JSON values, with sensitive arguments hidden."""
        return describe_step(self.spec, load_redactor(self))
