"""The routes with which remote workers lease jobs and report their outcomes."""

from typing import Any
from uuid import UUID

from django.http import HttpResponseBase

from django_flowq import validators
from django_flowq.api.authentication import AccessLevel
from django_flowq.api.schemas import jobs, leases
from django_flowq.api.schemas.leases import LeasedJob, LeaseJobsResponse
from django_flowq.api.streams import long_polls
from django_flowq.api.viewsets import FlowqViewSet, build_response, route
from django_flowq.db import database
from django_flowq.jobs import progress, remote_leases
from django_flowq.jobs.remote_leases import Lease
from django_flowq.models import Job, Step
from django_flowq.workflows import context

_DEFAULT_LEASE_SECONDS = 30


class Workers(FlowqViewSet):
    @route(
        "POST api/v1/queues/{queue}/lease",
        AccessLevel.WORKER_KEY,
        is_long_poll=True,
        response_content=("application/json", (leases.LeaseJobsResponse,)),
    )
    def lease_jobs(self, queue: str, body: leases.LeaseJobsRequest) -> HttpResponseBase:
        """Lease remote jobs from a queue, waiting up to `wait_secs` for the first."""
        queue, tenant = validators.validate_name("queue", queue), self.caller.tenant
        long_polls.run_due_maintenance()
        granted_leases = remote_leases.lease_jobs(
            queue,
            worker=self._worker_name,
            tenant=tenant,
            limit=body.max_jobs or 1,
            seconds=body.lease_secs or _DEFAULT_LEASE_SECONDS,
        )
        response = build_response(LeaseJobsResponse(_serialize_leases(granted_leases)))
        if not granted_leases and body.wait_secs:
            long_polls.request_long_poll(response, queue, tenant, body.wait_secs)
        return response

    @route("POST api/v1/jobs/{id}/heartbeat", AccessLevel.WORKER_KEY, error_statuses=(409,))
    def heartbeat_job(self, id: str, body: leases.HeartbeatRequest) -> leases.HeartbeatResponse:
        """Extend a lease, and report progress. Stop work unless the answer is `running`."""
        reported = body.progress
        status = remote_leases.renew_lease(
            self._get_job_id(id),
            body.lease_token,
            worker=self._worker_name,
            seconds=body.extend_secs or _DEFAULT_LEASE_SECONDS,
            report=progress.build_progress(reported.done, reported.total, reported.message or "")
            if reported
            else None,
        )
        return leases.HeartbeatResponse(status)

    @route("POST api/v1/jobs/{id}/complete", AccessLevel.WORKER_KEY, status=204, error_statuses=(409,))
    def complete_job(self, id: str, body: leases.CompleteJobRequest) -> None:
        """Record a job's result. It is safe to repeat."""
        remote_leases.complete_job(
            self._get_job_id(id), body.lease_token, body.result, worker=self._worker_name
        )

    @route("POST api/v1/jobs/{id}/fail", AccessLevel.WORKER_KEY, status=204, error_statuses=(409,))
    def fail_job(self, id: str, body: leases.FailJobRequest) -> None:
        """Record a failed attempt. The job retries, or becomes a dead letter."""
        remote_leases.fail_job(
            self._get_job_id(id),
            body.lease_token,
            body.error,
            worker=self._worker_name,
            retryable=body.retryable is not False,
            retry_after=body.retry_after_secs,
            traceback=body.traceback or "",
        )

    @property
    def _worker_name(self) -> str:
        return f"remote:{self.caller.key.name if self.caller.key else ''}"

    def _get_job_id(self, raw_id: str) -> UUID:
        return self.caller.get_object(Job, raw_id, "id").id


def _serialize_leases(granted_leases: list[Lease]) -> list[leases.LeasedJob]:
    """Serialize leased jobs with unredacted payloads. A step's job also gets its workflow's context."""
    rows = [lease.job for lease in granted_leases]
    step_ids = {row.step_id for row in rows if row.step_id}
    steps = list(
        database.get_queryset(Step).filter(id__in=step_ids).values_list("id", "workflow_id", "items_total")
    )
    by_workflow = context.get_contexts({workflow_id for _, workflow_id, _ in steps})
    context_fields: dict[UUID | None, dict[str, Any]] = {
        step_id: {"_context": by_workflow[workflow_id]}
        if workflow_id in by_workflow
        else {"_context_omitted": True}
        for step_id, workflow_id, _ in steps
    }
    leased = []
    for (row, token), job in zip(granted_leases, jobs.serialize_unredacted_jobs(rows), strict=True):
        extra = dict(context_fields.get(row.step_id, {}))
        if row.step_id and row.item_index is not None:
            extra["_index"] = row.item_index
        job.payload = row.payload | extra
        leased.append(LeasedJob(job, token))
    return leased
