"""`SQLiteBackend.write_outcomes`: one transaction that inserts attempts and updates their jobs."""

import time
from datetime import timedelta
from typing import Any

from django_flowq.db import clock, database
from django_flowq.db.backends.sqlite.encoding import adapt_value, build_element_sql
from django_flowq.db.queries.finalize import ATTEMPT_COLUMNS, IS_OWNED_SQL, Transition, build_assignments
from django_flowq.db.records import ClaimedJob, LeaseOwner

# The elements of each JSON row. A completed job's row ends after `result_types`.
_RUN_COLUMNS = (
    *("id", "runs", "started", "ended", "result", "result_types"),
    *("delay", "due", "error", "category", "traceback"),
)
_RUNS_SQL = (
    "WITH run AS MATERIALIZED (SELECT key + 1 AS position, "
    + ", ".join(f"{build_element_sql(index)} AS {name}" for index, name in enumerate(_RUN_COLUMNS))
    + " FROM json_each(%(runs)s))"
)
_OWNED_JOBS_SQL = f"FROM run CROSS JOIN flowq_job job WHERE job.id = run.id AND {IS_OWNED_SQL}"


def write_outcomes(
    owner: LeaseOwner, transition: Transition, jobs: list[ClaimedJob]
) -> list[tuple[int, bool]]:
    connection = database.get_connection()
    params: dict[str, Any] = {"runs": _encode_runs(jobs, connection), "holder": owner.id}
    assignments = build_assignments(transition, "run.started", "run.ended", "run.due")
    with database.atomic(), connection.cursor() as cursor:
        owned = database.fetch_all(f"{_RUNS_SQL} SELECT run.position, job.watched {_OWNED_JOBS_SQL}", params)
        cursor.execute(
            f"{_RUNS_SQL} INSERT INTO flowq_attempt ({ATTEMPT_COLUMNS}) SELECT job.id, job.runs + 1, "
            "coalesce(run.started, job.started_at), run.ended, %(worker)s, %(outcome)s, "
            f"run.category, run.error, run.traceback {_OWNED_JOBS_SQL}",
            params | {"worker": owner.name, "outcome": str(transition.outcome)},
        )
        cursor.execute(
            f"{_RUNS_SQL} UPDATE flowq_job AS job SET {assignments} "
            f"FROM run WHERE job.id = run.id AND {IS_OWNED_SQL}",
            params,
        )
    return owned


def _encode_runs(jobs: list[ClaimedJob], connection: Any) -> str:
    now, now_ns = clock.get_local_time(), time.monotonic_ns()

    def format_timestamp(seconds_from_now: float | None) -> Any:
        if seconds_from_now is None:
            return None
        return adapt_value(now + timedelta(seconds=seconds_from_now), connection)

    def build_row(job: ClaimedJob) -> list[Any]:
        started_at = format_timestamp(job.started_ns and (job.started_ns - now_ns) / 1e9)
        row = [job.id.hex, job.runs, started_at, format_timestamp(((job.ended_ns or now_ns) - now_ns) / 1e9)]
        if (failure := job.failure) is None:
            return [*row, job.result, job.result and job.result_types]
        error = [failure.summary or None, failure.category or None, failure.traceback or None]
        return [*row, None, None, failure.delay, format_timestamp(failure.delay), *error]

    return database.encode_json([build_row(job) for job in jobs])
