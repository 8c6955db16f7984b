"""Jobs in a running worker: their state, their isolation from each other, middleware and signals."""

import signal

import psutil
import pytest

import django_flowq
from django_flowq import Attempt, DeadLetter, Job
from django_flowq.jobs import retry_policy
from tests.app.models import Entry
from tests.support.file_barrier import FileBarrier
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import tasks
from tests.worker.support import get_outcomes, wait_for_all_jobs


def test_run_after_misbehaving_handler_has_clean_state(embed_worker, settings, barrier):
    embed_worker(concurrency=1, async_concurrency=1)
    process = tasks.get_pid.enqueue().wait(30).result

    for task in (tasks.call_exit, tasks.async_call_exit):
        job = task.enqueue().wait(30)
        assert (get_outcomes(job), job.error) == (["failed"], "SystemExit: 2")

    for corrupting_task, inspecting_task in (
        (tasks.corrupt_state, tasks.get_thread_state),
        (tasks.async_corrupt_state, tasks.async_get_thread_state),
    ):
        for mode in ("locale", "atomic", "autocommit", "begin"):
            corrupting_job = corrupting_task.enqueue(mode).wait(30)
            assert mode == "locale" or "inside an open transaction" in corrupting_job.error
            assert inspecting_task.enqueue().wait(30).result == [
                settings.LANGUAGE_CODE,
                settings.TIME_ZONE,
                True,
            ]
    assert list(Entry.objects.values_list("label", flat=True)) == ["committed"] * 8

    for steps in (
        (tasks.disconnect, tasks.fail_to_connect, tasks.get_thread_state),
        (tasks.async_disconnect, tasks.async_fail_to_connect, tasks.async_get_thread_state),
    ):
        assert [task.enqueue().wait(30).status for task in steps] == ["completed", "failed", "completed"]

    assert tasks.terminate_program.enqueue().wait(30).result == -signal.SIGTERM

    atomic = tasks.atomic_write.using(backoff=tasks.NO_BACKOFF).enqueue("atomic", fail_first=True).wait(30)
    assert (
        get_outcomes(atomic) == ["failed", "completed"] and Entry.objects.filter(label="atomic").count() == 1
    )

    reporting = tasks.report_progress.enqueue(barrier)
    wait_until(lambda: Job.objects.filter(id=reporting.id, progress__message="a quarter").exists())
    barrier.open()
    assert reporting.wait(30).progress["done"] == 4
    assert tasks.get_pid.enqueue().wait(30).result == process


@pytest.mark.postgres
def test_run_with_middleware_and_receivers_calls_them_in_order(start_worker, create_barrier):
    middleware_paths = [f"tests.worker.hooks.{name}" for name in ("ConnectReceiver", "Outer", "Inner")]
    start_worker(flowq={"MIDDLEWARE": middleware_paths, "CLEANUP_TIME": 20})
    wait_for_status(tasks.get_pid.enqueue(), "completed")

    for task, error_name in ((tasks.wait_at_barrier, "JobTimedOut"), (tasks.async_wait_at, "CancelledError")):
        barrier = create_barrier()
        job = task.using(metadata={"trace": barrier}, timeout=1, backoff=tasks.NO_BACKOFF).enqueue(barrier)
        barrier.wait_for_arrivals(2)
        barrier.open()

        assert get_outcomes(job.wait(30))[:: len(get_outcomes(job)) - 1] == ["timed_out", "completed"]
        steps = ["handler" if message.isdigit() else message for message in barrier.messages]
        assert steps[:6] == ["Outer in", "Inner in", "handler", error_name, "Inner out", "Outer out"]
        assert steps[-5:] == ["Outer in", "Inner in", "handler", "Inner out", "Outer out"]
        event_log = FileBarrier(f"{barrier}-events")
        wait_until(lambda event_log=event_log: "job_completed completed NoneType" in event_log.messages)
        assert event_log.messages[0] == "job_started running NoneType"
        assert any(
            message.startswith("job_retrying") and message.endswith(error_name)
            for message in event_log.messages
        )


