"""Runs a Celery project on flowq: kombu's `flowq://` transport, Celery's result backend, and the worker.

`apps` calls `install` in a project that has imported Celery or names the transport in its settings. The
other modules are imported only once the project's Celery app turns out to use `flowq://`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from celery import current_app
from celery.app.backends import BACKEND_ALIASES
from django.core.checks import CheckMessage, Error, register
from kombu.transport import TRANSPORT_ALIASES

from django_flowq.tasks import extensions

if TYPE_CHECKING:
    from django_flowq.worker.options import Options

lazy from django_flowq.integrations.celery.beat import declare_schedules
lazy from django_flowq.integrations.celery.checks import find_problems
lazy from django_flowq.integrations.celery.periodic_tasks import publish_due_rows
lazy from django_flowq.integrations.celery.tasks import register_tasks
lazy from django_flowq.integrations.celery.worker import apply_pool_settings, start_process, stop_process

SCHEME = "flowq"


def get_app() -> Any:
    """Return the Celery app that the project has loaded."""
    return current_app._get_current_object()


def is_flowq_url(url: object) -> bool:
    return isinstance(url, str) and url.partition("://")[0] == SCHEME


def is_enabled() -> bool:
    return is_flowq_url(get_app().conf.broker_write_url)


class CeleryExtension(extensions.Extension):
    def load(self) -> None:
        if is_enabled():
            # Registers the tasks that join chords and report interruptions.
            import_module(f"{__name__}.outcomes")
            register_tasks()
            declare_schedules()

    def configure_worker(self, options: dict[str, Any]) -> None:
        if is_enabled():
            apply_pool_settings(options)

    def start_process(self, options: Options) -> None:
        if is_enabled():
            start_process(options)

    def stop_process(self) -> None:
        if is_enabled():
            stop_process()

    def maintain(self) -> bool:
        return is_enabled() and publish_due_rows()


def check_celery(**_: Any) -> list[CheckMessage]:
    return [Error(problem, id=check_id) for check_id, problem in find_problems()]


def install() -> None:
    """Register the URL scheme. It does not read the app's configuration, which may import tasks."""
    if SCHEME not in TRANSPORT_ALIASES:
        TRANSPORT_ALIASES[SCHEME] = f"{__name__}.transport:Transport"
        BACKEND_ALIASES[SCHEME] = f"{__name__}.backend:Backend"
        extensions.installed.append(CeleryExtension())
        register(check_celery, "flowq")
