"""Base classes of the model admins.

No page uses a ModelForm: every change calls the service that owns the rule.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlencode

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME, AdminForm
from django.contrib.admin.utils import unquote
from django.contrib.auth import get_permission_codename
from django.core.exceptions import BadRequest, PermissionDenied, ValidationError
from django.db import connections, transaction
from django.db.models import Model, Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseNotAllowed, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.html import format_html
from django.utils.text import capfirst
from django.views.decorators.http import require_POST

from django_flowq.admin import tenants
from django_flowq.admin.actions import Operation
from django_flowq.admin.changelist import WindowedChangeList
from django_flowq.admin.search import exclude_hidden_matches, split_words
from django_flowq.admin.tenants import get_visible_rows
from django_flowq.db import database
from django_flowq.exceptions import FlowqError, InvalidOption
from django_flowq.jobs import redaction

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin

View = Callable[..., HttpResponse]


class PageAdmin(_ModelAdmin):
    """A group of custom pages under one entry of the admin index."""

    def get_views(self) -> list[tuple[str, str, View]]:
        """Return (route, URL name, view) for each custom page."""
        return []

    def get_standard_urls(self) -> list[URLPattern]:
        return super().get_urls()

    def get_urls(self) -> list[URLPattern]:
        prefix = f"{self.opts.app_label}_{self.opts.model_name}"
        wrap = self.admin_site.admin_view
        urls = [path(route, wrap(view), name=f"{prefix}_{name}") for route, name, view in self.get_views()]
        urls += self.get_standard_urls()
        # Bulk actions commit page by page, and on SQLite a request's transaction would block the workers.
        for url in urls:
            for alias in connections:
                transaction.non_atomic_requests(using=alias)(url.callback)
        return urls

    def has_view_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return super().has_view_permission(request, obj) and tenants.has_tenant_access(request)

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return self.has_model_permission(request, "change")

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_model_permission(self, request: HttpRequest, verb: str) -> bool:
        user: Any = request.user
        permission = f"{self.opts.app_label}.{get_permission_codename(verb, self.opts)}"
        return bool(user.has_perm(permission)) and tenants.has_tenant_access(request)

    def require_permissions(self, request: HttpRequest, *permissions: str, row: Any = None) -> None:
        for permission in permissions:
            if not self.has_action_permission(request, permission, row):
                raise PermissionDenied

    def has_action_permission(self, request: HttpRequest, permission: str, row: Any = None) -> bool:
        check = getattr(self, f"has_{permission}_permission")
        return bool(check(request) if row is None else check(request, row))

    def build_url(self, model: type[Model], page: str = "changelist", *args: Any, **query: Any) -> str:
        name = f"admin:{model._meta.app_label}_{model._meta.model_name}_{page}"
        url = reverse(name, args=args, current_app=self.admin_site.name)
        return f"{url}?{urlencode(query)}" if query else url

    def build_link(self, model: type[Model], key: Any, text: Any = None) -> str | None:
        """Return a link to the detail page of row `key`, or None if `key` is None."""
        return key and format_html('<a href="{}">{}</a>', self.build_url(model, "change", key), text or key)

    def build_list_link(self, model: type[Model], text: Any, **query: Any) -> str | None:
        """Return a link to the changelist filtered by `query`, or None if `text` is empty."""
        return format_html('<a href="{}">{}</a>', self.build_url(model, **query), text) if text else None

    def render_page(self, request: HttpRequest, template: str, title: str, **context: Any) -> HttpResponse:
        request.current_app = self.admin_site.name
        return TemplateResponse(
            request,
            f"admin/django_flowq/{template}",
            {
                **self.admin_site.each_context(request),
                "opts": self.opts,
                "title": title,
                "list_url": self.build_url(self.model),
                **context,
            },
        )

    def render_form_page(
        self,
        request: HttpRequest,
        title: str,
        form: forms.Form,
        template: str = "form.html",
        fieldsets: Any = None,
        **context: Any,
    ) -> HttpResponse:
        fields = AdminForm(cast(Any, form), fieldsets or [(None, {"fields": list(form.fields)})], {})
        return self.render_page(request, template, title, form=form, adminform=fields, **context)


def add_form_error(form: forms.Form, error: FlowqError, redact: Callable[[str], str] = str) -> None:
    """Add `error` to the form field that it names, or else to the non-field errors."""
    if isinstance(error, InvalidOption) and error.option in form.fields:
        form.add_error(error.option, capfirst(redact(error.problem)))
    else:
        form.add_error(None, redact(str(error)))


class ResourceAdmin(PageAdmin):
    """A changelist, a read-only detail page, and `operations` on the rows."""

    operations: tuple[Operation, ...] = ()
    detail_template = "detail.html"
    window = 100_000
    """The maximum number of rows that one changelist page scans."""
    costly_window = 20_000
    """Replaces `window` where a row costs more: for text search, or random access through an index."""
    list_per_page = 50
    change_list_template = "admin/django_flowq/list.html"
    sortable_by = ()
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    def __init__(self, model: type[Model], admin_site: admin.AdminSite) -> None:
        super().__init__(model, admin_site)
        self.actions = [*(operation.build_action() for operation in self.operations), *(self.actions or ())]

    def get_views(self) -> list[tuple[str, str, View]]:
        return [("<str:object_id>/do/<slug:name>/", "do", require_POST(self.operation_view))]

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        return get_visible_rows(request, self.model).order_by("-pk")

    def defer_large_fields(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        """Return `rows` with the large columns that the changelist does not show deferred."""
        return rows

    def redact_rows(self, rows: Iterable[Any]) -> list[Any]:
        return redaction.redact_rows(rows) if self.model in redaction.REDACTED_FIELDS else list(rows)

    def get_changelist(self, request: HttpRequest, **kwargs: Any) -> type[WindowedChangeList]:
        return WindowedChangeList

    def get_windowed_changelist(self, request: HttpRequest) -> WindowedChangeList:
        return cast(WindowedChangeList, self.get_changelist_instance(request))

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest | None = None) -> bool:
        """Allow only `list_filter`.

        With Django's default, `payload__card__startswith` would leak a secret.
        """
        return any(lookup == getattr(spec, "parameter_name", spec) for spec in self.list_filter)

    def get_exact_match_filter(self, rows: QuerySet[Any], term: str) -> Q | None:
        """Return an indexed condition if `term` identifies rows exactly, as an id does. Otherwise None."""
        return None

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Any], search_term: str
    ) -> tuple[QuerySet[Any], bool]:
        term = search_term.strip()
        if term and (exact := self.get_exact_match_filter(self.get_queryset(request), term)) is not None:
            return queryset.filter(exact), False
        return self.search_contents(request, queryset, term), False

    def search_contents(self, request: HttpRequest, rows: QuerySet[Any], term: str) -> QuerySet[Any]:
        """Return the rows whose `search_fields` contain every word of `term` after redaction."""
        matches, may_have_duplicates = super().get_search_results(request, rows, term)
        if may_have_duplicates:
            matches = rows.filter(pk__in=matches.values("pk"))
        redacted = [
            name for name in self.search_fields if name in redaction.REDACTED_FIELDS.get(self.model, ())
        ]
        words = split_words(term)
        if not (redacted and words):
            return matches
        matches_redacted_field = Q(
            *((f"{name}__icontains", word) for name in redacted for word in words), _connector=Q.OR
        )
        # Related fields that a subclass searches are not compared, which can only drop a match.
        fields = [name for name in self.search_fields if name in {field.name for field in self.opts.fields}]

        def is_visible_match(row: Any) -> bool:
            text = "\0".join(str(getattr(row, name) or "") for name in fields).upper()
            return all(word.upper() in text for word in words)

        return exclude_hidden_matches(matches, matches_redacted_field, fields, is_visible_match)

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        try:
            for key in request.POST.getlist(ACTION_CHECKBOX_NAME):
                self.opts.pk.run_validators(self.opts.pk.to_python(key))
        except ValidationError:
            raise BadRequest("The selection contains an invalid id.") from None
        title = capfirst(self.opts.verbose_name_plural)
        return super().changelist_view(request, {"title": title, **(extra_context or {})})

    def format_count(self, count: int, at_least: bool = False) -> str:
        noun = self.opts.verbose_name if count == 1 else self.opts.verbose_name_plural
        return f"{'at least ' * at_least}{count:,} {noun}"

    def get_newest_id(self, request: HttpRequest) -> Any:
        return self.get_queryset(request).order_by("-pk").values_list("pk", flat=True).first()

    def get_detail_context(self, request: HttpRequest, row: Any) -> dict[str, Any]:
        """Return the detail page's context (`title`, `state`, `fields` and so on) for the redacted `row`."""
        raise NotImplementedError

    def get_permitted_object(self, request: HttpRequest, object_id: str, *permissions: str) -> Any:
        row = self.get_object(request, unquote(object_id))
        self.require_permissions(request, "view", *permissions, row=row)
        return row

    def redirect_missing_object(self, request: HttpRequest, object_id: str) -> HttpResponse:
        message = f"There is no {self.opts.verbose_name} {unquote(object_id):.80}. It may have been removed."
        self.message_user(request, message, messages.WARNING)
        return HttpResponseRedirect(self.build_url(self.model))

    def change_view(
        self, request: HttpRequest, object_id: str, form_url: str = "", extra_context: Any = None
    ) -> HttpResponse:
        if (row := self.get_permitted_object(request, object_id)) is None:
            return self.redirect_missing_object(request, object_id)
        if request.method not in ("GET", "HEAD"):
            return HttpResponseNotAllowed(["GET", "HEAD"])
        row_queryset = database.get_queryset(self.model).filter(pk=row.pk)
        context = {
            "row": row,
            "history_url": self.build_url(self.model, "history", row.pk),
            "buttons": [
                (operation, self.build_url(self.model, "do", row.pk, operation.name))
                for operation in self.operations
                if operation.has_button
                and self.has_action_permission(request, operation.permission, row)
                and row_queryset.filter(operation.condition).exists()
            ],
            **self.get_detail_context(request, self.redact_rows([row])[0]),
            **(extra_context or {}),
        }
        context["fields"] = [field for field in context["fields"].items() if field[1] not in (None, "")]
        return self.render_page(request, self.detail_template, **context)

    def operation_view(self, request: HttpRequest, object_id: str, name: str) -> HttpResponse:
        if not (
            operation := next((candidate for candidate in self.operations if candidate.name == name), None)
        ):
            raise Http404
        if (row := self.get_permitted_object(request, object_id, operation.permission)) is None:
            return self.redirect_missing_object(request, object_id)
        row_queryset = database.get_queryset(self.model).filter(pk=row.pk)
        detail_url = self.build_url(self.model, "change", row.pk)
        if confirmation := operation.apply_to_selection(self, request, row_queryset, back_url=detail_url):
            return confirmation
        return HttpResponseRedirect(detail_url if row_queryset.exists() else self.build_url(self.model))
