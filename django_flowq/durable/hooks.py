"""The implementation of `jobs.durable_hooks.DurableHooks`. `apps.py` registers it."""

from collections.abc import Collection, Mapping, Sequence
from uuid import UUID

from django_flowq.db.records import ClaimedJob

# Lazy, so that a process without durable functions does not load them at start-up.
lazy from django_flowq.durable import child_links, replay, suspensions


class Hooks:
    def suspend_jobs(self, runs: Sequence[ClaimedJob]) -> None:
        suspensions.suspend_jobs(runs)

    def handle_finished_jobs(self, job_ids: Collection[UUID]) -> None:
        suspensions.request_resumption(child_links.record_finished_jobs(job_ids))

    def handle_finished_workflows(self, status_by_id: Mapping[UUID, str]) -> None:
        suspensions.request_resumption(child_links.record_finished_workflows(status_by_id))

    def handle_cancelled_jobs(self, job_ids: Collection[UUID]) -> None:
        suspensions.delete_suspensions(job_ids)
        child_links.cancel_descendants(job_ids)

    def handle_replayed_jobs(self, new_id_by_old_id: Mapping[UUID, UUID]) -> None:
        replay.inherit_state(new_id_by_old_id)

    def end_sleeps(self, job_ids: Collection[UUID]) -> int:
        return suspensions.end_sleeps(job_ids)
