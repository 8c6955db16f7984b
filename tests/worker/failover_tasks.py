import time

from django_flowq import task
from tests.support.file_barrier import FileBarrier
from tests.support.processes import is_dead
from tests.worker import tasks


@task(concurrency=1)
def wait_exclusively(barrier: str):
    return tasks.wait_at_barrier(barrier)


@task(concurrency=1)
def block_first_run(barrier: str):
    """No exception reaches the first run. The second returns whether the first one's process still exists."""
    FileBarrier(barrier).arrive()
    if len(arrivals := FileBarrier(barrier).arrivals) == 1:
        time.sleep(3600)
    return not is_dead(arrivals[0])
