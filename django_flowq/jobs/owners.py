"""The `JobOwner` protocol, through which `jobs` calls the features that are built on it.

A job is owned if its `step_id` is set. `apps.py` registers the owners, so `jobs` never imports them. The
functions here pass each call to every registered owner and merge the results.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from django.db.models import Model

from django_flowq.db.records import ClaimedJob
from django_flowq.models import Job
from django_flowq.tasks.redaction import Redactor


class InheritedSecrets(NamedTuple):
    """What a job may quote besides its own sensitive arguments."""

    # Shared by the jobs of one parent, so that it is built once.
    redactor: Redactor
    # Sensitive values of this job only.
    values: list[Any]


class JobOwner(Protocol):
    """A feature whose rows own jobs. Each method must ignore the jobs and rows of other owners."""

    def handle_finished_jobs(self, job_ids: list[UUID]) -> None:
        """React to jobs that became final, in the same transaction. Their dead letters already exist."""

    def replay_dead_letters(self, letter_ids: list[int]) -> Mapping[int, UUID | None]:
        """Lock the parents, then replay. Return each replayed letter's id with its new job's id, if any."""

    def get_results(self, run: ClaimedJob) -> Mapping[str, Any] | None:
        """Return `Context.results` for `run`, or None if it is another owner's."""

    def measure_results(self, runs: Sequence[ClaimedJob]) -> Mapping[UUID, int]:
        """Return, by job id, the bytes that `get_results` adds to a remote lease."""

    def load_job_secrets(self, jobs: Sequence[Job]) -> Mapping[UUID, InheritedSecrets]:
        """Return, by job id, the secrets that `jobs` inherit. Jobs without any may be omitted."""

    def load_redactors(self, rows: Sequence[Model]) -> Mapping[Any, Redactor]:
        """Return redactors by primary key if `rows`, which are not empty, are of a model of this owner."""

    def prune_finished(self, cutoff: datetime) -> Iterator[int]:
        """Delete the parents that finished before `cutoff`, yielding the counts of deleted jobs."""


# By class, because Django may call `AppConfig.ready` more than once.
_owners: dict[type[JobOwner], JobOwner] = {}


def register_owner(owner: JobOwner) -> None:
    """Add `owner`. Owners are called, and so take their locks, in order of registration."""
    _owners[type(owner)] = owner


def handle_finished_jobs(job_ids: list[UUID]) -> None:
    for owner in _owners.values():
        owner.handle_finished_jobs(job_ids)


def replay_dead_letters(letter_ids: list[int]) -> dict[int, UUID | None]:
    return {
        letter_id: job_id
        for owner in _owners.values()
        for letter_id, job_id in owner.replay_dead_letters(letter_ids).items()
    }


def get_results(run: ClaimedJob) -> Mapping[str, Any]:
    if run.step_id:
        for owner in _owners.values():
            if (results := owner.get_results(run)) is not None:
                return results
    return {}


def measure_results(runs: Sequence[ClaimedJob]) -> Counter[UUID]:
    byte_counts = Counter[UUID]()
    if owned_runs := [run for run in runs if run.step_id]:
        for owner in _owners.values():
            byte_counts.update(owner.measure_results(owned_runs))
    return byte_counts


def load_job_secrets(jobs: Sequence[Job]) -> dict[UUID, InheritedSecrets]:
    secrets: dict[UUID, InheritedSecrets] = {}
    if owned_jobs := [job for job in jobs if job.step_id]:
        for owner in _owners.values():
            secrets |= owner.load_job_secrets(owned_jobs)
    return secrets


def load_redactors(rows: Sequence[Model]) -> list[Redactor]:
    redactors: dict[Any, Redactor] = {}
    for owner in _owners.values():
        redactors |= owner.load_redactors(rows)
    return [redactors.get(row.pk, Redactor()) for row in rows]


def prune_finished(cutoff: datetime) -> Iterator[int]:
    for owner in _owners.values():
        yield from owner.prune_finished(cutoff)
