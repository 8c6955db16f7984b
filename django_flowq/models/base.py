"""Guards that keep templates and `Model.save` from changing flowq's rows by accident. Used by the models."""

from collections.abc import Callable
from typing import Any

from django.db import models

from django_flowq.exceptions import InvalidState


def alters_data[F: Callable[..., object]](method: F) -> F:
    """Prevent templates from calling `method`, as `{% if job.cancel %}` otherwise would."""
    method.alters_data = True  # type: ignore[attr-defined]
    return method


class PartialSaveModel(models.Model):
    """A row that other processes update concurrently, so saving a stale instance whole is rejected."""

    class Meta:
        abstract = True

    def save(self, **options: Any) -> None:
        """Save the row. An existing row requires `update_fields` or `force_update`."""
        if not (self._state.adding or options.get("force_update")) and options.get("update_fields") is None:
            raise InvalidState(
                f"Saving a whole {self._meta.verbose_name} would overwrite changes made since it was "
                "read, and could repeat work. Use its methods, or pass update_fields."
            )
        super().save(**options)
