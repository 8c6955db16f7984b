"""Lets an integration write its own rows in the transaction that records a job's outcome.

A job names its hook in a trait, by dotted path, so every process that can end the job finds the hook.
`finalize` and `terminate` call it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import Protocol
from uuid import UUID

from django.utils.module_loading import import_string

from django_flowq import json_codec
from django_flowq.db import database, querysets
from django_flowq.db.records import ClaimedJob, LeaseOwner
from django_flowq.models import Job
from django_flowq.tasks import extensions

TRAIT = "outcome_hook"


class OutcomeHook(Protocol):
    """Each method runs inside the transaction, and may be called again after a rollback."""

    def prepare_outcomes(self, owner: LeaseOwner, runs: list[ClaimedJob]) -> None:
        """Called before the retry policy reads each `run.failure`. `owner` may have lost the claims."""

    def record_outcomes(self, runs: list[ClaimedJob]) -> None:
        """Called with the runs whose outcomes were accepted."""

    def record_terminations(self, job_ids: list[UUID]) -> None:
        """Called with jobs that were cancelled or failed while they waited."""


def group_runs(runs: Iterable[ClaimedJob]) -> dict[OutcomeHook, list[ClaimedJob]]:
    """Group the runs that have a hook by that hook."""
    groups: defaultdict[OutcomeHook, list[ClaimedJob]] = defaultdict(list)
    for run in runs:
        if run.traits and (hook := _find_hook(run.traits)):
            groups[hook].append(run)
    return groups


def record_terminations(job_ids: Collection[UUID]) -> None:
    """Call the hooks of jobs that were terminated in the open transaction."""
    if not extensions.installed:
        return
    groups: defaultdict[str, list[UUID]] = defaultdict(list)
    jobs = database.get_queryset(Job).filter(querysets.InArray("id", job_ids), traits__isnull=False)
    for job_id, traits in jobs.values_list("id", "traits"):
        if TRAIT in traits:
            groups[traits[TRAIT]].append(job_id)
    for path, group in groups.items():
        import_string(path).record_terminations(group)


@lru_cache(maxsize=1024)
def _find_hook(traits: str) -> OutcomeHook | None:
    path = json_codec.decode(traits).get(TRAIT)
    return import_string(path) if path else None
