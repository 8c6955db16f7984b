"""Chains, groups and chords, run by `testing.drain`."""

from unittest import mock

import pytest
from celery import chord, group
from celery.exceptions import ChordError

from django_flowq.integrations.celery import outcomes
from django_flowq.models import DeadLetter, Job
from django_flowq.models.celery import CeleryChord, CeleryChordPart
from django_flowq.testing import drain, run_next
from tests.integrations.celery.project import tasks
from tests.integrations.celery.project.tasks import add, divide, echo, record_error, total

pytestmark = pytest.mark.django_db


def test_nested_canvas_returns_results_in_order():
    inner = chord([add.si(1, 1), add.si(2, 2) | add.s(1)], total.s())
    result = (add.s(0, 0) | group(inner, add.s(5), tasks.replace_with_sum.si(2)) | echo.s()).delay()
    drain(raise_errors=True)
    assert result.get() == [7, 5, [[0, 2]]]
    assert tasks.calls == [[2, 5]]
    assert not CeleryChord.objects.exists() and not CeleryChordPart.objects.exists()


def test_chord_with_large_header_is_stored_in_batches(django_assert_max_num_queries):
    with django_assert_max_num_queries(20):
        result = chord([add.s(n, 0) for n in range(250)], total.s()).delay()
    assert Job.objects.count() == 250
    assert result.state == "PENDING"


def test_chord_with_empty_inner_chord_publishes_every_part():
    result = chord([add.s(1, 1), chord([], total.s()), add.s(2, 2)], echo.s()).delay()
    drain(raise_errors=True)
    assert sorted(result.get()) == [0, 2, 4]


def test_group_result_is_saved_and_restored(app):
    result = group(add.s(n, n) for n in range(3)).delay()
    result.save()
    drain()
    assert app.GroupResult.restore(result.id).get() == [0, 2, 4]


def test_chord_with_ignored_results_passes_them_to_body():
    result = chord([add.s(n, n).set(ignore_result=True) for n in range(3)], total.s()).delay()
    drain()
    assert result.get() == 6


def test_chord_with_failed_part_calls_errback_and_not_body():
    result = chord([add.s(1, 1), divide.s(1, 0)], total.s().on_error(record_error.s())).delay()
    drain()
    with pytest.raises(ChordError, match="ZeroDivisionError"):
        result.get(follow_parents=False)
    assert tasks.calls == ["ChordError"]


def test_chord_with_part_replayed_before_completion_runs_body_once():
    result = chord([divide.s(1, 0), add.s(1, 1).set(countdown=60)], total.s()).delay()
    drain()
    letter = DeadLetter.objects.get()
    letter.replay(payload=letter.job.payload | {"args": [4, 2]})
    drain(advance=True)
    assert (result.get(), tasks.calls) == (4, [[2, 2]])


def test_chord_with_cancelled_part_fails():
    result = chord([add.s(1, 1), add.s(2, 2)], total.s()).delay()
    Job.objects.order_by("id").first().cancel()
    drain()
    assert isinstance(result.result, ChordError)


@pytest.mark.django_db(transaction=True)
def test_chain_with_unrecorded_outcome_stores_neither_result_nor_next_task():
    result = (add.s(1, 2) | add.s(3)).delay()
    with mock.patch.object(outcomes.HOOK, "record_outcomes", side_effect=OSError), pytest.raises(OSError):
        run_next()
    assert result.parent.state == "PENDING"
    assert Job.objects.count() == 1


def test_chain_inherits_tenant():
    (add.s(1, 2).set(tenant="acme") | add.s(3)).delay()
    assert [job.tenant for job in drain()] == ["acme", "acme"]
