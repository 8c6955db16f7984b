from types import SimpleNamespace

import pytest

from django_flowq import Backoff, Breaker, Job, PermanentError, task, testing
from django_flowq.limits import breakers


@pytest.fixture
def service(db):
    service = SimpleNamespace(error=ConnectionError, calls=0)

    @task(breaker=Breaker("pay", 3, reset_timeout=30, half_open_max=2), backoff=Backoff.fixed(0))
    def call() -> None:
        service.calls += 1
        if service.error:
            raise service.error

    service.task = call
    call.enqueue_many([{}] * 10)
    return service


def get_states():
    return [status.state for status in breakers.tripped()]


def test_breaker_opens_at_threshold_for_prefetched_jobs(service, worker):
    worker.run(worker.claim())
    assert (service.calls, get_states(), worker.claim()) == (3, ["open"], [])
    assert sorted(Job.objects.values_list("runs", flat=True)) == [0] * 7 + [1] * 3
    assert "breaker 'pay' is open until" in Job.objects.first().waiting_reason


def test_half_open_breaker_follows_probe_and_replaces_lost_probe(service, create_worker, advance_clock):
    worker, crashing_worker = create_worker(), create_worker()
    testing.drain()
    advance_clock(31)
    assert (len(crashing_worker.claim()), worker.claim(), get_states()) == (2, [], ["half_open"])
    crashing_worker.crash()
    worker.run(worker.claim(1))
    assert (service.calls, get_states(), worker.claim()) == (4, ["open"], [])
    service.error = None
    advance_clock(31)
    worker.run(worker.claim(1))
    assert (get_states(), len(worker.claim())) == ([], 9)


def test_breaker_counts_only_consecutive_service_failures(service, worker):
    for error in (ConnectionError, ConnectionError, None, ConnectionError, *[PermanentError] * 4, OSError):
        service.error = error
        worker.run(worker.claim(1))
    assert (service.calls, get_states()) == (9, [])
    worker.run(worker.claim(1))
    assert get_states() == ["open"]


def test_breaker_is_shared_by_name_and_can_be_reset(service):
    @task(breaker=Breaker("pay"), queue_name="other")
    def refund() -> None: ...

    testing.drain()
    refund.enqueue()
    assert testing.drain(["other"]) == []
    assert [breakers.reset("pay"), breakers.reset("pay")] == [True, False]
    assert [job.status for job in testing.drain(["other"])] == ["completed"]
