import pytest

from django_flowq import Backoff
from django_flowq.models import Job, Schedule
from tests.admin.console import get_admin_url, get_log_entries
from tests.admin.tasks import charge, note

FORM_DATA = {
    "name": "digest",
    "task_name": " console.note ",
    "payload": '{"label": "hi"}',
    "cron": " 0  9 * * MON-fri ",
    "timezone": "Europe/Berlin",
    "catch_up": "one",
}


def test_add_schedule_shows_description_and_next_runs(console):
    page = console.get(get_admin_url(Schedule, "add")).submit(**FORM_DATA, priority="3")
    schedule = Schedule.objects.get()
    assert (schedule.payload, schedule.options) == ({"label": "hi"}, {"priority": 3})
    assert schedule.description in page.text
    assert page.text.count(" 09:00:00 CE") == 5
    assert get_log_entries() == [(str(schedule.pk), f"Added the schedule: {schedule.description}.")]
    assert "already a schedule named" in console.post(get_admin_url(Schedule, "add"), **FORM_DATA).text


@pytest.mark.parametrize(
    ("submitted", "field"),
    [
        ({"cron": "61 * * * *"}, "cron"),
        ({"cron": "0 0 31 2 *"}, "cron"),
        ({"every": "30"}, "cron"),
        ({"cron": "", "every": "0"}, "every"),
        ({"timezone": "Mars/Olympus"}, "timezone"),
        ({"task_name": "os.system"}, "task_name"),
        ({"payload": '{"nonsense": 1}'}, "payload"),
        ({"max_attempts": "0"}, "max_attempts"),
        ({"catch_up": "all", "skip_if_running": "on"}, "catch_up"),
    ],
)
def test_add_schedule_with_invalid_value_shows_field_error(console, submitted, field):
    page = console.post(get_admin_url(Schedule, "add"), **FORM_DATA | submitted)
    assert list(page.response.context["form"].errors) == [field]
    assert not Schedule.objects.exists()


def test_edit_schedule_preserves_task_secrets_options_and_pause(console):
    schedule = charge.schedule(
        "rent",
        every=60,
        payload={"card": "4242", "cents": 1},
        backoff=Backoff.fixed(7),
        priority=2,
        paused=True,
    )
    form = console.open_detail(schedule).click_link("Edit")
    assert "Every minute" in form.text
    form.submit(**FORM_DATA | {"payload": '{"card": "********", "cents": 2}'})
    changed = Schedule.objects.get()
    assert (changed.name, changed.task_name, changed.every, changed.paused) == (
        "rent",
        charge.name,
        None,
        True,
    )
    assert changed.payload == {"card": "4242", "cents": 2}
    assert changed.job_options == {"backoff": Backoff.fixed(7)}


def test_schedule_buttons_pause_resume_run_and_delete(console):
    schedule = note.schedule("often", every=60)
    page = console.open_detail(schedule).click_button("Pause")
    assert "None while it is paused" in page.text
    assert console.open_list(Schedule, state="paused").row_ids == [schedule.pk]
    page = page.click_button("Resume").click_button("Run now")
    assert not Schedule.objects.get().paused
    assert page.click_link("All its jobs").row_ids == [Job.objects.get().pk]
    assert "Deleted 1 schedule." in page.click_button("Delete").submit().text
    assert not Schedule.objects.exists()
    assert console.open_detail(Job.objects.get()).status == 200


def test_run_now_with_one_rejected_schedule_runs_the_others(console):
    busy, free = note.schedule("busy", every=60, skip_if_running=True), note.schedule("free", every=60)
    busy.run_now()
    page = console.run_action("run_now", [busy, free])
    assert "'busy' has skip_if_running=True" in page.text
    assert "Enqueued a run of 1 schedule." in page.text
    assert (busy.jobs.count(), free.jobs.count()) == (1, 1)


def test_declared_schedule_allows_only_pause_and_run(console):
    schedule = note.schedule("declared", every=60)
    Schedule.objects.update(is_declared=True, declaration={"current": "a", "versions": ["a"]})
    assert console.open_detail(schedule).buttons == ["Run now", "Pause"]
    assert "declared in code" in console.post(get_admin_url(Schedule, "edit", schedule.pk), **FORM_DATA).text
    console.post(get_admin_url(Schedule, "delete", schedule.pk), confirmed="yes")
    assert Schedule.objects.get().every == 60


def test_set_arguments_of_unexposed_task_requires_superuser(staff):
    staff_browser = staff("view_schedule", "add_schedule", "change_schedule")
    assert "Ask a superuser" in staff_browser.post(get_admin_url(Schedule, "add"), **FORM_DATA).text
    schedule = note.schedule("digest", every=60, payload={"label": "hi"})
    edit = get_admin_url(Schedule, "edit", schedule.pk)
    assert "Ask a superuser" in staff_browser.post(edit, **FORM_DATA | {"payload": '{"label": "other"}'}).text
    assert "Changed the schedule" in staff_browser.post(edit, **FORM_DATA).text
    assert Schedule.objects.get().payload == {"label": "hi"}
    exposed = {"name": "open", "task_name": "console.each_item", "payload": '{"item": 1}'}
    assert (
        "Added the schedule" in staff_browser.post(get_admin_url(Schedule, "add"), **FORM_DATA | exposed).text
    )
