import pytest
from django.template import Context, Engine

from django_flowq import DeadLetter, InvalidPayload, InvalidState, Job, PermanentError, Unique, task, testing
from django_flowq.jobs import replay
from django_flowq.limits import deduplication
from tests.app.models import Entry
from tests.jobs.tasks import notify_operator, pay, refuse, refuse_loudly


def test_replay_of_dead_letter_creates_one_linked_job(db):
    refuse.using(priority=4, tenant="acme", idempotency_key="k", metadata={"a": 1}).enqueue("why")
    failed = testing.run_next()
    new_job = failed.dead_letter.replay()
    copied_fields = ("task_name", "payload", "priority", "tenant", "metadata")
    assert [getattr(new_job, name) for name in copied_fields] == [
        getattr(failed, name) for name in copied_fields
    ]
    assert (new_job.status, new_job.failures, new_job.replay_of.job) == ("pending", 0, failed)
    with pytest.raises(InvalidState, match="replayed or purged already"):
        DeadLetter.objects.get().replay()
    assert DeadLetter.objects.replay() == 0


def test_replay_with_corrected_payload_validates_and_stores_it(db):
    refuse.enqueue("wrong")
    letter = testing.run_next().dead_letter
    with pytest.raises(InvalidPayload, match="'message'"):
        letter.replay({"message": 5})
    assert letter.replay({"message": "right"}).payload == {"message": "right"}


def test_replay_and_purge_of_queryset_apply_its_filter(db, monkeypatch):
    monkeypatch.setattr(replay, "_PAGE_SIZE", 4)
    for queue_name in ("a", "b", "c"):
        refuse.using(queue_name=queue_name).enqueue_many({"message": str(n)} for n in range(10))
    testing.drain()
    assert DeadLetter.objects.filter(job__queue_name="a").replay() == 10
    assert DeadLetter.objects.filter(job__queue_name="b").order_by("-id")[:3].replay() == 3
    assert DeadLetter.objects.filter(job__queue_name="c").purge() == 10
    pending = Job.objects.filter(status="pending").order_by("id")
    assert [job.queue_name + job.payload["message"] for job in pending] == [f"a{n}" for n in range(10)] + [
        "b7",
        "b8",
        "b9",
    ]
    assert (DeadLetter.objects.count(), Job.objects.filter(status="failed").count()) == (20, 30)


def test_replay_with_unique_key_freed_concurrently_inserts_job(db, monkeypatch):
    @task(unique=Unique(key="n"))
    def sync(n: int):
        raise PermanentError

    sync.enqueue_many([{"n": 1}, {"n": 2}])
    testing.drain()
    cancelled_job, _ = sync.enqueue(1), sync.enqueue(2)
    resolve = deduplication.resolve_duplicates
    monkeypatch.setattr(
        deduplication, "resolve_duplicates", lambda *args: cancelled_job.cancel() and resolve(*args)
    )
    assert DeadLetter.objects.replay() == 2
    assert Job.objects.filter(status="pending").count() == 3


def test_dead_letter_with_hook_passes_letter_to_hook(db):
    refuse_loudly.enqueue()
    testing.drain()
    assert Entry.objects.get().data == [refuse_loudly.name, "non_retryable"]


def test_dead_letter_of_failed_hook_enqueues_no_further_hook(db, configure):
    @task(name="broken_hook", on_dead_letter=notify_operator)
    def broken_hook(letter: DeadLetter):
        raise PermanentError

    configure(ON_DEAD_LETTER="broken_hook")
    refuse.enqueue()
    assert [job.task_name for job in testing.drain(advance=True)] == [refuse.name, "broken_hook"]
    assert DeadLetter.objects.count() == 2


def test_checkpoint_after_retry_or_replay_is_not_repeated(db):
    outage = Entry.objects.create(label="mail is down")
    pay.enqueue("charged")
    (job,) = testing.drain(advance=True)
    assert job.runs == 2
    outage.delete()
    job.dead_letter.replay()
    assert testing.run_next().result == "charged"
    assert Entry.objects.filter(label="charged").count() == 1


def test_render_template_with_mutating_methods_changes_nothing(db):
    refuse.enqueue()
    variables = {
        "letter": testing.run_next().dead_letter,
        "letters": DeadLetter.objects,
        "jobs": Job.objects.all(),
    }
    variables["job"] = job = refuse.enqueue()
    names = ["letter.replay", "letters.replay", "letters.purge", "job.cancel", "jobs.cancel"]
    assert (
        Engine().from_string("".join(f"{{{{ {name} }}}}" for name in names)).render(Context(variables)) == ""
    )
    assert (Job.objects.get(status="pending"), DeadLetter.objects.get().replayed_at) == (job, None)
