"""Converts an exception to a Failure that is safe to store. `execute` and the worker call it."""

import re
import traceback
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from django.core.exceptions import ValidationError
from django.db import InterfaceError, OperationalError

from django_flowq import encryption
from django_flowq.db import encrypted_rows
from django_flowq.db.records import Failure
from django_flowq.exceptions import (
    DecryptionError,
    JobCancelled,
    JobTimedOut,
    Retry,
    Snooze,
    Suspended,
    WorkerStopping,
)
from django_flowq.jobs import tracebacks
from django_flowq.models.attempt import Category, Outcome
from django_flowq.tasks.arguments import OutdatedHandler
from django_flowq.tasks.definition import TaskDefinition
from django_flowq.tasks.redaction import Redactor

MAX_MESSAGE_LENGTH = 4_000
MAX_TRACEBACK_LENGTH = 40_000
_UNSTORABLE_CHARACTER = re.compile("[\x00\x1e\ud800-\udfff]")
_PERMANENT_CATEGORIES = (Category.VALIDATION, Category.FATAL)

# Anything else is unknown, and is retried: a ValueError often comes from a transient bad response.
_CATEGORY_BY_TYPE: tuple[tuple[type[BaseException], Category], ...] = (
    (ValidationError, Category.VALIDATION),
    (NotImplementedError, Category.FATAL),
    (ConnectionError, Category.TRANSIENT),
    (TimeoutError, Category.TRANSIENT),
    (JobTimedOut, Category.TRANSIENT),
    (OperationalError, Category.TRANSIENT),
    (InterfaceError, Category.TRANSIENT),
)
_OUTCOME_BY_INTERRUPTION: dict[type[BaseException], tuple[Outcome, str]] = {
    JobTimedOut: (Outcome.TIMED_OUT, "The handler ran past its timeout."),
    JobCancelled: (Outcome.CANCELLED, "Cancelled."),
    WorkerStopping: (Outcome.INTERRUPTED, "The worker stopped before the handler finished."),
}


def build_failure(
    error: BaseException, definition: TaskDefinition | None, interruption: type[BaseException] | None = None
) -> Failure:
    """Describe `error`. If the worker raised `interruption` in the handler, that decides the outcome."""
    if isinstance(error, Snooze) and interruption is None:
        return Failure(Outcome.SNOOZED, "", delay=error.after)
    if _is_suspension(error) and interruption is None:
        # Any delay schedules the job. The transaction that records the outcome replaces its `run_after`.
        return Failure(Outcome.SUSPENDED, "", delay=1.0)
    if isinstance(error, DecryptionError) and interruption is None:
        return encrypted_rows.build_undecryptable_failure(error)
    if isinstance(error, OutdatedHandler) and interruption is None:
        return Failure(Outcome.HANDLER_MISSING, sanitize_text(str(error), MAX_MESSAGE_LENGTH))
    cause = error if interruption is None or isinstance(error, interruption) else interruption()
    outcome, message = _OUTCOME_BY_INTERRUPTION.get(type(cause)) or (
        Outcome.FAILED,
        sanitize_text(_format_message(error), MAX_MESSAGE_LENGTH),
    )
    category = _classify_error(cause, definition)
    error_class = type(cause)
    # Dead letters are grouped by `error_type`, so moving any other exception class splits its groups.
    omits_module = error_class.__module__ in ("builtins", "django_flowq.exceptions")
    return Failure(
        outcome,
        message,
        category=category if outcome in (Outcome.FAILED, Outcome.TIMED_OUT) else "",
        error_type=sanitize_text(
            error_class.__qualname__
            if omits_module
            else f"{error_class.__module__}.{error_class.__qualname__}",
            255,
        ),
        location=_find_location(error),
        traceback=_format_traceback(error),
        retryable=category not in _PERMANENT_CATEGORIES,
        delay=cause.after if isinstance(cause, Retry) else None,
        exception=error,
    )


def redact_arguments(
    failure: Failure, payloads: Collection[Mapping[str, Any]], sensitive: Collection[str]
) -> Failure:
    """Return `failure` without the values of the `sensitive` arguments in `payloads`."""
    return redact_failure(failure, Redactor(payload.get(name) for payload in payloads for name in sensitive))


def redact_failure(failure: Failure, redactor: Redactor) -> Failure:
    message, traceback_text = map(redactor.redact_text, (failure.message, failure.traceback))
    return replace(failure, message=message, traceback=traceback_text)


def sanitize_text(text: str, max_length: int) -> str:
    """Replace characters that a database rejects, and cut `text` in the middle to about `max_length`."""
    if len(text) > max_length:
        head, tail = text[: max_length // 2], text[-max_length // 2 :]
        text = f"{head} [{len(text) - max_length:,} characters cut] {tail}"
    return encryption.escape_text(_UNSTORABLE_CHARACTER.sub("\ufffd", text))


def _is_suspension(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_is_suspension, error.exceptions))
    return isinstance(error, Suspended)


def _classify_error(error: BaseException, definition: TaskDefinition | None) -> str:
    if isinstance(error, BaseExceptionGroup):
        # A TaskGroup wraps whatever its tasks raise. One permanent error makes the group permanent.
        for inner_category in (_classify_error(inner, definition) for inner in error.exceptions):
            if inner_category in _PERMANENT_CATEGORIES:
                return inner_category
    try:
        category = Category(str(error.category).strip().lower())  # type: ignore[attr-defined]
    except Exception:
        category = next(
            (default for error_class, default in _CATEGORY_BY_TYPE if isinstance(error, error_class)),
            Category.UNKNOWN,
        )
    # The class nearest to the error's own decides, so either list can make an exception to the other.
    for error_class in type(error).__mro__:
        # Listing a broad base, such as Exception, does not overrule an error's own category.
        if not definition or (hasattr(type(error), "category") and not hasattr(error_class, "category")):
            break
        if error_class in definition.fail_on:
            return category if category in _PERMANENT_CATEGORIES else Category.FATAL
        if error_class in definition.retry_on:
            return Category.TRANSIENT if category in _PERMANENT_CATEGORIES else category
    return category


def _format_message(error: BaseException) -> str:
    try:
        return str(error)
    except BaseException:
        return "(the exception's __str__ failed)"


def _find_location(error: BaseException) -> str:
    """Return the innermost frame outside this package, without its line number, which deploys change."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in reversed(frames):
        if not frame.f_code.co_filename.startswith(tracebacks.PACKAGE_DIRECTORY):
            return sanitize_text(f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}", 255)
    return ""


def _format_traceback(error: BaseException) -> str:
    try:
        return sanitize_text(
            tracebacks.format_traceback(error, tracebacks.strip_internal_frames(error)), MAX_TRACEBACK_LENGTH
        )
    except BaseException:
        return ""
