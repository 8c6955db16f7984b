"""Settings for the tests, and for the processes that they start.

FLOWQ_TEST_DATABASE_URL selects PostgreSQL; without it they run on SQLite. FLOWQ_TEST_SETTINGS is JSON
that overrides anything here.
"""

import gc
import json
import os
import tempfile
from pathlib import Path

import dj_database_url

# The tests start hundreds of processes, whose imports would trigger many needless garbage collections.
GC_THRESHOLD = 250_000

SECRET_KEY = "only-for-tests"
ALLOWED_HOSTS = ["*"]
USE_TZ = True
TIME_ZONE = "America/Chicago"
ROOT_URLCONF = "tests.urls"
STATIC_URL = "/static/"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
AUTH_USER_MODEL = "app.Person"

INSTALLED_APPS = [
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
    "django_flowq",
    "tests.app",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

if url := os.environ.get("FLOWQ_TEST_DATABASE_URL"):
    DATABASES = {"default": {**dj_database_url.parse(url), "TEST": {"NAME": f"test_flowq_{os.getpid()}"}}}
else:
    # A file, so that worker processes can open it.
    _path = str(Path(tempfile.gettempdir(), f"flowq-test-{os.getpid()}.sqlite3"))
    _options = {"transaction_mode": "IMMEDIATE", "init_command": "PRAGMA journal_mode=WAL", "timeout": 30}
    DATABASES = {
        "default": {
            "ENGINE": "django.db.backends.sqlite3",
            "NAME": _path,
            "OPTIONS": _options,
            "TEST": {"NAME": _path},
        }
    }

FLOWQ = {"POLL_INTERVAL": 0.1, "CLEANUP_TIME": 0.5}

globals().update(json.loads(os.environ.get("FLOWQ_TEST_SETTINGS", "{}")))
gc.set_threshold(GC_THRESHOLD)
