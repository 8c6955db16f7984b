"""Admin actions on existing rows: confirmation, execution and the admin log.

Each model admin declares its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.core.exceptions import BadRequest, ValidationError
from django.db.models import Model, Q, QuerySet
from django.http import HttpRequest, HttpResponse

from django_flowq.admin.changelist import selects_all_matching
from django_flowq.db import database, querysets, sizes
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import redaction

if TYPE_CHECKING:
    from django_flowq.admin.base import ResourceAdmin


_MAX_REPORTED_ERRORS = 5


@dataclass(frozen=True)
class Operation:
    """A changelist action, and a button on the detail page of each row that matches `condition`."""

    name: str
    label: str
    success_message: str
    """Format string. `{rows}` becomes a count such as "3 jobs"; fields of `form` are available by name."""
    perform: Callable[..., Any]
    """Called with the queryset and the form's cleaned data. Returns the number of changed rows."""
    condition: Q
    condition_description: str
    """A sentence that tells the user which rows match `condition`."""
    permission: str = "change"
    warning: str = ""
    """A warning or a form requires confirmation. An action on all matching rows always does."""
    form: type[forms.Form] = forms.Form
    is_destructive: bool = False
    has_button: bool = True
    per_row: bool = False
    """If true, `perform` takes one row, and raises FlowqError to reject it."""

    def build_action(self) -> Callable[..., HttpResponse | None]:
        def action(
            model_admin: ResourceAdmin, request: HttpRequest, rows: QuerySet[Any]
        ) -> HttpResponse | None:
            if selects_all_matching(request):
                return self.apply_to_all_matching(model_admin, request, rows)
            return self.apply_to_selection(model_admin, request, rows)

        action.__name__ = self.name
        description = f"{self.label}: selected %(verbose_name_plural)s"
        return admin.action(permissions=[self.permission], description=description)(action)

    def apply_to_selection(
        self, model_admin: ResourceAdmin, request: HttpRequest, rows: QuerySet[Any], **context: Any
    ) -> HttpResponse | None:
        """Apply the operation to `rows`. Return the confirmation page instead if one is required."""
        targets = list(model_admin.defer_large_fields(rows.filter(self.condition)))
        form = self._build_form(request)
        if targets and (self.warning or form.fields) and not form.is_valid():
            subject = model_admin.format_count(len(targets))
            return self._render_confirmation(model_admin, request, form, subject, targets=targets, **context)
        selected_rows = database.get_queryset(model_admin.model).filter(
            pk__in=[target.pk for target in targets]
        )
        options = getattr(form, "cleaned_data", {})
        changed_count = self._perform(model_admin, request, selected_rows, options) if targets else 0
        if changed_count == len(targets):
            for target in targets:
                self._write_log(
                    model_admin,
                    request,
                    self._format_message(f"the {model_admin.opts.verbose_name}", options),
                    target,
                )
        elif changed_count:
            row_ids = ", ".join(str(target.pk) for target in targets)
            self._write_log(
                model_admin,
                request,
                f"{self._format_message(model_admin.format_count(changed_count), options)} Among: {row_ids}",
            )
        if changed_count is not None:
            self._report_result(
                model_admin, request, changed_count, options, len(request.POST.getlist(ACTION_CHECKBOX_NAME))
            )
        return None

    def apply_to_all_matching(
        self, model_admin: ResourceAdmin, request: HttpRequest, rows: QuerySet[Any]
    ) -> HttpResponse | None:
        """Confirm, then apply the operation to every row that matches the filters, in any window."""
        changelist = model_admin.get_windowed_changelist(request)
        form = self._build_form(request)
        if form.is_valid():
            self.apply_in_bulk(model_admin, request, rows, changelist.criteria, form.cleaned_data)
            return None
        window = changelist.get_window(None)
        count = window.restrict(rows.filter(self.condition)).count()
        subject = model_admin.format_count(count, at_least=window.last is not None)
        return self._render_confirmation(
            model_admin,
            request,
            form,
            subject,
            criteria=changelist.criteria,
            newest=model_admin.get_newest_id(request),
        )

    def apply_in_bulk(
        self,
        model_admin: ResourceAdmin,
        request: HttpRequest,
        rows: QuerySet[Any],
        criteria: list[str],
        options: dict[str, Any],
    ) -> None:
        """Apply the operation to `rows`, except those created after the confirmation page was rendered."""
        try:
            newest_id = model_admin.opts.pk.to_python(request.POST["newest"])
        except KeyError, ValidationError:
            raise BadRequest("The form field 'newest' is missing or is not a valid id.") from None
        matching = f"Matching: {'; '.join(criteria) or 'everything'}."
        # Log first: a long operation commits page by page, and the request may be aborted.
        entry = self._write_log(model_admin, request, f"{self.label}: started. {matching}")
        changed_count = self._perform(
            model_admin, request, rows.filter(self.condition, pk__lte=newest_id), options
        )
        if changed_count is not None:
            entry.object_repr = model_admin.format_count(changed_count)
            entry.change_message = f"{self._format_message(entry.object_repr, options)} {matching}"
            entry.save()
            self._report_result(model_admin, request, changed_count, options)

    def _build_form(self, request: HttpRequest) -> forms.Form:
        return self.form(request.POST if "confirmed" in request.POST else None)

    def _render_confirmation(
        self, model_admin: ResourceAdmin, request: HttpRequest, form: forms.Form, subject: str, **context: Any
    ) -> HttpResponse:
        hidden_fields = ("action", "select_across", ACTION_CHECKBOX_NAME)
        return model_admin.render_form_page(
            request,
            f"{self.label}: {subject}",
            form,
            template="confirm.html",
            operation=self,
            hidden_fields=[(name, value) for name in hidden_fields for value in request.POST.getlist(name)],
            **{"back_url": request.get_full_path(), **context},
        )

    def _perform(
        self, model_admin: ResourceAdmin, request: HttpRequest, rows: QuerySet[Any], options: dict[str, Any]
    ) -> int | None:
        if self.per_row:
            return self._perform_per_row(model_admin, request, rows, options)
        try:
            return int(self.perform(rows, **options))
        except FlowqError as error:
            model_admin.message_user(request, f"{self.label} stopped: {error}", messages.ERROR)
            return None

    def _perform_per_row(
        self, model_admin: ResourceAdmin, request: HttpRequest, rows: QuerySet[Any], options: dict[str, Any]
    ) -> int:
        changed_count = error_count = 0
        for row_ids in querysets.iterate_id_pages(rows, model_admin.list_per_page):
            selected = database.get_queryset(model_admin.model).filter(pk__in=row_ids).order_by("pk")
            for row in chain.from_iterable(sizes.load_pages(selected)):
                try:
                    self.perform(row, **options)
                    changed_count += 1
                except FlowqError as error:
                    if (error_count := error_count + 1) <= _MAX_REPORTED_ERRORS:
                        reason = redaction.load_redactor(row).redact_text(str(error))
                        model_admin.message_user(request, reason, messages.ERROR)
        if error_count > _MAX_REPORTED_ERRORS:
            model_admin.message_user(
                request, f"{error_count - _MAX_REPORTED_ERRORS:,} more were refused.", messages.ERROR
            )
        return changed_count

    def _format_message(self, rows: Any, options: dict[str, Any]) -> str:
        return self.success_message.format(rows=rows, **options)

    def _report_result(
        self,
        model_admin: ResourceAdmin,
        request: HttpRequest,
        changed_count: int,
        options: dict[str, Any],
        selected_count: int = 0,
    ) -> None:
        message = (
            self._format_message(model_admin.format_count(changed_count), options)
            if changed_count
            else "Nothing was changed."
        )
        if changed_count and changed_count >= selected_count:
            model_admin.message_user(request, message, messages.SUCCESS)
        else:
            model_admin.message_user(
                request, f"{message} {self.condition_description}".strip(), messages.WARNING
            )

    def _write_log(
        self, model_admin: ResourceAdmin, request: HttpRequest, message: str, row: Model | None = None
    ) -> LogEntry:
        return create_log_entry(
            request, model_admin.model, message, row, DELETION if self.is_destructive else CHANGE
        )


def create_log_entry(
    request: HttpRequest, model: type[Model], message: str, row: Model | str | None = None, flag: int = CHANGE
) -> LogEntry:
    """Create a LogEntry. `row` is an instance, a display name, or None for a bulk change."""
    user: Any = request.user
    return LogEntry.objects.create(
        user_id=user.pk,
        content_type_id=get_content_type_for_model(model).pk,
        object_id=str(row.pk) if isinstance(row, Model) else None,
        object_repr=str(row or model._meta.verbose_name_plural)[:200],
        action_flag=flag,
        change_message=message,
    )
