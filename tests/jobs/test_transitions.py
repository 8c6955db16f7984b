"""The follow-ups of a state change, and the owners that they reach."""

import pytest
from django.db import connection, transaction

from django_flowq import DeadLetter, Flow, Job, testing
from django_flowq.events import wakeups
from django_flowq.jobs import owners, retention
from tests.jobs.tasks import add, refuse


class RecordingOwner:
    """A second JobOwner, which owns no job."""

    def __init__(self):
        self.calls = []

    def handle_finished_jobs(self, job_ids):
        letter_count = DeadLetter.objects.filter(job_id__in=job_ids).count()
        self.calls.append((set(job_ids), letter_count, connection.in_atomic_block))

    def replay_dead_letters(self, letter_ids):
        return {}

    def get_results(self, run):
        return None

    def measure_results(self, runs):
        return {}

    def load_job_secrets(self, jobs):
        return {}

    def load_redactors(self, rows):
        return {}

    def prune_finished(self, cutoff):
        yield 1_000


@pytest.fixture
def second_owner(monkeypatch):
    monkeypatch.setattr(owners, "_owners", dict(owners._owners))
    owners.register_owner(owner := RecordingOwner())
    return owner


def test_finalize_of_owned_job_calls_every_owner_in_transaction(transactional_db, second_owner):
    workflow = Flow.chain("fails", refuse.prepare()).start()
    (job,) = testing.drain()
    assert second_owner.calls == [({job.id}, 1, True)]
    assert workflow.wait(0).status == "failed"


def test_terminate_of_owned_job_calls_every_owner(db, second_owner):
    Flow.chain("cancelled", add.prepare(1)).start()
    (job := Job.objects.get()).cancel()
    assert second_owner.calls == [({job.id}, 0, True)]


def test_finalize_and_terminate_of_plain_jobs_call_no_owner(db, second_owner):
    add.enqueue(1), refuse.enqueue(), add.enqueue(2).cancel()
    assert len(testing.drain()) == 2
    assert second_owner.calls == []


def test_replay_and_prune_with_two_owners_merge_results(db, second_owner):
    Flow.chain("fails", refuse.prepare()).start()
    testing.drain()
    assert DeadLetter.objects.get().replay().status == "pending"
    assert sum(retention.prune_finished()) == 1_000


@pytest.mark.parametrize(("end_job", "signal"), [(testing.drain, "job_completed"), (None, "job_cancelled")])
def test_final_step_sends_job_signal_before_workflow_signal(transactional_db, events, end_job, signal):
    Flow.chain("sums", add.prepare(1)).start()
    (end_job or Job.objects.cancel)()
    assert [name for name, _ in events if name in (signal, "workflow_finished")] == [
        signal,
        "workflow_finished",
    ]


def test_enqueue_in_transaction_wakes_workers_after_commit_and_before_signal(
    transactional_db, events, monkeypatch
):
    monkeypatch.setattr(wakeups, "local_listeners", [lambda topic: events.append(("wakeup", topic))])
    with transaction.atomic():
        add.enqueue(1)
        assert not events
    assert [name for name, _ in events] == ["wakeup", "job_enqueued"]
