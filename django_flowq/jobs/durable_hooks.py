"""The protocol through which `jobs` and `workflows` call the `durable` package. `apps.py` registers it.

It is separate from `JobOwner` so that workflow steps and durable children run no queries for each other.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Protocol
from uuid import UUID

from django_flowq.db.records import ClaimedJob

# The prefix of the idempotency key of a workflow that is a durable function's child.
CHILD_KEY_PREFIX = "flowq-child:"


class DurableHooks(Protocol):
    """Each method runs in the transaction of the change that it follows."""

    def suspend_jobs(self, runs: Sequence[ClaimedJob]) -> None:
        """Store the `waits` of `runs`, whose outcomes were accepted."""

    def handle_finished_jobs(self, job_ids: Collection[UUID]) -> None:
        """Notify the parents of those of `job_ids` that are children."""

    def handle_finished_workflows(self, status_by_id: Mapping[UUID, str]) -> None:
        """Notify the parents of these child workflows, whose rows may not have been written yet."""

    def handle_cancelled_jobs(self, job_ids: Collection[UUID]) -> None:
        """Cancel the descendants of `job_ids`."""

    def handle_replayed_jobs(self, new_id_by_old_id: Mapping[UUID, UUID]) -> None:
        """Give each new job, whose checkpoints were just copied, its predecessor's messages and children."""

    def end_sleeps(self, job_ids: Collection[UUID]) -> int:
        """Resume those of `job_ids` that sleep or have a history mismatch, and return their count."""


_hooks: DurableHooks | None = None


def register_hooks(hooks: DurableHooks) -> None:
    global _hooks
    _hooks = hooks


def get_hooks() -> DurableHooks:
    assert _hooks is not None, "django_flowq is not in INSTALLED_APPS."
    return _hooks
