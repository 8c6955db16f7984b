"""The statements of `limits`: scanning and claiming limited partitions, and storing rate windows.

A scan costs a few index probes for each limit key (the column `gate`), however many jobs wait.
"""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple
from uuid import UUID

from django.db.models import BooleanField, Func, QuerySet

from django_flowq.db import database, pauses, query_cache
from django_flowq.db.partitions import CLAIM_ORDER_SQL, Partition
from django_flowq.db.queries import claim
from django_flowq.db.queries.claim import ClaimScope
from django_flowq.db.query_cache import Param
from django_flowq.db.records import ClaimedJob
from django_flowq.internals import django as django_internals
from django_flowq.models import Job, RateWindow
from django_flowq.models.job import HAS_TENANT_SQL, PRECEDENCE_SQL, SLOT_SQL, SUSPENDED_RUN_AFTER, Stage
from django_flowq.tasks.key_digest import DIGEST_LENGTH

# A job's unique_key is one of these letters, followed by a digest.
DEBOUNCE_PREFIX, UNIQUE_PREFIX = "d", "u"
UNIQUE_KEY_LENGTH = 1 + DIGEST_LENGTH
# Precedes each extra digest of a limit key. See `limits.keys`.
EXTRA_SEPARATOR = "_"

_IS_LIMITED_SQL = f"stage = {Stage.LIMITED:d}"
_IN_TASK_PARTITION_SQL = (
    f"{_IS_LIMITED_SQL} AND runner = %(runner)s AND queue_name = %(queue_name)s AND task_name = %(task_name)s"
)
_OF_TENANT_SQL = f"tenant = %(tenant)s AND {HAS_TENANT_SQL}"
_OF_GIVEN_KEY_SQL = f"AND gate = given.value ORDER BY {CLAIM_ORDER_SQL}"
_UNFINISHED_SLOT_SQL = f"gate IS NOT NULL AND finished_at IS NULL AND {SLOT_SQL}"
# A suspended job gives up its turn. The literal is a year earlier, so that its time zone is irrelevant.
_FIRST_IN_SLOT_SQL = (
    f"AND run_after < '{SUSPENDED_RUN_AFTER.year - 1}-01-01' "
    f"ORDER BY {PRECEDENCE_SQL}, {CLAIM_ORDER_SQL} LIMIT 1"
)
_IS_BATCHED_SQL = f"substr(gate, {2 * DIGEST_LENGTH + 1}, 1) NOT IN ('', '{EXTRA_SEPARATOR}')"
# The items of a batch are one call.
_CALL_COUNT_SQL = (
    f"count(DISTINCT CASE WHEN {_IS_BATCHED_SQL} "
    "THEN task_name || gate || CAST(started_at AS text) || holder ELSE CAST(id AS text) END)"
)

_DELETE_BATCH_SIZE = 5_000


class TaskPartition(NamedTuple):
    """One task's jobs in a limited partition."""

    partition: Partition
    task_name: str
    # The traits of one of the jobs, from which the task's definition is resolved.
    traits: str | None
    # Whether any limit has an override. It is read here to save each claim a statement.
    has_overrides: bool = False


class NextJob(NamedTuple):
    """The first job of a limit key, in claim order."""

    limit_key: str
    id: str
    priority: int
    due_at: float


