"""The admin pages that list, create and revoke API keys."""

from typing import Any

from django import forms
from django.contrib import admin
from django.contrib.admin.models import ADDITION
from django.contrib.admin.widgets import AdminTextInputWidget
from django.db.models import Q
from django.http import HttpRequest, HttpResponse
from django.utils.html import format_html

from django_flowq import api_keys
from django_flowq.admin.actions import Operation, create_log_entry
from django_flowq.admin.base import ResourceAdmin, add_form_error
from django_flowq.admin.filters import TenantFilter
from django_flowq.admin.tenants import get_tenant
from django_flowq.exceptions import FlowqError
from django_flowq.models import ApiKey
from django_flowq.models.api_key import Access
from django_flowq.templatetags.flowq_admin import render_badge, render_relative_time, render_timestamp

REVOKE = Operation(
    "revoke",
    "Revoke",
    "Revoked {rows}.",
    api_keys.revoke_keys,
    condition=Q(revoked_at=None),
    condition_description="A key is revoked only once.",
    warning="Programs that use a revoked key are refused. This cannot be undone.",
)


class KeyForm(forms.Form):
    name = forms.CharField(widget=AdminTextInputWidget, help_text="Who or what will use it.")
    tenant = forms.CharField(
        required=False,
        empty_value=None,
        widget=AdminTextInputWidget,
        help_text="The key sees only this tenant's work.",
    )
    all_tenants = forms.BooleanField(
        required=False, help_text="Instead of one tenant: all work, including what has no tenant."
    )
    access = forms.ChoiceField(choices=Access.choices)


class ApiKeyAdmin(ResourceAdmin):
    operations = (REVOKE,)
    list_display = ("name", "token", "state", "tenant_label", "access", "created")
    list_filter = (TenantFilter,)
    search_fields = ("name", "hint")
    search_help_text = "A name, or the first characters of a token."

    def has_add_permission(self, request: HttpRequest) -> bool:
        return self.has_model_permission(request, "add")

    def token(self, key: ApiKey) -> str:
        return format_html("<code>{}\N{HORIZONTAL ELLIPSIS}</code>", key.hint)

    def state(self, key: ApiKey) -> str:
        return render_badge(_get_key_state(key))

    @admin.display(description="tenant")
    def tenant_label(self, key: ApiKey) -> str:
        return format_html("<em>{}</em>", "All tenants") if key.tenant is None else key.tenant

    def created(self, key: ApiKey) -> str:
        return render_relative_time(key.created_at)

    def get_detail_context(self, request: HttpRequest, key: ApiKey) -> dict[str, Any]:
        return {
            "title": key.name,
            "state": _get_key_state(key),
            "fields": {
                "Token": self.token(key),
                "Tenant": self.tenant_label(key),
                "Access": key.get_access_display(),
                "Created": render_timestamp(key.created_at),
                "Revoked": render_timestamp(key.revoked_at),
            },
        }

    def add_view(self, request: HttpRequest, form_url: str = "", extra_context: Any = None) -> HttpResponse:
        self.require_permissions(request, "add")
        form = KeyForm(request.POST if request.method == "POST" else None)
        if (tenant := get_tenant(request)) is not None:
            form.fields["tenant"].initial, form.fields["tenant"].disabled = tenant, True
            del form.fields["all_tenants"]
        if form.is_valid():
            try:
                key, token = api_keys.create_key(**form.cleaned_data, creator=request.user)
            except FlowqError as error:
                add_form_error(form, error)
            else:
                create_log_entry(request, ApiKey, "Created.", key, ADDITION)
                # No redirect: passing the token through a message or the session would store it.
                return self.render_page(request, "new_key.html", f"API key for {key.name}", token=token)
        return self.render_form_page(
            request, "Add API key", form, submit="Create", back_url=self.build_url(ApiKey)
        )


def _get_key_state(key: ApiKey) -> str:
    return "revoked" if key.revoked_at else "active"
