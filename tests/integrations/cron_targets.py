"""Functions as a project that uses django-crontab has them."""

import sys

from tests.app.models import Entry


def note(*args, **kwargs):
    Entry.objects.create(label="note", data=[args, kwargs])
    return object()


def leave(status):
    sys.exit(status)
