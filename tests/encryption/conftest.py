import pytest

from django_flowq.limits import digest_key
from django_flowq.tasks import registry
from django_flowq.tasks.task import Task
from tests.encryption import encrypted
from tests.encryption.support import OLD_KEY

# Registered only during these tests, because the others have no key and would fail the system checks.
_TASKS = {
    task.name: registry.tasks.pop(task.name) for task in vars(encrypted).values() if isinstance(task, Task)
}


@pytest.fixture(autouse=True)
def _configure_encryption(configure, isolated_registry, monkeypatch):
    configure(ENCRYPTION_KEYS=[OLD_KEY])
    isolated_registry.update(_TASKS)
    # Each test starts with an empty database.
    monkeypatch.setattr(digest_key, "_secrets", {})
