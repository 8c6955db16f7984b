"""Three rules of a job's state, each in the forms that raw SQL, querysets and Python need.

They are the ownership check, the status of a waiting job, and the stage of a due job. `db.queries`, the
backends and `jobs` use them. tests/db/test_shared_rules.py checks that the forms of each rule agree.
"""

from django.db.models import Case, Q, When

from django_flowq.models.job import JobStatus, Stage


def build_ownership_sql(table: str, run_count: str | None = None) -> str:
    """Return the condition that the job `table` is running under the lease owner `%(holder)s`.

    With the expression `run_count`, a later run under the same owner does not match.
    """
    is_same_run = f" AND {table}.runs = {run_count}" if run_count else ""
    # IS TRUE hides the condition from the planner, which would otherwise scan the index of running jobs.
    return f"({table}.status = '{JobStatus.RUNNING}' AND {table}.holder = %(holder)s{is_same_run}) IS TRUE"


def build_ownership_filter(owner_id: int, run_count: int | None = None) -> Q:
    """Return `build_ownership_sql` as a queryset filter."""
    is_owned = Q(status=JobStatus.RUNNING, holder=owner_id)
    return is_owned if run_count is None else is_owned & Q(runs=run_count)


WAITING_STATUS_SQL = f"CASE WHEN failures = 0 THEN '{JobStatus.PENDING}' ELSE '{JobStatus.RETRYING}' END"


def get_waiting_status(failure_count: int) -> JobStatus:
    """Return the status of a waiting job: retrying if it has used an attempt, otherwise pending."""
    return JobStatus.RETRYING if failure_count else JobStatus.PENDING


DUE_STAGE_SQL = f"CASE WHEN gate IS NULL THEN {Stage.READY:d} ELSE {Stage.LIMITED:d} END"
DUE_STAGE = Case(When(gate=None, then=Stage.READY.value), default=Stage.LIMITED.value)


def get_due_stage(limit_key: str | None) -> int:
    """Return the stage in which a job waits once it is due."""
    return (Stage.READY if limit_key is None else Stage.LIMITED).value
