"""Rows that release 0.1.0 wrote still load, migrate and finish. Never edit them to pass."""

import json
from collections import Counter, defaultdict
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from django.core.management import call_command
from django.core.management.color import no_style
from django.db import connection, models
from django.db.migrations.loader import MigrationLoader

from django_flowq import DeadLetter, Job, Schedule, Workflow, resume_queue
from django_flowq.db import clock
from django_flowq.jobs import leases, remote_leases
from django_flowq.testing import drain
from tests.app.models import Entry
from tests.project import tasks
from tests.support.waiting import wait_until

STORED = json.loads((Path(__file__).parent / "stored" / "0.1.0.json").read_text(encoding="utf-8"))

# Each case has a queue of its own. A job is given by its result, its dead letter's reason, or CANCELLED.
CANCELLED = "was cancelled"
FINISHED_BEFORE_UPGRADE = {
    "completed": ["completed"],
    "cancelled": [CANCELLED],
    "stopped": [CANCELLED],
    "stopped in time": [CANCELLED],
    "exhausted": ["max_attempts_exceeded"],
    "unknown": ["handler_not_found"],
    "late": ["deadline_missed"],
    "crashed": ["worker_crashed"],
}
WRITING_QUEUES = [
    "ready", "scheduled", "alone", "unique", "snoozed", "lost", "timed out", "interrupted", "paused",
    "tenant paused", "running",
]  # fmt: skip
EXPECTED_OUTCOMES = {
    **FINISHED_BEFORE_UPGRADE,
    **{queue: [queue] for queue in WRITING_QUEUES},
    "loop": ["loop"],
    "typed": ["09:30 Asia/Tokyo Decimal('1.10') 1234"],
    "retrying": [["retrying 1", "retrying 2"]],
    "replayed": ["non_retryable", "non_retryable"],
    "urgent": ["deadline_missed"],
    "running alone": ["worker_crashed"],
    "cancelling": [CANCELLED],
    "remote": ["remote"],
    "remote running": ["remote running"],
    "in order": ["in order 1", "in order 2"],
    "rated": ["rated 1", "rated 2"],
    "guarded": [2],
    "debounced": ["debounced 2"],
    "batched": [2, 4],
    "bounded": [CANCELLED, "bounded 2"],
}
EXPECTED_WORKFLOWS = {
    "completed": ("completed", ["completed", "skipped"]),
    "partial": ("partially_failed", ["failed", "completed"]),
    "failed": ("failed", ["rollback_failed", "failed", "cancelled"]),
    "cancelled": ("cancelled", ["cancelled"]),
    "midway": ("completed", ["completed"] * 3),
    "waiting": ("completed", ["completed"] * 2),
    "early": ("completed", ["completed"] * 2),
    "expiring": ("failed", ["failed"]),
    "overdue": ("failed", ["cancelled"]),
    "parent": ("completed", ["completed"]),
    "child": ("completed", ["completed"]),
    "undoing": ("failed", ["rolled_back"] * 3 + ["failed"]),
    "fanning": ("completed", ["completed"]),
}
# What handlers write after the upgrade. No earlier write is repeated.
EXPECTED_ENTRIES = [
    *WRITING_QUEUES, "upgraded", "retrying 2", "in order 1", "in order 2", "rated 2", "debounced 2",
    "bounded 2", "midway b", "midway a", "a message", "early a", "child a", "undo b", "undo a", "item 2",
    "cron",
]  # fmt: skip


def get_historical_models():
    state = MigrationLoader(None).project_state(("django_flowq", STORED["migration"]))
    return [
        model for model in state.apps.get_app_config("django_flowq").get_models() if not model._meta.proxy
    ]


def decode_column(field, stored):
    if isinstance(field, models.JSONField) and stored is not None:
        return models.Value(stored, models.TextField())
    return field.to_python(stored)


