"""The messages, children and suspensions of durable functions. The `durable` package writes them.

A durable function's steps are its job's `Checkpoint` rows.
"""

from django.db import models
from django.db.models import Q

from django_flowq.models.encrypted_fields import EncryptableJSONField, EncryptableTextField
from django_flowq.models.fields import InstantField, JSONTextField
from django_flowq.models.workflow import UNCONSTRAINED


class Message(models.Model):
    """A value sent to a job. The step that takes it moves the value to its own checkpoint."""

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey("Job", models.CASCADE, related_name="messages", **UNCONSTRAINED)
    created_at = InstantField()
    topic = models.CharField(max_length=255)
    idempotency_key = models.CharField(max_length=255, null=True, blank=True)
    step_name = models.CharField(max_length=255, null=True, blank=True, help_text="The step that took it.")
    value = EncryptableJSONField(null=True, blank=True)
    # The type descriptor of `value`. See values.descriptors.
    value_types = EncryptableTextField(null=True, blank=True, editable=False)

    class Meta:
        db_table = "flowq_message"
        default_permissions = ()
        indexes = [models.Index(fields=["job", "step_name", "topic", "id"], name="flowq_message_inbox")]
        constraints = [
            models.UniqueConstraint(
                fields=["job", "idempotency_key"],
                name="flowq_message_idempotent",
                condition=Q(idempotency_key__isnull=False),
            )
        ]

    def __str__(self) -> str:
        return self.topic

    @property
    def is_encrypted(self) -> bool:
        return self.job.is_encrypted


class ChildLink(models.Model):
    """Links a step of the parent `job` to one child, which is a job or a workflow."""

    pk = models.CompositePrimaryKey("job", "step_name", "item_index")
    job = models.ForeignKey("Job", models.CASCADE, related_name="child_links", **UNCONSTRAINED)
    step_name = models.CharField(max_length=255)
    item_index = models.IntegerField()
    child_job = models.ForeignKey(
        "Job", models.DO_NOTHING, null=True, blank=True, related_name="parent_links", **UNCONSTRAINED
    )
    child_workflow = models.ForeignKey(
        "Workflow", models.DO_NOTHING, null=True, blank=True, related_name="parent_links", **UNCONSTRAINED
    )
    # Copied from the child, so that retrying the child later cannot change what the parent has observed.
    status = models.CharField(max_length=16, null=True, blank=True, help_text="The child's final status.")

    class Meta:
        db_table = "flowq_child_link"
        default_permissions = ()
        indexes = [
            models.Index(fields=["job", "step_name"], name="flowq_child_link_open", condition=Q(status=None)),
            models.Index(fields=["child_job"], name="flowq_child_link_job"),
            models.Index(
                fields=["child_workflow"],
                name="flowq_child_link_workflow",
                condition=Q(child_workflow__isnull=False),
            ),
        ]

    def __str__(self) -> str:
        return f"{self.step_name}[{self.item_index}]"


class Suspension(models.Model):
    """What a job waits for. The row is meaningful only while `Job.is_suspended` is true."""

    job = models.OneToOneField(
        "Job", models.CASCADE, primary_key=True, related_name="suspension", db_constraint=False
    )
    created_at = InstantField()
    # When the job resumes unless a message or a child resumes it first.
    due_at = InstantField(null=True, blank=True)
    # When its children's statuses are next read. A child that a 0.1.2 process finishes notifies nobody.
    poll_at = InstantField(null=True, blank=True)
    # A list of `db.records.Wait`, as dicts. An async function may have several, and any one resumes it.
    waits = JSONTextField(default=list, blank=True)

    class Meta:
        db_table = "flowq_suspension"
        default_permissions = ()
        indexes = [
            models.Index(fields=["due_at"], name="flowq_suspension_due", condition=Q(due_at__isnull=False)),
            models.Index(
                fields=["poll_at"], name="flowq_suspension_poll", condition=Q(poll_at__isnull=False)
            ),
        ]

    def __str__(self) -> str:
        return f"Suspension of {self.job_id}"


class ResumeRequest(models.Model):
    """A request to evaluate a job's waits, inserted with a message or with a child's outcome.

    It is a separate row so that the inserting transaction never locks a job that a worker must finalize.
    """

    id = models.BigAutoField(primary_key=True)
    job = models.ForeignKey("Job", models.CASCADE, related_name="+", db_constraint=False)
    created_at = InstantField()

    class Meta:
        db_table = "flowq_resume_request"
        default_permissions = ()

    def __str__(self) -> str:
        return f"Resume request {self.id}"
