"""Formats tracebacks for `failures` and `logs`, with a cache of formatted frames.

Without the cache, formatting takes most of a worker's time while jobs are failing.
"""

import os
from pathlib import Path
from traceback import FrameSummary, StackSummary, TracebackException
from types import TracebackType
from typing import Any

# With the separator, so that a sibling such as django_flowq_extras does not match.
PACKAGE_DIRECTORY = f"{Path(__file__).parent.parent}{os.sep}"
_MAX_FRAMES = 100
_MAX_CACHED_FRAMES = 5_000

_formatted_frames: dict[tuple[Any, ...], str] = {}


class _CachingStackSummary(StackSummary):
    """Caches each frame's text, because Python parses the source again to position its carets."""

    def format_frame_summary(self, frame_summary: FrameSummary, **options: Any) -> str:
        cache_key = (*frame_summary, frame_summary.end_lineno, frame_summary.colno, frame_summary.end_colno)
        if (text := _formatted_frames.get(cache_key)) is None:
            if len(_formatted_frames) >= _MAX_CACHED_FRAMES:
                _formatted_frames.clear()
            text = _formatted_frames[cache_key] = super().format_frame_summary(frame_summary, **options)
        return text


def strip_internal_frames(error: BaseException) -> TracebackType | None:
    """Return the traceback of `error` without this package's frames that led to the handler."""
    start = error.__traceback__
    while start and start.tb_frame.f_code.co_filename.startswith(PACKAGE_DIRECTORY):
        start = start.tb_next
    return start


def format_traceback(error: BaseException, start: TracebackType | None) -> str:
    """Return the text of `traceback.format_exception`, limited to the innermost _MAX_FRAMES frames."""
    root = TracebackException(type(error), error, start, limit=-_MAX_FRAMES, compact=True)
    summaries = [root]
    for summary in summaries:
        summary.stack = _CachingStackSummary(summary.stack)
        summaries += [
            linked
            for linked in (summary.__cause__, summary.__context__, *(summary.exceptions or ()))
            if linked is not None
        ]
    return "".join(root.format())
