"""`flowq rotate-keys`, and limit keys across a rotation."""

import pytest
from django.apps import apps
from django.db import connection, connections, transaction

from django_flowq import key_rotation, testing
from django_flowq.key_rotation import KeyRotation
from django_flowq.limits import digest_key
from django_flowq.models import DigestSecret, Job
from django_flowq.models.encrypted_fields import get_encryptable_columns
from tests.encryption import encrypted as tasks
from tests.encryption.support import NEW_KEY, OLD_KEY, store_everywhere


def read_all_values():
    return {
        model: list(model.objects.order_by("pk").values_list(*columns))
        for model in apps.get_app_config("django_flowq").get_models()
        if (columns := get_encryptable_columns(model))
    }


def test_rotate_keys_makes_old_key_unnecessary(db, configure, run_command, monkeypatch):
    monkeypatch.setattr(key_rotation, "_BATCH_SIZE", 7)
    store_everywhere("secret")
    expected = read_all_values()
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    result = run_command("rotate-keys", terminal=True)
    assert result.code == 0 and "Re-encrypted [" in result.err
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    assert read_all_values() == expected
    assert run_command("rotate-keys", "--json").data == {"rotated": 0, "remaining": 0}


def test_rotate_keys_after_interruption_resumes(db, configure, run_command, monkeypatch):
    monkeypatch.setattr(key_rotation, "_BATCH_SIZE", 2)
    tasks.echo.enqueue_many({"value": number} for number in range(5))
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    next(filter(None, KeyRotation().rotate_rows()))
    assert [job.payload["value"] for job in Job.objects.order_by("id")] == list(range(5))
    assert run_command("rotate-keys", "--json").data == {"rotated": 3, "remaining": 0}


def test_rotate_keys_without_old_key_fails_and_changes_nothing(db, configure, run_command):
    job = tasks.echo.enqueue("value")
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    result = run_command("rotate-keys")
    assert result.code == 1 and "1 row could not" in result.err and "ENCRYPTION_KEYS" in result.err
    configure(ENCRYPTION_KEYS=[OLD_KEY])
    assert Job.objects.get(id=job.id).payload == {"value": "value"}


@pytest.mark.postgres
def test_rotate_keys_skips_locked_row_and_returns_to_it(transactional_db, configure):
    locked_id, _ = tasks.echo.enqueue_many([{"value": 1}, {"value": 2}])
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    rotation, other = KeyRotation(), connections.create_connection(connection.alias)
    batch_counts = filter(None, rotation.rotate_rows())
    try:
        other.set_autocommit(False)
        other.cursor().execute("SELECT 1 FROM flowq_job WHERE id = %s FOR UPDATE", [locked_id])
        assert next(batch_counts) == 1
        other.commit()
    finally:
        other.close()
    assert (sum(batch_counts), rotation.count_stale_rows()) == (1, 0)


@pytest.mark.long
def test_rotate_keys_beside_worker_loses_no_result(configure, start_worker):
    tasks.echo.enqueue_many({"value": number} for number in range(1_000))
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    start_worker(wait=False)
    Job.objects.earliest("id").wait(60)
    sum(KeyRotation().rotate_rows())
    jobs = [job if job.is_finished else job.wait(60) for job in Job.objects.order_by("id")]
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    stored = Job.objects.order_by("id").values_list("payload", "result", "runs")
    assert list(stored) == [({"value": number}, number, 1) for number in range(len(jobs))]


def test_limit_keys_across_rotation_stay_equal(db, configure):
    first = tasks.unique_echo.enqueue("account")
    configure(ENCRYPTION_KEYS=[NEW_KEY, OLD_KEY])
    assert tasks.unique_echo.enqueue("account").id == first.id
    sum(KeyRotation().rotate_rows())
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    assert tasks.unique_echo.enqueue("account").id == first.id
    assert tasks.unique_echo.enqueue("other").gate != first.gate
    testing.drain()
    assert tasks.unique_echo.enqueue("account").gate == first.gate


def test_limit_keys_in_other_installation_differ(db, configure):
    with transaction.atomic():
        first = tasks.unique_echo.enqueue("account")
        transaction.set_rollback(True)
    # A secret whose insert was rolled back must not be cached.
    assert not DigestSecret.objects.exists() and not digest_key._secrets
    configure(ENCRYPTION_KEYS=[NEW_KEY])
    second = tasks.unique_echo.enqueue("account")
    assert second.gate != first.gate and second.unique_key != first.unique_key
