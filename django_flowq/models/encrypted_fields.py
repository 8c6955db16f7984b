"""The fields of columns that hold users' data, which may be encrypted. See `encryption` for the format.

Every ORM read decrypts them, and `Model.save` and `bulk_create` encrypt them if the instance's `is_encrypted`
is true. `QuerySet.update` and raw SQL must encrypt explicitly.
"""

from functools import cache
from typing import TYPE_CHECKING, Any

from django.db import models
from django.db.models.fields.json import KeyTransform
from django.db.models.query_utils import DeferredAttribute

from django_flowq import encryption, json_codec
from django_flowq.exceptions import DecryptionError
from django_flowq.models.fields import JSONTextField

if TYPE_CHECKING:
    _TextField = models.TextField[Any, Any]
else:
    _TextField = models.TextField


class StoredText(str):
    """Text that these fields write to their column unchanged."""


def encrypt_json(value: Any) -> StoredText | None:
    """Return the envelope of `value`, to write to an EncryptableJSONField. None stays NULL."""
    return None if value is None else StoredText(encryption.encrypt(json_codec.encode(value)))


def require_decrypted[T](value: T) -> T:
    """Return `value`, which was read from an EncryptableJSONField, or raise its DecryptionError."""
    if isinstance(value, json_codec.UndecryptableValue):
        raise DecryptionError(value.problem)
    return value


class _DecryptedAttribute(DeferredAttribute):
    def __get__(self, instance: Any, cls: Any = None) -> Any:
        return require_decrypted(super().__get__(instance, cls))

    def __set__(self, instance: Any, value: Any) -> None:
        vars(instance)[self.field.attname] = value


def _should_encrypt(instance: models.Model, value: Any) -> bool:
    is_plain = value is not None and not isinstance(value, StoredText) and not hasattr(value, "as_sql")
    return is_plain and getattr(instance, "is_encrypted", False)


class EncryptableJSONField(JSONTextField):
    """Reading the attribute raises DecryptionError if this process lacks the value's key."""

    descriptor_class = _DecryptedAttribute

    def deconstruct(self) -> Any:
        # The column is the same, so migrations need not distinguish this class from its base.
        name, _, args, kwargs = super().deconstruct()
        return name, "django_flowq.models.fields.JSONTextField", args, kwargs

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        # SQLite returns an extracted string unquoted, and it may be any text.
        if isinstance(value, str) and not isinstance(expression, KeyTransform):
            try:
                value = encryption.decrypt(value)
            except DecryptionError as error:
                return json_codec.UndecryptableValue(str(error))
        return super().from_db_value(value, expression, connection)

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        value = super().pre_save(model_instance, add)
        return encrypt_json(value) if _should_encrypt(model_instance, value) else value

    def get_db_prep_save(self, value: Any, connection: Any) -> Any:
        return value if isinstance(value, StoredText) else super().get_db_prep_save(value, connection)


class EncryptableTextField(_TextField):
    """If this process lacks the value's key, it reads as a sentence that says so."""

    def deconstruct(self) -> Any:
        name, _, args, kwargs = super().deconstruct()
        return name, "django.db.models.TextField", args, kwargs

    def from_db_value(self, value: Any, expression: Any, connection: Any) -> Any:
        try:
            return encryption.decrypt(value)
        except DecryptionError as error:
            return str(error)

    def pre_save(self, model_instance: models.Model, add: bool) -> Any:
        value = super().pre_save(model_instance, add)
        return encryption.encrypt_message(value) if _should_encrypt(model_instance, value) else value


@cache
def get_encryptable_columns(model: type[models.Model]) -> tuple[str, ...]:
    return tuple(
        field.attname
        for field in model._meta.concrete_fields
        if isinstance(field, EncryptableJSONField | EncryptableTextField)
    )
