"""The admin's overview page: queue backlogs, workers, charts, open breakers and upcoming schedules."""

from typing import Any

from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Model
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import URLPattern
from django.views.decorators.http import require_POST

from django_flowq.admin import charts
from django_flowq.admin.actions import create_log_entry
from django_flowq.admin.base import PageAdmin, View
from django_flowq.admin.tenants import get_tenant, get_visible_rows
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import claim
from django_flowq.limits import breakers, pause
from django_flowq.models import DeadLetter, Job, Overview, Schedule
from django_flowq.models.job import ExecutorType
from django_flowq.models.schedule import IS_ACTIVE
from django_flowq.monitoring import stats
from django_flowq.templatetags.flowq_admin import format_duration, format_number

# For each period: its label, the number of bars, and the minutes per bar.
_PERIODS = {"hour": ("1 hour", 60, 1), "6h": ("6 hours", 72, 5), "day": ("24 hours", 96, 15)}
_FILTERS_BY_STATE = {
    "due": {"waiting": "due"},
    "running": {"status": "running"},
    "scheduled": {"waiting": "delayed"},
    "held": {"waiting": "due"},
}
_MAX_WORKERS = 50
_MAX_SCHEDULES = 6


class OverviewAdmin(PageAdmin):
    def get_views(self) -> list[tuple[str, str, View]]:
        return [
            ("", "changelist", self.changelist_view),
            ("pause/", "pause", require_POST(self.pause_view)),
            ("resume/", "resume", require_POST(self.resume_view)),
        ]

    def get_standard_urls(self) -> list[URLPattern]:
        return []

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self._can_view(request, Job)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_pause_permission(self, request: HttpRequest) -> bool:
        user: Any = request.user
        return bool(user.has_perm(f"{self.opts.app_label}.pause_queue"))

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        self.require_permissions(request, "view")
        period = chosen if (chosen := request.GET.get("period", "")) in _PERIODS else "hour"
        tenant = get_tenant(request)
        backlogs, workers, dead_letter_counts = (
            stats.get_backlogs(tenant),
            stats.get_live_workers(),
            stats.count_open_dead_letters(tenant),
        )
        chart_queue = next(
            (backlog.queue_name for backlog in backlogs if backlog.queue_name == request.GET.get("queue")),
            None,
        )
        can_view_dead_letters = self._can_view(request, DeadLetter)
        waits = [backlog.oldest_due_seconds for backlog in backlogs if backlog.oldest_due_seconds is not None]
        return self.render_page(
            request,
            "overview.html",
            "Overview",
            list_url=None,
            is_live=True,
            refresh_seconds=5,
            totals={state: _format_job_count(backlogs, state) for state in _FILTERS_BY_STATE},
            longest_wait=max(waits, default=None),
            dead_letters=sum(dead_letter_counts.values()),
            analysis_url=self.build_url(DeadLetter, "analysis") if can_view_dead_letters else None,
            jobs_url=self.build_url(Job),
            queues=[
                self._build_queue_row(
                    backlog, dead_letter_counts.get(backlog.queue_name, 0), can_view_dead_letters, tenant
                )
                for backlog in backlogs
            ],
            unserved=_get_unserved_queues(workers)
            - {backlog.queue_name for backlog in backlogs if tenant and not backlog.unfinished},
            may_pause=self.has_pause_permission(request),
            schedules=_get_upcoming_schedules(request) if self._can_view(request, Schedule) else None,
            **(_get_global_context(period, chart_queue, workers) if tenant is None else {}),
            **(extra_context or {}),
        )

    def pause_view(self, request: HttpRequest) -> HttpResponse:
        return self._set_paused(request, pause.pause_queue, "Paused")

    def resume_view(self, request: HttpRequest) -> HttpResponse:
        return self._set_paused(request, pause.resume_queue, "Resumed")

    def _set_paused(self, request: HttpRequest, action: Any, verb: str) -> HttpResponse:
        self.require_permissions(request, "view", "pause")
        queue_name, tenant = request.POST.get("queue_name", ""), request.GET.get("tenant")
        if (own_tenant := get_tenant(request)) is not None:
            if tenant not in (None, own_tenant):
                raise PermissionDenied
            tenant = own_tenant
        try:
            changed = action(queue_name, tenant)
        except FlowqError as error:
            self.message_user(request, str(error), messages.ERROR)
        else:
            tenant_suffix = "" if tenant is None else f" for {tenant or 'the jobs with no tenant'}"
            if changed:
                message = f"{verb} the queue {queue_name}{tenant_suffix}."
                create_log_entry(request, Overview, message, f"{verb} {queue_name}")
                self.message_user(request, message, messages.SUCCESS)
            else:
                self.message_user(request, f"It was {verb.lower()} already.", messages.WARNING)
        return HttpResponseRedirect(self.build_url(Overview))

    def _can_view(self, request: HttpRequest, model: type[Model]) -> bool:
        site = self.admin_site
        return site.is_registered(model) and site.get_model_admin(model).has_view_permission(request)

    def _build_queue_row(
        self, backlog: stats.Backlog, dead_letter_count: int, can_view_dead_letters: bool, tenant: str | None
    ) -> dict[str, Any]:
        name = backlog.queue_name
        return {
            "backlog": backlog,
            # A tenant cannot resume a global pause, so its button toggles the tenant's own pause.
            "has_own_pause": backlog.paused if tenant is None else tenant in backlog.paused_tenants,
            "paused_tenants": backlog.paused_tenants if tenant is None else (),
            "counts": [
                (
                    _format_job_count([backlog], state),
                    getattr(backlog, state) and self.build_url(Job, queue_name=name, **query),
                )
                for state, query in _FILTERS_BY_STATE.items()
            ],
            "dead_letter_count": dead_letter_count,
            "dead_letters_url": dead_letter_count
            and can_view_dead_letters
            and self.build_url(DeadLetter, "analysis", queue_name=name),
        }


