"""Settings for the process that runs Celery's suites, and for its workers."""

import os

import dj_database_url
from celery.app.backends import BACKEND_ALIASES

from compatibility.__main__ import BACKEND_SCHEME

SECRET_KEY = "only-for-tests"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django_flowq"]
DATABASES = {"default": dj_database_url.config()}
TIME_ZONE = "UTC"

BACKEND_ALIASES[BACKEND_SCHEME] = "django_flowq.integrations.celery.backend:Backend"
if os.environ.get("IS_FLOWQ_WORKER"):
    import compatibility.worker_app  # noqa: F401
