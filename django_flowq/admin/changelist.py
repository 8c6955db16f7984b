"""A changelist whose cost is independent of the table's size. Every model admin uses it.

It uses keyset pagination, newest first. Unindexed filters are applied to one window of rows at a time.
"""

from functools import cached_property
from typing import Any

from django import forms
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.exceptions import ValidationError
from django.db.models import QuerySet
from django.http import HttpRequest

from django_flowq.admin.filters import Filter
from django_flowq.admin.tenants import get_tenant

CURSOR_VAR = "before"


def selects_all_matching(request: HttpRequest) -> bool:
    return bool(forms.BooleanField(required=False).clean(request.POST.get("select_across")))


class Window:
    """The newest `size` rows of `searched`, which an index must return in primary key order."""

    def __init__(self, searched: QuerySet[Any], size: int, before: Any = None) -> None:
        self.size, self.before = size, before
        keys = self._filter_before_cursor(searched).order_by("-pk").values_list("pk", flat=True)
        boundary_ids = list(keys[size - 1 : size + 1])
        self.last = boundary_ids[0] if len(boundary_ids) == 2 else None
        """The oldest primary key in the window, or None if no older row exists."""

    def restrict(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return self._filter_before_cursor(rows if self.last is None else rows.filter(pk__gte=self.last))

    def _filter_before_cursor(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        return rows if self.before is None else rows.filter(pk__lt=self.before)


class WindowedChangeList(ChangeList):
    """Loads its page lazily, so that actions and other views can reuse its filters without that query."""

    model_admin: Any
    query: str
    multi_page = can_show_all = show_full_result_count = False
    show_admin_actions = True
    full_result_count = None

    def get_queryset(self, request: HttpRequest, exclude_parameters: Any = None) -> QuerySet[Any]:
        if not hasattr(self, "cursor"):
            # Remove the cursor from the parameters, so that filter links restart at the newest row.
            self.filter_params.pop(CURSOR_VAR, None)
            try:
                self.cursor = self.opts.pk.to_python(self.params.pop(CURSOR_VAR, None))
            except ValidationError as error:
                raise IncorrectLookupParameters(error) from None
            self.has_tenant = get_tenant(request) is not None
        # Search last: it loads its matches, so it must receive only the rows that this request uses.
        term, self.query = self.query, ""
        rows: QuerySet[Any] = super().get_queryset(request, exclude_parameters)
        self.query = term
        if term.strip():
            rows, _ = self.model_admin.get_search_results(
                request, self._limit_to_request(request, rows), term
            )
        return rows

    def _limit_to_request(self, request: HttpRequest, rows: QuerySet[Any]) -> QuerySet[Any]:
        if request.method != "POST":
            return self.window.restrict(rows)
        selected = request.POST.getlist(ACTION_CHECKBOX_NAME)
        return rows.filter(pk__in=selected) if selected and not selects_all_matching(request) else rows

    def get_ordering(self, request: HttpRequest, queryset: QuerySet[Any]) -> list[Any]:
        return ["-pk"]

    def get_results(self, request: HttpRequest) -> None:
        pass

    def get_window(self, key: Any) -> Window:
        filters = [spec for spec in self.filter_specs if isinstance(spec, Filter)]
        searched, size = self.root_queryset, self.model_admin.window
        if self.has_tenant:
            size = self.model_admin.costly_window
        if self.query.strip():
            size = self.model_admin.costly_window
            if (exact := self.model_admin.get_exact_match_filter(searched, self.query.strip())) is not None:
                return Window(searched.filter(exact), size, key)
        # Use one index only: the intersection of two may require a long scan of both.
        if indexed := [spec for spec in filters if spec.is_indexed]:
            searched = searched.filter(min(indexed, key=lambda spec: spec.cardinality_rank).condition)
            size = self.model_admin.costly_window
        for spec in filters:
            if spec.is_id_range:
                searched = searched.filter(spec.condition)
        return Window(searched, size, key)

    @cached_property
    def window(self) -> Window:
        return self.get_window(self.cursor)

    @cached_property
    def in_window(self) -> QuerySet[Any]:
        return self.window.restrict(self.queryset)

    @cached_property
    def _page_ids(self) -> list[Any]:
        return list(self.in_window.values_list("pk", flat=True)[: self.list_per_page + 1])

    @cached_property
    def result_list(self) -> list[Any]:
        page = self.root_queryset.filter(pk__in=self._page_ids[: self.list_per_page]).order_by("-pk")
        return list(self.model_admin.redact_rows(self.model_admin.defer_large_fields(page)))

    @cached_property
    def result_count(self) -> int:  # type: ignore[override]
        return self.in_window.count() if self.has_next_page else len(self._page_ids)

    @property
    def has_next_page(self) -> bool:
        return len(self._page_ids) > self.list_per_page

    @property
    def is_count_exact(self) -> bool:
        return self.cursor is None and self.window.last is None

    @property
    def older_url(self) -> str | None:
        return self._build_cursor_url(self._page_ids[-2]) if self.has_next_page else None

    @property
    def further_back_url(self) -> str | None:
        return self.window.last and self._build_cursor_url(self.window.last)

    @property
    def newest_url(self) -> str | None:
        return None if self.cursor is None else self.get_query_string()

    @property
    def window_start_time(self) -> Any:
        """The creation time of the oldest row in the window."""
        return self.root_queryset.filter(pk=self.window.last).values_list("created_at", flat=True).first()

    @property
    def criteria(self) -> list[str]:
        """A description of each active filter and of the search term."""
        criteria = [
            spec.criterion for spec in self.filter_specs if isinstance(spec, Filter) and spec.condition
        ]
        return [*criteria, f"search: {self.query.strip()}"] if self.query.strip() else criteria

    def _build_cursor_url(self, key: Any) -> str:
        return self.get_query_string({CURSOR_VAR: key})
