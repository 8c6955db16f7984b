"""The EventSource clients of the docs and the example shop, in Chromium."""

import re

import pytest
from playwright.sync_api import expect

from django_flowq.testing import drain
from tests.api import tasks
from tests.support.browser import launch_browser, serve_project
from tests.support.processes import ROOT

pytestmark = [pytest.mark.once, pytest.mark.needs("chromium")]

CLIENTS = {
    "docs": re.search(r"```js\n(.*?)```", (ROOT / "docs/http.md").read_text(), re.DOTALL)[1],
    "shop": (ROOT / "example_project/shop/static/shop/import.js").read_text(),
}
PAGE = '<progress id="bar" data-events="/follow"></progress><output id="status"></output><script>{}</script>'


@pytest.fixture(scope="module")
def browser():
    with launch_browser() as browser:
        yield browser


@pytest.mark.long
@pytest.mark.parametrize("client", CLIENTS)
def test_follow_job_after_503_and_401_reaches_final_state(browser, transactional_db, client):
    job = tasks.add.enqueue(1)
    stream_path = f"/flowq/api/v1/jobs/{job.id}/events?token="
    expired_token = job.watch_token(expires_in=0.001)
    stream_statuses = []

    def wrap_application(application):
        def respond(environ, start_response):
            def record_status(status, headers):
                stream_statuses.append(int(status[:3]))
                return start_response(status, headers)

            match environ["PATH_INFO"], len(stream_statuses):
                case "/", _:
                    start_response("200 OK", [("Content-Type", "text/html")])
                    return [PAGE.format(CLIENTS[client]).encode()]
                case "/follow", 0:
                    record_status("503 Service Unavailable", [])
                case "/follow", count:
                    token = expired_token if count == 1 else job.watch_token()
                    start_response("302 Found", [("Location", stream_path + token)])
                case path, _:
                    return application(environ, record_status if path.endswith("events") else start_response)
            return [b""]

        return respond

    with serve_project(wrap_application) as origin, browser.new_page() as page:
        page.goto(origin)
        expect(page.locator("#status")).to_have_text("pending")
        drain()
        expect(page.locator("#status")).to_have_text("completed")
    assert stream_statuses == [503, 401, 200]
