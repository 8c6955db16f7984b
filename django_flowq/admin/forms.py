"""The payload field and the schedule forms, used by the dead letter and schedule admins."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from django import forms
from django.conf import settings
from django.contrib.admin.widgets import AdminTextInputWidget

from django_flowq import json_codec
from django_flowq.admin import formatting
from django_flowq.exceptions import InvalidOption, InvalidPayload
from django_flowq.jobs.redaction import load_redactor
from django_flowq.models import Schedule
from django_flowq.models.schedule import CatchUp
from django_flowq.schedules import save
from django_flowq.tasks import redaction
from django_flowq.tasks.factory import define_remote_task
from django_flowq.tasks.redaction import HIDDEN, Redactor
from django_flowq.values import lossless_json
lazy from django_flowq.api import callers, errors, permissions

# Below what Django accepts in a form by default, even once it is indented and percent-encoded.
_MAX_EDITABLE_LENGTH = 200_000

_IDENTITY_FIELDS = ("name", "tenant", "task_name")
_JOB_OPTIONS = ("queue_name", "priority", "max_attempts")
_TASK_DEFAULT_HELP = "Leave it empty to use the task's default."
_NOT_EXPOSED_MESSAGE = "The task's expose= does not let you run it with these arguments. Ask a superuser."


class PayloadField(forms.CharField):
    """A task's arguments as JSON. Sensitive ones are rendered masked, and restored unless edited."""

    def __init__(self, stored: Mapping[str, Any], visible: Mapping[str, Any], **options: Any) -> None:
        super().__init__(widget=forms.Textarea({"class": "flowq-code", "spellcheck": "false"}), **options)
        self.stored, self.visible = stored, visible
        self.initial = formatting.indent_json(visible)
        self.help_text = "The arguments by name, as JSON. They are checked against the task."
        if visible != stored:
            self.help_text += f" An argument left as {HIDDEN} keeps its hidden value."
        self.edited_names: list[str] = []
        """Set by `clean`: the names of the arguments that differ from the rendered ones."""

    @staticmethod
    def is_editable(visible: Mapping[str, Any]) -> bool:
        return all(
            len(encode(visible)) <= _MAX_EDITABLE_LENGTH
            for encode in (json_codec.encode, formatting.indent_json)
        )

    def clean(self, value: Any) -> dict[str, Any]:
        text = super().clean(value) or "{}"
        try:
            submitted = json_codec.decode(text)
            json_codec.encode(submitted)
            lossless_json.DECODER.decode(text)
        except json_codec.ERRORS as error:
            raise forms.ValidationError(f"This cannot be read as JSON: {error}.") from None
        if not isinstance(submitted, dict):
            raise forms.ValidationError('Expected an object of arguments by name, such as {"order_id": 42}.')
        self.edited_names = redaction.find_edited_arguments(submitted, self.visible)
        try:
            return redaction.restore_hidden(submitted, self.stored, self.visible)
        except InvalidPayload as error:
            raise forms.ValidationError(str(error)) from None


def _build_text_field(choices: str | None = None, **options: Any) -> forms.CharField:
    """Return a text field. `choices` is the id of a <datalist> in the page."""
    return forms.CharField(widget=AdminTextInputWidget({"list": choices} if choices else None), **options)


class RecurrenceForm(forms.Form):
    cron = _build_text_field(
        required=False,
        empty_value=None,
        label="Cron expression",
        help_text="Minute, hour, day, month and weekday, as in 0 9 * * mon-fri. Or @hourly, @daily, @weekly.",
    )
    every = forms.FloatField(required=False, label="Or every", help_text="Seconds between runs.")
    timezone = _build_text_field(
        "flowq-zones", required=False, empty_value=None, label="Time zone", initial=lambda: settings.TIME_ZONE
    )


