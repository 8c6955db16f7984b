"""A file that every process appends to. It survives their crashes and their rollbacks."""

import os
from functools import cache

from django.conf import settings


@cache
def _get_descriptor():
    return os.open(settings.EVENT_LOG, os.O_WRONLY | os.O_APPEND | os.O_CREAT)


def write_event(*fields):
    os.write(_get_descriptor(), f"{' '.join(map(str, fields))}\n".encode())


def read_events():
    with settings.EVENT_LOG.open() as lines:
        yield from map(str.split, lines)
