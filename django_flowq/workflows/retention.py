"""Deletes old workflows. A tree is deleted whole, with its jobs, or kept whole. Called by `job_owner`."""

from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import cache
from itertools import batched
from uuid import UUID

from django.db.models import QuerySet

from django_flowq.db import database, querysets
from django_flowq.internals import django as django_internals
from django_flowq.jobs import references, retention
from django_flowq.models import Job, Step, Workflow
from django_flowq.workflows.sizing import split_by_row_count

_TREE_BATCH_SIZE = 200
# The project's own models are searched with one parameter for each key.
_KEY_BATCH_SIZE = 5_000
# A callback's job is created just after its workflow finishes, and its id follows another clock.
_CLOCK_MARGIN = timedelta(minutes=5)


def prune_workflows(cutoff: datetime) -> Iterator[int]:
    expired = database.get_queryset(Workflow).filter(parent=None, finished_at__lt=cutoff)
    get_callback_ids = cache(lambda: _get_ids_with_retained_callback(cutoff))
    for page in split_by_row_count(querysets.iterate_id_pages(expired, _TREE_BATCH_SIZE)):
        trees = _Trees(page)
        retained_root_ids = {
            root_id for key, root_id in trees.workflows.items() if str(key) in get_callback_ids()
        }
        # Checked before the lock too, so that retained trees cause no write on SQLite.
        if candidates := trees.find_deletable_roots() - retained_root_ids:
            with database.atomic():
                locked = expired.filter(querysets.InArray("id", candidates)).select_for_update(
                    skip_locked=True
                )
                deleted = _Trees(list(locked.values_list("id", flat=True))).delete()
            yield deleted


def _get_ids_with_retained_callback(cutoff: datetime) -> set[str]:
    """A callback job needs its workflow to run or be replayed. Old jobs were just pruned, so few are read."""
    jobs = database.get_queryset(Job).order_by("id")
    if recent := jobs.filter(created_at__gt=cutoff + _CLOCK_MARGIN).values_list("id", flat=True).first():
        jobs = jobs.filter(id__lt=recent)
    payloads = jobs.filter(traits__callback=Workflow._meta.label).values_list("payload", flat=True)
    return {str(key) for payload in payloads for key in payload.values()}


class _Trees:
    """Each of `workflows`, `steps` and `jobs` maps an id to that of its root."""

    def __init__(self, root_ids: list[UUID]) -> None:
        self.workflows = {root_id: root_id for root_id in root_ids}
        parents = root_ids
        while children := _load_mapping(database.get_queryset(Workflow), "parent_id", parents, "root_id"):
            self.workflows.update(children)
            parents = list(children)
        self.steps = _load_mapping(
            database.get_queryset(Step), "workflow_id", list(self.workflows), "root_id"
        )
        jobs = _load_mapping(database.get_queryset(Job), "step_id", list(self.steps), "step_id")
        self.jobs = {job_id: self.steps[step_id] for job_id, step_id in jobs.items()}

    def find_deletable_roots(self) -> set[UUID]:
        unfinished = database.get_queryset(Job).filter(querysets.InArray("id", self.jobs), finished_at=None)
        retained = {self.jobs[job_id] for job_id in unfinished.values_list("id", flat=True)}
        for batch in batched(self.jobs, _KEY_BATCH_SIZE, strict=False):
            retained.update(self.jobs[job_id] for job_id in retention.get_retained_ids(batch))
        for model, root_ids_by_id in ((Workflow, self.workflows), (Step, self.steps)):
            for batch in batched(root_ids_by_id, _KEY_BATCH_SIZE, strict=False):
                retained.update(root_ids_by_id[key] for key in references.find_referenced_keys(model, batch))
        return set(self.workflows.values()) - retained

    def delete(self) -> int:
        deletable = self.find_deletable_roots()
        job_ids = [job_id for job_id, root_id in self.jobs.items() if root_id in deletable]
        if (deleted := retention.delete_jobs(job_ids)) < len(job_ids):
            # A locked job was skipped. Its tree is kept, so that the next pass finds it.
            remaining_ids = (
                database.get_queryset(Job)
                .filter(querysets.InArray("id", job_ids))
                .values_list("id", flat=True)
            )
            deletable -= {self.jobs[job_id] for job_id in remaining_ids}
        for model, root_ids_by_id in ((Step, self.steps), (Workflow, self.workflows)):
            keys = [key for key, root_id in root_ids_by_id.items() if root_id in deletable]
            django_internals.delete_rows(
                model._base_manager.using(database.get_alias()).filter(querysets.InArray("id", keys))
            )
        return deleted


def _load_mapping(
    rows: QuerySet[Workflow | Step | Job], by: str, keys: list[UUID], column: str
) -> dict[UUID, UUID]:
    return dict(rows.filter(querysets.InArray(by, keys)).order_by().values_list("id", column))
