"""Request and response structs of the remote worker views."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from django_flowq.api.schemas.common import Input, Seconds
from django_flowq.api.schemas.jobs import Job, JobStatus, Progress

LeaseSeconds = Annotated[int, Meta(ge=1, le=3_600, description="From now; 30 if unset.")]


class LeaseJobsRequest(Input, frozen=True, kw_only=True):
    max_jobs: Annotated[int, Meta(ge=1, le=100, description="1 if unset.")] | None = None
    lease_secs: LeaseSeconds | None = None
    wait_secs: Annotated[int, Meta(ge=0, le=30, description="How long to wait for a job.")] | None = None


class LeasedJob(Struct):
    job: Job
    lease_token: str


class LeaseJobsResponse(Struct):
    jobs: list[LeasedJob]


class LeaseReport(Input, frozen=True, kw_only=True):
    lease_token: Annotated[str, Meta(min_length=1, max_length=1_000)]


class HeartbeatRequest(LeaseReport, frozen=True, kw_only=True):
    extend_secs: LeaseSeconds | None = None
    progress: Progress | None = None


class HeartbeatResponse(Struct):
    status: Annotated[JobStatus, Meta(description='Only "running" means go on.')]


class CompleteJobRequest(LeaseReport, frozen=True, kw_only=True):
    result: Any = None


class FailJobRequest(LeaseReport, frozen=True, kw_only=True):
    error: str
    retryable: Annotated[bool, Meta(description="False makes a dead letter now.")] | None = None
    retry_after_secs: Annotated[Seconds, Meta(description="In place of the job's backoff.")] | None = None
    traceback: str | None = None
