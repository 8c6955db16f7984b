"""Finds the settings, task options and schedules of a Celery project that flowq cannot honour."""

from collections.abc import Iterator
from typing import Any

from django.conf import settings

from django_flowq.integrations.celery import get_app, is_enabled, is_flowq_url
lazy from django_flowq.integrations.celery.beat import declare_schedules
lazy from django_flowq.integrations.celery.tasks import register_tasks
lazy from django_flowq.integrations.celery.worker import SUPPORTED_POOLS

_SUPPORTED_SCHEDULERS = (
    "celery.beat.PersistentScheduler",
    "celery.beat.Scheduler",
    "django_celery_beat.schedulers.DatabaseScheduler",
    "django",
)
_DEFAULT_STRATEGY = "celery.worker.strategy:default"


def find_problems() -> Iterator[tuple[str, str]]:
    """Yield the id and the message of each system check error."""
    app = get_app()
    if not is_enabled():
        if is_flowq_url(getattr(settings, "CELERY_BROKER_URL", None)):
            yield (
                "flowq.E030",
                (
                    "CELERY_BROKER_URL is flowq://, but no Celery app with that broker is loaded. Import it "
                    "in the project's __init__.py, and unset the environment variable CELERY_BROKER_URL."
                ),
            )
        elif is_flowq_url(app.conf.result_backend):
            yield "flowq.E030", "Celery's result_backend is flowq://, so its broker_url must be flowq:// too."
        return
    for name, error in register_tasks().items():
        yield "flowq.E032", f"The Celery task {name!r}: {error}"
    for problem in _find_setting_problems(app):
        yield "flowq.E031", f"Celery's {problem}"
    for name, task in app.tasks.items():
        if task.Strategy != _DEFAULT_STRATEGY:
            yield "flowq.E032", f"The Celery task {name!r}: Strategy: only Celery's default is supported."
        if task.retry_on_worker_lost:
            yield "flowq.E032", f"The Celery task {name!r}: retry_on_worker_lost: use acks_late instead."
    for name, schedule_error in declare_schedules().items():
        yield "flowq.E033", f"The beat_schedule entry {name!r} cannot be scheduled. {schedule_error}"


def _find_setting_problems(app: Any) -> Iterator[str]:
    conf = app.conf
    if conf.worker_pool not in SUPPORTED_POOLS:
        yield f"worker_pool: expected 'prefork', 'solo' or 'threads', got {conf.worker_pool!r}."
    if conf.task_protocol != 2:
        yield f"task_protocol: expected 2, got {conf.task_protocol!r}."
    if str(conf.beat_scheduler).replace(":", ".") not in _SUPPORTED_SCHEDULERS:
        yield f"beat_scheduler: {conf.beat_scheduler!r} never runs. Use beat_schedule or django-celery-beat."
    for name in ("worker_send_task_events", "task_send_sent_event"):
        if conf[name]:
            yield f"{name}: flowq:// carries no events, because the admin replaces Flower. Remove it."
    for name, queue in app.amqp.queues.items():
        if queue.exchange is not None and queue.exchange.type == "fanout":
            yield f"task_queues: {name!r} is a broadcast queue, and a job runs on one worker."
    for step in app.steps["consumer"]:
        yield f"steps['consumer']: {step!r} needs Celery's own consumer."
    for step in app.steps["worker"]:
        if step.requires:
            yield f"steps['worker']: {step!r} requires components of Celery's own worker."
