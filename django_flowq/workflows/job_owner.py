"""The `JobOwner` of the jobs of workflow steps. `apps.py` registers it, and `jobs.owners` calls it."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any
from uuid import UUID

from django.db.models import Model

from django_flowq.db import database
from django_flowq.db.records import ClaimedJob
from django_flowq.jobs.owners import InheritedSecrets
from django_flowq.models import Job, Step, Workflow
from django_flowq.tasks.redaction import Redactor

# Lazy, so that a process that uses no workflow does not load the engine at start-up.
lazy from django_flowq.workflows import actions, context, engine, retention, secret_sources, sizing


class WorkflowJobOwner:
    def handle_finished_jobs(self, job_ids: list[UUID]) -> None:
        engine.advance_workflows(job_ids)

    def replay_dead_letters(self, letter_ids: list[int]) -> Mapping[int, UUID | None]:
        return actions.replay_steps(letter_ids)

    def get_results(self, run: ClaimedJob) -> Mapping[str, Any]:
        return context.get_step_context(run.step_id)

    def measure_results(self, runs: Sequence[ClaimedJob]) -> Mapping[UUID, int]:
        step_ids = {run.id: database.to_uuid(run.step_id) for run in runs}
        byte_counts = sizing.measure_step_contexts(set(step_ids.values()))
        return {job_id: byte_counts[step_id] for job_id, step_id in step_ids.items()}

    def load_job_secrets(self, jobs: Sequence[Job]) -> Mapping[UUID, InheritedSecrets]:
        trees = secret_sources.load_secrets(Step, {job.step_id for job in jobs if job.step_id})
        return {
            # An item of a running fan-out has its result before the tree's context does.
            job.id: InheritedSecrets(tree.redactor, tree.find_in_result(job.step_id, vars(job).get("result")))
            for job in jobs
            if job.step_id and (tree := trees.get(job.step_id))
        }

    def load_redactors(self, rows: Sequence[Model]) -> Mapping[Any, Redactor]:
        if not isinstance(first_row := rows[0], Workflow | Step):
            return {}
        trees = secret_sources.load_secrets(type(first_row), [row.pk for row in rows])
        return {row_id: tree.redactor for row_id, tree in trees.items()}

    def prune_finished(self, cutoff: datetime) -> Iterator[int]:
        return retention.prune_workflows(cutoff)
