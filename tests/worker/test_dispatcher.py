"""Signal receivers run on the dispatcher thread, behind a bounded queue."""

import subprocess
import threading
import time
from functools import partial

import pytest

from django_flowq import Job
from django_flowq.db import sizes
from django_flowq.worker import signal_dispatcher
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import tasks


@pytest.mark.long
def test_receiver_blocked_delays_no_job_and_queue_is_delivered_at_shutdown(start_worker, barrier):
    worker = start_worker(flowq={"MIDDLEWARE": ["tests.worker.blocking_receivers.ConnectReceiver"]})
    task = tasks.get_pid.using(metadata={"barrier": barrier})
    jobs = [task.enqueue()]
    barrier.wait_for_arrivals()
    for _ in range(2):
        jobs.append(task.enqueue())
        wait_for_status(jobs[-1], "completed")
    Job.objects.update(status="cancelled")

    worker.process.terminate()
    # The supervisor must outlast the blocked receiver.
    with pytest.raises(subprocess.TimeoutExpired):
        worker.process.wait(1.5)
    barrier.open()

    assert worker.process.wait(30) == 0
    assert [message for message in barrier.messages if not message.isdigit()] == [
        f"{job.id} completed" for job in jobs
    ]


@pytest.mark.parametrize("payload_bytes", [0, sizes.MAX_BYTES // 2])
def test_submit_queue_full_blocks_with_warning_and_drops_nothing(payload_bytes, monkeypatch, caplog):
    if not payload_bytes:
        monkeypatch.setattr(signal_dispatcher, "MAX_SIGNAL_COUNT", 2)
    queue, release, delivered = signal_dispatcher.SignalDispatcher(), threading.Event(), []
    details = {"job": Job(payload={"text": "x" * payload_bytes})}
    queue.submit_delivery(partial(release.wait, 30), {})

    def submit_signals():
        for index in range(5):
            queue.submit_delivery(partial(delivered.append, index), details)

    (sender := threading.Thread(target=submit_signals)).start()
    wait_until(lambda: queue.blocked_thread_ids and queue.pending_count == 3)
    release.set()
    sender.join()
    queue.close(lambda: time.monotonic() + 30)

    assert delivered == list(range(5))
    assert "The signal queue is full" in caplog.text
