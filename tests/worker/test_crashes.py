"""Processes that die, freeze or keep crashing."""

import os
import signal

import pytest
from django.db import connection

from django_flowq import DeadLetter, Job
from django_flowq.jobs import retry_policy
from django_flowq.models import WorkerProcess
from tests.app.models import Entry
from tests.support.processes import freeze_process, is_dead
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import tasks
from tests.worker.support import assert_stays_true, get_outcomes, get_sleeping_queries, wait_for_all_jobs


@pytest.mark.long
def test_recover_after_process_and_supervisor_kills_uses_no_attempt(
    configure, start_worker, embed_worker, barrier
):
    configure(LEASE=2)
    job = tasks.wait_at_barrier.using(max_attempts=1).enqueue(barrier)
    killed_worker = start_worker()

    os.kill(barrier.wait_for_arrivals()[0], signal.SIGKILL)
    orphan_pid = barrier.wait_for_arrivals(2)[1]
    assert "exit code -9" in job.attempts.get().error

    killed_worker.send_signal(signal.SIGKILL)
    wait_until(lambda: is_dead(orphan_pid), message="The orphaned process is still running.")
    barrier.open()
    embed_worker()

    assert get_outcomes(job.wait(60)) == ["lost", "lost", "completed"] and job.failures == 0
    assert not WorkerProcess.objects.filter(name__endswith=f":{orphan_pid}").exists()


@pytest.mark.postgres
def test_recover_after_kill_ends_queries_and_does_not_rerun_at_most_once(
    configure, start_worker, embed_worker, barrier
):
    configure(LEASE=2)
    query_job, at_most_once_job = tasks.query_forever.enqueue(), tasks.wait_at_barrier_once.enqueue(barrier)
    killed_worker = start_worker()
    barrier.wait_for_arrivals()
    abandoned = wait_until(get_sleeping_queries)

    killed_worker.kill()
    embed_worker()

    wait_until(lambda: set(get_sleeping_queries()).difference(abandoned), 60)
    assert abandoned[0] not in get_sleeping_queries(), "The retry ran beside the dead worker's query."
    assert get_outcomes(query_job) == ["lost"]
    assert get_outcomes(at_most_once_job.wait(30)) == ["lost"] and len(barrier.arrivals) == 1
    assert DeadLetter.objects.get().reason == "worker_crashed"


@pytest.mark.long
def test_run_holding_the_gil_for_three_leases_runs_once(configure, embed_worker, barrier):
    configure(LEASE=2)
    embed_worker(), embed_worker()

    job = tasks.hold_gil.enqueue(barrier, 6).wait(60)

    assert get_outcomes(job) == ["completed"] and len(barrier.arrivals) == 1


@pytest.mark.long
def test_record_after_frozen_worker_resumes_is_rejected(configure, start_worker, embed_worker, barrier):
    configure(LEASE=2)
    # On SQLite a frozen transaction would hold the only write lock.
    has_row_locks = connection.vendor == "postgresql"
    account = Entry.objects.create(label="account", data=0)
    jobs = [
        tasks.wait_at_barrier.enqueue(barrier),
        *([tasks.atomic_charge.enqueue(account.id, barrier)] if has_row_locks else []),
    ]
    frozen = start_worker()
    stale_pid = barrier.wait_for_arrivals(len(jobs))[0]

    frozen.freeze()
    barrier.open()
    second_worker = embed_worker()
    wait_for_all_jobs()
    second_worker.stop()
    # Resume the process first, so that it writes its outcomes before its supervisor kills it.
    os.kill(stale_pid, signal.SIGCONT)
    for job in jobs:
        frozen.wait_for_output(f"{job.id} is no longer this worker's")
    frozen.signal_process_group(signal.SIGCONT)

    assert tasks.get_pid.enqueue().wait(60).result != stale_pid, "The resumed worker must use a new process."
    for job in jobs:
        assert get_outcomes(job.wait()) == ["lost", "completed"] and job.result != stale_pid
    assert Entry.objects.get().data == int(has_row_locks)


@pytest.mark.postgres
def test_supervisor_with_frozen_process_replaces_it(configure, embed_worker, barrier):
    configure(LEASE=2)
    job = tasks.wait_at_barrier.enqueue(barrier)
    embed_worker()

    freeze_process(barrier.wait_for_arrivals()[0])
    barrier.open()

    assert get_outcomes(job.wait(60)) == ["lost", "completed"] and is_dead(barrier.arrivals[0])


@pytest.mark.long
@pytest.mark.postgres
@pytest.mark.timeout(240)
def test_recover_after_repeated_crashes_dead_letters_only_the_crashing_job(embed_worker):
    tasks.noop.enqueue_many([{}] * 500)
    crashing_job = tasks.segfault.enqueue()
    tasks.noop.enqueue_many([{}] * 500)

    assert embed_worker(burst=True).join(200)

    assert [(letter.job_id, letter.reason) for letter in DeadLetter.objects.all()] == [
        (crashing_job.id, "worker_crashed")
    ]
    assert get_outcomes(crashing_job) == ["lost"] * retry_policy.MAX_LOSSES
    assert Job.objects.filter(status="completed", failures=0).count() == 1000


@pytest.mark.postgres
def test_crash_among_at_most_once_jobs_fails_only_that_job(configure, embed_worker, barrier):
    configure(CLEANUP_TIME=20)
    tasks.run_once.enqueue_many([{"crash": number == 30} for number in range(60)])
    worker = embed_worker(grace=100)
    wait_for_all_jobs()
    assert [job.payload for job in Job.objects.exclude(status="completed")] == [{"crash": True}]

    async_job = tasks.async_once_wait_at.enqueue(barrier)
    barrier.wait_for_arrivals()
    worker.request_stop()
    assert_stays_true(0.4, lambda: not get_outcomes(async_job))
    async_job.cancel()
    assert wait_for_status(async_job, "cancelled") and "CancelledError" in barrier.messages
