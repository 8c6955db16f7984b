"""A rolling upgrade from 0.1.2, which is extracted from the repository's history."""

import io
import subprocess
import tarfile
from collections import Counter
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest
from django.core.management import call_command
from django.test import Client

from django_flowq import Job, Workflow, resume_queue
from django_flowq.testing import drain
from tests.app.models import Entry
from tests.durable import tasks as durable_tasks
from tests.project import tasks
from tests.support.processes import ROOT, Program, build_environment, get_headless_apps
from tests.support.waiting import wait_for_status
from tests.upgrade import flows

RELEASE_COMMIT = "5afb9c9"
RELEASE_MIGRATION = "0001_initial"
RELEASE_PATHS = ["django_flowq", "tests/__init__.py", "tests/settings.py", "tests/app"]
TYPED_RESULT = "09:30 Asia/Tokyo Decimal('1.10') 1234"

# Each of these jobs writes an Entry with its case's name, and returns that name.
WRITING_CASES = [
    "completed", "snoozed", "rate limit used", "throttled", "scheduled", "paused", "tenant paused", "ready",
    "isolated", "atomic", "unique", "ordered 1", "ordered 2", "debounced",
]  # fmt: skip
EXPECTED_RESULTS = {case: case for case in [*WRITING_CASES, "async"]} | {
    "retrying": ["retrying 1", "retrying 2"],
    "breaker open": 2,
    "batched 1": 2,
    "batched 2": 4,
    "typed": TYPED_RESULT,
    "remote running": {"done": True},
    "remote waiting": {"done": True},
    "spans migration": "unblocked",
    "polls": "polled",
    "lost": "unblocked",
}
EXPECTED_ENTRIES = [
    *WRITING_CASES, "credentials", "upgraded", "retrying 1", "retrying 2", "failed 1", "failed 2",
    "midway item 1", "midway item 2", "unstarted item 1", "unstarted item 2", "rolling back rollback",
    "new plain", "new atomic", "new limited", "new flow item 1", "new flow item 2", "new saga rollback",
    "occurrence",
]  # fmt: skip


@pytest.fixture
def start_old_release(transactional_db, configure, tmp_path, request):
    """Revert to 0.1.2's schema. The returned function runs Python source on 0.1.2, in another process."""
    directory = tmp_path / "release"
    archive = subprocess.run(
        ["git", "archive", RELEASE_COMMIT, *RELEASE_PATHS], cwd=ROOT, capture_output=True
    )
    assert archive.returncode == 0, f"This test needs a full clone: {archive.stderr.decode()}"
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(directory)
    for package in ("project", "support", "upgrade"):
        (directory / "tests" / package).symlink_to(ROOT / "tests" / package)
    configure(LEASE=3)
    request.addfinalizer(migrate_to_latest)
    call_command("migrate", "django_flowq", RELEASE_MIGRATION, verbosity=0)

    def start(source):
        environment = build_environment(**get_headless_apps()) | {"PYTHONPATH": str(directory)}
        # -P keeps the working directory, which has the current code, out of sys.path.
        program = Program(["-P", "-m", "django", "shell", "-v0", "-c", source], tmp_path / "log", environment)
        request.addfinalizer(lambda: print(program.output))
        request.addfinalizer(program.kill)
        return program

    return start


def migrate_to_latest():
    call_command("migrate", "django_flowq", verbosity=0)


def get_job(case):
    return Job.objects.get(idempotency_key=case)


def assert_flow_completed(name):
    workflow = Workflow.objects.get(name=name).wait(60)
    items = [f"{name} item 1", f"{name} item 2"]
    assert (workflow.status, workflow.error) == ("completed", None)
    assert workflow.context == {
        "source": "web",
        "first": {"count": 2, "items": items},
        "taken": "web",
        "fan_out": {"results": items},
        "child": {"inner": 2},
        "approval": "approved",
        "last": "approved",
    }


def assert_saga_rolled_back(name):
    workflow = Workflow.objects.get(name=name).wait(60)
    assert workflow.status == "failed"
    assert [step.status for step in workflow.steps.all()] == ["rolled_back", "failed"]


def assert_old_worker_runs_new_work():
    timestamp = datetime(2030, 1, 1, 9, 30, tzinfo=ZoneInfo("Asia/Tokyo"))
    jobs_and_results = [
        (task.using(queue_name="old").enqueue(*arguments), expected)
        for task, arguments, expected in [
            (tasks.note, ["new plain"], "new plain"),
            (tasks.atomic, ["new atomic"], "new atomic"),
            (tasks.async_echo, ["new async"], "new async"),
            (tasks.in_order, [2, "new limited"], "new limited"),
            (tasks.typed, [timestamp, Decimal("1.10"), "4242-1234"], TYPED_RESULT),
        ]
    ]
    flows.build_flow("new flow", "old", "old").start().send("approval", "approved")
    flows.build_saga("new saga", "old", "old").start()
    for job, expected in jobs_and_results:
        assert job.wait(60).return_value == expected
    assert_flow_completed("new flow")
    assert_saga_rolled_back("new saga")


