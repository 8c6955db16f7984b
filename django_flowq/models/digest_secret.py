"""The secret of keyed digests. `limits.digest_key` creates and reads it."""

from django.db import models

from django_flowq.models.encrypted_fields import EncryptableJSONField


class DigestSecret(models.Model):
    """One row. Key rotation re-encrypts its value and never changes it, so stored digests stay valid."""

    id = models.SmallIntegerField(primary_key=True)
    # A hexadecimal string.
    value = EncryptableJSONField()

    is_encrypted = True

    class Meta:
        db_table = "flowq_digest_secret"
        default_permissions = ()

    def __str__(self) -> str:
        return "Digest secret"
