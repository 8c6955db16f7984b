from uuid import uuid4

import pytest

from django_flowq import testing
from django_flowq.events import wakeups
from django_flowq.exceptions import InvalidOption
from django_flowq.jobs import scheduling
from django_flowq.models import Job
from django_flowq.testing import drain
from tests.admin.console import get_admin_url, get_log_entries
from tests.admin.tasks import flaky, note
from tests.app.models import Entry


def test_open_retrying_job_shows_attempts_progress_and_buttons(console):
    job = flaky.enqueue()
    drain(advance=700)
    page = console.open_detail(job)
    for message in ("2 of 3", "3 of 8 Reading the ledger", "Run 2", "Run 1", "category: transient"):
        assert message in page.text
    assert 'raise ConnectionError("the ledger is unreachable")' in page.text
    assert Job.objects.get().waiting_reason[:20] in page.text
    assert page.buttons == ["Run now", "Change priority", "Cancel"]
    assert "data-refresh" in page.html


def test_open_completed_job_shows_result_and_no_buttons(console):
    job = note.enqueue("é" * 100_000)
    drain()
    page = console.open_detail(job)
    assert '"noted": "ééé' in page.text
    assert "characters cut" in page.text
    assert page.buttons == []
    assert "data-refresh" not in page.html


@pytest.mark.parametrize("key", [uuid4(), "nonsense"])
def test_open_missing_job_redirects_to_list(console, key):
    assert "There is no job" in console.get(get_admin_url(Job, "change", key)).text


def test_run_now_delayed_job_makes_it_due(console):
    job = note.using(run_after=3600).enqueue("early")
    assert "Ended the delay of 1 job." in console.open_detail(job).click_button("Run now").text
    assert drain() == [job]
    assert get_log_entries() == [(str(job.id), "Ended the delay of the job.")]


def test_run_now_wakes_workers_and_signals(db, django_capture_on_commit_callbacks, monkeypatch, events):
    job, woken = note.using(run_after=3600, queue_name="mail").enqueue(), []
    monkeypatch.setattr(wakeups, "local_listeners", [woken.append])
    with django_capture_on_commit_callbacks(execute=True):
        assert scheduling.run_now(Job.objects.all()) == 1
    assert [partition.queue_name for partition in woken] == ["mail"]
    assert [details["job_ids"] for name, details in events if name == "jobs_promoted"] == [[job.id]]
    assert scheduling.run_now(Job.objects.all()) == 0


def test_change_priority_reorders_waiting_jobs_only(console):
    done = note.enqueue("done")
    drain()
    note.enqueue("first")
    second = note.enqueue("second")
    form = console.run_action("change_priority", [done, second])
    assert "less than or equal to" in form.submit(priority=2**40).text
    assert "Set the priority of 1 job to 5. Only waiting jobs" in form.submit(priority=" 5 ").text
    assert testing.run_next() == second
    assert Job.objects.get(id=done.id).priority == 0
    with pytest.raises(InvalidOption, match="priority"):
        scheduling.set_priority(Job.objects.all(), "high")


def test_cancel_job_requires_confirmation(console):
    job = note.enqueue()
    confirmation = console.open_detail(job).click_button("Cancel")
    assert Job.objects.get().status == "pending"
    assert "Cancelled in the admin." in confirmation.submit().text
    assert drain() == []
    assert not Entry.objects.exists()
    assert "Cancelled the job." in console.open_detail(job).click_link("History").text


def test_action_on_all_matching_excludes_unmatched_and_newer_rows(console):
    matching = [note.using(queue_name="mail").enqueue() for _ in range(3)]
    other = note.enqueue()
    confirmation = console.run_action("cancel", matching[:1], all_matching=True, queue_name="mail")
    assert "Cancel: 3 jobs" in confirmation.text
    late = note.using(queue_name="mail").enqueue()
    assert "Cancelled 3 jobs." in confirmation.submit().text
    assert set(Job.objects.filter(status="pending")) == {other, late}
    assert get_log_entries() == [(None, "Cancelled 3 jobs. Matching: queue: mail.")]


def test_cancel_job_finished_before_confirmation_changes_nothing(console):
    job = note.enqueue()
    confirmation = console.run_action("cancel", [job])
    drain()
    assert "Nothing was changed. Only unfinished jobs" in confirmation.submit().text
    assert Job.objects.get().status == "completed"
    assert get_log_entries() == []