def _get_global_context(
    period: str, queue_name: str | None, workers: list[stats.LiveWorker]
) -> dict[str, Any]:
    """Return the context that aggregates all tenants, which is hidden from a user of one tenant."""
    return {
        "can_view_all_tenants": True,
        "periods": [(key, label) for key, (label, *_) in _PERIODS.items()],
        "period": period,
        "chart_queue": queue_name,
        "charts": _build_charts(period, queue_name),
        "workers": workers[:_MAX_WORKERS],
        "worker_count": len(workers),
        "breakers": breakers.tripped(),
    }


def _format_job_count(backlogs: list[stats.Backlog], state: str) -> str:
    parts = ("limited", "on_pause") if state == "held" else (state,)
    is_estimate = any(part in backlog.estimated for backlog in backlogs for part in parts)
    return "~" * is_estimate + format_number(sum(getattr(backlog, state) for backlog in backlogs))


def _get_unserved_queues(workers: list[stats.LiveWorker]) -> set[str]:
    """Return the queues with due jobs and no live worker.

    Remote workers do not register, so skip their jobs.
    """
    partitions = claim.get_active_partitions(
        [runner for runner in ExecutorType.values if runner != ExecutorType.REMOTE]
    )
    names = {partition.queue_name for partition in partitions}
    return {name for name in names if not any(worker.process.serves_queue(name) for worker in workers)}


def _build_charts(period: str, queue_name: str | None) -> list[charts.Chart]:
    _, bar_count, minutes = _PERIODS[period]
    points = stats.get_time_series(bar_count, minutes, queue_name)
    starts, interval_label = (
        [point.at for point in points],
        "per minute" if minutes == 1 else f"per {minutes} minutes",
    )

    def build_series(label: str, variant: str, metric: str) -> charts.Series:
        return charts.Series(label, variant, [getattr(point, metric) or 0 for point in points])

    failures = [
        build_series("failed permanently", "failure", "failed"),
        build_series("retried", "warning", "retrying"),
    ]
    waits = [build_series("mean wait", "info", "mean_wait_seconds")]
    return [
        charts.build_chart(
            f"Throughput {interval_label}", starts, [build_series("completed", "success", "completed")]
        ),
        charts.build_chart(f"Failures {interval_label}", starts, failures),
        charts.build_chart("Wait from due to start", starts, waits, format_seconds=format_duration),
    ]


def _get_upcoming_schedules(request: HttpRequest) -> list[Schedule]:
    """Return the stalled schedules, then the active ones by next run time."""
    schedules = get_visible_rows(request, Schedule).defer("payload", "options", "declaration")
    stalled = schedules.filter(retry_at__isnull=False).order_by("retry_at")[:_MAX_SCHEDULES]
    return [*stalled, *schedules.filter(IS_ACTIVE).order_by("next_run_at")[:_MAX_SCHEDULES]]
