"""`Partition` and the claim order, for every statement and scheduler that ranks waiting jobs.

The claim order is highest priority, then earliest due time, then lowest id. The indexes of `Job` that
claims read end with the same expressions.
"""

from typing import NamedTuple

from django_flowq.models.job import RANK

CLAIM_ORDER = (RANK, "run_after", "id")
CLAIM_ORDER_SQL = "(-priority), run_after, id"


def get_claim_order_key[Id](priority: int, due_at: float, job_id: Id) -> tuple[int, float, Id]:
    """Return the key that sorts jobs in memory as CLAIM_ORDER sorts them in the database."""
    return -priority, due_at, job_id


class Partition(NamedTuple):
    """The jobs that one claim selects from. `runner` is an ExecutorType."""

    runner: int
    queue_name: str
    limited: bool = False
