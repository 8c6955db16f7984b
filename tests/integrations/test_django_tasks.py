import io
import logging
import sys
from datetime import timedelta
from importlib import import_module
from uuid import uuid4

import pytest
from asgiref.sync import async_to_sync
from django.core import checks
from django.db import transaction
from django.tasks import TaskResultStatus as Status
from django.tasks import default_task_backend, signals, task
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone
from django.utils.log import RequireDebugTrue

from django_flowq import Backoff, DeadLetter, Job, JobCancelled, TaskBackend, testing
from tests.app.models import Entry
from tests.schedules.tasks import report
from tests.support.waiting import wait_until

TASKS = {
    "default": {"BACKEND": "django_flowq.TaskBackend", "QUEUES": ["default", "mail"]},
    "patient": {
        "BACKEND": "django_flowq.TaskBackend",
        "OPTIONS": {"MAX_ATTEMPTS": 3, "timeout": 20},
    },
    "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
}


@pytest.fixture(autouse=True)
def api_tasks(db, settings):
    settings.TASKS = TASKS
    return import_module("tests.integrations.django_api_tasks")


@pytest.fixture
def received_signals():
    """Record (signal, sender, status, stored status, active exception) for each of Django's signals."""
    names = {getattr(signals, f"task_{name}"): name for name in ("enqueued", "started", "finished")}
    found = []

    def record_signal(signal, sender, task_result, **_):
        stored = default_task_backend.get_result(task_result.id)
        found.append((names[signal], sender, task_result.status, stored.status, sys.exc_info()[0]))

    for signal in names:
        signal.connect(record_signal)
    yield found
    for signal in names:
        signal.disconnect(record_signal)


def run_to_completion(result):
    testing.drain(advance=True)
    result.refresh()
    return result


def test_result_tracks_job_from_enqueue_to_return_value(api_tasks):
    result = api_tasks.echo.enqueue(1, (2, b"three"), args={"k": None})
    assert (result.status, result.attempts, result.started_at, result.backend) == (
        Status.READY,
        0,
        None,
        "default",
    )
    with pytest.raises(ValueError, match="not finished"):
        result.return_value  # noqa: B018
    assert api_tasks.echo.get_result(result.id) == result

    assert run_to_completion(result).return_value == [[1, [2, "three"]], {"args": {"k": None}}]
    assert (result.status, result.attempts, result.errors) == (Status.SUCCESSFUL, 1, [])
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert Job.objects.get(id=result.id).task_name == api_tasks.echo.module_path


@pytest.mark.parametrize(
    ("name", "args"),
    [("echo", [(1, 2)]), ("double", [4]), ("divide", [0]), ("divide", []), ("unstorable", [])],
)
def test_outcome_matches_django_immediate_backend(api_tasks, name, args):
    def get_outcome(result):
        value = result.return_value if result.status == Status.SUCCESSFUL else None
        return result.status, result.args, value, result.attempts, [e.exception_class for e in result.errors]

    declared = getattr(api_tasks, name)
    assert get_outcome(run_to_completion(declared.enqueue(*args))) == get_outcome(
        declared.using(backend="immediate").enqueue(*args)
    )


def test_task_defaults_to_one_attempt(api_tasks, configure):
    configure(TASK_DEFAULTS={"max_attempts": 7})
    (error,) = run_to_completion(api_tasks.introspect.enqueue(succeed_at=2)).errors
    assert (error.exception_class, "Refused: attempt 1" in error.traceback) == (api_tasks.Refused, True)
    DeadLetter.objects.all().replay()
    assert [job.error for job in testing.drain()] == [f"{error.exception_class_path}: attempt 1"]


def test_backend_options_set_attempts(api_tasks):
    result = run_to_completion(
        api_tasks.introspect.using(backend="patient", priority=9).enqueue(succeed_at=3)
    )
    assert result.return_value == [result.id, "RUNNING", 3, 9, True]
    assert (len(result.errors), result.attempts, Job.objects.get().timeout) == (2, 3, 20)
    assert result.started_at < result.last_attempted_at


def test_unserializable_return_value_is_not_retried(api_tasks):
    assert run_to_completion(api_tasks.unstorable.using(backend="patient").enqueue()).attempts == 1


def twice(): ...


def test_decorator_options_override_defaults():
    task(backend="patient", max_attempts=2, backoff=Backoff.fixed(1))(twice).using(priority=1).enqueue()
    job = Job.objects.get()
    assert (job.max_attempts, job.backoff, job.timeout) == (2, Backoff.fixed(1), 20)
    with pytest.raises(InvalidTask, match="max_attempts"):
        task(max_attempts=0)(twice)


def test_enqueue_applies_priority_queue_and_run_after(api_tasks):
    later = api_tasks.note.using(
        run_after=timezone.now() + timedelta(hours=1), queue_name="mail", priority=100
    )
    deferred = later.enqueue("deferred")
    api_tasks.note.using(priority=-100).enqueue("low")
    api_tasks.note.enqueue("high")
    assert len(testing.drain()) == 2
    assert api_tasks.note.get_result(deferred.id).task == later
    testing.drain(["mail"], advance=True)
    assert list(Entry.objects.order_by("id").values_list("label", flat=True)) == ["high", "low", "deferred"]
    with pytest.raises(InvalidTask, match="not valid for backend"):
        api_tasks.note.using(queue_name="other")