@pytest.mark.postgres
def test_claim_with_long_poll_interval_is_woken_by_notifications(configure, embed_worker, barrier):
    configure(POLL_INTERVAL=3600)
    embed_worker()

    for job in (
        tasks.get_pid,
        tasks.async_get_pid,
        tasks.get_pid.using(queue_name="new"),
        tasks.get_pid.using(run_after=0.3),
    ):
        assert job.enqueue().wait(30).status == "completed"
    assert (
        tasks.fail_first.using(backoff=django_flowq.Backoff.fixed(0.2)).enqueue().wait(30).status
        == "completed"
    )
    running = tasks.wait_at_barrier.enqueue(barrier)
    barrier.wait_for_arrivals()
    running.cancel()
    assert running.wait(30).status == "cancelled"


@pytest.mark.postgres
def test_prefetch_behind_slow_jobs_is_released_to_other_workers(embed_worker, barrier):
    tasks.noop.enqueue_many([{}] * 3000)
    tasks.wait_at_barrier.enqueue_many([{"barrier": barrier}] * 8)
    tasks.noop.enqueue_many([{}] * 3000)
    embed_worker()
    barrier.wait_for_arrivals(8)

    embed_worker()

    wait_until(lambda: Job.objects.filter(status="completed").count() == 6000, interval=0.1)
    assert Job.objects.filter(status="running").count() == 8
    assert Attempt.objects.count() == 6000


@pytest.mark.postgres
def test_claim_with_one_busy_queue_does_not_starve_another(embed_worker):
    tasks.noop.using(queue_name="busy").enqueue_many([{}] * 5000)
    late = tasks.noop.using(queue_name="quiet", priority=-5).enqueue()

    assert embed_worker(burst=True).join(60)

    assert Job.objects.filter(started_at__lt=late.wait().started_at).count() < 2500


@pytest.mark.postgres
def test_run_with_missing_or_changed_handler_succeeds_after_the_next_deploy(start_worker, settings, tmp_path):
    def deploy(source):
        (tmp_path / "shop").mkdir(exist_ok=True)
        (tmp_path / "shop" / "tasks.py").write_text(f"from django_flowq import task\n{source}")
        return start_worker("--pythonpath", tmp_path, INSTALLED_APPS=[*settings.INSTALLED_APPS, "shop"])

    new, invalid_job, gone = (
        Job.objects.create(task_name=f"shop.tasks.{name}", payload=payload, max_attempts=1)
        for name, payload in (("new", {}), ("ship", {"order": 7}), ("gone", {}))
    )
    old = deploy("@task\ndef ship(order_id: int): ...\n")

    assert (
        "order" in invalid_job.wait(30).error
        and DeadLetter.objects.get(job=invalid_job).reason == "non_retryable"
    )
    wait_until(lambda: get_outcomes(new) and get_outcomes(gone))
    assert old.stop() == 0
    assert (wait_for_status(new, "pending").failures, set(get_outcomes(new))) == (0, {"handler_missing"})

    first = gone.attempts.first()
    gone.attempts.update(finished_at=first.finished_at - retry_policy.MISSING_HANDLER_TIMEOUT)
    deploy("@task\ndef ship(order: int): return order\n@task\ndef new(): ...\n")

    assert new.wait(60).status == "completed"
    assert gone.wait(60).status == "failed" and DeadLetter.objects.get(job=gone).reason == "handler_not_found"
    DeadLetter.objects.filter(job=invalid_job).replay()
    assert Job.objects.exclude(id=invalid_job.id).get(task_name="shop.tasks.ship").wait(30).result == 7


@pytest.mark.long
@pytest.mark.postgres
def test_run_with_debug_on_uses_bounded_memory(start_worker):
    # With the default threshold, because each job's Django connection is in a reference cycle.
    worker = start_worker("--concurrency", 2, "-v", 0, wait=False, DEBUG=True, GC_THRESHOLD=2_000)

    def measure_rss_after(count):
        tasks.run_long_queries.enqueue_many([{}] * count)
        wait_for_all_jobs(100)
        return psutil.Process(worker.get_worker_processes()[0].pid).memory_info().rss / 2**20

    baseline_megabytes = measure_rss_after(1000)
    # Django's own cap on each thread's log of queries would still let this grow by 30 MB.
    assert measure_rss_after(9000) - baseline_megabytes < 10
    assert not Job.objects.exclude(status="completed").exists()
