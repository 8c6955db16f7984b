"""The workers of a run, each a `manage.py runworker` in a process group of its own."""

import os
from contextlib import suppress

from stress import plan
from tests.support.processes import ROOT, Program

_FLAGS = ("--skip-checks", "--grace", 1)


class WorkerGroup:
    def __init__(self, directory):
        self._directory = directory
        self._all_workers = []
        self.serving = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self._all_workers:
            if worker.process.poll() is None:
                worker.kill()

    def start_worker(self):
        log = self._directory / f"worker-{len(self._all_workers)}.log"
        environment = {
            **os.environ,
            "PYTHONPATH": str(ROOT),
            "PYTHONDONTWRITEBYTECODE": "",
            "STRESS_USER": plan.WORKER_ROLE,
        }
        worker = Program(["-m", "django", "runworker", *_FLAGS], log, environment)
        self._all_workers.append(worker)
        self.serving.append(worker)
        return worker

    def scale_to(self, size):
        for worker in [self.start_worker() for _ in range(size - len(self.serving))]:
            worker.wait_for_output("worker ready")

    def replace(self, worker):
        self.serving.remove(worker)
        self.start_worker()

    def get_owner(self, pid):
        with suppress(ProcessLookupError):
            process_group = os.getpgid(pid)
            return next((worker for worker in self.serving if worker.process.pid == process_group), None)

    def find_problems(self):
        return [
            f"worker: exited unexpectedly with code {worker.process.returncode}:\n{worker.output[-2000:]}"
            for worker in self.serving
            if worker.process.poll() is not None
        ]

    def get_logged_errors(self):
        """Return the first line of each error that a worker logged and survived."""
        marker = "The worker met an error and continues: "
        lines = (line for worker in self._all_workers for line in worker.output.splitlines())
        return [line.partition(marker)[2] for line in lines if marker in line]
