"""Timeouts and cancellation stop the handler."""

import pytest
from django.db import connection

from django_flowq import Job
from tests.support.processes import is_dead
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import host_tasks, tasks
from tests.worker.support import assert_stays_true, get_outcomes, get_sleeping_queries


def with_short_timeout(task, attempts=1):
    return task.using(timeout=0.5, max_attempts=attempts, backoff=tasks.NO_BACKOFF)


def test_timeout_and_cancel_with_interruptible_handlers_keep_the_process(
    configure, embed_worker, create_barrier
):
    configure(CLEANUP_TIME=20)
    embed_worker(concurrency=3)
    process = tasks.get_pid.enqueue().wait(30).result
    sync_barrier, async_barrier, offload_barrier = create_barrier(), create_barrier(), create_barrier()

    jobs = [
        with_short_timeout(tasks.wait_at_barrier).enqueue(sync_barrier),
        with_short_timeout(tasks.spin).enqueue(),
        with_short_timeout(tasks.query_forever).enqueue(),
        with_short_timeout(tasks.async_wait_at).enqueue(async_barrier),
        with_short_timeout(tasks.async_query_forever).enqueue(),
        with_short_timeout(tasks.wait_in_thread, attempts=2).enqueue(offload_barrier),
    ]

    for job in jobs:
        assert job.wait(30).status == "failed" and set(get_outcomes(job)) == {"timed_out"}
    assert sync_barrier.messages[1:] == ["JobTimedOut"] and async_barrier.messages[1:] == ["CancelledError"]
    assert offload_barrier.messages == [str(process), "JobTimedOut"] * 2, (
        "The retry started beside the first run."
    )
    if connection.vendor == "postgresql":
        wait_until(lambda: not get_sleeping_queries())

    sync_barrier, async_barrier = create_barrier(), create_barrier()
    jobs = [
        *(tasks.wait_at_barrier.enqueue(sync_barrier) for _ in range(3)),
        tasks.async_wait_at.enqueue(async_barrier),
    ]
    assert sync_barrier.wait_for_arrivals(3) == [process] * 3, (
        "Every slot must be free again, in the same process."
    )
    async_barrier.wait_for_arrivals()

    assert Job.objects.cancel("Changed my mind.") == 4

    for job in jobs:
        assert (job.wait(30).status, job.error, get_outcomes(job)) == (
            "cancelled",
            "Changed my mind.",
            ["cancelled"],
        )
    assert sync_barrier.messages[3:] == ["JobCancelled"] * 3 and async_barrier.messages[1:] == [
        "CancelledError"
    ]
    assert get_outcomes(tasks.async_write.enqueue("the ORM's thread is free").wait(30)) == ["completed"]


@pytest.mark.long
def test_timeout_with_stuck_handler_kills_its_process_and_isolates_the_retry(
    configure, embed_worker, create_barrier
):
    configure(CLEANUP_TIME=0)
    blocked, other_barrier = create_barrier(), create_barrier()
    other_job = tasks.wait_at_barrier.enqueue(other_barrier)
    job = with_short_timeout(tasks.block, attempts=2).enqueue(blocked)
    embed_worker(grace=100)
    (first_pid,) = blocked.wait_for_arrivals()

    # The replacement starts while the old process finishes its other job.
    wait_until(lambda: tasks.get_pid.enqueue().wait(30).result != first_pid, interval=0.2)
    assert blocked.arrivals == [first_pid] and not is_dead(first_pid)
    other_barrier.open()

    second_pid = blocked.wait_for_arrivals(2)[1]
    assert is_dead(first_pid)
    assert get_outcomes(other_job.wait(30)) == ["completed"]
    assert get_outcomes(job.wait(30)) == ["timed_out", "timed_out"] and is_dead(second_pid)
    assert not Job.objects.filter(result=second_pid).exists()


@pytest.mark.postgres
def test_kill_with_blocked_handlers_ends_their_programs_and_event_loop(embed_worker, create_barrier):
    loop_barrier, program_barrier, other_barrier = create_barrier(), create_barrier(), create_barrier()
    cancelled = tasks.run_program.enqueue(program_barrier)
    other_job = tasks.wait_at_barrier.enqueue(other_barrier)
    embed_worker(grace=0)
    program_barrier.wait_for_arrivals(), other_barrier.wait_for_arrivals()

    cancelled.cancel()
    assert get_outcomes(cancelled.wait(30)) == ["cancelled"]
    wait_until(lambda: is_dead(program_barrier.arrivals[0]))
    other_barrier.wait_for_arrivals(2)
    other_barrier.open()
    assert (get_outcomes(other_job.wait(30)), other_job.failures) == (["interrupted", "completed"], 0)

    job = with_short_timeout(tasks.block_loop).enqueue(loop_barrier)
    assert get_outcomes(job.wait(30)) == ["timed_out"] and is_dead(loop_barrier.arrivals[0])


