"""Process and thread utilities for the supervisor, worker processes and the guardian, without Django."""

import logging
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
lazy import resource

lazy import psutil

logger = logging.getLogger("django_flowq")


def format_process_name(pid: int) -> str:
    """Return the `host:pid` name under which a worker process appears in attempts and logs."""
    return f"{socket.gethostname()}:{pid}"


def get_peak_megabytes() -> float:
    """Return this process's peak RSS in MB.

    On Linux a process that was started by exec inherits its parent's value. A worker process does not,
    because its guardian forks it.
    """
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 2**20
    bytes_per_unit = 1 if sys.platform == "darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 2**20


def is_suspended(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def is_alive(process: psutil.Process) -> bool:
    """False for a zombie, and for a process whose pid has been reused."""
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def send_signal(processes: Iterable[psutil.Process], *, force: bool) -> int:
    """Send SIGKILL if `force`, else SIGTERM. Returns how many were alive and could be signalled."""
    signalled_count = 0
    for process in filter(is_alive, processes):
        with suppress(psutil.Error):
            process.kill() if force else process.send_signal(signal.SIGTERM)
            signalled_count += 1
    return signalled_count


def list_descendants(process: psutil.Process) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return process.children(recursive=True)
    return []


def kill_descendants(pid: int) -> int:
    """Send SIGKILL to every descendant of `pid`, and return their number."""
    with suppress(psutil.Error):
        return send_signal(list_descendants(psutil.Process(pid)), force=True)
    return 0


def suspend_process(pid: int) -> None:
    with suppress(psutil.Error):
        psutil.Process(pid).suspend()


def reap_children(excluded_pids: Container[int] = ()) -> None:
    """Collect the children that have exited, stopping at one whose status other code waits for."""
    with suppress(ChildProcessError):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited.si_pid in excluded_pids:
                return
            os.waitpid(exited.si_pid, 0)


def start_critical_thread(name: str, target: Callable[[], None]) -> None:
    """Start a thread whose failure ends the process, which would otherwise hold its jobs indefinitely."""
    threading.Thread(target=call_or_exit, args=(name, target), name=f"flowq-{name}", daemon=True).start()


def call_or_exit(name: str, target: Callable[[], None]) -> None:
    try:
        target()
    except BaseException:
        # The supervisor recovers the jobs and starts a new process.
        logger.exception("The worker's %s failed.", name)
        os._exit(1)