def get_task_partitions(
    runners: Collection[int], queue_name: str | None = None, max_queue_count: int = 2**31
) -> list[TaskPartition]:
    """Return each task that has limited jobs, in `queue_name` or in up to `max_queue_count` queues."""
    starts = " UNION ALL ".join(f"SELECT {runner:d} AS runner" for runner in runners)
    if queue_name is None:
        next_queue = (
            f"SELECT queue_name FROM flowq_job WHERE {_IS_LIMITED_SQL} AND runner = queues.runner "
            "AND queue_name > queues.name ORDER BY queue_name LIMIT 1"
        )
        queues = (
            f"SELECT runner, CAST('' AS text) FROM ({starts}) starts UNION ALL "
            f"SELECT runner, CAST(({next_queue}) AS text) FROM queues WHERE name IS NOT NULL"
        )
    else:
        queues = f"SELECT runner, CAST(%(queue_name)s AS text) FROM ({starts}) starts"
    # The planner assumes that a limit which it cannot evaluate keeps a tenth of the rows. Without one, its
    # estimate is high enough for JIT compilation, which takes a hundred times as long as the query.
    named_queues = f"SELECT * FROM queues WHERE name > '' LIMIT (SELECT {max_queue_count:d})"
    jobs = f"FROM flowq_job WHERE {_IS_LIMITED_SQL} AND runner = tasks.runner AND queue_name = tasks.queue"
    next_task = f"SELECT task_name {jobs} AND task_name > tasks.name ORDER BY task_name LIMIT 1"
    first_traits = f"SELECT traits {jobs} AND task_name = tasks.name ORDER BY gate LIMIT 1"
    rows = database.fetch_all(
        f"WITH RECURSIVE queues(runner, name) AS ({queues}), tasks(runner, queue, name) AS ("
        f"SELECT runner, name, CAST('' AS text) FROM ({named_queues}) named UNION ALL "
        f"SELECT runner, queue, CAST(({next_task}) AS text) FROM tasks WHERE name IS NOT NULL) "
        f"SELECT runner, queue, name, ({first_traits}), EXISTS (SELECT 1 FROM flowq_limit_override) "
        "FROM tasks WHERE name > ''",
        {"queue_name": queue_name},
    )
    return [
        TaskPartition(Partition(runner, queue, True), task_name, traits, bool(has_overrides))
        for runner, queue, task_name, traits, has_overrides in rows
    ]


def get_next_jobs(
    task_partition: TaskPartition,
    tenant: str | None,
    after: str,
    max_key_count: int,
    ordered: bool,
    skip_stopped: bool,
) -> tuple[list[NextJob], str]:
    """Return the first job of the `max_key_count` keys that follow `after`, and the key to resume after.

    That key is "" at the end. With `ordered`, a job is returned only if it is also first in its slot,
    and with `skip_stopped` only if no dead letter stops the slot.
    """
    condition, params = _build_claimable_condition(task_partition, tenant)
    is_of_key = f"{condition} AND gate = limit_keys.name"
    summary = f"id || ' ' || priority || ' ' || {database.get_backend().build_epoch_sql('run_after')}"
    next_job = f"(SELECT {summary} FROM flowq_job WHERE {is_of_key} ORDER BY {CLAIM_ORDER_SQL} LIMIT 1)"
    if ordered:
        slot = f"substr(limit_keys.name, 1, {DIGEST_LENGTH})"
        next_in_slot = (
            f"(SELECT CASE WHEN {is_of_key} THEN {summary} END FROM flowq_job "
            f"WHERE {_UNFINISHED_SLOT_SQL} = {slot} {_FIRST_IN_SLOT_SQL})"
        )
        if skip_stopped:
            # In this statement, because a later one could see a replay's commit and miss the replay's job.
            is_stopped = (
                "EXISTS (SELECT 1 FROM flowq_stopped_key JOIN flowq_dead_letter letter "
                f"ON letter.id = dead_letter_id WHERE slot = {slot} AND letter.replayed_at IS NULL)"
            )
            next_in_slot = f"CASE WHEN NOT {is_stopped} THEN {next_in_slot} END"
        next_job = f"CASE WHEN {slot} = '{'0' * DIGEST_LENGTH}' THEN {next_job} ELSE {next_in_slot} END"
    has_key = f"{_IN_TASK_PARTITION_SQL} AND {_OF_TENANT_SQL}" if tenant else _IN_TASK_PARTITION_SQL
    next_key = f"SELECT gate FROM flowq_job WHERE {has_key} AND gate > limit_keys.name ORDER BY gate LIMIT 1"
    rows = database.fetch_all(
        "WITH RECURSIVE limit_keys(name, number) AS (SELECT CAST(%(after)s AS text), 0 UNION ALL "
        f"SELECT ({next_key}), number + 1 FROM limit_keys "
        f"WHERE name IS NOT NULL AND number < {max_key_count:d}) "
        f"SELECT name, {next_job} FROM limit_keys WHERE number > 0 AND name IS NOT NULL ORDER BY number",
        params | {"after": after},
    )
    summaries = ((key, *text.split()) for key, text in rows if text)
    return (
        [NextJob(key, job_id, int(priority), float(due_at)) for key, job_id, priority, due_at in summaries],
        rows[-1][0] if len(rows) == max_key_count else "",
    )


