"""Tracks the programs that each run has started, and terminates them when that run is interrupted.

`spawn_hooks` records them, and the worker process calls `begin_stop` and `report_after_programs`.
"""

import os
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial

lazy import psutil

from django_flowq import conf
from django_flowq.db.records import ClaimedJob
from django_flowq.worker import os_utils
from django_flowq.worker.programs import guardian

# It identifies a program whose parent has exited, such as that of `os.system("program &")`.
RUN_VARIABLE = "FLOWQ_RUN"
_POLL_INTERVAL_SECONDS = 0.01
_MIN_PRUNE_SIZE = 64


class _RunPrograms:
    def __init__(self, run: ClaimedJob) -> None:
        self.handler_ended = threading.Event()
        self._marker = get_marker(run)
        # Each process, and whether it is a child that no object such as a Popen will reap.
        self._needs_reaping: dict[psutil.Process, bool] = {}
        self._terminated: set[psutil.Process] = set()
        self._prune_size = _MIN_PRUNE_SIZE

    def add_process(self, process: psutil.Process, needs_reaping: bool) -> None:
        self._needs_reaping[process] = needs_reaping
        if len(self._needs_reaping) >= self._prune_size:
            for known_process in list(self._needs_reaping):
                if not known_process.is_running():
                    self._needs_reaping.pop(known_process, None)
            self._prune_size = max(_MIN_PRUNE_SIZE, 2 * len(self._needs_reaping))

    def find_processes(self) -> set[psutil.Process]:
        """Return the run's live processes, and record them, because a parent may exit before its children."""
        marked = (process for process in _list_candidates() if _read_marker(process) == self._marker)
        processes = _add_descendants({*self._needs_reaping.copy(), *marked})
        for process in processes:
            self._needs_reaping.setdefault(process, False)
        return processes

    def end_unless_handler_ends(self, processes: set[psutil.Process]) -> None:
        """The handler may end them itself first. If it is blocked on one of them, this unblocks it."""
        if not self.handler_ended.wait(_get_step_timeout()):
            self._end_processes(_add_descendants(processes))

    def end_all_processes(self) -> None:
        self._end_processes(self.find_processes())
        # A program can fork between the listing and the kill.
        deadline = time.monotonic() + _get_step_timeout()
        while os_utils.send_signal(self.find_processes(), force=True) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        for process, needs_reaping in self._needs_reaping.copy().items():
            if needs_reaping and process.is_running():
                with suppress(psutil.Error):
                    process.wait(0)

    def _end_processes(self, processes: set[psutil.Process]) -> None:
        unsignalled = processes - self._terminated
        self._terminated |= unsignalled
        os_utils.send_signal(unsignalled, force=False)
        deadline = time.monotonic() + _get_step_timeout()
        while any(map(os_utils.is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(_POLL_INTERVAL_SECONDS)
        os_utils.send_signal(_add_descendants(processes), force=True)


_programs_by_run: dict[ClaimedJob, _RunPrograms] = {}


def get_marker(run: ClaimedJob) -> str:
    """Return the value of RUN_VARIABLE in the environment of the run's programs."""
    return f"{run.id}:{run.runs}"


def record_process(run: ClaimedJob, pid: int, *, needs_reaping: bool) -> None:
    with suppress(psutil.Error):
        _programs_by_run.setdefault(run, _RunPrograms(run)).add_process(psutil.Process(pid), needs_reaping)
    if run.ended_ns:
        # Started by a thread that has outlived its run.
        _programs_by_run.pop(run, None)


def begin_stop(run: ClaimedJob) -> None:
    """Call it before the handler is interrupted, whose cleanup may kill a parent and orphan its children."""
    if programs := _programs_by_run.get(run):
        os_utils.start_critical_thread(
            "programs", partial(programs.end_unless_handler_ends, programs.find_processes())
        )


def report_after_programs(report: Callable[[ClaimedJob], None], run: ClaimedJob) -> None:
    """Call `report(run)`. For a stopped run, first end its programs, so that no retry starts beside them."""
    if not (programs := _programs_by_run.pop(run, None)) or not run.interruption:
        report(run)
        return

    def end_and_report() -> None:
        programs.end_all_processes()
        report(run)

    programs.handler_ended.set()
    os_utils.start_critical_thread("programs", end_and_report)


def _get_step_timeout() -> float:
    """Return the delay before SIGTERM, and again before SIGKILL. The last third is left to the handler."""
    return conf.get_settings().cleanup_time / 3


def _list_candidates() -> list[psutil.Process]:
    """Return the processes that may be the run's orphans: the guardian's descendants, or without one, all."""
    if guardian.IS_SUPPORTED:
        return os_utils.list_descendants(psutil.Process(os.getppid()))
    return list(psutil.process_iter())


def _read_marker(process: psutil.Process) -> str | None:
    with suppress(psutil.Error, OSError):
        return process.environ().get(RUN_VARIABLE)
    return None


def _add_descendants(processes: Collection[psutil.Process]) -> set[psutil.Process]:
    found: set[psutil.Process] = set()
    for process in filter(os_utils.is_alive, processes):
        if process not in found:
            found.update([process, *os_utils.list_descendants(process)])
    return found
