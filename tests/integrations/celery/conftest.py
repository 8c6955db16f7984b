import pytest
from celery import _state
from celery.worker import state as worker_state

from django_flowq.integrations import celery
from django_flowq.integrations.celery import outcomes  # noqa: F401  Registers its tasks for every test.
from django_flowq.tasks import extensions, registry
from tests.integrations.celery.project import create_app, tasks
from tests.support.processes import get_headless_apps

URLS = {"CELERY_BROKER_URL": "flowq://", "CELERY_RESULT_BACKEND": "flowq://"}


@pytest.fixture(autouse=True)
def app(settings, monkeypatch):
    """The project's Celery app, for one test. Other tests in this process must not see it."""
    for name, url in URLS.items():
        setattr(settings, name, url)
    monkeypatch.setattr(_state, "default_app", None)
    monkeypatch.setattr(_state._tls, "current_app", None)
    monkeypatch.setattr(extensions, "installed", [])
    monkeypatch.setattr(registry, "tasks", dict(registry.tasks))
    celery.install()
    extensions.installed[:] = [celery.CeleryExtension()]
    tasks.calls.clear()
    worker_state.revoked.clear()
    with create_app() as app:
        yield app


@pytest.fixture
def start_celery_worker(start_worker):
    def start(*flags, apps=(), **overrides):
        installed_apps = [*get_headless_apps()["INSTALLED_APPS"], "tests.integrations.celery.project", *apps]
        options = {"CELERY_WORKER_CONCURRENCY": 1, "INSTALLED_APPS": installed_apps, **URLS, **overrides}
        return start_worker(*flags, **options)

    return start
