"""Finds the jobs and workflows that hold copies of a job's data, and so are erased with it, for `erase`."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models import Model, Q, TextField
from django.db.models.functions import Cast

from django_flowq.db import database
from django_flowq.db.querysets import InArray
from django_flowq.models import ChildLink, DeadLetter, Job, Step, Workflow
from django_flowq.models.encrypted_fields import require_decrypted


@dataclass
class RelatedRows:
    job_ids: set[UUID] = field(default_factory=set)
    workflow_ids: set[UUID] = field(default_factory=set)
    step_ids: set[UUID] = field(default_factory=set)
    letter_ids: set[int] = field(default_factory=set)


class RelatedRowFinder:
    """One instance serves many pages, because finding callback jobs scans the job table."""

    def lock_related_rows(self, job_ids: Collection[UUID], root_ids: Collection[UUID]) -> RelatedRows:
        """Return the closure of the jobs and workflow trees. The trees stay locked until the commit.

        It follows workflow trees, replays in both directions, callbacks and a durable function's children.
        """
        rows, new_job_ids, new_root_ids = RelatedRows(), set(job_ids), set(root_ids)
        while new_job_ids or new_root_ids:
            rows.job_ids |= new_job_ids
            new_root_ids |= _select_column(Job, "step__root_id", "id", new_job_ids)
            new_root_ids |= _select_column(ChildLink, "child_workflow_id", "job_id", new_job_ids)
            workflow_ids = _lock_trees(new_root_ids - rows.workflow_ids)
            step_ids = _select_column(Step, "id", "workflow_id", workflow_ids)
            letter_ids = _select_column(DeadLetter, "id", "job_id", new_job_ids)
            rows.workflow_ids |= workflow_ids
            rows.step_ids |= step_ids
            rows.letter_ids |= letter_ids
            found_ids = {
                *_select_column(Job, "id", "step_id", step_ids),
                *_select_column(DeadLetter, "replay_job_id", "job_id", new_job_ids),
                *_select_column(DeadLetter, "job_id", "replay_job_id", new_job_ids),
                # A job without the trait existed before a duplicate call linked it to this parent.
                *_select_column(
                    ChildLink, "child_job_id", "job_id", new_job_ids, child_job__traits__has_key="is_child"
                ),
                *(job_id for key in letter_ids | workflow_ids for job_id in self._callback_ids[str(key)]),
            }
            new_job_ids, new_root_ids = found_ids - rows.job_ids, set()
        return rows

    @cached_property
    def _callback_ids(self) -> defaultdict[str, list[UUID]]:
        """The ids of callback jobs, by the primary key of the dead letter or workflow that they receive."""
        job_ids: defaultdict[str, list[UUID]] = defaultdict(list)
        callbacks = database.get_queryset(Job).filter(traits__has_key="callback")
        for job_id, payload in callbacks.values_list("id", "payload"):
            for key in payload.values():
                job_ids[str(key)].append(job_id)
        return job_ids


def find_shared_root_ids(tenant: str) -> set[UUID]:
    """Return the workflow trees that are not of `tenant`, but have a step of `tenant`."""
    jobs = database.get_queryset(Job).exclude(tenant="").filter(tenant=tenant, step__isnull=False)
    root_ids = set(jobs.exclude(step__root__tenant=tenant).values_list("step__root_id", flat=True))
    # A step that has not started has no job, and names the tenant only in its spec, which may be encrypted.
    steps = database.get_queryset(Step).alias(text=Cast("spec", TextField()))
    steps = steps.filter(Q(text__contains=database.encode_json(tenant)) | Q(root__encrypted=True))
    for root_id, spec in steps.exclude(root__tenant=tenant).values_list("root_id", "spec").iterator():
        if _has_call_of_tenant(require_decrypted(spec), tenant):
            root_ids.add(root_id)
    return root_ids


def _has_call_of_tenant(spec: dict[str, Any], tenant: str) -> bool:
    """`spec` is a stored `workflows.specs.StepSpec`."""
    calls = [spec[name] for name in ("call", "rollback") if name in spec]
    return any(call["task"].get("tenant") == tenant for call in calls) or any(
        _has_call_of_tenant(step, tenant) for step in spec.get("child", {}).get("steps", ())
    )


def _lock_trees(root_ids: set[UUID]) -> set[UUID]:
    """Lock the roots, and return their ids with those of their descendants."""
    if not root_ids:
        return set()
    roots = database.get_queryset(Workflow).filter(InArray("id", root_ids)).order_by("id")
    workflow_ids = parent_ids = set(roots.select_for_update().values_list("id", flat=True))
    while parent_ids := _select_column(Workflow, "id", "parent_id", parent_ids):
        workflow_ids = workflow_ids | parent_ids
    return workflow_ids


def _select_column(
    model: type[Model], column: str, key_column: str, keys: Collection[Any], **filters: Any
) -> set[Any]:
    """Return the values of `column`, except NULL, in the rows whose `key_column` is one of `keys`."""
    if not keys:
        return set()
    rows = database.get_queryset(model).filter(InArray(key_column, keys), **filters)
    return set(rows.order_by().values_list(column, flat=True)) - {None}
