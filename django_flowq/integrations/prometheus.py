"""Prometheus metrics, for the API, the health server and projects' own registries.

They are read from the database, so every process reports the same values.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate
from typing import TYPE_CHECKING

from django_flowq.db import database
from django_flowq.events import counters
from django_flowq.exceptions import FlowqError
from django_flowq.jobs import leases
from django_flowq.monitoring import stats

if TYPE_CHECKING:
    from prometheus_client import Metric


_OUTCOMES = {"completed": "completed", "retrying": "retried", "failed": "failed", "cancelled": "cancelled"}
_HISTOGRAMS = {
    "wait": "Time from when a job was due until a worker took it.",
    "run": "Time that a handler ran.",
}


class MetricsUnavailable(FlowqError):
    """prometheus-client is not installed."""


def render(tenant: str | None = None) -> tuple[bytes, str]:
    """Return the exposition text for `tenant` (None for all) and its content type."""
    collector = Collector(tenant)
    from prometheus_client import generate_latest

    # generate_latest writes format 0.0.4, even where the library supports a newer one.
    return generate_latest(collector), "text/plain; version=0.0.4; charset=utf-8"


class Collector:
    """For a project's own registry: `REGISTRY.register(Collector())`."""

    def __init__(self, tenant: str | None = None) -> None:
        try:
            from prometheus_client import core
        except ImportError:
            raise MetricsUnavailable(
                "Metrics need prometheus-client. Install it with: pip install 'django-flowq[metrics]'"
            ) from None
        self._core = core
        self._tenant = tenant

    def describe(self) -> list[Metric]:
        """Empty, so that registering makes no query."""
        return []

    def collect(self) -> Iterator[Metric]:
        """Read every metric now, and close the database connection if this call opened it."""
        # A scrape's thread is not a request's, so Django would never return its connection to the pool.
        connection = database.get_connection()
        was_connected = connection.connection is not None
        try:
            return iter(list(self._read_metrics()))
        finally:
            if not was_connected:
                connection.close()

    def _read_metrics(self) -> Iterator[Metric]:
        backlogs, totals = stats.get_backlogs(self._tenant), stats.get_totals(self._tenant)
        # Include zeros: a counter that first appears at 1 hides its first increase.
        by_queue = {backlog.queue_name: totals.get(backlog.queue_name, Counter()) for backlog in backlogs}
        yield from self._build_backlog_metrics(backlogs)
        yield from self._build_outcome_metrics(by_queue, totals.get("", Counter()))
        for name, help_text in _HISTOGRAMS.items():
            yield self._build_histogram(name, help_text, by_queue)
        yield self._build_dead_letter_gauge(list(by_queue))
        if self._tenant is None:
            processes = leases.get_active_leases()
            worker_counts = {
                name: sum(process.serves_queue(name) for process in processes) for name in by_queue
            }
            yield self._core.GaugeMetricFamily(
                "flowq_workers", "Live worker processes.", value=len(processes)
            )
            yield self._build_queue_gauge(
                "flowq_queue_workers", "Live worker processes that serve the queue.", worker_counts
            )

    def _build_backlog_metrics(self, backlogs: list[stats.Backlog]) -> Iterator[Metric]:
        labels = ["queue", "state"]
        jobs = self._core.GaugeMetricFamily("flowq_queue_jobs", "Unfinished jobs.", labels=labels)
        estimated = self._core.GaugeMetricFamily(
            "flowq_queue_jobs_estimated", "1 where flowq_queue_jobs is an estimate.", labels=labels
        )
        for backlog in backlogs:
            for state in stats.STATES:
                jobs.add_metric([backlog.queue_name, state], getattr(backlog, state))
                estimated.add_metric([backlog.queue_name, state], state in backlog.estimated)
        yield jobs
        yield estimated
        ages = {backlog.queue_name: backlog.oldest_due_seconds or 0 for backlog in backlogs}
        yield self._build_queue_gauge(
            "flowq_queue_oldest_due_seconds", "How long the oldest due job has waited.", ages
        )
        pauses = {backlog.queue_name: int(backlog.paused) for backlog in backlogs}
        yield self._build_queue_gauge("flowq_queue_paused", "1 while the queue is paused.", pauses)

    def _build_outcome_metrics(
        self, by_queue: dict[str, Counter[str]], workflow_totals: Counter[str]
    ) -> Iterator[Metric]:
        jobs = self._core.CounterMetricFamily(
            "flowq_jobs", "Jobs that finished, and retries.", labels=["queue", "outcome"]
        )
        for queue_name, total in by_queue.items():
            for metric, outcome in _OUTCOMES.items():
                jobs.add_metric([queue_name, outcome], total[metric])
        yield jobs
        workflows = self._core.CounterMetricFamily(
            "flowq_workflows", "Workflows that finished, and retries.", labels=["outcome"]
        )
        for outcome in _OUTCOMES.values():
            workflows.add_metric([outcome], workflow_totals[f"workflows_{outcome}"])
        yield workflows
        running = stats.count_running_workflows(self._tenant)
        yield self._core.GaugeMetricFamily("flowq_workflows_running", "Unfinished workflows.", value=running)

    def _build_histogram(self, name: str, help_text: str, by_queue: dict[str, Counter[str]]) -> Metric:
        family = self._core.HistogramMetricFamily(f"flowq_job_{name}_seconds", help_text, labels=["queue"])
        bounds = [*map(str, counters.BUCKETS[:-1]), "+Inf"]
        for queue_name, total in by_queue.items():
            counts = accumulate(total[f"{name}_bucket_{index}"] for index in range(len(bounds)))
            family.add_metric([queue_name], list(zip(bounds, counts, strict=True)), total[f"{name}_seconds"])
        return family

    def _build_dead_letter_gauge(self, queue_names: list[str]) -> Metric:
        counts = dict.fromkeys(queue_names, 0) | stats.count_open_dead_letters(self._tenant)
        return self._build_queue_gauge(
            "flowq_dead_letters", "Dead letters that are neither replayed nor purged.", counts
        )

    def _build_queue_gauge(self, name: str, help_text: str, by_queue: Mapping[str, float]) -> Metric:
        family = self._core.GaugeMetricFamily(name, help_text, labels=["queue"])
        for queue_name, value in by_queue.items():
            family.add_metric([queue_name], value)
        return family
