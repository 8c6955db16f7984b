"""Re-encrypts stored values with the first of FLOWQ["ENCRYPTION_KEYS"]. `flowq rotate-keys` calls it.

It keeps no state, because each envelope names its key. Each batch is one short transaction that skips locked
rows, so it cannot deadlock with a worker or overwrite a worker's write.
"""

import time
from collections import Counter
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from django.apps import apps
from django.db.models import Func, Model, Q, QuerySet, TextField
from django.db.models.functions import Left
from django.db.models.lookups import Exact

from django_flowq import encryption
from django_flowq.db import database, sizes
from django_flowq.exceptions import DecryptionError
from django_flowq.models.encrypted_fields import StoredText, get_encryptable_columns

_BATCH_SIZE = 200
# The delay before each pass. Later passes find the rows that were locked, or written with an old key.
_PASS_DELAYS_SECONDS = (0, 0, 0.1, 0.5, 2)


class KeyRotation:
    def __init__(self) -> None:
        self._header = encryption.get_keyring().header
        models = apps.get_app_config("django_flowq").get_models()
        self._models = [model for model in models if get_encryptable_columns(model) and not model._meta.proxy]
        # The number of rows that the latest pass could not decrypt, by error message.
        self.problems: Counter[str] = Counter()

    def count_stale_rows(self) -> int:
        """Return the number of rows that have a value encrypted with any key but the first."""
        return sum(self._filter_stale_rows(model).count() for model in self._models)

    def rotate_rows(self) -> Iterator[int]:
        """Re-encrypt the stale rows, and yield each batch's row count after its commit."""
        for delay in _PASS_DELAYS_SECONDS:
            time.sleep(delay)
            self.problems.clear()
            for model in self._models:
                yield from self._rotate_table(model)
            if self.count_stale_rows() <= self.problems.total():
                return

    def _filter_stale_rows(self, model: type[Model]) -> QuerySet[Any]:
        is_stale = Q()
        for text in _select_stored_texts(model):
            is_stale |= _build_prefix_filter(text, encryption.PREFIX) & ~_build_prefix_filter(
                text, self._header
            )
        return database.get_queryset(model).filter(is_stale).order_by("pk")

    def _rotate_table(self, model: type[Model]) -> Iterator[int]:
        stale_rows = remaining_rows = self._filter_stale_rows(model)
        size = sizes.build_size_expression(*get_encryptable_columns(model))
        while page := list(remaining_rows.values_list("pk", size)[:_BATCH_SIZE]):
            for batch in sizes.split_by_size(page, itemgetter(1)):
                yield self._rotate_batch(model, stale_rows.filter(pk__in=[key for key, _ in batch]))
            remaining_rows = stale_rows.filter(pk__gt=page[-1][0])

    def _rotate_batch(self, model: type[Model], rows: QuerySet[Any]) -> int:
        row_count = 0
        with database.atomic():
            locked_rows = rows.select_for_update(skip_locked=True, no_key=True)
            for key, *texts in locked_rows.values_list("pk", *_select_stored_texts(model)):
                try:
                    changes = {
                        column: StoredText(encryption.encrypt(encryption.decrypt(text)))
                        for column, text in zip(get_encryptable_columns(model), texts, strict=True)
                        if text and text.startswith(encryption.PREFIX)
                    }
                except DecryptionError as error:
                    self.problems[str(error)] += 1
                else:
                    row_count += database.get_queryset(model).filter(pk=key).update(**changes)
        return row_count


def _select_stored_texts(model: type[Model]) -> list[Func]:
    """Return an expression for each encryptable column, which the field neither casts nor decrypts."""
    return [Func(template=column, output_field=TextField()) for column in get_encryptable_columns(model)]


def _build_prefix_filter(text: Func, prefix: str) -> Q:
    # Not `startswith`, which ignores case on SQLite.
    return Q(Exact(Left(text, len(prefix)), prefix))
