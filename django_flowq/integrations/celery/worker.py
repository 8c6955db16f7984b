"""Makes `runworker` stand in for `celery worker`: its pool settings, logging, bootsteps and signals."""

import logging
import os
import socket
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from celery import _state, signals
from celery.app import trace
from celery.fixups.django import DjangoFixup
from celery.utils.nodenames import nodename

from django_flowq import signals as flowq_signals
from django_flowq.exceptions import InvalidOption
from django_flowq.integrations.celery import get_app
from django_flowq.models.worker_process import is_queue_served
from django_flowq.tasks.arguments import OutdatedHandler
from django_flowq.worker.options import Options

_THREAD_POOLS = ("threads", "celery.concurrency.thread:TaskPool")
_SOLO_POOLS = ("solo", "celery.concurrency.solo:TaskPool")
SUPPORTED_POOLS = (
    "prefork",
    "processes",
    "celery.concurrency.prefork:TaskPool",
    *_SOLO_POOLS,
    *_THREAD_POOLS,
)
_THREADS_PROBLEM = (
    "Celery's tasks run one at a time in a process. Use --processes, or set worker_pool = 'threads' if they "
    "are thread-safe, or leave their queues to another worker."
)


@dataclass(eq=False)
class Controller:
    """The `sender` of Celery's worker signals, and the parent of its bootsteps."""

    app: Any
    hostname: str
    pool_cls: str
    steps: list[Any] = field(default_factory=list)
    # None outside a worker process.
    options: Options | None = None


@cache
def get_controller() -> Controller:
    return Controller(get_app(), get_node_name(), get_app().conf.worker_pool)


@cache
def get_node_name(host: str | None = None) -> str:
    return str(nodename("celery", host or socket.gethostname()))


def is_worker_process() -> bool:
    return get_controller().options is not None


def apply_pool_settings(options: dict[str, Any]) -> None:
    """Give a worker that serves Celery's queues the defaults of `celery worker`."""
    app = get_app()
    flowq_signals.worker_started.connect(_send_ready)
    flowq_signals.worker_stopped.connect(_send_shutdown)
    concurrency = app.conf.worker_concurrency or os.process_cpu_count() or 1
    selection = options.get("queues", ()), options.get("exclude_queues", ())
    if app.conf.worker_pool in _THREAD_POOLS:
        options.setdefault("concurrency", concurrency)
    elif options.setdefault("concurrency", 1) == 1:
        options.setdefault("processes", 1 if app.conf.worker_pool in _SOLO_POOLS else min(concurrency, 256))
    elif any(is_queue_served(name, *selection) for name in app.amqp.queues):
        raise InvalidOption("concurrency", _THREADS_PROBLEM)
    options.setdefault("max_jobs", app.conf.worker_max_tasks_per_child)
    if kilobytes := app.conf.worker_max_memory_per_child:
        options.setdefault("max_memory", max(1, kilobytes // 1024))


def check_pool() -> None:
    """Leave a job to another worker if it reached a thread pool through an undeclared queue."""
    controller = get_controller()
    if controller.options and controller.options.concurrency > 1 and controller.pool_cls not in _THREAD_POOLS:
        raise OutdatedHandler(_THREADS_PROBLEM)


def start_process(options: Options) -> None:
    """Initialize this process as Celery initializes its main process and then a child that it forks."""
    controller, app = get_controller(), get_app()
    controller.options = options
    # As in Celery's pool, `AsyncResult.get` inside a task raises rather than risk a deadlock.
    _state._set_task_join_will_block(True)
    signals.celeryd_init.send(sender=controller.hostname, instance=controller, conf=app.conf, options={})
    app.loader.on_worker_init()
    trace.setup_worker_optimizations(app, controller.hostname)
    signals.worker_init.send(sender=controller)
    _disconnect_django_fixup(app)
    app.log.setup(loglevel=logging.INFO if options.verbose else logging.WARNING)
    for step in [step_class(controller) for step_class in app.steps["worker"]]:
        step.include(controller)
    signals.celeryd_after_setup.send(sender=controller.hostname, instance=controller, conf=app.conf)
    for step in controller.steps:
        step.start(controller)
    app.loader.init_worker_process()
    signals.worker_process_init.send(sender=None)


def stop_process() -> None:
    controller = get_controller()
    for step in reversed(controller.steps):
        step.stop(controller)
    signals.worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=0)


def _disconnect_django_fixup(app: Any) -> None:
    """The fixup closes every connection around each task. flowq's worker resets only those that were used."""
    for fixup in app._fixups:
        if isinstance(fixup, DjangoFixup):
            signals.task_prerun.disconnect(fixup.worker_fixup.on_task_prerun)
            signals.task_postrun.disconnect(fixup.worker_fixup.on_task_postrun)
            signals.worker_process_init.disconnect(fixup.worker_fixup.on_worker_process_init)


def _send_ready(**_: Any) -> None:
    signals.worker_ready.send(sender=get_controller())


def _send_shutdown(**_: Any) -> None:
    signals.worker_shutting_down.send(sender=get_node_name(), sig="SIGTERM", how="Warm", exitcode=0)
    signals.worker_shutdown.send(sender=get_controller())
