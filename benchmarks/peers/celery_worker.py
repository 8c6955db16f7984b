"""Celery's solo pool on a Redis of its own, keeping no results: enqueue COUNT jobs, drain, print the rate."""

import os
import subprocess
import sys
import time

from celery import Celery

from tests.support.processes import find_free_port


def main(count):
    port = find_free_port()
    subprocess.Popen(["redis-server", "--port", str(port), "--bind", "127.0.0.1", "--save", ""])
    del os.environ["DJANGO_SETTINGS_MODULE"]
    app = Celery(broker=f"redis://127.0.0.1:{port}")
    app.conf.update(task_ignore_result=True, worker_prefetch_multiplier=100, worker_redirect_stdouts=False)
    times = []

    @app.task(name="noop")
    def noop(n):
        times.append(time.perf_counter())
        if len(times) == count:
            print("rate", count / (times[-1] - times[0]))

    for n in range(count):
        noop.delay(n)
    app.worker_main(["worker", "--pool=solo", "--without-gossip", "--without-mingle", "--without-heartbeat"])


if __name__ == "__main__":
    main(int(sys.argv[1]))