def count_running_calls(slots: Collection[str]) -> dict[str, int]:
    """Return the number of running handler calls in each of `slots`."""
    is_running_in_slot = f"{_UNFINISHED_SLOT_SQL} = given.value AND {PRECEDENCE_SQL} = 0"
    return dict(
        _evaluate_for_each(slots, f"SELECT {_CALL_COUNT_SQL} FROM flowq_job WHERE {is_running_in_slot}", {})
    )


def count_running_calls_by_limit_key() -> list[Any]:
    """Return each limit key that may have extra digests, with its number of running handler calls."""
    return database.fetch_all(
        f"SELECT gate, {_CALL_COUNT_SQL} FROM flowq_job "
        f"WHERE status = 'running' AND length(gate) > {2 * DIGEST_LENGTH} GROUP BY gate"
    )


def find_outdated_jobs(
    task_partition: TaskPartition, signature_json: str, max_jobs_per_stage: int, include_running: bool
) -> list[UUID]:
    """Return the task's first unfinished jobs, of any stage, whose `traits` lack `signature_json`."""
    states = [f"stage = {stage:d}" for stage in Stage]
    if include_running:
        states.append(f"status = 'running' AND (gate IS NULL OR NOT {_IS_BATCHED_SQL})")
    params = {
        "runner": int(task_partition.partition.runner),
        "queue_name": task_partition.partition.queue_name,
        "task_name": task_partition.task_name,
        "pattern": f"%{signature_json}%",
    }
    selects = (
        f"SELECT id FROM (SELECT id FROM flowq_job WHERE {state} AND runner = %(runner)s "
        "AND queue_name = %(queue_name)s AND task_name = %(task_name)s "
        "AND (traits IS NULL OR traits NOT LIKE %(pattern)s) "
        f"ORDER BY {CLAIM_ORDER_SQL} LIMIT {max_jobs_per_stage:d}) jobs"
        for state in states
    )
    return [database.to_uuid(job_id) for (job_id,) in database.fetch_all(" UNION ALL ".join(selects), params)]


def get_next_in_slot(slot: str) -> UUID | None:
    """Return the id of the job that runs in an ordered `slot`, or else of the job that runs there next."""
    rows = database.fetch_all(
        f"SELECT id FROM flowq_job WHERE {_UNFINISHED_SLOT_SQL} = %s {_FIRST_IN_SLOT_SQL}",
        [slot],
    )
    return database.to_uuid(rows[0][0]) if rows else None


def get_key_backlogs(
    task_partition: TaskPartition, tenant: str | None, limit_keys: Collection[str], max_job_count: int
) -> dict[str, tuple[int, float]]:
    """Return each key's number of waiting jobs, up to `max_job_count`, and the earliest due time of those."""
    condition, params = _build_claimable_condition(task_partition, tenant)
    jobs = f"SELECT run_after FROM flowq_job WHERE {condition} {_OF_GIVEN_KEY_SQL} LIMIT {max_job_count:d}"
    oldest_due_at = database.get_backend().build_epoch_sql("min(run_after)")
    rows = _evaluate_for_each(
        limit_keys, f"SELECT count(*) || ' ' || {oldest_due_at} FROM ({jobs}) jobs", params
    )
    return {key: (int(text.split()[0]), float(text.split()[1])) for key, text in rows if text}


def lock_first_jobs(
    task_partition: TaskPartition, tenant: str | None, count_by_key: Mapping[str, int]
) -> list[str]:
    """Lock the first jobs of each limit key, skipping locked jobs. Return their ids."""
    backend = database.get_backend()
    condition, params = _build_claimable_condition(task_partition, tenant)
    rows = []
    for count in set(count_by_key.values()):
        keys = backend.encode_list(key for key, key_count in count_by_key.items() if key_count == count)
        id_query = f"SELECT id FROM flowq_job WHERE {condition} {_OF_GIVEN_KEY_SQL} LIMIT {count:d}"
        sql = backend.build_lateral_lock_sql(backend.build_list_sql("%(given)s"), id_query)
        rows += database.fetch_all(sql, params | {"given": keys})
    return [job_id for (job_id,) in rows]


