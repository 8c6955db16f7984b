from datetime import timedelta

import pytest
from django.db import connection

from django_flowq.db import clock
from tests.api.support import Api, Server
from tests.support.processes import Program, build_environment, find_free_port

SERVER_SETTINGS = {"REMOTE_TASKS": ["remote.*"], "TENANT_FOR_USER": "tests.api.support.tenant_for_user"}


@pytest.fixture
def api(db):
    return Api()


@pytest.fixture
def remote_worker(db):
    return Api(access="worker")


@pytest.fixture
def advance_clock(db, configure):
    # Nothing is recovered for one LEASE after the database starts, as it just has in CI.
    configure(LEASE=0.01)
    with clock.restore_offset():
        yield lambda seconds: clock.advance_to(clock.now() + timedelta(seconds=seconds))


@pytest.fixture(scope="session")
def uvicorn(django_db_setup, tmp_path_factory):
    """One server process, shared by all tests."""
    port, log = find_free_port(), tmp_path_factory.mktemp("uvicorn") / "log"
    flowq = {**SERVER_SETTINGS, "POLL_INTERVAL": 0.5, "LEASE": 0.1}
    databases = {"default": {**connection.settings_dict, "ATOMIC_REQUESTS": True}}
    if connection.vendor == "postgresql":
        databases["default"]["OPTIONS"] = {"application_name": "flowq-test-server"}
    command = ["-m", "uvicorn", "tests.api.asgi:application", "--port", port, "--no-access-log"]
    # Otherwise it drops an idle connection after 5 s, just when a client may be reusing it.
    command += ["--timeout-keep-alive", 3600]
    program = Program(command, log, build_environment(flowq, DATABASES=databases))
    try:
        yield program.wait_for_output("Uvicorn running"), Server(f"127.0.0.1:{port}")
    finally:
        program.kill()


@pytest.fixture
def server(uvicorn, transactional_db, configure):
    program, running = uvicorn
    configure(**SERVER_SETTINGS)
    logged = len(program.output)
    yield running
    assert "Traceback" not in program.output[logged:], program.output[logged:]
