"""The latency of the admin and commands on large tables, which are filled once by SQL."""

import io
import time
import tracemalloc
from datetime import timedelta
from functools import partial
from urllib.parse import urlencode

from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection
from django.test import Client

from benchmarks.harness import execute_sql, measure_seconds, scenario
from benchmarks.tasks import always_fails, noop
from django_flowq import Flow
from django_flowq.db import clock
from django_flowq.db.records import LeaseOwner
from django_flowq.events import counters
from django_flowq.integrations import prometheus
from django_flowq.jobs import leases
from django_flowq.models import ApiKey, DeadLetter, Job, MinuteCounter

QUEUE_COUNT = 10
DAYS = 14
MAX_LATENCY_MS = 300


def seed_tables(job_count, letter_count):
    """Insert two weeks of mostly completed jobs, with evenly spread failures and a final backlog."""
    started_at, spacing = int(time.time() * 1000) - DAYS * 86_400_000, DAYS * 86_400_000 // job_count
    millisecond = f"({started_at} + n * {spacing})"
    if connection.vendor == "postgresql":
        numbers = f"generate_series(0::bigint, {job_count - 1}) n"
        key = f"(lpad(to_hex({millisecond}), 12, '0') || '70008' || lpad(to_hex(n), 15, '0'))::uuid"
        timestamp = f"to_timestamp({millisecond} / 1000.0)"
        tomorrow = "now() + interval '1 day'"
    else:
        counter_cte = f"WITH RECURSIVE up(n) AS (SELECT 0 UNION ALL SELECT n + 1 FROM up LIMIT {job_count})"
        numbers = f"({counter_cte} SELECT n FROM up)"
        key = f"printf('%012x70008%015x', {millisecond}, n)"
        timestamp = f"datetime({millisecond} / 1000, 'unixepoch')"
        tomorrow = "datetime('now', '+1 day')"
    backlog = job_count // 25
    history = job_count - backlog
    failure_interval = history // letter_count
    failed = f"(n % {failure_interval} = 0 AND n < {failure_interval * letter_count})"
    pattern = f"CAST(n / {failure_interval} % 20 AS integer)"
    message = f"'order ' || n || ' was refused by ' || substr('abcdefghijklmnopqrst', 1, 1 + {pattern})"
    queue = f"'queue-' || (n / 7 % {QUEUE_COUNT})"
    execute_sql(
        "INSERT INTO flowq_job (id, created_at, run_after, started_at, finished_at, stage, status, runs, "
        "queue_name, task_name, tenant, payload, error) "
        f"SELECT {key}, {timestamp}, "
        f"CASE WHEN n >= {history} AND n % 2 = 1 THEN {tomorrow} ELSE {timestamp} END, "
        f"CASE WHEN n < {history} THEN {timestamp} END, CASE WHEN n < {history} THEN {timestamp} END, "
        f"CASE WHEN n >= {history} THEN 1 + n % 2 END, "
        f"CASE WHEN n >= {history} THEN 'pending' WHEN {failed} THEN 'failed' ELSE 'completed' END, "
        f"CASE WHEN n < {history} THEN 1 ELSE 0 END, {queue}, "
        f"CASE WHEN {failed} THEN '{always_fails.name}' ELSE '{noop.name}' END, "
        "CASE WHEN n % 20 = 1 THEN 'acme' ELSE '' END, '{\"n\":' || n || '}', "
        f"CASE WHEN {failed} THEN {message} END FROM {numbers}"
    )
    execute_sql(
        "INSERT INTO flowq_dead_letter (job_id, created_at, reason, queue_name, task_name, tenant, "
        "error_type, message, location, pattern) "
        f"SELECT {key}, {timestamp}, 'max_attempts_exceeded', {queue}, '{always_fails.name}', '', "
        f"'ConnectionError', {message}, 'shop.gateway.post', {pattern} FROM {numbers} WHERE {failed}"
    )
    execute_sql(
        "INSERT INTO flowq_attempt (job_id, number, started_at, finished_at, worker, outcome, error) "
        "SELECT job_id, 1, created_at, created_at, 'host:1', 'failed', message FROM flowq_dead_letter"
    )
    names = [f"queue-{index}" for index in range(QUEUE_COUNT)]
    minute = clock.now().replace(second=0, microsecond=0)
    MinuteCounter.objects.bulk_create(
        MinuteCounter(
            minute=minute - timedelta(minutes=age_minutes),
            queue_name=name,
            completed=25,
            failed=1,
            timed_runs=26,
        )
        for age_minutes in range(1, 24 * 60)
        for name in names
    )
    counters.increment("completed", [("", name) for name in names])
    execute_sql("VACUUM ANALYZE" if connection.vendor == "postgresql" else "PRAGMA wal_checkpoint(TRUNCATE)")


