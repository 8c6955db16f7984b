"""The job table and cancel requests. The `jobs` package performs every state change."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypedDict, cast

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import F, Func, Q
from django.db.models.functions import Now

from django_flowq.exceptions import InvalidState, JobNotCompleted
from django_flowq.models.base import PartialSaveModel, alters_data
from django_flowq.models.encrypted_fields import EncryptableJSONField, EncryptableTextField
from django_flowq.models.fields import InstantField, JSONTextField
from django_flowq.models.ids import new_id
from django_flowq.options import Backoff
from django_flowq.tasks import key_digest, redaction, registry, results
from django_flowq.validators import to_utc
lazy from django_flowq.durable.messages import send_message
lazy from django_flowq.durable.mismatches import resolve_mismatch
lazy from django_flowq.erasure.erase import erase_jobs_in_pages
lazy from django_flowq.events.wait import await_until_finished, wait_until_finished
lazy from django_flowq.events.watch import make_token
lazy from django_flowq.jobs.cancel import cancel_job, cancel_jobs
lazy from django_flowq.jobs.redaction import load_redactor
lazy from django_flowq.jobs.scheduling import run_job_now, run_now
lazy from django_flowq.monitoring.waiting_reason import get_waiting_reason

if TYPE_CHECKING:
    from django_flowq.tasks.task import Task


class JobStatus(models.TextChoices):
    PENDING = "pending"
    RUNNING = "running"
    RETRYING = "retrying"
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Stage(models.IntegerChoices):
    """The substate of a waiting job. Each stage has its own index, so a claim reads only eligible jobs."""

    READY = 1
    SCHEDULED = 2
    LIMITED = 3
    PAUSED = 4
    # Limited, and excluded from claims until its key's rate limit has capacity.
    THROTTLED = 5


class ExecutorType(models.IntegerChoices):
    """The kind of executor that runs a job."""

    THREAD = 1
    ASYNC = 2
    ISOLATED = 3
    REMOTE = 4


class JobTraits(TypedDict, total=False):
    """The keys of `Job.traits` and `Schedule.traits`. They are stored, so never rename one."""

    # The module to import to register the task, and the function that registers another framework's task.
    module: str
    adopter: str
    # The dotted path of an object that writes along with the job's outcome. See `jobs.outcome_hooks`.
    outcome_hook: str
    # The task's options at enqueue. `backoff` holds the fields of a Backoff that is not the default.
    backoff: Sequence[Any]
    backoff_delays: Sequence[float]
    # The signature of the limits under which `gate` was computed. See `limits.rekeying`.
    limits: str
    sensitive: Sequence[str]
    at_most_once: bool
    encrypted: bool
    runs_if_late: bool
    # The task's `retention` in seconds, where None keeps the job. `retention=0` sets `ephemeral` instead.
    retention: float | None
    ephemeral: bool
    # The policy for the job's checkpoints after a workflow retry: "keep" or "discard".
    checkpoints: str
    # The label of the model whose instance a callback job receives.
    callback: str
    # The hex ids of the failed jobs whose payload this replay corrects, oldest first.
    corrects: list[str]
    # On a step's job: the value of `Step.rounds` that created it, and whether it is a rollback.
    round: int
    rollback: bool
    # A durable function created the job, and is notified when it finishes. See `ChildLink`.
    is_child: bool
    # On a job from django.tasks: the backend's alias, and the requested start time in ISO 8601.
    backend: str
    run_after: str
    # On a schedule: its task is named only by a REMOTE_TASKS pattern.
    by_pattern: bool


ERASURE_TIMEOUT_SECONDS = 60.0

WAITING_STATUSES = (JobStatus.PENDING.value, JobStatus.RETRYING.value)
FINAL_STATUSES = (JobStatus.COMPLETED.value, JobStatus.FAILED.value, JobStatus.CANCELLED.value)

SUSPENDED_RUN_AFTER = datetime(9999, 1, 1, tzinfo=UTC)
"""The `run_after` of a suspended job, which is later than any that a caller may choose."""

# Negated, so that claim order is ascending in every column and one row comparison can resume a scan.
RANK = Func(F("priority"), template="-%(expressions)s")

# Jobs whose `gate` has the same prefix share a concurrency limit. Among them, PRECEDENCE_SQL orders running
# jobs first (0), then those that have run before (1), due jobs (2) and future jobs (3). Raw statements must
# use these exact expressions, or the index does not apply.
SLOT_SQL = f"substr(gate, 1, {key_digest.DIGEST_LENGTH})"
PRECEDENCE_SQL = (
    "(CASE WHEN stage IS NULL THEN 0 WHEN runs > 0 THEN 1 "
    f"WHEN stage <> {Stage.SCHEDULED:d} THEN 2 ELSE 3 END)"
)

# SQLite uses a partial index on tenants only if the statement repeats this condition.
HAS_TENANT_SQL = "NOT (tenant = '')"


class JobQuerySet(models.QuerySet["Job"]):
    @alters_data
    def cancel(self, reason: str = "Cancelled.") -> int:
        """Cancel the unfinished jobs in this queryset, and return their count."""
        return cancel_jobs(self, reason)

    async def acancel(self, reason: str = "Cancelled.") -> int:
        """See `cancel`."""
        return await sync_to_async(self.cancel)(reason)

    @alters_data
    def erase(self, *, timeout: float | timedelta = ERASURE_TIMEOUT_SECONDS) -> int:
        """Cancel and delete these jobs with their workflows, replays and children. Return the job count.

        Raises WaitTimeout if a running job has not stopped after `timeout`.
        """
        return sum(erase_jobs_in_pages(self, timeout))

    async def aerase(self, *, timeout: float | timedelta = ERASURE_TIMEOUT_SECONDS) -> int:
        """See `erase`."""
        return await sync_to_async(self.erase)(timeout=timeout)

    @alters_data
    def run_now(self) -> int:
        """End the delay, backoff or sleep of the jobs in this queryset, and return how many had one."""
        return run_now(self)

    async def arun_now(self) -> int:
        """See `run_now`."""
        return await sync_to_async(self.run_now)()


class Job(PartialSaveModel):
    """One call of a task, from its enqueue to its final status."""

    Status = JobStatus

    id = models.UUIDField(primary_key=True, default=new_id, editable=False)
    created_at = InstantField(db_default=Now())
    run_after = InstantField(db_default=Now())
    started_at = InstantField(null=True, blank=True)
    finished_at = InstantField(null=True, blank=True)
    # The lease owner, a fencing token: only this worker process or remote lease may record the run's outcome.
    holder = models.BigIntegerField(null=True, blank=True)
    timeout = models.FloatField(null=True, blank=True)
    priority = models.IntegerField(db_default=0)
    max_attempts = models.IntegerField(db_default=10)
    runs = models.IntegerField(db_default=0, help_text="Finished runs, with any outcome.")
    failures = models.IntegerField(db_default=0, help_text="Failed attempts.")
    losses = models.SmallIntegerField(db_default=0, help_text="Runs whose worker died.")
    stage = models.SmallIntegerField(choices=Stage, null=True, blank=True, default=Stage.READY)
    runner = models.SmallIntegerField(choices=ExecutorType, db_default=ExecutorType.THREAD.value)
    # True if a stream follows the job, so that its changes must be published.
    watched = models.BooleanField(db_default=False)
    # Text, because PostgreSQL prepares every condition on a varchar, with its casts, for each statement.
    status = models.TextField(choices=Status, db_default=Status.PENDING.value)
    queue_name = models.CharField(max_length=255, default="default")
    task_name = models.CharField(max_length=255)
    tenant = models.CharField(max_length=255, blank=True, db_default="")
    payload = EncryptableJSONField(default=dict, blank=True)
    result = EncryptableJSONField(null=True, blank=True)
    # Each *_types column holds the type descriptor of a JSON column. See values.descriptors.
    payload_types = EncryptableTextField(null=True, blank=True, editable=False)
    result_types = EncryptableTextField(null=True, blank=True, editable=False)
    error = EncryptableTextField(null=True, blank=True)
    progress = EncryptableJSONField(null=True, blank=True)
    metadata = EncryptableJSONField(null=True, blank=True)
    # Rarely set properties that must outlive the code that declared them. JobTraits lists the keys.
    traits = JSONTextField(null=True, blank=True)
    idempotency_key = models.CharField(max_length=255, null=True, blank=True)
    # Set only for a remote lease. A worker process's lease is its WorkerProcess row.
    lease_expires_at = InstantField(null=True, blank=True)
    start_by = InstantField(null=True, blank=True)
    # When the job's priority is next escalated for `start_by`, or the deadline is missed.
    escalate_at = InstantField(null=True, blank=True)
    # The job's limit keys (see limits.keys). NULL for a job without limits.
    gate = models.TextField(null=True, blank=True)
    # The key that the job holds under Unique or Debounce.
    unique_key = models.TextField(null=True, blank=True)
    # True if a full queue may drop the job for a newer one.
    droppable = models.BooleanField(null=True, blank=True)
    step = models.ForeignKey(
        "Step",
        models.CASCADE,
        null=True,
        blank=True,
        related_name="jobs",
        db_constraint=False,
        db_index=False,
    )
    item_index = models.IntegerField(null=True, blank=True)
    schedule = models.ForeignKey(
        "Schedule",
        models.DO_NOTHING,
        null=True,
        blank=True,
        related_name="jobs",
        db_constraint=False,
        db_index=False,
    )
    scheduled_for = InstantField(null=True, blank=True)

    objects = JobQuerySet.as_manager()

    is_duplicate = False
    """True on the existing job that `enqueue` returns in place of creating a duplicate."""

    class Meta:
        db_table = "flowq_job"
        default_permissions = ("add", "change", "view")
        # Every index but the primary key is partial, so a plain job is in only one of them at each stage.
        indexes = [
            models.Index(
                F("runner"),
                F("queue_name"),
                RANK,
                F("run_after"),
                F("id"),
                name="flowq_job_ready",
                condition=Q(stage=Stage.READY.value),
            ),
            models.Index(
                fields=["run_after"], name="flowq_job_scheduled", condition=Q(stage=Stage.SCHEDULED.value)
            ),
            models.Index(fields=["holder"], name="flowq_job_running", condition=Q(status="running")),
            models.Index(
                fields=["lease_expires_at"],
                name="flowq_job_leased",
                condition=Q(lease_expires_at__isnull=False),
            ),
            models.Index(
                fields=["status", "id"],
                name="flowq_job_troubled",
                condition=Q(status="retrying") | Q(status="failed") | Q(status="cancelled"),
            ),
            models.Index(fields=["tenant", "id"], name="flowq_job_tenant", condition=~Q(tenant="")),
            # It has `priority` and not RANK, so that no planner reads flowq_job_ready in its place.
            models.Index(
                fields=["runner", "queue_name", "priority", "tenant", "run_after", "id"],
                name="flowq_job_tenant_ready",
                condition=Q(stage=Stage.READY.value) & ~Q(tenant=""),
            ),
            models.Index(
                F("runner"),
                F("queue_name"),
                F("tenant"),
                F("task_name"),
                F("gate"),
                RANK,
                F("run_after"),
                F("id"),
                name="flowq_job_tenant_limited",
                condition=Q(stage=Stage.LIMITED.value) & ~Q(tenant=""),
            ),
            models.Index(
                fields=["step", "item_index"], name="flowq_job_step", condition=Q(step__isnull=False)
            ),
            models.Index(
                fields=["schedule", "id"], name="flowq_job_schedule", condition=Q(schedule__isnull=False)
            ),
            models.Index(
                fields=["schedule"],
                name="flowq_job_schedule_open",
                condition=Q(schedule__isnull=False, finished_at=None),
            ),
            models.Index(
                F("stage"),
                F("runner"),
                F("queue_name"),
                F("task_name"),
                F("gate"),
                RANK,
                F("run_after"),
                F("id"),
                name="flowq_job_held",
                condition=Q(stage=Stage.LIMITED.value)
                | Q(stage=Stage.PAUSED.value)
                | Q(stage=Stage.THROTTLED.value),
            ),
            models.Index(
                Func(template=SLOT_SQL, output_field=models.TextField()),
                Func(template=PRECEDENCE_SQL, output_field=models.IntegerField()),
                RANK,
                F("run_after"),
                F("id"),
                name="flowq_job_slot",
                condition=Q(gate__isnull=False, finished_at=None),
            ),
            models.Index(
                fields=["escalate_at"],
                name="flowq_job_urgent",
                condition=Q(escalate_at__isnull=False, stage__isnull=False),
            ),
            models.Index(
                fields=["queue_name", "tenant", "id"],
                name="flowq_job_droppable",
                condition=Q(droppable__isnull=False, stage__isnull=False, runs=0),
            ),
        ]
        constraints = [
            models.UniqueConstraint(
                fields=["idempotency_key", "task_name", "tenant"],
                name="flowq_job_idempotent",
                condition=Q(idempotency_key__isnull=False),
            ),
            models.UniqueConstraint(
                fields=["unique_key"],
                name="flowq_job_unique",
                condition=Q(unique_key__isnull=False, finished_at=None),
            ),
            models.CheckConstraint(
                name="flowq_job_state",
                condition=Q(stage__isnull=False, finished_at=None, holder=None, status__in=WAITING_STATUSES)
                | Q(stage=None, finished_at=None, holder__isnull=False, status="running")
                | Q(stage=None, finished_at__isnull=False, status__in=FINAL_STATUSES),
            ),
            models.CheckConstraint(name="flowq_job_has_an_attempt", condition=Q(max_attempts__gte=1)),
        ]

    def __str__(self) -> str:
        return f"{self.task_name} {self.id}"

    @property
    def is_finished(self) -> bool:
        return self.status in FINAL_STATUSES

    @property
    def is_suspended(self) -> bool:
        """Whether the job waits in a durable step, or because its history does not fit the code."""
        return self.stage == Stage.SCHEDULED and to_utc(self.run_after) == SUSPENDED_RUN_AFTER

    @property
    def is_encrypted(self) -> bool:
        """Whether the job's data is stored encrypted."""
        return self.get_traits().get("encrypted", False)

    @property
    def task(self) -> Task[Any, Any] | None:
        """The job's task, if this process has it."""
        return registry.find_task(self.task_name, self.traits)

    @property
    def backoff(self) -> Backoff:
        traits = self.get_traits()
        return Backoff.from_stored(traits.get("backoff"), traits.get("backoff_delays"))

    @property
    def sensitive(self) -> frozenset[str]:
        """The names of the arguments that were marked sensitive at enqueue, or are now."""
        return redaction.get_sensitive_names(self.task_name, self.get_traits().get("sensitive"))

    @property
    def visible_payload(self) -> Mapping[str, Any]:
        """The payload with its sensitive arguments hidden."""
        return load_redactor(self).redact_payload(self.payload, self.sensitive)

    @property
    def return_value(self) -> Any:
        """The result, with the type that the handler returned. Raises unless the job completed."""
        if self.status != JobStatus.COMPLETED:
            detail = self.error if self.is_finished else "Call wait() first."
            raise JobNotCompleted(f"Job {self.id} is {self.status}, so it has no return value. {detail}")
        return (self.task.definition.results if self.task else results.PLAIN).decode(
            self.result, self.result_types
        )

    @property
    def waiting_reason(self) -> str | None:
        """A description of why the job is not running. None unless it is pending or retrying."""
        return get_waiting_reason(self)

    def get_traits(self) -> JobTraits:
        return cast(JobTraits, self.traits or {})

    def wait(self, timeout: float | timedelta | None = None) -> Job:
        """Block until the job is final, in whichever process it runs. Raises WaitTimeout."""
        self._reject_if_ephemeral("wait()")
        return wait_until_finished(self, timeout)

    async def await_(self, timeout: float | timedelta | None = None) -> Job:
        """See `wait`. The underscore is there because `await` is a keyword."""
        self._reject_if_ephemeral("await_()")
        return await await_until_finished(self, timeout)

    @alters_data
    def cancel(self, reason: str = "Cancelled.") -> bool:
        """Cancel the job, or request that its handler stop. Return False if it had already finished."""
        return cancel_job(self, reason)

    async def acancel(self, reason: str = "Cancelled.") -> bool:
        """See `cancel`."""
        return await sync_to_async(self.cancel)(reason)

    @alters_data
    def run_now(self) -> bool:
        """End the job's delay, backoff or sleep. Return False if it had none. Limits still apply."""
        return run_job_now(self)

    async def arun_now(self) -> bool:
        """See `run_now`."""
        return await sync_to_async(self.run_now)()

    @alters_data
    def send_message(self, topic: str, value: Any = None, *, idempotency_key: str | None = None) -> bool:
        """Store a message for `Context.wait_for_message`, in the caller's transaction if there is one.

        Return False if the job already has a message with `idempotency_key`. Raises InvalidState if the job
        has finished.
        """
        return send_message(self, topic, value, idempotency_key)

    async def asend_message(
        self, topic: str, value: Any = None, *, idempotency_key: str | None = None
    ) -> bool:
        """See `send_message`."""
        return await sync_to_async(self.send_message)(topic, value, idempotency_key=idempotency_key)

    @alters_data
    def resolve_mismatch(self, renames: Mapping[str, str] | None = None) -> None:
        """Resume a job whose history does not fit the code. Raises InvalidState for any other job.

        `renames` maps stored step names to new ones. Without it, the missing steps are ignored.
        """
        resolve_mismatch(self, renames)

    async def aresolve_mismatch(self, renames: Mapping[str, str] | None = None) -> None:
        """See `resolve_mismatch`."""
        await sync_to_async(self.resolve_mismatch)(renames)

    def watch_token(self, *, result: bool = False, expires_in: float | timedelta = 3600) -> str:
        """Return a signed token that lets a browser subscribe to this job's status and progress."""
        self._reject_if_ephemeral("watch_token()")
        return make_token(self, result=result, expires_in=expires_in)

    def _reject_if_ephemeral(self, method: str) -> None:
        if self.get_traits().get("ephemeral") and not self.is_finished:
            raise InvalidState(
                f"{method} is not available: {self.task_name} has retention=0, so its success is not stored."
            )


def get_dependent_models() -> list[type[models.Model]]:
    """Return flowq's models whose rows belong to one job, and so are deleted with it."""
    return [
        relation.field.model
        for relation in Job._meta.get_fields(include_hidden=True)
        if isinstance(relation, models.ForeignObjectRel)
        and relation.on_delete is models.CASCADE
        and relation.field.model._meta.app_label == Job._meta.app_label
    ]


class CancelRequest(models.Model):
    """A request to stop a running job.

    It is a separate row so that the requesting transaction never locks a job that a worker must finalize.
    """

    job = models.OneToOneField(
        "Job", models.CASCADE, primary_key=True, related_name="cancel_request", db_constraint=False
    )
    reason = EncryptableTextField()
    created_at = InstantField()

    class Meta:
        db_table = "flowq_cancel_request"
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.reason)

    @property
    def is_encrypted(self) -> bool:
        return self.job.is_encrypted
