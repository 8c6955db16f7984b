"""Users that lack PermissionsMixin, as a subclass of AbstractBaseUser does."""

from types import SimpleNamespace

import pytest
from rest_framework.test import APIClient

from tests.api.support import V1


def log_in(**methods):
    user = SimpleNamespace(
        is_authenticated=True, is_active=True, is_staff=True, get_username=lambda: "ada", **methods
    )
    client = APIClient()
    client.force_authenticate(user)
    return client


@pytest.mark.parametrize(
    ("codename", "expected_access"),
    [("view_job", "read_only"), ("add_job", "read_write"), ("purge_deadletter", "read_write")],
)
def test_whoami_with_only_has_perm_reports_access(db, codename, expected_access):
    client = log_in(has_perm=lambda permission: permission == f"django_flowq.{codename}")
    assert client.get(f"{V1}whoami").json()["access"] == expected_access


def test_request_without_has_perm_has_no_permission(db):
    client = log_in()
    assert client.get(f"{V1}whoami").json()["access"] == "read_only"
    assert client.get(f"{V1}jobs").status_code == 403
