"""Reconstructs the state of a step from its past jobs, for `steps` and `rollback`."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from django_flowq import json_codec
from django_flowq.db import sizes
from django_flowq.db.queries import workflow_rows
from django_flowq.db.queries.workflow_rows import StepJob, StepRow
from django_flowq.models.job import JobStatus, JobTraits
from django_flowq.models.step import StepKind
from django_flowq.values import descriptors
from django_flowq.values.codec import Encoded
from django_flowq.workflows.context import MAX_RESULT_BYTES
from django_flowq.workflows.nodes import Node


class History:
    """Keyed by item index, which is None for a job that stands for the whole step."""

    def __init__(self) -> None:
        # Completed, and not rolled back since.
        self.completed_jobs: dict[int | None, StepJob] = {}
        # The latest job of each (is a rollback, index), if it did not complete.
        self.incomplete_jobs: dict[tuple[bool, int | None], StepJob] = {}

    def add(self, job: StepJob, is_rollback: bool) -> None:
        index = job.item_index
        if job.status != JobStatus.COMPLETED:
            self.incomplete_jobs[is_rollback, index] = job
        elif not is_rollback:
            self.completed_jobs[index] = job
            self.incomplete_jobs.pop((False, index), None)
        elif index is None:
            self.completed_jobs.clear()
            self.incomplete_jobs.clear()
        else:
            self.completed_jobs.pop(index, None)
            self.incomplete_jobs.pop((True, index), None)

    def gather_results(self, total: int) -> Encoded | None:
        """Return a fan-out's result, with null for missing items, or None if it exceeds MAX_RESULT_BYTES."""
        jobs = [job for index, job in self.completed_jobs.items() if index is not None and index < total]
        if sum(job.result_size for job in jobs) > MAX_RESULT_BYTES:
            return None
        texts, types = ["null"] * total, list[str | None]([None] * total)
        for job, result, result_types in read_columns(jobs, "result", "result_types"):
            texts[job.item_index], types[job.item_index] = result or "null", result_types
        results_types = descriptors.compose_dict({"results": descriptors.compose_list(types)})
        return Encoded('{"results":[' + ",".join(texts) + "]}", results_types)


class Histories:
    """The histories of a batch of steps. A fan-out's has a row for each item, so it is loaded on demand."""

    def __init__(self, steps: Iterable[StepRow]) -> None:
        self._prefetched = _load_histories(
            [step.id for step in steps if step.rounds and step.kind != StepKind.FAN_OUT]
        )

    def get(self, step: StepRow) -> History:
        if not step.rounds:
            return History()
        return self._prefetched.get(step.id) or load_history(step)


def build_round_traits(round_number: int, is_rollback: bool) -> JobTraits:
    """Return the traits that order a job in its history. Job ids cannot: they follow many hosts' clocks."""
    if is_rollback:
        return {"round": round_number, "rollback": True}
    return {"round": round_number} if round_number > 1 else {}


def load_history(step: StepRow) -> History:
    return _load_histories([step.id])[step.id]


def _load_histories(step_ids: Collection[str]) -> dict[str, History]:
    histories = {step_id: History() for step_id in step_ids}
    jobs = workflow_rows.get_step_jobs(step_ids)
    decoded = {text: json_codec.decode(text or "{}") for text in {job.traits for job in jobs}}
    for job in sorted(jobs, key=lambda job: decoded[job.traits].get("round", 1)):
        histories[job.step_id].add(job, "rollback" in decoded[job.traits])
    return histories


def read_columns(jobs: Iterable[StepJob], *columns: str) -> Iterator[tuple[Any, ...]]:
    """Yield each job followed by its payload and result `columns`, fetched in pages bounded in bytes."""

    def get_size(job: StepJob) -> int:
        return job.result_size + (job.payload_size if "payload" in columns else 0)

    for page in sizes.split_by_size(jobs, get_size):
        rows = {
            row[0]: row[1:] for row in workflow_rows.read_jobs(("id", *columns), [job.id for job in page])
        }
        yield from ((job, *rows.pop(job.id)) for job in page)


def is_same_value(previous: Node, current: Node) -> bool:
    """Ignore a missing descriptor: a job of an earlier release has none, and must not be repeated."""
    return previous.raw == current.raw and (
        previous.types == current.types or not (previous.types and current.types)
    )


def get_item(payload: str, payload_types: str | None, item_key: str) -> Node:
    return Node.parse(payload, payload_types).select([item_key]) or Node(None)
