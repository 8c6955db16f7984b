import pytest
from django.contrib.auth.models import Permission
from django.test import Client

from tests.admin.console import Console
from tests.app.models import Person


@pytest.fixture
def console(admin_client):
    return Console(admin_client)


@pytest.fixture
def staff(db):
    """`staff("view_job", ...)` returns a browser for a staff user with only those permissions."""

    def log_in(*codenames):
        user = Person.objects.create_user(f"staff-{Person.objects.count()}", is_staff=True)
        granted = Permission.objects.filter(codename__in=codenames)
        assert len(granted) == len(codenames)
        user.user_permissions.set(granted)
        client = Client()
        client.force_login(user)
        return Console(client)

    return log_in
