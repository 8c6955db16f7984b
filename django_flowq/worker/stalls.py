"""Detects that a worker process cannot make progress, and reports it to the log and the supervisor.

The connection guards and the recorder update detectors, and the process's control thread runs the reporter.
"""

import time
from collections.abc import Callable, Mapping

from django_flowq.logs import logger
from django_flowq.models.worker_process import Stall
from django_flowq.worker import shared_state

_FAILURE_THRESHOLD_SECONDS = 2.0
_DURATION_THRESHOLD_SECONDS = 10.0
_LOG_INTERVAL_SECONDS = 60.0


def summarize_cause(cause: BaseException | str) -> str:
    """Return the first line of `cause`, because further lines of a database error can quote a row."""
    return (
        cause if isinstance(cause, str) else f"{type(cause).__name__}: {str(cause).partition('\n')[0]:.300}"
    )


class StallDetector:
    """Tracks the tries of one repeated operation. Any thread may call `describe_stall`."""

    def __init__(self) -> None:
        self._pending_since: float | None = None
        self._error_text = ""

    def record_start(self) -> None:
        self._pending_since = self._pending_since or time.monotonic()

    def record_failure(self, cause: BaseException | str) -> None:
        self.record_start()
        self._error_text = summarize_cause(cause)

    def record_success(self) -> None:
        self._pending_since, self._error_text = None, ""

    def describe_stall(self) -> str | None:
        """Return the cause, if the operation has been failing or blocked for longer than its threshold."""
        pending_since, error_text = self._pending_since, self._error_text
        seconds = 0.0 if pending_since is None else time.monotonic() - pending_since
        if error_text and seconds > _FAILURE_THRESHOLD_SECONDS:
            return f"every try has failed for {seconds:.0f} s ({error_text})"
        if seconds > _DURATION_THRESHOLD_SECONDS:
            return f"a statement or a full signal queue has blocked it for {seconds:.0f} s"
        return None


class StallReporter:
    """`checks` maps each kind of stall to a function that returns its cause, or None."""

    def __init__(
        self, shared_array: memoryview[int], checks: Mapping[Stall, Callable[[], str | None]]
    ) -> None:
        self._shared_array = shared_array
        self._checks = checks
        self._logged_at: dict[Stall, float] = {}

    def report_stalls(self) -> None:
        now = time.monotonic()
        for stall, describe_stall in self._checks.items():
            if (cause := describe_stall()) is None:
                if self._logged_at.pop(stall, None):
                    logger.warning("The worker process can %s again", stall.label)
            elif stall not in self._logged_at or now - self._logged_at[stall] > _LOG_INTERVAL_SECONDS:
                logger.error("The worker process cannot %s: %s", stall.label, cause)
                self._logged_at[stall] = now
        self._shared_array[shared_state.STALL] = max(self._logged_at, default=0)
