"""A receiver that blocks at the barrier in a job's metadata."""

from django_flowq import signals
from tests.support.file_barrier import FileBarrier


def block_and_record(job, **_):
    if "barrier" in (job.metadata or {}):
        barrier = FileBarrier(job.metadata["barrier"])
        barrier.arrive_and_wait()
        barrier.write_message(f"{job.id} {job.status}")


class ConnectReceiver:
    """Middleware, so that a setting connects the receiver in a worker."""

    def __init__(self):
        signals.job_completed.connect(block_and_record)

    def run(self, context, call_next):
        return call_next(context)
