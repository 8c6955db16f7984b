"""Subprocesses that use the test database."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from django.conf import settings
from django.db import connections

from tests.support.waiting import wait_until

ROOT = Path(__file__).parent.parent.parent


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def build_environment(flowq=None, **overrides):
    """Return the environment of a process with this test's database and settings, plus `flowq` in FLOWQ."""
    shared_settings = {
        "DATABASES": {alias: connections[alias].settings_dict for alias in connections},
        "FLOWQ": {**settings.FLOWQ, **(flowq or {})},
        "USE_TZ": settings.USE_TZ,
        "TIME_ZONE": settings.TIME_ZONE,
    }
    return {
        **os.environ,
        "DJANGO_SETTINGS_MODULE": "tests.settings",
        "FLOWQ_TEST_SETTINGS": json.dumps(shared_settings | overrides),
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
        # Compiling Django again would take seconds in every process.
        "PYTHONDONTWRITEBYTECODE": "",
    }


def get_headless_apps():
    """Return settings without the admin, so a worker starts 20% faster. The demo's test covers the admin."""
    web_apps = {f"django.contrib.{name}" for name in ("admin", "sessions", "messages", "staticfiles")}
    return {"INSTALLED_APPS": [app for app in settings.INSTALLED_APPS if app not in web_apps]}


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def freeze_process(pid):
    """Send SIGSTOP and wait for it: the threads keep running until one is scheduled and receives it."""
    with suppress(psutil.NoSuchProcess):
        (process := psutil.Process(pid)).suspend()
        wait_until(lambda: process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_ZOMBIE), interval=0.001)


class Program:
    """`python ARGS` in a process group of its own, with its output in a file."""

    def __init__(self, args, log, env):
        self.log = log
        with log.open("wb") as log_file:
            self.process = subprocess.Popen(
                [sys.executable, *map(str, args)],
                env=env,
                cwd=ROOT,
                stdout=log_file,
                stderr=log_file,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, text, timeout=60):
        wait_until(lambda: text in self.output or self.process.poll() is not None, timeout)
        assert text in self.output, self.output
        return self

    def get_worker_processes(self):
        """Return a supervisor's worker processes. Each is the oldest child of a guardian."""
        worker_processes = []
        for guardian in psutil.Process(self.process.pid).children():
            with suppress(psutil.Error):
                if "fork_worker" in " ".join(guardian.cmdline()):
                    worker_processes += sorted(guardian.children(), key=psutil.Process.create_time)[:1]
        return worker_processes

    def send_signal(self, signal_number):
        self.process.send_signal(signal_number)

    def signal_process_group(self, signal_number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)

    def freeze(self):
        self.signal_process_group(signal.SIGSTOP)
        for pid in (self.process.pid, *(child.pid for child in self.get_worker_processes())):
            freeze_process(pid)

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def stop(self):
        self.send_signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.signal_process_group(signal.SIGKILL)
        self.process.wait()
