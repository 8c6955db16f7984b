"""Authenticates and authorizes API requests, for the viewsets and the WebSocket consumer.

There is no anonymous mode, and the project's DRF permission classes do not apply.
"""

from enum import Enum
from typing import Any
from urllib.parse import urlsplit

from django.apps import apps
from django.conf import settings
from django.contrib.auth import get_permission_codename
from django.core.exceptions import PermissionDenied
from django.db.models import QuerySet
from django.utils.http import is_same_domain
from rest_framework.request import Request

from django_flowq import conf, tenancy
from django_flowq.api.callers import Caller
from django_flowq.api.errors import ApiError
from django_flowq.db import database, query_cache
from django_flowq.events import watch
from django_flowq.models import ApiKey, api_key
from django_flowq.models.api_key import Access

# Authorization schemes that a browser sends automatically, as it does cookies.
_AMBIENT_AUTH_SCHEMES = ("", "basic", "digest", "negotiate", "ntlm")


class AccessLevel(Enum):
    """A route's access requirement, where it is not a model permission such as "view_job"."""

    PUBLIC = "nothing"
    READER = "any credential but a worker's key"
    READER_KEY = "a key that is not a worker's"
    WORKER_KEY = "a worker's key"


def authenticate(
    request: Request,
    requirement: AccessLevel | str,
    watch_kind: str | None = None,
    *,
    is_socket: bool = False,
) -> Caller:
    """Return the authorized caller, or raise ApiError. A watch token of `watch_kind` is also accepted."""
    if watch_kind and (token := request.query_params.get("token")) is not None:
        return _authenticate_watch_token(token, watch_kind)
    scheme, _, token = request.META.get("HTTP_AUTHORIZATION", "").strip().partition(" ")
    if scheme.lower() == "bearer" and (token := token.strip()).startswith(api_key.TOKEN_PREFIX):
        return _authenticate_key(token, requirement)
    # WebSockets and forms have no CORS preflight, and among DRF's authenticators only the session checks
    # CSRF.
    may_be_forged = is_socket or (
        request.method not in ("GET", "HEAD") and scheme.lower() in _AMBIENT_AUTH_SCHEMES
    )
    if may_be_forged and not _is_trusted_origin(request):
        raise ApiError(403, "Origin: it is neither this host nor in CSRF_TRUSTED_ORIGINS.")
    # The project's own DRF authentication. It needs django.contrib.auth for its anonymous user.
    user = request.user if apps.is_installed("django.contrib.auth") else None
    if not (user and user.is_authenticated and user.is_active):
        raise ApiError(
            401,
            "Authorization: send 'Bearer KEY' with a key from 'manage.py flowq createkey', or log in.",
        )
    return _authorize_user(user, requirement)


def _requires_write_access(requirement: AccessLevel | str) -> bool:
    return isinstance(requirement, str) and not requirement.startswith("view_")


def has_permission(user: Any, codename: str) -> bool:
    """Return whether `user` has the permission. A user model without `has_perm` has none."""
    return hasattr(user, "has_perm") and bool(user.has_perm(f"django_flowq.{codename}"))


def has_write_permission(user: Any) -> bool:
    codenames = (
        codename
        for model in apps.get_app_config("django_flowq").get_models()
        for codename in (
            *(get_permission_codename(action, model._meta) for action in model._meta.default_permissions),
            *dict(model._meta.permissions),
        )
    )
    return any(has_permission(user, codename) for codename in codenames if _requires_write_access(codename))


def _authenticate_watch_token(token: str, kind: str) -> Caller:
    if (grant := watch.read_token(token.strip())) is None:
        raise ApiError(401, "token: it is not a watch token, or it has expired.")
    if grant.kind != kind:
        raise ApiError(404, f"token: it is for a {grant.kind}, not a {kind}.")
    return Caller("", grant=grant)


def _build_active_key_query() -> QuerySet[ApiKey, Any]:
    keys = ApiKey.objects.filter(digest=query_cache.Param("digest"), revoked_at=None)
    return keys.values_list("id", "name", "tenant", "access")


def _authenticate_key(token: str, requirement: AccessLevel | str) -> Caller:
    # Never cached, so that revocation takes effect immediately.
    key_rows = database.fetch_all(
        query_cache.compile_queryset(_build_active_key_query), {"digest": api_key.hash_token(token)}
    )
    if not key_rows:
        raise ApiError(401, "Authorization: this key is unknown, or was revoked.")
    key = ApiKey.from_db(database.get_alias(), ["id", "name", "tenant", "access"], key_rows[0])
    if requirement is AccessLevel.WORKER_KEY and key.access != Access.WORKER:
        raise ApiError(403, "Authorization: this route takes a key made with --access worker.")
    if requirement is not AccessLevel.WORKER_KEY and key.access == Access.WORKER:
        raise ApiError(403, "Authorization: a worker's key can only lease jobs and report on them.")
    if _requires_write_access(requirement) and key.access != Access.READ_WRITE:
        raise ApiError(403, "Authorization: this key is read-only.")
    return Caller(key.tenant, key=key)


def _is_trusted_origin(request: Request) -> bool:
    """Check the Origin header. Browsers attach cookies to cross-site forms and sockets, but always set it."""
    if (origin := request.headers.get("Origin")) is None:
        return True
    try:
        scheme, host = urlsplit(origin)[:2]
    except ValueError:
        return False
    if any(
        scheme == trusted.scheme and is_same_domain(host, trusted.netloc.removeprefix("*"))
        for trusted in map(urlsplit, settings.CSRF_TRUSTED_ORIGINS)
    ):
        return True
    return host == request.get_host() and (scheme == "https" or not request.is_secure())


def _authorize_user(user: Any, requirement: AccessLevel | str) -> Caller:
    if requirement in (AccessLevel.READER_KEY, AccessLevel.WORKER_KEY):
        raise ApiError(403, f"Authorization: this route takes {AccessLevel(requirement).value}, not a login.")
    if conf.get_settings().tenant_for_user is None and not getattr(user, "is_staff", False):
        raise ApiError(403, "Only staff users have access, because FLOWQ['TENANT_FOR_USER'] is not set.")
    try:
        tenant = tenancy.get_user_tenant(user)
    except PermissionDenied as error:
        raise ApiError(403, str(error)) from None
    if isinstance(requirement, str) and not has_permission(user, requirement):
        raise ApiError(403, f"This user lacks the permission django_flowq.{requirement}.")
    return Caller(tenant, user=user)
