import os
from pathlib import Path

import dj_database_url

from stress import celery_tasks, plan  # noqa: F401  Loads the Celery app.

SECRET_KEY = "only-for-stress"
USE_TZ = True
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django_flowq", "stress"]
MIGRATION_MODULES = dict.fromkeys(["auth", "contenttypes", "django_flowq", "stress"])

DATABASES = {"default": dj_database_url.parse(os.environ["STRESS_DATABASE_URL"])}
IS_SQLITE = "sqlite" in DATABASES["default"]["ENGINE"]
if IS_SQLITE:
    DATABASES["default"]["OPTIONS"] = {
        "transaction_mode": "IMMEDIATE",
        "init_command": "PRAGMA journal_mode=WAL",
    }
elif user := os.environ.get("STRESS_USER"):
    DATABASES["default"]["USER"] = user

if os.environ["STRESS_MODE"] == "soak":
    EVENT_LOG = Path(os.devnull)
    FLOWQ = {"RETENTION": float(os.environ["STRESS_RETENTION"])}
else:
    EVENT_LOG = Path(os.environ["STRESS_DIRECTORY"], "events.log")
    FLOWQ = {"LEASE": plan.LEASE, "POLL_INTERVAL": 0.25 if IS_SQLITE else 1, "CLEANUP_TIME": 0.5}
