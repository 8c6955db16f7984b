"""Counts unfinished jobs for `stats`: exactly up to a bound, and as a flagged estimate beyond it.

A stored counter would slow every enqueue and claim, and a full count is slowest during a backlog.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime

from django_flowq.db.queries.depth import CATEGORIES, FUTURE, HELD, RUNNING, DepthQuery, JobGroup
from django_flowq.models.job import Stage

MAX_EXACT_COUNT = 10_000
"""The exact-count bound: for ready jobs per queue; for scheduled, held or running jobs across queues."""

# Large partitions divide twice MAX_EXACT_COUNT among them, but each is counted at least this far.
_MIN_PARTITION_LIMIT = 100
_READY = Stage.READY.value
_STATES_BY_PART = {
    RUNNING: {"running"},
    FUTURE: {"scheduled"},
    HELD: {"limited", "on_pause"},
}
_DUE_STATES = {"due", "limited", "on_pause"}


@dataclass
class Depth:
    """Job counts by group. The truncated parts and queues have more jobs than were counted."""

    groups: list[JobGroup] = field(default_factory=list)
    truncated_parts: set[int] = field(default_factory=set)
    truncated_queues: set[str] = field(default_factory=set)

    def is_truncated(self, group: JobGroup) -> bool:
        return (
            group.queue_name in self.truncated_queues
            if group.category == _READY
            else group.category in self.truncated_parts
        )

    def get_estimated_states(self, queue_name: str) -> set[str]:
        states = {state for part in self.truncated_parts for state in _STATES_BY_PART.get(part, _DUE_STATES)}
        return states | {"due", "on_pause"} if queue_name in self.truncated_queues else states


def measure_depth(now: datetime, tenant: str | None) -> Depth:
    query, depth = DepthQuery(now, tenant), Depth()
    tenant_groups: list[JobGroup] = []
    if tenant:
        # For a tenant above the bound, read only a small set of its newest jobs to supplement the sample.
        is_small = query.count_tenant_jobs(MAX_EXACT_COUNT + 1) <= MAX_EXACT_COUNT
        tenant_groups, is_complete = query.group_newest_tenant_jobs(
            MAX_EXACT_COUNT if is_small else MAX_EXACT_COUNT // 10
        )
        if is_complete:
            return Depth(tenant_groups)
    for part in CATEGORIES:
        groups, is_complete = query.group_category(part, MAX_EXACT_COUNT)
        depth.groups += groups
        if not is_complete:
            depth.truncated_parts.add(part)
    partitions = query.get_partitions()
    large_partitions = query.get_partitions_deeper_than(partitions, _MIN_PARTITION_LIMIT)
    partition_limit = min(
        MAX_EXACT_COUNT, max(_MIN_PARTITION_LIMIT, 2 * MAX_EXACT_COUNT // max(len(large_partitions), 1))
    )
    truncated_partitions = query.get_partitions_deeper_than(large_partitions, partition_limit)
    depth.groups += query.group_partitions(partitions - truncated_partitions, partition_limit)
    # A truncated partition has at least `partition_limit` jobs, so scale its first jobs up to that. This does
    # not hold for a single tenant.
    weight = partition_limit / _MIN_PARTITION_LIMIT if tenant is None else 1
    leading_groups = query.group_partitions(truncated_partitions, _MIN_PARTITION_LIMIT)
    depth.groups += [group._replace(job_count=round(group.job_count * weight)) for group in leading_groups]
    depth.truncated_queues = {partition.queue_name for partition in truncated_partitions}
    if depth.truncated_parts or truncated_partitions:
        estimates = [tenant_groups, query.group_priority_heads(truncated_partitions), query.group_sample()]
        depth.groups = _merge_estimates(
            [depth.groups, *(filter(depth.is_truncated, estimate) for estimate in estimates)]
        )
    return depth


def _merge_estimates(estimates: list[Iterable[JobGroup]]) -> list[JobGroup]:
    """Take the highest count of each group across `estimates`, so that none is below an observed count."""
    groups_by_key: defaultdict[tuple[int, str, str], list[tuple[int, JobGroup]]] = defaultdict(list)
    for index, estimate in enumerate(estimates):
        for group in estimate:
            groups_by_key[group.category, group.queue_name, group.state].append((index, group))
    return [
        JobGroup(
            *key,
            job_count=max(
                sum(group.job_count for source_index, group in entries if source_index == index)
                for index in range(len(estimates))
            ),
            oldest_due_at=min(group.oldest_due_at for _, group in entries),
        )
        for key, entries in groups_by_key.items()
    ]
