"""API keys. `api_keys` creates and revokes them, and the API's authentication reads them."""

import hashlib
import secrets

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q

from django_flowq.models.base import alters_data
from django_flowq.models.fields import InstantField
lazy from django_flowq.api_keys import create_key, revoke_key

TOKEN_PREFIX = "flowq_"


class Access(models.TextChoices):
    READ_WRITE = "read_write"
    READ_ONLY = "read_only"
    WORKER = "worker"


def generate_token() -> str:
    return TOKEN_PREFIX + secrets.token_hex(24)


def hash_token(token: str) -> str:
    """A fast hash is enough: a token is 192 random bits, not a password."""
    return hashlib.sha256(token.encode(errors="replace")).hexdigest()


class ApiKey(models.Model):
    """A bearer token for the HTTP API. Only its hash is stored."""

    Access = Access

    id = models.BigAutoField(primary_key=True)
    name = models.CharField(max_length=255)
    tenant = models.CharField(
        max_length=255,
        null=True,
        blank=True,
        help_text="The only tenant that it can access, or NULL for all.",
    )
    access = models.CharField(max_length=10, choices=Access)
    hint = models.CharField(max_length=12, editable=False, help_text="The token's prefix.")
    digest = models.CharField(max_length=64, unique=True, editable=False)
    created_at = InstantField(editable=False)
    revoked_at = InstantField(null=True, blank=True, editable=False)

    class Meta:
        db_table = "flowq_api_key"
        verbose_name = "API key"
        default_permissions = ("add", "change", "view")
        constraints = [
            models.CheckConstraint(name="flowq_api_key_access", condition=Q(access__in=Access.values))
        ]

    def __str__(self) -> str:
        return f"{self.name} ({self.hint}...)"

    @classmethod
    def issue(
        cls, name: str, *, tenant: str | None = None, all_tenants: bool = False, access: str = "read_write"
    ) -> tuple[ApiKey, str]:
        """Create a key for one tenant or for all. Returns it with its token, which cannot be read again."""
        return create_key(name, tenant=tenant, all_tenants=all_tenants, access=access)

    @classmethod
    async def aissue(
        cls, name: str, *, tenant: str | None = None, all_tenants: bool = False, access: str = "read_write"
    ) -> tuple[ApiKey, str]:
        """See `issue`."""
        return await sync_to_async(cls.issue)(name, tenant=tenant, all_tenants=all_tenants, access=access)

    @alters_data
    def revoke(self) -> bool:
        """Reject this key from now on. Return False if it was already revoked."""
        return revoke_key(self)

    async def arevoke(self) -> bool:
        """See `revoke`."""
        return await sync_to_async(self.revoke)()