@pytest.fixture(params=[1, 7_300], ids=["a day later", "twenty years later"])
def upgraded(request, transactional_db, configure):
    """The stored rows, migrated. Every deadline among them is within a day, so the date changes nothing."""
    configure(LEASE=1, QUEUES={"bounded": {"capacity": 1, "on_full": "drop_oldest"}})
    call_command("migrate", "django_flowq", STORED["migration"], verbosity=0)
    for model in (historical := get_historical_models()):
        fields = model._meta.concrete_fields
        model.objects.bulk_create(
            model(**{field.attname: decode_column(field, row.get(field.attname)) for field in fields})
            for row in STORED["rows"][model.__name__]
        )
    with connection.cursor() as cursor:
        for statement in connection.ops.sequence_reset_sql(no_style(), historical):
            cursor.execute(statement)
    call_command("migrate", "django_flowq", verbosity=0)
    tasks.record("upgraded")
    with clock.restore_offset():
        clock.advance_to(datetime.fromisoformat(STORED["taken_at"]) + timedelta(days=request.param))
        yield


def get_outcome(job):
    if job.status == "failed":
        return job.dead_letter.reason
    return CANCELLED if job.status == "cancelled" else job.return_value


@pytest.mark.long
def test_stored_rows_after_migration_finish(upgraded, client):
    assert tasks.note.using(idempotency_key="evt_1", tenant="acme").enqueue("again").is_duplicate
    assert tasks.unique.enqueue("unique").is_duplicate

    wait_until(lambda: all([leases.recover_lease(owner) for owner in leases.get_expired_owners()]))  # noqa: C419
    drain(advance=True)
    assert not Entry.objects.filter(label__endswith="paused").exists()
    resume_queue("paused")
    resume_queue("tenant paused", tenant="acme")
    Workflow.objects.get(name="waiting").send("a", "a message")
    drain(advance=True)
    for queue in ("remote", "remote running"):
        (lease,) = remote_leases.lease_jobs(queue, worker="test")
        remote_leases.complete_job(lease.job.id, lease.token, queue, worker="test")

    outcomes = defaultdict(list)
    for job in Job.objects.filter(step=None, schedule=None).order_by("id"):
        outcomes[job.queue_name].append(get_outcome(job))
    assert outcomes == EXPECTED_OUTCOMES
    assert not Job.objects.filter(finished_at=None).exists()
    workflows = {workflow.name: workflow for workflow in Workflow.objects.all()}
    assert {
        name: (workflow.status, [step.status for step in workflow.steps.all()])
        for name, workflow in workflows.items()
    } == EXPECTED_WORKFLOWS
    assert workflows["fanning"].context["a"] == {"results": ["item 1", "item 2"]}
    assert workflows["parent"].context["a"] == {"a": "child a"}
    assert workflows["early"].context["b"] == "early b"
    labels = list(Entry.objects.order_by("id").values_list("label", flat=True))
    assert Counter(labels) == Counter(EXPECTED_ENTRIES)
    assert labels.index("in order 1") < labels.index("in order 2")
    assert labels.index("undo b") < labels.index("undo a")

    # A replay keeps the stored checkpoint.
    replayed_job = DeadLetter.objects.get(queue_name="exhausted").replay()
    assert replayed_job.checkpoints.get().value == "exhausted 1"
    replayed_job.cancel()

    assert {job.result for job in drain(schedules=True)} == {"cron", "every"}
    assert not Schedule.objects.exclude(error="").exists()

    for name, status in {"live": 200, "reader": 200, "worker": 403, "revoked": 401}.items():
        headers = {"Authorization": f"Bearer flowq_{name:0<48}"}
        assert client.get("/flowq/api/v1/jobs", headers=headers).status_code == status, name


@pytest.mark.once
def test_stored_rows_cover_every_model_and_state():
    state_fields = {"status", "stage", "runner", "outcome", "reason", "kind", "access"}
    for model in get_historical_models():
        rows = STORED["rows"][model.__name__]
        assert rows, model
        for field in model._meta.concrete_fields:
            assert field.null or all(field.attname in row for row in rows), field
            if field.name in state_fields and field.choices:
                assert set(dict(field.choices)) <= {row.get(field.name) for row in rows}, field
