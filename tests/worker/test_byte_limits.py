"""Claims, prefetch, outcome buffers, signal pages and recovery are bounded in bytes."""

import tracemalloc
from contextlib import closing

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_flowq import Attempt, Concurrency, DeadLetter, Job, batch_task, remote_task, signals, task
from django_flowq.db.records import expand_batches
from django_flowq.events import publish
from django_flowq.jobs import claim, deadlines, finalize, leases, remote_leases, replay
from django_flowq.models import Checkpoint
from django_flowq.models.job import ExecutorType
from django_flowq.worker import shared_state
from django_flowq.worker.options import Options
from django_flowq.worker.process.claimer import Claimer
from tests.worker import tasks
from tests.worker.support import PARTITION, IdleExecutor, create_claim_scope

MAX_BYTES = 250_000
# 100,000 bytes in UTF-8, so the third reaches MAX_BYTES.
TEXT = "é" * 50_000
LIMITED_PARTITION = PARTITION._replace(limited=True)


@task
def consume_text(item: str) -> None: ...


@task(concurrency=Concurrency(100))
def consume_limited_text(item: str) -> None: ...


@batch_task(size=100, wait=0)
def consume_texts(items: list[str]) -> None: ...


consume_remote_text = remote_task("tests.consume_remote_text", queue_name="remote")


@pytest.fixture(autouse=True)
def scope(transactional_db, monkeypatch):
    monkeypatch.setattr("django_flowq.db.sizes.MAX_BYTES", MAX_BYTES)
    return create_claim_scope()


@pytest.fixture
def executor():
    return IdleExecutor(
        ExecutorType.THREAD,
        range(2),
        shared_state.map_shared_array(shared_state.allocate_memory(2)),
        None,
        lambda run: None,
    )


@pytest.fixture
def claimer(scope, executor):
    """A claimer whose executor prefetches hundreds of jobs, because it has measured short ones."""
    claimer = Claimer(scope.owner, Options(), [executor], set(), executor._shared_array)
    tasks.noop.enqueue_many([{}] * 100)
    executor.submit(runs := claim.claim_jobs(PARTITION, scope, 100))
    for _ in runs:
        run = executor._waiting.get()
        run.started_ns, run.ended_ns = 1, 2
    executor.remove_ended_runs(runs)
    finalize.finalize_jobs(scope.owner, runs)
    assert executor.get_capacity() > 100
    claimer._wake_partition(PARTITION, 0)
    with closing(claimer.wakeup_socket):
        yield claimer


def count_running_jobs():
    return Job.objects.filter(status="running").count()


def measure_peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("handler", "partition"),
    [
        (consume_text, PARTITION),
        (consume_limited_text, LIMITED_PARTITION),
        (consume_texts, LIMITED_PARTITION),
    ],
)
def test_claim_with_large_payloads_stops_at_the_byte_limit_in_order(scope, handler, partition):
    job_ids = handler.enqueue_many([{"item": TEXT}] * 7)
    claims = [[run.id for run in expand_batches(claim.claim_jobs(partition, scope, 100))] for _ in range(3)]
    assert claims == [job_ids[:3], job_ids[3:6], job_ids[6:]]


def test_claim_with_a_payload_above_the_byte_limit_takes_only_that_job(scope):
    large, _ = consume_text.enqueue(TEXT * 3), consume_text.enqueue("")
    assert [run.id for run in claim.claim_jobs(PARTITION, scope, 100)] == [large.id]


def test_remote_lease_with_large_payloads_stops_at_the_byte_limit():
    consume_remote_text.enqueue_many([{"item": TEXT}] * 5)
    assert [len(remote_leases.lease_jobs("remote", worker="test", limit=100)) for _ in range(2)] == [3, 2]


def test_prefetch_with_large_payloads_after_small_ones_stops_at_the_byte_limit(claimer, executor):
    consume_text.enqueue_many([{"item": TEXT}] * 20)
    for _ in range(3):
        claimer._claim_jobs(executor)
    assert count_running_jobs() == 3

    claimer._release_unstarted_runs(float("inf"))
    claimer._claim_jobs(executor)
    assert count_running_jobs() == executor.slot_count, (
        "The partition must stay due after a claim that the limit ended."
    )


def test_prefetch_with_large_unrecorded_results_is_released(claimer, executor):
    tasks.noop.enqueue_many([{}] * 20)
    claimer._claim_jobs(executor)
    ended = []
    while not executor._waiting.empty():
        ended.append(run := executor._waiting.get())
        run.started_ns, run.ended_ns, run.result = 1, 2, "1" * 100_000
        executor._end_run(run, shared_state.get_slot_offset(0))

    claimer._release_unstarted_runs(0)
    assert (len(ended), count_running_jobs(), executor.get_capacity()) == (3, 3, 0)
    executor.remove_ended_runs(ended)
    assert executor.get_capacity() >= executor.slot_count


def test_finish_with_large_results_writes_bounded_statements(scope):
    tasks.noop.enqueue_many([{}] * 10)
    runs = claim.claim_jobs(PARTITION, scope, 10)
    for run in runs:
        run.result = f'"{"x" * 100_000}"'
    with CaptureQueriesContext(connection) as queries:
        assert finalize.finalize_jobs(scope.owner, runs) == []
    assert max(len(query["sql"]) for query in queries) < 2 * MAX_BYTES
    assert [len(job.result) for job in Job.objects.all()] == [100_000] * 10


def test_signal_with_large_payloads_loads_bounded_pages():
    job_ids, received_ids = consume_text.enqueue_many([{"item": "x" * 100_000}] * 60), []

    def receive_job(job, **_):
        received_ids.append(job.id)

    signals.job_completed.connect(receive_job)
    try:
        peak = measure_peak_bytes(lambda: publish.send_job_signal(signals.job_completed, job_ids))
    finally:
        signals.job_completed.disconnect(receive_job)
    assert received_ids == job_ids and peak < 3_000_000


def test_replay_with_large_payloads_and_checkpoints_loads_bounded_pages(scope):
    text = "x" * 100_000
    job_ids = consume_text.enqueue_many([{"item": text}] * 60)
    Checkpoint.objects.bulk_create(Checkpoint(job_id=job_id, name="step", value=text) for job_id in job_ids)
    deadlines.fail_missed_deadlines(job_ids)

    peak = measure_peak_bytes(lambda: list(replay.replay_dead_letters(DeadLetter.objects.all())))

    copies = Checkpoint.objects.filter(job__status="pending").select_related("job")
    assert [(copy.value, copy.job.payload) for copy in copies] == [(text, {"item": text})] * 60
    assert peak < 4_000_000


def test_recovery_with_a_large_payload_does_not_load_it(scope):
    consume_text.enqueue("x" * 4_000_000)
    claim.claim_jobs(PARTITION, scope, 1)
    assert measure_peak_bytes(lambda: leases.release_lease(scope.owner)) < 2_000_000
    assert Attempt.objects.get().outcome == "lost"
