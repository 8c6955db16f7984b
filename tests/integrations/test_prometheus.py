import sys

import pytest
from django.db import connection
from prometheus_client import CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families

from django_flowq.integrations import prometheus
from django_flowq.testing import drain
from tests.monitoring.tasks import decline, flake, note


def scrape(tenant=None):
    body, content_type = prometheus.render(tenant)
    assert content_type.startswith("text/plain")
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in text_string_to_metric_families(body.decode())
        for sample in family.samples
    }


def test_scrape_reports_outcomes_backlog_and_histograms(db):
    note.enqueue_many({} for _ in range(3))
    decline.enqueue()
    flake.enqueue()
    drain()
    odd = 'a "b" \\ {c}'
    note.using(queue_name=odd).enqueue()
    metrics = scrape()
    outcomes = ("completed", "failed", "retried", "cancelled")
    assert [metrics["flowq_jobs_total", outcome, "default"] for outcome in outcomes] == [3, 1, 1, 0]
    assert metrics["flowq_queue_jobs", "default", "scheduled"] == metrics["flowq_queue_jobs", odd, "due"] == 1
    assert (
        metrics["flowq_queue_oldest_due_seconds", odd] > metrics["flowq_queue_oldest_due_seconds", "default"]
    )
    assert metrics["flowq_dead_letters", "default"] == 1
    for name in ("flowq_job_wait_seconds", "flowq_job_run_seconds"):
        assert metrics[f"{name}_count", "default"] == metrics[f"{name}_bucket", "600.0", "default"] == 5
        assert metrics[f"{name}_sum", "default"] > 0


def test_scrape_as_tenant_excludes_other_tenants(db):
    note.using(tenant="acme").enqueue()
    decline.using(tenant="bolt", queue_name="secret").enqueue()
    note.using(tenant="bolt").enqueue()
    drain()
    assert scrape("acme")["flowq_jobs_total", "completed", "default"] == 1
    assert scrape()["flowq_jobs_total", "completed", "default"] == 2
    assert not [key for key in scrape("acme") if "secret" in key or "workers" in key[0]]


def test_register_collector_makes_no_query(db, django_assert_num_queries):
    registry = CollectorRegistry(auto_describe=True)
    with django_assert_num_queries(0):
        registry.register(prometheus.Collector())
    assert registry.get_sample_value("flowq_workers") == 0


@pytest.mark.once
def test_scrape_without_library_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "prometheus_client", None)
    with pytest.raises(prometheus.MetricsUnavailable, match=r"django-flowq\[metrics\]"):
        prometheus.render()


SCRAPE_SCRIPT = """
import django, httpx, prometheus_client
django.setup()
from django_flowq import Job
from django_flowq.integrations.prometheus import Collector

prometheus_client.REGISTRY.register(Collector())
server, _ = prometheus_client.start_http_server(0, "127.0.0.1")
with httpx.Client(timeout=60, trust_env=False) as client:
    for _ in range(12):
        assert "flowq_workers" in client.get(f"http://127.0.0.1:{server.server_port}").text
assert Job.objects.count() == 0
"""


@pytest.mark.postgres
def test_scrape_more_often_than_pool_size_releases_connections(start_program):
    database = {**connection.settings_dict, "OPTIONS": {"pool": {"max_size": 10, "timeout": 10}}}
    program = start_program("-c", SCRAPE_SCRIPT, DATABASES={"default": database})
    assert program.wait() == 0, program.output
