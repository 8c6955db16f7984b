"""Replays and purges dead letters. `DeadLetter`'s methods, the API, the admin and `flowq dlq` call it."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any
from uuid import UUID

from django.db.models import QuerySet

from django_flowq import json_codec, validators
from django_flowq.db import clock, database, job_state, querysets, sizes
from django_flowq.db.queries import checkpoints, claim
from django_flowq.db.queries.insert import InsertBatch, SharedColumns
from django_flowq.exceptions import InvalidOption, InvalidPayload, InvalidState
from django_flowq.jobs import durable_hooks, owners, rows
from django_flowq.limits import keys, stopped_keys
from django_flowq.models import Checkpoint, DeadLetter, Job, ids
from django_flowq.tasks import redaction, registry
from django_flowq.values.codec import Encoded

_PAGE_SIZE = 1_000
_COPIED_COLUMNS = (
    "task_name",
    "queue_name",
    "tenant",
    "priority",
    "max_attempts",
    "timeout",
    "runner",
    "gate",
    "scheduled_for",
)
_COPIED_JSON_COLUMNS = ("traits", "metadata")
_MAX_LINKED_CORRECTIONS = 20

CHECKPOINT_POLICIES = ("keep", "discard")


def check_checkpoint_policy(policy: str | None) -> str | None:
    return (
        None
        if policy is None
        else str(validators.build_choice_validator(*CHECKPOINT_POLICIES)("checkpoints", policy))
    )


def replay_dead_letters(letters: QuerySet[DeadLetter]) -> Iterator[dict[int, UUID | None]]:
    """Replay a page at a time, oldest first, yielding each replayed letter's id with its new job's."""
    root_id_by_letter = _load_root_ids(letters)
    by_root: defaultdict[UUID | None, list[int]] = defaultdict(list)
    for letter_id, root_id in root_id_by_letter.items():
        by_root[root_id].append(letter_id)
    for page in querysets.iterate_id_pages(letters, _PAGE_SIZE, replayed_at=None):
        # A workflow's retry closes all its letters, so those of later pages must be reported now.
        related_ids = [
            letter_id
            for page_letter_id in page
            for letter_id in by_root.pop(root_id_by_letter.get(page_letter_id), ())
        ]
        with database.atomic():
            replayed = _replay_letters(list({*page, *related_ids}))
        yield replayed


def _load_root_ids(letters: QuerySet[DeadLetter]) -> dict[int, UUID]:
    """Return, by letter id, the root workflow of each open dead letter of a step."""
    roots = database.get_queryset(DeadLetter).values_list("id", "job__step__root_id")
    pages = querysets.iterate_id_pages(letters, _PAGE_SIZE, replayed_at=None, job__step__isnull=False)
    return {
        letter_id: root_id
        for page in pages
        for letter_id, root_id in roots.filter(querysets.InArray("id", page))
    }


def merge_corrections(job: Job, corrections: Mapping[str, Any]) -> dict[str, Any]:
    """Return the job's payload with `corrections` applied, without arguments that its task has lost."""
    arguments = job.task.definition.arguments if job.task else None
    kept = {
        name: value
        for name, value in job.payload.items()
        if arguments is None or arguments.has_var_keyword or name in arguments.parameters
    }
    return kept | redaction.restore_hidden(corrections, job.payload, job.visible_payload)


def count_checkpoints(job_id: UUID) -> int:
    return database.get_queryset(Checkpoint).filter(job_id=job_id).count()


def replay_dead_letter(
    letter: DeadLetter, payload: Mapping[str, Any] | None = None, checkpoints: str | None = None
) -> Job | None:
    """Replay `letter`, and return the new job if there is one yet.

    `checkpoints` is one of CHECKPOINT_POLICIES. It is required if `payload` is given and the job has
    checkpoints.
    """
    checkpoints = check_checkpoint_policy(checkpoints)
    if (
        checkpoints == "discard"
        and database.get_queryset(Job).filter(id=letter.job_id, step__isnull=False).exists()
    ):
        raise InvalidOption(
            "checkpoints", "a step is replayed by a workflow retry. Pass it to Workflow.retry()."
        )
    corrected = None
    if payload is not None:
        job = database.get_queryset(Job).get(id=letter.job_id)
        if job.step_id:
            raise InvalidPayload("A step takes its payload from its workflow, so a replay cannot correct it.")
        arguments = (job.task or registry.get_task(job.task_name)).definition.arguments
        corrected = arguments.encode_edit(dict(payload), job.payload, job.payload_types)
        if checkpoints is None and (checkpoint_count := count_checkpoints(job.id)):
            raise InvalidOption(
                "checkpoints",
                f"the job has {checkpoint_count:,} computed from the old payload. "
                "Choose 'keep' to reuse their values, or 'discard' to run their functions again.",
            )
    with database.atomic():
        replayed = _replay_letters([letter.id], corrected, keep_checkpoints=checkpoints != "discard")
    if letter.id not in replayed:
        is_open = database.get_queryset(DeadLetter).filter(id=letter.id, replayed_at=None).exists()
        reason = (
            "belongs to a workflow that cannot be retried now"
            if is_open
            else "was replayed or purged already"
        )
        raise InvalidState(f"Dead letter {letter.id} {reason}.")
    letter.refresh_from_db(using=database.get_alias())
    return database.get_queryset(Job).get(id=job_id) if (job_id := replayed[letter.id]) else None


