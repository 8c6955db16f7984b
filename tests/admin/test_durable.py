from datetime import timedelta

import pytest

from django_flowq import Flow, Job, Workflow, task
from django_flowq.admin import durable_timeline
from django_flowq.models import Message
from django_flowq.testing import drain
from tests.admin.console import get_admin_url, get_log_entries
from tests.jobs.tasks import add

SECRET = "4111-1111-1111-1111"


@task(takes_context=True, sensitive=["card"])
def review(context, card: str):
    context.checkpoint("<b>quote</b>", lambda: {"note": f"charge {card}", "cents": 1234})
    context.checkpoint("large", lambda: "x" * 20_000)
    context.run_children("sums", [add.prepare(1), add.prepare(2), Flow("inner").step("sum", add.prepare(3))])
    return context.wait_for_message(f"decision {card}", topic="approval", timeout=timedelta(days=3))


@pytest.fixture
def job(db):
    job = review.using(tenant="acme").enqueue(SECRET)
    drain()
    return job


@pytest.fixture
def mismatched_job(db, isolated_registry):
    """A job whose finished step "charge" is "bill" in the current code, which returns that step's value."""

    @task(name="deployed", takes_context=True)
    def old_version(context):
        context.checkpoint("charge", lambda: "old")
        context.sleep_for("pause", 60)

    job = old_version.enqueue()
    drain()
    del isolated_registry["deployed"]

    @task(name="deployed", takes_context=True)
    def new_version(context):
        value = context.checkpoint("bill", lambda: "new")
        context.sleep_for("pause", 60)
        return value

    drain(advance=61)
    return job


def test_detail_with_steps_shows_them_in_order_and_redacted(console, job):
    job.send_message("other", f"early {SECRET}")
    page = console.open_detail(job)
    expected = ["<b>quote</b>", '"cents": 1234', "large", "too much to show", "sums", "3 completed"]
    timeline = page.text.partition("Steps")[2]
    positions = [timeline.index(text) for text in [*expected, "decision", "times out", "other", "early"]]
    assert positions == sorted(positions)
    assert "for a message with the topic 'approval'" in page.text
    assert "9999-01" not in page.html + console.open_list(Job).html
    assert SECRET not in page.html and "<b>quote" not in page.html


def test_detail_with_children_links_both_ways(console, job):
    page = console.open_detail(job)
    for child_page in (page.click_link(add.name), page.click_link("inner")):
        assert child_page.click_link(review.name).url == page.url
    assert page.click_link("inner").url == get_admin_url(Workflow, "change", Workflow.objects.get().id)


def test_detail_with_long_history_counts_what_it_omits(console, job, monkeypatch):
    monkeypatch.setattr(durable_timeline, "MAX_DISPLAYED_STEPS", 2)
    monkeypatch.setattr(durable_timeline, "MAX_DISPLAYED_CHILDREN", 1)
    text = console.open_detail(job).text
    assert "2 earlier steps not shown" in text and "2 more not shown" in text and "quote" not in text


def test_send_submitted_twice_delivers_once(console, job):
    form = console.open_detail(job).click_link("Send message")
    assert form.response.context["form"].initial["topic"] == "approval"
    assert "cannot be read as JSON" in form.submit(topic="approval", value="yes").text
    assert "Sent a message" in form.submit(topic="approval", value='"yes"').html
    assert "sent its message already" in form.submit(topic="approval", value='"yes"').html
    assert [finished.return_value for finished in drain()] == ["yes"]
    assert "sent its message already" in form.submit(topic="approval", value='"yes"').html
    assert (Message.objects.count(), len(get_log_entries())) == (1, 1)
    assert "is completed" in console.get(form.url).submit(topic="approval").text


@pytest.mark.parametrize("page", ["send", "resolve"])
def test_action_without_permission_or_of_another_tenant_is_refused(staff, job, configure, page):
    url, data = get_admin_url(Job, page, job.id), {"topic": "approval", "idempotency_key": "key"}
    viewer = staff("view_job")
    assert "Send message" not in viewer.open_detail(job).text
    assert viewer.post(url, **data).status == 403
    configure(TENANT_FOR_USER=f"{__name__}.get_other_tenant")
    assert "There is no job" in staff("view_job", "change_job").post(url, **data).html
    assert not Message.objects.exists()


def get_other_tenant(user):
    return "other"


@pytest.mark.parametrize(("choice_index", "expected"), [(0, "old"), (1, "new")], ids=["rename", "ignore"])
def test_resolve_with_decision_resumes_the_job_once(console, mismatched_job, choice_index, expected):
    form = console.open_detail(mismatched_job).click_link("Resolve mismatch")
    choices = [attributes["value"] for _, attributes in form.tags if attributes.get("name") == "decision"]
    assert "The mismatch has changed" in form.submit(decision="ignore-stale").text
    form.submit(decision=choices[choice_index])
    assert "Nothing was changed" in form.submit(decision=choices[choice_index]).html
    assert [job.return_value for job in drain()] == [expected]
    assert len(get_log_entries()) == 1
