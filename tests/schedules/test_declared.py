import time

import pytest
from django.core import checks
from django.db import connection
from django.test.utils import CaptureQueriesContext

from django_flowq import InvalidState, Schedule, task, testing
from django_flowq.db.records import LeaseOwner
from django_flowq.jobs import leases
from django_flowq.schedules import declared
from tests.schedules.support import dispatch_schedules, format_utc, get_occurrences, get_writes
from tests.schedules.tasks import tick

OLD, NEW, NONE = {"cron": "0 2 * * *"}, {"cron": "0 3 * * *"}, {}


def cleanup() -> None: ...


@pytest.fixture
def sync(set_clock, isolated_registry, monkeypatch):
    """Return a function that runs one sync of a long-running worker whose code declares `rule`."""
    monkeypatch.setattr(declared, "_has_synced", True)
    monkeypatch.setattr(declared, "_logged_messages", set())

    def sync_schedules(rule, minute=0, *, is_starting=False, **options):
        set_clock(f"2030-01-01 {minute // 60:02}:{minute % 60:02}:01")
        task(name="cleanup", **rule, **({"timezone": "UTC"} if rule else {}))(cleanup)
        if is_starting:
            monkeypatch.setattr(declared, "_has_synced", False)
            monkeypatch.setattr(declared, "_loaded_at", time.monotonic())
        declared.sync_schedules(**options)
        dispatch_schedules()
        return Schedule.objects.values_list("cron", flat=True).first()

    return sync_schedules


def test_declared_schedule_runs(db, isolated_registry):
    task(name="cleanup", every=30, queue_name="maintenance")(cleanup)
    jobs = testing.drain(schedules=True, advance=100)
    assert [(job.schedule.name, job.queue_name, job.status) for job in jobs] == [
        ("cleanup", "maintenance", "completed")
    ] * 3


@pytest.mark.parametrize("rule", [OLD, {"every": 3600, "jitter": 5, "catch_up": "none"}])
def test_sync_without_change_writes_nothing(sync, rule):
    sync(rule)
    with CaptureQueriesContext(connection) as queries:
        sync(rule, 1)
    assert get_writes(queries) == []
    assert Schedule.objects.get().contested_at is None


def test_sync_applies_new_version_immediately_and_keeps_pause(sync):
    sync(OLD)
    Schedule.objects.get().pause()
    assert sync(NEW, 1) == NEW["cron"]
    schedule = Schedule.objects.get()
    assert (schedule.paused, format_utc(schedule.next_run_at)) == (True, "2030-01-01 03:00:00")


def test_sync_from_old_and_new_deploys_neither_flaps_nor_duplicates(sync):
    sync(OLD)
    sync(NEW, 115)
    for minute in range(116, 125):
        assert sync(OLD, minute) == sync(NEW, minute) == NEW["cron"]
    for minute in (179, 180, 181):
        assert sync(NEW, minute) == sync(OLD, minute) == NEW["cron"]
    assert get_occurrences() == ["2030-01-01 03:00:00"]


def test_sync_from_old_deploy_keeps_new_schedule(sync):
    sync(OLD, 115)
    first = Schedule.objects.get().id
    for minute in range(116, 123):
        sync(NONE, minute)
        sync(OLD, minute)
    assert (Schedule.objects.get().id, get_occurrences()) == (first, ["2030-01-01 02:00:00"])


def test_sync_applies_rollback_after_contest_timeout(sync):
    sync(OLD)
    sync(NEW, 1)
    assert [sync(OLD, minute) for minute in range(2, 6)] == [NEW["cron"]] * 3 + [OLD["cron"]]
    assert sync(NEW, 7) == NEW["cron"]


def test_sync_by_only_worker_skips_contest_timeout(sync):
    sync(OLD)
    sync(NEW, 1)
    assert sync(OLD, 2, is_starting=True) == OLD["cron"]
    assert sync(NONE, 3, is_starting=True) is None


def test_sync_by_restarted_old_worker_changes_nothing(sync, configure):
    configure(LEASE=600)
    sync(OLD)
    sync(NEW, 1)
    leases.open_lease(LeaseOwner(1, "new"), concurrency=1, async_concurrency=1)
    assert sync(OLD, 2, is_starting=True) == NEW["cron"]


def test_sync_by_short_lived_workers_does_not_flap(sync):
    sync(OLD)
    for minute in range(1, 6):
        sync(NEW, minute, is_starting=True, override_if_only_worker=False)
        assert sync(OLD, minute, is_starting=True, override_if_only_worker=False) == NEW["cron"]


def test_undeclared_schedule_stops_immediately_and_is_deleted_later(sync):
    sync(OLD, 118)
    assert [sync(NONE, minute) for minute in range(119, 123)] == [OLD["cron"]] * 3 + [None]
    assert get_occurrences() == []


def test_undeclared_paused_schedule_is_kept(sync):
    sync(OLD)
    Schedule.objects.get().pause()
    sync(NONE, 1, is_starting=True)
    with CaptureQueriesContext(connection) as queries:
        sync(NONE, 10)
    assert (get_writes(queries), Schedule.objects.get().error) == ([], declared.UNDECLARED_MESSAGE)
    sync(OLD, 11)
    assert Schedule.objects.values_list("paused", "error").get() == (True, "")


def test_save_or_delete_of_declared_schedule_raises(sync):
    sync(OLD)
    with pytest.raises(InvalidState, match="declared in code"):
        tick.schedule("cleanup", every=5)
    with pytest.raises(InvalidState, match="Pause it"):
        Schedule.objects.get().delete()


def test_sync_keeps_runtime_schedule_with_same_name(sync, caplog):
    tick.schedule("cleanup", cron="@yearly")
    assert sync(OLD, is_starting=True) == sync(NONE, 10, is_starting=True) == "@yearly"
    assert "has its name" in caplog.text


def test_invalid_declaration_fails_check_and_keeps_stored_schedule(sync, caplog):
    sync(OLD)
    assert [sync({"cron": "0 25 * * *"}, minute) for minute in (1, 10)] == [OLD["cron"]] * 2
    assert caplog.text.count("is invalid") == 1
    (problem,) = [message for message in checks.run_checks(tags=["flowq"]) if message.id == "flowq.E020"]
    assert (problem.obj, "cron:" in problem.msg, "hour" in problem.msg) == ("cleanup", True, True)
