"""Exits a child of `os.fork` that returns or raises out of its handler. The executors call it."""

import os
import sys
import traceback
from contextlib import suppress

from django_flowq.db.records import ClaimedJob

_is_forked_child = False


def watch_forks() -> None:
    if sys.platform != "win32":
        os.register_at_fork(after_in_child=_mark_forked_child)


def exit_if_forked(run: ClaimedJob) -> None:
    """Exit with the status of `run` in a forked child, which would otherwise continue as a second worker.

    It would share its parent's connections and shared memory.
    """
    if not _is_forked_child:
        return
    error, exit_code = run.failure.exception if run.failure else None, 1
    try:
        if error is None:
            exit_code = 0
        elif not isinstance(error, SystemExit):
            traceback.print_exception(error)
        elif isinstance(error.code, int | None):
            exit_code = error.code or 0
        else:
            print(error.code, file=sys.stderr)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
    finally:
        os._exit(exit_code)


def _mark_forked_child() -> None:
    global _is_forked_child
    _is_forked_child = True