def test_async_api_enqueues_and_reads_result(api_tasks):
    result = async_to_sync(api_tasks.aintrospect.aenqueue)()
    testing.drain()
    assert async_to_sync(api_tasks.aintrospect.aget_result)(result.id).return_value == [result.id, 1]


def test_enqueue_joins_caller_transaction(api_tasks):
    with transaction.atomic():
        result = api_tasks.note.enqueue("undone")
        transaction.set_rollback(True)
    with pytest.raises(TaskResultDoesNotExist):
        result.refresh()


def test_enqueue_with_non_json_argument_raises(api_tasks):
    with pytest.raises(TypeError, match="Unsupported type"):
        api_tasks.echo.enqueue(timezone.now())
    assert not Job.objects.exists()


def test_get_result_of_foreign_id_raises(api_tasks):
    for unknown in ("nonsense", str(uuid4()), None, str(report.enqueue(7).id)):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(unknown)
    with pytest.raises(TaskResultMismatch):
        api_tasks.note.get_result(api_tasks.echo.enqueue().id)


def test_cancelled_job_result_is_failed_with_error(api_tasks):
    result = api_tasks.note.enqueue("never")
    Job.objects.all().cancel("Not wanted.")
    (error,) = run_to_completion(result).errors
    assert (result.status, error.exception_class, error.traceback) == (
        Status.FAILED,
        JobCancelled,
        "Not wanted.",
    )


@pytest.mark.parametrize(
    ("name", "ending", "error"),
    [("note", "SUCCESSFUL", None), ("double", "SUCCESSFUL", None), ("divide", "FAILED", ZeroDivisionError)],
)
def test_run_sends_enqueued_started_and_finished_signals(api_tasks, received_signals, name, ending, error):
    run_to_completion(getattr(api_tasks, name).enqueue(0))
    assert received_signals == [
        ("enqueued", TaskBackend, "READY", "READY", None),
        ("started", TaskBackend, "RUNNING", "RUNNING", None),
        ("finished", TaskBackend, ending, ending, error),
    ]


def test_retried_task_starts_twice_and_finishes_once(api_tasks, received_signals):
    run_to_completion(api_tasks.introspect.using(backend="patient").enqueue(succeed_at=2))
    assert [name for name, *_ in received_signals] == ["enqueued", "started", "started", "finished"]


def test_run_without_custom_receivers_writes_django_log(api_tasks, caplog):
    caplog.set_level("INFO", "django.tasks")
    result = run_to_completion(api_tasks.note.enqueue("logged"))
    lines = [record.message for record in caplog.records if record.name == "django.tasks"]
    assert lines == [
        f"Task id={result.id} path={api_tasks.note.module_path} state={s}" for s in ("RUNNING", "SUCCESSFUL")
    ]


@pytest.mark.parametrize("debug", [True, False])
def test_default_logging_prints_records_only_in_debug(api_tasks, settings, monkeypatch, debug):
    console = logging.StreamHandler(io.StringIO())
    console.addFilter(RequireDebugTrue())
    monkeypatch.setattr(logging.getLogger("django"), "handlers", [console])
    monkeypatch.setattr(logging.getLogger("django"), "propagate", False)
    settings.DEBUG = debug
    assert run_to_completion(api_tasks.note.enqueue("logged")).status == Status.SUCCESSFUL
    assert console.stream.getvalue().count("state=") == (2 if debug else 0)


def test_check_with_unknown_option_reports_error(settings):
    settings.TASKS = {"default": {"BACKEND": "django_flowq.TaskBackend", "OPTIONS": {"max_attempt": 3}}}
    (problem,) = [message for message in checks.run_checks() if message.id == "flowq.E022"]
    assert "Did you mean 'max_attempts'" in problem.msg


def test_run_on_real_worker_reports_results(api_tasks, start_worker):
    from tests.integrations.django_api_elsewhere import elsewhere
    from tests.integrations.django_api_listeners import linger, record

    signals.task_finished.disconnect(record)
    # A handler that is slow to stop would be killed, unreported, and its process replaced.
    worker = start_worker(flowq={"CLEANUP_TIME": 60}, TASKS=TASKS)
    cancelled = linger.enqueue()
    wait_until(Entry.objects.filter(label="lingering").exists)
    cancelled.refresh()
    assert (cancelled.status, cancelled.attempts) == (Status.RUNNING, 1)
    Job.objects.get(id=cancelled.id).cancel()

    moved = elsewhere.using(backend="default")
    results = [
        api_tasks.process_id.enqueue(),
        api_tasks.double.enqueue(21),
        moved.enqueue(),
        api_tasks.divide.enqueue(0),
    ]
    expected = dict(
        zip([task_result.id for task_result in results], ["SUCCESSFUL"] * 3 + ["FAILED"], strict=True)
    )
    signalled = Entry.objects.exclude(label="lingering")
    wait_until(lambda: signalled.count() >= 5)
    assert dict(signalled.values_list("label", "data")) == expected | {cancelled.id: "FAILED"}
    for result in results:
        result.refresh()
    assert [task_result.return_value for task_result in results[:3]] == [
        worker.get_worker_processes()[0].pid,
        42,
        "ran",
    ]
