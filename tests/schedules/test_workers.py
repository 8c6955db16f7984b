"""Schedules with real worker processes."""

from datetime import timedelta
from itertools import pairwise

import pytest

from django_flowq import Job, Schedule
from django_flowq.validators import to_utc
from tests.schedules.tasks import tick
from tests.support.waiting import wait_until

# A worker that SIGKILLs its whole tree between storing an occurrence's job and committing it.
CRASHING_WORKER = """
import os, signal, django
django.setup()
from django.core.management import call_command
from django_flowq.db.queries import schedules
schedules.advance_schedules = lambda next_runs, at: next_runs and os.killpg(0, signal.SIGKILL)
call_command("runworker", "--concurrency=1")
"""


@pytest.mark.long
def test_dispatch_by_several_workers_with_one_killed_enqueues_each_occurrence_once(
    start_program, start_worker
):
    schedule = tick.schedule("often", every=0.2, catch_up="all")
    first_run_at = to_utc(schedule.next_run_at)
    assert start_program("-c", CRASHING_WORKER).wait() == -9
    assert not Job.objects.exists()

    workers = [start_worker("--concurrency", 1, wait=False) for _ in range(4)]
    for worker in workers:
        worker.wait_for_output("worker ready")
    expected_count = Job.objects.count() + 10
    wait_until(lambda: Job.objects.filter(status="completed").count() >= expected_count)
    schedule.pause()
    timestamps = sorted(map(to_utc, Job.objects.values_list("scheduled_for", flat=True)))
    assert timestamps[0] == first_run_at
    assert {later - earlier for earlier, later in pairwise(timestamps)} == {timedelta(seconds=0.2)}


@pytest.mark.long
def test_deploy_and_rollback_sync_cronjobs(start_worker):
    def deploy(*cronjobs):
        worker = start_worker("--burst", flowq={"RUN_CRONJOBS": True}, CRONJOBS=cronjobs, wait=False)
        assert worker.wait() == 0
        return list(Schedule.objects.order_by("name").values_list("cron", flat=True))

    assert deploy(["0 2 1 1 *", "os.getpid"]) == ["0 2 1 1 *"]
    assert deploy(["0 3 1 1 *", "os.getpid"], ["@yearly", "os.getppid"]) == ["0 3 1 1 *", "@yearly"]
    assert deploy(["0 2 1 1 *", "os.getpid"]) == ["0 2 1 1 *"]
