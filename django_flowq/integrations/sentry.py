"""Sentry: a scope for each run, an event for each failed job, and no sensitive argument in either.

`apps.py` installs it, and only once the project has imported `sentry_sdk`.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import sentry_sdk
from sentry_sdk.scope import Scope, use_isolation_scope, use_scope

from django_flowq import json_codec, logs, signals
from django_flowq.db import sessions
from django_flowq.db.records import ClaimedJob, expand_batches
from django_flowq.exceptions import InvalidPayload
from django_flowq.jobs import execute, redaction
from django_flowq.models import Job
from django_flowq.tasks import task
from django_flowq.tasks.redaction import Redactor, get_sensitive_names

_SECRETS_KEY = "flowq.secrets"
_SCOPES_ATTRIBUTE = "_flowq_sentry_scopes"
# A long-lived scope, such as a script's, retains the arguments of at most this many calls.
_MAX_ENQUEUED_CALLS = 1_000
# Packages whose frames, when flowq calls them, hold its statements' parameters.
_LIBRARY_PACKAGES = {"asgiref", "contextlib", "django", "django_tenants", "json", "psycopg", "rest_framework"}
# Sentry's own fields, which a short secret could match by chance.
_PROTOCOL_KEYS = {"event_id", "trace", "timestamp", "lineno", "sdk", "modules", "release", "environment"}
_TELEMETRY_KEYS = {"name", "body", "attributes"}

_secrets_by_key: WeakValueDictionary[str, _ScopeSecrets] = WeakValueDictionary()
_secrets_by_scope_id: WeakValueDictionary[int, _ScopeSecrets] = WeakValueDictionary()
_key_numbers = count()


def install() -> None:
    # The scope in which the project called init(), and may have set tags for the whole process.
    base_scope = sentry_sdk.get_isolation_scope()
    execute.run_scope = partial(_enter_run_scope, base_scope)
    signals.emit_wrappers.append(partial(_call_receivers, base_scope))
    task.sensitive_call_observers.append(_protect_call)
    sentry_sdk.get_global_scope().add_event_processor(_prepare_client)


class _ScopeSecrets:
    """Marks what is sent from the current isolation scope, and from its forks, for redaction."""

    def __init__(self, redactor: Redactor | None = None) -> None:
        self.redactors = deque([redactor] if redactor else [], maxlen=_MAX_ENQUEUED_CALLS)
        self.scope = sentry_sdk.get_isolation_scope()
        _secrets_by_key[key := f"{_SECRETS_KEY}.{next(_key_numbers)}"] = self
        # Logs, spans and metrics pass through no processor, but they get the scope's attributes.
        self.scope.set_attribute(key, True)
        self.scope.add_event_processor(self._mark_event)
        _install_callbacks()

    def _mark_event(self, event: Any, hint: dict[str, Any]) -> Any:
        hint.setdefault(_SECRETS_KEY, []).append(self)
        return event


def _protect_call(call: task.Call) -> None:
    if not sentry_sdk.is_initialized():
        return
    # By the scope's id, which stays unique because the secrets refer to their scope.
    scope_id = id(sentry_sdk.get_isolation_scope())
    if (secrets := _secrets_by_scope_id.get(scope_id)) is None:
        secrets = _secrets_by_scope_id[scope_id] = _ScopeSecrets()
    secrets.redactors.append(Redactor(map(call.arguments.get, call.task.definition.sensitive)))


@contextmanager
def _enter_job_scope(base_scope: Scope, job: Job | ClaimedJob) -> Iterator[Scope]:
    with use_isolation_scope(scope := base_scope.fork()):
        scope.clear_breadcrumbs()
        scope.set_transaction_name(job.task_name, "task")
        scope.set_tags({"flowq.job_id": str(job.id), "flowq.queue_name": job.queue_name})
        if job.tenant:
            scope.set_tag("flowq.tenant", job.tenant)
        sentry_sdk.new_trace()
        yield scope


@contextmanager
def _enter_run_scope(base_scope: Scope, run: ClaimedJob) -> Iterator[None]:
    if not sentry_sdk.is_initialized():
        yield
        return
    runs = expand_batches([run])
    with _enter_job_scope(base_scope, run) as scope:
        if any(map(redaction.may_have_secrets, runs)):
            _ScopeSecrets(Redactor(value for member in runs for value in _get_sensitive_values(member)))
        # A root span's name is sent in headers, which no callback can redact, so the handler's is never one.
        with sentry_sdk.start_span(name=run.task_name, attributes={"sentry.op": "queue.process"}):
            yield
        # Attach the scopes to the exception, for the thread that records the failure.
        scopes = (frozenset(member.id for member in runs), scope, sentry_sdk.get_current_scope())
        for member in runs:
            if member.failure and member.failure.exception is not None:
                vars(member.failure.exception)[_SCOPES_ATTRIBUTE] = scopes


def _get_sensitive_values(run: ClaimedJob) -> list[Any]:
    stored_names = json_codec.decode(run.traits).get("sensitive") if run.traits else None
    names = get_sensitive_names(run.task_name, stored_names)
    return list(map(json_codec.decode(run.payload).get, names))


def _call_receivers(
    base_scope: Scope, event: signals.Event, details: dict[str, Any], call_next: Callable[[], None]
) -> None:
    # These two are sent in a scope that has the job's secrets already.
    is_in_scope = event in (signals.job_enqueued, signals.job_started)
    if is_in_scope or not (job := details.get("job")) or not sentry_sdk.is_initialized():
        call_next()
        return
    exception = details.get("exception")
    scopes: Any = getattr(exception, _SCOPES_ATTRIBUTE, None)
    with ExitStack() as stack:
        if scopes and job.id in scopes[0]:
            _, run_scope, current_scope = scopes
            stack.enter_context(use_isolation_scope(run_scope.fork()))
            stack.enter_context(use_scope(current_scope.fork()))
        elif sessions.has_dedicated_connections():
            stack.enter_context(_enter_job_scope(base_scope, job))
        else:
            stack.enter_context(sentry_sdk.isolation_scope())
        if redactor := redaction.load_redactor(job):
            _ScopeSecrets(redactor)
        if event is signals.job_failed:
            _report_failure(job, exception, call_next)
        else:
            call_next()


def _report_failure(job: Job, exception: BaseException | None, call_receivers: Callable[[], None]) -> None:
    """Send one event, unless Sentry's logging integration makes one of the record that a receiver logs."""
    logger_names = set()

    def record_logger(event: Any, hint: dict[str, Any]) -> Any:
        logger_names.add(event.get("logger"))
        return event

    sentry_sdk.get_isolation_scope().add_event_processor(record_logger)
    call_receivers()
    if logs.logger.name in logger_names:
        return
    extras = logs.get_identity(job)
    if exception is None:
        message = f"{job.task_name} failed permanently: {job.error}"
        sentry_sdk.capture_message(message, "error", extras=extras)
    else:
        sentry_sdk.capture_exception(logs.truncate_exception(exception), extras=extras)


