"""`PostgreSQLBackend.write_outcomes`: one statement that updates jobs and inserts their attempts."""

import time
from functools import lru_cache
from typing import Any

from django_flowq.db import database
from django_flowq.db.backends.postgresql import prepared
from django_flowq.db.backends.postgresql.encoding import build_now_sql, build_timeout_sql, encode_array
from django_flowq.db.queries.finalize import (
    ATTEMPT_COLUMNS,
    IS_OWNED_SQL,
    SEPARATOR,
    Transition,
    build_assignments,
)
from django_flowq.db.records import ClaimedJob, LeaseOwner

# The columns of `run`, each with the array that holds its values. chr(30) is SEPARATOR.
_RUN_ARRAYS = {
    "id": "%(ids)s::uuid[]",
    "runs": "%(runs)s::int[]",
    "started": "%(started)s::int8[]",
    "ended": "%(ended)s::int8[]",
    "delay": "%(delays)s::float8[]",
    "result": "string_to_array(%(results)s, chr(30), '')",
    "result_types": "string_to_array(%(result_types)s, chr(30), '')",
    "error": "string_to_array(%(errors)s, chr(30), '')",
    "category": "string_to_array(%(categories)s, chr(30), '')",
    "traceback": "string_to_array(%(tracebacks)s, chr(30), '')",
}
_MANY_RUNS_SQL = f"unnest({', '.join(_RUN_ARRAYS.values())}) WITH ORDINALITY"
# Cheaper for one job, as from an atomic handler: unnest() allocates a tuple store for each array.
_ONE_RUN_SQL = f"(SELECT {', '.join(f'({array})[1]' for array in _RUN_ARRAYS.values())}, 1)"


def write_outcomes(
    owner: LeaseOwner, transition: Transition, jobs: list[ClaimedJob]
) -> list[tuple[int, bool]]:
    source, planner_settings = (
        (_ONE_RUN_SQL, prepared.BY_KEY) if len(jobs) == 1 else (_MANY_RUNS_SQL, prepared.IN_INDEX_ORDER)
    )
    sql = _build_sql(transition, build_now_sql(), source, database.lock_timeout.get())
    return prepared.fetch_all(sql, _build_params(owner, transition, jobs), planner_settings)


@lru_cache(maxsize=128)
def _build_sql(transition: Transition, now: str, source: str, lock_timeout: float | None) -> str:
    started_at, ended_at = (
        f"{now} - (%(sent)s::int8 - run.{column}) / 1000 * interval '1 microsecond'"
        for column in ("started", "ended")
    )
    ended_at = f"coalesce({ended_at}, {now})"
    assignments = build_assignments(
        transition, started_at, ended_at, f"{now} + run.delay * interval '1 second'"
    )
    # The statement sets the timeout itself, before it locks a row, so it needs no enclosing transaction.
    set_timeout = (
        f"AND (SELECT {build_timeout_sql('lock_timeout', lock_timeout)}) IS NOT NULL" if lock_timeout else ""
    )
    # A hash join cannot use "= ANY", so this is one index probe for each job, whatever the statistics.
    return f"""WITH ended AS (
            UPDATE flowq_job job SET {assignments}
            FROM {source} run({", ".join(_RUN_ARRAYS)}, position)
            WHERE job.id = ANY(ARRAY[run.id]) AND {IS_OWNED_SQL} {set_timeout}
            RETURNING job.id, job.runs, job.started_at, {ended_at} AS ended, job.watched,
                run.position, run.category, run.error, run.traceback
        ), attempts AS (
            INSERT INTO flowq_attempt ({ATTEMPT_COLUMNS})
            SELECT id, runs, started_at, ended, %(worker)s, %(outcome)s, category, error, traceback FROM ended
        ) SELECT position, watched FROM ended"""


def _build_params(owner: LeaseOwner, transition: Transition, jobs: list[ClaimedJob]) -> dict[str, Any]:
    failures = [job.failure for job in jobs if job.failure]
    return {
        "holder": owner.id,
        "worker": owner.name,
        "outcome": str(transition.outcome),
        "ids": encode_array([job.id for job in jobs]),
        "runs": encode_array([job.runs for job in jobs]),
        "started": encode_array([job.started_ns for job in jobs]),
        "ended": encode_array([job.ended_ns for job in jobs]),
        "results": SEPARATOR.join([job.result or "" for job in jobs]),
        "result_types": SEPARATOR.join([(job.result and job.result_types) or "" for job in jobs]),
        "delays": encode_array([failure.delay for failure in failures]),
        "errors": SEPARATOR.join([failure.summary for failure in failures]),
        "categories": SEPARATOR.join([failure.category for failure in failures]),
        "tracebacks": SEPARATOR.join([failure.traceback for failure in failures]),
        "sent": time.monotonic_ns(),
    }
