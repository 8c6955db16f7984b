"""The admin pages that list, create, edit, pause and run schedules."""

from functools import cache
from typing import Any
from zoneinfo import available_timezones

from django.contrib import admin, messages
from django.contrib.admin.models import ADDITION, CHANGE
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.utils.decorators import method_decorator
from django.utils.html import format_html
from django.views.decorators.debug import sensitive_post_parameters

from django_flowq.admin import formatting
from django_flowq.admin.actions import Operation, create_log_entry
from django_flowq.admin.base import ResourceAdmin, View, add_form_error
from django_flowq.admin.filters import ChoiceFilter, TaskFilter, TenantFilter
from django_flowq.admin.forms import RecurrenceForm, ScheduleForm, build_preview
from django_flowq.admin.tenants import get_tenant
from django_flowq.db import database
from django_flowq.exceptions import FlowqError
from django_flowq.models import Job, Schedule
from django_flowq.tasks import registry
from django_flowq.templatetags.flowq_admin import (
    format_duration,
    render_badge,
    render_relative_time,
    render_timestamp,
)

_MAX_RECENT_JOBS = 10

PAUSE = Operation(
    "pause",
    "Pause",
    "Paused {rows}.",
    Schedule.pause,
    condition=Q(paused=False),
    condition_description="The other schedules were already paused.",
    per_row=True,
)
RESUME = Operation(
    "resume",
    "Resume",
    "Resumed {rows}.",
    Schedule.resume,
    condition=Q(paused=True),
    condition_description="Only paused schedules can be resumed.",
    per_row=True,
)
RUN_NOW = Operation(
    "run_now",
    "Run now",
    "Enqueued a run of {rows}.",
    Schedule.run_now,
    condition=Q(),
    condition_description="",
    per_row=True,
)
DELETE = Operation(
    "delete_selected",  # Django's own name, so that this replaces its action.
    "Delete",
    "Deleted {rows}.",
    Schedule.delete,
    condition=Q(is_declared=False) | ~Q(error=""),
    condition_description="A schedule that code declares can only be paused.",
    permission="delete",
    warning="A deleted schedule enqueues nothing more. The jobs that it has made are kept.",
    is_destructive=True,
    per_row=True,
)
_STATES = {
    "active": Q(paused=False, error=""),
    "paused": Q(paused=True),
    "stalled": Q(paused=False) & ~Q(error=""),
}


def _get_state(schedule: Schedule) -> str:
    return "paused" if schedule.paused else "stalled" if schedule.error else "active"


class StateFilter(ChoiceFilter):
    title = parameter_name = "state"
    values = tuple(_STATES)

    def get_choice_condition(self, choice: str) -> Q:
        return _STATES[choice]


