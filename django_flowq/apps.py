"""Start-up. Django calls `FlowqConfig.ready`, the only place that wires job owners and integrations."""

import sys
import threading
from functools import cache
from importlib import import_module
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.db.backends.signals import connection_created
from django.utils.module_loading import autodiscover_modules

_sentry_lock = threading.Lock()


class FlowqConfig(AppConfig):
    name = "django_flowq"
    verbose_name = "Flowq"
    default_auto_field = "django.db.models.BigAutoField"

    def ready(self) -> None:
        # Not `lazy` imports: Django reads every attribute of this module before the models load.
        from django_flowq import logs
        from django_flowq.db import backends, database
        from django_flowq.durable.hooks import Hooks
        from django_flowq.integrations import cachalot, channel_layer, crontab
        from django_flowq.jobs import durable_hooks, owners
        from django_flowq.workflows.job_owner import WorkflowJobOwner

        import_module("django_flowq.checks")
        owners.register_owner(WorkflowJobOwner())
        durable_hooks.register_hooks(Hooks())
        # The system checks report an unsupported database.
        if backend := backends.find_backend(connection := database.get_connection()):
            backend.apply_default_options(connection)
        cachalot.exclude_tables()
        crontab.register()
        logs.connect_receivers()
        channel_layer.subscribe()
        # Before and after, because a tasks module may publish a message, or be the first to import Celery.
        _detect_celery()
        autodiscover_modules("tasks")
        _detect_celery()
        _detect_sentry()
        # For a project that initialises Sentry later, as in wsgi.py.
        connection_created.connect(_detect_sentry)


def _detect_celery() -> None:
    if "celery" in sys.modules or str(getattr(settings, "CELERY_BROKER_URL", "")).startswith("flowq://"):
        from django_flowq.integrations import celery

        celery.install()


def _detect_sentry(**_: Any) -> None:
    if "sentry_sdk" in sys.modules:
        with _sentry_lock:
            _install_sentry()


@cache
def _install_sentry() -> None:
    from django_flowq.integrations import sentry

    sentry.install()
