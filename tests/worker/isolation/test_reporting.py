"""What reaches Sentry and the log."""

import json
import logging
from secrets import token_hex

import pytest

from django_flowq import signals, task, testing
from tests.support.processes import get_headless_apps
from tests.worker.isolation import sentry_tasks

ENQUEUE = """
import os
from tests.worker.isolation import sentry_tasks
sentry_tasks.enqueue_in_request(os.environ["CARD"])
"""


@pytest.mark.long
@pytest.mark.parametrize("with_logging", [False, pytest.param(True, marks=pytest.mark.postgres)])
def test_sentry_with_sensitive_argument_gets_own_scope_and_no_secret(
    start_program, tmp_path, monkeypatch, with_logging
):
    monkeypatch.setenv("CARD", card := token_hex(8))
    path = tmp_path / "envelopes"
    apps = [*get_headless_apps()["INSTALLED_APPS"], "tests.worker.isolation.receivers.SentryConfig"]
    overrides = {"ENVELOPE_PATH": str(path), "SENTRY_LOGGING": with_logging, "INSTALLED_APPS": apps}
    settings = "--settings=tests.worker.isolation.sentry_settings"
    assert start_program("-m", "django", "shell", settings, "-c", ENQUEUE, **overrides).wait() == 0
    plain = sentry_tasks.decline.using(tenant="other").enqueue("out of stock")
    flags = ("--burst", "--skip-checks", "--concurrency", 1)
    assert start_program("-m", "django", "runworker", settings, *flags, **overrides).wait() == 0

    sent = path.read_text()
    assert card not in sent and card[::-1] not in sent and "flowq.secrets" not in sent
    assert '"name":"charge ********"' in sent and '"body":"Charging ********"' in sent
    events = [item for item in map(json.loads, filter(None, sent.splitlines())) if "exception" in item]
    assert [event["exception"]["values"][-1]["type"] for event in events[:2]] == [
        "RuntimeError",
        "InvalidPayload",
    ]
    by_job = {event["extra"]["job_id"]: event for event in events[2:]}
    assert len(by_job) == len(events[2:]) == 4

    event = by_job.pop(str(plain.id))
    assert "user" not in event and not {"ann", "bob"} & event["tags"].keys()
    assert (event["tags"]["flowq.tenant"], event["tags"]["region"]) == ("other", "eu")
    assert event["exception"]["values"][-1]["stacktrace"]["frames"][-1]["vars"] == {
        "reason": "'out of stock'"
    }
    assert ["out of stock"] in [
        breadcrumb["data"].get("db.params", [])[-1:]
        for breadcrumb in event["breadcrumbs"]["values"]
        if "data" in breadcrumb
    ]

    assert sorted(event["user"]["id"] for event in by_job.values()) == ["ann", "bob", "bob"]
    for event in by_job.values():
        assert {"ann", "bob"} & event["tags"].keys() == {event["user"]["id"]}
        assert event["exception"]["values"][-1]["value"].startswith("card ******** was refused")


@task(max_attempts=1)
def raise_large_error(is_cause: bool):
    error = ValueError("x" * 50_000_000)
    if is_cause:
        raise RuntimeError("short") from error
    raise error


@pytest.mark.once
@pytest.mark.parametrize("is_cause", [False, True])
def test_log_with_50_mb_exception_is_truncated(transactional_db, caplog, is_cause):
    job = raise_large_error.enqueue(is_cause)
    testing.run_next()
    signals.worker_error.emit(object, exception=ValueError("y" * 1_000_000))

    job_text, worker_text = map(logging.Formatter().format, caplog.records)
    assert str(job.id) in job_text and "in raise_large_error" in job_text
    for text in (job_text, worker_text):
        assert "characters cut" in text and len(text) < 60_000
