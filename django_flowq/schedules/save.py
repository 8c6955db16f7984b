"""Validates and stores a schedule. `Task.schedule`, the API, the admin and declarations all call it."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from django.conf import settings
from django.db import IntegrityError

from django_flowq import json_codec, options, validators
from django_flowq.db import clock, database
from django_flowq.events import wakeups
from django_flowq.exceptions import InvalidOption, InvalidPayload, InvalidState, UnknownTask
from django_flowq.models import Schedule
from django_flowq.models.fields import to_project_datetime
from django_flowq.models.schedule import CatchUp
from django_flowq.schedules import cron
from django_flowq.schedules.recurrence import Recurrence
from django_flowq.tasks import registry
from django_flowq.tasks.task import Task
from django_flowq.tasks.tenant_context import resolve_tenant
from django_flowq.values.codec import Encoded

MIN_INTERVAL_SECONDS = 0.1
# The columns that the caller sets. The others are the schedule's state.
RULE_FIELDS = (
    "task_name", "payload", "options", "traits", "cron", "every", "timezone", "catch_up", "skip_if_running",
    "jitter",
)  # fmt: skip


def _validate_interval(option: str, value: Any) -> float:
    if (seconds := validators.validate_seconds(option, value)) < MIN_INTERVAL_SECONDS:
        raise InvalidOption(option, f"expected at least {MIN_INTERVAL_SECONDS} seconds.")
    return seconds


def _reject_job_option(option: str, value: Any) -> None:
    if value is not None:
        raise InvalidOption(option, "it belongs to a single job, so a schedule cannot have it.")


_JOB_OPTION_VALIDATORS: Mapping[str, validators.Validator] = {
    **options.DEFAULT_OPTION_VALIDATORS,
    "start_by": validators.allow_none(validators.validate_seconds),
    "metadata": validators.allow_none(options.validate_metadata),
}
_VALIDATORS: Mapping[str, validators.Validator] = {
    **_JOB_OPTION_VALIDATORS,
    "cron": validators.allow_none(cron.validate_cron),
    "every": validators.allow_none(_validate_interval),
    "timezone": validators.allow_none(cron.validate_timezone),
    "catch_up": validators.build_choice_validator(*CatchUp.values),
    "skip_if_running": validators.validate_boolean,
    "jitter": validators.validate_seconds,
    "payload": lambda _, value: value,
    "tenant": validators.allow_none(options.validate_tenant),
    "paused": validators.validate_boolean,
    "run_after": _reject_job_option,
    "idempotency_key": _reject_job_option,
}


def save_schedule(
    name: str, task: Task[Any, Any] | str, /, *, create_only: bool = False, **rule: Any
) -> Schedule:
    """Create the schedule `name` in its tenant, or replace its rule. `paused` changes only if passed.

    Raises InvalidOption, naming the field. Raises InvalidState if code declares the schedule, or if it exists
    and `create_only` is set.
    """
    desired = build_schedule(name, task, **rule)
    with database.atomic(savepoint=True):
        same_name = (
            database.get_queryset(Schedule)
            .filter(tenant=desired.tenant, name=desired.name)
            .select_for_update()
        )
        while (stored := same_name.first()) is None:
            if insert_schedule(desired):
                return desired
            # Under REPEATABLE READ the conflicting row stays invisible, so the loop would never end.
            if not same_name.exists():
                raise InvalidState(f"The schedule {desired.name!r} was changed meanwhile. Try again.")
        if create_only:
            raise InvalidState(f"There is already a schedule named {desired.name!r}.")
        if stored.is_declared:
            raise InvalidState(f"The schedule {desired.name!r} is declared in code. Change it there.")
        if isinstance(task, str) and stored.payload_types and stored.task_name == desired.task_name:
            desired.payload_types = _get_edited_types(stored, desired.payload)
        update_schedule(stored, desired)
        if "paused" in rule:
            (stored.pause if desired.paused else stored.resume)()
    return stored


def save_for_task(task: Task[Any, Any], name: str, /, **rule: Any) -> Schedule:
    """Call `save_schedule` with the options set by `using()`. The task's declared options are not stored."""
    declared = registry.tasks.get(task.name, task).option_overrides
    changed = {
        key: value
        for key, value in task.option_overrides.items()
        if key not in declared or declared[key] != value
    }
    return save_schedule(name, task, **{**changed, **rule})


