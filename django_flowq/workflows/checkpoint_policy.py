"""Decides whether a step's new job inherits the checkpoints of a predecessor with a different payload.

`retry` stores the policy and `step_jobs` applies it. A step may start long after the retry, so the policy is
stored as a trait of each predecessor.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping
from uuid import UUID

from django_flowq import json_codec
from django_flowq.db import database, querysets
from django_flowq.db.queries.workflow_rows import StepJob
from django_flowq.models import Checkpoint, Job, ids
from django_flowq.models.job import JobStatus
from django_flowq.values.codec import Encoded
from django_flowq.workflows import history
from django_flowq.workflows.nodes import Node

_TRAIT = "checkpoints"


def store_policy(step_ids: Collection[str], policy: str | None) -> None:
    """Set the policy of these steps' incomplete jobs that have checkpoints. None clears an earlier one."""
    jobs = database.get_queryset(Job).filter(
        querysets.InArray("step_id", ids.parse_uuids(list(step_ids))), checkpoints__isnull=False
    )
    job_ids_by_traits = defaultdict[str, set[UUID]](set)
    for job_id, stored in jobs.exclude(status=JobStatus.COMPLETED).values_list("id", "traits"):
        traits = dict(stored or {})
        if traits.pop(_TRAIT, None) != policy:
            job_ids_by_traits[json_codec.encode(traits | ({_TRAIT: policy} if policy else {}))].add(job_id)
    for text, job_ids in job_ids_by_traits.items():
        database.get_queryset(Job).filter(querysets.InArray("id", job_ids)).update(
            traits=json_codec.decode(text) or None
        )


def find_discarded(new_payloads: Mapping[StepJob, Encoded]) -> set[UUID]:
    """Return the ids of the predecessors whose checkpoints must not be copied to their successors.

    Raises ValueError if one has checkpoints, a different payload and no policy.
    """
    predecessors = {UUID(job.id): job for job in new_payloads}
    checkpoints = database.get_queryset(Checkpoint).filter(querysets.InArray("job_id", predecessors))
    checkpointed = [
        predecessors[job_id] for job_id in checkpoints.values_list("job_id", flat=True).distinct()
    ]
    discarded_ids = set()
    for job, payload, types in history.read_columns(checkpointed, "payload", "payload_types"):
        if history.is_same_value(Node.parse(payload, types), Node.parse(*new_payloads[job])):
            continue
        policy = json_codec.decode(job.traits or "{}").get(_TRAIT)
        if policy is None:
            raise ValueError(
                f"its previous job {UUID(job.id)} has checkpoints computed from a different payload. "
                "Retry the workflow with checkpoints='keep' to reuse their values, "
                "or checkpoints='discard' to run their functions again"
            )
        if policy == "discard":
            discarded_ids.add(UUID(job.id))
    return discarded_ids
