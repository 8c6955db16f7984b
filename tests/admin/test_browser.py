"""The admin in Chromium, under a Content-Security-Policy that forbids inline and third-party resources."""

import pytest
from django.contrib.staticfiles.handlers import StaticFilesHandler
from playwright.sync_api import expect

from django_flowq import Flow, testing
from django_flowq.admin import DeadLetterAdmin
from django_flowq.models import ApiKey, DeadLetter, Job, Overview, Pause, Schedule, Workflow
from django_flowq.testing import drain
from tests.admin.console import get_admin_url
from tests.admin.tasks import flaky, note, refuse
from tests.support.browser import launch_browser, serve_project

pytestmark = [pytest.mark.once, pytest.mark.needs("chromium")]

POLICY = "default-src 'self'; base-uri 'none'; object-src 'none'; form-action 'self'"
REFRESH_INTERVAL_MS = 5_000


def add_csp_header(application):
    with_static_files = StaticFilesHandler(application)

    def serve(environ, start_response):
        def start(status, headers):
            return start_response(status, [*headers, ("Content-Security-Policy", POLICY)])

        return with_static_files(environ, start)

    return serve


@pytest.fixture(scope="module")
def origin():
    with serve_project(add_csp_header) as origin:
        yield origin


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.fixture
def page(browser, origin, transactional_db, admin_client):
    """Fails the test on any script error, blocked resource or missing file."""
    context = browser.new_context(base_url=origin)
    context.add_cookies([{"name": "sessionid", "value": admin_client.session.session_key, "url": origin}])
    page = context.new_page()
    errors, page.ignored_errors = [], ["favicon"]

    def record_console_error(message):
        text = f"{message.text} at {message.location['url']}"
        if message.type == "error" and not any(pattern in text for pattern in page.ignored_errors):
            errors.append(text)

    page.on("pageerror", lambda error: errors.append(str(error)))
    page.on("console", record_console_error)
    # The clock keeps running, so a refresh that `run_for` misses still happens.
    page.clock.install()
    yield page
    context.close()
    assert errors == []


def click_and_wait(control):
    """Click, and wait for the next page's styles and scripts, which arrive after its text."""
    with control.page.expect_event("load"):
        control.click()


def test_overview_refreshes_in_both_themes_and_reports_failed_refresh(page):
    page.goto(get_admin_url(Overview))
    note.using(queue_name="<i>mail</i>").enqueue()
    page.clock.run_for(REFRESH_INTERVAL_MS)
    queue = page.locator("#flowq-queues tr", has_text="<i>mail</i>")
    click_and_wait(queue.get_by_role("button", name="Pause"))
    expect(queue.get_by_role("button", name="Resume")).to_be_visible()
    assert Pause.objects.get().queue_name == "<i>mail</i>"

    # Query and read in one call, because a refresh may replace the badge between two calls.
    color_script = "getComputedStyle(document.querySelector('#flowq-queues .flowq-warning')).backgroundColor"
    expect(queue.locator(".flowq-warning")).to_have_text("paused")
    colors = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        colors.add(page.evaluate(color_script))
    assert len(colors) == 2

    page.ignored_errors.append("ERR_FAILED")
    page.context.clear_cookies()
    page.clock.run_for(REFRESH_INTERVAL_MS)
    expect(page.locator("#flowq-stale")).to_be_visible()