def build_preview(data: Any) -> dict[str, Any]:
    """Return the context of preview.html: an unsaved schedule, or a validation message."""
    form = RecurrenceForm(data)
    if not form.is_valid():
        return {"error": " ".join(str(error) for errors in form.errors.values() for error in errors)}
    if form.cleaned_data["cron"] is None and form.cleaned_data["every"] is None:
        return {}
    try:
        # Timing does not depend on the task, which may not be chosen yet.
        return {
            "schedule": save.build_schedule("preview", define_remote_task("preview", {}), **form.cleaned_data)
        }
    except InvalidOption as error:
        return {"error": error.problem}


class ScheduleForm(RecurrenceForm):
    """Parses the field types only. `save_schedule` validates the values."""

    name = _build_text_field()
    tenant = _build_text_field(required=False)
    task_name = _build_text_field("flowq-tasks", label="Task")
    catch_up = forms.ChoiceField(
        choices=CatchUp.choices, help_text="For the runs that were missed while no worker was up."
    )
    skip_if_running = forms.BooleanField(required=False, label="Skip a run while the last one is unfinished")
    jitter = forms.FloatField(required=False, help_text="Each run is delayed by up to this many seconds.")
    queue_name = _build_text_field(
        required=False, empty_value=None, label="Queue", help_text=_TASK_DEFAULT_HELP
    )
    priority = forms.IntegerField(required=False, help_text=_TASK_DEFAULT_HELP)
    max_attempts = forms.IntegerField(required=False, help_text=_TASK_DEFAULT_HELP)

    def __init__(self, data: Any, stored: Schedule | None, user: Any, tenant: str | None) -> None:
        super().__init__(data)
        self.stored, self.user, self.user_tenant = stored, user, tenant
        self.redactor = load_redactor(stored) if stored else Redactor()
        if tenant is not None:
            self.fields["tenant"].initial, self.fields["tenant"].disabled = tenant, True
        if stored is None:
            self.fields["payload"] = PayloadField({}, {}, required=False)
            return
        columns = {name: getattr(stored, name) for name in self.fields if name not in _JOB_OPTIONS}
        self.initial = columns | {name: stored.options.get(name) for name in _JOB_OPTIONS}
        # The task is read-only too: a different task could receive the sensitive arguments and reveal them.
        for name in _IDENTITY_FIELDS:
            self.fields[name].disabled = True
        if PayloadField.is_editable(stored.visible_payload):
            self.fields["payload"] = PayloadField(stored.payload, stored.visible_payload, required=False)

    @property
    def fieldsets(self) -> list[tuple[str | None, dict[str, Any]]]:
        groups = {
            None: (*_IDENTITY_FIELDS, "payload"),
            "When": tuple(RecurrenceForm.base_fields),
            "Options": ("catch_up", "skip_if_running", "jitter", *_JOB_OPTIONS),
        }
        return [
            (title, {"fields": [name for name in names if name in self.fields]})
            for title, names in groups.items()
        ]

    def clean(self) -> None:
        """Require a superuser for a task or arguments that the HTTP API would reject for this user."""
        has_new_arguments = self.stored is None or getattr(self.fields.get("payload"), "edited_names", None)
        if self.errors or not has_new_arguments or getattr(self.user, "is_superuser", False):
            return
        try:
            task = permissions.get_exposed_task(self.cleaned_data["task_name"])
            permissions.prepare_call(
                callers.Caller(self.user_tenant, user=self.user), task, self.cleaned_data["payload"]
            )
        except Exception as error:
            if (api_error := errors.convert_client_error(error)) is None:
                raise
            message = _NOT_EXPOSED_MESSAGE if api_error.status == HTTPStatus.FORBIDDEN else str(api_error)
            self.add_error(None, self.redactor.redact_text(message))

    def save(self) -> Schedule:
        """Call `save_schedule`, preserving the stored options that the form does not show."""
        submitted = dict(self.cleaned_data)
        name, task_name = submitted.pop("name"), submitted.pop("task_name")
        stored_options = {**self.stored.job_options, "payload": self.stored.payload} if self.stored else {}
        options = {option: value for option, value in stored_options.items() if option not in submitted}
        options |= {option: value for option, value in submitted.items() if value is not None}
        return save.save_schedule(name, task_name, create_only=self.stored is None, **options)
