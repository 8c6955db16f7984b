"""The records that `db`, `jobs` and the worker exchange between a job's claim and its stored outcome."""

from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any
from uuid import UUID

import msgspec

from django_flowq import encryption
from django_flowq.exceptions import Interrupted

if TYPE_CHECKING:
    from django_flowq.models import Job
    from django_flowq.tasks.definition import TaskDefinition
    from django_flowq.tasks.limits import Breaker, RateLimit


@dataclass(frozen=True)
class LeaseOwner:
    """A worker process, or one lease of a remote worker. Its claimed jobs have `id` in their `holder`."""

    id: int
    name: str


@dataclass(frozen=True)
class Failure:
    """Any outcome other than completion. `outcome` is an Attempt.Outcome."""

    outcome: str
    message: str
    category: str = ""
    error_type: str = ""
    location: str = ""
    traceback: str = ""
    retryable: bool = True
    delay: float | None = None
    # The run could be stopped only by killing its process, so the next run gets a dedicated process.
    isolate: bool = False
    exception: BaseException | None = None

    @property
    def summary(self) -> str:
        return f"{self.error_type}: {self.message}" if self.error_type else self.message


class Reservation(msgspec.Struct, gc=False):
    """A start that a rate limit has counted. Times are seconds since 1970 on the database's clock."""

    name: str
    rate: RateLimit
    bucket: str
    counted_at: float
    claimed_at: float
    # `claimed_at` on time.monotonic_ns().
    claimed_ns: int


class Wait(msgspec.Struct, omit_defaults=True):
    """One reason for a suspension. It is stored in `Suspension.waits`, so never rename a field."""

    # The step's name, and its `Checkpoint.Kind`, or "mismatch" or "restart".
    name: str
    kind: str
    due_at: datetime | None = None
    topic: str | None = None
    # On a mismatch: the stored steps that the code lacks.
    missing_steps: list[str] = []


class ClaimedJob(msgspec.Struct, eq=False):
    """One run of a job. Fields named after a column of `Job` hold that column's stored value."""

    # In the order in which the claim statement returns them. Times are seconds since 1970.
    priority: int
    due_at: float
    id: UUID
    task_name: str
    queue_name: str
    payload: str
    payload_types: str | None
    tenant: str
    timeout: float | None
    runs: int
    failures: int
    losses: int
    watched: bool
    step_id: Any
    gate: str | None
    traits: str | None
    metadata: str | None
    scheduled_for: float | None
    claimed_at: float
    # The job's first claim came after its `start_by`.
    is_late: bool = False
    # The stored bytes of the job's input columns.
    size: int = 0

    definition: TaskDefinition | None = None
    # Loaded only if job_started has receivers.
    job: Job | None = None
    # The other jobs that the same call of a batch handler processes.
    batch_members: list[ClaimedJob] | None = None
    # On time.monotonic_ns(). None if the run was remote, or in a process that was lost.
    started_ns: int | None = None
    ended_ns: int | None = None
    interruption: type[Interrupted] | None = None
    progress: dict[str, Any] | None = None
    result: str | None = None
    # Stored only together with `result`.
    result_types: str | None = None
    failure: Failure | None = None
    # The bytes that the outcome counts against its executor's limit, until the recorder takes it.
    buffered_size: int = 0
    # An atomic task is storing its own completion.
    is_committing: bool = False
    is_recorded: bool = False
    # It was returned to the queue before it started.
    is_released: bool = False
    reservations: tuple[Reservation, ...] = ()
    # The breakers that admitted it, each with the name of its BreakerState.
    breakers: tuple[tuple[str, Breaker], ...] = ()
    # A half-open breaker admitted it.
    is_probe: bool = False
    # Its breaker opened between the claim and the start, so it is released unstarted.
    is_blocked_by_breaker: bool = False
    # `failure` is specific to this batch item. Otherwise any item of the call may have caused it.
    has_item_failure: bool = False
    # Passed from the handler to the job's outcome hook. See `jobs.outcome_hooks`.
    attachment: Any = None
    # Set when a durable step suspends the run.
    waits: list[Wait] | None = None

    @property
    def is_at_most_once(self) -> bool:
        """Whether the job has that trait. Every start checks it, so `traits` is not decoded."""
        return self.traits is not None and '"at_most_once":true' in self.traits

    @property
    def is_child(self) -> bool:
        """Like `is_at_most_once`."""
        return self.traits is not None and '"is_child":true' in self.traits

    @property
    def is_ephemeral(self) -> bool:
        """Like `is_at_most_once`."""
        return self.traits is not None and '"ephemeral":true' in self.traits

    @property
    def is_encrypted(self) -> bool:
        """Whether the job's data is stored encrypted. The fields of this record hold plain text."""
        return encryption.has_trait(self.traits)

    def __repr__(self) -> str:
        # The payload may be sensitive, and error trackers send the variables of each frame.
        return f"<ClaimedJob {self.task_name} {self.id}>"


def get_input_size(jobs: list[ClaimedJob]) -> int:
    """Return the input bytes of `jobs` and their batch members."""
    return sum([job.size for job in expand_batches(jobs)])


def get_output_size(job: ClaimedJob) -> int:
    """Return the length of the text that stores the outcome of `job`."""
    if job.failure:
        return len(job.failure.message) + len(job.failure.traceback)
    return len(job.result or "") + len(job.result_types or "")


def expand_batches(jobs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Return `jobs`, followed by their batch members."""
    return jobs + [member for job in jobs if job.batch_members for member in job.batch_members]
