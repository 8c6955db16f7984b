"""The pages that send a message to a job and resolve its history mismatch. The job admin mounts them."""

from typing import Any
from uuid import uuid4

from django import forms
from django.contrib import messages
from django.contrib.admin.widgets import AdminTextInputWidget
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.utils.crypto import salted_hmac

from django_flowq import json_codec
from django_flowq.admin.actions import create_log_entry
from django_flowq.admin.base import ResourceAdmin, add_form_error
from django_flowq.db import database
from django_flowq.db.records import Wait
from django_flowq.durable import suspensions
from django_flowq.durable.history import MISMATCH
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import redaction
from django_flowq.models import Job, Suspension
from django_flowq.models.attempt import CheckpointKind
from django_flowq.tasks import registry
from django_flowq.tasks.redaction import Redactor
from django_flowq.values import lossless_json

_IGNORE = "ignore"


class _MessageForm(forms.Form):
    topic = forms.CharField(widget=AdminTextInputWidget)
    value = forms.CharField(
        required=False,
        widget=forms.Textarea({"class": "flowq-code", "spellcheck": "false"}),
        help_text='JSON, such as true, "gold" or {"approved": true}. Leave it empty to send None.',
    )
    # Generated when the form is rendered, so that submitting it twice sends one message.
    idempotency_key = forms.CharField(widget=forms.HiddenInput, initial=lambda: f"admin-{uuid4().hex}")

    def clean_value(self) -> Any:
        try:
            return lossless_json.DECODER.decode(self.cleaned_data["value"] or "null")
        except json_codec.ERRORS as error:
            raise forms.ValidationError(
                f"This cannot be read as JSON: {error}. Put text in double quotes."
            ) from None


class _MismatchForm(forms.Form):
    decision = forms.ChoiceField(widget=forms.RadioSelect)

    def __init__(self, data: Any, wait: Wait, redactor: Redactor) -> None:
        super().__init__(data)
        # Each choice is bound to this mismatch, so a stale form cannot decide the job's next one.
        digest = salted_hmac("django_flowq.mismatch", repr(wait), algorithm="sha256").hexdigest()[:16]
        self.renames_by_choice: dict[str, dict[str, str]] = {}
        labels = {}
        for index, name in enumerate(wait.missing_steps):
            if name != wait.name:
                self.renames_by_choice[choice := f"{index}-{digest}"] = {name: wait.name}
                labels[choice] = f"“{name}” was renamed to “{wait.name}”. Use its stored result."
        labels[f"{_IGNORE}-{digest}"] = (
            f"Ignore the stored steps that do not fit, and run “{wait.name}”. It may repeat their effects."
        )
        field: Any = self.fields["decision"]
        field.choices = [(choice, redactor.redact_text(label)) for choice, label in labels.items()]
        field.error_messages["invalid_choice"] = "The mismatch has changed since this form was opened."


def get_action_links(model_admin: ResourceAdmin, request: HttpRequest, job: Job) -> list[tuple[str, str]]:
    """Return (label, URL) for each of these pages that applies to `job`."""
    if job.is_finished or not model_admin.has_action_permission(request, "change", job):
        return []
    links = []
    # A message can be sent before the job waits for it.
    task = registry.tasks.get(job.task_name)
    if job.is_suspended or (task and task.definition.takes_context):
        links.append(("Send message", model_admin.build_url(Job, "send", job.id)))
    if _find_wait(job, MISMATCH):
        links.append(("Resolve mismatch", model_admin.build_url(Job, "resolve", job.id)))
    return links


def send_view(model_admin: ResourceAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    if (job := model_admin.get_permitted_object(request, object_id, "change")) is None:
        return model_admin.redirect_missing_object(request, object_id)
    redact_text = redaction.load_redactor(job).redact_text
    wait = _find_wait(job, CheckpointKind.MESSAGE)
    # A topic that contains a secret is not offered, because its redacted form is another topic.
    topic = wait.topic if wait and wait.topic and redact_text(wait.topic) == wait.topic else ""
    form = _MessageForm(request.POST if request.method == "POST" else None, initial={"topic": topic})
    if form.is_valid():
        try:
            is_new = job.send_message(**form.cleaned_data)
        except FlowqError as error:
            add_form_error(form, error, redact_text)
        else:
            if is_new:
                description = f"Sent a message with the topic “{form.cleaned_data['topic']}”."
                return _report_change(model_admin, request, job, redact_text(description))
            return _report_no_change(model_admin, request, job, "This form has sent its message already.")
    return _render_form(model_admin, request, job, form, "Send message")


def resolve_view(model_admin: ResourceAdmin, request: HttpRequest, object_id: str) -> HttpResponse:
    if (job := model_admin.get_permitted_object(request, object_id, "change")) is None:
        return model_admin.redirect_missing_object(request, object_id)
    if not (wait := _find_wait(job, MISMATCH)):
        return _report_no_change(model_admin, request, job, "This job has no history mismatch now.")
    redactor = redaction.load_redactor(job)
    form = _MismatchForm(request.POST if request.method == "POST" else None, wait, redactor)
    if form.is_valid():
        renames = form.renames_by_choice.get(form.cleaned_data["decision"])
        try:
            job.resolve_mismatch(renames)
        except FlowqError as error:
            add_form_error(form, error, redactor.redact_text)
        else:
            description = (
                f"Renamed the step “{next(iter(renames))}” to “{wait.name}”."
                if renames
                else f"Ignored the steps that do not fit the code: {', '.join(wait.missing_steps)}."
            )
            return _report_change(model_admin, request, job, redactor.redact_text(description))
    return _render_form(model_admin, request, job, form, "Resolve mismatch")


def _find_wait(job: Job, kind: str) -> Wait | None:
    suspension = database.get_queryset(Suspension).filter(job_id=job.id).first() if job.is_suspended else None
    waits = suspensions.get_waits(suspension) if suspension else []
    return next((wait for wait in waits if wait.kind == kind), None)


def _render_form(
    model_admin: ResourceAdmin, request: HttpRequest, job: Job, form: forms.Form, label: str
) -> HttpResponse:
    return model_admin.render_form_page(
        request,
        f"{label}: {job.task_name}",
        form,
        notice=job.waiting_reason,
        submit=label,
        back_url=model_admin.build_url(Job, "change", job.id),
    )


def _report_change(
    model_admin: ResourceAdmin, request: HttpRequest, job: Job, description: str
) -> HttpResponse:
    create_log_entry(request, Job, description, job)
    model_admin.message_user(request, description, messages.SUCCESS)
    return HttpResponseRedirect(model_admin.build_url(Job, "change", job.id))


def _report_no_change(
    model_admin: ResourceAdmin, request: HttpRequest, job: Job, reason: str
) -> HttpResponse:
    model_admin.message_user(request, f"Nothing was changed. {reason}", messages.WARNING)
    return HttpResponseRedirect(model_admin.build_url(Job, "change", job.id))
