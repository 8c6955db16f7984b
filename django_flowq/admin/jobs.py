"""The admin pages that list, show, cancel and reprioritize jobs."""

from functools import partial
from typing import Any

from django import forms
from django.contrib import admin
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.html import format_html

from django_flowq import validators
from django_flowq.admin import durable_actions, durable_timeline, filters, formatting, search
from django_flowq.admin.actions import Operation
from django_flowq.admin.base import ResourceAdmin, View
from django_flowq.admin.filters import IndexedTenantFilter, QueueFilter, TaskFilter
from django_flowq.db import database
from django_flowq.jobs import redaction, scheduling
from django_flowq.models import (
    CancelRequest,
    DeadLetter,
    Job,
    Schedule,
    Step,
    WorkerProcess,
    Workflow,
)
from django_flowq.models.job import JobStatus, Stage
from django_flowq.templatetags.flowq_admin import (
    format_duration,
    render_badge,
    render_relative_time,
    render_timestamp,
)


class PriorityForm(forms.Form):
    priority = forms.IntegerField(
        min_value=-validators.MAX_INTEGER,
        max_value=validators.MAX_INTEGER,
        help_text="Higher runs first within its queue. The default is 0.",
    )


CANCEL = Operation(
    "cancel",
    "Cancel",
    "Cancelled {rows}.",
    lambda jobs: jobs.cancel("Cancelled in the admin."),
    condition=Q(finished_at=None),
    condition_description="Only unfinished jobs can be cancelled.",
    warning="A waiting job will never run, and a running one is interrupted. This cannot be undone.",
)
RUN_NOW = Operation(
    "run_now",
    "Run now",
    "Ended the delay of {rows}.",
    scheduling.run_now,
    condition=Q(stage=Stage.SCHEDULED.value),
    condition_description="Only jobs with a pending delay, backoff or sleep can be run now.",
)
CHANGE_PRIORITY = Operation(
    "change_priority",
    "Change priority",
    "Set the priority of {rows} to {priority}.",
    scheduling.set_priority,
    condition=Q(stage__isnull=False),
    condition_description="Only waiting jobs can change priority.",
    form=PriorityForm,
)


