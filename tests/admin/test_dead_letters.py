import json

import pytest

from django_flowq.admin import DeadLetterAdmin
from django_flowq.models import DeadLetter, Job
from django_flowq.testing import drain
from tests.admin.console import get_admin_url, get_log_entries
from tests.admin.tasks import charge, refuse
from tests.app.models import Entry

CARD = "4242-4242-4242-4242"


def create_dead_letters(*messages, **options):
    jobs = [refuse.using(**options).enqueue(message) for message in messages]
    drain()
    return list(DeadLetter.objects.filter(job__in=jobs).order_by("id"))


def get_unreplayed():
    return list(DeadLetter.objects.filter(replayed_at=None).order_by("id"))


@pytest.fixture
def dead_charge(db):
    charge.enqueue(CARD, -5)
    drain()
    return DeadLetter.objects.get()


def test_replay_selection_after_confirmation_replays_once(console):
    first, second, third = create_dead_letters("a", "b", "c")
    confirmation = console.run_action("replay", [first, second])
    assert len(get_unreplayed()) == 3
    page = confirmation.submit()
    assert "Replayed 2 dead letters." in page.text
    assert page.row_ids == [third.pk]
    assert console.open_list(DeadLetter, state="replayed").row_ids == [second.pk, first.pk]
    assert "Nothing was changed" in confirmation.submit().text
    assert Job.objects.filter(status="pending").count() == 2
    assert sorted(get_log_entries()) == sorted(
        (str(dead_letter.pk), "Replayed the dead letter.") for dead_letter in (first, second)
    )


def test_purge_all_matching_includes_rows_beyond_window(console, monkeypatch):
    monkeypatch.setattr(DeadLetterAdmin, "window", 2)
    kept, to_purge = create_dead_letters("kept"), create_dead_letters("a", "b", "c", queue_name="mail")
    confirmation = console.run_action("purge", to_purge[-1:], all_matching=True, queue_name="mail")
    assert "Purge: at least 2 dead letters" in confirmation.text
    kept += create_dead_letters("late", queue_name="mail")
    assert "Purged 3 dead letters." in confirmation.submit().text
    assert get_unreplayed() == kept
    assert get_log_entries() == [(None, "Purged 3 dead letters. Matching: state: unreplayed; queue: mail.")]


def test_purge_from_detail_page_keeps_failed_job(console, dead_charge):
    assert "Purged 1 dead letter." in console.open_detail(dead_charge).click_button("Purge").submit().text
    assert not DeadLetter.objects.exists()
    assert Job.objects.get().status == "failed"


def test_replay_and_purge_require_separate_permissions(staff, dead_charge):
    replayer, purger = (
        staff("view_deadletter", "replay_deadletter"),
        staff("view_deadletter", "purge_deadletter"),
    )
    assert (
        replayer.post(get_admin_url(DeadLetter, "do", dead_charge.pk, "purge"), confirmed="yes").status == 403
    )
    assert purger.post(get_admin_url(DeadLetter, "replay", dead_charge.pk), payload="{}").status == 403
    assert "No action selected" in replayer.run_action("purge", [dead_charge]).text
    assert "No action selected" in purger.run_action("replay", [dead_charge]).text
    assert get_unreplayed() == [dead_charge]
    page = (
        replayer.open_detail(dead_charge)
        .click_link("Replay")
        .submit(payload='{"card": "********", "cents": -5}')
    )
    assert "Replayed as" in page.text


@pytest.mark.parametrize(("submitted", "charged"), [("********", CARD), ("5555", "5555")])
def test_replay_with_correction_keeps_masked_value_unless_replaced(console, dead_charge, submitted, charged):
    form = console.get(get_admin_url(DeadLetter, "replay", dead_charge.pk))
    assert '"card": "********"' in form.text
    page = form.submit(payload=json.dumps({"card": submitted, "cents": 500}))
    assert f"Replay ofDead letter {dead_charge.pk}" in page.text
    drain()
    assert Entry.objects.get().data == {"card": charged, "cents": 500}
    assert get_log_entries() == [
        (str(dead_charge.pk), f"Replayed, correcting {'card, ' * (submitted == '5555')}cents.")
    ]
    assert "replayed already" in form.submit(payload="{}").text


@pytest.mark.parametrize(
    ("submitted", "message"),
    [
        ("{card: 1}", "cannot be read as JSON"),
        ('{"card": "********", "cents": NaN}', "cannot be read as JSON"),
        ("[1]", "Expected an object"),
        ('{"card": "********", "cents": "many"}', "cents"),
        ('{"cents": 5}', "card"),
        ('{"number": "********", "cents": 5}', "no hidden value for 'number'"),
    ],
)
def test_replay_with_invalid_correction_shows_error_and_replays_nothing(
    console, dead_charge, submitted, message
):
    page = console.post(get_admin_url(DeadLetter, "replay", dead_charge.pk), payload=submitted)
    assert message in str(page.response.context["form"].errors.as_data())
    assert CARD not in page.html
    assert get_unreplayed() == [dead_charge]


def test_replay_unknown_task_with_unchanged_payload_succeeds(console):
    (dead_letter,) = create_dead_letters("x")
    Job.objects.update(task_name="elsewhere.task")
    form = console.get(get_admin_url(DeadLetter, "replay", dead_letter.pk))
    assert "There is no task" in form.submit(payload='{"message": "y"}').text
    form.submit(payload='{\r\n  "message": "x"\r\n}')
    assert Job.objects.get(status="pending").payload == {"message": "x"}


def test_replay_with_oversized_payload_keeps_it_unchanged(console):
    (dead_letter,) = create_dead_letters("x" * 300_000)
    form = console.get(get_admin_url(DeadLetter, "replay", dead_letter.pk))
    assert "too large to edit here" in form.text
    form.submit()
    assert len(Job.objects.get(status="pending").payload["message"]) == 300_000


def test_analysis_groups_errors_and_replays_pattern(console):
    create_dead_letters("order 17 is gone", "order 2041 is gone", queue_name="mail")
    others = create_dead_letters("order 5 is gone") + create_dead_letters("no stock", queue_name="mail")
    unfiltered = console.open_list(DeadLetter).click_link("Failure analysis")
    assert "3 PermanentError: order # is gone" in unfiltered.text
    assert "raised in tests.admin.tasks.refuse" in unfiltered.text
    assert "4 in the last 72 hours" in unfiltered.text
    page = unfiltered.click_link("mail")
    assert page.buttons == ["Replay 2", "Replay 1"]
    others += create_dead_letters("order 9 is gone", queue_name="mail")
    assert "Replayed 2 dead letters." in page.click_button("Replay 2").text
    assert get_unreplayed() == others
    assert "queue: mail" in get_log_entries()[0][1]
