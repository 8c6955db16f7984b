"""Checks of the settings and the database, for `Worker.start` and the system checks."""

import os
import sys
from contextlib import suppress
from typing import Any

from django.conf import ENVIRONMENT_VARIABLE
from django.core.exceptions import ImproperlyConfigured
from django.db import OperationalError, connections

from django_flowq.db import database, sessions
from django_flowq.models import Job
from django_flowq.worker.options import Options
from django_flowq.worker.process import bootstrap

# The thread that runs async handlers' queries. The worker's own threads connect outside the pool.
_EXTRA_CONNECTION_COUNT = 1


def check_environment(options: Options) -> None:
    """Raise ImproperlyConfigured if a worker with `options` cannot run in this process."""
    if bootstrap.is_importing_main:
        raise ImproperlyConfigured(
            "Each worker process imports the main module, which starts another Worker. "
            'Start it under `if __name__ == "__main__":`.'
        )
    _check_gevent()
    connection: Any = database.get_connection()
    if ENVIRONMENT_VARIABLE not in os.environ:
        raise ImproperlyConfigured(
            f"Set {ENVIRONMENT_VARIABLE}: the worker's processes load their settings from it."
        )
    if database.get_backend().is_in_memory(connection):
        raise ImproperlyConfigured(
            "A worker's processes cannot share an in-memory SQLite database. "
            "In tests, use django_flowq.testing.drain(), or a TransactionTestCase."
        )
    if not connection.settings_dict["AUTOCOMMIT"]:
        raise ImproperlyConfigured(
            f"A worker needs AUTOCOMMIT on DATABASES[{connection.alias!r}]: without it, nothing would "
            "commit a handler's writes. Turn it on in the worker's settings, and use @task(atomic=True)."
        )
    for problem in get_pool_problems(options.concurrency):
        raise ImproperlyConfigured(problem)
    # An outage is no reason to refuse: the worker waits for the database.
    with suppress(OperationalError):
        if Job._meta.db_table not in connection.introspection.table_names():
            raise ImproperlyConfigured("django_flowq's tables do not exist yet. Run: manage.py migrate")


def _check_gevent() -> None:
    monkey = sys.modules.get("gevent.monkey")
    if patched := [name for name in ("threading", "subprocess") if monkey and monkey.is_module_patched(name)]:
        raise ImproperlyConfigured(
            f"gevent has monkey-patched {' and '.join(patched)}, which the worker needs unpatched. "
            "Move gevent.monkey.patch_all() from manage.py or the settings to wsgi.py, or skip it when "
            "sys.argv names runworker. If a library calls it, import that library with `lazy import`."
        )


def get_pool_problems(concurrency: int) -> list[str]:
    """Return a message for each database whose connection pool is too small for `concurrency` threads."""
    required_size = concurrency + _EXTRA_CONNECTION_COUNT
    return [
        f"The connection pool of {alias!r} holds {size}, and a worker with {concurrency} threads "
        f"needs {required_size}. Raise the pool's max_size, or lower --concurrency."
        for alias in connections
        if (size := sessions.get_pool_size(connections[alias])) is not None and size < required_size
    ]