def complete_remote_jobs():
    """Complete both remote jobs over HTTP, with the API key and the lease token that 0.1.2 issued."""
    credentials = Entry.objects.get(label="credentials").data
    client = Client(headers={"Authorization": f"Bearer {credentials['api_token']}"})
    (lease,) = client.post("/flowq/api/v1/queues/remote/lease", {}, "application/json").json()["jobs"]
    for case, source in {"remote running": credentials, "remote waiting": lease}.items():
        body = {"lease_token": source["lease_token"], "result": {"done": True}}
        response = client.post(f"/flowq/api/v1/jobs/{get_job(case).id}/complete", body, "application/json")
        assert response.status_code == 204, response.content


@pytest.mark.long
def test_upgrade_with_old_worker_running_finishes_all_work_once(
    start_old_release, embed_worker, create_barrier
):
    migration_barrier, crash_barrier = create_barrier(), create_barrier()
    old_worker = start_old_release(
        "from tests.upgrade.old_release import create_work_and_run_worker as main;"
        f"main({migration_barrier!r}, {crash_barrier!r})"
    ).wait_for_output("worker ready")
    (old_pid,) = set(crash_barrier.wait_for_arrivals(2))
    # Enough runs for the worker to prepare its statements on the old schema.
    migration_barrier.wait_for_arrivals(10)

    migrate_to_latest()

    migration_barrier.open()
    for case in ("spans migration", "polls"):
        wait_for_status(get_job(case), "completed")
    assert_old_worker_runs_new_work()
    get_job("cancelled while running").cancel()
    wait_for_status(get_job("cancelled while running"), "cancelled")
    assert set(migration_barrier.arrivals) == {old_pid}
    old_worker.kill()

    # Both releases compute the same deduplication keys.
    assert tasks.unique.enqueue("unique").is_duplicate
    assert tasks.debounced.enqueue(1, "debounced").is_duplicate
    tasks.record("upgraded")
    crash_barrier.open()
    new_worker = embed_worker()
    complete_remote_jobs()
    for name in ("midway", "unstarted"):
        Workflow.objects.get(name=name).send("approval", "approved")
        assert_flow_completed(name)
    assert_saga_rolled_back("rolling back")
    lost_job = wait_for_status(get_job("lost"), "completed")
    assert [attempt.outcome for attempt in lost_job.attempts.all()] == ["lost", "completed"]
    new_worker.stop()

    waiting_cases = [
        "retrying",
        "snoozed",
        "breaker open",
        "throttled",
        "scheduled",
        "paused",
        "tenant paused",
    ]
    assert [case for case in waiting_cases if get_job(case).finished_at] == []
    resume_queue("paused")
    resume_queue("default", tenant="acme")
    replayed_job = get_job("failed").dead_letter.replay()
    drain(advance=3700, schedules=True)
    drain(advance=True)

    assert not Job.objects.filter(finished_at=None).exists()
    assert {case: get_job(case).return_value for case in EXPECTED_RESULTS} == EXPECTED_RESULTS
    assert get_job("cancelled").status == "cancelled"
    assert replayed_job.wait(1).result == ["failed 1", "failed 2"]
    labels = list(Entry.objects.order_by("id").values_list("label", flat=True))
    assert Counter(labels) == Counter(EXPECTED_ENTRIES)
    assert labels.index("ordered 1") < labels.index("ordered 2")


@pytest.mark.long
def test_suspended_job_with_old_worker_running_resumes_only_after_it_stops(start_old_release):
    migrate_to_latest()
    receiver, sleeper = durable_tasks.receive.enqueue(), durable_tasks.sleep_once.enqueue()
    drain()
    old_worker = start_old_release(
        "from django.core.management import call_command; call_command('runworker', '--skip-checks')"
    ).wait_for_output("worker ready")

    receiver.send_message("input", "value")
    sleeper.run_now()
    # A delayed job, so that the old worker has both promoted and claimed since.
    wait_for_status(tasks.note.using(run_after=0.1).enqueue("plain"), "completed")

    for job in (receiver, sleeper):
        job.refresh_from_db()
        assert (job.is_suspended, job.runs) == (True, 1)
    old_worker.kill()
    drain(advance=60)
    assert [job.wait(1).return_value for job in (receiver, sleeper)] == [["value"], "after"]
