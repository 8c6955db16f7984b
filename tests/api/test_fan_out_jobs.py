from django_flowq.db import sizes
from django_flowq.testing import drain


def start_fan_out(api, **context):
    step = {"name": "resize", "task_name": "api.resize", "fan_out": {"path": "files"}}
    api.start(step, context={"files": ["a", "b", "c"], **context})
    drain()


def test_read_fan_out_jobs_reports_index_and_total(api):
    start_fan_out(api)
    jobs = api.get("jobs")["jobs"]
    assert sorted(job["metadata"]["fan_out_index"] for job in jobs) == [0, 1, 2]
    assert api.get(f"jobs/{jobs[0]['id']}")["metadata"]["fan_out_total"] == 3


def test_lease_fan_out_with_large_context_is_bounded_in_bytes(api, remote_worker, monkeypatch):
    start_fan_out(api, text="x" * 10_000)
    monkeypatch.setattr(sizes, "MAX_BYTES", 15_000)
    leases = [remote_worker.lease(max_jobs=9) for _ in range(2)]
    assert [[lease["job"]["payload"]["item"] for lease in batch] for batch in leases] == [["a", "b"], ["c"]]
