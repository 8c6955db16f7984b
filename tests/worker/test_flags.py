"""The flags of `manage.py runworker`, and the options of `Worker`."""

import os
import signal
from collections import Counter

import pytest
from django.core.management import CommandError, call_command

from django_flowq import InvalidOption, InvalidState, Job, Worker
from django_flowq.models import WorkerProcess
from tests.support.waiting import wait_for_status, wait_until
from tests.worker import tasks
from tests.worker.support import assert_stays_true, get_outcomes, wait_for_all_jobs


@pytest.mark.long
def test_burst_with_queue_filters_runs_due_jobs_and_exits(start_worker):
    served_jobs = [
        tasks.get_pid.using(queue_name="a").enqueue(),
        tasks.async_get_pid.using(queue_name="b").enqueue(),
        tasks.fail_first.using(queue_name="a").enqueue(),
        tasks.run_once.using(queue_name="b").enqueue(),
    ]
    ignored_jobs = [
        tasks.get_pid.enqueue(),
        tasks.get_pid.using(queue_name="c").enqueue(),
        tasks.run_once.using(queue_name="c").enqueue(),
        tasks.get_pid.using(queue_name="a", run_after=3600).enqueue(),
    ]

    worker = start_worker("--burst", "--queues", "a, b", "--queues", "c", "--exclude-queues", "c", "-v", 2)

    assert worker.wait() == 0
    assert set(Job.objects.filter(status="completed")) == set(served_jobs)
    assert set(Job.objects.filter(status="pending", runs=0)) == set(ignored_jobs)
    assert "serving a, b, c except c" in worker.output
    assert f"{served_jobs[0].id} completed" in worker.output
    assert not WorkerProcess.objects.exists()


@pytest.mark.postgres
def test_concurrency_flags_with_more_jobs_bound_running_jobs(start_worker, create_barrier):
    thread_barrier, async_barrier = create_barrier(), create_barrier()
    tasks.wait_at_barrier.enqueue_many([{"barrier": thread_barrier}] * 10)
    tasks.async_wait_at.enqueue_many([{"barrier": async_barrier}] * 10)

    start_worker("--processes", 2, "--concurrency", 2, "--async-concurrency", 3)

    thread_barrier.wait_for_arrivals(4), async_barrier.wait_for_arrivals(6)
    assert_stays_true(0.6, lambda: Job.objects.filter(status="running").count() == 10)
    assert list(Counter(thread_barrier.arrivals).values()) == [2, 2]
    assert list(Counter(async_barrier.arrivals).values()) == [3, 3]
    thread_barrier.open(), async_barrier.open()
    wait_for_all_jobs()
    assert len(thread_barrier.arrivals) == len(async_barrier.arrivals) == 10


@pytest.mark.postgres
def test_process_past_max_jobs_or_max_memory_is_replaced(start_worker):
    tasks.get_pid.enqueue_many([{}] * 7)
    start_worker("--max-jobs", 5, "--max-memory", 200)
    wait_for_all_jobs()
    assert sorted(Counter(job.result for job in Job.objects.all()).values()) == [2, 5]

    large_job = tasks.allocate_memory.enqueue(200).wait(30)
    wait_until(lambda: not WorkerProcess.objects.filter(name__endswith=f":{large_job.result}").exists())

    assert tasks.get_pid.enqueue().wait(30).result != large_job.result
    assert not Job.objects.exclude(status="completed", runs=1).exists()


@pytest.mark.long
@pytest.mark.once
def test_reload_after_import_error_loads_the_fixed_code(start_worker, settings, tmp_path):
    app = tmp_path / "edited"
    app.mkdir()
    source = "from django_flowq import task\n@task(name='edited.version')\ndef version():\n    return {!r}\n"
    (app / "tasks.py").write_text(source.format("old"))

    def get_version():
        return Job.objects.create(task_name="edited.version").wait(60).result

    worker = start_worker(
        "--reload", "--pythonpath", tmp_path, DEBUG=True, INSTALLED_APPS=[*settings.INSTALLED_APPS, "edited"]
    )
    assert get_version() == "old"
    (app / "tasks.py").write_text("from edited.added import version\n")

    def has_detected_change():
        # Touched at each poll, because the reloader may not have taken its first snapshot yet.
        os.utime(app / "tasks.py")
        return "changed, reloading" in worker.output

    wait_until(has_detected_change, interval=0.2)
    worker.wait_for_output("No module named 'edited.added'").wait_for_output("Waiting for a change")
    (app / "added.py").write_text(source.format("the new one"))
    wait_until(lambda: worker.output.count("worker ready") >= 2, 60)
    assert get_version() == "the new one"


@pytest.mark.once
def test_runworker_with_channel_names_delegates_to_channels(start_worker):
    job = tasks.get_pid.enqueue()
    worker = start_worker(
        "thumbnails",
        "emails",
        wait=False,
        ASGI_APPLICATION="channels.consumer.AsyncConsumer",
        CHANNEL_LAYERS={"default": {"BACKEND": "channels.layers.InMemoryChannelLayer"}},
        LOGGING={
            "version": 1,
            "handlers": {"console": {"class": "logging.StreamHandler"}},
            "root": {"handlers": ["console"], "level": "INFO"},
        },
    )

    worker.wait_for_output("Running worker for channels ['thumbnails', 'emails']")
    assert "flowq worker" not in worker.output
    assert wait_for_status(job, "pending").runs == 0


@pytest.mark.once
@pytest.mark.parametrize(
    ("flags", "expected_message"),
    [
        (["--processes", "0"], "processes"),
        (["--concurrency", "100000"], "concurrency"),
        (["--async-concurrency", "-1"], "async_concurrency"),
        (["--grace", "nan"], "grace"),
        (["--max-jobs", "0"], "max_jobs"),
        (["--queues", " , "], "names no queue"),
        (["--queues", "a", "--exclude-queues", "a"], "no queue to serve"),
    ],
)
def test_runworker_with_invalid_flag_names_the_option(flags, expected_message):
    with pytest.raises(CommandError, match=expected_message):
        call_command("runworker", *flags)


@pytest.mark.once
def test_worker_with_misspelled_option_suggests_the_closest_name():
    with pytest.raises(InvalidOption, match="concurrency"):
        Worker(concurency=2)


def test_worker_as_context_manager_runs_jobs_until_exit(transactional_db, events):
    excluded_job = tasks.get_pid.using(queue_name="elsewhere").enqueue()
    handler_before = signal.getsignal(signal.SIGTERM)

    with Worker(exclude_queues=["elsewhere"]) as worker:
        job = tasks.get_pid.enqueue().wait(30)
        assert worker.is_alive
        wait_until(lambda: worker.is_ready)
        with pytest.raises(InvalidState, match="already called"):
            worker.start()

    assert job.result != os.getpid() and get_outcomes(job) == ["completed"]
    assert wait_for_status(excluded_job, "pending").runs == 0
    assert not worker.is_alive and not WorkerProcess.objects.exists()
    assert signal.getsignal(signal.SIGTERM) is handler_before
    event_names = [name for name, _ in events if name.startswith(("worker", "database"))]
    assert sorted(event_names) == ["database_connected", "worker_started", "worker_stopped"]
