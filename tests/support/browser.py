"""Chromium, and a server in this process for the browser tests."""

import shutil
from contextlib import contextmanager

import pytest
from django.test.testcases import LiveServerThread
from playwright.sync_api import expect, sync_playwright

OFFLINE_ARGUMENTS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-domain-reliability",
    "--disable-sync",
    "--no-pings",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextmanager
def launch_browser():
    # Playwright keeps an event loop in this thread, which Django would treat as an async context.
    with pytest.MonkeyPatch.context() as patch, sync_playwright() as playwright:
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "1")
        expect.set_options(timeout=30_000)
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=OFFLINE_ARGUMENTS)


@contextmanager
def serve_project(wsgi_middleware):
    """Serve the test project, and yield its origin."""
    server = LiveServerThread("127.0.0.1", wsgi_middleware)
    server.daemon = True
    server.start()
    server.is_ready.wait()
    assert server.error is None
    try:
        yield f"http://127.0.0.1:{server.port}"
    finally:
        server.terminate()
