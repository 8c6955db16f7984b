"""Search helpers for the model admins. Whether a row matches must not reveal a redacted value."""

import re
from collections.abc import Callable, Iterable
from itertools import batched
from typing import Any
from uuid import UUID

from django.db.models import Q, QuerySet
from django.utils.text import smart_split, unescape_string_literal

from django_flowq import json_codec
from django_flowq.admin.filters import MAX_LISTED_IDS
from django_flowq.db import database, querysets
from django_flowq.jobs import redaction
from django_flowq.models import Job
from django_flowq.tasks.redaction import HIDDEN

_ROWS_PER_QUERY = 50
_ARGUMENT_PATTERN = re.compile(r"([^\W\d]\w*)\s*=\s*(.+)", re.DOTALL)


def split_words(term: str) -> list[str]:
    """Split `term` into words and quoted phrases, as `ModelAdmin.get_search_results` does."""
    return [
        unescape_string_literal(word) if word[0] in "\"'" and word[0] == word[-1] else word
        for word in smart_split(term)
    ]


def exclude_hidden_matches(
    matches: QuerySet[Any], condition: Q, fields: Iterable[str], is_visible_match: Callable[[Any], bool]
) -> QuerySet[Any]:
    """Exclude the rows that satisfy `condition` and no longer match once their `fields` are redacted."""
    model = matches.model
    candidates = matches.filter(condition, redaction.build_may_have_secrets_filter(model))
    rows = database.get_queryset(model).only(*fields, *redaction.KEY_FIELDS.get(model, ()))
    hidden_ids = [
        row.pk
        for row_ids in batched(candidates.values_list("pk", flat=True), _ROWS_PER_QUERY, strict=False)
        for row in redaction.redact_rows(rows.filter(querysets.InArray("id", row_ids)))
        if not is_visible_match(row)
    ]
    return matches.exclude(querysets.InArray("id", hidden_ids)) if hidden_ids else matches


def parse_uuid(term: str) -> UUID | None:
    try:
        return UUID(term)
    except ValueError:
        return None


def get_id_or_key_filter(rows: QuerySet[Any], term: str) -> Q | None:
    """Return the condition for `term` as an id or an idempotency key, or None if it is neither.

    A row whose key contains a sensitive value does not match.
    """
    row_ids = list(rows.filter(idempotency_key=term).order_by().values_list("id", flat=True)[:MAX_LISTED_IDS])
    if row_ids:
        candidates = rows.filter(querysets.InArray("id", row_ids))
        candidates = exclude_hidden_matches(
            candidates, Q(), ["idempotency_key"], lambda row: row.idempotency_key == term
        )
        row_ids = list(candidates.values_list("id", flat=True))
    if key := parse_uuid(term):
        row_ids.append(key)
    return Q(querysets.InArray("id", row_ids)) if row_ids else None


def filter_by_argument(jobs: QuerySet[Job], term: str) -> QuerySet[Job] | None:
    """Filter `jobs` by a term `name=value`, ignoring redacted arguments. Return None for other terms."""
    if not (parts := _ARGUMENT_PATTERN.fullmatch(term)) or "__" in f"{parts[1]}_":
        return None
    name, text = parts.groups()
    candidate_values: list[Any] = [text]
    try:
        if not isinstance(value := json_codec.decode(text), dict | list | None):
            candidate_values.append(json_codec.decode(json_codec.encode_strict(value)))
    except json_codec.ERRORS:
        pass
    # The explicit lookup makes Django treat `name` as a JSON key even if it is "contains" or "regex".
    condition = Q(
        *((f"payload__{name}__exact", candidate) for candidate in candidate_values), _connector=Q.OR
    )
    return exclude_hidden_matches(
        jobs.filter(condition),
        Q(),
        ["payload"],
        lambda job: HIDDEN not in str(job.payload.get(name)),
    )
