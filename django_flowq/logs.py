"""Logs job and worker events from signal receivers, which `apps` connects at startup."""

import logging
import re
from contextlib import suppress
from typing import Any

from django_flowq import signals
from django_flowq.db import database
from django_flowq.jobs import failures, redaction, tracebacks
from django_flowq.models import Attempt, Job

logger = logging.getLogger("django_flowq")

# Escape sequences, bidirectional overrides and surrogates.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def connect_receivers() -> None:
    logger.addFilter(_truncate_record)
    # Django logs a receiver's exception to this logger.
    logging.getLogger("django.dispatch").addFilter(_truncate_record)
    signals.job_failed.connect(_log_failed)
    signals.job_retrying.connect(_log_retrying)
    signals.job_lost_claim.connect(_log_lost_claim)
    signals.jobs_recovered.connect(_log_recovered)
    signals.worker_error.connect(_log_worker_error)
    signals.database_disconnected.connect(_log_disconnected)
    signals.database_connected.connect(_log_connected)


def configure_console_logging(successes: bool) -> None:
    """Log to the console unless the project has configured a handler. Called by the worker."""
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(_ConsoleFormatter("%(asctime)s %(levelname)s %(message)s"))
        logger.addHandler(handler)
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    # Optional, because a receiver makes the worker load every job that it completes.
    if successes:
        signals.job_completed.connect(_log_completed)
        signals.job_cancelled.connect(_log_cancelled)


def escape_control_characters(text: str) -> str:
    """Return `text` with terminal control characters escaped. Newlines and tabs are kept."""
    return _CONTROL_CHARACTERS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


class _ConsoleFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return escape_control_characters(super().format(record))

    def formatException(self, exc_info: Any) -> str:
        _, error, traceback = exc_info
        return "" if error is None else tracebacks.format_traceback(error, traceback).removesuffix("\n")


def get_identity(job: Job) -> dict[str, Any]:
    """Return the `extra` attributes of a log record about `job`."""
    return {
        "job_id": str(job.id),
        "task_name": job.task_name,
        "queue_name": job.queue_name,
        "tenant": job.tenant,
        "attempt": job.failures + (job.status not in (Job.Status.FAILED, Job.Status.RETRYING)),
    }


def truncate_exception(exception: BaseException) -> BaseException:
    """Return `exception`, or a truncated copy with its name and frames if it exceeds MAX_TRACEBACK_LENGTH."""
    if _get_text_length(exception) <= failures.MAX_TRACEBACK_LENGTH:
        return exception
    failure = failures.build_failure(exception, None)
    substitute = _create_substitute(exception, failure.message, failure.traceback)
    return substitute.with_traceback(exception.__traceback__)


def _get_text_length(exception: BaseException) -> int:
    """Return the total length of the messages and notes of `exception` and its chained exceptions."""
    length, pending, seen_ids = 0, [exception], set()
    while pending:
        if id(error := pending.pop()) in seen_ids:
            continue
        seen_ids.add(id(error))
        with suppress(Exception):
            length += sum(len(str(part)) for part in (error, *getattr(error, "__notes__", ())))
        pending += [linked for linked in (error.__cause__, error.__context__) if linked is not None]
        if isinstance(error, BaseExceptionGroup):
            pending += error.exceptions
    return length


def _truncate_record(record: logging.LogRecord) -> bool:
    if record.exc_info and (exception := record.exc_info[1]) is not None:
        substitute = truncate_exception(exception)
        record.exc_info = (type(substitute), substitute, record.exc_info[2])
        if isinstance(record.args, tuple):
            record.args = tuple(substitute if arg is exception else arg for arg in record.args)
    return True


def _log(level: int, job: Job, message_template: str, exception: BaseException | None = None) -> None:
    """Log an event of `job`. `message_template` may contain one placeholder, for the job's error."""
    if not logger.isEnabledFor(level):
        return
    details = []
    if "%s" in message_template:
        redactor = redaction.load_redactor(job)
        details.append(error := redactor.redact_text(job.error or ""))
        if exception is not None and redactor:
            # Without frames, whose variables an error tracker would send. The stored traceback has been
            # redacted of the other items of a batch too.
            attempt = database.get_queryset(Attempt).filter(job_id=job.id).order_by("number").last()
            traceback = redactor.redact_text((attempt and attempt.traceback) or "")
            exception = _create_substitute(exception, error.partition(": ")[2], traceback)
    # The task is part of the template, by which error trackers group records that have no exception.
    template = f"{job.task_name.replace('%', '%%')} %s {message_template}"
    exc_info = (
        None
        if exception is None
        else (
            type(exception),
            exception,
            tracebacks.strip_internal_frames(exception) or exception.__traceback__,
        )
    )
    logger.log(level, template, job.id, *details, exc_info=exc_info, extra=get_identity(job))


def _create_substitute(exception: BaseException, message: str, note: str) -> Exception:
    """Create an exception with the same class name and module as `exception`."""
    exception_class = type(exception)
    substitute: Exception = type(
        exception_class.__name__, (Exception,), {"__module__": exception_class.__module__}
    )(message)
    substitute.add_note(note)
    return substitute


def _log_completed(job: Job, **_: Any) -> None:
    _log(logging.INFO, job, "completed")


def _log_cancelled(job: Job, **_: Any) -> None:
    _log(logging.INFO, job, "was cancelled: %s")


def _log_failed(job: Job, exception: BaseException | None, **_: Any) -> None:
    _log(logging.ERROR, job, "failed permanently: %s", exception=exception)


def _log_retrying(job: Job, exception: BaseException | None, **_: Any) -> None:
    # Formatting the same traceback for every retry would take most of a worker's time in an outage.
    logged_exception = exception if job.failures == 1 else None
    _log(logging.WARNING, job, "failed and will be retried: %s", exception=logged_exception)


def _log_lost_claim(job: Job, **_: Any) -> None:
    _log(logging.WARNING, job, "is no longer this worker's, so its outcome here was refused")


def _log_recovered(job_ids: list[Any], worker: str, **_: Any) -> None:
    logger.warning("Recovered %d jobs from worker %s", len(job_ids), worker)


def _log_worker_error(exception: BaseException, **_: Any) -> None:
    logger.error("The worker met an error and continues: %s", exception, exc_info=exception)


def _log_disconnected(exception: BaseException, **_: Any) -> None:
    logger.warning("Lost the database connection, reconnecting: %s", exception)


def _log_connected(reconnected: bool, **_: Any) -> None:
    if reconnected:
        logger.warning("The database is back")
