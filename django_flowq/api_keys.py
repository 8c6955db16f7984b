"""Creates and revokes API keys, for the admin, the `createkey` command and `ApiKey`'s methods."""

from typing import Any

from django.db.models import QuerySet

from django_flowq import options, tenancy, validators
from django_flowq.db import clock, database, querysets
from django_flowq.exceptions import InvalidOption
from django_flowq.models import ApiKey, api_key

_REVOKE_BATCH_SIZE = 1_000
_READ_PERMISSIONS = ("view_job", "view_workflow", "view_schedule", "view_deadletter")
# The permissions that a user needs for the routes of each access level, except the worker level.
PERMISSIONS_BY_ACCESS: dict[str, tuple[str, ...]] = {
    api_key.Access.READ_ONLY: _READ_PERMISSIONS,
    api_key.Access.READ_WRITE: (
        *_READ_PERMISSIONS,
        *("add_job", "change_job", "pause_queue", "add_workflow", "change_workflow"),
        *("add_schedule", "change_schedule", "delete_schedule", "replay_deadletter", "purge_deadletter"),
    ),
}


def create_key(
    name: str,
    *,
    tenant: str | None = None,
    all_tenants: bool = False,
    access: str = "read_write",
    creator: Any = None,
) -> tuple[ApiKey, str]:
    """Return a new key and its token. Exactly one of `tenant` and `all_tenants` is required.

    With a user as `creator`, a key that exceeds that user's permissions or tenant is refused.
    """
    if all_tenants == (tenant not in (None, "")):
        raise InvalidOption("tenant", "name one tenant, or ask for all tenants, but not both.")
    tenant = None if all_tenants else options.validate_identifier("tenant", tenant)
    access = validators.build_choice_validator(*api_key.Access.values)(
        "access", str(access).replace("-", "_")
    )
    if creator is not None:
        _check_creator(creator, tenant, access)
    token = api_key.generate_token()
    key = database.get_queryset(ApiKey).create(
        name=validators.validate_name("name", name),
        tenant=tenant,
        access=access,
        hint=token[:12],
        digest=api_key.hash_token(token),
        created_at=clock.now(),
    )
    return key, token


def _check_creator(creator: Any, tenant: str | None, access: str) -> None:
    if (own_tenant := tenancy.get_user_tenant(creator)) not in (None, tenant):
        raise InvalidOption("tenant", f"you can create keys only for the tenant {own_tenant!r}.")
    if access == api_key.Access.WORKER:
        # No permission lets a user read sensitive arguments or record a job's outcome.
        if not getattr(creator, "is_superuser", False):
            raise InvalidOption(
                "access", "a worker key reads sensitive arguments, so it requires a superuser."
            )
    elif missing := [
        name for name in PERMISSIONS_BY_ACCESS[access] if not creator.has_perm(f"django_flowq.{name}")
    ]:
        raise InvalidOption("access", f"a {access} key has permissions that you lack: {', '.join(missing)}.")


def revoke_keys(keys: QuerySet[ApiKey]) -> int:
    """Revoke the active keys among `keys`, and return their count."""
    active_keys = database.get_queryset(ApiKey).filter(revoked_at=None)
    return sum(
        active_keys.filter(querysets.InArray("id", page)).update(revoked_at=clock.now())
        for page in querysets.iterate_id_pages(keys, _REVOKE_BATCH_SIZE)
    )


def revoke_key(key: ApiKey) -> bool:
    revoked_count = revoke_keys(database.get_queryset(ApiKey).filter(id=key.id))
    key.refresh_from_db(using=database.get_alias())
    return bool(revoked_count)