class ScheduleAdmin(ResourceAdmin):
    operations = (RUN_NOW, PAUSE, RESUME, DELETE)
    detail_template = "schedule.html"
    list_display = ("schedule", "state", "recurrence", "next_run", "last_run")
    list_filter = (StateFilter, TenantFilter, TaskFilter)
    search_fields = ("name", "task_name")
    search_help_text = "Words in the name or the task."

    def get_views(self) -> list[tuple[str, str, View]]:
        return [
            ("preview/", "preview", self.preview_view),
            ("<str:object_id>/edit/", "edit", sensitive_post_parameters("payload")(self.edit_view)),
            *super().get_views(),
        ]

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_model_permission(request, "add")

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.has_model_permission(request, "delete")

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> HttpResponse:
        return self.operation_view(request, object_id, DELETE.name)

    def defer_large_fields(self, rows: QuerySet[Schedule]) -> QuerySet[Schedule]:
        return rows.defer("payload", "options", "declaration")

    def schedule(self, schedule: Schedule) -> str:
        task = None if schedule.task_name == schedule.name else schedule.task_name
        return formatting.render_title_cell(schedule.name, schedule.tenant, schedule.error or task)

    def state(self, schedule: Schedule) -> str:
        return render_badge(_get_state(schedule))

    @admin.display(description="when")
    def recurrence(self, schedule: Schedule) -> str:
        return schedule.description

    def next_run(self, schedule: Schedule) -> str:
        return render_relative_time(None if schedule.paused else schedule.next_run_at)

    def last_run(self, schedule: Schedule) -> str:
        return render_relative_time(schedule.last_enqueued_at)

    def get_detail_context(self, request: HttpRequest, schedule: Schedule) -> dict[str, Any]:
        may_edit = not schedule.is_declared and self.has_change_permission(request, schedule)
        jobs = database.get_queryset(Job).filter(schedule_id=schedule.id).order_by("-id")
        options = {"Job options": formatting.format_json(schedule.options)} if schedule.options else {}
        return {
            "title": schedule.name,
            "state": _get_state(schedule),
            "is_live": True,
            "error": schedule.error,
            "links": [("Edit", self.build_url(Schedule, "edit", schedule.pk))] if may_edit else [],
            "fields": {
                "Task": self.build_list_link(Job, schedule.task_name, task_name=schedule.task_name),
                "Tenant": schedule.tenant,
                "When": schedule.description,
                "Expression": schedule.cron and format_html("<code>{}</code>", schedule.cron),
                "Missed runs": schedule.get_catch_up_display(),
                "Overlap": "Skips while the last run is unfinished"
                if schedule.skip_if_running
                else "Allowed",
                "Jitter": format_duration(schedule.jitter) if schedule.jitter else None,
                "Defined": "In code, and changed only there" if schedule.is_declared else "At run time",
                "Last run": render_timestamp(schedule.last_enqueued_at),
                "Created": render_timestamp(schedule.created_at),
            },
            "documents": {"Payload": formatting.format_json(schedule.payload), **options},
            "jobs": jobs.values("id", "status", "created_at", "finished_at")[:_MAX_RECENT_JOBS],
            "jobs_url": self.build_url(Job, schedule=schedule.pk),
        }

    @method_decorator(sensitive_post_parameters("payload"))
    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        self.require_permissions(request, "add")
        return self._form_view(request, None, "Add schedule", self.build_url(Schedule))

    def edit_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (schedule := self.get_permitted_object(request, object_id, "change")) is None:
            return self.redirect_missing_object(request, object_id)
        detail_url = self.build_url(Schedule, "change", schedule.pk)
        if schedule.is_declared:
            self.message_user(
                request, "This schedule is declared in code. Change it there.", messages.WARNING
            )
            return HttpResponseRedirect(detail_url)
        return self._form_view(request, schedule, f"Edit {schedule.name}", detail_url)

    def preview_view(self, request: HttpRequest) -> HttpResponse:
        return TemplateResponse(
            request, "admin/django_flowq/preview.html", {"preview": build_preview(request.GET)}
        )

    def _form_view(
        self, request: HttpRequest, stored: Schedule | None, title: str, back_url: str
    ) -> HttpResponse:
        form = ScheduleForm(
            request.POST if request.method == "POST" else None, stored, request.user, get_tenant(request)
        )
        if form.is_valid():
            try:
                schedule = form.save()
            except FlowqError as error:
                add_form_error(form, error, form.redactor.redact_text)
            else:
                message = f"{'Changed' if stored else 'Added'} the schedule: {schedule.description}."
                create_log_entry(request, Schedule, message, schedule, CHANGE if stored else ADDITION)
                self.message_user(request, message, messages.SUCCESS)
                may_view = self.has_view_permission(request, schedule)
                return HttpResponseRedirect(
                    self.build_url(Schedule, "change", schedule.pk) if may_view else "../../"
                )
        return self.render_form_page(
            request,
            title,
            form,
            template="schedule_form.html",
            fieldsets=form.fieldsets,
            submit="Save",
            back_url=back_url,
            preview=build_preview({name: form[name].value() for name in RecurrenceForm.base_fields}),
            preview_url=self.build_url(Schedule, "preview"),
            task_names=sorted(registry.tasks),
            zones=_get_time_zones(),
        )


@cache
def _get_time_zones() -> list[str]:
    return sorted(available_timezones())
