import sys
from datetime import timedelta
from traceback import format_exception

import pytest
from django.core.exceptions import ValidationError
from hypothesis import given
from hypothesis import strategies as st

from django_flowq import Backoff, Job, PermanentError, Retry, Snooze, task, testing
from django_flowq.db import clock
from django_flowq.jobs import failures
from django_flowq.tasks import registry
from tests.jobs.tasks import add, explode


def define_failing_task(error, **options):
    def handler():
        raise error

    return task(name="raising", **options)(handler)


def is_delayed(job, seconds):
    """A delay runs from when the outcome was recorded: after the attempt ended, and before now."""
    return job.attempts.last().finished_at <= job.run_after - timedelta(seconds=seconds) <= clock.now()


def test_retry_after_max_attempts_creates_dead_letter(db, events):
    job = explode.enqueue()
    assert (testing.run_next().status, is_delayed(Job.objects.get(), 60)) == ("retrying", True)
    assert testing.run_next() is None
    (job,) = testing.drain(advance=True)
    assert (job.status, job.error, job.dead_letter.reason) == (
        "failed",
        "RuntimeError: boom",
        "max_attempts_exceeded",
    )
    attempts = list(job.attempts.all())
    assert [(attempt.number, attempt.outcome, attempt.category) for attempt in attempts] == [
        (n, "failed", "unknown") for n in (1, 2, 3)
    ]
    assert "in explode" in attempts[0].traceback
    received = [
        (name, type(details.get("exception")))
        for name, details in events
        if name in ("job_retrying", "job_failed")
    ]
    assert received == [("job_retrying", RuntimeError)] * 2 + [("job_failed", RuntimeError)]


@pytest.mark.once
def test_backoff_delay_follows_each_strategy():
    def get_delays(backoff):
        return [backoff.delay(failures) for failures in (1, 2, 3, 4, 10_000)]

    assert get_delays(Backoff.fixed(timedelta(seconds=2))) == [2] * 5
    assert get_delays(Backoff.linear(2, cap=7)) == [2, 4, 6, 7, 7]
    assert get_delays(Backoff.exponential(initial=2, cap=60, jitter=0)) == [2, 4, 8, 16, 60]
    assert sum(Backoff.exponential(jitter=0).delay(failures) for failures in range(1, 10)) > 2 * 3600


@pytest.mark.once
@given(st.floats(0, 1e6), st.floats(0, 1e6), st.floats(0, 1), st.integers(1, 2**31))
def test_backoff_delay_with_jitter_stays_within_fraction_and_cap(initial, cap, jitter, failures):
    base = Backoff.exponential(initial, cap, jitter=0).delay(failures)
    assert (
        base * (1 - jitter) - 1e-6 <= Backoff.exponential(initial, cap, jitter).delay(failures) <= cap + 1e-6
    )


def test_retry_and_snooze_set_delay_and_only_retry_uses_attempt(db):
    define_failing_task(Retry(after=30)).enqueue()
    job = testing.run_next()
    assert (job.status, job.failures, is_delayed(job, 30)) == ("retrying", 1, True)
    define_failing_task(Snooze(45), max_attempts=1).enqueue()
    job = testing.run_next()
    assert (job.status, job.failures, job.error, is_delayed(job, 45)) == ("pending", 0, None, True)
    assert job.attempts.get().outcome == "snoozed"


class Throttled(Exception):
    category = "rate_limit"


class FatalConnectionError(ConnectionError):
    category = "fatal"


@pytest.mark.parametrize(
    ("error", "options", "category", "status"),
    [
        (ConnectionError(), {}, "transient", "retrying"),
        (ValueError("invalid, fatal, permanent"), {}, "unknown", "retrying"),
        (SystemExit(3), {}, "unknown", "retrying"),
        (Throttled(), {}, "rate_limit", "retrying"),
        (FatalConnectionError(), {}, "fatal", "failed"),
        (ValidationError("no"), {}, "validation", "failed"),
        (PermanentError(), {}, "fatal", "failed"),
        (ExceptionGroup("", [OSError(), PermanentError()]), {}, "fatal", "failed"),
        (ExceptionGroup("", [OSError()]), {}, "unknown", "retrying"),
        (KeyError(), {"fail_on": (LookupError,)}, "fatal", "failed"),
        (KeyError(), {"fail_on": (Exception,), "retry_on": KeyError}, "unknown", "retrying"),
        (ValidationError("no"), {"retry_on": (ValidationError,)}, "transient", "retrying"),
        (PermanentError(), {"retry_on": (Exception,)}, "fatal", "failed"),
        (Retry(), {"fail_on": (Exception,)}, "transient", "retrying"),
    ],
)
def test_build_failure_classifies_error_by_type(db, error, options, category, status):
    define_failing_task(error, **options).enqueue()
    job = testing.run_next()
    assert (job.attempts.get().category, job.status) == (category, status)


class Unprintable(Exception):
    def __str__(self):
        sys.exit()


@pytest.mark.parametrize(
    ("error", "stored"),
    [
        (RuntimeError("a\x00b\ud800c\x1ed"), "RuntimeError: a\ufffdb\ufffdc\ufffdd"),
        (RuntimeError("x" * 50_000_000), "characters cut"),
        (Unprintable(), "__str__ failed"),
        (RuntimeError(), "RuntimeError"),
    ],
    ids=["unstorable", "huge", "unprintable", "empty"],
)
def test_finalize_with_unstorable_error_sanitizes_and_truncates_it(db, caplog, error, stored):
    # pytest-xdist cannot carry such a captured log between its processes.
    caplog.set_level("CRITICAL", "django_flowq")
    define_failing_task(error, max_attempts=1).enqueue()
    job = testing.run_next()
    assert stored in job.error
    assert len(job.error) + len(job.attempts.get().traceback) < 50_000


@pytest.mark.once
def test_build_failure_with_cached_frames_matches_format_exception():
    def fail(numbers):
        try:
            return numbers[0] + numbers[1]
        except IndexError as error:
            raise ExceptionGroup(str(numbers), [error]) from error

    for numbers in ([], [1], []):
        with pytest.raises(ExceptionGroup) as raised:
            fail(numbers)
        assert failures.build_failure(raised.value, None).traceback == "".join(format_exception(raised.value))


def test_execute_with_missing_handler_waits_one_hour_without_using_attempt(db, monkeypatch):
    add.enqueue(1)
    with monkeypatch.context() as old_deploy:
        old_deploy.delitem(registry.tasks, add.name)
        (job,) = testing.drain(advance=3_400)
        assert (job.status, job.failures) == ("pending", 0)
        (job,) = testing.drain(advance=True)
    assert job.dead_letter.reason == "handler_not_found"
    job.dead_letter.replay()
    assert testing.run_next().result == 2


def test_failure_with_sensitive_argument_redacts_errors_and_logs(db, caplog):
    @task(sensitive=["card"], max_attempts=1)
    def charge(card: dict, cents: int):
        raise ValueError(f"declined {card}")

    number = "4242" * 4
    charge.enqueue({"number": number}, 500)
    job = testing.run_next()
    assert job.visible_payload == {"card": "********", "cents": 500}
    assert "declined" in caplog.text
    assert number not in job.error + job.attempts.get().traceback + job.dead_letter.message + caplog.text
