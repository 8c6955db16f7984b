"""The authenticated caller of a request or WebSocket, and the rows that it may access."""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

from django.db.models import Model, QuerySet

from django_flowq import options, validators
from django_flowq.api.errors import ApiError
from django_flowq.db import database
from django_flowq.events.watch import WatchGrant
from django_flowq.models import ApiKey
from django_flowq.tenancy import ALL_TENANTS, filter_by_tenant

__all__ = ["ALL_TENANTS", "Caller", "parse_primary_key"]


@dataclass(frozen=True)
class Caller:
    """The first argument of an `expose` function. It has either a `key` or a `user`.

    `tenant` is None for a caller who sees every tenant.
    """

    tenant: str | None
    key: ApiKey | None = None
    user: Any = None
    grant: WatchGrant | None = None

    def get_queryset[M: Model](self, model: type[M]) -> QuerySet[M]:
        """Return the rows of `model` that this caller may see."""
        if self.grant:
            return database.get_queryset(model).filter(pk=self.grant.id)
        return filter_by_tenant(database.get_queryset(model), self.tenant)

    def get_object[M: Model](self, model: type[M], raw_id: str, *only: str) -> M:
        """Return the row, or raise a 404 ApiError if `raw_id` is malformed, unknown or another tenant's."""
        rows = self.get_queryset(model).only(*only) if only else self.get_queryset(model)
        try:
            key = parse_primary_key(model, raw_id)
        except ValueError:
            row = None
        else:
            row = next(iter(rows.filter(pk=key).order_by()), None)
        if row is None:
            raise ApiError(404, f"id: there is no {model._meta.verbose_name} {raw_id!r:.80}.")
        return row

    def resolve_tenant(self, requested_tenant: str | None) -> str | None:
        """Return the request's tenant. Only an all-tenants caller may request a tenant other than its own."""
        if requested_tenant is None:
            return self.tenant
        tenant = options.validate_tenant("tenant_id", requested_tenant)
        if self.tenant not in (None, tenant):
            raise ApiError(403, f"tenant_id: this credential is for {self.tenant!r} alone.")
        return tenant


def parse_primary_key(model: type[Model], text: str) -> UUID | int:
    """Parse a primary key of `model`. Raise ValueError if `text` is malformed or out of range."""
    if model._meta.pk.get_internal_type() == "UUIDField":
        return UUID(text.strip())
    return validators.validate_integer("id", int(text), minimum=0, maximum=2**63 - 1)