def purge_dead_letters(letters: QuerySet[DeadLetter]) -> Iterator[int]:
    """Delete `letters` in pages, yielding each page's count of deleted rows."""
    for page in querysets.iterate_id_pages(letters, _PAGE_SIZE):
        with database.atomic():
            stopped_keys.resume_keys(page)
            _, deleted = database.get_queryset(DeadLetter).filter(querysets.InArray("id", page)).delete()
        yield deleted.get(DeadLetter._meta.label, 0)


def mark_replayed(replacements: Mapping[int, UUID | None]) -> None:
    """Close these dead letters, linking each to the job that replaces its own where there is one yet."""
    database.get_backend().update_column(DeadLetter, "replay_job_id", replacements, replayed_at=clock.now())
    stopped_keys.resume_keys(replacements, replacements)


def _replay_letters(
    letter_ids: list[int], payload: Encoded | None = None, *, keep_checkpoints: bool = True
) -> dict[int, UUID | None]:
    open_letters = (
        database.get_queryset(DeadLetter)
        .filter(querysets.InArray("id", letter_ids), replayed_at=None)
        .order_by("id")
    )
    # Owned jobs first: an owner locks the parent before its dead letters.
    owned_letter_ids = list(open_letters.filter(job__step__isnull=False).values_list("id", flat=True))
    replayed = owners.replay_dead_letters(owned_letter_ids) if owned_letter_ids else {}
    letter_id_by_job = dict(
        open_letters.exclude(querysets.InArray("id", owned_letter_ids))
        .select_for_update()
        .values_list("job_id", "id")
    )
    if new_id_by_old_id := copy_jobs(letter_id_by_job, payload, keep_checkpoints=keep_checkpoints):
        replacements = {letter_id_by_job[old_id]: new_id for old_id, new_id in new_id_by_old_id.items()}
        mark_replayed(replacements)
        replayed.update(replacements)
    return replayed


def copy_jobs(
    job_ids: Collection[UUID], payload: Encoded | None = None, *, keep_checkpoints: bool = True
) -> dict[UUID, UUID]:
    """Insert a new job for each of the finished `job_ids`, and return the new ids by old id."""
    new_id_by_old_id: dict[UUID, UUID] = {}
    for page in sizes.paginate_by_size(Job, sorted(job_ids, key=attrgetter("int")), *claim.INPUT_COLUMNS):
        jobs = list(page.values("id", "payload", "payload_types", *_COPIED_COLUMNS, *_COPIED_JSON_COLUMNS))
        new_job_ids = (
            rows.insert_jobs([_build_job_copy(job, payload) for job in jobs]).job_ids if jobs else []
        )
        new_id_by_old_id.update(zip((job["id"] for job in jobs), new_job_ids, strict=True))
    if new_id_by_old_id and keep_checkpoints:
        copy_checkpoints(new_id_by_old_id)
    return new_id_by_old_id


def _build_job_copy(job: dict[str, Any], payload: Encoded | None) -> InsertBatch:
    if "ephemeral" in (job["traits"] or ()):
        # The dead letter refers to its replay, whose outcome is therefore stored.
        job = job | {"traits": {key: value for key, value in job["traits"].items() if key != "ephemeral"}}
    if payload is not None:
        # The copied metadata and checkpoints may quote a sensitive argument of the old payload.
        traits = job["traits"] or {}
        corrected_ids: list[str] = [*traits.get("corrects", ()), job["id"].hex]
        # Keeps the first, from which the metadata comes.
        del corrected_ids[1:-_MAX_LINKED_CORRECTIONS]
        job = job | {"traits": traits | {"corrects": corrected_ids}}
    definition = keys.find_definition(job["task_name"], job["traits"])
    if definition and definition.is_encrypted:
        job = job | {"traits": (job["traits"] or {}) | {"encrypted": True}}
    columns = {name: job[name] for name in _COPIED_COLUMNS}
    columns |= {name: json_codec.encode(job[name]) for name in _COPIED_JSON_COLUMNS if job[name] is not None}
    columns["stage"] = job_state.get_due_stage(job["gate"])
    text, types = payload or (json_codec.encode(job["payload"]), job["payload_types"])
    copy = InsertBatch(
        SharedColumns(columns).with_payload_types(types), ids.generate_hex_ids(1), [text], must_exist=True
    )
    if definition and (definition.is_limited or definition.unique or job["gate"]):
        (copy,) = rows.split_by_limit_keys(copy, definition, strict=False)
    return copy


def copy_checkpoints(new_id_by_old_id: dict[UUID, UUID]) -> None:
    """Copy checkpoints to the replacement jobs, so that a replay does not repeat their side effects."""
    checkpoints.copy_job_rows(Checkpoint, new_id_by_old_id)
    durable_hooks.get_hooks().handle_replayed_jobs(new_id_by_old_id)
