from datetime import timedelta
from uuid import uuid4

import pytest
from hypothesis import given
from hypothesis import strategies as st

from django_flowq.db import clock
from django_flowq.jobs.dead_letters import mask_variable_parts
from django_flowq.models import DeadLetter
from django_flowq.testing import drain
from django_flowq.validators import to_utc
from tests.monitoring.tasks import charge, decline


@pytest.fixture
def dead_letters(db):
    with clock.restore_offset():
        clock.advance_to(clock.now().replace(minute=5) + timedelta(hours=1))
        decline.enqueue_many({"message": f"order {number} of {uuid4()} is gone"} for number in range(4))
        drain()
        clock.advance_to(clock.now() + timedelta(hours=2))
        decline.using(queue_name="mail").enqueue("order 77 of 8 is gone")
        decline.using(queue_name="mail").enqueue("mailbox full")
        charge.enqueue("4242424242424242", 5)
        drain()
        yield DeadLetter.objects.all()


def test_summarize_counts_hours_and_patterns(dead_letters):
    summary = dead_letters.summary()
    assert summary.total == 7
    assert list(summary.by_queue.items()) == [("default", 5), ("mail", 2)]
    assert summary.by_task == {"ops.decline": 6, "ops.charge": 1}
    assert summary.by_reason == {"non_retryable": 6, "max_attempts_exceeded": 1}
    assert [hour.count for hour in summary.hourly] == [4, 3]
    assert [hour.count for hour in summary.last_hours(4)] == [0, 4, 0, 3]
    top = summary.patterns[0]
    assert (top.count, top.error_type, top.message) == (5, "PermanentError", "order # of # is gone")
    assert top.location == "tests.monitoring.tasks.decline"
    assert (
        timedelta(hours=2) <= to_utc(top.last_seen) - to_utc(top.first_seen) < timedelta(hours=2, minutes=1)
    )
    assert (len(top.samples), top.samples[0].message) == (3, "order 77 of 8 is gone")
    assert "4242424242424242" not in repr(summary.patterns)


def test_replay_by_pattern_id_selects_its_dead_letters(dead_letters):
    assert dead_letters.filter(pattern=dead_letters.summary().patterns[0].id).replay() == 5
    assert dead_letters.filter(replayed_at=None).summary().total == 2


def test_summarize_accepts_any_queryset(dead_letters):
    assert dead_letters.filter(job__queue_name="mail").summary().total == 2
    assert dead_letters.order_by("-id")[:3].summary().total == 3
    assert dead_letters.filter(job__attempts__number__gte=1).distinct().summary().total == 7
    assert dead_letters.select_related("job").order_by("job__priority").summary().total == 7
    empty = dead_letters.none().summary()
    assert (empty.total, empty.hourly, empty.patterns) == (0, [], [])


@pytest.mark.once
@given(st.integers(0) | st.uuids() | st.dates() | st.ip_addresses(v=4) | st.floats(0.001, 1e9))
def test_pattern_masks_ids_and_numbers(value):
    assert mask_variable_parts(f"row {value} was refused") == "row # was refused"
