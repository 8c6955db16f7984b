"""The parameters of a run. They are all that the checker shares with the tasks."""

from typing import NamedTuple

LEASE = 3
CONCURRENCY_LIMIT = 2
STARTS_PER_SECOND = 10
BATCH_SIZE = 15
# The length of each Celery chain, and of each chord's header.
CANVAS_SIZE = 4
# The number of messages that a durable function takes, and of its children.
DURABLE_SIZE = 2
TICK_SECONDS = 0.5
ROLLED_BACK_SHARE = 0.1
MAX_PROBE_LATENCY = 15
# The workers' database user. A connection limit would not apply to a superuser.
WORKER_ROLE = "worker"

ORDER = {
    "plain": 405,
    "async": 50,
    "batch": 20,
    "atomic": 10,
    "limited": 5,
    "flaky": 2,
    "remote": 2,
    "saga": 2,
    "durable": 2,
    "rated": 1,
    "sized": 1,
}
"""The jobs and sagas that a producer enqueues in one transaction."""


class Fault(NamedTuple):
    weight: int
    supports_sqlite: bool = True
    # Probe jobs must complete while the fault is in effect.
    is_probed: bool = False


FAULTS = {
    "kill_process": Fault(6),
    "kill_host": Fault(3),
    "freeze": Fault(3),
    "terminate": Fault(3),
    "drop_connections": Fault(4, supports_sqlite=False),
    "crash_database": Fault(1, supports_sqlite=False),
    "hold_transaction": Fault(1, supports_sqlite=False, is_probed=True),
    "limit_connections": Fault(1, supports_sqlite=False, is_probed=True),
    "send_large_payloads": Fault(1, is_probed=True),
}


def build_key(order, kind, index):
    return f"o{order}/{kind}/{index}"


def is_failing_saga(saga_key):
    return saga_key.endswith("/1")
