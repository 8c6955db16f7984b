"""The statements of `jobs.fairness`: finding the tenants that have due jobs, and claiming by tenant.

A tenant costs one index probe, however many jobs it has. Jobs without a tenant are in no index of their own,
which every project would have to maintain, so they are found by scanning the partition from a `Position`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from django_flowq.db import database, sizes
from django_flowq.db.partitions import Partition
from django_flowq.db.queries import claim
from django_flowq.db.queries.claim import Claim, ClaimScope
from django_flowq.models.job import HAS_TENANT_SQL, Stage
from django_flowq.models.tenant_weight import DEFAULT_WEIGHT

_HEX_ID_LENGTH = 32
_IN_QUEUE_SQL = "runner = %(runner)s AND queue_name = %(queue_name)s"
_READY_SQL = f"FROM flowq_job WHERE stage = {Stage.READY:d} AND {_IN_QUEUE_SQL}"
_LIMITED_SQL = f"FROM flowq_job WHERE stage = {Stage.LIMITED:d} AND {_IN_QUEUE_SQL}"
# Only flowq_job_tenant_limited has this order. By `tenant` alone, the planner may scan flowq_job_tenant.
_LIMITED_ORDER_SQL = "tenant, task_name, gate"
# These two read the indexes flowq_job_tenant_ready and flowq_job_ready.
_WITH_TENANT_SQL = f"{_READY_SQL} AND priority = %(priority)s AND {HAS_TENANT_SQL}"
_AT_PRIORITY_SQL = f"{_READY_SQL} AND -priority = %(rank)s"
_WITHOUT_TENANT_SQL = f"{_AT_PRIORITY_SQL} AND (run_after, id) >= (%(due)s, %(job_id)s) AND tenant = ''"


class Position(NamedTuple):
    """A position among the jobs of one priority, as the database's text for `run_after` and `id`."""

    due: str = "0001-01-01 00:00:00"
    job_id: str = "0" * _HEX_ID_LENGTH


class WaitingTenant(NamedTuple):
    name: str
    weight: float
    # The hex id of its first job, which sorts by enqueue time.
    first_job_id: str


class Quotas(NamedTuple):
    """How many jobs of `priority` a claim takes from each tenant, in order, until it reaches its limit."""

    priority: int
    count_by_tenant: Mapping[str, int]
    # No job without a tenant precedes it.
    start: Position


def has_tenant_jobs(partition: Partition) -> bool:
    jobs, order = (
        (_LIMITED_SQL, _LIMITED_ORDER_SQL) if partition.limited else (_READY_SQL, "priority, tenant")
    )
    return bool(_fetch(f"SELECT 1 {jobs} AND {HAS_TENANT_SQL} ORDER BY {order} LIMIT 1", partition))


def get_waiting_tenants(partition: Partition, priority: int, after: str, limit: int) -> list[WaitingTenant]:
    """Return, by name, the first `limit` tenants after `after` that have jobs in `partition`.

    In a limited partition their jobs may have any priority, and their limits may admit none.
    """
    if partition.limited:
        jobs, order = f"{_LIMITED_SQL} AND {HAS_TENANT_SQL}", _LIMITED_ORDER_SQL
    else:
        jobs, order = _WITH_TENANT_SQL, "tenant, run_after, id"
    # A scalar subquery has one column, so an entry is a job's id followed by its tenant.
    name = f"substr(entry, {_HEX_ID_LENGTH + 1})"
    entry = f"{database.get_backend().build_hex_sql('id')} || tenant"
    next_entry = f"SELECT {entry} {jobs} AND tenant > {name} ORDER BY {order} LIMIT 1"
    rows = _fetch(
        "WITH RECURSIVE entries(entry, number) AS (SELECT CAST(%(after)s AS text), 0 UNION ALL "
        f"SELECT ({next_entry}), number + 1 FROM entries WHERE entry IS NOT NULL AND number < %(limit)s) "
        f"SELECT entry, {_build_weight_sql(name)} FROM entries "
        "WHERE number > 0 AND entry IS NOT NULL ORDER BY number",
        partition,
        priority=priority,
        after="0" * _HEX_ID_LENGTH + after,
        limit=limit,
    )
    return [WaitingTenant(text[_HEX_ID_LENGTH:], weight, text[:_HEX_ID_LENGTH]) for text, weight in rows]


def find_job_without_tenant(
    partition: Partition, priority: int, start: Position
) -> tuple[WaitingTenant | None, Position]:
    """Look for a ready job of `priority` that has no tenant, from `start` on.

    Return the tenant "" and the position of its first job, or None and the position of the last job scanned.
    """
    position = (
        f"SELECT CAST(run_after AS text) AS due, {database.get_backend().build_hex_sql('id')} AS job_id"
    )
    first = f"{position} {_WITHOUT_TENANT_SQL} ORDER BY run_after, id LIMIT 1"
    last = f"{position} {_AT_PRIORITY_SQL} ORDER BY run_after DESC, id DESC LIMIT 1"
    rows = _fetch(
        f"SELECT due, job_id, {_build_weight_sql("''")} FROM ({first}) first_job "
        f"UNION ALL SELECT due, job_id, NULL FROM ({last}) last_job",
        partition,
        rank=-priority,
        **start._asdict(),
    )
    for due, job_id, weight in rows:
        if weight:
            return WaitingTenant("", weight, job_id), Position(due, job_id)
    return None, Position(*rows[0][:2]) if rows else start


def get_weight(tenant: str) -> float:
    return float(database.fetch_all(f"SELECT {_build_weight_sql('%s')}", [tenant])[0][0])


def build_quota_claim(partition: Partition, scope: ClaimScope, limit: int, quotas: Quotas) -> Claim:
    """Build a claim of up to `limit` jobs of an unlimited `partition`, which fills `quotas` in order."""
    conditions = [
        build_sql(f"%({name})s") for build_sql, name in claim.get_claim_conditions(partition.runner)
    ]
    sources = [f"{_WITH_TENANT_SQL} AND tenant = quota.tenant"]
    if "" in quotas.count_by_tenant:
        sources.append(f"{_WITHOUT_TENANT_SQL} AND quota.tenant = ''")
    selection = database.get_backend().build_quota_selection_sql(
        "%(quotas)s",
        [f"{source} AND {' AND '.join(conditions)} ORDER BY run_after, id" for source in sources],
        sizes.build_size_sql(*claim.INPUT_COLUMNS),
    )
    params = _build_params(partition) | quotas.start._asdict()
    params |= {
        "priority": quotas.priority,
        "rank": -quotas.priority,
        "quotas": database.encode_json(list(quotas.count_by_tenant.items())),
    }
    return claim.build_claim(selection, scope, limit, params)


def _build_weight_sql(tenant: str) -> str:
    return f"coalesce((SELECT weight FROM flowq_tenant_weight WHERE tenant = {tenant}), {DEFAULT_WEIGHT})"


def _build_params(partition: Partition) -> dict[str, Any]:
    return {"runner": int(partition.runner), "queue_name": partition.queue_name}


def _fetch(sql: str, partition: Partition, **params: Any) -> list[Any]:
    return database.get_backend().fetch_prepared(sql, _build_params(partition) | params)
