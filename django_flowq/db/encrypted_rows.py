"""Encrypts what the raw statements in `db.queries` write, and decrypts what they read.

The records in memory always hold plain text, so each `encrypt_*` function returns a copy.
"""

import dataclasses
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from django.db.models import Model
from msgspec.structs import replace

from django_flowq import encryption
from django_flowq.db.queries.insert import InsertBatch, SharedColumns
from django_flowq.db.records import ClaimedJob, Failure
from django_flowq.exceptions import DecryptionError
from django_flowq.models import Job, Step, Workflow
from django_flowq.models.attempt import Outcome
from django_flowq.models.encrypted_fields import get_encryptable_columns

UNDECRYPTABLE_MESSAGE = "It waits for a worker that can decrypt it."
"""The start of the `error` of a job whose key is missing. It is plain text, so every process can read it."""

_MAX_RETRY_DELAY_SECONDS = 60
_ENCRYPTABLE_NAMES = frozenset().union(*map(get_encryptable_columns, (Job, Step, Workflow)))


def encrypt_columns(model: type[Model], values: Mapping[str, Any]) -> dict[str, str]:
    """Return the envelope of each text in `values` whose column is encryptable."""
    return {
        name: encryption.encrypt(text)
        for name in get_encryptable_columns(model)
        if isinstance(text := values.get(name), str)
    }


def encrypt_batch(batch: InsertBatch) -> InsertBatch:
    """Return `batch`, or if its jobs are encrypted a copy with their input as it must be stored."""
    if not encryption.has_trait((columns := batch.columns).get("traits")):
        return batch
    if envelopes := encrypt_columns(Job, columns):
        columns = SharedColumns(columns, **envelopes)
    return replace(batch, columns=columns, payloads=[encryption.encrypt(text) for text in batch.payloads])


def decrypt_rows(rows: list[Any], expressions: tuple[str, ...]) -> list[Any]:
    """Decrypt the result of a SELECT of `expressions` from the job, step or workflow table."""
    for index in _find_encryptable_indexes(expressions):
        for row_index, row in enumerate(rows):
            if type(text := row[index]) is str and text.startswith(encryption.PREFIX):
                rows[row_index] = (*row[:index], encryption.decrypt(text), *row[index + 1 :])
    return rows


@lru_cache(maxsize=256)
def _find_encryptable_indexes(expressions: tuple[str, ...]) -> list[int]:
    return [
        index
        for index, sql in enumerate(expressions)
        if _ENCRYPTABLE_NAMES.intersection(re.split(r"\W", sql))
    ]


def decrypt_input(job: ClaimedJob) -> None:
    """Decrypt the input of `job` in place, or set a `failure` that postpones it and uses no attempt."""
    try:
        job.payload = encryption.decrypt(job.payload)
        if job.payload_types or job.metadata:
            job.payload_types = encryption.decrypt(job.payload_types)
            job.metadata = encryption.decrypt(job.metadata)
    except DecryptionError as error:
        job.failure = build_undecryptable_failure(error, delay=min(2**job.runs, _MAX_RETRY_DELAY_SECONDS))


def build_undecryptable_failure(error: DecryptionError, delay: float = _MAX_RETRY_DELAY_SECONDS) -> Failure:
    return Failure(Outcome.SNOOZED, f"{UNDECRYPTABLE_MESSAGE} {error}", delay=delay)


def encrypt_outcome(job: ClaimedJob) -> ClaimedJob:
    """Return `job`, or if it is encrypted a copy with its result or failure as it must be stored."""
    if not ((job.result or job.failure) and job.is_encrypted):
        return job
    if (failure := job.failure) is None:
        result, types = encryption.encrypt(job.result), encryption.encrypt(job.result_types)
        return replace(job, result=result, result_types=types)
    if failure.outcome == Outcome.SNOOZED and failure.message.startswith(UNDECRYPTABLE_MESSAGE):
        return job
    summary, traceback = map(encryption.encrypt_message, (failure.summary, failure.traceback))
    failure = dataclasses.replace(failure, message=summary, error_type="", traceback=traceback)
    return replace(job, result=None, failure=failure)
