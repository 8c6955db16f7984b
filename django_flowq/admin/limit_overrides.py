"""The admin pages that list, set and remove overrides of named limits."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.widgets import AdminTextInputWidget
from django.db.models import Q
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect

from django_flowq.admin.actions import Operation, create_log_entry
from django_flowq.admin.base import ResourceAdmin, add_form_error
from django_flowq.admin.tenants import get_tenant
from django_flowq.exceptions import FlowqError
from django_flowq.limits import overrides
from django_flowq.models import LimitOverride

REMOVE = Operation(
    "remove",
    "Remove",
    "Removed {rows}.",
    overrides.delete_overrides,
    condition=Q(),
    condition_description="",
    warning="The numbers that it replaced apply again.",
)


class OverrideForm(forms.Form):
    name = forms.ChoiceField(label="Named limit", help_text="With the numbers that the code declares.")
    key = forms.CharField(
        required=False,
        empty_value=None,
        widget=AdminTextInputWidget,
        help_text="A tenant or an argument's value. Leave it empty for all keys.",
    )

    def __init__(self, data: Any) -> None:
        super().__init__(data)
        name_field: Any = self.fields["name"]
        name_field.choices = [
            (
                f"{bound.option}:{bound.name}",
                f"{bound.name} ({bound.option}: {overrides.format_numbers(overrides.get_numbers(bound))})",
            )
            for bound, _ in overrides.get_named_limits()
        ]
        for field, number_type in overrides.NUMBER_TYPES.items():
            kinds = " or ".join(kind for kind, fields in overrides.NUMBER_FIELDS.items() if field in fields)
            self.fields[field] = (
                forms.IntegerField(required=False, help_text=f"For a {kinds}.")
                if number_type is int
                else forms.FloatField(required=False, help_text=f"In seconds. For a {kinds}.")
            )


class LimitOverrideAdmin(ResourceAdmin):
    operations = (REMOVE,)
    list_display = ("name", "kind", "key_label", "override")
    search_fields = ("name", "key")
    search_help_text = "A limit's name, or a key."

    def has_model_permission(self, request: HttpRequest, verb: str) -> bool:
        """A user who is restricted to a tenant must not raise that tenant's limits, or any other's."""
        return super().has_model_permission(request, verb) and get_tenant(request) is None

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_change_permission(request)

    @admin.display(description="key")
    def key_label(self, override: LimitOverride) -> str:
        return override.key or "(all keys)"

    def override(self, override: LimitOverride) -> str:
        return overrides.format_numbers(override.numbers)

    def get_detail_context(self, request: HttpRequest, override: LimitOverride) -> dict[str, Any]:
        return {
            "title": str(override),
            "fields": {"Key": self.key_label(override), "Override": self.override(override)},
        }

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        self.require_permissions(request, "add")
        form = OverrideForm(request.POST if request.method == "POST" else None)
        list_url = self.build_url(LimitOverride)
        if form.is_valid():
            values = {field: value for field, value in form.cleaned_data.items() if value is not None}
            kind, _, name = values.pop("name").partition(":")
            try:
                override = overrides.override_limit(name, kind=kind, **values)
            except FlowqError as error:
                add_form_error(form, error)
            else:
                message = f"Set the {override} to {self.override(override)}."
                create_log_entry(request, LimitOverride, message, override)
                self.message_user(request, message)
                return HttpResponseRedirect(list_url)
        return self.render_form_page(request, "Override a limit", form, submit="Save", back_url=list_url)
