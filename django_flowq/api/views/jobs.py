"""The /jobs routes: enqueue, list, read, cancel and stream jobs."""

from functools import reduce
from operator import or_
from typing import Any

from django.db.models import Q, QuerySet
from django.http import HttpResponseBase
from msgspec.structs import replace

from django_flowq import validators
from django_flowq.api import errors, pagination, permissions
from django_flowq.api.errors import ApiError
from django_flowq.api.pagination import ListQuery
from django_flowq.api.schemas import job_config, jobs
from django_flowq.api.schemas.common import parse_timestamp
from django_flowq.api.streams import feeds, sse
from django_flowq.api.viewsets import FlowqViewSet, route
from django_flowq.db import database, sizes
from django_flowq.jobs import cancel, enqueue
from django_flowq.models import Attempt, Job
from django_flowq.models.job import JobStatus, Stage
from django_flowq.tasks.task import Call, Task

_CANCEL_REASON = "Cancelled over HTTP."
_MAX_ATTEMPTS = 1_000


class Jobs(FlowqViewSet):
    @route("POST api/v1/jobs", "add_job", status=201, error_statuses=(429,), idempotent=True)
    def create_job(self, body: jobs.CreateJobRequest) -> jobs.CreateJobResponse:
        """Enqueue a job. Repeating an idempotency key answers with the first job's id."""
        task = self._configure_task(body, self.get_idempotency_key(body.idempotency_key))
        return jobs.CreateJobResponse(
            enqueue.enqueue(permissions.prepare_call(self.caller, task, body.payload)).id
        )

    @route("POST api/v1/jobs/batch", "add_job", status=201, error_statuses=(429,))
    def create_batch_jobs(self, body: jobs.CreateBatchJobsRequest) -> jobs.CreateBatchJobsResponse:
        """Enqueue up to 1,000 jobs, all or none."""
        if self.get_idempotency_key(None):
            raise ApiError(400, "Idempotency-Key: in a batch, give each job its own idempotency_key field.")
        calls: list[Call] = []
        previous_options = None
        with errors.prefix_errors(lambda: f"jobs[{len(calls)}]"):
            for job_request in body.jobs:
                # Consecutive calls that share a Task object are inserted as one group.
                if (options := replace(job_request, payload=None)) != previous_options:
                    task, previous_options = (
                        self._configure_task(job_request, job_request.idempotency_key),
                        options,
                    )
                calls.append(permissions.prepare_call(self.caller, task, job_request.payload))
        return jobs.CreateBatchJobsResponse(enqueue.enqueue_many(calls), len(calls))

    @route("GET api/v1/jobs", "view_job")
    def list_jobs(self, query: ListQuery) -> jobs.ListJobsResponse:
        """List jobs, newest first."""
        pagination.reject_filters(query, "replayed")
        rows = pagination.filter_rows(self.caller, Job, query)
        if query.status is not None:
            rows = _filter_by_status(
                rows, validators.build_choice_validator(*JobStatus.values)("status", query.status)
            )
        page_rows, page = pagination.paginate(rows, query)
        return jobs.ListJobsResponse(jobs=jobs.serialize_jobs(page_rows), **page)

    @route("POST api/v1/jobs/cancel", "change_job")
    def cancel_jobs(self, body: jobs.CancelJobsRequest) -> jobs.CancelJobsResponse:
        """Cancel matching jobs, oldest first. A count below the limit means that none is left."""
        # Exclude jobs that already have a cancel request, so that a client's loop terminates.
        rows = pagination.filter_rows(self.caller, Job, body).filter(finished_at=None, cancel_request=None)
        if body.status is not None:
            rows = _filter_by_status(
                rows, validators.build_choice_validator(*jobs.UNFINISHED_STATUSES)("status", body.status)
            )
        return jobs.CancelJobsResponse(
            cancel.cancel_jobs(rows.order_by("id")[: body.limit or 100], _CANCEL_REASON)
        )

    @route("GET api/v1/jobs/{id}", "view_job")
    def get_job(self, id: str) -> jobs.Job:
        """Read a job."""
        return jobs.serialize_jobs([self.caller.get_object(Job, id)])[0]

    @route("POST api/v1/jobs/{id}/cancel", "change_job", status=204)
    def cancel_job(self, id: str) -> None:
        """Cancel a job, or ask its handler to stop. A finished job stays as it is."""
        cancel.cancel_jobs_by_id([self.caller.get_object(Job, id, "id").id], _CANCEL_REASON)

    @route("POST api/v1/jobs/{id}/send", "change_job", error_statuses=(409,), idempotent=True)
    def send_to_job(self, id: str, body: jobs.SendMessageRequest) -> jobs.SendMessageResponse:
        """Send a message, which the job takes with wait_for_message, now or later."""
        job, key = self.caller.get_object(Job, id), self.get_idempotency_key(body.idempotency_key)
        return jobs.SendMessageResponse(job.send_message(body.topic, body.message, idempotency_key=key))

    @route("GET api/v1/jobs/{id}/attempts", "view_job")
    def list_job_attempts(self, id: str, query: jobs.AttemptsQuery) -> jobs.AttemptsResponse:
        """List the runs of a job that have ended, oldest first: the latest 1,000, or 16 MB of them."""
        attempts = (
            database.get_queryset(Attempt)
            .filter(job=self.caller.get_object(Job, id, "id"))
            .order_by("-number")
        )
        if query.before is not None:
            attempts = attempts.filter(number__lt=query.before)
        row_bytes = sizes.measure_rows(attempts[: _MAX_ATTEMPTS + 1])
        keys = next(sizes.split_by_size(list(row_bytes)[:_MAX_ATTEMPTS], row_bytes.__getitem__), [])
        latest = jobs.serialize_attempts(attempts.filter(pk__in=keys).reverse())
        return jobs.AttemptsResponse(latest, has_more=len(row_bytes) > len(keys))

    @route(
        "GET api/v1/jobs/{id}/events",
        "view_job",
        stream_kind="job",
        response_content=(sse.MEDIA_TYPE, (jobs.Job, jobs.WatchedJob)),
    )
    def stream_job_events(self, id: str) -> HttpResponseBase:
        """Follow a job: a `status` event for its state now, and for each change until it is final."""
        return sse.build_response(self.request._request, feeds.JOBS.subscribe(self.caller, id))

    def _configure_task(self, body: jobs.CreateJobRequest, idempotency_key: str | None) -> Task[Any, Any]:
        task = permissions.get_exposed_task(body.task_name)
        options = job_config.parse_job_options(body.config, task, body.config.queue if body.config else None)
        if body.run_at is not None:
            options["run_after"] = parse_timestamp("run_at", body.run_at)
        if body.metadata:
            options["metadata"] = body.metadata
        if idempotency_key is not None:
            options["idempotency_key"] = idempotency_key
        return task.using(tenant=self.caller.resolve_tenant(body.tenant_id), **options)


def _filter_by_status(rows: QuerySet[Job], status: str) -> QuerySet[Job]:
    if status == JobStatus.PENDING:
        # No index covers status=pending, but each stage has one.
        rows = rows.filter(reduce(or_, (Q(stage=stage) for stage in Stage.values)))
    return rows.filter(status=status)