def build_schedule(name: str, task: Task[Any, Any] | str, /, **rule: Any) -> Schedule:
    """Return a validated, unsaved schedule. It runs no query, and never imports a task by name."""
    validated = validators.validate_options(rule, _VALIDATORS)
    if (validated.get("cron") is None) == (validated.get("every") is None):
        raise InvalidOption("cron", "give either a cron expression or an interval (every), and not both.")
    if validated.get("skip_if_running") and validated.get("catch_up") == CatchUp.ALL:
        raise InvalidOption("catch_up", "'all' enqueues concurrent runs, which skip_if_running forbids.")
    resolved_task = _get_task(task) if isinstance(task, str) else task
    job_options = {key: validated[key] for key in _JOB_OPTION_VALIDATORS if key in validated}
    resolved_task.using(**job_options)
    traits = registry.get_lookup_traits(resolved_task)
    if backoff := job_options.get("backoff"):
        job_options["backoff"] = list(backoff.stored_fields)
        if backoff.delays:
            traits["backoff_delays"] = list(backoff.delays)
    if resolved_task.definition.sensitive:
        traits["sensitive"] = list(resolved_task.definition.sensitive)
    if resolved_task.definition.is_encrypted:
        traits["encrypted"] = True
    if resolved_task.name not in registry.tasks and resolved_task.definition.remote:
        traits["by_pattern"] = True
    payload, payload_types = _encode_payload(
        resolved_task, validated.get("payload"), from_python=resolved_task is task
    )
    schedule = Schedule(
        name=options.validate_identifier("name", name),
        tenant=resolve_tenant(validated.get("tenant")),
        task_name=resolved_task.name,
        payload=json_codec.decode(payload),
        payload_types=payload_types,
        options=job_options,
        traits=traits or None,
        cron=validated.get("cron") or "",
        timezone=validated.get("timezone") or settings.TIME_ZONE or "UTC",
        **{
            key: validated[key]
            for key in ("every", "catch_up", "skip_if_running", "jitter", "paused")
            if key in validated
        },
    )
    _set_next_run(schedule, clock.get_local_time())
    return schedule


def insert_schedule(schedule: Schedule) -> bool:
    """Insert a built schedule. Return False if its name exists."""
    now = clock.now()
    schedule.created_at = to_project_datetime(now)
    _set_next_run(schedule, now)
    try:
        with database.atomic(savepoint=True):
            schedule.save(force_insert=True, using=database.get_alias())
    except IntegrityError:
        return False
    wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])
    return True


def update_schedule(stored: Schedule, desired: Schedule) -> None:
    """Copy the rule of `desired` to the locked row `stored`. An unchanged recurrence keeps `next_run_at`."""
    has_new_recurrence = Recurrence.from_schedule(stored) != Recurrence.from_schedule(desired)
    for field in (*RULE_FIELDS, "payload_types"):
        setattr(stored, field, getattr(desired, field))
    if has_new_recurrence:
        now = clock.now()
        # An occurrence that the new expression also missed, as during the deploy that changes it, is still
        # due.
        missed_since = validators.to_utc(stored.next_run_at) - timedelta(microseconds=1)
        _set_next_run(stored, now if stored.every or stored.paused else min(now, missed_since))
    stored.retry_at, stored.error = None, ""
    stored.save(force_update=True, using=database.get_alias())
    wakeups.notify_on_commit([wakeups.MAINTENANCE_TOPIC])


def _set_next_run(schedule: Schedule, after: datetime) -> None:
    schedule.next_run_at = to_project_datetime(
        Recurrence.from_schedule(schedule).get_next_occurrence(after, after)
    )


def _get_task(name: str) -> Task[Any, Any]:
    try:
        return registry.get_task(validators.validate_name("task_name", name))
    except UnknownTask as error:
        raise InvalidOption("task_name", str(error)) from None


def _get_edited_types(stored: Schedule, payload: dict[str, Any]) -> str | None:
    """Return the descriptor for `payload`, which is the schedule's payload after an edit as JSON."""
    arguments = _get_task(stored.task_name).definition.arguments
    try:
        return arguments.encode_edit(payload, stored.payload, stored.payload_types).types
    except InvalidPayload as error:
        raise InvalidOption("payload", str(error)) from None


def _encode_payload(task: Task[Any, Any], payload: Any, from_python: bool) -> Encoded:
    """Encode `payload`, which is in its stored form or, if `from_python`, may be as `enqueue` accepts it."""
    payload, arguments = {} if payload is None else payload, task.definition.arguments
    try:
        if not from_python:
            return Encoded(arguments.encode_json(payload))
        try:
            return Encoded(*arguments.encode(payload))
        except InvalidPayload:
            with suppress(InvalidPayload):
                if json_codec.decode(stored := arguments.encode_json(payload)) == payload:
                    return Encoded(stored)
            raise
    except InvalidPayload as error:
        raise InvalidOption("payload", str(error)) from None
