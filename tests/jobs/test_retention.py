from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from django_flowq import Attempt, DeadLetter, Flow, Job, Workflow, testing
from django_flowq.jobs import retention
from django_flowq.models import Checkpoint
from tests.app.models import Comment, Receipt
from tests.jobs.tasks import add, pay, refuse


def backdate_rows(days):
    timestamp = timezone.now() - timedelta(days=days)
    Job.objects.update(created_at=timestamp)
    DeadLetter.objects.exclude(replayed_at=None).update(replayed_at=timestamp)
    Job.objects.exclude(finished_at=None).update(finished_at=timestamp)


def test_prune_deletes_only_expired_unreferenced_jobs(db, monkeypatch):
    monkeypatch.setattr(retention, "_SCAN_BATCH_SIZE", 3)
    cascading, guarded, unreplayed = add.enqueue(1), add.enqueue(2), refuse.enqueue()
    waiting, replayed = add.using(run_after=3600).enqueue(3), refuse.enqueue()
    pay.enqueue("with a checkpoint")
    add.enqueue_many({"a": n} for n in range(7))
    testing.drain()
    receipt = Receipt.objects.create(job=cascading, guarded_job=guarded)
    DeadLetter.objects.get(job=replayed).replay().cancel()
    backdate_rows(days=13)
    assert sum(retention.prune_finished()) == 0
    backdate_rows(days=15)
    add.enqueue(4)
    recent = testing.run_next()

    assert sum(retention.prune_finished()) == 10
    assert set(Job.objects.all()) == {cascading, guarded, unreplayed, waiting, recent}
    assert (Receipt.objects.get(), DeadLetter.objects.get().job) == (receipt, unreplayed)
    assert (Attempt.objects.count(), Checkpoint.objects.count()) == (4, 0)


def test_prune_with_retention_disabled_deletes_nothing(db, configure):
    configure(RETENTION=None)
    add.enqueue(1).cancel()
    backdate_rows(days=10_000)
    assert sum(retention.prune_finished()) == 0
    assert sum(retention.prune_finished(older_than=60)) == 1


def test_prune_after_recent_replay_keeps_idempotency_key(db):
    webhook = refuse.using(idempotency_key="evt_1")
    webhook.enqueue()
    testing.drain()
    backdate_rows(days=20)
    DeadLetter.objects.get().replay()
    assert sum(retention.prune_finished()) == 0
    assert webhook.enqueue().is_duplicate


def test_prune_with_concurrent_replay_keeps_idempotency_key(db, monkeypatch):
    refuse.using(idempotency_key="evt_1").enqueue()
    testing.drain()
    backdate_rows(days=20)
    get_retained_ids = retention.get_retained_ids
    monkeypatch.setattr(
        retention, "get_retained_ids", lambda *args: DeadLetter.objects.replay() and get_retained_ids(*args)
    )
    assert sum(retention.prune_finished()) == 0


def test_delete_of_workflow_deletes_its_jobs(db):
    workflow = Flow.chain("sums", add.prepare(1), add.prepare(2)).start()
    testing.run_next()
    workflow.delete()
    assert (Job.objects.count(), Attempt.objects.count(), testing.drain()) == (0, 0, [])


@pytest.mark.parametrize(("uuid_field", "integer_field"), [("by_text", "by_text"), ("by_uuid", "by_integer")])
def test_prune_with_generic_foreign_keys_keeps_referenced_rows(db, uuid_field, integer_field):
    job, _ = add.enqueue(1), add.enqueue(2)
    workflow, _ = (Flow.chain("sums", add.prepare(1)).start() for _ in range(2))
    failed_job, _ = refuse.enqueue(), refuse.enqueue()
    testing.drain()
    for letter in DeadLetter.objects.all():
        letter.replay().cancel()
    letter = DeadLetter.objects.get(job=failed_job)
    for field, target in ((uuid_field, job), (uuid_field, workflow), (integer_field, letter)):
        Comment.objects.create(**{field: target})

    assert sum(retention.prune_finished(older_than=-60)) == 5
    assert set(Job.objects.filter(step=None)) == {job, failed_job}
    assert (Workflow.objects.get(), DeadLetter.objects.get()) == (workflow, letter)


def test_prune_with_missing_generic_foreign_key_table_deletes_jobs(db):
    connection.cursor().execute(f"DROP TABLE {Comment._meta.db_table}")
    add.enqueue(1).cancel()
    assert sum(retention.prune_finished(older_than=-60)) == 1