def test_workflow_graph_refreshes_and_job_page_preserves_collapsed_traceback(page):
    flow = Flow("order")
    flow.step("first", note.prepare())
    flow.step("second", flaky.prepare(), after=["first"])
    page.goto(get_admin_url(Workflow, "change", flow.start().pk))
    graph = page.locator("#flowq-graph")
    expect(graph.locator("g", has_text="second")).to_contain_text("pending")
    drain()
    page.clock.run_for(REFRESH_INTERVAL_MS)
    expect(graph.locator("g", has_text="first")).to_contain_text("completed")
    click_and_wait(graph.locator("a", has_text="second"))

    traceback = page.locator("#flowq-traceback-1 pre")
    expect(traceback).to_contain_text("ConnectionError")
    click_and_wait(page.get_by_role("button", name="Run now"))
    expect(page.get_by_text("Ended the delay of 1 job")).to_be_visible()
    page.get_by_text("Traceback", exact=True).click()
    testing.run_next()
    page.clock.run_for(REFRESH_INTERVAL_MS)
    expect(page.locator("#flowq-traceback-2 pre")).to_be_visible()
    expect(traceback).to_be_hidden()


def test_replay_pattern_then_purge_all_matching_updates_dead_letters(page, monkeypatch):
    monkeypatch.setattr(DeadLetterAdmin, "list_per_page", 2)
    refuse.enqueue_many({"message": f"order {n} is gone"} for n in range(5))
    refuse.enqueue_many({"message": f"sku {n} is unknown"} for n in range(4))
    drain()
    page.goto(get_admin_url(DeadLetter, "analysis"))
    click_and_wait(page.get_by_role("button", name="Replay 5"))
    expect(page.get_by_text("Replayed 5 dead letters")).to_be_visible()
    assert Job.objects.filter(status="pending").count() == 5

    monkeypatch.setattr(DeadLetterAdmin, "window", 3)
    page.goto(get_admin_url(DeadLetter))
    page.locator("#action-toggle").check()
    page.get_by_text("Select all dead letters that match").click()
    page.locator("select[name=action]").select_option("purge")
    click_and_wait(page.locator("button[name=index]"))
    click_and_wait(page.get_by_role("button", name="Yes, purge"))
    expect(page.get_by_text("Purged 4 dead letters")).to_be_visible()
    assert DeadLetter.objects.count() == 5


def test_schedule_form_previews_input_and_key_form_shows_token(page):
    page.goto(get_admin_url(Schedule, "add"))
    preview = page.locator("#flowq-preview")
    page.get_by_label("Cron expression").fill("61 * * * *")
    expect(preview).to_contain_text("minute")
    page.get_by_label("Cron expression").fill("30 9 * * mon")
    expect(preview).to_contain_text("At 09:30 on Monday")
    expect(preview.locator("li")).to_have_count(5)
    page.get_by_label("Name:").fill("weekly")
    page.get_by_label("Task:").fill(note.name)
    click_and_wait(page.get_by_role("button", name="Save"))
    expect(page.get_by_text("Added the schedule")).to_be_visible()
    assert Schedule.objects.get().cron == "30 9 * * mon"

    page.goto(get_admin_url(ApiKey, "add"))
    page.get_by_label("Name:").fill("shop")
    page.get_by_label("All tenants").check()
    click_and_wait(page.get_by_role("button", name="Create"))
    token = page.locator("#flowq-token").inner_text()
    assert token.startswith(ApiKey.objects.get().hint)


@pytest.mark.long
def test_swagger_ui_with_key_executes_request(page):
    _, token = ApiKey.issue("from swagger", tenant="acme")
    page.context.clear_cookies()
    page.goto("/flowq/docs")
    page.get_by_role("button", name="Authorize").first.click()
    page.get_by_label("auth-bearer-value").fill(token)
    page.get_by_role("button", name="Apply credentials").first.click()
    page.get_by_role("button", name="Close").last.click()
    for operation in ("Jobs-create_job", "System-who_am_i"):
        page.locator(f"#operations-{operation} .opblock-summary-control").click()
        # The panel renders asynchronously and shifts the layout, which would lose a click in progress.
        expect(page.locator(f"#operations-{operation} .responses-table .response").first).to_be_visible()
    whoami = page.locator("#operations-System-who_am_i")
    whoami.get_by_role("button", name="Try it out").click()
    whoami.get_by_role("button", name="Execute").click()
    expect(whoami.locator(".live-responses-table")).to_contain_text("from swagger")
