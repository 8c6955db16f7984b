"""Workflows. The `workflows` package performs every state change."""

from datetime import timedelta
from functools import cached_property
from typing import Any, Literal

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q

from django_flowq.models.base import PartialSaveModel, alters_data
from django_flowq.models.encrypted_fields import EncryptableJSONField, EncryptableTextField
from django_flowq.models.fields import InstantField
from django_flowq.models.ids import new_id
lazy from django_flowq.events.wait import await_until_finished, wait_until_finished
lazy from django_flowq.events.watch import make_token
lazy from django_flowq.workflows.actions import (
    cancel_workflow,
    cancel_workflows,
    retry_workflow,
    retry_workflows,
    send_message,
)
lazy from django_flowq.workflows.context import load_context
lazy from django_flowq.workflows.display import render_mermaid


class WorkflowStatus(models.TextChoices):
    RUNNING = "running"
    COMPLETED = "completed"
    PARTIALLY_FAILED = "partially_failed"
    FAILED = "failed"
    CANCELLED = "cancelled"


RETRYABLE_STATUSES = (
    WorkflowStatus.PARTIALLY_FAILED.value,
    WorkflowStatus.FAILED.value,
    WorkflowStatus.CANCELLED.value,
)
FINAL_STATUSES = (WorkflowStatus.COMPLETED.value, *RETRYABLE_STATUSES)
CAN_TIME_OUT = Q(deadline__isnull=False, ending=None, finished_at=None)

# The rows of a tree are written and deleted together, so they need no foreign key constraints.
UNCONSTRAINED: dict[str, Any] = {"db_constraint": False, "db_index": False}


class WorkflowQuerySet(models.QuerySet["Workflow"]):
    @alters_data
    def cancel(self, reason: str = "Cancelled.") -> int:
        """Cancel the unfinished workflows in this queryset, and return their count."""
        return cancel_workflows(self, reason)

    @alters_data
    def retry(self, *, checkpoints: Literal["keep", "discard"] | None = None) -> int:
        """Retry the retryable workflows in this queryset, and return the number of trees restarted."""
        return retry_workflows(self, checkpoints)

    async def acancel(self, reason: str = "Cancelled.") -> int:
        """See `cancel`."""
        return await sync_to_async(self.cancel)(reason)

    async def aretry(self, *, checkpoints: Literal["keep", "discard"] | None = None) -> int:
        """See `retry`."""
        return await sync_to_async(self.retry)(checkpoints=checkpoints)