class JobAdmin(ResourceAdmin):
    operations = (RUN_NOW, CHANGE_PRIORITY, CANCEL)
    detail_template = "job.html"
    list_display = ("job", "state", "queue", "job_priority", "attempts", "created")
    list_filter = (
        filters.StatusFilter,
        filters.WaitingFilter,
        QueueFilter,
        filters.CreatedFilter,
        IndexedTenantFilter,
        filters.ScheduleFilter,
        filters.StepFilter,
        TaskFilter,
    )
    search_fields = ("task_name", "error")
    search_help_text = (
        "A job id, an idempotency key, an argument such as order_id=42, or words in the task or the error."
    )

    def get_views(self) -> list[tuple[str, str, View]]:
        return [
            ("<str:object_id>/send/", "send", partial(durable_actions.send_view, self)),
            ("<str:object_id>/resolve/", "resolve", partial(durable_actions.resolve_view, self)),
            *super().get_views(),
        ]

    def defer_large_fields(self, rows: QuerySet[Job]) -> QuerySet[Job]:
        return rows.defer("payload", "result", "metadata")

    def get_exact_match_filter(self, rows: QuerySet[Job], term: str) -> Q | None:
        return search.get_id_or_key_filter(rows, term)

    def search_contents(self, request: HttpRequest, rows: QuerySet[Job], term: str) -> QuerySet[Job]:
        by_argument = search.filter_by_argument(rows, term)
        return super().search_contents(request, rows, term) if by_argument is None else by_argument

    @admin.display(description="job")
    def job(self, job: Job) -> str:
        return formatting.render_title_cell(job.task_name, formatting.shorten_id(job.id), _get_error(job))

    @admin.display(description="status")
    def state(self, job: Job) -> str:
        if job.is_suspended:
            return format_html('{}<div class="quiet">suspended</div>', render_badge(job.status))
        if job.stage == Stage.SCHEDULED:
            return format_html(
                '{}<div class="quiet">due {}</div>',
                render_badge(job.status),
                render_relative_time(job.run_after),
            )
        return render_badge(job.status)

    def queue(self, job: Job) -> str:
        return job.queue_name

    @admin.display(description="priority")
    def job_priority(self, job: Job) -> int:
        return job.priority

    @admin.display(description="runs")
    def attempts(self, job: Job) -> int:
        return job.runs + (job.status == JobStatus.RUNNING)

    def created(self, job: Job) -> str:
        return render_relative_time(job.created_at)

    def get_detail_context(self, request: HttpRequest, job: Job) -> dict[str, Any]:
        is_running = job.status == JobStatus.RUNNING
        cancel_request = is_running and database.get_queryset(CancelRequest).filter(job_id=job.id).first()
        # By id, because `job` is a redacted copy.
        redactor = redaction.load_job_redactor(job.id)
        return {
            "title": job.task_name,
            "state": job.status,
            "is_live": not job.is_finished,
            "notice": f"Asked to stop: {redactor.redact_text(cancel_request.reason)}"
            if cancel_request
            else job.waiting_reason,
            "error": _get_error(job),
            "progress": job.progress,
            "fields": {
                "Id": job.id,
                "Task": self.build_list_link(Job, job.task_name, task_name=job.task_name),
                "Queue": self.build_list_link(Job, job.queue_name, queue_name=job.queue_name),
                "Tenant": self.build_list_link(Job, job.tenant, tenant=job.tenant),
                "Priority": job.priority,
                "Attempts used": f"{job.failures:,} of {job.max_attempts:,}",
                "Timeout": format_duration(job.timeout) if job.timeout else "None",
                "Idempotency key": job.idempotency_key,
                "Created": render_timestamp(job.created_at),
                "Due": None if job.is_suspended else render_timestamp(job.run_after),
                "Start by": render_timestamp(job.start_by),
                "Started": render_timestamp(job.started_at),
                "Finished": render_timestamp(job.finished_at),
                "Worker": self._get_worker_label(job) if is_running else None,
                "Parent job": durable_timeline.render_parent_links(self, request, job),
                **self._get_related_links(job),
            },
            "links": durable_actions.get_action_links(self, request, job),
            **durable_timeline.get_timeline_context(self, request, job, redactor),
            "documents": formatting.format_job_documents(job),
            **formatting.get_attempts_context(job),
        }

    def _get_worker_label(self, job: Job) -> str | None:
        if job.lease_expires_at:
            return format_html("Remote. Its lease ends {}.", render_relative_time(job.lease_expires_at))
        return (
            database.get_queryset(WorkerProcess)
            .filter(id=job.holder or 0)
            .values_list("name", flat=True)
            .first()
        )

    def _get_related_links(self, job: Job) -> dict[str, Any]:
        dead_letters = database.get_queryset(DeadLetter).values_list("id", flat=True)
        dead_letter, replayed_dead_letter = (
            dead_letters.filter(job_id=job.id).first(),
            dead_letters.filter(replay_job_id=job.id).first(),
        )
        step = (
            job.step_id
            and database.get_queryset(Step).filter(pk=job.step_id).values("workflow_id", "name").first()
        )
        schedule = job.schedule_id and database.get_queryset(Schedule).filter(pk=job.schedule_id).first()
        return {
            "Dead letter": self.build_link(DeadLetter, dead_letter, f"Dead letter {dead_letter}"),
            "Replay of": self.build_link(
                DeadLetter, replayed_dead_letter, f"Dead letter {replayed_dead_letter}"
            ),
            "Workflow step": step and self.build_link(Workflow, step["workflow_id"], step["name"]),
            "Schedule": schedule and self.build_link(Schedule, schedule.pk, schedule),
            "Scheduled for": render_timestamp(job.scheduled_for),
        }


def _get_error(job: Job) -> str | None:
    return None if job.status == JobStatus.COMPLETED else job.error