@pytest.mark.postgres
def test_timeout_with_gil_held_and_command_pipe_full_kills_the_process(embed_worker, create_barrier):
    async_barrier, gil_barrier = create_barrier(), create_barrier()
    tasks.async_wait_at.enqueue_many([{"barrier": async_barrier}] * 600)
    embed_worker(async_concurrency=600, grace=3600)
    async_barrier.wait_for_arrivals(600)
    job = with_short_timeout(tasks.hold_gil).enqueue(gil_barrier, 3600)
    gil_barrier.wait_for_arrivals()

    Job.objects.exclude(id=job.id).cancel()

    assert get_outcomes(wait_for_status(job, "failed")) == ["timed_out"]
    assert is_dead(gil_barrier.arrivals[0])
    wait_until(lambda: Job.objects.filter(status="cancelled").count() == 600)


def test_timeout_in_a_blocking_call_spares_the_process_and_its_other_jobs(
    configure, embed_worker, create_barrier
):
    configure(CLEANUP_TIME=20)
    long_job = tasks.wait_at_barrier.enqueue(long_barrier := create_barrier())
    embed_worker(grace=0)
    (worker_pid,) = long_barrier.wait_for_arrivals()

    blocked = with_short_timeout(host_tasks.block_in_call, attempts=3).enqueue(
        blocked_barrier := create_barrier()
    )

    assert get_outcomes(blocked.wait(60)) == ["timed_out"] * 3 and set(blocked_barrier.arrivals) == {
        worker_pid
    }
    long_barrier.open()
    assert get_outcomes(long_job.wait(30)) == ["completed"]


@pytest.mark.postgres
def test_kill_for_a_stuck_handler_interrupts_another_job_only_once(embed_worker, create_barrier):
    long_job = tasks.wait_at_barrier.enqueue(long_barrier := create_barrier())
    embed_worker(grace=0)

    for run_count in (1, 2):
        long_barrier.wait_for_arrivals(run_count)
        assert get_outcomes(with_short_timeout(tasks.block).enqueue(create_barrier()).wait(60)) == [
            "timed_out"
        ]

    long_barrier.open()
    assert get_outcomes(long_job.wait(30)) == ["interrupted", "completed"]


@pytest.mark.long
@pytest.mark.postgres
def test_replace_stuck_processes_keeps_bounds_on_jobs_and_processes(configure, embed_worker, create_barrier):
    configure(CLEANUP_TIME=0)
    long_barrier = create_barrier()
    worker = embed_worker(concurrency=5, grace=3600)

    def make_process_stuck(long_job_count):
        tasks.wait_at_barrier.enqueue(long_barrier)
        long_barrier.wait_for_arrivals(long_job_count)
        with_short_timeout(tasks.block).enqueue(stuck_barrier := create_barrier())
        stuck_barrier.wait_for_arrivals()

    make_process_stuck(1)
    wait_until(lambda: len(worker.get_child_pids()) == 2)
    make_process_stuck(2)
    wait_until(lambda: not worker.is_ready)
    assert_stays_true(1, lambda: len(worker.get_child_pids()) == 2)

    long_barrier.open()
    assert tasks.noop.enqueue().wait(60).status == "completed"


@pytest.mark.postgres
def test_replace_process_with_running_jobs_keeps_concurrency(embed_worker, create_barrier):
    old_barrier, new_jobs_barrier = create_barrier(), create_barrier()
    tasks.wait_at_barrier.enqueue_many([{"barrier": old_barrier}] * 3)
    embed_worker(concurrency=4, max_jobs=3)
    old_barrier.wait_for_arrivals(3)

    tasks.wait_at_barrier.enqueue_many([{"barrier": new_jobs_barrier}] * 3)

    new_jobs_barrier.wait_for_arrivals()
    assert_stays_true(0.6, lambda: len(new_jobs_barrier.arrivals) == 1)
    old_barrier.open()
    new_jobs_barrier.wait_for_arrivals(3)
    new_jobs_barrier.open()
