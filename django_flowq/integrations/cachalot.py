"""Excludes flowq's tables from django-cachalot.

It invalidates a table when a write passes through a cursor, which prepared statements and COPY bypass.
"""

from django.apps import apps
from django.conf import settings
lazy from cachalot.settings import cachalot_settings


def exclude_tables() -> None:
    """Add this app to CACHALOT_UNCACHABLE_APPS, whichever of the two apps is listed first."""
    if apps.is_installed("cachalot"):
        settings.CACHALOT_UNCACHABLE_APPS = {
            *getattr(settings, "CACHALOT_UNCACHABLE_APPS", ()),
            "django_flowq",
        }
        cachalot_settings.load()
