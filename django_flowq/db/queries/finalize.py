"""Storing the outcomes of runs, for `jobs.finalize`, and the SQL that every backend's version shares."""

from typing import NamedTuple

from django_flowq.db import database, encrypted_rows, job_state, sizes
from django_flowq.db.records import ClaimedJob, LeaseOwner, get_output_size
from django_flowq.models import Attempt, DeadLetter
from django_flowq.models.job import FINAL_STATUSES, Job, Stage, get_dependent_models

ATTEMPT_COLUMNS = "job_id, number, started_at, finished_at, worker, outcome, category, error, traceback"
IS_OWNED_SQL = job_state.build_ownership_sql("job", run_count="run.runs")
SEPARATOR = "\x1e"
"""A backend may join texts with it. JSON has no raw control character, and failures are sanitized of it."""


class Transition(NamedTuple):
    """The changes that an outcome makes to its job's row."""

    status: str
    outcome: str
    uses_attempt: bool = False
    is_loss: bool = False
    runner: int | None = None


def write_outcomes(owner: LeaseOwner, transition: Transition, jobs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Apply `transition` to those of `jobs` that `owner` still owns, insert their attempts, and return them.

    It refreshes `watched` on each returned job.
    """
    has_output = len(jobs) > 1 and any(job.result or job.failure for job in jobs)
    if has_output and len(chunks := list(sizes.split_by_size(jobs, get_output_size))) > 1:
        with database.atomic():
            return [job for chunk in chunks for job in write_outcomes(owner, transition, chunk)]
    stored_jobs = [encrypted_rows.encrypt_outcome(job) if job.traits else job for job in jobs]
    updated = database.get_backend().write_outcomes(owner, transition, stored_jobs)
    if len(updated) == len(jobs) and not any(watched for _, watched in updated):
        return jobs
    for position, watched in updated:
        jobs[position - 1].watched = watched
    return [jobs[position - 1] for position, _ in updated]


def delete_first_runs(owner: LeaseOwner, jobs: list[ClaimedJob]) -> list[ClaimedJob]:
    """Delete those of `jobs` that `owner` runs for the first time, and return them.

    A job that is watched, or that has a row in another table, is not deleted.
    """
    backend, id_type = database.get_backend(), str(Job._meta.pk.cast_db_type(database.get_connection()))
    conditions = [
        backend.build_in_sql("flowq_job.id", "%(ids)s", id_type),
        job_state.build_ownership_sql("flowq_job", run_count="0"),
        "NOT watched",
        # A first run has no attempt and no dead letter.
        *(
            f"NOT EXISTS (SELECT 1 FROM {model._meta.db_table} WHERE job_id = flowq_job.id)"
            for model in get_dependent_models()
            if model not in (Attempt, DeadLetter)
        ),
    ]
    with database.atomic():
        rows = backend.fetch_prepared(
            f"DELETE FROM flowq_job WHERE {' AND '.join(conditions)} RETURNING CAST(id AS text)",
            {"ids": backend.encode_list([job.id for job in jobs]), "holder": owner.id},
        )
    if len(rows) == len(jobs):
        return jobs
    deleted_ids = {database.to_uuid(job_id) for (job_id,) in rows}
    return [job for job in jobs if job.id in deleted_ids]


def build_assignments(transition: Transition, started_at: str, ended_at: str, due_at: str) -> str:
    """Return the SET list that applies `transition` to the table `job`, from the joined row `run`.

    `run` has the columns result, result_types, error and delay. The other arguments are SQL expressions.
    """
    assignments = [
        f"status = '{transition.status}'",
        "runs = job.runs + 1",
        "lease_expires_at = NULL",
        f"started_at = coalesce({started_at}, job.started_at)",
        "result = run.result",
        "result_types = run.result_types",
        "error = run.error",
    ]
    if transition.status in FINAL_STATUSES:
        assignments.append(f"finished_at = {ended_at}")
    else:
        assignments += [
            "holder = NULL",
            f"run_after = coalesce({due_at}, job.run_after)",
            f"stage = CASE WHEN run.delay > 0 THEN {Stage.SCHEDULED:d} ELSE {job_state.DUE_STAGE_SQL} END",
        ]
    if transition.uses_attempt:
        assignments.append("failures = job.failures + 1")
    if transition.is_loss:
        assignments.append("losses = job.losses + 1")
    if transition.runner:
        assignments.append(f"runner = {transition.runner:d}")
    return ", ".join(assignments)
