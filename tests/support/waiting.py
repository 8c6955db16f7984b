"""Polling helpers, which tests use in place of sleeps."""

import time


def wait_until(condition, timeout=30, message=None, interval=0.02):
    """Call `condition()` every `interval` seconds until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(message or f"{condition} is still false after timeout={timeout} s.")
        time.sleep(interval)
    return value


def wait_for_status(instance, *statuses, timeout=30):
    """Wait until a job or workflow has one of `statuses`, and return it refreshed."""

    def has_status():
        instance.refresh_from_db()
        return instance.status in statuses

    try:
        wait_until(has_status, timeout)
    except AssertionError:
        raise AssertionError(
            f"{instance} has status {instance.status}, expected one of {statuses}. Error: {instance.error}"
        ) from None
    return instance
