"""Changelist filters for the model admins. None scans a large table to find its choices."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from functools import cached_property
from typing import Any
from uuid import UUID

from django import forms
from django.contrib import admin, messages
from django.contrib.admin.options import IncorrectLookupParameters
from django.core.exceptions import ValidationError
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.text import capfirst

from django_flowq import conf, validators
from django_flowq.admin.tenants import get_tenant
from django_flowq.db import database, querysets
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import claim
from django_flowq.models import Job, Schedule, Step
from django_flowq.models.job import ExecutorType, JobStatus, Stage
from django_flowq.monitoring import stats
from django_flowq.tasks import registry

Choices = Iterable[tuple[str, str]]

MAX_LISTED_IDS = 5_000
_STAGES = {
    "due": tuple(stage for stage in Stage if stage != Stage.SCHEDULED),
    "limited": (Stage.LIMITED, Stage.THROTTLED),
    "delayed": (Stage.SCHEDULED,),
}


class Filter(admin.SimpleListFilter):
    """Matches one column exactly. It is hidden while it has neither choices nor a value."""

    parameter_name: str
    is_indexed = False
    """Whether an index returns the rows of `condition` in primary key order. Set by `condition`."""
    cardinality_rank = 1
    """The changelist uses the indexed filter with the lowest rank, which should match the fewest rows."""
    is_id_range = False

    def get_options(self) -> Choices:
        return ()

    def get_condition(self, value: str) -> Q:
        return Q(**{self.parameter_name: value})

    def value(self) -> str | None:
        return (super().value() or "").strip() or None

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        choices = dict(self.get_options())
        if value := self.value():
            choices.setdefault(value, value)
        return list(choices.items())

    @cached_property
    def condition(self) -> Q:
        if value := self.value():
            return self.get_condition(validators.validate_name(self.parameter_name, value))
        self.is_indexed = False
        return Q()

    @property
    def criterion(self) -> str:
        return f"{self.title}: {self.value()}"

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        try:
            return queryset.filter(self.condition)
        except (InvalidOption, ValidationError) as error:
            problem = error.problem if isinstance(error, InvalidOption) else " ".join(error.messages)
            messages.error(request, f"The filter by {self.title} was dropped: {problem}")
            raise IncorrectLookupParameters(error) from None


class ChoiceFilter(Filter):
    """Matches one of `values`, case-insensitively."""

    values: Iterable[str]

    def get_options(self) -> Choices:
        return [(choice, capfirst(choice.replace("_", " "))) for choice in self.values]

    def value(self) -> str | None:
        return (value := super().value()) and value.lower()

    def get_condition(self, value: str) -> Q:
        return self.get_choice_condition(
            validators.build_choice_validator(*self.values)(self.parameter_name, value)
        )

    def get_choice_condition(self, choice: str) -> Q:
        return super().get_condition(choice)


class TextInputFilter(Filter):
    """A text box, for a column with too many values to list."""

    template = "admin/django_flowq/text_input_filter.html"
    placeholder = ""

    def has_output(self) -> bool:
        return True

    def choices(self, changelist: Any) -> Iterator[Any]:
        yield {
            "others": [pair for pair in changelist.params.items() if pair[0] != self.parameter_name],
            "query_string": changelist.get_query_string(remove=[self.parameter_name]),
        }


class QueueFilter(Filter):
    title = "queue"
    parameter_name = "queue_name"

    def get_options(self) -> Choices:
        if (tenant := get_tenant(self.request)) is not None:
            return [(backlog.queue_name, backlog.queue_name) for backlog in stats.get_backlogs(tenant)]
        names = {*stats.get_totals(), *conf.get_settings().queues}
        names.update(partition.queue_name for partition in claim.get_active_partitions(ExecutorType.values))
        return [(name, name) for name in sorted(names - {""})]


class TaskFilter(Filter):
    title = "task"
    parameter_name = "task_name"

    def get_options(self) -> Choices:
        return [(name, name) for name in sorted(registry.tasks)]


class TenantFilter(TextInputFilter):
    title = "tenant"
    parameter_name = "tenant"


class IndexedTenantFilter(TenantFilter):
    is_indexed, cardinality_rank = True, 3

    def get_condition(self, value: str) -> Q:
        # SQLite uses a partial index only if the query repeats its condition.
        return Q(tenant=value) & ~Q(tenant="")


def _get_jobs_in_stage(stage: Stage) -> QuerySet[Job]:
    # Order by the index's columns, or the planner may scan the table in search of early matches.
    order = ("run_after",) if stage == Stage.SCHEDULED else ("runner", "queue_name")
    return database.get_queryset(Job).filter(stage=stage.value).order_by(*order)


class _SmallSetFilter(Filter):
    cardinality_rank = 0

    def match_ids_if_small(self, sources: Iterable[QuerySet[Job]]) -> Q:
        """Return a condition on the ids in `sources`, or an empty one if there are too many to list.

        Their indexes are not in primary key order, so they cannot be paginated by window.
        """
        row_ids: list[UUID] = []
        for source in sources:
            row_ids += source.values_list("id", flat=True)[: MAX_LISTED_IDS + 1 - len(row_ids)]
            if len(row_ids) > MAX_LISTED_IDS:
                return Q()
        self.is_indexed = True
        return Q(querysets.InArray("id", row_ids))


class StatusFilter(_SmallSetFilter, ChoiceFilter):
    title = parameter_name = "status"
    values = JobStatus.values

    def get_choice_condition(self, choice: str) -> Q:
        if choice == JobStatus.PENDING:
            return Q(status=choice) & self.match_ids_if_small(map(_get_jobs_in_stage, Stage))
        if choice == JobStatus.RUNNING:
            return Q(status=choice) & self.match_ids_if_small(
                [database.get_queryset(Job).filter(status=choice).order_by("holder")]
            )
        self.is_indexed, self.cardinality_rank = choice != JobStatus.COMPLETED, 2
        return Q(status=choice)


class WaitingFilter(_SmallSetFilter, ChoiceFilter):
    title = "kind of wait"
    parameter_name = "waiting"
    values = tuple(_STAGES)

    def get_choice_condition(self, choice: str) -> Q:
        return Q(stage__in=_STAGES[choice]) & self.match_ids_if_small(
            map(_get_jobs_in_stage, _STAGES[choice])
        )


class ScheduleFilter(Filter):
    title = parameter_name = "schedule"
    is_indexed = True

    def get_condition(self, value: str) -> Q:
        return Q(schedule_id=Schedule._meta.pk.to_python(value))


class StepFilter(_SmallSetFilter):
    title = parameter_name = "step"

    def get_condition(self, value: str) -> Q:
        step_condition = Q(step_id=Step._meta.pk.to_python(value))
        return step_condition & self.match_ids_if_small(
            [database.get_queryset(Job).filter(step_condition).order_by("item_index")]
        )


class CreatedFilter(TextInputFilter):
    title = "date created"
    parameter_name = "created_before"
    placeholder = "Before YYYY-MM-DD HH:MM"
    is_id_range = True

    @property
    def criterion(self) -> str:
        return f"created before: {self.value()}"

    def get_condition(self, value: str) -> Q:
        timestamp = validators.validate_datetime_or_delay(
            self.parameter_name, forms.DateTimeField().clean(value)
        )
        assert isinstance(timestamp, datetime)
        # A UUIDv7 begins with its Unix time in milliseconds.
        return Q(id__lt=UUID(int=max(0, int(timestamp.timestamp() * 1000)) << 80))
