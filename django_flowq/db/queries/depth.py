"""Counts of unfinished jobs at a cost that does not grow with their number, for `monitoring.queue_depth`."""

from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import batched
from typing import NamedTuple

from django_flowq.db import database, pauses
from django_flowq.db.partitions import CLAIM_ORDER_SQL, Partition
from django_flowq.db.queries import claim
from django_flowq.models.job import ExecutorType, Stage

_MAX_PRIORITY_COUNT = 250
_PARTITION_BATCH_SIZE = 100

_COLUMNS = "queue_name, tenant, stage, run_after, gate"
# With "=", the planner may scan the primary key instead, through the jobs of every other tenant.
_IN_TENANT_SQL = "tenant BETWEEN %(tenant)s AND %(tenant)s AND NOT (tenant = '')"
_NEWEST_FIRST_SQL = "tenant DESC, id DESC"
_IN_PARTITION_SQL = f"stage = {Stage.READY:d} AND runner = {{runner:d}} AND queue_name = %({{queue}})s"
_IS_HELD_SQL = " OR ".join(
    f"stage = {stage:d}" for stage in Stage if stage not in (Stage.READY, Stage.SCHEDULED)
)
_IS_FUTURE_SQL = f"stage = {Stage.SCHEDULED:d} AND run_after > %(now)s"

RUNNING, OVERDUE, FUTURE, HELD = 0, Stage.SCHEDULED.value, -1, -2
CATEGORIES = {
    RUNNING: ("status = 'running'", "holder"),
    OVERDUE: (f"stage = {Stage.SCHEDULED:d} AND run_after <= %(now)s", "run_after"),
    FUTURE: (_IS_FUTURE_SQL, "run_after"),
    HELD: (_IS_HELD_SQL, "stage, runner, queue_name"),
}
"""The condition and index order of each category of unfinished jobs, except for Stage.READY."""

_CATEGORY_SQL = f"""CASE
    WHEN {_IS_FUTURE_SQL} THEN {FUTURE}
    WHEN {_IS_HELD_SQL} THEN {HELD}
    ELSE coalesce(stage, {RUNNING}) END"""
_STATE_SQL = f"""CASE
    WHEN stage IS NULL THEN 'running'
    WHEN {_IS_FUTURE_SQL} THEN 'scheduled'
    WHEN stage = {Stage.PAUSED:d} OR {pauses.IS_JOB_PAUSED_SQL} THEN 'on_pause'
    WHEN gate IS NOT NULL THEN 'limited'
    ELSE 'due' END"""


class JobGroup(NamedTuple):
    """The jobs that share a category, queue and state. `oldest_due_at` is in seconds since 1970."""

    category: int
    queue_name: str
    state: str
    job_count: int
    oldest_due_at: float


