"""A sensitive argument is not stored, in whichever representation an error quotes it."""

import json
from datetime import UTC, date, datetime
from types import SimpleNamespace
from urllib.parse import urlencode
from uuid import UUID

import pytest
from django.db import transaction

from django_flowq import task, testing
from django_flowq.tasks import redaction

TOKEN = UUID("9f1c2d3e-4b5a-4978-8695-a4b3c2d1e0f9")
BORN = datetime(1984, 11, 23, 7, 45, tzinfo=UTC)
KEY = "".join(f"{number:04}secret" for number in range(5_000))


def get_stored_error(secret, make_error):
    def leak(secret):
        raise make_error(secret)

    leak.__annotations__["secret"] = type(secret)
    task(leak, sensitive=["secret"], max_attempts=1).enqueue(secret)
    job = testing.run_next()
    return job.error, job.attempts.get().traceback


@pytest.mark.parametrize(
    ("secret", "format_secret", "expected"),
    [
        (b"hunter2", repr, "b'********'"),
        (b"\xff\x00it's", repr, 'b"********"'),
        ("pässword".encode(), bytes.decode, "********"),
        (b"\xde\xad\xbe\xef", bytes.hex, "********"),
        (bytearray(b"\xffit's"), repr, 'bytearray(b"********")'),
        ('pä"ss', json.dumps, '"********"'),
        ("pä'ss", lambda text: repr(text.encode()), 'b"********"'),
        ("pass'word", lambda text: repr(f'"{text}"'), """'"********"'"""),
        ("p@ss word", lambda text: urlencode({"key": text}), "key=********"),
        (TOKEN, lambda token: token.hex, "********"),
        (BORN, str, "********+00:00"),
        (BORN.date(), repr, "datetime.date(********)"),
    ],
)
def test_error_with_formatted_secret_is_redacted(db, secret, format_secret, expected):
    error, traceback = get_stored_error(secret, lambda value: ValueError(format_secret(value)))
    assert error == traceback.splitlines()[-1] == f"ValueError: {expected}"


@pytest.mark.parametrize("padding", [0, 1_500])
def test_error_truncated_inside_secret_is_redacted(db, padding):
    error, traceback = get_stored_error(KEY, lambda value: ValueError(f"{'<' * padding} {value} end"))
    assert "secret" not in error + traceback.partition("ValueError: ")[2]
    assert error.endswith("characters cut] ******** end")


def test_exception_group_with_multiline_secret_is_redacted(db):
    _, traceback = get_stored_error(
        "-----BEGIN-----\nMIIEvQIBADANBg\n", lambda value: ExceptionGroup("both", [ValueError(value)])
    )
    assert "ValueError: ********" in traceback
    assert "MIIE" not in traceback


def test_recording_failure_does_not_read_from_replica(db, settings):
    settings.DATABASE_ROUTERS = [SimpleNamespace(db_for_read=lambda model, **_: "a replica that lags")]
    task(name="routed", sensitive=["card"])(lambda card: int(card)).enqueue("4242 4242")
    assert testing.run_next().error.endswith("'********'")


def test_redact_text_without_secret_is_unchanged():
    text = "Declined on 2030-01-01 [12 characters cut] for good"
    payload = {"pin": "12", "note": "a\nb", "born": str(date(1984, 11, 23)), "ok": True, "card": "4242" * 4}
    assert redaction.redact_arguments(text, payload, list(payload)) == text


def test_failed_on_commit_callback_logs_no_secret(transactional_db, caplog):
    @task(atomic=True, sensitive=["card"])
    def charge(card: str):
        transaction.on_commit(lambda: int(card))

    charge.enqueue("4242 " * 4)
    assert testing.run_next().status == "completed"
    assert "ValueError" in caplog.text
    assert "4242 4242" not in caplog.text
    assert not any(record.exc_info for record in caplog.records)
