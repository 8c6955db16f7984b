"""Selects the django-tenants schema of a tenant, under FLOWQ["DJANGO_TENANTS"].

`jobs.job_tenant` selects it for a handler, `jobs.rows` for a limit's key function, and `jobs.references` for
the project's foreign keys.
"""

from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import Any

from django.db import connections, router
from django.db.models import Model
lazy from django_tenants import utils  # type: ignore[import-untyped]

from django_flowq import conf
from django_flowq.exceptions import PermanentError

job_schema: ContextVar[Any] = ContextVar("flowq_job_schema", default=None)
"""The instance of TENANT_MODEL that the running job belongs to."""


def select_schema(tenant: str) -> AbstractContextManager[object]:
    """Run the block in the schema of `tenant`, without a query. It does nothing without DJANGO_TENANTS."""
    if not conf.get_settings().django_tenants:
        return nullcontext()
    context: AbstractContextManager[object] = utils.schema_context(tenant or utils.get_public_schema_name())
    return context


def get_schema_names(model: type[Model]) -> list[str]:
    """Return the schemas that have the table of `model`, for `select_schema`."""
    if not conf.get_settings().django_tenants:
        return [""]
    with connections[router.db_for_write(model)].cursor() as cursor:
        cursor.execute(
            "SELECT table_schema FROM information_schema.tables WHERE table_name = %s", [model._meta.db_table]
        )
        return [schema_name for (schema_name,) in cursor.fetchall()]


def activate_schema(tenant: str) -> Any:
    """Select the schema of `tenant` on this thread's connection, and return its TENANT_MODEL instance.

    Raise PermanentError if there is none: PostgreSQL would skip the missing schema and use the public one.
    """
    if (instance := _get_tenants().filter(schema_name=tenant).first()) is None:
        raise PermanentError(f"FLOWQ['DJANGO_TENANTS'] is set, and no tenant has the schema_name {tenant!r}.")
    connection: Any = connections[utils.get_tenant_database_alias()]
    connection.set_tenant(instance)
    return instance


def apply_job_schema(connection: Any) -> None:
    """Select the running job's schema on a new `connection`, such as that of an async handler's thread."""
    if (instance := job_schema.get()) is not None and connection.alias == utils.get_tenant_database_alias():
        connection.set_tenant(instance)


def _get_tenants() -> Any:
    return utils.get_tenant_model()._base_manager.using(utils.get_tenant_database_alias())
