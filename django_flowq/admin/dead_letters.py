"""The admin pages that list, analyze, replay and purge dead letters."""

from typing import Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.db.models import Q, QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.html import format_html
from django.utils.text import capfirst
from django.views.decorators.debug import sensitive_post_parameters

from django_flowq.admin import charts, formatting, search
from django_flowq.admin.actions import Operation, create_log_entry
from django_flowq.admin.base import ResourceAdmin, View, add_form_error
from django_flowq.admin.changelist import CURSOR_VAR, WindowedChangeList
from django_flowq.admin.filters import ChoiceFilter, Filter, QueueFilter, TaskFilter, TenantFilter
from django_flowq.admin.forms import PayloadField
from django_flowq.db import database
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import redaction, replay
from django_flowq.models import DeadLetter, Job
from django_flowq.models.dead_letter import Reason
from django_flowq.monitoring.dead_letter_summary import summarize_dead_letters
from django_flowq.templatetags.flowq_admin import format_label, render_relative_time, render_timestamp

CHECKPOINT_CHOICES = (
    ("keep", "Keep: reuse the stored values"),
    ("discard", "Discard: run their functions again"),
)
REPLAY = Operation(
    "replay",
    "Replay",
    "Replayed {rows}.",
    lambda dead_letters: dead_letters.replay(),
    condition=Q(replayed_at=None),
    condition_description="A dead letter is replayed once at most. A step's requires a retryable workflow.",
    permission="replay",
    warning="Each gets a fresh job with the same arguments. For a workflow's step, the workflow is retried.",
    # The detail page links to the replay form instead, which can also correct the payload.
    has_button=False,
)
PURGE = Operation(
    "purge",
    "Purge",
    "Purged {rows}.",
    lambda dead_letters: dead_letters.purge(),
    condition=Q(),
    condition_description="The other dead letters were already purged.",
    permission="purge",
    warning="A purged dead letter can never be replayed. Its failed job stays until retention removes it.",
    is_destructive=True,
)

_MAX_PATTERNS = 20
_MAX_BREAKDOWN_ROWS = 8
_CHART_HOURS = 72


class StateFilter(ChoiceFilter):
    """Defaults to the unreplayed dead letters."""

    title = parameter_name = "state"
    values = ("unreplayed", "replayed", "all")

    def value(self) -> str:
        return super().value() or "unreplayed"

    def choices(self, changelist: Any) -> Any:
        return list(super().choices(changelist))[1:]

    def get_choice_condition(self, word: str) -> Q:
        return Q() if word == "all" else Q(replayed_at__isnull=word == "unreplayed")


class ReasonFilter(ChoiceFilter):
    title = parameter_name = "reason"
    values = Reason.values


class PatternFilter(Filter):
    title = "error pattern"
    parameter_name = "pattern"

    def get_condition(self, value: str) -> Q:
        return Q(pattern=DeadLetter._meta.get_field("pattern").to_python(value))


class _ReplayForm(forms.Form):
    def __init__(self, job: Job, data: Any) -> None:
        super().__init__(data)
        self.read_only_reason = None
        if job.step_id:
            self.read_only_reason = (
                "This job is a step, so its workflow is retried and supplies the arguments."
            )
        elif not PayloadField.is_editable(visible := job.visible_payload):
            self.read_only_reason = (
                "The payload is too large to edit here. DeadLetter.replay(payload) can correct it."
            )
        else:
            self.fields["payload"] = PayloadField(job.payload, visible)
        if not job.step_id and (checkpoint_count := replay.count_checkpoints(job.id)):
            self.fields["checkpoints"] = forms.TypedChoiceField(
                choices=CHECKPOINT_CHOICES,
                widget=forms.RadioSelect,
                required=False,
                empty_value=None,
                help_text=f"The job has {checkpoint_count:,}. A corrected payload requires a choice.",
            )

    @property
    def corrected_names(self) -> list[str]:
        return getattr(self.fields.get("payload"), "edited_names", [])


