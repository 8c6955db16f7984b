"""The claim statement, and the queries that find partitions with ready jobs. `jobs.claim` calls them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import starmap
from operator import attrgetter
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import BooleanField, Func, QuerySet

from django_flowq.db import clock, database, encrypted_rows, pauses, query_cache, sizes
from django_flowq.db.partitions import CLAIM_ORDER, CLAIM_ORDER_SQL, Partition
from django_flowq.db.query_cache import Param
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.models import Job, WorkerProcess
from django_flowq.models.job import RANK, ExecutorType, Stage
from django_flowq.validators import MAX_INTEGER

MIN_PRIORITY = -MAX_INTEGER

_CLAIMED_COLUMNS = (
    "id, task_name, queue_name, {payload}, {payload_types}, tenant, timeout, runs, failures, losses, "
    "watched, step_id, gate, traits, {metadata}"
)
INPUT_COLUMNS = {"payload": "'{}'", "metadata": "NULL", "payload_types": "NULL"}
"""The columns of a job's input, which may be large, each with the SQL that replaces it if not loaded."""


class Cursor(NamedTuple):
    """A position in a partition's claim order: that of a job which was claimed earlier."""

    priority: int
    due_at: float
    id: UUID


@dataclass(frozen=True)
class ClaimScope:
    """Who claims, and which jobs. `lease_seconds` is for remote workers; a `tenant` of None matches all."""

    owner: LeaseOwner
    lease_seconds: float | None = None
    tenant: str | None = None
    min_priority: int = MIN_PRIORITY


type Claim = Callable[[], list[ClaimedJob]]
"""Executes a claim. With `lease_seconds`, or without a server clock, call it at once: it embeds the time."""


def build_ready_claim(
    partition: Partition, scope: ClaimScope, limit: int, after: Cursor | None = None
) -> Claim:
    """Build a claim of the first `limit` jobs of `partition`. `after` lets it skip dead index entries."""
    params: dict[str, Any] = {"queue_name": partition.queue_name, "tenant": scope.tenant}
    has_cursor = after is not None and database.get_backend().has_dead_index_entries
    if after and has_cursor:
        params |= {
            "rank": -after.priority,
            "due": datetime.fromtimestamp(after.due_at, UTC),
            "after": after.id,
        }
    selection = query_cache.compile_queryset(
        _select_ready_jobs, partition.runner, scope.tenant is not None, has_cursor
    )
    return build_claim(selection, scope, limit, params)


def _select_ready_jobs(runner: int, has_tenant: bool, has_cursor: bool) -> QuerySet[Job, Any]:
    jobs = Job.objects.filter(stage=Stage.READY.value, runner=int(runner), queue_name=Param("queue_name"))
    if has_tenant:
        jobs = jobs.filter(tenant=Param("tenant"))
    if has_cursor:
        cursor = _RowValue(Param("rank"), Param("due"), Param("after"))
        jobs = jobs.filter(_GreaterThan(_RowValue(*CLAIM_ORDER), cursor))
    return filter_claimable(jobs, runner)


class _RowValue(Func):
    template = "(%(expressions)s)"


class _GreaterThan(Func):
    template = "%(expressions)s"
    arg_joiner = " > "
    output_field = BooleanField()


class _AtMost(_GreaterThan):
    arg_joiner = " <= "


def get_claim_conditions(runner: int) -> list[tuple[Callable[[str], str], str]]:
    """Return the conditions of every claim, each as a function of a placeholder and its parameter's name."""
    conditions: list[tuple[Callable[[str], str], str]] = [
        (pauses.build_queue_unpaused_sql, "queue_name"),
        (pauses.build_tenant_unpaused_sql, "queue_name"),
    ]
    if runner != ExecutorType.REMOTE:
        conditions.append((_build_lease_exists_sql, "holder"))
    return conditions


def _build_lease_exists_sql(owner_id: str) -> str:
    """A process whose lease was revoked may claim nothing more under it."""
    return f"EXISTS (SELECT 1 FROM {WorkerProcess._meta.db_table} lease WHERE lease.id = {owner_id})"


def filter_claimable(jobs: QuerySet[Job], runner: int) -> QuerySet[Job, Any]:
    """Select and lock, in claim order, the claimable among `jobs` of the queue `Param("queue_name")`."""
    for build_sql, name in get_claim_conditions(runner):
        jobs = jobs.filter(
            Func(Param(name), template=build_sql("%(expressions)s"), output_field=BooleanField())
        )
    jobs = jobs.filter(_AtMost(RANK, Param("max_rank")))
    jobs = jobs.order_by(*CLAIM_ORDER).select_for_update(skip_locked=True, no_key=True)
    return jobs.values(locator=query_cache.RowLocator(), size=sizes.build_size_expression(*INPUT_COLUMNS))