def _prepare_client(event: Any, hint: dict[str, Any]) -> Any:
    # For each event, because the project may call init() at any time, and more than once.
    _install_callbacks()
    return event


def _install_callbacks() -> None:
    """Wrap the project's `before_send` callbacks. Only they see a stack that Sentry attaches by itself."""
    options = sentry_sdk.get_client().options
    for name in ("before_send", "before_send_log", "before_send_metric", "before_send_span"):
        redact = _redact_event if name == "before_send" else _redact_telemetry
        if getattr(callback := options.get(name), "func", None) is not redact:
            options[name] = partial(redact, callback or (lambda item, hint: item))


def _redact_event(callback: Callable[..., Any], event: Any, hint: dict[str, Any]) -> Any:
    secrets = hint.pop(_SECRETS_KEY, [])
    if (event := callback(event, hint)) is None:
        return None
    # Variables and parameters may hold a secret in any form. A refused call has not revealed its secrets.
    has_secrets = bool(secrets) or isinstance(hint.get("exc_info", (None, None))[1], InvalidPayload)
    for entry in _get_values(event, "exception") + _get_values(event, "threads"):
        _remove_variables((entry.get("stacktrace") or {}).get("frames", ()), has_secrets)
    for breadcrumb in _get_values(event, "breadcrumbs"):
        if has_secrets or "flowq_" in (breadcrumb.get("message") or ""):
            (breadcrumb.get("data") or {}).pop("db.params", None)
    return _redact_json(event, _merge_secrets(secrets)) if secrets else event


def _redact_telemetry(callback: Callable[..., Any], item: Any, hint: dict[str, Any]) -> Any:
    attributes = item.get("attributes") or {}
    if keys := [key for key in attributes if key.startswith(_SECRETS_KEY)]:
        redactor = _merge_secrets([_secrets_by_key[key] for key in keys])
        item["attributes"] = {key: value for key, value in attributes.items() if key not in keys}
        item |= {key: _redact_json(item[key], redactor) for key in item.keys() & _TELEMETRY_KEYS}
    # Sentry sends a span unchanged if the callback returns None for it.
    return callback(item, hint) or (item if "start_timestamp" in item else None)


def _merge_secrets(secrets: list[_ScopeSecrets]) -> Redactor:
    return Redactor(
        inherited=[redactor for scope_secrets in secrets for redactor in scope_secrets.redactors.copy()]
    )


def _get_values(event: Any, key: str) -> list[Any]:
    return list((event.get(key) or {}).get("values") or ())


def _remove_variables(frames: list[Any], from_all_frames: bool) -> None:
    """flowq's own frames hold the payloads of any job, so they never keep their variables."""
    is_in_flowq = False
    for frame in frames:
        package = (frame.get("module") or "").partition(".")[0]
        is_in_flowq = package == "django_flowq" or (is_in_flowq and package in _LIBRARY_PACKAGES)
        if is_in_flowq or from_all_frames:
            frame.pop("vars", None)


def _redact_json(value: Any, redactor: Redactor) -> Any:
    if isinstance(value, dict):
        return {
            redactor.redact_text(key): item if key in _PROTOCOL_KEYS else _redact_json(item, redactor)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_redact_json(item, redactor) for item in value]
    text = str(value)
    return value if (redacted := redactor.redact_text(text)) == text else redacted