class DeadLetterAdmin(ResourceAdmin):
    operations = (REPLAY, PURGE)
    detail_template = "job.html"
    change_list_template = "admin/django_flowq/dead_letter_list.html"
    list_display = ("dead_letter", "queue", "failure_reason", "failed")
    list_filter = (StateFilter, PatternFilter, ReasonFilter, QueueFilter, TenantFilter, TaskFilter)
    search_fields = ("task_name", "error_type", "message")
    search_help_text = "A job id, or words in the task or the error."

    def get_views(self) -> list[tuple[str, str, View]]:
        return [
            ("analysis/", "analysis", self.analysis_view),
            ("<str:object_id>/replay/", "replay", sensitive_post_parameters("payload")(self.replay_view)),
            *super().get_views(),
        ]

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_replay_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.has_model_permission(request, "replay")

    def has_purge_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.has_model_permission(request, "purge")

    def get_exact_match_filter(self, rows: QuerySet[DeadLetter], term: str) -> Q | None:
        return Q(job_id=job_id) if (job_id := search.parse_uuid(term)) else None

    @admin.display(description="job and error")
    def dead_letter(self, dead_letter: DeadLetter) -> str:
        return formatting.render_title_cell(
            dead_letter.task_name, formatting.shorten_id(dead_letter.job_id), _format_error(dead_letter)
        )

    def queue(self, dead_letter: DeadLetter) -> str:
        return dead_letter.queue_name

    @admin.display(description="reason")
    def failure_reason(self, dead_letter: DeadLetter) -> str:
        return capfirst(format_label(dead_letter.reason))

    def failed(self, dead_letter: DeadLetter) -> str:
        if dead_letter.replayed_at:
            return format_html(
                '{} <span class="flowq-badge">replayed</span>', render_relative_time(dead_letter.created_at)
            )
        return render_relative_time(dead_letter.created_at)

    def get_detail_context(self, request: HttpRequest, dead_letter: DeadLetter) -> dict[str, Any]:
        job = redaction.redact_row(database.get_queryset(Job).get(id=dead_letter.job_id))
        may_replay = not dead_letter.replayed_at and self.has_replay_permission(request, dead_letter)
        return {
            "title": str(dead_letter),
            "state": "replayed" if dead_letter.replayed_at else "failed",
            "error": _format_error(dead_letter),
            "links": [("Replay", self.build_url(DeadLetter, "replay", dead_letter.pk))] if may_replay else [],
            "fields": {
                "Job": self.build_link(Job, job.id),
                "Reason": self.failure_reason(dead_letter),
                "Raised in": dead_letter.location,
                "Pattern": self.build_list_link(DeadLetter, "Others like it", pattern=dead_letter.pattern),
                "Queue": self.build_list_link(
                    DeadLetter, dead_letter.queue_name, queue_name=dead_letter.queue_name
                ),
                "Tenant": self.build_list_link(DeadLetter, dead_letter.tenant, tenant=dead_letter.tenant),
                "Failed": render_timestamp(dead_letter.created_at),
                "Replayed": render_timestamp(dead_letter.replayed_at),
                "Replayed as": self.build_link(Job, dead_letter.replay_job_id),
            },
            "documents": formatting.format_job_documents(job),
            **formatting.get_attempts_context(job),
        }

    def replay_view(self, request: HttpRequest, object_id: str) -> HttpResponse:
        if (dead_letter := self.get_permitted_object(request, object_id, "replay")) is None:
            return self.redirect_missing_object(request, object_id)
        detail_url = self.build_url(DeadLetter, "change", dead_letter.pk)
        if dead_letter.replayed_at:
            self.message_user(request, "This dead letter was replayed already.", messages.WARNING)
            return HttpResponseRedirect(detail_url)
        job = database.get_queryset(Job).get(id=dead_letter.job_id)
        form = _ReplayForm(job, request.POST if request.method == "POST" else None)
        if form.is_valid():
            payload = form.cleaned_data["payload"] if form.corrected_names else None
            checkpoints = form.cleaned_data.get("checkpoints")
            try:
                new_job = dead_letter.replay(payload, checkpoints=checkpoints)
            except FlowqError as error:
                add_form_error(form, error, redaction.load_redactor(job).redact_text)
            else:
                message = (
                    f"Replayed, correcting {', '.join(form.corrected_names)}."
                    if form.corrected_names
                    else "Replayed."
                )
                message += f" Checkpoints: {checkpoints}." if checkpoints else ""
                create_log_entry(request, DeadLetter, message, dead_letter)
                self.message_user(request, message, messages.SUCCESS)
                can_view_job = new_job and self.admin_site.get_model_admin(Job).has_view_permission(
                    request, new_job
                )
                return HttpResponseRedirect(
                    self.build_url(Job, "change", new_job.id) if can_view_job else detail_url
                )
        return self.render_form_page(
            request,
            f"Replay dead letter {dead_letter.pk}: {dead_letter.task_name}",
            form,
            error=_format_error(redaction.redact_row(dead_letter)),
            notice=form.read_only_reason,
            submit="Replay",
            back_url=detail_url,
        )

    def analysis_view(self, request: HttpRequest) -> HttpResponse:
        """Render the summary of the rows that the changelist would show for the same query string."""
        self.require_permissions(request, "view")
        try:
            changelist = self.get_windowed_changelist(request)
        except IncorrectLookupParameters:
            return HttpResponseRedirect(request.path)
        if request.method == "POST":
            self.require_permissions(request, "replay")
            REPLAY.apply_in_bulk(self, request, changelist.in_window, changelist.criteria, {})
            return HttpResponseRedirect(request.path + changelist.get_query_string(remove=["pattern"]))
        context = build_analysis_context(request, self, changelist)
        may_replay = self.has_replay_permission(request)
        return self.render_page(
            request, "analysis.html", "Failure analysis", may_replay=may_replay, **context
        )


