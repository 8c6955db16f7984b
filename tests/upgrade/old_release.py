"""What `test_upgrade.py` runs on 0.1.2. Its imports are those of 0.1.2: never update them."""

from datetime import datetime
from decimal import Decimal
from importlib import import_module
from zoneinfo import ZoneInfo

from django.core.management import call_command

from django_flowq import Backoff, pause_queue
from django_flowq.models import ApiKey
from django_flowq.testing import drain
from tests.app.models import Entry
from tests.project import tasks
from tests.upgrade import flows
from tests.upgrade.tasks import block, fail_before_upgrade, poll

DELAY_SECONDS = 600


def create_work_and_run_worker(migration_barrier, crash_barrier):
    """Leave work in every state, then serve only the queue "old"."""
    create_jobs_that_have_run()
    create_waiting_jobs()
    create_remote_jobs()
    tasks.note.schedule("hourly", every=3600, payload={"label": "occurrence"})
    block.using(queue_name="old", idempotency_key="spans migration").enqueue(migration_barrier)
    poll.using(queue_name="old", idempotency_key="polls").enqueue(migration_barrier)
    for key in ("cancelled while running", "lost"):
        block.using(queue_name="old", idempotency_key=key).enqueue(crash_barrier)
    call_command("runworker", "--skip-checks", "--queues", "old")


def enqueue_case(task, case, *arguments, **options):
    """Enqueue a job that the test finds by its idempotency key, `case`."""
    return task.using(idempotency_key=case, **options).enqueue(*arguments)


def create_jobs_that_have_run():
    backoff = Backoff.fixed(DELAY_SECONDS)
    enqueue_case(tasks.note, "completed", "completed")
    enqueue_case(fail_before_upgrade, "failed", "failed")
    enqueue_case(tasks.resumes, "retrying", "retrying", backoff=backoff)
    enqueue_case(tasks.snoozes, "snoozed", "snoozed")
    enqueue_case(tasks.guarded, "breaker open", backoff=backoff)
    for case in ("rate limit used", "throttled"):
        enqueue_case(tasks.rated, case, 1, case)
    flows.build_flow("midway", "default", "new").start()
    flows.build_saga("rolling back", "default", "new").start()
    drain(["default"])


def create_waiting_jobs():
    flows.build_flow("unstarted", "new", "new").start()
    enqueue_case(tasks.note, "cancelled", "cancelled").cancel()
    enqueue_case(tasks.note, "scheduled", "scheduled", run_after=DELAY_SECONDS)
    pause_queue("paused")
    enqueue_case(tasks.note, "paused", "paused", queue_name="paused")
    pause_queue("default", tenant="acme")
    enqueue_case(tasks.note, "tenant paused", "tenant paused", tenant="acme")
    for case, task in {
        "ready": tasks.note,
        "async": tasks.async_echo,
        "isolated": tasks.isolated,
        "atomic": tasks.atomic,
        "unique": tasks.unique,
    }.items():
        enqueue_case(task, case, case)
    for case in ("ordered 1", "ordered 2"):
        enqueue_case(tasks.in_order, case, 1, case)
    enqueue_case(tasks.debounced, "debounced", 1, "replaced")
    for item in (1, 2):
        enqueue_case(tasks.batched, f"batched {item}", item)
    timestamp = datetime(2030, 1, 1, 9, 30, tzinfo=ZoneInfo("Asia/Tokyo"))
    enqueue_case(tasks.typed, "typed", timestamp, Decimal("1.10"), "4242-1234")


def create_remote_jobs():
    """Lease one remote job and leave another waiting. Save the credentials for the test."""
    enqueue_case(tasks.remote, "remote running", queue_name="remote")
    (lease,) = import_module("django_flowq.lifecycle.remote").lease("remote", worker="old", seconds=3600)
    enqueue_case(tasks.remote, "remote waiting", queue_name="remote")
    _, api_token = ApiKey.issue("worker", all_tenants=True, access="worker")
    Entry.objects.create(label="credentials", data={"api_token": api_token, "lease_token": lease.token})
