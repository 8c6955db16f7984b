"""The programs and processes that handlers start."""

import os
import signal

import psutil
import pytest

from tests.support.processes import is_dead
from tests.support.waiting import wait_until
from tests.worker import host_tasks, tasks
from tests.worker.support import get_outcomes

pytestmark = pytest.mark.once


def test_start_program_by_any_means_behaves_as_in_an_ordinary_program(start_worker):
    start_worker()

    job = host_tasks.describe_programs.enqueue().wait(90)

    assert job.result == {
        "start_method": "forkserver",
        **{method: [-signal.SIGTERM, True, []] for method in host_tasks.START_METHODS},
        "exit_codes": [7, 3, -signal.SIGTERM, -signal.SIGINT],
        # The last is the directory that ls reads.
        "descriptors": ["0", "1", "2", "3"],
    }, job.error


@pytest.mark.long
def test_stop_run_with_programs_ends_only_its_own(start_worker, create_barrier):
    worker = start_worker("--grace", 0, flowq={"CLEANUP_TIME": 3})
    worker_pid = tasks.get_pid.enqueue().wait(30).result
    cases = [(host_tasks.run_programs, host_tasks.PROGRAM_COUNT), (host_tasks.async_run_programs, 2)]
    stopped_jobs, stopped_pids, other_pids = [], [], []
    for task, program_count in cases:
        # The first job starts the fork server and the shared executor's thread, which the second uses.
        stopped_jobs.append(task.enqueue(barrier := create_barrier()))
        stopped_pids += barrier.wait_for_arrivals(program_count)
        task.enqueue(barrier := create_barrier())
        other_pids += barrier.wait_for_arrivals(program_count)
    reading = host_tasks.read_from_program.using(timeout=1).enqueue(reading_barrier := create_barrier())

    for job in stopped_jobs:
        job.cancel()

    assert [get_outcomes(job.wait(30)) for job in stopped_jobs] == [["cancelled"]] * 2
    assert get_outcomes(reading.wait(30)) == ["timed_out"]
    assert all(map(is_dead, [*stopped_pids, *reading_barrier.wait_for_arrivals()]))
    assert not any(map(is_dead, [worker_pid, *other_pids]))

    assert worker.stop() == 0
    assert all(map(is_dead, other_pids))


@pytest.mark.long
@pytest.mark.parametrize("kill_target", ["process", "supervisor"])
def test_crash_with_programs_ends_them_all(start_worker, barrier, kill_target):
    worker = start_worker("--grace", 0)
    host_tasks.run_programs.enqueue(barrier)
    pids = barrier.wait_for_arrivals(host_tasks.PROGRAM_COUNT)

    os.kill(
        worker.get_worker_processes()[0].pid if kill_target == "process" else worker.process.pid,
        signal.SIGKILL,
    )

    wait_until(lambda: all(map(is_dead, pids)))
    # The job may be running again, and the fixture would not find its detached programs.
    worker.stop()


def test_replace_process_after_completed_job_keeps_its_background_program(start_worker, barrier):
    worker = start_worker("--max-jobs", 1)
    guardian_pid = worker.get_worker_processes()[0].ppid()

    host_tasks.start_background_program.enqueue(barrier)

    wait_until(lambda: not psutil.pid_exists(guardian_pid))
    assert not is_dead(barrier.wait_for_arrivals()[0])