def _build_claimable_condition(
    task_partition: TaskPartition, tenant: str | None
) -> tuple[str, dict[str, Any]]:
    """Return the condition, and its parameters, for the unpaused jobs of `task_partition` and `tenant`."""
    condition = f"{_IN_TASK_PARTITION_SQL} AND {pauses.build_tenant_unpaused_sql('%(queue_name)s')}"
    if tenant is not None:
        condition += f" AND {_OF_TENANT_SQL}" if tenant else " AND tenant = ''"
    return condition, {
        "runner": int(task_partition.partition.runner),
        "queue_name": task_partition.partition.queue_name,
        "task_name": task_partition.task_name,
        "tenant": tenant,
    }


def _evaluate_for_each(values: Collection[str], subquery: str, params: dict[str, Any]) -> list[Any]:
    """Return each of `values` with the result of the scalar `subquery`, which reads it as `given.value`."""
    if not values:
        return []
    backend = database.get_backend()
    sql = f"SELECT value, ({subquery}) FROM {backend.build_list_sql('%(given)s')}"
    return database.fetch_all(sql, params | {"given": backend.encode_list(values)})


def claim_listed_jobs(partition: Partition, scope: ClaimScope, job_ids: list[str]) -> list[ClaimedJob]:
    """Claim those of `job_ids` that are still claimable."""
    # A debounced job releases its key, so that a later enqueue creates another job. It appends its id
    # instead of clearing the key, because it restores the key if it never starts.
    released_key = f"substr(unique_key, 1, {UNIQUE_KEY_LENGTH}) || CAST(id AS text)"
    release_key = (
        f", unique_key = CASE substr(unique_key, 1, 1) WHEN '{DEBOUNCE_PREFIX}' "
        f"THEN {released_key} ELSE unique_key END"
    )
    params = {"queue_name": partition.queue_name, "ids": database.get_backend().encode_list(job_ids)}
    selection = query_cache.compile_queryset(_select_listed_jobs, partition.runner)
    return claim.build_claim(selection, scope, len(job_ids), params, release_key)()


def _select_listed_jobs(runner: int) -> QuerySet[Job, Any]:
    # IS TRUE hides the stage from the planner, which would otherwise scan that stage's index. It comes
    # last, with no parentheses around the whole, because on SQLite Django 6.1 appends "= 1".
    in_ids = database.get_backend().build_in_sql("id", "%(expressions)s", "uuid")
    template = f"{in_ids} AND ({_IS_LIMITED_SQL}) IS TRUE"
    jobs = Job.objects.filter(Func(Param("ids"), template=template, output_field=BooleanField()))
    return claim.filter_claimable(jobs, runner)


def load_breaker_failures(names: Collection[str]) -> list[Any]:
    """Return the name, the consecutive failures and whether it is tripped, of each breaker that has a row."""
    backend = database.get_backend()
    in_names = backend.build_in_sql("name", "%s", "text")
    sql = f"SELECT name, failures, opened_at IS NOT NULL FROM flowq_circuit WHERE {in_names}"
    return database.fetch_all(sql, [backend.encode_list(names)])


def load_rate_windows(buckets: Collection[str]) -> dict[str, str]:
    """Return the stored `starts` of each of `buckets` that has a row."""
    backend = database.get_backend()
    sql = f"SELECT bucket, starts FROM flowq_rate_window WHERE {backend.build_in_sql('bucket', '%s', 'text')}"
    return dict(database.fetch_all(sql, [backend.encode_list(buckets)]))


def save_rate_windows(rows: list[tuple[str, str, float]]) -> None:
    """Upsert `rows` of (bucket, starts, expires)."""
    source = database.get_backend().build_json_rows_sql(("text", "text", "double precision"))
    with database.get_connection().cursor() as cursor:
        cursor.execute(
            f"INSERT INTO flowq_rate_window (bucket, starts, expires) {source} "
            "ON CONFLICT (bucket) DO UPDATE SET starts = excluded.starts, expires = excluded.expires",
            [database.encode_json(rows)],
        )


def delete_expired_rate_windows(now: float) -> bool:
    """Delete one batch of the windows that expired before `now`. Return whether more may remain."""
    windows = database.get_queryset(RateWindow)
    with database.atomic():
        expired = windows.filter(expires__lt=now).order_by("expires").select_for_update(skip_locked=True)
        buckets = list(expired.values_list("bucket", flat=True)[:_DELETE_BATCH_SIZE])
        django_internals.delete_rows(windows.filter(bucket__in=buckets))
    return len(buckets) == _DELETE_BATCH_SIZE
