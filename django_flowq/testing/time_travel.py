"""Advances flowq's clock and `timezone.now()` until the test ends. `drain` and the pytest plugin call it."""

import inspect
from datetime import UTC, datetime, timedelta
from unittest import TestCase

from django.conf import settings

from django_flowq.db import clock
from django_flowq.internals import django as django_internals


def advance_clock(due_at: datetime | None, max_offset: timedelta | None) -> bool:
    """Advance to `due_at` or to `max_offset`, whichever is earlier. Return False if neither is ahead."""
    if max_offset is not None and max_offset <= clock.offset:
        return False
    offsets = [] if max_offset is None else [max_offset]
    if due_at:
        offsets.append(clock.offset + max(timedelta(), due_at - clock.get_local_time()))
    if offsets:
        _add_unittest_cleanup()
        set_offset(min(offsets))
    return bool(offsets)


def set_offset(offset: timedelta) -> None:
    clock.offset = offset
    django_internals.replace_timezone_now(_get_project_time if offset else None)


def _get_project_time() -> datetime:
    return datetime.fromtimestamp(clock.get_local_time().timestamp(), UTC if settings.USE_TZ else None)


def _add_unittest_cleanup() -> None:
    """Restore the current offset after the calling test, or after its class if called from `setUpTestData`.

    Django's runner has no hook between tests, so the test case is found on the call stack.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(case := frame.f_locals.get("self"), TestCase):
            case.addCleanup(set_offset, clock.offset)
            return
        if frame.f_code.co_name == "setUpClass" and (case_class := frame.f_locals.get("cls")):
            case_class.addClassCleanup(set_offset, clock.offset)
            return