class Workflow(PartialSaveModel):
    """One run of a Flow. A child workflow is a row of its own, in the tree of its root."""

    Status = WorkflowStatus

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    # Every change to a tree is made under a lock on this row.
    root = models.ForeignKey("self", models.DO_NOTHING, related_name="+", **UNCONSTRAINED)
    parent = models.ForeignKey(
        "self", models.CASCADE, related_name="children", null=True, blank=True, **UNCONSTRAINED
    )
    parent_step = models.ForeignKey(
        "Step", models.DO_NOTHING, related_name="+", null=True, blank=True, **UNCONSTRAINED
    )
    # The outermost stopping workflow that contains this one. It coordinates the rollback.
    stopped_by = models.ForeignKey(
        "self", models.DO_NOTHING, related_name="+", null=True, blank=True, **UNCONSTRAINED
    )
    created_at = InstantField()
    finished_at = InstantField(null=True, blank=True)
    deadline = InstantField(null=True, blank=True)
    timeout = models.FloatField(null=True, blank=True)
    retry_count = models.IntegerField(default=0)
    steps_total = models.IntegerField(default=0)
    steps_unfinished = models.IntegerField(default=0)
    steps_failed = models.IntegerField(default=0)
    steps_busy = models.IntegerField(default=0, help_text="While stopping: steps with unfinished jobs.")
    completions = models.IntegerField(default=0, help_text="On a root: the sequence for completion_order.")
    failed_rollbacks = models.IntegerField(default=0, help_text="Failed rollbacks, including children's.")
    watched = models.BooleanField(default=False)
    status = models.CharField(max_length=16, choices=Status, default=Status.RUNNING)
    ending = models.CharField(
        max_length=16,
        choices=Status,
        null=True,
        blank=True,
        help_text="The status that it takes once its jobs have stopped and its rollback has ended.",
    )
    name = models.CharField(max_length=255)
    tenant = models.CharField(max_length=255, blank=True, default="")
    idempotency_key = models.CharField(max_length=255, null=True, blank=True)
    error = EncryptableTextField(null=True, blank=True)
    initial_context = EncryptableJSONField(default=dict, blank=True)
    # The type descriptor of `initial_context`. See values.descriptors.
    context_types = EncryptableTextField(null=True, blank=True, editable=False)
    metadata = EncryptableJSONField(null=True, blank=True)
    callbacks = EncryptableJSONField(null=True, blank=True)
    # True on every workflow of a tree that has an encrypted task, and otherwise NULL.
    encrypted = models.BooleanField(null=True, blank=True, editable=False)

    objects = WorkflowQuerySet.as_manager()

    is_duplicate = False
    """True on the workflow that `start` returns when this one already held the idempotency key."""

    class Meta:
        db_table = "flowq_workflow"
        default_permissions = ("add", "change", "view")
        indexes = [
            models.Index(
                fields=["status", "id"], name="flowq_workflow_status", condition=~Q(status="completed")
            ),
            models.Index(fields=["tenant", "id"], name="flowq_workflow_tenant", condition=~Q(tenant="")),
            models.Index(fields=["parent"], name="flowq_workflow_parent", condition=Q(parent__isnull=False)),
            models.Index(fields=["deadline"], name="flowq_workflow_deadline", condition=CAN_TIME_OUT),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["idempotency_key", "name", "tenant"],
                name="flowq_workflow_idempotent",
                condition=Q(idempotency_key__isnull=False),
            ),
            models.CheckConstraint(
                name="flowq_workflow_state",
                condition=Q(status="running", finished_at=None)
                | Q(status__in=FINAL_STATUSES, finished_at__isnull=False, ending=None, steps_unfinished=0),
            ),
            models.CheckConstraint(
                name="flowq_workflow_counts", condition=Q(steps_unfinished__gte=0, steps_busy__gte=0)
            ),
        ]

    def __str__(self) -> str:
        return f"{self.name} {self.id}"

    def refresh_from_db(self, *args: Any, **kwargs: Any) -> None:
        super().refresh_from_db(*args, **kwargs)
        self.__dict__.pop("context", None)

    @property
    def is_finished(self) -> bool:
        return self.status in FINAL_STATUSES

    @property
    def is_encrypted(self) -> bool:
        """Whether the data of the workflow, its steps and their jobs is stored encrypted."""
        return bool(self.encrypted)

    @property
    def is_stopping(self) -> bool:
        """True from a halt, timeout or cancellation until its jobs have ended and it has rolled back."""
        return self.ending is not None

    @cached_property
    def context(self) -> dict[str, Any]:
        """The initial context, and each step's result under its name. Cached until `refresh_from_db`."""
        return load_context(self.id)

    async def acontext(self) -> dict[str, Any]:
        """See `context`."""
        return await sync_to_async(lambda: self.context)()

    def wait(self, timeout: float | timedelta | None = None) -> Workflow:
        """Block until the workflow is final, in whichever processes it runs. Raises WaitTimeout."""
        return wait_until_finished(self, timeout)

    async def await_(self, timeout: float | timedelta | None = None) -> Workflow:
        """See `wait`. It also loads `context`, which an event loop may not query for."""
        await (await await_until_finished(self, timeout)).acontext()
        return self

    @alters_data
    def cancel(self, reason: str = "Cancelled.") -> bool:
        """Stop the workflow and roll it back. Return False if it had already finished."""
        return cancel_workflow(self, reason)

    async def acancel(self, reason: str = "Cancelled.") -> bool:
        """See `cancel`."""
        return await sync_to_async(self.cancel)(reason)

    @alters_data
    def retry(self, *, checkpoints: Literal["keep", "discard"] | None = None) -> Workflow:
        """Run again the steps that did not complete or were rolled back. Raises InvalidState.

        On a child this retries its whole tree. A step that has checkpoints and whose payload has changed
        fails unless `checkpoints` is given. Steps with an unchanged payload always keep theirs.
        """
        return retry_workflow(self, checkpoints)

    async def aretry(self, *, checkpoints: Literal["keep", "discard"] | None = None) -> Workflow:
        """See `retry`."""
        return await sync_to_async(self.retry)(checkpoints=checkpoints)

    def send(self, name: str, message: Any = None) -> bool:
        """Deliver `message` to the `wait_for` step `name`, even before it starts.

        False if it has one already.
        """
        return send_message(self, name, message)

    async def asend(self, name: str, message: Any = None) -> bool:
        """See `send`."""
        return await sync_to_async(self.send)(name, message)

    def mermaid(self) -> str:
        """Return the steps and their dependencies as a Mermaid diagram, coloured by status."""
        return render_mermaid(self)

    async def amermaid(self) -> str:
        """See `mermaid`."""
        return await sync_to_async(self.mermaid)()

    def watch_token(self, *, result: bool = False, expires_in: float | timedelta = 3600) -> str:
        """Return a signed token that lets a browser subscribe to this workflow and its steps."""
        return make_token(self, result=result, expires_in=expires_in)
