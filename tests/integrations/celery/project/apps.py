from django.apps import AppConfig
from django.conf import settings

from tests.integrations.celery.project import create_app

app = create_app()

if "django_structlog" in settings.INSTALLED_APPS:
    from django_structlog.celery.steps import DjangoStructLogInitStep

    app.steps["worker"].add(DjangoStructLogInitStep)


class ProjectConfig(AppConfig):
    name = "tests.integrations.celery.project"
