import os
import shutil
from importlib.metadata import entry_points

import pytest
from django.db import connection
from hypothesis import HealthCheck, Phase
from hypothesis import settings as hypothesis_settings

from django_flowq import signals
from tests.support.processes import Program, build_environment, get_headless_apps

pytest_plugins = [f"tests.fixtures.{name}" for name in ("commands", "time_travel", "workers")]
if "flowq" not in entry_points(group="pytest11").names:
    pytest_plugins.append("django_flowq.pytest_plugin")

# No shrinking, which can take minutes against a database.
hypothesis_settings.register_profile(
    "seeded",
    phases=[Phase.explicit, Phase.generate],
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
hypothesis_settings.load_profile("seeded")


_SUBPROCESS_FIXTURES = {"start_program", "embed_worker", "live_server", "stress"}


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    excluded_markers = ("sqlite", "once") if connection.vendor == "postgresql" else ("postgres",)
    deselected = [item for item in items if any(item.get_closest_marker(name) for name in excluded_markers)]
    config.hook.pytest_deselected(items=deselected)
    items[:] = [item for item in items if item not in deselected]
    # The slow files go first, so that no core is left idle at the end. Within a file the order stays.
    slow_paths = {item.path for item in items if _is_slow(item)}
    items.sort(key=lambda item: item.path not in slow_paths)


def _is_slow(item):
    return _SUBPROCESS_FIXTURES.intersection(item.fixturenames) or item.get_closest_marker("hypothesis")


def pytest_runtest_setup(item):
    for program in (name for marker in item.iter_markers("needs") for name in marker.args):
        if not shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin"):
            pytest.skip(f"{program} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips: {report.longrepr}"
    return report


@pytest.fixture(scope="session", autouse=True)
def _remove_heartbeat_files():
    yield
    if connection.vendor == "sqlite":
        shutil.rmtree(f"{connection.settings_dict['TEST']['NAME']}-flowq", ignore_errors=True)


@pytest.fixture(scope="session", autouse=True)
def _flush_by_deleting():
    """TRUNCATE creates a new file for every table and index, which takes longer than most tests do."""
    truncate = type(connection.ops).sql_flush

    def sql_flush(self, style, tables, reset_sequences=False, allow_cascade=False):
        if reset_sequences:
            return truncate(self, style, tables, reset_sequences=True, allow_cascade=allow_cascade)
        names = list(map(self.quote_name, tables))
        # Like TRUNCATE, it waits for the open transaction of a process that is still exiting.
        return ["; ".join([f"LOCK {', '.join(names)}", *(f"DELETE FROM {name}" for name in names)])]

    with pytest.MonkeyPatch.context() as patch:
        if connection.vendor == "postgresql":
            patch.setattr(type(connection.ops), "sql_flush", sql_flush)
        yield


@pytest.fixture
def start_program(transactional_db, tmp_path):
    """start_program("-m", "uvicorn", ..., flowq={...}, SETTING=...). Teardown kills the process."""
    programs = []

    def start(*args, **overrides):
        programs.append(
            Program(args, tmp_path / f"program-{len(programs)}.log", build_environment(**overrides))
        )
        return programs[-1]

    yield start
    for program in programs:
        program.kill()
        print(program.output[-20_000:])


@pytest.fixture
def start_worker(start_program):
    """start_worker("--concurrency", 1, flowq={"LEASE": 2}) runs `manage.py runworker` and waits for it."""

    def start(*flags, wait=True, **overrides):
        overrides = get_headless_apps() | overrides
        worker = start_program("-m", "django", "runworker", "--skip-checks", *flags, **overrides)
        return worker.wait_for_output("worker ready") if wait else worker

    return start


@pytest.fixture
def configure(settings):
    """configure(LEASE=2) changes FLOWQ for this test, and for the processes that it starts afterwards."""

    def update_settings(**keys):
        settings.FLOWQ = {**settings.FLOWQ, **keys}

    return update_settings


@pytest.fixture
def events():
    """Every (name, details) sent in this process during the test."""
    received = []

    def record_event(event, **details):
        received.append((event, details))

    signals.any_event.connect(record_event)
    yield received
    signals.any_event.disconnect(record_event)
