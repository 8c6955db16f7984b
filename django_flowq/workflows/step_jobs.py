"""Creates and cancels the jobs of steps, and writes a unit of work. Called by the engine's handlers."""

import sys
from collections.abc import Iterable
from typing import Any
from uuid import UUID

from django_flowq import json_codec, signals
from django_flowq.db import database, querysets, sizes
from django_flowq.db.queries import insert
from django_flowq.db.queries.workflow_rows import StepJob, StepRow
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import cancel, failures, replay, rows, terminate
from django_flowq.models import DeadLetter, Job, ids
from django_flowq.models.dead_letter import Reason
from django_flowq.tasks.task import Call, Task
from django_flowq.values import codec
from django_flowq.values.codec import Encoded
from django_flowq.workflows import checkpoint_policy, history, transitions
from django_flowq.workflows.buffers import MAX_TOTAL_PAYLOAD_BYTES, PAYLOADS_TOO_LARGE
from django_flowq.workflows.nodes import Node
from django_flowq.workflows.unit_of_work import PendingJobWrites, UnitOfWork

JobRequest = tuple[int | None, Encoded, StepJob | None]
"""A job to create: its item index, its payload, and the incomplete job that it succeeds."""


def build_payload(arguments: dict[str, Node]) -> Encoded:
    """Compose a payload. The worker checks annotations, so only the job with a mismatch is dead-lettered."""
    payload = Node.compose(arguments)
    return Encoded(codec.check_payload_size(json_codec.encode(payload.raw), "its payload"), payload.types)


def check_payload_total(unit: UnitOfWork, step: StepRow) -> None:
    """Raise ValueError if this transaction has created MAX_TOTAL_PAYLOAD_BYTES for the step's tree."""
    if unit.payload_bytes[step.root_id] > MAX_TOTAL_PAYLOAD_BYTES:
        raise ValueError(PAYLOADS_TOO_LARGE)


def create_step_jobs(
    unit: UnitOfWork,
    step: StepRow,
    task: Task[Any, Any],
    requests: Iterable[JobRequest],
    *,
    is_rollback: bool = False,
    is_runnable: bool = True,
) -> list[str]:
    """Queue jobs for `step` in `unit`, and return their ids. If it raises, nothing has changed.

    A job that is not runnable inherits checkpoints regardless of its payload, to pass them to its successor.
    """
    links: dict[str, Any] = {"step_id": step.id}
    if traits := history.build_round_traits(step.rounds + 1, is_rollback):
        links["traits"] = traits
    if unit.is_encrypted(step):
        links = rows.mark_encrypted(links)
    calls, predecessors, size = [], [], 0
    new_payloads: dict[StepJob, Encoded] = {}
    for index, (payload, types), predecessor in requests:
        # Not len: one character outside Latin-1 widens every character of a str.
        if (size := size + sys.getsizeof(payload) + len(types or "")) > MAX_TOTAL_PAYLOAD_BYTES:
            raise ValueError(f"its jobs' payloads would be over {MAX_TOTAL_PAYLOAD_BYTES:,} bytes in all")
        job_links = links if index is None else {**links, "item_index": index}
        calls.append(Call(task, payload, None, job_links, types))
        predecessors.append(predecessor)
        if predecessor:
            new_payloads[predecessor] = Encoded(payload, types)
    discarded_ids = checkpoint_policy.find_discarded(new_payloads) if new_payloads and is_runnable else set()
    groups = rows.build_insert_batches(calls)
    for group in groups:
        # The job is cancelled with its workflow, so other calls must not be deduplicated into it.
        group.columns = group.columns.without_unique_key()
    job_ids = [hex_id for group in groups for hex_id in group.hex_ids]
    unit.jobs.new += groups
    unit.jobs.discarded_checkpoints |= discarded_ids
    unit.payload_bytes[step.root_id] += size
    unit.buffered_bytes += size
    for predecessor, job_id in zip(predecessors, job_ids, strict=True):
        if predecessor:
            unit.jobs.successors[UUID(predecessor.id)] = UUID(job_id)
    unit.change(step, open_jobs=len(job_ids), rounds=step.rounds + 1)
    return job_ids


def describe_start_error(error: Exception) -> str:
    """Return a step's error for `error`, which can be anything that a project's key function raises."""
    if type(error) in (ValueError, codec.TooLarge) or isinstance(error, FlowqError):
        return failures.sanitize_text(
            f"It could not start: {str(error).removesuffix('.')}.", transitions.MAX_ERROR_LENGTH
        )
    return f"It could not start: {failures.build_failure(error, None).summary}"


def flush_if_full(unit: UnitOfWork) -> None:
    """Write the buffered rows and new jobs if they exceed sizes.MAX_BYTES. Call it between two steps."""
    if unit.buffered_bytes > sizes.MAX_BYTES:
        unit.flush()
        groups, unit.jobs.new = unit.jobs.new, []
        if groups:
            rows.insert_internal_jobs(groups)


def write_changes(unit: UnitOfWork) -> None:
    """Write the rows and job changes of `unit`. Jobs that this finishes are added to `unit.events`."""
    job_writes, unit.jobs, connection = unit.jobs, PendingJobWrites(), database.get_connection()
    if unwritten := unit.write(defer_write=insert.is_single_unkeyed_insert(connection, job_writes.new)):
        job_writes.new[0].combined_writes = unwritten
    if job_writes.new:
        rows.insert_internal_jobs(job_writes.new)
    if job_writes.resolved_step_ids:
        _close_dead_letters(job_writes.resolved_step_ids)
    if job_writes.successors:
        replay.copy_checkpoints(
            {
                old: new
                for old, new in job_writes.successors.items()
                if old not in job_writes.discarded_checkpoints
            }
        )
        letters = database.get_queryset(DeadLetter).filter(querysets.InArray("job_id", job_writes.successors))
        replay.mark_replayed(
            {key: job_writes.successors[job] for key, job in letters.values_list("id", "job_id")}
        )
    for reason, job_ids in job_writes.unrunnable.items():
        terminate.terminate_waiting_jobs(job_ids, reason, signals.job_failed, Reason.NON_RETRYABLE)
    if job_writes.stopped_steps:
        _cancel_jobs(job_writes.stopped_steps, transitions.STOPPED_ERROR)


def _close_dead_letters(step_ids: Iterable[str]) -> None:
    letters = database.get_queryset(DeadLetter).filter(
        querysets.InArray("job__step_id", ids.parse_uuids(list(step_ids))), replayed_at=None
    )
    if letter_ids := list(letters.values_list("id", flat=True)):
        replay.mark_replayed(dict.fromkeys(letter_ids))


def _cancel_jobs(step_ids: list[str], reason: str) -> None:
    jobs = database.get_queryset(Job).filter(
        querysets.InArray("step_id", ids.parse_uuids(step_ids)), finished_at=None
    )
    cancel.cancel_jobs_by_id(list(jobs.values_list("id", flat=True)), reason)
