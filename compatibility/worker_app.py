"""The Celery app of the workers, configured as the suites configure that of Celery's embedded worker."""

import os

from celery import signals
from celery.contrib.testing.app import TestApp

app = TestApp(
    set_as_current=True,
    enable_logging=True,
    config={
        "broker_url": os.environ["TEST_BROKER"],
        "result_backend": os.environ["TEST_BACKEND"],
        "result_extended": True,
        "task_create_missing_queues": False,
        "imports": ["t.integration.tasks"],
    },
)


@signals.import_modules.connect
def register_class_task(**_):
    from t.integration.tasks import ClassBasedAutoRetryTask

    app.register_task(ClassBasedAutoRetryTask)
