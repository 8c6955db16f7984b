"""The current tenant, which every job, workflow and schedule takes unless it names its own.

`tenant_scope` and `get_current_tenant` are public. `Task`, `jobs.enqueue`, `workflows.start` and
`schedules.save` read the tenant, and `jobs.job_tenant` sets it while a handler runs.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from django.db import connections
lazy from django_tenants import utils  # type: ignore[import-untyped]

from django_flowq import conf, options

scope_tenant: ContextVar[str | None] = ContextVar("flowq_scope_tenant", default=None)
"""The tenant of the innermost `tenant_scope`, or None outside any."""

job_tenant: ContextVar[str] = ContextVar("flowq_job_tenant", default="")
"""The tenant of the job whose handler is running."""


@contextmanager
def tenant_scope(tenant: str | int | UUID | None) -> Iterator[None]:
    """Give `tenant` to everything enqueued, started or scheduled in the block. None or "" means no tenant."""
    with scope_tenant.set(options.validate_tenant("tenant", tenant)):
        yield


def get_current_tenant() -> str:
    """Return the tenant that a job enqueued here would take, or "" if there is none."""
    if (tenant := scope_tenant.get()) is not None:
        return tenant
    # A handler starts in its job's schema, and may select another. An event loop has no schema of its own.
    if conf.get_settings().django_tenants and not _is_in_event_loop():
        return get_schema_tenant()
    return job_tenant.get()


def resolve_tenant(tenant: Any) -> str:
    """Validate `tenant`. None means the current tenant."""
    return get_current_tenant() if tenant is None else options.validate_tenant("tenant", tenant)


def get_schema_tenant() -> str:
    """Return the schema that django-tenants has selected on this thread, or "" for the public schema."""
    connection: Any = connections[utils.get_tenant_database_alias()]
    return "" if connection.schema_name == utils.get_public_schema_name() else str(connection.schema_name)


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