def build_claim(
    selection: str, scope: ClaimScope, limit: int, params: dict[str, Any], extra_assignments: str = ""
) -> Claim:
    """Build a claim of the first `limit` jobs, up to MAX_BYTES, of a compiled `filter_claimable` query."""
    params |= {"holder": scope.owner.id, "limit": limit, "max_rank": -scope.min_priority}
    if not query_cache.may_match_rows(selection, params):
        return list
    backend = database.get_backend()
    now = backend.build_now_sql(params)
    assignments = f"status = 'running', stage = NULL, holder = %(holder)s, started_at = {now}"
    if scope.lease_seconds is not None:
        params["expires"] = database.adapt_value(clock.now() + timedelta(seconds=scope.lease_seconds))
        assignments += ", lease_expires_at = %(expires)s"
    sql = query_cache.build_update_sql(
        selection, assignments + extra_assignments, _build_columns_sql(with_input=True), sizes.MAX_BYTES
    )
    return lambda: _parse_claimed_jobs(backend.fetch_prepared(sql, params))


def get_running_jobs(jobs: QuerySet[Job], with_input: bool = False) -> list[ClaimedJob]:
    """Return the running among `jobs`, for a process other than the one that claimed them.

    Their payload and metadata are empty unless `with_input` is true.
    """
    id_query = jobs.filter(status="running").values("id").query
    id_sql, params = id_query.get_compiler(database.get_alias()).as_sql()
    sql = f"SELECT {_build_columns_sql(with_input)} FROM flowq_job WHERE id IN ({id_sql})"
    return _parse_claimed_jobs(database.fetch_all(sql, params))


def _build_columns_sql(with_input: bool) -> str:
    """Return the select list for the leading fields of ClaimedJob."""
    due_at, scheduled_for, claimed_at = map(
        database.get_backend().build_epoch_sql, ("run_after", "scheduled_for", "started_at")
    )
    is_late = "(start_by < started_at AND runs = 0) IS TRUE"
    input_columns = {name: name for name in INPUT_COLUMNS} if with_input else INPUT_COLUMNS
    columns, size = _CLAIMED_COLUMNS.format_map(input_columns), sizes.build_size_sql(*INPUT_COLUMNS)
    return f"priority, {due_at}, {columns}, {scheduled_for}, {claimed_at}, {is_late}, {size}"


def _parse_claimed_jobs(rows: list[Any]) -> list[ClaimedJob]:
    if rows and isinstance(rows[0][2], str):
        rows = [(*row[:2], UUID(row[2]), *row[3:]) for row in rows]
    # RETURNING guarantees no order. These stable sorts restore CLAIM_ORDER faster than one key function.
    if len(jobs := list(starmap(ClaimedJob, rows))) > 1:
        jobs.sort(key=attrgetter("due_at", "id.int"))
        jobs.sort(key=attrgetter("priority"), reverse=True)
    for job in jobs:
        if job.traits and job.is_encrypted:
            encrypted_rows.decrypt_input(job)
    return jobs


def has_ready_jobs(partition: Partition) -> bool:
    return _filter_ready_jobs(partition).exists()


def get_top_priority(partition: Partition, tenant: str | None) -> int | None:
    """Return the highest priority among the unpaused jobs of `tenant` in an unlimited `partition`."""
    of_tenant = "" if tenant is None else "AND tenant = %(tenant)s"
    rows = database.get_backend().fetch_prepared(
        f"SELECT priority FROM flowq_job WHERE stage = {Stage.READY:d} AND runner = {partition.runner:d} "
        f"AND queue_name = %(queue_name)s AND {pauses.build_tenant_unpaused_sql('%(queue_name)s')} "
        f"{of_tenant} ORDER BY {CLAIM_ORDER_SQL} LIMIT 1",
        {"queue_name": partition.queue_name, "tenant": tenant},
    )
    return rows[0][0] if rows else None


def get_head_sort_key(partition: Partition) -> tuple[Any, ...] | None:
    """Return the sort key, in claim order, of the first ready job of an unlimited `partition`, or None."""
    return _filter_ready_jobs(partition).order_by(*CLAIM_ORDER).values_list(*CLAIM_ORDER).first()


def _filter_ready_jobs(partition: Partition) -> QuerySet[Job]:
    return database.get_queryset(Job).filter(
        stage=Stage.READY.value, runner=int(partition.runner), queue_name=partition.queue_name
    )


def get_ready_partitions(runners: Collection[int]) -> set[Partition]:
    """Return the partitions that have ready jobs, with one index probe for each, whatever their depth."""
    next_queue = (
        f"SELECT queue_name FROM flowq_job WHERE stage = {Stage.READY:d} AND runner = queues.runner "
        "AND queue_name > queues.name ORDER BY queue_name LIMIT 1"
    )
    starts = " UNION ALL ".join(
        f"SELECT {runner:d} AS runner, CAST('' AS text) AS name" for runner in runners
    )
    rows = database.fetch_all(
        f"WITH RECURSIVE queues(runner, name) AS (SELECT * FROM ({starts}) starts UNION ALL "
        f"SELECT runner, CAST(({next_queue}) AS text) FROM queues WHERE name IS NOT NULL) "
        "SELECT runner, name FROM queues WHERE name > ''"
    )
    return set(starmap(Partition, rows))
