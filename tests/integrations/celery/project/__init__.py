"""A Celery project as Celery's guide for Django lays it out. Tests install it as an app."""

from celery import Celery


def create_app():
    app = Celery("project")
    app.config_from_object("django.conf:settings", namespace="CELERY")
    app.autodiscover_tasks()
    return app
