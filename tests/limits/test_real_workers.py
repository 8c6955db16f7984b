import time
from collections import Counter, defaultdict
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

from django_flowq import Job
from django_flowq.db import database
from django_flowq.limits import breakers
from tests.limits import tasks
from tests.support.processes import get_headless_apps
from tests.support.waiting import wait_until


def read_events(path):
    """Return the ordered (time, pid, event, n) tuples by (kind, key)."""
    events_by_key = defaultdict(list)
    for line in Path(path).read_text().splitlines() if Path(path).exists() else ():
        at, pid, kind, event, key, n = line.split()
        events_by_key[kind, int(key)].append((float(at), int(pid), event, int(n)))
    return defaultdict(list, {key: sorted(events) for key, events in events_by_key.items()})


def get_peak_concurrency(events, killed_pid, killed_at):
    running, peak = set(), 0
    for at, pid, event, n in events:
        running = {call for call in running if at < killed_at or call[0] != killed_pid}
        (running.add if event == "start" else running.discard)((pid, n))
        peak = max(peak, len(running))
    return peak


def kill_process(worker, pid):
    """Kill the process `pid`, and return a time before its jobs could be recovered."""
    child, before = next(child for child in worker.get_worker_processes() if child.pid == pid), time.time()
    child.kill()
    return before


def are_producers_disconnected():
    """The server may still be executing the last statement of a killed producer."""
    sessions = "SELECT 1 FROM pg_stat_activity WHERE datname = current_database() AND application_name = %s"
    return not (database.get_backend().has_server_sessions and database.fetch_all(sessions, ["producer"]))


def are_all_jobs_finished():
    return not Job.objects.filter(finished_at=None).exists()


@pytest.mark.long
def test_limits_hold_across_processes_when_one_is_killed(start_worker, tmp_path):
    path = str(tmp_path / "notes")
    worker = start_worker("--processes", 3, "--concurrency", 4)
    for task in (tasks.two_per_key, tasks.in_order):
        task.enqueue_many({"path": path, "key": n % 2, "n": n} for n in range(60))
    tasks.rate_limited.enqueue_many([{"path": path}] * 45)
    tasks.batched.enqueue_many({"item": (path, n)} for n in range(95))
    pid = wait_until(lambda: read_events(path)["ordered", 0][8:])[-1][1]
    killed_at = kill_process(worker, pid)
    wait_until(are_all_jobs_finished, 60)

    events = read_events(path)
    assert set(Job.objects.values_list("status", "failures")) == {("completed", 0)}
    for key in (0, 1):
        assert get_peak_concurrency(events["two", key], pid, killed_at) == 2
        assert get_peak_concurrency(events["ordered", key], pid, killed_at) == 1
        order = [n for _, _, event, n in events["ordered", key] if event == "start"]
        assert order == sorted(order)
    assert len({event[1] for kind in events.values() for event in kind}) > 1
    assert get_peak_concurrency(events["batch", 0], pid, killed_at) == 1
    assert max(size for *_, size in events["batch", 0]) == 10
    starts = sorted(started_ns / 1e9 for *_, started_ns in events["rated", 0])
    assert min(later - earlier for earlier, later in zip(starts, starts[10:], strict=False)) > 0.4


@pytest.mark.long
def test_open_breaker_admits_one_probe_per_timeout(start_worker, tmp_path):
    path = str(tmp_path / "notes")
    start_worker("--processes", 2, "--concurrency", 1)
    tasks.needs_service.enqueue_many({"path": path, "n": n} for n in range(40))
    wait_until(breakers.tripped)
    calls = wait_until(lambda: len(calls := read_events(path)["call", 0]) >= 9 and calls)
    # The next probe kills its process, and another probe must replace it.
    (crash := Path(f"{path}.crash")).touch()
    wait_until(lambda: not crash.exists())
    Path(f"{path}.up").touch()
    wait_until(are_all_jobs_finished)
    # Each process stops at the threshold at the latest.
    assert all(later[0] - earlier[0] > 0.35 for earlier, later in pairwise(calls[6:]))
    assert breakers.tripped() == []
    assert set(Job.objects.values_list("status", flat=True)) == {"completed"}
    assert Job.objects.filter(losses=1).exists()


@pytest.mark.long
def test_capacity_and_keys_hold_when_producers_and_worker_are_killed(
    start_worker, start_program, configure, tmp_path
):
    path, peak = str(tmp_path / "notes"), Counter()
    configure(QUEUES={"bounded": {"capacity": 25}, "dropping": {"capacity": 5, "on_full": "drop_oldest"}})
    code = f"import django; django.setup(); from tests.limits import tasks; tasks.produce({path!r})"
    worker = start_worker("--queues", "default", "--processes", 2, "--concurrency", 2, wait=False)
    producers = [start_program("-c", code, **get_headless_apps()) for _ in range(3)]

    def get_events_after(kind, key, count):
        unfinished = Job.objects.filter(finished_at=None).values_list("queue_name", "task_name")
        peak.update(Counter(unfinished) - peak)
        return read_events(path)[kind, key][count:]

    pid = wait_until(lambda: get_events_after("unique", 0, 6), 60)[-1][1]
    killed_at = kill_process(worker, pid)
    for rounds, producer in zip((20, 30, 40), producers, strict=True):
        wait_until(partial(get_events_after, "produced", producer.process.pid, rounds), 60)
        producer.kill()
    wait_until(are_producers_disconnected)
    tasks.debounced_work.enqueue(path, -1)
    wait_until(lambda: not Job.objects.filter(queue_name="default", finished_at=None).exists(), 60)

    events = read_events(path)
    assert [peak[name, tasks.bounded.name] for name in ("bounded", "dropping")] == [25, 5]
    assert peak["default", tasks.unique_work.name] == 1
    assert [get_peak_concurrency(events[kind, 0], pid, killed_at) for kind in ("unique", "debounced")] == [
        1,
        1,
    ]
    assert events["debounced", 0][-1][2:] == ("end", -1)


@pytest.mark.once
def test_burst_worker_leaves_held_jobs_pending(start_worker):
    tasks.hourly.enqueue_many([{}] * 2)
    tasks.slow_batch.enqueue(1)
    assert start_worker("--burst", wait=False).wait() == 0
    outcomes = list(Job.objects.order_by("id").values_list("status", "runs"))
    assert outcomes == [("completed", 1), ("pending", 0), ("pending", 0)]
