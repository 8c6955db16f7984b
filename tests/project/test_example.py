"""The example shop, used as its README section says."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys

import httpx
import psutil
import pytest

from tests.support.processes import ROOT, Program, find_free_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.once
MANAGE = ROOT / "example_project" / "manage.py"


@pytest.fixture
def env(tmp_path):
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in ("DJANGO_SETTINGS_MODULE", "DATABASE_URL")
    }
    return inherited | {"SHOP_DATA_DIR": str(tmp_path), "PYTHONPATH": str(ROOT)}


def get_last_event(response):
    return json.loads(re.findall(r"^data: ?(.*)", response.raise_for_status().text, re.MULTILINE)[-1])


@pytest.mark.long
def test_example_tests_on_in_memory_sqlite_pass(env):
    run = subprocess.run([sys.executable, MANAGE, "test", "shop"], env=env, capture_output=True, text=True)
    assert (run.returncode, "Ran 10 tests" in run.stderr) == (0, True), run.stderr


@pytest.mark.needs("node")
def test_demo_serves_every_feature_and_stops_on_sigint(env, tmp_path, request):
    port = find_free_port()
    demo = Program([MANAGE, "demo", "--port", port], tmp_path / "log", env)
    request.addfinalizer(demo.kill)
    output = demo.wait_for_output("remote_worker.mjs", timeout=90).output
    # The server drops an idle connection after 5 s, just when this client might reuse it.
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=30, headers={"Connection": "close"})
    key = {"Authorization": re.search(r"Bearer [\w.-]+", output)[0]}

    status_url = client.post("/signup", json={"email": "you@example.com"}).json()["status_url"]
    assert get_last_event(client.get(status_url))["result"] == {"to": "you@example.com"}

    node = subprocess.Popen(shlex.split(re.search(r"node .*", output)[0]), stdout=subprocess.DEVNULL)
    request.addfinalizer(node.kill)
    shouts = wait_until(
        lambda: client.get("/flowq/api/v1/jobs?task_name=shout&status=completed", headers=key).json()["jobs"]
    )
    assert shouts[0]["result"] == {"text": "HELLO FROM PYTHON"}

    def submit_form(path, data=(), **options):
        client.get(path)
        return client.post(
            path, data={"csrfmiddlewaretoken": client.cookies["csrftoken"], **dict(data)}, **options
        )

    submit_form("/admin/login/", {"username": "admin", "password": re.search(r"password (\S+)\)", output)[1]})
    page = submit_form("/", files={"file": b" Name ,CENTS\r\n" + b"tea, 250\r\n" * 5_000})
    events = client.get(re.search(r'data-events="(.*?)"', page.text)[1], follow_redirects=True)
    assert get_last_event(events)["result"] == {"imported": 5_000}

    descendants = psutil.Process(demo.process.pid).children(recursive=True)
    demo.signal_process_group(signal.SIGINT)
    assert demo.wait() == 0
    wait_until(lambda: not any(child.is_running() and child.status() != "zombie" for child in descendants))
    assert "KeyboardInterrupt" not in demo.output
