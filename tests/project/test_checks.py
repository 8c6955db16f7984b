from unittest import mock

import pytest
from django.core import checks
from django.core.management import get_commands
from django.db import connection, connections


def get_check_messages():
    return {problem.id: f"{problem.msg} {problem.hint}" for problem in checks.run_checks(tags=["flowq"])}


def test_check_test_settings_reports_nothing():
    assert get_check_messages() == {}


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ({"LEESE": 3}, "FLOWQ.LEESE: unknown option. Did you mean 'LEASE'?"),
        ({"lease": 3}, "Did you mean 'LEASE'?"),
        ({"LEASE": "30"}, "FLOWQ.LEASE: expected seconds or a timedelta"),
        ({"QUEUES": {"a": {"on_full": "drop"}}}, "FLOWQ.QUEUES.a.on_full: 'drop' is not a choice"),
        ({"TASK_DEFAULTS": {"max_attempt": 1}}, "Did you mean 'max_attempts'?"),
        ({"MIDDLEWARE": ["no.Such"]}, "cannot import no.Such"),
        ({"MIDDLEWARE": ["builtins.dict"]}, "needs an enqueue or a run method"),
        ({"ON_DEAD_LETTER": "tests.jobs.tasks.nothing"}, "no task named"),
        ([], "expected a dict"),
    ],
)
def test_check_invalid_setting_names_the_key(settings, value, message):
    settings.FLOWQ = value
    assert message in get_check_messages()["flowq.E001"]


def test_check_unsupported_database_reports_error():
    with mock.patch.multiple(type(connections["default"]), vendor="mysql", display_name="MySQL"):
        assert "is MySQL" in get_check_messages()["flowq.E002"]


@pytest.mark.postgres
def test_check_psycopg2_reports_error_with_remedy():
    with mock.patch.object(connection.Database, "__name__", "psycopg2"):
        assert "pip install 'psycopg[binary]'" in get_check_messages()["flowq.E003"]


@pytest.mark.postgres
def test_check_small_pool_reports_warning():
    with mock.patch.dict(connection.settings_dict["OPTIONS"], pool=True):
        assert "holds 4" in get_check_messages()["flowq.W003"]


@pytest.mark.sqlite
def test_check_sqlite_without_options_reports_nothing():
    with mock.patch.dict(connection.settings_dict, OPTIONS={}):
        assert get_check_messages() == {}


def test_check_shadowed_runworker_reports_warning(settings):
    settings.INSTALLED_APPS = ["channels", *settings.INSTALLED_APPS]
    assert get_commands()["runworker"] == "channels"
    assert "manage.py flowq worker" in get_check_messages()["flowq.W002"]
