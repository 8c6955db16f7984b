"""Middleware and a receiver that write to the barrier named in a job's metadata."""

from django_flowq import signals
from tests.support.file_barrier import FileBarrier


class Outer:
    def run(self, context, call_next):
        barrier, name = FileBarrier(context.metadata.get("trace", "/dev/null")), type(self).__name__
        barrier.write_message(f"{name} in")
        try:
            return call_next(context)
        finally:
            barrier.write_message(f"{name} out")


class Inner(Outer):
    pass


def _record_event(event, job=None, exception=None, **_):
    if job and job.metadata:
        FileBarrier(f"{job.metadata['trace']}-events").write_message(
            f"{event} {job.status} {type(exception).__name__}"
        )
        raise RuntimeError("A receiver's error changes no job.")


class ConnectReceiver:
    """Middleware only so that naming it in settings connects the receiver in a worker."""

    def __init__(self):
        signals.any_event.connect(_record_event)

    def run(self, context, call_next):
        return call_next(context)
