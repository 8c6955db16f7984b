"""Flow control applies to remote workers as it does to Python workers."""

import pytest

from django_flowq import Breaker, Concurrency, Debounce, RateLimit
from django_flowq.limits import breakers
from django_flowq.models import DeadLetter, Job
from django_flowq.tasks import registry
from django_flowq.tasks.factory import define_remote_task
from tests.api.support import Api


@pytest.fixture
def enqueue_limited(api, monkeypatch):
    """limited(3, concurrency=1) declares a remote task, and enqueues three jobs of it over HTTP."""

    def declare(count, **options):
        task = define_remote_task("api.limited", {"queue_name": "images", "expose": True, **options})
        monkeypatch.setitem(registry.tasks, task.name, task)
        return [api.enqueue(task.name, payload={"key": 1, "n": n}) for n in range(count)]

    return declare


def test_concurrency_slot_is_held_until_report_or_lease_expiry(
    api, remote_worker, enqueue_limited, advance_clock
):
    first, *_ = enqueue_limited(4, concurrency=Concurrency(1))
    (lease,) = remote_worker.lease(max_jobs=9)
    api.post(f"jobs/{first}/cancel", status=204)
    assert remote_worker.lease() == []
    assert remote_worker.report(lease, "heartbeat", 200) == {"status": "cancelled"}
    remote_worker.report(remote_worker.lease(max_jobs=9)[0], "complete")
    (lost,) = remote_worker.lease(max_jobs=9)
    advance_clock(31)
    assert [lease["job"]["id"] for lease in remote_worker.lease(max_jobs=9)] == [lost["job"]["id"]]


def test_rate_limit_counts_leases(remote_worker, enqueue_limited, advance_clock):
    enqueue_limited(5, rate_limit=RateLimit(2, per=60))
    for _ in range(2):
        leases = remote_worker.lease(max_jobs=9)
        assert len(leases) == 2
        for lease in leases:
            remote_worker.report(lease, "complete")
        assert remote_worker.lease() == []
        advance_clock(65)


def test_breaker_opens_probes_and_closes(remote_worker, enqueue_limited, advance_clock):
    enqueue_limited(5, max_attempts=1, breaker=Breaker("api-partner", failure_threshold=2, reset_timeout=60))
    for _ in range(2):
        remote_worker.report(remote_worker.lease()[0], "fail", error="down")
    assert remote_worker.lease() == []
    advance_clock(61)
    (probe,) = remote_worker.lease(max_jobs=9)
    remote_worker.report(probe, "complete")
    assert (breakers.tripped(), len(remote_worker.lease(max_jobs=9))) == ([], 2)


def test_lease_debounced_job_returns_last_payload_once(remote_worker, enqueue_limited, advance_clock):
    assert len(set(enqueue_limited(3, debounce=Debounce(10, key="key")))) == 1
    assert remote_worker.lease() == []
    advance_clock(11)
    assert [lease["job"]["payload"]["n"] for lease in remote_worker.lease(max_jobs=9)] == [2]


@pytest.mark.parametrize("options", [{}, {"concurrency": 5}], ids=["plain", "gated"])
def test_tenant_pause_blocks_its_jobs_for_every_worker(api, enqueue_limited, options):
    (ours,) = enqueue_limited(1, **options)
    theirs, shared = Api("other").enqueue("api.limited"), Api(None, "worker")
    api.post("queues/images/pause")
    assert [lease["job"]["id"] for lease in shared.lease(max_jobs=9)] == [theirs]
    api.post("queues/images/resume")
    assert [lease["job"]["id"] for lease in shared.lease(max_jobs=9)] == [ours]


def test_lease_frees_queue_capacity_and_retry_ignores_it(api, remote_worker, configure):
    configure(QUEUES={"images": {"capacity": 1}})
    api.enqueue("api.resize")
    api.post("jobs/batch", {"jobs": [{"task_name": "api.resize"}]}, 429)
    (lease,) = remote_worker.lease()
    api.enqueue("api.resize")
    remote_worker.report(lease, "fail", error="again")
    api.post("jobs", {"task_name": "api.resize"}, 429)
    assert len(remote_worker.lease(max_jobs=9)) == 2


def test_lease_at_most_once_job_happens_once(api, remote_worker, enqueue_limited, advance_clock):
    enqueue_limited(1, at_most_once=True)
    api.post("jobs", {"task_name": "api.limited", "config": {"max_retries": 3}}, 400)
    assert len(remote_worker.lease()) == 1
    advance_clock(31)
    assert (remote_worker.lease(), DeadLetter.objects.get().reason) == ([], "worker_crashed")


def test_complete_job_with_oversized_result_applies_payload_limit(api, remote_worker, configure):
    configure(MAX_PAYLOAD_BYTES=1_000)
    api.enqueue("api.resize")
    (lease,) = remote_worker.lease()
    assert "MAX_PAYLOAD_BYTES" in remote_worker.report(lease, "complete", 400, result={"x": "x" * 1_000})
    assert Job.objects.get().status == "running"
