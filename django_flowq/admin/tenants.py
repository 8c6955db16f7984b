"""Restricts the admin's rows to the request's tenant, for the model admins, changelist and filters."""

from typing import cast

from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet
from django.http import HttpRequest

from django_flowq import tenancy
from django_flowq.db import database


def get_tenant(request: HttpRequest) -> str | None:
    """Return the user's tenant, or None for all tenants. Raise PermissionDenied if the user has none."""
    if not hasattr(request, "flowq_tenant"):
        request.flowq_tenant = tenancy.get_user_tenant(request.user)  # type: ignore[attr-defined]
    return cast(str | None, request.flowq_tenant)  # type: ignore[attr-defined]


def get_visible_rows[M: Model](request: HttpRequest, model: type[M]) -> QuerySet[M]:
    return tenancy.filter_by_tenant(database.get_queryset(model), get_tenant(request))


def has_tenant_access(request: HttpRequest) -> bool:
    try:
        get_tenant(request)
    except PermissionDenied:
        return False
    return True