class DepthQuery:
    """Bounded queries on the unfinished jobs of `tenant`, or of all tenants if it is None."""

    def __init__(self, now: datetime, tenant: str | None) -> None:
        self._tenant = tenant
        self._params = {"now": database.adapt_value(now), "tenant": tenant}

    def group_category(self, category: int, limit: int) -> tuple[list[JobGroup], bool]:
        """Return the groups of the first `limit` jobs of `category`, and whether it has no more jobs."""
        condition, order = CATEGORIES[category]
        groups, row_count = self._group_jobs(_select_first(_COLUMNS, condition, order, limit + 1))
        return groups, row_count <= limit

    def count_tenant_jobs(self, limit: int) -> int:
        """Return the number of the tenant's jobs, up to `limit`. It reads only an index."""
        jobs = _select_first("1", _IN_TENANT_SQL, _NEWEST_FIRST_SQL, limit)
        return int(database.fetch_all(f"SELECT count(*) FROM ({jobs}) jobs", self._params)[0][0])

    def group_newest_tenant_jobs(self, limit: int) -> tuple[list[JobGroup], bool]:
        """Group the unfinished among the tenant's newest `limit` jobs. Also return whether it has no more."""
        jobs = _select_first(f"{_COLUMNS}, finished_at", _IN_TENANT_SQL, _NEWEST_FIRST_SQL, limit + 1)
        groups, row_count = self._group_jobs(jobs, "finished_at IS NULL")
        return groups, row_count <= limit

    def get_partitions(self) -> set[Partition]:
        return claim.get_ready_partitions(ExecutorType.values)

    def get_partitions_deeper_than(self, partitions: Iterable[Partition], limit: int) -> set[Partition]:
        """Return those of `partitions` that have more than `limit` ready jobs."""
        deep_partitions: set[Partition] = set()
        for batch, conditions, params in _batch_partitions(partitions):
            counts = (
                f"(SELECT count(*) FROM ({_select_first('1', condition, CLAIM_ORDER_SQL, limit + 1)}) jobs)"
                for condition in conditions
            )
            (depths,) = database.fetch_all(f"SELECT {', '.join(counts)}", params)
            deep_partitions.update(
                partition for partition, depth in zip(batch, depths, strict=True) if depth > limit
            )
        return deep_partitions

    def group_partitions(self, partitions: Iterable[Partition], limit: int) -> list[JobGroup]:
        """Group the first `limit` jobs of each of `partitions`."""
        groups = []
        for _, conditions, params in _batch_partitions(partitions):
            queries = (_select_first(_COLUMNS, condition, CLAIM_ORDER_SQL, limit) for condition in conditions)
            groups += self._group_jobs(_build_union_sql(queries), **params)[0]
        return groups

    def group_priority_heads(self, partitions: Iterable[Partition]) -> list[JobGroup]:
        """Group the first job at each priority. One of them is its partition's oldest, at any depth."""
        groups = []
        for _, conditions, params in _batch_partitions(partitions):
            groups += self._group_jobs(_build_union_sql(map(_select_priority_heads, conditions)), **params)[0]
        return groups

    def group_sample(self) -> list[JobGroup]:
        """Return estimates from a sample of the table. They do not change unless the table does."""
        source, weight = database.get_backend().build_job_sample_sql()
        condition = self._add_tenant_condition("finished_at IS NULL")
        groups, _ = self._group_jobs(f"SELECT {_COLUMNS} FROM {source} WHERE {condition}")
        return [group._replace(job_count=round(group.job_count * weight)) for group in groups]

    def _add_tenant_condition(self, condition: str) -> str:
        return condition if self._tenant is None else f"{condition} AND tenant = %(tenant)s"

    def _group_jobs(self, source: str, condition: str = "TRUE", **params: str) -> tuple[list[JobGroup], int]:
        """Group the rows of `source` that meet `condition`. Also return the number of all of its rows."""
        state = f"CASE WHEN {self._add_tenant_condition(condition)} THEN {_STATE_SQL} END"
        oldest_due_at = database.get_backend().build_epoch_sql("oldest")
        rows = database.fetch_all(
            f"SELECT category, queue_name, state, job_count, {oldest_due_at} FROM ("
            f"SELECT {_CATEGORY_SQL} AS category, queue_name, {state} AS state, count(*) AS job_count, "
            f"min(run_after) AS oldest FROM ({source}) jobs GROUP BY 1, 2, 3) grouped",
            self._params | params,
        )
        groups = [JobGroup(*row) for row in rows]
        return [group for group in groups if group.state], sum(group.job_count for group in groups)


def _select_first(columns: str, condition: str, order: str, limit: int) -> str:
    query = f"SELECT {columns} FROM flowq_job WHERE {condition} ORDER BY {order}"
    return database.get_backend().build_limit_sql(query, limit)


def _build_union_sql(queries: Iterable[str]) -> str:
    return " UNION ALL ".join(f"SELECT * FROM ({query}) operand" for query in queries)


def _batch_partitions(
    partitions: Iterable[Partition],
) -> Iterator[tuple[tuple[Partition, ...], list[str], dict[str, str]]]:
    """Yield batches of `partitions`, with the SQL condition of each partition and their parameters."""
    for batch in batched(sorted(partitions), _PARTITION_BATCH_SIZE, strict=False):
        params = {f"queue{index}": partition.queue_name for index, partition in enumerate(batch)}
        conditions = [
            _IN_PARTITION_SQL.format(runner=partition.runner, queue=param_name)
            for partition, param_name in zip(batch, params, strict=True)
        ]
        yield batch, conditions, params


def _select_priority_heads(in_partition: str) -> str:
    columns, head = f"{_COLUMNS}, priority", f"SELECT id FROM flowq_job WHERE {in_partition}"
    job_columns = ", ".join(f"job.{name}" for name in columns.split(", "))
    return (
        f"WITH RECURSIVE heads AS (SELECT {columns} FROM flowq_job "
        f"WHERE id = ({head} ORDER BY {CLAIM_ORDER_SQL} LIMIT 1) UNION ALL "
        f"SELECT {job_columns} FROM heads JOIN flowq_job job "
        f"ON job.id = ({head} AND -priority > -heads.priority ORDER BY {CLAIM_ORDER_SQL} LIMIT 1)) "
        f"SELECT {_COLUMNS} FROM heads LIMIT {_MAX_PRIORITY_COUNT}"
    )
