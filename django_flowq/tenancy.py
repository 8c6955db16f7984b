"""Resolves a user's tenant and filters rows by tenant, for the API and the admin."""

from typing import Any, Final

from django.core.exceptions import ObjectDoesNotExist, PermissionDenied
from django.db.models import Model, QuerySet
from django.utils.module_loading import import_string

from django_flowq import conf, options
from django_flowq.models import Job, Workflow
from django_flowq.tasks import tenant_context

ALL_TENANTS: Final = object()
"""What the TENANT_FOR_USER function returns for a user who may see every tenant."""


def get_user_tenant(user: Any) -> str | None:
    """Return the tenant of `user`, or None for all.

    Raise PermissionDenied if TENANT_FOR_USER returns none.
    """
    if (path := conf.get_settings().tenant_for_user) is None:
        # Under django-tenants, the staff of one schema must not see the jobs of another.
        return (tenant_context.get_schema_tenant() or None) if conf.get_settings().django_tenants else None
    try:
        tenant = import_string(path)(user)
    except ObjectDoesNotExist:
        tenant = None
    if tenant is None or tenant == "":
        raise PermissionDenied("This user belongs to no tenant.")
    return None if tenant is ALL_TENANTS else options.validate_identifier("TENANT_FOR_USER", tenant)


def filter_by_tenant[M: Model](rows: QuerySet[M], tenant: str | None) -> QuerySet[M]:
    if tenant is None:
        return rows
    # SQLite uses the partial index on tenants only if the query repeats its condition.
    indexed = rows.exclude(tenant="") if tenant and rows.model in (Job, Workflow) else rows
    return indexed.filter(tenant=tenant)
