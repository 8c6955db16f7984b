"""The faults. Each one that is not in `liveness` starts a job first, and affects the worker that runs it."""

import os
import signal
import threading
import time
from contextlib import nullcontext, suppress
from itertools import count
from pathlib import Path

from django.db import connection, transaction

from stress import event_log, plan, tasks
from stress.liveness import LivenessFaults
from stress.producers import CONNECTION_ERRORS, reconnect
from tests.support.waiting import wait_until

_MAX_FREEZE_SECONDS = 5 * plan.LEASE
_STALE_WORK_SECONDS = 3.0
_STALE_OUTCOME_MESSAGE = "its outcome here was refused"


class Target:
    """A job that runs until `release` is called."""

    def __init__(self, path):
        self.path = path

    @property
    def starts(self):
        """(pid, time) of each run."""
        lines = self.path.read_text().splitlines() if self.path.exists() else []
        return [(int(pid), float(timestamp)) for pid, timestamp in map(str.split, lines)]

    def release(self):
        Path(f"{self.path}.released").touch()


class Faults:
    def __init__(self, directory, workers, producers, server, random_generator, timeout):
        self._directory, self._workers, self._producers, self._server = directory, workers, producers, server
        self._random_generator, self._timeout = random_generator, timeout
        self._file_counter = count()
        self._frozen = {}
        self._liveness_faults = LivenessFaults(workers, producers, random_generator, timeout)

    def inject(self, name):
        """Inject the fault `name`. Return its target job and its time, or None for a probed fault."""
        if plan.FAULTS[name].is_probed:
            # A frozen worker delays its jobs by design.
            self.wait_for_resumed_workers()
            event_log.write_event("fault", name, time.time())
            self._liveness_faults.inject_fault(name, self._directory / f"barrier-{next(self._file_counter)}")
            return None
        if name in ("freeze", "kill_host", "terminate"):
            # At least one worker must remain to recover the jobs.
            wait_until(lambda: len(self._frozen) < len(self._workers.serving) - 1, 2 * _MAX_FREEZE_SECONDS)
        target, pid, worker = self._start_target()
        injected_at = time.time()
        getattr(self, f"_{name}")(target, pid, worker)
        event_log.write_event("fault", name, injected_at)
        target.release()
        return target, injected_at

    def wait_for_resumed_workers(self):
        wait_until(lambda: not self._frozen, 2 * _MAX_FREEZE_SECONDS)

    def _start_target(self):
        while True:
            target = Target(self._directory / f"target-{next(self._file_counter)}")

            def build_order(number, target=target):
                return {
                    "target": [tasks.target.prepare(plan.build_key(number, "target", 0), str(target.path))]
                }

            if self._producers.place_order(build_order):
                pid, _ = wait_until(
                    lambda target=target: target.starts, self._timeout, "No worker claimed the target job."
                )[-1]
                if (worker := self._workers.get_owner(pid)) and worker not in self._frozen:
                    return target, pid, worker
            target.release()

    def _kill_process(self, target, pid, worker):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)

    def _kill_host(self, target, pid, worker):
        worker.kill()
        self._workers.replace(worker)

    def _terminate(self, target, pid, worker):
        worker.send_signal(signal.SIGTERM)
        self._workers.replace(worker)
        if self._random_generator.random() < 0.5:
            # Past the grace period, so that the job is interrupted.
            time.sleep(1.2)

    def _freeze(self, target, pid, worker):
        # If it froze holding SQLite's write lock, no other worker could recover its jobs.
        with transaction.atomic() if connection.vendor == "sqlite" else nullcontext():
            worker.freeze()
        run_count, refusal_count = len(target.starts), worker.output.count(_STALE_OUTCOME_MESSAGE)

        def resume():
            with suppress(AssertionError):
                wait_until(lambda: len(target.starts) > run_count, _MAX_FREEZE_SECONDS)
            event_log.write_event("resume", time.time())
            # Resume the processes first: they must submit stale outcomes before their supervisor kills them.
            for child in worker.get_worker_processes():
                with suppress(ProcessLookupError):
                    os.kill(child.pid, signal.SIGCONT)
            with suppress(AssertionError):
                wait_until(
                    lambda: worker.output.count(_STALE_OUTCOME_MESSAGE) > refusal_count,
                    _STALE_WORK_SECONDS,
                    interval=0.2,
                )
            worker.signal_process_group(signal.SIGCONT)
            del self._frozen[worker]

        self._frozen[worker] = threading.Thread(target=resume, daemon=True)
        self._frozen[worker].start()

    def _drop_connections(self, target, pid, worker):
        try:
            with connection.cursor() as cursor:
                cursor.execute(
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity "
                    "WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"
                )
        except CONNECTION_ERRORS:
            reconnect()
            self._drop_connections(target, pid, worker)

    def _crash_database(self, target, pid, worker):
        self._server.crash()
        target.release()
        time.sleep(self._random_generator.uniform(0, 1.5 * plan.LEASE))
        self._server.start()
        connection.close()
