"""Registered with pytest on install. It imports nothing that needs configured Django settings."""

import sys
from collections.abc import Iterator
from datetime import timedelta
from types import ModuleType

import pytest


@pytest.fixture
def flowq(db: None) -> ModuleType:
    """`django_flowq.testing`, with database access: `flowq.drain()`, `flowq.assert_enqueued(...)`."""
    from django_flowq import testing

    return testing


@pytest.fixture(autouse=True)
def _restore_flowq_clock() -> Iterator[None]:
    """Undo the advances of each test, whether or not it uses the `flowq` fixture."""
    offset = getattr(sys.modules.get("django_flowq.db.clock"), "offset", timedelta())
    yield
    if time_travel := sys.modules.get("django_flowq.testing.time_travel"):
        time_travel.set_offset(offset)
