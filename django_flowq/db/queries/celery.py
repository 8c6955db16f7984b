"""The statements that `integrations.celery` runs for every result. Both databases accept them as written."""

import time
from collections.abc import Collection, Sequence
from itertools import batched, chain
from typing import Any, NamedTuple

from django_flowq.db import database

_BATCH_SIZE = 500


class ResultRow(NamedTuple):
    key: str
    value: bytes
    is_success: bool
    expires_at: float | None


class ChordPartRow(NamedTuple):
    group_id: str
    task_id: str
    group_index: int | None
    value: bytes


def upsert_results(rows: Collection[ResultRow]) -> None:
    """Store `rows`, whose keys are distinct, except over a success that has not expired."""
    _upsert_rows(
        "flowq_celery_result AS stored (key, value, is_success, expires_at)",
        "(key) DO UPDATE SET value = excluded.value, is_success = excluded.is_success, "
        "expires_at = excluded.expires_at WHERE NOT stored.is_success OR stored.expires_at < %s",
        # In one order, so that two transactions cannot deadlock.
        sorted(rows),
        time.time(),
    )


def upsert_chord_parts(rows: Collection[ChordPartRow]) -> None:
    _upsert_rows(
        "flowq_celery_chord_part (group_id, task_id, group_index, value)",
        "(group_id, task_id) DO UPDATE SET value = excluded.value",
        rows,
    )


def fetch_results(keys: Collection[str]) -> dict[str, bytes]:
    """Return the unexpired values of `keys`."""
    values: dict[str, bytes] = {}
    for batch in batched(keys, _BATCH_SIZE, strict=False):
        rows = database.fetch_all(
            f"SELECT key, value FROM flowq_celery_result WHERE key IN ({', '.join(['%s'] * len(batch))}) "
            "AND (expires_at IS NULL OR expires_at >= %s)",
            [*batch, time.time()],
        )
        values |= {key: bytes(value) for key, value in rows}
    return values


def _upsert_rows(target: str, conflict: str, rows: Collection[Sequence[Any]], *conflict_params: Any) -> None:
    for batch in batched(rows, _BATCH_SIZE, strict=False):
        placeholders = ", ".join([f"({', '.join(['%s'] * len(batch[0]))})"] * len(batch))
        with database.get_connection().cursor() as cursor:
            cursor.execute(
                f"INSERT INTO {target} VALUES {placeholders} ON CONFLICT {conflict}",
                [*chain.from_iterable(batch), *conflict_params],
            )