def build_page_paths():
    flow = Flow("wide")
    for index in range(100):
        flow.step(f"step{index}", noop.prepare(), after=[f"step{index // 2}"] if index else [])
    workflow, schedule = flow.start(), noop.schedule("nightly", cron="0 2 * * *")
    key, _ = ApiKey.issue("benchmark", all_tenants=True)
    leases.open_lease(LeaseOwner(1, "host:1"), queues=(), concurrency=8, async_concurrency=100)
    letter = DeadLetter.objects.earliest("id")
    week_ago = f"{clock.now() - timedelta(days=7):%Y-%m-%d}"
    lists = {
        "overview": [{}, {"period": "day"}],
        "job": [
            {},
            *({"status": status} for status in Job.Status.values),
            {"waiting": "due", "queue_name": "queue-3"},
            {"task_name": "matches.nothing"},
            {"tenant": "acme"},
            {"tenant": "acme", "status": "failed", "queue_name": "matches-nothing"},
            {"created_before": week_ago},
            {"schedule": schedule.pk},
            {"q": letter.job_id},
            {"q": "matches nothing"},
            {"q": "n=5"},
        ],
        "deadletter": [{}, {"pattern": 3}, {"state": "replayed"}, {"q": "refused"}, {"q": "matches nothing"}],
        "deadletter/analysis": [{}, {"queue_name": "queue-3"}],
        "workflow": [{}],
        "schedule": [{}],
        "apikey": [{}],
    }
    return [
        *(f"{name}/?{urlencode(query)}".rstrip("?") for name, queries in lists.items() for query in queries),
        *(
            f"{row._meta.model_name}/{row.pk}/change/"
            for row in (letter.job, letter, workflow, schedule, key)
        ),
        f"job/{Job.objects.filter(stage=1).latest('id').pk}/change/",
        f"deadletter/{letter.pk}/replay/",
        "schedule/add/",
    ]


@scenario
def operating_large_tables(bench):
    letter_count = bench.scale_count(100_000)
    seed_tables(bench.scale_count(5_000_000), letter_count)
    client = Client()
    client.force_login(User.objects.get_or_create(username="operator", is_staff=True, is_superuser=True)[0])

    def request_page(path, **form_data):
        response = (client.post if form_data else client.get)(
            f"/admin/django_flowq/{path}", form_data or None
        )
        assert response.status_code == (302 if "confirmed" in form_data else 200), (
            path,
            response.status_code,
        )

    replay_all = {"action": "replay", "select_across": 1, "_selected_action": 1}
    actions = {
        **{f"Admin page {path}": partial(request_page, path) for path in build_page_paths()},
        "Admin page that confirms replaying all": partial(request_page, "deadletter/", **replay_all),
        "flowq status": lambda: call_command("flowq", "status", stdout=io.StringIO()),
        "Metrics scrape": prometheus.render,
    }
    for label, action in actions.items():
        # Once unmeasured, which compiles the templates.
        action()
        bench.report(
            label, 1000 * bench.measure_median(partial(measure_seconds, action)), "ms", at_most=MAX_LATENCY_MS
        )

    newest = DeadLetter.objects.latest("id").pk
    duration = measure_seconds(
        partial(request_page, "deadletter/", **replay_all, confirmed="yes", newest=newest)
    )
    assert DeadLetter.objects.filter(replay_job__isnull=False).count() == letter_count
    bench.report(
        f"Replaying {letter_count:,} dead letters in the admin", duration, "s", at_most=15 * bench.scale
    )
    # Tracing slows Python severalfold, so memory has runs of its own, on fewer letters.
    for divisor in (20, 5):
        subset = DeadLetter.objects.filter(id__gt=newest - letter_count // divisor)
        count = subset.update(replayed_at=None, replay_job=None)
        bench.report(f"Peak memory while replaying {count:,}", _measure_peak_megabytes(subset.replay), "MB")


def _measure_peak_megabytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()