def _format_error(dead_letter: DeadLetter) -> str:
    return ": ".join(filter(None, (dead_letter.error_type, dead_letter.message)))


def build_analysis_context(
    request: HttpRequest, model_admin: ResourceAdmin, changelist: WindowedChangeList
) -> dict[str, Any]:
    newest_id = model_admin.get_newest_id(request)
    summary = summarize_dead_letters(changelist.in_window, _MAX_PATTERNS)
    hours = summary.last_hours(_CHART_HOURS)

    def build_query_string(**parameters: Any) -> str:
        return changelist.get_query_string({CURSOR_VAR: changelist.cursor, **parameters})

    def build_breakdown(parameter: str, counts: dict[str, int]) -> dict[str, Any]:
        largest = list(counts.items())[:_MAX_BREAKDOWN_ROWS]
        return {
            "rows": [(name, count, build_query_string(**{parameter: name})) for name, count in largest],
            "others": sum(counts.values()) - sum(count for _, count in largest),
        }

    return {
        "cl": changelist,
        "newest": newest_id,
        "summary": summary,
        "query": build_query_string(),
        "patterns": [(pattern, build_query_string(pattern=pattern.id)) for pattern in summary.patterns],
        "in_other_patterns": summary.total - sum(pattern.count for pattern in summary.patterns),
        "breakdowns": {
            "task": build_breakdown("task_name", summary.by_task),
            "queue": build_breakdown("queue_name", summary.by_queue),
            "reason": build_breakdown("reason", summary.by_reason),
        },
        "chart": charts.build_chart(
            "By hour",
            [hour.start for hour in hours],
            [charts.Series(f"in the last {_CHART_HOURS} hours", "failure", [hour.count for hour in hours])],
        ),
    }
