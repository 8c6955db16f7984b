"""Makes a job's tenant the current one while its handler runs. `execute` and `testing` call it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from asgiref.sync import sync_to_async

from django_flowq import conf
from django_flowq.db import tenant_schemas
from django_flowq.tasks.tenant_context import job_tenant, scope_tenant


@contextmanager
def activate_tenant(tenant: str) -> Iterator[None]:
    """Run the block as a job of `tenant`, regardless of the caller's scope and schema."""
    with scope_tenant.set(None), job_tenant.set(tenant):
        if not conf.get_settings().django_tenants:
            yield
            return
        # The first restores the caller's schema on exit.
        with (
            tenant_schemas.select_schema(""),
            tenant_schemas.job_schema.set(tenant_schemas.activate_schema(tenant) if tenant else None),
        ):
            yield


@asynccontextmanager
async def aactivate_tenant(tenant: str) -> AsyncIterator[None]:
    """Like `activate_tenant`, on a worker's event loop. The worker discards the job's connections."""
    has_schema = conf.get_settings().django_tenants
    instance = await sync_to_async(tenant_schemas.activate_schema)(tenant) if has_schema else None
    with job_tenant.set(tenant), tenant_schemas.job_schema.set(instance):
        yield
