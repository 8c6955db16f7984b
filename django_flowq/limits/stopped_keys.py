"""Stops an ordered key at a dead letter, for `Concurrency(stop_on_dead_letter=True)`.

`jobs.dead_letters` stops a key, `jobs.replay` resumes it, and the scan for next jobs skips it meanwhile.
"""

from collections.abc import Collection, Iterable, Mapping
from datetime import timedelta
from uuid import UUID

from django_flowq.db import database, querysets
from django_flowq.limits import keys, timers
from django_flowq.models import DeadLetter, Job, StoppedKey

# SQLite's clock has a resolution of one millisecond.
_HEAD_START = timedelta(milliseconds=1)


def stop_keys(letters: Iterable[DeadLetter]) -> None:
    """Stop the keys of the new `letters`. Call it in the transaction that fails their jobs."""
    database.get_queryset(StoppedKey).bulk_create(
        StoppedKey(dead_letter_id=letter.id, slot=slot)
        for letter in letters
        if (job := letter.job).gate
        and job.task
        and job.task.definition.limits.stops_on_dead_letter
        and (slot := keys.get_slot(job.gate))
    )


def resume_keys(letter_ids: Collection[int], replacements: Mapping[int, UUID | None] | None = None) -> None:
    """Resume the keys that these dead letters stop. Call it in the transaction that closes the letters.

    Each job in `replacements`, by letter id, is made due before the jobs that waited behind the failed one.
    """
    rows = database.get_queryset(StoppedKey).filter(querysets.InArray("dead_letter_id", letter_ids))
    if not (stops := list(rows.values_list("dead_letter_id", "dead_letter__job__created_at"))):
        return
    for letter_id, created_at in stops:
        if job_id := (replacements or {}).get(letter_id):
            # Both times, so that the replay of a replay is also first.
            due_at = created_at - _HEAD_START
            database.get_queryset(Job).filter(id=job_id).update(created_at=due_at, run_after=due_at)
    rows.delete()
    timers.wake_limited_partitions()


def find_stopping_letter(slot: str) -> int | None:
    """Return the id of the oldest dead letter that stops `slot`."""
    rows = database.get_queryset(StoppedKey).filter(
        slot=slot, dead_letter__replayed_at=None, dead_letter__created_at__isnull=False
    )
    return rows.order_by("pk").values_list("pk", flat=True).first()
