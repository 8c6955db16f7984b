"""Options, signal handling and autoreload of the worker command, for `runworker` and `flowq worker`."""

import os
import signal
import sys
import threading
import time
from argparse import ArgumentParser
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError
from django.db import connections
from django.utils import autoreload

from django_flowq import logs
from django_flowq.db import database
from django_flowq.exceptions import FlowqError
from django_flowq.integrations import health
from django_flowq.tasks import registry
from django_flowq.worker import os_utils
from django_flowq.worker.launcher import STOP_SIGNALS
from django_flowq.worker.options import Options, WorkerOptions
from django_flowq.worker.supervisor.worker import Worker

_MAX_BANNER_TASKS = 40


def add_arguments(parser: ArgumentParser) -> None:
    add, defaults = parser.add_argument, Options()
    add("--queues", type=_split_names, action="extend", metavar="A,B", help="Serve only these queues.")
    add(
        "--exclude-queues",
        type=_split_names,
        action="extend",
        metavar="C",
        help="Serve every queue but these.",
    )
    add("--processes", type=int, metavar="N", help=f"Worker processes (default {defaults.processes}).")
    add(
        "--concurrency",
        type=int,
        metavar="N",
        help=f"Threads in each process (default {defaults.concurrency}).",
    )
    add(
        "--async-concurrency",
        type=int,
        metavar="N",
        help=f"Async jobs in each (default {defaults.async_concurrency}).",
    )
    add("--burst", action="store_true", help="Exit when nothing is running or can start now.")
    add(
        "--grace",
        type=float,
        metavar="SECONDS",
        help=f"Time to finish jobs at a stop (default {defaults.grace:g}).",
    )
    add("--max-jobs", type=int, metavar="N", help="Replace a process after it has taken this many jobs.")
    add("--max-memory", type=int, metavar="MB", help="Replace a process once it has used this much memory.")
    add("--reload", action="store_true", help="Restart when the code changes. For development.")
    add("--health-port", type=int, metavar="PORT", help="Serve /health, /ready and /metrics on this port.")
    add("--health-host", default="", metavar="ADDRESS", help="Listen only here (default: every interface).")


def run(command: BaseCommand, options: dict[str, Any]) -> None:
    worker_options: Any = {
        name: options[name] for name in WorkerOptions.__annotations__ if options.get(name) is not None
    }
    for name in ("queues", "exclude_queues"):
        if isinstance(worker_options.get(name), str):
            worker_options[name] = _split_names(worker_options[name])
    if worker_options.get("queues") == []:
        # Probably an unset shell variable, which must not be read as every queue.
        raise CommandError("--queues names no queue. Leave it out to serve every queue.")
    worker_options["verbose"] = options["verbosity"] > 1 or (settings.DEBUG and options["verbosity"] > 0)
    try:
        worker = Worker(**worker_options)
        if options["reload"]:
            _serve_and_reload(command, worker, options)
            return
        with ExitStack() as handlers:
            # call_command() may run on another thread, which cannot install signal handlers.
            for number in STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ():
                handlers.callback(signal.signal, number, signal.signal(number, lambda *_: _stop(worker)))
            _serve(command, worker, options)
    except (FlowqError, ImproperlyConfigured) as error:
        raise CommandError(str(error)) from error


def _stop(worker: Worker) -> None:
    if not worker.has_started:
        # No job is in flight, and startup may be blocked on an unreachable database.
        raise SystemExit(0)
    worker.request_stop()


def _serve(command: BaseCommand, worker: Worker, options: dict[str, Any]) -> None:
    logs.configure_console_logging(successes=worker.options.verbose)
    with ExitStack() as stack:
        if options["health_port"] is not None:
            stack.enter_context(health.serve_health(worker, options["health_port"], options["health_host"]))
        worker.start()
        # The main thread makes no more queries.
        connections.close_all()
        if options["verbosity"] and (worker.options.burst or not worker.is_stopping):
            command.stdout.write(_format_banner(worker.options))
            command.stdout.flush()
        # A signal that the kernel gives to another thread is handled only once this one wakes.
        while not worker.join(0.5):
            if os.getpid() == 1:
                # In a container with no init, every orphan becomes this process's child.
                os_utils.reap_children(worker.get_child_pids())


def _serve_and_reload(command: BaseCommand, worker: Worker, options: dict[str, Any]) -> None:
    def serve() -> None:
        autoreload.raise_last_exception()
        _serve(command, worker, options)

    if os.environ.get(autoreload.DJANGO_AUTORELOAD_ENV) != "true":
        _run_reloader_parent(command)
        return
    try:
        autoreload.run_with_reloader(serve)
    finally:
        # The second request skips the grace period, so that the new code loads immediately.
        worker.request_stop()
        worker.request_stop()
        worker.join()


def _run_reloader_parent(command: BaseCommand) -> None:
    """Restart the child until it exits normally.

    Django's reloader survives import errors only in `runserver`.
    """
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    watcher = autoreload.StatReloader()
    for app in apps.get_app_configs():
        # Watch the directories, to include modules that were created after this process started.
        watcher.watch_dir(Path(app.path), "**/*.py")
    with suppress(KeyboardInterrupt):
        while (exit_code := autoreload.restart_with_reloader()) == 1:
            file_snapshot = dict(watcher.snapshot_files())
            command.stderr.write("The worker could not start. Waiting for a change to the code.")
            while dict(watcher.snapshot_files()) == file_snapshot:
                time.sleep(0.5)
        sys.exit(exit_code)


def _split_names(text: str) -> list[str]:
    return [name for part in text.split(",") if (name := part.strip())]


def _format_banner(options: Options) -> str:
    queues = ", ".join(options.queues) or "every queue"
    if options.exclude_queues:
        queues += f" except {', '.join(options.exclude_queues)}"
    tasks = sorted(name for name, task in registry.tasks.items() if not task.definition.remote)
    if len(tasks) > _MAX_BANNER_TASKS:
        tasks[_MAX_BANNER_TASKS:] = [f"and {len(tasks) - _MAX_BANNER_TASKS} more"]
    return (
        f"flowq worker ready on {database.get_connection().display_name} ({database.get_alias()}), "
        f"serving {queues}\n"
        f"  processes: {options.processes}, each with {options.concurrency} threads "
        f"and {options.async_concurrency} async slots\n"
        f"  tasks: {', '.join(tasks) or 'none found in any tasks.py'}"
    )
