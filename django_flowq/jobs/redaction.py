"""The redaction rule that every reader applies: which secrets a row may quote, and in which fields.

A job's secrets are its sensitive arguments, those of its workflow tree, and those of the job or workflow
that it derives from. Redaction happens on reading, so it covers an argument that was marked later.
The API, the admin, the commands, logging and `finalize` call it.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy
from itertools import batched
from typing import Any
from uuid import UUID

from django.db.models import Model, Q

from django_flowq import json_codec
from django_flowq.db import database, querysets
from django_flowq.db.records import ClaimedJob
from django_flowq.jobs import owners
from django_flowq.models import Attempt, DeadLetter, Job, Schedule, Step, Workflow
from django_flowq.tasks import redaction
from django_flowq.tasks.redaction import Redactor

# The fields that hold users' data. Names, of tasks, queues, tenants and steps, are never redacted.
REDACTED_FIELDS: Mapping[type[Model], tuple[str, ...]] = {
    Job: ("payload", "result", "error", "progress", "metadata", "idempotency_key"),
    Attempt: ("error", "traceback"),
    DeadLetter: ("message",),
    Workflow: ("initial_context", "error", "metadata", "idempotency_key"),
    Step: ("result", "message", "error", "rollback_error"),
    Schedule: ("payload", "options", "error"),
}
# The fields by which a row's secrets are found. Deferring one costs a query for each row.
KEY_FIELDS: Mapping[type[Model], tuple[str, ...]] = {
    Job: ("task_name", "traits", "step"),
    DeadLetter: ("job",),
}
_PAYLOAD_BATCH_SIZE = 20
_SECRET_TRAITS = ["sensitive", "callback", "corrects"]


def redact_rows[M: Model](rows: Iterable[M]) -> list[M]:
    """Return redacted copies of `rows`, which are of one model. Deferred fields are not redacted."""
    copies = [copy(row) for row in rows]
    rows_with_data = [row for row in copies if _get_nonempty_fields(row)]
    for row, redactor in zip(rows_with_data, load_redactors(rows_with_data), strict=True):
        for name in _get_nonempty_fields(row) if redactor else ():
            setattr(row, name, _redact_field(row, name, redactor))
    return copies


def redact_row[M: Model](row: M) -> M:
    return redact_rows([row])[0]


def load_redactor(row: Model) -> Redactor:
    """Return the redactor for text or JSON that belongs to `row`, which must not be a redacted copy."""
    return load_redactors([row])[0]


def load_job_redactor(job_id: UUID) -> Redactor:
    return _load_redactors_by_job_id([job_id]).get(job_id, Redactor())


def load_redactors(rows: Sequence[Any]) -> list[Redactor]:
    """Return a redactor for each of `rows`, which are of one model. It is false if a row has no secrets."""
    match next(iter(rows), None):
        case Job():
            return _load_job_redactors(rows)
        case Attempt() | DeadLetter():
            by_job = _load_redactors_by_job_id({row.job_id for row in rows})
            return [by_job.get(row.job_id, Redactor()) for row in rows]
        case Schedule():
            return [Redactor(values) for values in _load_sensitive_arguments(rows)]
    return owners.load_redactors(rows) if rows else []


def may_have_secrets(run: ClaimedJob) -> bool:
    """Whether the redactor of `run` can be true. It runs no query, so it is safe on an event loop."""
    traits = json_codec.decode(run.traits or "{}")
    if redaction.get_sensitive_names(run.task_name, traits.get("sensitive")):
        return True
    may_inherit = run.step_id or not traits.keys().isdisjoint(_SECRET_TRAITS)
    return bool(may_inherit and redaction.get_marked_tasks())


def build_may_have_secrets_filter(model: type[Model]) -> Q:
    """Matches every row of `model` whose redactor can be true, and some others."""
    if model not in (Job, DeadLetter):
        return Q()
    prefix = "" if model is Job else "job__"
    return (
        Q((f"{prefix}step__isnull", False))
        | Q((f"{prefix}traits__isnull", False), (f"{prefix}traits__has_any_keys", _SECRET_TRAITS))
        | Q(task_name__in=list(dict(redaction.get_marked_tasks())))
    )


def _get_nonempty_fields(row: Model) -> list[str]:
    return [name for name in REDACTED_FIELDS[row._meta.concrete_model or type(row)] if vars(row).get(name)]


def _redact_field(row: Any, name: str, redactor: Redactor) -> Any:
    value = getattr(row, name)
    match name:
        case "payload":
            return redactor.redact_payload(value, row.sensitive)
        case "progress":
            # Only the message, so that `done` and `total` stay numbers.
            return value | {"message": redactor.redact_value(value.get("message"))}
        case "options":
            metadata = value.get("metadata")
            return value | {"metadata": redactor.redact_mapping(metadata)} if metadata else value
        case "metadata" | "initial_context":
            return redactor.redact_mapping(value)
    return redactor.redact_value(value)


def _load_redactors_by_job_id(job_ids: Collection[UUID]) -> dict[UUID, Redactor]:
    jobs = list(database.get_queryset(Job).filter(querysets.InArray("id", job_ids)).only(*KEY_FIELDS[Job]))
    return {job.id: redactor for job, redactor in zip(jobs, _load_job_redactors(jobs), strict=True)}


def _load_job_redactors(jobs: Sequence[Job]) -> list[Redactor]:
    secrets_by_job = owners.load_job_secrets(jobs)
    redactors = []
    for job, values in zip(jobs, _load_sensitive_arguments(jobs), strict=True):
        inherited = _load_origin_redactors(job)
        if secrets := secrets_by_job.get(job.id):
            inherited.append(secrets.redactor)
            values += secrets.values
        redactors.append(Redactor(values, inherited))
    return redactors


def _load_sensitive_arguments(rows: Sequence[Job] | Sequence[Schedule]) -> list[list[Any]]:
    """Return each row's sensitive values. A deferred payload is loaded only if it has any."""
    names = {row.id: sensitive for row in rows if (sensitive := row.sensitive)}
    values = {
        row.id: [row.payload.get(name) for name in names[row.id]]
        for row in rows
        if row.id in names and "payload" in vars(row)
    }
    for row_ids in batched(names.keys() - values.keys(), _PAYLOAD_BATCH_SIZE, strict=False):
        stored = (
            database.get_queryset(rows[0]._meta.model)
            .filter(querysets.InArray("id", row_ids))
            .values_list("id", "payload")
        )
        values |= {row_id: [payload.get(name) for name in names[row_id]] for row_id, payload in stored}
    return [values.get(row.id, []) for row in rows]


def _load_origin_redactors(job: Job) -> list[Redactor]:
    """Return the redactors of the jobs that a replay corrected, and of a callback's argument."""
    if not (corrected_ids := job.get_traits().get("corrects")):
        return _load_callback_redactors(job)
    earlier_jobs = list(
        database.get_queryset(Job)
        .filter(querysets.InArray("id", map(UUID, corrected_ids)))
        .only(*KEY_FIELDS[Job])
    )
    # Only the uncorrected payload of a callback is known to hold a valid key.
    originals = [earlier_job for earlier_job in earlier_jobs if not earlier_job.get_traits().get("corrects")]
    return [
        *map(Redactor, _load_sensitive_arguments(earlier_jobs)),
        *(redactor for earlier_job in originals for redactor in _load_callback_redactors(earlier_job)),
    ]


def _load_callback_redactors(job: Job) -> list[Redactor]:
    if not (label := job.get_traits().get("callback")):
        return []
    model: type[Model] = Workflow if label == Workflow._meta.label else DeadLetter
    payload = database.get_queryset(Job).filter(id=job.id).values_list("payload", flat=True).first() or {}
    return load_redactors(list(database.get_queryset(model).filter(pk__in=list(payload.values())[:1])))
