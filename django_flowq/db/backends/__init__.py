"""One package for each SQL dialect, named after Django's `connection.vendor`.

Each package has a `backend` module whose `backend` attribute implements `base.Backend`. Other code obtains
it from `database.get_backend()`, or from this module for another alias, and never imports the package.
"""

from functools import cache
from importlib import import_module
from pkgutil import iter_modules
from typing import TYPE_CHECKING, Any

from django_flowq.db.backends.base_sessions import SessionBackend

if TYPE_CHECKING:
    from django_flowq.db.backends.base import Backend

_DEFAULT_SESSION_BACKEND = SessionBackend()


@cache
def load_backends() -> dict[str, Backend]:
    """Return the backend of every supported dialect, by vendor."""
    vendors = [module.name for module in iter_modules(__path__) if module.ispkg]
    return {vendor: import_module(f"{__name__}.{vendor}.backend").backend for vendor in vendors}


def find_backend(connection: Any) -> Backend | None:
    """Return the backend for any alias of the project, or None if its dialect is not supported."""
    return load_backends().get(connection.vendor)


def get_session_backend(connection: Any) -> SessionBackend:
    """Return the session methods for any alias of the project. An unsupported dialect gets the defaults."""
    backend = find_backend(connection)
    return backend.sessions if backend else _DEFAULT_SESSION_BACKEND
