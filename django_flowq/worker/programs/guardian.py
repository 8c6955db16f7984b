"""On Linux, the small process between the supervisor and a worker process. `launcher` starts it.

It is a child subreaper, so every program that a handler starts remains its descendant, even one that
detaches. It reaps those that exit. If the worker process does not end cleanly, or the supervisor dies, it
kills them all, and only then exits with the worker process's status.
"""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn
lazy import resource

lazy from django_flowq.worker import os_utils

IS_SUPPORTED = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_KILL_SIGNAL_OFFSET = 1
_CLEAN_EXIT_SIGNAL_OFFSET = 2


def fork_worker() -> None:
    """Return in a new child, which becomes the worker process. The calling process stays as its guardian."""
    if not IS_SUPPORTED:
        return
    prctl, guardian_pid = ctypes.CDLL(None).prctl, os.getpid()
    # Signals to the whole process group are for the worker process to handle.
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    # An inherited SIG_IGN would discard the exit status of every child.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # If the supervisor is dead already, the worker process finds its pipe closed and exits.
    prctl(_PR_SET_PDEATHSIG, signal.SIGRTMIN + _KILL_SIGNAL_OFFSET)
    prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if worker_pid := os.fork():
        _guard_worker(worker_pid)
    prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != guardian_pid:
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def request_kill(guardian_pid: int) -> None:
    """In the supervisor, ask the guardian to kill the worker process and all of its programs."""
    with suppress(ProcessLookupError):
        os.kill(guardian_pid, signal.SIGRTMIN + _KILL_SIGNAL_OFFSET)
        os.kill(guardian_pid, signal.SIGCONT)


def report_clean_exit() -> None:
    """In the worker process, report that all runs ended, so the programs of completed jobs are not killed."""
    if IS_SUPPORTED:
        os.kill(os.getppid(), signal.SIGRTMIN + _CLEAN_EXIT_SIGNAL_OFFSET)


def _guard_worker(worker_pid: int) -> NoReturn:
    exit_code = _wait_for_worker(worker_pid)
    if signal.SIGRTMIN + _CLEAN_EXIT_SIGNAL_OFFSET not in signal.sigpending():
        with suppress(ChildProcessError):
            # Raises if there is no child, which saves importing psutil.
            os.waitpid(-1, os.WNOHANG)
            # A program can fork between the listing and the kill.
            while os_utils.kill_descendants(os.getpid()):
                signal.sigtimedwait({signal.SIGCHLD}, 0.05)
            os_utils.reap_children()
    if exit_code < 0:
        # The core dump, if any, is the worker process's.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with suppress(OSError):
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-exit_code})
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code if exit_code >= 0 else 128 - exit_code)


def _wait_for_worker(worker_pid: int) -> int:
    """Reap children until the worker process is one of them, and return its exit code."""
    while True:
        pid, status = os.waitpid(-1, os.WNOHANG)
        if pid == worker_pid:
            return os.waitstatus_to_exitcode(status)
        awaited_signals = {signal.SIGCHLD, signal.SIGRTMIN + _KILL_SIGNAL_OFFSET}
        if not pid and signal.sigwait(awaited_signals) != signal.SIGCHLD:
            os.kill(worker_pid, signal.SIGKILL)
